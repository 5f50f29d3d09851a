"""Muon for the matrices of a model's layers and AdamW for all else, as one optimizer."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer


class MuonAndAdamW(Optimizer):
    """Its first group is Muon's and its second AdamW's. The two optimizers work on this one's groups and state."""

    def __init__(self, muon: Optimizer, adamw: Optimizer) -> None:
        super().__init__([*muon.param_groups, *adamw.param_groups], {"lr": muon.defaults["lr"]})
        self.parts = muon, adamw

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for part, groups in zip(self.parts, (self.param_groups[:1], self.param_groups[1:]), strict=True):
            part.param_groups, part.state = groups, self.state
            part.step()
            part.state = defaultdict(dict)
        return loss


def for_model(build: Callable[..., Optimizer], model: Any, adamw_lr: float, parameters: Iterable[Tensor]) -> Optimizer:
    """``build(parameters)``, unless that makes a Muon, which is not meant for vectors, embeddings and heads."""
    is_muon = False
    with suppress(Exception):  # Any fault shows again with the real parameters.
        is_muon = isinstance(build([nn.Parameter(torch.zeros(2, 2))]), torch.optim.Muon)
    if not is_muon:
        return build(parameters)
    ends = {
        id(p) for layer in (model.get_input_embeddings(), model.get_output_embeddings()) for p in layer.parameters()
    }
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.ndim == 2 and id(parameter) not in ends]
    others = [parameter for parameter in trained if parameter.ndim != 2 or id(parameter) in ends]
    return MuonAndAdamW(build(matrices), AdamW(others, adamw_lr)) if others else build(matrices)
