import numpy as np
import pandas as pd
import pytest

from pipeline.inputs.csv.header import TableOptions
from pipeline.inputs.csv.series import parse_series_table
from tnf_core import TnfError

CLEAN = "cat,0.5,-1.25,3e-2\ndog,2.5,,0.75\ncat,1.5,0.5\n"
EXPECTED = [("cat", [0.5, -1.25, 0.03]), ("dog", [2.5, np.nan, 0.75]), ("cat", [1.5, 0.5])]


def read_labeled_series(text, column="0", header=None):
    content = text if isinstance(text, bytes) else text.encode()
    return [
        (row.label, row.values)
        for row in parse_series_table(content, "t.csv", TableOptions(column, header=header))
    ]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "class,a,b,c\n" + CLEAN,
        "class,1,2,5\n" + CLEAN,
        "My series,2026\n\nclass,a,b,c\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace(",,", ",NaN,").replace("\n", ",\n").replace(",", ", "),
        CLEAN.replace("cat", '"cat"').replace("-1.25", '"-1.25"'),
    ],
    ids=[
        "commas",
        "tabs",
        "decimal commas",
        "Windows",
        "header",
        "times",
        "title",
        "gaps",
        "quotes",
    ],
)
def test_table_dialects_give_the_same_series(text):
    np.testing.assert_equal(
        read_labeled_series(text), [(label, np.array(row)) for label, row in EXPECTED]
    )


def test_label_column_accepts_a_name_or_index_and_pandas_index_is_skipped():
    text = ",0,1,Label\n0,0.5,0.7,1.0\n1,0.1,0.2,2.0\n"
    for column in ("label", "3"):
        np.testing.assert_equal(
            read_labeled_series(text, column), [("1", [0.5, 0.7]), ("2", [0.1, 0.2])]
        )


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("400,410,450,700\n0.5,0.1,0.9,0.3\n", None, "--header or --no-header"),
        ("label,p0,p1,p2\n1,0,255,3\n", None, "--label-column label"),
        ("a b c\n1 0.5 0.1 0.3\n", None, "more cells than the header"),
        ("t,v\n0.1,5.5\n0.2,1.5\n0.3,2.5\n0.4,0.5\n", None, "--series columns"),
        (CLEAN + "Total,4.5,1,2\n", "0", "is a summary row"),
        ("1,0.5,0.2,0.3\n2,0.1,0.3,0.1\n1,0.7,0.1,0.2\n2,0.4,0.8,0.5\n", None, "--label-column 0"),
        (CLEAN, None, "line 1: 'cat' is not a number"),
        ("a;1,234;5,678;2,000\n", "0", "decimal or a thousands comma"),
        ("a;1.234;0,5;0,2\n", "0", "thousands separators"),
        ("a;1.234;2.500;980\n", "0", "decimal or a thousands point"),
        ("007,0.2,0.5\n7,0.1,0.3\n", "0", "the labels 007 and 7"),
        (CLEAN + "dog,1.0,oops\n", "0", "line 4: 'oops'"),
        (CLEAN + "The end\n", "0", "line 4 has no values"),
        ("0.5,0.2,0.3\n", "3", "no single column '3'"),
        ("place,2020,2019,2018\n" + "".join(f"p{n},{n},9,1\n" for n in range(5)), None, "--header"),
        (CLEAN, "kind", "no single column 'kind'"),
        (CLEAN.encode("utf-16"), "0", "UTF-8"),
        ("", None, "no rows"),
    ],
)
def test_ambiguous_table_error_names_the_cause(text, column, message):
    with pytest.raises(TnfError, match=message):
        read_labeled_series(text, column)


def test_header_option_resolves_a_numeric_first_row():
    assert [
        len(read_labeled_series("0,1,2,3\n0.5,0.1,0.9,0.3\n", None, header))
        for header in (True, False)
    ] == [
        1,
        2,
    ]


VALUES = np.random.default_rng(0).random((6, 5)).round(4)
DAYS = pd.date_range("2023-01-01", periods=6)


