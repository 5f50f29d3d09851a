"""The code in the README, the docs and the configs' opening comments, and a folder in which a reader would run it."""

import os
import re
import shlex
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from tests.strategies.harness import init_process_group

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A block is a file to save if the sentence before it ends with the file's name.
_BLOCK = re.compile(r"(?:`(\w+\.\w+)`:\n\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"(?:lightning-app|-m lightning_app) (.*)")


def scripts(page):
    return [code for name, language, code in _BLOCK.findall(page.read_text()) if language == "python" and not name]


def saved_files():
    return {name: code for page in PAGES for name, _, code in _BLOCK.findall(page.read_text()) if name}


def commands(path):
    """The arguments of each ``lightning-app`` command in a page's blocks, a config's comments or the Makefile."""
    text = path.read_text()
    if path.suffix == ".md":
        text = "".join(code for _, language, code in _BLOCK.findall(text) if language in ("bash", "sh"))
    return [shlex.split(line, comments=True) for line in _COMMAND.findall(text.replace("\\\n", " "))]


@contextmanager
def readers_folder(processes, data=True):
    """Fill the current folder with what the pages take for granted, with or without data. Every rank enters it."""
    from lightning_app.blood_pressure.simulation import simulate_cohort, simulate_recording, write_cohort
    from tests.jobs.fake_mnist import write_fake_mnist
    from tests.text.tiny import chat, make_tokenizer, prose, write_model, write_rows

    init_process_group(processes)
    if dist.get_rank() == 0:
        shutil.copytree(ROOT / "configs", "configs")
        shutil.copy(Path(__file__).with_name("flowers.py"), ".")
        for name, code in saved_files().items():
            Path(name).write_text(code)
    if dist.get_rank() == 0 and data:
        write_fake_mnist(Path("data"), train=400, test=20)
        cohort = write_cohort("RECORDINGS", simulate_cohort(10, seconds=70, rate=250))
        write_model("HuggingFaceTB/SmolLM2-135M")  # A folder of a model's name takes the place of its download.
        write_model("MODEL")
        make_tokenizer(template=True).save_pretrained(
            write_model("HuggingFaceTB/SmolLM2-135M-Instruct", max_position_embeddings=512)
        )
        Path("CONVERSATIONS").mkdir()
        write_rows("CONVERSATIONS/chats.jsonl", ({"messages": chat(seed, 2)} for seed in range(60)))
        write_rows("PAIRS", ({"prompt": prose(n), "chosen": prose(n + 1), "rejected": prose(9)} for n in range(1, 9)))
        Path("TEXT").write_text(prose(1000), encoding="utf-8")
        shutil.copytree(cohort, "PPG_BP_FOLDER")
        newcomer = write_cohort("newcomer", [simulate_recording(10, seconds=70, rate=250)])
        for name in ("recording.csv", "person.csv"):
            shutil.copy(min(newcomer.glob("simulated*.csv")), name)
    dist.barrier()
    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(Path("cache").resolve())),
        mock.patch.object(sys, "path", [*sys.path, str(Path.cwd())]),
    ):
        yield


def run_shortened(arguments, processes):
    from lightning_app.cli import main

    command = arguments[0]
    if "large.yaml" in arguments:  # The tiny model in its place has few positions.
        arguments = [*arguments, "--data.sequence_length", "16"]
    if command in ("init", "export", "plan") or arguments[-2].endswith("help"):
        if dist.get_rank() == 0:
            assert _status(main, arguments) == 0, arguments
    else:
        more = f"--trainer.accelerator cpu --trainer.num_nodes 1 --trainer.devices {processes}"
        if command in ("fit", "crossval"):
            more += " --trainer.max_epochs 2 --trainer.limit_train_batches 2 --trainer.limit_val_batches 1"
        if command == "crossval":
            more += " --folds 2"
        if "--trainer.strategy.shard_size" in arguments:
            more += f" --trainer.strategy.shard_size {processes}"
        if arguments[-1].endswith("pipeline_sharded.yaml"):  # Another test runs it on its four processes.
            more += " --trainer.strategy.shard_size 1"
        assert _status(main, [*arguments, *more.split()]) == 0, arguments
    dist.barrier()


def _status(main, arguments):
    try:
        return main(arguments)
    except SystemExit as stop:
        return stop.code
