"""A Hugging Face model in an ordinary LightningModule, under this project's strategies."""

import sys

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.contenders.language import BATCH, LEARNING_RATE, Measures, batches, load
from benchmarks.contenders.probe import StepEnds
from lightning_app import strategies


class Causal(LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = load(name)

    def training_step(self, tokens: Tensor, batch_idx: int) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=LEARNING_RATE, fused=True)


def main(layout: str, lengths: str, name: str, steps: str, accelerator: str, devices: str) -> None:
    kind = getattr(strategies, {"ddp": "DDPStrategy", "fsdp": "FSDP2Strategy", "pipeline": "PipelineStrategy"}[layout])
    measures, ends = Measures(accelerator), StepEnds()
    options = {"max_epochs": 1, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(strategy=kind(), accelerator=accelerator, devices=int(devices), callbacks=[ends], **options)  # type: ignore[arg-type]
    with trainer.init_module():
        module = Causal(name)
    samples = [sample for batch in batches(module.model, int(steps), lengths) for sample in batch]
    trainer.fit(module, DataLoader(samples, batch_size=BATCH))  # type: ignore[arg-type]
    measures.report(ends.times)


if __name__ == "__main__":
    main(*sys.argv[1:])
