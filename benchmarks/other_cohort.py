"""What a model of configs/ppg_bp.yaml, trained on PPG-BP, is worth on other cohorts. Each round has another seed."""

import statistics
import tempfile
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

from benchmarks import harness

COHORTS = {"Challenge 2015": "challenge-2015", "UCI, 30 records": "uci-cuffless"}
TARGETS = ("sbp", "dbp")


def run(options: Namespace) -> None:
    import pandas as pd

    for folder in ("ppg-bp", *COHORTS.values()):
        if not (options.data_dir / folder).is_dir():
            raise harness.BenchmarkError(f"{options.data_dir} has no {folder}. Point --data_dir at where it lies.")
    figures: dict[str, dict[str, list[list[float]]]] = {name: defaultdict(list) for name in COHORTS}
    windows = {}
    for seed in range(options.repeats):
        with tempfile.TemporaryDirectory(prefix="other-cohort-") as root:
            place = ("--trainer.default_root_dir", root, "--trainer.accelerator", options.accelerator)
            job = ("--config", harness.ROOT / "configs" / "ppg_bp.yaml", "--data.data_dir", options.data_dir / "ppg-bp")
            harness.run_once([harness.python("lightning_app", "fit", *job, "--seed_everything", seed, *place)])
            for name, folder in COHORTS.items():
                data = ("--data.data_dir", options.data_dir / folder, "--data.test_split", 1)
                harness.run_once([harness.python("lightning_app", "test", "--ckpt_path", "last", *data, *place)])
                table = pd.read_csv(Path(root, "ppg_bp", "version_0", "predictions.csv"))
                windows[name], found = len(table), defaultdict(list)
                for target in TARGETS:
                    true = table[f"{target}_reference"]
                    guesses = (table[target], table[f"{target}_mean_baseline"], true.mean())
                    model, mean, own = ((guess - true).abs().mean() for guess in guesses)
                    found["Model"].append(model)
                    found["% of the training mean's"].append(100 * model / mean)
                    found["% of the cohort's own mean's"].append(100 * model / own)
                    found["Coverage, %"].append(
                        100 * true.between(table[f"{target}_low"], table[f"{target}_high"]).mean()
                    )
                for column, pair in found.items():
                    figures[name][column].append(pair)

    def cell(rounds: list[list[float]]) -> str:
        targets = zip(*rounds, strict=True)
        return " / ".join(f"{statistics.mean(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in targets)

    print("Mean absolute error in mmHg, unless a heading says otherwise. SBP / DBP: the seeds' mean and range.\n")
    rows = ([name, windows[name], *map(cell, columns.values())] for name, columns in figures.items())
    harness.print_table(["Tested on", "Windows", *found], rows)
