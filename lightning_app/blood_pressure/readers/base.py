"""What the readers share: the user's options, and the usual names of channels."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, get_args

from lightning_app.blood_pressure.polarity import Polarity, check_polarity
from lightning_app.blood_pressure.recordings import Recording, WindowRows
from lightning_app.errors import UserError

Format = Literal["ppg-bp", "wfdb", "table", "windows", "uci", "pulsedb", "edf"]

# In order of preference, and in the form that `plain` gives.
PPG_NAMES = ("ppg", "pleth", "plethysmogram", "photoplethysmogram", "rppg", "bvp", "pulsewave", "cardiac")
ABP_NAMES = ("abp", "art", "arterial", "arterialpressure", "ibp", "aobp", "bp", "bloodpressure", "pressure", "rebap")
_MOTION = ("acc", "accel", "acceleration", "accelerometer", "motion")
MOTION_NAMES = (*_MOTION, *(stem + axis for stem in ("a", *_MOTION) for axis in "xyz"))
RATE_NAMES = ("rate", "fs", "samplingrate", "samplerate", "samplingfrequency", "sfreq", "srate", "fps")
_SBP = ("sbp", "systolic", "systolicbloodpressure", "systolicbp", "systolicpressure", "sys", "bpsys", "segsbp")
_DBP = ("dbp", "diastolic", "diastolicbloodpressure", "diastolicbp", "diastolicpressure", "dia", "bpdia", "segdbp")
LABEL_NAMES = {
    "sbp": (*_SBP, "sbpvalues", "sbplabels"),
    "dbp": (*_DBP, "dbpvalues", "dbplabels"),
    "subject": ("subject", "subjectid", "subjectidx", "patient", "patientid", "participant", "participantid"),
    "record": ("record", "recordid", "recordname", "recording", "recordingid", "file", "filename"),
}
ALIAS = " = "  # joins the several names of one channel: CH2 = PPG
NONE = "none"  # as an option's value: do not use any such column


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about the files. Most are the data module's options of the same names.

    Attributes:
        subfolder: The path is a subfolder of the user's data folder, whose label tables apply to it.
        labelled: Whether reference pressures are wanted. Prediction does not look at them.
        trained_channel: The PPG's name in the training files, tried before the usual names.
        trained_time: The time column of the training files, used where it fits.
        screening: 1 chooses windows as for checkpoints that knew no dropouts, movement or copies, to keep their split.
    """

    format: Format | None = None
    rate: float | None = None
    ppg_channel: str | None = None
    abp_channel: str | None = None
    labels: str | None = None
    subfolder: bool = False
    labelled: bool = True
    trained_channel: str | None = None
    polarity: Polarity = "auto"
    check_pulse: bool = True
    time_column: str | None = None
    sbp_column: str | None = None
    dbp_column: str | None = None
    subject_column: str | None = None
    record_column: str | None = None
    label_time_column: str | None = None
    trained_time: str | None = None
    motion_channel: str | None = None
    screening: int = 2

    def __post_init__(self) -> None:
        check_polarity(self.polarity)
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
            time_column=None if self.time_column == trained.time_column else self.time_column,
            trained_time=trained.time_column,
        )

    @property
    def rate_option(self) -> str:
        return "--data.rate" if self.labelled else "--data.predict_rate"

    @property
    def channel_option(self) -> str:
        return "--data.ppg_channel" if self.labelled else "--data.predict_channel"

    def settle_rate(self, stated: float | None) -> float:
        """The rate of a file that states ``stated``, or none."""
        if stated is None:
            if self.rate is None:
                caveat = "" if self.labelled else " (the training files' sampling rate is not applied to other files)"
                raise UserError(
                    f"its sampling rate is unknown. Name its time column with --data.time_column, or give "
                    f"{self.rate_option} in Hz{caveat}"
                )
            return self.rate
        if self.rate is not None and abs(self.rate / stated - 1) > 0.02:
            raise UserError(
                f"it is sampled at {stated:g} Hz, but {self.rate_option} is {self.rate:g}. Drop the option, or set "
                "--data.time_column none if its times are wrong"
            )
        return stated

    def names_ppg(self, names: Sequence[str]) -> bool:
        """Whether one of these headings is a PPG's, by a usual name or by the user's."""
        asked = [name for name in (self.ppg_channel, self.trained_channel) if name and not name.isdigit()]
        return find_name(names, asked) is not None or bool(find_channels(names, PPG_NAMES))

    def find_ppg(self, names: Sequence[str], usual: Sequence[str] = PPG_NAMES, notes: list[str] | None = None) -> int:
        """The position of the PPG among ``names``. A choice among several is added to ``notes``."""
        option = self.channel_option
        if self.ppg_channel:
            return find_asked(names, self.ppg_channel, option)
        if self.trained_channel and (trained := find_name(names, [self.trained_channel])) is not None:
            return trained
        if not (found := find_channels(names, usual)):
            raise missing_channel("PPG", names, option)
        if len(found) > 1 and notes is not None:
            others = ", ".join(names[each] for each in found[1:6])
            notes.append(f"{names[found[0]]} was read as the PPG, and not {others}. {option} chooses another")
        return found[0]

    def find_abp(self, names: Sequence[str]) -> list[int]:
        """The positions of the channels that may be arterial pressure by their names, if it is wanted."""
        if not self.labelled or (self.abp_channel or "").casefold() == NONE:
            return []
        if self.abp_channel:
            return [find_asked(names, self.abp_channel, "--data.abp_channel")]
        return find_channels(names, ABP_NAMES)

    def find_motion(self, names: Sequence[str]) -> list[int]:
        """The positions of an accelerometer's axes."""
        if not self.motion_channel:
            return find_channels(names, MOTION_NAMES)
        asked = [name.strip() for name in self.motion_channel.split(",") if name.casefold() != NONE]
        return [find_asked(names, name, "--data.motion_channel") for name in asked]

    def label_names(self, label: str) -> tuple[str, ...]:
        """The user's name for "sbp", "dbp", "subject" or "record", and then the usual ones."""
        return (*filter(None, [getattr(self, f"{label}_column")]), *LABEL_NAMES[label])

    def find_label(self, names: Sequence[str], label: str) -> int | None:
        """The position of such a column. Other pressures than those that the user named are refused."""
        asked, found = getattr(self, f"{label}_column"), find_name(names, self.label_names(label))
        if asked and found is not None and (asked in names or label in ("sbp", "dbp")):
            return find_asked(names, asked, f"--data.{label}_column")
        return found


