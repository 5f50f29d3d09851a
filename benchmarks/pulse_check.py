"""What the pulse check and the choice of polarity do to real recordings, and to signals that are no pulse.

A lost window passes every other check. Whether it was usable is judged by something that the check never sees: how
closely its PPG follows the arterial pressure that was recorded with it.
"""

from argparse import Namespace, _ArgumentGroup
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.signal import butter, correlate, sosfiltfilt

from benchmarks import harness
from lightning_app.blood_pressure import Preparation, read_recordings
from lightning_app.blood_pressure.quality import MOVEMENT
from lightning_app.blood_pressure.readers.base import ReadOptions
from lightning_app.blood_pressure.recordings import Recording
from lightning_app.blood_pressure.signals import prepare_recording

REPEATS = 1
SETS = {"PPG-BP": "ppg-bp", "Challenge 2015": "challenge-2015", "Long recordings": "long-recordings"}
FOLLOWS = 0.8  # the correlation above which a PPG counts as following the pressure


def add_options(group: _ArgumentGroup) -> None:
    group.add_argument("--plots", type=Path, help="a folder for plots of 48 lost windows of each data set")


def follows_pressure(ppg: np.ndarray, abp: np.ndarray, rate: float) -> bool:
    """At the best lag of up to a second, since monitors delay the two by different amounts."""
    waves = sosfiltfilt(butter(2, (0.5, 8), "bandpass", fs=rate, output="sos"), [ppg, abp])
    edge = round(rate)
    ppg, abp = waves[0], waves[1, edge:-edge]
    energies = correlate(ppg**2, np.ones(len(abp)), "valid") * (abp @ abp)
    return bool((correlate(ppg, abp, "valid") / np.sqrt(energies)).max() > FOLLOWS)


def measure(recordings: list[Recording]) -> tuple[Counter[str], list[tuple[str, np.ndarray]]]:
    counts: Counter[str] = Counter(records=len(recordings))
    lost = []
    for recording in recordings:
        preparation = Preparation(window_seconds=recording.window_seconds or Preparation.window_seconds)
        windows = prepare_recording(recording, preparation, check_pulse=False)
        inverted = prepare_recording(replace(recording, ppg=-recording.ppg), preparation, labelled=False)
        counts.update(turned=int(windows.orientation.turn), restored=int(inverted.orientation.turn))
        for row in np.flatnonzero(windows.rejected == ""):
            start, fault = windows.start_s[row], windows.pulses.fault[row]
            span = slice(round(start * recording.rate), round((start + preparation.window_seconds) * recording.rate))
            kind = "lost" if fault else "kept"
            counts.update([kind, fault])
            if recording.abp is not None:
                counts[f"{kind} follows"] += follows_pressure(recording.ppg[span], recording.abp[span], recording.rate)
            if fault:
                lost.append((f"{recording.name} at {start:.0f} s, {fault}", recording.ppg[span]))
    return counts, lost


