"""Images of a predicted standard deviation, with a color bar in the signal's units."""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from tnf_core.evaluation.visualization import apply_colormap, render_preview
from tnf_core.kinds import Kind

_MAX_CHANNELS = 4
_BAR_WIDTH, _LABEL_WIDTH, _FONT_SIZE, _MIN_BAR_HEIGHT = 12, 76, 12, 64


def render_std_rows(signal_type: Kind, stds: Tensor) -> list[list[Image.Image]]:
    """Return rows for `make_image_grid`: a preview of each of `stds`, then their color bar.

    `stds` is the `std` of `Encoder.infer`. Colors share one row, which shows their mean. Other
    channels may differ in their units, so each of the first four has a row. A series is a line
    plot, whose bar is its vertical axis.
    """
    channel_axis, rows = -len(signal_type.size) - 1, []
    if signal_type.is_bounded:
        stds = stds.mean(channel_axis, keepdim=True)
    for channel_stds in stds.split(1, channel_axis)[:_MAX_CHANNELS]:
        maximum = float(channel_stds.nan_to_num(0).max())
        values = channel_stds / max(maximum, torch.finfo(stds.dtype).tiny)
        previews = [render_preview(signal_type, std, as_heat_map=True) for std in values]
        height = max(previews[0].height, _MIN_BAR_HEIGHT)
        rows.append([*previews, _render_color_bar(maximum, height, len(signal_type.size) > 1)])
    return rows


def _render_color_bar(maximum: float, height: int, has_colors: bool) -> Image.Image:
    """Return a vertical scale from 0 to `maximum`: the heat map's colors, or else an axis."""
    image = Image.new("RGB", (_BAR_WIDTH + _LABEL_WIDTH, height), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(_FONT_SIZE)
    if has_colors:
        colors = apply_colormap(np.linspace(1, 0, height)[:, None].repeat(_BAR_WIDTH, axis=1))
        image.paste(Image.fromarray((255 * colors).round().astype(np.uint8).transpose(1, 2, 0)))
    draw.line([(_BAR_WIDTH, 0), (_BAR_WIDTH, height)], "black")
    for fraction, anchor in ((1, "lt"), (0.5, "lm"), (0, "lb")):
        y = round((1 - fraction) * (height - 1))
        draw.line([(_BAR_WIDTH, y), (_BAR_WIDTH + 3, y)], "black")
        label = f"{fraction * maximum:.3g}" + " std" * (fraction == 1)
        draw.text((_BAR_WIDTH + 6, y), label, "black", font, anchor)
    return image
