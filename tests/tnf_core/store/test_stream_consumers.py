"""A stream of several shapes gives each row once, however its rows are consumed."""

from collections import Counter
from itertools import chain, islice

import pytest
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.tnf_core.store import test_variable_length_reading as reading
from tests.tnf_core.store.test_variable_length_reading import SHAPES, list_batches
from tnf_core import TokenBatchSampler, TokenStore, TokenStream

pytestmark, store_path = reading.pytestmark, reading.store_path
ALL_ROWS = list(range(len(SHAPES)))


@pytest.fixture
def store(store_path):
    return TokenStore.open(store_path)


def make_stream(store, **options):
    return TokenStream(store, 4, window_megabytes=0.02, **options)


def get_worker_options(worker_count):
    return {
        "num_workers": worker_count,
        "multiprocessing_context": "fork" if worker_count else None,
    }


def list_keys(rows):
    return [int(row["key"]) for row in rows]


class CopiedRows(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return ({**row} for row in self.stream)


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("wrap", [lambda stream: stream, CopiedRows])
def test_custom_collate_function_gets_each_row_once(store, wrap, worker_count):
    options = get_worker_options(worker_count)
    batches = list(DataLoader(wrap(make_stream(store)), 4, collate_fn=list_keys, **options))
    assert sorted(chain.from_iterable(batches)) == ALL_ROWS
    assert batches == list_batches(DataLoader(make_stream(store), 4))


def test_unbatched_iteration_gives_each_row_once(store):
    assert len(make_stream(store)) == len(SHAPES)
    assert sorted(list_keys(make_stream(store))) == ALL_ROWS
    for batch_size, get_key in [(None, lambda row: row["key"]), (1, lambda row: row["key"][0])]:
        loader = DataLoader(make_stream(store), batch_size)
        assert len(loader) == len(SHAPES)
        assert sorted(int(get_key(row)) for row in loader) == ALL_ROWS


def test_unbatched_iteration_resumes_after_any_row(store):
    stream, resumed, expected = (
        make_stream(store),
        make_stream(store),
        list_keys(make_stream(store)),
    )
    for row_count, _ in enumerate(stream, 1):
        resumed.load_state_dict(stream.state_dict())
        assert len(resumed) == len(SHAPES) - row_count
        assert list_keys(resumed) == expected[row_count:]


def test_another_batch_size_is_rejected(store):
    with pytest.raises(ValueError, match=r"batch_size=2.*batch_size=4"):
        next(iter(DataLoader(make_stream(store), 2)))


@pytest.mark.parametrize(("world_size", "worker_count"), [(1, 0), (1, 2), (3, 0)])
def test_drop_last_gives_equally_many_full_batches(store, world_size, worker_count):
    rows, full_batch_counts = [], []
    streams = [make_stream(store, rank=rank, world_size=world_size) for rank in range(world_size)]
    for stream in streams:
        shape_counts = Counter(row["shape"] for row in stream)
        full_batch_counts.append(sum(count // 4 for count in shape_counts.values()))
    for stream in streams:
        stream.set_epoch(0)
        loader = DataLoader(stream, 4, drop_last=True, **get_worker_options(worker_count))
        assert len(loader) == min(full_batch_counts) > 0
        batches = list_batches(loader)
        assert list(map(len, batches)) == [4] * min(full_batch_counts)
        stream.set_epoch(0, 1)
        assert list_batches(loader) == batches[1:]
        rows += chain.from_iterable(batches)
    assert len(rows) == len(set(rows))


@pytest.mark.parametrize("source", ["stream", "sampler"])
@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("batch_count", [0, 19, 20, 21])
def test_stateful_dataloader_resumes_at_epoch_boundaries(store, source, worker_count, batch_count):
    """An epoch has 20 batches. Requesting 21 also exhausts the iterator."""

    def make_loader():
        options = get_worker_options(worker_count)
        if source == "stream":
            return StatefulDataLoader(make_stream(store), 4, **options)
        return StatefulDataLoader(store, batch_sampler=TokenBatchSampler(store, 4), **options)

    loader = make_loader()
    first_epoch, second_epoch = list_batches(loader), list_batches(loader)
    loader, resumed = make_loader(), make_loader()
    batches = list_batches(islice(loader, batch_count))
    resumed.load_state_dict(loader.state_dict())
    if batch_count <= len(first_epoch):
        batches += list_batches(resumed)
    assert batches == first_epoch
    assert list_batches(resumed) == second_epoch
