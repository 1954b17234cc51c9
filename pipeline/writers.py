"""Decodes tokens and writes each signal as a file."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np
import torch
from more_itertools import constrained_batches
from torch import Tensor

from tnf_core.errors import TnfError
from tnf_core.io.storage import Storage
from tnf_core.kinds.base import Frame
from tnf_core.tokenizer import Tokenizer

_PIXELS_PER_BATCH = 1 << 21
_MAX_OUTPUT_PIXELS = 4096 * 4096


class FileWriter:
    """Decodes tokens, and writes each signal in the file format of its signal type.

    Args:
        tokenizer: Decodes the tokens, and provides the signal type.
        output_directory: The directory of the files.
        size: The output size: one length for all axes, or one for each axis. Defaults to the size
            in each signal's frame, or else to the signal type's size.
        views: For scenes, the number of views to render.
        poses: For scenes, the URL of a file with the camera poses to render.
        perceptual: Decode images with the perceptual decoder.

    Raises:
        TnfError: If `size`, `views` or `poses` is invalid, `output_directory` is a file, or the
            perceptual decoder is missing.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        output_directory: Storage,
        size: Sequence[int] | None = None,
        views: int | None = None,
        poses: str | None = None,
        perceptual: bool = False,
    ) -> None:
        signal_type = tokenizer.signal_type
        axis_count = len(signal_type.size)
        if size and len(size) not in (1, axis_count):
            raise TnfError(
                f"--size has {len(size)} dimensions, but the signals have {axis_count}; "
                "pass one number, or one for each dimension"
            )
        self._size = size and [*size] * (axis_count // len(size))
        is_proportional = size and len(size) == 1 and signal_type.has_variable_shape
        self._longer_side = size[0] if size and is_proportional else None
        output_size = self._size or signal_type.size
        pixel_count = math.prod(output_size)
        if self._size and pixel_count > _MAX_OUTPUT_PIXELS:
            raise TnfError(
                f"--size gives {pixel_count} values for each channel, over the limit of "
                f"{_MAX_OUTPUT_PIXELS} (4096x4096); pass a smaller size"
            )
        self.cameras = signal_type.resolve_cameras(views, poses, output_size)
        output_directory.validate_directory()
        self._tokenizer, self.output_directory = tokenizer, output_directory
        self.signal_type = signal_type
        self.rendering_options = {
            "size": self._longer_side or self._size,
            "views": views,
            "poses": poses,
        }
        """The arguments that affect the content of the files."""
        self._perceptual = perceptual
        if perceptual:
            self.rendering_options["perceptual"] = tokenizer.perceptual_fingerprint
        self._thread_pool = ThreadPoolExecutor(4 * torch.get_num_threads())
        self.batch_size = min(max(_PIXELS_PER_BATCH // pixel_count, 1), 512)
        """The number of signals that callers should decode in one call, to limit memory."""

    def get_output_size(self, frame: Frame) -> Sequence[int] | None:
        """Return the requested size, or else the size in `frame`, or None for the default size.

        For images of variable shape, a single requested length is that of the longer side.
        """
        if self._longer_side and (shape := frame.get("size")):
            return [max(round(side * self._longer_side / max(shape)), 1) for side in shape]
        return self._size or frame.get("size")

    @torch.no_grad()
    def write_tokens(
        self, tokens: Tensor | Sequence[Tensor], stems: Sequence[str], frames: Sequence[Frame] = ()
    ) -> None:
        """Decode the (N, d) `tokens` of each of B signals, and call `write_signals`.

        `stems` has B items. `frames` has B items, or none to use empty frames. A frame's `size` is
        the shape of the encoded signal.
        """
        frames = frames or [{}] * len(stems)

        def count_pixels(index: int) -> int:
            shape = frames[index].get("size", self.signal_type.size)
            return max(math.prod(shape), math.prod(self.get_output_size(frames[index]) or shape))

        for batch in constrained_batches(
            range(len(stems)), _PIXELS_PER_BATCH, get_len=count_pixels, strict=False
        ):
            signals: list[Tensor] = []
            for shape, group in groupby(batch, lambda index: frames[index].get("size")):
                indices = list(group)
                size = self._size and self.get_output_size(frames[indices[0]])
                group_tokens = torch.stack([tokens[index] for index in indices])
                decoded = self._tokenizer.decode(
                    group_tokens, size, self.cameras, shape=shape, perceptual=self._perceptual
                )
                signals += decoded.cpu().unbind()
            self.write_signals(
                signals, [stems[index] for index in batch], [frames[index] for index in batch]
            )

    def write_signals(
        self, signals: Iterable[Tensor], stems: Iterable[str], frames: Iterable[Frame]
    ) -> None:
        """Write each of a batch of decoded `signals` to `STEM.EXTENSION`, in parallel threads.

        The signal type chooses the extension, and uses the frame to restore the original layout.
        """

        def write_signal(signal: np.ndarray, stem: str, frame: Frame) -> None:
            extension, content = self.signal_type.write(signal, frame)
            self.output_directory.write(f"{stem}.{extension}", content)

        arrays = (signal.cpu().numpy() for signal in signals)
        list(self._thread_pool.map(write_signal, arrays, stems, frames))
