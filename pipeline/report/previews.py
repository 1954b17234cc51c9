"""Renders the report's preview images of a prior and an encoder.

These functions run on a training worker, because the driver may not have a GPU.
"""

import torch

from tnf_core import Encoder, Prior
from tnf_core.evaluation import visualization
from tnf_core.evaluation.nearest_neighbors import find_nearest_rows, get_search_limit
from tnf_core.evaluation.uncertainty import render_std_rows
from tnf_core.store.training_dataset import TokenDataset

_PREVIEW_COUNT = 8


def render_prior_preview(url: str, dataset: TokenDataset, device: torch.device) -> bytes:
    """Return a PNG of samples of the prior at `url`, above their nearest rows in `dataset`."""
    prior, store = Prior.load(url, device), dataset.store
    sampled_tokens = prior.sample(_PREVIEW_COUNT, sampler="solver")
    nearest_rows, _ = find_nearest_rows(
        store, sampled_tokens, get_search_limit(store), dataset.read_rows
    )
    nearest_tokens = dataset.read_rows(nearest_rows.tolist())
    samples = visualization.render_token_previews(prior.tokenizer, sampled_tokens)
    neighbors = visualization.render_token_previews(prior.tokenizer, nearest_tokens)
    return visualization.make_image_grid([samples, neighbors])


@torch.no_grad()
def render_encoder_preview(url: str, dataset: TokenDataset, device: torch.device) -> bytes:
    """Return a PNG that shows the encoder at `url` on held-out rows of `dataset`.

    From the top, the image rows are the decoded targets, the simulated observations, the
    completions, and their standard deviations with a color bar. Reseeds
    torch's global generator with 0.
    """
    encoder = Encoder.load(url, device)
    tokenizer, signal_type = encoder.tokenizer, encoder.tokenizer.signal_type
    tokens = dataset.read_rows(dataset.held_out_rows[:_PREVIEW_COUNT]).to(device)
    torch.manual_seed(0)
    context, _ = encoder.network.task.simulate_observations(
        tokenizer.decoder.to_field(tokens), len(tokens)
    )
    result = encoder.infer(context, cameras=signal_type.make_preview_cameras())
    observations = [
        visualization.render_input_preview(signal_type, context[index : index + 1])[0]
        for index in range(len(tokens))
    ]
    uncertainties = render_std_rows(signal_type, result.std)
    targets = visualization.render_token_previews(tokenizer, tokens)
    completions = visualization.render_token_previews(tokenizer, result.tokens)
    return visualization.make_image_grid([targets, observations, completions, *uncertainties])