@contextmanager
def reading(name: object = None) -> Iterator[None]:
    """Turn any failure into a ``UserError``, which begins with the file's ``name`` if that is given."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # wfdb, h5py, SciPy and openpyxl each report a damaged file by errors of many kinds.
        damaged = f"it cannot be read ({type(error).__name__}: {error}). It may be damaged"
        cause = str(error) if isinstance(error, UserError) else damaged
        raise UserError(f"{name}: {cause.rstrip('.')}." if name else cause) from error


@dataclass(frozen=True)
class Source:
    """Something that is read, or skipped, as a whole: a file, or a record within one."""

    name: str
    read: Callable[[], Iterator["Item"]]
    notes: Callable[[], list[str]] = list  # What is left to say once all sources have been read.

    def items(self) -> Iterator["Item"]:
        with reading():
            yield from self.read()


Item = Recording | WindowRows | Source


@lru_cache(4096)
def plain(name: str) -> str:
    """A heading without its unit, case, spaces and punctuation: "Systolic BP (mmHg)" gives "systolicbp"."""
    return re.sub(r"[\W_]+", "", re.sub(r"\(.*?\)|\[.*?\]|mm\s?hg|kpa", "", name.casefold()))


def find_name(names: Sequence[str], wanted: Collection[str]) -> int | None:
    """The position of the first of ``wanted`` that is among ``names``."""
    return next(iter(_positions(names, wanted)), None)


def find_asked(names: Sequence[str], asked: str, option: str) -> int:
    """The position of the channel that ``option`` names, or counts from 1."""
    found = names.index(asked) if asked in names else find_name(names, [asked])
    if found is None and asked.isdecimal() and 1 <= int(asked) <= len(names):
        return int(asked) - 1
    if found is None:
        raise missing_channel(asked, names, option)
    return found


def find_channels(names: Sequence[str], usual: Sequence[str]) -> list[int]:
    """The positions of the waveforms with a usual name, such as ABP, ART1 or ppg_green. The likeliest comes first."""
    words = [set(re.findall(r"[a-z]+", name.casefold())) for name in names]
    # Some are too common as words: cuff pressure, systolic BP, cardiac output.
    telling = set(usual) - {"bp", "pressure", "data", "x", "cardiac"}
    found = _positions(names, usual) + [position for position, each in enumerate(words) if each & telling]
    summaries = {"sbp", "dbp", "sys", "dia", "dias", "mean", "systolic", "diastolic", "time", "quality", "sqi", "hr"}
    others = summaries | {"mbp", "rate", "peaks", "ambient", "pulmonary", "pulm"}
    return [position for position in dict.fromkeys(found) if not words[position] & others]


def _positions(names: Sequence[str], wanted: Collection[str]) -> list[int]:
    # BIOPAC puts the amplifier behind a channel's name: Blood Pressure - NIBP100D.
    spellings = [
        {plain(each) for each in (name, *(re.split(f"{ALIAS}| - ", name) if ALIAS in name else ()))} for name in names
    ]
    return [position for name in wanted for position, each in enumerate(spellings) if plain(name) in each]


def missing_channel(wanted: str, names: Sequence[str], option: str) -> UserError:
    found = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return UserError(f"it has no {wanted} channel; found: {found or 'none'}. Name the right one with {option}")


def check_unit(text: str) -> None:
    """Refuse a pressure whose unit or heading names another unit than mmHg."""
    if unit := re.search(r"(?<![a-z])([khm]?pa|cm\s?h2o|m?bar|psi|m?v|volts?|adu)(?![a-z])", text, re.IGNORECASE):
        raise UserError(f"its pressure is in {unit[0]}, not in mmHg. Convert it (1 kPa = 7.5 mmHg)")
