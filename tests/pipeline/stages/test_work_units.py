"""Work units are bounded by sidecar bytes, and parts of another split still resume."""

import json

import pytest

from pipeline.inputs.sample_refs import Member, SampleRef
from pipeline.stages.tokenize.work_units import (
    compute_unit_count,
    parse_work_unit,
    split_work_units,
)
from pipeline.stages.tokenize.worker import TokenizeWorker
from tests import data
from tnf_core import TokenStore

BYTE_LIMIT_NAME = "pipeline.stages.tokenize.work_units._MAX_SIDECAR_BYTES_PER_UNIT"


@pytest.mark.parametrize(
    ("json_sizes", "expected_count"),
    [
        ([], 1),
        ([100] * 1025, 3),
        ([256 << 10] * 512, 16),
        ([16 << 20] * 3, 3),
        ([16 << 20, *[100] * 511], 1),
        ([1 << 20] * 32 + [0] * 480, 64),
    ],
    ids=["empty", "small", "uniform", "maximal", "outlier", "clustered"],
)
def test_unit_count_bounds_samples_and_sidecar_bytes(json_sizes, expected_count):
    refs = [
        SampleRef(
            str(index), "png", {"png": Member("", 0, 9 << 20), "json": Member("", 0, size)}, ""
        )
        for index, size in enumerate(json_sizes)
    ]
    assert compute_unit_count(refs, 512) == expected_count
    work_units = split_work_units(refs, expected_count)
    assert [ref for work_unit in work_units for ref in parse_work_unit(work_unit)] == refs


@pytest.mark.parametrize("has_second_split", [False, True])
def test_parts_split_by_sample_count_alone_are_resumed(
    tnf, model, tmp_path, monkeypatch, has_second_split
):
    members = [*data.generate_members(range(20))]
    members += [(f"{index:05d}.json", json.dumps("x" * 998).encode()) for index in range(20)]
    (tmp_path / "a.tar").write_bytes(data.make_tar(members))
    command = ["tokenize", tmp_path / "a.tar", tmp_path / "store", "--model", model]
    tokenize_unit, parts_directory = TokenizeWorker.tokenize, tmp_path / "store/parts"

    def interrupt_third_unit(worker, shard, part, work_unit):
        if part.unit_index == 2:
            raise KeyboardInterrupt
        return tokenize_unit(worker, shard, part, work_unit)

    monkeypatch.setattr(TokenizeWorker, "tokenize", interrupt_third_unit)
    tnf(*command, code=130)
    monkeypatch.setattr(BYTE_LIMIT_NAME, 1500)
    if has_second_split:
        parts_directory.rename(tmp_path / "first_split")
        tnf(*command, code=130)
        for path in (tmp_path / "first_split").iterdir():
            path.rename(parts_directory / path.name)
        assert {path.name.split("-")[4] for path in parts_directory.iterdir()} == {"3", "12"}
    monkeypatch.setattr(TokenizeWorker, "tokenize", tokenize_unit)
    assert "tokenized 6 samples" in tnf(*command).log
    data.assert_store_contains(TokenStore.open(tmp_path / "store"), range(20))
    assert not list(parts_directory.iterdir())
