"""Models that release 0.2.0 imported from weaver, or trained with its data configs."""

import pytest

from jettag.inference.model_card import read_tagger
from jettag.storage import model_file
from jettag.storage.migrations import restore_weaver_translation
from jettag.tagging.baselines import complete_features
from tests.deploy.weaver_models import CONFIG, build_particlenet, import_state, write_data_config, write_jets

pytest.importorskip("weaver")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_jets(tmp_path_factory.mktemp("weaver"))


def rewrite_as_version_2(monkeypatch, path, **config):
    """Give the imported model at `path` the expressions and the format of release 0.2.0."""
    weights, header = model_file.read_model(path)
    pt_log = "np.log(np.hypot(part_px, part_py))"
    values = [pt_log, f"-(({pt_log}) - np.log(jet_pt))", "part_deta", "part_dphi"]
    for feature, value in zip(header["preprocessing"]["features"].values(), values, strict=True):
        feature["value"] = value
    header |= {"observers": ["jet_pt"], "columns": {}, "config": header["config"] | config}
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", 2)
        model_file.write_model(path, weights, header)


def test_load_of_model_imported_by_version_2_gives_weaver_inputs(tmp_path, monkeypatch, file):
    model = import_state(tmp_path, build_particlenet().state_dict())
    expected = read_tagger(model).card
    rewrite_as_version_2(monkeypatch, model)
    migrated = read_tagger(model).card
    assert (migrated.preprocessing, migrated.observers) == (expected.preprocessing, expected.observers)
    assert migrated.columns == expected.columns


def test_load_of_model_trained_by_version_2_keeps_computed_inputs(tmp_path, monkeypatch):
    model = import_state(tmp_path, build_particlenet().state_dict())
    rewrite_as_version_2(monkeypatch, model, data={"train": ["jets.root"]})
    assert read_tagger(model).card.preprocessing.features["part_deta"].value == "part_deta"


def test_restore_weaver_translation_for_version_2_gives_computed_names(tmp_path):
    path = write_data_config(tmp_path, CONFIG | {"selection": "jet_pt > 600"})
    config = complete_features({"data": {"weaver": str(path)}, "model": {"name": "particlenet"}})
    saved = {"data": {"columns": {}}, "model": {"points": [-2, -1]}}
    assert restore_weaver_translation(config, saved, 3) == config
    restored = restore_weaver_translation(config, saved, 2)
    assert restored["data"]["train_cuts"] == ["jet_pt > 600"] and restored["model"]["points"] == [-2, -1]
    assert restored["preprocessing"]["features"]["pt_log"]["value"] == "np.log(np.hypot(part_px, part_py))"
