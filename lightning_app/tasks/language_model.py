"""Fine-tuning a Hugging Face causal language model."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric

from lightning_app.checkpoints import hugging_face
from lightning_app.errors import UserError
from lightning_app.schedules import WarmupCosine
from lightning_app.tasks.base import Task

Batch = Mapping[str, Tensor]

IGNORED = -100


class LanguageModel(Task):
    """Trains a model to predict each next token, whole or with LoRA.

    A batch is what Hugging Face models take: ``input_ids``, and optionally ``attention_mask`` and ``labels``. Labels
    are not shifted, and are -100 where a token does not count. Losses are means over tokens, in nats.
    """

    def __init__(
        self,
        model: str,
        optimizer: OptimizerCallable | None = None,
        scheduler: LRSchedulerCallable | None = None,
        scheduler_interval: Literal["epoch", "step"] = "step",
        lora_rank: int = 0,
        lora_alpha: float | None = None,
        lora_dropout: float = 0.0,
        lora_targets: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        """Load the model.

        Args:
            model: A causal language model's name on the Hugging Face Hub, or its folder.
            optimizer: Builds the optimizer (default: AdamW at a learning rate of 1e-4, or 1e-3 with LoRA).
            scheduler: Builds the schedule (default: a warm-up over the first tenth of the run, then a cosine).
            scheduler_interval: Whether the schedule advances after each epoch or after each optimizer step.
            lora_rank: Freeze the model and train LoRA adapters of this rank. With 0, the whole model is trained.
            lora_alpha: An adapter's output is scaled by lora_alpha / lora_rank (default: twice the rank).
            lora_dropout: Dropout on the adapters' inputs.
            lora_targets: The layers to adapt, such as [q_proj, v_proj] (default: all linear ones but the output).
        """
        hugging_face.require("transformers", "LanguageModel")
        if lora_rank < 0 or not 0 <= lora_dropout < 1 or (lora_alpha is not None and not lora_alpha > 0):
            raise UserError("lora_rank must be 0 or more, lora_alpha above 0, and lora_dropout from 0 to below 1.")
        if not lora_rank and (lora_alpha or lora_dropout or lora_targets):
            raise UserError("LoRA's options have no effect while lora_rank is 0. Set --model.lora_rank, such as to 8.")
        network = hugging_face.load_causal_model(model, "--model.model")
        if lora_rank:
            network = _with_lora(network, lora_rank, lora_alpha or 2 * lora_rank, lora_dropout, lora_targets)
        super().__init__(
            network.train(),  # from_pretrained leaves dropout off, and Lightning keeps the mode that it finds.
            optimizer or partial(torch.optim.AdamW, lr=1e-3 if lora_rank else 1e-4),
            scheduler or partial(WarmupCosine, warmup=0.1),
            scheduler_interval,
            **kwargs,
        )
        self.totals = _Totals()

    def batch_weight(self, batch: Batch) -> Tensor:
        """The number of tokens to predict, which is what the loss divides by."""
        return (_targets(batch) != IGNORED).sum()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self._summed_loss(batch) / self.batch_weight(batch).clamp(min=1)
        self.log("Loss/train", loss, sync_dist=True)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.totals.update(self._summed_loss(batch), self.batch_weight(batch))

    def on_validation_epoch_start(self) -> None:
        self.totals.set_dtype(torch.float64)  # bf16-true has cast it, and a sum in bfloat16 soon stops growing.
        self.totals.reset()

    def on_validation_epoch_end(self) -> None:
        split = "test" if self.trainer.testing else "val"
        self.log_dict({f"{name}/{split}": value for name, value in self.totals.compute().items()}, sync_dist=True)
        self.totals.reset()

    test_step = validation_step
    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    def _summed_loss(self, batch: Batch) -> Tensor:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "position_ids") if name in batch}
        logits = self(**inputs, use_cache=False).logits
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits.flatten(0, 1), _targets(batch).flatten(), ignore_index=IGNORED, reduction="sum")


class _Totals(Metric):
    """Perplexity is not a mean over batches or ranks, so the loss and the tokens are summed and divided at the end."""

    loss: Tensor
    tokens: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("loss", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("tokens", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, loss: Tensor, tokens: Tensor) -> None:
        self.loss += loss
        self.tokens += tokens

    def compute(self) -> dict[str, Tensor]:
        mean = self.loss / self.tokens
        return {"Loss": mean, "Perplexity": mean.exp(), "Tokens": self.tokens.double()}


def _targets(batch: Batch) -> Tensor:
    """For each position, the next token. The labels are shifted and not the logits, which would have to be copied."""
    if "labels" in batch:
        targets = batch["labels"][:, 1:]
    elif "attention_mask" in batch:
        present = batch["attention_mask"].bool()
        targets = batch["input_ids"][:, 1:].masked_fill(~(present[:, 1:] & present[:, :-1]), IGNORED)
    else:
        targets = batch["input_ids"][:, 1:]
    return F.pad(targets, (0, 1), value=IGNORED)


def _with_lora(network: nn.Module, rank: int, alpha: float, dropout: float, targets: list[str] | None) -> Any:
    hugging_face.require("peft", "LoRA")
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    # peft is content if one of several names matches.
    for target in targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise UserError(f"--model.lora_targets: the model has no linear layer {target!r}. Choose from {known}.")
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        lora_dropout=dropout,
        target_modules=targets or "all-linear",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),  # GPT-2 transposes its weights.
    )
    return get_peft_model(network, config)
