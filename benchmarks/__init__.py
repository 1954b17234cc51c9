"""Benchmarks, each with its baseline. docs/benchmarks.md gives the commands and the results."""
