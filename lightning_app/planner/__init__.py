"""Which layout of a job fits on some devices, found without weights, ranks or GPUs."""

from lightning_app.planner.comparison import Comparison, Memory, Row
from lightning_app.planner.planning import plan

__all__ = ["Comparison", "Memory", "Row", "plan"]
