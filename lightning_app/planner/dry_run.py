"""Starting a job in a stock Trainer with fake weights, and taking over at its first step."""

import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.nn import functional as F

from lightning_app.errors import UserError
from lightning_app.parallel.batch.seeds import remember_random_state
from lightning_app.parallel.group import without_other_ranks
from lightning_app.parallel.layout import Layout
from lightning_app.parallel.operations import without_dropout
from lightning_app.parallel.patches import Patches
from lightning_app.planner.fake import FakeMode
from lightning_app.planner.hardware import Hardware
from lightning_app.planner.job import FLOAT16_MIXED, Job, wants_whole_batch
from lightning_app.planner.side_effects import EarlyCalls, refuse_saving
from lightning_app.planner.weightless import fill_meta_tensors, own_copy, without_weights
from lightning_app.processes.scratch import temporary_folder
from lightning_app.strategies import checks, internals
from lightning_app.verification.rehearsal import MemoryLogger, common_options, fresh_copies, training_callbacks
from lightning_app.verification.sandbox import let_data_be_prepared, sandboxed

Build = Callable[[], tuple[LightningModule, Any]]
Result = TypeVar("Result")


class _Done(BaseException):
    """Leaves the Trainer before any hook for the end of training could save fake weights."""


class _OneDevice(SingleDeviceStrategy):
    """The first of ``ranks`` replicas."""

    def __init__(self, ranks: int) -> None:
        super().__init__("cpu")
        self.world_size = ranks

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return (
            tensor
            if self.world_size == 1
            else torch.stack([tensor if sync_grads else tensor.detach()] * self.world_size)
        )

    @contextmanager
    def whole_model(self, device: Any = None) -> Iterator[None]:
        yield


def dry_run(build: Build, hardware: Hardware, options: Mapping[str, Any], use: Callable[[Job], Result]) -> Result:
    """Run the job's set-up and its hooks up to the first step, and return what ``use`` makes of it there."""
    fake, results, on_sigterm = FakeMode(), list[Result](), signal.getsignal(signal.SIGTERM)

    def take_over(step: Callable[[Any, int], Any]) -> None:
        if threading.current_thread() is threading.main_thread():  # Lightning's handler waits for the step to end.
            signal.signal(signal.SIGTERM, on_sigterm or signal.SIG_DFL)
        early_calls.stop()
        job = Job(trainer, step, fake, hardware, options)
        job.notes += early_calls.notes
        results.append(use(job))
        trainer.callbacks = []  # type: ignore[attr-defined]
        raise _Done

    def set_up(run: Callable[[Trainer], None], trainer: Trainer) -> None:
        fill_meta_tensors(module, fake)
        checks.check_module(module, Layout().on(hardware.ranks))
        run(trainer)

    with ExitStack() as stack:
        box = stack.enter_context(sandboxed())
        folder, patches = str(stack.enter_context(temporary_folder())), stack.enter_context(Patches())
        stack.callback(remember_random_state())
        stack.enter_context(without_other_ranks())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "GPU available but not used|.*does not have many workers|.*LeafSpec")
        trainer = _trainer(options, folder, 1 if wants_whole_batch(options) else hardware.ranks)
        stack.enter_context(_explaining_errors())
        refuse_saving(fake, patches)
        stack.enter_context(without_weights(fake))
        if not hardware.is_cpu:
            stack.enter_context(_kernels_of_a_gpu())
        module, data = build()
        module = own_copy(module, fake)
        let_data_be_prepared(box, (module, data), patches)
        early_calls = EarlyCalls(fake, module, data, patches)
        patches.wrap(module, "configure_callbacks", lambda configure: training_callbacks(configure()))
        patches.wrap(trainer.strategy, "setup", set_up)
        patches.wrap(trainer.fit_loop, "setup_data", partial(_requiring_samples, trainer))
        internals.replace_training_step(trainer, patches, take_over)
        try:
            trainer.fit(module, data)
        except _Done:
            return results[0]
    raise UserError("The job ran no training step, so there is nothing to plan. Check its data and length.")


def _trainer(options: Mapping[str, Any], folder: str, ranks: int) -> Trainer:
    """Accumulation is added when a step is replayed. A CPU has no 16-mixed, whose tensors are as large as bf16's."""
    precision = options.get("precision")
    common: dict[str, Any] = common_options(options, 10**9) | {"accumulate_grad_batches": 1, "limit_val_batches": 0}
    try:
        return Trainer(
            **common,
            strategy=_OneDevice(ranks),
            accelerator="cpu",
            devices=1,
            precision="bf16-mixed" if str(precision) in FLOAT16_MIXED else precision,
            plugins=options.get("plugins"),
            logger=MemoryLogger(folder),
            default_root_dir=folder,
            callbacks=fresh_copies(training_callbacks(options.get("callbacks"))),
        )
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(f"The trainer refused its settings: {error}") from error


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, UserError):
            error.add_note(
                "plan ran this code on the CPU, with weights that have shapes but no values. If it works under fit, it "
                "may need the weights' values or name a device. Use self.device in place of a device's name."
            )
        raise


def _requiring_samples(trainer: Trainer, build_loaders: Callable[[], None]) -> None:
    with checks.requiring_samples(trainer, "train"):
        build_loaders()


@contextmanager
def _kernels_of_a_gpu() -> Iterator[None]:
    """On a GPU, dropout keeps one byte for each element, and attention with dropout keeps no matrix of scores."""
    attention, dropout = F.scaled_dot_product_attention, F.dropout

    def fused_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        is_fused = training and not inplace and 0 < p < 1
        return torch.native_dropout(input, p, True)[0] if is_fused else dropout(input, p, training, inplace)

    F.scaled_dot_product_attention, F.dropout = without_dropout(attention), fused_dropout
    try:
        yield
    finally:
        F.scaled_dot_product_attention, F.dropout = attention, dropout
