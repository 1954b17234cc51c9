"""Conversion of scene directories to .npz, from Blender's `transforms*.json` or SRN's layout."""

import json
import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from natsort import natsorted
from PIL import Image

from tnf_core.errors import SampleError
from tnf_core.formats import transforms_json
from tnf_core.formats.cameras import build_cameras, validate_origin_in_view
from tnf_core.formats.image import IMAGE_EXTENSIONS, is_high_bit_depth, load_image, open_image
from tnf_core.formats.image_color import convert_to_srgb
from tnf_core.formats.npy import write_arrays
from tnf_core.io.storage import Storage, split_path
from tnf_core.io.urls import Location

_CAMERA_FILES = ("transforms_train.json", "transforms.json", "intrinsics.txt")
# The sign of each column of a pose. OpenGL's cameras have y up and look along -z.
_OPENGL_TO_OPENCV = np.array([1, -1, -1, 1])


class View(NamedTuple):
    """One posed image."""

    pixels: np.ndarray
    """(H, W, 4) uint8 RGBA."""
    pose: np.ndarray
    """The (3, 4) camera-to-world matrix."""
    intrinsics: list[float]
    """fx, fy, cx and cy, in pixels."""
    mask: np.ndarray
    """(H, W), False where a pixel is excluded."""


def find_camera_file(filenames: list[str]) -> str | None:
    """Return the camera file among a directory's `filenames`, or None if it is not a scene.

    The camera file of a test split is never selected: it must be given by its path.
    """
    return next((name for name in _CAMERA_FILES if name in filenames), None)


def read_scene(directory: Storage, camera_file: str) -> bytes:
    """Return the views that `camera_file` in `directory` describes, as the .npz that shards store.

    Its arrays are `images` (V, H, W, 4), `poses` (V, 3, 4), `intrinsics` (V, 4) and, if any
    pixel is excluded, `masks` (V, H, W).

    Raises:
        SampleError: If a file is missing or invalid, or the cameras do not aim at the origin.
    """
    camera_url = f"{directory.url}/{camera_file}"
    read_views = _read_blender_views if camera_file.endswith(".json") else _read_srn_views
    try:
        views = list(read_views(directory, directory.read(camera_file).decode("utf-8-sig")))
        if not views:
            raise SampleError("the scene has no views")
        if len(sizes := {view.mask.shape for view in views}) > 1:
            raise SampleError(
                f"the images differ in size, from {min(sizes)} to {max(sizes)}; "
                "resize them to one size"
            )
        images, poses, intrinsics, masks = map(np.array, zip(*views, strict=True))
        image_size = images.shape[1:3]
        validate_origin_in_view(build_cameras(poses, intrinsics, image_size, image_size))
    except KeyError as error:
        raise SampleError(f"{camera_url} has no key {error}") from error
    except (
        SampleError,
        ValueError,
        TypeError,
        AttributeError,
        IndexError,
        ArithmeticError,
        RecursionError,
        OSError,
    ) as error:
        raise SampleError(f"{camera_url}: {error}") from error
    images[~masks] = 0
    optional_arrays = {} if masks.all() else {"masks": masks}
    return write_arrays(images=images, poses=poses, intrinsics=intrinsics, **optional_arrays)


def _read_image(directory: Storage, path: str, camera: transforms_json.Camera) -> Image.Image:
    """Return the image at `path`, whose extension is optional, in the orientation of `camera`.

    Tools that estimate cameras ignore the EXIF orientation, so it is applied only if the camera's
    `w` and `h` do not match the stored pixels.
    """
    path = transforms_json.normalize_path(path)
    has_extension = path.rpartition(".")[2].lower() in IMAGE_EXTENSIONS
    suffixes = [""] if has_extension else [".png", ".jpg", ".jpeg"]
    for name in (path + suffix for suffix in suffixes):
        if (content := directory.read_if_present(name)) is not None:
            image = load_image(content)
            is_match = transforms_json.has_declared_aspect_ratio(camera, *image.size)
            return image if is_match else open_image(content)
    raise SampleError(f"the image {path} is missing")


