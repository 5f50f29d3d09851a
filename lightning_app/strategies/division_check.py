"""Finding out whether a step's results depend on how its batch is divided.

Before a real step, the step runs as a trial on a few samples of its batch and on two parts of those. If the
parts' results, merged as the ranks would merge them, are not the whole's, the run says so.
"""

import pickle
import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_app.parallel.batches.loading import Delivery
from lightning_app.parallel.batches.shares import Share, count_rows
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.counted import CountedLoss, OnCountedLoss
from lightning_app.parallel.entries import Entry, divert_log
from lightning_app.parallel.execution.backward import OnBackward
from lightning_app.parallel.execution.executor import Call, Executor, returned_loss
from lightning_app.parallel.muting import ReadsStream
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.snapshot import MISSING, Snapshot, same
from lightning_app.parallel.trees import map_instances
from lightning_app.parallel.trials import Trial, trial
from lightning_app.strategies.division_results import (
    LOSS,
    Seen,
    differences,
    is_alike,
    kept,
    pooled,
    returned,
    scalars_in,
    totals_of,
    with_step_value,
)
from lightning_app.strategies.division_watch import MetricState, StoppedScalars, emptied_metrics
from lightning_app.strategies.feeding import Feed, deliveries_in, unchanged
from lightning_app.strategies.hooks import has_users_hook

_CHECKING = "checking a step"
_FEWEST, _MOST = 8, 32  # samples

Counting = Literal["off", "scaled", "whole"]
"""How a trial computes cross-entropy: over its part, rescaled as in a pipeline, or over all samples as under ddp."""


class Findings(NamedTuple):
    counts_targets: bool
    is_checked: bool = False
    counters: frozenset[str] = frozenset()
    by_replicas: tuple[str, ...] = ()
    """What depends on the division, where each replica runs the step once."""
    by_microbatches: tuple[str, ...] = ()
    failure: str | None = None
    starts_state: bool = False
    """Whether the step made a tensor that the next one may read, so that the next one may behave differently."""


class _FailedElsewhere(Exception):
    """A trial has raised on another rank."""


