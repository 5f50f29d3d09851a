"""What the report says of the shipped blood-pressure recipes on real data, and on shuffled labels."""

import json
import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks import harness

REPEATS = 1
JOBS = {  # the data's folder, the config, and further options
    "Challenge 2015": ("challenge-2015", "blood_pressure", ()),
    "UCI, 30 records": ("uci-cuffless", "blood_pressure", ()),
    "PPG-BP": ("ppg-bp", "ppg_bp", ()),
    "PPG-BP, labels shuffled": ("ppg-bp", "ppg_bp", ("--data.shuffle_labels", "true")),
}


def run(options: Namespace) -> None:
    import pandas as pd

    from lightning_app.blood_pressure.statistics import evaluate_both
    from lightning_app.blood_pressure.verdict import judge

    rows = []
    for name, (folder, config, more) in JOBS.items():
        if not harness.is_selected(name, options):
            continue
        with tempfile.TemporaryDirectory(prefix="verdicts-") as root:
            place = ("--trainer.default_root_dir", root, "--trainer.accelerator", options.accelerator)
            data = ("--data.data_dir", options.data_dir / folder, *more)
            job = ("--config", harness.ROOT / "configs" / f"{config}.yaml", *data, *place)
            fit_and_test = [("fit", *job), ("test", "--ckpt_path", "last", *place)]
            commands = [("crossval", *job)] if config == "ppg_bp" else fit_and_test
            harness.run_once([harness.python("lightning_app", *command) for command in commands])
            table = pd.read_csv(Path(root, config, "version_0", "predictions.csv"))
            has_ids = "Subjects/test" in json.loads(Path(root, config, "version_0", "metrics.json").read_text())
        for result in evaluate_both(table, unidentified=() if has_ids else set(table["subject"])):
            errors = (f"{accuracy.mae:.2f}" for accuracy in (result.model, result.baselines["mean"]))
            rows.append((name, len(table), *errors, judge(result).headline))
    harness.print_table(["Data", "Test windows", "Model's error", "The mean's error", "Verdict"], rows)
