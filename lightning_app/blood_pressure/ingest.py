"""From a folder to a cache entry, one recording or one run of table rows at a time, so that memory stays flat."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from lightning_app.blood_pressure import cache, signals
from lightning_app.blood_pressure.cache import PreparedWindows
from lightning_app.blood_pressure.copies import find_copies
from lightning_app.blood_pressure.polarity import Orientation, Polarity, orient
from lightning_app.blood_pressure.pulse import Pulses
from lightning_app.blood_pressure.quality import NO_PULSE, REASONS
from lightning_app.blood_pressure.readers.base import ReadOptions, Source
from lightning_app.blood_pressure.recordings import FROM_TABLE, Recording, WindowRows
from lightning_app.blood_pressure.signals import Preparation, Windows
from lightning_app.blood_pressure.simulation import simulate_recording
from lightning_app.errors import UserError

LISTED = 10
_NO_PULSE_HINT = (
    "Check that the channel is the PPG and that the sampling rate is right. --data.check_pulse false keeps windows "
    "that hold no plausible pulse."
)
_REMEDY = "Training with --data.prepare_tables true gives all windows one scale."


@dataclass(frozen=True)
class Request:
    """A preparation, and what of it the data may still decide.

    Attributes:
        preparation: The settings asked for.
        adapt: Match ready-made tables that pass through. False once a model has been trained.
        choose_window: Take the window that suits the format.
    """

    preparation: Preparation
    adapt: bool = False
    choose_window: bool = False

    def after_training(self, trained: Preparation) -> Preparation:
        """What the model was trained with, except that how windows are cut and labelled is the user's to choose."""
        asked = self.preparation
        is_default = asked.cuff_seconds == Preparation.cuff_seconds
        return replace(
            trained,
            window_seconds=trained.window_seconds if self.choose_window else asked.window_seconds,
            step_seconds=asked.step_seconds or trained.step_seconds,
            cuff_seconds=trained.cuff_seconds if is_default else asked.cuff_seconds,
        )

    def settle(self, first: Recording | WindowRows) -> Preparation:
        """The preparation for data that begin with ``first``."""
        preparation = self.preparation
        if not self.adapt:
            return preparation
        if isinstance(first, Recording):
            own = first.window_seconds if self.choose_window else None
            return replace(preparation, window_seconds=own or preparation.window_seconds, tables_unchanged=False)
        if self.choose_window:
            preparation = replace(preparation, window_seconds=first.ppg.shape[1] / first.rate)
        waves = first.ppg[np.isfinite(first.ppg).all(axis=1)]
        if not preparation.tables_unchanged or not len(waves):
            return preparation
        # A raw recording is later brought to the table's rate and scale, as the network knows no other.
        mean, sd = float(np.median(waves.mean(axis=1))), float(np.median(waves.std(axis=1)))
        high_hz = min(preparation.high_hz, 0.45 * first.rate)
        return replace(preparation, rate=first.rate, mean=mean, sd=sd or 1.0, high_hz=high_hz)


def load_files(path: Path, options: ReadOptions, request: Request, cache_dir: Path) -> PreparedWindows:
    """The prepared windows of a folder or a file, from the cache if they are there."""
    from lightning_app.blood_pressure.readers import discovery  # The simulated cohort needs no format's library.

    files = discovery.find_files(path, options)
    if cache_dir.resolve().is_relative_to(path.resolve()):
        raise UserError(f"The cache, {cache_dir}, lies inside the data folder {path}. Set --data.cache_dir elsewhere.")

    def write(folder: Path) -> None:
        _write(folder, str(path), discovery.find_sources(path, files, options), request, options)

    settings = [path.resolve(), asdict(options), asdict(request)]
    return cache.cached(cache_dir, settings, [file.resolve() for file in files], write)


def load_simulated(
    subjects: int, request: Request, cache_dir: Path, options: ReadOptions | None = None
) -> PreparedWindows:
    """The prepared windows of the simulated cohort."""

    def read(subject: int) -> Iterator[Recording]:
        yield simulate_recording(subject)

    sources = [Source(f"simulated subject {subject}", partial(read, subject)) for subject in range(subjects)]
    options = options or ReadOptions()
    write = partial(_write, origin="the simulated cohort", sources=sources, request=request, options=options)
    return cache.cached(cache_dir, ["simulated", subjects, asdict(options), asdict(request)], [], write)


