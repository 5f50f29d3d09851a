"""The wide MLPs of the large-model benchmarks, and their data."""

from collections.abc import Iterable
from importlib import import_module

import torch
from torch import Tensor, nn

DEPTH = 12
MICROBATCHES = 8

# Torch loads these on first use. Loaded here, they count as imports in every contender's memory.
for _name in ("_dynamo", "distributed.checkpoint.state_dict", "distributed.fsdp", "distributed.pipelining"):
    import_module(f"torch.{_name}")


def mlp(width: int, hidden_widths: Iterable[int]) -> nn.Sequential:
    """A block for each hidden width: ``width`` to that and back."""
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, n), nn.ReLU(), nn.Linear(n, width)) for n in hidden_widths))


def one_batch(width: int) -> tuple[Tensor, Tensor]:
    """As many rows as features, and a class for each."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(width, width, generator=generator), torch.randint(width, (width,), generator=generator)
