"""The predictions of ``lightning-app plan`` beside real CPU runs on 2 and 4 ranks, and its cost for a large Llama.

A run's memory is the fullest rank's peak of live tensor bytes in its first two steps. Its time is the median of the
steps after the first in two more runs, which count nothing and take the layouts in opposite orders.
"""

import statistics
from argparse import Namespace

from benchmarks import harness

REPEATS = 1
LLAMA = "Llama of 70 billion parameters on 64 GPUs"
_JOBS = {"MLP": "large_mlp", "SmolLM2": "smollm2", "ResNet-18": "resnet", "LSTM": "lstm"}


def run(options: Namespace) -> None:
    contenders = {
        f"{name} on {ranks}": [
            harness.torchrun(
                ranks, "benchmarks.contenders.planned", job, options.width, options.model, options.steps * (ranks == 2)
            )
        ]
        for name, job in _JOBS.items()
        for ranks in (2, 4)
    }
    contenders[LLAMA] = [harness.python("benchmarks.contenders.llama", 70, 8)]
    results = harness.compare(contenders, options, {"OMP_NUM_THREADS": "1"})
    llama = {LLAMA: results.pop(LLAMA)} if LLAMA in results else {}
    table, errors, losses = [], [], []
    for job, rounds in results.items():
        figures = {name: statistics.median(one[name] for one in rounds) for name in rounds[0]}
        layouts = [name.removesuffix("/predicted") for name in figures if name.endswith("/predicted")]
        for layout in layouts:
            predicted, measured = figures[f"{layout}/predicted"], figures[f"{layout}/measured"]
            errors.append(predicted / measured - 1)
            seconds = f"{figures[f'{layout}/seconds']:.3g}" if f"{layout}/seconds" in figures else ""
            table.append(
                (job, layout, f"{predicted / 1e6:.1f}", f"{measured / 1e6:.1f}", f"{errors[-1]:+.1%}", seconds)
            )
        if f"{layouts[0]}/seconds" in figures:
            losses.append(_worst_choice(layouts, figures))
    if table:
        harness.print_table(["", "Layout, by expected speed", "Predicted MB", "Measured MB", "Error", "Seconds"], table)
    if llama:
        harness.print_medians(llama, {"Seconds to plan": ("command_seconds", ".0f"), "Peak MB": ("peak_mb", ".0f")})
    percents = [100 * abs(error) for error in errors]
    harness.print_targets(
        ("Largest error, %", max(percents, default=None), "at most", 15),
        ("Median error, %", statistics.median(percents) if percents else None, "at most", 5),
        ("The recommended step over the fastest that fits", max(losses, default=None), "at most", 1.15),
        ("Seconds to plan the Llama", harness.medians(llama, "command_seconds").get(LLAMA), "at most", 90),
        ("Its peak MB", harness.medians(llama, "peak_mb").get(LLAMA), "at most", 2e9 / 2**20),
    )


def _worst_choice(layouts: list[str], figures: harness.Figures) -> float:
    """Over all sizes of device. The plan recommends the first of its layouts that fits."""
    ratios = []
    for limit in (figures[f"{layout}/predicted"] for layout in layouts):
        seconds = [figures[f"{layout}/seconds"] for layout in layouts if figures[f"{layout}/predicted"] <= limit]
        ratios.append(seconds[0] / min(seconds))
    return max(ratios)