def describe(windows: PreparedWindows) -> list[str]:
    """Sentences on what was kept, rejected and skipped."""
    usable, total = windows.counts[""], sum(windows.counts.values())
    line = f"{usable:,} of {total:,} windows of {windows.preparation.window_seconds:g} s are usable."
    if usable < total:
        line += f" Rejected: {_tally(windows.counts)}."
    return [line, *(f"Skipped {skipped}." for skipped in windows.skipped), *windows.notes]


class _Writer:
    """Appends windows to an entry's two files, and keeps the counts."""

    def __init__(self, inputs: BinaryIO, index: BinaryIO, request: Request, options: ReadOptions) -> None:
        self.inputs, self.index, self.request, self.options = inputs, index, request, options
        self.labelled = options.labelled
        self.orientations: dict[str, Orientation] = {}
        self.reader_notes: dict[str, list[str]] = {}
        self.preparation: Preparation | None = None
        self.numbers: dict[str, int] = {}
        self.records: list[dict[str, Any]] = []
        self.counts: Counter[str] = Counter()
        self.skipped: list[str] = []
        self.notes: set[str] = set()
        self.has_recordings = False
        # Examining is most of the work for a large table, so it is left out where the options ask for none.
        self.examines = options.check_pulse or options.polarity == "auto"

    def add_source(self, source: Source, progress: tqdm) -> None:
        before = self.counts.copy()
        positions, records = (self.inputs.tell(), self.index.tell()), len(self.records)
        try:
            for item in source.items():
                if isinstance(item, Source):
                    self.add_source(item, progress)
                    continue
                self._add(item)
                progress.set_description(f"Preparing: {self.counts.total():,} windows", refresh=False)
                progress.update(0)
        except UserError as error:
            self.skipped.append(f"{source.name}: {error}")
            # A file that fails half-way is left out as a whole.
            for file, position in zip((self.inputs, self.index), positions, strict=True):
                file.seek(position)
                file.truncate()
            for record in self.records[records:]:
                del self.numbers[record["record"]]
                self.orientations.pop(record["record"], None)
                self.reader_notes.pop(record["record"], None)
            del self.records[records:]
            self.counts = before
            if not self.counts[""]:
                self.preparation = None
            return
        if (added := self.counts - before) and not added[""] and self.labelled:
            self.skipped.append(f"{source.name}: every window was rejected ({_tally(added)})")

    def _add(self, item: Recording | WindowRows) -> None:
        preparation = self.preparation = self.preparation or self.request.settle(item)
        check_pulse, screening = self.options.check_pulse, self.options.screening
        if isinstance(item, Recording):
            self.has_recordings = True
            windows = signals.prepare_recording(
                item, preparation, self.labelled, self.options.polarity, check_pulse, screening
            )
            known = item.person if item.started is None else item.person | {"started": item.started}
            self._append(windows, self._number(item.name, item.subject, known))
            self.orientations[item.name], self.reader_notes[item.name] = windows.orientation, item.notes
            return
        if item.rate_assumed:
            self.notes.add(f"A window table gives no sampling rate, and was taken to be at {item.rate:g} Hz.")
        numbers = [
            self.numbers[name] if name in self.numbers else self._number(name, *_person(item, row))
            for row, name in enumerate(item.records)
        ]
        pulses = signals.judge_rows(item, screening) if self.examines else Pulses.unknown(len(numbers))
        turn = self._rows_to_turn(item, pulses)
        if preparation.tables_unchanged:
            if item.ppg.shape[1] == preparation.samples and np.isclose(item.rate, preparation.rate):
                windows = signals.pass_through(item, preparation, self.labelled, pulses, turn, check_pulse)
                self._append(windows, numbers)
                if (
                    len(windows.inputs)
                    and not 0.25 < np.median(windows.inputs[:64, 0].std(axis=1)) / preparation.sd < 4
                ):
                    self.notes.add(f"Some ready-made windows are scaled unlike the first ones trained on. {_REMEDY}")
                return
            self.notes.add("Ready-made windows of another length or sampling rate were prepared like raw recordings.")
        for row, number in enumerate(numbers):
            cuff = np.array([[np.nan, *item.pressures[row]]])
            recording = Recording("", item.ppg[row].astype(float), item.rate, cuff=cuff)
            polarity: Polarity = "inverted" if turn[row] else "upright"
            windows = signals.prepare_recording(recording, preparation, self.labelled, polarity, check_pulse, screening)
            self._append(replace(windows, start_s=windows.start_s + item.start_s[row], reading=FROM_TABLE), number)

    def _rows_to_turn(self, rows: WindowRows, pulses: Pulses) -> np.ndarray:
        """A record's first run of rows decides for all of it."""
        names, seconds = np.array(rows.records), rows.ppg.shape[1] / rows.rate
        for name in dict.fromkeys(rows.records):
            if name not in self.orientations:
                self.orientations[name] = orient(pulses[names == name], seconds, self.options.polarity)
        return np.array([self.orientations[name].turn for name in rows.records])

    def remarks(self) -> list[str]:
        """A sentence for each thing that was done to some records, with their names."""
        turned, noted = defaultdict(list), defaultdict(list)
        for name, orientation in self.orientations.items():
            turned[orientation.remark].append(name)
            for note in self.reader_notes.get(name, ()):
                noted[note].append(name)
        notes = [f"{_some(names)}: {note}." for note, names in noted.items()]
        if len(notes) > 3 * LISTED:
            notes[3 * LISTED :] = [f"{len(notes) - 3 * LISTED:,} more such notes show when fewer files are read."]
        return notes + [remark.format(_some(names)) for remark, names in turned.items() if remark]

    def _number(self, name: str, subject: str | None, person: dict[str, Any]) -> int:
        if name in self.numbers:
            raise UserError(f"another file already gave a record named {name}. Rename or remove one of them")
        self.numbers[name] = len(self.records)
        self.records.append({"record": name, "subject": subject, **person})
        return self.numbers[name]

    def _append(self, windows: Windows, records: int | list[int]) -> None:
        rows = np.empty(len(windows.start_s), cache.INDEX)
        rows["record"], rows["start_s"], rows["digest"] = records, windows.start_s, windows.digest
        rows["sbp"], rows["dbp"], rows["reading"] = *windows.pressures.T, windows.reading
        rows["rejected"] = [REASONS.index(reason) for reason in windows.rejected]
        rows["heart_rate"], rows["quality"] = windows.pulses.heart_rate, windows.pulses.quality
        if self.options.check_pulse and signals.is_unjudged(windows):
            self.notes.add(signals.UNJUDGED)
        if not self.options.check_pulse and (windows.pulses.fault[windows.rejected == ""] != "").any():
            self.notes.add("Some windows hold no plausible pulse, and were kept because the pulse check is off.")
        self.index.write(rows.tobytes())
        self.inputs.write(windows.inputs.astype("<f4", copy=False).tobytes())
        self.counts.update(windows.rejected.tolist())


