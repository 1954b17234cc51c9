"""Groups the files of a tar or a directory into samples by name, without reading them."""

import os
from collections import Counter
from collections.abc import Sequence

from pipeline.inputs.companions import has_companion_name
from pipeline.inputs.listing import is_ignored_name
from pipeline.inputs.pack_keys import strip_pack_prefix
from pipeline.inputs.sample_refs import SIDECAR_FIELDS, Member, SampleRef
from tnf_core.config import Config


def group_members(
    members: Sequence[Member], requested_field: str | None
) -> list[tuple[str, dict[str, Member]]]:
    """Return `(key, fields)` for each sample. A repeated field starts a new sample with that key.

    The files of a sample need not be adjacent. Hidden and system files are omitted.
    """
    members = [
        member
        for member in members
        if not any(is_ignored_name(part) for part in member.name.split("/") if part != "..")
    ]
    stems = {os.path.splitext(member.name)[0] for member in members}
    if requested_field is None or "." in requested_field:
        # `0.input.png` and `0.target.png` have the key `0`, even if no file has that stem.
        prefix_counts = Counter(
            prefix for prefix, qualifier in map(os.path.splitext, stems) if qualifier[1:2].isalpha()
        )
        stems |= {prefix for prefix, count in prefix_counts.items() if count > 1}
    groups: list[tuple[str, dict[str, Member]]] = []
    samples_by_key: dict[str, list[dict[str, Member]]] = {}
    occurrence_counts: Counter[tuple[str, str]] = Counter()
    for member in members:
        key, field = _split_key_and_field(member.name, stems, requested_field)
        samples = samples_by_key.setdefault(key, [])
        sample_index = occurrence_counts[key, field]
        if sample_index == len(samples):
            samples.append({})
            groups.append((key, samples[-1]))
        samples[sample_index][field] = member
        occurrence_counts[key, field] += 1
    return groups


def _split_key_and_field(
    name: str, stems: set[str], requested_field: str | None
) -> tuple[str, str]:
    """Split the file name `name` into a sample key and a lowercase field name.

    `a.seg.png` gives `("a", "seg.png")` if `a` is in `stems` or `seg.png` is `requested_field`. The
    qualifier must start with a letter, so `Track 2.1.jpg` always gives `("Track 2.1", "jpg")`.
    """
    stem, extension = os.path.splitext(name)
    prefix, qualifier = os.path.splitext(stem)
    field = f"{qualifier}{extension}"[1:].lower()
    if qualifier[1:2].isalpha() and (prefix in stems or field == requested_field):
        return prefix, field
    return stem, extension[1:].lower()


def list_signal_fields(config: Config, fields: dict[str, Member]) -> list[str]:
    """Return the `fields` that match `input.field`, or else the signal type's extensions."""
    if config.input.field:
        return [config.input.field] if config.input.field in fields else []
    signal_type = config.signal
    primary_fields = [
        field for field in fields if field.rpartition(".")[2] in signal_type.extensions
    ]
    return primary_fields or [
        field for field in fields if field.rpartition(".")[2] in signal_type.fallback_extensions
    ]


def resolve_sidecars(
    fields: dict[str, Member], signal_field: str | None, config: Config
) -> dict[str, Member]:
    """Return `fields`, with the sidecars of `signal_field` under the names in `SIDECAR_FIELDS`.

    The caption of `a.v1.jpg` may be `a.v1.txt`, `a.txt`, `a.v1.jpg.txt`, or a `.caption` file.
    """
    # Stores of version 1 have hashed only the sidecars that need no renaming.
    if signal_field is None or len(fields) == 1 or config.signal.preprocessing_version == 1:
        return fields
    prefixes = (signal_field[: signal_field.rfind(".") + 1], "", f"{signal_field}.")
    resolved_fields = dict(fields)
    for field in SIDECAR_FIELDS:
        extensions = (field, "caption") if field == "txt" else (field,)
        names = (prefix + extension for extension in extensions for prefix in prefixes)
        if name := next((name for name in names if name in fields), None):
            resolved_fields[field] = fields[name]
    return resolved_fields


def mark_companion_names(refs: list[SampleRef], config: Config) -> list[SampleRef]:
    """Return `refs` with `has_companion_name` set, if `.npz` is a fallback extension."""
    if "npz" not in config.signal.fallback_extensions:
        return refs
    filenames = [ref.fields[ref.signal_field].name if ref.signal_field else "" for ref in refs]
    signal_stems = {
        stem
        for stem, extension in map(os.path.splitext, filenames)
        if extension[1:].lower() in config.signal.extensions
    }
    signal_stems |= set(map(strip_pack_prefix, signal_stems))
    return [
        ref._replace(has_companion_name=True) if has_companion_name(filename, signal_stems) else ref
        for ref, filename in zip(refs, filenames, strict=True)
    ]
