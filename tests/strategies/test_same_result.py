"""Every layout ends with the weights and the logged values of a plain loop in one process."""

import functools
import math

import lightning as L
import pytest
import torch

from lightning_app.parallel.batch.shares import count_rows
from lightning_app.parallel.layout import SCHEDULES
from tests.strategies import modules as m
from tests.strategies.harness import LAYOUTS, assert_same_weights, plain_fit, trainer_for

STEPS = 20


def case(processes, layout, module, loop=(), marks=(), **options):
    settings = [f"{key}={value}" for key, value in (*options.items(), *dict(loop).items())]
    name = "-".join([f"{layout}x{processes}", module.__name__, *settings])
    return pytest.param(processes, layout, module, tuple(dict(loop).items()), options, id=name, marks=marks)


def all_cases():
    slow = [pytest.mark.slow]
    exhaustive = [*slow, pytest.mark.exhaustive]
    for layout in LAYOUTS:
        yield case(1, layout, m.Base)
        for processes, marks in ((2, []), (3, slow)):
            for module in (m.Base, m.Awkward, m.TwoHeads):
                yield case(processes, layout, module, marks=exhaustive if marks and module is not m.Awkward else marks)
            yield case(processes, layout, m.Uneven, {"accumulate": 2}, marks)
            yield case(processes, layout, m.Tied, {"clip_norm": 0.01}, marks and exhaustive)
        yield case(2, layout, m.Awkward, {"clip_value": 0.01}, slow)
        yield case(2, layout, m.Awkward, {"clip_norm": 0.01}, exhaustive)
        yield case(2, layout, m.BuiltLate)
        yield case(3, layout, m.Uneven, {"accumulate": 2}, slow, whole_batch=False)
        yield case(2, layout, m.LeNet, marks=slow)
        yield case(2, layout, m.Pressure, marks=slow)
    yield case(2, "ddp", m.GPT2, marks=slow)
    yield case(2, "fsdp", m.GPT2, marks=slow)
    yield case(3, "fsdp", m.Penalised, marks=slow)
    yield case(2, "fsdp", m.ViT, layer_classes=["EncoderBlock"], activation_checkpointing=True)
    yield case(2, "fsdp", m.Awkward, reshard_after_forward=False, cpu_offload=True)
    yield case(3, "fsdp", m.Base, min_params=None)
    # Clipping hides a constant factor in the gradients, so each of these layouts also runs without it.
    for clipping, marks in (({}, slow), ({"clip_norm": 0.01}, exhaustive)):
        yield case(4, "fsdp", m.Awkward, clipping, marks, shard_size=2)
        yield case(4, "pipeline", m.Tied, {"accumulate": 2, **clipping}, marks, stages=2)
        yield case(4, "pipeline", m.Tied, {"accumulate": 2, **clipping}, slow, stages=2, shard_size=2, min_params=1)
    sharded = {"stages": 2, "shard_size": 2, "min_params": 1}
    yield case(4, "pipeline", m.Awkward, {"clip_norm": 0.01}, exhaustive, **sharded, cpu_offload=True)
    yield case(4, "pipeline", m.Base, marks=exhaustive, stages=2, shard_size=2)
    yield case(4, "pipeline", m.Uneven, marks=exhaustive, **sharded, reshard_after_forward=True)
    yield case(4, "pipeline", m.GPT2, marks=exhaustive, **sharded, activation_checkpointing=True)
    yield case(8, "pipeline", m.Tied, {"accumulate": 2, "clip_norm": 0.01}, exhaustive, **sharded)
    yield case(8, "pipeline", m.Tied, {"accumulate": 2}, exhaustive, **sharded)
    yield case(2, "pipeline", m.Awkward, activation_checkpointing=True)
    yield case(2, "pipeline", m.Awkward, shard_size=2, min_params=1)
    yield case(3, "pipeline", m.Tied, marks=slow, shard_size=1, min_params=1)
    for schedule in ("gpipe", "interleaved_1f1b", "zero_bubble"):
        yield case(
            4,
            "pipeline",
            m.Tied,
            marks=exhaustive,
            **sharded,
            schedule=schedule,
            reshard_after_forward=True,
            whole_batch=False,
        )
    yield case(4, "pipeline", m.Penalised, marks=exhaustive, **sharded)
    yield case(4, "pipeline", m.GPT2, marks=exhaustive, **sharded, whole_batch=False)
    yield case(4, "pipeline", m.Tied, {"accumulate": 2}, slow, **sharded, whole_batch=False)
    yield case(4, "pipeline", m.Awkward, marks=slow, stages=2, whole_batch=False)
    yield case(2, "pipeline", m.Branching)
    yield case(2, "pipeline", m.Uneven, microbatches=3)
    yield case(2, "pipeline", m.Awkward, split_at=["layers.2"])
    yield case(3, "pipeline", m.Tied, balance="memory")
    for schedule in SCHEDULES:
        for module in (m.Awkward, m.ViT, m.GPT2, m.TwoHeads, m.Pressure, m.ResNet):
            for processes, stages in ((2, 2), (3, 3), (4, 2)):
                marks = [] if (module, processes) == (m.Awkward, 2) else slow
                is_sample = (schedule == "1f1b") + (module is m.Awkward) + (processes == 2) >= 2
                marks = marks + [pytest.mark.exhaustive] * (not is_sample)
                yield case(
                    processes, "pipeline", module, marks=marks, schedule=schedule, stages=stages, whole_batch=False
                )
                if schedule == "gpipe":
                    yield case(processes, "pipeline", module, marks=slow if processes == 2 else marks, stages=stages)


