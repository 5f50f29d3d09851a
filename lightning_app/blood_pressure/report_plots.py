"""The report's figures, as images that live inside the page."""

import base64
import io

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lightning_app.blood_pressure.baselines import TARGETS, baseline_column
from lightning_app.blood_pressure.change import changes
from lightning_app.blood_pressure.results import Results
from lightning_app.blood_pressure.statistics import Evaluation

MOST_POINTS = 10_000  # more only darken the cloud
MODEL, BASELINE, INK = "#1f63a8", "#c2611a", "#333333"
REFERENCE = "#8a929b"
MOST_COURSES = 3


def agreement_plots(table: pd.DataFrame, evaluation: Evaluation) -> str:
    """A scatter plot beside a Bland-Altman plot, as a ``data:`` address."""
    target, accuracy = evaluation.target, evaluation.model
    shown, alpha = _cloud(table)
    estimate, reference = shown[target].to_numpy(), shown[f"{target}_reference"].to_numpy()
    # A bare Figure, because pyplot would choose a backend for the whole process.
    figure = Figure(figsize=(10, 4.3), layout="constrained")
    scatter, bland_altman = figure.subplots(1, 2, width_ratios=[1, 1.25])

    limits = (min(estimate.min(), reference.min()) - 5, max(estimate.max(), reference.max()) + 5)
    scatter.scatter(reference, estimate, s=12, alpha=alpha, color=MODEL, linewidths=0)
    scatter.plot(limits, limits, color=INK, linewidth=1, label="no error")
    scatter.axhline(table[baseline_column(target, "mean")].mean(), color=BASELINE, ls="--", label="training mean")
    scatter.set(xlim=limits, ylim=limits, title=f"{target.upper()}: estimate against reference")
    scatter.set(xlabel="Reference (mmHg)", ylabel="Estimate (mmHg)")
    scatter.legend(frameon=False, loc="upper left")

    bland_altman.scatter((estimate + reference) / 2, estimate - reference, s=12, alpha=alpha, color=MODEL, linewidths=0)
    for deviations, label in ((1.96, "+1.96 SD"), (0, "mean"), (-1.96, "−1.96 SD")):
        level = accuracy.mean_error + deviations * accuracy.error_sd
        bland_altman.axhline(level, color=INK, linewidth=1, linestyle="--" if deviations else "-")
        bland_altman.text(
            1.01, level, f"{label}\n{level:+.1f}", va="center", transform=bland_altman.get_yaxis_transform()
        )
    bland_altman.set(title=f"{target.upper()}: Bland-Altman", xlabel="Mean of estimate and reference (mmHg)")
    bland_altman.set(ylabel="Estimate − reference (mmHg)")
    return _address(figure)


def change_plot(table: pd.DataFrame, evaluations: list[Evaluation]) -> str:
    """Estimated against true change from calibration, for both targets."""
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    for axes, evaluation in zip(figure.subplots(1, 2), evaluations, strict=True):
        shown, alpha = _cloud(changes(table, evaluation.target))
        limits = (min(shown.min().min(), 0) - 3, max(shown.max().max(), 0) + 3)
        axes.scatter(shown["true"], shown["estimated"], s=12, alpha=alpha, color=MODEL, linewidths=0)
        axes.plot(limits, limits, color=INK, linewidth=1, label="no error")
        axes.axhline(0, color=BASELINE, ls="--", label="own calibration mean")
        slope = evaluation.change and evaluation.change.slope
        title = "no true change" if slope is None else f"slope {slope:+.2f}"
        axes.set(xlim=limits, ylim=limits, title=f"{evaluation.target.upper()}: {title}")
        axes.set(xlabel="True change (mmHg)", ylabel="Estimated change (mmHg)")
        axes.legend(frameon=False, loc="upper left")
    return _address(figure)


def time_courses(results: Results) -> list[tuple[str, str, str]]:
    """The name, rank and figure of a few people. They are chosen by their error, so that they flatter nothing."""
    if results.windows is None or results.earlier is None or "time_s" not in results.windows:
        return []
    table = results.table.assign(time_s=results.windows["time_s"], clock=results.windows["clock"])
    table = table[table["calibrated"]] if "calibrated" in table else table
    errors = (table["sbp"] - table["sbp_reference"]).abs().groupby(table["subject"]).mean().sort_values()
    ranks = ("lowest SBP error", "median SBP error", "highest SBP error") if len(errors) >= MOST_COURSES else ("", "")
    chosen = errors.index[np.unique(np.linspace(0, len(errors) - 1, MOST_COURSES).round().astype(int))]
    return [
        (str(name), rank, _course(table[table["subject"] == name], results.earlier[results.earlier["subject"] == name]))
        for name, rank in zip(chosen, ranks, strict=False)
    ]


def _course(test: pd.DataFrame, earlier: pd.DataFrame) -> str:
    test, earlier = test.sort_values("time_s"), earlier.sort_values("time_s")
    one_clock = len({*test["clock"], *earlier["clock"]}) == 1
    if not one_clock:
        test = test.assign(time_s=test["time_s"] - test["time_s"].min() + earlier["time_s"].max())
    origin = earlier["time_s"].min()
    span = test["time_s"].max() - origin
    unit, seconds = next((pair for pair in (("days", 86400), ("hours", 3600)) if span > 4 * pair[1]), ("minutes", 60))
    before, after = ((rows["time_s"] - origin) / seconds for rows in (earlier, test))
    dots = {"linestyle": "", "marker": "o", "markeredgewidth": 0, "markersize": 4 if len(test) < 100 else 2.5}
    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, target in zip(figure.subplots(1, 2), TARGETS, strict=True):
        axes.axvspan(0, before[earlier["part"] == "train"].max(), color="#f0f2f4", label="calibration")
        axes.plot(before, earlier[target], color=REFERENCE, **dots)
        axes.plot(after, test[f"{target}_reference"], color=REFERENCE, label="reference", **dots)
        axes.plot(after, test[target], color=MODEL, label="estimate", **dots)
        mean = test[baseline_column(target, "calibration")].iloc[0]
        axes.axhline(mean, color=BASELINE, ls="--", label="own calibration mean")
        axes.set(
            xlabel=f"Time ({unit}{'' if one_clock else ', records end to end'})", ylabel=f"{target.upper()} (mmHg)"
        )
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=4)
    return _address(figure)


def _cloud(table: pd.DataFrame) -> tuple[pd.DataFrame, float]:
    """The rows to draw as points, and their opacity."""
    shown = table.sample(MOST_POINTS, random_state=0) if len(table) > MOST_POINTS else table
    return shown, float(np.clip(15 / np.sqrt(len(shown)), 0.12, 0.8))


def _address(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
