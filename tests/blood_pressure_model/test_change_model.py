"""Following a person: the model of change, its factor and its intervals."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

from lightning_app.blood_pressure import Preparation, backtest, estimate_pressures, prepare_signal
from lightning_app.blood_pressure.change_model import Rule, running_mean, smooth
from lightning_app.blood_pressure.held_out import HeldOut
from lightning_app.blood_pressure.provenance import Provenance
from lightning_app.blood_pressure.simulation import simulate_recording, write_cohort
from lightning_app.checkpoints.reading import KEY, read_checkpoint
from lightning_app.data import BloodPressureDataModule
from lightning_app.tasks import BloodPressureRegressor
from lightning_app.tasks.blood_pressure_export import stored_metadata
from tests.blood_pressure_data.files import steady_pulse
from tests.blood_pressure_model.helpers import evaluated, fitted, small_model, trainer

PRESSURES = ["sbp", "dbp"]
ESTIMATES = [*PRESSURES, "sbp_low", "dbp_high"]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 40)), min_size=1), st.integers(0, 9), st.integers(0, 9))
def test_a_running_mean_stays_within_its_group_and_its_reach(rows, before, after):
    (groups, times), values = zip(*rows, strict=True), np.sqrt(np.arange(len(rows)))[:, None]
    expected = [np.mean(values[[g == group and -before <= t - time <= after for g, t in rows]]) for group, time in rows]
    np.testing.assert_allclose(running_mean(values, groups, times, before, after)[:, 0], expected, atol=1e-9)


def test_a_rule_by_hand():
    rule = Rule(0.25, [10, 100], [[0, 1], [0.5, 1]], [[2, 1], [6, 3]])
    scores, origin = np.tile([14, 8, 30, 4], (5, 1)), np.array([[120, 80, 10, 4, 10, 8]])
    found = rule.follow(scores, origin, np.array([[5], [100], [144], [201], [np.nan]]))
    unknown = [124, 82, np.nan, np.nan]
    np.testing.assert_allclose(found, [[120, 82, 2, 1], [124, 82, 6, 3], [124, 82, 7.2, 3.6], unknown, unknown])


# Series whose features are given, so that what can be learnt is known


def wandering(random, count, memory=0.98):
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], random.normal(size=count + 200))[200:]


@pytest.fixture
def follow(monkeypatch):
    """Fits to the first 80% of a series, and gives the rule, the other estimates and their half-widths."""
    monkeypatch.setattr(backtest, "features_of", lambda waves, rows, rate: waves(rows))
    monkeypatch.setattr("lightning_app.blood_pressure.change_model.TREES", 3)

    def follow(sbp, features, network):
        time, count = 7.0 * np.arange(len(sbp)), len(sbp) // 5
        table = pd.DataFrame({"sbp": sbp, "dbp": sbp / 2, "start_s": time, "time_s": time, "digest": range(len(sbp))})
        table, outputs = table.assign(subject="a", record="a", clock="a"), np.c_[network, network / 2]
        parts = {"train": slice(3 * count), "val": slice(3 * count, 4 * count), "test": slice(4 * count, None)}
        data = SimpleNamespace(split="time", preparation=Preparation(), unidentified=frozenset())
        data.table = lambda part: table[parts[part]].reset_index(drop=True)
        data.waves = lambda part, rows: features[parts[part]][rows]
        model = backtest.Backtest.of(data).model(lambda part, rows: outputs[parts[part]][rows])
        person, test = model.people["a"], parts["test"]
        scores = smooth(model.scores(features[test], outputs[test]), table[test], model.smoothing_s)
        found = model.own.follow(scores, np.array([person.origin]), time[test, None] - time[: 3 * count].mean())
        return model.own, found[:, 0], found[:, 2]

    return follow


def test_where_nothing_tells_the_pressure_little_is_lost_and_the_intervals_hold(follow):
    errors, baseline, held = [], [], []
    for seed in range(12):
        random = np.random.default_rng(seed)
        sbp, network, *features = (120 + 15 * wandering(random, 400) for _ in range(6))
        _, estimates, reach = follow(sbp, np.transpose(features), network)
        errors.append(abs(estimates - sbp[320:]))
        baseline.append(abs(sbp[:240].mean() - sbp[320:]))
        held.append(errors[-1] <= reach)
        assert (np.diff(reach) >= 0).all()
    assert np.mean(errors) < 1.05 * np.mean(baseline) and np.mean(held) > 0.85


@pytest.mark.parametrize("network_knows", [True, False])
def test_a_change_is_followed_whatever_the_networks_offset_and_a_misleading_network_is_dropped(follow, network_knows):
    random = np.random.default_rng(0)
    sbp = 120 + 15 * wandering(random, 400, 0.9)
    features = np.c_[sbp, -sbp, sbp**2 / 240] + random.normal(size=(400, 3))
    rule, estimates, _ = follow(sbp, features, sbp + 40 if network_knows else 300 - 2 * sbp)
    assert abs(estimates - sbp[320:]).mean() < 0.4 * abs(sbp[:240].mean() - sbp[320:]).mean()
    assert (rule.network_share > 0) == network_knows


def test_a_relation_that_ends_with_the_training_windows_is_not_trusted(follow):
    sbp = 120 + 15 * wandering(np.random.default_rng(0), 400, 0.9)
    feature = np.where(np.arange(400) < 240, sbp, 240 - sbp)
    np.testing.assert_allclose(follow(sbp, np.c_[feature, feature], feature)[1], sbp[:240].mean())


def test_an_unfamiliar_pulse_gets_no_interval_and_a_feature_that_never_varied_makes_none_unfamiliar(person):
    change = BloodPressureRegressor.load_from_checkpoint(person[1]).provenance.change
    spread, usual = np.array(change.familiar)
    steps = [0 * spread, 2.4 * spread, 0.05 * (spread == spread.min()), 2.6 * spread, 1000 * spread]
    windows = pd.DataFrame({"record": list("abcde"), "start_s": 0})
    rule, origin = Rule(half_widths=[[9, 4]]), np.array([[120, 80, 0, 0, 0, 0]])
    found, reasons = change.follow(rule, windows, usual + steps, np.zeros((5, 2)), origin, np.ones((5, 1)))
    assert reasons == ["the pulse is unlike that of the training data"]
    np.testing.assert_array_equal(found[:, 2:], [[9, 4]] * 3 + [[np.nan] * 2] * 2)


@pytest.mark.parametrize(
    ("reach", "lag", "reason"),
    [
        ([60, 40], 1, None),
        ([61, 5], 1, "exceed half"),
        ([5, 90], 1, "exceed half"),
        ([5, 5], 3, "old"),
        ([5, 5], np.nan, "unknown"),
        (None, 1, "too few"),
    ],
)
def test_an_interval_reaches_at_most_half_way_to_zero_and_a_missing_one_has_its_reason(person, reach, lag, reason):
    change = BloodPressureRegressor.load_from_checkpoint(person[1]).provenance.change
    windows, usual = pd.DataFrame({"record": ["a"], "start_s": 0}), np.array(change.familiar[1:])
    origin = np.array([[120, 80, 0, 0, 0, 0]])
    rule = Rule(half_widths=reach and [reach])
    (found,), reasons = change.follow(rule, windows, usual, np.zeros((1, 2)), origin, np.array([[lag]]))
    np.testing.assert_array_equal(found, [120, 80, *([np.nan] * 2 if reason else reach)])
    assert [reason in text for text in reasons] == [True] * bool(reason)


def test_too_few_readings_give_no_interval(follow):
    sbp = 120 + 15 * wandering(np.random.default_rng(0), 20)
    assert np.isnan(follow(sbp, np.c_[sbp, sbp], sbp)[2]).all()


def test_the_intervals_that_version_2_stored_after_a_split_by_time_are_dropped():
    for unit, kept in (("later windows of the people that the model was calibrated to", False), ("subjects", True)):
        stored = Provenance(held_out=HeldOut([1, 1], None, 200, unit)).stored() | {"version": 2}
        del stored["change"]
        assert bool(Provenance.restore(stored).held_out) == kept


# The whole path, for one simulated person

ANNA = simulate_recording(3, seconds=700, rate=50)
END_OF_TRAINING = 420


@pytest.fixture(scope="module")
def person(tmp_path_factory):
    """The file, a checkpoint from the middle of an epoch, and its test's results."""
    home = tmp_path_factory.mktemp("person")
    path = write_cohort(home / "data", [ANNA]) / f"{ANNA.name}.csv"
    data = BloodPressureDataModule(path, split="time", batch_size=16, cache_dir=home / "cache")
    checkpoint = fitted(home, data, max_steps=3)
    return path, checkpoint, evaluated(checkpoint, data).table


