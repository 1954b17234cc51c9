"""Reading, batching and learning from a store whose rows have different shapes."""

import shutil
from itertools import chain, islice

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from PIL import Image
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from examples import text_to_image
from tests import data
from tnf_core import Prior, TokenBatchSampler, TokenStore, TokenStream
from tnf_core.errors import CorruptError
from tnf_core.io.storage import Storage
from tnf_core.store.manifest import Manifest
from tnf_core.store.tables import get_index_path, to_parquet
from tnf_core.store.token_crops import crop_tokens

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*fork", "ignore:.*set_vital"
)
COMMON_SHAPES = [(24, 40), (40, 24), (32, 32), (30, 31)]
SHAPES = [*COMMON_SHAPES * 14, (3, 50), (200, 170), (9, 9), (9, 9), (64, 25)]


def make_image(index):
    height, width = SHAPES[index]
    return data.PHOTO[3 * index : 3 * index + height, 200 : 200 + width]


def write_store(tnf, grid_model, directory, dtype):
    """Write a store of `SHAPES`, whose rows span chunks of 80 bytes and objects of 50 chunks."""
    members = [
        (f"{index:05d}.{extension}", content)
        for index in range(len(SHAPES))
        for extension, content in [("png", data.encode_image(make_image(index))), ("txt", b"a")]
    ]
    (directory / "a.tar").write_bytes(data.make_tar(members))
    flags = ["--model", grid_model, "--resize", "native", "--set", f"store.dtype={dtype}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tnf_core.store.layout._VARIABLE_LENGTH_CHUNK_BYTES", 80)
        patch.setattr("tnf_core.store.layout._MAX_CHUNKS_PER_OBJECT", 50)
        tnf("tokenize", directory / "a.tar", directory / "store", *flags)
    return directory / "store"


@pytest.fixture(scope="module")
def store_path(tnf, grid_model, tmp_path_factory):
    return write_store(tnf, grid_model, tmp_path_factory.mktemp("native"), "float16")


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_rows_equal_their_slices_of_the_zarr_array(tnf, grid_model, tmp_path, dtype):
    path = write_store(tnf, grid_model, tmp_path, dtype)
    store, array = TokenStore.open(path), zarr.open_array(path / "tokens", mode="r")[:]
    records = pq.read_table(path / "index.parquet").to_pylist()
    order = np.random.default_rng(0).integers(len(SHAPES), size=200).tolist()
    for index, row, image in zip(
        order, store.__getitems__(order), store.decode_rows(order), strict=True
    ):
        record = records[index]
        expected = torch.tensor(array[record["token_offset"] :][: record["token_count"]]).float()
        assert torch.equal(row["tokens"], expected * torch.tensor(record.get("scale", 1)))
        assert row["shape"] == SHAPES[index] == image.shape[1:]
        error = (image.permute(1, 2, 0) - torch.tensor(make_image(index)) / 255).square().mean()
        assert -10 * error.log10() == pytest.approx(record["psnr"], abs=0.1)
    assert torch.equal(store.read([4, 0]), torch.stack([store[4]["tokens"], store[0]["tokens"]]))
    with pytest.raises(ValueError, match="row 0 has 60 tokens and row 2 has 64"):
        store.read([0, 2])
    with pytest.raises(ValueError, match="TokenBatchSampler"):
        next(iter(DataLoader(store, 4)))


@pytest.mark.parametrize("corruption", ["bit_flip", "truncated", "replaced"])
def test_corrupt_object_raises(store_path, tmp_path, corruption):
    path = shutil.copytree(store_path, tmp_path / "store")
    content = (path / "tokens/c/2/0").read_bytes()
    (path / "tokens/c/2/0").write_bytes(
        {
            "bit_flip": content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
            "truncated": content[:-9],
            "replaced": (path / "tokens/c/1/0").read_bytes(),
        }[corruption]
    )
    with pytest.raises(CorruptError, match="tnf verify"):
        list(TokenStream(TokenStore.open(path), 4))


def make_loader(source, store, worker_count=0, **options):
    """Return a DataLoader with batches of 4, and the object whose `set_epoch` it follows."""
    context = "fork" if worker_count else None
    workers = {"num_workers": worker_count, "multiprocessing_context": context}
    if source == "sampler":
        sampler = TokenBatchSampler(store, 4, **options)
        return DataLoader(store, batch_sampler=sampler, **workers), sampler
    stream = TokenStream(store, 4, window_megabytes=0.02, **options)
    return DataLoader(stream, 4, **workers), stream


def list_batches(loader):
    batches = []
    for batch in loader:
        batches.append(rows := list(map(int, batch["key"])))
        assert batch["shape"].tolist() == [list(SHAPES[row]) for row in rows]
        assert len({SHAPES[row] for row in rows}) == 1
        assert len(batch["tokens"]) == len(rows) <= 4
    return batches


@pytest.mark.parametrize("source", ["stream", "sampler"])
@pytest.mark.parametrize("world_size", [1, 3, 7, 30, 100])
def test_ranks_get_equally_many_batches_of_one_shape(store_path, source, world_size):
    store = TokenStore.open(store_path)
    loaders = [
        make_loader(source, store, rank=rank, world_size=world_size)[0]
        for rank in range(world_size)
    ]
    for _ in range(3):
        batch_count, ranks = len(loaders[0]), list(map(list_batches, loaders))
        assert {len(batches) for batches in ranks} == {batch_count}
        rows = list(chain.from_iterable(chain.from_iterable(ranks)))
        assert len(rows) == len(set(rows)) == len(SHAPES) // world_size * world_size
        # Each common shape has three full batches and one of 2 rows, and there are 4 rare shapes.
        assert world_size > 1 or batch_count == 4 * 4 + 4