class DivisionCheck:
    """All ranks run it together, on the same samples."""

    def __init__(self, feed: Feed, executor: Executor, step: Step, call: Call, others: list[Any]) -> None:
        self.feed, self.executor, self.step, self.call, self.others = feed, executor, step, call, others
        self.module, self.world = feed.trainer.lightning_module, feed.mesh.world
        self.may_count = not hasattr(self.module, "batch_weight")
        self.gathers = self._alters_gathered = self._couples_gradients = False

    def run(self, batch: Any) -> Findings:
        """``batch`` is this rank's share, which serves if the samples cannot be fetched again."""
        failure = "its batch cannot be cut"
        for make_parts in (self._fetch_parts, partial(self._cut_parts, batch)):
            parts = self.world.broadcast_object(_or_none(make_parts) if self.world.rank == 0 else None)
            for with_gradients in (False, True) if parts else ():
                try:
                    findings = self._examine(partial(self._observe, with_gradients), parts)
                except _FailedElsewhere:
                    continue
                except ReadsStream as error:
                    findings, failure = None, str(error)
                except Exception as error:
                    findings, failure = None, f"it raised {error!r} on a few of its samples"
                if all(ranks := self.world.meet(_CHECKING, findings)):
                    return ranks[0]._replace(
                        by_replicas=tuple(dict.fromkeys(n for own in ranks for n in own.by_replicas))
                    )
        return Findings(self.may_count, failure=failure)

    def _shares(self, total: int) -> list[Share]:
        """Unequal parts show more faults, but several loaders must be divided alike."""
        rows = min(total, max(_FEWEST, min(2 * self.step.share.rows, _MOST)))
        if len(deliveries_in(self.feed.delivered)) > 1:
            rows, first = rows - rows % 2, rows // 2
        else:
            first = max(rows * 3 // 8, min(2, rows // 2))
        return [Share(0, rows, total), Share(0, first, total), Share(first, rows, total)]

    def _fetch_parts(self) -> Any:
        def fetch(delivery: Delivery) -> _Parts:
            with unchanged(delivery.loader.loader):
                return _Parts(delivery.source.parts(self._shares(delivery.share.total), lambda: Trial(Snapshot())))

        fetched = map_instances(Delivery, fetch, self.feed.delivered)
        parts = enumerate(self._shares(self.step.share.total))
        return [(map_instances(_Parts, partial(_Parts.pick, number=i), fetched), s.rows, True) for i, s in parts]

    def _cut_parts(self, batch: Any) -> Any:
        if (rows := self.step.form.rows(batch) or 0) < 2:
            return None
        batch = map_instances(Tensor, Tensor.cpu, batch)
        return [(self.step.form.take(batch, share), share.rows, False) for share in self._shares(rows)]

    def _examine(self, observe: Callable[..., Seen], parts: list[Any]) -> Findings:
        whole = observe(parts[0], "off", None)
        if self.gathers:
            return self._beside_gathering(observe, parts, whole)

        def divided(counting: Counting, together: Seen = whole) -> list[Seen]:
            return [observe(part, counting, together) for part in parts[1:]]

        def on_any_rank(condition: Any) -> bool:
            """All ranks must run the same trials, although a stage's buffers change on that stage only."""
            if None in (ranks := self.world.meet(_CHECKING, bool(condition))):
                raise _FailedElsewhere
            return any(ranks)

        counts = self.may_count and bool(whole.losses)
        scaled = divided("scaled" if counts else "off")
        if counts and any(len(seen.losses) != len(whole.losses) for seen in scaled):  # One call for each sample.
            counts, scaled = False, divided("off")
        by_microbatches, state = differences(whole, scaled), kept(whole, scaled)
        by_replicas = by_microbatches + state
        if counts and on_any_rank(by_replicas):
            plain, as_whole = divided("off"), divided("whole", pooled(whole, scaled))
            if len(differences(whole, plain)) < len(by_microbatches) and (
                LOSS in by_microbatches or whole.loss is None
            ):
                counts, by_microbatches, state = False, differences(whole, plain), kept(whole, plain)
                by_replicas = by_microbatches + state
            else:
                by_microbatches = differences(whole, scaled, plain)
                others = [name for name in differences(whole, as_whole) + kept(whole, as_whole) if name != LOSS]
                by_replicas = [LOSS] * (LOSS in by_microbatches) + others
        batch_end = f"on_{self.step.method.removesuffix('_step').removesuffix('ing')}_batch_end"
        if self.feed.layout.pipeline and has_users_hook(self.feed.trainer, [batch_end]):
            by_microbatches = by_microbatches + returned(whole, scaled)
        if on_any_rank(by_replicas or by_microbatches):  # A time, say, differs from any run to the next.
            again = observe(parts[0], "off", None)
            unsteady = set(differences(whole, [again]) + kept(whole, [again]) + returned(whole, [again])) - {LOSS}
            by_replicas, by_microbatches = (
                [n for n in names if n not in unsteady] for names in (by_replicas, by_microbatches)
            )
        # What all parts change alike, a rank with a filler sample must change too.
        runs = divided("whole") if on_any_rank(counts and (whole.changes or whole.totals)) else scaled
        counters = {
            path for path, change in whole.changes.items() if all(is_alike(change, s.changes.get(path)) for s in runs)
        }
        counters |= {
            path for path, added in whole.totals.items() if all(same(added, s.totals[path], 1e-4) for s in runs)
        }
        sizes = [count_rows(batch) or 0 for batch, *_ in parts]
        dropped = ["the number of samples that collate_fn keeps"] * (
            sizes[0] == sum(sizes[1:]) < whole.rows and parts[0][2]
        )
        if on_any_rank(self._couples_gradients) and self.step.trains:
            dropped.append("an embedding's gradient")
        # Without a cross-entropy so far, a later one is still counted.
        counts, is_checked = (counts, True) if whole.losses else (self.may_count, False)
        new = {
            path: change.after.shape
            for path, change in whole.changes.items()
            if isinstance(change.after, Tensor) and (change.before is None or change.before is MISSING)
        }
        if starts_state := on_any_rank(new):  # A second run shows whether the step appends to them.
            twice = observe(parts[0], "off", None, runs=2).changes
            grown = (path for path in new if path in twice and getattr(twice[path].after, "shape", None) != new[path])
            by_replicas += [f"self.{path}" for path in grown]
        findings = Findings(counts, is_checked, frozenset(counters), starts_state=starts_state)
        if (by_replicas or by_microbatches) and any(seen.draws != whole.draws for seen in scaled):
            return findings._replace(failure="it draws numbers for its samples from Python or NumPy")
        return findings._replace(by_replicas=(*by_replicas, *dropped), by_microbatches=(*by_microbatches, *dropped))

    def _beside_gathering(self, observe: Callable[..., Seen], parts: list[Any], whole: Seen) -> Findings:
        """The step puts the ranks' samples together by itself. Only what does not depend on that can be tried."""
        counts = self.may_count and bool(whole.losses)
        self._alters_gathered = True
        with suppress(Exception):  # It may count on the number of ranks.
            altered = observe(parts[0], "off", None)
            self._alters_gathered = False
            scaled = [observe(part, "scaled" if counts else "off", whole) for part in parts[1:]]
            as_whole = [observe(part, "whole", pooled(whole, scaled)) for part in parts[1:]] if counts else scaled
            gathered = differences(whole, [altered]) + kept(whole, [altered])
            names = [LOSS] * (LOSS in differences(whole, scaled))
            names += [name for name in differences(whole, as_whole) + kept(whole, as_whole) if name != LOSS]
            return Findings(counts, True, by_replicas=tuple(name for name in names if name not in gathered))
        return Findings(counts, is_checked=True)

    def _observe(self, with_gradients: bool, part: Any, counting: Counting, whole: Seen | None, runs: int = 1) -> Seen:
        (batch, rows, is_from_loader), module, trainer = part, self.module, self.feed.trainer
        logs, losses, seen = list[Entry](), list[tuple[float, Tensor]](), list[Seen]()

        def on_loss(loss: CountedLoss) -> Tensor:
            count = float(loss.counted())
            losses.append((count, mean := loss.compute()))
            if whole is None or counting == "off" or len(losses) > len(whole.losses):
                return mean
            total, value = whole.losses[len(losses) - 1]
            return (
                value.clone()
                if counting == "whole" or not total
                else loss.mean(count) * (count / total * whole.rows / rows)
            )

        roots: list[Any] = []
        numbers: list[Any] = []

        def backward(given: Any, *args: Any, **kwargs: Any) -> None:
            roots.extend(given if isinstance(given, list) else [given])

        def gathers(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            self.gathers = True
            if self._alters_gathered:
                return (0.5 * tensor + 0.3 if tensor.is_floating_point() else torch.zeros_like(tensor))[None]
            return tensor[None]

        def log(entry: Entry) -> None:
            if isinstance(entry.value, float) and module.dtype in (torch.float16, torch.bfloat16):
                entry = entry._replace(value=torch.tensor(entry.value, dtype=module.dtype))
            logs.append(with_step_value(entry, self.step))

        def run(batch: Any) -> None:
            with Patches() as patches, warnings.catch_warnings(action="ignore"):
                divert_log(module, log, patches)
                patches.set(module, "manual_backward", backward)
                _without_optimizing(module, patches)
                patches.set(trainer.strategy, "all_gather", gathers)
                patches.on_undo(partial(setattr, trainer, "should_stop", trainer.should_stop))
                with trial(module, *self.others) as watch:
                    metrics, before = emptied_metrics(watch.state), totals_of(watch.state)
                    weight = float(module.batch_weight(batch)) if not self.may_count else rows  # type: ignore[operator]
                    try:
                        with OnCountedLoss(on_loss), OnBackward(backward), StoppedScalars() as stopped:
                            output, *_ = (self.call(batch) for _ in range(runs))
                        numbers.extend(scalars_in(output, self.step))
                        roots.extend([] if roots else [returned_loss(output)])
                    except Exception:  # After a backward pass it may need the gradients, which a trial has not made.
                        if not roots:
                            raise
                    totals = {
                        path: (now[0] - before[path][0], None if now[1] is None else now[1] - before[path][1])
                        for path, now in totals_of(watch.state).items()
                    }
                    states = {path: MetricState(metric) for path, metric in metrics.items() if metric.update_count}
                    changes = {c.place.path: c for c in watch.state.changes() if c.place.metric is None}
                    draws = random.random(), np.random.random()
            scalars = [root for root in roots if self.step.trains and isinstance(root, Tensor) and root.numel() == 1]
            loss = torch.stack([root.detach().reshape(()) for root in scalars]).sum() if scalars else None
            reaching = [scalar for root in scalars for scalar in stopped.reaching(root)]
            self._couples_gradients |= watch.couples_gradients
            calls = watch.logger_calls
            seen.append(
                Seen(weight, rows, loss, logs, totals, changes, losses, states, reaching, calls, draws, numbers)
            )

        batch = map_instances(Tensor, Tensor.clone, batch)
        with torch.set_grad_enabled(with_gradients):
            with trial(module):
                device = self.feed.mesh.device
                batch = (
                    self.feed.on_device(batch, self.step.loader)
                    if is_from_loader
                    else map_instances(Tensor, lambda t: t.to(device), batch)
                )
            self.executor.run_undivided(run, batch)
        return seen[0]


def _without_optimizing(module: LightningModule, patches: Patches) -> None:
    """For a step that optimizes manually."""

    def step(closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        return closure() if closure else None

    wrapped = module.optimizers() if module.trainer.optimizers else []
    for optimizer in (*(wrapped if isinstance(wrapped, list) else [wrapped]), *module.trainer.optimizers):
        patches.set(optimizer, "step", step)
        patches.set(optimizer, "zero_grad", lambda *args, **kwargs: None)
    patches.set(module, "clip_gradients", lambda *args, **kwargs: None)


class _Parts:
    def __init__(self, batches: list[Any]) -> None:
        self.batches = batches

    def pick(self, number: int) -> Any:
        return self.batches[number]


def _or_none(function: Callable[[], Any]) -> Any:
    with suppress(Exception):
        return pickle.loads(pickle.dumps(function()))
    return None
