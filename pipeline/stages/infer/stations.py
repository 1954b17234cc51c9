"""Completes a field from a table of stations, and writes it as NetCDF."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pipeline.inputs.stations.table import Stations, read_stations
from pipeline.output_record import reserve_files
from pipeline.report.field_plots import plot_completion
from pipeline.stages.infer.files import InferOptions, validate_seed
from tnf_core import Encoder
from tnf_core.encoders.gaussian_process import GaussianProcess
from tnf_core.errors import TnfError
from tnf_core.formats.fields.dataset import get_output_name
from tnf_core.forward import Observed, Points
from tnf_core.io.storage import Storage, split_path
from tnf_core.kinds import Field

log = logging.getLogger("tnf")

TABLE_EXTENSIONS = (".csv", ".tsv", ".txt")
_MAX_OUTPUT_VALUES = 1 << 29

type NoiseStd = float | Mapping[str, float]
"""The standard deviation of the stations' errors, for all variables or by variable name."""


def infer_stations(options: InferOptions, noise_std: NoiseStd, device: torch.device) -> list[str]:
    """Write the mean, the std and the samples for the table `options.observations`, as one file.

    Returns the URLs of that file, and of a plot of its first time.

    Raises:
        ConflictError: If it would replace a file of another request without `options.overwrite`.
        TnfError: If the encoder is not `gp`, or the table or an option is invalid.
    """
    validate_seed(options)
    if options.refine or options.views or options.poses:
        raise TnfError("--refine, --views and --poses have no effect on stations; omit them")
    encoder = Encoder.load(options.run_directory, device, options.allow_kind)
    process, signal_type = encoder.network, encoder.tokenizer.signal_type
    if not (isinstance(process, GaussianProcess) and isinstance(signal_type, Field)):
        raise TnfError(
            f"a table of stations needs encoder.kind=gp, but {options.run_directory} has "
            f"{encoder.metadata.settings.kind}; run `tnf learn` on a store of --preset field whose "
            "rows are the time steps of one grid, without --tile"
        )
    channel_stds = _resolve_noise_std(signal_type, noise_std)
    directory, name = split_path(options.observations)
    if (content := directory.read_if_present(name)) is None:
        raise TnfError(f"no observations at {options.observations}: the path does not exist")
    stations = read_stations(content, options.observations, signal_type)
    output_directory, stem = Storage(options.output_directory), name.rpartition(".")[0]
    filenames = filename, plot_filename = f"{stem}.nc", f"{stem}.png"
    request = {
        "command": "infer",
        "networks": [encoder.metadata.fingerprint],
        "observations": Storage(options.observations).url,
        "noise_std": channel_stds.tolist(),
        "samples": options.samples,
        "seed": options.seed,
    }
    with reserve_files(
        output_directory, request, filenames.__contains__, overwrite=options.overwrite
    ) as urls:
        results = _complete_fields(process, signal_type, stations, channel_stds, options)
        dataset = _build_dataset(signal_type, results, stations.times)
        output_directory.write(filename, bytes(dataset.to_netcdf(engine="h5netcdf")))
        output_directory.write(plot_filename, _plot_first_time(signal_type, results, stations))
    log.info("wrote %s/%s from %d stations", output_directory.url, filename, len(stations.coords))
    return urls


def _resolve_noise_std(signal_type: Field, noise_std: NoiseStd) -> np.ndarray:
    """Return the (C,) noise std of each channel, in the user's units."""
    names = [get_output_name(channel.variable) for channel in signal_type.list_channels()]
    stds = noise_std if isinstance(noise_std, Mapping) else dict.fromkeys(names, noise_std)
    for name, std in stds.items():
        if name not in names:
            expected = ", ".join(dict.fromkeys(names))
            raise TnfError(f"--noise-std names {name!r}, but the variables are {expected}")
        if not 0 <= std < math.inf:
            raise TnfError(f"--noise-std must be finite and at least 0, not {std}")
    return np.array([stds.get(name, 0) for name in names], float)


def _complete_fields(
    process: GaussianProcess,
    signal_type: Field,
    stations: Stations,
    channel_stds: np.ndarray,
    options: InferOptions,
) -> np.ndarray:
    """Return the (2 + sample_count, time_count, C, *size) mean, std and samples."""
    time_count = 1 if stations.times is None else len(stations.times)
    shape = (time_count, 2 + options.samples, *process.shape)
    if math.prod(shape) > _MAX_OUTPUT_VALUES:
        raise TnfError(
            f"{time_count} times with {options.samples} samples give {math.prod(shape)} values, "
            f"more than {_MAX_OUTPUT_VALUES}; split the table by time, or lower --samples"
        )
    device, rng = process.mean.device, torch.Generator().manual_seed(options.seed)
    scale = signal_type.get_offset_and_scale(np.empty(process.shape))[1]
    noise_std = torch.tensor(channel_stds / np.ravel(scale), dtype=torch.float32, device=device)
    normalized = signal_type.normalize_values(stations.values, axis=1)
    results = []
    for time_index in range(time_count):
        rows = stations.time_indices == time_index
        observed = Observed.of(Points(), stations.coords[rows], normalized[rows]).to(device)
        mean, std, samples = process.compute_posterior(observed, noise_std, options.samples, rng)
        values = (
            signal_type.denormalize_values(torch.cat([mean[None], samples]), axis=1).cpu().numpy()
        )
        results.append(np.insert(values, 1, std.cpu().numpy() * scale, axis=0))
    return np.stack(results, axis=1)


def _plot_first_time(signal_type: Field, results: np.ndarray, stations: Stations) -> bytes:
    """Return a PNG of the `results` of `_complete_fields`, at the first time that has stations."""
    time_index = stations.time_indices.min()
    mean, std = np.where(signal_type.get_static_mask(), np.nan, results[:2, time_index])
    positions = stations.coords[stations.time_indices == time_index] * signal_type.size - 0.5
    return plot_completion(signal_type.get_grid(), mean, std, positions)


def _build_dataset(signal_type: Field, results: np.ndarray, times: np.ndarray | None) -> Any:
    """Return the `results` of `_complete_fields` as a dataset, with a dimension for any `times`."""
    import xarray

    grid = signal_type.get_grid()
    time_dim = grid.sample_dim or "time"
    dataset = signal_type.to_dataset({"": results[0], "_std": results[1]}, time_dim)
    if len(results) > 2:
        samples = [signal_type.to_dataset({"_samples": sample}, time_dim) for sample in results[2:]]
        dataset.update(xarray.concat(samples, "sample", coords="minimal", compat="override"))
    for name in map(get_output_name, grid.variables):
        # The variable's valid range and standard name do not describe its standard deviation.
        units = {
            key: value
            for key, value in dataset[name].attrs.items()
            if key in ("units", "grid_mapping")
        }
        dataset[f"{name}_std"].attrs = {"long_name": f"standard deviation of {name}", **units}
    return (
        dataset.isel({time_dim: 0}) if times is None else dataset.assign_coords({time_dim: times})
    )
