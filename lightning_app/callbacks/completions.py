"""Showing what a language model makes of a few prompts, as it trains."""

from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_app.checkpoints import hugging_face
from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.strategies import GlobalBatchStrategy


class Completions(Callback):
    """After each validation, prints the greedy continuation of each prompt, and logs it as ``Completion/N``.

    If the job trains on conversations, a prompt is the user's message.
    """

    def __init__(self, prompts: list[str], max_new_tokens: int) -> None:
        if max_new_tokens < 1 or not all(prompts):
            raise UserError("--model.prompts must not be empty texts, and max_new_tokens must be at least 1.")
        self.prompts, self.max_new_tokens = prompts, max_new_tokens

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        strategy = trainer.strategy if isinstance(trainer.strategy, GlobalBatchStrategy) else None
        if strategy and strategy.is_too_large:  # Each token then needs the other ranks' weights.
            texts = strategy.placed.run_hook(self._complete, trainer, pl_module)
            strategy.barrier()
        else:
            with strategy.whole_model() if strategy else nullcontext():
                texts = self._complete(trainer, pl_module) if trainer.is_global_zero else []
        for number, (prompt, text) in enumerate(zip(self.prompts, texts, strict=False)):
            say(f"{prompt!r} -> {text!r}")
            # TensorBoard shows Markdown, in which indented lines stay text.
            shown = "\n".join(f"    {line}" for line in f"{prompt}\n{text}".splitlines())
            for logger in trainer.loggers if trainer.is_global_zero else ():
                if add_text := getattr(getattr(logger, "experiment", None), "add_text", None):
                    add_text(f"Completion/{number}", shown, trainer.global_step)

    def _complete(self, trainer: Trainer, module: Any) -> list[str]:
        data: Any = trainer.datamodule  # type: ignore[attr-defined]
        tokenizer = getattr(data, "loaded_tokenizer", None)
        tokenizer = tokenizer or hugging_face.tokenizer_for(module.model, data, module, option="--model.model")
        is_chat = getattr(data, "has_conversations", False) and bool(tokenizer.chat_template)
        stops, texts = hugging_face.stop_tokens(module.model, tokenizer), []
        for prompt in self.prompts:
            if is_chat:
                message = [{"role": "user", "content": prompt}]
                prompt = tokenizer.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
            ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=not is_chat)], device=module.device)
            options = {"max_new_tokens": self.max_new_tokens, "do_sample": False, "eos_token_id": stops or None}
            with module.autocast():
                output = module.model.generate(
                    input_ids=ids, attention_mask=torch.ones_like(ids), pad_token_id=next(iter(stops), 0), **options
                )
            texts.append(tokenizer.decode(output[0, ids.shape[1] :].tolist(), skip_special_tokens=True))
        return texts
