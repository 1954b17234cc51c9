"""A diffusion transformer over a store's tokens."""
