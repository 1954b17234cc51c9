"""`Tokenizer.preprocess`, `save` and `load`."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

from tests import data
from tests.docs import extract_code_blocks, run_script
from tnf_core import Tokenizer, TokenStore
from tnf_core.decoders import build_decoder
from tnf_core.errors import ConflictError, SampleError, TnfError
from tnf_core.formats.npy import write_array

PHOTO = Image.fromarray(data.PHOTO[:90, 100:220])


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer.load(model)


def make_files():
    """Return image files by name, with the metadata that a conversion to an array would lose."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")
    return {
        "rotated.jpg": data.encode_image(PHOTO, "JPEG", exif=exif),
        "rotated.tif": data.encode_image(PHOTO, "TIFF", exif=exif),
        "profile.jpg": data.encode_image(PHOTO, "JPEG", icc_profile=swapped),
        "cmyk.jpg": data.encode_image(PHOTO.convert("CMYK"), "JPEG", exif=exif),
        "palette.gif": data.encode_image(PHOTO.quantize(8), "GIF", transparency=1),
        "alpha.png": data.encode_image(np.dstack([PHOTO, PHOTO.convert("L")])),
        "deep.png": data.encode_image(np.asarray(PHOTO.convert("L"), np.uint16) * 257),
    }


def test_every_source_gives_the_tokens_of_the_pipeline(tnf, model, tokenizer, tmp_path):
    files = make_files()
    (tmp_path / "input").mkdir()
    for name, content in files.items():
        (tmp_path / "input" / name.replace(".", "-", 1)).with_suffix(name[-4:]).write_bytes(content)
    flags = ("--model", model, "--set", "store.dtype=float32")
    tnf("tokenize", tmp_path / "input", tmp_path / "store", *flags)
    paths = sorted((tmp_path / "input").iterdir())
    expected = tokenizer.preprocess(paths)
    stored = TokenStore.open(tmp_path / "store").read(range(len(files)))
    torch.testing.assert_close(tokenizer(expected), stored, atol=0.02, rtol=0)
    for row, path in zip(expected.split(1), paths, strict=True):
        for source in (str(path), path.read_bytes(), Image.open(io.BytesIO(path.read_bytes()))):
            assert torch.equal(tokenizer.preprocess(source), row), (path.name, type(source))


def test_preprocess_equals_a_pillow_center_crop(tokenizer):
    pixels = np.array(PHOTO.crop((15, 0, 105, 90)).resize((24, 24), Image.Resampling.BICUBIC))
    expected = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    # The pipeline resizes with torch, whose rounding differs from Pillow's by up to 2 gray levels.
    torch.testing.assert_close(tokenizer.preprocess(PHOTO), expected, atol=2.01 / 255, rtol=0)


def test_complete_and_masked_arrays_are_batched_together(tokenizer):
    arrays = np.random.default_rng(0).random((2, 3, 24, 24), np.float32)
    arrays[1, :, :5] = np.nan
    batch = tokenizer.preprocess([write_array(array) for array in arrays])
    np.testing.assert_allclose(batch, arrays, atol=1e-6)


def test_preprocess_rejects_invalid_sources(tokenizer):
    with pytest.raises(SampleError, match="not an image"):
        tokenizer.preprocess(b"text")
    with pytest.raises(TypeError, match="bytes or a path, not int"):
        tokenizer.preprocess(7)
    with pytest.raises(ValueError, match="at least one"):
        tokenizer.preprocess([])
    native = Tokenizer(build_decoder(data.make_config("tokens=f4c8", "signal.resize=native")))
    with pytest.raises(ValueError, match=r"\(90, 120\), \(120, 90\)"):
        native.preprocess([PHOTO, PHOTO.transpose(Image.Transpose.ROTATE_90)])


def test_saved_model_equals_the_fitted_one(tnf, model, tmp_path):
    Tokenizer.load(model).to(torch.bfloat16).save(tmp_path / "saved")
    for name in ("weights.safetensors", "model.json"):
        assert (tmp_path / "saved" / name).read_bytes() == (model / name).read_bytes()
    shards = data.write_shards(tmp_path / "shards", 3)
    tnf("tokenize", shards, tmp_path / "store", "--model", tmp_path / "saved")
    data.assert_store_contains(TokenStore.open(tmp_path / "store"), range(3))


@pytest.mark.slow
def test_readme_snippet_runs(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "MODEL")
    PHOTO.save(tmp_path / "photo.png")
    (snippet,) = extract_code_blocks(tmp_path / "MODEL/README.md", "python")
    run_script(snippet.replace("FILE", "photo.png"), tmp_path, "decoded.shape == signals.shape")


def test_save_replaces_nothing(tokenizer, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for _ in range(2):
        tokenizer.save(tmp_path)
    with pytest.raises(ConflictError, match="another model"):
        Tokenizer(build_decoder(tokenizer.config)).save(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"
    assert Tokenizer.load(tmp_path).fingerprint == tokenizer.fingerprint


@contextmanager
def serve_directory(directory, handler=SimpleHTTPRequestHandler):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_load_takes_outputs_and_urls(tokenizer, tmp_path):
    for url in (tmp_path / "run/model", tmp_path / "learned/prior/decoder", "memory://saved"):
        tokenizer.save(url)
    archive = shutil.make_archive(tmp_path / "run", "zip", tmp_path / "run")
    with serve_directory(tmp_path) as server_url:
        for url in (
            tmp_path / "run",
            tmp_path / "learned",
            "memory://saved",
            f"{server_url}/run",
            f"simplecache::{server_url}/run/model",
            f"zip://model::{archive}",
            f"zip://::{archive}",
        ):
            assert Tokenizer.load(url).fingerprint == tokenizer.fingerprint
    with pytest.raises(TnfError, match="no finished model"):
        Tokenizer.load(tmp_path)


class HubHandler(SimpleHTTPRequestHandler):
    """Serves its directory as the Hugging Face Hub repository owner/name."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if not path.startswith("/api/"):
            self.path = path.removeprefix("/owner/name/resolve/main")
            return super().do_GET()
        return self.send_json(self.list_files() if "/tree/" in path else {"id": "owner/name"})

    def do_POST(self):
        request = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_json([file for file in self.list_files() if file["path"] in request])

    def list_files(self):
        return [
            {
                "type": "file",
                "path": entry.name,
                "size": entry.stat().st_size,
                "oid": hashlib.sha1(entry.name.encode()).hexdigest(),
            }
            for entry in os.scandir(self.directory)
        ]

    def send_json(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


@pytest.mark.slow
def test_load_from_the_hub(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "repository")
    source = "import tnf_core; print(tnf_core.Tokenizer.load('hf://owner/name').fingerprint)"
    with serve_directory(tmp_path / "repository", HubHandler) as server_url:
        environment = os.environ | {"HF_ENDPOINT": server_url, "HF_HOME": str(tmp_path / "cache")}
        output = subprocess.check_output([sys.executable, "-c", source], env=environment, text=True)
    assert output.strip() == tokenizer.fingerprint
