"""Every layout ends with the weights and the logged values of a plain loop in one process."""

import functools
import math
from typing import NamedTuple

import lightning as L
import pytest
import torch

from lightning_app.strategies import DDPStrategy, FSDP2Strategy, PipelineStrategy
from lightning_app.strategies.pipeline.scheduling import SCHEDULES
from tests.strategies import modules as m
from tests.strategies.harness import assert_same_weights, plain_fit, run_cases, succeeded, trainer_for

STEPS = 20


class Case(NamedTuple):
    processes: int
    module: type
    strategy: type
    options: dict = {}  # noqa: RUF012
    loop: tuple = ()

    def __str__(self):
        settings = [f"{key}={value}" for key, value in (*self.options.items(), *self.loop)]
        return "-".join([f"{self.strategy.label}x{self.processes}", self.module.__name__, *settings])


def all_cases():
    ddp, fsdp, pipeline = DDPStrategy, FSDP2Strategy, PipelineStrategy
    layouts = ((ddp, {}), (fsdp, {"min_params": 1}), (pipeline, {}))
    for strategy, options in layouts:
        yield Case(1, m.Base, strategy, options)
        for processes in (2, 3):
            for module in (m.Base, m.Uneven, m.Awkward, m.Tied, m.TwoHeads):
                yield Case(processes, module, strategy, options)
            yield Case(processes, m.Uneven, strategy, options, (("accumulate", 2),))
            yield Case(processes, m.Tied, strategy, options, (("clip_norm", 0.01),))
        yield Case(2, m.Awkward, strategy, options, (("clip_value", 0.01),))
        yield Case(2, m.Awkward, strategy, options, (("clip_norm", 0.01),))
        yield Case(2, m.GPT2, strategy, options)
    yield Case(2, m.Branching, pipeline)
    yield Case(3, m.Penalised, fsdp, {"min_params": 1})
    yield Case(2, m.ViT, fsdp, {"min_params": 1})
    yield Case(2, m.ViT, fsdp, {"layer_classes": ["EncoderBlock"], "activation_checkpointing": True})
    yield Case(2, m.Awkward, fsdp, {"min_params": 1, "reshard_after_forward": False, "cpu_offload": True})
    yield Case(3, m.Base, fsdp)
    yield Case(4, m.Awkward, fsdp, {"min_params": 1, "shard_size": 2}, (("clip_norm", 0.01),))
    yield Case(2, m.Uneven, pipeline, {"microbatches": 3})
    yield Case(2, m.Awkward, pipeline, {"split_at": ["layers.2"]})
    yield Case(3, m.Tied, pipeline, {"balance": "memory"})
    yield Case(4, m.Tied, pipeline, {"stages": 2}, (("accumulate", 2), ("clip_norm", 0.01)))
    for schedule in SCHEDULES:
        options = {"schedule": schedule}
        for module in (m.Awkward, m.Tied, m.ViT, m.GPT2):
            yield Case(2, module, pipeline, options)
            yield Case(3, module, pipeline, options)
            yield Case(4, module, pipeline, {**options, "stages": 2})
        yield Case(2, m.TwoHeads, pipeline, options)
    yield Case(2, m.ResNet, pipeline)


CASES = {str(case): case for case in all_cases()}


class LoggedLosses(L.Callback):
    def __init__(self):
        self.losses = []

    def on_train_batch_end(self, trainer, *args):
        self.losses.append(trainer.callback_metrics["train_step"].item())


def epochs_for(module, accumulate=1, **clipping):
    return math.ceil(STEPS / math.ceil(len(module.loader()) / accumulate))


def fit(case, processes):
    module, loop, logged = case.module(), dict(case.loop), LoggedLosses()
    epochs = epochs_for(module, **loop)
    trainer = trainer_for(
        case.strategy(**case.options),
        processes,
        max_epochs=epochs,
        check_val_every_n_epoch=epochs,
        accumulate_grad_batches=loop.get("accumulate", 1),
        gradient_clip_val=loop.get("clip_norm") or loop.get("clip_value"),
        gradient_clip_algorithm="value" if "clip_value" in loop else "norm",
        callbacks=[logged],
    )
    trainer.fit(module, module.loader(), module.loader())
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return {"weights": trainer.strategy.full_state_dict(), "losses": logged.losses, "metrics": metrics}


@functools.cache
def results(processes):
    cases = {name: functools.partial(fit, case) for name, case in CASES.items() if case.processes == processes}
    return run_cases(cases, processes)


@functools.cache
def reference(module_class, loop):
    module = module_class()
    batches = list(module.loader())
    losses = plain_fit(module, [batches] * epochs_for(module, **dict(loop)), **dict(loop))
    rows = torch.tensor(
        [len(next(iter(b.values())) if isinstance(b, dict) else b[0] if isinstance(b, list) else b) for b in batches]
    )
    with torch.no_grad():
        validation = torch.tensor([module.eval().loss(batch).item() for batch in batches])
    means = {"train_epoch": torch.tensor(losses[-len(batches) :]), "val": validation}
    return module.state_dict(), losses, {name: ((v * rows).sum() / rows.sum()).item() for name, v in means.items()}


@pytest.mark.parametrize("name", CASES)
def test_matches_one_plain_process(name):
    case = CASES[name]
    weights, losses, means = reference(case.module, case.loop)
    ranks = succeeded(results(case.processes)[name])
    assert_same_weights(ranks[0]["weights"], weights)
    for rank in ranks:
        assert rank["losses"] == pytest.approx(losses, rel=1e-5, abs=1e-5)
        assert {name: rank["metrics"][name] for name in means} == pytest.approx(means, rel=1e-5, abs=1e-5)
