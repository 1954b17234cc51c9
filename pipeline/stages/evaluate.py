"""Reads test samples, and scores a model, a prior and an encoder on them in this process."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from pipeline.inputs.readers.base import ShardReader
from pipeline.inputs.readers.factory import open_shard
from pipeline.inputs.sample_errors import SkippedSampleError
from pipeline.inputs.sample_index import list_samples
from pipeline.inputs.sample_refs import SampleRef
from pipeline.inputs.samples import Sample, read_samples
from pipeline.inputs.sampling import select_evenly_spaced
from pipeline.inputs.shard import Shard
from pipeline.progress import Progress
from tnf_core import Encoder, Prior, Tokenizer, TokenStore
from tnf_core.artifacts.filenames import METADATA_FILE
from tnf_core.artifacts.metadata import DecoderMetadata, PriorMetadata
from tnf_core.config import Config, RunSettings
from tnf_core.errors import SampleError, TnfError
from tnf_core.evaluation.encoder_scores import score_encoder
from tnf_core.evaluation.perceptual import (
    FeatureNetwork,
    load_distance_network,
    load_feature_network,
)
from tnf_core.evaluation.prior_scores import score_prior
from tnf_core.evaluation.reconstruction import Scores
from tnf_core.evaluation.tokenizer_scores import (
    NamedSignal,
    compute_pca_sample_limit,
    score_tokenizer,
    take_samples,
)
from tnf_core.forward.base import Signal
from tnf_core.io.storage import Storage
from tnf_core.store.manifest import MANIFEST_FILE, Manifest
from tnf_core.tokenizer.model_directory import load_decoder

log = logging.getLogger("tnf")

_MAX_LISTED_FAILURES = 10
_MAX_PRIOR_SIGNALS, _MAX_ENCODER_SIGNALS, _MAX_BUFFERED_ELEMENTS = 1000, 100, 1 << 28


class EvaluationRequest(NamedTuple):
    """What `evaluate_model` measures."""

    model: Storage
    """The decoder's model directory."""
    config: Config
    shards: Sequence[Shard]
    training_shards: Sequence[Shard]
    """The data to fit patch PCA on. If empty, it is cross-validated on `shards`."""
    distance_network: str | None
    feature_network: str | None
    learned: Storage
    """The directory whose `prior` and `encoder` are scored, if it has them."""
    store: Storage | None
    """The store that the prior was trained on."""
    default_store: Storage
    """Is used if `store` is None, and it has the prior's tokens."""


class _SampleReader:
    """Preprocesses the samples of `shards` as `tnf tokenize` does, and counts those that fail.

    With `max_count`, it reads about that many from across the input, which may be sorted by class.
    """

    def __init__(
        self, shards: Sequence[Shard], config: Config, max_count: int | None = None
    ) -> None:
        self._shards, self._config, self._max_count = shards, config, max_count
        self.failures: list[Scores] = []
        self.failure_count = 0

    def read_signals(self) -> Iterator[NamedSignal]:
        """Yield one or more signals. Raises `TnfError` if none is readable."""
        progress, count, thread_count = Progress(), 0, torch.get_num_threads()
        stage, has_signal = "read" if self._max_count else "eval", False
        sizes = np.cumsum([0, *(max(shard.size, 1) for shard in self._shards)])
        with ThreadPoolExecutor(thread_count) as pool:
            for shard, span in zip(self._shards, pairwise(sizes / sizes[-1]), strict=True):
                if not (refs := self._list_samples(reader := open_shard(shard), *span)):
                    continue
                samples = read_samples(reader, refs)
                results = pool.map(self._try_decode_sample, samples, buffersize=2 * thread_count)
                fractions_done = np.linspace(*span, len(refs) + 1)[1:].tolist()
                for ref, result, fraction_done in zip(refs, results, fractions_done, strict=True):
                    count += 1
                    progress.log_rate(stage, count, "samples", fraction_done)
                    if not isinstance(result, SampleError):
                        has_signal = True
                        yield NamedSignal(shard.url, ref.key, result)
                    elif not isinstance(result, SkippedSampleError):
                        self._add_failure(
                            {"key": ref.key, "shard": shard.url, "error": str(result)}
                        )
        if not has_signal:
            reason = ": {key}: {error}".format_map(self.failures[0]) if self.failures else ""
            raise TnfError(f"the input has no readable sample{reason}")

    def _list_samples(self, reader: ShardReader, start: float, stop: float) -> list[SampleRef]:
        """Return the samples to read of a shard that spans these fractions of the input's bytes."""
        if self._max_count is None:
            return list_samples(reader, self._config)
        quota = round(self._max_count * stop) - round(self._max_count * start)
        refs = list_samples(reader, self._config) if quota else []
        return [*select_evenly_spaced(refs, quota)] if quota > 1 else refs[:quota]

    def _add_failure(self, failure: Scores) -> None:
        self.failure_count += 1
        if len(self.failures) < _MAX_LISTED_FAILURES:
            self.failures.append(failure)

    def _try_decode_sample(self, sample: Sample) -> Signal | SampleError:
        try:
            return sample.decode_signal(self._config).signal
        except SampleError as error:
            return error


