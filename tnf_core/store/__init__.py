"""The token store. docs/store.md describes the format."""
