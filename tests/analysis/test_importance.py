"""Permutation importance and leave-one-out attribution in `jettag explain`."""

import json
from dataclasses import replace

import numpy as np
import pytest

import jettag
from jettag.data.jets import Jets


def test_explain_attribution_equals_leave_one_out_change(write_random_model):
    tagger = jettag.load(write_random_model(classes=("qcd", "top", "W")))
    jets = jettag.read_jets("demo:val")[:20]
    actual = jettag.explain(tagger, jets, jet=7, signal="W").jet
    jet = jets[7]
    reduced = replace(jet, p4=np.delete(jet.p4, 2, 0), offsets=jet.offsets - [0, 1], features={})
    reduced_logit, logit = tagger.logits(Jets.concatenate([reduced, jet])) @ [-1, 0, 1]
    assert (actual.logit, actual.parts[2]) == pytest.approx((logit, logit - reduced_logit), abs=1e-4)
    assert actual.pt == pytest.approx(np.hypot(*jet.p4[:, 1:3].T))
    assert np.average(actual.dphi, weights=actual.pt) == pytest.approx(0, abs=0.01)


def test_explain_large_jet_removes_soft_constituents_in_groups(write_random_model, monkeypatch):
    tagger = jettag.load(write_random_model())
    jets = jettag.read_jets("demo:val")[:3]
    expected = jettag.explain(tagger, jets).jet
    monkeypatch.setattr("jettag.analysis.importance.MAX_REMOVALS", 8)
    actual = jettag.explain(tagger, jets).jet
    order = np.argsort(-actual.pt)
    assert actual.parts[order[:4]] == pytest.approx(expected.parts[order[:4]], abs=1e-4)
    assert np.count_nonzero(~np.isclose(np.diff((actual.parts / actual.pt)[order]), 0, atol=1e-12)) == 7


def test_explain_ignored_input_has_zero_importance(write_random_model):
    features = {"preprocessing.features": {name: {} for name in ("part_charge", "part_pid")}}
    tagger = jettag.load(write_random_model("top-reln", features))
    ignored = tagger.card.preprocessing.features["part_pid"].model_copy(update={"scale": 1e30})
    tagger.card.preprocessing.features["part_pid"] = ignored
    actual = jettag.explain(tagger, "demo:val", jets=60)
    assert actual.importances["part_pid"].shift < 1e-6 < actual.importances["part_charge"].shift
    assert list(actual.importances)[-1] == "part_pid"
    assert actual.jet_count == 60


def test_explain_command_writes_outputs_and_rejects_invalid_index(write_random_model, tmp_path, run_command):
    arguments = "explain", write_random_model(), "demo:val", "--jets", 20
    status, output = run_command(*arguments, "--jet", 3, "--report", tmp_path, "--json", tmp_path / "e.json")
    assert status == 0, output
    assert "constituent of jet 3" in output, output
    assert {path.stem for path in tmp_path.glob("*.pdf")} == {"importance", "jet"}
    attributions = json.loads((tmp_path / "e.json").read_text())["jet"]["parts"]
    assert len(attributions) == jettag.read_jets("demo:val").counts[3]
    assert "none has the index 999999" in run_command(*arguments, "--jet", 999_999)[1]
