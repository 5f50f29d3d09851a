"""External cohorts, intervals, subgroups and the comparisons with trees and demographics."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.ensemble import ExtraTreesRegressor

from lightning_app.blood_pressure import prepare_signal, pulse_shape
from lightning_app.blood_pressure.held_out import NO_INTERVALS, HeldOut, with_demographics
from lightning_app.blood_pressure.report import compute_metrics, write_report
from lightning_app.blood_pressure.results import Results, pool
from lightning_app.blood_pressure.simulation import simulate_cohort, simulate_recording, write_cohort
from lightning_app.blood_pressure.statistics import evaluate
from lightning_app.blood_pressure.subgroups import summarise
from lightning_app.blood_pressure.verdict import judge
from lightning_app.data import BloodPressureDataModule
from lightning_app.errors import UserError
from lightning_app.tasks import BloodPressureRegressor
from tests.blood_pressure_model.helpers import evaluated, fitted, small_model, table, trainer

RELEASED = Path(__file__).with_name("released")

# Intervals


def test_intervals_hold_nine_in_ten_new_subjects_however_many_windows_each_has():
    generator, held = np.random.default_rng(0), []
    for _ in range(200):
        errors = generator.normal(0, 10, 19)
        subjects = np.repeat(range(19), np.where(abs(errors) < 5, 30, 1))
        found = HeldOut.measure(table(120 + errors[subjects], 120.0), subjects, "subjects")
        held.append(np.mean(abs(generator.normal(0, 10, 500)) <= found.half_widths[0]))
        assert found.half_widths == pytest.approx(np.sort(abs(errors))[17] * np.array([1, 0.5])) and not found.doubts
    assert np.mean(held) == pytest.approx(0.9, abs=0.015)


def test_a_folds_intervals_come_from_the_other_folds():
    errors = {"a": np.arange(1, 10), "b": np.arange(1, 10) * 3}
    folds = [Results(table(120 + each, 120.0, subject=[f"{name}{n}" for n in each])) for name, each in errors.items()]
    pooled = pool(folds)
    assert (pooled.table["sbp_high"] - pooled.table["sbp"]).tolist() == [27] * 9 + [9] * 9
    assert compute_metrics(pooled)["IntervalCoverage/test_sbp"] == pytest.approx(100 * 12 / 18)


def test_each_checkpoint_holds_the_validation_errors_of_its_own_weights(tmp_path):
    data = BloodPressureDataModule(simulated=5, batch_size=16)
    keeper = ModelCheckpoint(tmp_path, save_top_k=-1)
    trainer(tmp_path, max_epochs=2, enable_checkpointing=True, callbacks=[keeper]).fit(small_model(), data)
    inputs, sbp, _ = map(torch.cat, zip(*data.val_dataloader(), strict=True))
    first, second = map(BloodPressureRegressor.load_from_checkpoint, sorted(tmp_path.glob("*.ckpt")))
    for model in (first, second):
        held_out = model.provenance.held_out
        assert held_out.half_widths[0] == pytest.approx((model(inputs)[0] - sbp).abs().max().item(), abs=1e-4)
        assert len(held_out.doubts) == 1 and "only 1 validation subject" in held_out.doubts[0]
    assert first.provenance.held_out != second.provenance.held_out


def test_intervals_that_are_old_or_missing_are_announced(tmp_path):
    data = BloodPressureDataModule(simulated=5)
    results = evaluated(fitted(tmp_path, data, max_epochs=3, check_val_every_n_epoch=2), data)
    assert "trained further" in results.interval_doubts[-1]
    data = BloodPressureDataModule(simulated=5, val_split=0)
    tuned = BloodPressureRegressor(small_model().model, pretrained=str(tmp_path / "model.ckpt"))
    results = evaluated(fitted(tmp_path, data, tuned), data)
    assert "sbp_low" not in results.table and results.interval_doubts == [NO_INTERVALS]


def test_a_released_checkpoint_gives_the_same_figures_and_says_that_it_has_no_intervals(tmp_path, capsys):
    expected = json.loads((RELEASED / "expected.json").read_text())
    results = evaluated(RELEASED / "model.ckpt", BloodPressureDataModule(simulated=5))
    metrics = compute_metrics(results)
    assert {name: metrics[name] for name in expected["metrics"]} == pytest.approx(expected["metrics"], abs=1e-3)
    assert NO_INTERVALS in write_report(results, tmp_path) and "TreesBaselineMAE/test_sbp" in metrics
    model = BloodPressureRegressor.load_from_checkpoint(RELEASED / "model.ckpt")
    found = model.predict_signal(simulate_recording(9, seconds=21).ppg, 125)
    np.testing.assert_allclose(found[["sbp", "dbp"]], expected["predicted"], atol=1e-3)
    assert "sbp_low" not in found and NO_INTERVALS in capsys.readouterr().out


# Comparisons and subgroups


def test_the_stored_trees_are_scikit_learns_and_read_the_pulse():
    data = BloodPressureDataModule(simulated=30, test_split=0.3)
    pressures, references = (data.table(part)[["sbp", "dbp"]].to_numpy(float) for part in ("train", "test"))
    x, new = (pulse_shape.features(data.waves(part, slice(None)), 125) for part in ("train", "test"))
    found = pulse_shape.predict_trees(pulse_shape.fit_trees(x, pressures), new)
    forest = ExtraTreesRegressor(60, max_leaf_nodes=64, min_samples_leaf=5, max_features=0.5, random_state=0)
    np.testing.assert_allclose(found, forest.fit(x, pressures).predict(new), atol=0.05)
    assert abs(found - references).mean() < 0.7 * abs(pressures.mean(axis=0) - references).mean()


def test_the_first_feature_is_the_period():
    wave = prepare_signal(np.sin(2 * np.pi * np.arange(2000) / 100), 125, check_pulse=False)[0][:, 0]
    assert pulse_shape.features(wave, 125)[:, 0] == pytest.approx(0.8)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.lists(st.floats(-1e4, 1e4), min_size=8, max_size=200), st.sampled_from([10, 30, 125, 1000]))
def test_any_waveform_has_finite_features(samples, rate):
    assert np.isfinite(pulse_shape.features(np.array([samples], dtype=np.float32), rate)).all()


def test_a_model_that_only_reads_age_adds_nothing_to_demographics():
    age, other, noise = np.random.default_rng(0).normal(0, 10, (3, 400))

    def lead(estimate):
        rows = table(120 + estimate, 120 + age + other + noise, subject=range(400), sbp_demographics_baseline=120 + age)
        held_out = HeldOut.measure(rows[:200], np.arange(200), "subjects")
        return evaluate(rows[200:].assign(**with_demographics(rows[200:], held_out)), "sbp").combined_lead

    assert lead(age + np.roll(noise, 1) / 2)[0] < 0 < lead(other)[0]


def test_the_verdict_does_not_hide_better_trees():
    reference, noise = np.random.default_rng(0).normal([120, 0], [20, 1], (40, 2)).T
    rows = table(reference + 3 * noise, reference, subject=range(40), sbp_trees_baseline=reference + noise)
    assert judge(evaluate(rows, "sbp")).headline.endswith("Trees on pulse shape have a lower error than the model.")


def test_subgroups_by_hand():
    people = {"subject": list("aabc"), "age": [30, 30, 60, np.nan], "sex": [0, 0, 1, 1]}
    rows = table([101, 103, 130, 150], [100, 100, 140, 120], **people)
    assert [(row.label, row.subjects, row.mean_error, row.mae) for row in evaluate(rows, "sbp").subgroups] == [
        ("Age below 40", 1, 2, 2),
        ("Age 60 to 75", 1, -10, 10),
        ("Age unknown", 1, 30, 30),
        ("Female", 1, 2, 2),
        ("Male", 2, 10, 20),
    ]
    assert summarise(pd.DataFrame(people).assign(sbp=[90, 110, 120, 140], dbp=70), {"c"}) == {
        "Subjects": "2",
        "Records without a subject ID": "1",
        "Windows": "4",
        "Age (years)": "45.0 ± 21.2, known for 2",
        "Female": "1 (33%)",
        "SBP (mmHg)": "120.0 ± 20.0",
        "DBP (mmHg)": "70.0 ± 0.0",
    }


# Other cohorts


def write_bare(folder, recordings, channel):
    """Files without a time column or a pressure wave, and the path of their label table."""
    folder.mkdir()
    for number, recording in enumerate(recordings):
        pd.DataFrame({channel: recording.ppg, "other": 0}).to_csv(folder / f"{number}.csv", index=False)
    rows = [
        {"subject": n, "sbp": each.abp.max(), "dbp": each.abp.min(), **each.person} for n, each in enumerate(recordings)
    ]
    pd.DataFrame(rows).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The options of a training run, its checkpoint and its training windows."""
    home = tmp_path_factory.mktemp("studies")
    labels = write_bare(home / "data", simulate_cohort(6, seconds=16, rate=50), "green")
    options = {"data_dir": home / "data", "labels": labels, "rate": 50, "ppg_channel": "green", "folds": 3}
    data = BloodPressureDataModule(window_seconds=5, cache_dir=home / "cache", **options)
    return options, fitted(home, data), data.table("train")


