"""Discovery, indexing and reading of input shards."""
