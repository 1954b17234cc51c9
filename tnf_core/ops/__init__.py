"""Tensor operations and layers shared by all networks."""
