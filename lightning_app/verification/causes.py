"""Why a layout differs from one process, and what mends it: from what differs, and from trials on half a batch."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import default_collate

from lightning_app.console import listing
from lightning_app.parallel.batches.loading import is_indexed, own_sampler
from lightning_app.parallel.batches.seeds import get_random_state, has_drawn_since
from lightning_app.parallel.batches.shares import Share, count_rows, take_rows
from lightning_app.parallel.execution.executor import returned_loss
from lightning_app.parallel.torch_internals import BatchNorm
from lightning_app.strategies import checks, internals
from lightning_app.verification.comparing import Verdict
from lightning_app.verification.dropout import NoDropout
from lightning_app.verification.recording import TRANSFER_HOOKS, Follower

_WHOLE = "--trainer.strategy.whole_batch true"
BATCH_NORM = (
    "BatchNorm takes its statistics from each rank's or microbatch's own samples. Set --trainer.sync_batchnorm true, "
    f"or {_WHOLE}."
)
OWN_SAMPLER = (
    "the loader has its own DistributedSampler, so its batch size is per rank and the global batch grows with the "
    "number of processes. Remove the sampler."
)
OTHER_SAMPLES = (
    "the ranks together load other samples than one process does. The strategy divides each batch itself, so remove "
    "any split by rank from the data set, the sampler or the stream, and let their random draws follow the seed."
)
COLLATED = (
    "a collate function or a batch transfer hook drops, mixes or augments samples, and it sees only each rank's "
    f"share. Set {_WHOLE}."
)
RANDOM = (
    f"the step draws random numbers besides dropout's, and each replica draws its own. Set {_WHOLE}. Draws inside a "
    "network differ even then, so turn those off to verify."
)
SUMMED = f"the loss is summed over the samples, and the layout averages its shares. Use the mean, or set {_WHOLE}."
UNEVEN = (
    "the loss is masked or weighted, so samples count unequally. Give the module a method batch_weight(batch) that "
    f"returns what the loss divides by, or set {_WHOLE}."
)
NO_MEAN = f"the loss is not a mean over samples, but a function of one, such as its root. Set {_WHOLE}."
COUPLED = (
    "the loss couples samples, as a contrastive loss, mixup or a statistic of the batch does, and each share sees only "
    f"its own. Set {_WHOLE}."
)
STATE = f"a step or hook changes weights, buffers or other state from the samples that it sees. Set {_WHOLE}."
LOGGED = (
    f"what is logged as {{}} depends on how the batch is divided, or is computed from one rank's samples. Set {_WHOLE}."
)
UNREPEATABLE = (
    "the step gives another result when it is run again, so it keeps state or draws random numbers from a generator "
    f"of its own. Set {_WHOLE}, and seed any such generator."
)
DIVIDED = (
    f"the step gives another loss or gradient on the shares of a batch than on the whole of it. Set {_WHOLE}. If it "
    "still differs, look for code that reads the rank or the world size."
)
UNKNOWN = (
    f"none was found. If the step's result depends on how the batch is divided, {_WHOLE} mends it. Otherwise look for "
    "code that reads the rank or the world size."
)
DESPITE_WHOLE_BATCH = (
    "the step sees the whole batch already. Look for a network that couples samples or draws random numbers besides "
    "dropout's, and for code that reads the rank or the world size."
)


def find_causes(verdict: Verdict, plain: Trainer, follower: Follower) -> list[str]:
    """The causes of a failed ``verdict``. ``plain`` has run its module in one process, and is not used again."""
    validation = plain.val_dataloaders
    validation = list(validation.values()) if isinstance(validation, dict) else validation
    loaders = [*internals.training_loaders(plain), *(validation if isinstance(validation, list) else [validation])]
    loaders = [getattr(loader, "loader", loader) for loader in loaders if loader is not None]
    whole_batch, layout = follower.record.whole_batch, follower.record.strategy.trainer
    other_samples = follower.has_other_samples or verdict.failures("data")
    if other_samples and any(own_sampler(loader) for loader in (*loaders, *internals.training_loaders(layout))):
        return [OWN_SAMPLER]
    if other_samples:
        return [OTHER_SAMPLES if whole_batch or verdict.failures("data") else _why_other_samples(plain, loaders)]
    if whole_batch:
        return [DESPITE_WHOLE_BATCH]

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
            causes += _causes_in_step(module, follower.training_batches, tolerance)
        elif follower.step_draws:  # A step that updates the weights itself cannot be probed.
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


def _causes_in_step(module: LightningModule, batches: Iterable[Any], tolerance: float) -> list[str]:
    """What keeps the module's loss from being a mean over samples."""
    module.log = lambda *args, **kwargs: None  # type: ignore[method-assign]
    for batch in batches:
        try:
            if found := _probe(module, batch, tolerance):
                return found
        except Exception:  # Not every step runs outside the loop, or on half a batch. The verdict stands without it.
            continue
    return []


def _probe(module: LightningModule, batch: Any, tolerance: float) -> list[str]:
    rows = count_rows(batch) or 0
    if rows < 2:
        return []
    batch = module.transfer_batch_to_device(batch, module.device, 0)
    halves = [take_rows(batch, Share.of(rows, part, 2)) for part in range(2)]
    random_state = get_random_state()
    with _WatchedLosses() as losses:
        whole, again = (_gradient(module, batch) for _ in range(2))

        def is_whole(candidate: Tensor) -> bool:
            return bool((candidate - whole).norm() <= tolerance * whole.norm())

        if not is_whole(again):
            drew_on_gpu = random_state[-1] is not None and not random_state[-1].equal(get_random_state()[-1])
            return [RANDOM if has_drawn_since(random_state) or drew_on_gpu else UNREPEATABLE]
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