def read_named_series(frame, index=True, **options):
    table = parse_series_table(frame.to_csv(index=index).encode(), "t.csv", TableOptions(**options))
    return {series.name: series.values for series in table}


@pytest.mark.parametrize(
    ("index", "columns"),
    [
        (DAYS, ["s1", "s2", "s3", "s4", "s5"]),
        (pd.Index(np.arange(6) / 2, name="Time"), ["s1", "s2", "s3", "s4", "s5"]),
        (None, ["heat", "wind", "rain", "snow", "fog"]),
    ],
)
def test_column_series_require_the_series_option_and_keep_their_names(index, columns):
    frame = pd.DataFrame(VALUES, index, columns)
    with pytest.raises(TnfError, match="--series columns"):
        read_named_series(frame)
    np.testing.assert_equal(read_named_series(frame, series="columns"), dict(frame.items()))
    np.testing.assert_equal([*read_named_series(frame, series="rows").values()], VALUES)


def test_id_and_date_columns_name_their_rows():
    frame = pd.DataFrame(VALUES, DAYS.strftime("%d/%m/%Y"), [f"{hour}:00" for hour in range(5)])
    np.testing.assert_equal(
        read_named_series(frame), dict(zip(DAYS.strftime("%d-%m-%Y"), VALUES, strict=True))
    )
    frame.index = pd.Index(list("uvwxyz"), name="meter")
    np.testing.assert_equal(read_named_series(frame), dict(zip("uvwxyz", VALUES, strict=True)))


def test_numeric_id_columns_require_the_id_column_option():
    counts = (1000 * VALUES).astype(int)
    frame = pd.DataFrame(counts).add_prefix("h").assign(year=2023)
    frame.insert(0, "station", range(10, 16))
    for id_columns, ambiguous_column in (([], "station"), (["station"], "year")):
        with pytest.raises(TnfError, match=f"--id-column {ambiguous_column}"):
            read_named_series(frame, False, label_column="none", id_column=id_columns)
    actual = read_named_series(frame, False, id_column=["station", "year"])
    np.testing.assert_equal(actual, {f"{10 + row}_2023": counts[row] for row in range(6)})
    np.testing.assert_equal(
        [*read_named_series(frame, False, id_column=["none"]).values()], frame.values
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("time,T,index\n0,1,9\n1,2,7\n2,3,8\n3,4,5\n", {"T": [1, 2, 3, 4], "index": [9, 7, 8, 5]}),
        ("1.5,,,\n3,2,9,4\n2,5,1,6\n", {"0": [1.5, 3, 2], "1": [np.nan, 2, 5]}),
        ("a,target\n5,2\n1,7\n3,4\n", {"a": [5, 1, 3], "target": [2, 7, 4]}),
        ("a,b\n5,2\n1,7\n,\n3,4\n", "line 4 is empty"),
        ("0,1\n5,2\n1,7\n3,4\n", "--header"),
        (",Time (s),a\n0,0.1,5\n1,0.2,1\n2,0.2,3\n", r"--id-column 'Time \(s\)'"),
        ("year,a\n2020,5\n2019,1\n2018,3\n", "--id-column year"),
        ("id,time,value\n1,0,5\n1,1,1\n2,0,3\n2,1,4\n", "column id has duplicate values"),
    ],
)
def test_column_series_keep_all_values_and_exclude_the_time_axis(text, expected):
    def read_columns():
        return parse_series_table(text.encode(), "t.csv", TableOptions(series="columns"))

    if isinstance(expected, str):
        with pytest.raises(TnfError, match=expected):
            read_columns()
    else:
        np.testing.assert_equal(
            {series.name: series.values for series in read_columns()[:2]}, expected
        )


def test_merged_header_cells_are_not_column_names():
    content = b"When,Values,\ndate,temp,load\n2024-01-13,0.5,9\n2024-01-14,1.5,8\n"
    table = parse_series_table(content, "t.csv", TableOptions(series="columns"))
    assert [series.name for series in table] == ["temp", "load"]
