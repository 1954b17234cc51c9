"""Access to local file systems and object stores through fsspec."""
