"""Lightning ships under two names, whose classes do not mix. This makes the older name lead to the newer one."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from lightning_app.errors import UserError

_NEWER = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}


def alias_pytorch_lightning() -> None:
    """Make ``import pytorch_lightning`` give ``lightning.pytorch``, so that its modules take the strategies.

    Call it before importing a library that uses that name. It lasts for the process, and for those of ``launch``.
    """
    if is_imported_as_itself():
        raise UserError(
            "pytorch_lightning has been imported already, so it is too late to alias it. Call "
            "lightning_app.alias_pytorch_lightning() before any library that uses it is imported. In a notebook, "
            "restart the kernel first."
        )
    if not is_aliased():
        sys.meta_path.insert(0, _Alias())


def is_aliased() -> bool:
    return any(isinstance(finder, _Alias) for finder in sys.meta_path)


def is_imported_as_itself() -> bool:
    return getattr(sys.modules.get("pytorch_lightning"), "__name__", None) == "pytorch_lightning"


def _newer_name(name: str) -> str | None:
    package, dot, rest = name.partition(".")
    return _NEWER[package] + dot + rest if package in _NEWER else None


class _Alias(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if (newer := _newer_name(name)) and find_spec(newer) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_newer_name(module.__name__) or "")
