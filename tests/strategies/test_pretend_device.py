"""What only a device other than the CPU shows. The corpus runs its core there too."""

import math
import re
import tempfile
import threading
import warnings
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from torch import nn

from benchmarks.check_gpu import jobs
from lightning_app.checkpoints import read_weights
from lightning_app.data import BloodPressureDataModule
from lightning_app.errors import UserError
from lightning_app.models import BloodPressureLSTM
from lightning_app.parallel.group import Group
from lightning_app.tasks import BloodPressureRegressor
from tests.strategies import modules as m
from tests.strategies.harness import (
    LAYOUTS,
    assert_same_weights,
    each_layout,
    folder_first,
    init_process_group,
    on_ranks,
    plain_fit,
    plainly_trained,
    stock_trainer,
    trainer_for,
    weights_of,
)

pytestmark = pytest.mark.parametrize("device", ["pretend"])


@on_ranks(2)
def test_the_device_has_the_rules_of_a_gpu(processes, device):
    there = torch.ones(2, 2, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(2, 2)
    lstm = nn.LSTM(2, 2).to(device).eval()
    assert len({weight.untyped_storage().data_ptr() for weight in lstm.parameters()}) == 1
    with pytest.raises(RuntimeError, match="only be called in training mode"):
        lstm(there)[0].sum().backward()
    before = torch.ops.pretend.blocking_transfers()
    assert ((there @ there).sum().item(), torch.ops.pretend.blocking_transfers()) == (8, before + 1)
    with pytest.raises(RuntimeError, match="opened a context"):
        there.to(f"{device}:{1 - there.device.index}")
    with torch.autocast(device, torch.bfloat16):
        assert (there @ there).dtype == torch.bfloat16
    threads, doubled = [], there.requires_grad_() * 2
    doubled.register_hook(lambda _: threads.append(threading.get_ident()))
    doubled.sum().backward()
    assert threads and threads != [threading.get_ident()]


@on_ranks(2)
@each_layout
def test_the_blood_pressure_job_trains_and_reports_the_error_of_its_checkpoint(processes, device, layout):
    def job():
        torch.manual_seed(0)
        network = BloodPressureLSTM(strides=[4, 4], width=4, hidden=4)
        data = BloodPressureDataModule(simulated=6, batch_size=16, window_seconds=4, seed=0)
        return BloodPressureRegressor(network, lambda weights: torch.optim.SGD(weights, lr=1e-4)), data

    (task, data), (stock, stock_data) = job(), job()
    data.setup("fit")
    stock_data.setup("fit")
    for module in (data, stock_data):  # In a fixed order, which both trainers then share.
        batches = torch.utils.data.DataLoader(
            module.train_dataloader().dataset, 16, collate_fn=module.train_dataloader().collate_fn
        )
        module.train_dataloader = lambda batches=batches: batches
    trainer = trainer_for(layout, processes, device=device, max_epochs=2)
    trainer.fit(task, data)
    trainer.save_checkpoint("trained.ckpt")
    reported = trainer.callback_metrics["Loss/val_sbp"].item()
    reference = stock_trainer(max_epochs=2)
    reference.fit(stock, stock_data)
    assert_same_weights(read_weights("trained.ckpt"), stock.state_dict(), tolerance=1e-4)
    assert reported == pytest.approx(reference.callback_metrics["Loss/val_sbp"].item(), rel=1e-4)


@on_ranks(2)
@folder_first
@pytest.mark.parametrize("module_class", [m.Awkward, m.TwoHeads])
def test_a_checkpoint_moves_between_layouts_and_devices(processes, device, sharded, module_class):
    legs = [*((layout, {}, device) for layout in LAYOUTS), ("fsdp", {"cpu_offload": True}, device), ("ddp", {}, "cpu")]
    for epoch, (layout, options, place) in enumerate(legs, 1):
        module = module_class()
        trainer = trainer_for(
            layout, processes, {"sharded_checkpoints": sharded, **options}, device=place, max_epochs=epoch
        )
        during = L.pytorch.callbacks.LambdaCallback(on_train_end=lambda t, _: t.save_checkpoint(f"{t.max_epochs}.ckpt"))
        trainer.callbacks.append(during)
        trainer.fit(module, module.loader(), module.loader(), ckpt_path=f"{epoch - 1}.ckpt" if epoch > 1 else None)
        trainer.save_checkpoint("after.ckpt")
        assert_same_weights(read_weights("after.ckpt"), read_weights(f"{epoch}.ckpt"), tolerance=0)
        assert all(tensor.is_cpu for tensor in module.state_dict().values())
    assert_same_weights(weights_of(trainer), plainly_trained(module_class, len(legs)).state_dict())


@on_ranks(1, 2)
@pytest.mark.parametrize("module_class", [m.Awkward, m.Penalised])
def test_offloaded_shards_stay_in_host_memory_and_clip_as_one_process(processes, device, module_class):
    class Check(L.Callback):
        def on_train_batch_end(self, trainer, module, *args):
            self.places = {p.to_local().device.type for p in module.parameters()}

    module, check = module_class(), Check()
    options = {"device": device, "max_epochs": 3, "gradient_clip_val": 0.1, "callbacks": [check]}
    trainer = trainer_for("fsdp", processes, {"cpu_offload": True}, **options)
    trainer.fit(module, module.loader(), module.loader())
    assert check.places == {"cpu"}
    assert_same_weights(weights_of(trainer), plainly_trained(module_class, clip_norm=0.1).state_dict())


class Normalised(m.Base):
    """Its last batch has two samples for three ranks."""

    rows = 18

    def build(self):
        return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8, eps=0.1), nn.Tanh(), nn.Linear(8, 3))


