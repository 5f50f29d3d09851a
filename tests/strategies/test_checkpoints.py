"""One checkpoint, as a file or a folder, moves between all layouts."""

import os
import shutil
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_app import UserError
from lightning_app.callbacks import LastCheckpoint
from lightning_app.checkpoints import read_weights
from lightning_app.checkpoints.folder import load_whole
from lightning_app.checkpoints.reading import FORMAT, KEY, read_checkpoint
from tests.strategies import modules as m
from tests.strategies.harness import (
    LAYOUTS,
    assert_same_weights,
    each_kind,
    each_layout,
    folder_first,
    on_ranks,
    plainly_trained,
    stock_trainer,
    trainer_for,
    weights_of,
)


class WithAdam(m.Awkward):
    def configure_optimizers(self):
        others = list(self.net.parameters())  # The frozen layer too, which has no state.
        self.adam = torch.optim.Adam([{"params": others}, {"params": [self.temperature], "lr": 0.02}], lr=0.01)
        return self.adam


class TiedWithAdam(m.Tied):
    def configure_optimizers(self):
        self.adam = torch.optim.Adam(self.parameters(), lr=0.01)
        return self.adam


def assert_holds(path, expected):
    """The checkpoint has the names, weights and moments that a plain loop's would."""
    assert_same_weights(read_weights(path), expected.state_dict())
    [stored] = load_whole(read_checkpoint(path)["optimizer_states"])
    torch.testing.assert_close(stored["state"], expected.adam.state_dict()["state"], rtol=1e-4, atol=1e-6)


def test_adam_moves_through_every_layout_and_number_of_processes(run_on_ranks, tmp_path):
    legs = [(1, ["ddp"]), (2, ["ddp", "pipeline"]), (3, ["fsdp", "pipeline"]), (1, ["ddp"])]
    done = 0
    for processes, layouts in legs:

        def leg(processes=processes, layouts=layouts, done=done):
            for sharded in (False, True):
                for epoch, layout in enumerate(layouts, done + 1):
                    module = WithAdam()
                    trainer = trainer_for(layout, processes, {"sharded_checkpoints": sharded}, max_epochs=epoch)
                    trainer.fit(module, module.loader(), ckpt_path=f"{sharded}{epoch - 1}.ckpt" if epoch > 1 else None)
                    trainer.save_checkpoint(f"{sharded}{epoch}.ckpt")

        run_on_ranks(leg, processes)
        done += len(layouts)
    for epoch in range(1, done + 1):
        for sharded in (False, True):
            assert (tmp_path / f"{sharded}{epoch}.ckpt").is_dir() == sharded
            assert_holds(tmp_path / f"{sharded}{epoch}.ckpt", plainly_trained(WithAdam, epoch))


@pytest.mark.slow
@on_ranks(2)
@each_kind
def test_a_tied_weight_passes_from_each_layout_to_each_other(processes, sharded):
    path = None
    for epoch, layout in enumerate(["pipeline", "fsdp", "pipeline", "ddp", "fsdp", "ddp", "pipeline"], 1):
        module = TiedWithAdam()
        options = {"max_epochs": epoch, "callbacks": [LastCheckpoint()], "enable_checkpointing": True}
        trainer = trainer_for(layout, processes, {"sharded_checkpoints": sharded}, **options)
        trainer.fit(module, module.loader(), ckpt_path=path)
        path = "checkpoints/last.ckpt"
        assert_holds(path, plainly_trained(TiedWithAdam, epoch))


@pytest.mark.slow
@on_ranks(4)
@folder_first
def test_sharded_stages_pass_to_and_from_every_other_layout(processes, sharded):
    composed = ("pipeline", {"stages": 2, "shard_size": 2, "min_params": 1})
    legs = [composed, ("ddp", {}), composed, ("fsdp", {}), composed, ("pipeline", {}), composed]
    for epoch, (layout, options) in enumerate(legs, 1):
        module = TiedWithAdam()
        options = {"sharded_checkpoints": sharded, **options}
        trainer = trainer_for(
            layout, processes, options, max_epochs=epoch, callbacks=[LastCheckpoint()], enable_checkpointing=True
        )
        trainer.fit(module, module.loader(), ckpt_path="checkpoints/last.ckpt" if epoch > 1 else None)
        trainer.save_checkpoint("after.ckpt")
        for path in ("checkpoints/last.ckpt", "after.ckpt"):
            assert_holds(path, plainly_trained(TiedWithAdam, epoch))


