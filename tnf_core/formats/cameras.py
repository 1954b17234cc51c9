"""Pinhole cameras, each stored as a vector of 16 numbers.

Elements 0 to 11 are the rows of the (3, 4) camera-to-world matrix, with OpenCV's axes: x right,
y down and z forward. Elements 12 to 15 are fx, fy, cx and cy, as fractions of the view's width
(fx, cx) and height (fy, cy).
"""

from collections.abc import Sequence

import numpy as np

from tnf_core.errors import SampleError
from tnf_core.formats.image import compute_center_crop


def build_cameras(
    poses: np.ndarray, intrinsics: np.ndarray, image_size: Sequence[int], output_size: Sequence[int]
) -> np.ndarray:
    """Return the (V, 16) float32 cameras of images that are center-cropped for `output_size`.

    Args:
        poses: (V, 4, 4) or (V, 3, 4) camera-to-world matrices. Their scale is removed.
        intrinsics: (V, 4) or (4,) values of fx, fy, cx and cy, in pixels of the original images.
        image_size: The height and width of the original images.
        output_size: The height and width of the views, whose aspect ratio determines the crop.

    Raises:
        SampleError: If a shape is wrong, a value is NaN, a pose is not a rigid transform, or a
            focal length is not positive.
    """
    if poses.shape[1:] not in ((4, 4), (3, 4)) or intrinsics.shape not in ((4,), (len(poses), 4)):
        raise SampleError(
            f"poses must be (V, 4, 4) and intrinsics (V, 4), not {poses.shape} and "
            f"{intrinsics.shape}"
        )
    axis_norms = np.linalg.norm(poses[:, :3, :3], axis=1, keepdims=True).clip(1e-9)
    rotations = poses[:, :3, :3] / axis_norms
    if not (np.abs(np.linalg.det(rotations) - 1) < 0.02).all() or np.isnan(poses).any():
        raise SampleError(
            "a pose is not a rigid transform; give camera-to-world matrices with orthogonal, "
            "right-handed axes and no NaN"
        )
    if not (intrinsics[..., :2] > 0).all() or np.isnan(intrinsics).any():
        raise SampleError(
            "intrinsics must have positive focal lengths and no NaN; the smallest focal length "
            f"is {intrinsics[..., :2].min()}"
        )
    left, top, right, bottom = compute_center_crop(image_size[1], image_size[0], output_size)
    normalized_intrinsics = (intrinsics - [0, 0, left, top]) / ([right - left, bottom - top] * 2)
    per_view_intrinsics = np.broadcast_to(normalized_intrinsics, (len(poses), 4))
    matrices = np.concatenate([rotations, poses[:, :3, 3:]], axis=2).reshape(-1, 12)
    return np.hstack([matrices, per_view_intrinsics]).astype(np.float32)


def validate_origin_in_view(cameras: np.ndarray) -> None:
    """Raise `SampleError` unless at least half of the (V, 16) `cameras` aim at the origin.

    The field covers a cube centered on the origin, which would otherwise not contain the object.
    """
    view_count = len(cameras)
    poses, intrinsics = cameras[:, :12].reshape(-1, 3, 4), cameras[:, 12:]
    rotations, positions = poses[..., :3], poses[..., 3]
    origin = -np.einsum("vij,vi->vj", rotations, positions)  # in each camera's coordinates
    facing_count = (origin[:, 2] > 0).sum()
    if 2 * facing_count < view_count:
        raise SampleError(
            f"{view_count - facing_count} of {view_count} cameras look away from the origin; use "
            "OpenGL's axes (y up, z backward) in a transforms.json, and OpenCV's (y down, "
            "z forward) in an .npz"
        )
    projected = origin[:, :2] / origin[:, 2:].clip(1e-9) * intrinsics[..., :2] + intrinsics[..., 2:]
    # A small set of views, such as a partial observation, may show the object off center.
    max_offset = 0.3 if view_count >= 8 else 0.5
    centered_count = (np.abs(projected - 0.5) < max_offset).all(axis=1).sum()
    if 2 * centered_count < view_count:
        raise SampleError(
            f"{view_count - centered_count} of {view_count} cameras do not aim at the origin; "
            "translate the poses so that the object is at the origin"
        )


def make_orbit_poses(
    azimuths: np.ndarray, elevations: np.ndarray, distance: float, up: Sequence[float]
) -> np.ndarray:
    """Return the (V, 3, 4) poses of cameras that look at the origin from `distance`, without roll.

    `azimuths` and `elevations` are (V,) angles in radians, relative to the world's `up` vector.
    """
    upward = np.array(up) / np.linalg.norm(up)
    side = np.cross(upward, np.eye(3)[np.abs(upward).argmin()])
    side /= np.linalg.norm(side)
    front = np.cross(side, upward)
    horizontal = np.outer(np.cos(azimuths), front) + np.outer(np.sin(azimuths), side)
    backward = np.cos(elevations)[:, None] * horizontal + np.outer(np.sin(elevations), upward)
    right = np.cross(upward, horizontal)
    return np.stack([right, np.cross(right, backward), -backward, distance * backward], axis=2)
