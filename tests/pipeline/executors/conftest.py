import os

import pytest

from pipeline.executors.local_cluster import start_local_cluster
from tests import data


@pytest.fixture(scope="package")
def ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.path.dirname(os.path.dirname(data.__file__)))
        with start_local_cluster():
            yield
