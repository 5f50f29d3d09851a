import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from lightning_app.blood_pressure.signals import Preparation, prepare_signal
from lightning_app.blood_pressure.simulation import simulate_cohort, write_cohort
from lightning_app.data import BloodPressureDataModule
from lightning_app.errors import UserError
from lightning_app.parallel.batch.loading import Position, SharedLoader
from tests.blood_pressure_data.files import signals, window_arrays, write_hdf5


class Probe(LightningModule):
    """Learns one number, and predicts its inputs."""

    def __init__(self):
        super().__init__()
        self.level = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return (batch[1] - self.level).square().mean()

    validation_step = test_step = training_step

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer():
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(accelerator="cpu", devices=1, max_epochs=1, enable_model_summary=False, **quiet)


def train(tmp_path, **settings):
    fitting = trainer()
    fitting.fit(Probe(), datamodule=BloodPressureDataModule(**settings))
    fitting.save_checkpoint(tmp_path / "model.ckpt")
    return tmp_path / "model.ckpt"


def predict(checkpoint, **settings):
    module = BloodPressureDataModule(**settings)
    return torch.cat(trainer().predict(Probe(), datamodule=module, ckpt_path=checkpoint, weights_only=True)).numpy()


@pytest.fixture
def cohort(data):
    return write_cohort(data, simulate_cohort(5, seconds=22))


def test_batches_follow_the_table(cohort, capsys):
    module = BloodPressureDataModule(cohort, batch_size=2, derivatives=1)
    module.prepare_data()
    module.setup("test")
    table = module.table("test")
    inputs, sbp, dbp = map(torch.cat, zip(*module.test_dataloader(), strict=True))
    raw = pd.read_csv(cohort / f"{table['record'][0]}.csv")["ppg"]
    np.testing.assert_equal(inputs.numpy(), prepare_signal(raw, 125, module.preparation)[0])
    np.testing.assert_equal(torch.stack([sbp, dbp], 1).numpy(), table[["sbp", "dbp"]].to_numpy())
    assert list(table) == [
        "record",
        "subject",
        "start_s",
        "sbp",
        "dbp",
        "digest",
        "age",
        "sex",
        "heart_rate",
        "quality",
    ]
    assert module.has_subjects and not module.simulated
    assert "15 of 15 windows of 7 s are usable" in capsys.readouterr().out


def test_crops_are_for_training_and_do_not_depend_on_a_ranks_share():
    module = BloodPressureDataModule(simulated=5, crop_seconds=2)
    dataset = module.train_dataloader().dataset

    def fetch(epoch, ranks):
        loader = DataLoader(dataset, batch_sampler=[[4, 9, 2, 7]], collate_fn=tuple)
        shares = (SharedLoader(loader, rank, ranks, lambda: Position(0, epoch, 0)) for rank in range(ranks))
        return torch.cat([next(iter(share)).batch[0] for share in shares])

    crops = fetch(0, 1)
    assert crops.shape == (4, 1, 250) and crops.is_contiguous()
    assert torch.equal(crops, fetch(0, 2)) and torch.equal(crops, fetch(0, 3)) and not torch.equal(crops, fetch(1, 1))
    whole = torch.from_numpy(dataset.windows.take(dataset.rows[[4]]))
    assert (whole[0, 0].unfold(0, 250, 1) == crops[0]).all(dim=1).any()
    assert next(iter(module.val_dataloader()))[0].shape[2] == 875
    assert module.simulated and "simulated" in module.notes[0]


