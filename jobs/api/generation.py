"""The second job, `learn`, and the functions that use its models: `sample` and `infer`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, Unpack

import tnf_core
from jobs.api.arguments import (
    Size,
    StoreArgument,
    Url,
    get_optional_url,
    get_store_url,
    make_config_sources,
    parse_size,
    resolve_run_options,
    validate_integers,
)
from jobs.api.calls import api_function, get_start_time
from jobs.api.job_size import is_short_training
from jobs.api.stores import write_run_report
from jobs.config_loader import reject_unused_settings, resolve_learn_config
from jobs.options import LearnOptions
from pipeline.executors.factory import run_job
from pipeline.executors.inline import setup_current_process
from pipeline.stages.learn.driver import train_networks
from pipeline.stages.sample import SampleOptions, write_samples
from tnf_core.errors import TnfError
from tnf_core.io.storage import Storage

_NETWORK_NAMES = ("prior", "encoder")


@dataclass(frozen=True)
class LearnedModels:
    """The output of `learn`. It can be passed as `run` to `sample` and `infer`."""

    url: str

    def __fspath__(self) -> str:
        return self.url

    @cached_property
    def prior(self) -> tnf_core.Prior:
        """The diffusion prior, on the CPU. Raises `TnfError` if it was not trained."""
        return tnf_core.Prior.load(self.url)

    @cached_property
    def encoder(self) -> tnf_core.Encoder:
        """The encoder of partial observations, on the CPU. Raises `TnfError` if not trained."""
        return tnf_core.Encoder.load(self.url)


@api_function
def learn(
    store: StoreArgument,
    output: Url,
    *,
    only: Literal["prior", "encoder"] | None = None,
    **options: Unpack[LearnOptions],
) -> LearnedModels:
    """Train a diffusion prior and an encoder on a store. An interrupted call resumes.

    The encoder completes partial observations, in `infer`. It does not make a store's tokens:
    the tokenizer does.

    Args:
        store: A complete store.
        output: The directory that receives `prior/`, `encoder/` and `report.html`.
        only: Train one of the two models. Otherwise each gets half of `minutes`.

    Returns:
        The trained models.

    Raises:
        ConflictError: If `output` was created from another store or other settings.
    """
    start_time = get_start_time()
    if only and only not in _NETWORK_NAMES:
        raise TnfError(f"only cannot be {only!r}; expected prior, encoder or None")
    preset_layer, *user_layers = make_config_sources(options).load_layers(preset_directory="learn")
    config, run_settings = resolve_learn_config([preset_layer, *user_layers])
    store_directory, output_directory = Storage(get_store_url(store)), Storage(os.fspath(output))
    output_directory.validate_directory()
    # A rerun must repeat the stored settings, even those without effect.
    if not output_directory.list_names("encoder"):
        reject_unused_settings(config, user_layers)
    names = [only] if only else _NETWORK_NAMES
    job = partial(
        train_networks, store_directory, output_directory, names, config, start_time=start_time
    )
    run_job(job, run_settings, partial(is_short_training, config.train))
    write_run_report(store_directory, output_directory)
    return LearnedModels(output_directory.url)


@api_function
def sample(
    run: Url,
    output: Url,
    *,
    count: int = 16,
    label: str | int | None = None,
    seed: int = 0,
    guidance: float = 1,
    sampler: Literal["solver", "ddpm"] | None = None,
    steps: int | None = None,
    size: Size | None = None,
    views: int | None = None,
    poses: Url | None = None,
    perceptual: bool = False,
    npz: Url | None = None,
    allow_kind: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write samples of a prior, one file each. For tensors, use `Prior.sample`.

    Args:
        run: The output of `learn`.
        output: The directory to write files to.
        count: The number of samples.
        label: A class name or id. By default, classes follow the store's frequencies.
        seed: Sample `n` depends only on the seed and `n`.
        guidance: The classifier-free guidance scale; 1 disables it.
        sampler: The default depends on the prior's objective.
        steps: The sampler's steps: by default 32, or 1000 for `ddpm`.
        size: The output resolution. The default is the training resolution.
        views: The number of turntable views of a scene; 8 by default.
        poses: A scene whose cameras replace the turntable.
        perceptual: Add texture with the perceptual decoder.
        npz: A file that also receives all images as one array, for FID evaluators.
        allow_kind: The custom signal type, `module.Class`, that the model may import.
        overwrite: Allow replacing files that tnf did not write for this request.
        workers: The number of Ray workers. By default, sampling runs in this process.
        settings: `run.*` settings.

    Returns:
        The path or URL of each sample's file.

    Raises:
        ConflictError: If another file would be replaced without `overwrite`.
    """
    validate_integers(1, count=count, steps=steps, views=views)
    validate_integers(0, seed=seed)
    run_settings = resolve_run_options(workers=workers, settings=settings)
    if not (run_settings.workers or run_settings.executor):
        run_settings = run_settings.model_copy(update={"executor": "inline"})
    options = SampleOptions(
        os.fspath(run),
        os.fspath(output),
        label=None if label is None else str(label),
        seed=seed,
        guidance=guidance,
        sampler=sampler,
        steps=steps,
        size=parse_size(size),
        views=views,
        poses=get_optional_url(poses),
        allow_kind=allow_kind,
        perceptual=perceptual,
    )
    job = partial(write_samples, options, count, get_optional_url(npz), overwrite=overwrite)
    return run_job(job, run_settings)


@api_function
def infer(
    run: Url,
    observations: Url,
    output: Url,
    *,
    refine: int = 0,
    noise_std: float | Mapping[str, float] = 0,
    samples: int = 0,
    seed: int = 0,
    views: int | None = None,
    poses: Url | None = None,
    allow_kind: str | None = None,
    overwrite: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> list[str]:
    """Reconstruct signals from files of partial observations. For tensors, use `Encoder.infer`.

    Args:
        run: The output of `learn`.
        observations: A file, a directory of files, or for a field a CSV table of stations.
        output: The directory that receives each reconstruction, its uncertainty and its tokens.
        refine: The number of steps of test-time optimization.
        noise_std: The standard deviation of the stations' errors, in the variables' units. A
            mapping gives one for each variable.
        samples: The number of posterior samples to write for each signal.
        seed: The seed of those samples.
        views: The number of turntable views of a scene; 8 by default.
        poses: A scene whose cameras replace the turntable.
        allow_kind: The custom signal type, `module.Class`, that the model may import.
        overwrite: Allow replacing files that tnf did not write for this request.
        settings: `run.*` settings.

    Returns:
        The path or URL of each file that was written.

    Raises:
        ConflictError: If another file would be replaced without `overwrite`.
        TnfError: If an observation failed. The results of the others have been written.
    """
    from pipeline.stages.infer.files import InferOptions, infer_files
    from pipeline.stages.infer.stations import TABLE_EXTENSIONS, infer_stations

    validate_integers(0, refine=refine, samples=samples, seed=seed)
    validate_integers(1, views=views)
    options = InferOptions(
        os.fspath(run),
        os.fspath(observations),
        os.fspath(output),
        refine=refine,
        samples=samples,
        seed=seed,
        views=views,
        poses=get_optional_url(poses),
        allow_kind=allow_kind,
        overwrite=overwrite,
    )
    run_settings = resolve_run_options(settings=settings)
    device = setup_current_process(run_settings)
    if options.observations.lower().endswith(TABLE_EXTENSIONS):
        return infer_stations(options, noise_std, device)
    if noise_std:
        raise TnfError("--noise-std is for a CSV table of stations; omit it")
    return infer_files(options, device)
