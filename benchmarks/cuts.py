"""A lopsided model on two pipeline stages: the automatic cut against every cut by hand, in one launch."""

from argparse import Namespace

from benchmarks import harness

REPEATS = 2


def run(options: Namespace) -> None:
    command = harness.python("benchmarks.contenders.lopsided", options.width, options.repeats, options.accelerator)
    seconds = harness.run_once([command], {"OMP_NUM_THREADS": "1"})
    del seconds["command_seconds"], seconds["total_seconds"]
    harness.print_table(["Cut", "Seconds a step"], ((cut, f"{value:.3f}") for cut, value in seconds.items()))
    automatic, by_hand = seconds.pop("automatic"), list(seconds.values())
    harness.print_targets(
        ("Automatic over the best cut", automatic / min(by_hand), "at most", 1.1),
        ("Automatic over equal layer counts", automatic / by_hand[len(by_hand) // 2], "at most", 1),
    )
