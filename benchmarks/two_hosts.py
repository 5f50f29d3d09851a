"""The narrow Llama of ``hand_written`` on two test hosts of this machine, with 2 ms for a round trip. It needs root."""

from argparse import Namespace
from functools import partial

from benchmarks import hand_written, harness

REPEATS = 2


def run(options: Namespace) -> None:
    cases = {layout: (hand_written.narrow(layout), 1.15) for layout in ("ddp", "fsdp")}
    launch = partial(harness.python, "benchmarks.contenders.slow_link", 2, hand_written.CONTENDER)
    hand_written.side_by_side(cases, options, launch)
