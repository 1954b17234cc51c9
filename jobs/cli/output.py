"""Formats what the command line prints."""

import logging
from typing import Any, override

from pipeline.progress_bars import hide_progress_bar

_MAX_LISTED_CLASSES = 10


def escape_control_characters(text: str) -> str:
    """Return `text` on one line, with the characters that a terminal would interpret escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _LineFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        return f"tnf: {level}{escape_control_characters(record.getMessage())}"


class _LineHandler(logging.StreamHandler[Any]):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        with hide_progress_bar():
            super().emit(record)


def configure_logging() -> None:
    """Print the `tnf` logger's records to stderr, one line each."""
    log, handler = logging.getLogger("tnf"), _LineHandler()
    handler.setFormatter(_LineFormatter())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


def format_store_summary(summary: dict[str, Any]) -> str:
    """Return the result of `api.inspect` as a two-column table."""
    classes, psnr = summary["classes"], summary["mean_psnr"]
    class_list = ", ".join(classes[:_MAX_LISTED_CLASSES]) or "-"
    if len(classes) > _MAX_LISTED_CLASSES:
        class_list += f", ... ({len(classes)})"
    fields = summary | {
        "tokens": "x".join(map(str, summary["tokens"])),
        "size": "x".join(map(str, summary["size"])),
        "classes": class_list,
        "cropped_fraction": f"{summary['cropped_fraction']:.1%}",
        "mean_psnr": "-" if psnr is None else f"{psnr:.2f} dB",
    }
    if cell_size := fields.pop("cell_size"):
        fields["tokens"] = f"f{cell_size}c{summary['tokens'][1]}"
    if fields.pop("variable_length"):
        fields["size"] = "variable"
    lines = (f"{name:<19}{escape_control_characters(str(value))}" for name, value in fields.items())
    return "\n".join(lines)
