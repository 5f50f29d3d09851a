"""Each sample counts once, in ``self.log``, torchmetrics and predictions, and the rest of Lightning still works."""

from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics.classification as metrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics import MetricCollection

from tests.strategies import modules as m
from tests.strategies.harness import (
    assert_same_weights,
    each_layout,
    on_ranks,
    plain_fit,
    stock_trainer,
    trainer_for,
    weights_of,
)


class Scored(m.Base):
    """Scores itself in every usual way."""

    def __init__(self):
        super().__init__()
        self.accuracy = metrics.MulticlassAccuracy(3, average="micro")
        self.collection = MetricCollection([metrics.MulticlassF1Score(3), metrics.MulticlassRecall(3)])
        self.ranking = metrics.MulticlassAUROC(3)  # It keeps every prediction in a list.

    def test_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.log("plain", (logits.argmax(1) == y).float().mean())
        self.log("count", float(len(y)), reduce_fx="sum")
        self.log("largest", logits.max(), reduce_fx="max")
        self.log("stated", F.cross_entropy(logits, y), batch_size=len(y), sync_dist=True)
        self.accuracy(logits, y)
        self.log("accuracy", self.accuracy)
        self.collection.update(logits, y)
        self.log_dict(self.collection)
        self.ranking.update(logits, y)

    def on_test_epoch_end(self):
        self.log("ranking", self.ranking.compute())
        self.ranking.reset()

    def predict_step(self, batch, batch_idx):
        return {"logits": self(batch[0]), "label": batch[1]}


def first_one_wrong(rows, batch):
    x = m.draw(rows, 6)
    y = Scored()(x).argmax(1)
    y[0] = (y[0] + 1) % 3
    return DataLoader(TensorDataset(x, y), batch_size=batch)


@on_ranks(2, 3)
@each_layout
@pytest.mark.parametrize(("rows", "batch"), [(5, 8), (1, 8), (9, 4)])
def test_metrics_are_those_of_one_process(processes, layout, rows, batch):
    loader = first_one_wrong(rows, batch)
    x, y = loader.dataset.tensors
    logits = Scored()(x).detach()
    [scores] = trainer_for(layout, processes).test(Scored(), loader, verbose=False)
    expected = {
        "plain": (rows - 1) / rows,
        "accuracy": (rows - 1) / rows,
        "count": rows,
        "largest": logits.max().item(),
        "stated": F.cross_entropy(logits, y).item(),
        "ranking": metrics.MulticlassAUROC(3, sync_on_compute=False)(logits, y).item(),
        "MulticlassF1Score": metrics.MulticlassF1Score(3, sync_on_compute=False)(logits, y).item(),
        "MulticlassRecall": metrics.MulticlassRecall(3, sync_on_compute=False)(logits, y).item(),
    }
    assert scores == pytest.approx(expected, abs=1e-6)


@on_ranks(2, 3)
@each_layout
def test_one_trainer_validates_fits_tests_predicts_and_fits_again(processes, layout):
    module, expected = Scored(), Scored()
    loader = module.loader()
    trainer = trainer_for(layout, processes, max_epochs=1)
    trainer.validate(module, loader, verbose=False)
    trainer.fit(module, loader, loader)
    [scores] = trainer.test(module, loader, verbose=False)
    predictions = trainer.predict(module, loader)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader, loader)
    weights = weights_of(trainer)

    plain_fit(expected, [list(loader)])
    x, y = loader.dataset.tensors
    assert scores["stated"] == pytest.approx(F.cross_entropy(expected(x), y).item(), abs=1e-5)
    torch.testing.assert_close(torch.cat([batch["logits"] for batch in predictions]), expected(x).detach())
    assert torch.equal(torch.cat([batch["label"] for batch in predictions]), y)
    plain_fit(expected, [list(loader)])  # A second fit builds a new optimizer, in Lightning as here.
    assert_same_weights(weights, expected.state_dict())


class Worsening(m.Base):
    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch) * 0 + [3, 1, 2, 2, 2, 0][self.current_epoch])


@on_ranks(2)
@each_layout
@pytest.mark.parametrize("sharded", [False, True])
def test_early_stopping_and_the_best_checkpoint_see_the_metric_on_every_rank(processes, layout, sharded):
    best = ModelCheckpoint("kept", "{epoch}", monitor="val", save_last=True)
    callbacks = [EarlyStopping("val", patience=2), best]
    options = {"max_epochs": 6, "callbacks": callbacks, "enable_checkpointing": True}
    trainer, module = trainer_for(layout, processes, {"sharded_checkpoints": sharded}, **options), Worsening()
    trainer.fit(module, module.loader(), module.loader())
    assert (trainer.current_epoch, best.best_model_score.item()) == (4, pytest.approx(1))
    assert sorted(path.name for path in Path("kept").iterdir()) == ["epoch=1.ckpt", "last.ckpt"]

    trainer.validate(module, module.loader(), ckpt_path="best", verbose=False)
    expected = Worsening()
    plain_fit(expected, [list(module.loader())] * 2)
    assert_same_weights(weights_of(trainer), expected.state_dict())


@on_ranks(2)
@each_layout
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_bf16_computes_in_bf16_and_stays_near_float32(processes, layout, precision):
    class Checked(m.Uneven):
        def forward(self, x):
            logits = super().forward(x)
            assert logits.dtype == torch.bfloat16
            return logits

    module, expected = Checked(), m.Uneven()
    trainer = trainer_for(layout, processes, max_epochs=2, precision=precision, gradient_clip_val=10.0)
    trainer.fit(module, module.loader(), module.loader())
    weights = {name: weight.float() for name, weight in weights_of(trainer).items()}
    plain_fit(expected, [list(module.loader())] * 2)
    moved = (expected.net[-1].bias - m.Uneven().net[-1].bias).abs().max().item()
    assert_same_weights(weights, expected.state_dict(), tolerance=moved / 5)