@torch.no_grad()
def evaluate_model(
    request: EvaluationRequest, run_settings: RunSettings, device: torch.device
) -> Scores:
    """Return the result of `tnf eval`, which docs/evaluation.md describes.

    Raises:
        ShardError: If a shard is corrupt.
        TnfError: If no sample is readable, or a network cannot be loaded or applied to the signals.
    """
    config, signal_type = request.config, request.config.signal
    channel_names = signal_type.list_channel_names()
    distance_network = feature_network = None
    if (request.distance_network or request.feature_network) and not (
        len(signal_type.size) == 2 and len(channel_names) in (1, 3)
    ):
        raise TnfError(
            f"--lpips and --fid need 2D signals of 1 or 3 channels, not {len(signal_type.size)}D "
            f"signals of {len(channel_names)}; omit them"
        )
    metadata = DecoderMetadata.read(request.model)
    store = _open_training_store(request)
    if request.distance_network:
        distance_network = load_distance_network(request.distance_network, device)
    if request.feature_network:
        feature_network = load_feature_network(request.feature_network, device)
    tokenizer = Tokenizer(load_decoder(request.model, metadata, config)).to(device)
    reader, training_samples = _SampleReader(request.shards, config), None
    if request.training_shards:
        training_samples = _SampleReader(
            request.training_shards, config, compute_pca_sample_limit(signal_type)
        ).read_signals()
    scores = score_tokenizer(
        tokenizer.decoder,
        reader.read_signals(),
        training_samples,
        distance_network,
        feature_network,
        run_settings.batch,
    )
    if reader.failures:
        first = "{key}: {error}".format_map(reader.failures[0])
        log.warning(
            "%d unreadable samples are not scored; the first is %s", reader.failure_count, first
        )
    return {
        "model": request.model.url,
        "tokens": config.format_tokens(),
        "channels": channel_names,
        **scores,
        "failure_count": reader.failure_count,
        "failures": reader.failures,
        **_score_learned_models(request, store, feature_network, device),
    }


def _has_learned_model(directory: Storage, name: str) -> bool:
    """Return whether `directory` has a finished `prior` or `encoder`, as `name` says."""
    return directory.get_revision(f"{name}/{METADATA_FILE}") is not None


def _open_training_store(request: EvaluationRequest) -> TokenStore | None:
    """Return the store of the prior's training rows, if there is a prior and such a store."""
    if not _has_learned_model(request.learned, "prior"):
        if request.store:
            raise TnfError(f"--store has no effect, since {request.learned.url} has no prior")
        return None
    fingerprint = PriorMetadata.read(request.learned / "prior").decoder_fingerprint
    store = request.store or request.default_store
    if store.get_revision(MANIFEST_FILE) and Manifest.read(store).fingerprint == fingerprint:
        return TokenStore.open(store.url)
    problem = f"{store.url} is not a store of the prior's tokens"
    if request.store:
        raise TnfError(f"{problem}; pass the one that it was trained on as --store")
    log.warning("%s, so pass --store to compare samples with the training rows", problem)
    return None


def _score_learned_models(
    request: EvaluationRequest,
    store: TokenStore | None,
    feature_network: FeatureNetwork | None,
    device: torch.device,
) -> Scores:
    def read_signals(tokenizer: Tokenizer, max_count: int) -> list[Signal]:
        # A network is trained at one size, whatever the sizes in its store.
        config = tokenizer.config.model_copy(update={"input": request.config.input})
        samples = _SampleReader(request.shards, config, max_count).read_signals()
        return [item.signal for item in take_samples(samples, max_count, _MAX_BUFFERED_ELEMENTS)]

    scores: Scores = {}
    arguments = (request.learned.url, device, request.config.signal.kind)
    if _has_learned_model(request.learned, "prior"):
        prior = Prior.load(*arguments)
        if len(signals := read_signals(prior.tokenizer, _MAX_PRIOR_SIGNALS)) > 1:
            report_progress = _make_progress_function("prior", len(signals))
            scores["prior"] = score_prior(prior, signals, store, feature_network, report_progress)
        else:
            log.warning("the prior is not scored, since that needs at least 2 test samples")
    if _has_learned_model(request.learned, "encoder"):
        encoder = Encoder.load(*arguments)
        signals = read_signals(encoder.tokenizer, _MAX_ENCODER_SIGNALS)
        report_progress = _make_progress_function("encoder", len(signals))
        scores["encoder"] = score_encoder(encoder, signals, report_progress)
    return scores


def _make_progress_function(stage: str, total_count: int) -> Callable[[int], None]:
    progress = Progress()
    return lambda count: progress.log_rate(stage, count, "samples", count / total_count)
