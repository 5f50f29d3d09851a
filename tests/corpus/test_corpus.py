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
from lightning_app.parallel.batches.rows import Scope
from lightning_app.strategies import DDPStrategy, FSDP2Strategy, PipelineStrategy
from tests.corpus import habits, loaders, logged, losses, networks, optimization, surprises, weights  # noqa: F401
from tests.corpus.case import ALL, CASES
from tests.corpus.running import observe
from tests.pretend_device.device import PretendAccelerator
from tests.ranks import Exited

TOLERANCE = 1e-5
SLOW = [pytest.mark.slow]
EXHAUSTIVE = [*SLOW, pytest.mark.exhaustive]


@functools.cache
def one_process(case):
    with TemporaryDirectory() as folder, chdir(folder), warnings.catch_warnings(), mock.patch.dict(os.environ):
        warnings.simplefilter("ignore")
        expected, _, moved = observe(case, accelerator="cpu", devices=1)
    assert moved > 100 * TOLERANCE or not case.trains, "The case trains too little to show a difference."
    return expected


def in_layout(case, layout, processes, device, whole_batch=False):
    """The result and the output of this rank, or its refusal."""
    kind = {"ddp": DDPStrategy, "fsdp": FSDP2Strategy, "pipeline": PipelineStrategy}[layout]
    options = {"balance": "memory"} if layout == "pipeline" else {}  # Cuts by time would change from run to run.
    strategy = kind(timeout=90, whole_batch=bool(whole_batch), **options, **case.strategy_options.get(layout, {}))
    accelerator = PretendAccelerator() if device == "pretend" else device
    try:
        with mock.patch.object(Scope, "smallest", 0 if whole_batch == "shards" else Scope.smallest):
            return observe(case, strategy=strategy, accelerator=accelerator, devices=processes)[:2]
    except UserError as error:
        if layout not in case.refused:
            raise
        return Exited(error)


def refusal_of(case, layout, whole_batch):
    pattern = case.refused.get(layout)
    return None if whole_batch and "whole_batch" in (pattern or "") else pattern


def cases():
    for case, layout in itertools.product(CASES, ALL):
        # A refusal often costs new processes, and a pipeline's run takes as long as the other two together.
        is_extra = case.__module__ in (habits.__name__, surprises.__name__)
        quick = layout not in case.refused and not is_extra and (case.core or layout == "ddp")
        # fsdp runs its steps as ddp does, so the extra cases take turns between the two.
        is_spare = is_extra and layout == ("ddp", "fsdp")[len(case.__name__) % 2]
        places = [(2, "cpu", False, [] if quick else EXHAUSTIVE if is_spare else SLOW)]
        needs_option = layout in case.announced or refusal_of(case, layout, True) != case.refused.get(layout)
        places.append((2, "cpu", "whole", SLOW if needs_option and not is_spare else EXHAUSTIVE))
        if layout != "pipeline":  # Every output stays divided, however small.
            places.append((2, "cpu", "shards", SLOW if case.core and layout == "ddp" else EXHAUSTIVE))
        if case.core:
            places.append((2, "pretend", False, [] if layout == "fsdp" else SLOW))
        if case in (
            optimization.Plain,
            optimization.TutorialGAN,
            logged.LogsEachGroup,
            networks.ClassToken,
            networks.Experts,
        ):
            places += [(3, "cpu", False, SLOW), (2, "pretend", "shards", SLOW)]
        for processes, device, whole_batch, marks in places:
            name = f"{case.__name__}-{layout}-{processes}-{device}" + f"-{whole_batch}" * bool(whole_batch)
            yield pytest.param(case, layout, processes, device, whole_batch, id=name, marks=marks)


@pytest.mark.parametrize(("case", "layout", "processes", "device", "whole_batch"), list(cases()))
def test_matches_one_process_or_says_why_not(run_on_ranks, case, layout, processes, device, whole_batch):
    ranks = run_on_ranks(partial(in_layout, case, layout, processes, device, whole_batch), processes, device)
    refusals = [result for result in ranks if result is None or isinstance(result, Exited)]
    if pattern := refusal_of(case, layout, whole_batch):
        assert len(refusals) == processes and all(re.search(pattern, one) for one in refusals if one), refusals
        return
    assert refusals == []
    notices = re.findall("Notice: .*", ranks[0][1])
    in_lock_step = any("in lock step" in notice for notice in notices)
    assert in_lock_step == (case.lock_step and layout == "pipeline" and not whole_batch)
    notices = [notice for notice in notices if not re.search("in lock step|cannot be divided among", notice)]
    if layout in case.announced and not whole_batch:
        assert any(re.search(case.announced[layout], notice) for notice in notices)
        return
    assert notices == []
    expected = one_process(case)
    for rank, (result, _) in enumerate(ranks):
        for key in (key for key in expected if key != "logged" or rank == 0):
            if expected[key] is not None:
                message = partial("{}, on rank {}: {}".format, key, rank)
                torch.testing.assert_close(result[key], expected[key], rtol=1e-4, atol=TOLERANCE, msg=message)
