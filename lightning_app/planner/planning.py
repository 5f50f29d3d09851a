"""Comparing a job's layouts, and finding what would help if none fits."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.strategies import StrategyRegistry

from lightning_app.errors import UserError
from lightning_app.parallel.batch.batch_norm import training_batch_norms
from lightning_app.parallel.layout import Layout
from lightning_app.parallel.pipeline.executors import needs_whole_statistics
from lightning_app.parallel.plan import CannotOverlap
from lightning_app.planner import candidates
from lightning_app.planner.candidates import ON_SHARES, Candidate
from lightning_app.planner.comparison import MARGIN, Comparison, Row
from lightning_app.planner.dry_run import Build, dry_run
from lightning_app.planner.estimates import Load, estimate
from lightning_app.planner.hardware import Hardware, format_bytes, parse_memory
from lightning_app.planner.job import Job, Variant
from lightning_app.strategies import PipelineStrategy, checks
from lightning_app.strategies.hooks import IN_BATCH, has_users_hook
from lightning_app.strategies.placing import why_no_schedule

_LOWER_PRECISIONS = {"64-true": ("32-true", "bf16-mixed", "bf16-true"), "32-true": ("bf16-mixed", "bf16-true")}
_LOWER_PRECISIONS |= dict.fromkeys(("bf16-mixed", "16-mixed"), ("bf16-true",))
_MOST_RANKS = 4096


def plan(build: Build, devices: int, memory: str | int, **trainer_options: Any) -> Comparison:
    """Compare the layouts of a job on devices that need not be here. No weights are allocated and no ranks started.

    Args:
        build: Returns a fresh module and its data: a data module, a training loader, or None if it has its own.
        devices: How many devices each machine has.
        memory: The memory of one device, such as ``"80GB"``, or its bytes.
        trainer_options: Arguments of the job's Trainer, such as ``num_nodes``, ``precision``, ``callbacks`` and
            ``accumulate_grad_batches``. The plan is for GPUs, unless ``accelerator`` is ``"cpu"``. Of a ``strategy``,
            the options that shape no layout are kept, such as ``whole_batch``.
    """
    machines, batches = trainer_options.get("num_nodes", 1), trainer_options.get("accumulate_grad_batches", 1)
    for option, count in (
        ("--devices", devices),
        ("--trainer.num_nodes", machines),
        ("--trainer.accumulate_grad_batches", batches),
    ):
        if type(count) is not int or count < 1:
            raise UserError(f"{option} must be a whole number of at least 1, not {count}.")
    for option, known in (("strategy", StrategyRegistry), ("accelerator", AcceleratorRegistry)):
        if isinstance(name := trainer_options.get(option), str) and name not in ("auto", "gpu", "pipeline", *known):
            raise UserError(f"--trainer.{option} {name} is unknown. Leave it out, or give one that fit accepts.")
    hardware = Hardware(devices, machines, parse_memory(memory), trainer_options.get("accelerator") == "cpu")
    given = trainer_options.get("strategy")
    comparison, precision = dry_run(build, hardware, trainer_options, lambda job: (_compare(job, given), job.precision))
    for lower in _LOWER_PRECISIONS.get(precision, ()) if comparison.recommended is None else ():
        with suppress(Exception):  # Not every model runs in every precision.
            if row := dry_run(build, hardware, trainer_options | {"precision": lower}, partial(_fitting, given=given)):
                comparison.remedies.append(f"A lower precision: --trainer.precision {lower} ({row.name})")
                break
    return comparison


def _compare(job: Job, given: Any) -> Comparison:
    hardware, load = job.hardware, Load(job.batch.rows, job.accumulation)
    split = _with_split_layers(job, given, load)
    if load.rows < hardware.ranks and not split:
        raise UserError(
            f"The batch has {load.rows} sample{'s' * (load.rows > 1)}, fewer than the {hardware.ranks} replicas that "
            f"would divide it. A loader's batch size is the global one: raise it to at least {hardware.ranks}, or plan "
            "for fewer devices."
        )
    timed: list[tuple[float, Row]] = []
    omitted: dict[str, list[str]] = {}
    unsplit = [*candidates.data_parallel(hardware, given), *candidates.pipelines(hardware, given)]
    if load.rows < hardware.ranks:
        omitted["The batch has fewer samples than there are devices."] = ["all layouts without tensor parallelism"]
    waiting = [*(unsplit if load.rows >= hardware.ranks else []), *split]
    # 1F1B keeps fewer activations. It is listed where it is the job's own choice, or where GPipe's order does not fit.
    for candidate in waiting:
        # While nothing fits, any layout may be the smallest, which the remedies name.
        is_hopeless = _least_memory(job, candidate) > hardware.memory and any(row.fits for _, row in timed)
        if is_hopeless and candidate.kind is PipelineStrategy:
            omitted.setdefault("Weights, gradients and optimizer alone would not fit.", []).append(candidate.name)
            continue
        try:
            timed.append(_row(job, candidate, hardware, load))
        except UserError as error:
            reason = (
                f"plan cannot follow the step through stages, because {error}."
                if isinstance(error, CannotOverlap)
                else str(error)
            )
            omitted.setdefault(reason, []).append(candidate.name)
            continue
        if not (timed[-1][1].fits or is_hopeless or candidate.options["activation_checkpointing"]):
            waiting += [candidate.recomputing()] * (candidate.recomputing() not in waiting)
            waiting += [candidate.on_shares()] if candidate.kind is PipelineStrategy and candidate.whole_batch else []
    if not timed:
        raise UserError(next(iter(omitted)))
    rows = [row for _, row in sorted(timed, key=lambda pair: pair[0])]
    comparison = Comparison(hardware, _describe(job), _describe_batch(job), rows, list(job.uncounted))
    comparison.notes = [f"Left out: {'; '.join(names)}. {reason}" for reason, names in omitted.items()]
    comparison.notes += [*_assumptions(job, rows), *job.notes]
    if comparison.recommended is None:
        comparison.remedies = list(_remedies(job, given, comparison))
    return comparison


def _least_memory(job: Job, candidate: Candidate) -> float:
    """What lasts from step to step, if it were divided evenly. A sharded stage's gradients are whole during a step."""
    layout = candidate.kind(**candidate.options).choose_layout().on(job.hardware.ranks)
    if layout.sharding and layout.sharding.cpu_offload:
        return 0
    shards, weights = (layout.sharding.size or layout.replicas) if layout.sharding else 1, job.weights.values()
    whole = 1 if layout.pipeline and not layout.reshards else shards
    total = sum((weight.size + weight.state) / shards + weight.trains * weight.size / whole for weight in weights)
    return total * layout.replicas / layout.processes


