import functools
import os
import re
import warnings
from contextlib import chdir
from functools import partial
from tempfile import TemporaryDirectory
from unittest import mock

import pytest
import torch

from lightning_app import UserError
from lightning_app.strategies import DDPStrategy, FSDP2Strategy, PipelineStrategy
from tests.corpus import loaders, logged, losses, networks, optimization, weights  # noqa: F401
from tests.corpus.case import ALL, CASES
from tests.corpus.running import observe
from tests.pretend_device.device import PretendAccelerator

TOLERANCE = 1e-5


@functools.cache
def one_process(case):
    with TemporaryDirectory() as folder, chdir(folder), warnings.catch_warnings(), mock.patch.dict(os.environ):
        warnings.simplefilter("ignore")
        expected, _, moved = observe(case, accelerator="cpu", devices=1)
    assert moved > 100 * TOLERANCE or not case.trains, "The case trains too little to show a difference."
    return expected


def in_layout(case, layout, processes, device):
    """The result and the output of this rank, or None and the refusal."""
    kind = {"ddp": DDPStrategy, "fsdp": FSDP2Strategy, "pipeline": PipelineStrategy}[layout]
    options = {"balance": "memory"} if layout == "pipeline" else {}  # Cuts by time would change from run to run.
    options["timeout"] = 2 if getattr(case, "hangs", False) and layout in case.unmended else 90
    strategy = kind(**options, **case.strategy_options.get(layout, {}))
    accelerator = PretendAccelerator() if device == "pretend" else device
    try:
        return observe(case, strategy=strategy, accelerator=accelerator, devices=processes)[:2]
    except UserError as error:
        if layout not in {**case.refused, **case.unmended}:
            raise
        return None, str(error)


def cases():
    for device, processes, marks in (("cpu", 2, []), ("pretend", 2, []), ("cpu", 3, [pytest.mark.slow])):
        for case in CASES:
            for layout in ALL if case.core or (device, processes) == ("cpu", 2) else ():
                reason = case.unmended.get(layout)
                xfail = [pytest.mark.xfail(reason=reason, strict=True)] if reason else []
                name = f"{case.__name__}-{layout}-{processes}-{device}"
                yield pytest.param(case, layout, processes, device, id=name, marks=marks + xfail)


@pytest.mark.parametrize(("case", "layout", "processes", "device"), list(cases()))
def test_the_result_of_one_process_or_the_reason_why_not(run_on_ranks, case, layout, processes, device):
    ranks = run_on_ranks(partial(in_layout, case, layout, processes, device), processes, device)
    first, said = ranks[0]
    if layout in case.refused:
        assert all(result is None and re.search(case.refused[layout], error) for result, error in ranks), said
    elif layout in case.announced:
        assert re.search(f"Notice: .*{case.announced[layout]}", said)
    elif layout in case.unmended and (first is None or re.search("Notice: (?!BatchNorm)", said)):
        return  # It has been mended by a refusal or a notice, and the strict xfail says so.
    else:
        assert "Notice:" not in said
        expected = one_process(case)
        for rank, (result, _) in enumerate(ranks):
            for key in (key for key in expected if key != "logged" or rank == 0):
                if expected[key] is not None:
                    message = partial("{}, on rank {}: {}".format, key, rank)
                    torch.testing.assert_close(result[key], expected[key], rtol=1e-4, atol=TOLERANCE, msg=message)