def test_a_whole_cohort_is_tested_with_the_checkpoints_preparation_and_baselines(trained, tmp_path):
    options, checkpoint, train = trained
    people = [
        replace(each, subject=f"new{n}") for n, each in enumerate(simulate_cohort(3, seconds=16, rate=200, seed=1))
    ]
    new = options | {"data_dir": write_cohort(tmp_path / "new", people), "test_split": 1}
    results = evaluated(checkpoint, BloodPressureDataModule(**new))
    rows, model = results.table, BloodPressureRegressor.load_from_checkpoint(checkpoint)
    expected = pd.concat([model.predict_signal(each.ppg, 200) for each in people])
    np.testing.assert_allclose(rows[["start_s", "sbp", "sbp_low"]], expected[["start_s", "sbp", "sbp_low"]], atol=1e-2)
    np.testing.assert_allclose(rows["sbp_mean_baseline"], train["sbp"].mean(), rtol=1e-6)
    assert rows["sbp_trees_baseline"].between(train["sbp"].min(), train["sbp"].max()).all()
    assert rows["sbp_demographics_baseline"].nunique() == 3 and results.warnings == []
    assert [column["Windows"] for column in results.cohort.values()] == [str(len(train)), "9"]


def test_another_cohort_has_its_own_labels_and_is_told_of_the_rate_that_it_inherits(trained, tmp_path):
    options, checkpoint, _ = trained
    labels = write_bare(tmp_path / "new", simulate_cohort(2, seconds=16, rate=50, seed=1), "green")
    results = evaluated(checkpoint, BloodPressureDataModule(**options | {"data_dir": labels.parent, "test_split": 1}))
    np.testing.assert_allclose(results.table["sbp_reference"].unique(), pd.read_csv(labels)["sbp"], rtol=1e-6)
    assert any("as for the training files: --data.rate 50" in note for note in results.notes)