def test_a_test_follows_the_person_and_logs_that_error(person, tmp_path):
    path, checkpoint, table = person
    error = (table["sbp"] - table["sbp_reference"]).abs().mean()
    assert error < 0.5 * (table["sbp_calibration_baseline"] - table["sbp_reference"]).abs().mean()
    assert table["sbp_reference"].between(table["sbp_low"], table["sbp_high"]).mean() >= 0.8
    data, model = BloodPressureDataModule(path, split="time"), BloodPressureRegressor.load_from_checkpoint(checkpoint)
    inputs = torch.cat([batch[0] for batch in data.train_dataloader()])
    (calibration,) = model.provenance.change.people.values()
    assert calibration.origin[4] == pytest.approx(model.eval()(inputs)[0].mean().item(), abs=1e-3)
    (logged,) = trainer(tmp_path, fast_dev_run=True).test(model, data, verbose=False)
    assert logged["MAE/test_sbp"] == pytest.approx(error, abs=1e-3)


def test_predict_and_the_export_give_the_tests_estimates(person, tmp_path):
    path, checkpoint, table = person
    trainer(tmp_path).predict(small_model(), BloodPressureDataModule(path), ckpt_path=checkpoint)
    predicted = pd.read_csv(tmp_path / "predictions.csv")
    np.testing.assert_allclose(predicted[ESTIMATES].tail(12), table[ESTIMATES].tail(12), atol=1e-2)

    model, metadata = (
        BloodPressureRegressor.load_from_checkpoint(checkpoint),
        stored_metadata(read_checkpoint(checkpoint)),
    )
    assert ANNA.name not in json.dumps(metadata)
    inputs, windows = prepare_signal(ANNA.ppg, 50, Preparation(**json.loads(metadata["preparation"])))
    outputs = [each.detach().numpy() for each in model.eval()(torch.from_numpy(inputs))]
    found = estimate_pressures(metadata, outputs, inputs, windows, since_calibration_s=-END_OF_TRAINING)
    np.testing.assert_allclose(found[ESTIMATES], predicted[ESTIMATES], atol=1e-2)
    assert estimate_pressures(metadata, outputs, inputs, windows)["sbp_low"].isna().all()
    pd.testing.assert_frame_equal(
        estimate_pressures(metadata, outputs, inputs, windows, (130, 80, 500)),
        model.predict_signal(ANNA.ppg, 50, calibration=(130, 80, 500)),
        atol=1e-3,
    )