@on_ranks(3)
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_batch_norm_with_uneven_shares_and_fewer_samples_than_ranks(processes, device, layout):
    module, trainer = Normalised(), trainer_for(layout, processes, device=device, max_epochs=3, sync_batchnorm=True)
    trainer.fit(module, module.loader())
    assert_same_weights(weights_of(trainer), plainly_trained(Normalised).state_dict())


class Counts(L.Callback):
    """The blocking transfers from the start of each training batch to the start of the next."""

    def __init__(self):
        self.totals = []

    def on_train_batch_start(self, *args):
        self.totals.append(torch.ops.pretend.blocking_transfers())


class Padded(m.Base):
    rows = 70

    def dataset(self):
        return torch.utils.data.TensorDataset(m.draw(self.rows, 6), m.labels(self.rows, 4) - 1)

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1], ignore_index=-1)

    def training_step(self, batch, batch_idx):
        self.log("largest", batch[0].max(), reduce_fx="max", on_step=False, on_epoch=True)
        return {"loss": super().training_step(batch, batch_idx), "inputs": batch[0] * 2}


@on_ranks(2)
@pytest.mark.parametrize(("layout", "limit"), [("ddp", 0), ("fsdp", 0), ("pipeline", 2)])
def test_a_training_step_hardly_waits_for_the_device(processes, device, layout, limit):
    module, counts, expected = Padded(), Counts(), Padded()
    trainer = trainer_for(layout, processes, device=device, max_epochs=1, callbacks=[counts], gradient_clip_val=0.5)
    trainer.fit(module, module.loader())
    assert max(b - a for a, b in pairwise(counts.totals[2:])) <= limit
    losses = plain_fit(expected, [list(expected.loader())], clip_norm=0.5)
    assert_same_weights(weights_of(trainer), expected.state_dict())
    assert trainer.callback_metrics["train_step"].item() == pytest.approx(losses[-1], rel=1e-5)
    assert trainer.callback_metrics["largest"].item() == m.draw(Padded.rows, 6).max().item()


@on_ranks(2)
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "pipeline"])
@pytest.mark.parametrize("name", ["digits", "blood pressure", "language model"])
def test_a_shipped_job_does_not_wait_for_the_device(processes, device, layout, name):
    job, counts = jobs.build(name, Path(tempfile.mkdtemp(dir="."))), Counts()
    options = {"max_epochs": 1, "limit_train_batches": 6, "limit_val_batches": 0, "gradient_clip_val": 0.5}
    trainer_for(layout, processes, device=device, callbacks=[counts], **options).fit(job.task, datamodule=job.data)
    # transformers reads a flag when it makes the causal mask: once a call, or for each of the 4 microbatches.
    its_own = (4 if layout == "pipeline" else 1) * (name == "language model")
    assert [b - a for a, b in pairwise(counts.totals[3:])] == [its_own] * 2


@on_ranks(2)
@each_layout
@pytest.mark.parametrize("step", [3, 9])
def test_a_loss_that_is_not_finite_stops_the_run_and_names_its_step(processes, device, layout, step):
    class Overflows(Padded):
        def loss(self, batch):
            return super().loss(batch) + (math.inf if self.global_step + 1 == step else 0)

    module = Overflows()
    with pytest.raises(UserError, match=f"The loss is not finite at step {step},"):
        trainer_for(layout, processes, device=device, max_epochs=1).fit(module, module.loader())


class SlopePenalty(m.Base):
    def loss(self, batch):
        x = batch[0].clone().requires_grad_()
        [slope] = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        return super().loss(batch) + 10 * slope.square().mean()


