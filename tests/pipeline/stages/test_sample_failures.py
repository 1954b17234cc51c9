"""An exception of any type fails only its sample, unless every sample raises one."""

import io

import numpy as np
import pytest
import soundfile

from pipeline.stages.fit.statistics import compute_dataset_statistics
from tests import data
from tnf_core import TnfError, TokenStore
from tnf_core.errors import StorageError
from tnf_core.kinds import Image


@pytest.fixture
def inject_error(monkeypatch):
    """Make `Image.read` raise for `indices`, or for all samples. Returns the list of its calls."""
    read_image = Image.read

    def patch_read(error, indices=None):
        calls, failing_contents = [], {data.make_png(index) for index in indices or ()}

        def read_or_raise(signal_type, content, extension):
            calls.append(extension)
            if indices is None or content in failing_contents:
                raise error
            return read_image(signal_type, content, extension)

        monkeypatch.setattr(Image, "read", read_or_raise)
        return calls

    return patch_read


@pytest.fixture
def tokenize(tnf, model, tmp_path):
    command = ["tokenize", tmp_path / "in", tmp_path / "store", "--model", model]
    return lambda *arguments, code=0: tnf(*command, *arguments, code=code)


@pytest.mark.parametrize(
    "error", [ValueError("\udcff"), OSError(5, "x"), StopIteration(), TnfError("x")], ids=repr
)
def test_exception_is_recorded_as_the_failure_of_its_sample(
    tokenize, inject_error, tmp_path, error
):
    data.write_shards(tmp_path / "in", 21)
    inject_error(error, [0])
    tokenize()
    store = TokenStore.open(tmp_path / "store")
    data.assert_store_contains(store, range(1, 21))
    (failure,) = store.failures.to_pylist()
    assert failure["key"] == "00000"
    assert failure["error"].startswith(f"{type(error).__name__}: ")


def test_storage_error_memory_error_and_interrupt_are_not_sample_failures(
    tokenize, inject_error, tmp_path
):
    data.write_shards(tmp_path / "in", 4)
    inject_error(StorageError("storage failed"), [2])
    assert "storage failed" in tokenize(code=1).error
    inject_error(KeyboardInterrupt(), [2])
    tokenize(code=130)
    inject_error(MemoryError(), [2])
    with pytest.raises(MemoryError):
        tokenize()
    inject_error(None, [])
    tokenize()
    data.assert_store_contains(TokenStore.open(tmp_path / "store"), range(4))


def test_bug_that_fails_every_sample_stops_early_and_leaves_no_failures(
    tokenize, inject_error, tmp_path
):
    data.write_shards(tmp_path / "in", 200, 200)
    calls = inject_error(AttributeError("a bug"))
    assert "000.tar: '00000': AttributeError: a bug" in tokenize(code=1).error
    assert len(calls) < 150
    inject_error(None, [])
    tokenize()
    data.assert_store_contains(TokenStore.open(tmp_path / "store"), range(400))


def test_consecutive_failures_at_the_start_do_not_stop_the_job(tokenize, inject_error, tmp_path):
    data.write_shards(tmp_path / "in", 50, 10)
    inject_error(ValueError("invalid file"), range(50))
    tokenize("--max-failures", 1)
    tokenize("--max-failures", 1, "--append")
    store = TokenStore.open(tmp_path / "store")
    data.assert_store_contains(store, range(50, 60))
    assert len(store.failures) == 50


def test_statistics_stop_early_only_if_every_sample_fails(inject_error, tmp_path):
    shards = data.find_shards([str(data.write_shards(tmp_path, 200))])
    inject_error(ValueError("invalid file"), range(199))
    minimum, _ = compute_dataset_statistics(shards, data.make_config())
    assert minimum["lowest"] == data.make_pixels(199).min((0, 1)).tolist()
    calls = inject_error(AttributeError("a bug"))
    with pytest.raises(TnfError, match="AttributeError: a bug"):
        compute_dataset_statistics(shards, data.make_config())
    assert len(calls) < 100


def test_gsm_wav_does_not_abort_fitting_or_tokenizing(tnf, tmp_path):
    (tmp_path / "in").mkdir()
    for index in range(21):
        buffer, subtype = io.BytesIO(), "PCM_16" if index else "GSM610"
        values = np.sin(np.arange(640) / (index + 2)) / 2
        soundfile.write(buffer, values, 8000, subtype, format="WAV")
        (tmp_path / f"in/{index:02d}.wav").write_bytes(buffer.getvalue())
    tnf("fit", tmp_path / "in", tmp_path / "model", "--preset", "series", "--steps", 2)
    tnf("tokenize", tmp_path / "in", tmp_path / "store", "--model", tmp_path / "model")
    store = TokenStore.open(tmp_path / "store")
    assert len(store) == 21
