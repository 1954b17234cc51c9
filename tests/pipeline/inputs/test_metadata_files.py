import json
import tarfile

import pandas as pd
import pyarrow as pa
import pytest

from pipeline.inputs.kept_columns import infer_kept_schema
from pipeline.inputs.validation import validate_input
from tests import data
from tests.pipeline.inputs.helpers import read_columns, write_files
from tnf_core.config import Config, InputSettings
from tnf_core.errors import SampleError, TnfError

ROWS = [
    {"file_name": "x/a.png", "text": 'a "cat", \u2212 猫\u2028\nsitting', "label": 3, "score": 1},
    {"file_name": "x/b.png", "text": "007", "label": None, "score": 2.5},
]


def format_json_lines(*rows):
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)


def infer_schema(directory, names, **input_settings):
    config = Config(input=InputSettings(keep_columns=names, **input_settings))
    return infer_kept_schema(data.find_shards([str(directory)]), config)


@pytest.mark.parametrize("input_name", ["in", "in/*", "shards", "in.tar"])
@pytest.mark.parametrize(
    ("filename", "text"),
    [
        ("metadata.jsonl", format_json_lines(*ROWS)),
        ("metadata.jsonl", "\ufeff" + format_json_lines(*ROWS).replace("\n", "\r\n\r\n")),
        ("metadata.csv", pd.DataFrame(ROWS).to_csv()),
        ("Metadata.CSV", "My data\n\n" + pd.DataFrame(ROWS).to_csv(sep=";", decimal=",")),
    ],
    ids=["jsonl", "windows", "pandas", "spreadsheet"],
)
def test_metadata_gives_captions_labels_and_columns(tnf, tmp_path, input_name, filename, text):
    write_files(tmp_path / "in", "x/a.png", "x/b.png", "y/c.png", **{filename: text})
    tnf("pack", tmp_path / "in", tmp_path / "shards")
    with tarfile.open(tmp_path / "in.tar", "w") as tar:
        tar.add(tmp_path / "in", "./in")
    rows = read_columns(tmp_path / input_name, "caption", "label", "score", keep_columns="score")
    assert rows == [(ROWS[0]["text"], "#3", 1), ("007", None, 2.5), (None, None, None)]
    assert infer_schema(tmp_path / input_name, "score,label") == pa.schema({"score": pa.float64()})


@pytest.mark.parametrize(
    "path", ["x/é.png", "./x/e\u0301.png", "x\\É.PNG", "é.png", "x/é", "C:\\data\\x\\é.png"]
)
def test_other_spellings_of_a_path_match(tmp_path, path):
    rows = format_json_lines({"file_name": path, "caption": "a cat"})
    write_files(tmp_path, "x/é.png", **{"metadata.jsonl": rows})
    assert read_columns(tmp_path, "caption") == ["a cat"]


def test_parquet_metadata_gives_captions(tmp_path):
    pd.DataFrame(ROWS).to_parquet(write_files(tmp_path, "x/b.png") / "metadata.parquet")
    assert read_columns(tmp_path, "key", "caption") == [("x/b.png", "007")]


def test_other_sidecar_names_give_captions(tmp_path):
    images = ["a.png", "b.png", "c.v1.png", "c.v2.png"]
    texts = {name: name for name in ("a.png.txt", "b.caption", "c.v1.txt", "c.v2.txt")}
    write_files(tmp_path, *images, **texts)
    assert read_columns(tmp_path, "caption") == list(texts)
    assert read_columns(tmp_path, "caption", version=1) == [None] * 4


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["\u22121,5", "\uff12"], [-1.5, 2]),
        (["inf", "#DIV/0!"], [float("inf"), None]),
        (["1.200", "7"], ["1.200", "7"]),
        (["1.200", "0.5"], [1.2, 0.5]),
    ],
)
def test_spreadsheet_numbers_are_parsed_unless_ambiguous(tmp_path, cells, expected):
    rows = "file_name;x;Split\na.png;{};val\nb.png;{};val\n".format(*cells)
    write_files(tmp_path, "a.png", "b.png", **{"metadata.csv": rows})
    assert read_columns(tmp_path, "x", keep_columns="x") == expected
    assert read_columns(tmp_path, "split") == ["val"] * 2


