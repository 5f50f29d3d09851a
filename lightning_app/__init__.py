"""Train one LightningModule under DDP, FSDP or a pipeline, with one checkpoint format."""

from typing import TYPE_CHECKING

from lightning_app._exports import lazy_exports

if TYPE_CHECKING:
    from lightning_app.aliasing import alias_pytorch_lightning
    from lightning_app.errors import UserError
    from lightning_app.processes.launching import launch

__all__ = ["UserError", "alias_pytorch_lightning", "launch"]
__getattr__ = lazy_exports(
    __name__, {"UserError": "errors", "alias_pytorch_lightning": "aliasing", "launch": "processes.launching"}
)
