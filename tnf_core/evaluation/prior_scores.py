"""Scores a prior: how close its samples are to test signals, and to its training rows."""

from collections.abc import Callable, Iterable, Sequence
from itertools import batched

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tnf_core.decoders.batch_encoder import BatchEncoder
from tnf_core.evaluation.metrics import compute_frechet_distance
from tnf_core.evaluation.nearest_neighbors import find_nearest_rows, get_search_limit
from tnf_core.evaluation.perceptual import FeatureNetwork
from tnf_core.evaluation.reconstruction import Scores, encode_signals, extract_features
from tnf_core.forward.base import Signal
from tnf_core.forward.batching import get_signal_shape, is_dense_signal, stack_signals
from tnf_core.prior.inference import Prior
from tnf_core.store.reader import TokenStore
from tnf_core.store.token_crops import crop_tokens
from tnf_core.store.training_dataset import TokenDataset
from tnf_core.tokenizer import Tokenizer

# By axis count, the side of the grid of 64 means that serves as features without a network.
_POOLED_SIDES = {1: 64, 2: 8, 3: 4}
_BATCH_SIZE = 32
_CLOSEST_SAMPLE_COUNT = 5


def score_prior(
    prior: Prior,
    signals: Sequence[Signal],
    store: TokenStore | None,
    feature_network: FeatureNetwork | None,
    report_progress: Callable[[int], None],
) -> Scores:
    """Return the `prior` scores of `tnf eval`, from as many samples as there are `signals`.

    Args:
        prior: The prior.
        signals: Two or more preprocessed test signals.
        store: The store that `prior` was trained on. If None, no rows are compared.
        feature_network: The features of the Frechet distance. If None, pooled values.
        report_progress: Is called with the number of samples drawn so far.
    """
    tokenizer, count = prior.tokenizer, len(signals)
    network = feature_network or _make_pooling_network(tokenizer.signal_type.size)

    def compute_features(batches: Iterable[Tensor]) -> Tensor:
        return torch.cat([extract_features(network, values, values) for values in batches])

    def compute_token_distance(tokens: Tensor) -> float:
        batches = (_decode_values(tokenizer, batch) for batch in tokens.split(_BATCH_SIZE))
        return compute_frechet_distance(compute_features(batches), test_features)

    test_tokens = _encode_test_signals(tokenizer, signals)
    # A signal that lacks values on the samples' grid is represented by its reconstruction.
    test_features = compute_features(
        stack_signals([np.asarray(signal)], tokenizer.device)
        if is_dense_signal(signal) and signal.shape[1:] == tokenizer.signal_type.size
        else _decode_values(tokenizer, tokens[None])
        for signal, tokens in zip(signals, test_tokens, strict=True)
    )
    batches = []
    for indices in batched(range(count), 4 * _BATCH_SIZE, strict=False):
        batches.append(prior.sample(len(indices), first=indices[0]).cpu())
        report_progress(indices[-1] + 1)
    sampled_tokens = torch.cat(batches)
    scores = {
        "sample_count": count,
        "features": network.name,
        "frechet_distance": compute_token_distance(sampled_tokens),
    }
    if store is None:
        return scores
    dataset = TokenDataset(store, max_held_out=1, seed=0)
    dataset.crop_shape = dataset.crop_shape and tokenizer.signal_type.size
    queries = torch.cat([sampled_tokens, test_tokens])
    rows, distances = find_nearest_rows(store, queries, get_search_limit(store), dataset.read_rows)
    training_rows = np.random.default_rng(0).choice(len(store), count, replace=count > len(store))
    closest_samples = distances[:count].argsort()[:_CLOSEST_SAMPLE_COUNT].tolist()
    return scores | {
        "training_frechet_distance": compute_token_distance(
            dataset.read_rows(training_rows.tolist())
        ),
        "nearest_row_distance": float(distances[:count].quantile(0.5)),
        "test_nearest_row_distance": float(distances[count:].quantile(0.5)),
        "closest_samples": [
            {
                "sample": index,
                "row": int(rows[index]),
                "key": store[int(rows[index])]["key"],
                "distance": float(distances[index]),
            }
            for index in closest_samples
        ],
    }


def _make_pooling_network(size: Sequence[int]) -> FeatureNetwork:
    pooled_size = [min(length, _POOLED_SIDES[len(size)]) for length in size]
    return FeatureNetwork(
        "frechet_distance",
        f"values pooled to {'x'.join(map(str, pooled_size))}",
        lambda values: F.interpolate(values, pooled_size, mode="area").flatten(1),
    )


def _decode_values(tokenizer: Tokenizer, tokens: Tensor) -> Tensor:
    """Return the normalized (B, C, *size) signals of `tokens`; of scenes, one view each."""
    signal_type = tokenizer.signal_type
    signals = tokenizer.decode(tokens, cameras=signal_type.make_preview_cameras())
    return signal_type.normalize_values(signals.flatten(0, -len(signal_type.size) - 2), 1).float()


def _encode_test_signals(tokenizer: Tokenizer, signals: Sequence[Signal]) -> Tensor:
    """Return the (B, N, d) tokens of `signals`, cropped to the prior's size if it has a grid."""
    size, encoder = tokenizer.signal_type.size, BatchEncoder(tokenizer.decoder, "float32")
    rows = encode_signals(encoder, signals)
    if tokenizer.config.has_variable_shape:
        shapes = (get_signal_shape(signal, size) for signal in signals)
        rows = [crop_tokens(tokenizer, *row, size, None) for row in zip(rows, shapes, strict=True)]
    return torch.stack(rows)
