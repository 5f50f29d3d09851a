"""A job that stands at its first step with fake weights, and can be asked for recordings of that step."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lightning_app.console import listing
from lightning_app.errors import UserError
from lightning_app.parallel import torch_internals
from lightning_app.parallel.batch import batch_norm
from lightning_app.parallel.batch.seeds import get_random_state, has_drawn_since, reseed
from lightning_app.parallel.group import Group
from lightning_app.parallel.layout import Layout
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.pipeline.accumulation import AddingInPlace, large_weights
from lightning_app.parallel.pipeline.timing import LocalTracer
from lightning_app.parallel.pipeline.tracing import Trace
from lightning_app.parallel.recomputing import recompute
from lightning_app.parallel.tensor.report import require_split
from lightning_app.parallel.trees import map_tensors, tensors_in
from lightning_app.planner.batches import LargestBatch
from lightning_app.planner.fake import FakeMode, Shape
from lightning_app.planner.guesses import EndlessLoop, caller
from lightning_app.planner.hardware import Hardware
from lightning_app.planner.recording import Recorder, Recording
from lightning_app.planner.splitting import Examined, FakeTensorParallel
from lightning_app.strategies import internals

FLOAT16_MIXED = ("16", "16-mixed")
_CPU = torch.device("cpu")
_BATCH_INDICES = (*range(16), 31, 63, 99, 127, 255, 999)
_DRAWS = 8
_ASK_ROUTINELY = ("transformers", "peft", "accelerate")  # Whether there are other ranks, without using them.


class ParameterSize(NamedTuple):
    size: int
    """Its bytes, which are also those of its gradient."""
    state: int
    """The bytes that the optimizers keep for it."""
    rows: int
    """The length of its first dimension, along which it is sharded."""
    trains: bool
    part: float = 1.0
    """How much of the whole weight these figures are, under tensor parallelism."""


class Variant(NamedTuple):
    """How a layout runs a step."""

    rows: int
    recomputed: tuple[str, ...] = ()
    adds_in_place: bool = False
    """As the stages of a pipeline do with large weights' gradients."""
    tensor: int = 1
    is_alone: bool = False
    """Whether the ranks that split the layers are all that there are, so that logits reach the step split."""


