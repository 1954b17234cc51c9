"""The `local` decoder for signals that share one grid, such as a climate model's time steps."""
