import numpy as np
import pandas as pd
import pytest
from numpy import nan

from pipeline.inputs.csv.header import TableOptions
from pipeline.inputs.csv.series import parse_series_table
from tnf_core import TnfError


def read_values(text, **options):
    return [
        row.values for row in parse_series_table(text.encode(), "t.csv", TableOptions(**options))
    ]


@pytest.mark.parametrize("series", ["rows", "columns"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_pandas_export_keeps_trailing_missing_values(series, delimiter):
    expected = np.random.default_rng(0).random((4, 6)).round(2)
    expected[1, 3:] = expected[3, 5:] = nan
    frame = pd.DataFrame(expected if series == "rows" else expected.T).add_prefix("v")
    np.testing.assert_equal(read_values(frame.to_csv(sep=delimiter), series=series), [*expected])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,5,3,,,\n", [[1, 5, 3, nan, nan, nan]]),
        ("1,5,3,2\n4,1,,\n7,2\n", [[1, 5, 3, 2], [4, 1, nan, nan], [7, 2]]),
        ("1,5,3,\n4,1,,\n7,2,\n", [[1, 5, 3], [4, 1, nan], [7, 2]]),
        ("a,b,c,d\n1,5,3,\n4,1,2,\n", [[1, 5, 3, nan], [4, 1, 2, nan]]),
        ("a,b,c,,\n1,5,3,,\n4,1,,,\n", [[1, 5, 3], [4, 1, nan]]),
        ("1 5 3  \n4 1 2\n", [[1, 5, 3], [4, 1, 2]]),
    ],
)
def test_empty_cells_are_missing_values_and_absent_cells_shorten_the_series(text, expected):
    np.testing.assert_equal(read_values(text), expected)


LATER_DAYS = "2024-01-02,1.5,7\n2024-01-03,0.5,9\n"


@pytest.mark.parametrize(
    "header", ["", "date,a,b\n", "Title\ndate,a,b\n,kW,EUR\n", "date,a,b\n-,-,-\n"]
)
@pytest.mark.parametrize("marker", ["", "NA"])
def test_first_data_row_without_numbers_is_kept(header, marker):
    text = f"{header}2024-01-01,{marker},{marker}\n{LATER_DAYS}"
    np.testing.assert_equal(read_values(text, series="columns"), [[nan, 1.5, 0.5], [nan, 7, 9]])


@pytest.mark.parametrize("header", ["", "a,b\n"])
def test_first_row_of_missing_value_markers_is_kept(header):
    actual = read_values(f"{header}NaN,NaN\n5,2\n1,7\n3,4\n", series="columns")
    np.testing.assert_equal(actual, [[nan, 5, 1, 3], [nan, 2, 7, 4]])


@pytest.mark.parametrize("header", ["", "date,a,b\n"])
@pytest.mark.parametrize("cells", ["-,-", "-,5", "error,error", "error,5"])
def test_first_data_row_with_text_is_rejected(header, cells):
    with pytest.raises(TnfError, match="is not a number; write NaN"):
        read_values(f"{header}2024-01-01,{cells}\n{LATER_DAYS}", series="columns")


@pytest.mark.parametrize(
    ("first_lines", "message"),
    [
        ("cat,-,-,-", "line 1: '-' is not a number"),
        ("cat,0.5,,", "line 1 may be a title or a series"),
        ("cat,error,0.5,0.1", "line 1 has both numbers and 'error'"),
        ("fox,0.2,error,0.1", "line 1 has both numbers and 'error'"),
        ("label,a,b,c\ncat,,,", "line 2 has no values"),
    ],
)
def test_first_labeled_row_is_not_dropped(first_lines, message):
    with pytest.raises(TnfError, match=message):
        read_values(f"{first_lines}\ncat,0.5,0.1,0.7\ndog,0.3,0.9,0.2\n", label_column="0")
