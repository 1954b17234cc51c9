import pytest

from tests import data


@pytest.fixture(scope="session")
def grid_model(tnf, tmp_path_factory):
    """A small fitted model with `f4c8` tokens."""
    directory = tmp_path_factory.mktemp("grid")
    settings = data.to_set_flags(*data.SMALL, "signal.size=32", "tokens=f4c8")
    tnf("fit", data.write_shards(directory / "shards", 40), directory / "model", *settings)
    return directory / "model"
