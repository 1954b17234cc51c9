"""Preview images for every signal type, and the TNF paper's figures as grids of previews."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tnf_core.formats.image import write_png
from tnf_core.forward import Observed, Pixels, Points, Views
from tnf_core.forward.base import Signal
from tnf_core.forward.batching import to_unit_range
from tnf_core.kinds import Kind
from tnf_core.tokenizer import Tokenizer

_PREVIEW_HEIGHT = 128
"""In pixels. Smaller images are upsampled to this height, unless they are very wide."""
_GRID_PADDING = 4
_LINE_COLORS = ("#1f5fbf", "#d9480f", "#2b8a3e", "#862e9c")
_PLOT_BACKGROUND = "#f4f5f7"
_MISSING_COLOR = ((0.3,), (0.35,), (0.5,))
_TOKEN_MAP_COUNT = 8
_INTERPOLATION_STEPS = 7


def render_preview(signal_type: Kind, signal: Tensor, as_heat_map: bool = False) -> Image.Image:
    """Return a small RGB image of one signal.

    A series becomes a line plot, a volume its middle slice, and a scene its first view.

    Args:
        signal_type: The type of `signal`.
        signal: One output of `Kind.render_field`, without the batch axis: (C, *size), or
            (V, C, *size) for a scene. Values are in [0, 1], or NaN where missing.
        as_heat_map: Whether to show the mean over channels as a heat map. Ignored for a series.
    """
    values = signal.detach().float().cpu().numpy()
    if len(signal_type.size) == 1:
        return _plot_series(values)
    if values.ndim == 4:
        values = signal_type.select_preview_slice(values)
    is_missing = np.isnan(values).any(axis=0)
    values = np.nan_to_num(values).clip(0, 1)
    if as_heat_map:
        values = apply_colormap(values.mean(0))
    colors = values if len(values) == 3 else np.repeat(values[:1], 3, axis=0)
    colors[:, is_missing] = _MISSING_COLOR
    image = Image.fromarray((255 * colors).round().astype(np.uint8).transpose(1, 2, 0))
    max_height = min(max(image.height, _PREVIEW_HEIGHT), 2 * _PREVIEW_HEIGHT)
    scale = max_height / max(image.height, image.width / 2)
    size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC)


def render_input_preview(signal_type: Kind, signal: Signal) -> tuple[Image.Image, Tensor | None]:
    """Return a preview of one preprocessed input `signal`, dense or partially observed.

    The second result is the (1, 16) camera of the displayed view, or None if there are no views.
    """
    if not isinstance(signal, Observed):
        return render_preview(signal_type, to_unit_range(torch.tensor(signal))), None
    forward_map = signal.forward_map
    if isinstance(forward_map, Views):
        view = signal.values[0, 0].view(*forward_map.size, -1).movedim(2, 0)
        return render_preview(signal_type, view[None]), signal.sensors[0, :1]
    if isinstance(forward_map, Points):
        size = forward_map.size if isinstance(forward_map, Pixels) else signal_type.size
        sums, counts = forward_map.accumulate_pixels(signal, size)
        return render_preview(signal_type, (sums / counts)[0]), None
    return render_preview(signal_type, signal.estimate_grid(signal_type.size)[0]), None


def apply_colormap(values: np.ndarray) -> np.ndarray:
    """Map (H, W) `values` in [0, 1] to (3, H, W) colors in [0, 1]."""
    from matplotlib import colormaps

    return colormaps["inferno"](values)[..., :3].transpose(2, 0, 1)


def _plot_series(series: np.ndarray) -> Image.Image:
    """Plot the first four channels of a (C, length) `series` in [0, 1], with gaps at NaN."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    # The figure is one inch high, so `dpi` is its height in pixels.
    figure = Figure((2, 1), dpi=_PREVIEW_HEIGHT, facecolor=_PLOT_BACKGROUND)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 1), ylim=(-0.055, 1.055))
    axes.set_axis_off()
    positions = (np.arange(series.shape[1]) + 0.5) / series.shape[1]
    for values, color in zip(series, _LINE_COLORS, strict=False):
        axes.plot(positions, values, color=color, linewidth=0.85)
        # A point with no observed neighbor is on no line segment, so it needs a marker.
        is_missing = np.pad(np.isnan(values), 1, constant_values=True)
        is_isolated = is_missing[:-2] & ~is_missing[1:-1] & is_missing[2:]
        axes.plot(positions[is_isolated], values[is_isolated], "o", color=color, markersize=1.6)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def make_image_grid(rows: Sequence[Sequence[Image.Image]]) -> bytes:
    """Arrange `rows` of images in a grid of equal cells, and return it as a PNG file."""
    cell_width = max(image.width for row in rows for image in row) + _GRID_PADDING
    cell_height = max(image.height for row in rows for image in row) + _GRID_PADDING
    grid_width = cell_width * max(map(len, rows)) - _GRID_PADDING
    grid_height = cell_height * len(rows) - _GRID_PADDING
    grid = Image.new("RGB", (grid_width, grid_height), "white")
    for row_index, row in enumerate(rows):
        for column_index, image in enumerate(row):
            grid.paste(image, (column_index * cell_width, row_index * cell_height))
    return write_png(np.array(grid).transpose(2, 0, 1))


