"""Contenders' speed and memory as two bar charts side by side."""

from collections.abc import Collection, Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(panels: Mapping[str, Mapping[str, float]], ours: Collection[str], path: Path) -> None:
    """``panels`` has each chart's values by its title. Those of ``ours`` get a colour."""
    figure = Figure((9, 2.8), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        names = list(values)[::-1]
        colours = ["#3182bd" if name in ours else "#bdbdbd" for name in names]
        axes.bar_label(axes.barh(names, [values[name] for name in names], color=colours), fmt="%.3g", padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.15 * max(values.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