@pytest.mark.parametrize("source", ["stream", "sampler"])
def test_epoch_resumes_after_any_batch(store_path, source):
    store, partition = TokenStore.open(store_path), {"rank": 1, "world_size": 2}
    loader, epochs = make_loader(source, store, **partition)
    first, expected = list_batches(loader), list_batches(loader)
    assert first != expected
    for batches_done in range(len(expected) + 1):
        epochs.set_epoch(1, batches_done)
        assert list_batches(loader) == expected[batches_done:]
    loader, epochs = make_loader(source, store, 2, **partition)
    epochs.set_epoch(1, 3)
    assert list_batches(loader) == expected[3:]


def test_remote_stream_resumes_in_stateful_dataloader(store_path):
    url = f"memory://{store_path}"
    fsspec.filesystem("memory").put(str(store_path), url, recursive=True)

    def make_stateful_loader():
        stream = TokenStream(TokenStore.open(url), 4, window_megabytes=0.02)
        return StatefulDataLoader(stream, 4, num_workers=2, multiprocessing_context="fork")

    expected = list(make_loader("stream", TokenStore.open(store_path))[0])
    loader, resumed = make_stateful_loader(), make_stateful_loader()
    batches = list(islice(loader, 17))
    resumed.load_state_dict(loader.state_dict())
    for batch, expected_batch in zip([*batches, *resumed], expected, strict=True):
        assert torch.equal(batch["tokens"], expected_batch["tokens"])


@pytest.mark.slow
def test_worker_that_is_not_forked_gets_the_shapes_of_its_parent(store_path):
    loader, stream = make_loader("stream", TokenStore.open(store_path))
    expected = list_batches(loader)
    stream.set_epoch(0)
    assert list_batches(DataLoader(stream, 4, num_workers=1)) == expected


def test_more_shapes_than_fit_in_a_byte_are_distinct(store_path, tmp_path):
    manifest = Manifest.read(Storage(store_path))
    manifest.rows, manifest.index_starts = 600, [0]
    shapes = pa.array([[row % 300, 1] for row in range(600)], pa.list_(pa.int32()))
    Storage(tmp_path).write(get_index_path(0), to_parquet(pa.table({"shape": shapes})))
    sampler = TokenBatchSampler(TokenStore(Storage(tmp_path), manifest), 4)
    assert sorted(map(sorted, sampler)) == [[row, row + 300] for row in range(300)]


def test_crop_is_a_region_of_the_grid_or_an_upscaled_image(store_path):
    store, rng = TokenStore.open(store_path), np.random.default_rng(0)
    tokens, tokenizer = store[3]["tokens"], store.tokenizer
    grid, offsets = tokens.view(8, 8, 8), set()
    for _ in range(40):
        crop = crop_tokens(tokenizer, tokens, (30, 31), (24, 20), rng).view(6, 5, 8)
        ((top, left),) = (grid == crop[0, 0]).all(dim=2).nonzero().tolist()
        assert torch.equal(crop, grid[top : top + 6, left : left + 5])
        offsets.add((top, left))
    assert offsets == {(top, left) for top in range(2) for left in range(3)}
    upscaled = crop_tokens(tokenizer, store[58]["tokens"], (9, 9), (24, 24), rng)
    expected = np.array(Image.fromarray(make_image(58)).resize((24, 24))) / 255
    actual = tokenizer.decode(upscaled[None], shape=(24, 24))[0].permute(1, 2, 0).numpy()
    assert np.abs(actual - expected).mean() < 0.05


def test_learn_sample_and_infer_use_the_crop_size(tnf, store_path, tmp_path):
    networks = [
        f"{name}.{setting}"
        for name in ("prior", "encoder")
        for setting in ("width=16", "depth=1", "batch=8")
    ]
    tnf("learn", store_path, tmp_path / "run", "--steps", 8, *data.to_set_flags(*networks))
    assert Prior.load(tmp_path / "run").sample(2, steps=2).shape == (2, 36, 8)
    tnf("sample", tmp_path / "run", tmp_path / "samples", "--count", 1, "--steps", 2)
    Image.fromarray(make_image(57)).save(tmp_path / "photo.png")
    tnf("infer", tmp_path / "run", tmp_path / "photo.png", tmp_path / "inferred")
    for pattern in ("samples/*.png", "inferred/photo.png"):
        (file,) = tmp_path.glob(pattern)
        assert Image.open(file).size == (24, 24)


def test_text_to_image_example_follows_its_captions(tnf, grid_model, tmp_path):
    members = []
    for index in range(48):
        pixels = make_image(index) // 4 + np.uint8(index // 24 * 190)
        caption = b"a bright photo" if index // 24 else b"a dark photo"
        members += [(f"{index}.png", data.encode_image(pixels)), (f"{index}.txt", caption)]
    (tmp_path / "a.tar").write_bytes(data.make_tar(members))
    flags = ["--model", grid_model, "--resize", "bucket", "--size", 24]
    tnf("tokenize", tmp_path / "a.tar", tmp_path / "store", *flags)
    store = TokenStore.open(tmp_path / "store", columns=["caption"])
    torch.manual_seed(0)
    model = text_to_image.train_model(store, step_count=150)
    captions = ["a dark photo", "a bright photo"]
    dark, bright = text_to_image.generate_images(model, store, captions, (16, 32))
    assert dark.shape == (3, 16, 32)
    assert dark.mean() < 0.4 < 0.6 < bright.mean()
