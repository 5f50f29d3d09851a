import os
from pathlib import Path

import pytest

pytest_plugins = ["tests.ranks"]


GPU_TESTS = Path(__file__).parent / "strategies" / "test_gpu.py"


def pytest_ignore_collect(collection_path, config):
    """``-m gpu`` imports only the tests that it runs. The others need packages that a GPU machine may lack."""
    return (config.option.markexpr == "gpu" and not GPU_TESTS.is_relative_to(collection_path)) or None


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets: MNIST/, ppg-bp/, challenge-2015/ and so on."""
    folder = os.environ.get("LIGHTNING_APP_TEST_DATA")
    if not folder:
        pytest.skip("set LIGHTNING_APP_TEST_DATA to a folder of real data")
    return Path(folder).resolve()
