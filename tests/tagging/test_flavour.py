"""The config `flavour`: pair targets and column teachers, from training to ONNX."""

import awkward as ak
import numpy as np
import pytest
import torch

import jettag
from jettag.data import keys
from jettag.deploy.onnxgraph import ExportableTagger, onnx_inputs
from jettag.errors import JettagError
from jettag.evaluation import Metrics
from jettag.training.launch import load_config
from tests.tagging.jetset import SLOT_COUNT, build_columns, write_jetset
from tests.tagging.runs import build_task

OVERRIDES = {"train.epochs": 10, "train.batch_size": 16, "train.learning_rate": 5e-3, "compute.device": "cpu"}


def build_flavour_task(path, overrides=None):
    return build_task({"start_from": None} | (overrides or {}), "flavour", train=path)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_jetset(tmp_path_factory.mktemp("jetset") / "jets.h5", *build_columns())


@pytest.fixture(scope="module")
def run(path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("flavour") / "run"
    overrides = {"data.train": path, "data.folds": 2, "data.cuts": ["part_pt > 1.5"]}
    jettag.train("flavour", OVERRIDES | overrides, out=directory)
    return directory


def test_evaluate_flavour_folds_find_secondary_vertices(run, path):
    metrics = jettag.evaluate(run, path, signal="b", background={"c": 0.2, "light": 0.8})
    tracks = {name: values[np.arange(200) % 4 < 3] for name, values in build_columns()[1].items()}
    is_secondary = (tracks["ftagTruthVertexIndex"] > 0) & (tracks["pt"] > 1500)
    vertices = metrics.vertices["vertex"]
    assert vertices.true_vertices == (is_secondary.sum(1) > 1).sum()
    assert min(vertices.efficiency.value, vertices.purity.value) > 0.9
    assert Metrics.from_dict(metrics.to_dict()).vertices == metrics.vertices


def test_predict_flavour_writes_vertex_of_each_track(run, path, tmp_path):
    jettag.predict(run, path, out=tmp_path / "scores.parquet")
    vertices = ak.from_parquet(tmp_path / "scores.parquet").constituent_vertex
    tracks = build_columns()[1]
    is_secondary = (tracks["ftagTruthVertexIndex"] > 0) & (tracks["pt"] > 1500)
    has_vertex = is_secondary & (is_secondary.sum(1, keepdims=True) > 1)
    expected = np.where(has_vertex, has_vertex.argmax(1, keepdims=True), -1)[tracks["valid"]]
    assert (ak.flatten(vertices).to_numpy() == expected).mean() > 0.97


def test_outputs_for_jets_emptied_by_cuts_equal_those_without_tracks(run, tmp_path):
    jets, tracks = build_columns(8)
    tracks["pt"][1] = 1000
    tracks["valid"][0], tracks["valid"][1] = False, np.arange(SLOT_COUNT) < 3
    tagger = jettag.load(run / "fold-0", device="cpu")
    sample = tagger.read(write_jetset(tmp_path / "jets.h5", jets, tracks))[:2]
    assert sample.counts.tolist() == [0, 3]
    inputs = {name: torch.from_numpy(values) for name, values in onnx_inputs(sample, tagger.card).items()}
    traced = ExportableTagger(tagger.network, tagger.card)(inputs)["logits"].detach().numpy()
    logits = tagger.compute_outputs(sample)["logits"]
    np.testing.assert_allclose([*logits, *traced], logits[[0] * 4], atol=1e-4, equal_nan=False)


def test_ensemble_members_with_other_loss_weights_find_vertices(run, path, tmp_path):
    jettag.ensemble(run / "fold-0", run / "fold-1", out=tmp_path / "model.safetensors")
    assert jettag.evaluate(tmp_path / "model.safetensors", path).vertices["vertex"].efficiency.value > 0.9


def test_evaluate_file_without_track_truth_has_jet_metrics(run, path, tmp_path, caplog):
    jets, tracks = build_columns()
    del tracks["ftagTruthVertexIndex"]
    metrics = jettag.evaluate(run, write_jetset(tmp_path / "jets.h5", jets, tracks))
    assert metrics.auc == jettag.evaluate(run, path).auc and not metrics.vertices
    assert "ftagTruthVertexIndex" in caplog.text


def test_train_missing_optional_columns_names_sufficient_overrides(tmp_path):
    jets, tracks = build_columns()
    del jets["GN2v01_pc"], tracks["ftagTruthVertexIndex"]
    path = write_jetset(tmp_path / "jets.h5", jets, tracks)
    with pytest.raises(JettagError, match=r"set distil=null pair_targets=null$"):
        build_flavour_task(path)
    task = build_flavour_task(path, {"distil": None, "pair_targets": None})
    assert list(task.tagger.card.constituent_targets) == ["origin"]


def test_train_missing_input_column_suggests_no_overrides(tmp_path):
    jets, tracks = build_columns()
    del jets["GN2v01_pc"], tracks["phiUncertainty"]
    with pytest.raises(JettagError, match="phiUncertainty") as error:
        build_flavour_task(write_jetset(tmp_path / "jets.h5", jets, tracks))
    assert "null" not in str(error.value)


def test_load_config_null_targets_are_not_inherited(path):
    overrides = {"data.train": path, "start_from": "flavour-simulated", "pair_targets": None}
    config = load_config("fine-tune", overrides)
    assert list(config.constituent_targets) == ["origin"] and not config.pair_targets


def test_logits_with_old_significance_names_are_unchanged(path, tmp_path):
    jets, tracks = build_columns()
    tracks["IP3D_signed_d0_significance"] = tracks.pop("lifetimeSignedD0Significance")
    tracks["IP3D_signed_z0_significance"] = tracks.pop("lifetimeSignedZ0SinThetaSignificance")
    tagger = jettag.load("flavour-simulated", device="cpu")
    paths = path, write_jetset(tmp_path / "jets.h5", jets, tracks)
    np.testing.assert_array_equal(*(tagger.compute_outputs(tagger.read(item))["logits"] for item in paths))


def test_fit_loss_weights_auto_is_inverse_entropy(path):
    task = build_flavour_task(path)
    jets = task.splits.train.dataset.take(task.splits.train.rows)
    secondary_counts = jets.labels.astype(int)
    fractions = {
        "origin": secondary_counts.sum() / jets.counts.sum(),
        "vertex": secondary_counts @ (secondary_counts - 1) / (jets.counts @ (jets.counts - 1)),
    }
    card = task.tagger.card
    for name, target in (card.constituent_targets | card.pair_targets).items():
        entropy = -sum(p * np.log(p) for p in (fractions[name], 1 - fractions[name]))
        assert target.weight == pytest.approx(1 / entropy, rel=0.01)
    with pytest.raises(JettagError, match=r"pair_targets.vertex: .* fewer than two classes"):
        build_flavour_task(path, {"pair_targets.vertex": "ftagTruthVertexIndex - 9"})


@pytest.mark.parametrize(
    "teacher", ["columns:GN2v01_p*", "columns:tau=GN2v01_ptau,b=GN2v01_pb,c=GN2v01_pc,light=GN2v01_pu"]
)
def test_column_teacher_matches_classes_and_skips_unscored_jets(teacher, tmp_path):
    jets, tracks = build_columns()
    jets["GN2v01_pb"][:20] = np.nan
    jets["GN2v01_pb"][20:40] = -99
    path = write_jetset(tmp_path / "jets.h5", jets, tracks)
    with pytest.raises(JettagError, match=r"-99 for a jet.*distil.where"):
        build_flavour_task(path, {"distil.teacher": teacher})
    task = build_flavour_task(path, {"distil.teacher": teacher, "distil.where": "GN2v01_pb != -99"})
    rows = task.splits.train.rows
    expected = np.where(rows[:, None] < 40, np.nan, 0.1 + 0.6 * np.eye(4)[rows % 4])
    np.testing.assert_allclose(np.exp(task.data.jet_arrays[keys.TEACHER_LOGITS][rows]), expected, rtol=1e-5)


def test_column_teacher_is_not_read_from_validation_files(path, tmp_path):
    jets, tracks = build_columns()
    jets = {name: values for name, values in jets.items() if not name.startswith("GN2")}
    val_path = write_jetset(tmp_path / "val.h5", jets, tracks)
    task = build_flavour_task(path, {"data.val": val_path, "data.drop_duplicates": False})
    assert len(task.splits.val.rows) == len(task.splits.train.rows)
    assert np.isfinite(task.data.jet_arrays[keys.TEACHER_LOGITS]).all()


def test_column_teacher_without_a_class_is_refused(path):
    with pytest.raises(JettagError, match="classes light, b, and the jets have light, c, b, tau"):
        build_flavour_task(path, {"distil.teacher": "columns:b=GN2v01_pb,light=GN2v01_pu"})


def test_column_teacher_with_swapped_columns_is_refused(tmp_path):
    path = write_jetset(tmp_path / "jets.h5", *build_columns(600))
    teacher = "columns:light=GN2v01_pu,c=GN2v01_pb,b=GN2v01_pc,tau=GN2v01_ptau"
    with pytest.raises(JettagError, match="`GN2v01_pb` is lower for c jets"):
        build_flavour_task(path, {"distil.teacher": teacher})
