"""An encoder's intervals have their nominal coverage at every context size."""

import pytest
import torch

from tests.tnf_core.encoders.test_encoders import build_encoder_and_decoder
from tnf_core.encoders import calibration
from tnf_core.forward import observe_masked_grid


def test_factors_recover_an_error_scale_that_depends_on_the_context_size():
    torch.manual_seed(0)
    sizes = torch.tensor([0, 3, 40, 900]).repeat(100)
    scales = torch.tensor([5, 3, 1.5, 0.8]).repeat(100)
    grids = torch.zeros(400, 1, 1000).masked_fill(
        torch.arange(1000) >= sizes[:, None, None], torch.nan
    )
    context = observe_masked_grid(grids)
    ratios = (scales[:, None] * torch.randn(400, 200)).abs()
    factors = calibration.fit_factors(calibration.compute_knot_positions(context).tolist(), ratios)
    actual = calibration.interpolate_factors(factors, context).flatten()
    torch.testing.assert_close(actual, scales, rtol=0.08, atol=0)


@pytest.mark.parametrize(("sparse_probability", "expected"), [(0, 0), (0.5, 0.49)])
def test_contexts_extend_below_the_context_range(sparse_probability, expected):
    task = build_encoder_and_decoder("image", "conv", context=(0.3, 0.6))[0].task
    sizes = task.sample_context_sizes(10_000, sparse_probability)
    assert float(((sizes > 0) & (sizes < 0.3)).float().mean()) == pytest.approx(expected, abs=0.02)