def test_a_later_test_gets_the_training_runs_split_and_cache(cohort, tmp_path, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    checkpoint, expected = train(tmp_path, data_dir=cohort), BloodPressureDataModule(cohort).table("test")
    monkeypatch.setenv("PL_GLOBAL_SEED", "2")
    module = BloodPressureDataModule(cohort)
    assert not module.table("test").equals(expected)
    trainer().test(Probe(), datamodule=module, ckpt_path=checkpoint, weights_only=True)
    assert module.table("test").equals(expected)
    assert len(list(module.cache_dir.glob("*/about.json"))) == 1


def test_training_without_validation_data_gives_no_warning_about_it(cohort, tmp_path, recwarn):
    train(tmp_path, data_dir=cohort, val_split=0)
    assert not [warning for warning in recwarn if "val" in str(warning.message) or "zero" in str(warning.message)]


def test_options_for_the_training_files_are_not_applied_to_a_new_recording(data, tmp_path):
    (data / "rest").mkdir()
    for subject in range(4):
        table = signals(subject, rate=50).rename(columns={"ppg": "green", "abp": "line"})
        table[["green", "line"]].to_csv(data / "rest" / f"{subject}.csv", index=False)
    stored = {"data_type": "rest", "format": "table", "rate": 50, "ppg_channel": "green", "abp_channel": "line"}
    stored |= {"folds": 4, "derivatives": 1, "window_seconds": 5}
    checkpoint = train(tmp_path, data_dir=data, **stored)
    new = signals(9, rate=200)
    expected, _ = prepare_signal(new["ppg"], 200, Preparation(window_seconds=5, derivatives=1))

    new[["time", "ppg"]].to_csv(tmp_path / "timed.csv", index=False)
    new[["ppg"]].rename(columns={"ppg": "green"}).assign(red=0).to_csv(tmp_path / "bare.csv", index=False)
    np.savez(tmp_path / "new.npz", ppg=new["ppg"], fs=200)
    cases = [("timed.csv", {}), ("new.npz", {}), ("bare.csv", {"predict_rate": 200}), ("bare.csv", {"rate": 200})]
    for name, options in cases:
        np.testing.assert_allclose(predict(checkpoint, data_dir=tmp_path / name, **stored | options), expected, 0, 1e-5)
    with pytest.raises(UserError, match=r"rate is unknown.*--data\.predict_rate"):
        predict(checkpoint, data_dir=tmp_path / "bare.csv", **stored)
    assert len(predict(checkpoint, data_dir=data, **stored)) == 12  # The training files still are at that rate.
    # The preparation comes from the checkpoint even if the data module knows nothing of it.
    np.testing.assert_allclose(predict(checkpoint, data_dir=tmp_path / "timed.csv"), expected, atol=1e-5)


def test_a_model_from_window_tables_gets_raw_recordings_at_their_length_rate_and_scale(data, tmp_path):
    arrays = window_arrays(samples=300, rate=60)
    write_hdf5(data / "t.h5", arrays | {"ppg": arrays["ppg"] * 0.3 + 0.5, "fs": 60})
    checkpoint = train(tmp_path, data_dir=data)
    signals(rate=250)[["time", "ppg"]].to_csv(tmp_path / "new.csv", index=False)
    inputs = predict(checkpoint, data_dir=tmp_path / "new.csv")
    assert inputs.shape == (3, 1, 300)
    np.testing.assert_allclose([inputs.mean(), inputs.std()], [0.5, 0.3], atol=0.02)


def test_the_table_for_prediction_has_the_rejected_windows_and_ignores_the_pressure(data):
    table = signals(seconds=21).assign(abp=0)
    table.loc[1000:1010, "ppg"] = np.nan
    table.to_csv(data / "r.csv", index=False)
    module = BloodPressureDataModule(data / "r.csv", simulated=5)
    module.prepare_data()
    module.setup("predict")
    rows = module.table("predict")[["record", "start_s", "rejected"]].to_numpy().tolist()
    assert rows == [["r", 0, ""], ["r", 7, "gap in the PPG"], ["r", 14, ""]]
    assert [batch.shape for batch in module.predict_dataloader()] == [(2, 1, 875)] and not module.simulated


def test_subjects_of_a_separate_test_folder_are_not_trained_on(cohort, tmp_path):
    people = simulate_cohort(2, seconds=22)
    people[0].name = people[0].subject = "renamed"
    people[1].ppg = people[1].ppg[::-1]
    module = BloodPressureDataModule(cohort, test_dir=write_cohort(tmp_path / "test", people))
    assert set(module.table("test")["subject"]) == {"renamed", "simulated_001"}
    kept = pd.concat([module.table("train"), module.table("val")])["subject"]
    assert set(kept) == {"simulated_002", "simulated_003", "simulated_004"}
    assert any("6 windows were left out of training" in note for note in module.notes)
    with pytest.raises(UserError, match="Nothing is left to train on"):
        BloodPressureDataModule(cohort, test_dir=cohort).setup("fit")


def test_data_without_ids_is_split_by_record_and_says_so(cohort):
    (cohort / "subjects.csv").unlink()
    module = BloodPressureDataModule(cohort)
    assert not module.has_subjects and any("split by record" in note for note in module.notes)
    assert not set(module.table("train")["record"]) & set(module.table("test")["record"])


def test_shuffled_labels_keep_their_pairs_and_their_part():
    real, shuffled = (BloodPressureDataModule(simulated=5, shuffle_labels=flag).table("train") for flag in (0, 1))
    pairs = [table[["sbp", "dbp"]].to_numpy().tolist() for table in (real, shuffled)]
    assert real["digest"].equals(shuffled["digest"]) and pairs[0] != pairs[1] and sorted(pairs[0]) == sorted(pairs[1])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"simulated": None}, "Give --data.data_dir"),
        ({"data_dir": "no/such/folder"}, "does not exist"),
        ({"val_split": 0.9}, "add up to less than 1"),
        ({"folds": 3, "fold": 3}, "counted from 0"),
        ({"folds": 3, "split": "time"}, "cannot be combined"),
        ({"folds": 3, "test_dir": "x"}, "folds and test_dir both"),
        ({"derivatives": 3}, "0, 1 or 2"),
        ({"crop_seconds": 8}, "at most a window"),
        ({"format": "dicom"}, "must be one of"),
        ({"band": (0.5, 70)}, "band is"),
        ({"simulated": 2}, "Too few subjects"),
    ],
)
def test_bad_options(settings, cause):
    with pytest.raises(UserError, match=cause):
        BloodPressureDataModule(**{"simulated": 5} | settings).train_dataloader()
