"""Reconstruction and completion of fields, against PCA, SZ3 and tapered EOF interpolation.

    python -m benchmarks.fields climate A1B_north_america.nc ostia_monthly.nc
    python -m benchmarks.fields tiles L7_ETMs.tif t1_dicom/ bottle-detection.mp4 --minutes 3

The first 80% of a file's time steps, frames or rows train, and the others test. `--validation`
splits the training part in the same way, and never uses the test part.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

import tnf
from benchmarks import field_baselines as baselines
from benchmarks.common import print_result
from jobs.config_loader import parse_overrides
from tnf_core.formats.fields.blocks import read_block
from tnf_core.formats.fields.registry import open_source
from tnf_core.kinds import Field
from tnf_core.token_codec import TokenCodec

_CLIMATE_PATCH_SHAPES = [(8, 8), (16, 16), (32, 32), (9, 16), (18, 24), (6, 24), (13, 13), (19, 25)]
_INLINE = {"run": {"executor": "inline"}}
_INT8_SCALE_BYTES = 4
# Of a video's clips, one in this many is used.
_CLIP_STRIDE, _CLIP_LENGTH = 4, 8


def split_indices(length: int, is_validation: bool) -> tuple[slice, slice]:
    """Return the training and the test part of `length` indices."""
    length = length * 4 // 5 if is_validation else length
    return slice(length * 4 // 5), slice(length * 4 // 5, length)


def reconstruct_signals(tokenizer: tnf.Tokenizer, signals: Tensor, dtype: str) -> Tensor:
    """Return `signals` after encoding, rounding the tokens to `dtype`, and decoding."""
    codec = TokenCodec(dtype)
    return tokenizer.decode(codec.decode(*codec.encode(tokenizer.encode(signals))))


def measure_climate_file(path: Path, directory: Path, is_validation: bool) -> None:
    """Print the reconstruction and the completion errors for the (time, y, x) file at `path`."""
    dataset = xr.open_dataset(path, decode_times=False)
    (variable,) = (item for item in dataset.data_vars.values() if item.ndim == 3)
    name, time_dim, train_path = str(variable.name), variable.dims[0], directory / "train.nc"
    train_steps, test_steps = split_indices(len(variable), is_validation)
    dataset.isel({time_dim: train_steps}).drop_encoding().to_netcdf(train_path)
    train, test = (
        torch.tensor(variable.values[steps, None]) for steps in (train_steps, test_steps)
    )
    centered = (train - train.mean(dim=0), test - train.mean(dim=0))

    def fit_tokenizer(model_name: str, **budget: Any) -> tnf.Tokenizer:
        options = {"preset": "field", "variables": name, "settings": _INLINE, **budget}
        return tnf.fit(train_path, directory / model_name, **options)

    for ratio in (16, 64):
        start_time = time.process_time()
        tokenizer = fit_tokenizer(f"ratio-{ratio}", ratio=ratio)
        print_result(
            file=path.stem,
            ratio=ratio,
            tokens=tokenizer.config.format_tokens(),
            fit_cpu_seconds=time.process_time() - start_time,
            rmse=baselines.compute_rmse(reconstruct_signals(tokenizer, test, "float16") - test),
            global_pca=baselines.compute_pca_rmse(*centered, ratio, [test.shape[2:]]),
            patch_pca=baselines.compute_pca_rmse(*centered, ratio, _CLIMATE_PATCH_SHAPES),
            sz3=baselines.compute_sz3_rmse(centered[1], 2 * (test[0].numel() // ratio) * len(test)),
        )
    row_bytes = 2 * (test[0].numel() // 64)
    tokenizer = fit_tokenizer("int8", tokens=f"{row_bytes - _INT8_SCALE_BYTES}x1")
    print_result(
        file=path.stem,
        int8_row_bytes=row_bytes,
        rmse=baselines.compute_rmse(reconstruct_signals(tokenizer, test, "int8") - test),
        sz3=baselines.compute_sz3_rmse(centered[1], row_bytes * len(test)),
    )

    store = tnf.tokenize(
        train_path, directory / "tokens.zarr", model=directory / "ratio-16", settings=_INLINE
    )
    tnf.learn(store, directory, only="encoder", settings=_INLINE)
    for fraction in (0.01, 0.05):
        # The same number of random valid cells at each step.
        scores = torch.rand(test.shape).where(test.isfinite(), 2).flatten(1)
        count = round(fraction * int(test[0].isfinite().sum()))
        is_observed = (scores.argsort().argsort() < count).view(test.shape)
        mean, std = complete_from_stations(variable[test_steps], is_observed, directory)
        errors = (mean - test)[is_target := test.isfinite() & ~is_observed]
        print_result(
            file=path.stem,
            observed_fraction=fraction,
            rmse=baselines.compute_rmse(errors),
            coverage_90=float((errors.abs() <= 1.645 * std[is_target]).float().mean()),
            tapered_eof=baselines.compute_eof_interpolation_rmse(*centered, is_observed),
        )


def complete_from_stations(
    variable: xr.DataArray, is_observed: Tensor, run: Path
) -> tuple[Tensor, Tensor]:
    """Return the mean and the std from `tnf infer`, given the observed values of `variable`."""
    steps, _, *cells = (xr.DataArray(indices) for indices in is_observed.numpy().nonzero())
    points = variable[steps, *cells]
    names = [name for name, x in variable[0].coords.items() if x.ndim]
    columns = {
        variable.dims[0]: steps,
        variable.name: points,
        **{name: points[name] for name in names},
    }
    pd.DataFrame(columns).to_csv(run / "stations.csv", index=False)
    (url,) = tnf.infer(run, run / "stations.csv", run / "inferred")
    result = xr.load_dataset(url, decode_times=False)
    mean, std = (
        torch.tensor(result[f"{variable.name}{suffix}"].values[:, None]) for suffix in ("", "_std")
    )
    return mean, std


def cut_tiles(grid: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return the (n, C, *shape) whole tiles of a (C, *size) `grid`."""
    for axis, side in enumerate(shape, 1):
        grid = grid.unfold(axis, side, side)
    return grid.flatten(1, len(shape)).transpose(0, 1)


