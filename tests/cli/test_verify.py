from datetime import timedelta
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import MeanMetric

from lightning_app import strategies
from lightning_app.verification import causes, verify
from lightning_app.verification.comparing import (
    Verdict,
    compare_gradients,
    compare_logged,
    compare_losses,
    compare_states,
)
from tests.strategies.harness import init_process_group, on_ranks
from tests.strategies.modules import Base

CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 5.0])
LOSSES = {
    "mean": F.cross_entropy,
    "summed": partial(F.cross_entropy, reduction="sum"),
    "class-weighted": partial(F.cross_entropy, weight=CLASS_WEIGHTS),
    "masked by hand": lambda out, labels: F.cross_entropy(out, labels, reduction="none")[labels > 0].mean(),
    "coupled": lambda out, labels: F.cross_entropy(out @ out.T, torch.arange(len(out))),
    "random": lambda out, labels: F.cross_entropy(out + torch.randn_like(out), labels),
}


class Network(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), norm(8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 8))
        self.head = nn.Linear(8, 3)

    def forward(self, rows):
        return self.head(F.dropout(self.layers(rows), 0.3, self.training))


class Module(L.LightningModule):
    def __init__(self, loss="mean", norm=nn.LayerNorm, optimizer=torch.optim.Adam):
        super().__init__()
        self.net, self.mean = Network(norm), MeanMetric()
        self.loss, self.optimizer = LOSSES[loss], optimizer

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.net(batch[0]), batch[1])
        self.mean(loss.detach(), self.batch_weight(batch) if hasattr(self, "batch_weight") else len(batch[1]))
        self.log("loss", self.mean, on_epoch=True, on_step=False)
        return loss

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class StatesItsWeight(Module):
    def batch_weight(self, batch):
        return CLASS_WEIGHTS[batch[1]].sum()