def test_one_cuff_reading_is_followed_but_kept_for_a_strangers_pulse(person, capsys):
    _, checkpoint, table = person
    model, first = BloodPressureRegressor.load_from_checkpoint(checkpoint), table.iloc[0]
    cuff = (first["sbp_reference"], first["dbp_reference"], first["start_s"] + 3.5)
    found = model.predict_signal(ANNA.ppg, 50, calibration=cuff).tail(len(table))
    true = table["sbp_reference"].to_numpy()
    assert abs(found["sbp"] - true).mean() < abs(cuff[0] - true).mean() and found["sbp_low"].notna().all()
    stranger = model.predict_signal(steady_pulse(100), 125, calibration=(120, 80, 5))
    assert (stranger["sbp"] == 120).all() and stranger["sbp_low"].isna().all()
    assert "pulse is unlike" in capsys.readouterr().out


def test_another_person_is_calibrated_on_their_own_training_windows(person, tmp_path):
    other = simulate_recording(4, seconds=140, rate=50)
    folder = write_cohort(tmp_path / "new", [replace(other, name=ANNA.name, subject=ANNA.name, abp=other.abp + 40)])
    table = evaluated(person[1], BloodPressureDataModule(folder, split="time")).table
    assert (table["sbp"] - table["sbp_calibration_baseline"]).abs().max() < 15


