"""Systematic variations in `jettag vary`."""

import json
from dataclasses import replace

import numpy as np
import pytest

import jettag
from jettag.evaluation import Scores
from jettag.evaluation.shifts import SystematicShifts
from tests.tagging.untrained import build_untrained_tagger


def test_shift_paired_error_matches_spread_of_change():
    rng = np.random.default_rng(0)
    labels = np.arange(600) % 2
    results = []
    for _ in range(200):
        nominal = Scores(labels, rng.normal(size=600) + labels, rng.exponential(size=600))
        varied = replace(nominal, logits=nominal.logits + rng.normal(-0.1, 0.2, 600))
        shift = SystematicShifts.from_scores(nominal, {"v": varied}).cuts["v"]["score > 0.5"].mistag
        results.append((shift.change, shift.error))
    changes, errors = np.transpose(results)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(changes.std(), rel=0.15)


def test_vary_scale_matches_scoring_scaled_jets():
    tagger = jettag.load("top-reln-plus-v1")
    jets = jettag.read_jets("demo:val")[:300]
    actual = jettag.vary(tagger, jets, variations=[{"scale": -0.1}, {"scale": 0}])
    before, after = (
        tagger.logits(replace(jets, p4=jets.p4 * np.float32(scale)))[jets.labels == 1] for scale in (1, 0.9)
    )
    threshold = np.sort(before)[::-1][(len(before) - 1) // 2]
    shift = actual.cuts["scale=-0.1"]["50% of nominal signal"].efficiency
    assert shift.value == pytest.approx(np.mean(after >= threshold))
    assert shift.change == pytest.approx(np.mean(after >= threshold) - np.mean(before >= threshold))
    assert shift.change
    assert actual.cuts["scale=0"] == actual.cuts["nominal"]


def test_vary_command_writes_default_variations(write_random_model, tmp_path, run_command):
    json_path = tmp_path / "variations.json"
    arguments = "vary", write_random_model(), "demo:val", "--cut", "jet_pt < 560", "--json", json_path
    status, output = run_command(*arguments, "--report", tmp_path, "--experiment", "CMS Simulation")
    assert status == 0, output
    assert "no charges" not in output, output
    variations = json.loads(json_path.read_text())["variations"]
    assert len({variation["auc"] for variation in variations.values()}) > 4
    assert len(variations) == 8
    assert "jet_pt &lt; 560" in (tmp_path / "variations.html").read_text()
    assert run_command(*arguments, "--variation", "soft=60,soft_pt=1")[0] == 0
    assert list(json.loads(json_path.read_text())["variations"]) == ["nominal", "soft=60, soft_pt=1"]
    assert "Did you mean `soft`" in run_command(*arguments, "--variation", "sofft=6")[1]
    json_path.write_text('{"user": 1}')
    assert "not an earlier output" in run_command(*arguments)[1]


def test_vary_alternative_sample_of_one_class_has_unpaired_error():
    tagger = jettag.load("top-reln-plus-v1")
    jets = jettag.read_jets("demo:val")[:400]
    nominal, other = jets[:200], jets[200:][jets.labels[200:] == 1]
    actual = jettag.vary(tagger, nominal, alternatives={"other": other}, efficiencies=[0.7])
    before = np.sort(tagger.logits(nominal)[nominal.labels == 1])[::-1]
    threshold = before[int(np.ceil(0.7 * len(before) - 1e-9)) - 1]
    assert list(actual.cuts) == ["nominal", "other"]
    shift = actual.cuts["other"]["70% of nominal signal"]
    assert shift.mistag is None
    assert shift.efficiency.value == pytest.approx(np.mean(tagger.logits(other) >= threshold))
    assert shift.efficiency.error == pytest.approx(np.sqrt(0.21 / len(before) + 0.21 / len(other)), rel=0.15)
    assert "not paired" in str(actual)


def test_vary_impact_parameter_scale_reaches_derived_features():
    tagger = build_untrained_tagger(preprocessing={"features": {"d0": "tanh(part_d0val)"}})
    jets = jettag.read_jets("demo:val")[:200]
    d0 = np.random.default_rng(0).normal(size=len(jets.p4))
    nominal, scaled = (replace(jets, features={"part_d0val": factor * d0}) for factor in (1, 1.5))
    actual = jettag.vary(tagger, nominal, variations=[{"ip_scale": 0.5}])
    assert actual.auc["ip_scale=0.5"] == pytest.approx(tagger.scores(scaled).roc().auc)
    assert actual.auc["ip_scale=0.5"] != actual.auc["nominal"]
    with pytest.raises(jettag.JettagError, match="needs the error of part_d0val"):
        jettag.vary(tagger, nominal, variations=[{"ip_resolution": 0.5}])
