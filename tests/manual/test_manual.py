"""Every command in the README, the docs and the shipped configs runs, shortened, and so does every script."""

import json
import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import yaml

from lightning_app.data import DigitsDataModule
from lightning_app.models import LeNet5
from tests.manual.pages import PAGES, ROOT, commands, readers_folder, run_shortened, scripts
from tests.strategies.harness import on_ranks

JOBS = sorted(ROOT.glob("configs/*.yaml"))
OVERLAYS = sorted(ROOT.glob("configs/strategies/*.yaml"))


def name(value):
    return getattr(value, "name", None)


def metrics(folder):
    return json.loads(Path("runs", folder, "metrics.json").read_text())


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("page", [page for page in (*PAGES, ROOT / "Makefile") if commands(page)], ids=name)
def test_the_code_of_a_page(processes, page):
    with readers_folder(processes):
        for arguments in commands(page):
            run_shortened(arguments, processes)
        for script in scripts(page) if dist.get_rank() == 0 else []:
            exec(script, {"__name__": "__main__"})
    assert list(Path().rglob("last.ckpt"))


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("config", JOBS, ids=name)
def test_a_job_by_the_commands_at_its_top(processes, config):
    with readers_folder(processes):
        for arguments in commands(config):
            run_shortened(arguments, processes)
    values = metrics(f"{config.stem}/version_0").values()
    assert values and all(math.isfinite(value) for value in values)


def plain_digits():
    """The metrics of the shortened digits job, unshuffled, from a loop with no Trainer, strategy, task or scheduler."""
    (data := DigitsDataModule()).setup("fit")
    batches = [data.splits["train"].__getitems__(range(start, start + 64)) for start in (0, 64)]
    torch.manual_seed(0)
    network, losses = LeNet5(), []
    optimizer = torch.optim.AdamW(network.parameters())
    for rate, (images, labels) in zip((0.01, 0.01, 0.0075, 0.0025), 2 * batches, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        losses.append(F.cross_entropy(network(images), labels, label_smoothing=0.1))
        losses[-1].backward()
        optimizer.step()
    images, labels = data.splits["val"].__getitems__(range(64))
    logits = network.eval()(images)
    return {
        "Loss/train": (losses[2] + losses[3]).item() / 2,
        "Loss/val": F.cross_entropy(logits, labels).item(),
        "Accuracy/val": (logits.argmax(1) == labels).float().mean().item(),
        "Samples/val": 64,
    }


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize(
    ("processes", "overlay"),
    [(yaml.safe_load(path.read_text())["trainer"].get("devices", 2), path) for path in OVERLAYS],
    ids=name,
)
def test_an_overlay_gives_the_losses_of_a_plain_loop(processes, overlay):
    (arguments,) = commands(overlay)
    assert set(yaml.safe_load(overlay.read_text())["trainer"]) <= {"strategy", "devices"}
    unshuffled = mock.patch.object(DigitsDataModule, "train_dataloader", lambda data: data._loader("train"))
    with readers_folder(processes, data=False), unshuffled:
        run_shortened(arguments, processes)
    assert overlay.stem.partition("_")[0] in Path("runs/digits/version_0/config.yaml").read_text().lower()
    assert metrics("digits/version_0") == pytest.approx(plain_digits(), abs=1e-4)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
