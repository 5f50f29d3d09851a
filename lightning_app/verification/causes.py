"""Why a layout differs from one process, and what mends it: from what differs, and from trials on half a batch."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import default_collate

from lightning_app.console import listing
from lightning_app.parallel.batch.loading import is_indexed, own_sampler
from lightning_app.parallel.batch.seeds import get_random_state, has_drawn_since
from lightning_app.parallel.batch.shares import Share, count_rows, take_rows
from lightning_app.parallel.batch.step import returned_loss
from lightning_app.parallel.torch_internals import BatchNorm
from lightning_app.strategies import checks, hooks, internals
from lightning_app.verification.comparing import Verdict
from lightning_app.verification.dropout import NoDropout
from lightning_app.verification.recording import TRANSFER_HOOKS, Follower

BATCH_NORM = "BatchNorm takes its statistics from each share or microbatch, unless --trainer.sync_batchnorm is true."
OWN_SAMPLER = (
    "the loader has its own DistributedSampler, so its batch size is per rank and the global batch grows with the "
    "number of processes."
)
OTHER_SAMPLES = (
    "the ranks together load other samples than one process does. The strategy divides each batch itself, so remove "
    "any split by rank from the data set, the sampler or the stream, and let their random draws follow the seed."
)
COLLATED = "a collate function or a batch transfer hook drops, mixes or augments samples, and it sees only a share."
RANDOM = "the step draws random numbers besides dropout's, and each replica draws its own."
SUMMED = "the loss is summed over the samples, and the shares' losses are averaged."
UNEVEN = (
    "the loss is masked or weighted, so samples count unequally, and the module has no method batch_weight(batch) that "
    "returns what the loss divides by."
)
NO_MEAN = "the loss is not a mean over samples, but a function of one, such as its root."
COUPLED = "the loss couples samples, as a contrastive loss, mixup or a statistic of the batch does."
STATE = "a step or hook changes weights, buffers or other state from the samples that it sees."
OPTIMIZER = (
    "the gradients agree and the weights do not, so {} takes another step from the same gradients. Look in it for "
    "random numbers of its own, and for a use of the rank."
)
LOGGED = "what is logged as {} depends on how the batch is divided, or is computed from one rank's samples."
UNREPEATABLE = "the step differs when it is run again: it keeps state, or has random numbers from its own generator."
DIVIDED = "the step gives another loss or gradient on the shares of a batch than on the whole of it."
UNKNOWN = "none was found. Look for code that reads the rank or the world size."
DESPITE_WHOLE_BATCH = (
    "none was found. Look for code that reads the rank or asks whether the model is sharded, and for a custom autograd "
    "function whose backward pass is not linear."
)
NOT_FOR_SHARES = "whole_batch false is wrong for this job, so leave it at its default."


def find_causes(verdict: Verdict, plain: Trainer, follower: Follower) -> list[str]:
    """The causes of a failed ``verdict``. ``plain`` has run its module in one process, and is not used again."""
    validation = plain.val_dataloaders
    validation = list(validation.values()) if isinstance(validation, dict) else validation
    loaders = [*internals.training_loaders(plain), *(validation if isinstance(validation, list) else [validation])]
    loaders = [getattr(loader, "loader", loader) for loader in loaders if loader is not None]
    other_samples = follower.has_other_samples or verdict.failures("data")
    differing = {quantity for quantity in ("loss", "gradient", "weight", "buffer") if verdict.failures(quantity)}
    if differing == {"weight"} and not other_samples and not _may_write_weights(plain, follower):
        return [OPTIMIZER.format(listing(type(optimizer).__name__ for optimizer in plain.optimizers))]
    if follower.record.whole_batch:
        in_step = _causes_in_step(plain.lightning_module, follower.training_batches, verdict.tolerance)
        return [OTHER_SAMPLES if other_samples else UNREPEATABLE if in_step == [UNREPEATABLE] else DESPITE_WHOLE_BATCH]
    return _causes_of_shares(verdict, plain, follower, loaders)


def judge_shares(plain: Trainer, follower: Follower, tolerance: float) -> str:
    """For a job that runs on the whole batch: what halves of its batches show about ``whole_batch: false``."""
    module = plain.lightning_module
    has_norms = any(isinstance(layer, BatchNorm) and layer.training for layer in module.modules())
    causes = [BATCH_NORM] if has_norms else _causes_in_step(module, follower.training_batches, tolerance)
    if causes:
        return f"Keep whole_batch at its default. The option false would be wrong for this job: {causes[0]}"
    tried = "The loss of these batches is a mean over samples. " * (causes is not None)
    return f"{tried}If you mean to use --trainer.strategy.whole_batch false, verify with that option too."


def _may_write_weights(plain: Trainer, follower: Follower) -> bool:
    """On the whole batch, a step or hook writes the same in every layout. On a share it may not."""
    is_torchs = all(type(one).__module__.startswith("torch.") for one in plain.optimizers)
    return not follower.record.whole_batch and (is_torchs or hooks.has_users_hook(plain, hooks.IN_BATCH))


def _causes_of_shares(verdict: Verdict, plain: Trainer, follower: Follower, loaders: list[Any]) -> list[str]:
    other_samples, layout = follower.has_other_samples or verdict.failures("data"), follower.record.strategy.trainer
    if other_samples and any(own_sampler(loader) for loader in (*loaders, *internals.training_loaders(layout))):
        return [OWN_SAMPLER]
    if other_samples:
        return [OTHER_SAMPLES if verdict.failures("data") else _why_other_samples(plain, loaders)]
    module, tolerance = plain.lightning_module, verdict.tolerance
    norms = {name: layer for name, layer in module.named_modules() if isinstance(layer, BatchNorm)}
    buffers = {name.rpartition(".")[0] for name in verdict.failures("buffer")}
    step_differs = verdict.failures("loss") or verdict.failures("gradient")
    # A layer with running statistics shows in them whether it has seen the whole batch.
    untracked = any(not layer.track_running_stats for layer in norms.values())
    norms_differ = buffers & norms.keys() or (step_differs and untracked)
    causes = [BATCH_NORM] if norms_differ and not follower.record.strategy.placed.layout.sync_batch_norm else []
    if step_differs:
        for layer in norms.values():  # So that they hide no second cause.
            layer.forward = lambda input: input  # type: ignore[method-assign]
        if module.automatic_optimization:
            causes += _causes_in_step(module, follower.training_batches, tolerance) or []
        elif follower.step_draws:
            causes.append(RANDOM)
    if not causes and (buffers or (verdict.failures("weight") and not step_differs)):
        causes = [STATE]
    if not (causes or step_differs) and (names := verdict.failures("logged")):
        causes = [LOGGED.format(listing(names, 3))]
    if not causes and step_differs:
        resized = follower.record.has_resized_shares and _why_other_samples(plain, loaders) == COLLATED
        causes = [COLLATED if resized else DIVIDED]
    return causes or [UNKNOWN]


def _why_other_samples(plain: Trainer, loaders: list[Any]) -> str:
    owners = [owner for owner in (plain.lightning_module, plain.datamodule) if owner]  # type: ignore[attr-defined]
    has_hooks = any(is_overridden(name, owner) for owner in owners for name in TRANSFER_HOOKS)
    # A stream's batches are collated whole, and cut afterwards.
    collates = any(is_indexed(loader) and loader.collate_fn is not default_collate for loader in loaders)
    return COLLATED if (has_hooks or collates) and not any(map(checks.may_differ_by_rank, loaders)) else OTHER_SAMPLES


class _WatchedLosses(NoDropout):
    """Notes a cross-entropy with ignored targets or class weights, which the strategies weigh correctly."""

    has_weighted_targets = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in (F.cross_entropy, F.nll_loss):
            given = inspect.signature(function).bind(*args, **kwargs or {}).arguments
            ignores = bool((given["target"] == given.get("ignore_index", -100)).any())
            if given.get("reduction", "mean") == "mean" and (ignores or given.get("weight") is not None):
                self.has_weighted_targets = True
        return super().__torch_function__(function, types, args, kwargs)


def _causes_in_step(module: LightningModule, batches: Iterable[Any], tolerance: float) -> list[str] | None:
    """What keeps the module's loss from being a mean over samples. None if no batch could be tried."""
    module.log = lambda *args, **kwargs: None  # type: ignore[method-assign]
    found = None
    for batch in batches if module.automatic_optimization else ():  # Any other step would update the weights.
        # Not every step runs outside the loop, or on half a batch. The verdict stands without it.
        with suppress(Exception):
            if (rows := count_rows(batch) or 0) > 1 and (found := _probe(module, batch, rows, tolerance)):
                break
    return found


