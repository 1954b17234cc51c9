"""Reads the `metadata.jsonl` and `metadata.csv` files that describe a dataset's files."""