def plot(lost: list[tuple[str, np.ndarray]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((16, 14), layout="constrained")
    for place, number in enumerate(np.random.default_rng(0).permutation(len(lost))[:48], start=1):
        axes = figure.add_subplot(12, 4, place, xticks=[], yticks=[])
        axes.plot(lost[number][1], linewidth=0.8)
        axes.set_title(lost[number][0], fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def false_pulses(data_dir: Path) -> list[tuple[str, str, str]]:
    random = np.random.default_rng(1)
    noise, time = random.normal(size=1000 * 875), np.arange(1000 * 875) / 125
    signals = {
        "White noise": noise,
        "A random walk": noise.cumsum(),
        "Mains hum": np.sin(2 * np.pi * 50 * time) + 0.1 * noise,
        "Noise of 0.5 to 3 Hz": sosfiltfilt(butter(4, (0.5, 3), "bandpass", fs=125, output="sos"), noise),
    }
    recordings = {name: [Recording(name, signal, 125)] for name, signal in signals.items()}
    pieces = signals["Noise of 0.5 to 3 Hz"].reshape(1000, -1)
    recordings["The same, as recordings of one window"] = [Recording("", piece, 125) for piece in pieces]
    recordings["Challenge 2015's ECG, lead II"] = [
        recording
        for header in sorted((data_dir / "challenge-2015").glob("*.hea"))
        if any(line.endswith(" II") for line in header.read_text().splitlines())
        for recording in read_recordings(header, ReadOptions(ppg_channel="II", labelled=False))
    ]
    rows = []
    for name, some in recordings.items():
        rejected = np.concatenate([prepare_recording(each, Preparation(), labelled=False).rejected for each in some])
        rows.append((name, f"{len(rejected):,}", f"{np.mean(rejected == ''):.1%}"))
    return rows


def running(data_dir: Path) -> list[tuple[str, ...]]:
    """Simulated steps, alone and added to the first minute of real recordings, and an accelerometer that shows them."""
    random, counts = np.random.default_rng(2), defaultdict[str, Counter[str]](Counter)
    for recording in read_recordings(data_dir / "challenge-2015"):
        ppg, rate = recording.ppg[: round(63 * recording.rate)], recording.rate
        clean = prepare_recording(Recording("", ppg, rate), Preparation(), labelled=False)
        time = np.arange(len(ppg)) / rate
        phase = 2 * np.pi * random.uniform(140, 180) / 60 * time + 0.5 * np.sin(time / 2)

        def steps(phase: np.ndarray = phase) -> np.ndarray:
            wave = np.sin(phase + random.uniform(0, 7)) + random.uniform(0, 0.5) * np.sin(
                2 * phase + random.uniform(0, 7)
            )
            return wave + 0.05 * random.normal(size=len(phase))

        axes, size = [steps() / 2 + gravity for gravity in (0, 0, 1)], np.nanstd(ppg) * 2**0.5
        signals = {f"A pulse under steps {times} times its size": ppg + times * size * steps() for times in (1, 2, 4)}
        for name, signal in (signals | {"Steps alone": steps()}).items():
            counts[name]["windows"] += (known := clean.rejected == "").sum()
            for way, options, motion in (("none", {"screening": 1}, []), ("shape", {}, []), ("both", {}, axes)):
                found = prepare_recording(Recording("", signal, rate, motion=motion), Preparation(), False, **options)
                wrong = name == "Steps alone" or np.abs(found.pulses.heart_rate - clean.pulses.heart_rate) > 10
                counts[name][way] += (known & (found.rejected == "") & wrong).sum()
    ways = ("none", "shape", "both")
    return [
        (name, f"{n['windows']:,}", *(f"{n[way] / n['windows']:.0%}" for way in ways)) for name, n in counts.items()
    ]


def run(options: Namespace) -> None:
    rows = []
    for name, folder in SETS.items():
        if not (options.data_dir / folder).is_dir():
            raise harness.BenchmarkError(f"{options.data_dir} has no {folder}. Point --data_dir at where it lies.")
        counts, lost = measure(list(read_recordings(options.data_dir / folder)))
        usable = counts["kept"] + counts["lost"]
        follow = [f"{counts[f'{kind} follows'] / max(counts[kind], 1):.0%}" for kind in ("kept", "lost")]
        follow = [*follow, f"{counts['lost follows'] / usable:.1%}"] if counts["kept follows"] else ["-"] * 3
        turned = [f"{counts[key]} of {counts['records']}" for key in ("turned", "restored")]
        rows.append(
            (
                name,
                f"{usable:,}",
                f"{counts['lost']} ({counts['lost'] / usable:.1%})",
                counts[MOVEMENT],
                *follow,
                *turned,
            )
        )
        if options.plots:
            plot(lost, options.plots / f"{folder}.png")
    following = ["Kept: follow the pressure", "Lost: follow it", "Lost and following, of all"]
    harness.print_table(
        [
            "Data",
            "Windows",
            "Lost",
            "Of those, as movement",
            *following,
            "Records turned over",
            "Turned back if inverted",
        ],
        rows,
    )
    harness.print_table(["No pulse", "Windows", "Accepted"], false_pulses(options.data_dir))
    ways = ["Wrongly accepted without a check for movement", "With that of the shape", "With an accelerometer too"]
    harness.print_table(["Simulated running", "Windows", *ways], running(options.data_dir))
