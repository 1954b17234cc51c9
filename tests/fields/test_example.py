import shlex

import pytest
import xarray as xr

from tests.docs import extract_code_blocks, run_script
from tests.fields.helpers import SMALL, make_climate


@pytest.mark.slow
def test_climate_example_of_the_docs_runs(tnf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_climate().rename(tos="air_temperature").to_netcdf("A1B_north_america.nc")
    _, run, decode = extract_code_blocks("docs/fields.md", "sh")[0].splitlines()
    tnf(*shlex.split(run)[1:], *SMALL)
    tnf(*shlex.split(decode)[1:])
    assert xr.load_dataset("result.nc")["air_temperature"].shape == (20, 16, 24)
    snippet = extract_code_blocks("docs/fields.md", "python")[0]
    run_script(snippet, tmp_path, "last_year.shape == (16, 24)")
