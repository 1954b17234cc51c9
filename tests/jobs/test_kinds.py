"""Series, slices and scenes, from files to a store and back."""

import io
import json
import math

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from skimage.transform import radon

from benchmarks import scenes
from tests import data
from tnf_core import Tokenizer, TokenStore
from tnf_core.decoders import build_decoder
from tnf_core.kinds import Radiance
from tnf_core.kinds.loading import read_signal_path
from tnf_core.synthetic import cars, phantoms

pytestmark = pytest.mark.slow

SERIES = ["--preset", "series", "--steps", 8]
SLICES = ["--preset", "ct", "--size", 32, "--tokens", "32x8", "--steps", 20]
TINY_SCENES = ["signal.size=16", "decoder.points=128", "decoder.solve_steps=40", "train.held_out=1"]
RADIANCE = [*TINY_SCENES, "signal.voxels=12", "tokens=27x16", "decoder.width=16", "train.steps=80"]


def make_wave(index, positions):
    """Return two channels of very different scales, from a three-parameter family."""
    a, b, c = np.random.default_rng(index).uniform(-1, 1, 3)
    return np.stack(
        [1e5 + 40 * a * np.sin(6 * positions) + 9 * c, 1e-3 * b * np.cos(4 * positions)]
    )


def make_sample_positions(length):
    return (np.arange(length) + 0.5) / length


def save_arrays(directory, arrays):
    directory.mkdir()
    for index, array in enumerate(arrays):
        if isinstance(array, dict):
            np.savez(directory / f"{index:02d}.npz", **array)
        else:
            np.save(directory / f"{index:02d}.npy", array)
    return directory


def decode_to_files(tnf, store, directory, *extra_arguments):
    tnf("decode", store, directory, *extra_arguments)
    return sorted(directory.glob("[!.]*"))


def test_series_of_any_length_with_missing_values_decode_in_their_units(tnf, tmp_path):
    train = save_arrays(
        tmp_path / "train", (make_wave(n, make_sample_positions(48 + n % 3 * 8)) for n in range(40))
    )
    tnf("fit", train, tmp_path / "model", *SERIES, "--tokens", "1x4")
    incomplete, random_positions = (
        make_wave(51, make_sample_positions(64)),
        np.random.default_rng(0).random(30),
    )
    incomplete[:, 20:30] = incomplete[0, 50:] = np.nan
    test_signals = [
        make_wave(50, make_sample_positions(100)).T,
        incomplete,
        {"coords": random_positions, "values": make_wave(52, random_positions).T},
    ]
    tnf(
        "tokenize",
        save_arrays(tmp_path / "new", test_signals),
        tmp_path / "s.zarr",
        "--model",
        tmp_path / "model",
    )
    expected_series = [
        make_wave(50, make_sample_positions(100)).T,
        make_wave(51, make_sample_positions(64)),
        make_wave(52, make_sample_positions(64)),
    ]
    for file, ground_truth in zip(
        decode_to_files(tnf, tmp_path / "s.zarr", tmp_path / "back"), expected_series, strict=True
    ):
        errors = np.abs(np.load(file) - ground_truth)
        assert ((errors if len(errors) == 2 else errors.T).max(axis=1) < [1.5, 4e-5]).all()


