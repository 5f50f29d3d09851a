"""The devices that a plan is for. Their speeds are round figures, which serve only to put layouts in order."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from lightning_app.errors import UserError

_UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


class Speeds(NamedTuple):
    flops: float
    """A second, in float32."""
    half_flops: float
    """The same in 16 bits."""
    memory: float
    """Bytes a second, as for the three links."""
    within_machine: float
    between_machines: float
    to_host: float
    operation: float
    """Seconds that any operation takes."""
    collective: float


_GPU = Speeds(3e13, 2e14, 1.5e12, 1e11, 1.2e10, 1.6e10, 8e-6, 1e-4)
_CPU = Speeds(9e10, 9e10, 8e9, 1.7e9, 1e8, 8e9, 2e-5, 1e-3)  # One core of a server, with gloo between processes.


@dataclass(frozen=True)
class Hardware:
    devices: int
    """In each machine."""
    machines: int
    memory: int
    """Bytes of each device."""
    is_cpu: bool

    @property
    def ranks(self) -> int:
        return self.devices * self.machines

    @property
    def speeds(self) -> Speeds:
        return _CPU if self.is_cpu else _GPU

    def link(self, span: int) -> float:
        """Bytes a second among ranks that lie within a run of ``span`` consecutive ones."""
        return self.speeds.within_machine if span <= self.devices else self.speeds.between_machines

    def describe(self) -> str:
        kind = ("CPU process", "CPU processes") if self.is_cpu else ("GPU", "GPUs")
        each = f"{self.devices} {kind[self.devices > 1]} of {format_bytes(self.memory)}"
        return each if self.machines == 1 else f"{self.machines} machines, each with {each}"


def parse_memory(memory: str | int) -> int:
    """Bytes, from a number with a unit. From Python, they may also be given as an integer."""
    if type(memory) is int and memory >= _UNITS["mb"]:
        return memory
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([mgt]i?b)", str(memory).strip().lower())
    if not match or not (size := int(float(match[1]) * _UNITS[match[2]])):
        raise UserError(
            f"--memory must be the memory of one device, above 0 and with its unit, such as 80GB, 24GiB or 500MB, not "
            f"{memory}."
        )
    return size


def format_bytes(size: float) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB")
    return f"{size / unit:.3g} {name}" if size < 999.5 * unit else f"{size / unit:,.0f} {name}"
