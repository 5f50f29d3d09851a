"""Each notebook runs from top to bottom, and its results bear out what its text says."""

import math
import re

import pytest

from lightning_app.blood_pressure.simulation import simulate_cohort, write_cohort
from tests.jobs.fake_mnist import write_fake_mnist
from tests.notebooks.kernel import kernel_for

pytestmark = pytest.mark.slow


def orders(ranks):
    """Each rank's passes in the first step: f0 is microbatch 0 going forward."""
    return [" ".join(f"{p['kind'][0]}{p['microbatch']}" for p in passes if p["step"] == 1) for passes in ranks]


def test_three_ways(tmp_path):
    with kernel_for("1_three_ways.ipynb", tmp_path) as kernel:
        text = kernel.run_notebook()
        reference, whole = kernel.value("(reference.losses, reference.held)")
        losses = kernel.value("{name: run['losses'] for name, run in runs.items()}")
        held = kernel.value("{name: [seen['held'] for seen in run['ranks']] for name, run in runs.items()}")
        passes = kernel.value("{name: [seen['passes'] for seen in run['ranks']] for name, run in runs.items()}")
        assert kernel.value("accuracy") > 0.9
        contrastive = kernel.value("contrastive.to_dict('list')")
        fits = kernel.value("{row.name: row.fits for row in comparison.rows}")

    assert contrastive["FSDP"] == pytest.approx(contrastive["One process"], abs=1e-4)
    assert contrastive["FSDP, on shares"][0] == pytest.approx(contrastive["One process"][0] - math.log(2), abs=0.01)
    assert "Notice" not in text
    assert not fits["ddp"] and fits["pipeline, 4 stages"]

    assert reference[-1] < reference[0] / 5
    assert list(losses) == ["DDP", "FSDP", "Pipeline, GPipe", "Pipeline, 1F1B"]
    for curve in losses.values():
        assert curve == pytest.approx(reference, abs=1e-5)
    weight_gaps = [float(gap) for gap in re.findall(r"difference in a trained weight: (\S+)", text)]
    assert weight_gaps == pytest.approx([0] * 4, abs=1e-5)

    assert held["DDP"] == [whole, whole]
    assert held["FSDP"] == [{name: count // 2 for name, count in whole.items()}] * 2
    first, second = held["Pipeline, 1F1B"]
    assert all({first[name], second[name]} == {0, count} for name, count in whole.items())
    assert first["first.weight"] and second["head.weight"]

    assert orders(passes["Pipeline, GPipe"]) == ["f0 f1 f2 f3 b3 b2 b1 b0"] * 2
    assert orders(passes["Pipeline, 1F1B"]) == ["f0 f1 b0 f2 b1 f3 b2 b3", "f0 b0 f1 b1 f2 b2 f3 b3"]


def test_digits(tmp_path):
    with kernel_for("2_digits.ipynb", tmp_path) as kernel:
        text = kernel.run_notebook()
        assert "scikit-learn's digits: " in text
        accuracy, rates = kernel.value("(metrics['Accuracy/test'], history.rates)")
        assert accuracy > 0.95
        assert kernel.value("confusion.trace().item()") == 359 - kernel.value("len(mistakes)") == round(359 * accuracy)
        assert rates.index(max(rates)) + 1 == round(0.2 * len(rates))
        assert rates[-1] < max(rates) / 1000
        assert "repeats 359 of 359 predictions" in text

        write_fake_mnist(tmp_path / "data", train=100, test=12)
        text = kernel.run_notebook(DATA_DIR=str(tmp_path / "data"))
        assert "MNIST: 96 train, 4 val, 12 test" in text
        assert "repeats 12 of 12 predictions" in text


def test_blood_pressure(tmp_path):
    with kernel_for("3_blood_pressure.ipynb", tmp_path) as kernel:
        text = kernel.run_notebook()
        assert "Warning: The data is simulated" in text
        assert "SBP: the model beats its best baseline" in text
        assert "mmHg (simulated data)" in text
        faults = kernel.value("checked['rejected'].tolist()")
        assert faults == ["", "gap in the PPG", "", "flat PPG", "", "clipped PPG"]
        metrics, errors = kernel.value("(metrics, errors.to_dict())")
        assert kernel.value("(work / 'cohort' / 'report.html').is_file()")
        for target in ("sbp", "dbp"):
            assert metrics[f"MAE/test_{target}"] < 0.9 * metrics[f"MeanBaselineMAE/test_{target}"]
            error = errors[target.upper()]
            assert error["Fine-tuned"] == min(error.values())
            # The loaded model gives the test's estimates from the raw signal, but for the window with the gap.
            raw, tested = kernel.value(f"(estimates['{target}'].fillna(0).tolist(), after['{target}'].tolist())")
            assert raw == pytest.approx([*tested[:2], 0, *tested[3:]], abs=0.5)
        assert kernel.value("estimates['rejected'][2]") == "gap in the PPG"
        uncalibrated, calibrated = kernel.value("calibrated.sum(axis=1).tolist()")
        assert calibrated < uncalibrated

        folder = write_cohort(tmp_path / "ward", simulate_cohort(5, seconds=112, rate=200, seed=1))
        text = kernel.run_notebook(DATA_DIR=str(folder))
        assert "mmHg (ward)" in text
        assert "112 s at 200 Hz" in text
        assert kernel.value("recording.name not in set(cohort.table('train')['record'])")
        assert kernel.value("metrics['Samples/test']") == 16
        assert math.isfinite(kernel.value("float(estimates['sbp'][0])"))