def test_table_psnr_uses_the_training_range_and_exceeds_pca(tnf, tmp_path):
    # Shifted bumps lie on a nonlinear manifold, which PCA cannot represent.
    bump_centers = np.random.default_rng(0).uniform(0.2, 0.8, (200, 1))
    table = 50 * np.exp(-(((make_sample_positions(40) - bump_centers) / 0.08) ** 2)) - 7
    np.savetxt(tmp_path / "t.csv", np.c_[np.sign(bump_centers - 0.5), table], delimiter=",")
    tnf("pack", tmp_path / "t.csv", tmp_path / "shards", "--label-column", 0)
    tnf("run", tmp_path / "shards", tmp_path / "out", *SERIES, "--tokens", "1x4", "--steps", 150)
    store = TokenStore.open(tmp_path / "out/tokens.zarr")
    assert [store.classes[row["label"]] for row in store] == [
        str(int(x)) for x in np.sign(bump_centers[:, 0] - 0.5)
    ]

    def compute_psnr(estimates):
        return -10 * np.log10(np.mean(((estimates - table) / np.ptp(table)) ** 2, axis=1))

    actual = compute_psnr(store.tokenizer.decode(store.read(range(200)))[:, 0].numpy())
    np.testing.assert_allclose(store.index["psnr"], actual, atol=0.05)
    basis = np.linalg.svd(table - table.mean(0))[2][:4]
    assert (
        actual.mean()
        > compute_psnr((table - table.mean(0)) @ basis.T @ basis + table.mean(0)).mean() + 1
    )
    repeated = store.tokenizer.encode(torch.tensor(table[:5, None]))
    torch.testing.assert_close(repeated, store.read(range(5)), atol=0.02, rtol=0.01)


