"""Moving a module whose parameters are placed by other means."""

import torch
from torch import nn
from torchmetrics import Metric


def move_all_but_parameters(module: nn.Module, device: torch.device) -> None:
    for child in module.modules():
        if isinstance(child, Metric) and next(child.parameters(), None) is None:
            child.to(device)
        for buffer in child.buffers(recurse=False):
            buffer.data = buffer.data.to(device)
