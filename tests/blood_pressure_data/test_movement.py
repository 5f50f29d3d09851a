"""Steps repeat themselves as a pulse does, and must get no pressure."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_app.blood_pressure import Preparation, prepare_signal
from lightning_app.blood_pressure.quality import MOVEMENT
from lightning_app.blood_pressure.recordings import Recording
from lightning_app.blood_pressure.signals import prepare_recording
from tests.blood_pressure_data.files import steady_pulse

TIME = np.arange(28 * 125) / 125
NOISE = np.random.default_rng(1).normal(size=(3, len(TIME)))
PULSE = steady_pulse(75)


def rejected(ppg, motion):
    return prepare_recording(Recording("", ppg, 125, motion=list(motion)), Preparation(), False).rejected.tolist()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("pulse", [0, 0.3])
def test_a_runners_steps_are_rejected_by_their_shape(sign, pulse):
    phase = 2 * np.pi * 2.7 * TIME
    steps = np.sin(phase) + 0.4 * np.sin(2 * phase + 1) + 0.02 * NOISE[0]
    assert prepare_signal(sign * (steps + pulse * steady_pulse(120)), 125)[1]["rejected"].tolist() == [MOVEMENT] * 4


def test_steps_in_a_pulses_form_are_given_away_by_the_pulse_beneath_them():
    assert prepare_signal(steady_pulse(165), 125)[1]["rejected"].tolist() == [""] * 4
    assert prepare_signal(steady_pulse(165) + 0.4 * PULSE, 125)[1]["rejected"].tolist() == [MOVEMENT] * 4


@settings(derandomize=True, deadline=None, max_examples=20)
@given(cadence=st.floats(90, 190), delay=st.floats(0, 1), unit=st.sampled_from([1, 9.81, 16384]), gravity=st.booleans())
def test_an_accelerometer_rejects_the_wave_that_follows_it_even_in_a_pulses_form(cadence, delay, unit, gravity):
    steps = steady_pulse(cadence, seconds=30)
    moving = TIME >= 14
    ppg = np.where(moving, 3 * steps[round(125 * delay) :][: len(TIME)], 0) + PULSE
    axes = 0.004 * NOISE + [[0], [0], [gravity]] + np.outer([1, -0.3, 0], steps[: len(TIME)] * moving)
    assert [bool(reason) for reason in rejected(ppg, unit * axes)] == [False, False, True, True]


def test_a_still_limb_that_the_heartbeat_shakes_and_movement_that_leaves_the_ppg_alone_reject_nothing():
    assert rejected(PULSE, 0.01 * PULSE + np.array([[0], [0], [1]])) == [""] * 4
    assert rejected(PULSE, NOISE + np.sin(2 * np.pi * 1.9 * TIME)) == [""] * 4


@pytest.mark.parametrize(
    ("names", "option", "usable"),
    [("acc_x acc_y acc_z", None, 0), ("ax ay az", None, 0), ("p q r", "p, q,r", 0), ("ax ay az", "none", 2)],
)
def test_a_files_motion_channels_are_used(data, load, names, option, usable):
    axes = dict(zip(names.split(), NOISE / 100 + PULSE * (TIME < 14), strict=True))
    pd.DataFrame({"time": TIME, "ppg": PULSE} | axes).to_csv(data / "r.csv", index=False)
    np.savez(data / "s.npz", ppg=PULSE, fs=125, **({"acc": np.transpose([*axes.values()])} if not option else axes))
    assert load(data, labelled=False, motion_channel=option).counts[""] == 2 * (2 + usable)
