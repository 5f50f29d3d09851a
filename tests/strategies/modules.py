"""LightningModules as users write them, with no thought of devices. Each has ``loss(batch)`` for the plain loop."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_app.models import BloodPressureLSTM, LeNet5


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def labels(rows, classes=3):
    return torch.randint(classes, (rows,), generator=torch.Generator().manual_seed(1))


def mlp(width=8):
    hidden = [layer for _ in range(5) for layer in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), *hidden, nn.Linear(width, 3))


class Base(L.LightningModule):
    """Classifies 6 features into 3 classes. 17 rows at batch 8 give two full batches and a last one of one row."""

    rows, batch, lr = 17, 8, 0.1

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = self.build()

    def build(self):
        return mlp()

    def dataset(self):
        return TensorDataset(draw(self.rows, 6), labels(self.rows))

    def loader(self):
        return DataLoader(self.dataset(), batch_size=self.batch)

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        x, y = batch
        return F.cross_entropy(self(x), y)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.5)


class Uneven(Base):
    rows = 22


class BuiltLate(Base):
    def build(self):
        return None

    def configure_model(self):
        if self.net is None:
            torch.manual_seed(0)
            self.net = mlp()


class Awkward(Base):
    """Dict batches, a submodule called directly, a frozen layer, a buffer, a scalar, a long skip, two groups."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.net.first.requires_grad_(False)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.side = nn.Linear(6, 8), nn.Linear(2, 8)
            self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
            self.gain = nn.Parameter(torch.ones(8))
            self.register_buffer("offset", torch.linspace(-1, 1, 8))
            self.head, self.extra = nn.Linear(8, 3), nn.Linear(8, 1)

        def forward(self, x, side):
            start = self.first(x) + self.side(side) * self.gain + self.offset
            hidden = start
            for layer in self.layers:
                hidden = hidden + torch.tanh(layer(hidden))
            hidden += start
            return {"logits": self.head(hidden), "extra": self.extra(hidden.view(len(x), -1))}

    def build(self):
        return self.Net()

    def dataset(self):
        fields = zip(draw(self.rows, 6), draw(self.rows, 2, seed=3), labels(self.rows), strict=True)
        return [{"x": x, "side": side, "y": y, "name": "row"} for x, side, y in fields]

    def loss(self, batch):
        out = self.net(batch["x"] * 0.5, side=batch["side"])
        return F.cross_entropy(out["logits"] / self.temperature, batch["y"]) + 0.1 * out["extra"].square().mean()

    def configure_optimizers(self):
        others = [p for p in self.net.parameters() if p.requires_grad]
        return torch.optim.SGD([{"params": others}, {"params": [self.temperature], "lr": 0.01}], lr=0.02)


class Tied(Base):
    """Tokens of a length that changes between batches; the first layer's weight is also the last's."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(11, 8)
            self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))
            self.head = nn.Linear(8, 11, bias=False)
            self.head.weight = self.embedding.weight

        def forward(self, tokens):
            return self.head(self.layers(self.embedding(tokens)))

    def build(self):
        return self.Net()

    def loader(self):
        shapes = ((8, 5), (7, 3), (2, 9))
        return DataLoader([labels(rows * length, 11).view(rows, length) for rows, length in shapes], batch_size=None)

    def loss(self, batch):
        return F.cross_entropy(self(batch).flatten(0, 1), batch.roll(1, 1).flatten())


class TwoHeads(Base):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstms = nn.ModuleList(nn.LSTM(inputs, 6, batch_first=True) for inputs in (2, 6, 6, 6))
            self.high, self.low = nn.Linear(6, 1), nn.Linear(6, 1)

        def forward(self, x):
            for lstm in self.lstms:
                x, _ = lstm(x)
            return self.high(x[:, -1]).squeeze(-1), self.low(x[:, -1]).squeeze(-1)

    def build(self):
        return self.Net()

    def dataset(self):
        return TensorDataset(draw(self.rows, 5, 2), draw(self.rows, seed=1), draw(self.rows, seed=2))

    def loss(self, batch):
        x, high, low = batch
        first, second = self.net(x)
        return F.mse_loss(first, high) + F.mse_loss(second, low)


class Pressure(TwoHeads):
    lr = 1e-4

    def build(self):
        return BloodPressureLSTM(strides=[2, 2], width=4, hidden=4, layers=2)

    def dataset(self):
        pressures = (mean + 10 * draw(self.rows, seed=mean) for mean in (120, 80))
        return TensorDataset(draw(self.rows, 1, 40), *pressures)


class LeNet(Base):
    def build(self):
        return LeNet5()

    def dataset(self):
        return TensorDataset(draw(self.rows, 1, 32, 32), labels(self.rows))


class Branching(Base):
    """A sequence with a block inside that no tracer could follow."""

    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.odd, self.even = nn.Linear(8, 40), nn.Linear(40, 8), nn.Linear(40, 8)

        def forward(self, x):
            x = self.up(x)
            return torch.stack([self.odd(row) if row.sum().item() > 0 else self.even(row) for row in x]).tanh()

    def build(self):
        return nn.Sequential(nn.Linear(6, 8), self.Gate(), nn.Linear(8, 8), nn.Linear(8, 3))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class Penalised(Base):
    """Uses weights outside their layers, which FSDP serves and a pipeline refuses."""

    def loss(self, batch):
        return (
            super().loss(batch) + 0.01 * sum(p.square().sum() for p in self.parameters()) + self.net[0].weight.T[0, 0]
        )


class Images(Base):
    """Deep networks are compared in float64, as rounding in float32 grows past the tolerance."""

    rows, batch, lr, size = 7, 4, 0.003, 32

    def __init__(self):
        super().__init__()
        self.double()

    def dataset(self):
        return TensorDataset(draw(self.rows, 3, self.size, self.size).double(), labels(self.rows))


class ResNet(Images):
    def build(self):
        from torchvision.models import resnet18

        return resnet18(num_classes=3, norm_layer=lambda channels: nn.GroupNorm(8, channels))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class ViT(Images):
    size, lr = 16, 0.05

    def build(self):
        from torchvision.models import VisionTransformer

        return VisionTransformer(16, 8, num_layers=4, num_heads=2, hidden_dim=16, mlp_dim=32, num_classes=3)


class GPT2(Base):
    rows, batch = 9, 5

    def build(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        tokens = {"vocab_size": 23, "bos_token_id": 0, "eos_token_id": 0}
        return GPT2LMHeadModel(GPT2Config(n_positions=8, n_embd=16, n_layer=4, n_head=2, **tokens, **dropout))

    def dataset(self):
        tokens = labels(self.rows * 8, 23).view(self.rows, 8)
        masks = torch.arange(8) < torch.tensor([8, 3, 5, 8, 8, 4, 7, 2, 6])[:, None]
        return [
            {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
            for ids, mask in zip(tokens, masks, strict=True)
        ]

    def loss(self, batch):
        return self.net(**batch).loss

    def batch_weight(self, batch):
        return (batch["labels"][:, 1:] != -100).sum()
