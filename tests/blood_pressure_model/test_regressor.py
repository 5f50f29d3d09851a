import copy
import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_app.blood_pressure.simulation import simulate_cohort, simulate_recording, write_cohort
from lightning_app.data import BloodPressureDataModule
from lightning_app.errors import UserError
from lightning_app.models import BloodPressureLSTM
from lightning_app.models.mean_beat import mean_beat
from lightning_app.strategies import DDPStrategy
from lightning_app.tasks import BloodPressureRegressor
from lightning_app.tasks.crossvalidation import cross_validate
from tests.blood_pressure_model.helpers import trainer
from tests.blood_pressure_model.networks import OwnNetwork

SHAPE = {"window_seconds": 4, "derivatives": 1, "band": (0.5, 10)}


def regressor(**options):
    torch.manual_seed(0)
    return BloodPressureRegressor(BloodPressureLSTM(channels=2, strides=[4, 4], width=4, hidden=4), **options)


def numbered_cohort(folder, seed):
    cohort = simulate_cohort(10, seconds=24, seed=seed)
    return write_cohort(folder, [replace(each, subject=str(number)) for number, each in enumerate(cohort, 1)])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("trained")


@pytest.fixture(scope="module")
def data(home):
    options = {"data_dir": numbered_cohort(home / "cohort", seed=0), "batch_size": 16, "seed": 0}
    return partial(BloodPressureDataModule, cache_dir=home / "cache", **options)


@pytest.fixture(scope="module")
def checkpoint(home, data):
    fitting = trainer(home)
    fitting.fit(regressor(), data(**SHAPE))
    fitting.save_checkpoint(home / "model.ckpt")
    return home / "model.ckpt"


def results_of(folder, model, data, **options):
    testing = trainer(folder)
    testing.test(model, data, verbose=False, **options)
    return next(callback.results for callback in testing.callbacks if hasattr(callback, "results"))


@pytest.mark.parametrize("strides", [[], [2, 3]])
def test_the_lstm_equals_torchs_stacked_one(strides):
    model = BloodPressureLSTM(strides=strides, hidden=3, bidirectional=True, pooling="last")
    stacked = nn.LSTM(32 if strides else 1, 3, num_layers=2, bidirectional=True, batch_first=True)
    layers = enumerate(lstm.state_dict() for lstm in model.lstms)
    stacked.load_state_dict({key.replace("l0", f"l{i}"): value for i, layer in layers for key, value in layer.items()})
    x = features = torch.randn(5, 1, 31)
    for convolution in model.convolutions:
        features = convolution(features).relu()
    state = torch.cat(tuple(stacked(features.mT)[1][0][-2:]), dim=1)
    torch.testing.assert_close(
        model(x), (120 + 20 * model.sbp_head(state)[:, 0], 70 + 10 * model.dbp_head(state)[:, 0])
    )
    assert BloodPressureLSTM(**model.init_args).init_args == model.init_args


def test_an_own_network_and_loader_train_as_in_plain_torch(tmp_path):
    torch.manual_seed(0)
    inputs, sbp, dbp = torch.randn(11, 1, 20), 100 + 9 * torch.rand(11), 70 + 9 * torch.rand(11)
    loader = DataLoader(TensorDataset(inputs, sbp, dbp[:, None]), batch_size=4)
    network = OwnNetwork()
    plain = copy.deepcopy(network)
    optimizer = torch.optim.SGD(plain.parameters(), lr=1e-3)
    for x, high, low in loader:
        optimizer.zero_grad()
        first, second = plain(x.mT)
        (((first[:, 0] - high) ** 2).mean() + ((second - low) ** 2).mean()).backward()
        optimizer.step()

    task = BloodPressureRegressor(network, partial(torch.optim.SGD, lr=1e-3), input_layout="channels_last")
    fitting = trainer(tmp_path, strategy=DDPStrategy())
    fitting.fit(task, loader)
    torch.testing.assert_close(network.state_dict(), plain.state_dict())

    (logged,) = fitting.test(task, DataLoader(TensorDataset(inputs, sbp + 30, dbp), batch_size=4), verbose=False)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    errors = plain(inputs.mT)[0][:, 0].detach() - sbp - 30
    assert logged["Loss/test_sbp"] == pytest.approx(float(errors.square().mean()), rel=1e-5)
    assert metrics["MAE/test_sbp"] == pytest.approx(float(errors.abs().mean()), rel=1e-5) == logged["MAE/test_sbp"]
    assert metrics["MeanBaselineMAE/test_sbp"] == pytest.approx(30, rel=1e-5)
    assert "MAELow/test_sbp" not in metrics
    assert "no subject IDs" in (tmp_path / "report.html").read_text(encoding="utf-8")
    with pytest.raises(UserError, match="how its inputs were prepared"):
        task.predict_signal(np.zeros(2000), 125)


