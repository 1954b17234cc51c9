"""Where work runs: on a Ray cluster, or inline in the calling process."""
