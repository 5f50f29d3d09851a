"""The tensors that stand for one sharded weight, and how to find each from the others."""

import weakref
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_app.parallel import torch_internals
from lightning_app.parallel.group import local


class ShardAliases:
    """A weight has up to four forms, and the user's code may hold any of them.

    - The *shard* is the DTensor that the optimizer updates.
    - The *original* is the parameter from before the sharding. It is empty, and keeps the user's gradient hooks.
    - The *gathered parameter* takes the shard's place while its unit runs. At other times its storage is freed.
    - A *temporary* is gathered for a single operation.
    """

    def __init__(self) -> None:
        self.shards: dict[int, DTensor] = {}
        """By the ``id`` of an original, a gathered parameter or an earlier shard."""
        self._is_gathered = True
        self._originals: dict[int, nn.Parameter] = {}  # By the id of the shard.
        self._gathered: dict[torch.UntypedStorage, Tensor] = {}  # By the shard's storage, which its aliases share.
        self._names: dict[torch.UntypedStorage, str] = {}  # By the same.
        self._by_storage: WeakKeyDictionary[torch.UntypedStorage, DTensor] = WeakKeyDictionary()
        self._aliases: WeakKeyDictionary[torch.UntypedStorage, list[weakref.ref[Tensor]]] = WeakKeyDictionary()

    def add_originals(self, module: nn.Module, originals: Mapping[str, nn.Parameter], is_gathered: bool) -> None:
        """Once shards have taken their places. Unless FSDP gathers them, the layers compute with the shards."""
        self._is_gathered = is_gathered
        for name, shard in module.named_parameters():
            if isinstance(shard, DTensor):
                original = self._originals[id(shard)] = originals[name]
                self.shards[id(original)], self._names[local(shard).untyped_storage()] = shard, name
                vars(shard).update(vars(original) | vars(shard))  # Such as a tag that chooses its optimizer group.
                original.grad, original.data = None, original.new_empty(0)
                self.share_hooks(shard)

    def add_earlier(self, shard: DTensor, earlier: Tensor) -> None:
        """For the weight's shard from before the model was last joined."""
        self.shards[id(earlier)] = shard
        weakref.finalize(earlier, _forget, weakref.ref(self), id(earlier))

    def describe(self, sharded: Tensor) -> str:
        return self._names.get(local(sharded).untyped_storage(), f"a tensor of shape {tuple(sharded.shape)}")

    def add_gathered(self, shard: DTensor, gathered: Tensor) -> None:
        self.shards[id(gathered)] = shard
        if not isinstance(gathered, DTensor):  # Tensor parallelism's are only for their layers' products.
            self._by_storage[gathered.untyped_storage()] = shard
        self._gathered[local(shard).untyped_storage()] = gathered
        vars(gathered).update(vars(self._originals.get(id(shard), gathered)) | vars(gathered))
        if gathered.dtype != shard.dtype:
            gathered.grad_dtype = shard.dtype  # Gradients are added up and averaged in full precision.
        self.share_hooks(shard)

    def add_temporary(self, source: DTensor, temporary: Tensor) -> None:
        self._by_storage[temporary.untyped_storage()] = source

    def usable(self, tensor: Tensor) -> Tensor:
        """``tensor``, or the shard if it is an original or a gathered parameter that has been freed."""
        shard = self.shards.get(id(tensor))
        return tensor if shard is None or tensor is self.live(shard) else shard

    def exact(self, tensor: Tensor, whole: bool) -> Tensor:
        """Like ``usable``, but the shard for one that is rounded to bfloat16, or is split and needed ``whole``."""
        shard = self.shards.get(id(tensor))
        is_inexact = shard is not None and (shard.dtype != tensor.dtype or (whole and isinstance(tensor, DTensor)))
        return shard if shard is not None and is_inexact else self.usable(tensor)

    def source_of(self, tensor: Tensor) -> DTensor | None:
        """The DTensor that ``tensor`` was gathered from, if it is such a tensor or a view of one."""
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
        return self._by_storage.get(tensor.untyped_storage()) if plain else None

    def original(self, shard: Tensor) -> nn.Parameter | None:
        return self._originals.get(id(shard))

    def gathered(self, shard: Tensor) -> Tensor | None:
        return self._gathered.get(local(shard).untyped_storage())

    def in_graph(self, shard: Tensor) -> Tensor | None:
        """The form that its layer computes with."""
        return self.gathered(shard) if self._is_gathered else shard

    def live(self, shard: Tensor) -> Tensor | None:
        """The gathered parameter, if it has values at the moment."""
        gathered = self.gathered(shard)
        return gathered if gathered is not None and local(gathered).untyped_storage().nbytes() else None

    def share_hooks(self, shard: Tensor) -> None:
        """Gradients arrive at the gathered parameter, so that is where the original's hooks must run."""
        original, gathered = self.original(shard), self.in_graph(shard)
        if original is not None and gathered is not None and torch_internals.gradient_hooks(original):
            torch_internals.share_gradient_hooks(original, gathered)

    def add_alias(self, shard: DTensor, alias: Tensor) -> None:
        """Note a result of ``weight.data`` or ``weight.detach()``."""
        storage = local(shard).untyped_storage()
        self._aliases[storage] = [
            *(ref for ref in self._aliases.get(storage, ()) if ref() is not None),
            weakref.ref(alias),
        ]

    def part_from_aliases(self, shard: DTensor) -> None:
        """Before ``weight.data = ...``. That overwrites a shard, but in plain torch an alias keeps the old values."""
        for reference in self._aliases.pop(local(shard).untyped_storage(), ()):
            alias = reference()
            if alias is not None and alias is not shard and local(alias).untyped_storage().nbytes():
                local(alias).data = local(alias).clone()


def _forget(copies: "weakref.ref[ShardAliases]", key: int) -> None:
    if (alive := copies()) is not None:
        alive.shards.pop(key, None)
