"""The `tnf` command line."""
