"""An exported network, fed as its metadata says, gives the estimates of predict."""

import json
from unittest.mock import ANY

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch

from lightning_app.blood_pressure import (
    Preparation,
    estimate_pressures,
    prepare_signal,
    simulate_recording,
    write_cohort,
)
from lightning_app.cli import main
from lightning_app.tasks import BloodPressureRegressor

LSTM = "--model.model lightning_app.models.BloodPressureLSTM --model.model.channels 2 --model.model.beat_hidden 4"
NETWORKS = {
    "channels_first": f"{LSTM} --model.model.hidden 4 --model.model.layers 1 --data.derivatives 1",
    "channels_last": "--model.model tests.blood_pressure_model.networks.OneTensor",
}
DATA = "--data.simulated 5 --data.window_seconds 3 --data.crop_seconds 1 --data.band [0.5,10]"
CPU = "--trainer.accelerator cpu --trainer.devices 1"


@pytest.mark.slow
@pytest.mark.parametrize("layout", NETWORKS)
def test_onnx_gives_the_estimates_of_predict(layout, tmp_path, monkeypatch):
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    recording = simulate_recording(9, seconds=16, rate=200)
    write_cohort("new", [recording])
    job = "--model lightning_app.tasks.BloodPressureRegressor --data lightning_app.data.BloodPressureDataModule"
    for command in (
        f"fit {job} {NETWORKS[layout]} --model.input_layout {layout} {DATA} --trainer.max_epochs 1 {CPU}",
        f"predict --ckpt_path last --data.data_dir new {CPU}",
        "export --ckpt_path last --output net.onnx",
        "export --ckpt_path last --output net.safetensors",
    ):
        assert main(command.split()) == 0

    session = runtime.InferenceSession("net.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    with safetensors.safe_open("net.safetensors", "pt") as file:
        assert file.metadata() == metadata | {"format": "pt", "lightning_app_crc32": ANY}
    inputs, windows = prepare_signal(recording.ppg, 200, Preparation(**json.loads(metadata["preparation"])))
    assert metadata["input_layout"] == layout and inputs.shape[::2] == (5, 375)
    sbp, dbp = session.run(["sbp", "dbp"], {"input": inputs if layout == "channels_first" else inputs.swapaxes(1, 2)})
    expected = pd.read_csv(next(tmp_path.rglob("predictions.csv")))
    np.testing.assert_allclose(np.c_[sbp, dbp], expected[["sbp", "dbp"]], atol=2e-3)
    np.testing.assert_allclose(
        dbp + json.loads(metadata["interval_half_widths"])["dbp"], expected["dbp_high"], atol=2e-3
    )
    found = estimate_pressures(metadata | {"blood_pressure_version": "1"}, (sbp, dbp), inputs, windows)
    np.testing.assert_allclose(found[["sbp", "dbp_high"]], expected[["sbp", "dbp_high"]], atol=2e-3)
    model = BloodPressureRegressor.load_from_checkpoint(next(tmp_path.rglob("last.ckpt")))
    assert model(torch.from_numpy(inputs))[0].std() > 2e-2  # So that the comparison tells windows apart.