class Mixup(m.Base):
    """Its network is the identity, so the loss is 0 exactly if the inputs and the labels were mixed alike."""

    def build(self):
        layers = [nn.Linear(6, 6, bias=False) for _ in range(4)]
        for layer in layers:
            nn.init.eye_(layer.weight)
        return nn.Sequential(layers[0], nn.Dropout(1e-9), *layers[1:])

    def loss(self, batch):
        x = y = batch[0]
        share, order = torch.rand(()), torch.randperm(len(x))
        output = self(share * x + (1 - share) * x[order])
        target = share * y + (1 - share) * y[order]
        self.log("mixed", (target - y).abs().mean(), on_step=False, on_epoch=True)
        return F.mse_loss(output, target)


@on_ranks(2, 3)
def test_all_stages_see_the_same_random_draws(processes):
    module = Mixup()
    module.rows, module.batch = 48, 24
    trainer = trainer_for("pipeline", processes, {"microbatches": 3}, max_epochs=2, limit_val_batches=0)
    trainer.fit(module, module.loader())
    assert trainer.callback_metrics["mixed"] > 0.1
    assert trainer.callback_metrics["train_epoch"] < 1e-10


class Normalised(m.Base):
    rows = batch = 8

    def build(self):
        return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))


@on_ranks(2)
def test_batch_norm_in_a_stage_tracks_each_microbatch_once_on_shares(processes):
    module = Normalised()
    trainer = trainer_for(
        "pipeline", processes, {"microbatches": 4, "split_at": ["2"], "whole_batch": False}, max_steps=1
    )
    trainer.fit(module, module.loader(), module.loader())
    weights = weights_of(trainer)
    assert [weights[f"net.{layer}.num_batches_tracked"] for layer in (1, 3)] == [4, 4]


class Holdings(L.Callback):
    def on_train_batch_end(self, trainer, module, *args):
        def size(tensors):
            return sum(getattr(t, "_local_tensor", t).numel() for t in tensors if t is not None)

        moments = [state["momentum_buffer"] for state in trainer.optimizers[0].state.values()]
        self.sizes = [size(module.parameters()), size(p.grad for p in module.parameters()), size(moments)]


@on_ranks(2)
@pytest.mark.parametrize(("layout", "options"), [("fsdp", {}), ("pipeline", {"balance": "memory"})])
def test_a_rank_keeps_only_its_part_of_weights_gradients_and_optimizer_state(processes, layout, options):
    module, held = m.Base(), Holdings()
    total = sum(parameter.numel() for parameter in module.parameters())
    trainer = trainer_for(layout, processes, options, max_steps=2, callbacks=[held])
    trainer.fit(module, module.loader())
    assert trainer.strategy.reduce(torch.tensor(held.sizes), reduce_op="sum").tolist() == [total] * 3
    assert max(held.sizes) < 0.6 * total


@on_ranks(4)
def test_a_rank_of_two_sharded_stages_keeps_a_quarter(processes):
    class Even(m.Base):
        def build(self):
            return nn.Sequential(nn.Linear(6, 6), *(nn.Linear(6, 6) for _ in range(3)))

    module, held, options = Even(), Holdings(), {"stages": 2, "shard_size": 2, "balance": "memory"}
    trainer_for("pipeline", processes, options, max_steps=2, callbacks=[held]).fit(module, module.loader())
    assert held.sizes == [6 * 6 + 6] * 3


class Stream(IterableDataset):
    def __iter__(self):
        return iter(m.Base().dataset())


@on_ranks(3)
@each_layout
@pytest.mark.parametrize("kind", ["stream", "workers", "list"])
def test_other_loaders_give_the_same_global_batches(processes, layout, kind):
    module, expected = m.Base(), m.Base()
    loader = {
        "stream": DataLoader(Stream(), batch_size=8),
        "workers": DataLoader(module.dataset(), batch_size=8, num_workers=1, persistent_workers=True),
        "list": DataLoader(list(module.loader()), batch_size=None),
    }[kind]
    trainer = trainer_for(layout, processes, max_epochs=2)
    trainer.fit(module, loader)
    plain_fit(expected, [list(module.loader())] * 2)
    assert_same_weights(weights_of(trainer), expected.state_dict())


@on_ranks(2)
def test_ddp_serves_manual_optimization(processes):
    class Manual(m.Base):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    module, expected = Manual(), m.Base()
    module.automatic_optimization = False
    trainer = trainer_for("ddp", processes, max_epochs=2)
    trainer.fit(module, module.loader())
    plain_fit(expected, [list(module.loader())] * 2)
    assert_same_weights(weights_of(trainer), expected.state_dict())


@pytest.mark.slow
@on_ranks(1)
def test_compile_changes_neither_the_result_nor_the_checkpoint(processes):
    class Small(m.Base):
        rows = 16

        def build(self):
            return nn.Sequential(nn.Linear(6, 3), nn.Tanh())

    module, expected = Small(), Small()
    trainer = trainer_for("ddp", processes, {"compile": True}, max_epochs=1)
    trainer.fit(module, module.loader())
    trainer.save_checkpoint("compiled.ckpt")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    plain_fit(expected, [list(module.loader())])
    fresh = Small()
    stock_trainer().validate(fresh, module.loader(), ckpt_path="compiled.ckpt", verbose=False)
    assert_same_weights(fresh.state_dict(), expected.state_dict())
