"""Run folders and checkpoints at URLs, on a mock of S3 that listens on loopback."""

import logging
import os
import signal
import uuid
from functools import partial
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_app.checkpoints import read_weights
from lightning_app.checkpoints.reading import read_checkpoint
from lightning_app.cli import main
from tests.cli.test_secrets import CODE, GUARDED, SECRET
from tests.strategies.harness import assert_same_weights, each_kind, init_process_group

LAST = "own/version_0/checkpoints/last.ckpt"


@pytest.fixture(scope="module")
def server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "testing")
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    environment = keys | {
        "AWS_ENDPOINT_URL": url,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with mock.patch.dict(os.environ, environment):
        yield environment
    server.stop()


@pytest.fixture
def bucket(server):
    fsspec.filesystem("s3").mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


def listed(url):
    (fs := fsspec.filesystem("s3")).invalidate_cache()
    return sorted(name.removeprefix(url.removeprefix("s3://") + "/") for name in fs.find(url))


def no_url_became_a_folder():
    return not [path for path in Path().iterdir() if ":" in path.name]


@pytest.mark.slow
def test_the_blood_pressure_reports_go_to_a_url(cli, bucket):
    config = Path(__file__).parents[2] / "configs/blood_pressure_simulated.yaml"
    job = f"--config {config} --data.simulated 40 --data.cache_dir cache --trainer.max_steps 2"
    for command in ("fit", "test --ckpt_path last", "crossval --folds 2"):
        cli(f"{command} {job} --trainer.default_root_dir {bucket}")
    assert sum(name.endswith("report.html") for name in listed(bucket)) == 2 and no_url_became_a_folder()


@each_kind
def test_a_run_trains_resumes_tests_predicts_and_exports_at_a_url(cli, bucket, sharded):
    job = f"--config own.yaml --trainer.default_root_dir {bucket} --trainer.strategy.sharded_checkpoints {sharded}"
    assert "starting afresh" in cli(f"fit {job} --ckpt_path last --trainer.max_steps 4").out
    assert cli(f"fit {job} --ckpt_path last").out.endswith(f"{bucket}/own/version_0\n")
    cli(f"test --ckpt_path last --trainer.default_root_dir {bucket}")
    cli(f"predict --ckpt_path {bucket}/{LAST}")
    cli(f"export --ckpt_path {bucket}/{LAST} --output {bucket}/net.safetensors")
    names = {name.split("/")[2] for name in listed(bucket) if "/" in name}
    assert names >= {"config.yaml", "checkpoints", "metrics.json", "predictions.csv"}
    assert "net.safetensors" in listed(bucket) and no_url_became_a_folder() and not Path("runs").exists()
    assert len([name for name in listed(bucket) if "checkpoints" in name]) == (3 if sharded else 1)

    cli("fit --config own.yaml")
    assert_same_weights(read_weights(f"{bucket}/{LAST}"), read_weights(f"runs/{LAST}"), tolerance=0)
    fsspec.filesystem("s3").get(f"{bucket}/own/version_0/events.*", "events/")
    assert [event.step for event in EventAccumulator("events").Reload().Scalars("loss")] == [*range(6)]


def test_two_runs_cannot_claim_one_folder(bucket):
    from lightning_app.callbacks.run_logger import claim_folder
    from lightning_app.locations import location

    with mock.patch("lightning_app.callbacks.run_logger.versions", return_value={}):  # Both have listed none.
        assert [claim_folder(location(bucket) / "job").name for _ in range(2)] == ["version_0", "version_1"]


def test_each_rank_writes_and_reads_its_own_shard(run_on_ranks, server, bucket, cli):
    job = f"fit --config own.yaml --trainer.devices 2 --trainer.default_root_dir {bucket} --ckpt_path last"
    job += " --trainer.strategy.sharded_checkpoints true"
    fsdp = job.replace("--trainer.strategy.", "--trainer.strategy fsdp --trainer.strategy.")

    def train():
        os.environ.update(server)
        init_process_group(2)
        assert main([*fsdp.split(), "--trainer.max_epochs", "1"]) == 0
        dist.barrier()
        assert main(fsdp.split()) == 0

    run_on_ranks(train, 2)
    cli("fit --config own.yaml")
    assert [name[-12:] for name in listed(bucket) if "distcp" in name] == ["__0_0.distcp", "__1_0.distcp"]
    assert_same_weights(read_weights(f"{bucket}/{LAST}"), read_weights(f"runs/{LAST}"))


def status_of(function):
    """For a rank, whose copy takes no time to import."""
    if (child := os.fork()) == 0:
        try:
            function()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fit_and_die(line, environment, uploads):
    """Is killed as it is about to complete the upload of so many files of checkpoints."""
    from s3fs import S3File

    def commit(file, as_usual=S3File.commit, done=[]):  # noqa: B006
        done += ["checkpoints" in file.path]
        if sum(done) == uploads:
            os.kill(os.getpid(), signal.SIGKILL)
        as_usual(file)

    os.environ.update(environment)
    with mock.patch.object(S3File, "commit", commit):
        main(line.split())


@pytest.mark.parametrize(("sharded", "uploads", "step"), [(False, 3, 2), (True, 3, None), (True, 7, 2), (True, 9, 2)])
def test_a_kill_during_a_save_leaves_the_previous_checkpoint(cli, run_on_ranks, server, bucket, sharded, uploads, step):
    line = f"fit --config own.yaml --trainer.default_root_dir {bucket} --ckpt_path last"
    line += f" --last_checkpoint.every_n_steps 1 --trainer.strategy.sharded_checkpoints {sharded}"
    [status] = run_on_ranks(partial(status_of, partial(fit_and_die, line, server, uploads)), 1)
    assert status == -signal.SIGKILL
    assert step is None or read_checkpoint(f"{bucket}/{LAST}")["global_step"] == step
    said = cli(line).out
    assert ("starting afresh" in said) == (step is None)
    cli("fit --config own.yaml")
    assert_same_weights(read_weights(f"{said.split()[-1]}/checkpoints/last.ckpt"), read_weights(f"runs/{LAST}"), 0)


def test_a_config_at_a_url_has_no_secret(cli, bucket):
    Path("mine.py").write_text(Path("mine.py").read_text() + CODE)
    cli(f"{GUARDED} --trainer.default_root_dir {bucket}")
    contents = fsspec.filesystem("s3").cat(bucket, recursive=True, on_error="omit").values()
    assert any(b"# Left out: data.token" in one for one in contents)
    assert not any(SECRET.encode() in one for one in contents)


def test_other_urls_work_or_are_refused(cli, refused, bucket):
    cli(f"fit --config own.yaml --trainer.default_root_dir file://{Path.cwd()}/away")
    assert read_checkpoint(f"file://{Path.cwd()}/away/{LAST}")["global_step"] == 6
    keeper = "--trainer.callbacks ModelCheckpoint --trainer.callbacks.dirpath memory://bucket/best"
    cli(f"fit --config own.yaml {keeper} --trainer.strategy.sharded_checkpoints true")
    assert read_checkpoint("memory://bucket/best/epoch=1-step=6.ckpt")["global_step"] == 6
    assert "cannot be reached" in refused("fit --config own.yaml --trainer.default_root_dir nosuch://a/b")
    assert "bucket does not exist" in refused(f"fit --config own.yaml --trainer.default_root_dir {bucket}-typo/runs")
    assert "does not exist" in refused(f"test --ckpt_path {bucket}/none.ckpt")
    assert "is a URL" in refused(f"export --ckpt_path last --output {bucket}/model/")
    assert no_url_became_a_folder()
