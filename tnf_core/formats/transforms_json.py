"""The camera fields of a `transforms*.json`, as Blender, Nerfstudio and Instant NGP write them."""

import math
import posixpath
from typing import Any

import numpy as np

from tnf_core.errors import SampleError

type Camera = dict[str, Any]
"""The fields of one frame, and the top-level fields that it does not override."""

_FOCAL_LENGTH_FIELDS = frozenset(["fl_x", "fl_y", "camera_angle_x", "camera_angle_y"])
_PINHOLE_MODEL_NAMES = "PINHOLE SIMPLE_PINHOLE PERSPECTIVE RADIAL SIMPLE_RADIAL OPENCV FULL_OPENCV"
_PROJECTION_FIELDS = ("is_fisheye", "latlong", "equirectangular", "orthographic", "ftheta_p1")
_DISTORTION_PARAMS_ORDER = ("k1", "k2", "k3", "k4", "p1", "p2")
_MAX_DISTORTION_PIXELS = 0.5
# Downsampling rounds the length of each axis.
_MAX_ROUNDING_PIXELS = 1.5


def normalize_path(path: object) -> str:
    """Return a `path` of a camera file with forward slashes, and without `./`."""
    return posixpath.normpath(str(path).replace("\\", "/"))


def list_cameras(scene: dict[str, Any]) -> list[Camera]:
    """Return the camera of each training frame of the parsed file `scene`.

    Raises:
        SampleError: If the frames show different times of a dynamic scene.
    """
    frames = scene["frames"]
    if training_paths := set(map(normalize_path, scene.get("train_filenames") or ())):
        frames = [frame for frame in frames if normalize_path(frame["file_path"]) in training_paths]
    cameras = []
    for frame in frames:
        # A frame's focal length replaces the scene's, also if they are in different fields.
        overridden = _FOCAL_LENGTH_FIELDS if {"fl_x", "camera_angle_x"} & {*frame} else ()
        cameras.append({name: scene[name] for name in scene if name not in overridden} | frame)
    if len(times := {camera.get("time") for camera in cameras}) > 1:
        raise SampleError(
            f"the frames have {len(times)} values of `time`, but a scene must be static; keep the "
            "frames of one time or, if nothing moves, remove the field"
        )
    return cameras


def has_declared_aspect_ratio(camera: Camera, width: int, height: int) -> bool:
    """Return whether a `width` x `height` image has the aspect ratio of the `w` and `h` fields."""
    if not (camera.get("w") and camera.get("h")):
        return True
    declared_width, declared_height = float(camera["w"]), float(camera["h"])
    mismatch = abs(width * declared_height - height * declared_width)
    return mismatch <= _MAX_ROUNDING_PIXELS * max(declared_width, declared_height)


def parse_intrinsics(camera: Camera, width: int, height: int) -> list[float]:
    """Return fx, fy, cx and cy, in pixels of the frame's `width` x `height` image.

    Raises:
        SampleError: If `camera` is not a pinhole camera, or is for another aspect ratio.
    """
    if not has_declared_aspect_ratio(camera, width, height):
        raise SampleError(
            f"{camera['file_path']} is {width}x{height}, but its camera has w={camera['w']} and "
            f"h={camera['h']}; use the images that the cameras were estimated from"
        )
    # Intrinsics are in pixels of the original images, which may since have been downsampled.
    scale = width / float(camera.get("w") or width)
    fx = _parse_focal_length(camera, "x", width, scale)
    has_fy = "fl_y" in camera or ("camera_angle_y" in camera and "fl_x" not in camera)
    fy = _parse_focal_length(camera, "y", height, scale) if has_fy else fx
    cx = scale * float(camera["cx"]) if "cx" in camera else width / 2
    cy = scale * float(camera["cy"]) if "cy" in camera else height / 2
    _validate_projection(camera)
    _validate_distortion(camera, math.hypot(width / fx, height / fy) / 2, fx)
    return [fx, fy, cx, cy]


def _parse_focal_length(camera: Camera, axis: str, length: int, scale: float) -> float:
    """Return the focal length along `axis` (`x` or `y`), which has `length` pixels."""
    if f"fl_{axis}" in camera:
        return scale * float(camera[f"fl_{axis}"])
    if not 0 < (angle := float(camera[f"camera_angle_{axis}"])) < math.pi:
        raise SampleError(f"camera_angle_{axis} is {angle}, outside 0 to pi; give it in radians")
    return length / 2 / math.tan(angle / 2)


def _validate_projection(camera: Camera) -> None:
    """Raise `SampleError` if a field selects a projection other than a pinhole camera's."""
    names = [name for name in _PROJECTION_FIELDS if camera.get(name)]
    if str(camera.get("camera_model") or "PINHOLE").upper() not in _PINHOLE_MODEL_NAMES.split():
        names.append("camera_model")
    if names:
        raise SampleError(
            f"{names[0]} is {camera[names[0]]}, which is not a pinhole camera; undistort the "
            "images first"
        )


def _validate_distortion(camera: Camera, corner_radius: float, focal_length: float) -> None:
    """Raise `SampleError` if the lens distortion or skew of `camera` exceeds half a pixel.

    `corner_radius` is the distance from the optical axis to an image corner, in focal lengths.
    `focal_length` is in pixels.
    """
    listed = zip(_DISTORTION_PARAMS_ORDER, camera.get("distortion_params") or (), strict=False)
    fields = camera | dict(listed)

    def get_coefficient(name: str) -> float:
        return float(fields.get(name) or 0)

    radii = np.linspace(0, corner_radius, 16)
    if str(camera.get("camera_model")).upper() == "FULL_OPENCV" or "k5" in camera:
        # In OpenCV's rational model, k4 to k6 form the denominator.
        numerator, denominator = (
            1 + sum(get_coefficient(f"k{first + n}") * radii ** (2 * n + 2) for n in range(3))
            for first in (1, 4)
        )
        radial = radii * (numerator / denominator - 1)
    else:
        radial = radii * sum(get_coefficient(f"k{n}") * radii ** (2 * n) for n in (1, 2, 3, 4))
    tangential = 3 * corner_radius**2 * (abs(get_coefficient("p1")) + abs(get_coefficient("p2")))
    displacement = focal_length * (np.abs(radial).max() + tangential)
    displacement += corner_radius * abs(get_coefficient("sk_x"))
    if displacement > _MAX_DISTORTION_PIXELS:
        raise SampleError(
            f"the lens distortion is {displacement:.1f} pixels, over {_MAX_DISTORTION_PIXELS}; "
            "undistort the images first"
        )
