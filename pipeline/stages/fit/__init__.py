"""Trains the shared decoder on shards."""
