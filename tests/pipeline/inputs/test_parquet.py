import datetime
import io
import os

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from pipeline.inputs.kept_columns import infer_kept_schema
from pipeline.inputs.parquet import row_groups, source
from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.readers.revision_check import ShardChangedError
from pipeline.inputs.sample_index import list_samples
from pipeline.inputs.samples import read_samples
from pipeline.report.originals import OriginalsReader
from pipeline.stages.fit.dataset import ShardDataset
from pipeline.stages.tokenize.work_units import (
    compute_unit_count,
    parse_work_unit,
    split_work_units,
)
from tests import data
from tests.pipeline.inputs.helpers import read_all_samples, read_columns, write_files
from tnf_core import TokenStore
from tnf_core.config import Config, InputSettings
from tnf_core.errors import SampleError, TnfError
from tnf_core.io.storage import Storage

PNGS = [data.make_png(index) for index in range(40)]
CLASS_NAMES = ["zebra", "cat", "unused", "ant"]


def write_dataset(path, indices, row_group_size=4):
    """Write images with the `datasets` library, with the keys and labels of `data.write_shards`."""
    features = datasets.Features(
        image=datasets.Image(),
        label=datasets.ClassLabel(names=CLASS_NAMES),
        text=datasets.Value("string"),
    )
    columns = {
        "image": [{"bytes": PNGS[index], "path": f"{index:05d}"} for index in indices],
        "label": [index % 3 for index in indices],
        "text": [f"image {index}" for index in indices],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_dict(columns, features).to_parquet(path, batch_size=row_group_size)
    return path


def write_table(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


def read_first_sample(path, config):
    return next(read_all_samples(data.find_shards([str(path)]), config))


def test_run_reads_a_hugging_face_repository(tnf, tmp_path):
    write_dataset(tmp_path / "data/test-00000-of-00001.parquet", range(10))
    write_dataset(tmp_path / "data/train-00000-of-00001.parquet", range(10, 30))
    (tmp_path / "README.md").write_text("A dataset card")
    command = ["run", tmp_path, tmp_path / "out", *data.to_set_flags(*data.SMALL), "--steps", 2]
    tnf(*command)
    store = TokenStore.open(tmp_path / "out/tokens.zarr")
    data.assert_store_contains(store, range(30))
    assert store.manifest.classes == CLASS_NAMES
    assert store.index["caption"].to_pylist() == [f"image {index}" for index in range(30)]
    assert store.index["split"].to_pylist() == ["test"] * 10 + ["train"] * 20
    record = store.index.slice(17, 1).to_pylist()[0]
    original = OriginalsReader(store, store.manifest.config)._read_original(record)
    np.testing.assert_equal(original.transpose(1, 2, 0), data.make_pixels(17))
    assert "up to date" in tnf(*command).log


def test_store_has_kept_columns_and_class_label_ids(tnf, model, tmp_path):
    path = write_dataset(tmp_path / "a.parquet", range(6))
    tnf("tokenize", path, tmp_path / "store", "--model", model, "--keep-columns", "text,label")
    write_dataset(tmp_path / "b.parquet", range(6, 9))
    tnf("tokenize", tmp_path / "*.parquet", tmp_path / "store", "--model", model, "--append")
    store = TokenStore.open(tmp_path / "store")
    data.assert_store_contains(store, range(9))
    assert store.manifest.classes == CLASS_NAMES
    assert store.index["text"].to_pylist() == [f"image {index}" for index in range(9)]


def test_dataset_of_paths_reads_its_local_files(tmp_path):
    paths = sorted(map(str, write_files(tmp_path, "a.png", "missing.png").iterdir()))
    dataset = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    dataset.to_parquet(tmp_path / "0.parquet")
    os.remove(paths[1])
    first, second = read_all_samples(data.find_shards([f"{tmp_path}/0.parquet"]), Config())
    assert first.contents["signal"] == PNGS[0]
    with pytest.raises(SampleError, match=r"no bytes.*missing\.png"):
        second.decode_signal(Config())


def test_img2dataset_output_omits_failed_downloads(tmp_path):
    columns = {
        "caption": ["a", "b", "c"],
        "url": ["a.jpg", "b.jpg", "c.jpg"],
        "key": ["000", "001", "002"],
        "status": ["success", "failed_to_download", "success"],
        "error_message": [None, "404", None],
    }
    write_table(tmp_path / "0.parquet", columns | {"jpg": [PNGS[0], None, PNGS[2]]})
    assert read_columns(tmp_path, "key", "caption") == [("000", "a"), ("002", "c")]
    data.write_shards(tmp_path, 1)
    with pytest.raises(TnfError, match="both in Parquet files"):
        read_columns(tmp_path, "key")
    write_table(tmp_path / "0.parquet", columns)
    assert read_columns(tmp_path, "key") == read_columns(tmp_path / "*", "key") == ["00000"]
    with pytest.raises(TnfError, match="no image column among: caption, url"):
        read_columns(tmp_path / "0.parquet", "key")


def test_partition_directories_are_columns(tmp_path):
    table = pa.table({"png": PNGS[:2], "label": ["big cat", "dog"], "split": ["val", "train"]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["label", "split"])
    assert read_columns(tmp_path, "label", "split") == [("=big cat", "val"), ("=dog", "train")]


@pytest.mark.parametrize(
    ("columns", "hint", "settings"),
    [
        ({"Mask": PNGS[:1]}, r"signal columns \(png, Mask\)", {"field": "Mask"}),
        ({"text": ["a"], "prompt": ["b"]}, "input.caption=text", {"caption": "prompt"}),
        ({"class": [1], "category": [2]}, r"input\.label=column\.class", {"label": "column.class"}),
    ],
)
def test_ambiguous_column_must_be_selected(tmp_path, columns, hint, settings):
    write_table(tmp_path / "a.parquet", {"png": PNGS[:1]} | columns)
    with pytest.raises(TnfError, match=hint):
        read_columns(tmp_path, "key")
    caption, label = "b" if "caption" in settings else None, "#1" if "label" in settings else None
    rows = read_columns(tmp_path, "key", "caption", "label", **settings)
    assert rows == [("a_000000", caption, label)]


def test_kept_columns_keep_their_types(tmp_path):
    columns = {
        "score": pa.array([0.5], pa.float32()),
        "date": [datetime.date(2024, 1, 31)],
        "box": [{"left": 1}],
        "tags": [["a", "b"]],
    }
    extra_columns = {"site": pa.array(["x"]).dictionary_encode(), "caption": [["one", "two"]]}
    write_table(tmp_path / "a.parquet", {"png": PNGS[:1]} | columns | extra_columns)
    names = [*columns, *extra_columns, "box.left"]
    config = Config(input=InputSettings(keep_columns=names))
    schema = infer_kept_schema(data.find_shards([str(tmp_path)]), config)
    assert schema == pa.table(columns | {"site": ["x"], "box.left": [1]}).schema
    assert read_columns(tmp_path, *names, keep_columns=names) == [
        (0.5, datetime.date(2024, 1, 31), {"left": 1}, ["a", "b"], "x", "one\ntwo", 1)
    ]


@pytest.mark.parametrize("layout", ["list", "tensor", "Array2D", "Audio", "waveform"])
def test_audio_and_array_columns_are_series(tmp_path, layout):
    values = np.random.default_rng(0).uniform(-1, 1, (2, 50)).astype(np.float32)
    soundfile.write(buffer := io.BytesIO(), values.T, 8000, "FLOAT", format="WAV")
    path = tmp_path / "a.parquet"
    if layout == "Audio":
        cells = {"x": [{"bytes": buffer.getvalue(), "path": None}], "embedding": [[1.0]]}
        datasets.Dataset.from_dict(cells).cast_column("x", datasets.Audio()).to_parquet(path)
    elif layout == "Array2D":
        features = datasets.Features(x=datasets.Array2D((2, 50), "float32"))
        datasets.Dataset.from_dict({"x": [values]}, features).to_parquet(path)
    else:
        cells = {
            "list": [values.tolist()],
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([values])),
            "waveform": [{"array": values.tolist(), "sampling_rate": 8000}],
        }
        write_table(path, {"x": cells[layout]})
    config = data.make_config(preset="series", base=["signal.channels=2"])
    reading = read_first_sample(path, config).decode_signal(config, preprocess=False)
    np.testing.assert_equal(reading.signal, values)


@pytest.mark.parametrize(
    ("cells", "message"), [([None, b""], "is null"), ([[[1.0], [2.0, 3.0]]], r"lengths \[1, 2\]")]
)
def test_invalid_cell_is_a_sample_error(tmp_path, cells, message):
    sample = read_first_sample(write_table(tmp_path / "a.parquet", {"x": cells}), Config())
    with pytest.raises(SampleError, match=message):
        sample.decode_signal(Config())


@pytest.mark.parametrize(
    ("row_group_size", "expected_sizes"),
    [(4, [8] * 5), (15, [15, 15, 10]), (36, [8, 7, 7, 7, 7, 4])],
)
def test_remote_work_units_read_each_needed_byte_once(monkeypatch, row_group_size, expected_sizes):
    columns = {"png": PNGS, "unused": [os.urandom(8000).hex() for _ in PNGS]}
    write_table(
        buffer := io.BytesIO(), columns, row_group_size=row_group_size, write_statistics=False
    )
    Storage("memory://parquet").write("a.parquet", buffer.getvalue())
    reader = open_shard(data.find_shards(["memory://parquet"])[0])
    refs = list_samples(reader, Config())
    units = list(map(parse_work_unit, split_work_units(refs, compute_unit_count(refs, 8))))
    assert list(map(len, units)) == expected_sizes
    read_object, read_sizes = source.read_object, []

    def record_read(fs, path, start, end):
        read_sizes.append(end - start)
        return read_object(fs, path, start, end)

    monkeypatch.setattr(source, "read_object", record_read)
    monkeypatch.setattr(row_groups, "_MAX_BATCH_ROWS", 3)
    samples = [sample for unit in units for sample in read_samples(reader, unit)]
    assert [sample.contents["signal"] for sample in samples] == PNGS
    assert sum(read_sizes) < 1.1 * sum(map(len, PNGS))


@pytest.mark.parametrize("is_random_access", [False, True])
def test_rows_are_read_in_any_order(tmp_path, monkeypatch, is_random_access):
    monkeypatch.setattr(row_groups, "_MAX_BATCH_ROWS", 3)
    monkeypatch.setattr(row_groups, "_MIN_SPOOL_BYTES", 0)
    (shard,) = data.find_shards([str(write_dataset(tmp_path / "a.parquet", range(40), 16))])
    reader = open_shard(shard, is_random_access=is_random_access)
    refs, indices = list_samples(reader, Config()), np.random.default_rng(0).permutation(40)
    samples = read_samples(reader, [refs[index] for index in indices])
    assert [(sample.contents["signal"], sample.table_row.values["text"]) for sample in samples] == [
        (PNGS[index], f"image {index}") for index in indices
    ]


@pytest.mark.parametrize("corruption", ["truncated", "page"])
def test_corrupt_file_is_named_and_loses_nothing_else(tnf, model, tmp_path, corruption):
    paths = [tmp_path / f"in/{index}.parquet" for index in range(2)]
    paths[0].parent.mkdir()
    for path, indices in zip(paths, [range(16), range(16, 24)], strict=True):
        columns = {
            "key": [f"{index:05d}" for index in indices],
            "png": [PNGS[index] for index in indices],
            "cls": [index % 3 for index in indices],
        }
        write_table(path, columns, row_group_size=8, write_page_checksum=True)
    intact = paths[0].read_bytes()
    paths[0].write_bytes(
        intact[:-9] if corruption == "truncated" else intact[:900] + b"ABC" + intact[903:]
    )
    dataset = ShardDataset(data.find_shards([str(tmp_path / "in")]), data.make_config())
    sample_count = len(dataset.sample_subset(99)) + dataset.is_held_out * len(
        dataset.get_held_out()
    )
    assert sample_count == (8 if corruption == "truncated" else 16)
    assert list(dataset.shard_errors) == [str(paths[0])]
    command = ["tokenize", tmp_path / "in", tmp_path / "store", "--model", model]
    assert f"{paths[0]}, which may be truncated or corrupt" in tnf(*command, code=1).error
    paths[0].write_bytes(intact)
    assert "tokenized 16 samples" in tnf(*command).log
    data.assert_store_contains(TokenStore.open(tmp_path / "store"), range(24))


def test_file_that_is_overwritten_while_it_is_read_is_rejected(tmp_path):
    path = write_table(tmp_path / "a.parquet", {"png": PNGS[:2]})
    reader = open_shard(data.find_shards([str(path)])[0])
    refs = list_samples(reader, Config())
    write_table(path, {"png": PNGS[2:5]})
    with pytest.raises(ShardChangedError):
        list(read_samples(reader, refs))
