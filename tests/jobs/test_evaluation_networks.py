"""`--lpips` and `--fid` equal their libraries' results. The networks have random weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tests import data
from tests.jobs.test_evaluation import evaluate
from tnf_core import Tokenizer
from tnf_core.decoders import build_decoder
from tnf_core.evaluation.metrics import compute_frechet_distance

pytestmark = pytest.mark.slow

IMAGES = data.make_images(range(3), size=32)


@pytest.fixture
def decoded(tmp_path):
    """Write `model` and `images` to `tmp_path`, and return the images' reconstructions."""
    torch.manual_seed(0)
    tokenizer = Tokenizer(build_decoder(data.make_config("signal.size=32")))
    tokenizer.save(tmp_path / "model")
    (tmp_path / "images").mkdir()
    for index in range(len(IMAGES)):
        Image.fromarray(data.make_pixels(index, 32)).save(tmp_path / f"images/{index}.png")
    return tokenizer.decode(tokenizer(IMAGES).half())


@pytest.fixture
def download_cache(tmp_path, monkeypatch):
    """The directory in which torch finds downloaded weights, so that it sends no request."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (cache := tmp_path / "hub/checkpoints").mkdir(parents=True)
    return cache


def test_lpips_equals_its_definition(tnf, decoded, tmp_path, download_cache):
    from torch_fidelity.sample_similarity_lpips import URL_VGG16_LPIPS
    from torchvision.models import VGG16_Weights, vgg, vgg16

    with torch.device("meta"):
        shapes = {name: x.shape for name, x in vgg16().state_dict().items()}
    weights = {name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}
    layers = vgg.make_layers(vgg.cfgs["D"]).requires_grad_(False)
    weights |= layers.state_dict(prefix="features.")
    torch.save(weights, download_cache / VGG16_Weights.DEFAULT.url.rpartition("/")[2])
    channel_weights = [torch.rand(1, count, 1, 1) for count in (64, 128, 256, 512, 512)]
    weights = {f"lin{index}.model.1.weight": x for index, x in enumerate(channel_weights)}
    torch.save(weights, download_cache / URL_VGG16_LPIPS.rpartition("/")[2])

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = 0
    for stop, weight in zip((4, 9, 16, 23, 30), channel_weights, strict=True):
        first, second = (F.normalize(layers[:stop]((x - mean) / std)) for x in (decoded, IMAGES))
        expected += float(((first - second).square() * weight).sum(1).mean())
    scores = evaluate(tnf, tmp_path / "model", tmp_path / "images", "--lpips")
    assert scores["networks"] == {"lpips": "vgg"} and scores["patch_pca"]["lpips"] > 0
    assert scores["lpips"] == pytest.approx(expected, rel=1e-3)


def test_fid_uses_inception_features(tnf, decoded, tmp_path, download_cache, monkeypatch):
    import torch_fidelity

    module = torch_fidelity.feature_extractor_inceptionv3
    with monkeypatch.context() as patch:
        patch.setattr(module, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
        inception = module.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"])
    for weight in inception.parameters():
        if weight.ndim == 4:
            torch.nn.init.kaiming_normal_(weight)
    torch.save(inception.state_dict(), download_cache / module.URL_INCEPTION_V3.rpartition("/")[2])

    scores = evaluate(tnf, tmp_path / "model", tmp_path / "images", "--fid")
    assert scores["networks"] == {"fid": "inception"}
    features = (inception((255 * x).round().byte())[0] for x in (decoded, IMAGES))
    assert scores["fid"] == pytest.approx(compute_frechet_distance(*features), rel=0.01)
    assert scores["patch_pca"]["fid"] > 0


def test_other_networks_are_named_and_never_called_lpips_or_fid(tnf, decoded, tmp_path):
    import transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    (resnet := transformers.ResNetModel(config).eval()).save_pretrained(network := tmp_path / "net")
    transformers.ConvNextImageProcessor(image_mean=[0.5] * 3, image_std=[0.25] * 3).save_pretrained(
        network
    )
    arguments = (tmp_path / "model", tmp_path / "images", "--lpips", network, "--fid", network)
    scores = evaluate(tnf, *arguments)
    assert scores["networks"] == dict.fromkeys(
        ["perceptual_distance", "frechet_distance"], str(network)
    )
    assert scores["perceptual_distance"] > 0 and not {"lpips", "fid"} & {*scores}
    with torch.no_grad():
        inputs = (F.interpolate(4 * x - 2, 224, mode="bicubic") for x in (decoded, IMAGES))
        features = [resnet(x).pooler_output.flatten(1) for x in inputs]
    np.testing.assert_allclose(
        scores["frechet_distance"], compute_frechet_distance(*features), 0.01
    )
    assert f"Frechet distance ({network})" in tnf("eval", *arguments).out
    transformers.BertConfig().save_pretrained(network)
    assert "has the type bert" in tnf("eval", *arguments, code=1).error
