"""Runs the tests marked ``ranks`` on real processes.

A process spends seconds on imports, so all selected tests with one number of processes share a launch, whose time
shows under the first of them. If a failure leaves a rank waiting, the remaining tests get a new launch.
Each test starts in an empty folder that its ranks share, and takes parameters but no fixtures.
"""

import logging
import os
import sys
import time
import traceback
import warnings
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO

import cloudpickle
import pytest

from lightning_app import launch

_FAILURE = pytest.StashKey[str]()


@pytest.fixture(autouse=True)
def _launch_folder(tmp_path):
    return tmp_path


def pytest_itemcollected(item):
    if item.get_closest_marker("ranks"):
        item.add_marker(pytest.mark.timeout(2400))  # It may be the one that waits for the whole launch.


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    if _FAILURE not in pyfuncitem.stash:
        _launch_from(pyfuncitem)
    if pyfuncitem.stash[_FAILURE]:
        pytest.fail(pyfuncitem.stash[_FAILURE], pytrace=False)
    return True


def _launch_from(first):
    processes, items, root = first.callspec.params["processes"], first.session.items, first.funcargs["_launch_folder"]
    batch = [
        item
        for item in items[items.index(first) :]
        if item.get_closest_marker("ranks")
        and item.callspec.params["processes"] == processes
        and not any(mark.args[0] for mark in item.iter_markers("skipif"))
    ]
    for module in {sys.modules[__name__], *(item.module for item in batch)}:
        cloudpickle.register_pickle_by_value(module)  # An import would lose pytest's detailed assertions.
    calls, crash = [partial(item.function, **item.callspec.params) for item in batch], None
    try:
        launch(partial(_run_all, calls, root, processes), processes)
    except Exception as error:
        crash = "\n".join([repr(error), *getattr(error, "__notes__", [])])
    for number, item in enumerate(batch):
        reports = [path.read_text() for path in sorted(root.glob(f"{number}.rank*"))]
        item.stash[_FAILURE] = next(filter(None, reports), "")
        if len(reports) < processes:
            item.stash[_FAILURE] = item.stash[_FAILURE] or crash
            break


def _run_all(calls, root, processes):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    rank = os.environ["LOCAL_RANK"]
    for number, call in enumerate(calls):
        (root / str(number)).mkdir(exist_ok=True)
        os.chdir(root / str(number))
        failure, errors = "", StringIO()
        try:
            with redirect_stdout(StringIO()), redirect_stderr(errors):
                call()
        except (Exception, pytest.fail.Exception):
            failure = f"On rank {rank}:\n{traceback.format_exc()}{errors.getvalue()}"
        (root / f"{number}.rank{rank}").write_text(failure)
        deadline = time.monotonic() + (10 if failure else 200)
        while len(list(root.glob(f"{number}.rank*"))) < processes:
            if time.monotonic() > deadline:
                raise TimeoutError("Another rank has not finished this test.")
            time.sleep(0.01)
