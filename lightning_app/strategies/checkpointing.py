"""The part of a strategy that makes one checkpoint serve every layout."""

import errno
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_app.checkpoints import FORMAT, KEY, plain_checkpoint, write_folder
from lightning_app.errors import UserError
from lightning_app.strategies import guards, internals, restoring
from lightning_app.strategies.exchange import Exchange
from lightning_app.strategies.resuming import RunState
from lightning_app.strategies.rows import map_tensors
from lightning_app.strategies.watch import Watch


class PortableCheckpoints(DDPStrategy):
    """Saves and loads by the names and optimizer indices of the unwrapped module on one device.

    A layout only has to say which entries a rank holds, and how to bring them to rank 0.
    """

    sharded_checkpoints: bool
    seed: int
    watch: Watch
    exchange: Exchange
    run_state: RunState
    _source = ""
    _after_loading: Callable[[], None] | None = None
    _infinite_at_start: frozenset[Any] = frozenset()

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
            whole = map_tensors(self._whole, entry)
            if self.is_global_zero:
                gathered[name] = map_tensors(lambda tensor: tensor.detach().cpu(), whole)
        return gathered

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.root_device).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]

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
        self.check_weights(f"{filepath} was not written")
        checkpoint = plain_checkpoint(checkpoint)
        checkpoint[KEY] = {"format": FORMAT, **checkpoint.get(KEY, {}), "layout": self.layout_state()}
        if "loops" in checkpoint:
            internals.forget_unstarted(checkpoint["loops"])
        if checkpoint.get("optimizer_states"):
            checkpoint[KEY]["progress"] = self.run_state.state(self.exchange)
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
        if self.trainer.state.fn == TrainerFn.FITTING:
            self._after_loading = self.run_state.epoch_hooks.note_loaded_attributes()
        return super().load_checkpoint(checkpoint_path, weights_only)

    def finish_loading(self) -> None:
        if self._after_loading:
            self._after_loading()
        self._after_loading = None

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
            self.run_state.load(checkpoint.get(KEY, {}).get("progress", {}), self._source)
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

    def own_checksums(self) -> dict[tuple[str, Any], guards.Checksum]:
        """Of the weights that this rank holds, by name and by which shard they are."""
        parts = {}
        for name, parameter in self.own_entries(dict(self.module.named_parameters())).items():
            if isinstance(parameter, DTensor):
                place = zip(parameter.device_mesh.get_coordinate() or (), parameter.placements, strict=True)
                parts[name, tuple(i for i, placement in place if placement.is_shard())] = parameter.to_local()
            elif not nn.parameter.is_lazy(parameter):
                parts[name, ()] = parameter
        return guards.checksums(parts)

    def note_infinite_weights(self) -> None:
        """A model may begin with infinite weights on purpose, such as the forbidden transitions of a CRF."""
        own = [key[0] for key, checksum in self.own_checksums().items() if checksum.infinities]
        self._infinite_at_start = frozenset().union(*self.exchange.all_gather("setting up", own))

    def check_weights(self, consequence: str = "the run stops") -> None:
        """Raise on all ranks if weights are not finite, or if their copies or the learning rates differ."""
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        rates = [float(group["lr"]) for group in groups if group.get("lr") is not None]
        ranks = self.exchange.all_gather("checking the weights", (self.own_checksums(), rates))
        # A step can ruin the weights although its own loss was finite.
        for (name, _), checksum in (item for weights, _ in ranks for item in weights.items()):
            if checksum.nans or (checksum.infinities and name not in self._infinite_at_start):
                raise UserError(
                    f"The weights are not finite after step {self.trainer.global_step} ({name} is one), so "
                    f"{consequence}. Check the data for NaN, lower the learning rate, or set "
                    "--trainer.gradient_clip_val."
                )
        guards.require_equal_replicas(ranks, self.trainer.global_step)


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
