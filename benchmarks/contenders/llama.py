"""Plans a Llama that is given by its config alone, through the command line."""

import sys

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.contenders.figures import peak_mb, report
from lightning_app import cli

_SIZES = {7: {}, 70: {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}}
_SIZES[70] |= {"num_attention_heads": 64, "num_key_value_heads": 8}


class Llama(LightningModule):
    def __init__(self, billions: int = 7) -> None:
        super().__init__()
        self.model = LlamaForCausalLM(LlamaConfig(**_SIZES[billions], use_cache=False))

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(list(torch.randint(32000, (128, 2048))), batch_size=64)  # type: ignore[arg-type]


def main(billions: str, machines: str) -> None:
    job = ["--model", "benchmarks.contenders.llama.Llama", "--model.billions", billions]
    job += ["--trainer.precision", "bf16-mixed", "--trainer.num_nodes", machines]
    status = cli.main(["plan", *job, "--devices", "8", "--memory", "80GB"])
    report(peak_mb=peak_mb())
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
