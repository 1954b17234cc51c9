"""Recognizes, formats and converts CF times: numbers with units such as `days since 1850-1-1`."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tnf_core.formats.fields.source import import_extra

_TIME_NAMES = ("t", "date", "day", "month", "year")


def is_time_dimension(name: str, attrs: Mapping[str, Any]) -> bool:
    """Return whether the dimension `name`, whose coordinate has `attrs`, is time."""
    has_time_name = "time" in name.lower() or name.lower() in _TIME_NAMES
    return has_time_name or attrs.get("axis") == "T" or _has_epoch(attrs)


def _has_epoch(attrs: Mapping[str, Any]) -> bool:
    return " since " in str(attrs.get("units", ""))


def _get_time_options(attrs: Mapping[str, Any]) -> tuple[str, str]:
    return attrs["units"], attrs.get("calendar", "standard")


def decode_times(values: np.ndarray, attrs: Mapping[str, Any]) -> np.ndarray | None:
    """Return `values` as cftime dates, or None if `attrs` have no valid units and calendar."""
    if not _has_epoch(attrs) or not np.isfinite(values).all():
        return None
    import_extra("cftime", "netcdf")
    xarray = import_extra("xarray", "netcdf")
    units, calendar = _get_time_options(attrs)
    if units.startswith("nanoseconds"):  # xarray writes these, but cftime cannot parse them.
        values, units = values // 1000, units.replace("nano", "micro")
    with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
        return xarray.coding.times.decode_cf_datetime(values, units, calendar, use_cftime=True)
    return None


def format_times(values: np.ndarray, attrs: Mapping[str, Any]) -> list[str]:
    """Return each of `values` in ISO 8601, in its own calendar, or else as a number."""
    if (dates := decode_times(values, attrs)) is None:
        return list(map(str, values.tolist()))
    return [date.isoformat() for date in dates]


def convert_times(
    values: np.ndarray, attrs: Mapping[str, Any], target_attrs: Mapping[str, Any]
) -> np.ndarray:
    """Return `values`, which have `attrs`, in the units of `target_attrs`.

    Raises `ValueError` if the units differ and cannot be converted, or the calendars differ.
    """
    if all(attrs.get(name) == target_attrs.get(name) for name in ("units", "calendar")):
        return values
    dates, origin = decode_times(values, attrs), decode_times(np.zeros(1), target_attrs)
    if dates is None or origin is None or dates.flat[0].calendar != origin[0].calendar:
        old, new = ((x.get("units"), x.get("calendar")) for x in (attrs, target_attrs))
        raise ValueError(f"the units and calendar {old} cannot be converted to {new}")
    return import_extra("cftime", "netcdf").date2num(dates, *_get_time_options(target_attrs))
