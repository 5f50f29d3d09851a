"""Modules and data that a layout cannot serve."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import LBFGS, Optimizer, SparseAdam

from lightning_app.console import SayOnce, say
from lightning_app.errors import UserError
from lightning_app.parallel.layout import Layout
from lightning_app.parallel.sharding.shard_access import NO_ACCUMULATION_HOOKS
from lightning_app.parallel.torch_internals import has_accumulation_hooks
from lightning_app.processes.machine import host_memory
from lightning_app.strategies import internals

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_DATA = {"train": "training", "val": "validation", "validate": "validation", "test": "test", "predict": "prediction"}


def check_module(module: LightningModule, layout: Layout) -> None:
    """Refuse what cannot work, before any time is spent."""
    if not layout.whole_batch and layout.processes > 1 and getattr(module, "needs_whole_batch", False):
        raise UserError(
            "This model's loss has a term that compares samples, such as the balancing of experts, so it is no mean "
            "over a part of the batch. Leave whole_batch at its default."
        )
    name, splits_model = layout.name, layout.splits_model
    for step in _STEPS:
        if is_param_in_hook_signature(getattr(module, step), "dataloader_iter", explicit=True):
            raise UserError(f"{name} divides each batch, so {step} must take a batch, not dataloader_iter.")
    if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
        raise UserError(f"The module shards its own weights, and {name} has to place them. Remove that code.")
    if layout.has_dtensors and any(map(has_accumulation_hooks, module.parameters())):
        raise UserError(NO_ACCUMULATION_HOOKS)
    several = splits_model or module.trainer.world_size > 1
    if several and any(map(nn.parameter.is_lazy, module.parameters())):
        raise UserError(
            f"{name} needs initialised weights, and some are lazy. Give all their sizes, or call the model once "
            "before the run."
        )
    if key := next((key for key, t in (*module.named_parameters(), *module.named_buffers()) if t.is_meta), None):
        raise UserError(
            f"{name} needs initialised weights, and {key} is on the meta device. Fill the model from ckpt_path or with "
            "lightning_app.checkpoints.load_pretrained. If no file has that tensor, build the model in "
            "`with trainer.init_module():` instead, which keeps a large one on disk."
        )
    if layout.pipeline and getattr(module.trainer.precision_plugin, "scaler", None):
        raise UserError(
            "16-mixed cannot work under a pipeline: each stage sees only its own gradients overflow, so the stages "
            "would choose different loss scales. Use --trainer.precision bf16-mixed, which needs no scaling, or fsdp."
        )


def check_size(module: nn.Module, layout: Layout, limit: float, say_once: SayOnce) -> bool:
    """Whether a model that is to be split is too large to gather again. ``limit`` is in gigabytes."""
    if not layout.splits_model or layout.processes == 1:
        return False
    size = sum(parameter.nbytes for parameter in module.parameters()) / 1e9
    if size > limit:
        say_once(
            f"Notice: the model has {size:.3g} GB, which exceeds the strategy's gather_limit of {limit:g} GB. So its "
            "checkpoints are folders, and it stays split after the run: use it through the Trainer, or inside "
            "`with trainer.strategy.whole_model():` on all ranks."
        )
    return size > limit


def check_host_memory(module: nn.Module, layout: Layout, local_ranks: int, trains: bool) -> None:
    """For a run on CPUs that cannot fit, whatever its batch and optimizer. The kernel would kill it without a word."""
    parameters = [parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]
    size = sum(p.nbytes * (2 if trains and p.requires_grad else 1) for p in parameters)
    needed, memory = size * local_ranks / (layout.pipeline_ranks * layout.shards * layout.tensor), host_memory()
    if needed > memory:
        raise UserError(
            f"The weights{' and gradients' * trains} of this machine's {local_ranks} ranks need {needed / 1e9:.3g} GB "
            f"under {layout.name}, and it has {memory / 1e9:.3g} GB of memory. Shard the model over all ranks with "
            "fsdp, freeze layers, lower the precision (bf16-true), or use more machines."
        )


def check_optimizers(optimizers: list[Optimizer], layout: Layout) -> None:
    if layout.processes > 1 and any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
        raise UserError("LBFGS needs the whole loss in one process. Use --trainer.devices 1, or Adam or SGD.")
    for optimizer in optimizers if layout.pipeline_ranks > 1 else ():
        if (
            hasattr(optimizer, "consolidate_state_dict")
            or not {"state", "param_groups"} <= optimizer.state_dict().keys()
        ):
            raise UserError(
                f"The state dict of {type(optimizer).__name__} does not list its state by parameter, so the stages of "
                "a pipeline cannot save it together. Use ddp or fsdp, or the optimizers that it wraps."
            )
    if layout.has_dtensors and any(isinstance(optimizer, SparseAdam) for optimizer in optimizers):
        raise UserError(
            "Sharded weights have no sparse gradients, which SparseAdam needs. Use Adam, or plain ddp or pipeline."
        )


def has_transfer_hooks(
    trainer: Trainer, names: tuple[str, ...] = ("transfer_batch_to_device", "on_after_batch_transfer")
) -> bool:
    owners = ((trainer.lightning_module, LightningModule), (trainer.datamodule, LightningDataModule))  # type: ignore[attr-defined]
    return any(
        name in vars(owner) or getattr(type(owner), name) is not getattr(base, name)
        for owner, base in owners
        if owner is not None
        for name in names
    )


def lengths_of(loader: Any) -> tuple[int | None, int | None]:
    """How many batches and samples a loader has, as far as it says."""
    return sized_len(loader), sized_len(getattr(loader, "dataset", None))


def may_differ_by_rank(loader: Any) -> bool:
    return getattr(getattr(loader, "dataset", loader), "differs_by_rank", False) is True


@contextmanager
def requiring_samples(trainer: Trainer, stage: str) -> Iterator[None]:
    """Around the building of a stage's loaders. Lightning would skip an empty stage and report success."""
    empty = f"The {_DATA[stage]} data set is empty. Check its path, and any filter or split that is applied to it."
    try:
        yield
    except ValueError as error:
        if "num_samples=0" in str(error):  # From a loader that is to shuffle nothing.
            raise UserError(empty) from error
        raise
    loaders = internals.training_loaders(trainer) if stage == "train" else internals.running_loaders(trainer)
    unfilled = [loader for loader in loaders if sized_len(loader) == 0]
    # An empty validation loader is a usual way to train without validation.
    if not unfilled or stage == "val" or (stage != "train" and len(unfilled) < len(loaders)):
        return
    if samples := lengths_of(unfilled[0])[1]:
        raise UserError(
            f"The {_DATA[stage]} loader makes no batch from its {samples} samples. Lower the batch size, or turn "
            "drop_last off."
        )
    raise UserError(empty)


def report_empty_epoch(trainer: Trainer) -> None:
    """For a loader of unknown length."""
    if trainer.should_stop:
        return
    if trainer.global_step == 0:
        raise UserError("The training data set gave no batch. Check its path, its filters and the batch size.")
    say(
        f"Notice: the training data set gave no batch in epoch {trainer.current_epoch + 1}. A generator can be read "
        "only once: return an iterable that starts again each time."
    )
