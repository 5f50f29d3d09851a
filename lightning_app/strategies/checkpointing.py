"""The part of a strategy that makes one checkpoint serve every layout."""

import errno
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_app.checkpoints import FORMAT, KEY, plain_checkpoint, write_folder
from lightning_app.errors import UserError
from lightning_app.strategies import internals, restoring
from lightning_app.strategies.rows import map_tensors
from lightning_app.strategies.watch import Watch


class PortableCheckpoints(DDPStrategy):
    """Saves and loads by the names and optimizer indices of the unwrapped module on one device.

    A layout only has to say which entries a rank holds, and how to bring them to rank 0.
    """

    sharded_checkpoints: bool
    seed: int
    watch: Watch
    _source = ""

    @property
    def module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def trainer(self) -> Trainer:
        return self.module.trainer

    def gather_named(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        """Bring each rank's part of named tensors, such as gradients, to rank 0, whole and on the CPU.

        All ranks must call it. The others get an empty dictionary.
        """
        gathered = {}
        for name, entry in entries.items():  # One at a time, so that no device holds more than one whole tensor.
            whole = map_tensors(lambda tensor: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor, entry)
            if self.is_global_zero:
                gathered[name] = map_tensors(lambda tensor: tensor.detach().cpu(), whole)
        return gathered

    def full_state_dict(self) -> dict[str, Any]:
        """The module's whole ``state_dict`` on rank 0, and an empty one elsewhere. All ranks must call it."""
        return self.gather_named(self.module.state_dict())

    def own_entries(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        """Those of the named ``entries`` for which this rank has values."""
        return dict(entries)

    def layout_state(self) -> dict[str, Any]:
        """What a resume in the same layout needs besides weights and optimizer."""
        return {"seed": self.seed}

    def load_layout_state(self, state: Mapping[str, Any]) -> None:
        if self.trainer.state.fn == TrainerFn.FITTING:
            self.seed = int(state.get("seed", self.seed))

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = self.module.state_dict()
        own = self.own_entries(state) if self.sharded_checkpoints else self.gather_named(state)
        if self.is_global_zero or self.sharded_checkpoints:
            state.clear()  # The dictionary itself is kept for the layer versions that torch attaches to it.
            state.update(own)
        return state

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        state: dict[str, Any] = super().optimizer_state(optimizer)
        if self.sharded_checkpoints or not state:
            return state
        return {**state, "state": dict(sorted(self.gather_named(state["state"]).items()))}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.watch.settle()
        self._require_finite_weights(filepath)
        checkpoint = plain_checkpoint(checkpoint)
        checkpoint[KEY] = {"format": FORMAT, **checkpoint.get(KEY, {}), "layout": self.layout_state()}
        if "loops" in checkpoint:
            internals.forget_unstarted(checkpoint["loops"])
        problem = None
        try:
            if self.sharded_checkpoints:
                write_folder(checkpoint, Path(self.broadcast(str(filepath))), self.module.state_dict())
            elif self.is_global_zero:
                self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)
        except (OSError, RuntimeError, UserError) as error:
            problem = str(error) if isinstance(error, UserError) else _explain(error, filepath)
        if problem := self.broadcast(problem) or problem:
            raise UserError(problem)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._source = str(checkpoint_path)
        return super().load_checkpoint(checkpoint_path, weights_only)

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        restoring.load_weights(self.module, checkpoint["state_dict"], strict, self._source)
        self.load_layout_state(checkpoint.get(KEY, {}).get("layout", {}))
        if self.trainer.state.fn != TrainerFn.FITTING:
            return
        if "optimizer_states" not in checkpoint:
            raise UserError(
                f"The checkpoint {self._source} holds weights only, so training cannot resume from it. "
                "To start anew from its weights, give it as --model.pretrained."
            )
        if "loops" in checkpoint:
            internals.resume_loops(self.trainer, checkpoint.pop("loops"))
            limit = self.trainer.max_epochs
            if limit is not None and 0 <= limit < self.trainer.current_epoch:
                raise UserError(
                    f"The checkpoint {self._source} has {self.trainer.current_epoch} epochs behind it, more than "
                    f"max_epochs={limit}. Raise --trainer.max_epochs."
                )

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            restoring.load_settings(optimizer, stored, self._source)
        self.load_optimizer_states(checkpoint["optimizer_states"])

    def load_optimizer_states(self, states: list[dict[str, Any]]) -> None:
        for optimizer, stored in zip(self.optimizers, states, strict=False):
            restoring.load_state(optimizer, stored)

    def _require_finite_weights(self, filepath: Any) -> None:
        """A step can ruin the weights although its own loss was finite."""
        shards = (p.to_local() if isinstance(p, DTensor) else p for p in self.module.parameters() if p.requires_grad)
        ruined = torch.tensor(int(any(shard.isnan().any() for shard in shards)))
        if self.world_size > 1:
            dist.all_reduce(ruined)
        if ruined:
            raise UserError(
                f"The weights are not finite after step {self.trainer.global_step}, so {filepath} was not written. "
                "Check the data for NaN, lower the learning rate, or set --trainer.gradient_clip_val."
            )


def _explain(error: BaseException, filepath: Any) -> str:
    cause: Any = error
    while cause and not isinstance(cause, OSError):  # torch's writer wraps the error of the file.
        cause = cause.__context__
    if cause is None and "unexpected pos" not in str(error):
        raise error
    full = cause is None or cause.errno in (errno.ENOSPC, errno.EDQUOT)
    reason = "the disk is full" if cause is None or full else cause.strerror
    remedy = "Free some space and resume" if full else "Choose another --trainer.default_root_dir"
    return f"The checkpoint {filepath} could not be written: {reason}. Earlier checkpoints are whole. {remedy}."
