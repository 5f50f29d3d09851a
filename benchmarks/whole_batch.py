"""What BatchNorm over the whole batch costs under ddp, in a step of ResNet-18."""

import json
from argparse import Namespace

from benchmarks import harness

REPEATS = 1
_OPTIONS = {"default": {}, "whole_batch false": {"whole_batch": False}}


def run(options: Namespace) -> None:
    script = ("benchmarks.contenders.resnet", options.steps, options.accelerator, options.devices)
    results = harness.compare(
        {name: [harness.python(*script, json.dumps(own))] for name, own in _OPTIONS.items()}, options
    )
    harness.print_medians(results, {"Seconds a step": ("step_seconds", ".2f"), "Peak MB a rank": ("peak_mb", ".0f")})
