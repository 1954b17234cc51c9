"""int8 and variable-length stores, as plain zarr and pyarrow read them."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import xarray
import zarr
from PIL import Image

from tests import data
from tnf_core import Tokenizer, TokenStore
from tnf_core.token_codec import TokenCodec

pytestmark = pytest.mark.usefixtures("frequent_commits")

SHAPES = [(24, 24), (5, 3), (41, 67), (120, 200), (16, 8), (33, 9), (64, 64), (1, 1), (90, 17)]


def read_index(store):
    return pq.read_table(store / "index.parquet").to_pydict()


def test_int8_error_is_half_a_step_even_for_outliers():
    tokens = torch.randn(4, 50, 3, generator=torch.manual_seed(0))
    tokens[1] *= 1e6
    tokens[2, :, 0], tokens[3, 7, 1] = 0, -1e4
    codec = TokenCodec("int8")
    errors = (codec.decode(*codec.encode(tokens)) - tokens).abs()
    assert (errors <= tokens.abs().amax(1, keepdim=True) / 254 * 1.0001).all()


def test_int8_store_has_scales_and_the_psnr_of_its_stored_values(tnf, model, tmp_path):
    shards, store = data.write_shards(tmp_path / "in", 9, 12), tmp_path / "store"
    tnf("tokenize", shards, store, "--model", model, "--set", "store.dtype=int8")
    tnf("verify", store)
    values, index = xarray.open_zarr(store)["tokens"].to_numpy(), read_index(store)
    assert values.dtype == np.int8
    tokens = torch.tensor(values) * torch.tensor(index["scale"])[:, None]
    tokenizer, images = Tokenizer.load(model), data.make_images(range(21))
    torch.testing.assert_close(tokens, tokenizer.encode(images), atol=0.06, rtol=0)
    errors = (tokenizer.decode(tokens) - images).square().mean((1, 2, 3))
    np.testing.assert_allclose(index["psnr"], -10 * errors.log10(), atol=0.05)
    torch.testing.assert_close(TokenStore.open(store).token_mean, tokens.mean((0, 1)))


@pytest.fixture
def variable_store(tnf, grid_model, tmp_path, monkeypatch):
    monkeypatch.setattr("tnf_core.store.layout._VARIABLE_LENGTH_CHUNK_BYTES", 1024)
    (tmp_path / "in").mkdir()
    for index, (height, width) in enumerate(SHAPES):
        (tmp_path / f"in/{index}.png").write_bytes(data.encode_image(data.PHOTO[:height, :width]))
    tnf(
        "tokenize",
        tmp_path / "in",
        tmp_path / "store",
        "--model",
        grid_model,
        "--resize",
        "native",
        "--set",
        "store.piece_size=2",
    )
    return tmp_path / "store"


def test_variable_length_store_concatenates_the_rows(tnf, grid_model, variable_store):
    tnf("verify", variable_store)
    array, index = xarray.open_zarr(variable_store)["tokens"], read_index(variable_store)
    assert array.dims == ("token", "channel")
    assert index["shape"] == index["source_size"] == [list(shape) for shape in SHAPES]
    assert index["crop_box"] == [[0, 0, width, height] for height, width in SHAPES]
    tokenizer = Tokenizer.load(grid_model)
    expected = [
        tokenizer.encode(torch.tensor(data.PHOTO[:height, :width]).permute(2, 0, 1)[None])[0]
        for height, width in SHAPES
    ]
    assert index["token_count"] == [len(row) for row in expected]
    assert index["token_offset"] == np.cumsum([0, *index["token_count"]])[:-1].tolist()
    tokens = torch.tensor(array.to_numpy()).float()
    torch.testing.assert_close(tokens, torch.cat(expected), atol=0.02, rtol=0.01)
    store = TokenStore.open(variable_store)
    torch.testing.assert_close(store.token_std, tokens.std(0, correction=0))


def test_verify_names_the_row_of_a_replaced_variable_length_object(tnf, variable_store):
    assert zarr.open_array(variable_store / "tokens", mode="r").shards == (256, 8)
    objects = variable_store / "tokens/c"
    (objects / "2/0").write_bytes((objects / "3/0").read_bytes())
    assert "affects rows 3 to 3" in tnf("verify", variable_store, code=1).log


def test_decode_writes_each_image_at_its_own_size(tnf, variable_store, tmp_path):
    tnf("decode", variable_store, tmp_path / "decoded")
    files, index = sorted((tmp_path / "decoded").glob("*.png")), read_index(variable_store)
    for file, (height, width), psnr in zip(files, SHAPES, index["psnr"], strict=True):
        errors = (np.array(Image.open(file)) / 255 - data.PHOTO[:height, :width] / 255) ** 2
        assert np.sqrt(errors.mean()) == pytest.approx(10 ** (-psnr / 20), abs=0.5 / 255)
    tnf("decode", variable_store, tmp_path / "small", "--size", 50)
    assert Image.open(tmp_path / "small/000003_3.png").size == (50, 30)


def test_report_and_explain_show_a_variable_length_store(tnf, variable_store, tmp_path):
    tnf("report", variable_store, "--output", tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count('alt="Row ') == 10
    tnf("explain", variable_store, tmp_path / "figures", "--rows", 2, 3)
    assert Image.open(tmp_path / "figures/interpolation.png").height == 128


def test_fraction_kept_by_cropping_is_reported(tnf, model, tmp_path):
    (tmp_path / "in").mkdir()
    for index, width in enumerate([40, 80, 160]):
        (tmp_path / f"in/{index}.png").write_bytes(data.encode_image(data.PHOTO[:40, :width]))
    log = tnf("tokenize", tmp_path / "in", tmp_path / "store", "--model", model).log
    assert f"kept {(1 + 1 / 2 + 1 / 4) / 3:.1%}" in log
    assert read_index(tmp_path / "store")["crop_box"][2] == [60, 0, 100, 40]
