import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_app.checkpoints import read_weights
from lightning_app.cli.init import shipped_configs
from lightning_app.tasks import Classifier
from tests.release import jobs

RUN = Path("runs/job/version_0")
LAST = RUN / "checkpoints/last.ckpt"
NEVER_SAVES = '{"class_path":"lightning_app.callbacks.LastCheckpoint","init_args":{"every_n_steps":0}}'
OWN_RUN = Path("runs/own/version_0")


def metrics(run=RUN):
    return json.loads((run / "metrics.json").read_text())


def printed_config(cli, line):
    return yaml.safe_load(cli(f"{line} --print_config").out)


def test_help_and_init_do_not_import_torch(folder):
    code = (
        "import contextlib, sys; from lightning_app.cli import main; main(['init'])\n"
        "with contextlib.suppress(SystemExit): main(['--help'])\n"
        "assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "crossval" in result.stdout


def test_init_writes_every_config_and_overwrites_none(cli):
    Path("configs").mkdir()
    Path("configs/digits.yaml").write_text("mine")
    cli("init")
    names = [{path.relative_to(root) for path in root.rglob("*.yaml")} for root in (Path("configs"), shipped_configs())]
    assert names[0] == names[1]
    assert Path("configs/digits.yaml").read_text() == "mine"


def test_a_run_fills_its_folder_quietly_and_later_commands_need_only_the_checkpoint(cli):
    fit = cli("fit --config job.yaml")
    lines = fit.out.splitlines()
    assert (fit.err, fit.warnings, lines[-1]) == ("", [], str(RUN))
    assert len(set(lines)) == len(lines)
    first_config = (RUN / "config.yaml").read_text()
    events = EventAccumulator(str(RUN)).Reload()
    assert [event.value for event in events.Scalars("LearningRate/train")] == pytest.approx([0.01] * 6)
    assert all(event.value > 0 for event in events.Scalars("SamplesPerSecond/train"))

    for command in ("test", "validate", "predict"):
        result = cli(f"{command} --ckpt_path {LAST}")
        assert (result.err, result.warnings, result.out.splitlines()[-1]) == ("", [], str(RUN))
    assert (RUN / "config.yaml").read_text() == first_config
    assert metrics().keys() >= {"Loss/train", "Loss/val", "Accuracy/test"}
    assert metrics()["Samples/test"] == 20
    rows = list(csv.DictReader((RUN / "predictions.csv").read_text().splitlines()))
    assert (len(rows), list(rows[0])) == (20, ["index", "prediction", "probability"])

    cli(f"test --ckpt_path {LAST} --data.rows 13")
    assert metrics()["Samples/test"] == 13
    task = Classifier.load_from_checkpoint(LAST)
    torch.testing.assert_close(task.state_dict(), read_weights(LAST))


def test_a_users_module_needs_no_hyperparameters_and_predicts_in_order(cli):
    cli(
        "fit --model mine.Regression --model.width 7 --data mine.Points --data.rows 9 --trainer.max_epochs 1 --name own"
    )
    cli("test --ckpt_path last")
    assert metrics(OWN_RUN)["rows"] == 9
    cli("predict --name own --ckpt_path last")
    rows = list(csv.DictReader((OWN_RUN / "predictions.csv").read_text().splitlines()))
    assert [float(row["first"]) for row in rows] == [3 * row / 32 for row in range(9)]
    assert {row["note"] for row in rows} == {"'=1+1"}
    assert torch.load(OWN_RUN / "predictions.pt")["image"].shape == (9, 2, 3)


def test_pretrained_weights_serve_test_and_are_not_needed_once_there_is_a_checkpoint(cli):
    torch.save({"layers.0.weight": torch.zeros(1, 8), "layers.0.bias": torch.zeros(1)}, "zero.pth")
    job = "--config job.yaml --model.model.sizes [8,1] --model.pretrained zero.pth"
    cli(f"test {job} --name bare")
    assert metrics(Path("runs/bare/version_0"))["Loss/test"] == pytest.approx(0.693147)
    cli(f"fit {job}")
    Path("zero.pth").unlink()
    cli(f"test --ckpt_path {LAST}")
    assert Classifier.load_from_checkpoint(LAST).model.layers[0].weight.any()
    cli(f"fit {job} --ckpt_path last --trainer.max_epochs 3")


def test_a_torchvision_factory_is_a_network(cli):
    from lightning_app.checkpoints.settings import build
    from lightning_app.cli.job import JobCLI

    arguments = "--model lightning_app.tasks.Classifier --model.model torchvision.models.squeezenet1_1"
    job = JobCLI("fit", [*arguments.split(), "--model.model.num_classes", "3"])
    stored = yaml.safe_load(job.parser.dump(job.config))["model"]
    for task in (job.build_modules()[0], build(stored, Classifier, {}, "x.ckpt")):
        assert task(torch.zeros(2, 3, 32, 32)).shape == (2, 3)


def test_an_optimizer_keeps_its_own_defaults(cli):
    optimizer = printed_config(cli, "fit --config job.yaml")["model"]["init_args"]["optimizer"]
    assert optimizer["init_args"]["weight_decay"] == 0.01


@pytest.mark.parametrize(
    ("in_config", "arguments", "name"),
    [
        (None, "", "DDPStrategy"),
        (None, "--trainer.strategy fsdp", "FSDP2Strategy"),
        (None, "--trainer.strategy lightning_app.strategies.FSDP2Strategy", "FSDP2Strategy"),
        ("pipeline", "", "PipelineStrategy"),
        ("fsdp", "--trainer.strategy=pipeline", "PipelineStrategy"),
        ("{class_path: lightning_app.strategies.DDPStrategy, init_args: {timeout: 99}}",
         "--trainer.strategy fsdp", "FSDP2Strategy"),
    ],
)  # fmt: skip
def test_strategies_go_by_name_and_take_options_after_it(cli, in_config, arguments, name):
    Path("overlay.yaml").write_text(f"trainer: {{strategy: {in_config}}}" if in_config else "name: job")
    line = f"fit --config job.yaml --config overlay.yaml {arguments} --trainer.strategy.timeout 7"
    strategy = printed_config(cli, line)["trainer"]["strategy"]
    assert (strategy["class_path"].rpartition(".")[2], strategy["init_args"]["timeout"]) == (name, 7)


@pytest.mark.parametrize("option", ["--trainer.strategy auto", "--trainer.logger false", "--trainer.fast_dev_run 1"])
def test_lightnings_own_options_work(cli, option):
    cli(f"fit --config job.yaml {option}")
    assert LAST.exists() == ("fast_dev_run" not in option)
    assert any(RUN.glob("events.*")) == ("auto" in option)


def test_help_comes_from_docstrings(cli):
    assert "--last_checkpoint.every_n_minutes" in cli("fit --help").out
    assert "spread evenly" in " ".join(cli("fit --model.help lightning_app.tasks.Classifier").out.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit", "--config"),
        ("fit --config job.yaml --trainer.max_epoch 3", "max_epoch"),
        ("fit --config job.yaml --data.batch_size many", "batch_size"),
        ("fit --config job.yaml --model.model nowhere.Net", "nowhere"),
        ("fit --model mine.py", "mine.ClassName"),
        ("fit --config configs/absent.yaml", "lightning-app init"),
        ("fit --config broken.yaml", "broken.yaml"),
        ("fit --config job.yaml --trainer.strategy fdsp", "fdsp"),
        ("fit --config job.yaml --trainer.accelerator gpu --trainer.devices 99", "needs 99 GPUs"),
        ("fit --config job.yaml --trainer.devices 0", "--trainer.devices"),
        ("fit --config job.yaml --model.optimizer.lr -1", "learning rate"),
        ("fit --config job.yaml --trainer.default_root_dir job.yaml/runs", "--trainer.default_root_dir"),
        ("fit --config job.yaml --name ../elsewhere", "--name"),
        ("fit --config job.yaml --model.model.sizes [8]", "two or more positive widths"),
        ("fit --config job.yaml --model.pretrained absent.pth", "absent.pth does not exist"),
        ("fit --config job.yaml --data.batch_size 0", "batch_size is 0"),
        ("fit --config job.yaml --data.rows 0 --ckpt_path last", "rows is 0"),
        ("fit --config job.yaml --last_checkpoint.every_n_steps 0", "must be above 0"),
        ("fit --config job.yaml --trainer.strategy pipeline --trainer.strategy.microbatches 0", "microbatches"),
        (f"fit --config job.yaml --trainer.callbacks+={NEVER_SAVES}", "must be above 0"),
        ("test --ckpt_path absent.ckpt", "absent.ckpt does not exist"),
        ("test --ckpt_path broken.yaml", "damaged"),
        ("test --config job.yaml --ckpt_path last", "Run fit first"),
    ],
)
def test_bad_input_gives_one_message_and_leaves_no_run(cli, line, message):
    Path("broken.yaml").write_text("trainer: {max_epochs: [")
    error = cli(line, status=1).err
    assert message in error
    assert error.startswith("Error: ")
    assert "Traceback" not in error
    assert not RUN.exists()


