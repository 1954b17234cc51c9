"""Reads the schema, the row groups and the signal cells of Parquet files."""
