"""Parses the dates and times of a table's time axis."""

import re
from contextlib import suppress
from datetime import datetime, time

_TIME_OF_DAY_PATTERN = re.compile(
    r"(.*?)(?:^|T|,? +)(\d\d?)(:\d\d(?::\d\d(?:[.,]\d+)?)?) ?([AP]M)? ?(Z|UTC|[+-][\d:]+)?",
    re.IGNORECASE,
)
# The formats apply after each separator is replaced with a hyphen.
_DATE_FORMATS = (
    *("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%y-%m-%d", "%d-%m-%y", "%m-%d-%y", "%Y-%m", "%m-%Y"),
    *("%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%d-%b-%y", "%Y-%b-%d", "%Y-%b"),
    *("%b-%Y", "%B-%Y", "%b-%y"),
)
_COMPACT_DATE_PATTERN = re.compile(r"(19|20)\d\d(\d\d){1,5}")
_COMPACT_FORMAT = "%Y%m%d%H%M%S"
_QUARTER_PATTERN = re.compile(r"(\d{4})[- ]?Q([1-4])")


def parse_timestamps(cells: list[str]) -> list[list[datetime]]:
    """Return each interpretation of `cells` as dates, such as day-first and month-first.

    The result is empty if no single format matches all `cells`.
    """
    if all(map(_COMPACT_DATE_PATTERN.fullmatch, cells)):
        with suppress(ValueError):
            return [[datetime.strptime(cell, _COMPACT_FORMAT[: len(cell) - 2]) for cell in cells]]
        return []
    with suppress(ValueError):
        return [[*map(datetime.fromisoformat, cells)]] if not cells[0].isdecimal() else []
    try:
        dates, times = zip(*map(_split_timestamp, cells), strict=True)
    except ValueError:
        return []
    interpretations = []
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            parsed_dates = {
                date: datetime.strptime(date, date_format) for date in dict.fromkeys(dates)
            }
            interpretations.append(
                [*map(datetime.combine, map(parsed_dates.__getitem__, dates), times, strict=True)]
            )
    return interpretations


def parse_clock_seconds(cells: list[str]) -> list[float] | None:
    """Return times such as `9:30` or `1:00 PM` in seconds, or None if `cells` has other text."""
    all_seconds = []
    for cell in cells:
        match = _TIME_OF_DAY_PATTERN.fullmatch(cell)
        if not match or match[1]:
            return None
        minutes, _, seconds = match[3][1:].replace(",", ".").partition(":")
        all_seconds.append(3600 * _get_hour(match) + 60 * int(minutes) + float(seconds or 0))
    return all_seconds


def _get_hour(match: re.Match[str]) -> int:
    """Return the 24-hour clock's hour for a match of `_TIME_OF_DAY_PATTERN`."""
    hour = int(match[2])
    return hour % 12 + 12 * (match[4].upper() == "PM") if match[4] else hour


def _split_timestamp(cell: str) -> tuple[str, time]:
    """Return the hyphenated date of `cell`, and its time. Raises `ValueError` for a bad time."""
    if quarter := _QUARTER_PATTERN.fullmatch(cell):
        return f"{quarter[1]}-{3 * int(quarter[2])}", time()
    date, time_of_day = cell, time()
    if match := _TIME_OF_DAY_PATTERN.fullmatch(cell):
        offset = (match[5] or "").upper().replace("UTC", "Z")
        date, time_of_day = (
            match[1],
            time.fromisoformat(f"{_get_hour(match):02d}{match[3]}{offset}"),
        )
    return re.sub(r"[-/., ]+", "-", date), time_of_day
