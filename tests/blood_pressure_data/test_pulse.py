import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import butter, sosfiltfilt

from lightning_app.blood_pressure import quality
from lightning_app.blood_pressure.signals import Preparation, prepare_signal
from lightning_app.blood_pressure.simulation import simulate_cohort, write_cohort
from lightning_app.data import BloodPressureDataModule
from lightning_app.errors import UserError
from tests.blood_pressure_data.files import pulse_train, steady_pulse, window_arrays, write_hdf5

TIME = np.arange(28 * 125) / 125
NOISE = np.random.default_rng(0).normal(size=len(TIME))


def smooth_noise(band, seconds=28, seed=0):
    noise = np.random.default_rng(seed).normal(size=seconds * 125)
    return sosfiltfilt(butter(4, band, "bandpass", fs=125, output="sos"), noise)


def paced_ecg(time):
    """Fast, and with so many spikes that they fill the time."""
    return sum(
        (-1) ** k * np.exp(-(((time % 0.4 - 0.05 - 0.055 * k) / 0.012) ** 2) / 2) / (1 + k / 5) for k in range(5)
    )


def ecg(time):
    phase = time % 0.8
    waves = [(0.15, 0.1, 0.025), (-0.12, 0.24, 0.008), (1, 0.26, 0.011), (-0.25, 0.285, 0.009), (0.3, 0.52, 0.05)]
    return sum(height * np.exp(-(((phase - centre) / width) ** 2) / 2) for height, centre, width in waves)


@pytest.mark.parametrize(
    ("signal", "reason"),
    [
        (NOISE, quality.NOISE),
        (TIME, quality.DRIFT),
        (np.sin(2 * np.pi * 0.25 * TIME) + 0.01 * NOISE, quality.DRIFT),
        (np.sin(2 * np.pi * 50 * TIME) + 0.1 * NOISE, quality.HUM),
        (np.sin(2 * np.pi * 60 * TIME), quality.HUM),
        (ecg(TIME) + 0.01 * NOISE, quality.ECG),
        (-ecg(TIME) + 0.01 * NOISE, quality.ECG),
        (paced_ecg(TIME) + 0.01 * NOISE, quality.ECG),
        (smooth_noise((0.5, 3)), quality.NOISE),
        (np.floor(TIME) + 0.01 * NOISE, quality.DRIFT),
        (TIME * 125 % 64, quality.NOISE),
        (steady_pulse(300), quality.HEART_RATE),
        (steady_pulse(22), quality.HEART_RATE),
    ],
)
def test_what_is_no_pulse_is_rejected_by_name(signal, reason):
    inputs, table = prepare_signal(signal, 125)
    assert len(inputs) == 0 and table["rejected"].tolist() == [reason] * 4
    assert table["heart_rate"].isna().all() and (table["quality"] == 0).all()
    assert len(prepare_signal(signal, 125, check_pulse=False)[0]) == 4


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    heart_rate=st.floats(36, 200),
    rate=st.sampled_from([25, 29.97, 64, 125, 1000]),
    scale=st.sampled_from([1e-9, 1, 1e6]),
    breathing=st.floats(0, 1),
    window_seconds=st.sampled_from([1, 5, 7, 10]),
)
def test_a_pulse_is_kept_with_its_heart_rate(heart_rate, rate, scale, breathing, window_seconds):
    ppg = steady_pulse(heart_rate, rate, seconds=11)
    ppg += breathing * np.sin(2 * np.pi * 0.2 * np.arange(len(ppg)) / rate)
    _, table = prepare_signal(scale * (ppg + 50), rate, Preparation(window_seconds=window_seconds))
    assert (table["rejected"] == "").all()
    np.testing.assert_allclose(table["heart_rate"], heart_rate, rtol=0.04)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(seed=st.integers(0, 1000), heart_rate=st.floats(55, 130))
def test_an_irregular_rhythm_is_a_pulse(seed, heart_rate):
    intervals = np.random.default_rng(seed).uniform(0.6, 1.4, 80) * 60 / heart_rate
    _, table = prepare_signal(pulse_train(intervals), 125)
    assert (table["rejected"] == "").all()
    assert table["heart_rate"].mean() == pytest.approx(heart_rate, rel=0.2)


@pytest.mark.parametrize("band", [(0.5, 3), (0.7, 4), (0.05, 2)])
def test_smooth_noise_is_rarely_taken_for_an_irregular_pulse(band):
    _, table = prepare_signal(smooth_noise(band, seconds=700), 125)
    assert (table["rejected"] == "").mean() <= 0.03


def test_an_irregular_pulse_with_equal_flanks_is_no_smooth_noise():
    beats = np.cumsum(np.random.default_rng(0).uniform(0.5, 1.1, 60)) - 2
    peaks = np.exp(-(((TIME[:, None] - beats) / 0.12) ** 2)).sum(axis=1)
    for wave in (peaks, np.sin(2 * np.pi * np.interp(TIME, beats, np.arange(60)))):
        assert (prepare_signal(wave, 125)[1]["rejected"] == "").all()


