"""The layouts that are worth comparing on some devices."""

from dataclasses import replace
from typing import Any, NamedTuple

from lightning_app.planner.hardware import Hardware
from lightning_app.strategies import DDPStrategy, FSDP2Strategy, GlobalBatchStrategy, PipelineStrategy

ON_SHARES = "whole_batch false"
_MOST_STAGES = 16
_FOR_ALL = ("sharded_checkpoints", "compile", "whole_batch", "timeout")
_UNITS = ("min_params", "layer_classes")


class Candidate(NamedTuple):
    """``options`` has every option that shapes the layout, so that none of the job's own can linger beneath it."""

    name: str
    kind: type[GlobalBatchStrategy]
    options: dict[str, Any]

    @property
    def whole_batch(self) -> bool:
        return self.options.get("whole_batch", True)

    def on_shares(self) -> "Candidate":
        """A pipeline in 1F1B's order."""
        return Candidate(f"{self.name}, {ON_SHARES}", self.kind, self.options | {"whole_batch": False})

    def recomputing(self) -> "Candidate":
        return Candidate(f"{self.name}, recompute", self.kind, self.options | {"activation_checkpointing": True})


def tensor_parallel(hardware: Hardware, given: Any, degree: int) -> list[Candidate]:
    """Within a machine. Across machines the model is sharded or cut."""
    ddp, fsdp, *_ = data_parallel(hardware, given)
    rest = replace(hardware, devices=hardware.devices // degree)
    staged = [one for one in pipelines(rest, given) if one.options["stages"] == hardware.machines][-1:]
    others = [ddp, *([fsdp] if rest.ranks > 1 else []), *staged]
    return [
        Candidate(f"{one.name}, tensor {degree}", one.kind, one.options | {"tensor_parallel": degree}) for one in others
    ]


def data_parallel(hardware: Hardware, given: Any) -> list[Candidate]:
    """``given`` is the job's own strategy, whose other options are kept."""
    ddp = Candidate("ddp", DDPStrategy, _kept(given, DDPStrategy) | {"activation_checkpointing": False})
    options = _kept(given, FSDP2Strategy, "gather_limit") | _sharding(given, None) | {"reshard_after_forward": True}
    fsdp = Candidate("fsdp", FSDP2Strategy, options)
    plain = [fsdp, Candidate("fsdp, offload", FSDP2Strategy, options | {"cpu_offload": True})]
    if hardware.machines > 1 and hardware.devices > 1:
        plain.append(Candidate("fsdp in each machine", FSDP2Strategy, options | {"shard_size": hardware.devices}))
    return [ddp, *(variant for candidate in plain for variant in (candidate, candidate.recomputing()))]


def pipelines(hardware: Hardware, given: Any) -> list[Candidate]:
    found = []
    for stages in (count for count in range(2, min(hardware.ranks, _MOST_STAGES) + 1) if hardware.ranks % count == 0):
        replicas, name = hardware.ranks // stages, f"pipeline, {stages} stages"
        options = _kept(given, PipelineStrategy, "gather_limit") | {"stages": stages, "split_at": None}
        options |= {"schedule": None, "microbatches": None, "reshard_after_forward": False}
        unsharded = options | _sharding(None, None)
        found.append(Candidate(name + f" × {replicas} replicas" * (replicas > 1), PipelineStrategy, unsharded))
        if replicas > 1:
            found.append(
                Candidate(f"{name} × {replicas} shards", PipelineStrategy, options | _sharding(given, replicas))
            )
    return found


def _kept(given: Any, kind: type[GlobalBatchStrategy], *others: str) -> dict[str, Any]:
    if not isinstance(given, GlobalBatchStrategy):
        return {}
    default = kind()
    kept = {
        name: getattr(given, name) for name in (*_FOR_ALL, *others) if getattr(given, name) != getattr(default, name)
    }
    return kept | ({"tensor_parallel": 1} if given.tensor_parallel > 1 else {})


def _sharding(given: Any, size: int | None) -> dict[str, Any]:
    units = {name: getattr(given, name, None) for name in _UNITS}
    units["layer_classes"] = units["layer_classes"] or None
    return units | {"shard_size": size, "cpu_offload": False, "activation_checkpointing": False}