def measure_tiled_file(path: Path, directory: Path, arguments: argparse.Namespace) -> None:
    """Print the PSNR at 16x for the bands, the volume or the video at `path`."""
    preset = {".tif": "field", ".mp4": "video"}.get(path.suffix, "volume")
    signal_type = Field(axes=2 if preset == "field" else 3)
    source = open_source(str(path), ())
    description = signal_type.select_layout(source)
    grid = torch.from_numpy(read_block(source, description, {})[0])
    tile = signal_type.get_tile_shape(description)
    axis = 2 if preset == "volume" else 1
    train, test = (
        grid.movedim(axis, 0)[rows].movedim(0, axis)
        for rows in split_indices(grid.shape[axis], arguments.validation)
    )
    patch_shapes: list[tuple[int, ...]] = [(side,) * len(tile) for side in (4, 8)]
    patch_shapes.append({"field": (16, 16), "volume": (4, 8, 8), "video": (8, 4, 4)}[preset])
    if preset == "video":
        train, test = (
            frames.unfold(1, _CLIP_LENGTH, _CLIP_STRIDE * _CLIP_LENGTH).movedim(-1, 2).flatten(1, 2)
            for frames in (train, test)
        )
    tile = tuple(map(min, tile, train.shape[1:], strict=True))
    dims = ["channel", *"zyx"[-len(tile) :]]
    xr.Dataset({"values": (dims, train.numpy())}).to_netcdf(directory / "train.nc")
    settings = parse_overrides(["run.executor=inline", *arguments.set], {})
    start_time = time.process_time()
    tokenizer = tnf.fit(
        directory / "train.nc",
        directory / "model",
        preset=preset,
        sample_dim="none",
        tile=tile,
        ratio=16,
        settings=settings,
        **({"steps": arguments.steps} if arguments.steps else {"minutes": arguments.minutes}),
    )
    cpu_seconds = time.process_time() - start_time
    # A test part that is shorter than a tile is extended backward.
    if (missing_count := tile[axis - 1] - test.shape[axis]) > 0:
        test = torch.cat([train.narrow(axis, -missing_count, missing_count), test], dim=axis)
    train, test = cut_tiles(train, tile), cut_tiles(test, tile).float()
    train = train[torch.randperm(len(train))[:512]].float()
    peak = float(train.max() - train.min())
    mean = train.mean(dim=(0, *range(2, train.ndim)), keepdim=True)
    rmse = baselines.compute_rmse(reconstruct_signals(tokenizer, test, "float16") - test)
    pca_rmse = baselines.compute_pca_rmse(train - mean, test - mean, 16, patch_shapes)
    print_result(
        file=path.stem,
        tile=tile,
        tokens=tokenizer.config.format_tokens(),
        fit_cpu_seconds=cpu_seconds,
        psnr=20 * math.log10(peak / rmse),
        patch_pca=20 * math.log10(peak / pca_rmse),
    )


def main() -> None:
    """Measure each file of the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=["climate", "tiles"])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--minutes", type=float, default=3, help="for tiles")
    parser.add_argument("--steps", type=int, help="for tiles, instead of --minutes")
    parser.add_argument("--set", action="append", default=[], help="for tiles")
    arguments = parser.parse_args()
    for path in arguments.paths:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as directory:
            if arguments.benchmark == "climate":
                measure_climate_file(path, Path(directory), arguments.validation)
            else:
                measure_tiled_file(path, Path(directory), arguments)


if __name__ == "__main__":
    main()
