"""Which way up a pulse is. Many sensors report the light that reaches them, which falls as blood flows in."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from lightning_app.blood_pressure.pulse import Pulses
from lightning_app.errors import UserError

Polarity = Literal["auto", "upright", "inverted"]

# What was done with a record, where the user should hear of it. {} stands for the records' names.
TURNED = (
    "Turned over {}: the pulse falls faster than it rises, so it was upside down. "
    "--data.polarity upright leaves it as it is."
)
DOUBTFUL = "Left {} as recorded, although the pulse may be upside down. If it is, set --data.polarity inverted."
LOOKS_INVERTED = "Left {} as recorded, because polarity is upright, but the pulse looks upside down."
LOOKS_UPRIGHT = (
    "Turned over {}, because polarity is inverted, but the pulse looked upright before. "
    "--data.polarity auto decides for each recording."
)
AS_ASKED = "Turned over {}, because polarity is inverted."
TRAINED_UNTURNED = (
    "The checkpoint's training recordings were taken as they were. If their pulse was upside down too, set "
    "--data.polarity upright, or train again."
)


@dataclass(frozen=True)
class Orientation:
    """Whether to turn a record over, and which of the remarks above to make, if any."""

    turn: bool = False
    remark: str = ""


def check_polarity(polarity: str) -> None:
    if polarity not in get_args(Polarity):
        raise UserError(f"polarity is {polarity!r}; it must be one of {', '.join(get_args(Polarity))}.")


def orient(pulses: Pulses, seconds: float, polarity: Polarity) -> Orientation:
    """Decide for a whole record, from its windows of ``seconds`` each: an upright pulse rises faster than it falls."""
    skews = pulses.skew[pulses.quality > 0.75]
    typical = float(np.median(skews)) if len(skews) else 0.0
    # Two or three beats prove less than a whole window does.
    clear = abs(typical) > (0.4 if len(skews) * seconds >= 5 else 0.8) and np.mean(skews * typical > 0) >= 0.8
    if polarity == "inverted":
        return Orientation(True, LOOKS_UPRIGHT if clear and typical > 0 else AS_ASKED)
    if clear and typical < 0:
        return Orientation(True, TURNED) if polarity == "auto" else Orientation(False, LOOKS_INVERTED)
    return Orientation(False, DOUBTFUL if polarity == "auto" and typical < -0.2 else "")


def says_turned(note: str) -> bool:
    return note.startswith(TURNED.partition("{}")[0])


def turn_rows(rows: np.ndarray) -> np.ndarray:
    """Ready-made windows upside down, on the scale that they had: between common limits, or around their means."""
    low, high = rows.min(axis=1, keepdims=True), rows.max(axis=1, keepdims=True)
    if np.mean((np.isclose(low, 0) | np.isclose(low, -1)) & np.isclose(high, 1)) > 0.5:
        return low + high - rows
    return 2 * rows.mean(axis=1, keepdims=True) - rows
