"""Seeded synthetic datasets. Each sample depends only on the seed and on its index."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tnf_core.synthetic import cars, gaussian_process, phantoms


class Generator(NamedTuple):
    """A synthetic dataset, which `generate:NAME` selects from `GENERATORS`."""

    extension: str
    default_size: int
    """The default length of a series, or the default height and width of an image."""
    generate_file: Callable[[np.random.Generator, int], bytes]
    """Takes an RNG and a size, and returns the file content of one sample."""


GENERATORS = {
    "gp-rbf": Generator("npy", 400, partial(gaussian_process.generate_file, "rbf")),
    "gp-matern": Generator("npy", 400, partial(gaussian_process.generate_file, "matern")),
    "phantoms": Generator("npz", 256, phantoms.generate_file),
    "cars": Generator("npz", 64, cars.generate_file),
}
