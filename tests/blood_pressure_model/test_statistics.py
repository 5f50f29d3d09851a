import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import bootstrap
from sklearn.linear_model import Ridge

from lightning_app.blood_pressure import baselines
from lightning_app.blood_pressure.report import write_report
from lightning_app.blood_pressure.results import Results, pool
from lightning_app.blood_pressure.statistics import evaluate, iso_subject_sd_limit
from lightning_app.blood_pressure.verdict import judge
from lightning_app.errors import UserError
from tests.blood_pressure_model.helpers import table


@pytest.fixture
def cohort():
    generator = np.random.default_rng(0)
    return generator.normal(120, 20, 60), generator.normal(0, 1, 60), [f"s{number}" for number in range(60)]


def test_figures_by_hand():
    found = evaluate(table([100, 125, 128, 185], [95, 120, 140, 165], subject=list("aabb")), "sbp")
    assert (found.model.mae, found.model.mean_error) == (10.5, 4.5)
    assert found.model.error_sd == pytest.approx(np.std([5, 5, -12, 20], ddof=1))
    assert found.model.subject_sd == pytest.approx(np.std([5, 4], ddof=1))
    assert found.model.within == (50, 50, 75)
    assert found.baselines["mean"].mae == 22.5
    assert [(row.label, row.windows, row.mae, row.baseline_mae["mean"]) for row in found.ranges] == [
        ("below 100", 1, 5, 25),
        ("120 to 140", 1, 5, 0),
        ("140 to 160", 1, 12, 20),
        ("160 and above", 1, 20, 45),
    ]


@pytest.mark.parametrize(
    ("within", "grade"), [((60, 85, 95), "A"), ((60, 85, 94), "B"), ((49, 80, 95), "C"), ((39, 99, 99), "D")]
)
def test_bhs_grades_at_their_edges(within, grade):
    errors = np.repeat([5, -10, 15, 16], np.diff([0, *within, 100]))
    assert evaluate(table(120.0 + errors, 120.0), "sbp").model.bhs_grade == grade


def test_ieee_and_iso_thresholds():
    biased = [evaluate(table([120 + bias] * 2, 120, subject=["a", "b"]), "sbp").model for bias in (5, 6, 7, 7.1)]
    assert [accuracy.ieee_grade for accuracy in biased] == list("ABCD")
    assert [accuracy.iso_criterion_1 for accuracy in biased] == [True, False, False, False]
    assert [accuracy.iso_criterion_2 for accuracy in biased] == [True, False, False, False]
    assert iso_subject_sd_limit(0) == pytest.approx(6.95, abs=0.01)
    assert iso_subject_sd_limit(-5) == pytest.approx(4.8, abs=0.02)


def test_the_interval_resamples_subjects(cohort):
    reference, noise, subjects = cohort
    once = table(reference + 10 * noise, reference, subject=subjects)
    expected = bootstrap([abs(10 * noise)], np.mean, method="percentile", random_state=0).confidence_interval
    interval = evaluate(once, "sbp").model.interval
    assert interval == pytest.approx(expected, abs=0.15)
    # More windows of the same people tell nothing new.
    assert evaluate(pd.concat([once] * 30, ignore_index=True), "sbp").model.interval == pytest.approx(interval)


def test_verdicts(cohort):
    reference, noise, subjects = cohort

    def verdict(estimate, **options):
        return judge(evaluate(table(estimate, reference, **{"subject": subjects} | options), "sbp"))

    assert verdict(reference + noise).headline == "SBP: the model beats its best baseline, the training mean."
    assert verdict(120 + 20 * noise).outcome == "worse"
    assert verdict(reference + 16 * noise).outcome == "unclear"
    assert "may be chance" in verdict(reference + noise, subject=["a", "b"] * 30).headline
    constant = verdict(120 + noise, mean=170.0)
    assert constant.outcome == "worse" and "nearly constant" in constant.reasons
    assert "nearly constant" in verdict(np.tile([110, 130], 30), fold=[0, 1] * 30).reasons
    outdone = verdict(reference + 3 * noise, sbp_demographics_baseline=reference + noise)
    assert "does not beat its best baseline, demographics" in outdone.headline
    assert "does beat the training mean" in outdone.reasons


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.tuples(st.floats(0, 300), st.floats(50, 250), st.integers(0, 6)), min_size=1, max_size=20))
def test_any_table_gets_a_verdict_with_its_baseline(rows):
    estimate, reference, subject = map(list, zip(*rows, strict=True))
    found = evaluate(table(estimate, reference, subject=subject), "sbp")
    assert sum(row.windows * row.mae for row in found.ranges) == pytest.approx(len(rows) * found.model.mae)
    assert "the training mean" in judge(found).reasons and "nan" not in judge(found).reasons


def test_demographics_are_a_ridge_regression(cohort):
    sbp, noise, subjects = cohort
    people = pd.DataFrame({"subject": subjects, "age": sbp / 2 + 5 * noise, "sex": ["F", "male"] * 30})
    people = people.assign(sbp=sbp, dbp=sbp / 2, height=np.nan)
    x = np.c_[people["age"], [0, 1] * 30]
    x = (x - x.mean(axis=0)) / x.std(axis=0, ddof=1)
    regression = baselines.fit_demographics(people)
    expected = Ridge(1.0).fit(x, people[["sbp", "dbp"]]).predict(x)
    np.testing.assert_allclose(baselines.predict_demographics(regression, people), expected)
    assert baselines.predict_demographics(regression, people[["subject"]]) is None
    assert baselines.fit_demographics(people[["subject", "sbp", "dbp"]]) is None


def test_last_known_pressure():
    earlier = pd.DataFrame({"subject": list("aab"), "sbp": [100, 110, 150], "dbp": [60, 65, 90]})
    found = baselines.predict_last_known(earlier, pd.DataFrame({"subject": list("bac")}), [120.0, 70.0])
    assert found.tolist() == [[150, 90], [110, 65], [120, 70]]


def test_the_report_stands_alone_and_keeps_names_as_text(cohort, tmp_path):
    reference, noise, subjects = cohort
    rows = table(reference + noise, reference, subject=subjects, record="=1+1")
    (tmp_path / "metrics.json").write_text('{"Loss/train": 1, "LastKnownBaselineMAE/test_sbp": 2}')
    console = write_report(Results(rows, facts={"Data": "<script>x</script>"}, warnings=["<b>Mind</b>"]), tmp_path)

    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script>" not in page and "<b>" not in page and "validated" not in page
    assert [source[:14] for source in re.findall(r'(?:src|href)="([^"]*)', page)] == ["data:image/png"] * 2
    assert page.index("Mind") < page.index("the model beats") < page.index("<table>")
    assert "Mind" in console and "for the training mean" in console
    assert set(pd.read_csv(tmp_path / "predictions.csv")["record"]) == {"'=1+1"}
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["MAE/test_sbp"] == pytest.approx(abs(noise).mean())
    assert metrics["MeanBaselineMAE/test_dbp"] == pytest.approx(abs(reference - 120).mean() / 2)
    assert metrics["Loss/train"] == 1 and "LastKnownBaselineMAE/test_sbp" not in metrics


def test_folds_that_share_a_subject_are_refused():
    with pytest.raises(UserError, match="two folds"):
        pool([Results(table([1, 2], [1, 2], subject=list(names))) for names in ("ab", "bc")])