def _render_decoded_previews(signal_type: Kind, signals: Tensor) -> list[Image.Image]:
    """Return a preview of each of `signals`, which are in the user's units."""
    return [render_preview(signal_type, signal_type.normalize_values(signal)) for signal in signals]


@torch.no_grad()
def render_token_previews(
    tokenizer: Tokenizer, tokens: Tensor, **decode_options: Any
) -> list[Image.Image]:
    """Decode (B, N, d) `tokens` and return B previews. `decode_options` go to `decode`."""
    defaults = {"cameras": tokenizer.signal_type.make_preview_cameras()}
    signals = tokenizer.decode(tokens, **defaults | decode_options)
    return _render_decoded_previews(tokenizer.signal_type, signals)


def render_token_maps(tokenizer: Tokenizer, tokens: Tensor) -> bytes:
    """Return a PNG file that shows which regions individual tokens affect (TNF Figures 4 and 9).

    It has one row for each signal of the (B, N, d) `tokens`: the decoded signal, then the
    `Tokenizer.token_maps` of up to eight tokens, each normalized by its maximum.
    """
    signal_type, token_count = tokenizer.signal_type, tokens.shape[1]
    # A golden-ratio sequence distributes the indices evenly over a token grid of any shape.
    fractions = ((index * 0.618034 + 0.5) % 1 for index in range(4 * _TOKEN_MAP_COUNT))
    candidates = sorted({int(fraction * token_count) for fraction in fractions})
    maps = tokenizer.token_maps(tokens, candidates, cameras=signal_type.make_preview_cameras())
    maps = maps.flatten(0, -len(signal_type.size) - 2)  # removes a scene's view axis, of length 1
    peaks = maps.flatten(2).amax(dim=2)
    selected = peaks.mean(dim=0).argsort(descending=True)[:_TOKEN_MAP_COUNT].sort().values
    previews = render_token_previews(tokenizer, tokens)
    rows = []
    for preview, signal_maps, signal_peaks in zip(previews, maps, peaks, strict=True):
        normalized = (signal_maps[i, None] / signal_peaks[i].clamp_min(1e-9) for i in selected)
        heat_maps = [render_preview(signal_type, values, as_heat_map=True) for values in normalized]
        rows.append([preview, *heat_maps])
    return make_image_grid(rows)


def render_interpolation(tokenizer: Tokenizer, first: Tensor, last: Tensor) -> bytes:
    """Return a PNG file of the linear interpolation of two (N, d) token sets (TNF Figure 7)."""
    cameras = tokenizer.signal_type.make_preview_cameras()
    signals = tokenizer.interpolate(first, last, _INTERPOLATION_STEPS, cameras=cameras).detach()
    return make_image_grid([_render_decoded_previews(tokenizer.signal_type, signals)])
