"""One strategy object in several Trainers, and in copies of a model that holds it."""

import copy
import weakref
from typing import Any

from lightning.pytorch.strategies import DDPStrategy

from lightning_app.aliasing import is_imported_as_itself
from lightning_app.strategies import internals


class Reusable(DDPStrategy):
    """A Trainer stores its devices and precision in its strategy, and the next Trainer would take them for the user's.

    So when another Trainer asks for them, the object goes back to how it was before its first one. That earlier Trainer
    goes on with a copy.
    """

    _unused: dict[str, Any] | None = None
    _connector: weakref.ref[Any] | None = None

    @property  # type: ignore[override]
    def _accelerator(self) -> Any:
        if (connector := internals.connector_that_asks()) is not None:
            self._serve(connector)
        return vars(self).get("_accelerator")

    @_accelerator.setter
    def _accelerator(self, accelerator: Any) -> None:
        vars(self)["_accelerator"] = accelerator

    def _serve(self, connector: Any) -> None:
        if (earlier := self._connector and self._connector()) is connector:
            return
        if earlier is not None:
            earlier.strategy = object.__new__(type(self))
            vars(earlier.strategy).update(vars(self))
            internals.forget_logged(self.lightning_module)
        unused = self._unused or vars(self)
        self.__dict__ = {name: copy.copy(value) for name, value in unused.items()}
        self._unused, self._connector = unused, weakref.ref(connector)

    def __getstate__(self) -> dict[str, Any]:
        """Its options and what its Trainer has set, but nothing of a run."""
        if self._unused is None:
            return super().__getstate__()
        of_trainer = {name: vars(self)[name] for name in internals.SET_BY_TRAINER}
        return self._unused | of_trainer | {"_unused": self._unused}

    def __repr__(self) -> str:
        """A Trainer of ``pytorch_lightning`` prints this when it calls the strategy invalid."""
        remedy = " (for pytorch_lightning, call lightning_app.alias_pytorch_lightning() before importing it)"
        return type(self).__name__ + remedy * is_imported_as_itself()