def _with_split_layers(job: Job, given: Any, load: Load) -> list[Candidate]:
    """With the largest degree that suits the model, the machine and the batch."""
    hardware = job.hardware
    for degree in (n for n in range(hardware.devices, 1, -1) if hardware.devices % n == 0):
        if job.batch.is_per_rank or load.rows < (replicas := hardware.ranks // degree):
            break
        with suppress(UserError):
            job.recording(Variant(-(-load.rows // replicas), tensor=degree, is_alone=replicas == 1))
            return candidates.tensor_parallel(hardware, given, degree)
    return []


def _assumptions(job: Job, rows: list[Row]) -> Iterator[str]:
    if job.hardware.ranks > 1 and job.whole_batch:
        yield (
            "Assumed: the networks' calls can be divided by samples, and the loss leaves large outputs divided. A run "
            "prints a notice where either fails."
        )
        if any(row.needs_shares for row in rows):
            yield (
                f"A row with {ON_SHARES} is right only for a loss that is a mean over samples. Check that with verify "
                "--trainer.strategy.whole_batch false."
            )
    hooks = [name for name in IN_BATCH if "validation" not in name and "test" not in name]
    if any(row.idle is not None for row in rows) and has_users_hook(job.trainer, hooks):
        yield "Not counted: the weights of other stages that your batch hooks use under a pipeline."


def _row(job: Job, candidate: Candidate, hardware: Hardware, load: Load) -> tuple[float, Row]:
    """With its estimated time. Raises ``UserError`` if ``fit`` would refuse it, or could not overlap its stages."""
    layout = candidate.kind(**candidate.options).choose_layout().on(hardware.ranks)
    layout = replace(layout, bf16_mixed=job.precision == "bf16-mixed")
    checks.check_module(job.module, layout)
    checks.check_optimizers(job.trainer.optimizers, layout)
    if layout.pipeline:
        _require_overlap(job, layout)
    try:
        cost = estimate(job, layout, load)
    except UserError:
        raise
    except Exception as error:  # The same step has run with neither recomputation nor microbatches.
        if not (layout.pipeline or layout.recompute):
            raise
        raise UserError(f"The step raised {error!r:.200} in that layout.") from error
    options = candidate.options | ({"split_at": list(cost.cuts)} if cost.cuts else {})
    fits = cost.memory.total <= (1 - MARGIN) * hardware.memory
    return cost.seconds, Row(
        candidate.name,
        candidate.kind,
        options,
        cost.memory,
        cost.host,
        cost.sent,
        cost.idle,
        fits,
        job.whole_batch and not layout.whole_batch,
    )


def _require_overlap(job: Job, layout: Layout) -> None:
    """A pipeline in lock step is slower than fsdp, and no smaller. The replay needs one pass through the stages."""
    if job.precision == "16-mixed":
        raise UserError("Pipelines refuse 16-mixed. With bf16-mixed they would be compared too.")
    if reason := why_no_schedule(job.module):
        raise CannotOverlap(reason)
    norms = training_batch_norms(job.module)
    refusals = {
        "BatchNorm is to see the whole batch": needs_whole_statistics(norms, job.syncs_batch_norm),
        "the step communicates with other ranks": job.communicates and not layout.whole_batch,
        "the loader has its own DistributedSampler": job.batch.is_per_rank,
        "the batch cannot be cut into microbatches": not job.batch.can_be_cut,
    }
    if reason := next((reason for reason, holds in refusals.items() if holds), None):
        raise CannotOverlap(reason)


def _fitting(job: Job, given: Any, hardware: Hardware | None = None, load: Load | None = None) -> Row | None:
    """A layout of ddp or fsdp that fits, with other devices or another batch."""
    hardware, load = hardware or job.hardware, load or Load(job.batch.rows, job.accumulation)
    timed = []
    for candidate in candidates.data_parallel(hardware, given):
        with suppress(UserError):
            timed.append(_row(job, candidate, hardware, load))
    return next((row for _, row in sorted(timed, key=lambda pair: pair[0]) if row.fits), None)


def _remedies(job: Job, given: Any, comparison: Comparison) -> Iterator[str]:
    hardware, rows, batches = job.hardware, job.batch.rows, job.accumulation
    more = hardware
    while more.ranks < _MOST_RANKS:
        doubled = (
            {"machines": 2 * more.machines} if more.machines > 1 or more.devices > 4 else {"devices": 2 * more.devices}
        )
        more = replace(more, **doubled)  # type: ignore[arg-type]
        needed = rows * more.ranks // hardware.ranks if job.batch.is_per_rank else max(rows, more.ranks)
        if row := _fitting(job, given, more, Load(needed, batches)):
            options = f"--devices {more.devices}" + f" --trainer.num_nodes {more.machines}" * (more.machines > 1)
            larger = f", and a batch of {needed}" * (needed > rows and not job.batch.is_per_rank)
            yield f"More devices: {options}{larger} ({row.name})"
            break
    for parts in (count for count in range(2, rows // hardware.ranks + 1) if rows % count == 0):
        if job.module.automatic_optimization and (
            row := _fitting(job, given, load=Load(rows // parts, batches * parts))
        ):
            size = rows // parts // (hardware.ranks if job.batch.is_per_rank else 1)
            accumulation = f"--trainer.accumulate_grad_batches {batches * parts}"
            yield f"A smaller batch: a batch size of {size}, with {accumulation} ({row.name})"
            break
    least = min(comparison.rows, key=lambda row: row.memory.total)
    yield f"Larger devices: {format_bytes(1.005 * least.memory.total / (1 - MARGIN))} each ({least.name})"


def _describe(job: Job) -> str:
    parameters = list(job.module.parameters())
    total, trained = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    optimizers = " and ".join(dict.fromkeys(type(optimizer).__name__ for optimizer in job.trainer.optimizers))
    count = "all" if trained == total else f"{trained:,}"
    return f"{total:,} parameters, {count} trained by {optimizers}, in {job.precision}"


def _describe_batch(job: Job) -> str:
    return job.batch.describe() + f". {job.accumulation} batches make one step" * (job.accumulation > 1)
