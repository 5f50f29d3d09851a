import os
from contextlib import suppress
from pathlib import Path

import pytest

from lightning_app.processes.tuning import quick_imports
from tests.shortcuts import remember_entry_points

pytest_plugins = ["tests.ranks"]


TESTS = Path(__file__).parent
GPU_TESTS = TESTS / "strategies" / "test_gpu.py"
LONGEST = (TESTS / "test_gpu_machine.py", TESTS / "notebooks", TESTS / "processes")


def pytest_configure():
    """The tests have more processes than cores. Under this policy, which they inherit, none preempts another on waking.

    Otherwise gloo's thread preempts the thread that holds its lock, and spins until that one runs again.
    """
    with suppress(AttributeError, OSError):  # It is Linux's.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with quick_imports():
        remember_entry_points()
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A case that is slow for two reasons is exhaustive. The longest come first, or one worker would end up idle."""
    for item in items:
        if len(list(item.iter_markers("slow"))) > 1:
            item.add_marker("exhaustive")
    items.sort(key=lambda item: not (item.get_closest_marker("slow") and any(map(item.path.is_relative_to, LONGEST))))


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
