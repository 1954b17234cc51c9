"""Small configs, images, shards and in-memory datasets for tests."""

import io
import tarfile
from pathlib import Path

import numpy as np
import torch
import zarr
from PIL import Image
from skimage import data

from jobs import config_loader
from pipeline.inputs import discovery
from tnf_core.kinds import Image as ImageKind

ROOT = Path(__file__).parent.parent
PHOTO = data.astronaut()
# Overrides for a small decoder and a short training run.
SMALL = ["signal.size=24", "tokens=16x8", "decoder.width=16", "decoder.blocks=1", "train.steps=30"]


def make_config(*assignments, preset="image", base=SMALL):
    """Return the config of `preset`, overridden by `base` and then by `assignments`."""
    layers = [
        config_loader.read_preset(preset),
        config_loader.parse_overrides([*base, *assignments], {}),
    ]
    return config_loader.resolve_config(layers)[0]


def find_shards(patterns, signal_type=ImageKind):
    return discovery.find_shards(patterns, signal_type.list_extensions())


def to_set_flags(*assignments):
    return [argument for assignment in assignments for argument in ("--set", assignment)]


def make_pixels(index, size=24):
    """Return a `(size, size, 3)` uint8 crop of `PHOTO` that is unique to `index`."""
    top, left = np.random.default_rng(index).integers(0, 512 - 2 * size, 2)
    crop = Image.fromarray(PHOTO[top : top + 2 * size, left : left + 2 * size])
    image = np.array(crop.resize((size, size)))
    # Store `index` in the least significant bits, since crops of the black background are equal.
    image[0, :12, 0] = image[0, :12, 0] & 254 | index >> np.arange(12) & 1
    return image


def make_images(indices, size=24):
    """Return the crops for `indices` as a `(B, 3, size, size)` tensor in [0, 1]."""
    pixels = np.stack([make_pixels(index, size) for index in indices])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def encode_image(image, format="PNG", **save_options):
    """Return the file content of `image`, a Pillow image or an array, in `format`."""
    buffer = io.BytesIO()
    pillow_image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    pillow_image.save(buffer, format, **save_options)
    return buffer.getvalue()


def make_png(index):
    return encode_image(make_pixels(index))


def make_tar(members):
    """Return the bytes of a tar archive of `members`, which are `(name, content)` pairs."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def generate_members(indices, corrupt_indices=()):
    """Yield a PNG and a class label for each index. The PNGs of `corrupt_indices` are invalid."""
    for index in indices:
        yield f"{index:05d}.png", b"not an image" if index in corrupt_indices else make_png(index)
        yield f"{index:05d}.cls", str(index % 3).encode()


def write_shards(directory, *sample_counts, corrupt_indices=()):
    """Write one tar for each of `sample_counts`. Sample keys are consecutive indices from 0."""
    directory.mkdir(parents=True, exist_ok=True)
    start_index = 0
    for shard_index, sample_count in enumerate(sample_counts):
        members = generate_members(range(start_index, start_index + sample_count), corrupt_indices)
        (directory / f"{shard_index:03d}.tar").write_bytes(make_tar(members))
        start_index += sample_count
    return directory


def assert_store_contains(store, indices):
    """Assert that `store` has exactly the samples `indices`, in order, also when zarr reads it."""
    indices = list(indices)
    assert store.index["key"].to_pylist() == [f"{index:05d}" for index in indices]
    assert store.index["label"].to_pylist() == [index % 3 for index in indices]
    tokens = store.read(range(len(store)))
    torch.testing.assert_close(
        tokens, store.tokenizer.encode(make_images(indices)), atol=0.02, rtol=0.01
    )
    assert np.array_equal(zarr.open_group(store.storage.url, mode="r")["tokens"][:], tokens)


class InMemorySignals:
    """A `TrainingDataset` of the images for `indices`, with 16 held-out images."""

    def __init__(self, indices, size=24):
        self.signals = {str(i): make_pixels(i, size).transpose(2, 0, 1) for i in indices}
        self.held_out = [make_pixels(i, size).transpose(2, 0, 1) for i in range(9000, 9016)]

    def get_held_out(self):
        return self.held_out

    def sample_subset(self, count, partition_index=0, partition_count=1):
        return dict(list(self.signals.items())[partition_index:count:partition_count])

    def stream_signals(self, seed):
        while self.signals:
            yield from self.signals.values()


class InMemoryTokens:
    """A stub of `TokenDataset` that returns all of `tokens` for every batch and subset."""

    def __init__(self, tokens, label=-1):
        self.tokens, self.labels = tokens, [label] * len(tokens)

    def read_batch(self, batch_size):
        return self.tokens, self.labels

    get_held_out = read_batch

    def sample_subset(self, count):
        return self.tokens

    def get_token_statistics(self):
        return self.tokens.mean((0, 1)), self.tokens.std((0, 1))

    def reset_stream(self, step):
        pass


def compute_spectrum(index, wavelengths):
    return 3 + index * np.sin(wavelengths / 80) / 10


def write_spectra(directory):
    """Write 20 `.spec` files of wavelength and value columns, as `examples/spectra.py` reads."""
    directory.mkdir()
    wavelengths = np.linspace(380, 720, 150)
    for index in range(20):
        table = np.c_[wavelengths, compute_spectrum(index, wavelengths)]
        np.savetxt(directory / f"{index:02d}.spec", table)
    return directory


def write_resnet(directory):
    """Write a small Hugging Face ResNet with random weights, and return `directory`."""
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 16], depths=[1, 1], layer_type="basic"
    )
    transformers.ResNetModel(config).save_pretrained(directory)
    return directory
