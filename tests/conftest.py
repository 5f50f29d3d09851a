import os
from pathlib import Path

import pytest

pytest_plugins = ["tests.ranks"]


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets: MNIST/, ppg-bp/, challenge-2015/ and so on."""
    folder = os.environ.get("LIGHTNING_APP_TEST_DATA")
    if not folder:
        pytest.skip("set LIGHTNING_APP_TEST_DATA to a folder of real data")
    return Path(folder).resolve()
