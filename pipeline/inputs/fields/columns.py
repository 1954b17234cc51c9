"""The index columns that record which part of which source a row of a field store holds."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tnf_core.formats.fields.description import Description, pack_mask
from tnf_core.formats.fields.layout import is_time
from tnf_core.formats.fields.source import Region
from tnf_core.formats.fields.times import format_times
from tnf_core.kinds import Field

# Of a larger coordinate that differs from the model's, each row stores only its own part.
_MAX_REPEATED_COORDINATE_SIZE = 4096


class ColumnBuilder:
    """Computes the keys and index columns of the samples of one source, named `filename`."""

    def __init__(self, signal_type: Field, description: Description, filename: str) -> None:
        self._description, self._filename = description, filename
        self._grid_dims = description.grid_dims if not signal_type.has_shared_grid else ()
        reference = signal_type.grid or description
        stored = description.drop_steps()
        coords = {
            name: item.model_copy(update={"data": None})
            if math.prod(item.get_shape(stored.sizes)) > _MAX_REPEATED_COORDINATE_SIZE
            and item.data != getattr(reference.coords.get(name), "data", None)
            else item
            for name, item in stored.coords.items()
        }
        patch = stored.model_copy(update={"coords": coords}).compute_patch(reference)
        self._patch = json.dumps(patch) if patch else None
        self._row_coords = {
            name: (item.dims, description.read_coordinate(name))
            for name, item in coords.items()
            if item.data is None
        }
        self._static_mask = signal_type.get_static_mask() if signal_type.mask else None
        self.times: Sequence[str] | None = None
        """The time of each step, if the sample dimension is time and has a coordinate."""
        if (dim := description.sample_dim) and dim in coords and is_time(description, dim):
            self.times = format_times(description.read_coordinate(dim), coords[dim].attrs)
        # A time identifies its step also after the file is extended at the start.
        has_unique_times = self.times and len(set(self.times)) == len(self.times)
        self._step_names = self.times if has_unique_times else None

    def format_key(self, step: int, start: Sequence[int]) -> str:
        """Return a key such as `sst.nc/2006-04-16T00:00:00/lat=0,lon=64`."""
        parts = [self._filename]
        if self._description.sample_dim:
            parts.append(self._step_names[step] if self._step_names else str(step))
        if self._grid_dims:
            parts.append(",".join(map("{}={}".format, self._grid_dims, start, strict=True)))
        return "/".join(parts)

    def build_columns(self, step: int, region: Region, mask: np.ndarray | None) -> dict[str, Any]:
        """Return the columns of the sample at `region`. `mask` is None if no value is missing."""
        coords = {
            name: values[tuple(region.get(dim, slice(None)) for dim in dims)].tolist()
            for name, (dims, values) in self._row_coords.items()
        }
        if (static_mask := self._static_mask) is not None:
            mask = np.zeros_like(static_mask) if mask is None else mask
            mask = None if np.array_equal(mask, static_mask) else mask
        return {
            "time": self.times[step] if self.times else None,
            "step": step,
            "position": [region[dim].start for dim in self._description.grid_dims],
            "mask": None if mask is None else pack_mask(mask),
            "coordinates": json.dumps(coords) if coords else None,
            "description": self._patch,
        }
