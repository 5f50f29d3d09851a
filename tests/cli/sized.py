"""A user's modules whose sizes are settings, written in the ways that people write them. Tests copy it."""

import lightning as L
import torch
from torch import nn


class Base(L.LightningModule):
    built = 0

    def __init__(self):
        super().__init__()
        Base.built += 1
        self.head = nn.Linear(3, 1)

    def test_step(self, batch, batch_idx):
        self.log("real", float(not any(tensor.is_meta for tensor in (*self.parameters(), *self.buffers()))))
        self.log("bias", self.head.bias.sum())


class ByHand(Base):
    def __init__(self, size: int = 2):
        super().__init__()
        self.rates = [rate.item() for rate in torch.linspace(0, 0.1, 4)]
        self.weight = nn.Parameter(torch.Tensor(size, size).zero_())


class Drawn(Base):
    def __init__(self, size: int = 2):
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(size, size, generator=torch.Generator().manual_seed(0)))


class Recurrent(Base):
    def __init__(self, size: int = 2):
        super().__init__()
        self.lstm = nn.LSTM(size, size)


class Repeated(Base):
    def __init__(self, size: int = 2):
        super().__init__()
        self.register_buffer("table", torch.ones(1, 1).repeat(size, size))


class Deep(Base):
    def __init__(self, size: int = 2):
        super().__init__()
        self.layers = nn.ModuleList([nn.LayerNorm(1) for _ in range(size)])


class Late(Base):
    def __init__(self, size: int = 2):
        super().__init__()
        self.size, self.body = size, None

    def configure_model(self):
        self.body = self.body or nn.Embedding(self.size, self.size)


class Mask(Base):
    """Its large buffer is in no checkpoint."""

    def __init__(self, size: int = 2):
        super().__init__()
        self.register_buffer("mask", torch.ones(size, size, dtype=torch.bool), persistent=False)


class Frozen(Base):
    """Its checkpoints leave out the backbone."""

    def __init__(self, size: int = 2):
        super().__init__()
        self.backbone = nn.Parameter(torch.zeros(size, size, dtype=torch.uint8), requires_grad=False)
        self.strict_loading = False

    def state_dict(self):
        return {name: tensor for name, tensor in super().state_dict().items() if name != "backbone"}


class Refilled(Frozen):
    def __init__(self, size: int = 2):
        super().__init__(size)
        self.strict_loading = True

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["backbone"] = self.backbone


class RefilledByRank(Refilled):
    def on_load_checkpoint(self, checkpoint):
        if self.trainer.is_global_zero:
            super().on_load_checkpoint(checkpoint)


class Renamed(Base):
    """It wraps its network in ``setup``, as those do who compile it there."""

    def __init__(self, size: int = 2):
        super().__init__()
        self.net = nn.Module()
        self.net.register_buffer("table", torch.ones(size, size, dtype=torch.uint8))

    def setup(self, stage):
        self.net = nn.Sequential(self.net)

    def configure_model(self):
        pass
