"""One `ShardReader` for each shard format."""
