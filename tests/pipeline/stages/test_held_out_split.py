from itertools import islice

import pytest
import xxhash

from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.sample_index import list_samples
from pipeline.inputs.samples import read_samples
from pipeline.stages.fit.dataset import ShardDataset
from tests import data


def write_copies(directory, image_count, copy_count):
    """Write one tar for each copy of the images. Copies differ in their key and their JSON."""
    contents = [data.make_png(index) for index in range(image_count)]
    for copy_index in range(copy_count):
        members = []
        for index, content in enumerate(contents):
            key = f"{copy_index}_{index}"
            members += [(f"{key}.png", content), (f"{key}.json", f'{{"id": "{key}"}}'.encode())]
        (directory / f"{copy_index}.tar").write_bytes(data.make_tar(members))
    return data.find_shards([str(directory)])


def to_pixel_bytes(signals):
    return {signal.transpose(1, 2, 0).tobytes() for signal in signals}


@pytest.mark.parametrize("max_held_out", [64, 2])
def test_copies_of_held_out_signals_are_not_trained_on(tmp_path, max_held_out):
    shards = write_copies(tmp_path, image_count=30, copy_count=3)
    config = data.make_config(f"train.held_out={max_held_out}")
    datasets = [ShardDataset(shards, config, rank, 2) for rank in range(2)]
    held_out = to_pixel_bytes(signal for dataset in datasets for signal in dataset.get_held_out())
    assert len(held_out) == (3 if max_held_out == 64 else 1)
    expected = {data.make_pixels(index).tobytes() for index in range(30)} - held_out
    streams = (islice(dataset.stream_signals(0), 90) for dataset in datasets)
    assert to_pixel_bytes(signal for stream in streams for signal in stream) == expected
    assert to_pixel_bytes(datasets[0].sample_subset(90).values()) == expected


def test_copies_of_few_signals_have_no_held_out_split(tmp_path):
    dataset = ShardDataset(write_copies(tmp_path, image_count=3, copy_count=10), data.make_config())
    assert not dataset.is_held_out
    assert len(dataset.sample_subset(100)) == 30


def test_signal_hash_ignores_sidecars(tmp_path):
    config = data.make_config()
    for reader in map(open_shard, write_copies(tmp_path, image_count=1, copy_count=2)):
        (sample,) = read_samples(reader, list_samples(reader, config))
        signal_hash = sample.get_index_columns(config.input)["signal_hash"]
        assert signal_hash == xxhash.xxh3_64(data.make_png(0)).intdigest()
