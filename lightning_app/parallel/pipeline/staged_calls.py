"""What becomes of a network's call under a pipeline: overlapped, divided among the stages, or left to lock step."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.errors import UserError
from lightning_app.parallel import torch_internals
from lightning_app.parallel.batch.batch_norm import training_batch_norms
from lightning_app.parallel.batch.batch_shard import plain
from lightning_app.parallel.batch.calls import LayerCall
from lightning_app.parallel.batch.dividing import Divider
from lightning_app.parallel.batch.division_rules import Rule
from lightning_app.parallel.batch.rows import ShardScope
from lightning_app.parallel.batch.seeds import remember_random_state
from lightning_app.parallel.blocks import ancestors, has_forward, is_within
from lightning_app.parallel.operations import without_fused_encoder
from lightning_app.parallel.packing import pack
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.pipeline.lock_step import LockStep
from lightning_app.parallel.pipeline.microbatches import count_microbatches
from lightning_app.parallel.pipeline.overlapped import OverlappedCall, run_forward
from lightning_app.parallel.pipeline.recutting import cut_network
from lightning_app.parallel.pipeline.report import describe_stages
from lightning_app.parallel.pipeline.route_finding import RouteFinder
from lightning_app.parallel.pipeline.schedules import Event
from lightning_app.parallel.placed_model import PlacedModel
from lightning_app.parallel.plan import CannotOverlap, Plan
from lightning_app.parallel.sharding.remote import View, seen_as

_MOST_FAILURES = 3  # After so many calls of one kind that had to run in lock step, overlapping is not tried again.
_LEAST_PART = 0.1  # Of the module's weights. A smaller network is not worth stages of its own.
_WIDENING = 4  # A layer whose output is more than so many times its input is taken for a head over many classes.


class StagedCalls(Divider):
    """With several replicas, it first divides a call among those. Otherwise ``scope`` divides among the stages.

    Attributes:
        timeline: This rank's passes in the latest step.
    """

    def __init__(self, placed: PlacedModel, scope: ShardScope, lock_step: LockStep) -> None:
        super().__init__(placed.module, placed.mesh, scope)
        self.placed, self.lock_step, self.pipeline = placed, lock_step, placed.mesh.pipeline
        self.repeats = lock_step.repeats
        self.timeline: list[Event] = []
        self._finders: dict[nn.Module, RouteFinder] = {}
        self._failures: Counter[Hashable] = Counter()
        self._sizes: dict[nn.Module, int] = {}

    def install(self, patches: Patches) -> None:
        super().install(patches)
        with seen_as(View.PLANNED):
            self._sizes = {layer: sum(p.numel() for p in layer.parameters()) for layer in self.module.modules()}

    def begin_step(self) -> None:
        super().begin_step()
        self.timeline = []

    def serve(self, call: LayerCall, run: Callable[[LayerCall, Rule], Any] | None = None) -> tuple[Any] | None:
        if self.replicas > 1:

            def on_share(own: LayerCall, rule: Rule) -> Any:
                samples = rule.samples(call, self.collation) or 0
                may_overlap = self._is_network(call) and not self._has_batch_norm(call)
                return ((may_overlap and self._overlap(own, rule, samples)) or (own.run(),))[0]

            return super().serve(call, on_share)
        if self._is_wide_head(call):
            return super().serve(call, self._on_lent_weights)
        if not (self._is_network(call) and (rule := self.rules.find(call, self.collation))):
            return None
        samples = rule.samples(call, self.collation) or 0
        # Lock step would send every stage a tensor that is larger than all the weights.
        is_light = rule.activations * samples >= max(self.scope.smallest, self._sizes[call.layer])
        needs_all_samples = rule.inputs is None or training_batch_norms(call.layer)
        if (
            needs_all_samples
            and is_light
            and not (self.placed.weights or self.placed.plan.recomputed or rule.recomputes)
        ):
            return self.follow(call, rule, self._on_lent_weights)
        if self._has_batch_norm(call) or self._ends_in_wide_head(call, rule, samples):
            return None
        self.checksum.add(call.inputs.tensors)
        return self._overlap(call.with_tensors(list(map(plain, call.inputs.tensors))), rule, samples)

    def _refused(self, call: LayerCall, reason: str) -> None:
        super()._refused(call, reason)
        if call.name in ancestors(self.placed.plan.cuts) and torch.is_grad_enabled():
            self._announce(call, reason)

    def _announce(self, call: LayerCall, reason: str) -> None:
        self.scope.notice(
            f"Notice: the pipeline's stages take turns in {call.title}, because {reason}. That costs time.",
            f"lock step in {call.name.partition('.')[0]}",
        )

    def _is_wide_head(self, call: LayerCall) -> bool:
        """Whether the stages had better get the layer's weights than its output, such as a language model's logits."""
        first, size = call.inputs.tensors[0], self._sizes[call.layer]
        if self.placed.weights or not first.is_floating_point() or next(call.layer.buffers(), None) is not None:
            return False
        widths = [p.shape[0] for p in call.layer.parameters() if p.ndim == 2 and p.shape[1:] == first.shape[-1:]]
        is_head = (
            bool(widths) and max(widths) > _WIDENING * first.shape[-1] and 2 * max(widths) * first.shape[-1] > size
        )
        return is_head and first.shape[:-1].numel() * max(widths) >= max(self.scope.smallest, size)

    def _ends_in_wide_head(self, call: LayerCall, rule: Rule, samples: int) -> bool:
        """The last stage would hold all of its output. So its body and its head are served each by itself."""
        elements, children = rule.activations * samples, list(call.layer.children())
        has_body = any(self._is_large_stack(child) for child in children)
        heads = [child for child in children if isinstance(child, nn.Linear) and not self.placed.weights]
        shapes = ((head.out_features, head.in_features) for head in heads)
        return has_body and any(
            rows > _WIDENING * width and not elements % rows and elements >= max(self.scope.smallest, rows * width)
            for rows, width in shapes
        )

    def _is_large_stack(self, layer: nn.Module) -> bool:
        is_large = self._sizes[layer] >= _LEAST_PART * self._sizes[self.module]
        return is_large and (has_forward(layer) or layer is self.module) and any(map(self._sizes.get, layer.children()))

    def _on_lent_weights(self, call: LayerCall, rule: Rule) -> Any:
        """Each stage runs the layer on some samples. A weight's gradients are added up on the stage that holds it."""
        chain, placed, lent = self.lock_step.new_chain(), self.placed, dict[Tensor, Tensor]()
        assert placed.stages is not None
        holders = {one: placed.plan.ranks_holding(placed.name_of(one) or "") for one in call.layer.parameters()}
        with self.lock_step.inside(), placed.as_placed(View.GUARDED), Patches() as patches:
            if next(call.layer.buffers(), None) is not None:
                placed.stages.share_buffers()
            for source in range(self.pipeline.size):
                if own := [
                    one for one, ranks in holders.items() if ranks[0] == source and len(ranks) < self.pipeline.size
                ]:
                    lent |= zip(own, chain.enter(chain.broadcast(own, source)), strict=True)
            torch_internals.swap_parameters(call.layer, lambda weight: lent.get(weight, weight), patches)
            self.lock_step.in_graph.add(call.name)
            packed = pack(output := call.run())
        return packed.unpack(chain.keep(packed.tensors)) if packed else output

    def _has_batch_norm(self, call: LayerCall) -> bool:
        if norms := training_batch_norms(call.layer):
            self._refused(call, "BatchNorm is to see the whole batch")
        return bool(norms)

    def _is_network(self, call: LayerCall) -> bool:
        """Whether the stages could share the call in any way but lock step."""
        if not self._is_large_stack(call.layer) or self._failures[call.kind] >= _MOST_FAILURES:
            return False
        # Recomputation would repeat the exchanges in the middle of a backward pass.
        is_recomputed = torch_internals.has_saved_tensor_hooks() or torch_internals.is_in_autograd_function()
        return not (
            is_recomputed or torch_internals.is_in_backward() or any(map(self.placed.name_of, call.inputs.tensors))
        )

    def _overlap(self, call: LayerCall, rule: Rule, samples: int) -> tuple[Any] | None:
        """The output on all stages, or None for lock step. ``samples`` are those of all replicas."""
        placed = self.placed
        if rule.inputs is None or samples < 2 * self.replicas:
            return None
        count = count_microbatches(rule.samples(call, None) or 0, samples, placed.layout, 1)[1]
        # Each microbatch draws from a seed of its own. A call that draws nothing leaves the generators as they were.
        restore, seed = remember_random_state(), (int(torch.randint(2**31, ())),)
        overlapped = OverlappedCall(placed, self.lock_step.new_chain(), self.scope, self.timeline)
        try:
            with self.lock_step.inside(), placed.as_placed(View.ZEROS), without_fused_encoder():
                parts = overlapped.microbatches(call, rule, count)
                if (plan := self._plan_for(call, parts, seed)) is None:
                    return None
                finder = self._finders.setdefault(call.layer, RouteFinder(placed, call.layer))
                kind = call.kind, tuple(layer.training for layer in call.layer.modules())
                may_predict = not (self._failures[call.kind] or placed.weights)
                routes = finder.find(plan, kind, seed, partial(run_forward, call), parts, may_predict)
                self.lock_step.in_graph.add(call.name)
                return (overlapped.run(call, rule, routes, parts, seed, self._repeater(call)),)
        except CannotOverlap as refusal:
            self._finders.pop(call.layer, None)
            self._failures[call.kind] += 1
            if self._failures[call.kind] == _MOST_FAILURES:
                self._refused(call, str(refusal))
            return None
        finally:
            restore()
            if overlapped.has_drawn or rule.draws:
                torch.rand(())  # So that a second call gets other draws.

    def _repeater(self, call: LayerCall) -> Callable[[], Any]:
        """Runs the call again later, in lock step and as it would run now."""
        device, step = self.placed.device.type, self.module.global_step
        with_gradients, autocast = (
            torch.is_grad_enabled(),
            (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)),
        )

        def repeat() -> Any:
            if self.module.global_step != step:
                raise UserError(
                    f"Under a pipeline, a cache that {call.title} returns is computed at its first use, and the "
                    "weights have changed since the call. Read it before the optimizer's step, or use ddp or fsdp."
                )
            with self.inside(), torch.set_grad_enabled(with_gradients), torch.autocast(device, *autocast):
                return call.run()

        return repeat

    def _plan_for(self, call: LayerCall, parts: list[list[Tensor]], seed: tuple[int, ...]) -> Plan | None:
        """The plan with the cuts inside the call's layer. A network gets cuts of its own at its first call."""
        placed, name = self.placed, call.name
        related = [other for other in placed.plan.networks if is_within(other, name) or is_within(name, other)]
        if not (related or placed.weights) and (plan := cut_network(placed, self.lock_step, call, parts[0], seed)):
            self.scope.notice(describe_stages(plan, "gpipe", len(parts) * torch.is_grad_enabled()), f"stages of {name}")
            self._finders.clear()
            related = [name]
        cuts = placed.plan.networks[related[0]] if related else placed.plan.cuts
        has_own_cuts = len(related) == 1 or not placed.plan.networks
        return replace(placed.plan, cuts=cuts) if has_own_cuts and name in ancestors(cuts) else None