def _probe(module: LightningModule, batch: Any, rows: int, tolerance: float) -> list[str]:
    batch = module.transfer_batch_to_device(batch, module.device, 0)
    halves = [take_rows(batch, Share.of(rows, part, 2)) for part in range(2)]
    random_state = get_random_state()
    with _WatchedLosses() as losses:
        whole, again = (_gradient(module, batch) for _ in range(2))

        def is_whole(candidate: Tensor) -> bool:
            return bool((candidate - whole).norm() <= tolerance * whole.norm())

        if not is_whole(again):
            return [RANDOM if has_drawn_since(random_state) else UNREPEATABLE]
        first, second = (_gradient(module, half) for half in halves)

    weigh = getattr(module, "batch_weight", count_rows)
    first_weight, second_weight = (float(weigh(half) or 0) for half in halves)
    share = first_weight / (first_weight + second_weight or 1)
    if is_whole(share * first + (1 - share) * second):
        return []
    if is_whole(first + second):
        return [SUMMED]
    # If samples only count unequally, the gradient is still some mixture of the halves' gradients.
    parts = torch.stack([first, second], dim=1).nan_to_num()
    mixture = torch.linalg.pinv(parts.T @ parts) @ (parts.T @ whole)
    if is_whole(parts @ mixture) and abs(float(mixture.sum()) - 1) > 10 * tolerance:
        return [NO_MEAN]
    if is_whole(parts @ mixture):
        return [] if losses.has_weighted_targets and not hasattr(module, "batch_weight") else [UNEVEN]
    return [COUPLED]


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
