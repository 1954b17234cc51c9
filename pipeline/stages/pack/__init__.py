"""Converts files, tables and generated signals to WebDataset shards."""
