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
from lightning_app.parallel.batch.rows import ShardScope
from lightning_app.strategies import DDPStrategy, FSDP2Strategy, PipelineStrategy
from tests.corpus import habits, late, libraries, loaders, logged, losses, networks, optimization, surprises, weights  # noqa: F401
from tests.corpus.case import ALL, CASES
from tests.corpus.running import observe
from tests.pretend_device.device import PretendAccelerator
from tests.ranks import Exited

TOLERANCE = 1e-5
SLOW = [pytest.mark.slow]
EXHAUSTIVE = [*SLOW, pytest.mark.exhaustive]
EXTRA = (habits.__name__, libraries.__name__, surprises.__name__)
FRAGILE = (late.GathersItsNegatives, late.PredictionWriter, libraries.ParametrizedDuringEachCall)
ON_MORE_RANKS = (
    optimization.Plain,
    optimization.TutorialGAN,
    logged.LogsEachGroup,
    networks.ClassToken,
    networks.Experts,
)


@functools.cache
def one_process(case):
    with TemporaryDirectory() as folder, chdir(folder), warnings.catch_warnings(), mock.patch.dict(os.environ):
        warnings.simplefilter("ignore")
        expected, _, moved = observe(case, accelerator="cpu", devices=1)
    assert moved > 100 * TOLERANCE or not case.trains, "The case trains too little to show a difference."
    return expected


def in_layout(case, layout, processes, device, mode):
    """The result and the output of this rank, or its refusal."""
    kind = {"ddp": DDPStrategy, "fsdp": FSDP2Strategy, "pipeline": PipelineStrategy}[layout]
    options = {"balance": "memory"} if layout == "pipeline" else {}  # Cuts by time would change from run to run.
    options |= {"whole_batch": False} if mode == "shares" else {}
    options |= {"tensor_parallel": 2} if mode == "tensor" else {}
    strategy = kind(timeout=60, **options | case.strategy_options.get(layout, {}))
    accelerator = PretendAccelerator() if device == "pretend" else device
    try:
        with mock.patch.object(ShardScope, "smallest", 0 if mode == "shards" else ShardScope.smallest):
            return observe(case, strategy=strategy, accelerator=accelerator, devices=processes)[:2]
    except UserError as error:
        if layout not in case.refused and not (mode == "tensor" and _is_beyond_tensor_parallelism(case, error)):
            raise
        return Exited(error)


def _is_beyond_tensor_parallelism(case, error):
    """It refuses what fsdp does, and a model without a pair of linear layers."""
    return bool(re.search(case.refused.get("fsdp", "finds nothing to split") + "|finds nothing to split", str(error)))


def cases():
    """The mode "shards" leaves every tensor divided, however small, and "shares" sets whole_batch to false."""
    for case, layout in itertools.product(CASES, ALL):
        # A refusal often costs new processes, and a pipeline's run takes as long as the other two together.
        quick = layout not in case.refused and case.__module__ not in EXTRA and (case.core or layout == "ddp")
        in_other_modes = SLOW if case.core or case in FRAGILE else EXHAUSTIVE
        places = [(2, "cpu", "default", [] if quick else SLOW), (2, "cpu", "shards", in_other_modes)]
        if layout in case.shares and layout not in case.refused:
            places.append((2, "cpu", "shares", in_other_modes))
        if layout == "ddp" and layout not in case.refused:
            places.append((2, "cpu", "tensor", in_other_modes))
        if case.core:
            places.append((2, "pretend", "default", [] if layout == "fsdp" else SLOW))
        if case in ON_MORE_RANKS:
            places += [
                (3, "cpu", "default", SLOW),
                *((2, "pretend", mode, EXHAUSTIVE) for mode in ("shards", "shares")),
            ]
        for *place, marks in places:
            yield pytest.param(
                case, layout, *place, id="-".join(map(str, (case.__name__, layout, *place))), marks=marks
            )


def test_a_cross_entropy_for_each_sample_is_refused_on_shares(run_on_ranks):
    def run():
        with pytest.raises(UserError, match="batch_weight"):
            in_layout(losses.CrossEntropyOfEachSample, "ddp", 2, "cpu", "shares")

    run_on_ranks(run, 2)


def test_few_cases_are_refused():
    assert sum(len(case.refused) for case in CASES) <= 0.05 * len(CASES) * len(ALL)


@pytest.mark.parametrize(("case", "layout", "processes", "device", "mode"), list(cases()))
def test_matches_one_process_or_is_refused(run_on_ranks, case, layout, processes, device, mode):
    ranks = run_on_ranks(partial(in_layout, case, layout, processes, device, mode), processes, device, seconds=100)
    refusals = [result for result in ranks if result is None or isinstance(result, Exited)]
    if pattern := case.refused.get(layout):
        assert len(refusals) == processes and all(re.search(pattern, one) for one in refusals if one), refusals
        return
    if mode == "tensor" and len(refusals) == processes:
        pytest.skip(refusals[0])
    assert refusals == []
    notices = re.findall("Notice: .*", ranks[0][1])
    assert [notice for notice in notices if not re.search("take turns|That costs time", notice)] == []
    expected = one_process(case)
    for rank, (result, _) in enumerate(ranks):
        skipped = {"logged"} if rank else set()
        for key in expected.keys() - skipped - ({"calls"} if mode == "shares" else set()):
            if expected[key] is not None:
                message = partial("{}, on rank {}: {}".format, key, rank)
                torch.testing.assert_close(result[key], expected[key], rtol=1e-4, atol=TOLERANCE, msg=message)
