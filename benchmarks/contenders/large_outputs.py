"""Steps whose loss is their own and reads large outputs, in a stock Trainer on one process or in a layout."""

import sys
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.contenders.figures import Peak, private_mb, report, step_seconds
from benchmarks.contenders.probe import StepEnds
from lightning_app.strategies import DDPStrategy, FSDP2Strategy, PipelineStrategy

STEPS, TOKENS, VOCABULARY, CLASSES, PIXELS = 4, 256, 32_000, 64, 192


class Job(LightningModule):
    def on_train_start(self) -> None:
        self.before, self.memory = private_mb(), Peak(private_mb, interval=0.002)

    def on_train_end(self) -> None:
        self.peak = self.memory.value

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.loss(*batch)  # type: ignore[operator]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Llama(Job):
    """The model returns its own loss."""

    def __init__(self, samples: int, layers: int = 2, width: int = 64, vocabulary: int = VOCABULARY) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
        self.net = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_attention_heads=4, use_cache=False, **sizes))
        self.data = torch.randint(vocabulary, (samples, TOKENS)), torch.rand(samples, TOKENS) > 0.3

    def loss(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.net(ids, labels=ids.masked_fill(~mask, -100)).loss


class DeepLlama(Llama):
    def __init__(self, samples: int) -> None:
        super().__init__(samples, layers=12, width=256, vocabulary=1000)


class Preference(Llama):
    def loss(self, ids: Tensor, mask: Tensor) -> Tensor:
        each = self.net(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
        chosen, rejected = (each * mask[:, 1:]).mean(-1).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()


class T5(Llama):
    def __init__(self, samples: int) -> None:
        from transformers import T5Config, T5ForConditionalGeneration

        super().__init__(samples)
        sizes = {"d_model": 64, "d_kv": 16, "d_ff": 256, "num_heads": 4, "num_layers": 2, "vocab_size": VOCABULARY}
        config = T5Config(dropout_rate=0.0, decoder_start_token_id=0, use_cache=False, **sizes)
        self.net = T5ForConditionalGeneration(config)  # type: ignore[assignment]


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.middle = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
        self.norm, self.up, self.head = nn.BatchNorm2d(32), nn.ConvTranspose2d(32, 16, 2, 2), nn.Conv2d(32, CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        skipped = self.down(images).relu()
        coarse = self.norm(self.middle(F.max_pool2d(skipped, 2))).relu()
        return self.head(torch.cat([skipped, self.up(coarse)], 1))


class Dice(Job):
    def __init__(self, samples: int) -> None:
        super().__init__()
        self.net = UNet()
        self.data = torch.randn(samples, 1, PIXELS, PIXELS), torch.randint(CLASSES, (samples, 1, PIXELS, PIXELS))

    def loss(self, images: Tensor, classes: Tensor) -> Tensor:
        chances, masks = self.net(images).softmax(1), classes == torch.arange(CLASSES).view(1, -1, 1, 1)
        overlap, total = (chances * masks).sum((0, 2, 3)), chances.sum((0, 2, 3)) + classes.flatten().bincount()
        return 1 - (2 * overlap / total).mean()


class RetinaNet(Job):
    def __init__(self, samples: int) -> None:
        from torchvision.models.detection import RetinaNet
        from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

        super().__init__()
        backbone = resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d, trainable_layers=5
        )
        self.net = RetinaNet(backbone, num_classes=4, min_size=64, max_size=64)
        corners = torch.rand(samples, 2, 2) * 24
        self.data = torch.rand(samples, 3, 64, 64), torch.cat([corners, corners + 32], -1)

    def loss(self, images: Tensor, boxes: Tensor) -> Tensor:
        return sum(self.net(list(images), [{"boxes": own, "labels": torch.arange(2)} for own in boxes]).values())


class Contrastive(Job):
    def __init__(self, samples: int) -> None:
        super().__init__()
        layers = (nn.Sequential(nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.GELU()) for _ in range(24))
        self.net, self.data = nn.Sequential(*layers), (torch.randn(128 * samples, 1024),)

    def loss(self, points: Tensor) -> Tensor:
        vectors = F.normalize(self.net(points))
        return F.cross_entropy(10 * vectors @ vectors.T, torch.arange(len(vectors)))


class Graphs:
    """Each sample is a ring of nodes."""

    def __init__(self, samples: list[Tensor]) -> None:
        self.nodes, self.count = torch.cat(samples), len(samples)
        self.owner = torch.arange(len(samples)).repeat_interleave(torch.tensor([len(nodes) for nodes in samples]))
        self.neighbour = torch.cat(
            [own.roll(1) for own in torch.arange(len(self.nodes)).split(list(map(len, samples)))]
        )


class GraphNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256 if number else 8, 256) for number in range(12))

    def forward(self, graphs: Graphs) -> Tensor:
        states = graphs.nodes
        for layer in self.layers:
            states = F.gelu(layer(states + states[graphs.neighbour]))
        return states.new_zeros(graphs.count, 256).index_add(0, graphs.owner, states) / 1000


class GraphJob(Job):
    def __init__(self, samples: int) -> None:
        super().__init__()
        self.net, self.data = GraphNetwork(), [torch.randn(1500 + 7 * number, 8) for number in range(samples)]

    def training_step(self, batch: Any) -> Tensor:
        return F.cross_entropy(self.net(batch), torch.arange(batch.count))


def main(name: str, layout: str, devices: str, samples: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    job, ends = globals()[name](int(samples)), StepEnds()
    rows, collate = (job.data, Graphs) if isinstance(job, GraphJob) else (TensorDataset(*job.data), None)
    strategies: dict[str, Any] = {"ddp": DDPStrategy, "fsdp": FSDP2Strategy, "pipeline": PipelineStrategy}
    strategy = strategies[layout]() if layout in strategies else "auto"
    quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(
        strategy=strategy, accelerator="cpu", devices=int(devices), max_epochs=1, callbacks=[ends], **quiet
    )
    before = parameters_to_vector(job.parameters()).detach()
    trainer.fit(job, DataLoader(rows, len(rows), sampler=list(range(len(rows))) * STEPS, collate_fn=collate))
    report(step_seconds=step_seconds(ends.times), peak_mb=job.peak - job.before)
    report(moved=(parameters_to_vector(job.parameters()).detach() - before).double().norm().item())


if __name__ == "__main__":
    main(*sys.argv[1:])
