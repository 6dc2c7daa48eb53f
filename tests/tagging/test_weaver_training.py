"""Training with a weaver data config."""

import awkward as ak
import numpy as np
import pytest

import jettag
from jettag import JettagError
from jettag.inference.model_card import read_tagger
from jettag.training.launch import load_config
from tests.deploy.weaver_models import (
    CONFIG,
    LENGTH,
    VARIABLES,
    write_data_config,
)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"file_magic": {"a": {"x": 1}}}, "file_magic"),
        ({"selection": "__import__('os').system('true')"}, "__import__"),
        ({"labels": {"type": "custom", "value": {"a": "label", "b": "jet_pt"}}}, "labels"),
        ({"resample": True}, "resample"),
    ],
)
def test_translate_weaver_config_with_unsupported_key_names_it(tmp_path, change, name):
    with pytest.raises(JettagError, match=rf"data\.yaml.*{name}"):
        load_config(
            "top-reln-plus",
            {"data.train": "a.root", "data.weaver": str(write_data_config(tmp_path, CONFIG | change))},
        )


def test_train_with_weaver_config_applies_it(tmp_path):
    config = CONFIG | {"selection": "jet_mass > 60", "test_time_selection": "jet_mass > 100"}
    config["preprocess"] = {"method": "auto"}
    config["inputs"] = {"pf_features": {"length": LENGTH, "vars": ["pt_log", VARIABLES[1]]}}
    config["weights"] = {
        "use_precomputed_weights": False,
        "reweight_method": "flat",
        "reweight_vars": {"jet_pt": [550, 600, 650], "jet_mass": [0, 170, 1000]},
        "reweight_classes": ["jet_isQCD", "jet_isTop"],
    }
    data = {
        "data.train": "demo:val",
        "data.test": "demo:test",
        "data.weaver": str(write_data_config(tmp_path, config)),
    }
    metrics = jettag.train(
        "top-reln-plus-tiny", data | {"train.epochs": 8, "train.batch_size": 32}, out=tmp_path / "run"
    )
    assert metrics["auc"] > 0.7 and metrics["classes"] == ["QCD", "Top"]
    assert metrics["jets"] == (jettag.read_jets("demo:test").kinematics()["jet_mass"] > 100).sum()
    features = jettag.read_jets("demo:val", features=["log(part_pt)"], cuts=["jet_mass > 60"]).features
    low, middle, high = np.percentile(features["log(part_pt)"], [16, 50, 84])
    fitted = read_tagger(tmp_path / "run").card.preprocessing.features["pt_log"]
    assert (fitted.center, fitted.scale) == pytest.approx(
        (middle, max(high - middle, middle - low)), abs=0.04
    )
    jettag.predict(tmp_path / "run", "demo:val", out=tmp_path / "scores.parquet")
    assert "jet_pt" in ak.from_parquet(tmp_path / "scores.parquet").fields
