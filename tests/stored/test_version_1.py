"""Models and runs of jettag 0.1.0. The runs were stopped in their second epoch. Never regenerate them."""

import json
import shutil
from pathlib import Path

import awkward as ak
import numpy as np
import pytest

import jettag
from jettag.io.sources import find_sources

DIRECTORY = Path(__file__).parent / "v1"
COMMON_OVERRIDES = {
    "data.train": "demo:val",
    "preprocessing.features": {"pid": {"transform": "pdg_id"}, "charge": {}},
    "train.epochs": 2,
    "train.batch_size": 32,
    "train.select": "loss",
    "compute.device": "cpu",
}
MODEL_OVERRIDES = {
    "top-reln": {"width": 8, "blocks": 2},
    "top-reln-plus": {"width": 32, "blocks": 1, "heads": 1},
    "top-images": {"fields": [2, 2], "kernels": [4, 3], "hidden": 8, "integration": "monomials"},
}
# Trained on a file whose column `part_deta` holds the charge. Later releases compute a feature of that name.
STORED_COLUMN_MODEL = DIRECTORY / "stored-column.safetensors"


def read_test_jets():
    return jettag.read_jets("demo:test", features=["pid", "charge"])[:8]


def read_expected(name):
    return json.loads((DIRECTORY / f"{name}.json").read_text())


def write_stored_column_file(path, split, row_count=None):
    table = ak.from_parquet(find_sources(f"demo:{split}")[0].path)[:row_count]
    table["part_deta"] = table["part_charge"]
    ak.to_parquet(table, path)
    return path


def assert_reads_stored_column(model, directory):
    actual = jettag.load(model).logits(write_stored_column_file(directory / "jets.parquet", "test", 8))
    np.testing.assert_allclose(actual, read_expected("stored-column")["logits"], atol=1e-4)


@pytest.mark.parametrize("name", MODEL_OVERRIDES)
def test_load_v1_model_reproduces_logits(name):
    actual = jettag.load(DIRECTORY / name).logits(read_test_jets())
    np.testing.assert_allclose(actual, read_expected(name)["logits"], atol=1e-4)


@pytest.mark.parametrize("from_record", [True, False], ids=["run.json", "original command"])
@pytest.mark.parametrize("name", MODEL_OVERRIDES)
def test_train_v1_run_resumes_to_same_loss(name, from_record, tmp_path, caplog):
    caplog.set_level("INFO", "jettag")
    run = shutil.copytree(DIRECTORY / name, tmp_path / name)
    overrides = COMMON_OVERRIDES | {"model": MODEL_OVERRIDES[name]}
    arguments = (run / "run.json",) if from_record else (name, overrides)
    metrics = jettag.train(*arguments, out=run)
    assert metrics["loss"] == pytest.approx(read_expected(name)["final_loss"], abs=1e-3)
    assert "after step 20" in caplog.text
    assert jettag.train(*arguments, out=run) == metrics  # the rewritten files are still read as a 0.1.0 run


def test_train_v1_distilled_run_keeps_teacher_weights_and_split(tmp_path):
    """Its teacher has been renamed, its weights set the class fractions, and it trains on its test jets."""
    run = shutil.copytree(DIRECTORY / "distilled", tmp_path / "run")
    jettag.train(run / "run.json", out=run)
    actual = jettag.load(run).logits(read_test_jets())
    np.testing.assert_allclose(actual, read_expected("distilled")["final_logits"], atol=1e-4)


def test_train_v1_fine_tuning_keeps_label_values_of_start_model(tmp_path, monkeypatch):
    """They invert the file's labels, so a new run would not inherit them."""
    monkeypatch.chdir(shutil.copytree(DIRECTORY / "inverted", tmp_path / "inverted"))
    actual = jettag.train("run/run.json", out="run")["loss"]
    assert actual == pytest.approx(read_expected("inverted")["final_loss"], abs=1e-3)


def test_load_v1_model_with_computed_feature_name_reads_stored_column(tmp_path):
    assert_reads_stored_column(STORED_COLUMN_MODEL, tmp_path)


def test_calibrate_v1_model_preserves_logits(tmp_path):
    files = [write_stored_column_file(tmp_path / f"{split}.parquet", split) for split in ("train", "test")]
    jettag.calibrate(STORED_COLUMN_MODEL, files, out=tmp_path / "calibrated.safetensors")
    assert_reads_stored_column(tmp_path / "calibrated.safetensors", tmp_path)


def test_load_v1_model_calibrated_by_v2_restores_logits(tmp_path):
    """0.2.0 marked this file as its own without migrating it, which shifted these logits by up to 0.025."""
    assert_reads_stored_column(DIRECTORY.with_name("v2") / "calibrated-v1.safetensors", tmp_path)
