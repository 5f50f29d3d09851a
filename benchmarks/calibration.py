"""How configs/blood_pressure_person.yaml, as shipped, follows people's pressure after calibration.

Each round has another seed. Its model is tested against each person's own calibration mean, and then predicts from a
few cuff readings, for which the reference pressures of single windows stand in.
"""

import json
import statistics
import sys
import tempfile
from argparse import Namespace
from collections import defaultdict
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any

from benchmarks import harness

VITALDB = "VitalDB case"
DATA = {
    VITALDB: "long-recordings/vitaldb_case.npz",
    "MIMIC-IV segment": "long-recordings/83404654_0013.hea",
    "Challenge 2015": "challenge-2015",
}
TARGETS = {
    "sbp": 85,
    "dbp": 90,
}  # percent of the calibration mean's error on the VitalDB case. RemoteParameter it is 100.
PERCENT, COVERAGE = "PercentOfCalibrationBaseline", "IntervalCoverage"
COLUMNS = {
    "Model": "MAE",
    "Own calibration mean": "CalibrationBaselineMAE",
    "Last known": "LastKnownBaselineMAE",
    "Trees": "TreesBaselineMAE",
    "% of the calibration mean's": PERCENT,
    "Slope": "ChangeSlope",
    "Direction right, %": "ChangeDirection",
    "With an interval, %": "WithInterval",
    "Coverage, %": COVERAGE,
    "Interval's width": "IntervalWidth",
}
CUFF_COLUMNS = {
    "Model": "MAE",
    "Keeping the last reading": "Kept",
    "% of that": PERCENT,
    "With an interval, %": "WithInterval",
    "Coverage, %": COVERAGE,
}


def run(options: Namespace) -> None:
    places = {name: options.data_dir / place for name, place in DATA.items()}
    if missing := [place for place in places.values() if not place.exists()]:
        raise harness.BenchmarkError(f"{missing[0]} does not exist. Point --data_dir at the folder that holds it.")
    tests, cuffs = defaultdict(list), defaultdict(list)
    for name in (name for name in DATA if harness.is_selected(name, options)):
        for seed in range(options.repeats):
            figures, model, tested = _fit_and_test(places[name], seed, options.accelerator)
            tests[name].append(figures)
            print(f"{name}, seed {seed}:", *_cells([figures], COLUMNS), file=sys.stderr, flush=True)
            for readings in (1, 3):
                cuffs[name, "Its test windows", readings].append(_with_cuff(model, places[name], tested, readings))
            for other in (other for other in DATA if other != name):
                cuffs[name, other, 1].append(_with_cuff(model, places[other], _references(places[other]), 1))
    print("Mean absolute error in mmHg, unless a heading says otherwise. SBP / DBP: the seeds' mean and range.\n")
    rows = ([name, rounds[0]["Samples/test"], *_cells(rounds, COLUMNS)] for name, rounds in tests.items())
    harness.print_table(["Data", "Test windows", *COLUMNS], rows)
    rows = ([*key, *_cells(rounds, CUFF_COLUMNS)] for key, rounds in cuffs.items())
    harness.print_table(["Trained on", "Predicting", "Readings a record", *CUFF_COLUMNS], rows)
    harness.print_targets(
        *(
            (f"{name}, {target.upper()}, {what}", statistics.mean(r[f"{key}/test_{target}"] for r in rounds), *goal)
            for name, rounds in tests.items()
            for target, bound in TARGETS.items()
            for what, key, goal in (
                ("% of the calibration mean's", PERCENT, ("at most", bound if name == VITALDB else 100)),
                ("coverage", COVERAGE, ("at least", 80)),
            )
        )
    )


def _cells(rounds: list[harness.Figures], columns: dict[str, str]) -> list[str]:
    def cell(name: str) -> str:
        if not (values := [figures[name] for figures in rounds if name in figures]):
            return "-"
        spread = f" ({min(values):.2f} to {max(values):.2f})" if max(values) - min(values) >= 0.005 else ""
        return f"{statistics.mean(values):.2f}{spread}"

    return [" / ".join(cell(f"{name}/test_{target}") for target in TARGETS) for name in columns.values()]


def _fit_and_test(data_dir: Path, seed: int, accelerator: str) -> tuple[harness.Figures, Any, Any]:
    """The test's figures, the model, and the test windows with their reference pressures."""
    import pandas as pd

    from lightning_app.tasks import BloodPressureRegressor

    with tempfile.TemporaryDirectory(prefix="calibration-") as root:
        place = ("--trainer.default_root_dir", root, "--trainer.accelerator", accelerator)
        config = ("--config", harness.ROOT / "configs" / "blood_pressure_person.yaml", "--seed_everything", seed)
        commands = [("fit", *config, "--data.data_dir", data_dir, *place), ("test", "--ckpt_path", "last", *place)]
        harness.run_once([harness.python("lightning_app", *command) for command in commands])
        folder = Path(root, "blood_pressure_person", "version_0")
        model = BloodPressureRegressor.load_from_checkpoint(folder / "checkpoints" / "last.ckpt")
        tested = pd.read_csv(folder / "predictions.csv")[["record", "start_s", "sbp_reference", "dbp_reference"]]
        return json.loads((folder / "metrics.json").read_text()), model, tested


@cache
def _recordings(data_dir: Path) -> dict[str, Any]:
    from lightning_app.blood_pressure import read_recordings

    return {recording.name: recording for recording in read_recordings(data_dir)}


@cache
def _references(data_dir: Path) -> Any:
    from lightning_app.data import BloodPressureDataModule

    with redirect_stdout(StringIO()):
        table = BloodPressureDataModule(data_dir, test_split=1, derivatives=1).table("test")
    return table[["record", "start_s", *TARGETS]].rename(columns={target: f"{target}_reference" for target in TARGETS})


def _with_cuff(model: Any, data_dir: Path, windows: Any, readings: int) -> harness.Figures:
    """The errors on ``windows``, of which each record's first and evenly spread others serve as the readings."""
    import pandas as pd

    tables, references = [], [f"{target}_reference" for target in TARGETS]
    for name, own in windows.groupby("record"):
        read = own.index.isin(own.index[[len(own) * number // readings for number in range(readings)]])
        cuff = own[read].assign(middle=own["start_s"] + 3.5)[[*references, "middle"]].to_numpy().tolist()
        recording = _recordings(data_dir)[name]
        with redirect_stdout(StringIO()):
            estimates = model.predict_signal(recording.ppg, recording.rate, calibration=cuff)
        kept = own[references][read].reindex(own.index).ffill().add_prefix("kept_")
        tables.append(own.join(kept)[~read].merge(estimates, on="start_s", validate="1:1"))
    table, figures = pd.concat(tables), {}
    for target in TARGETS:
        true, bounded = table[f"{target}_reference"], table[f"{target}_low"].notna()
        error, kept = ((table[column] - true).abs().mean() for column in (target, f"kept_{target}_reference"))
        found = {"MAE": error, "Kept": kept, PERCENT: 100 * error / kept, "WithInterval": 100 * bounded.mean()}
        if bounded.any():
            found[COVERAGE] = 100 * true.between(table[f"{target}_low"], table[f"{target}_high"]).sum() / bounded.sum()
        figures |= {f"{name}/test_{target}": float(value) for name, value in found.items()}
    return figures
