"""Random crops of one size, so that signals of any shape can be batched for training."""

import math
import random
from collections.abc import Sequence

import numpy as np

from tnf_core.forward import Observed, Pixels, observe_masked_grid
from tnf_core.forward.base import Signal
from tnf_core.forward.batching import is_dense_signal


def sample_crops(
    signal: Signal, size: Sequence[int], max_count: int, rng: random.Random
) -> list[Signal]:
    """Return random crops of `size`: as many as the area of `signal` holds, from 1 to `max_count`.

    An axis that is shorter than in `size` is extended by reflection. A crop of a masked signal is
    placed around an observed pixel. Scattered points are returned unchanged.
    """
    if not isinstance(signal, Observed):
        values = signal
    elif isinstance(signal.forward_map, Pixels):
        values = signal.values[0].T.unflatten(1, signal.forward_map.size).numpy()
    else:
        return [signal]
    shape, observed_indices = values.shape[1:], None
    if not is_dense_signal(values):
        observed_indices = np.flatnonzero(~np.isnan(values).all(axis=0))
    max_starts = np.subtract(shape, size).clip(0).tolist()
    padding = [(0, length) for length in (0, *np.subtract(size, shape).clip(0))]
    crops: list[Signal] = []
    for _ in range(min(max(math.prod(shape) // math.prod(size), 1), max_count)):
        starts = [rng.randint(0, max_start) for max_start in max_starts]
        if observed_indices is not None:
            pixel = np.unravel_index(observed_indices[rng.randrange(len(observed_indices))], shape)
            starts = np.clip(starts, np.subtract(pixel, size) + 1, pixel).tolist()
        window = (slice(start, start + side) for start, side in zip(starts, size, strict=True))
        # `pad` always copies, so a crop does not keep the whole signal in memory.
        crop = np.pad(values[:, *window], padding, mode="symmetric")
        is_observed = isinstance(signal, Observed) and np.isnan(crop).any()
        crops.append(observe_masked_grid(crop[None]) if is_observed else crop)
    return crops
