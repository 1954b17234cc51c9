"""A Gaussian model of the signals on one grid, which a few dozen examples suffice to estimate."""
