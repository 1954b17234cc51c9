"""The `local` decoder: a convolutional network over a grid of cells."""
