from dataclasses import asdict, replace

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from lightning_app.blood_pressure import quality
from lightning_app.blood_pressure.recordings import Recording
from lightning_app.blood_pressure.signals import Preparation, prepare_recording, prepare_signal
from lightning_app.blood_pressure.simulation import simulate_cohort, simulate_recording
from lightning_app.errors import UserError


def pulse(time):
    return np.sin(2 * np.pi * 1.3 * time) + 0.4 * np.sin(2 * np.pi * 2.6 * time + 1)


@pytest.mark.parametrize("rate", [29.97, 64, 125, 250, 1000, 1001.7])
def test_any_rate_gives_the_pulse_without_drift_offset_or_noise(rate):
    time = np.arange(round(22 * rate)) / rate
    ppg = 5000 + 30 * (pulse(time) + 3 * np.sin(2 * np.pi * 0.05 * time) + 0.2 * np.sin(2 * np.pi * 14 * time))
    inputs, table = prepare_signal(ppg, rate)
    expected = pulse(7 + np.arange(875) / 125)
    assert inputs.shape == (3, 1, 875) and inputs.dtype == np.float32
    assert table["start_s"].tolist() == [0, 7, 14]
    np.testing.assert_allclose(inputs[1, 0], (expected - expected.mean()) / expected.std(), atol=0.05)


def test_derivatives_follow_as_channels():
    time = np.arange(21 * 125) / 125
    inputs, _ = prepare_signal(np.sin(4 * np.pi * time), 125, Preparation(derivatives=2))
    phase = 4 * np.pi * time[875:1750]
    expected = np.sqrt(2) * np.stack([np.sin(phase), np.cos(phase), -np.sin(phase)])
    np.testing.assert_allclose(inputs[1, :, 2:-2], expected[:, 2:-2], atol=0.02)


def test_each_fault_costs_its_own_window():
    recording = simulate_recording(seconds=56)
    ppg, abp = recording.ppg.reshape(8, -1), recording.abp.reshape(8, -1)
    ppg[1, 100:107] = np.nan
    ppg[2, 100:300] = ppg[2, 100]
    ppg[3] = np.minimum(ppg[3], np.quantile(ppg[3], 0.75))
    abp[4, 100:107] = np.nan
    abp[5] = 90
    abp[6, 100] = -20
    windows = prepare_recording(recording, Preparation())
    faults = [quality.GAP, quality.FLAT, quality.CLIPPED, quality.PRESSURE_GAP, quality.NO_BEATS, quality.IMPOSSIBLE]
    assert windows.rejected.tolist() == ["", *faults, ""]
    assert len(windows.inputs) == 2 and np.isfinite(windows.inputs).all()
    assert len(prepare_recording(recording, Preparation(), labelled=False).inputs) == 5


@pytest.mark.parametrize(("rate", "missing"), [(25, 2), (50, 3), (200, 1), (500, 20)])
def test_dropouts_of_a_few_samples_are_bridged(rate, missing):
    recording = simulate_recording(seconds=28, rate=rate)
    whole = prepare_recording(recording, Preparation())
    lost = np.arange(28 * rate) % round(1.5 * rate) >= round(1.5 * rate) - missing
    recording.ppg[lost] = recording.abp[lost] = np.nan
    bridged = prepare_recording(recording, Preparation())
    assert (
        bridged.rejected.tolist() == [""] * 4 and np.corrcoef(bridged.inputs.ravel(), whole.inputs.ravel())[0, 1] > 0.99
    )
    np.testing.assert_allclose(bridged.pressures, whole.pressures, atol=2)
    assert set(prepare_recording(recording, Preparation(), screening=1).rejected) == {quality.GAP}


def test_pressures_come_from_the_beats_and_not_from_the_extremes():
    abp = np.interp(np.arange(875) % 100, [0, 14, 36, 44, 100], [75, 130, 98, 106, 75])
    abp[314] = 190
    assert quality.beat_pressures(abp, 125) == (130, 75, "")


def test_windows_stay_inside_blocks_and_may_overlap():
    recording = simulate_recording(seconds=24)
    assert prepare_recording(replace(recording, block=1000), Preparation()).start_s.tolist() == [0, 8, 16]
    assert prepare_recording(recording, Preparation(step_seconds=4)).start_s.tolist() == [0, 4, 8, 12, 16]


def test_a_timed_cuff_reading_labels_only_nearby_windows():
    cuff = np.array([[3, 120, 80], [25, 140, 90]])
    recording = Recording("r", simulate_recording(seconds=42).ppg, 125, cuff=cuff)
    windows = prepare_recording(recording, Preparation(cuff_seconds=10))
    np.testing.assert_equal(windows.pressures[:, 0], [120, 120, 140, 140, 140, np.nan])
    assert windows.rejected[-1] == quality.NO_REFERENCE


@pytest.mark.parametrize(
    ("ppg", "rate", "cause"),
    [(np.ones(100), 125, "lasts 0.8 s"), ([], 125, "lasts 0 s"), (np.ones((2, 999)), 125, "shape"), ([1], 0, "0 Hz")],
)
def test_an_unusable_signal_is_explained(ppg, rate, cause):
    with pytest.raises(UserError, match=cause):
        prepare_signal(ppg, rate)


def test_a_signal_with_no_usable_window_still_has_its_table():
    inputs, table = prepare_signal(np.full(2000, np.nan), 125, Preparation(**asdict(Preparation(derivatives=1))))
    assert inputs.shape == (0, 2, 875) and table["rejected"].tolist() == [quality.GAP] * 2


def test_simulated_pressure_can_be_learnt_and_has_an_offset_for_each_person():
    windows = [prepare_recording(each, Preparation()) for each in simulate_cohort(60, seconds=70)]
    inputs, pressures = np.stack([w.inputs[:, 0] for w in windows]), np.stack([w.pressures for w in windows])
    features = np.quantile(inputs, np.linspace(0.05, 0.95, 19), axis=2).transpose(1, 2, 0)
    model = Ridge(1e-3).fit(np.concatenate(features[:40]), np.concatenate(pressures[:40]))
    errors = np.stack([model.predict(each) for each in features[40:]]) - pressures[40:]
    baseline = np.abs(pressures[40:] - pressures[:40].mean(axis=(0, 1))).mean(axis=(0, 1))
    assert np.abs(errors[..., 0]).mean() < 0.8 * baseline[0]
    calibrated = errors[:, 5:] - errors[:, :5].mean(axis=1, keepdims=True)
    assert np.abs(calibrated).mean() < 0.8 * np.abs(errors).mean()
