"""SmolLM2-135M in float32 with AdamW and a batch of 8 × 128 tokens, with one thread a process and default options.

A run's time is the median of its steps after the first. Its memory is the largest rank's peak of anonymous pages, its
imports included, from building the model to the last step.
"""

import sys
from argparse import Namespace, _ArgumentGroup
from importlib.util import find_spec
from pathlib import Path

from benchmarks import chart, harness

REPEATS = 2
SINGLE, VARYING, HAND = "one process", "pipeline, a new length at each step", "hand-written fully_shard"
DEEPSPEED, ACCELERATE = "DeepSpeed ZeRO-3", "Accelerate's FSDP2"


def add_options(group: _ArgumentGroup) -> None:
    group.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama, by name or folder")
    group.add_argument("--chart", type=Path, help="a file for a chart of speed and memory, such as peers.svg")


def run(options: Namespace) -> None:
    job = (options.model, options.steps, options.accelerator)

    def ours(layout: str, lengths: str = "fixed") -> list[harness.Command]:
        return [harness.python("benchmarks.contenders.language_ours", layout, lengths, *job, options.devices)]

    def theirs(name: str, processes: int = options.devices) -> list[harness.Command]:
        return [harness.torchrun(processes, "benchmarks.contenders.language_peers", name, *job)]

    contenders = {SINGLE: theirs("single", 1), "ddp": ours("ddp"), "fsdp": ours("fsdp"), HAND: theirs("by_hand")}
    for name, package in ((DEEPSPEED, "deepspeed"), (ACCELERATE, "accelerate")):
        if find_spec(package) is None:
            print(f"{name} is skipped: {package} is not installed.", file=sys.stderr)
        elif package == "accelerate" and options.accelerator == "cpu":
            print(f"{name} is skipped: on CPUs, Accelerate runs DDP whatever it is asked for.", file=sys.stderr)
        else:
            contenders[name] = theirs(package)
    contenders |= {"pipeline": ours("pipeline"), VARYING: ours("pipeline", "varying")}
    results = harness.compare(contenders, options, {"OMP_NUM_THREADS": "1"})
    harness.print_medians(results, {"Seconds a step": ("step_seconds", ".1f"), "Peak MB a rank": ("peak_mb", ".0f")})
    seconds, memory = harness.medians(results, "step_seconds"), harness.medians(results, "peak_mb")
    if options.chart:
        shown = [name for name in results if name != VARYING]
        speed = {name: 8 * 128 / seconds[name] for name in shown}
        panels = {"Tokens a second": speed, "Peak GiB a rank": {name: memory[name] / 1024 for name in shown}}
        chart.draw(panels, ("ddp", "fsdp", "pipeline"), options.chart)
    harness.print_targets(
        ("fsdp's step over the hand-written one", harness.ratio(seconds, "fsdp", HAND), "at most", 1.1),
        ("fsdp's speed over DeepSpeed's", harness.ratio(seconds, DEEPSPEED, "fsdp"), "at least", 1.4),
        ("fsdp's memory over ddp's", harness.ratio(memory, "fsdp", "ddp"), "at most", 0.75),
        ("pipeline's speed over one process's", harness.ratio(seconds, SINGLE, "pipeline"), "at least", 1.4),
        ("Varying lengths over fixed ones", harness.ratio(seconds, VARYING, "pipeline"), "at most", 1.05),
    )
