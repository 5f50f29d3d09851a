"""Classification with any network."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_app.errors import UserError
from lightning_app.tasks.base import Task


class Classifier(Task):
    """Trains a network on ``(inputs, labels)`` batches with cross-entropy.

    The network's last dimension holds one logit for each class. With a single logit the loss is binary cross-entropy.
    """

    def __init__(self, model: nn.Module, *args: Any, label_smoothing: float = 0.0, **kwargs: Any) -> None:
        """Wrap a network.

        Args:
            model: The network: any ``nn.Module``, or a function that returns one, such as torchvision's.
            label_smoothing: The share of each training label that is spread evenly over all classes.
        """
        super().__init__(model, *args, **kwargs)
        if not 0 <= label_smoothing <= 1:
            raise UserError(f"label_smoothing must be between 0 and 1, not {label_smoothing}.")
        self.label_smoothing = label_smoothing

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        inputs, labels = batch
        loss = _loss(self._logits(inputs), labels, self.label_smoothing)
        self.log("Loss/train", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        logits = self._logits(batch[0] if isinstance(batch, tuple | list) else batch).float()
        probability = logits.squeeze(-1).sigmoid() if logits.shape[-1] == 1 else logits.softmax(-1)
        return {"prediction": _classes(logits), "probability": probability}

    def _logits(self, inputs: Tensor) -> Tensor:
        outputs = self(inputs)
        logits = getattr(outputs, "logits", outputs)  # Inception and Hugging Face models return a record.
        return logits.unsqueeze(-1) if logits.ndim == 1 else logits

    def _evaluate(self, batch: tuple[Tensor, Tensor], split: str) -> None:
        inputs, labels = batch
        logits = self._logits(inputs)
        accuracy = (_classes(logits).flatten() == labels.flatten()).float().mean()
        self.log(f"Loss/{split}", _loss(logits, labels), sync_dist=True)
        self.log(f"Accuracy/{split}", accuracy, sync_dist=True)
        self.log(f"Samples/{split}", float(len(labels)), reduce_fx="sum", sync_dist=True)


def _classes(logits: Tensor) -> Tensor:
    return (logits.squeeze(-1) > 0).long() if logits.shape[-1] == 1 else logits.argmax(-1)


def _loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    if logits.shape[-1] == 1:
        targets = labels.reshape(logits.shape).to(logits.dtype)
        return F.binary_cross_entropy_with_logits(logits, targets * (1 - smoothing) + smoothing / 2)
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten().to(torch.long), label_smoothing=smoothing)
