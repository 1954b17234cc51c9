"""`evaluate`, the function of `tnf eval`."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Unpack

from jobs.api.arguments import StoreArgument, get_store_url, make_config_sources
from jobs.api.calls import api_function
from jobs.api.inputs import Inputs, Model, is_url, open_inputs, open_model
from jobs.api.model_settings import resolve_input, resolve_model_settings
from jobs.api.stores import STORE_NAME
from jobs.config_loader import ConfigSources
from jobs.input_inheritance import is_fitted_on
from jobs.options import EvaluateOptions
from pipeline.executors.inline import setup_current_process
from pipeline.inputs.shard import Shard
from tnf_core.artifacts.pretrained import resolve_pretrained_name
from tnf_core.config import Config
from tnf_core.io.storage import Storage

log = logging.getLogger("tnf")


@api_function
def evaluate(
    model: Model,
    inputs: Inputs,
    *,
    train: Inputs | None = None,
    lpips: bool | str = False,
    fid: bool | str = False,
    store: StoreArgument | None = None,
    **options: Unpack[EvaluateOptions],
) -> dict[str, Any]:
    """Measure a model against the original signals of `inputs`, in this process.

    Args:
        model: A fitted model, or the output of `run` or `learn`. The latter adds the scores of its
            prior and its encoder.
        inputs: The test signals: paths, URLs or patterns, or an array or a dataset.
        train: The signals to fit the baseline, patch PCA, on. By default it is cross-validated on
            `inputs`.
        lpips: Add LPIPS. True selects `vgg`; also a Hugging Face ResNet.
        fid: Add the reconstruction FID. True selects `inception`; also a Hugging Face network.
        store: The store that the prior was trained on. The default is `tokens.zarr` in `model`.

    Returns:
        What `tnf eval --json` prints: `psnr`, `ssim`, `sample_count`, `rmse`, `max_error`,
        `patch_pca`, `worst_samples`, and the other keys in docs/evaluation.md.

    Raises:
        ShardError: If a shard is corrupt.
        TnfError: If no sample is readable, or a network cannot be loaded or applied to the signals.
    """
    from pipeline.stages.evaluate import EvaluationRequest, evaluate_model

    with ExitStack() as stack:
        settings, model_directory = (
            make_config_sources(options),
            stack.enter_context(open_model(model)),
        )
        output = Storage(resolve_pretrained_name(model)) if is_url(model) else model_directory
        config, run_settings = resolve_model_settings(settings, model_directory)
        # Annotations are not read, so the test data need not have the training data's.
        unlabeled = config.input.without_annotations()
        training_config = config.model_copy(update={"input": unlabeled})
        config = config.model_copy(
            update={"input": unlabeled.model_copy(update={"limit": config.input.limit})}
        )
        shards = stack.enter_context(_open_shards(inputs, config, settings))
        training_shards: list[Shard] = []
        if train is not None:
            training_shards = stack.enter_context(_open_shards(train, training_config, settings))
        if is_fitted_on(model_directory, shards):
            log.warning(
                "the model was fitted on this input, so its scores on new data may be lower"
            )

        request = EvaluationRequest(
            model_directory,
            config,
            shards,
            training_shards,
            distance_network=_select_network(lpips, "vgg"),
            feature_network=_select_network(fid, "inception"),
            learned=output,
            store=Storage(get_store_url(store)) if store is not None else None,
            default_store=output / STORE_NAME,
        )
        scores = evaluate_model(request, run_settings, setup_current_process(run_settings))
    # A `Tokenizer` was read from a temporary directory.
    return scores if is_url(model) else scores | {"model": None}


@contextmanager
def _open_shards(inputs: Inputs, config: Config, settings: ConfigSources) -> Iterator[list[Shard]]:
    """Yield the shards of `inputs`. Only this process reads them, so a copy can be local."""
    with tempfile.TemporaryDirectory() as path:
        directory = Storage(path) / "evaluation"
        with open_inputs(inputs, config, directory) as urls:
            yield resolve_input(urls, config, settings, None, directory)[1]


def _select_network(argument: bool | str, default: str) -> str | None:
    return default if argument is True else os.fspath(argument) if argument else None
