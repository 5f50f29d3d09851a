"""What the readers share: the user's options, and the usual names of channels."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from lightning_app.blood_pressure.recordings import Recording, WindowRows
from lightning_app.errors import UserError

Format = Literal["ppg-bp", "wfdb", "table", "windows", "uci", "pulsedb"]

# In order of preference, and in the form that `plain` gives.
PPG_NAMES = ("ppg", "pleth", "plethysmogram", "photoplethysmogram", "rppg", "bvp", "pulsewave")
ABP_NAMES = ("abp", "art", "arterial", "arterialpressure", "ibp", "aobp", "bp", "bloodpressure", "pressure", "rebap")


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about the files. The first five are the data module's options of the same names.

    Attributes:
        subfolder: The path is a subfolder of the user's data folder, whose label tables apply to it.
        labelled: Whether reference pressures are wanted. Prediction does not look at them.
        trained_channel: The PPG's name in the training files, tried before the usual names.
    """

    format: Format | None = None
    rate: float | None = None
    ppg_channel: str | None = None
    abp_channel: str | None = None
    labels: str | None = None
    subfolder: bool = False
    labelled: bool = True
    trained_channel: str | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *get_args(Format)):
            raise UserError(f"format is {self.format!r}; it must be one of {', '.join(get_args(Format))}.")
        if self.rate is not None and not self.rate > 0:
            raise UserError(f"rate is {self.rate}; it must be a positive number of samples a second.")

    def without(self, trained: "ReadOptions") -> "ReadOptions":
        """These options for other files: whatever still has its value from training describes the training files."""
        channel = trained.ppg_channel
        return replace(
            self,
            format=None if self.format == trained.format else self.format,
            rate=None if self.rate == trained.rate else self.rate,
            ppg_channel=None if self.ppg_channel == channel else self.ppg_channel,
            # A name says what a column holds in any file; a position does not.
            trained_channel=None if channel is None or channel.isdigit() else channel,
        )

    @property
    def rate_option(self) -> str:
        return "--data.rate" if self.labelled else "--data.predict_rate"

    def settle_rate(self, stated: float | None) -> float:
        """The rate of a file that states ``stated``, or none."""
        if stated is None:
            if self.rate is None:
                caveat = "" if self.labelled else " (the training files' rate is not applied to other files)"
                raise UserError(f"its rate is unknown. Add a time column, or give {self.rate_option} in Hz{caveat}")
            return self.rate
        if self.rate is not None and abs(self.rate / stated - 1) > 0.02:
            raise UserError(f"it is sampled at {stated:g} Hz, but {self.rate_option} is {self.rate:g}. Drop the option")
        return stated

    def find_ppg(self, names: Sequence[str], usual: Sequence[str] = PPG_NAMES) -> int:
        """The position of the PPG among ``names``."""
        found = find_channel(names, self.ppg_channel, (*filter(None, [self.trained_channel]), *usual))
        if found is None:
            option = "--data.ppg_channel" if self.labelled else "--data.predict_channel"
            raise missing_channel(self.ppg_channel or "PPG", names, option)
        return found

    def find_abp(self, names: Sequence[str]) -> int | None:
        """The position of the arterial pressure among ``names``, if it is wanted and there."""
        found = find_channel(names, self.abp_channel, ABP_NAMES) if self.labelled else None
        if found is None and self.abp_channel:
            raise missing_channel(self.abp_channel, names, "--data.abp_channel")
        return found


@dataclass(frozen=True)
class Source:
    """Something that is read, or skipped, as a whole: a file, or a record within one."""

    name: str
    read: Callable[[], Iterator["Item"]]

    def items(self) -> Iterator["Item"]:
        try:
            yield from self.read()
        except (UserError, MemoryError):
            raise
        except Exception as error:
            # wfdb, h5py, SciPy and openpyxl each report a damaged file by errors of many kinds.
            raise UserError(f"it cannot be read ({type(error).__name__}: {error}). It may be damaged") from error


Item = Recording | WindowRows | Source


def plain(name: str) -> str:
    """A heading without its unit, case, spaces and punctuation: "Systolic BP (mmHg)" gives "systolicbp"."""
    return re.sub(r"[\W_]+", "", re.sub(r"\(.*?\)|\[.*?\]|mm\s?hg|kpa", "", name.casefold()))


def find_name(names: Sequence[str], wanted: Collection[str]) -> int | None:
    """The position of the first of ``wanted`` that is among ``names``."""
    plains = [plain(name) for name in names]
    return next((plains.index(plain(name)) for name in wanted if plain(name) in plains), None)


def find_channel(names: Sequence[str], asked: str | None, usual: Sequence[str]) -> int | None:
    """The position of the channel asked for, or else of one with a usual name, such as ABP, ART1 or ppg_green."""
    if asked is not None:
        return names.index(asked) if asked in names else find_name(names, [asked])
    if (exact := find_name(names, usual)) is not None:
        return exact
    # "Pressure" and "BP" are too common as words: cuff pressure, systolic BP.
    telling = set(usual) - {"bp", "pressure"}
    summaries = {"sbp", "dbp", "sys", "dia", "dias", "mean", "systolic", "diastolic", "time", "quality", "sqi", "hr"}
    for position, name in enumerate(names):
        words = set(re.findall(r"[a-z]+", name.casefold()))
        if words & telling and not words & summaries:
            return position
    return None


def missing_channel(wanted: str, names: Sequence[str], option: str) -> UserError:
    found = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return UserError(f"it has no {wanted} channel; found: {found or 'none'}. Name the right one with {option}")


def check_unit(text: str) -> None:
    """Refuse a pressure whose unit or heading names another unit than mmHg."""
    if unit := re.search(r"(?<![a-z])([khm]?pa|cm\s?h2o|m?bar|psi|m?v|adu)(?![a-z])", text, re.IGNORECASE):
        raise UserError(f"its pressure is in {unit[0]}, not in mmHg. Convert it (1 kPa = 7.5 mmHg)")
