"""The two terms of model FLOPs utilisation (MFU): what a token needs, and what a device can do."""

import torch
from torch import nn

# The makers' figures for dense products in 16 bits. The first name that is part of a GPU's name counts.
_PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "B200": 2250e12,
    "A100": 312e12,
    "L40S": 362e12,
    "MI300X": 1307e12,
}


def peak_flops(device: torch.device, precision: str) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and "16" in precision else ""
    return next((flops for known, flops in _PEAK_FLOPS.items() if known in name), None)


def flops_per_token(module: nn.Module) -> float | None:
    """Six for each trained weight of a matrix product, and four for a frozen one. Attention's own are left out.

    None for a mixture of experts, of which a token uses only some.
    """
    layers = [layer for layer in module.modules() if not isinstance(layer, nn.Embedding)]
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    if any(map(nn.parameter.is_lazy, weights)) or any("expert" in name for name, _ in module.named_parameters()):
        return None
    return sum((6 if weight.requires_grad else 4) * weight.numel() for weight in weights if weight.ndim == 2)
