"""The signal types of 3D scenes. `tnf_core.formats.cameras` defines the camera format."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import PIL.Image
from pydantic import Field, NonNegativeFloat, field_validator

from tnf_core.errors import SampleError, TnfError
from tnf_core.formats import image as image_format
from tnf_core.formats.cameras import build_cameras, make_orbit_poses, validate_origin_in_view
from tnf_core.formats.npy import read_arrays
from tnf_core.formats.scene import read_scene_path
from tnf_core.io.urls import Location
from tnf_core.kinds.base import EncoderDefaults, Frame, Kind, MeasureStd, Reading, Statistics
from tnf_core.kinds.loading import read_signal_path
from tnf_core.settings import Size2D

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from tnf_core.forward import ForwardMap, Views
    from tnf_core.ops import fields

SCENE_ARRAY_NAMES = ("images", "poses", "intrinsics")
DEFAULT_VIEW_COUNT = 8


class Scene(Kind):
    """A 3D scene that is observed in posed RGB views. Subclasses define `make_ray_map`."""

    extensions = ("npz",)
    is_bounded = True
    has_dense_samples = False
    reads_directories = True
    observations = "views"

    size: Size2D = (64, 64)
    """Height x width that every view is cropped and resized to; one number for a square."""
    range: tuple[()] = Field(default=(), exclude=True)
    extent: NonNegativeFloat = 0
    """Half the side of the origin-centered bounding cube. If 0, inferred from the field of view."""
    distance: NonNegativeFloat = 0
    """The simulated cameras' distance from the origin. If 0, inferred from the training set."""
    focal: NonNegativeFloat = 0
    """The simulated cameras' focal length, in view widths. If 0, inferred from the training set."""
    up: tuple[float, float, float] | tuple[()] = ()
    """The world's up vector. If empty, inferred from the training set."""
    elevations: tuple[float, float] | tuple[()] = ()
    """The simulated cameras' minimum and maximum elevation angle, in radians.

    If empty, inferred from the training set.
    """

    @field_validator("up")
    @classmethod
    def _validate_up_vector(cls, up: tuple[float, ...]) -> tuple[float, ...]:
        if up and not any(up):
            raise ValueError("expected a nonzero vector, such as [0, 0, 1]")
        return up

    def make_ray_map(self) -> ForwardMap:
        """Return the forward map from a field to the RGB color of each (origin, direction) ray."""
        raise NotImplementedError

    def make_view_map(self, size: Sequence[int]) -> Views:
        from tnf_core.forward import Views

        return Views(self.make_ray_map(), (size[0], size[1]), self.extent or 1)

    def load_file(self, url: Location) -> tuple[bytes, str]:
        scene = read_scene_path(url)
        return (scene, "npz") if scene else super().load_file(url)

    def get_dense_shape(self, batch_shape: Sequence[int]) -> tuple[int, ...]:
        raise ValueError("scenes are encoded from their views; pass tokenizer.read(directory)")

    def read(self, data: bytes, extension: str) -> Reading:
        from tnf_core.forward import Observed

        arrays = read_arrays(data, (*SCENE_ARRAY_NAMES, "masks"), SCENE_ARRAY_NAMES)
        images, poses, intrinsics = (arrays[name] for name in SCENE_ARRAY_NAMES)
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (3, 4):
            raise SampleError(
                f"images must be (V, H, W, 3 or 4) uint8, not {images.shape} {images.dtype}"
            )
        cameras = build_cameras(poses, intrinsics, images.shape[1:3], self.size)
        validate_origin_in_view(cameras)
        if len(cameras) != len(images):
            raise SampleError(
                f"the scene has {len(images)} images but {len(cameras)} poses; "
                "give one pose per image"
            )
        views = (
            image_format.convert_to_opaque(PIL.Image.fromarray(image), "RGB") for image in images
        )
        if (masks := arrays.get("masks")) is not None and masks.shape != images.shape[:3]:
            raise SampleError(f"masks has shape {masks.shape}; expected {images.shape[:3]}")
        if masks is None or masks.all():
            pixels = np.stack([image_format.crop_and_resize(view, self.size) for view in views])
        else:
            self.validate_preprocessing_version(2, "the scene's masks are applied")
            pixels = np.stack(list(map(self._resize_masked_view, views, masks, strict=True)))
        values = pixels.transpose(0, 2, 3, 1).reshape(len(pixels), -1) / np.float32(255)
        view_map = self.make_view_map(self.size)
        return Reading(Observed.of(view_map, cameras, values.astype(np.float16)))

    def _resize_masked_view(self, view: PIL.Image.Image, mask: np.ndarray) -> np.ndarray:
        """Return the (3, *size) values of `view` in [0, 255], with NaN where `mask` is zero."""
        values = np.where(mask, np.array(view, np.float32).transpose(2, 0, 1), np.nan)
        resized = image_format.crop_and_resize_floats(
            lambda box: values[:, box[1] : box[3], box[0] : box[2]],
            self.size,
            image_format.compute_center_crop(*view.size, self.size),
        )
        return resized.clip(0, 255)

    def make_cameras(self, azimuths: np.ndarray, heights: np.ndarray) -> np.ndarray:
        min_sine, max_sine = np.sin(self.elevations)
        elevations = np.arcsin(min_sine + (max_sine - min_sine) * heights)
        poses = make_orbit_poses(azimuths, elevations, self.distance, self.up)
        height, width = self.size
        intrinsics = np.array([self.focal * width, self.focal * width, width / 2, height / 2])
        return build_cameras(poses, intrinsics, self.size, self.size)

    def make_turntable(self, view_count: int = DEFAULT_VIEW_COUNT) -> np.ndarray:
        """Return (view_count, 16) cameras at evenly spaced azimuths and one elevation."""
        azimuths = (np.arange(view_count) + 0.5) * 2 * math.pi / view_count
        return self.make_cameras(azimuths, np.full(view_count, 0.6))

    def get_output_shape(self, size: Sequence[int], cameras: Any = None) -> tuple[int, ...]:
        return (DEFAULT_VIEW_COUNT if cameras is None else len(cameras), 3, *size)

    def render_field(
        self, field: fields.ContinuousField, size: Sequence[int], cameras: Any = None
    ) -> Tensor:
        """Render (B, V, 3, *size) views from (V, 16) `cameras`; by default, `make_turntable()`."""
        views = self.make_view_map(size)(field, self._to_sensors(cameras, field.device))
        return views.unflatten(2, (*size, -1)).permute(0, 1, 4, 2, 3)

    def render_std(
        self, measure_std: MeasureStd, size: Sequence[int], cameras: Any, device: torch.device
    ) -> Tensor:
        std = measure_std(self.make_view_map(size), self._to_sensors(cameras, device))
        return std.unflatten(2, (*size, 3)).movedim(-1, 2)

    def _to_sensors(self, cameras: Any, device: torch.device) -> Tensor:
        import torch

        cameras = torch.as_tensor(self.make_turntable() if cameras is None else cameras)
        return cameras.to(device, torch.float32)[None]

    def resolve_cameras(
        self, view_count: int | None, poses_url: str | None, size: Sequence[int]
    ) -> Any:
        if poses_url:
            views = read_signal_path(self.model_copy(update={"size": size}), poses_url).signal
            assert not isinstance(views, np.ndarray)
            return views.sensors[0]
        return self.make_turntable(view_count) if view_count else None

    def make_preview_cameras(self) -> Any:
        return self.make_turntable()[:1]

    def select_preview_slice(self, values: np.ndarray) -> np.ndarray:
        return values[0]

    def validate_observations(self, observations: str) -> None:
        if observations != "views":
            raise TnfError(
                f"encoder.observations is {observations}, but scenes require views; "
                "remove the setting"
            )

    @property
    def supports_flips(self) -> bool:
        return False

    @property
    def encoder_defaults(self) -> EncoderDefaults:
        # The frequency is low because ray origins lie several times as far out as the unit box.
        return EncoderDefaults("vit", 4, 1, (2, 2, 2))

    def write(self, values: np.ndarray, frame: Frame) -> tuple[str, bytes]:
        return "png", image_format.write_image(np.concatenate(list(values), axis=2))

    def restore_layout(self, values: np.ndarray, frame: Frame) -> np.ndarray:
        return np.concatenate(list(values), axis=2).transpose(1, 2, 0)

    def list_channel_names(self) -> list[str]:
        return ["red", "green", "blue"]

    def describe_preprocessing(self) -> str:
        return (
            f"views over white, centre crop, Pillow bicubic to {self.size[0]}x{self.size[1]}, "
            "values in [0, 1]; positions in units of signal.extent"
        )

    @property
    def needs_statistics(self) -> bool:
        return not all([self.extent, self.distance, self.focal, self.up, self.elevations])

    def compute_sample_statistics(self, reading: Reading) -> Statistics:
        assert not isinstance(reading.signal, np.ndarray)
        cameras = reading.signal.sensors[0].double().numpy()
        x_axes, y_axes, _, positions = cameras[:, :12].reshape(-1, 3, 4).transpose(2, 0, 1)
        # The x axes of cameras without roll are perpendicular to the up axis. If two world axes
        # qualify, prefer the one that is better aligned with the cameras' y axes (down).
        up_axis = int((np.abs(x_axes).mean(0) - 0.1 * np.abs(y_axes.mean(0))).argmin())
        up = -np.eye(3)[up_axis] * np.copysign(1, y_axes[:, up_axis].sum())
        distances = np.linalg.norm(positions, axis=1)
        elevations = np.arcsin(positions @ up / distances.clip(1e-9))
        return {
            "distance": np.median(distances),
            "focal": np.median(cameras[:, 12]),
            "extent": np.median(distances / 2 / cameras[:, 12:14].min(1)),
            "up": up,
            "lowest": elevations.min(),
            "highest": elevations.max(),
        }

    def infer_settings(self, minima: Statistics, maxima: Statistics) -> dict[str, Any]:
        midpoints = {name: (minima[name] + maxima[name]) / 2 for name in minima}
        return {
            "extent": float(maxima["extent"]),
            "distance": float(midpoints["distance"]),
            "focal": float(midpoints["focal"]),
            "up": (midpoints["up"] if midpoints["up"].any() else maxima["up"]).tolist(),
            "elevations": [float(minima["lowest"]), float(maxima["highest"])],
        }


class LightField(Scene):
    """A scene whose field maps a 6D ray to its RGB color (TNF Section 4.3)."""

    kind: str = "lightfield"
    channels: Annotated[int, Field(ge=3, le=3)] = 3

    @property
    def domain(self) -> tuple[int, ...]:
        return (1,) * 6

    def make_ray_map(self) -> ForwardMap:
        from tnf_core.forward import Points

        return Points()


class Radiance(Scene):
    """A scene whose field maps a 3D point to density and RGB color, for volume rendering."""

    kind: str = "radiance"
    channels: Annotated[int, Field(ge=4, le=4)] = 4
    voxels: Annotated[int, Field(ge=2, le=512)] = 48
    """The radiance field's grid resolution along each axis."""

    @property
    def domain(self) -> tuple[int, ...]:
        return (self.voxels,) * 3

    def make_ray_map(self) -> ForwardMap:
        from tnf_core.forward import VolumeRendering

        return VolumeRendering(self.voxels)

    def denormalize_query[Array: (np.ndarray, Tensor)](self, values: Array) -> Array:
        return values  # densities are not bounded
