"""An evaluation's three files: metrics.json, predictions.csv and a self-contained report.html."""

import json
import textwrap
from importlib.resources import files
from pathlib import Path

import jinja2

from lightning_app.blood_pressure.baselines import BASELINES
from lightning_app.blood_pressure.estimates import write_table
from lightning_app.blood_pressure.report_plots import agreement_plots
from lightning_app.blood_pressure.results import SIMULATED, Results
from lightning_app.blood_pressure.statistics import Evaluation, evaluate_both, flat_metrics
from lightning_app.blood_pressure.verdict import judge
from lightning_app.files import write_atomically


def compute_metrics(results: Results) -> dict[str, float]:
    """The figures of metrics.json."""
    return _metrics(results, evaluate_both(results.table))


def write_report(results: Results, folder: Path) -> str:
    """Write the three files into ``folder``, and return the verdict as text for the console."""
    evaluations = evaluate_both(results.table)
    path = folder / "metrics.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}
    # The figures of training stay. Those of an earlier test would pass for this one's.
    metrics = {name: value for name, value in earlier.items() if "/test" not in name} | _metrics(results, evaluations)
    _write(path, json.dumps(metrics, indent=2) + "\n")
    write_table(results.table, folder / "predictions.csv")
    _write(folder / "report.html", _render(results, evaluations))

    lines = [f"Warning: {warning}" for warning in results.warnings]
    for verdict in map(judge, evaluations):
        lines += [verdict.headline, textwrap.fill(verdict.reasons, 110, initial_indent="  ", subsequent_indent="  ")]
    return "\n".join([*lines, f"Report: {folder / 'report.html'}"])


def _metrics(results: Results, evaluations: list[Evaluation]) -> dict[str, float]:
    metrics: dict[str, float] = {"Samples/test": len(results.table)}
    if "subject" in results.table:
        metrics[f"{results.unit.capitalize()}/test"] = int(results.table["subject"].nunique())
    if SIMULATED in results.warnings:
        metrics["Simulated/test"] = 1
    for evaluation in evaluations:
        metrics |= flat_metrics(evaluation)
    return metrics


def _render(results: Results, evaluations: list[Evaluation]) -> str:
    table = results.table
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("report.html.j2").read_text(encoding="utf-8"))
    return template.render(
        results=results,
        simulated=SIMULATED in results.warnings,
        windows=len(table),
        subjects=table["subject"].nunique() if "subject" in table else None,
        verdicts=[judge(evaluation) for evaluation in evaluations],
        sections=[(evaluation, agreement_plots(table, evaluation)) for evaluation in evaluations],
        names={name: words.removeprefix("the ").capitalize() for name, (_, words) in BASELINES.items()},
    )


def _write(path: Path, text: str) -> None:
    with write_atomically(path) as file:
        file.write(text.encode())