@pytest.mark.parametrize(
    ("text", "cause"), [("", "is empty"), ('{"a": 1', "not valid JSON"), ("[1]", "numbers by name")]
)
def test_a_spoilt_metrics_file_is_named_before_any_work_and_kept(refused, text, cause):
    jobs.copy_stored()
    path = jobs.run_folder("file") / "metrics.json"
    path.write_text(text)
    error = refused(f"fit --ckpt_path {jobs.last('file')}")
    assert str(path) in error and cause in error
    assert (path.read_text(), jobs.weights("file")) == (text, jobs.expected("file")["weights"])


@pytest.mark.parametrize(("option", "base"), [("data", "LightningDataModule"), ("trainer.callbacks", "Callback")])
def test_a_bug_in_a_constructor_keeps_its_own_traceback_only(cli, option, base):
    code = f"import lightning as L\nclass It(L.{base}):\n    def __init__(self): {{}}['absent']"
    Path(f"buggy{base}.py").write_text(code)
    error = cli(f"fit --config job.yaml --{option} buggy{base}.It", status=1).err
    assert error.count("Traceback") == 1 and error.rstrip().endswith("KeyError: 'absent'")


def test_a_bug_in_the_users_code_keeps_its_traceback(cli):
    error = cli("fit --config own.yaml --model.fail_on_rank 0", status=1).err
    assert 'mine.py", line' in error
    assert error.rstrip().endswith("ZeroDivisionError: a bug of my own")


@pytest.mark.slow
def test_a_digits_run_imports_nothing_of_blood_pressure(cli):
    cli("init")
    code = (
        "import sys; from lightning_app.cli import main\n"
        "assert main('fit --config configs/digits.yaml --trainer.devices 1 --trainer.max_steps 1'.split()) == 0\n"
        "print([name for name in sys.modules if 'blood_pressure' in name or name in ('wfdb', 'h5py')])"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "[]"


def test_earlier_predictions_and_a_checkpoints_permissions_are_kept(cli):
    folder, last = Path("runs/job/version_0"), "--ckpt_path runs/job/version_0/checkpoints/last.ckpt"
    cli("fit --config job.yaml")
    texts = []
    for rows in (20, 20, 30):
        cli(f"predict {last} --data.rows {rows}")
        texts.append((folder / "predictions.csv").read_text())
    (folder / "checkpoints/last.ckpt").chmod(0o640)
    cli(f"fit {last} --trainer.max_epochs 3")
    assert [path.read_text() for path in sorted(folder.glob("earlier/*"))] == texts[1:] and texts[1] != texts[2]
    assert not (folder / "predictions.csv").exists()
    assert (folder / "checkpoints/last.ckpt").stat().st_mode & 0o777 == 0o640