class DrawsNoise(Module):
    """It optimizes by itself and starts from noise, as a GAN does."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(self.net(torch.randn_like(batch[0])), batch[1]))
        self.optimizers().step()


def check(module=Module, strategy="DDPStrategy", own_sampler=False, options=None, whole_batch=True, **arguments):
    def build():
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(27, 4), torch.tensor([0, 0, 1, 0, 2, 0, 0, 1, 1, 2, 2, 1, 2, 1] * 2)[:27])
        sampler = DistributedSampler(data, 2, torch.distributed.get_rank()) if own_sampler else None
        return module(**arguments), DataLoader(data, batch_size=7 if own_sampler else 14, sampler=sampler)

    return verify(
        build, getattr(strategies, strategy)(whole_batch=whole_batch), accelerator="cpu", devices=2, **options or {}
    )


SOUND = {
    "ddp": {},
    "fsdp": {"strategy": "FSDP2Strategy"},
    "pipeline": {"strategy": "PipelineStrategy"},
    "bf16": {"options": {"precision": "bf16-mixed"}},
    "accumulated and clipped": {
        "optimizer": torch.optim.SGD,
        "options": {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01},
    },
    "stated weight": {"module": StatesItsWeight, "loss": "class-weighted", "whole_batch": False},
    "shares": {"strategy": "PipelineStrategy", "whole_batch": False},
}
UNSOUND = {
    "batch norm": ({"norm": nn.BatchNorm1d}, causes.BATCH_NORM),
    "summed": ({"loss": "summed"}, causes.SUMMED),
    "summed, sgd": ({"loss": "summed", "optimizer": torch.optim.SGD}, causes.SUMMED),
    "summed, pipeline": ({"loss": "summed", "strategy": "PipelineStrategy"}, causes.SUMMED),
    "masked by hand": ({"loss": "masked by hand"}, causes.UNEVEN),
    "masked by hand, fsdp": ({"loss": "masked by hand", "strategy": "FSDP2Strategy"}, causes.UNEVEN),
    "coupled": ({"loss": "coupled"}, causes.COUPLED),
    "random": ({"loss": "random"}, causes.RANDOM),
    "random, manual": ({"module": DrawsNoise}, causes.RANDOM),
    "random, with batch norm in sync": (
        {"module": DrawsNoise, "norm": nn.BatchNorm1d, "options": {"sync_batchnorm": True}},
        causes.RANDOM,
    ),
    "own sampler": ({"own_sampler": True}, causes.OWN_SAMPLER),
}


@on_ranks(2)
@pytest.mark.parametrize("case", SOUND)
def test_a_sound_module_passes_with_its_dropout_off(processes, case):
    verdict = check(**SOUND[case])
    assert verdict.passed, str(verdict)
    names = {name for name, _ in Module().named_parameters()}
    for quantity, compared in (("loss", {""}), ("gradient", names), ("weight", names)):
        for step in (1, 2, 3, 4):
            assert {d.name for d in verdict.differences if (d.quantity, d.step) == (quantity, step)} == compared


@on_ranks(2)
@pytest.mark.parametrize("case", UNSOUND)
def test_each_cause_fails_and_is_named(processes, case):
    init_process_group(processes)
    verdict = check(**UNSOUND[case][0], whole_batch=False)
    assert not verdict.passed and causes.NOT_FOR_SHARES in verdict.notes
    assert verdict.causes == [UNSOUND[case][1]]
    assert verdict.largest("gradient")[0].relative > 10 * verdict.tolerance


@on_ranks(2)
@pytest.mark.parametrize("case", ["batch norm", "summed", "masked by hand", "coupled", "random", None])
def test_the_default_passes_and_says_whether_shares_would(processes, case):
    arguments, cause = UNSOUND.get(case, ({}, "is a mean over samples"))
    verdict = check(**arguments)
    assert verdict.passed and cause in verdict.notes[-1], str(verdict)


@on_ranks(2)
def test_an_optimizer_that_takes_another_step_is_named(processes):
    class Wrapped(torch.optim.SGD):
        """It takes a longer step once a strategy of ours has wrapped it."""

        def step(self, closure=None):
            self.param_groups[0]["lr"] = 0.5 if "step" in vars(self) and "zero_grad" in vars(self) else 0.1
            return super().step(closure)

    assert check(strategy="FSDP2Strategy", optimizer=Wrapped).causes == [causes.OPTIMIZER.format("Wrapped")]


def test_a_missing_gradient_a_wrong_update_and_nan_all_fail():
    ones, moved = {"w": torch.ones(3)}, {"w": torch.full((3,), 1.001)}
    assert not Verdict(1e-3, [*compare_gradients(1, {}, ones, 1e-3)]).passed
    assert not Verdict(1e-3, [*compare_states("weight", 1, {"w": torch.full((3,), 1.0011)}, moved, ones, 1e-3)]).passed
    assert not Verdict(1e-3, [compare_losses(1, float("nan"), 1.0)]).passed


def test_a_missing_or_nearly_right_value_fails_and_equal_infinities_pass():
    assert not Verdict(1e-3, [*compare_logged({}, {"val": [(1, 0.0)]}, 1e-3)]).passed
    assert not Verdict(1e-3, [*compare_logged({"rms": [(1, 1.0005)]}, {"rms": [(1, 1.0)]}, 1e-3)]).passed
    mask = {"mask": torch.tensor([0, -torch.inf]), "count": torch.tensor(10_000)}
    assert Verdict(1e-3, [*compare_states("buffer", 1, mask, mask, mask, 1e-3)]).passed
    assert not Verdict(
        1e-3, [*compare_states("buffer", 1, mask | {"count": torch.tensor(10_001)}, mask, mask, 1e-3)]
    ).passed


def test_the_command_reports_by_name_and_sets_its_exit_status(cli, folder):
    result = cli("verify --config job.yaml --steps 4")
    assert (result.err, result.warnings) == ("", [])
    assert all(text in result.out for text in ("4 steps", "dropout turned off", "model.layers.0.weight", "PASSED"))
    (folder / "noisy.py").write_text(
        "import random, mine\n"
        "class Noisy(mine.Regression):\n"
        "    def forward(self, rows): return self.net(rows + random.SystemRandom().random())\n"
    )
    assert "random numbers" in cli("verify --config own.yaml --model noisy.Noisy", status=1).out
    assert not (folder / "runs").exists()


@on_ranks(2)
def test_the_ranks_can_make_a_group_after_a_job_that_prepares_its_data(processes):
    class Prepares(Base):
        def prepare_data(self):
            pass

        def train_dataloader(self):
            return self.loader()

    assert verify(
        lambda: (Prepares(), None), strategies.DDPStrategy(timeout=60), accelerator="cpu", devices=processes
    ).passed
    assert torch.distributed.new_group(timeout=timedelta(seconds=20)).size() == processes