@on_ranks(2)
@each_layout
def test_stock_lightning_reads_our_file_and_we_read_its(processes, layout):
    def stock(epoch, source, target):
        module, trainer = WithAdam(), stock_trainer(max_epochs=epoch)
        trainer.fit(module, module.loader(), ckpt_path=source, weights_only=True)
        trainer.save_checkpoint(target)

    rank = os.environ["LOCAL_RANK"]
    stock(1, None, f"first{rank}.ckpt")
    module, trainer = WithAdam(), trainer_for(layout, processes, max_epochs=2)
    trainer.fit(module, module.loader(), ckpt_path=f"first{rank}.ckpt")
    trainer.save_checkpoint("second.ckpt")
    stock(3, "second.ckpt", f"third{rank}.ckpt")
    assert torch.load("second.ckpt", weights_only=True)[KEY]["format"] == FORMAT
    assert_holds(f"third{rank}.ckpt", plainly_trained(WithAdam, 3))


@on_ranks(2)
def test_a_pipeline_resumes_with_the_cuts_that_it_had(processes):
    module, trainer = m.Base(), trainer_for("pipeline", processes, {"split_at": ["12"]}, max_epochs=1)
    trainer.fit(module, module.loader())
    trainer.save_checkpoint("cut.ckpt")
    trainer = trainer_for("pipeline", processes, {"balance": "memory"}, max_epochs=2)
    trainer.fit(m.Base(), module.loader(), ckpt_path="cut.ckpt")
    assert trainer.strategy.cuts == ["net.12"]


@on_ranks(2)
@each_kind
def test_the_saved_rate_wins_with_a_notice(processes, sharded):
    module, trainer = m.Base(), trainer_for("fsdp", processes, {"sharded_checkpoints": sharded}, max_epochs=1)
    trainer.fit(module, module.loader())
    trainer.save_checkpoint("slow.ckpt")
    module, trainer = m.Base(), trainer_for("ddp", processes, max_epochs=2)
    module.lr = 5.0
    with redirect_stdout(StringIO()) as text:
        trainer.fit(module, module.loader(), ckpt_path="slow.ckpt")
    assert ("saved settings: lr=0.1 (not 5.0)" in text.getvalue()) == trainer.is_global_zero
    assert_same_weights(weights_of(trainer), plainly_trained(m.Base, 2).state_dict())


class Wider(m.Base):
    def build(self):
        return nn.Sequential(*m.mlp(9), nn.Linear(3, 3))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


@on_ranks(2)
def test_a_bad_checkpoint_is_refused_on_every_rank_in_every_layout(processes):
    for name, sharded in (("file.ckpt", False), ("folder.ckpt", True)):
        module, trainer = m.Base(), trainer_for("fsdp", processes, {"sharded_checkpoints": sharded}, max_steps=1)
        trainer.fit(module, module.loader())
        trainer.save_checkpoint(name)
    if trainer.is_global_zero:
        cut_short(Path(shutil.copy("file.ckpt", "short_file.ckpt")))
        next(Path(shutil.copytree("folder.ckpt", "missing.ckpt")).glob("*/__1_0.distcp")).unlink()
        cut_short(next(Path(shutil.copytree("folder.ckpt", "short.ckpt")).glob("*/__1_0.distcp")))
        torch.save(torch.load("file.ckpt") | {KEY: {"format": FORMAT + 1}}, "newer.ckpt")
    trainer.strategy.barrier()
    other_model = r"another model.\s+net.0.weight: \(8, 6\) in the checkpoint, \(9, 6\) in the model"
    cases = [
        (Wider, "file.ckpt", other_model),
        (Wider, "folder.ckpt", other_model),
        (m.Base, "short_file.ckpt", "short_file.ckpt is damaged"),
        (m.Base, "missing.ckpt", "the shard __1_0.distcp is missing"),
        (m.Base, "short.ckpt", "the shard __1_0.distcp is cut short"),
        (m.Base, "newer.ckpt", f"has format {FORMAT + 1}"),
    ]
    for layout in LAYOUTS:
        for module_class, path, message in cases:
            with pytest.raises(UserError, match=message):
                trainer_for(layout, processes, max_epochs=2).fit(module_class(), module.loader(), ckpt_path=path)
