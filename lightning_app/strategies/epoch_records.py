"""What the module and the callbacks gather during an epoch for their ``on_train_epoch_end``, such as a list of losses.

A run that resumes in mid-epoch gets those attributes back, since the hook would otherwise see a part of the epoch, or
fail on none of it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_app.checkpoints.io import is_plain
from lightning_app.parallel.torch_internals import write_count
from lightning_app.parallel.trees import map_tensors, tensors_in
from lightning_app.strategies.epoch_hooks import OPAQUE
from lightning_app.strategies.hooks import users_hooks

MOST_BYTES = 16 * 2**20

Records = dict[tuple[str, str], Any]
"""Values by the label of their owner and the name of the attribute."""


class EpochRecords:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.stored: Records = {}
        """This rank's records from the checkpoint, until the resumed epoch begins."""
        self._owners: dict[str, Any] = {}
        self._at_start: Records = {}
        self._before_validation: Records = {}

    def begin_epoch(self) -> None:
        """Called after the hooks that start the epoch."""
        trainer: Any = self.trainer
        self._owners = {
            owner.state_key if isinstance(owner, Callback) else "": owner
            for owner, _ in users_hooks([trainer.lightning_module, *trainer.callbacks], ["on_train_epoch_end"])
        }
        self._at_start = {key: _outline(value) for key, value in self._attributes().items()}
        stored, self.stored, device = self.stored, {}, trainer.lightning_module.device
        for (label, name), (value, was_on_cpu) in stored.items():
            if label in self._owners:
                where = "cpu" if was_on_cpu else device
                setattr(self._owners[label], name, map_tensors(lambda t: t.to(where, copy=True), value))  # noqa: B023

    def begin_validation(self) -> None:
        """A resumed run repeats a validation, so what that gathers is left out."""
        self._before_validation = self._current()

    def state(self, in_validation: bool) -> Records:
        return self._before_validation if in_validation else self._current()

    def _current(self) -> Records:
        return {
            key: (map_tensors(lambda t: t.detach().to("cpu", copy=True), v), all(t.is_cpu for t in tensors_in(v)))
            for key, v in self._changed().items()
            if _is_storable(v)
        }

    def is_complete(self) -> bool:
        """Whether a checkpoint can hold all that this rank has gathered."""
        return all(map(_is_storable, self._changed().values()))

    def _changed(self) -> Records:
        return {key: value for key, value in self._attributes().items() if _outline(value) != self._at_start.get(key)}

    def _attributes(self) -> Records:
        """Text is left out: it may be a secret, and is no sum."""
        return {
            (label, name): value
            for label, owner in self._owners.items()
            for name, value in vars(owner).items()
            if name not in _LIGHTNINGS and not name.startswith("_hparams")
            if not (value is None or isinstance(value, str) or callable(value))
        }


_LIGHTNINGS = frozenset(vars(LightningModule()))


def _is_storable(value: Any) -> bool:
    return is_plain(value) and sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value)) <= MOST_BYTES


def _outline(value: Any, depth: int = 3) -> Any:
    """Something that changes when ``value`` is replaced, added to or appended to."""
    if isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, Tensor):
        return id(value), write_count(value)
    if not depth or isinstance(value, OPAQUE):
        return id(value)
    inner = value if isinstance(value, Mapping | Sequence | set) else getattr(value, "__dict__", {})
    items = inner.values() if isinstance(inner, Mapping) else inner
    return id(value), len(inner), [_outline(item, depth - 1) for item in items] if len(inner) <= 64 else None
