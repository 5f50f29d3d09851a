import pytest
import torch

from lightning_app.callbacks import BloodPressureReport
from lightning_app.data import BloodPressureDataModule
from tests.blood_pressure_model.helpers import small_model
from tests.strategies.harness import each_layout, on_ranks, stock_trainer, trainer_for


@on_ranks(2)
@each_layout
def test_two_networks_and_their_intervals_are_those_of_one_process(processes, layout):
    def intervals(trainer):
        model = small_model(beat_hidden=4)
        model.build_optimizer = lambda parameters: torch.optim.SGD(parameters, lr=1e-4)
        # One batch an epoch, so that its order does not matter, and an odd number of windows to validate.
        data = BloodPressureDataModule(
            simulated=12, val_split=0.75, test_split=0, window_seconds=20, batch_size=32, seed=0, cache_dir="cache"
        )
        trainer.fit(model, data)
        return model.provenance.held_out

    expected = intervals(stock_trainer(max_epochs=2))
    found = intervals(trainer_for(layout, processes, max_epochs=2))
    assert found.count == 9 and found.half_widths == pytest.approx(expected.half_widths, abs=1e-3)


@on_ranks(2)
@each_layout
def test_the_model_of_change_is_that_of_one_process(processes, layout):
    def calibration(trainer):
        model = small_model()
        model.build_optimizer = lambda parameters: torch.optim.SGD(parameters, lr=1e-4)
        trainer.fit(model, BloodPressureDataModule(simulated=1, split="time", batch_size=32, cache_dir="cache"))
        others = BloodPressureDataModule(simulated=2, split="time", cache_dir="cache")
        (tested,) = trainer.test(model, others, verbose=False)
        (person,) = model.provenance.change.people.values()
        return [*person.origin, tested["MAE/test_sbp"]]

    expected = calibration(stock_trainer(max_epochs=2, callbacks=[BloodPressureReport(write=False)]))
    assert min(expected[4:6]) > 50  # The network's mean outputs.
    assert calibration(
        trainer_for(layout, processes, max_epochs=2, callbacks=[BloodPressureReport(write=False)])
    ) == pytest.approx(expected, abs=1e-3)
