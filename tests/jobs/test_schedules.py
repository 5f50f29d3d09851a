import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_app.errors import UserError
from lightning_app.schedules import WarmupCosine

PEAKS = (0.1, 0.02)


def optimizer():
    return torch.optim.SGD([{"params": [torch.nn.Parameter(torch.zeros(1))], "lr": peak} for peak in PEAKS])


def run(schedule, units):
    rates = []
    for _ in range(units):
        rates += [group["lr"] for group in schedule.optimizer.param_groups]
        assert schedule.get_last_lr() == rates[-len(PEAKS) :]
        schedule.optimizer.step()
        schedule.step()
    return rates


def formula(units, warmup, total, floor=0.0):
    return [
        floor + (e + 1) * (peak - floor) / warmup
        if e < warmup
        else floor + (peak - floor) * (1 + math.cos(math.pi * (e - warmup) / (total - warmup))) / 2
        for e in units
        for peak in PEAKS
    ]


def saved(schedule):
    file = io.BytesIO()
    torch.save([schedule.optimizer.state_dict(), schedule.state_dict()], file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(warmup=st.integers(0, 12), total=st.integers(1, 20), floor=st.floats(0, 0.02), data=st.data())
def test_every_group_follows_the_formula_across_a_resume(warmup, total, floor, data):
    stop = data.draw(st.integers(0, total))
    first, second = (WarmupCosine(optimizer(), warmup, total, floor) for _ in range(2))
    rates = run(first, stop)
    optimizer_state, schedule_state = saved(first)
    second.optimizer.load_state_dict(optimizer_state)
    second.load_state_dict(schedule_state)
    assert rates + run(second, total - stop) == pytest.approx(formula(range(total), warmup, total, floor))


def test_a_fractional_warmup_follows_a_total_set_later():
    schedule = WarmupCosine(optimizer(), warmup=0.25)
    schedule.total = 16
    assert run(schedule, 16) == pytest.approx(formula(range(16), 4, 16))


def test_a_run_resumed_for_longer_follows_its_new_length():
    short, long = WarmupCosine(optimizer(), 2, total=5), WarmupCosine(optimizer(), 2, total=9)
    run(short, 5)
    optimizer_state, schedule_state = saved(short)
    long.optimizer.load_state_dict(optimizer_state)
    long.load_state_dict(schedule_state)
    assert run(long, 4) == pytest.approx(formula(range(5, 9), 2, 9))


def test_the_rate_stays_at_the_floor_after_the_end():
    assert run(WarmupCosine(optimizer(), 1, total=3, floor=0.001), 6)[6:] == [0.001] * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"warmup": -1}, "warmup is -1"),
        ({"warmup": 2.5}, "warmup is 2.5"),
        ({"floor": 0.5}, "floor is 0.5"),
        ({"total": 0}, "cannot last 0"),
        ({"total": math.inf}, "cannot last inf"),
        ({"warmup": 1}, "Give it a total"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UserError, match=message):
        run(WarmupCosine(optimizer(), **options), 2)
