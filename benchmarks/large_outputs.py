"""Losses of the user's own over large outputs, beside a stock Trainer on one process with one thread.

Memory is how far the fullest rank's anonymous pages rise during training, its first step included. Time is that of the
fastest step. How far the weights have moved shows whether the result is the same.
"""

from argparse import Namespace

from benchmarks import harness

REPEATS = 1
_ONE = ("one process", 1, 16)
# A layout, its processes, and the samples in a batch.
_JOBS = {
    "Llama": (_ONE, ("ddp", 4, 16), ("fsdp", 4, 16), ("pipeline", 4, 16), ("ddp", 2, 4), ("ddp", 8, 16)),
    **dict.fromkeys(("Preference", "Dice", "GraphJob"), (_ONE, ("ddp", 4, 16), ("pipeline", 4, 16))),
    **dict.fromkeys(("T5", "RetinaNet"), (_ONE, ("ddp", 4, 16))),
    **dict.fromkeys(("Contrastive", "DeepLlama"), (_ONE, ("pipeline", 2, 16))),
}


def run(options: Namespace) -> None:
    contenders = {
        _name(job, *setup): [harness.python("benchmarks.contenders.large_outputs", job, *setup)]
        for job, setups in _JOBS.items()
        for setup in setups
    }
    results = harness.compare(contenders, options)
    columns = {"Peak MB": ("peak_mb", ".0f"), "Seconds a step": ("step_seconds", ".2f"), "Moved": ("moved", ".6g")}
    harness.print_medians(results, columns)
    peaks = harness.medians(results, "peak_mb")
    harness.print_targets(
        *(
            (
                f"{name}: a rank's memory over one process's",
                harness.ratio(peaks, name, _name(job, *_ONE)),
                "at most",
                0.5,
            )
            for job in ("Llama", "Preference", "T5", "Dice", "GraphJob")
            for name in (_name(job, layout, 4, 16) for layout in ("ddp", "fsdp", "pipeline"))
        )
    )


def _name(job: str, layout: str, processes: int, samples: int) -> str:
    return f"{job}, {layout}" + f" on {processes}" * (processes > 1) + f", {samples} samples"
