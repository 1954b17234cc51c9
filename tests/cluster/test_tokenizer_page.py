"""The snippets of docs/tokenizer.md run. One of them starts Ray."""

from tests import data
from tests.docs import extract_code_blocks, run_script
from tnf_core import Tokenizer


def test_snippets_run(isolated_network, model, tmp_path):
    Tokenizer.load(model).save(tmp_path / "out/model")
    (tmp_path / "photos").mkdir()
    for name in ("photo.jpg", "photos/a.jpg", "photos/b.jpg"):
        (tmp_path / name).write_bytes(data.encode_image(data.PHOTO, "JPEG"))
    assertions = [
        "outputs.shape == (2, 16, 4)",
        "[row['tokens'].shape for row in rows] == [(16, 8)] * 2",
    ]
    snippets = extract_code_blocks("docs/tokenizer.md", "python")
    for snippet, assertion in zip(snippets, assertions, strict=True):
        run_script(snippet, tmp_path, assertion)
