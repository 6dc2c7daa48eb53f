"""Stopped runs keep the shipped weights that they began with, after a release has replaced those."""

import numpy as np
import pytest

import jettag
from jettag.inference.model_card import read_tagger
from jettag.storage import model_file
from jettag.tagging import pretrained
from jettag.training import grid
from jettag.training.launch import check_config
from tests.reading import samples
from tests.tagging.runs import train_until_step

OVERRIDES = {"data.train": "demo:val", "train.epochs": 1, "train.batch_size": 64}


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    """Two models with the same network, and a wider one."""
    directory = tmp_path_factory.mktemp("models")
    for name, seed, width in (("old", 0, 32), ("new", 1, 32), ("wide", 0, 48)):
        overrides = OVERRIDES | {"model.width": width, "model.blocks": 1, "train.seed": seed}
        jettag.train("top-reln-plus", overrides, out=directory / name)
    return {path.name: path / "model.safetensors" for path in directory.iterdir()}


@pytest.fixture
def shipped(model_paths, monkeypatch):
    paths = {"best": model_paths["old"]}
    for module in (pretrained, model_file, grid):
        monkeypatch.setattr(module, "list_shipped_weights", lambda: paths)
    return paths


def replace_weights(shipped, new_path):
    shipped.update({"best": new_path, "best-v1": shipped["best"]})


def read_start_digest(run_path):
    return model_file.read_model(run_path)[1]["data"]["start_from"]


@pytest.mark.parametrize(
    ("config", "key"), [("fine-tune", "start_from"), ("top-reln-plus-tiny", "distil.teacher")]
)
def test_resume_after_replacement_matches_unbroken_run(model_paths, shipped, tmp_path, config, key):
    overrides = OVERRIDES | {key: "best"}
    jettag.train(config, overrides, out=tmp_path / "unbroken")
    train_until_step(2, config, overrides, tmp_path / "run")
    replace_weights(shipped, model_paths["wide"])
    check_config(config, overrides, out=tmp_path / "run")
    jettag.train(config, overrides, out=tmp_path / "run")
    assert read_tagger(tmp_path / "run").digest == read_tagger(tmp_path / "unbroken").digest


@pytest.mark.parametrize("replacement", ["new", "wide"])
def test_resume_folds_after_replacement_starts_all_from_old_weights(
    model_paths, shipped, tmp_path, replacement
):
    jets = samples.load_sample_jets(400)
    names = "part_energy", "part_px", "part_py", "part_pz"
    columns = {name: samples.to_jagged(jets, values) for name, values in zip(names, jets.p4.T, strict=True)}
    columns |= {"label": jets.labels, "event": np.arange(len(jets))}
    path = samples.write_tree(tmp_path / "jets.root", columns)
    overrides = OVERRIDES | {"start_from": "best", "data.train": path, "data.folds": 2, "data.event": "event"}
    train_until_step(1, "fine-tune", overrides, tmp_path / "run")
    replace_weights(shipped, model_paths[replacement])
    jettag.train("fine-tune", overrides, out=tmp_path / "run")
    digests = [read_start_digest(tmp_path / f"run/fold-{fold}") for fold in range(2)]
    assert digests == [read_tagger(model_paths["old"]).digest] * 2


def test_train_grid_after_replacement_starts_all_from_old_weights(model_paths, shipped, tmp_path):
    arguments = {"grid": {"train.seed": [0, 1]}, "out": tmp_path}
    jettag.train_grid("fine-tune", OVERRIDES | {"start_from": "best"}, share=(1, 2), **arguments)
    replace_weights(shipped, model_paths["wide"])
    jettag.train_grid("fine-tune", OVERRIDES | {"start_from": "best"}, share=(0, 2), **arguments)
    assert read_start_digest(tmp_path / "seed-0") == read_tagger(model_paths["old"]).digest


def test_train_grid_over_versions_keeps_them_distinct(model_paths, shipped, tmp_path):
    replace_weights(shipped, model_paths["new"])
    arguments = {"grid": {"start_from": ["best-v1", "best"]}, "out": tmp_path}
    for index in range(2):
        jettag.train_grid("fine-tune", OVERRIDES, share=(index, 2), **arguments)
    assert read_start_digest(tmp_path / "start_from-best") == read_tagger(model_paths["new"]).digest
