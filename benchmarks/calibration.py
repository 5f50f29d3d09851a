"""How configs/blood_pressure_person.yaml follows people's pressure, against each person's own calibration mean.

The first 60% of each person's windows train, and the rest test. Each round has another seed.
"""

import json
import statistics
import sys
import tempfile
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks import harness

VITALDB, COHORT = "VitalDB case", "Challenge 2015"
DATA = {
    VITALDB: "long-recordings/vitaldb_case.npz",
    "MIMIC-IV segment": "long-recordings/83404654_0013.hea",
    COHORT: "challenge-2015",
}
COHORT_STEPS = 2000
SPLIT = {"val_split": 0, "test_split": 0.4}
TARGETS = {"sbp": 81, "dbp": 85}  # percent of the calibration mean's error on the VitalDB case
COLUMNS = {
    "Model": "MAE",
    "Own calibration mean": "CalibrationBaselineMAE",
    "Last known": "LastKnownBaselineMAE",
    "Trees": "TreesBaselineMAE",
    "% of the calibration mean's": "PercentOfCalibrationBaseline",
    "Within-person correlation": "ChangeCorrelation",
}


def run(options: Namespace) -> None:
    rows, percents = [], {}
    for name, place in DATA.items():
        if not harness.is_selected(name, options):
            continue
        if not (data_dir := options.data_dir / place).exists():
            raise harness.BenchmarkError(f"{data_dir} does not exist. Point --data_dir at the folder that holds it.")
        rounds = []
        for seed in range(options.repeats):
            rounds.append(_fit_and_test(data_dir, seed, options.accelerator, is_cohort=name == COHORT))
            print(f"{name}, seed {seed}:", *_cells(rounds[-1:], COLUMNS), file=sys.stderr, flush=True)
        rows.append([name, rounds[0]["Samples/test"], *_cells(rounds, COLUMNS)])
        if name == COHORT:
            shifted = COLUMNS | {"Model": "ShiftedMAE", "% of the calibration mean's": "ShiftedPercent"}
            rows.append([f"{name}, shifted by --data.calibration", rounds[0]["Samples/test"], *_cells(rounds, shifted)])
        if name == VITALDB:
            percents = {
                t: statistics.mean(r[f"PercentOfCalibrationBaseline/test_{t}"] for r in rounds) for t in TARGETS
            }
    print(
        "Mean absolute error in mmHg, unless a heading says otherwise. SBP / DBP: the seeds' mean, and their range.\n"
    )
    harness.print_table(["Data", "Test windows", *COLUMNS], rows)
    harness.print_targets(
        *((f"{VITALDB}, {t.upper()}, %", percents.get(t), "at most", bound) for t, bound in TARGETS.items())
    )


def _cells(rounds: list[harness.Figures], columns: dict[str, str]) -> list[str]:
    def cell(name: str) -> str:
        values = [figures[name] for figures in rounds]
        spread = f" ({min(values):.2f} to {max(values):.2f})" if max(values) - min(values) >= 0.005 else ""
        return f"{statistics.mean(values):.2f}{spread}"

    return [" / ".join(cell(f"{name}/test_{target}") for target in TARGETS) for name in columns.values()]


def _fit_and_test(data_dir: Path, seed: int, accelerator: str, is_cohort: bool) -> harness.Figures:
    with tempfile.TemporaryDirectory(prefix="calibration-") as root:
        place = ("--trainer.default_root_dir", root, "--trainer.accelerator", accelerator, "--trainer.devices", 1)
        config = ("--config", harness.ROOT / "configs" / "blood_pressure_person.yaml", "--seed_everything", seed)
        data = ("--data.data_dir", data_dir, *(f"--data.{name}={share}" for name, share in SPLIT.items()))
        length = ("--trainer.max_steps", COHORT_STEPS) if is_cohort else ()
        commands = [("fit", *config, *data, *length, *place), ("test", "--ckpt_path", "last", *place)]
        harness.run_once([harness.python("lightning_app", *command) for command in commands])
        folder = Path(root, "blood_pressure_person", "version_0")
        figures = json.loads((folder / "metrics.json").read_text())
        return figures | (_shifted(data_dir, folder, place, figures) if is_cohort else {})


def _shifted(data_dir: Path, folder: Path, place: tuple[object, ...], figures: harness.Figures) -> harness.Figures:
    """The test windows' errors once predict has been given the training windows' pressures as cuff readings."""
    import pandas as pd

    from lightning_app.data import BloodPressureDataModule

    tested = pd.read_csv(folder / "predictions.csv")[["record", "start_s", "sbp_reference", "dbp_reference"]]
    data = BloodPressureDataModule(data_dir, split="time", derivatives=1, **SPLIT)
    with redirect_stdout(sys.stderr):
        train = data.table("train")
    readings = train[["record", "sbp", "dbp"]].assign(time_s=train["start_s"] + data.preparation.window_seconds / 2)
    readings.to_csv(folder / "cuff.csv", index=False)
    predict = ("predict", "--ckpt_path", "last", "--data.calibration", folder / "cuff.csv", *place)
    harness.run_once([harness.python("lightning_app", *predict)])
    table = tested.merge(pd.read_csv(folder / "predictions.csv"), on=["record", "start_s"], validate="1:1")
    shifted = {}
    for target in TARGETS:
        mae = shifted[f"ShiftedMAE/test_{target}"] = (table[target] - table[f"{target}_reference"]).abs().mean()
        shifted[f"ShiftedPercent/test_{target}"] = 100 * mae / figures[f"CalibrationBaselineMAE/test_{target}"]
    return shifted