class LeavesInferenceMode(SlopePenalty):
    """Leaving it also gives the device its backward thread back."""

    def loss(self, batch):
        with torch.inference_mode(False):
            return super().loss(batch)


@on_ranks(2)
@each_layout
@pytest.mark.parametrize("module_class", [SlopePenalty, LeavesInferenceMode])
def test_second_derivatives_keep_the_ranks_collectives_in_one_order(processes, device, layout, module_class):
    init_process_group(processes)
    ones = torch.ones(1, device=device, requires_grad=True)
    for _ in range(3000 * torch.distributed.get_rank()):  # Each thread numbers its own autograd nodes.
        torch.autograd.grad(ones * ones, ones, create_graph=True)
    module = module_class()
    trainer = trainer_for(layout, processes, {"timeout": 20, "whole_batch": True}, device=device, max_epochs=3)
    trainer.fit(module, module.loader())
    assert_same_weights(weights_of(trainer), plainly_trained(module_class).state_dict())


@on_ranks(2)
def test_a_tensor_in_a_message_arrives_on_the_receivers_own_device(processes, device):
    init_process_group(processes)
    world = Group.world()
    message = SimpleNamespace(
        tensor=torch.full((2,), world.rank, device=device),
        weight=nn.Parameter(torch.ones(2, device=device)),
        lengths=torch.ones(2),
    )
    received = [
        world.broadcast_object(message),
        *world.all_gather_object(message),
        *world.all_gather_checked("testing", message),
    ]
    received.append(world.send_object(message, 0, 1) or message)
    assert [one.tensor.tolist()[0] for one in received] == [0, 0, 1, 0, 1, 0]
    for one in received:
        assert one.tensor.device == one.weight.device == torch.device(device, world.rank) and one.lengths.is_cpu
        assert isinstance(one.weight, nn.Parameter) and one.weight.requires_grad


class KeepsLengthsOnHost(m.Base):
    class Encoder(nn.Linear):
        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
            return super().forward(packed.data[: len(x)])

    def build(self):
        return nn.ModuleList([self.Encoder(3, 8), nn.Linear(8, 3)])

    def forward(self, x):
        return self.net[1](self.net[0](x.view(-1, 2, 3), lengths=torch.full((len(x),), 2)))


@on_ranks(2)
@each_layout
def test_a_layers_arguments_stay_on_the_cpu(processes, device, layout):
    module, trainer = KeepsLengthsOnHost(), trainer_for(layout, processes, device=device, max_epochs=3)
    trainer.fit(module, module.loader())
    assert_same_weights(weights_of(trainer), plainly_trained(KeepsLengthsOnHost).state_dict())


class OverflowsInOneRow(m.Base):
    """In its second step, only the first rank's shard of one gradient overflows. Its first parameter has no shards."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def loss(self, batch):
        spike = 1e37 if self.global_step == 1 else 0
        entry = self.net[0].weight[0, 0]
        return super().loss(batch) / self.temperature + spike * (entry - entry.detach())


@on_ranks(2)
@pytest.mark.parametrize(("layout", "options"), [("ddp", {}), ("fsdp", {}), ("fsdp", {"cpu_offload": True})])
def test_all_ranks_skip_a_step_that_overflows_on_one(processes, device, layout, options):
    def precision(place):
        return L.pytorch.plugins.MixedPrecision("16-mixed", place, torch.amp.GradScaler(place, init_scale=1024))

    module, expected, ours = OverflowsInOneRow(), OverflowsInOneRow(), precision(device)
    trainer = trainer_for(layout, processes, {"timeout": 20, **options}, device=device, max_epochs=2, plugins=ours)
    trainer.fit(module, module.loader())
    stock_trainer(max_epochs=2, plugins=precision("cpu")).fit(expected, expected.loader())
    assert ours.scaler.get_scale() == 512
    assert_same_weights(weights_of(trainer), expected.state_dict(), tolerance=1e-3)


@on_ranks(2)
@each_layout
def test_a_warning_of_each_step_is_not_repeated(processes, device, layout):
    class Warns(m.TwoHeads):
        rows = 64

        def loss(self, batch):
            if self.global_step > 1:  # Past the set-up and the first steps' checks.
                warnings.warn("As cuDNN warns of an LSTM's weights", stacklevel=1)
            return super().loss(batch)

    module = Warns()
    with warnings.catch_warnings(record=True, action="default") as shown:
        trainer_for(layout, processes, device=device, max_epochs=1).fit(module, module.loader())
    assert [str(one.message) for one in shown if re.search("cuDNN|FSDP2", str(one.message))] == [
        "As cuDNN warns of an LSTM's weights"
    ]
