"""TRL's ``SFTTrainer`` in float32. It tokenizes and masks by itself, and takes only each step's rows from our side."""

import json
from typing import Any

from datasets import load_dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.contenders.chat import CLIP, LEARNING_RATE, Run
from benchmarks.contenders.figures import now
from benchmarks.contenders.language import Measures, load

# SmolLM2's text for these conversations, with the marks that assistant_only_loss needs.
TEMPLATE = (
    "SYSTEM{% for message in messages %}<|im_start|>{{ message.role + '\n' }}{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}{% else %}{{ message.content }}<|im_end|>"
    "{% endif %}{{ '\n' }}{% endfor %}"
)


class StepEnds(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(now())


def main(run: Run) -> None:
    measures, ends, tokenizer = Measures(run.accelerator), StepEnds(), AutoTokenizer.from_pretrained(run.model)
    opening = tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)
    tokenizer.chat_template = TEMPLATE.replace("SYSTEM", opening.partition("<|im_start|>user")[0])
    settings = SFTConfig(
        use_cpu=run.accelerator == "cpu",
        bf16=False,
        activation_checkpointing=run.recompute,
        assistant_only_loss=True,
        padding_free=not run.padded,
        max_length=None,
        per_device_train_batch_size=run.batch // run.processes,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        max_steps=run.steps,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        ddp_find_unused_parameters=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = load_dataset("json", data_files=run.conversations, split="train", cache_dir="rows")
    trainer = SFTTrainer(load(run.model), settings, train_dataset=rows, processing_class=tokenizer, callbacks=[ends])
    tokenized, collate = trainer.train_dataset, trainer.data_collator
    trainer.train_dataset = json.loads(run.order.read_text())["conversations"]

    def cut(number: int) -> dict[str, list[int]]:
        """As ``max_length`` would. That also drops rows, which would change their numbers."""
        return {name: values[: run.length] for name, values in tokenized[number].items()}

    trainer.data_collator = lambda samples: collate([cut(number) for sample in samples for number in sample])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    run.report(ends.times, losses, measures.memory.value)


if __name__ == "__main__":
    main(Run.from_arguments())
