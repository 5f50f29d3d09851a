"""A Llama of 8 layers of width 768 under ``tensor_parallel``, beside a hand-written ``parallelize_module`` loop.

A sample has 256 tokens. Memory is the fullest rank's peak of anonymous pages above its imports.
"""

import json
from argparse import Namespace

from benchmarks import hand_written, harness

REPEATS = 2
OURS, HAND, ONE_SAMPLE, SINGLE = "tensor_parallel", "by hand", "tensor_parallel, one sample", "one process, one sample"


def run(options: Namespace) -> None:
    case = {"model": "wide", "layout": "tensor", "steps": 4, "warm_up": 2}

    def launch(*arguments: object, ranks: int = options.devices) -> harness.Command:
        return harness.torchrun(ranks, hand_written.CONTENDER, *arguments)

    def alone(side: str, ranks: int = options.devices, **changes: object) -> list[harness.Command]:
        return [launch(options.accelerator, 1, json.dumps({"step": case | {"steps": 1} | changes}), side, ranks=ranks)]

    hand_written.side_by_side({"A step of two samples": (case, 1.1)}, options, launch)
    contenders = {OURS: alone("ours"), HAND: alone("theirs"), ONE_SAMPLE: alone("ours", samples=1)}
    contenders[SINGLE] = alone("theirs", 1, layout="single", samples=1)
    results = harness.compare(contenders, Namespace(repeats=1, only=options.only), {"OMP_NUM_THREADS": "1"})
    harness.print_medians(results, {"Peak MB a rank": ("peak_mb", ".0f")})
    memory = harness.medians(results, "peak_mb")
    harness.print_targets(
        ("Memory over the hand-written loop's", harness.ratio(memory, OURS, HAND), "at most", 1),
        ("Memory over one process's", harness.ratio(memory, ONE_SAMPLE, SINGLE), "at most", 0.6),
    )