def test_row_of_one_file_does_not_match_another(tmp_path):
    rows = "file_name,text\na.png,top\nx/b.png,nested\n"
    names = ["A.png", "a.png", "b.png", "x/a.png", "x/b.png", "y/b.png"]
    write_files(tmp_path, *names, **{"metadata.csv": rows})
    assert read_columns(tmp_path, "caption") == [None, "top", None, None, "nested", None]


def test_nearest_metadata_and_sidecars_take_precedence(tmp_path):
    texts = {
        "metadata.csv": "file_name,text,split\ncat/a.png,far,val\ncat/b.png,far,val\n",
        "cat/metadata.csv": "file_name,text\na.png,near\nc.png,near\n",
        "cat/c.txt": "sidecar",
    }
    write_files(tmp_path, "cat/a.png", "cat/b.png", "cat/c.png", **texts)
    assert read_columns(tmp_path, "caption", "split", "label") == [
        ("near", None, "=cat"),
        ("far", "val", "=cat"),
        ("sidecar", None, "=cat"),
    ]


def test_repeated_rows_keep_every_caption_but_not_two_labels(tmp_path):
    rows = "image,caption,class\na.png,one,cat\na.png,two,dog\n"
    write_files(tmp_path, "a.png", **{"metadata.csv": rows})
    assert read_columns(tmp_path, "caption", label="none") == ["one\ntwo"]
    with pytest.raises(SampleError, match=r"column\.class is a list"):
        read_columns(tmp_path, "label")


@pytest.mark.parametrize(
    ("filename", "text", "message"),
    [
        ("metadata.jsonl", '{"file_name": "a.png"}\n{"file', "line 2 is not a JSON object"),
        ("metadata.jsonl", '{"picture": "a.png"}', "rename it to file_name"),
        ("metadata.jsonl", '{"file_name": "b.png"}', "matches no sample"),
        ("metadata.csv", "a.png,a cat\n", "no header"),
        ("metadata.csv", "file_name,text\na.png,a cat, sitting\n", "line 2: it has 3 cells"),
        ("metadata.csv", 'file_name,text\na.png,"a cat\n', "line 2: unexpected end"),
        ("metadata.csv", "file_name,text,text\na.png,a,b\n", "two columns named 'text'"),
        ("metadata.csv", "file_name,text,prompt\na.png,a,b\n", "--set input.caption=text"),
        ("metadata.csv", "file_name,class,category\na.png,a,b\n", "input.label=column.class"),
    ],
)
def test_malformed_or_ambiguous_metadata_is_rejected(tmp_path, filename, text, message):
    write_files(tmp_path, "a.png", **{filename: text})
    with pytest.raises(TnfError, match=message):
        validate_input(data.find_shards([str(tmp_path)]), Config())


def test_table_without_file_names_is_ignored(tmp_path):
    write_files(tmp_path, "cat/a.png", **{"metadata.csv": "author,license\nme,CC0\n"})
    validate_input(data.find_shards([str(tmp_path)]), Config())
    assert read_columns(tmp_path, "caption", "label") == [(None, "=cat")]


@pytest.mark.parametrize("settings", [{"label": "json.genra"}, {"caption": "titel"}])
def test_absent_label_or_caption_source_is_rejected(tmp_path, settings):
    write_files(tmp_path, "a.png", "b.png", **{"b.json": '{"genre": "jazz", "title": "So What"}'})
    shards = data.find_shards([str(tmp_path)])
    validate_input(shards, Config(input=InputSettings(label="json.genre", caption="title")))
    with pytest.raises(TnfError, match="JSON fields: genre, title"):
        validate_input(shards, Config(input=InputSettings(**settings)))


