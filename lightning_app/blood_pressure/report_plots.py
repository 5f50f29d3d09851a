"""The report's figures, as images that live inside the page."""

import base64
import io

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lightning_app.blood_pressure.baselines import baseline_column
from lightning_app.blood_pressure.statistics import Evaluation

MOST_POINTS = 10_000  # more only darken the cloud
MODEL, BASELINE, INK = "#1f63a8", "#c2611a", "#333333"


def agreement_plots(table: pd.DataFrame, evaluation: Evaluation) -> str:
    """A scatter plot beside a Bland-Altman plot, as a ``data:`` address."""
    target, accuracy = evaluation.target, evaluation.model
    shown = table.sample(MOST_POINTS, random_state=0) if len(table) > MOST_POINTS else table
    estimate, reference = shown[target].to_numpy(), shown[f"{target}_reference"].to_numpy()
    alpha = float(np.clip(15 / np.sqrt(len(shown)), 0.12, 0.8))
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

    for axes in (scatter, bland_altman):
        axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
