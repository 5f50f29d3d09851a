"""A user's module around a Hugging Face model, which knows nothing of this package."""

import lightning as L
import torch
from transformers import AutoModelForCausalLM


class Tuned(L.LightningModule):
    def __init__(self, base: str = "tiny"):
        super().__init__()
        self.student = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        self.teacher = AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return self.student(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.student.parameters(), lr=0.1)
