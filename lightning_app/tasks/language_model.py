"""Fine-tuning a Hugging Face causal language model."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import Callback
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.plugins.precision import HalfPrecision
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric

from lightning_app.callbacks.completions import Completions
from lightning_app.checkpoints import hugging_face
from lightning_app.checkpoints.hugging_face import IGNORED
from lightning_app.checkpoints.reading import KEY
from lightning_app.console import listing, say
from lightning_app.errors import UserError
from lightning_app.parallel.patches import Patches
from lightning_app.schedules import WarmupCosine
from lightning_app.tasks.base import Task
from lightning_app.tasks.causal import lora, muon, packed_attention, token_losses
from lightning_app.tasks.causal.accumulation import ByTokens, Window
from lightning_app.tasks.causal.token_losses import Losses

Batch = Mapping[str, Tensor]


class LanguageModel(Task):
    """Trains a model to predict each next token, whole or with LoRA.

    A batch is what Hugging Face models take: ``input_ids``, and optionally ``attention_mask``, ``position_ids``
    and ``labels``. Labels are not shifted, and are -100 where a token does not count. Without a mask, each position 0
    begins a sequence of its own. Losses are means over tokens, in nats, also over the batches of an accumulated step.

    Attributes:
        accepts_packed_samples: Whether the model can keep a sample's sequences apart.
        needs_whole_batch: Whether the loss has a term that compares samples.
        unsaved_weights: The names of the weights that a checkpoint leaves out, since the model's own files have them.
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
        *,
        base_dtype: Literal["float32", "bfloat16"] = "float32",
        attention: str | None = None,
        added_tokens: list[str] | None = None,
        from_scratch: bool = False,
        adamw_lr: float = 1e-4,
        prompts: list[str] | None = None,
        max_new_tokens: int = 64,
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
            base_dtype: With LoRA, the type of the frozen weights. The adapters stay in float32.
            attention: The attention kernel, such as sdpa, eager or flash_attention_2 (default: the model's).
            added_tokens: Special tokens to add to the tokenizer and the model.
            from_scratch: Take only the model's config, and start from random weights.
            adamw_lr: With Muon as the optimizer, the rate of the AdamW that trains embeddings, head and vectors.
            prompts: Texts that the model continues, or answers, at each validation.
            max_new_tokens: The most tokens that it adds to each.
        """
        hugging_face.require("transformers", "LanguageModel")
        if lora_rank < 0 or not 0 <= lora_dropout < 1 or (lora_alpha is not None and not lora_alpha > 0):
            raise UserError("lora_rank must be 0 or more, lora_alpha above 0, and lora_dropout from 0 to below 1.")
        if not lora_rank and (lora_alpha or lora_dropout or lora_targets or base_dtype != "float32"):
            raise UserError("LoRA's options have no effect while lora_rank is 0. Set --model.lora_rank, such as to 8.")
        if lora_rank and from_scratch:
            raise UserError("LoRA would leave the random weights of from_scratch untrained. Set only one of the two.")
        dtype = torch.bfloat16 if base_dtype == "bfloat16" else torch.get_default_dtype()
        network = inner = hugging_face.load_causal_model(model, "--model.model", dtype, attention, from_scratch)
        tokenizer, new_tokens = hugging_face.add_tokens(inner, added_tokens) if added_tokens else (None, [])
        if lora_rank:
            network = lora.with_lora(
                inner, lora_rank, lora_alpha or 2 * lora_rank, lora_dropout, lora_targets, new_tokens
            )
        frozen = {f"model.{n}": p for n, p in network.named_parameters(remove_duplicate=False) if not p.requires_grad}
        optimizer = optimizer or partial(torch.optim.AdamW, lr=1e-3 if lora_rank else 1e-4)
        super().__init__(
            network.train(),  # from_pretrained leaves dropout off, and Lightning keeps the mode that it finds.
            optimizer,
            scheduler or partial(WarmupCosine, warmup=0.1),
            scheduler_interval,
            **kwargs,
        )
        self.build_optimizer = partial(muon.for_model, optimizer, inner, adamw_lr)
        self.added_tokens, self.prompts, self.max_new_tokens = added_tokens, prompts, max_new_tokens
        if tokenizer is not None:
            self.tokenizer = tokenizer
        self.accepts_packed_samples = packed_attention.separate_sequences(inner)
        self.needs_whole_batch = token_losses.balances_experts(inner)
        self._is_chunked = token_losses.add_targets_argument(inner)
        self.unsaved_weights = frozenset(frozen)
        self._base = {"name": str(model), "checksum": lora.identify(frozen)}
        if kwargs.get("pretrained"):
            self._accept_base(self.pretrained_info.get("base_model"))
        self.strict_loading = not frozen  # on_load_checkpoint checks the names instead.
        self.totals = _Totals()
        self.window = Window()
        self._autocasts = False
        self._patches = Patches()

    def configure_callbacks(self) -> list[Callback]:
        # A subclass's own step may compute any loss, so it is accumulated as Lightning does it.
        weighting: list[Callback] = [ByTokens()] if type(self).training_step is LanguageModel.training_step else []
        return weighting + ([Completions(self.prompts, self.max_new_tokens)] if self.prompts else [])

    # Precision

    def setup(self, stage: str) -> None:
        self._patches.undo()
        self.window = Window()
        self._autocasts, plugin = False, self.trainer.precision_plugin
        if isinstance(plugin, HalfPrecision):
            if stage == "fit" and plugin.precision == "16-true":
                raise UserError("In 16-true, small gradients become 0. Use --trainer.precision 16-mixed or bf16-mixed.")
            dtype = torch.bfloat16 if plugin.precision == "bf16-true" else torch.float16
            self._patches.set(plugin, "convert_module", partial(self._lower_precision, dtype, stage == "fit"))
        if not self._is_chunked:
            say("Notice: this model has an unusual head, so its logits are computed whole, which takes memory.")

    def teardown(self, stage: str) -> None:
        self._patches.undo()

    def _lower_precision(self, dtype: torch.dtype, trains: bool, module: nn.Module) -> nn.Module:
        """Weights that are trained keep their type, since 16 bits would round their updates away.

        So do buffers: a rotary embedding's frequencies would be off by radians at later positions.
        """
        has_adapters = hasattr(self.model, "peft_config")
        for parameter in self.parameters():
            if parameter.is_floating_point() and not (parameter.requires_grad and (trains or has_adapters)):
                parameter.data = parameter.data.to(dtype)
        self._autocasts = trains and not has_adapters
        return module

    def autocast(self) -> AbstractContextManager[Any]:
        """Around a call of the model. Under bf16-true, it computes in bfloat16 also with weights that are trained."""
        return torch.autocast(self.device.type, torch.bfloat16) if self._autocasts else nullcontext()

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.unsaved_weights:
            checkpoint[KEY]["base_model"] = self._base
            for name in self.unsaved_weights:
                checkpoint["state_dict"].pop(name, None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.strict_loading:
            return
        self._accept_base(checkpoint.get(KEY, {}).get("base_model"))
        if differing := sorted(checkpoint["state_dict"].keys() ^ (self.state_dict().keys() - self.unsaved_weights)):
            raise UserError(
                f"The checkpoint is of another model: only one of the two has {listing(differing, 3)}. Use the LoRA "
                "options that it was trained with."
            )

    def _accept_base(self, base: dict[str, str] | None) -> None:
        if base is None:  # The checkpoint has a base of its own, which need not be the model's.
            self.unsaved_weights = frozenset()
        elif base["checksum"] != self._base["checksum"]:
            raise UserError(
                f"The checkpoint's adapters were trained on {base['name']}, whose weights were not those that "
                f"{self._base['name']} has now. Give that model's name or folder as --model.model."
            )

    # Steps

    def batch_weight(self, batch: Batch) -> Tensor:
        """The number of tokens to predict, which is what the loss divides by."""
        return (_targets(batch) != IGNORED).sum()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        losses = self._losses(batch)
        loss = losses.tokens.sum() / self.batch_weight(batch).clamp(min=1)
        loss = loss if losses.balancing is None else loss + losses.balancing
        self.log("Loss/train", self.window.mean_with(loss), sync_dist=True)
        return self.window.weighted(loss)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.totals.update(self._losses(batch).tokens.sum(), self.batch_weight(batch))

    def on_validation_epoch_start(self) -> None:
        self.totals.set_dtype(torch.float64)  # The module may have been cast, and a sum in 16 bits soon stops growing.
        self.totals.reset()

    def on_validation_epoch_end(self) -> None:
        split = "test" if self.trainer.testing else "val"
        self.log_dict({f"{name}/{split}": value for name, value in self.totals.compute().items()}, sync_dist=True)
        self.totals.reset()

    test_step = validation_step
    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    def _losses(self, batch: Batch) -> Losses:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "position_ids") if name in batch}
        if _is_packed(batch) and self.accepts_packed_samples:
            inputs["packed_positions"] = batch["position_ids"]
        with self.autocast():
            return self(**inputs, targets=_targets(batch), use_cache=False)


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


def _is_packed(batch: Batch) -> bool:
    return "position_ids" in batch and "attention_mask" not in batch


def _targets(batch: Batch) -> Tensor:
    """For each position, the next token. The labels are shifted and not the logits, which would have to be copied."""
    if "labels" in batch:
        targets = batch["labels"][:, 1:]
    elif "attention_mask" in batch:
        present = batch["attention_mask"].bool()
        targets = batch["input_ids"][:, 1:].masked_fill(~(present[:, 1:] & present[:, :-1]), IGNORED)
    else:
        targets = batch["input_ids"][:, 1:]
    if _is_packed(batch):
        targets = targets.masked_fill(batch["position_ids"][:, 1:] == 0, IGNORED)
    return F.pad(targets, (0, 1), value=IGNORED)
