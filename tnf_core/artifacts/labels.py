"""Conversion of text labels to class IDs."""

from collections.abc import Iterable, Sequence

from natsort import natsorted

# Each label starts with one of these prefixes: "#7" is class ID 7, and "=cat" is the class named
# "cat". A class with a numeric name, such as "2019", is therefore never parsed as an ID.
NUMBER_PREFIX = "#"
NAME_PREFIX = "="


def extend_classes(classes: Sequence[str], labels: Iterable[str]) -> list[str]:
    """Return `classes`, followed by the new class names in `labels` in natural sort order.

    A class's ID is its index, so existing classes keep their IDs.
    """
    names = {label[1:] for label in labels if label[0] == NAME_PREFIX}
    return [*classes, *natsorted(sorted(names.difference(classes)))]


def to_class_ids(classes: Sequence[str], labels: Iterable[str]) -> list[int]:
    """Return the class ID of each prefixed label. Raises `KeyError` for a name not in `classes`."""
    ids = {name: index for index, name in enumerate(classes)}
    return [int(label[1:]) if label[0] == NUMBER_PREFIX else ids[label[1:]] for label in labels]
