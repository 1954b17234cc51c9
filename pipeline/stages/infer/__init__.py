"""`tnf infer`: completes signals from files of partial observations, or from tables of stations."""
