"""Why a module's result depends on how its batch is divided, found by trying it on the halves of a batch."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn import functional as F

from lightning_app.parallel.batches.shares import Share, count_rows, take_rows
from lightning_app.parallel.execution.executor import returned_loss
from lightning_app.parallel.torch_internals import BatchNorm
from lightning_app.verification.dropout import NoDropout

_STATE_WEIGHT = "Give the module a method batch_weight(batch) that returns"
BATCH_NORM = "BatchNorm takes its statistics from each rank's or microbatch's own rows. Use GroupNorm or LayerNorm."
OWN_SAMPLER = (
    "the loader has its own DistributedSampler, so its batch size is per rank and the global batch grows with the "
    "number of processes. Remove the sampler."
)
RANDOM = "the step draws random numbers besides dropout's, and each layout draws its own. Turn them off to verify."
SUMMED = "the loss is summed over the rows, and the layout averages its shares. Use the mean."
MASKED = f"the loss is masked, so rows count unequally. {_STATE_WEIGHT} the number of targets that count."
CLASS_WEIGHTED = f"the loss is class-weighted, so rows count unequally. {_STATE_WEIGHT} the sum of its labels' weights."
UNEVEN = f"the loss is masked or class-weighted, so rows count unequally. {_STATE_WEIGHT} what the loss divides by."
COUPLED = (
    "the loss or the network couples samples, as a contrastive loss or a statistic of the batch does, and each share "
    "sees only its own. It is exact only where the batch is not divided."
)
UNKNOWN = "none was found. Look for code that reads the rank or the world size, or keeps state between steps."


class _WatchedLosses(NoDropout):
    """Notes the options of torch's loss functions that make rows count unequally."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in (F.cross_entropy, F.nll_loss):
            given = inspect.signature(function).bind(*args, **kwargs or {}).arguments
            if given.get("weight") is not None:
                self.seen.add(CLASS_WEIGHTED)
            if (given["target"] == given.get("ignore_index", -100)).any():
                self.seen.add(MASKED)
        return super().__torch_function__(function, types, args, kwargs)


def find_causes(module: LightningModule, batches: Iterable[Any], tolerance: float) -> list[str]:
    """What keeps the loss of ``module``, which has run in one process and is not used again, from being a mean."""
    norms = [layer for layer in module.modules() if isinstance(layer, BatchNorm)]
    causes = [BATCH_NORM] if any(layer.training for layer in norms) else []
    if not module.automatic_optimization:
        return causes
    for layer in norms:
        layer.eval()  # So that it hides no second cause.
    module.log = lambda *args, **kwargs: None  # type: ignore[method-assign]
    for batch in batches:
        if found := _probe(module, batch, tolerance):
            return causes + found
    return causes


def _probe(module: LightningModule, batch: Any, tolerance: float) -> list[str]:
    rows = count_rows(batch) or 0
    if rows < 2:
        return []
    batch = module.transfer_batch_to_device(batch, module.device, 0)
    halves = [take_rows(batch, Share.of(rows, part, 2)) for part in range(2)]
    with _WatchedLosses() as losses:
        whole, again, first, second = (_gradient(module, part) for part in (batch, batch, *halves))

    def is_whole(candidate: Tensor) -> bool:
        return bool((candidate - whole).norm() <= tolerance * whole.norm())

    weigh = getattr(module, "batch_weight", count_rows)
    first_weight, second_weight = (float(weigh(half) or 0) for half in halves)
    share = first_weight / (first_weight + second_weight or 1)
    if not is_whole(again):
        return [RANDOM]
    if is_whole(share * first + (1 - share) * second):
        return []
    if is_whole(first + second):
        return [SUMMED]
    # If rows only count unequally, the gradient is still some mixture of the halves' gradients.
    parts = torch.stack([first, second], dim=1).nan_to_num()
    if is_whole(parts @ (torch.linalg.pinv(parts.T @ parts) @ (parts.T @ whole))):
        return sorted(losses.seen) or [UNEVEN]
    return [*sorted(losses.seen), COUPLED]


def _gradient(module: LightningModule, batch: Any) -> Tensor:
    """The step's gradient as one vector, of at most 10,000 evenly spaced elements a parameter."""
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    with module.trainer.precision_plugin.train_step_context():
        output = module.training_step(*((batch, 0) if takes_index else (batch,)))
    loss = returned_loss(output)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    loss = sum(0 * parameter.sum() for parameter in parameters) if loss is None else loss
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)  # type: ignore[arg-type]
    flat = (gradient.to_dense().flatten() for gradient in gradients)
    return torch.cat([values[:: len(values) // 10_000 + 1].double().cpu() for values in flat])
