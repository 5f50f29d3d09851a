"""The ways in which the header of a text file states a sampling rate."""

import re

import numpy as np

from lightning_app.blood_pressure.readers.base import ReadOptions
from lightning_app.blood_pressure.readers.cells import is_missing, to_numbers
from lightning_app.blood_pressure.readers.timing import time_unit
from lightning_app.errors import UserError

_START = r"""(?:^|[\t#%;,"])\s*"""  # of a cell
_BETWEEN = r"""\s*(?:[(\[]|_|in )?(?P<before>k?hz|[mμu]?s(?:ec)?(?![a-z]))?[)\]]?(?:[\s:=,;"']|of |is )*"""
_VALUE = r"(?P<value>\d(?:[\d.,]|[ ']\d{3}(?!\d))*+(?<![.,])(?:e[-+]?\d+)?|\d[\d.,]*(?<![.,]))\s*"
# What follows a rate is its unit, unless it is the next key.
_UNIT = r"(?P<after>/\s*\w+|[^\W\d]++(?:(?:\s*/\s*|\sper\s)[^\W\d]+)?(?!\s*[:=]))?"
_HERTZ = re.compile(r"(?P<kilo>k)?(hz|hertz|sps|fps|(s|sa|samples?|frames?)?(\s*/\s*|\sper\s)s(ec(ond)?)?)?")
# Whose rate it is, if not the pulse's.
_OTHER = re.compile(
    r"(?<![a-z])(e[ckem]g|eda|gsr|acc|accel[a-z]*|gyro[a-z]*|imu|resp[a-z]*|temp|temperature|audio|adc|filter|notch|mains)[\s_-]*$",
    re.IGNORECASE,
)
_AVERAGED = re.compile(r"(sampl(e|es|ing)[ _-]?av(g|erag[a-z]+)|decimation)[\s:=]+([2-9]|[1-9]\d)", re.IGNORECASE)
_RATES = (
    r"(?:sampl(?:e|ing)[\s_-]?(?:rate|freq(?:uency)?)|frame[\s_-]?rate|sampled\sat|\b(?:fs|sfreq|srate|fps))"
    rf"{_BETWEEN}{_VALUE}{_UNIT}",
    rf"{_START}(?:rate|frequency)(?=.*hz){_BETWEEN}{_VALUE}(?P<after>k?hz)?",  # Without Hz it may be the heart's.
    rf"^[#%\s]*{_VALUE}(?P<after>k?hz|samples/s[a-z]*)$",
)
_INTERVALS = (
    rf"(?:sampl(?:e|ing)[\s_-]?(?:interval|period)|^[#%\s]*(?:interval|dt)){_BETWEEN}{_VALUE}(?P<after>[^\W\d]+)?",
    rf"{_VALUE}(?P<after>[^\W\d]+)/sample",
)


def rates_in(row: np.ndarray) -> list[float]:
    """The rates in Hz that a line states, as frequencies or as intervals. Other units and sensors do not count."""
    line, rates = "\t".join(filter(None, row[:50])), []
    # A decimal comma may have been taken for the delimiter: "fs: 62,5 Hz".
    line = re.sub(r"([:=] *(\d+))\t(?!\2\b)(\d+ ?[A-Za-z]{0,3})$", r"\1,\3", line)
    for pattern in (*_RATES, *_INTERVALS):
        for match in re.finditer(pattern, line, re.IGNORECASE):
            if _OTHER.search(line[: match.start()]):
                continue
            unit = (match["after"] or match.groupdict().get("before") or "").casefold()
            is_word = unit.isalpha() and not (_HERTZ.fullmatch(unit) or time_unit(unit))
            if is_word and line.startswith("\t", match.end("value")):
                unit = ""  # The next cell says something else.
            value = float(to_numbers(np.array([match["value"]], dtype=object))[0])
            if pattern in _RATES and (hertz := _HERTZ.fullmatch(unit)):
                # No pulse is sampled at 1.024 Hz, so that mark separates thousands.
                grouped = re.fullmatch(r"[12][.,]0(00|24|48)|\d[.,]000", match["value"])
                rates.append(value * (1000 if hertz["kilo"] or grouped else 1))
            elif value and unit.isalpha() and (seconds := time_unit(unit)):
                rates.append(1 / (value * seconds))
    return [float(f"{rate:.9g}") for rate in rates if rate > 0]


def check_one_rate(rows: np.ndarray, rate: float) -> None:
    """Refuse joined files, if a header among the ``rows`` of samples states another rate than the first."""
    headers = (row for row in rows if row[0][:1] not in "-0123456789" and not is_missing(row[0]))
    for other in (other for row in headers for other in rates_in(row) if abs(other / rate - 1) > 0.001):
        raise UserError(f"its sampling rate changes from {rate:g} to {other:g} Hz. Save each recording in its own file")


def stated_rate(rows: np.ndarray, options: ReadOptions) -> float | None:
    """The one rate that the lines of a header state."""
    if any(_AVERAGED.search(" ".join(row[:50])) for row in rows):
        return None  # The rate may be the one before the averaging, or the one after it.
    rates = sorted({rate for row in rows for rate in rates_in(row)})
    if not rates or rates[-1] < 1.001 * rates[0]:
        return rates[0] if rates else None
    if options.rate:
        return None
    listed = " and ".join(f"{rate:g}" for rate in rates)
    raise UserError(f"its header states the sampling rates {listed} Hz. Give the PPG's with {options.rate_option}")