class Job:
    """Wraps a Trainer that has reached its first step.

    Attributes:
        weights: By name.
        other_state: The bytes of the module's buffers, and of whatever else lasts from step to step.
        uncounted: Why the figures are only lower bounds, if they are.
        notes: What else the user should know.
        communicates: Whether the step talks to other ranks.
    """

    def __init__(
        self,
        trainer: Trainer,
        step: Callable[[Any, int], Any],
        fake: FakeMode,
        hardware: Hardware,
        options: Mapping[str, Any],
    ) -> None:
        self.trainer, self.module, self.hardware = trainer, trainer.lightning_module, hardware
        self.accumulation: int = max(options.get("accumulate_grad_batches") or 1, trainer.accumulate_grad_batches)
        trainer.accumulate_grad_batches = 1  # A callback may have set it.
        self.whole_batch = wants_whole_batch(options)
        self.syncs_batch_norm = self.whole_batch or bool(options.get("sync_batchnorm"))
        is_float16 = str(options.get("precision")) in FLOAT16_MIXED
        self.precision = "16-mixed" if is_float16 else str(trainer.precision)
        self.batch = LargestBatch(trainer, hardware.ranks, self.whole_batch)
        self.uncounted: list[str] = []
        self.notes: list[str] = []
        self.communicates = False
        self._index = self._seed = 0
        self._has_drawn = False
        self._stepped: set[Optimizer] = set()
        self._used: set[int] = set()
        self._step, self._fake = step, fake
        self._recorder = Recorder(self.module, fake, hardware.speeds)
        self._recordings: dict[Variant, Recording] = {}
        self._traces: dict[tuple[int, frozenset[str]], Trace] = {}
        self._splits: dict[tuple[int, bool], FakeTensorParallel] = {}
        self._checks_guesses = True
        for optimizer in trainer.optimizers:
            self._prepare(optimizer)
        # The first step makes the optimizer's state. With high answers it reaches every expert, for instance.
        first = Variant(-(-self.batch.rows // hardware.ranks))
        self._attempt(first, high=False)
        if fake.guesses.shapes or fake.guesses.reads:
            self._attempt(first, high=True)
        self._reach_all_optimizers(first)
        self._choose_draws(first)
        self._recordings[first] = self._record(first)
        self._checks_guesses = bool(self.uncounted)
        self.weights = {name: self._weight(parameter) for name, parameter in self.module.named_parameters()}
        self.other_state = self._other_state()

    def recording(self, variant: Variant) -> Recording:
        """Raises ``UserError`` if the variant's layers cannot be split."""
        if variant.tensor > 1 and (key := (variant.tensor, variant.is_alone)) not in self._splits:
            self._splits[key] = split = FakeTensorParallel(self.module, *key)
            require_split(split.tensor, self.module)
            with suppress(Examined):
                self._attempt(variant, high=False)
        if variant.tensor > 1:
            require_split(self._splits[key].tensor, self.module)
        if variant not in self._recordings:
            self._recordings[variant] = self._record(variant)
        return self._recordings[variant]

    def weights_in(self, layout: Layout) -> dict[str, ParameterSize]:
        """What a rank has of each before any sharding. A recording in ``layout`` comes first."""
        if layout.tensor == 1:
            return self.weights
        tensor = self._splits[layout.tensor, layout.tensor == layout.processes].tensor
        named = dict(self.module.named_parameters(remove_duplicate=False))
        dimensions, found = {named[name]: at for name, at in tensor.dimensions().items()}, {}
        for name, whole in self.weights.items():
            length = named[name].shape[at] if (at := dimensions.get(named[name])) is not None else 1
            part = tensor.axis.span(length)[1] / length
            rows = round(whole.rows * part) if at == 0 else whole.rows
            found[name] = ParameterSize(round(whole.size * part), round(whole.state * part), rows, whole.trains, part)
        return found

    def trace(self, rows: int, opened: Collection[str]) -> Trace:
        """What a pipeline learns of a microbatch."""
        module, plugin = self.module, self.trainer.precision_plugin
        arguments = (0,) if is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2) else ()

        def call(batch: Any) -> Any:
            with self._fake.step(), plugin.train_step_context():
                return module.training_step(batch, *arguments)

        if (key := (rows, frozenset(opened))) not in self._traces:
            self._fake.guesses.begin(high=False)
            reseed(self._seed)
            self._traces[key] = LocalTracer(module, opened, _CPU, timed=False).run(call, self._on_device(rows))
        return self._traces[key]

    def _reach_all_optimizers(self, variant: Variant) -> None:
        """Under manual optimization, one may step only at some batches. The batch that needs most is planned for."""
        optimizers, peaks = set(self.trainer.optimizers), dict[int, int]()
        if self.module.automatic_optimization or self._stepped == optimizers:
            return
        for self._index in _BATCH_INDICES:
            self._attempt(variant, high=False)  # It may make an optimizer's state, which the next run does not.
            recording = self._attempt(variant, high=False)
            peaks[self._index] = recording.peak() + sum(
                self.module.get_parameter(n).nbytes for n in recording.gradients()
            )
            if self._stepped == optimizers:
                break
        else:
            self._note("an optimizer did not step in the batches that were tried")
        self._index = max(reversed(peaks), key=peaks.__getitem__)

    def _choose_draws(self, variant: Variant) -> None:
        """A step may draw its sizes, as in multi-scale training. All layouts get the largest of a few draws."""
        if self._has_drawn:
            recordings = []
            for self._seed in range(_DRAWS):
                recordings.append(self._attempt(variant, high=False))
            self._seed = max(range(_DRAWS), key=lambda seed: recordings[seed].peak())
            if any(recording.sizes() != recordings[0].sizes() for recording in recordings):
                self._note(f"the step's sizes depend on random numbers, of which {_DRAWS} draws were tried")

    def _record(self, variant: Variant) -> Recording:
        guesses = self._fake.guesses
        low = self._attempt(variant, high=False)
        if guesses.shapes:
            where = listing(guesses.shapes, 3, "; ")
            self._note(f"the sizes of some tensors depend on values that the weights would give ({where})")
        if not (self._checks_guesses and guesses.reads) or guesses.shapes:
            return low
        places = list(guesses.reads)
        high = self._attempt(variant, high=True)
        if high.sizes() == low.sizes():
            return low
        self._note(f"the step branches on values computed from the weights ({listing(places, 3, '; ')})")
        return min(low, high, key=lambda recording: (not recording.gradients(), recording.peak()))

    def _attempt(self, variant: Variant, high: bool) -> Recording:
        """Record a step, changing the guessed values of tensors until it neither raises nor lacks gradients."""
        guesses = self._fake.guesses
        while True:
            guesses.begin(high)
            try:
                if (recording := self._run(variant)).gradients() or not guesses.revise():
                    return recording
            except UserError:
                raise
            except Exception as error:
                if isinstance(error, EndlessLoop):
                    self._note(f"a loop runs until the weights give some value ({guesses.latest_place()})")
                if guesses.revise():
                    continue
                if isinstance(error, ValueError) and "process group" in str(error):
                    self._note_communication("it stopped at its first collective")
                elif not (guesses.reads or guesses.shapes or isinstance(error, NotImplementedError)):
                    raise
                elif not (high and guesses.shapes):
                    self._note(f"without real values, the step stopped with {error!r:.200}")
                return self._recorder.recording

    def _run(self, variant: Variant) -> Recording:
        module, batch = self.module, self._on_device(variant.rows)
        with Patches() as patches:
            if split := self._splits.get((variant.tensor, variant.is_alone)):
                split.install(patches)
                torch_internals.wrap_recomputed_functions(split.in_present_mode, patches)
            for name in variant.recomputed:
                recompute(module.get_submodule(name), patches, has_values=False)
            if self.hardware.ranks > 1:
                batch_norm.synchronise(module, Group(), lambda n: self.syncs_batch_norm or _is_synchronised(n), patches)
            patches.wrap(self.trainer.strategy, "training_step", partial(self._training_step, variant))
            patches.wrap(self.trainer.strategy, "all_gather", self._all_gather)
            patches.wrap(torch.distributed, "is_initialized", self._is_initialized)
            reseed(self._seed)
            random_state = get_random_state()
            with self._fake.step(), self._recorder.record() as recording:
                recording.batch = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))
                self._step(batch, self._index)
            self._has_drawn |= has_drawn_since(random_state)
            recording.sent, recording.collectives = (split.group.sent, split.group.collectives) if split else (0, 0)
        return recording

    def _all_gather(self, gather: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self.communicates = True
        return gather(*args, **kwargs)

    def _is_initialized(self, ask: Callable[[], bool]) -> bool:
        if self.hardware.ranks > 1 and not self.whole_batch and (place := caller(ignored=_ASK_ROUTINELY)):
            self._note_communication(place)
        return ask()

    def _note_communication(self, place: str) -> None:
        self.communicates, reason = True, "the step uses torch.distributed, whose results are not counted"
        if not any(known.startswith(reason) for known in self.uncounted):
            self._note(f"{reason} ({place})")

    def _training_step(self, variant: Variant, step: Callable[..., Any], *args: Any) -> Any:
        adding = AddingInPlace(large_weights(self.module.parameters())) if variant.adds_in_place else nullcontext()
        split = self._splits.get((variant.tensor, variant.is_alone))
        with _Watch(self._recorder.recording, self._used), adding, split or nullcontext():
            return step(*args)

    def _on_device(self, rows: int) -> Any:
        batch = map_tensors(Tensor.clone, self.batch.part(rows))
        return internals.transfer(self.module, self.trainer.precision_plugin.convert_input(batch), _CPU, 0)

    def _prepare(self, optimizer: Optimizer) -> None:
        """Mark the update, which begins once the optimizer has called its closure."""
        for group in optimizer.param_groups if not self.hardware.is_cpu else ():
            if "foreach" in group and group["foreach"] is None and not group.get("fused"):
                group["foreach"] = True  # torch's default on a GPU, which makes temporaries for all weights at once.

        def step(update: Callable[..., Any], closure: Callable[[], Any] | None = None, **options: Any) -> Any:
            self._stepped.add(optimizer)

            def marking() -> Any:
                self._recorder.end_update()
                loss = closure() if closure else None
                self._add_missing_gradients(optimizer)
                self._recorder.begin_update(optimizer)
                return loss

            try:
                return update(closure=marking, **options)
            finally:
                self._recorder.end_update()

        Patches().wrap(optimizer, "step", step)

    def _add_missing_gradients(self, optimizer: Optimizer) -> None:
        """For weights that only the run with the other guessed values has reached, such as experts."""
        for name, parameter in self.module.named_parameters() if self._fake.guesses.shapes else ():
            if parameter.grad is None and optimizer.state.get(parameter):
                parameter.grad = self._fake.empty(Shape.of(parameter))
                self._recorder.note_gradient(name, parameter)

    def _weight(self, parameter: Tensor) -> ParameterSize:
        state = tensors_in([optimizer.state.get(parameter) for optimizer in self.trainer.optimizers])
        rows = len(parameter) if parameter.ndim else 1
        return ParameterSize(parameter.nbytes, sum(tensor.nbytes for tensor in state), rows, parameter.requires_grad)

    def _other_state(self) -> int:
        """Such as a callback's average of the weights."""
        parameters = list(self.module.parameters())
        states = [list(optimizer.state.values()) for optimizer in self.trainer.optimizers]
        counted = tensors_in((parameters, [parameter.grad for parameter in parameters], states))
        # An attribute that the step does not use, such as a data set, may stay in the host's memory.
        attributes = (value for layer in self.module.modules() for value in vars(layer).values())
        used = [value for value in attributes if isinstance(value, Tensor) and id(value) in self._used]
        storages = {*self._fake.unknown, *_storages([*self.module.buffers(), *used])} - _storages(counted)
        return sum(storage.nbytes() for storage in storages)

    def _note(self, reason: str) -> None:
        if reason not in self.uncounted:
            self.uncounted.append(reason)


def wants_whole_batch(options: Mapping[str, Any]) -> bool:
    return getattr(options.get("strategy"), "whole_batch", True)


class _Watch(TorchFunctionMode):
    """Notes calls of ``torch.autograd.grad``, and the ``id`` of each tensor that the step uses."""

    def __init__(self, recording: Recording, used: set[int]) -> None:
        super().__init__()
        self.recording, self.used = recording, used

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.recording.differentiates |= func is torch.autograd.grad
        self.used.update(map(id, tensors_in(args)))
        return func(*args, **kwargs or {})


def _is_synchronised(layer: torch.nn.Module) -> bool:
    return isinstance(layer, torch.nn.SyncBatchNorm)


def _storages(tensors: list[Tensor]) -> set[torch.UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}
