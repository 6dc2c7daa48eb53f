"""`jettag compare` on runs without `--data`."""

import json
import shutil
from dataclasses import replace

import pytest

import jettag
from jettag import JettagError
from tests.tagging.runs import TINY_OVERRIDES


def test_compare_ranks_grid_by_validation_loss(tmp_path, run_command):
    jets = jettag.read_jets("demo:val")
    grid = tmp_path / "grid"
    overrides = TINY_OVERRIDES | {
        "data.train": jets[:96],
        "data.val": jets[96:160],
        "data.test": jets[160:200],
    }
    losses = {}
    for learning_rate, seed in [(1e-6, 0), (1e-2, 0), (1e-2, 1)]:
        run = grid / f"{learning_rate}-{seed}"
        jettag.train(
            "top-reln",
            overrides | {"train.learning_rate": learning_rate, "train.seed": seed, "train.select": "loss"},
            out=run,
        )
        losses.setdefault(learning_rate, []).append(
            json.loads((run / "metrics.json").read_text())["validation"]["loss"]
        )
    shutil.copytree(run, grid / "stopped", ignore=shutil.ignore_patterns("metrics.json"))
    actual = [(row.settings, row.metrics["loss"].tolist()) for row in jettag.compare(grid).rows]
    expected = sorted(losses.items(), key=lambda item: sum(item[1]) / len(item[1]))
    assert actual == [({"train.learning_rate": learning_rate}, values) for learning_rate, values in expected]
    status, output = run_command("compare", grid, "--out", tmp_path / "page")
    assert status == 0, output
    assert "same 64 validation jets" in output, output
    assert "stopped" in output, output
    assert (tmp_path / "page" / "ranking.csv").exists()

    jettag.train("top-reln", overrides | {"data.val": jets[200:264]}, out=grid / "other")
    with pytest.raises(JettagError, match="validated on other jets"):
        jettag.compare(grid)


def test_compare_runs_on_different_in_memory_jets_raises(tmp_path):
    jets = jettag.read_jets("demo:val")[:60]
    for name, scale in (("a", 1), ("b", 1), ("c", 1.01)):
        data = {"data.train": replace(jets, p4=jets.p4 * scale), "start_from": "top-reln-plus-tiny"}
        jettag.train("fine-tune", data | {"train.epochs": 1}, out=tmp_path / name)
    assert len(jettag.compare(tmp_path / "a", tmp_path / "b").rows) == 1
    with pytest.raises(JettagError, match="validated on other jets"):
        jettag.compare(tmp_path / "a", tmp_path / "c")


@pytest.fixture(scope="module")
def regression_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("regression") / "run"
    overrides = {"data.train": "demo:val", "data.cuts": ["jet_pt < 560"], "targets.mass": "jet_mass"}
    jettag.train("top-reln", TINY_OVERRIDES | overrides | {"train.select": "mass_resolution"}, out=run)
    return run


@pytest.mark.parametrize(("select", "expected"), [("mass_resolution", "ba"), ("origin_accuracy", "ab")])
def test_compare_ranks_by_selected_target_metric(regression_run, tmp_path, select, expected):
    """In each case, the run that is better by the selected metric has the higher loss."""
    for learning_rate, (name, value) in enumerate({"a": 0.9, "b": 0.6}.items(), 1):
        run = shutil.copytree(regression_run, tmp_path / name)
        config, results = (json.loads((run / file).read_text()) for file in ("run.json", "metrics.json"))
        assert results["training"]["best"]["metric"] == "mass_resolution"
        config["train"] |= {"select": select, "learning_rate": learning_rate}
        results["validation"]["loss"] = 2.0 if name == expected[0] else 1.0
        results["validation"]["targets"]["mass"]["resolution"] = value
        results["training"]["best"] |= {"metric": select, "value": value}
        (run / "run.json").write_text(json.dumps(config))
        (run / "metrics.json").write_text(json.dumps(results))
    ranking = jettag.compare(tmp_path)
    assert ranking.metric == select
    assert [row.runs[0].name for row in ranking.rows] == list(expected)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"targets.m": ["jet_mass", "log(jet_mass)"]}, "targets differ"),
        (
            {"targets.m": ["jet_mass"], "data.columns.weight": [False, "jet_pt"]},
            "different labels or weights",
        ),
    ],
)
def test_compare_runs_with_different_truth_raises(grid, message, tmp_path):
    overrides = TINY_OVERRIDES | {"data.train": "demo:val", "data.cuts": ["jet_pt < 560"], "data.classes": []}
    jettag.train_grid("top-reln", overrides, grid=grid, out=tmp_path)
    with pytest.raises(JettagError, match=message):
        jettag.compare(tmp_path)
