"""The part of a strategy that makes one checkpoint serve every layout."""

import copy
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.parsing import clean_namespace
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_app.checkpoints import restoring
from lightning_app.checkpoints.hyperparameters import SECTIONS, refers_to
from lightning_app.checkpoints.io import plain_checkpoint
from lightning_app.checkpoints.reading import FORMAT, KEY, require_resumable
from lightning_app.errors import AS_WEIGHTS, UserError
from lightning_app.parallel.group import local
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.sharding import optimizer_states
from lightning_app.parallel.torch_internals import unsaved_buffers
from lightning_app.strategies import guards
from lightning_app.strategies.collectives import MeshCollectives
from lightning_app.strategies.resuming import RunState
from lightning_app.strategies.stopping import StopSignals
from lightning_app.strategies.writing import CheckpointWriter


class PortableCheckpoints(MeshCollectives):
    """Saves and loads by the names and optimizer indices of the unwrapped module on one device."""

    sharded_checkpoints: bool
    is_too_large = False
    """Whether the model of the latest run is too large to gather."""
    seed: int
    signals: StopSignals
    patches: Patches
    run_state: RunState
    writes: CheckpointWriter
    cuts: list[str] | None = None
    """Under a pipeline, the module that begins each stage after the first, for each network that has been cut."""
    split: Mapping[str, int] | None = None
    """Under tensor parallelism, the dimension in which each split weight is to rest."""
    _source = ""
    _after_loading: Callable[[], None] | None = None
    _infinite_at_start: frozenset[Any] = frozenset()
    _unloaded_states: Sequence[dict[str, Any]] = ()
    _stored_dimensions: Sequence[dict[Any, Any]] = ()

    @property
    def module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def trainer(self) -> Trainer:
        return self.module.trainer

    @property
    def writes_folders(self) -> bool:
        return self.sharded_checkpoints or self.is_too_large

    def building(self) -> AbstractContextManager[None]:
        """Around code that makes or fills the whole model."""
        raise NotImplementedError

    def whole_model(self, device: torch.device | str | None = None) -> AbstractContextManager[None]:
        raise NotImplementedError

    def gather_named(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        """Bring each rank's part of named tensors, such as gradients, to rank 0, whole and on the CPU.

        All ranks must call it. The others get an empty dictionary.
        """
        return self.placed.gather(entries)

    def full_state_dict(self) -> dict[str, Any]:
        """The module's whole ``state_dict`` on rank 0, and an empty one elsewhere. All ranks must call it."""
        return self.placed.gather(self.placed.state_dict())

    def layout_state(self) -> dict[str, Any]:
        """What a resume in the same layout needs besides weights and optimizer."""
        layout, split = self.placed.layout, {"split": dict(self.split or {})}
        return (
            {"seed": self.seed}
            | ({"cuts": self.cuts} if layout.pipeline else {})
            | (split if layout.tensor > 1 else {})
        )

    def load_layout_state(self, state: Mapping[str, Any]) -> None:
        if self.trainer.state.fn == TrainerFn.FITTING:
            self.seed = int(state.get("seed", self.seed))
        if (cuts := state.get("cuts")) and set(cuts) <= dict(self.module.named_modules()).keys():
            self.cuts = list(cuts)
        self.split = state.get("split") or self.split

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = self.placed.state_dict()
        for name in getattr(self.module, "unsaved_weights", ()):
            state.pop(name, None)  # The module would drop them, after they had been gathered.
        own = self.placed.own_entries(state) if self.writes_folders else self.gather_named(state)
        if self.is_global_zero or self.writes_folders:
            state.clear()  # The dictionary itself is kept for the layer versions that torch attaches to it.
            state.update(own)
        return state

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        self.load_optimizer_states()
        state: dict[str, Any] = super().optimizer_state(optimizer)
        if not self.placed.layout.splits_model:
            return state
        return optimizer_states.portable(state, optimizer, self.gather_named, keeps_shards=self.writes_folders)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.signals.exchange(self.world)
        self.check_weights(f"{filepath} was not written")
        checkpoint = plain_checkpoint(checkpoint)
        checkpoint[KEY] = {"format": FORMAT, **checkpoint.get(KEY, {}), "layout": self.layout_state()}
        if checkpoint.get("optimizer_states") and "loops" in checkpoint:
            self.run_state.add_to(checkpoint)
            if self.placed.layout.sharding:
                checkpoint[KEY]["layout"]["state_dimensions"] = self._state_dimensions()
        self._complete_hyperparameters(checkpoint)
        if self.is_global_zero:
            _drop_unpicklable(checkpoint.get(SECTIONS["model"]))
        self.writes.write(
            checkpoint, filepath, list(self.placed.state_dict()) if self.writes_folders else None, storage_options
        )

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            self.writes.remove(partial(self.checkpoint_io.remove_checkpoint, filepath))

    def _state_dimensions(self) -> list[dict[Any, Any]]:
        own = [optimizer_states.sharded_dimensions(optimizer) for optimizer in self.optimizers]
        ranks = self.world.all_gather_object(own)
        return [{key: value for rank in ranks for key, value in rank[at].items()} for at in range(len(own))]

    def _complete_hyperparameters(self, checkpoint: dict[str, Any]) -> None:
        """A hyperparameter may be a network that has been split. It is stored whole, as in one process."""
        keys = [key for key in SECTIONS.values() if key in checkpoint]
        _drop_unpicklable(checkpoint.get(SECTIONS["data"]))
        stored, parts = [checkpoint[key] for key in keys], (*self.module.modules(), *self.module.parameters())
        if not (self.placed.layout.splits_model and refers_to(stored, parts)):
            return
        with self.whole_model("cpu"):
            gathered = checkpoint["state_dict"] if self.is_global_zero and not self.writes_folders else {}
            # With the tensors of the state dict, the file has each weight once.
            shared = {
                id(parameter): nn.Parameter(gathered[name], parameter.requires_grad)
                for name, parameter in self.module.named_parameters()
                if isinstance(gathered.get(name), Tensor) and torch.equal(gathered[name], parameter)
            }
            if self.is_global_zero:
                checkpoint.update(zip(keys, copy.deepcopy(stored, shared), strict=True))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._source = str(checkpoint_path)
        self.writes.finish()
        checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        if self.trainer.state.fn == TrainerFn.FITTING:
            require_resumable(checkpoint, self._source)
            self.run_state.undo_early_end(checkpoint, self._source)
            self._after_loading = self.run_state.epoch_hooks.note_loaded_attributes()
        return checkpoint

    def finish_loading(self) -> None:
        if self._after_loading:
            self._after_loading()
        self._after_loading = None

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        # The Tuner loads a checkpoint into a model that has been placed.
        with self.whole_model("cpu"), self.building():
            restoring.load_weights(self.module, checkpoint["state_dict"], strict, self._source)
        self.load_layout_state(checkpoint.get(KEY, {}).get("layout", {}))
        if self.trainer.state.fn != TrainerFn.FITTING:
            return
        if "optimizer_states" not in checkpoint:
            raise UserError(
                f"The checkpoint {self._source} holds weights only, so training cannot resume from it. {AS_WEIGHTS}"
            )
        if "loops" in checkpoint:
            self.run_state.load(checkpoint.pop("loops"), checkpoint.get(KEY, {}).get("progress", {}), self._source)
            limit = self.trainer.max_epochs
            if limit is not None and 0 <= limit < self.trainer.current_epoch:
                raise UserError(
                    f"The checkpoint {self._source} has already trained {self.trainer.current_epoch} epochs, more than "
                    f"max_epochs={limit}. Raise --trainer.max_epochs."
                )

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            with self.placed.as_placed():
                restoring.load_settings(optimizer, stored, self._source)
        self._unloaded_states = checkpoint["optimizer_states"]
        self._stored_dimensions = checkpoint.get(KEY, {}).get("layout", {}).get("state_dimensions", ())
        self.load_optimizer_states()  # A hook may use them before the first step.
        if self.placed.layout.pipeline:  # Its plan may still change in that step.
            self._unloaded_states = checkpoint["optimizer_states"]

    def load_optimizer_states(self) -> None:
        """Those that this rank needs under the present plan."""
        states, self._unloaded_states = self._unloaded_states, ()
        for at, (optimizer, stored) in enumerate(zip(self.optimizers, states, strict=False)):
            with self.placed.as_placed():
                restoring.load_state(optimizer, stored, self._stored_dimensions[at] if self._stored_dimensions else {})

    def saved_buffers(self) -> dict[str, Tensor]:
        unsaved = {id(buffer) for layer in self.module.modules() for buffer in unsaved_buffers(layer).values()}
        return {name: buffer for name, buffer in self.module.named_buffers() if id(buffer) not in unsaved}

    def fingerprint(self, buffers: bool = True) -> dict[str, guards.Checksum]:
        """Of what this rank holds."""
        self.placed.free()
        with self.placed.as_placed():
            tensors = dict(self.module.named_parameters()) | (self.saved_buffers() if buffers else {})
            own = self.placed.own_entries(tensors).items()
            return guards.checksums(
                {name: local(t) for name, t in own if not nn.parameter.is_lazy(t) and t.layout == torch.strided}
            )

    def has_changed(self, fingerprint: dict[str, guards.Checksum], buffers: bool = True) -> bool:
        """Whether any rank's weights are no longer those of its ``fingerprint``. All ranks call it."""
        return any(self.world.all_gather_checked("comparing the weights", self.fingerprint(buffers) != fingerprint))

    def own_checksums(self) -> dict[tuple[str, Any], guards.Checksum]:
        with self.placed.as_placed():
            return guards.checksums(self.placed.own_weights())

    def note_infinite_weights(self, refuses_nan: bool = True) -> None:
        """A model may begin with infinite weights on purpose, such as the forbidden transitions of a CRF."""
        own = [(key[0], one.nans) for key, one in self.own_checksums().items() if one.infinities or one.nans]
        found = [item for rank in self.world.all_gather_checked("setting up", own) for item in rank]
        self._infinite_at_start = frozenset(name for name, _ in found)
        if refuses_nan and (name := next((name for name, nans in found if nans), None)):
            raise UserError(
                f"The weight {name} holds NaN before the first step. The file that it came from may be damaged, or "
                "from a run that diverged. Start from other weights."
            )

    def check_weights(self, consequence: str = "the run stops") -> None:
        """Raise on all ranks if weights are not finite, or if their copies or the learning rates differ."""
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        rates = [float(group["lr"]) for group in groups if group.get("lr") is not None]
        ranks = self.world.all_gather_checked("checking the weights", (self.own_checksums(), rates))
        # A step can ruin the weights although its own loss was finite.
        for (name, _), checksum in (item for weights, _ in ranks for item in weights.items()):
            if checksum.nans or (checksum.infinities and name not in self._infinite_at_start):
                raise UserError(
                    f"The weights are not finite after step {self.trainer.global_step} ({name} is one), so "
                    f"{consequence}. Check the data for NaN, lower the learning rate, or set "
                    "--trainer.gradient_clip_val."
                )
        guards.require_equal_replicas(ranks, self.trainer.global_step)


class _WithoutTensors(pickle.Pickler):
    def persistent_id(self, obj: Any) -> str | None:
        return "tensor" if isinstance(obj, Tensor) else None


def _drop_unpicklable(hyperparameters: Any) -> None:
    """Lightning does so only for a module's, and only before training, which may yet give a network a local hook."""
    try:
        _WithoutTensors(io.BytesIO()).dump(hyperparameters)
    except Exception:
        if type(hyperparameters) is dict:
            clean_namespace(hyperparameters)
