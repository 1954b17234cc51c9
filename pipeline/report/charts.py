"""Plots the report's charts as SVG."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_COLOR = "#1f5fbf"


def _create_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure((4.8, 2.6)).add_axes((0.18, 0.19, 0.79, 0.77), xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.ticklabel_format(useOffset=False)
    return axes


def _render_svg(axes: Axes) -> bytes:
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()


def plot_histogram(psnr: np.ndarray) -> bytes:
    """Return an SVG histogram of `psnr`, which has shape `(row_count,)` and is in dB."""
    axes = _create_axes("PSNR (dB)", "Rows")
    axes.stairs(*np.histogram(psnr.astype(float), 40), fill=True, color=_COLOR)
    return _render_svg(axes)


def plot_curve(history: Sequence[dict[str, float]]) -> bytes:
    """Return an SVG plot of `psnr`, or else `loss`, against `step` for a training `history`."""
    metric, y_label = ("psnr", "PSNR (dB)") if "psnr" in history[-1] else ("loss", "Loss")
    axes = _create_axes("Step", y_label)
    steps, scores = [entry["step"] for entry in history], [entry[metric] for entry in history]
    axes.plot(steps, scores, ".-", color=_COLOR)
    return _render_svg(axes)
