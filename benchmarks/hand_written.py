"""Steps with default options, beside hand-written loops in the same processes. Each has the median of all its steps.

The narrow Llama has 30 layers of width 128 and a batch of 8 × 8 tokens, so that the host's work decides, as it does on
a GPU. ResNet-18 takes 64 images of 64 × 64 pixels. Its BatchNorm sees the whole batch here, and one rank's by hand.
"""

import json
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks import harness

REPEATS = 2
CONTENDER = "benchmarks.contenders.side_by_side"
Cases = Mapping[str, tuple[dict[str, Any], float]]
"""By name, a case of the contender's and the largest ratio that is aimed at."""


def narrow(layout: str, **options: Any) -> dict[str, Any]:
    return {"model": "narrow", "layout": layout, "steps": 12, **options}


def run(options: Namespace) -> None:
    for ranks in sorted({1, options.devices}):
        targets = {"ddp": 1.15, "fsdp": 1.15} | ({"pipeline": 1.25} if ranks > 1 else {})
        cases = {
            f"Narrow Llama, {layout} on {ranks}, {precision}": (narrow(layout, precision=precision), target)
            for precision in ("32-true", "bf16-mixed")
            for layout, target in targets.items()
        }
        if ranks > 1:
            cases[f"ResNet-18, ddp on {ranks}"] = {"model": "resnet", "layout": "ddp", "steps": 6}, 1.15
            for layout in ("ddp", "fsdp"):
                cases[f"Narrow Llama compiled, {layout} on {ranks}"] = narrow(layout, compile=True), 1.05
            compiled = {"model": options.model, "layout": "fsdp", "steps": 3, "warm_up": 2, "compile": True}
            cases[f"SmolLM2 compiled, fsdp on {ranks}"] = compiled, 1.05
        side_by_side(cases, options, lambda *arguments, n=ranks: harness.torchrun(n, CONTENDER, *arguments))


def side_by_side(cases: Cases, options: Namespace, launch: Callable[..., harness.Command]) -> None:
    cases = {name: case for name, case in cases.items() if harness.is_selected(name, options)}
    if not cases:
        return
    given = json.dumps({name: case for name, (case, _) in cases.items()})
    seconds = harness.run_once([launch(options.accelerator, options.repeats, given)], {"OMP_NUM_THREADS": "1"})
    rows = []
    for name, (_, target) in cases.items():
        ours, theirs = seconds[f"{name}: ours"], seconds[f"{name}: theirs"]
        rows.append((name, f"{1000 * ours:.0f}", f"{1000 * theirs:.0f}", f"{ours / theirs:.2f}", target))
    harness.print_table(["", "This project, ms", "By hand, ms", "Ratio", "Target"], rows)
