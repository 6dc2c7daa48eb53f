"""`jettag compare` on models and score files."""

import hashlib
import shutil
from importlib.resources import files

import numpy as np
import pytest

import jettag
from jettag.analysis import compare


@pytest.fixture(scope="module")
def model(write_random_model):
    return write_random_model()


@pytest.fixture(scope="module")
def score_file(model):
    path = model.with_name("scores.csv")
    jettag.predict(model, "demo:val", out=path)
    return path


def test_compare_model_with_its_score_file_finds_no_difference(model, score_file, tmp_path, run_command):
    status, output = run_command("compare", model, score_file, "--data", "demo:val", "--out", tmp_path)
    assert (status, output.count("not resolved")) == (0, 5)
    assert "Table 4" not in output
    rows = (tmp_path / "comparison.csv").read_text().splitlines()[1:]
    model_metrics, file_metrics = (np.double(row.split(",")[2:8:2]) for row in rows)
    assert model_metrics == pytest.approx(file_metrics)


def test_compare_groups_seeds_by_config_or_name(model, score_file, write_random_model):
    other_seed = write_random_model("top-reln", {"train.seed": 1})
    wider = write_random_model("top-reln", {"model.width": 32})
    actual = jettag.compare(model, wider, other_seed, f"external={score_file.parent}/*.csv", data="demo:val")
    assert [len(seeds) for seeds in actual.taggers.values()] == [2, 1, 1]
    assert list(actual.taggers)[1:] == [str(wider), "external"]


def test_compare_shows_published_results_only_for_official_checksum(score_file, monkeypatch):
    monkeypatch.setattr(compare, "OFFICIAL_JET_COUNT", len(jettag.read_jets("demo:val")))
    assert "Table 4" not in str(jettag.compare(score_file, score_file, data="demo:val"))
    digest = hashlib.md5((files("jettag.assets") / "val.parquet").read_bytes()).hexdigest()
    monkeypatch.setattr(compare, "OFFICIAL_MD5", digest)
    assert "1979 ± 87" in str(jettag.compare(score_file, score_file, data="demo:val"))
    assert "Table 4" not in str(jettag.compare(score_file, score_file))


def test_compare_invalid_arguments_report_cause(model, score_file, tmp_path, run_command):
    conflicting_input = shutil.copy(score_file, tmp_path / "comparison.csv")
    for arguments, cause in [
        ([model, score_file], "Give --data"),
        ([score_file], "at least two"),
        ([score_file, "missing.csv"], "missing.csv: no such file"),
        ([score_file, score_file, "--data", "demo:test"], "same jets"),
        ([score_file, score_file, "--signal", "W"], "no signal class 'W'"),
        ([score_file, conflicting_input, "--out", tmp_path], "is an input"),
    ]:
        status, output = run_command("compare", *arguments)
        assert (status, cause in output) == (1, True), output
