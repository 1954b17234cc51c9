"""Reads a table of stations as point observations of a field."""

import logging
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np

from pipeline.inputs.csv.cells import NUMBER_PATTERN
from pipeline.inputs.csv.header import TIME_COLUMN_NAMES, AmbiguousTableError
from pipeline.inputs.csv.named_columns import NamedColumns
from pipeline.inputs.csv.timestamps import parse_timestamps
from pipeline.inputs.stations.positions import find_coordinate_column, locate_rows
from tnf_core.errors import TnfError
from tnf_core.formats.fields.dataset import get_output_name
from tnf_core.kinds import Field

log = logging.getLogger("tnf")

# The distance from the training range, in widths of that range, beyond which the median of a
# column must be in other units, and beyond which a single value must be a fill value.
_MAX_MEDIAN_DISTANCE, _MAX_VALUE_DISTANCE = 0.5, 5
_MAX_REPORTED_LINES = 10


class Stations(NamedTuple):
    """The K usable rows of a table."""

    coords: np.ndarray
    """(K, D), in [0, 1]."""
    values: np.ndarray
    """(K, C), in the user's units, with NaN where a row has no value."""
    time_indices: np.ndarray
    """(K,): each row's index in `times`, or 0 without a time column."""
    times: np.ndarray | None
    """The distinct values of the time column, or None if there is none."""
    skipped_lines: dict[str, list[int]]
    """The line numbers of the other rows, by the reason."""


def read_stations(content: bytes, url: str, signal_type: Field) -> Stations:
    """Parse the table `content` from `url`, and log a warning about the rows that are skipped.

    Raises:
        TnfError: If the table is malformed, lacks a column, has values that cannot be in the
            field's units, or has no usable row.
    """
    try:
        stations = _parse_table(NamedColumns(content, url), signal_type)
    except AmbiguousTableError as error:
        raise TnfError(f"{url}{error}") from None
    reports = [_format_skipped_lines(*item) for item in stations.skipped_lines.items()]
    if not len(stations.coords):
        raise TnfError(
            f"{url} has no usable station: {'; '.join(reports)}; check the names, the order and "
            "the units of its coordinate columns"
        )
    if reports:
        log.warning("%s: skipped stations: %s", url, "; ".join(reports))
    return stations


def _format_skipped_lines(reason: str, line_numbers: list[int]) -> str:
    listed = ", ".join(map(str, line_numbers[:_MAX_REPORTED_LINES]))
    ellipsis = ", ..." * (len(line_numbers) > _MAX_REPORTED_LINES)
    return f"{len(line_numbers)} {reason} (line{'s' * (len(line_numbers) > 1)} {listed}{ellipsis})"


def _parse_table(table: NamedColumns, signal_type: Field) -> Stations:
    grid, size = signal_type.get_grid(), np.array(signal_type.size)
    dataset = signal_type.to_dataset(np.zeros((signal_type.channels, *size), np.float32))
    positions = locate_rows(table, dataset, grid.grid_dims)
    values, has_value = _parse_values(table, signal_type, dataset)
    coords = (positions + 0.5) / size
    cells = (np.nan_to_num(coords).clip(0, 1) * size).astype(int).clip(max=size - 1)
    unmasked_values = np.where(signal_type.get_static_mask()[:, *cells.T].T, np.nan, values)
    conditions = {
        "without a value": ~has_value,
        "without a coordinate": np.isnan(coords).any(axis=1),
        "outside the grid": ((coords < 0) | (coords > 1)).any(axis=1),
        "outside the grid's levels": np.isnan(values).all(axis=1),
        "in masked cells": np.isnan(unmasked_values).all(axis=1),
    }
    is_used, skipped_lines = np.ones(len(coords), bool), {}
    for reason, is_skipped in conditions.items():
        if (is_skipped & is_used).any():
            skipped_lines[reason] = table.line_numbers[is_skipped & is_used].tolist()
            is_used &= ~is_skipped
    times, time_indices = None, np.zeros(len(coords), int)
    time_names = [name for name in (grid.sample_dim, *sorted(TIME_COLUMN_NAMES)) if name]
    if time_column := table.find_column(name for name in time_names if name not in dataset.dims):
        times, time_indices = np.unique(_parse_times(table, time_column), return_inverse=True)
    return Stations(coords[is_used], values[is_used], time_indices[is_used], times, skipped_lines)


