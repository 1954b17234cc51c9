"""Random car-like scenes of convex polyhedra, ray-traced exactly. x is forward, and z is up."""

import colorsys
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from tnf_core.formats.cameras import make_orbit_poses
from tnf_core.formats.npy import write_arrays

VIEW_COUNT = 24
_CAMERA_DISTANCE = 2.6
_FOCAL_LENGTH = 1.3
"""As a fraction of the view's width."""
_LIGHT_DIRECTION = np.array([0.3, 0.5, 0.81])
_SUPERSAMPLING = 2
"""Rays per pixel along each axis."""


class Polyhedron(NamedTuple):
    """A convex polyhedron with F faces: the points p with `normals @ p <= offsets`."""

    normals: np.ndarray
    """(F, 3) outward unit normals."""
    offsets: np.ndarray
    """(F,) signed distances from the origin to the faces' planes."""
    colors: np.ndarray
    """(F, 3) RGB colors of the faces."""


def make_prism(outline: np.ndarray, min_y: float, max_y: float, color: np.ndarray) -> Polyhedron:
    """Extrude a convex, counterclockwise (K, 2) `outline` in (x, z) from `min_y` to `max_y`.

    All K + 2 faces have the RGB `color`. The two faces perpendicular to y come last.
    """
    edges = np.roll(outline, -1, axis=0) - outline
    normals = np.stack([edges[:, 1], 0 * edges[:, 0], -edges[:, 0]], axis=1)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    offsets = (normals[:, ::2] * outline).sum(axis=1)
    return Polyhedron(
        np.vstack([normals, [[0, -1, 0], [0, 1, 0]]]),
        np.append(offsets, [-min_y, max_y]),
        np.tile(color, (len(outline) + 2, 1)),
    )


def sample_car(rng: np.random.Generator) -> Iterator[Polyhedron]:
    """Yield the parts of a random car: the body, the cabin, four wheels and two light bars."""
    uniform = rng.uniform
    body_color = np.array(colorsys.hsv_to_rgb(uniform(), uniform(0.3, 1), uniform(0.35, 0.95)))
    half_length, half_width = uniform(0.62, 0.86), uniform(0.26, 0.37)
    wheel_radius = uniform(0.11, 0.17)
    bottom_z = uniform(-0.24, -0.17)
    hood_z = bottom_z + uniform(0.17, 0.3)
    roof_z = hood_z + uniform(0.13, 0.25)
    front_drop, rear_drop = uniform(0.02, 0.11), uniform(0.01, 0.07)
    body_outline = [
        (-half_length, bottom_z),
        (half_length, bottom_z),
        (half_length, hood_z - front_drop),
        (0.55 * half_length, hood_z),
        (-0.8 * half_length, hood_z),
        (-half_length, hood_z - rear_drop),
    ]
    yield make_prism(np.array(body_outline), -half_width, half_width, body_color)

    front_x, rear_x = half_length * uniform(0.2, 0.55), -half_length * uniform(0.3, 0.8)
    roof_front_x, roof_rear_x = front_x - uniform(0.05, 0.16), rear_x + uniform(0.01, 0.13)
    cabin_outline = np.array(
        [(rear_x, hood_z), (front_x, hood_z), (roof_front_x, roof_z), (roof_rear_x, roof_z)]
    )
    window_color = np.array([0.15, 0.2, 0.28]) * uniform(0.5, 2)
    cabin = make_prism(cabin_outline, -0.85 * half_width, 0.85 * half_width, window_color)
    cabin.colors[2] = body_color if uniform() < 0.7 else uniform(0.1, 0.9)  # the roof
    yield cabin

    axle_x = half_length * uniform(0.55, 0.68)
    angles = np.linspace(0, 2 * np.pi, 10, endpoint=False)
    circle = wheel_radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    for x_sign, y_sign in product((-1, 1), repeat=2):
        wheel_y = y_sign * (half_width - 0.02)
        wheel_outline = circle + np.array([x_sign * axle_x, bottom_z])
        yield make_prism(wheel_outline, wheel_y - 0.05, wheel_y + 0.05, np.full(3, 0.1))
    square = 0.025 * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    for x_sign, color in ((1, [1, 0.95, 0.6]), (-1, [0.85, 0.05, 0.05])):
        center = [x_sign * half_length, bottom_z + 0.05]
        yield make_prism(square + center, -0.8 * half_width, 0.8 * half_width, np.array(color))


def trace_rays(parts: list[Polyhedron], origin: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the (3, R) RGB colors of rays along (3, R) `directions`, on a white background.

    All rays start at the (3,) `origin`, which must be outside of all `parts`.
    """
    hit_distances = np.full(directions.shape[1], np.inf, np.float32)
    colors = np.ones(directions.shape, np.float32)
    for normals, offsets, face_colors in parts:
        # In inverse distances, a ray enters at the minimum over the faces that face `origin`, and
        # exits at the maximum over the others.
        plane_distances = offsets - normals @ origin
        inverse_distances = (normals / plane_distances[:, None]).astype(np.float32) @ directions
        is_front = plane_distances < 0
        inverse_entry = inverse_distances[is_front].min(axis=0)
        inverse_exit = inverse_distances[~is_front].max(axis=0)
        is_nearest = inverse_entry * hit_distances.clip(0, 1e9) > 1
        hits = np.flatnonzero((inverse_entry > 0) & (inverse_entry >= inverse_exit) & is_nearest)
        shaded = face_colors * (0.55 + 0.45 * (normals @ _LIGHT_DIRECTION).clip(0))[:, None]
        hit_distances[hits] = 1 / inverse_entry[hits]
        colors[:, hits] = shaded[is_front][inverse_distances[:, hits][is_front].argmin(axis=0)].T
    return colors


def sample_poses(rng: np.random.Generator, view_count: int) -> np.ndarray:
    """Return (view_count, 3, 4) random poses that look at the origin from the upper hemisphere."""
    elevations = np.arcsin(rng.uniform(0, 0.9, view_count))
    azimuths = rng.uniform(0, 2 * np.pi, view_count)
    return make_orbit_poses(azimuths, elevations, _CAMERA_DISTANCE, (0, 0, 1))


def render_scene_file(parts: list[Polyhedron], poses: np.ndarray, size: int) -> bytes:
    """Render `size` x `size` views of `parts` from (V, 3, 4) `poses`, as a scene's .npz file."""
    grid_size = size * _SUPERSAMPLING
    indices = np.indices((grid_size, grid_size)).reshape(2, -1)
    y, x = (indices + 0.5 - grid_size / 2) / grid_size / _FOCAL_LENGTH
    camera_directions = np.stack([x, y, np.ones_like(x)])
    views = [
        trace_rays(parts, pose[:, 3], (pose[:, :3] @ camera_directions).astype(np.float32))
        for pose in poses
    ]
    images = np.reshape(views, (-1, 3, size, _SUPERSAMPLING, size, _SUPERSAMPLING)).mean((3, 5))
    return write_arrays(
        images=(255 * images.clip(0, 1)).round().astype(np.uint8).transpose(0, 2, 3, 1),
        poses=poses,
        intrinsics=size * np.array([_FOCAL_LENGTH, _FOCAL_LENGTH, 0.5, 0.5]),
    )


def generate_file(rng: np.random.Generator, size: int) -> bytes:
    """Return the .npz file of a random car in `VIEW_COUNT` random `size` x `size` views."""
    return render_scene_file(list(sample_car(rng)), sample_poses(rng, VIEW_COUNT), size)