def test_json_fields_are_kept_without_loss(tmp_path):
    first = {"n": 1, "x": 1, "tags": [], "exif": {"iso": 1}, "big": 2**63, "caption": "a cat"}
    second = {"n": None, "x": 0.5, "tags": ["a"], "exif": {"f": 2}, "ok": True, "none": None}
    texts = {"a.json": json.dumps(first), "b.json": json.dumps(second)}
    write_files(tmp_path, "a.png", "b.png", **texts)
    names = ["n", "x", "tags", "exif", "exif.iso", "big", "ok", "none", "caption"]
    assert [str(data_type) for data_type in infer_schema(tmp_path, names).types] == [
        *("int64", "double", "list<item: string>", "string", "int64", "uint64", "bool", "string")
    ]
    assert read_columns(tmp_path, *names, keep_columns=names) == [
        (1, 1, [], '{"iso": 1}', 1, 2**63, None, None, "a cat"),
        (None, 0.5, ["a"], '{"f": 2}', None, None, True, None, None),
    ]


def test_csv_columns_are_typed_unless_that_loses_information(tmp_path):
    rows = (
        'file_name,n,zip,price,ok,country\na.png,1,01234,"1,234",TRUE,NA\nb.png,NA,7,2,false,EU\n'
    )
    write_files(tmp_path, "a.png", "b.png", **{"metadata.csv": rows})
    names = ["n", "zip", "price", "ok", "country"]
    assert read_columns(tmp_path, *names, keep_columns=names) == [
        (1, "01234", "1,234", True, "NA"),
        (None, "7", "2", False, "EU"),
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("typo", "its columns are: id, shape, key, label"),
        ("id", "such as 1 and 'b'"),
        ("shape", "built-in column"),
        ("key", "built-in column"),
        ("label", "built-in column"),
    ],
)
def test_missing_mixed_or_colliding_column_is_rejected(tmp_path, name, message):
    texts = {
        "a.json": '{"id": 1, "shape": "round", "key": "C", "label": 1}',
        "b.json": '{"id": "b"}',
    }
    write_files(tmp_path, "a.png", "b.png", **texts)
    with pytest.raises(TnfError, match=message):
        infer_schema(tmp_path, name, label="none")


@pytest.mark.parametrize(
    ("image_target", "text_target", "is_accepted"),
    [
        (None, "secret/notes.txt", False),
        (None, "secret/a.txt", False),
        ("other/photo.png", "other/notes.txt", False),
        ("in/a.data", "secret/a.txt", False),
        (None, "in/captions/shared.md", True),
        ("other/photo.png", "captions/photo.txt", True),
        (f"blobs/{'a1' * 32}", f"blobs/{'b2' * 20}", True),
    ],
)
def test_sidecar_link_must_belong_to_the_dataset(
    tnf, tmp_path, image_target, text_target, is_accepted
):
    directory = tmp_path / "in/cat"
    directory.mkdir(parents=True)
    write_files(tmp_path, image_target or "in/cat/a.png", **{text_target: "a cat"})
    if image_target:
        (directory / "a.png").symlink_to(tmp_path / image_target)
    (directory / "a.txt").symlink_to(tmp_path / text_target)
    tnf("pack", tmp_path / "in", tmp_path / "shards", code=0 if is_accepted else 1)
    if is_accepted:
        assert read_columns(tmp_path / "in", "caption") == ["a cat"]
    else:
        with pytest.raises(SampleError, match=r"a\.txt is a link to .* outside the input"):
            read_columns(tmp_path / "in", "caption")


def test_metadata_link_must_belong_to_the_dataset(tmp_path):
    write_files(tmp_path, "in/a.png", **{"private.csv": "file_name,text\na.png,secret\n"})
    (tmp_path / "in/metadata.csv").symlink_to(tmp_path / "private.csv")
    with pytest.raises(TnfError, match="outside the input"):
        read_columns(tmp_path / "in", "caption")
