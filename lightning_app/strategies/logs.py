"""``self.log`` where every rank runs the step on the whole batch, and the exchange that ends each step and hook."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from lightning_app.parallel.batch.agreement import StepChecksum
from lightning_app.parallel.batch.rows import key_of
from lightning_app.parallel.batch.step import Step
from lightning_app.parallel.batch.trials import Trial
from lightning_app.parallel.entries import Entry, entry_of
from lightning_app.parallel.mesh import Mesh

MERGED = "merged"
"""Stands in for the process group of a logged value that is the same on all ranks already."""


class Logs:
    """Each rank has the value of one process already. One that only some ranks log is copied to the others.

    Attributes:
        step: That of the running step or hook, if it has a batch.
        reading: The running step's loss and checksum, which are sent with the same collective.
        readings: Those of all ranks, from the latest step or hook.
    """

    def __init__(self, module: LightningModule, mesh: Mesh, after_logging: Callable[[], None]) -> None:
        self.module, self.world, self.after_logging = module, mesh.world, after_logging
        self.step: Step | None = None
        self.reading: StepChecksum | None = None
        self.readings: list[StepChecksum] = []
        self._log = module.log
        self._hook: str | None = None
        self._inner_hook = ""
        self._logged: dict[str, Entry] = {}

    @property
    def is_collecting(self) -> bool:
        return self._hook is not None

    def log(self, *args: Any, **options: Any) -> None:
        """Takes the place of the module's ``log``."""
        Trial.refuse("it logs a value")
        entry = entry_of(*args, **options)
        if not (isinstance(entry.value, Metric) or entry.options.get("rank_zero_only")):
            entry.options.update(sync_dist=True, sync_dist_group=MERGED)
            self._logged |= {entry.name: entry} if self._hook else {}
        self._log(entry.name, entry.value, **entry.options)

    def collect(self, name: str, step: Step | None, function: Callable[[], Any]) -> Any:
        """Run a step or hook on all ranks, which exchange their logs at its end. ``step`` is None outside a batch."""
        outer, self._inner_hook = self._inner_hook, name
        if self._hook:  # A hook inside a step, under manual optimization.
            try:
                return function()
            finally:
                self._inner_hook = outer
        self._hook, self.step, self.reading = name, step, None
        output = function()
        self._finish()
        self._hook = self.step = None
        return output

    def _finish(self) -> None:
        logged, self._logged = self._logged, {}
        if len(set(self._all_gather(key_of(sorted(logged))))) > 1:
            own = {n: e._replace(value=e.value.cpu()) if isinstance(e.value, Tensor) else e for n, e in logged.items()}
            others = {name: entry for rank in self.world.all_gather_object(own)[::-1] for name, entry in rank.items()}
            for name in sorted(others.keys() - logged.keys()):
                self._log(name, others[name].value, **others[name].options)
        self.after_logging()

    def _all_gather(self, payload: Any) -> list[Any]:
        trainer = self.module.trainer
        ranks = self.world.all_gather_checked(
            f"at the end of {self._hook}", (payload, trainer.should_stop, self.reading)
        )
        trainer.should_stop = any(stop for _, stop, _ in ranks)
        self.readings = [reading for *_, reading in ranks if reading is not None]
        return [payload for payload, *_ in ranks]
