"""Recognizes dataset splits, such as `train` and `test`, in directory and file names.

One name is not evidence: `train` is a class next to `bus` and `car`. Names are splits if most of
their siblings are split names too.
"""

import posixpath
import re
from collections.abc import Collection, Sequence

from pipeline.inputs.shard import Shard, ShardFormat

_KEYWORDS = "train(?:ing)?|val(?:id|idation)?|test(?:ing)?|eval(?:uation)?"
_SPLIT_NAME = re.compile(rf"(?:{_KEYWORDS})(?:[-_ ]?(?:\d+|set|data|images))?", re.IGNORECASE)
_SPLIT_KEYWORD = re.compile(rf"(?<![^\W\d_])(?:{_KEYWORDS}|dev)(?![^\W\d_])", re.IGNORECASE)
# Hugging Face's `SPLIT-00000-of-00003.parquet`.
_SHARDED_FILENAME = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def assign_splits(shards: Sequence[Shard]) -> list[Shard]:
    """Return `shards`, which are the whole input, each with its `split_path`."""
    directories = [shard for shard in shards if shard.format is ShardFormat.DIRECTORY]
    splits = _find_file_splits(
        [shard.url for shard in shards if shard.format is not ShardFormat.DIRECTORY]
    )
    directory_splits = find_directory_splits(
        {shard.relative_directory or "" for shard in directories}
    )
    for shard in directories:
        input_name = posixpath.basename(shard.input_directory)
        if split := directory_splits.get(shard.relative_directory or ""):
            splits[shard.url] = split
        elif is_split_name(input_name):
            splits[shard.url] = input_name
        elif shard.relative_directory:
            splits[shard.url] = ""
    return [shard._replace(split_path=splits.get(shard.url)) for shard in shards]


def is_split_name(name: str) -> bool:
    """Return whether `name` is a split even without siblings, as `val` and `train2017` are."""
    return bool(_SPLIT_NAME.fullmatch(name))


def _has_split_majority(names: Collection[str]) -> bool:
    """Return whether the distinct sibling `names` are splits."""
    if len(names) == 1:
        return all(map(is_split_name, names))
    return 2 * sum(bool(_SPLIT_KEYWORD.search(name)) for name in names) > len(names)


def find_directory_splits(directories: Collection[str]) -> dict[str, str]:
    """Return the `Shard.split_path` of those relative paths `directories` that are in a split.

    The split directories are those of the first level that has several, or of the level below it.
    """
    paths = {directory: directory.split("/") for directory in directories if directory}
    for depth in range(max(map(len, paths.values()), default=0)):
        paths = {directory: path for directory, path in paths.items() if len(path) > depth}
        if _has_split_majority(names := {path[depth] for path in paths.values()}):
            # Unpacking `train.zip` may give `train/train`. With siblings, the latter is a class.
            pairs = {tuple(path[depth : depth + 2]) for path in paths.values()}
            repeated = names - {pair[0] for pair in pairs if pair[1:] != pair[:1]}
            return {
                directory: "/".join([path[depth]] * (1 + (path[depth] in repeated)))
                for directory, path in paths.items()
            }
        if len(names) > 1:
            nested = {key: path[depth + 1] for key, path in paths.items() if len(path) > depth + 1}
            has_splits = _has_split_majority(set(nested.values()))
            return {directory: f"*/{name}" for directory, name in nested.items() if has_splits}
    return {}


def parse_directory(directory: str, split_path: str | None) -> tuple[list[str], str | None]:
    """Return the names in `directory` that may be classes, outermost first, and its split.

    Args:
        directory: A path relative to INPUT, or within a tar.
        split_path: Its `Shard.split_path`.
    """
    names = [name for name in directory.split("/") if name not in ("", ".")]
    # An append gives a committed directory its stored path, which may be longer than INPUT shows.
    if split_path is None and len(names) > 1 and is_split_name(names[0]):
        split_path = names[0]
    split_names = (split_path or "").split("/")
    if (split := split_names[-1] or None) is None or split not in names:
        return names, split
    index = names.index(split)
    lower_names = [] if split_names[0] == "*" else names[index + len(split_names) :]
    # Many datasets have an `images` directory next to their annotations.
    upper_classes, lower_classes = (
        [name for name in part if name != "images"] for part in (names[:index], lower_names)
    )
    return lower_classes or upper_classes, split


def _find_file_splits(urls: Sequence[str]) -> dict[str, str]:
    """Return the split of each of the tars or Parquet files at `urls` whose path names one."""
    parents = {url: posixpath.basename(posixpath.dirname(url)) for url in urls}
    if _has_split_majority(set(parents.values())):
        splits = {url: parent.removeprefix("split=") for url, parent in parents.items()}
    else:
        splits = {}
    # Shard numbers are removed, so that each split counts once.
    stems = {url: re.sub(r"\d+", "", posixpath.basename(url)) for url in urls}
    distinct_stems = set(stems.values())
    keyword_count = sum(bool(_SPLIT_KEYWORD.search(stem)) for stem in distinct_stems)
    for url in urls:
        sharded = _SHARDED_FILENAME.match(posixpath.basename(url))
        keyword = _SPLIT_KEYWORD.search(stems[url])
        if sharded and keyword_count:
            splits[url] = sharded[1]
        elif keyword and 2 * keyword_count > len(distinct_stems):
            splits[url] = keyword[0]
    return splits