def _person(rows: WindowRows, row: int) -> tuple[str | None, dict[str, float]]:
    person = {key: float(values[row]) for key, values in rows.people.items() if np.isfinite(values[row])}
    return rows.subjects[row] if rows.subjects else None, person


def _write(folder: Path, origin: str, sources: list[Source], request: Request, options: ReadOptions) -> None:
    # One file may take minutes, and its length is not known here. There is then no bar, only the count.
    total = len(sources) if len(sources) > 1 else None
    with (
        (folder / cache.INPUTS_FILE).open("wb") as inputs,
        (folder / cache.INDEX_FILE).open("wb") as index,
        tqdm(desc="Preparing", total=total, unit="source", leave=False, disable=None, miniters=0) as progress,
    ):
        writer = _Writer(inputs, index, request, options)
        for source in sources:
            writer.add_source(source, progress)
            progress.update()
        for file in (inputs, index):
            file.flush()
            os.fsync(file.fileno())
    remarks = writer.remarks() + sources[-1].notes() if sources else []
    if writer.preparation is None or not writer.counts[""]:
        causes = writer.skipped or [f"every window was rejected ({_tally(writer.counts)})"]
        more = [f"and {len(causes) - LISTED} more"] if len(causes) > LISTED else []
        hint = [_NO_PULSE_HINT] if any(writer.counts[reason] for reason in NO_PULSE) else []
        listed = "\n  ".join([f"Nothing in {origin} is usable:", *causes[:LISTED], *more]) + "."
        raise UserError("\n".join([listed, *remarks, *hint]))
    about = {
        "version": cache.VERSION,
        "origin": origin,
        "preparation": asdict(writer.preparation),
        "counts": writer.counts,
        "skipped": writer.skipped,
        "notes": sorted(writer.notes) + remarks,
        "records": writer.records,
    }
    (folder / cache.ABOUT_FILE).write_text(json.dumps(about), encoding="utf-8")
    (folder / cache.COPIES_FILE).touch()
    if options.labelled and (writer.examines or writer.has_recordings):
        (folder / cache.COPIES_FILE).write_bytes(find_copies(PreparedWindows(folder)).tobytes())


def _some(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{len(names):,} records ({', '.join(names[:LISTED])}{', ...' if len(names) > LISTED else ''})"


def _tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in Counter(counts).most_common() if reason)