def test_a_recording_that_has_grown_has_one_calibration(person, tmp_path):
    later = np.arange(len(ANNA.ppg)) > 50 * END_OF_TRAINING
    more = simulate_recording(5, seconds=350, rate=50)
    grown = replace(ANNA, ppg=np.r_[ANNA.ppg, more.ppg], abp=np.r_[ANNA.abp + 30 * later, more.abp])
    data = BloodPressureDataModule(write_cohort(tmp_path / "grown", [grown]), split="time")
    checkpoint = read_checkpoint(person[1])
    own = checkpoint[KEY]["blood_pressure"]["change"]["own"]
    own["factors"] = np.zeros_like(own["factors"]).tolist()  # so that an estimate is its calibration
    torch.save(checkpoint, tmp_path / "still.ckpt")
    results = evaluated(tmp_path / "still.ckpt", data)
    for column in ("sbp", "sbp_calibration_baseline"):
        np.testing.assert_allclose(results.table[column], data.table("train")["sbp"].mean(), rtol=1e-6)
    assert "whom the model was trained on" in results.facts["Estimates"]


def test_the_model_of_a_person_without_an_id_is_not_applied_to_someone_with_one(tmp_path):
    np.savez(tmp_path / "anna", ppg=ANNA.ppg[:7000], abp=ANNA.abp[:7000], fs=50)
    checkpoint = fitted(tmp_path, BloodPressureDataModule(tmp_path / "anna.npz", split="time"))
    model = BloodPressureRegressor.load_from_checkpoint(checkpoint)
    folder = write_cohort(tmp_path / "new", [replace(simulate_recording(4, seconds=21, rate=50), subject="bert")])
    data = BloodPressureDataModule(folder, split="time", test_split=1)
    table = evaluated(checkpoint, data).table
    outputs = model.eval()(next(iter(data.test_dataloader()))[0])[0].detach()
    np.testing.assert_allclose(table["sbp"], outputs, atol=1e-3)
    trainer(tmp_path).predict(small_model(), BloodPressureDataModule(folder), ckpt_path=checkpoint)
    predicted = pd.read_csv(tmp_path / "predictions.csv")
    np.testing.assert_allclose(predicted["sbp"], outputs, atol=1e-3)
    assert "sbp_calibration_baseline" not in table and "sbp_shift" not in predicted


def test_a_later_file_is_followed_and_its_date_gives_the_intervals(tmp_path):
    table = pd.DataFrame({"time_s": 1.7e9 + np.arange(len(ANNA.ppg)) / 50, "ppg": ANNA.ppg, "abp": ANNA.abp})
    first, later = tmp_path / "first.csv", tmp_path / "later.csv"
    table[: 50 * 490].to_csv(first, index=False)
    table[50 * 490 :].to_csv(later, index=False)
    checkpoint = fitted(tmp_path, BloodPressureDataModule(first, split="time", test_split=0))
    tested = evaluated(checkpoint, BloodPressureDataModule(later, split="time", test_split=1)).table
    assert tested["since_calibration_s"][0] == pytest.approx(98) and tested["sbp_low"].notna().all()
    assert tested["sbp"].corr(tested["sbp_reference"]) > 0.9
    trainer(tmp_path).predict(small_model(), BloodPressureDataModule(later), ckpt_path=checkpoint)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "predictions.csv")[ESTIMATES], tested[ESTIMATES], atol=1e-2)


def test_a_cohorts_model_follows_a_new_person_from_one_reading(tmp_path):
    model = BloodPressureRegressor.load_from_checkpoint(fitted(tmp_path, BloodPressureDataModule(simulated=25)))
    errors, kept = [], []
    for subject in range(100, 104):
        recording = simulate_recording(subject)
        true = np.percentile(recording.abp.reshape(20, -1), 99, axis=1)
        errors.append(abs(model.predict_signal(recording.ppg, 125, calibration=(true[0], 60, 3.5))["sbp"] - true))
        kept.append(abs(true[0] - true))
    assert np.mean(errors) < np.mean(kept)
