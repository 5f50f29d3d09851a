"""One strategy object in several Trainers, and in copies of a model that holds it."""

import copy
import inspect
import weakref
from typing import Any

from lightning.pytorch.strategies import DDPStrategy

from lightning_app.aliasing import is_imported_as_itself
from lightning_app.errors import UserError
from lightning_app.strategies import internals


class Reusable(DDPStrategy):
    """A Trainer stores its devices and precision in its strategy, and the next Trainer would take them for the user's.

    So when another Trainer asks for them, the object goes back to how it was before its first one. That earlier Trainer
    goes on with a copy.
    """

    _is_connected = False
    _unused: dict[str, Any] | None = None
    _connector: weakref.ref[Any] | None = None

    @property
    def _accelerator(self) -> Any:
        if (connector := internals.connector_that_asks()) is not None:
            self._serve(connector)
        return vars(self).get("_accelerator")

    @_accelerator.setter
    def _accelerator(self, accelerator: Any) -> None:
        vars(self)["_accelerator"] = accelerator

    def _serve(self, connector: Any) -> None:
        earlier: Any = self._connector and self._connector()
        if earlier is connector:
            return
        if self._is_connected:
            raise UserError("This strategy is in the middle of a run. Give the new Trainer a strategy of its own.")
        if earlier is not None:
            earlier.strategy = object.__new__(type(self))
            earlier.strategy.__dict__ = dict(vars(self))
            internals.forget_logged(self.lightning_module)
        unused = (self._unused or vars(self)) | self._options()
        self.__dict__ = {name: copy.copy(value) for name, value in unused.items()}
        self._unused, self._connector = unused, weakref.ref(connector)

    def __getstate__(self) -> dict[str, Any]:
        """Its options and what its Trainer has set, but nothing of a run."""
        if self._unused is None:
            return super().__getstate__()
        of_trainer = {name: vars(self)[name] for name in internals.SET_BY_TRAINER}
        return self._unused | self._options() | of_trainer | {"_unused": self._unused}

    def _options(self) -> dict[str, Any]:
        """As they are now, since the user may have changed one."""
        return {name: vars(self)[name] for name in inspect.signature(type(self)).parameters if name in vars(self)}

    def __repr__(self) -> str:
        """A Trainer of ``pytorch_lightning`` prints this when it calls the strategy invalid."""
        remedy = " (for pytorch_lightning, call lightning_app.alias_pytorch_lightning() before importing it)"
        return type(self).__name__ + remedy * is_imported_as_itself()