class LoggedLosses(L.Callback):
    def __init__(self):
        self.losses = []

    def on_train_batch_end(self, trainer, *args):
        self.losses.append(trainer.callback_metrics["train_step"].item())


def epochs_for(module, accumulate=1, **clipping):
    steps = 4 if isinstance(module, m.Images | m.GPT2) else 9 if isinstance(module, m.TwoHeads) else STEPS
    return math.ceil(steps / math.ceil(len(module.loader()) / accumulate))


@functools.cache
def reference(module_class, loop):
    module = module_class()
    module.configure_model()
    batches = list(module.loader())
    losses = plain_fit(module, [batches] * epochs_for(module, **dict(loop)), **dict(loop))
    rows = torch.tensor([count_rows(batch) for batch in batches])
    with torch.no_grad():
        validation = torch.tensor([module.eval().loss(batch).item() for batch in batches])
    means = {"train_epoch": torch.tensor(losses[-len(batches) :]), "val": validation}
    return module.state_dict(), losses, {name: ((v * rows).sum() / rows.sum()).item() for name, v in means.items()}


@pytest.mark.ranks
@pytest.mark.parametrize(("processes", "layout", "module_class", "loop", "options"), list(all_cases()))
def test_matches_one_plain_process(processes, layout, module_class, loop, options):
    module, settings, logged = module_class(), dict(loop), LoggedLosses()
    epochs = epochs_for(module, **settings)
    trainer = trainer_for(
        layout,
        processes,
        options,
        max_epochs=epochs,
        check_val_every_n_epoch=epochs,
        accumulate_grad_batches=settings.get("accumulate", 1),
        gradient_clip_val=settings.get("clip_norm") or settings.get("clip_value"),
        gradient_clip_algorithm="value" if "clip_value" in settings else "norm",
        callbacks=[logged],
    )
    trainer.fit(module, module.loader(), module.loader())
    own = {name: value.item() for name, value in trainer.callback_metrics.items()}, logged.losses
    ranks = [trainer.strategy.broadcast(own, rank) for rank in range(processes)]
    weights = trainer.strategy.full_state_dict()
    if not trainer.is_global_zero:
        return

    expected_weights, expected_losses, means = reference(module_class, loop)
    assert_same_weights(weights, expected_weights)
    for metrics, losses in ranks:
        assert losses == pytest.approx(expected_losses, rel=1e-5, abs=1e-5)
        assert {name: metrics[name] for name in means} == pytest.approx(means, rel=1e-5, abs=1e-5)
