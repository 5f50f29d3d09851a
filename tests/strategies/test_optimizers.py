"""Optimizers that need more than a rank's part: what each is given, and resuming with its state."""

from contextlib import redirect_stdout
from io import StringIO

import pytest
import torch

from tests.corpus.optimizers import ClipsAfterWarmUp, ClipsLate, LowRank, SumsGradients
from tests.strategies.harness import assert_same_weights, on_ranks, plainly_trained, slow, trainer_for, weights_of
from tests.strategies.modules import Base

SLOW = pytest.mark.slow


class OwnAdam(torch.optim.Adam):
    pass


def muon(parameters, lr=0.02):
    return torch.optim.Muon([p for p in parameters if p.ndim == 2], lr=lr)


def with_optimizer(build):
    return type("Job", (Base,), {"configure_optimizers": lambda self: build(self.parameters())})


@on_ranks(2)
@pytest.mark.parametrize(
    ("build", "under_fsdp", "under_pipeline"),
    [
        (OwnAdam, None, None),
        (muon, "whole weights", None),
        (torch.optim.Adafactor, "whole weights", None),
        (ClipsLate, "all weights together", "all weights together"),
        (ClipsAfterWarmUp, "all weights together", "all weights together"),
    ],
)
def test_an_optimizer_pays_only_for_what_it_needs(processes, build, under_fsdp, under_pipeline):
    for layout, expected in {"fsdp": under_fsdp, "pipeline": under_pipeline}.items():
        module, trainer = with_optimizer(build)(), trainer_for(layout, processes, max_steps=1)
        with redirect_stdout(StringIO()) as said:
            trainer.fit(module, module.loader())
        notices = [line for line in said.getvalue().splitlines() if " works on " in line]
        assert [expected in line for line in notices] == [True] * bool(expected and trainer.is_global_zero)


def resume_through(build, processes, *layouts, tolerance=1e-5):
    kind, path = with_optimizer(build), None
    for epochs, (layout, options) in enumerate(layouts, 1):
        module, trainer = kind(), trainer_for(layout, processes, options, max_epochs=epochs)
        trainer.fit(module, module.loader(), ckpt_path=path)
        trainer.save_checkpoint(path := f"{epochs}.ckpt")
    assert_same_weights(weights_of(trainer), plainly_trained(kind, len(layouts)).state_dict(), tolerance)


@on_ranks(2)
@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=SLOW)], ids=["file", "folder"])
@pytest.mark.parametrize("build", [SumsGradients, LowRank, pytest.param(torch.optim.Adafactor, marks=SLOW)])
def test_its_state_moves_between_all_layouts(processes, build, sharded):
    layouts = ("fsdp", "fsdp", "pipeline", "pipeline", "fsdp", "ddp", "fsdp")
    resume_through(build, processes, *((layout, {"sharded_checkpoints": sharded}) for layout in layouts))


@on_ranks(2)
def test_muon_resumes_under_each_strategy(processes):
    """It orthogonalises in bfloat16, which magnifies the rounding of the gradients."""
    layouts = ("fsdp", "fsdp", "pipeline", "ddp")
    resume_through(lambda weights: muon(weights, 1e-3), processes, *((one, {}) for one in layouts), tolerance=1e-4)


@SLOW
@on_ranks(4)
@pytest.mark.parametrize("build", [*slow(SumsGradients), LowRank])
def test_in_composed_layouts(processes, build):
    shards = {"shard_size": 2}
    resume_through(build, processes, ("pipeline", shards), ("fsdp", shards), ("pipeline", shards), ("fsdp", {}))


@on_ranks(2)
@pytest.mark.parametrize("options", [{}, {"whole_batch": False}])
def test_a_resumed_pipeline_has_its_state_before_the_first_step(processes, options):
    class Looks(with_optimizer(OwnAdam)):
        def on_train_start(self):
            self.found = len(self.trainer.optimizers[0].state)

    trainer = trainer_for("ddp", processes, max_epochs=1)
    trainer.fit(Looks(), Looks().loader())
    trainer.save_checkpoint("first.ckpt")
    trainer_for("pipeline", processes, options, max_epochs=2).fit(
        module := Looks(), module.loader(), ckpt_path="first.ckpt"
    )
    assert module.found
