"""A 100-million-parameter MLP with Adam: time of the fastest step, and peak memory, with one thread a process.

Memory is the largest rank's, above its imports (on GPUs: what torch allocated there), over start-up and training. For
this project's strategies that includes writing a folder checkpoint.
"""

from argparse import Namespace, _ArgumentGroup

from benchmarks import harness

REPEATS = 1
SINGLE, HAND_FSDP, HAND_PIPELINE = "one process", "hand-written fully_shard", "hand-written 1F1B"
RECOMPUTED, ON_SHARES = '{"activation_checkpointing": true}', '{"whole_batch": false}'


def add_options(group: _ArgumentGroup) -> None:
    group.add_argument("--width", type=harness.positive, default=1024, help="and batch; also for cuts (default: 1024)")
    group.add_argument("--steps", type=harness.positive, default=3, help="timed after one of warm-up (default: 3)")


def run(options: Namespace) -> None:
    size = (options.width, options.steps, options.accelerator)
    ours, by_hand = "benchmarks.contenders.large_ours", "benchmarks.contenders.large_by_hand"
    contenders = {
        SINGLE: [harness.torchrun(1, by_hand, "single", *size)],
        "ddp": [harness.python(ours, "ddp", *size, options.devices)],
        "fsdp": [harness.python(ours, "fsdp", *size, options.devices)],
        HAND_FSDP: [harness.torchrun(options.devices, by_hand, "fsdp", *size)],
        "pipeline": [harness.python(ours, "pipeline", *size, options.devices)],
        "pipeline, recomputed": [harness.python(ours, "pipeline", *size, options.devices, RECOMPUTED)],
        "pipeline, 1F1B": [harness.python(ours, "pipeline", *size, options.devices, ON_SHARES)],
        HAND_PIPELINE: [harness.torchrun(options.devices, by_hand, "pipeline", *size)],
    }
    results = harness.compare(contenders, options, {"OMP_NUM_THREADS": "1"})
    print(f"12 blocks of {options.width} to {4 * options.width} to {options.width}, batch {options.width}.\n")
    harness.print_medians(results, {"Seconds a step": ("step_seconds", ".2f"), "Peak MB a rank": ("peak_mb", ".0f")})
    seconds, memory = harness.medians(results, "step_seconds"), harness.medians(results, "peak_mb")
    harness.print_targets(
        ("fsdp's memory over ddp's", harness.ratio(memory, "fsdp", "ddp"), "at most", 0.6),
        ("fsdp's step over the hand-written one", harness.ratio(seconds, "fsdp", HAND_FSDP), "at most", 1.1),
        ("pipeline's memory over ddp's", harness.ratio(memory, "pipeline", "ddp"), "at most", 0.6),
        (
            "pipeline's step over the hand-written one",
            harness.ratio(seconds, "pipeline", HAND_PIPELINE),
            "at most",
            1.1,
        ),
        ("pipeline's throughput over one process's", harness.ratio(seconds, SINGLE, "pipeline"), "at least", 1.5),
    )
