"""``self.log`` under ``whole_batch: false``, where each rank sees only some of the samples.

A rank collects what a step or hook logs. At its end the ranks exchange their entries and merge them by name, and each
hands the merged values to Lightning. So the ranks need not log the same names, and reading a value needs no other rank.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from lightning_app.parallel.batch.trials import Trial
from lightning_app.parallel.entries import Entry, LoggedMetric, entry_of
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.metric_internals import set_step_value, step_value
from lightning_app.strategies.hooks import WITHOUT_BATCH
from lightning_app.strategies.logs import MERGED, Logs

_REDUCTIONS = ("sum", "max", "min", "mean")
_ON_DEVICE = ...  # In a message, in place of a value that follows on the device. It is itself after unpickling.


class _Part(NamedTuple):
    """An entry as it travels to the other ranks."""

    name: str
    repeat: int
    """How often the same code has logged this name before."""
    value: Any
    double: bool
    metric: str | None
    """The attribute of a logged torchmetric. ``value`` is then its value for the step, if it has one."""
    across_ranks: str
    """The reduction that merges the parts."""
    options: dict[str, Any]
    weight: float
    rows: int
    counts: bool
    """A rank that repeats another's work counts only for names that the other does not log."""
    is_weighed: bool


class _StatedSizes:
    """Tells whether the ``batch_size`` of one logged name is a constant, or counts something in a part's samples."""

    def __init__(self) -> None:
        self._first: tuple[Any, int, Any] | None = None
        self._varies = self._ignores_samples = False
        self._largest_batch = 0

    def constant(self, parts: list[_Part], total_rows: int, is_repeated: bool) -> Any:
        """If it is a constant, the weight in the epoch's mean that each batch gets alike. Otherwise None.

        A name that a step logs repeatedly, or that only some parts log, is for groups of samples, whose sizes add up.
        """
        stated: list[Any] = [part.options.get("batch_size") for part in parts]
        self._varies |= is_repeated or sum(part.rows for part in parts) < total_rows
        if self._varies or None in stated:
            return None
        size, rows, weight = self._first or (stated[0], parts[0].rows, None)
        self._largest_batch = max(self._largest_batch, total_rows)
        self._varies = any(other != size for other in stated)
        is_loaders_size = rows < size == self._largest_batch
        self._ignores_samples |= is_loaders_size or any(part.rows != rows for part in parts)
        if weight is None:  # Until a size is known to be constant, the parts' sizes are added up.
            weight = size if is_loaders_size else size * len(parts)
        self._first = size, rows, weight
        return weight if self._ignores_samples and not self._varies else None


