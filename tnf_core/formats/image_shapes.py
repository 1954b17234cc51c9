"""The (height, width) that an image is resized to, with `signal.resize=bucket` or `native`."""

import math
from functools import cache
from itertools import count, product

type Shape = tuple[int, int]

# Long side / short side. Each is at most 4/3 of the previous one, which bounds the crop.
_BUCKET_ASPECT_RATIOS = (1, 1.15, 4 / 3, 3 / 2, 16 / 9, 2.25, 3, 4)
_SIDE_MULTIPLE = 16


def select_bucket(source_shape: Shape, target_area: int) -> Shape:
    """Return the bucket of about `target_area` pixels that crops `source_shape` least.

    While that bucket would upscale the image, the area is halved.
    """
    height, width = source_shape
    for halving_count in count():
        bucket = min(
            list_buckets(max(target_area >> halving_count, 1)),
            key=lambda shape: _compute_log_distance(shape[1] / shape[0], width / height),
        )
        if bucket[0] <= height and bucket[1] <= width:
            break
        if target_area >> halving_count <= 1:
            return 1, 1
    return bucket


@cache
def list_buckets(area: int) -> tuple[Shape, ...]:
    """Return up to 15 shapes of about `area` pixels, with aspect ratios from 1:4 to 4:1."""
    shapes = [_round_shape(area, aspect_ratio) for aspect_ratio in _BUCKET_ASPECT_RATIOS]
    return tuple(dict.fromkeys([*shapes, *((width, height) for height, width in shapes)]))


def compute_native_shape(source_shape: Shape, max_pixels: int) -> Shape:
    """Return `source_shape`, scaled down with its aspect ratio to at most `max_pixels` pixels."""
    height, width = source_shape
    if height * width <= max_pixels:
        return source_shape
    short_side, long_side = sorted(source_shape)
    # The short side is rounded first, because its rounding error changes the aspect ratio more.
    new_short_side = max(math.isqrt(max_pixels * short_side // long_side), 1)
    new_long_side = min(
        round(new_short_side * long_side / short_side), max_pixels // new_short_side
    )
    return (new_short_side, new_long_side) if height <= width else (new_long_side, new_short_side)


def _round_shape(area: int, aspect_ratio: float) -> Shape:
    """Return the shape with valid bucket sides that is closest to `area` and `aspect_ratio`."""
    height = math.sqrt(area / aspect_ratio)
    return min(
        product(_list_nearest_sides(height), _list_nearest_sides(height * aspect_ratio)),
        key=lambda shape: (
            2 * _compute_log_distance(shape[1] / shape[0], aspect_ratio)
            + _compute_log_distance(shape[0] * shape[1], area)
        ),
    )


def _list_nearest_sides(length: float) -> tuple[int, int]:
    """Return the bucket sides around `length`: multiples of 16, or powers of two below 16."""
    if length >= _SIDE_MULTIPLE:
        lower_side = int(length // _SIDE_MULTIPLE) * _SIDE_MULTIPLE
        return lower_side, lower_side + _SIDE_MULTIPLE
    lower_side = 1 << max(int(length).bit_length() - 1, 0)
    return lower_side, 2 * lower_side


def _compute_log_distance(first: float, second: float) -> float:
    return abs(math.log(first / second))
