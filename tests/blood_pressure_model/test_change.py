"""Judging a model after calibration."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from lightning_app.blood_pressure.change_model import ChangeModel
from lightning_app.blood_pressure.estimates import known_people
from lightning_app.blood_pressure.report import compute_metrics, write_report
from lightning_app.blood_pressure.simulation import simulate_cohort, write_cohort
from lightning_app.blood_pressure.statistics import evaluate, flat_metrics
from lightning_app.blood_pressure.verdict import judge
from lightning_app.data import BloodPressureDataModule
from tests.blood_pressure_model.helpers import evaluated, fitted, table


@pytest.fixture
def people():
    """Twelve people's names, levels and changes, and some noise, for 20 windows each."""
    generator = np.random.default_rng(0)
    level = np.repeat(generator.normal(120, 20, 12), 20)
    return np.repeat(list("abcdefghijkl"), 20), level, generator.normal(0, 5, 240), generator.normal(0, 1, 240)


def calibrated(people, estimate, unidentified=()):
    subjects, level, change, _ = people
    return evaluate(
        table(estimate, level + change, subject=subjects, sbp_calibration_baseline=level), "sbp", unidentified
    )


def test_knowing_who_is_who_is_not_following_their_pressure(people):
    _, level, change, noise = people
    recognises = calibrated(people, level + 3 * noise)
    assert recognises.beats("mean") and np.corrcoef(level + 3 * noise, level + change)[0, 1] > 0.9
    assert judge(recognises).headline.endswith("does not beat its best baseline, each person's own calibration mean.")
    assert recognises.change.interval[0] < 0 < recognises.change.interval[1]
    follows = calibrated(people, level + change + noise)
    assert judge(follows).outcome == "better" and follows.change.interval[0] > 0.9


def test_a_constant_for_each_person_beats_nothing(people):
    subjects, level, change, _ = people
    nearer = level + 0.5 * pd.Series(change).groupby(subjects).transform("mean").to_numpy()
    found = calibrated(people, nearer)
    assert found.model.mae < found.baselines["calibration"].mae
    assert judge(found).outcome == "worse" and "nearly constant for each person" in judge(found).reasons
    assert "ChangeCorrelation/test_sbp" not in flat_metrics(found)


def test_the_correlation_ignores_each_persons_bias(people):
    subjects, level, change, noise = people
    estimate = 1.3 * level + change + 5 * noise
    within = pd.DataFrame({"estimate": estimate, "true": change}).groupby(subjects).transform(lambda x: x - x.mean())
    found = flat_metrics(calibrated(people, estimate))
    assert found["ChangeCorrelation/test_sbp"] == pytest.approx(within.corr().iloc[0, 1])
    assert found["CalibrationBaselineMAE/test_sbp"] == pytest.approx(abs(change).mean())


def test_an_offset_that_turns_falls_into_rises_shows_in_the_slope_and_the_direction():
    true = np.array([-20, -15, -10, -1, 6.0])
    columns = {"subject": "a", "sbp_calibration_baseline": 100.0}
    found = evaluate(table(125 + true, 100 + true, **columns), "sbp")
    metrics = flat_metrics(found)
    assert metrics["ChangeCorrelation/test_sbp"] == pytest.approx(1)
    assert metrics["ChangeSlope/test_sbp"] == pytest.approx(np.linalg.lstsq(true[:, None], 25 + true, rcond=None)[0][0])
    assert metrics["ChangeDirection/test_sbp"] == 25 and "0 of 3 falls and 1 of 1 rises" in judge(found).findings[1]


@pytest.mark.parametrize("inside", [7, 8])
def test_poor_coverage_and_better_trees_are_in_the_headline_of_any_verdict(inside):
    reference = 120.0 + np.arange(12)
    low = np.r_[reference[:10] + np.where(np.arange(10) < inside, -1, 1), np.nan, np.nan]
    rows = table(reference + 30, reference, sbp_low=low, sbp_high=low + 60, sbp_trees_baseline=reference)
    headline = judge(evaluate(rows, "sbp")).headline
    assert "does not beat" in headline and "Trees on pulse shape have a lower error" in headline
    assert headline.endswith("intervals hold only 70% of the references.") == (inside == 7)
    assert "the 16.7% of the estimates that have none" in judge(evaluate(rows, "sbp")).findings[-1]
    assert flat_metrics(evaluate(rows, "sbp"))["WithInterval/test_sbp"] == pytest.approx(100 * 10 / 12)


