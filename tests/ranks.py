"""Runs the tests marked ``ranks`` on real processes.

Importing torch and Lightning takes seconds, so one server process does it once and the ranks are forked from it. They
serve one test after another, and are replaced after a failure, which may have left some of them waiting.

Each test starts in an empty folder that its ranks share, and takes parameters but no fixtures. With a parameter
``device="pretend"``, its ranks have the device of tests/pretend_device. Each kind of device has ranks of its own, since
a process group for CPUs cannot serve GPUs.
"""

import logging
import multiprocessing
import os
import pickle
import signal
import time
import traceback
import warnings
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import BytesIO, StringIO
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import pytest

from lightning_app.processes.launching import _free_port, _Pickler
from lightning_app.processes.ranks import Ranks, exit_with_parent
from tests.pretend_device import build

_TEST_SECONDS = 400
_GRACE_SECONDS = 1  # How long the other ranks get to report, once one has failed.
_POOLS = pytest.StashKey[dict]()


class Exited(str):
    """A rank's result if its process would have ended with this message, and so have ended the others."""


def pickled(value):
    """As ``launch`` sends it."""
    _Pickler(file := BytesIO()).dump(value)
    return file.getvalue()


class Pool:
    def __init__(self, processes, library=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.preload"])
        self.supervisor = Ranks(processes)
        environment = {**self.supervisor.environment, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
        self.pipes, self.children, self.is_stuck = [], [], False
        with pytest.MonkeyPatch.context() as patch:  # For the server, which starts with the first pool.
            patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
            patch.setenv("OMP_NUM_THREADS", "1")
            for rank in range(processes):
                ours, theirs = context.Pipe()
                child = context.Process(target=_serve, args=(theirs, {**environment, "LOCAL_RANK": str(rank)}, library))
                child.start()
                theirs.close()
                self.pipes.append(ours)
                self.children.append(child)

    def run(self, call, folder, seconds):
        """Each rank's result, and what went wrong on those where something did."""
        for pipe in self.pipes:
            pipe.send_bytes(pickled((call, folder)))
        results, failures = {}, []
        waiting, deadline = list(self.pipes), time.monotonic() + seconds
        while waiting and (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    results[pipe], failure = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    failure = "The process has died."
                if failure:
                    failures.append(f"On rank {self.pipes.index(pipe)}:\n{failure}")
                if failure or isinstance(results[pipe], Exited):
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        self.is_stuck = bool(waiting)
        if not any(isinstance(result, Exited) for result in results.values()):
            failures += [f"Rank {self.pipes.index(pipe)} has not finished." for pipe in waiting]
        return [results.get(pipe) for pipe in self.pipes], failures

    def end(self):
        for child in self.children:
            child.kill()
            child.join()
        self.supervisor.end()


@pytest.fixture
def run_on_ranks(request, tmp_path):
    """Calls a function on each of some ranks, in the test's folder, and returns all their results."""

    def run(function, processes, device="cpu", seconds=_TEST_SECONDS):
        library = build.library() or pytest.skip(build.NEEDS) if device == "pretend" else None
        pools, key = request.config.stash.setdefault(_POOLS, {}), (processes, device)
        pool = pools.pop(key, None) or Pool(processes, library)
        cloudpickle.register_pickle_by_value(request.module)  # An import would lose pytest's detailed assertions.
        try:
            results, failures = pool.run(function, tmp_path, seconds)
            if failures:
                pytest.fail("\n".join(failures), pytrace=False)
            if not pool.is_stuck:
                pools[key] = pool
            return results
        finally:
            cloudpickle.unregister_pickle_by_value(request.module)
            if key not in pools:
                pool.end()

    return run


@pytest.fixture(autouse=True)
def _ranks_runner(request):
    return request.getfixturevalue("run_on_ranks") if request.node.get_closest_marker("ranks") else None


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    parameters = pyfuncitem.callspec.params
    call = partial(pyfuncitem.function, **parameters)
    pyfuncitem.funcargs["_ranks_runner"](call, parameters["processes"], parameters.get("device", "cpu"))
    return True


def pytest_unconfigure(config):
    for pool in config.stash.get(_POOLS, {}).values():
        pool.end()


def _serve(pipe, environment, library):
    from lightning.pytorch.utilities import rank_zero_only

    from lightning_app.processes import shared_memory

    shared_memory._BUSY_WAIT = 0  # The ranks share their cores with other tests, whose time that would take.
    os.environ.update(environment, LIGHTNING_APP_PARENT=str(os.getppid()))
    exit_with_parent()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup has it ignored.
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they do in a user's process.
    rank_zero_only.rank = int(environment["LOCAL_RANK"])
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    if library:
        from tests.pretend_device import device

        device.install(library)
    while True:
        message, errors, before = pipe.recv_bytes(), StringIO(), dict(os.environ)
        try:
            call, folder = pickle.loads(message)
            os.chdir(folder)
            with redirect_stdout(StringIO()), redirect_stderr(errors):
                answer = pickle.dumps((call(), ""))
        except BaseException:
            answer = pickle.dumps((None, traceback.format_exc() + errors.getvalue()))
        os.environ.clear()
        os.environ.update(before)
        pipe.send_bytes(answer)