def test_wrong_shapes_are_explained():
    with pytest.raises(UserError, match=r"returned \(2, 3\)"):
        BloodPressureRegressor(nn.Linear(5, 3))(torch.zeros(2, 5))
    with pytest.raises(UserError, match="channels to 1 "):
        regressor()(torch.zeros(2, 1, 50))


def test_a_stock_trainer_writes_the_report(tmp_path, data, checkpoint):
    task, module = regressor(), data()
    results = results_of(tmp_path, task, module, ckpt_path=checkpoint)
    table, expected = pd.read_csv(tmp_path / "predictions.csv"), module.table("test")
    inputs = torch.cat([batch[0] for batch in module.test_dataloader()])
    np.testing.assert_allclose(table["dbp"], task(inputs)[1].detach(), atol=1e-3)
    np.testing.assert_allclose(table["sbp_reference"], expected["sbp"], atol=1e-3)
    np.testing.assert_allclose(table["sbp_mean_baseline"], module.table("train")["sbp"].mean(), atol=1e-3)
    assert table["record"].tolist() == expected["record"].tolist()
    assert "DemographicsBaselineMAE/test_sbp" in json.loads((tmp_path / "metrics.json").read_text())
    assert results.warnings == []


@pytest.fixture
def unwritten(monkeypatch):
    """Drawing the plots takes most of a small test's time."""
    monkeypatch.setattr("lightning_app.blood_pressure.report.write_report", lambda results, folder: "")


@pytest.mark.usefixtures("unwritten")
def test_known_subjects_are_not_tested_and_namesakes_are(tmp_path, home, data, checkpoint):
    def tested(module, task=None):
        results = results_of(tmp_path, task or regressor(), module, ckpt_path=None if task else checkpoint)
        assert results.warnings == []
        return set(results.table["subject"])

    redrawn = partial(data, seed=1, test_split=0.6)
    drawn = set(redrawn().table("test")["subject"])
    new = drawn & set(data().table("test")["subject"])
    assert new and tested(redrawn()) == new
    assert tested(redrawn(data_dir=shutil.copytree(home / "cohort", tmp_path / "moved"))) == new
    assert tested(redrawn(**SHAPE | {"window_seconds": 5}), regressor(pretrained=str(checkpoint))) == new
    strangers = numbered_cohort(tmp_path / "strangers", seed=1)
    assert tested(redrawn(data_dir=strangers)) == drawn

    tuned = regressor(pretrained=str(checkpoint), freeze=["convolutions"])
    fitting = trainer(tmp_path)
    fitting.fit(tuned, data(data_dir=strangers, **SHAPE))
    fitting.save_checkpoint(tmp_path / "tuned.ckpt")
    before, after = (
        BloodPressureRegressor.load_from_checkpoint(path) for path in (checkpoint, tmp_path / "tuned.ckpt")
    )
    assert tested(redrawn(**SHAPE), after) == new
    assert after.provenance.mean != before.provenance.mean
    assert torch.equal(after.model.convolutions[0].weight, before.model.convolutions[0].weight)
    assert not torch.equal(after.model.sbp_head.weight, before.model.sbp_head.weight)


@pytest.mark.usefixtures("unwritten")
def test_a_split_by_time_is_judged_against_the_last_known_pressure(tmp_path, data):
    task, module = regressor(), data(split="time", **SHAPE)
    trainer(tmp_path).fit(task, module)
    results = results_of(tmp_path, task, module)
    last = module.table("val").sort_values("start_s").groupby("subject")["sbp"].last()
    np.testing.assert_allclose(results.table["sbp_last_known_baseline"], last[results.table["subject"]])
    assert results.warnings == []


def test_a_raw_recording_is_turned_as_the_training_data_was(tmp_path, data):
    fitter, ppg = trainer(tmp_path), simulate_recording(50, seconds=20).ppg
    fitter.fit(regressor(), data(polarity="inverted", **SHAPE))
    fitter.save_checkpoint(tmp_path / "inverted.ckpt")
    task = BloodPressureRegressor.load_from_checkpoint(tmp_path / "inverted.ckpt")
    default, inverted, upright = (task.predict_signal(ppg, 125, way)["sbp"] for way in (None, "inverted", "upright"))
    assert default.equals(inverted) and not default.equals(upright)


