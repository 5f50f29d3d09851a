"""Cross-validated error of configs/ppg_bp.yaml on the PPG-BP database, with another seed in each round."""

import json
import statistics
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks import harness

REPEATS = 10
TARGETS = {"sbp": (79, 79.8), "dbp": (90, 90.8)}  # percent of the mean's error: the aim, and the best published
COLUMNS = {
    "Model": "MAE",
    "% of the mean's": "PercentOfMeanBaseline",
    "Training mean": "MeanBaselineMAE",
    "Demographics": "DemographicsBaselineMAE",
    "Trees": "TreesBaselineMAE",
    "Model and demographics": "WithDemographicsMAE",
    "Beats demographics": "BeatsBestBaseline",
    "Coverage, %": "IntervalCoverage",
    "Interval's width": "IntervalWidth",
}


def run(options: Namespace) -> None:
    data_dir = options.data_dir / "ppg-bp"
    if not data_dir.is_dir():
        raise harness.BenchmarkError(f"{data_dir} does not exist. Point --data_dir at the folder that holds it.")

    def row(label: object, figures: harness.Figures) -> list[object]:
        pairs = (" / ".join(f"{figures[f'{name}/test_{t}']:.2f}" for t in TARGETS) for name in COLUMNS.values())
        return [label, *pairs, f"{figures['command_seconds']:.0f}"]

    rounds = []
    for seed in range(options.repeats):
        rounds.append(_crossval(data_dir, seed, options.accelerator))
        print("seed", *row(seed, rounds[-1]), sep=", ", file=sys.stderr, flush=True)
    summaries = {
        label: {name: summary(figures[name] for figures in rounds) for name in rounds[0]}
        for label, summary in (("Mean", statistics.mean), ("Lowest", min), ("Highest", max))
    }
    print("Mean absolute error in mmHg, unless a heading says otherwise. SBP / DBP.\n")
    harness.print_table(
        ["Seed", *COLUMNS, "Seconds"], [row(*pair) for pair in (*enumerate(rounds), *summaries.items())]
    )
    mean, lowest, highest = summaries.values()
    harness.print_targets(
        *(
            (f"{target.upper()}, % of the mean's error", mean[f"PercentOfMeanBaseline/test_{target}"], "at most", bound)
            for target, bounds in TARGETS.items()
            for bound in bounds
        ),
        ("Lowest coverage, %", min(lowest[f"IntervalCoverage/test_{t}"] for t in TARGETS), "at least", 85),
        ("Highest coverage, %", max(highest[f"IntervalCoverage/test_{t}"] for t in TARGETS), "at most", 95),
        ("Slowest seed, s", highest["command_seconds"], "at most", 300),
    )


def _crossval(data_dir: Path, seed: int, accelerator: str) -> harness.Figures:
    with tempfile.TemporaryDirectory(prefix="ppg-bp-") as root:
        job = ("--config", harness.ROOT / "configs" / "ppg_bp.yaml", "--data.data_dir", data_dir)
        run = ("--seed_everything", seed, "--trainer.default_root_dir", root, "--trainer.accelerator", accelerator)
        figures = harness.run_once([harness.python("lightning_app", "crossval", *job, *run)])
        return figures | json.loads(Path(root, "ppg_bp", "version_0", "metrics.json").read_text())
