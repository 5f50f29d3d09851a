"""What users stored with a release opens, predicts and resumes as it did then. write.py made the files."""

import os
import shutil
from pathlib import Path
from unittest import mock

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
import yaml
from safetensors import safe_open
from safetensors.torch import load_file

from lightning_app.checkpoints import load_pretrained
from lightning_app.data import BloodPressureDataModule
from lightning_app.data.token_cache import Tokens
from lightning_app.models import MLP, BloodPressureLSTM
from lightning_app.tasks import Classifier, Task
from tests.release import jobs
from tests.release.jobs import JOBS, STORED, assert_close, expected, last, run_folder
from tests.strategies.harness import init_process_group, on_ranks

each_job = pytest.mark.parametrize("job", JOBS)


@pytest.fixture
def stored(folder):
    jobs.copy_stored()


def leaves(config, name=""):
    if not isinstance(config, dict):
        return {name: config}
    return {key: leaf for part, value in config.items() for key, leaf in leaves(value, f"{name}.{part}").items()}


@each_job
def test_a_checkpoint_opens_in_python_with_the_same_weights(stored, job):
    task = Task.load_from_checkpoint(last(job))
    assert {name: tensor.tolist() for name, tensor in task.state_dict().items()} == expected(job)["weights"]


@each_job
def test_a_checkpoint_alone_predicts_and_tests_the_same_values(cli, stored, job):
    if "predictions" in expected(job):
        cli(f"predict --ckpt_path {last(job)}")
        assert_close(jobs.predictions(job), expected(job)["predictions"])
    cli(f"test --ckpt_path {last(job)}")
    wanted = {name: value for name, value in expected(job)["test"].items() if name.startswith(("Loss", "MAE", "Acc"))}
    assert wanted
    assert_close({name: jobs.metrics(job)[name] for name in wanted}, wanted)


@each_job
def test_a_checkpoint_alone_resumes_in_one_process_to_the_same_weights(cli, stored, job):
    cli(f"fit --ckpt_path {last(job)}")
    assert_close(jobs.weights(job), expected(job)["resumed"])


@on_ranks(2)
@pytest.mark.parametrize("job", [job for job, (_, layout, _) in JOBS.items() if "devices 2" in layout])
def test_a_run_resumes_in_its_layout_from_its_config_to_the_same_weights(processes, job):
    init_process_group(processes)
    if dist.get_rank() == 0:
        jobs.copy_stored()
    dist.barrier()
    with mock.patch.dict(os.environ):
        jobs.command(f"fit --config {run_folder(job)}/config.yaml --ckpt_path {last(job)}")
    dist.barrier()
    assert_close(jobs.weights(job), expected(job)["resumed"])


@pytest.mark.parametrize("job", ["file", "blood_pressure", "blood_pressure_2"])
def test_a_config_trains_afresh_to_the_same_weights_files_and_metric_names(cli, stored, job):
    shutil.copy(run_folder(job) / "config.yaml", "saved.yaml")
    shutil.rmtree("runs")
    cli("fit --config saved.yaml")
    assert_close(jobs.weights(job), expected(job)["resumed"])
    for command in ("predict", "test"):
        cli(f"{command} --ckpt_path {last(job)}")
    assert set(expected(job)["metric_names"]) - set(jobs.metrics(job)) == set()
    assert set(expected(job)["files"]) - {path.name for path in run_folder(job).iterdir()} <= {"config_fit.yaml"}


@each_job
def test_every_key_of_a_config_keeps_its_value(cli, stored, job):
    config = run_folder(job) / "config.yaml"
    released, today = (
        leaves(yaml.safe_load(text)) for text in (config.read_text(), cli(f"fit --config {config} --print_config").out)
    )
    for key, value in released.items():
        upgraded = {"check_division": "gone", "find_unused_parameters": "gone", "whole_batch": True, "schedule": None}
        assert today.get(key, "gone") == upgraded.get(key.removeprefix(".trainer.strategy.init_args."), value), key


def test_a_config_of_today_keeps_what_were_the_earlier_defaults(cli, stored):
    options = "--trainer.strategy.whole_batch false --trainer.strategy.schedule 1f1b"
    Path("today.yaml").write_text(
        text := cli(f"fit --config {run_folder('pipeline_2')}/config.yaml {options} --print_config").out
    )
    assert "whole_batch: false" in text and cli("fit --config today.yaml --print_config").out == text


def test_a_stock_trainer_reads_a_file(stored):
    task = Classifier(MLP([5, 7, 4, 2]))
    rows = torch.utils.data.DataLoader(torch.zeros(2, 5))
    L.Trainer(accelerator="cpu", barebones=True).predict(task, rows, ckpt_path=last("pipeline"), weights_only=True)
    assert {name: tensor.tolist() for name, tensor in task.state_dict().items()} == expected("pipeline")["weights"]


@pytest.mark.parametrize("cache", ["cache", "windows"], ids=["version 1", "version 2"])
def test_the_window_cache_is_carried_over_to_the_same_windows_and_left_whole(stored, cache):
    (entry,) = Path(cache).iterdir()
    data = BloodPressureDataModule(simulated=5, step_seconds=35.0, cache_dir=cache)
    found = torch.cat([batch[0] if isinstance(batch, tuple | list) else batch for batch in data.predict_dataloader()])
    np.testing.assert_allclose(found.numpy().ravel(), np.fromfile(entry / "inputs.f32", "<f4"), rtol=0, atol=1e-6)
    assert all(file.read_bytes() == (STORED / file).read_bytes() for file in entry.iterdir())


def test_the_token_cache_opens_with_the_tokens_of_its_text(stored):
    from transformers import AutoTokenizer

    (entry,) = Path("tokens").iterdir()
    tokens, tokenizer = Tokens(entry), AutoTokenizer.from_pretrained("tiny")
    wanted = [*tokenizer.encode(Path("play.txt").read_text(encoding="utf-8")), tokenizer.eos_token_id]
    assert tokens.read(0, len(tokens)).tolist() == wanted


def test_a_lora_run_exports_its_adapters(cli, stored):
    cli(f"export --ckpt_path {last('lora')} --output adapter/")
    found = {name: tensor.tolist() for name, tensor in load_file("adapter/adapter_model.safetensors").items()}
    stored_weights = expected("lora")["weights"].items()
    assert found == {n.removeprefix("model.").replace(".default", ""): w for n, w in stored_weights if "lora_" in n}


def test_a_blood_pressure_export_still_loads_and_a_new_one_has_its_metadata(cli, stored):
    cli(f"export --ckpt_path {last('blood_pressure_2')} --output new.safetensors")
    with safe_open(STORED / "pressure.safetensors", "pt") as released, safe_open("new.safetensors", "pt") as today:
        assert released.metadata()["blood_pressure_version"] == "1"
        for name in ("input_layout", "preparation", "polarity"):
            assert today.metadata()[name] == released.metadata()[name]
    network = BloodPressureLSTM(strides=[8, 4], width=4, hidden=3, layers=1)
    load_pretrained(network, STORED / "pressure.safetensors")
    found = {name: tensor.tolist() for name, tensor in network.state_dict(prefix="model.").items()}
    assert found == {name: expected("blood_pressure_2")["weights"][name] for name in found}
