"""Maps the cells of a time axis to indices in an evenly spaced series."""

from datetime import UTC, datetime

import numpy as np
from more_itertools import duplicates_everseen

from pipeline.inputs.csv.cells import NUMBER_PATTERN, parse_values
from pipeline.inputs.csv.header import AmbiguousTableError
from pipeline.inputs.csv.timestamps import parse_clock_seconds, parse_timestamps

_SECONDS_PER_DAY = 86_400
# The largest deviation of an interval from a multiple of the step, in steps. It allows for clock
# jitter, rounded times, and the 23-hour day of daylight saving time.
_STEP_TOLERANCE = 0.26
# Irregular times fit a sufficiently fine grid, but most of its points are then missing.
_MAX_POINTS_PER_TIMESTAMP = 10
# Monthly data may be dated on the first or last business day of each month.
_MAX_DAY_OF_MONTH_RANGE = 5


def compute_time_indices(cells: list[str]) -> np.ndarray:
    """Return the index of each of `cells` in an ascending, evenly spaced grid that starts at 0.

    Raises:
        AmbiguousTableError: If the times are unparsable, ambiguous, repeated or irregular.
    """
    if (duplicate := next(duplicates_everseen(cells), None)) is not None:
        raise AmbiguousTableError(
            f" has the time {duplicate!r} twice; delete one, convert local times to UTC, or put "
            "each series in a separate column"
        )
    if len(cells) == 1:
        return np.zeros(1, int)
    candidates = [*map(_fit_grid, _parse_times(cells))]
    if not (grids := [grid for grid in candidates if grid is not None]):
        raise AmbiguousTableError(
            f": the times from {cells[0]!r} to {cells[-1]!r} are not evenly spaced, or over 90% "
            "are missing; resample the table, save each series as an .npz of coords and values, "
            "or delete the times to use the values in file order"
        )
    gapless_grids = [grid for grid in grids if grid.max() == len(cells) - 1]
    grids = gapless_grids or grids
    if not all(np.array_equal(grids[0], grid) for grid in grids) or (
        not gapless_grids and len(grids) < len(candidates)
    ):
        raise AmbiguousTableError(
            f": dates such as {cells[-1]!r} may start with the day, the month or the year; "
            "write them as YYYY-MM-DD"
        )
    return grids[0]


def _parse_times(cells: list[str]) -> list[np.ndarray]:
    """Return each interpretation of `cells` as numbers on a linear scale."""
    if interpretations := parse_timestamps(cells):
        return [*map(_convert_timestamps, interpretations)]
    if all(map(NUMBER_PATTERN.fullmatch, cells)):
        return [parse_values(cells)]
    if (seconds := parse_clock_seconds(cells)) is None:
        invalid_cells = (cell for cell in cells if not parse_timestamps([cell]))
        raise AmbiguousTableError(
            f": cannot parse the times in one format, for example {next(invalid_cells, cells[0])!r}"
            "; write all of them as YYYY-MM-DD HH:MM:SS, or as numbers"
        )
    intervals = np.diff(seconds)
    if (intervals > 0).all() or (intervals < 0).all():
        return [np.array(seconds)]
    if np.ptp(intervals % _SECONDS_PER_DAY) < 1e-6:
        return [np.unwrap(seconds, period=_SECONDS_PER_DAY)]
    raise AmbiguousTableError(
        f": times such as {cells[0]!r} are unsorted or pass midnight; add the date to each"
    )


def _convert_timestamps(timestamps: list[datetime]) -> np.ndarray:
    """Return `timestamps` in months if they are monthly or coarser, and otherwise in seconds."""
    months = [12 * timestamp.year + timestamp.month for timestamp in timestamps]
    day_range = np.ptp([timestamp.day for timestamp in timestamps])
    if len(set(months)) == len(months) and day_range <= _MAX_DAY_OF_MONTH_RANGE:
        return np.array(months, float)
    aware = [timestamp.replace(tzinfo=timestamp.tzinfo or UTC) for timestamp in timestamps]
    return np.array([(timestamp - aware[0]).total_seconds() for timestamp in aware])


def _fit_grid(times: np.ndarray) -> np.ndarray | None:
    """Return the index of each of `times` in an evenly spaced grid, or None if there is none."""
    order = np.argsort(times)
    intervals = np.diff(times[order])
    if not (np.isfinite(intervals) & (intervals > 0)).all():
        return None
    for estimate in (np.quantile(intervals, 0.5, method="lower"), intervals.min()):
        step = intervals[np.rint(intervals / estimate) == 1].mean()
        step_counts = np.maximum(np.rint(intervals / step), 1)
        is_regular = (abs(intervals / step - step_counts) <= _STEP_TOLERANCE).all()
        # Small deviations accumulate if the sampling rate changes.
        drift = intervals.cumsum() / intervals.sum() * step_counts.sum() - step_counts.cumsum()
        if (
            is_regular
            and abs(drift).max() < 1
            and step_counts.sum() < _MAX_POINTS_PER_TIMESTAMP * len(times)
        ):
            indices = np.zeros(len(times), int)
            indices[order[1:]] = step_counts.cumsum()
            return indices
    return None


def align_values(values: np.ndarray, time_indices: np.ndarray | None) -> np.ndarray:
    """Return a series with `values` at the leading `time_indices`, and NaN at the other indices.

    If `time_indices` is None, `values` is returned unchanged.
    """
    if time_indices is None:
        return values
    indices = time_indices[: len(values)]
    series = np.full(indices.max() + 1, np.nan)
    series[indices] = values
    return series
