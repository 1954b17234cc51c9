"""Formats the result of `api.evaluate` as text."""

from collections.abc import Iterator, Sequence
from typing import Any

from jobs.cli.output import escape_control_characters

type Scores = dict[str, Any]

_MAX_LISTED_CHANNELS = 8
_NETWORK_METRIC_NAMES = {
    "lpips": "LPIPS",
    "perceptual_distance": "perceptual distance",
    "fid": "reconstruction FID",
    "frechet_distance": "Frechet distance",
}


def format_evaluation(scores: Scores) -> str:
    """Return `scores` as sections of aligned tables."""
    sections = [_iter_tokenizer_lines(scores), _iter_worst_sample_lines(scores["worst_samples"])]
    if "prior" in scores:
        sections.append(_iter_prior_lines(scores["prior"]))
    if "encoder" in scores:
        sections.append(_iter_encoder_lines(scores["encoder"], scores["channels"]))
    return "\n\n".join("\n".join(map(escape_control_characters, lines)) for lines in sections)


def _format_number(value: float | None, specification: str = ".4g") -> str:
    return "-" if value is None else format(value, specification)


def _format_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield `rows` with the first column aligned left, and the others right."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        yield "  ".join(
            ["", label.ljust(label_width), *map(str.rjust, cells, widths, strict=True)]
        ).rstrip()


def _list_error_rows(columns: Sequence[Scores], channels: Sequence[str]) -> list[list[str]]:
    """Return a table row for each error measure, with a cell for each of `columns`."""
    rows = [
        ["PSNR (dB)", *(_format_number(scores["psnr"], ".2f") for scores in columns)],
        ["SSIM", *(_format_number(scores["ssim"], ".4f") for scores in columns)],
    ]
    for name, label in (("rmse", "RMSE"), ("max_error", "max error")):
        for index, channel in enumerate(channels[:_MAX_LISTED_CHANNELS]):
            cells = (_format_number(scores[name][index]) for scores in columns)
            rows.append([label if channels == ["0"] else f"{label} of {channel}", *cells])
    return rows


def _iter_tokenizer_lines(scores: Scores) -> Iterator[str]:
    baseline, channels = scores["patch_pca"], scores["channels"]
    columns = [scores, baseline] if baseline else [scores]
    yield f"{scores['model']} on {scores['sample_count']} samples"
    rows = [
        ["", f"tnf {scores['tokens']}", "patch PCA"][: len(columns) + 1],
        ["floats per sample", *(f"{column['floats_per_sample']:.0f}" for column in columns)],
        *_list_error_rows(columns, channels),
    ]
    for metric, network in scores["networks"].items():
        cells = (_format_number(column[metric]) for column in columns)
        rows.append([f"{_NETWORK_METRIC_NAMES[metric]} ({network})", *cells])
    yield from _format_table(rows)
    if len(channels) > _MAX_LISTED_CHANNELS:
        yield f"--json lists all {len(channels)} channels."
    if not baseline:
        yield "Patch PCA needs at least 2 samples on a grid, in the input or in --train."
        return
    patch_shape = "x".join(map(str, baseline["patch_shape"]))
    if baseline["is_cross_validated"]:
        source = "cross-validated on {} test samples; --train fits it on training data"
    else:
        source = "fitted on {} training samples"
    source = source.format(baseline["training_sample_count"])
    yield f"Patch PCA: patches of {patch_shape}, {source}."
    if baseline["sample_count"] < scores["sample_count"]:
        yield f"It is scored on the {baseline['sample_count']} samples that are grids."


def _iter_worst_sample_lines(samples: Sequence[Scores]) -> Iterator[str]:
    rows = ([x["key"], f"{x['psnr']:.2f}", _format_number(x["ssim"], ".4f")] for x in samples)
    yield "Worst samples"
    yield from _format_table([["", "PSNR (dB)", "SSIM"], *rows])


def _iter_prior_lines(scores: Scores) -> Iterator[str]:
    labels = {
        "frechet_distance": "Frechet distance to test signals: samples",
        "training_frechet_distance": "Frechet distance to test signals: training rows",
        "nearest_row_distance": "median distance to the nearest training row: samples",
        "test_nearest_row_distance": "median distance to the nearest training row: test signals",
    }
    rows = [
        [label, _format_number(scores[name])] for name, label in labels.items() if name in scores
    ]
    for match in scores.get("closest_samples", ()):
        label = f"sample {match['sample']} to row {match['row']} ({match['key']})"
        rows.append([label, _format_number(match["distance"])])
    yield f"Prior, {scores['sample_count']} samples; features: {scores['features']}"
    yield from _format_table(rows)


def _iter_encoder_lines(scores: Scores, channels: Sequence[str]) -> Iterator[str]:
    contexts, observations = scores["contexts"], scores["observations"]
    if not contexts:
        yield f"The encoder is not scored: no test sample has enough {observations} on a grid."
        return
    size_format = ".0%" if observations == "points" else "d"
    yield f"Encoder, on {contexts[0]['sample_count']} samples"
    yield from _format_table(
        [
            [f"given {observations}", *(format(x["context_size"], size_format) for x in contexts)],
            *_list_error_rows(contexts, channels),
            [
                "coverage of 90% intervals",
                *(_format_number(x["coverage"], ".1%") for x in contexts),
            ],
        ]
    )
