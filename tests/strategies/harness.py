"""Runs many cases in one launch, since each process spends seconds on imports, and compares with plain PyTorch."""

import traceback

import lightning as L
import torch
import torch.distributed as dist

from lightning_app import UserError, launch


def trainer_for(strategy, devices, **options):
    if hasattr(strategy, "timeout"):
        strategy.timeout = 90  # A hang then fails its test, with the case's name.
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(**{"accelerator": "cpu", "strategy": strategy, "devices": devices, **quiet, **options})


def run_cases(cases, processes):
    """Call each of ``cases`` with the number of processes. Returns, by name, the list of every rank's result."""

    def run_all():
        import logging
        import warnings

        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        warnings.simplefilter("ignore")
        results = {}
        for name, case in cases.items():
            try:
                own = case(processes)
            except UserError as error:
                own = error
            except Exception as error:
                raise RuntimeError(f"in the case {name}:\n{traceback.format_exc()}") from error
            results[name] = [own] * processes
            if processes > 1:
                dist.all_gather_object(results[name], own)
        return results

    return launch(run_all, processes)


def plain_fit(module, batches, accumulate=1, clip_norm=None, clip_value=None):
    """The reference: an ordinary loop in one process. Returns the loss of each batch."""
    optimizer = module.configure_optimizers()
    losses = []
    for epoch in batches:
        for index, batch in enumerate(epoch):
            loss = module.loss(batch)
            (loss / accumulate).backward()
            losses.append(loss.item())
            if (index + 1) % accumulate == 0 or index + 1 == len(epoch):
                if clip_norm:
                    torch.nn.utils.clip_grad_norm_(module.parameters(), clip_norm)
                if clip_value:
                    torch.nn.utils.clip_grad_value_(module.parameters(), clip_value)
                optimizer.step()
                optimizer.zero_grad()
    return losses


def succeeded(ranks):
    for result in ranks:
        if isinstance(result, Exception):
            raise result
    return ranks


def assert_same_weights(actual, expected, tolerance=1e-5):
    assert list(actual) == list(expected)
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)
