"""The MLP of ``large`` in two stages on four processes: two whole replicas of each stage, or two shards of it."""

import json
from argparse import Namespace

from benchmarks import harness

REPEATS = 1
REPLICAS, SHARDS = "two replicas", "two shards"
_OPTIONS = {
    REPLICAS: {},
    SHARDS: {"shard_size": 2},
    "the same, gathered for each pass": {"shard_size": 2, "reshard_after_forward": True},
}


def run(options: Namespace) -> None:
    ours = ("benchmarks.contenders.large_ours", "pipeline", options.width, options.steps, options.accelerator, 4)
    contenders = {name: [harness.python(*ours, json.dumps({"stages": 2, **own}))] for name, own in _OPTIONS.items()}
    results = harness.compare(contenders, options, {"OMP_NUM_THREADS": "1"})
    harness.print_medians(results, {"Seconds a step": ("step_seconds", ".2f"), "Peak MB a rank": ("peak_mb", ".0f")})
    memory = harness.medians(results, "peak_mb")
    harness.print_targets(
        ("The shards' memory over the replicas'", harness.ratio(memory, SHARDS, REPLICAS), "at most", 1)
    )
