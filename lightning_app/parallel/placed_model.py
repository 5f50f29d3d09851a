"""The user's module as it is laid out over the ranks."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_app.parallel import torch_internals
from lightning_app.parallel.direct_calls import DirectCalls
from lightning_app.parallel.group import local, unsharded
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.parallelize import parallelize
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.plan import Plan
from lightning_app.parallel.sharding.borrowing import BorrowOnAccess
from lightning_app.parallel.sharding.joining import copy_first_rank, gather_entries, leave_split, make_whole
from lightning_app.parallel.sharding.optimizer_states import note_other_stages
from lightning_app.parallel.sharding.remote import RemoteParameter, View, seen_as
from lightning_app.parallel.sharding.root_unit import RootUnit
from lightning_app.parallel.sharding.shard_access import GatherOnAccess
from lightning_app.parallel.sharding.shard_copies import ShardAliases
from lightning_app.parallel.sharding.spilling import spilling
from lightning_app.parallel.sharding.stages import Stages
from lightning_app.parallel.snapshot import same
from lightning_app.parallel.tensor.axis import Axis
from lightning_app.parallel.tensor.splitting import TensorParallel
from lightning_app.processes import tuning
from lightning_app.processes.scratch import SCRATCH

_WORTH_COLLECTING = 10_000_000  # parameters


class PlacedModel:
    """Owns every change that a run makes to the module, and takes them all back in ``release``.

    Until ``place`` has been called, the module is whole and all methods treat it so.
    """

    def __init__(self, module: LightningModule, mesh: Mesh) -> None:
        self.module, self.mesh, self.layout, self.device = module, mesh, mesh.layout, mesh.device
        self.patches = Patches()
        """For changes that last until ``release``, whatever the plan."""
        self.plan = Plan()
        self.stages: Stages | None = None
        self.root: RootUnit | None = None
        """FSDP's outermost unit, if the weights are sharded."""
        self.has_begun = False
        """Whether a step has run."""
        self.runs_alone = False
        """Whether a step is running without the other ranks beside it: in a trace, or on one stage of a schedule."""
        self.until_joined = Patches()
        """For changes that last as long as the plan."""
        self.earlier_cuts: Sequence[str] = ()
        """Those that the user or a checkpoint has chosen."""
        axis, is_alone = Axis(mesh.tensor) if mesh.tensor_mesh else None, mesh.tensor.size == mesh.world.size
        self.tensor = TensorParallel(axis, returns_logits_split=is_alone) if axis else None
        self._weights = GatherOnAccess(self.device, self._require_all_ranks, axis) if self.layout.has_dtensors else None
        self.direct = DirectCalls(self.layout, self._weights, self.tensor)
        self.borrowing = BorrowOnAccess(mesh, self.name_of) if mesh.pipeline.size > 1 else None
        self._originals: dict[str, nn.Parameter] = {}
        self._names: dict[int, str] = {}
        self._earlier_shards = WeakIdKeyDictionary()  # With their names. The user's code may still hold them.
        self._orders: list[tuple[dict[str, Any], list[str]]] = []
        self._checked_entries: list[tuple[str, int]] | None = None
        self._has_buffers = False

    # Placing and releasing

    @property
    def is_placed(self) -> bool:
        return bool(self._originals)

    @property
    def is_split(self) -> bool:
        return self.is_placed and self.layout.splits_model

    @property
    def weights(self) -> GatherOnAccess | None:
        """While single weights are divided among ranks."""
        return self._weights if self.is_placed else None

    def place(self, plan: Plan) -> None:
        """Give all ranks the first one's weights, and ``parallelize`` the module. All ranks call it."""
        module, layout, mesh = self.module, self.layout, self.mesh
        self.keep_order()
        self.plan, self._originals = plan, dict(module.named_parameters())
        self._has_buffers = any(True for _ in module.buffers())
        if layout.splits_model:
            self.move_all_but_parameters()
            copy_first_rank(module, mesh.world)
            SCRATCH.clear()  # All ranks have their weights, so none will look for another's files.
        else:
            mesh.world.broadcast([*module.to(self.device).parameters(), *module.buffers()])
        self.stages, self.root = parallelize(module, plan, mesh, self.tensor, self.direct, self.until_joined)
        if self._weights:
            self.until_joined.wrap(module, "forward", self._with_whole_weights)  # For calls outside steps and hooks.
        self._names = {id(parameter): name for name, parameter in module.named_parameters()}
        parameters = dict(module.named_parameters())
        for earlier, name in self._earlier_shards.items():
            if isinstance(shard := parameters.get(name), DTensor):
                self._weights.copies.add_earlier(shard, earlier)
        if self.stages and self.borrowing:
            self._lend_to_hooks(self.borrowing, self.stages)
        if layout.splits_model:
            torch_internals.wrap_recomputed_functions(self._with_present_access, self.until_joined)
            tables = map(torch_internals.parameter_table, module.modules())
            self._orders = [(table, list(table)) for table in tables if len(table) > 1]
            tuning.return_freed_memory()

    def keep_order(self) -> None:
        """Removing a parametrization moves its weight to the end, on the ranks that ran it. All need the same order."""
        for table, names in self._orders:
            if len(table) == len(names) and list(table) != names:
                table.update({name: table.pop(name) for name in names if name in table})

    def move(self, plan: Plan) -> None:
        """Follow a plan that has some weights on other stages."""
        assert self.stages is not None
        self.keep_order()
        with self.as_placed():
            self.stages.move(plan, optimizers := self.module.trainer.optimizers)
        self.plan = plan
        for optimizer in optimizers:
            self.place_state(optimizer)
        tuning.return_freed_memory()

    def split_again(self, dimensions: Mapping[str, int]) -> None:
        """Let the weights rest as tensor parallelism uses them. Between optimizer steps."""
        optimizers, plan = self.module.trainer.optimizers, replace(self.plan, split=dimensions)
        with self.as_placed():
            gradients = {name: weight.grad for name, weight in self.module.named_parameters()}
            self.join(optimizers)
            self.place(plan)
            self.adopt(optimizers)
            for name, weight in self.module.named_parameters():
                weight.grad = None if (gradient := gradients.pop(name)) is None else laid_out_like(weight, gradient)
        for optimizer in optimizers:
            self.place_state(optimizer)

    def move_all_but_parameters(self) -> None:
        """Move buffers and the states of metrics to the device."""
        if self.device.type != "cpu":
            self.module.zero_grad()
            torch_internals.convert_tensors(
                self.module, lambda t: t if isinstance(t, nn.Parameter) else t.to(self.device)
            )

    def adopt(self, optimizers: Iterable[Optimizer]) -> None:
        """Give optimizers the shards of parameters that were listed before the sharding, or while gathered."""
        if self.weights:
            with self.as_placed():
                _replace_parameters(optimizers, self.weights.copies.shards)

    def place_state(self, optimizer: Optimizer) -> None:
        """Some optimizers, such as Adagrad, make their state when they are built. Lay that out like the weights."""
        note_other_stages(optimizer, self.stages.remote if self.stages else ())
        with self.as_placed():
            for parameter, state in list(optimizer.state.items()):
                if isinstance(parameter, RemoteParameter):
                    del optimizer.state[parameter]
                    continue
                for key, value in state.items() if isinstance(state, dict) else ():
                    if type(value) in (Tensor, DTensor) and key != "step":
                        state[key] = laid_out_like(parameter, value)

    def join(self, optimizers: Iterable[Optimizer]) -> None:
        """Undo ``place``: every rank gets the whole model, on the CPU. Optimizer state stays where it is."""
        is_large = self.weights and sum(p.numel() for p in self.module.parameters()) > _WORTH_COLLECTING
        self._remove_plan()
        self._note_shards()
        _replace_parameters(optimizers, {key: self._originals[name] for key, name in self._names.items()})
        if is_large:
            gc.collect()  # FSDP's own state refers to the shards, which are to be freed one by one.
        if self.stages:
            self.stages.share_buffers()
        if self.layout.splits_model and self._originals:
            # By their present names: pruning, for one, renames a weight.
            known = ((name, self._names.get(id(parameter))) for name, parameter in self.module.named_parameters())
            originals = {name: self._originals[old] for name, old in known if old}
            make_whole(self.module, self.mesh.world, self.device, self._originals | originals)
        self.plan, self.stages, self._originals, self._names = Plan(), None, {}, {}

    def release(self, optimizers: Iterable[Optimizer], stays_split: bool) -> None:
        """Take back all changes, except that the weights may stay split. That needs no answer from another rank."""
        try:
            if stays_split and self.mesh.world.size > 1:
                self._remove_plan()
                holders = {name: self.plan.ranks_holding(name)[0] for name, _ in self.module.named_buffers()}
                leave_split(
                    self.module, self._originals, {n: self.mesh.first_of_stage(at) for n, at in holders.items()}
                )
            else:
                self.join(optimizers)
        finally:
            self.patches.undo()

    @contextmanager
    def whole(self, optimizers: Sequence[Optimizer], device: torch.device) -> Iterator[None]:
        """Inside the block the module is an ordinary one on ``device``. Afterwards all ranks have rank 0's weights."""
        world = self.mesh.world
        with self.as_placed(View.GUARDED):
            plan, own = self.plan, {name: parameter.grad for name, parameter in self.module.named_parameters()}
            gradients = world.broadcast_object(self.gather({name: g for name, g in own.items() if g is not None}))
            self.join(optimizers)
            for name, parameter in self.module.to(device).named_parameters():
                parameter.grad = gradients[name].to(device, copy=True) if name in gradients else None
            yield
            world.all_gather_checked("leaving whole_model()")
            now = {name: parameter.grad for name, parameter in self.module.to("cpu").named_parameters()}
            changed = (
                {name: g for name, g in now.items() if not same(g, gradients.get(name))} if world.rank == 0 else {}
            )
            changed = world.broadcast_object(changed)
            self.place(plan)
            self.adopt(optimizers)
            for name, parameter in self.own_entries(dict(self.module.named_parameters())).items():
                gradient: Any = changed[name] if name in changed else own.get(name)
                parameter.grad = laid_out_like(parameter, gradient) if changed.get(name) is not None else gradient

    def is_out_of_date(self) -> bool:
        """Whether the user's code has added or replaced parameters since the plan was made."""
        entries = [(name, id(parameter)) for name, parameter in self.parameter_entries()]
        if entries == self._checked_entries:
            return False
        planned = self.plan.holders if self.stages else self._originals
        if any(self.name_of(p) != name or name not in planned for name, p in self.module.named_parameters()):
            return True
        self._checked_entries = entries
        return False

    def parameter_entries(self) -> list[tuple[str, Any]]:
        """Each parameter with its name in its layer, once for each layer that has it. It is quick."""
        tables = map(torch_internals.parameter_table, torch_internals.layers_in(self.module))
        return [entry for table in tables for entry in table.items() if entry[1] is not None]

    def _note_shards(self) -> None:
        """Before they are joined. A tag that was put on one is to last."""
        for name, shard in self.module.named_parameters():
            if isinstance(shard, DTensor) and (old := self._names.get(id(shard))):
                self._earlier_shards[shard] = name
                vars(self._originals[old]).update({k: v for k, v in vars(shard).items() if not k.startswith("_")})

    def _remove_plan(self) -> None:
        self.free()
        if self.weights:
            self.module.zero_grad()
        self.until_joined.undo()
        self.root = self._checked_entries = None
        if self._weights:
            self._weights.copies = ShardAliases()

    def _lend_to_hooks(self, borrowing: BorrowOnAccess, stages: Stages) -> None:
        borrowing.serve(stages, self.until_joined)
        for name, layer in self.module.named_modules() if self.root else ():
            if name in self.plan.units or (any(True for _ in layer.parameters(False)) and name):
                self.until_joined.on_undo(layer.register_forward_pre_hook(borrowing.before_layer, prepend=True).remove)

    # Running the user's code

    @property
    def is_gathering(self) -> bool:
        """Whether the code that is running is FSDP's, or ours, and so sees the shards themselves."""
        return self._weights is not None and self._weights.paused

    def name_of(self, tensor: Tensor) -> str | None:
        """The name of a parameter, given as itself, as its shard or as its gathered copy."""
        shard = self._weights.copies.shards.get(id(tensor), tensor) if self._weights else tensor
        return self._names.get(id(shard))

    def run_step(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run a step, or a stage's part of one. The root unit stays gathered until a backward pass or ``free``."""
        if (root := self.root) is None:
            return self._with_whole_weights(function, *args)
        root.begin_step()
        outer, root.in_step = root.in_step, True
        try:
            return root.run(function, *args)
        finally:
            root.in_step = outer

    def run_hook(self, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run code that all ranks run. It can use any weight or gradient as if the model were whole."""

        def borrowing() -> Any:
            in_step = self.borrowing is not None and self.borrowing.in_step
            if self.borrowing:
                self.borrowing.lends_to_one = not self.has_begun
            view = seen_as(View.GUARDED if self.has_begun and not in_step else View.PLANNED)
            with view, self.direct.eager(), self.borrowing.active() if self.borrowing else nullcontext():
                return hook(*args, **kwargs)

        return self._with_whole_weights(borrowing)

    def _with_whole_weights(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.root:
            return self.root.run(function, *args, **kwargs)
        weights = self.weights
        is_needed = weights and (weights.paused or weights not in torch_internals.active_modes())
        with weights.active() if weights and is_needed else nullcontext():
            return function(*args, **kwargs)

    def _with_present_access(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function that the backward pass recomputes must reach the weights as it does now."""
        weights = self._weights if self._weights and not self._weights.paused else None
        borrowing = self.borrowing if self.borrowing and not self.borrowing.paused else None

        mode = self.tensor.axis.mode if self.tensor else None

        def recompute(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                if self.tensor and mode:
                    stack.enter_context(self.tensor.axis.in_mode(mode))
                if weights and weights.paused:
                    stack.enter_context(weights.active())
                if borrowing and borrowing.paused:
                    stack.enter_context(Patches()).set(borrowing, "in_step", True)
                    stack.enter_context(seen_as(View.PLANNED))
                    stack.enter_context(borrowing.active())
                return function(*args, **kwargs)

        return recompute

    @contextmanager
    def as_placed(self, view: View = View.EMPTY) -> Iterator[None]:
        """For code that knows about shards and stages, such as an optimizer, even if the user's code has called it."""
        with ExitStack() as stack:
            if self._weights:
                stack.enter_context(self._weights.pause())
            if self.borrowing:
                stack.enter_context(self.borrowing.pause())
            stack.enter_context(seen_as(view))
            yield

    @contextmanager
    def alone(self) -> Iterator[None]:
        before, self.runs_alone = self.runs_alone, True
        try:
            yield
        finally:
            self.runs_alone = before

    def free(self) -> None:
        """Free the gathered weights that no backward pass has freed."""
        if self.root:
            self.root.free()

    def _require_all_ranks(self, weight: str) -> None:
        if self.weights and not self.borrowing:  # Otherwise the ranks have synchronised to borrow it.
            with self.weights.pause():
                ranks = self.mesh.world if self.root else self.mesh.tensor
                ranks.all_gather_checked(f"using {weight}, which has to be gathered from all ranks")

    # State

    def copy_buffers(self) -> None:
        """Give all replicas the first one's buffers, such as BatchNorm's running statistics."""
        if self._has_buffers:
            with self.as_placed():
                self.mesh.replicas.broadcast(self.module.buffers())

    def state_dict(self) -> dict[str, Any]:
        """All entries, with this rank's shards, and with empty tensors for the weights of other stages."""
        with self.as_placed():
            return self.module.state_dict()

    def own_entries(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        """Those of the named ``entries`` for which this rank has values."""
        return self.stages.own_entries(entries) if self.stages else dict(entries)

    def gather(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        """Bring named tensors to rank 0, whole and on the CPU. The other ranks get an empty dictionary."""
        with self.as_placed(), spilling() if self.is_split else nullcontext():
            return gather_entries(self.own_entries(entries), list(entries), self.mesh.world, self.device)

    def own_weights(self) -> dict[tuple[str, Any], Tensor]:
        """What this rank holds, by name and by which shard it is. Tensors under the same key are copies."""
        self.free()
        parts: dict[tuple[str, Any], Tensor] = {}
        for name, parameter in self.own_entries(dict(self.module.named_parameters())).items():
            if isinstance(parameter, DTensor):
                place = zip(parameter.device_mesh.get_coordinate() or (), parameter.placements, strict=True)
                parts[name, tuple(i for i, placement in place if not placement.is_replicate())] = local(parameter)
            elif not nn.parameter.is_lazy(parameter):
                parts[name, ()] = parameter
        if self.weights:  # Each rank keeps a slice of what it writes, so all must have written the same.
            parts["the weights that your code wrote to", self.mesh.stage_rank] = self.weights.written.clone()
            self.weights.written.zero_()
        return parts


def laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    if isinstance(value, DTensor):
        if value.placements == getattr(parameter, "placements", None) or value.shape != parameter.shape:
            return value
        value = unsharded(value, torch.device(value.device_mesh.device_type))
    if isinstance(parameter, DTensor) and value.shape == parameter.shape:
        value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return value.to(local(parameter).device)


def _replace_parameters(optimizers: Iterable[Optimizer], by_id: Mapping[int, Tensor]) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                if by_id.get(id(old), old) is not old:
                    group["params"][index] = new = by_id[id(old)]
                    if old in optimizer.state:
                        optimizer.state[new] = optimizer.state.pop(old)
