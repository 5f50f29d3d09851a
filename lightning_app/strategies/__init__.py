"""Three ways to spread an ordinary LightningModule over devices. Pass an instance to a stock Trainer."""

from typing import TYPE_CHECKING, Any

from lightning.pytorch.strategies import StrategyRegistry

from lightning_app._exports import lazy_exports

if TYPE_CHECKING:
    from lightning_app.strategies.base import GlobalBatchStrategy
    from lightning_app.strategies.ddp import DDPStrategy
    from lightning_app.strategies.fsdp import FSDP2Strategy
    from lightning_app.strategies.pipeline import PipelineStrategy

__all__ = ["DDPStrategy", "FSDP2Strategy", "GlobalBatchStrategy", "PipelineStrategy"]
__getattr__ = lazy_exports(
    __name__,
    {"DDPStrategy": "ddp", "FSDP2Strategy": "fsdp", "PipelineStrategy": "pipeline", "GlobalBatchStrategy": "base"},
)


def _build(kind: str) -> Any:
    return __getattr__(kind)()


for _name, _kind in {"ddp": "DDPStrategy", "fsdp": "FSDP2Strategy", "pipeline": "PipelineStrategy"}.items():
    StrategyRegistry.register(f"lightning_app.{_name}", _build, f"{_kind} with its defaults", True, kind=_kind)