class MergedLogs(Logs):
    """The entries of the step or hook that is running."""

    def __init__(self, module: LightningModule, mesh: Mesh, after_logging: Callable[[], None]) -> None:
        super().__init__(module, mesh, after_logging)
        self.counts, self._device = mesh.counts(mesh.world.rank), mesh.device
        self._sizes: defaultdict[tuple[str | None, int, str], _StatedSizes] = defaultdict(_StatedSizes)
        self._own: list[_Part] = []
        self._repeats: Counter[str] = Counter()
        self._received: dict[str, list[_Part]] = {}
        self._metrics: dict[int, str] = {}

    def log(self, *args: Any, **options: Any) -> None:
        Trial.refuse("it logs a value")
        self.add([entry_of(*args, **options)])

    def add(self, entries: Sequence[Entry], fraction: float = 1.0, rows: int | None = None) -> None:
        """Add entries of this rank's share or, with ``rows``, those of a microbatch that is ``fraction`` of it."""
        repeats = self._repeats if rows is None else Counter[str]()
        scale, own_rows = (self.step.loss_scale, self.step.share.rows) if self.step else (1.0, 1)
        for entry in entries:
            found = self._fields_of(entry) if self._hook else None
            if found is None:
                self._log(entry.name, entry.value, **entry.options)
            elif self.step is None or self.step.counts:
                share = (scale * fraction, rows or own_rows, self.counts, entry.is_weighed)
                self._own.append(_Part(entry.name, repeats[entry.name], *found, *share))
                repeats[entry.name] += 1

    def _finish(self) -> None:
        while not self._exchange(done=True):
            pass
        self._repeats.clear()

    def flush(self) -> None:
        """Merge early, for code that reads ``callback_metrics`` just after logging."""
        if self._own:
            self._exchange(done=False)

    def _fields_of(self, entry: Entry) -> tuple[Any, bool, str | None, str, dict[str, Any]] | None:
        """The fields of a ``_Part``, or None for an entry that Lightning is to serve or refuse by itself."""
        value, options, metric = entry.value, dict(entry.options), None
        reduction = options.get("reduce_fx", "mean")
        reduction = str(getattr(reduction, "__name__", reduction)).lower().replace("avg", "mean")
        if options.get("rank_zero_only") or options.get("sync_dist_group") or reduction not in _REDUCTIONS:
            return None
        if isinstance(value, LoggedMetric):
            value, metric = value.step_value, value.attribute
        elif isinstance(value, Metric):
            if id(value) not in self._metrics:
                self._metrics = {id(m): name for name, m in self.module.named_modules() if isinstance(m, Metric)}
            if id(value) not in self._metrics:
                return None
            value, metric = step_value(value), self._metrics[id(value)]
        elif not (self.step or options.get("sync_dist")):
            return None
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.detach().reshape(())
        elif metric:
            value = None
        elif not isinstance(value, Real):
            return None
        if options.get("batch_size") is not None:
            size = float(options["batch_size"])
            options["batch_size"] = int(size) if size.is_integer() else size
        double = isinstance(value, Tensor) and value.dtype == torch.float64
        # A hook that sees no samples, such as one that counts updates, logs the whole sum on each rank.
        whole = reduction == "sum" and self._inner_hook in WITHOUT_BATCH and not options.get("sync_dist")
        return value, double, metric, "mean" if whole else reduction, {**options, "reduce_fx": reduction}

    def _exchange(self, done: bool) -> bool:
        """One exchange. Returns whether all ranks have finished the step or hook."""
        own, self._own = self._own, []
        on_device = [part.value for part in own if _is_on_device(part.value)] if self.world.size > 1 else []
        parts = own if self.world.size == 1 else [tuple(part._replace(value=_to_send(part.value))) for part in own]
        messages = self._all_gather((parts, done))
        for part in self._with_values([list(map(_Part._make, parts)) for parts, *_ in messages], on_device):
            self._received.setdefault(part.name, []).append(part)
        # A name waits for a rank that is still running and has not logged it yet.
        running = [{part[0] for part in parts} for parts, finished, *_ in messages if not finished]
        for name in [name for name in self._received if all(name in names for names in running)]:
            calls = _calls(self._received.pop(name))
            for parts in calls:
                self._log_merged(parts, is_repeated=len(calls) > 1)
        self.after_logging()
        return not running

    def _with_values(self, ranks: list[list[_Part]], own: list[Tensor]) -> Iterator[_Part]:
        """All ranks' parts. Values on a GPU go from device to device, so that the host need not wait for them."""
        rows: Any = [()] * len(ranks)
        if most := max(sum(part.value is _ON_DEVICE for part in parts) for parts in ranks):
            padding = torch.zeros(most - len(own), dtype=torch.float64, device=self._device)
            rows = self.world.all_gather(torch.cat([*(value.to(padding)[None] for value in own), padding]))
        for parts, values in zip(ranks, map(iter, rows), strict=True):
            yield from (part._replace(value=next(values)) if part.value is _ON_DEVICE else part for part in parts)

    def _log_merged(self, parts: list[_Part], is_repeated: bool) -> None:
        first, module = parts[0], self.module
        total = constant = None
        if step := self.step:
            total = step.share.total
            constant = self._sizes[self._hook, step.loader, first.name].constant(parts, total, is_repeated)
        value, size = _merge(parts, total, constant)
        if value is not None:
            value = torch.as_tensor(value, dtype=torch.float64 if first.double else torch.float32)
            value = value if module.device.type == "cpu" else value.to(module.device, non_blocking=True)
        if first.metric:
            metric = module.get_submodule(first.metric)
            set_step_value(metric, value)
            self._log(first.name, metric, **first.options)  # type: ignore[arg-type]
            return
        options: dict[str, Any] = {**first.options, "sync_dist": True, "sync_dist_group": MERGED, "batch_size": size}
        self._log(first.name, value, **options)


def _calls(parts: list[_Part]) -> list[list[_Part]]:
    """The parts of one name, grouped by the call of ``log`` that one process would have made."""
    parts = [part for part in parts if part.counts] or parts
    by_repeat: dict[int, list[_Part]] = {}
    for part in parts:
        by_repeat.setdefault(part.repeat, []).append(part)
    # Where the ranks have logged a name unequally often, it is logged for single samples and not for shares.
    return list(by_repeat.values()) if len(set(map(len, by_repeat.values()))) == 1 else [[part] for part in parts]


def _merge(parts: list[_Part], total_rows: int | None, constant_size: Any) -> tuple[Any, Any]:
    """The value that one process would have logged, and its batch size."""
    parts = [part for part in parts if part.value is not None]
    stated = [part.options.get("batch_size") for part in parts]
    weights, size = [part.weight for part in parts], total_rows
    if constant_size is not None:
        size = constant_size
    elif None not in stated:
        size = sum(stated)  # type: ignore[arg-type]
        # Lightning asks for batch_size=len(batch) where it cannot tell. That must not overrule batch_weight.
        if (total_rows is None or stated != [part.rows for part in parts]) and not any(p.is_weighed for p in parts):
            weights = stated  # type: ignore[assignment]
    if len(parts) < 2:
        return parts[0].value if parts else None, size
    if (reduction := parts[0].across_ranks) != "mean":
        return _reduce(reduction, [part.value for part in parts]), size
    weights = weights if any(weights) else [part.rows for part in parts]
    # A share without weight may have logged 0 / 0.
    return sum(part.value * (w / sum(weights)) for part, w in zip(parts, weights, strict=True) if w), size


def _reduce(reduction: str, values: list[Any]) -> Any:
    like = next((value for value in values if isinstance(value, Tensor)), None)
    if like is None or reduction == "sum":
        return {"sum": sum, "max": max, "min": min}[reduction](values)  # type: ignore[operator]
    stacked = torch.stack([value if isinstance(value, Tensor) else like.new_full((), value) for value in values])
    return stacked.max() if reduction == "max" else stacked.min()


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _to_send(value: Any) -> Any:
    return _ON_DEVICE if _is_on_device(value) else None if value is None else float(value)
