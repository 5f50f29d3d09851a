"""Plans a Llama that is given by its config alone, through the command line."""

import sys

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.contenders.figures import peak_mb, report
from lightning_app import cli


class Llama(LightningModule):
    """With transformers' default sizes, 32 layers make 6.7 billion parameters."""

    def __init__(self, layers: int = 32) -> None:
        super().__init__()
        self.model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, use_cache=False))  # type: ignore[call-arg]

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(list(torch.randint(32000, (64, 2048))), batch_size=32)  # type: ignore[arg-type]


def main(layers: str) -> None:
    job = [
        "--model",
        "benchmarks.contenders.llama.Llama",
        "--model.layers",
        layers,
        "--trainer.precision",
        "bf16-mixed",
    ]
    status = cli.main(["plan", *job, "--devices", "8", "--memory", "80GB"])
    report(peak_mb=peak_mb())
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
