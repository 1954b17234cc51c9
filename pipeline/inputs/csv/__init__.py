"""Parsing of CSV and TSV tables."""
