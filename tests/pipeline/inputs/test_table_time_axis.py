import numpy as np
import pandas as pd
import pytest

from pipeline.inputs.csv.header import TableOptions
from pipeline.inputs.csv.series import parse_series_table
from tnf_core import TnfError

ROW_SELECTIONS = {
    "sorted": np.arange(48),
    "descending": np.arange(48)[::-1],
    "shuffled": np.random.default_rng(0).permutation(48),
    "gap": np.r_[0:10, 30:48],
}


def read_column(times, values=None, **options):
    values = np.arange(len(times)) if values is None else values
    content = pd.DataFrame({"date": times, "load": values}).to_csv(index=False).encode()
    (series,) = parse_series_table(content, "t.csv", TableOptions(series="columns", **options))
    return series.values


@pytest.mark.parametrize("selection", ROW_SELECTIONS)
@pytest.mark.parametrize(
    ("frequency", "time_format"),
    [
        ("h", "%Y-%m-%d %H:%M:%S%z"),
        ("h", "%m/%d/%Y %I:%M %p"),
        ("D", "%Y-%m-%dT%H:%M:%S%z"),
        ("D", "%d.%m.%Y"),
        ("D", "%m/%d/%y"),
        ("D", "%b %d, %Y"),
        ("D", "%Y%m%d"),
        ("MS", "%Y-%m"),
        ("ME", "%d/%m/%Y"),
        ("BME", "%Y-%m-%d"),
        ("YS", "%Y"),
    ],
)
def test_rows_are_sorted_and_missing_times_become_nan(selection, frequency, time_format):
    rows = ROW_SELECTIONS[selection]
    # The daily and the first hourly range include the start of daylight saving time.
    timezone = "Europe/Berlin" if "%z" in time_format else None
    times = pd.date_range("2024-03-30", periods=48, freq=frequency, tz=timezone)
    expected = np.where(np.isin(np.arange(48), rows), np.arange(48) + 0.5, np.nan)
    actual = read_column(times.strftime(time_format)[rows], rows + 0.5, id_column=["date"])
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("selection", ROW_SELECTIONS)
@pytest.mark.parametrize("series", ["rows", "columns"])
def test_time_axis_is_detected_in_either_orientation(selection, series):
    times = pd.date_range("2024-03-01", periods=48, freq="h")
    frame = pd.DataFrame({"a": np.arange(48) + 0.5}, times).iloc[ROW_SELECTIONS[selection]]
    content = (frame if series == "columns" else frame.T).to_csv().encode()
    (actual,) = parse_series_table(content, "t.csv", TableOptions(series=series))
    np.testing.assert_equal(actual.values, frame["a"].reindex(times).to_numpy())


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (["22:00", "23:00", "0:00", "1:00"], [0, 1, 2, 3]),
        (["10:00:01", "10:01:00", "10:02:02", "10:04:00"], [0, 1, 2, np.nan, 3]),
        (["0.000", "0.004", "0.008", "0.012", "0.016", "0.020", "0.023"], [*range(7)]),
        (["2024Q1", "2023Q4", "2023Q3", "2023Q1"], [3, np.nan, 2, 1, 0]),
        (["01/01/2024", "01/02/2024", "01/03/2024"], [0, 1, 2]),
    ],
)
def test_clock_times_jitter_and_quarters_are_aligned(times, expected):
    np.testing.assert_equal(read_column(times, id_column=["date"]), expected)


def test_separate_date_and_time_columns_are_joined():
    content = b"date,time,a\n2024-01-02,01:00,3\n2024-01-01,23:00,1\n2024-01-01,22:00,0\n"
    options = TableOptions(series="columns", id_column=["date", "time"])
    np.testing.assert_equal(
        parse_series_table(content, "t.csv", options)[0].values, [0, 1, np.nan, 3]
    )


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2024", "02/01/2024", "01/01/2024", "03/01/2024"], "day, the month or the year"),
        (["2024-01-01", "2024-01-02", "2024-01-02"], "'2024-01-02' twice"),
        (["2024-01-01", "2024-01-02", "2024-01-32"], "for example '2024-01-32'"),
        (["2024-01-01", "2024-01-02", "2024-01-03", "2204-01-04"], "not evenly spaced"),
        (["0", "1", "2", "3.5", "7.1"], "not evenly spaced"),
        (np.cumsum([0.81] * 20 + [1.13] * 20), "not evenly spaced"),
        (["3:00", "1:00", "2:00"], "add the date"),
    ],
)
def test_ambiguous_or_irregular_time_axis_is_rejected(times, message):
    with pytest.raises(TnfError, match=message):
        read_column(times, id_column=["date"])
