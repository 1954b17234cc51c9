"""Helpers that extract and run the code blocks of the documentation."""

import re
import subprocess
import sys

from tests.data import ROOT


def extract_code_blocks(page, language):
    """Return the fenced `language` blocks of `page`, a path relative to the repository root."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run_script(source, directory, assertion):
    """Run `source` as a script file in `directory`, and then check `assertion` on its variables."""
    path = directory / "snippet.py"
    path.write_text(f"{source}\nif __name__ == '__main__':\n    assert {assertion}\n")
    result = subprocess.run([sys.executable, path], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, source + result.stderr
