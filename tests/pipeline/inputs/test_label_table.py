import pandas as pd
import pytest

from pipeline.inputs.csv.header import TableOptions
from pipeline.inputs.csv.series import parse_series_table
from pipeline.inputs.label_table import lookup_label, validate_sample_keys
from tnf_core.errors import SampleError, TnfError


@pytest.fixture
def write_table(tmp_path):
    def write_text(text):
        (path := tmp_path / "labels.csv").write_text(text)
        return str(path)

    return write_text


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("a.jpg,cat;indoor\n", "a.jpg", "cat;indoor"),
        ("a.jpg;cat,indoor\n", "a.jpg", "cat,indoor"),
        ("a.jpg cat,indoor\n", "a.jpg", "cat,indoor"),
        ("file,label\na,cat;indoor\nb,dog;outdoor\n", "a", "cat;indoor"),
        ("a,b.jpg;cat\n", "a,b.jpg", "cat"),
        ("My labels\nmy a,big cat\nmy b,big dog\n", "my a.jpg", "big cat"),
        ("IMG_1.JPG,cat\n", "x/img_1.jpg", "cat"),
        ("7,cat\n70,dog\n", "0007.jpg", "cat"),
        ("img_007,cat\n", "000003_img_7", "cat"),
        ("a.jpg,cat\nA.jpg,dog\n", "A.jpg", "dog"),
        ("7,cat\n007,dog\n", "7.jpg", "cat"),
        ("scan.v1.jpg,cat\nscan.jpg,dog\n", "scan.v1", "cat"),
        ("image,label\nimage.jpg,cat\n", "image.jpg", "cat"),
        ("a.jpg,\nb.jpg,cat\n", "a.jpg", None),
        ("split,label,file\ntrain,cat,a.jpg\ntest,dog,b.jpg\n", "b.jpg", "dog"),
        ("0,1\n1,2\n2,0\n3,3\n", "1.jpg", "2"),
        ("cat,a\ndog,b\ncat,c\ndog,d\n", "c.jpg", "cat"),
    ],
)
def test_lookup_returns_the_label_of_the_matching_row(write_table, text, key, expected):
    assert lookup_label(write_table(text), key) == expected


@pytest.mark.parametrize("columns", [["file", "label"], ["label", "file"]])
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(("extension", "header"), [(".jpg", True), (".jpg", False), ("", True)])
def test_pandas_layouts_give_the_same_labels(write_table, columns, index, extension, header):
    frame = pd.DataFrame({"file": [f"{n}{extension}" for n in (2, 0, 1)], "label": [None, 1, 2]})
    url = write_table(frame[columns].to_csv(index=index, header=header))
    assert [lookup_label(url, f"{n}.jpg") for n in range(3)] == ["1", "2", None]


@pytest.mark.parametrize(
    ("text", "key", "error_type", "message"),
    [
        ("a.jpg,cat\n", "b.jpg", SampleError, "no row for 'b.jpg'"),
        ("10,cat\n", "100.jpg", SampleError, "no row for '100.jpg'"),
        ("a,cat;indoor\n", "a.jpg", SampleError, "has the key 'a,cat'"),
        ("07,cat\n007,dog\n", "7.jpg", SampleError, "both '07' and '007'"),
        ("Ab,cat\naB,dog\n", "ab.jpg", SampleError, "both 'Ab' and 'aB'"),
        ("a.jpg,cat\na.jpg,dog\n", "a.jpg", TnfError, "two labels"),
        ("0,cat,indoor\n1,dog,outdoor\n", "0.jpg", TnfError, "3 columns"),
        ("a.jpg,1\nb.jpg,1.000\n", "a.jpg", TnfError, "the labels 1 and 1.000"),
        ("a.jpg\nb.jpg\n", "a.jpg", TnfError, "no labels"),
        ("", "a.jpg", TnfError, "no rows"),
    ],
)
def test_unlisted_or_ambiguous_key_is_an_error(write_table, text, key, error_type, message):
    with pytest.raises(error_type, match=message):
        lookup_label(write_table(text), key)


def test_row_that_matches_two_spellings_is_rejected(write_table):
    url = write_table("a.jpg,cat\n7,dog\n")
    validate_sample_keys(url, ["A.jpg", "A.png", "007.jpg", "unlisted.jpg"])
    for keys in (["a.jpg", "A.jpg"], ["07.jpg", "007.jpg"]):
        with pytest.raises(TnfError, match=f"both '{keys[0]}' and '{keys[1]}'"):
            validate_sample_keys(url, keys)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["EU", "NA", "Null", "?", "", "NaN"], ["EU", "NA", "Null", "?", None, None]),
        (["NA", "Null"], ["NA", "Null"]),
        (["NA", "0", "nan", "1"], [None, "0", None, "1"]),
        (["1E2", "10E1", "NA"], ["1E2", "10E1", "NA"]),
        (["1.000e+00", "2.0", "2", "+3", "-1.0", "0.5"], ["1", "2", "2", "3", "-1", "0.5"]),
    ],
)
def test_label_and_series_tables_keep_class_names_distinct(write_table, cells, expected):
    url = write_table("name,kind\n" + "".join(f"{n}.jpg,{cell}\n" for n, cell in enumerate(cells)))
    assert [lookup_label(url, f"{n}.jpg") for n in range(len(cells))] == expected
    content = "".join(f"{cell},0.5,0.1,0.7\n" for cell in cells).encode()
    assert [
        row.label for row in parse_series_table(content, "t.csv", TableOptions("0"))
    ] == expected
