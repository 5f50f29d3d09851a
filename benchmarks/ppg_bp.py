"""Cross-validated error of configs/ppg_bp.yaml on the PPG-BP database, with another seed in each round."""

import json
import statistics
import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks import harness

TARGETS = {"sbp": (83, 79.8), "dbp": (92, 90.8)}  # percent of the mean's error: the bound, and the best published


def run(options: Namespace) -> None:
    data_dir = options.data_dir / "ppg-bp"
    if not data_dir.is_dir():
        raise harness.BenchmarkError(f"{data_dir} does not exist. Point --data_dir at the folder that holds it.")
    rounds = [_crossval(data_dir, seed, options.accelerator) for seed in range(options.repeats)]
    mean = {name: statistics.mean(figures[name] for figures in rounds) for name in rounds[0]}
    columns = {
        "Model": "MAE",
        "Training mean": "MeanBaselineMAE",
        "Demographics": "DemographicsBaselineMAE",
        "% of the mean's": "PercentOfMeanBaseline",
    }

    def row(label: object, figures: harness.Figures) -> list[object]:
        pairs = (" / ".join(f"{figures[f'{name}/test_{t}']:.2f}" for t in TARGETS) for name in columns.values())
        return [label, *pairs, f"{figures['command_seconds']:.0f}"]

    print("Mean absolute error, SBP / DBP, in mmHg.\n")
    harness.print_table(["Seed", *columns, "Seconds"], [*(row(*pair) for pair in enumerate(rounds)), row("Mean", mean)])
    harness.print_targets(
        *(
            (f"{target.upper()}, % of the mean's error", mean[f"PercentOfMeanBaseline/test_{target}"], "at most", bound)
            for target, bounds in TARGETS.items()
            for bound in bounds
        ),
        ("Slowest seed, s", max(figures["command_seconds"] for figures in rounds), "at most", 300),
    )


def _crossval(data_dir: Path, seed: int, accelerator: str) -> harness.Figures:
    with tempfile.TemporaryDirectory(prefix="ppg-bp-") as root:
        job = ("--config", harness.ROOT / "configs" / "ppg_bp.yaml", "--data.data_dir", data_dir)
        run = ("--seed_everything", seed, "--trainer.default_root_dir", root, "--trainer.accelerator", accelerator)
        figures = harness.run_once([harness.python("lightning_app", "crossval", *job, *run)])
        return figures | json.loads(Path(root, "ppg_bp", "version_0", "metrics.json").read_text())
