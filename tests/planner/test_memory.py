"""Predictions beside the living tensors of real runs, which the benchmarks' own counter follows."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from benchmarks.contenders.planned import measured_peak
from tests.planner import jobs
from tests.strategies.harness import on_ranks

SLOW = pytest.mark.slow


def assert_predicted(kind, processes, names, steps=2, **options):
    comparison = jobs.planned(kind, processes, **options)
    assert not comparison.is_lower_bound
    for name in names:
        row = jobs.row_of(comparison, name)
        peaks = [0] * processes
        own = measured_peak((kind, None), row, steps, devices=processes, **options)
        dist.all_gather_object(peaks, own)
        assert row.memory.total == pytest.approx(max(peaks), rel=0.15), name


@on_ranks(2)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (jobs.Blocks, {}),
        pytest.param(jobs.Blocks, {"precision": "bf16-mixed"}, marks=SLOW),
        pytest.param(jobs.Blocks, {"accumulate_grad_batches": 2}, marks=SLOW),
        pytest.param(jobs.MostlyFrozen, {}, marks=SLOW),
        pytest.param(jobs.Tied, {}, marks=SLOW),
        pytest.param(jobs.Recurrent, {}, marks=SLOW),
    ],
    ids=["plain", "bf16", "accumulating", "frozen", "tied", "recurrent"],
)
def test_the_peak_is_that_of_a_real_run(processes, kind, options):
    assert_predicted(kind, processes, ["ddp", "fsdp", "fsdp, recompute", "pipeline, 2 stages"], **options)


@on_ranks(2)
@pytest.mark.parametrize("kind", [jobs.Blocks, pytest.param(jobs.Tied, marks=SLOW)])
def test_the_peak_with_split_layers_is_that_of_a_real_run(processes, kind):
    assert_predicted(kind, processes, ["ddp, tensor 2"])


@on_ranks(2)
def test_the_counter_sees_weights_that_another_thread_has_made(processes):
    def in_thread():
        with ThreadPoolExecutor() as pool:
            return pool.submit(jobs.Blocks).result()

    row = jobs.row_of(jobs.planned(jobs.Blocks), "ddp")
    peaks = [measured_peak((build, None), row, devices=processes) for build in (jobs.Blocks, in_thread)]
    assert peaks[1] == pytest.approx(peaks[0], rel=0.01)


@SLOW
@on_ranks(2)
def test_with_two_optimizers_and_manual_optimization(processes):
    assert_predicted(jobs.GAN, processes, ["ddp", "fsdp"], steps=4)  # Each optimizer counts a step.


@SLOW
@on_ranks(4)
def test_composed_layouts(processes):
    assert_predicted(
        jobs.Blocks, processes, ["ddp", "pipeline, 2 stages × 2 replicas", "pipeline, 2 stages × 2 shards"]
    )


@on_ranks(2)
def test_one_rank_of_a_run_can_plan_by_itself(processes):
    peaks = [None] * processes
    alone = jobs.planned(jobs.Blocks).rows[0].memory.total if dist.get_rank() == 0 else None
    dist.all_gather_object(peaks, jobs.planned(jobs.Blocks).rows[0].memory.total)
    assert peaks[0] == peaks[1] and alone in (None, peaks[0])
