"""The shipped tasks and data modules at small sizes. A job imports its own packages, so that others run without them.

They train with unclipped SGD, since Adam and clipping would both hide a constant factor in the gradients. The batch
sizes are odd, so the ranks' shares differ.
"""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.check_gpu.rows import JOBS, STEPS
from lightning_app import data, models, tasks
from lightning_app.data.tensors import Rows, TensorDataModule
from lightning_app.parallel.group import without_other_ranks


class Job(NamedTuple):
    task: Any
    data: LightningDataModule
    loss: Callable[[nn.Module, Any], Tensor]
    """The loss of the task's network for a batch, written without the task."""
    loss_scale: float = 1024
    """For ``16-mixed``. It is far from an overflow, which a rank's share may reach before the whole batch does."""


def build(name: str, folder: Path) -> Job:
    """The same weights and batches in each call. The job's files go into ``folder``."""
    torch.manual_seed(0)
    job = _BUILDERS[name](folder)
    job.data.prepare_data()
    job.data.setup("fit")
    shuffled = job.data.train_dataloader

    def in_order() -> DataLoader[Any]:  # Our strategies shuffle in an order of their own.
        loader = shuffled()
        return DataLoader(loader.dataset, batch_size=loader.batch_size, collate_fn=loader.collate_fn)

    job.data.train_dataloader = in_order
    return job


def _sgd(rate: float) -> Callable[..., torch.optim.Optimizer]:
    return partial(torch.optim.SGD, lr=rate, momentum=0.5)


def _cross_entropy(network: nn.Module, batch: Any) -> Tensor:
    return F.cross_entropy(network(batch[0]).flatten(0, -2), batch[1].flatten())


def digits(folder: Path) -> Job:
    return Job(tasks.Classifier(models.LeNet5(), _sgd(0.2)), data.DigitsDataModule(batch_size=33), _cross_entropy)


def blood_pressure(folder: Path) -> Job:
    def loss(network: nn.Module, batch: Any) -> Tensor:
        sbp, dbp = network(batch[0])
        return F.mse_loss(sbp.float(), batch[1].float()) + F.mse_loss(dbp.float(), batch[2].float())

    task = tasks.BloodPressureRegressor(models.BloodPressureLSTM(strides=[8, 8], width=16, hidden=16), _sgd(2e-4))
    windows = data.BloodPressureDataModule(simulated=20, window_seconds=4, batch_size=9, seed=0, cache_dir=folder)
    return Job(task, windows, loss, loss_scale=2)  # The errors are in mmHg², so the gradients are large already.


def language_model(folder: Path) -> Job:
    """A Llama with random weights and a tied output layer, on the bytes of a made-up text."""
    import transformers

    def loss(network: nn.Module, batch: Any) -> Tensor:
        return network(**batch, use_cache=False).loss

    model, text = folder / "llama", folder / "text.txt"
    if not text.exists():
        tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes)
        with without_other_ranks():  # Each rank has a folder of its own, and only the first would write.
            transformers.LlamaForCausalLM(config).save_pretrained(model)
            tokenizer.save_pretrained(model)
        words = ["every", "rank", "holds", "a", "shard", "of", "the", "weights."]
        text.write_text(" ".join(random.Random(0).choices(words, k=1000)))
    task = tasks.LanguageModel(str(model), _sgd(0.05), partial(torch.optim.lr_scheduler.ConstantLR, factor=1))
    return Job(task, data.TextDataModule(str(text), str(model), 32, batch_size=5, cache_dir=str(folder)), loss)


def transformer(folder: Path) -> Job:
    """A language model that needs only torch, for machines without transformers."""
    return Job(tasks.Classifier(_Transformer(), _sgd(0.1)), _Counting(batch_size=5), _cross_entropy)


_BUILDERS = dict(zip(JOBS, (digits, blood_pressure, language_model, transformer), strict=True))


class _Transformer(nn.Module):
    def __init__(self, tokens: int = 50, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(tokens, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, F.gelu, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(width, tokens, bias=False)
        self.head.weight = nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        future = torch.ones(length, length, dtype=torch.bool, device=tokens.device).triu(1)
        hidden = self.embedding(tokens)  # (batch, length, width)
        for layer in self.layers:
            hidden = layer(hidden, future, is_causal=True)
        return self.head(hidden)


class _Counting(TensorDataModule):
    """Sequences that count up by 1, 2 or 3 at random, each with its next tokens."""

    def load(self, stage: str | None) -> None:
        steps = torch.randint(1, 4, ((STEPS + 1) * self.batch_size, 33), generator=torch.Generator().manual_seed(0))
        parts = (steps.cumsum(1) % 50).split(STEPS * self.batch_size)
        self.splits = {name: Rows(one[:, :-1], one[:, 1:]) for name, one in zip(("train", "val"), parts, strict=True)}