def test_records_without_ids_are_not_twelve_people(people):
    subjects, level, change, noise = people
    found = calibrated(people, level + change + noise, unidentified=set(subjects))
    assert "may be chance" in judge(found).headline
    assert found.model.interval is found.change.interval is found.model.iso_criterion_2 is None
    assert not calibrated(people, level + change + noise, unidentified=set("defghijkl")).beats("calibration")
    assert calibrated(people, level + change + noise, unidentified=set("efghijkl")).beats("calibration")


def test_errors_by_size_of_change_and_by_time():
    columns = {"subject": "a", "sbp_calibration_baseline": 100.0, "since_calibration_s": [0, 59, 4000, np.nan]}
    found = evaluate(table([90, 103, 110, 120], [70, 101, 96, 125], mean=100.0, **columns), "sbp")
    assert found.best_baseline == "calibration"
    assert [(row.label, row.windows, row.mae, row.baseline_mae["calibration"]) for row in found.change.by_size] == [
        ("Fall of 30 or more", 1, 20, 30),
        ("Within 5", 2, 8, 2.5),
        ("Rise of 15 to 30", 1, 5, 25),
    ]
    assert [(row.label, row.mae) for row in found.change.by_time] == [
        ("below 1 min", 11),
        ("1 h to 2 h", 14),
        ("unknown", 5),
    ]


@pytest.fixture
def cohort(tmp_path):
    recordings = simulate_cohort(6, seconds=70)
    return write_cohort(tmp_path / "data", [replace(each, subject=f"<i>${n}^$") for n, each in enumerate(recordings)])


@pytest.mark.slow
def test_a_split_by_time_reports_on_change(cohort, tmp_path):
    data = BloodPressureDataModule(cohort, split="time")
    results = evaluated(fitted(tmp_path, data), data)
    means = data.table("train").groupby("subject")["dbp"].mean()
    np.testing.assert_allclose(results.table["dbp_calibration_baseline"], means[results.table["subject"]], rtol=1e-6)
    assert results.table["since_calibration_s"].tolist() == [14, 21] * 6  # Two windows validate.

    assert "within-person correlation" in write_report(results, tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("Time course of &lt;i&gt;$") == 3 and "<i>" not in page
    assert page.count("errors by size of change") == page.count("errors by time since calibration") == 2
    assert -1 <= json.loads((tmp_path / "metrics.json").read_text())["ChangeCorrelation/test_dbp"] <= 1


def test_files_without_ids_are_counted_as_records(cohort, tmp_path):
    (cohort / "subjects.csv").unlink()
    data = BloodPressureDataModule(cohort, split="time")
    results = evaluated(fitted(tmp_path, data), data)
    metrics = compute_metrics(results)
    assert metrics["Records/test"] == 6 and not {"Subjects/test", "MAELow/test_sbp"} & set(metrics)
    assert "Subjects" not in results.cohort["Test"] and any("counts them as one" in note for note in results.notes)


def test_later_recordings_are_judged_against_the_checkpoints_calibration(cohort, tmp_path):
    data = BloodPressureDataModule(cohort, split="time")
    checkpoint, later = fitted(tmp_path, data), simulate_cohort(2, seconds=21, seed=1)
    later[0].subject = "<i>$3^$"
    results = evaluated(
        checkpoint, BloodPressureDataModule(write_cohort(tmp_path / "later", later), split="time", test_split=1)
    )
    train = data.table("train")
    expected = [train.query("subject == '<i>$3^$'")["sbp"].mean()] * 3 + [train["sbp"].mean()] * 3
    np.testing.assert_allclose(results.table["sbp_calibration_baseline"], expected, rtol=1e-6)
    assert sum(row.windows for row in evaluate(results.table, "sbp").change.by_size) == 3
    assert "Report:" in write_report(results, tmp_path)


@pytest.mark.parametrize(("same_ids", "expected"), [(True, ["new"]), (False, [])])
def test_an_equal_id_from_another_study_gets_nobodys_calibration(same_ids, expected):
    person = SimpleNamespace(identified=True, last=1, end=None)
    change = ChangeModel.__new__(ChangeModel)
    vars(change)["people"] = {"1": person}
    windows = pd.DataFrame({"record": ["new"], "digest": [2], "start_s": [0.0]})
    records = pd.DataFrame({"record": ["new"], "subject": ["1"], "started": [None]})
    assert list(known_people(change, windows, records, 10.0, same_ids)) == expected