def test_hum_on_a_pulse_is_harmless_and_noise_lowers_the_quality():
    clean, humming, noisy = (
        prepare_signal(steady_pulse(70) + added, 125)[1] for added in (0, 2 * np.sin(100 * np.pi * TIME), 0.2 * NOISE)
    )
    assert (pd.concat([clean, humming, noisy])["rejected"] == "").all()
    assert min(clean["quality"].min(), humming["quality"].min()) > 0.95 > noisy["quality"].max()


def test_a_stretch_of_noise_costs_only_its_own_window():
    ppg = np.where((TIME >= 7) & (TIME < 14), 0.3 * NOISE, steady_pulse(70))
    inputs, table = prepare_signal(ppg, 125)
    assert table["rejected"].tolist() == ["", quality.NOISE, "", ""]
    np.testing.assert_equal(inputs, prepare_signal(ppg, 125, None, "upright", check_pulse=False)[0][[0, 2, 3]])


def test_a_signal_too_short_to_check_says_so(capsys):
    assert len(prepare_signal(steady_pulse(70)[:130], 125, Preparation(window_seconds=1))[0]) == 1
    assert "cannot be checked for a pulse" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("sign", "polarity", "turned", "said"),
    [
        (1, "auto", False, ""),
        (-1, "auto", True, "Turned over the recording: the pulse falls faster"),
        (1, "upright", False, ""),
        (-1, "upright", False, "looks upside down"),
        (-1, "inverted", True, "because polarity is inverted."),
        (1, "inverted", True, "looked upright before"),
    ],
)
def test_polarity(sign, polarity, turned, said, capsys):
    upright, _ = prepare_signal(steady_pulse(70), 125, Preparation(derivatives=1))
    inputs, _ = prepare_signal(1000 + sign * steady_pulse(70), 125, Preparation(derivatives=1), polarity)
    np.testing.assert_allclose(inputs, upright * sign * (-1 if turned else 1), atol=1e-5)
    printed = capsys.readouterr().out
    assert said in printed if said else not printed


def test_a_symmetric_pulse_is_left_as_it_is(capsys):
    wave = np.sin(2 * np.pi * 1.2 * TIME) + 0.05 * NOISE
    np.testing.assert_allclose(prepare_signal(-wave, 125)[0], -prepare_signal(wave, 125)[0], atol=1e-6)
    assert not capsys.readouterr().out
    with pytest.raises(UserError, match="polarity is 'up'; it must be one of auto, upright, inverted"):
        prepare_signal(wave, 125, polarity="up")


@pytest.mark.parametrize("scale", ["deviation", "range"])
def test_ready_made_windows_are_checked_and_turned_subject_by_subject(data, load, scale):
    rows = steady_pulse(70, seconds=56).reshape(8, 875)
    rows[1] = NOISE[:875]
    shift, size = (np.mean, np.std) if scale == "deviation" else (np.min, np.ptp)
    upright, inverted = ((x - shift(x, 1, keepdims=True)) / size(x, 1, keepdims=True) for x in (rows, -rows))
    windows = load(write_hdf5(data / "t.h5", window_arrays(8) | {"ppg": np.r_[upright[:4], inverted[4:]], "fs": 125}))
    assert windows.counts == {"": 7, quality.NOISE: 1}
    np.testing.assert_allclose(windows.take(np.arange(7))[:, 0], np.delete(upright, 1, axis=0), atol=1e-5)
    assert [note.partition(":")[0] for note in windows.notes] == ["Turned over t/1"]


def test_a_checkpoint_from_before_the_check_keeps_its_training_data_and_split(data, tmp_path, capsys):
    people = simulate_cohort(5, seconds=28)
    people[0].ppg, people[1].ppg = NOISE, -steady_pulse(70)
    write_cohort(data, people)
    then = BloodPressureDataModule(data, polarity="upright", check_pulse=False)
    state = then.state_dict()
    first_options = ("format", "rate", "ppg_channel", "abp_channel", "labels", "subfolder", "labelled")
    state["options"] = {key: state["options"][key] for key in first_options}
    for _ in range(2):  # A resumed run's checkpoint remembers it too.
        now = BloodPressureDataModule(data)
        now.load_state_dict(state)
        for part in ("train", "val", "test"):
            pd.testing.assert_frame_equal(now.table(part), then.table(part))
        assert any("without the pulse check" in note for note in now.notes)
        state = now.state_dict()
    assert now.table("predict")["rejected"].tolist() == [quality.NOISE] * 4 + [""] * 16

    elsewhere = BloodPressureDataModule(write_cohort(tmp_path / "new", people[1:2]))
    elsewhere.load_state_dict(state)
    elsewhere.table("predict")
    assert "If their pulse was upside down too" in capsys.readouterr().out
