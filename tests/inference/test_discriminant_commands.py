"""`--signal`, `--background`, `--against` and probability columns, through the commands."""

import json

import awkward as ak
import numpy as np
import pytest
from scipy.stats import mannwhitneyu

import jettag
from jettag import JettagError
from jettag.evaluation.report import write_report

CLASSES = ("qcd", "hbb", "top")
DISCRIMINANT = ("--signal", "hbb", "--background", "qcd=0.7,top=0.3")
COLUMN_MODEL = "columns:hbb=old_phbb,top=old_ptop,qcd=old_pqcd"


@pytest.fixture(scope="module")
def model(write_random_model):
    return write_random_model("top-reln-plus", classes=CLASSES)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """The path of 1,500 jets of three classes with stored probabilities, and its per-jet columns."""
    rng = np.random.default_rng(0)
    jets = jettag.read_jets("demo:val")
    jets = jets.take(np.arange(1500) % len(jets))
    labels = rng.integers(3, size=len(jets))
    odds = np.exp(rng.normal(size=(len(jets), 3)) + 2 * np.eye(3)[labels])
    columns = {"msd": rng.uniform(0, 300, len(jets))}
    for index, name in enumerate(CLASSES):
        columns |= {f"label_{name}": labels == index, f"old_p{name}": odds[:, index] / odds.sum(1)}
    p4 = jets.p4 * rng.uniform(0.97, 1.03, (len(jets.p4), 1))
    momenta = {
        f"part_{name}": ak.unflatten(values.copy(), jets.counts)
        for name, values in zip(("energy", "px", "py", "pz"), p4.T, strict=True)
    }
    path = tmp_path_factory.mktemp("sample") / "jets.parquet"
    ak.to_parquet(ak.Array(momenta | columns), path)
    return path, columns


def compute_auc(probabilities, columns, background):
    qcd, hbb, top = probabilities
    values = hbb / (0.7 * qcd + 0.3 * top)
    signal, other = (values[columns[f"label_{name}"]] for name in ("hbb", background))
    return mannwhitneyu(signal, other)[0] / len(signal) / len(other)


def test_eval_with_discriminant_writes_each_background(model, sample, tmp_path, run_command):
    path, columns = sample
    options = "--efficiency", "0.6", "--against", "msd:0,100,300", "--json", tmp_path / "metrics.json"
    status, output = run_command("eval", model, path, *DISCRIMINANT, *options)
    assert status == 0, output
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    expected = compute_auc(jettag.load(model).score(path).T, columns, "top")
    assert metrics["backgrounds"]["top"]["auc"] == pytest.approx(expected, abs=1e-4)
    assert list(metrics["rejection"]) == ["0.6"]
    assert metrics["against"]["msd"]["0.6"][0]["jets"] == np.sum(columns["msd"] < 100)
    assert "no background class 'w'" in run_command("eval", model, path, "--background", "w")[1]


@pytest.mark.parametrize("name", [COLUMN_MODEL, "columns:old_p*"])
def test_evaluate_column_model_matches_direct_computation(name, sample):
    path, columns = sample
    metrics = jettag.evaluate(name, path, signal="hbb", background={"qcd": 0.7, "top": 0.3})
    probabilities = [columns[f"old_p{name}"] for name in CLASSES]
    assert metrics.backgrounds["qcd"].auc == pytest.approx(compute_auc(probabilities, columns, "qcd"))


def test_evaluate_single_column_uses_two_classes_and_refuses_non_probabilities(sample):
    path, columns = sample
    metrics = jettag.evaluate("columns:top=old_ptop", path)
    assert metrics.jets == np.sum(~columns["label_hbb"])
    assert metrics.auc > 0.9
    with pytest.raises(JettagError, match="no probability"):
        jettag.evaluate("columns:top=msd", path)


def test_compare_model_with_columns_draws_each_background(model, sample, tmp_path, run_command):
    options = "--data", sample[0], "--efficiency", "0.6", "--against", "msd:0,100,300", "--out", tmp_path
    status, output = run_command("compare", model, f"old={COLUMN_MODEL}", *DISCRIMINANT, *options)
    assert status == 0, output
    assert "top: rejection at 60%" in output
    assert (tmp_path / "comparison_top.png").exists()
    assert (tmp_path / "comparison_msd_top_60_flat.png").exists()


def test_write_report_with_kept_column_plots_it(model, sample, tmp_path, monkeypatch):
    scores = jettag.load(model).scores(sample[0], keep="msd")
    np.testing.assert_array_equal(scores.columns["msd"], sample[1]["msd"])
    stems = []
    monkeypatch.setattr(
        "jettag.evaluation.report.write_page", lambda *arguments: stems.extend(x.stem for x in arguments[3])
    )
    write_report(scores.apply_discriminant("hbb", ["qcd", "top"]), tmp_path)
    assert {"sculpting_msd", "rejection_msd_top_flat", "rejection_pt_qcd", "rejection_top"} <= set(stems)


def test_calibrate_with_fractions_is_flat_for_that_discriminant(model, sample, tmp_path, run_command):
    path, columns = sample
    calibrated = tmp_path / "calibrated.safetensors"
    options = "--against", "msd:0,100,300", "--out", calibrated
    status, output = run_command("calibrate", model, path, *DISCRIMINANT, *options)
    assert status == 0, output
    assert "msd 100 to 300" in output
    tagger = jettag.load(calibrated)
    outputs = tagger.outputs(path)
    logits = np.log(outputs["score_hbb"] / (0.7 * outputs["score_qcd"] + 0.3 * outputs["score_top"]))
    thresholds = tagger.card.calibration.compute_thresholds(0.1, columns["msd"][:, None])
    assert np.mean((logits > thresholds) != (outputs["mistag"] < 0.1)) < 0.003
    assert np.mean(outputs["mistag"][~columns["label_hbb"]] < 0.1) == pytest.approx(0.1, abs=0.02)
    assert not jettag.evaluate(tagger, path, signal="top").mistag
