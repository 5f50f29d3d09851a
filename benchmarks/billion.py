"""A model of a billion parameters, mostly frozen, and one of a tenth of that: memory on four ranks.

Each run builds the model, trains, saves, resumes in a fresh module and trains on. A rank's private memory is its
anonymous pages above those of its imports. The machine's is that of all ranks together, and their scratch files.
"""

from argparse import Namespace, _ArgumentGroup

from benchmarks import harness

REPEATS = 1
RANKS = 4


def add_options(group: _ArgumentGroup) -> None:
    group.add_argument("--millions", type=harness.positive, default=1000, help="of parameters (default: 1000)")


def run(options: Namespace) -> None:
    contenders = {
        f"{layout}, {millions:g} million": [
            harness.python("benchmarks.contenders.mostly_frozen", layout, millions, RANKS)
        ]
        for layout in ("fsdp", "pipeline")
        for millions in (options.millions / 10, options.millions)
    }
    results = harness.compare(contenders, options, {"OMP_NUM_THREADS": "1"})
    columns = {"Model, MB": "model_mb", "Peak private MB a rank": "private_mb", "Peak MB, machine": "machine_mb"}
    harness.print_medians(results, {heading: (figure, ".0f") for heading, figure in columns.items()})
    size, private = harness.medians(results, "model_mb"), harness.medians(results, "private_mb")
    harness.print_targets(
        *((f"{name}: a rank over the model", private[name] / size[name], "at most", 0.5) for name in results)
    )
