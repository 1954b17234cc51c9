"""Restores the fields of a store: stitches its rows, and gives them back their metadata."""
