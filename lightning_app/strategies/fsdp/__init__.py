"""Sharded data parallelism, on torch's ``fully_shard``."""

from lightning_app.strategies.fsdp.strategy import FSDP2Strategy

__all__ = ["FSDP2Strategy"]
