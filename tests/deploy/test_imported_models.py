"""An imported weaver model in scoring, augmentation, training and export."""

import awkward as ak
import numpy as np
import pytest
import torch

import jettag
from jettag.data.augmentation import AugmentationConfig
from tests.deploy.weaver_models import (
    build_particlenet,
    build_transformer,
    compute_features,
    compute_weaver_logits,
    import_state,
    write_jets,
)

pytest.importorskip("weaver")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_jets(tmp_path_factory.mktemp("weaver"))


def write_without_stored_kinematics(file, path):
    jets = ak.from_parquet(file)
    ak.to_parquet(jets[[name for name in jets.fields if name[:4] != "jet_" and name[:6] != "part_d"]], path)
    return path


def test_imported_model_on_file_without_stored_kinematics_computes_them(tmp_path, file):
    tagger = jettag.load(import_state(tmp_path, build_particlenet().state_dict()))
    stored = compute_features(tagger, tagger.read(file))
    computed = compute_features(
        tagger, tagger.read(write_without_stored_kinematics(file, tmp_path / "a.parquet"))
    )
    np.testing.assert_allclose(
        stored[:, 2:] - computed[:, 2:], np.broadcast_to([0.01, 0], stored[:, 2:].shape), atol=1e-5
    )
    assert np.median(stored[:, 1] - computed[:, 1]) == pytest.approx(0.7 * np.log(1.05), abs=1e-5)


def test_augmentation_of_file_kinematics_keeps_only_stored_corrections(file):
    names = ["part_deta", "part_dphi", "jet_pt"]
    jets = jettag.read_jets(file, features=[f"file.{name}" for name in names], keep=["file.jet_energy"])[5:]
    augmentation = AugmentationConfig(scale=0.2, resolution=0.2, lost_tracks=0.2, splits=0.1, soft=10)
    varied = augmentation.apply(jets, np.random.default_rng(0), full=True)
    computed = jettag.read_jets(jettag.Jets(varied.p4, varied.offsets), features=names, keep=["jet_energy"])
    deta, dphi, jet_pt = (computed.features[name] for name in names)
    for name, expected in zip(names, (deta + 0.01, dphi, 1.05 * jet_pt), strict=True):
        np.testing.assert_allclose(varied.features[f"file.{name}"], expected, atol=1e-5, rtol=1e-5)
    np.testing.assert_allclose(
        varied.columns["file.jet_energy"], 1.05 * computed.columns["jet_energy"], rtol=1e-5
    )


def test_imported_model_with_augmentation_keeps_only_stored_corrections(tmp_path, file):
    tagger = jettag.load(import_state(tmp_path, build_particlenet().state_dict()))
    augmentation = AugmentationConfig(scale=0.2, resolution=0.2, lost_tracks=0.2, splits=0.1, soft=10)
    varied = augmentation.apply(tagger.read(file), np.random.default_rng(0), full=True)
    actual = compute_features(tagger, varied)
    recomputed = compute_features(tagger, tagger.read(jettag.Jets(varied.p4, varied.offsets)))
    is_unclipped = (recomputed[:, 1] > -0.9) & (recomputed[:, 1] < 1.9)
    difference = (actual - recomputed)[is_unclipped]
    expected = np.broadcast_to([0, 0.7 * np.log(1.05), 0.01, 0], difference.shape)
    np.testing.assert_allclose(difference, expected, atol=1e-4)


def test_export_of_imported_model_matches_weaver(tmp_path, file):
    onnxruntime = pytest.importorskip("onnxruntime")
    from jettag.deploy.onnxgraph import onnx_inputs

    network = build_particlenet(conv_params=[(5, (8, 4))], fc_params=[(8, 0)])
    tagger = jettag.load(model := import_state(tmp_path, network.state_dict(), "neighbours=5"))
    jettag.export(model, out=tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(["logits"], onnx_inputs(tagger.read(file), tagger.card))
    np.testing.assert_allclose(
        logits, compute_weaver_logits(network, tmp_path / "data.yaml", file)[:, ::-1], atol=1e-3
    )


def test_export_of_lgatr_slim_matches_torch(write_random_model):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("lgatr")
    model = write_random_model("lgatr-slim", {"model": {"blocks": 1, "width": 16}})
    assert jettag.export(model, out=model.with_suffix(".onnx")) < 1e-3


def test_imported_model_on_file_with_puppi_weights_ignores_them(tmp_path, file):
    tagger = jettag.load(import_state(tmp_path, build_particlenet().state_dict()))
    jets = ak.from_parquet(file)
    ak.to_parquet(ak.with_field(jets, 0.5 + 0 * jets.part_px, "part_puppiWeight"), tmp_path / "a.parquet")
    np.testing.assert_array_equal(tagger.read(tmp_path / "a.parquet").p4, tagger.read(file).p4)


def test_predict_with_imported_model_copies_stored_observers(tmp_path, file):
    jettag.predict(import_state(tmp_path, build_particlenet().state_dict()), file, out=tmp_path / "s.parquet")
    assert ak.from_parquet(tmp_path / "s.parquet").jet_pt.tolist() == ak.from_parquet(file).jet_pt.tolist()


@pytest.mark.parametrize("build", [build_particlenet, build_transformer])
def test_imported_model_supports_training_workflows(tmp_path, build):
    tagger = jettag.load(model := import_state(tmp_path, build().state_dict()))
    batch = tagger.card.build_batch(tagger.read("demo:val")[:8])
    torch.testing.assert_close(tagger.network.eval()(batch), tagger.network.train()(batch))
    overrides = {
        "data.train": "demo:val",
        "train.epochs": 2,
        "train.batch_size": 32,
        "train.learning_rate": 3e-3,
    }
    initial_loss = jettag.evaluate(model, "demo:val").loss
    tuned = jettag.train("fine-tune", overrides | {"start_from": str(model)}, out=tmp_path / "tuned")
    assert tuned["loss"] < initial_loss - 0.05
    student_overrides = overrides | {"distil.teacher": str(tmp_path / "tuned"), "distil.share": 1}
    assert jettag.train("top-reln-plus-tiny", student_overrides, out=tmp_path / "student")["auc"] > 0.8
    pytest.importorskip("onnxruntime")
    jettag.export(tmp_path / "tuned", out=tmp_path / "tuned.onnx")  # export verifies the graph against torch
    assert (tmp_path / "tuned.onnx").stat().st_size > 10_000
