import functools
import itertools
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
from tests.corpus import habits, loaders, logged, losses, networks, optimization, weights  # noqa: F401
from tests.corpus.case import ALL, CASES
from tests.corpus.running import observe
from tests.pretend_device.device import PretendAccelerator
from tests.ranks import Exited

TOLERANCE = 1e-5


@functools.cache
def one_process(case):
    with TemporaryDirectory() as folder, chdir(folder), warnings.catch_warnings(), mock.patch.dict(os.environ):
        warnings.simplefilter("ignore")
        expected, _, moved = observe(case, accelerator="cpu", devices=1)
    assert moved > 100 * TOLERANCE or not case.trains, "The case trains too little to show a difference."
    return expected


def in_layout(case, layout, processes, device):
    """The result and the output of this rank, or its refusal."""
    kind = {"ddp": DDPStrategy, "fsdp": FSDP2Strategy, "pipeline": PipelineStrategy}[layout]
    options = {"balance": "memory"} if layout == "pipeline" else {}  # Cuts by time would change from run to run.
    strategy = kind(timeout=90, **options, **case.strategy_options.get(layout, {}))
    accelerator = PretendAccelerator() if device == "pretend" else device
    try:
        return observe(case, strategy=strategy, accelerator=accelerator, devices=processes)[:2]
    except UserError as error:
        if layout not in case.refused:
            raise
        return Exited(error)


def cases():
    for case, layout in itertools.product(CASES, ALL):
        reason = case.unmended.get(layout)
        xfail = [pytest.mark.xfail(reason=reason, strict=True)] if reason else []
        # A known fault often costs new processes, and a pipeline's run takes as long as the other two together.
        quick = not reason and (case.core or layout != "pipeline")
        places = [(2, "cpu", quick)]
        if case.core:
            places.append((2, "pretend", quick and layout != "ddp"))
        if case in (optimization.Plain, optimization.TutorialGAN, logged.LogsEachGroup, networks.ClassToken):
            places.append((3, "cpu", False))
        for processes, device, is_quick in places:
            name, marks = f"{case.__name__}-{layout}-{processes}-{device}", xfail + [pytest.mark.slow] * (not is_quick)
            yield pytest.param(case, layout, processes, device, id=name, marks=marks)


@pytest.mark.parametrize(("case", "layout", "processes", "device"), list(cases()))
def test_matches_one_process_or_says_why_not(run_on_ranks, case, layout, processes, device):
    limit = {"seconds": 3} if case.unmended.get(layout, "").startswith("hangs") else {}
    ranks = run_on_ranks(partial(in_layout, case, layout, processes, device), processes, device, **limit)
    if layout in case.refused:
        refusals = [result for result in ranks if result is not None]
        assert all(isinstance(one, Exited) and re.search(case.refused[layout], one) for one in refusals), refusals
    elif layout in case.announced:
        assert re.search(f"Notice: .*{case.announced[layout]}", ranks[0][1])
    else:
        assert "Notice:" not in ranks[0][1]
        expected = one_process(case)
        for rank, (result, _) in enumerate(ranks):
            for key in (key for key in expected if key != "logged" or rank == 0):
                if expected[key] is not None:
                    message = partial("{}, on rank {}: {}".format, key, rank)
                    torch.testing.assert_close(result[key], expected[key], rtol=1e-4, atol=TOLERANCE, msg=message)