def _read_rgba_pixels(directory: Storage, path: str, camera: transforms_json.Camera) -> np.ndarray:
    """Return the (H, W, 4) uint8 sRGB pixels of `_read_image`."""
    if is_high_bit_depth(image := _read_image(directory, path, camera)):
        raise SampleError(f"{path} has image mode {image.mode}; convert it to 8 bits")
    return np.array(convert_to_srgb(image, image.info.get("icc_profile")).convert("RGBA"))


def _read_mask(
    directory: Storage, camera: transforms_json.Camera, width: int, height: int
) -> np.ndarray:
    """Return the (height, width) mask at `mask_path`: False where it is black or transparent."""
    if not (path := camera.get("mask_path")):
        return np.ones((height, width), bool)
    view_size = {"w": width, "h": height}
    image = _read_image(directory, path, view_size)
    if not transforms_json.has_declared_aspect_ratio(view_size, *image.size):
        raise SampleError(
            f"the mask {path} is {image.width}x{image.height}, but its image is {width}x{height}; "
            "give both the same aspect ratio"
        )
    # JPEG compression leaves nonzero values in black regions.
    threshold = 127 if image.format == "JPEG" else 0
    image = image.resize((width, height), Image.Resampling.NEAREST)
    if is_high_bit_depth(image):
        return np.array(image) > 0
    pixels = np.array(image.convert("RGBA"))
    return (pixels[..., :3].max(axis=2) > threshold) & (pixels[..., 3] > 0)


def _read_blender_views(directory: Storage, transforms_text: str) -> Iterator[View]:
    for camera in transforms_json.list_cameras(json.loads(transforms_text)):
        pixels = _read_rgba_pixels(directory, camera["file_path"], camera)
        height, width = pixels.shape[:2]
        intrinsics = transforms_json.parse_intrinsics(camera, width, height)
        pose = np.array(camera["transform_matrix"], float)[:3] * _OPENGL_TO_OPENCV
        yield View(pixels, pose, intrinsics, _read_mask(directory, camera, width, height))


def _list_stems(directory: Storage, subdirectory: str, extensions: Collection[str]) -> set[str]:
    split_names = (name.rpartition(".") for name in directory.list_names(subdirectory))
    return {stem for stem, _, extension in split_names if extension.lower() in extensions}


def _read_srn_views(directory: Storage, intrinsics_text: str) -> Iterator[View]:
    values = [float(word) for word in intrinsics_text.split()]
    (focal_length, cx, cy), camera = values[:3], {"h": values[8], "w": values[9]}
    image_stems = _list_stems(directory, "rgb", IMAGE_EXTENSIONS)
    pose_stems = _list_stems(directory, "pose", ["txt"])
    if unpaired := natsorted(image_stems ^ pose_stems):
        missing = "pose in pose/" if unpaired[0] in image_stems else "image in rgb/"
        raise SampleError(f"view {unpaired[0]} lacks its {missing}; add it or remove the view")
    for stem in natsorted(image_stems):
        pixels = _read_rgba_pixels(directory, f"rgb/{stem}", camera)
        pose = np.array(directory.read(f"pose/{stem}.txt").decode("utf-8-sig").split(), float)
        pose = pose.reshape(4, 4)[:3]
        # Datasets in this layout use either OpenGL's or OpenCV's axes. All aim at the origin, so
        # a z axis that points away from it identifies OpenGL's.
        if pose[:, 2] @ pose[:, 3] > 0:
            pose = pose * _OPENGL_TO_OPENCV
        scale = pixels.shape[1] / camera["w"]
        intrinsics = [scale * value for value in (focal_length, focal_length, cx, cy)]
        yield View(pixels, pose, intrinsics, np.ones(pixels.shape[:2], bool))


def is_camera_file(url: Location) -> bool:
    """Return whether `url` names a JSON camera file or an SRN `intrinsics.txt`."""
    name = os.path.basename(url)
    return name.lower().endswith(".json") or name in _CAMERA_FILES


def read_scene_path(url: Location) -> bytes | None:
    """Return `read_scene` of the directory or camera file at `url`, or None if it is no scene."""
    if is_camera_file(url):
        return read_scene(*split_path(url))
    camera_file = find_camera_file(Storage(url).list_names())
    return read_scene(Storage(url), camera_file) if camera_file else None