def test_a_raw_recording_gives_the_same_estimates_from_a_file_and_an_array(tmp_path, data, checkpoint):
    ppg = simulate_recording(50, seconds=20, rate=200).ppg
    ppg[1700:2300] = np.nan
    pd.DataFrame({"time_s": np.arange(len(ppg)) / 200, "ppg": ppg}).to_csv(tmp_path / "new.csv", index=False)
    trainer(tmp_path / "run").predict(regressor(), data(data_dir=tmp_path / "new.csv"), ckpt_path=checkpoint)
    table = pd.read_csv(tmp_path / "run" / "predictions.csv")
    bounds = ["sbp_low", "sbp_high", "dbp_low", "dbp_high"]
    assert list(table) == ["record", "start_s", "sbp", "dbp", "rejected", "heart_rate", "quality", *bounds]
    assert table["start_s"].tolist() == [0, 4, 8, 12, 16]
    assert table["sbp"].isna().tolist() == table["rejected"].notna().tolist() == [False, False, True, False, False]

    task = BloodPressureRegressor.load_from_checkpoint(checkpoint)
    found = task.predict_signal(ppg.tolist(), rate=200)
    numbers = ["start_s", "sbp", "dbp", *bounds]
    np.testing.assert_allclose(found[numbers], table[numbers], atol=1e-3)
    assert task.predict_signal(np.ones(1000), rate=100)["sbp"].isna().tolist() == [True, True]


def test_cross_validation_tests_each_window_once(tmp_path, data):
    built = []

    def build(fold):
        keeper = ModelCheckpoint(tmp_path / str(fold), monitor="Loss/val", mode="max")  # so not the last epoch's
        fitting = trainer(tmp_path, max_epochs=2, enable_checkpointing=True, callbacks=[keeper])
        built.append((fitting, regressor(), data(folds=2, fold=fold, **SHAPE)))
        return built[-1]

    metrics = cross_validate(build, 2, tmp_path / "pooled")
    table = pd.read_csv(tmp_path / "pooled" / "predictions.csv")
    assert metrics == json.loads((tmp_path / "pooled" / "metrics.json").read_text())
    assert len(table.drop_duplicates(["record", "start_s"])) == metrics["Samples/test"] == 60
    assert metrics["MAE/test_sbp"] == pytest.approx((table["sbp"] - table["sbp_reference"]).abs().mean(), abs=1e-3)
    for (fitting, _, module), (_, rows) in zip(built, table.groupby("fold"), strict=True):
        best = BloodPressureRegressor.load_from_checkpoint(Path(fitting.checkpoint_callback.best_model_path))
        inputs = torch.cat([batch[0] for batch in module.test_dataloader()])
        np.testing.assert_allclose(rows["sbp"], best(inputs)[0].detach(), atol=1e-3)
        np.testing.assert_allclose(rows["dbp_mean_baseline"], module.table("train")["dbp"].mean(), atol=1e-3)


@pytest.mark.parametrize(
    ("network", "layout", "other"),
    [
        (OwnNetwork(), "channels_first", "channels_last"),
        (nn.Linear(1, 2), "channels_first", "channels_last"),
        (nn.TransformerEncoderLayer(1, 1, batch_first=True), "channels_first", "channels_last"),
        (nn.Conv1d(1, 2, 3), "channels_last", "channels_first"),
        (nn.BatchNorm1d(1), "channels_last", "channels_first"),
        (BloodPressureLSTM(), "channels_last", "channels_first"),
    ],
)
def test_a_network_with_the_other_layout_is_told_of_the_option(network, layout, other):
    with pytest.raises(UserError, match=f"--model.input_layout {other}"):
        BloodPressureRegressor(network, input_layout=layout)(torch.zeros(2, 1, 50))


def test_the_mean_beat_is_the_same_wherever_the_window_begins():
    phase = (torch.arange(600) + torch.tensor([[0], [37]])) % 100 / 100
    pulse = torch.exp(-(((phase - 0.2) / 0.08) ** 2)) + 0.4 * torch.exp(-(((phase - 0.5) / 0.1) ** 2))
    first, second = mean_beat(pulse[:, None])[:, 0]
    torch.testing.assert_close(first, second, atol=0.01, rtol=0)
    rise = int((pulse[0, 102:200] - pulse[0, 100:198]).argmax()) + 101
    torch.testing.assert_close(first.flip(0), pulse[0, rise - 20 : rise + 53 : 2], atol=0.06, rtol=0)


def test_two_networks_learn_apart_and_estimate_together(tmp_path):
    torch.manual_seed(0)
    inputs, sbp, dbp = torch.randn(6, 1, 100), 100 + 9 * torch.rand(6), 70 + 9 * torch.rand(6)
    both, alone = BloodPressureLSTM(hidden=3, beat_hidden=4), BloodPressureLSTM(hidden=3)
    alone.load_state_dict(both.state_dict(), strict=False)
    for network, rate in ((both, 2e-4), (alone, 1e-4)):  # The loss is the mean of the two networks'.
        task = BloodPressureRegressor(network, partial(torch.optim.SGD, lr=rate))
        trainer(tmp_path).fit(task, DataLoader(TensorDataset(inputs, sbp, dbp), batch_size=2))
    torch.testing.assert_close(both(inputs)[0], (alone(inputs)[0] + 120 + 20 * both.beat(inputs)[:, 0]) / 2)