def _parse_values(
    table: NamedColumns, signal_type: Field, dataset: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (row_count, C) values, and whether each row has any, even at an unknown level."""
    grid, row_count = signal_type.get_grid(), len(table.line_numbers)
    values = np.full((row_count, signal_type.channels), np.nan)
    has_value = np.zeros(row_count, bool)
    names = {name: get_output_name(name) for name in grid.variables}
    columns = {name: table.find_column([names[name]]) for name in names}
    if not any(columns.values()):
        raise AmbiguousTableError(
            f" has no column named after a variable; its columns are {', '.join(table.names)}, "
            f"and the variables are {', '.join(names.values())}"
        )
    for name, channels in grid.get_channel_slices().items():
        if not (column := columns[name]):
            continue
        numbers = table.parse_numbers(column)
        has_value |= ~np.isnan(numbers)
        ranges = np.array(signal_type.range[channels])
        _validate_units(table, column, numbers, ranges.min(), ranges.max(), dataset[names[name]])
        is_match = np.ones((row_count, 1), bool)
        for dim in grid.get_channel_dims(name):
            is_match = (is_match[:, :, None] & _match_levels(table, dataset[dim])[:, None]).reshape(
                row_count, -1
            )
        values[:, channels] = np.where(is_match, numbers[:, None], np.nan)
    return values, has_value


def _match_levels(table: NamedColumns, coordinate: Any) -> np.ndarray:
    """Return (row_count, level_count) booleans: whether each row is at each of the levels."""
    if column := find_coordinate_column(table, coordinate):
        if coordinate.dtype.kind not in "fiu":
            return np.equal.outer(np.array(table.get_cells(column)), coordinate.values.astype(str))
        return np.isclose(table.parse_numbers(column)[:, None], coordinate.values, 1e-4, 0)
    if len(coordinate) == 1:
        return np.ones((len(table.line_numbers), 1), bool)
    raise AmbiguousTableError(
        f" has no column {coordinate.name!r}; add one with each row's level, from "
        f"{coordinate.values[0]} to {coordinate.values[-1]}"
    )


def _validate_units(
    table: NamedColumns, column: str, numbers: np.ndarray, low: float, high: float, variable: Any
) -> None:
    """Raise `AmbiguousTableError` if `numbers` are far outside the training range."""
    distances = np.abs(numbers - numbers.clip(low, high)) / (high - low or np.inf)
    if np.isnan(distances).all():
        return
    expected = f"the training values, {low:g} to {high:g} {variable.attrs.get('units', '')}".strip()
    if np.nanmedian(distances) > _MAX_MEDIAN_DISTANCE:
        raise AmbiguousTableError(
            f": the column {column!r} has the median {np.nanmedian(numbers):g}, far from "
            f"{expected}; convert its units"
        )
    if distances[row := np.nanargmax(distances)] > _MAX_VALUE_DISTANCE:
        raise AmbiguousTableError(
            f", line {table.line_numbers[row]}: {numbers[row]:g} in the column {column!r} is far "
            f"from {expected}; write NaN for a missing value"
        )


def _parse_times(table: NamedColumns, column: str) -> np.ndarray:
    """Return the column as numbers, as dates if they are unambiguous, or else as text."""
    cells = table.get_cells(column)
    if "" in cells:
        raise AmbiguousTableError(
            f", line {table.line_numbers[cells.index('')]} has no value in the column {column!r}; "
            "add it, or delete the column if all rows are of one time"
        )
    if all(map(NUMBER_PATTERN.fullmatch, cells)):
        return table.parse_numbers(column)
    interpretations = set(map(tuple, parse_timestamps(cells)))
    if len(interpretations) != 1:
        return np.array(cells)
    dates = (
        date.replace(tzinfo=None) - (date.utcoffset() or timedelta())
        for date in interpretations.pop()
    )
    return np.array([*dates], "datetime64[us]")
