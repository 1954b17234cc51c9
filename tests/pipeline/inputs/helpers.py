"""Builds small inputs, and reads their index columns as `tnf tokenize` does."""

from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.sample_index import list_samples
from pipeline.inputs.samples import read_samples
from pipeline.stages.tokenize.work_units import parse_work_unit, split_work_units
from tests import data
from tnf_core.config import Config, InputSettings


def write_files(directory, *image_names, **text_by_name):
    """Write a distinct PNG to each of `image_names`, and each text to its name."""
    contents = {name: data.make_png(index) for index, name in enumerate(image_names)}
    contents |= {name: text.encode() for name, text in text_by_name.items()}
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def read_all_samples(shards, config):
    for reader in map(open_shard, shards):
        (work_unit,) = split_work_units(list_samples(reader, config), 1)
        yield from read_samples(reader, parse_work_unit(work_unit))


def read_columns(path, *names, version=2, **input_settings):
    """Return the index columns `names` of each sample: a tuple, or the value if there is one."""
    config = Config(input=InputSettings(**input_settings)).with_preprocessing_version(version)
    samples = read_all_samples(data.find_shards([str(path)]), config)
    rows = [sample.get_index_columns(config.input) for sample in samples]
    return [tuple(row[name] for name in names) if names[1:] else row[names[0]] for row in rows]
