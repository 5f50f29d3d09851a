import pytest
import torch

from lightning_app.cli.devices import choose_devices


@pytest.mark.parametrize(
    ("gpus", "devices", "chosen", "notice"),
    [
        (0, "auto", ("cpu", 1), "no CUDA GPUs"),
        (1, 2, ("cpu", 2), "1 CUDA GPU, not 2"),
        (2, 2, ("cuda", 2), None),
        (4, "auto", ("cuda", "auto"), None),
        (2, [1, 3], ("cpu", 2), "2 CUDA GPUs, not 4"),
    ],
)
def test_auto_takes_gpus_if_there_are_enough(monkeypatch, gpus, devices, chosen, notice):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    options, notices = choose_devices({"accelerator": "auto", "devices": devices, "num_nodes": 1})
    assert (options["accelerator"], options["devices"]) == chosen
    assert [notice in text for text in notices] == ([True] if notice else [])


def test_torchrun_decides_the_number_of_processes(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "3", "WORLD_SIZE": "6"}.items():
        monkeypatch.setenv(name, value)
    options, notices = choose_devices({"accelerator": "cpu", "devices": 2, "num_nodes": 1})
    assert (options["devices"], options["num_nodes"], len(notices)) == (3, 2, 1)