def test_testing_all_of_the_training_data_leaves_out_what_was_used_and_training_on_none_is_refused(trained, tmp_path):
    options, checkpoint, _ = trained
    tested = evaluated(checkpoint, BloodPressureDataModule(**options, test_split=1)).table
    assert set(tested["subject"]) == set(BloodPressureDataModule(**options).table("test")["subject"])
    with pytest.raises(UserError, match="nothing to train on"):
        fitted(tmp_path, BloodPressureDataModule(**options, test_split=1))


def test_test_dir_has_a_rate_and_a_channel_of_its_own(trained, tmp_path):
    people = simulate_cohort(1, seconds=16, rate=200, seed=1)
    write_bare(tmp_path / "new", people, "infrared")
    options = trained[0] | {"folds": None, "labels": None, "test_dir": tmp_path / "new"}
    with pytest.raises(UserError, match=r"--data\.test_channel"):
        BloodPressureDataModule(**options).setup()
    inputs, *_ = next(
        iter(BloodPressureDataModule(**options, test_rate=200, test_channel="infrared").test_dataloader())
    )
    np.testing.assert_allclose(inputs, prepare_signal(people[0].ppg, 200)[0], atol=1e-4)


# What the test data must not share with the fit


def test_validation_subjects_are_not_tested_or_under_another_data_module_are_warned_of(tmp_path):
    class Unaware(BloodPressureDataModule):
        def test_dataloader(self):
            return self._evaluation_loader("test", "")

    checkpoint = fitted(tmp_path, BloodPressureDataModule(simulated=5))
    own, wider = (evaluated(checkpoint, BloodPressureDataModule(simulated=5, test_split=share)) for share in (0.2, 0.4))
    pd.testing.assert_frame_equal(own.table, wider.table)
    assert not any("validation" in each for each in own.warnings + wider.warnings)
    results = evaluated(checkpoint, Unaware(simulated=5, test_split=0.4))
    assert "were in this model's validation data" in results.warnings[-1]
    assert "Training, from the checkpoint" in results.cohort and "Training" not in results.cohort


def write_visit(folder, seed, day):
    """One subject's dated recording, with four cuff readings."""
    folder.mkdir()
    ppg = simulate_recording(seed, seconds=280, rate=25).ppg
    pd.DataFrame({"time_s": 1.7e9 + 86400 * day + np.arange(len(ppg)) / 25, "ppg": ppg}).to_csv(
        folder / "1.csv", index=False
    )
    readings = {"subject": 1, "time_s": [35, 105, 175, 245], "sbp": np.arange(110, 150, 10) + seed, "dbp": 70}
    pd.DataFrame(readings).to_csv(folder / "labels.csv", index=False)
    return folder


def test_calibration_counts_readings_and_minds_whose_and_when_the_test_data_are(tmp_path):
    options = {"data_dir": write_visit(tmp_path / "a", 0, day=1), "test_dir": write_visit(tmp_path / "b", 1, day=0)}
    data = BloodPressureDataModule(split="time", **options)
    checkpoint = fitted(tmp_path, data)
    results = evaluated(checkpoint, data)
    assert (
        results.table["sbp_low"].isna().all()
        and "40 of the 40 estimates have no interval" in results.interval_doubts[0]
    )
    assert "recorded before their person's last training window" in results.warnings[0]
    assert "Training" in results.cohort and "sbp_calibration_baseline" in results.table
    strangers = evaluated(checkpoint, BloodPressureDataModule(split="time", same_subject_ids=False, **options))
    assert not {"sbp_calibration_baseline", "sbp_last_known_baseline"} & set(strangers.table)
