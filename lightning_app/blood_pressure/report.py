"""An evaluation's three files: metrics.json, predictions.csv and a self-contained report.html."""

import json
import textwrap
from importlib.resources import files
from pathlib import Path

import jinja2

from lightning_app.blood_pressure.baselines import BASELINES
from lightning_app.blood_pressure.estimates import write_table
from lightning_app.blood_pressure.report_plots import agreement_plots, change_plot, time_courses
from lightning_app.blood_pressure.results import SIMULATED, Results
from lightning_app.blood_pressure.statistics import Evaluation, evaluate_both, flat_metrics
from lightning_app.blood_pressure.subgroups import SUMMARY_ROWS
from lightning_app.blood_pressure.verdict import judge
from lightning_app.files import write_atomically

HEADINGS = {name: words.removeprefix("the ").capitalize() for name, (_, words) in BASELINES.items()} | {
    "model": "Model",
    "trees": "Trees on pulse shape",
    "combined": "Model together with demographics",
}


def compute_metrics(results: Results) -> dict[str, float]:
    """The figures of metrics.json."""
    return _metrics(results, evaluate_both(results.table, results.unidentified))


def write_report(results: Results, folder: Path) -> str:
    """Write the three files into ``folder``, and return the verdict as text for the console."""
    evaluations = evaluate_both(results.table, results.unidentified)
    path = folder / "metrics.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}
    # The figures of training stay. Those of an earlier test would pass for this one's.
    metrics = {name: value for name, value in earlier.items() if "/test" not in name} | _metrics(results, evaluations)
    _write(path, json.dumps(metrics, indent=2) + "\n")
    write_table(results.table, folder / "predictions.csv")
    _write(folder / "report.html", _render(results, evaluations))

    lines = [f"Warning: {warning}" for warning in results.warnings]
    if estimates := results.facts.get("Estimates"):
        lines.append(textwrap.fill(f"Estimates: {estimates}", 110))
    for verdict in map(judge, evaluations):
        details = (verdict.reasons, *verdict.findings)
        lines += [verdict.headline, *(textwrap.indent(textwrap.fill(text, 108), "  ") for text in details)]
    return "\n".join([*lines, *results.interval_doubts, f"Report: {folder / 'report.html'}"])


def _metrics(results: Results, evaluations: list[Evaluation]) -> dict[str, float]:
    metrics: dict[str, float] = {"Samples/test": len(results.table)}
    metrics |= {f"{unit.capitalize()}/test": count for unit, count in _counts(results).items()}
    if SIMULATED in results.warnings:
        metrics["Simulated/test"] = 1
    for evaluation in evaluations:
        metrics |= flat_metrics(evaluation)
    return metrics


def _counts(results: Results) -> dict[str, int]:
    """How many ``subjects`` were tested, and how many ``records`` that name none."""
    names = set(results.table.get("subject", ()))
    records = names if results.unit == "records" else names & results.unidentified
    return {unit: len(found) for unit, found in (("subjects", names - records), ("records", records)) if found}


def _render(results: Results, evaluations: list[Evaluation]) -> str:
    table = results.table
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("report.html.j2").read_text(encoding="utf-8"))
    follows = evaluations[0].change is not None
    return template.render(
        results=results,
        simulated=SIMULATED in results.warnings,
        windows=len(table),
        counts=_counts(results),
        cohort_rows=[row for row in SUMMARY_ROWS if any(row in column for column in results.cohort.values())],
        verdicts=[judge(evaluation) for evaluation in evaluations],
        sections=[(evaluation, agreement_plots(table, evaluation)) for evaluation in evaluations],
        change_plot=change_plot(table, evaluations) if follows else None,
        courses=time_courses(results) if follows else None,
        names=HEADINGS,
    )


def _write(path: Path, text: str) -> None:
    with write_atomically(path, is_result=path.suffix == ".html") as file:
        file.write(text.encode())