def test_audio_tokens_ignore_bit_depth_and_sample_rate_and_decode_at_the_original_rate(
    tnf, tmp_path
):
    (source := tmp_path / "in").mkdir()
    formats = [("PCM_16", 8000), ("PCM_24", 8000), ("FLOAT", 16000)]
    for index in range(12):
        subtype, rate = formats[index % 3]
        positions = make_sample_positions(rate // 100)
        audio = (
            np.stack(
                [np.sin(9 * positions + index // 3), np.cos(5 * positions * (1 + index // 3))], 1
            )
            / 2
        )
        soundfile.write(source / f"{index:02d}.wav", audio, rate, subtype)
    (source / "cut.wav").write_bytes((source / "00.wav").read_bytes()[:200])
    command = ["run", source, tmp_path / "out", *SERIES, "--max-failures", 0.5]
    assert "from 8000 to 16000 Hz" in tnf(*command, code=1).error
    tnf(*command, "--set", "signal.rate=any")
    store = TokenStore.open(tmp_path / "out/tokens.zarr")
    assert "is truncated" in store.failures["error"][0].as_py()
    first, *others = store.tokenizer.decode(store.read(range(3)))
    assert max((other - first).abs().max() for other in others) < 0.03
    for index, file in enumerate(decode_to_files(tnf, store.storage.url, tmp_path / "back")):
        (actual, rate), (audio, original) = (
            soundfile.read(file),
            soundfile.read(source / f"{index:02d}.wav"),
        )
        assert rate == original
        np.testing.assert_allclose(actual, audio, atol=0.02)


def test_series_with_inconsistent_channels_or_span_are_rejected(tnf, tmp_path):
    source = save_arrays(tmp_path / "in", [np.ones((2, 20)), np.ones((3, 20))])
    assert "'00.npy'" in tnf("fit", source, tmp_path / "model", *SERIES, code=1).error
    out_of_span = save_arrays(tmp_path / "late", [{"coords": np.arange(5.0), "values": np.ones(5)}])
    assert "signal.span" in tnf("fit", out_of_span, tmp_path / "model", *SERIES, code=1).error


def test_mixed_bit_depths_are_rejected_unless_signal_range_is_set(tnf, tmp_path):
    (source := tmp_path / "in").mkdir()
    for dtype in (np.uint8, np.uint16):
        Image.fromarray(dtype(data.make_pixels(0)[..., 0])).save(source / f"{dtype.__name__}.png")
    command = ["fit", source, tmp_path / "model", *SLICES]
    assert "8-bit and 16-bit" in tnf(*command, code=1).error
    tnf(*command, "--set", "signal.range=[[0, 255]]")


def test_irregular_series_decode_over_their_own_span(tnf, tmp_path):
    positions = np.linspace(0, 1, 40) ** 1.3
    series = [
        {"coords": 100 * n + (n + 1) * positions, "values": make_wave(n, positions)[0]}
        for n in range(6)
    ]
    tnf("run", save_arrays(tmp_path / "in", series), tmp_path, *SERIES, "--set", "signal.span=own")
    decoded = np.load(decode_to_files(tnf, tmp_path / "tokens.zarr", tmp_path / "back")[3])
    np.testing.assert_allclose(decoded["coords"], 300 + 4 * make_sample_positions(80))
    np.testing.assert_allclose(
        decoded["values"], make_wave(3, make_sample_positions(80))[0], atol=3
    )


def test_slices_keep_16_bits_and_sinograms_are_tokenized(tnf, tmp_path):
    (source := tmp_path / "in").mkdir()
    rngs = map(np.random.default_rng, range(41))
    *slices, test_slice = (np.uint16(3000 * phantoms.sample_phantom(rng, 32)) for rng in rngs)
    for index, pixels in enumerate(slices):
        Image.fromarray(pixels).save(source / f"{index:02d}.png")
    tnf("run", source, tmp_path / "out", *SLICES)
    store = TokenStore.open(tmp_path / "out/tokens.zarr")
    decoded = np.array(Image.open(decode_to_files(tnf, store.storage.url, tmp_path / "back")[0]))
    assert decoded.dtype == np.uint16
    actual_psnr = -10 * np.log10(
        np.mean(((decoded - slices[0].astype(float)) / np.max(slices)) ** 2)
    )
    assert store.index["psnr"][0].as_py() - 0.05 < actual_psnr

    # scikit-image rotates an even grid about a pixel center, so it gets a finer, odd grid.
    fine, degrees = (
        np.array(Image.fromarray(np.float32(test_slice)).resize((161, 161), 0)),
        np.arange(0.0, 180, 10),
    )
    sums = radon(fine, degrees, preserve_range=True)
    files = [
        {"sinogram": sums / 161, "angles": np.radians(degrees)},
        {"sinogram": sums, "angles": np.radians(degrees)},
        {"sinogram": sums / 161, "angles": degrees},
    ]
    tnf(
        "tokenize",
        save_arrays(tmp_path / "rays", files),
        tmp_path / "r.zarr",
        "--model",
        tmp_path / "out/model",
        "--max-failures=1",
    )
    rays = TokenStore.open(tmp_path / "r.zarr")
    summed, in_degrees = rays.failures["error"].to_pylist()
    assert "divide sums" in summed and "radians" in in_degrees
    sinogram_mse, dense_mse = (
        np.mean((rays.tokenizer.decode(tokens)[0, 0].numpy() - test_slice) ** 2)
        for tokens in (
            rays.read([0]),
            rays.tokenizer.encode(torch.tensor(np.float32(test_slice))[None, None]),
        )
    )
    assert sinogram_mse < 2 * dense_mse


def write_scene(directory, layout, views, seed=5):
    """Write a car in another tool's `layout`. The images do not depend on the layout."""
    poses = cars.sample_poses(np.random.default_rng(views), views)
    scene = np.load(
        io.BytesIO(
            cars.render_scene_file(list(cars.sample_car(np.random.default_rng(seed))), poses, 16)
        )
    )
    focal, frames = float(scene["intrinsics"][0]), []
    for name in ("rgb", "pose"):
        (directory / name).mkdir(parents=True)
    for index, (image, pose) in enumerate(zip(scene["images"], poses, strict=True)):
        Image.fromarray(image).save(directory / f"rgb/{index}.png")
        matrix = np.vstack([pose * ([1] if layout == "srn" else [1, -1, -1, 1]), [0, 0, 0, 1]])
        np.savetxt(directory / f"pose/{index}.txt", matrix.reshape(1, 16))
        path = f"./rgb/{index}" if layout == "blender" else f"rgb\\{index}.png"
        frames.append({"file_path": path, "transform_matrix": matrix.tolist()})
    if layout.startswith("srn"):
        (directory / "rgb/Thumbs.db").touch()
        (directory / "intrinsics.txt").write_text(f"{2 * focal} 16 16 0.\n0. 0. 0.\n1.\n32 32\n")
    else:
        intrinsics = (
            {"camera_angle_x": 2 * math.atan(8 / focal)} if layout == "blender" else {"fl_x": focal}
        )
        (directory / "transforms.json").write_text(json.dumps({**intrinsics, "frames": frames}))
    return directory


@pytest.mark.parametrize("layout", ["srn", "srn-opengl", "blender", "focal"])
def test_every_scene_layout_gives_the_original_cameras(tmp_path, layout):
    signal_type, poses = Radiance(size=16), cars.sample_poses(np.random.default_rng(3), 3)
    scene_file = cars.render_scene_file(list(cars.sample_car(np.random.default_rng(5))), poses, 16)
    actual, expected = (
        read_signal_path(signal_type, write_scene(tmp_path, layout, 3)).signal,
        signal_type.read(scene_file, "npz").signal,
    )
    torch.testing.assert_close((actual.sensors, actual.values), (expected.sensors, expected.values))


def test_scene_renders_from_novel_poses(tnf, tmp_path):
    training_views, test_views = (
        write_scene(tmp_path / "seen", "blender", 20),
        write_scene(tmp_path / "new", "srn", 3),
    )
    tnf("pack", training_views, tmp_path / "shards")
    tnf(
        "run",
        tmp_path / "shards",
        tmp_path / "out",
        "--preset=radiance",
        *data.to_set_flags(*RADIANCE),
    )
    (file,) = decode_to_files(
        tnf, tmp_path / "out/tokens.zarr", tmp_path / "views", "--poses", test_views
    )
    ground_truth = (
        np.hstack([Image.open(test_views / f"rgb/{index}.png") for index in range(3)]) / 255
    )
    assert (
        np.mean((np.array(Image.open(file)) / 255 - ground_truth) ** 2)
        < np.mean((1 - ground_truth) ** 2) / 10
    )
    (file,) = decode_to_files(
        tnf, tmp_path / "out/tokens.zarr", tmp_path / "turn", "--views", 5, "--size", 20
    )
    assert Image.open(file).size == (100, 20)
    (test_views / "rgb/1.png").unlink()
    assert "view 1 lacks its image" in tnf("pack", test_views, tmp_path / "more", code=1).error
    (training_views / "rgb/1.png").unlink()
    assert "rgb/1 is missing" in tnf("pack", training_views, tmp_path / "more", code=1).error


@pytest.mark.parametrize(
    ("scale", "shift", "intrinsics", "message"),
    [
        ([1, -1, -1, 1], 0, {}, "look away from the origin"),
        (1, 3, {}, "do not aim at the origin"),
        (1, 0, {"k1": -0.5}, "undistort"),
        (1, 0, {"camera_model": "OPENCV_FISHEYE"}, "undistort"),
        (1, 0, {"camera_model": "OPENCV", "k1": 0.004, "p1": 0.001}, None),
    ],
)
def test_invalid_cameras_are_rejected(tnf, tmp_path, scale, shift, intrinsics, message):
    file = write_scene(tmp_path / "car", "focal", 9) / "transforms.json"
    scene = json.loads(file.read_text())
    for frame in scene["frames"]:
        matrix = np.array(frame["transform_matrix"]) * scale + np.eye(4, k=3) * shift
        frame["transform_matrix"] = matrix.tolist()
    file.write_text(json.dumps(scene | intrinsics))
    result = tnf("pack", file, tmp_path / "shards", code=1 if message else 0)
    assert (message or "packed 1 shards") in result.error


def test_light_field_encodes_test_scenes_and_its_attention_sums_to_one(tnf, tmp_path):
    tnf("pack", "generate:cars", tmp_path / "shards", "--count", 16, "--size", 16)
    small = data.to_set_flags(
        *TINY_SCENES, "train.steps=400", "train.batch=4", "decoder.blocks=1", "decoder.frequency=4"
    )
    tnf("fit", tmp_path / "shards", tmp_path / "model", "--preset", "lightfield", *small)
    tokenizer = Tokenizer.load(tmp_path / "model")
    training_views, test_views = (
        scenes.generate_scenes(tokenizer.signal_type, 1, 4, test) for test in (False, True)
    )
    tokens = tokenizer.encode(training_views)
    mean = (
        scenes.generate_scenes(tokenizer.signal_type, 0, 16, True)
        .fill_missing()
        .mean(dim=0, keepdim=True)
        .unflatten(2, (16, 16, 3))
        .movedim(-1, 2)
    )
    views = tokenizer.decode(tokens, cameras=test_views.sensors[0])
    assert (
        scenes.compute_view_psnr(views, test_views) > scenes.compute_view_psnr(mean, test_views) + 1
    )
    maps = tokenizer.token_maps(tokens[:1], size=4)
    torch.testing.assert_close(maps.sum(dim=2), torch.ones(1, 8, 4, 4))


def test_lightfield_paper_preset_has_the_published_architecture():
    decoder = build_decoder(data.make_config(preset="lightfield-paper", base=[]))
    assert [(block.head_count, block.queries.in_features) for block in decoder.blocks] == [
        (8, 512)
    ] * 8
    layer_counts = [
        len(part[::2]) for part in (*decoder.embed_rays, decoder.embed_tokens, decoder.mlp)
    ]
    assert layer_counts == [3, 3, 3, 7]
    rays = torch.randn(1, 5, 6)
    with torch.no_grad():
        colors = decoder.query(
            torch.randn(1, 512, 32).repeat(2, 1, 1), torch.cat([rays, rays.flip(1)])
        )
    torch.testing.assert_close(colors[0], colors[1].flip(0))


def test_local_token_map_peaks_at_its_cell_and_interpolation_ends_at_the_rows(tnf, model, tmp_path):
    tokenizer = Tokenizer.load(model)
    tokens = tokenizer.encode(data.make_images([1, 2]))
    peaks = tokenizer.token_maps(tokens[:1], [0, 7])[0].flatten(1).argmax(dim=1)
    assert [(int(peak) // 24 // 6, int(peak) % 24 // 6) for peak in peaks] == [(0, 0), (1, 3)]
    expected = tokenizer.decode(torch.stack([tokens[0], tokens.mean(dim=0), tokens[1]]))
    torch.testing.assert_close(tokenizer.interpolate(*tokens, steps=3), expected, atol=2e-3, rtol=0)
    tnf("tokenize", data.write_shards(tmp_path / "in", 3), tmp_path / "s.zarr", "--model", model)
    tnf("explain", tmp_path / "s.zarr", tmp_path / "why", "--rows", 1, 2)
    last = np.array(
        Image.open(tmp_path / "why/interpolation.png").crop((792, 0, 920, 128)).resize((24, 24), 0)
    )
    np.testing.assert_allclose(last / 255, expected[2].permute(1, 2, 0), atol=0.02)


def test_custom_signal_type_is_imported_only_when_allowed(tnf, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(data.ROOT)
    custom_kind = ["--set", "signal.kind=examples.spectra.Spectra"]
    tnf(
        "run",
        data.write_spectra(tmp_path / "in"),
        tmp_path / "out",
        *custom_kind,
        "--tokens=1x4",
        "--steps=4",
    )
    store, model = tmp_path / "out/tokens.zarr", tmp_path / "out/model"
    tnf("tokenize", tmp_path / "in", tmp_path / "again.zarr", "--model", model, *custom_kind)
    first = decode_to_files(tnf, store, tmp_path / "a", "--allow-kind", "examples.spectra.Spectra")[
        0
    ]
    wavelengths, values = np.loadtxt(first, unpack=True)
    np.testing.assert_allclose(values, data.compute_spectrum(0, wavelengths), atol=0.05)

    monkeypatch.setattr("pkgutil.resolve_name", pytest.fail)
    assert (
        "if you trust"
        in tnf("tokenize", tmp_path / "in", tmp_path / "b", "--model", model, code=1).error
    )
    np.testing.assert_allclose(
        np.load(decode_to_files(tnf, store, tmp_path / "c")[0]), values, atol=1e-4
    )
    tnf("report", store)
