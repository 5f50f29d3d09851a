"""What ``whole_batch`` costs under ddp, for one epoch of LeNet-5 on MNIST and for a step of ResNet-18."""

import json
from argparse import Namespace

from benchmarks import harness
from benchmarks.mnist_files import unpacked_mnist

REPEATS = 1
_RESNETS = {"default": {}, "sync_batchnorm": {"sync_batchnorm": True}, "whole_batch": {"whole_batch": True}}


def run(options: Namespace) -> None:
    with unpacked_mnist(options.data_dir, options.images) as data_dir:
        job = ("fit", "--config", harness.ROOT / "configs" / "mnist_reference.yaml", "--data.data_dir", data_dir)
        job += ("--trainer.max_epochs", 1, "--trainer.callbacks+=benchmarks.contenders.probe.CheckClock")
        contenders = {
            f"LeNet-5, {name}": [
                harness.lightning_app(
                    options, *job, "--trainer.strategy", "ddp", "--trainer.strategy.whole_batch", is_whole
                )
            ]
            for name, is_whole in (("default", "false"), ("whole_batch", "true"))
        }
        results = harness.compare(contenders, options)
    harness.print_medians(results, {"Training, s": ("train_seconds", ".1f"), "Check, s": ("check_seconds", ".2f")})
    script = ("benchmarks.contenders.resnet", options.steps, options.accelerator, options.devices)
    contenders = {f"ResNet-18, {name}": [harness.python(*script, json.dumps(own))] for name, own in _RESNETS.items()}
    results = harness.compare(contenders, options)
    harness.print_medians(results, {"Seconds a step": ("step_seconds", ".2f"), "Peak MB a rank": ("peak_mb", ".0f")})
