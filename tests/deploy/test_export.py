import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import jettag
from jettag.config.loading import list_shipped_configs, read_config
from jettag.deploy import export
from jettag.deploy.onnxgraph import onnx_inputs
from jettag.inference.dummy_inputs import generate_dummy_jets, generate_jets_in_domain
from jettag.inference.mistag import fit_calibration
from jettag.models.custom import CustomNetworkConfig
from jettag.models.ensemble import FoldsConfig
from jettag.models.vertexing import PAIR_PREFIX, find_packed_vertices
from jettag.tagging.baselines import BASELINES
from tests.tagging.untrained import SMALL_NETWORK, build_untrained_tagger

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

FEATURES = {
    "pid": {"transform": "pdg_id"},
    "d0": {"transform": "tanh", "center": 0.1, "scale": 0.3, "clip": 1},
    "error": {"transform": "log", "center": -1, "scale": 2},
    "charge": {},
}
VARIANTS = {
    "paper": ("top-reln",),
    "as imported": ("top-lorentznet", {"model.clip_components": True, "preprocessing.masses": "lorentznet"}),
    "features": (
        "top-reln",
        {"preprocessing": {"masses": "keep", "features": FEATURES}},
        ("qcd", "top", "W"),
    ),
    "reln-transformer": ("reln-transformer-tiny", {"model.blocks": 1}),
}
# Every other network is tested through its first shipped config. test_imported_models.py has the baselines.
for name in list_shipped_configs():
    config = read_config(name)
    network = config.get("model", {}).get("name", "lorentznet")
    if config["task"] == "tagging" and network not in ("lorentznet", *BASELINES):
        VARIANTS.setdefault(network, (name,))

OLD_RUNTIME_SCRIPT = """
import sys, numpy, onnxruntime
assert onnxruntime.__version__.startswith("1.17")
session = onnxruntime.InferenceSession(sys.argv[1])
for path in sys.argv[2:]:
    numpy.save(path + ".npy", session.run(["logits"], dict(numpy.load(path)))[0])
"""


@pytest.fixture(scope="module", params=VARIANTS)
def exported(request, write_random_model):
    model = write_random_model(*VARIANTS[request.param])
    jettag.export(model, out=model.with_suffix(".onnx"))
    return jettag.load(model, pairs="edges"), model.with_suffix(".onnx")


def to_relative_logits(logits):
    return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits


def compute_expected_logits(tagger, jets):
    return to_relative_logits(tagger.compute_outputs(jets)["logits"])


def generate_all_shapes(tagger):
    rng = np.random.default_rng(7)
    batches = [
        generate_dummy_jets(tagger.card, np.full(jet_count, constituent_count), rng)
        for jet_count in (1, 2, 7)
        for constituent_count in (1, 2, 200)
    ]
    return [batches[0][:0], *batches]


def test_graph_at_every_shape_matches_edge_list(exported):
    tagger, path = exported
    session = onnxruntime.InferenceSession(path)
    for jets in generate_all_shapes(tagger):
        probabilities, logits = session.run(None, onnx_inputs(jets, tagger.card))
        assert to_relative_logits(logits) == pytest.approx(compute_expected_logits(tagger, jets), abs=1e-3)
        assert probabilities.sum(1) == pytest.approx(1, abs=1e-5)


@pytest.mark.skipif("JETTAG_OLD_ONNXRUNTIME" not in os.environ, reason="names a Python with onnxruntime 1.17")
def test_graph_on_onnxruntime_1_17_matches_torch(exported, tmp_path):
    tagger, path = exported
    batches = {tmp_path / f"{index}.npz": jets for index, jets in enumerate(generate_all_shapes(tagger))}
    for name, jets in batches.items():
        np.savez(name, **onnx_inputs(jets, tagger.card))
    subprocess.run(
        [os.environ["JETTAG_OLD_ONNXRUNTIME"], "-c", OLD_RUNTIME_SCRIPT, path, *batches], check=True
    )
    for name, jets in batches.items():
        assert to_relative_logits(np.load(f"{name}.npy")) == pytest.approx(
            compute_expected_logits(tagger, jets), abs=1e-3
        )


def test_graph_with_nan_padding_gives_nan_only_for_unusable_jets(exported):
    tagger, path = exported
    jets = generate_dummy_jets(tagger.card, np.array([9, 4, 6, 3]), np.random.default_rng(0))
    expected = compute_expected_logits(tagger, jets)
    inputs = onnx_inputs(jets, tagger.card, slots=12)
    for name in inputs.keys() - {"pf_mask"}:
        inputs[name] = np.where(inputs["pf_mask"] > 0, inputs[name], np.nan)
    inputs["pf_mask"][2] = 0
    inputs["pf_vectors"][3, 0, 0] = np.inf
    expected[2:] = np.nan
    (logits,) = onnxruntime.InferenceSession(path).run(["logits"], inputs)
    assert to_relative_logits(logits) == pytest.approx(expected, abs=1e-3, nan_ok=True)


def test_graph_with_inputs_from_preprocess_json_matches_torch(exported):
    tagger, path = exported
    jet = generate_dummy_jets(tagger.card, np.array([20]), np.random.default_rng(0))
    jet = replace(
        jet, features={name: np.append(values[1:], np.nan) for name, values in jet.features.items()}
    )
    variables = dict(zip(["pfcand_energy", "pfcand_px", "pfcand_py", "pfcand_pz"], jet.p4.T, strict=True))
    variables |= {"pfcand_mask": np.ones(20), **jet.features}
    description = json.loads(path.with_name("preprocess.json").read_text())

    def build_row(group, name):
        info = description[group]["var_infos"][name]
        values = (np.nan_to_num(variables[name], nan=info["replace_inf_value"]) - info["median"]) * info[
            "norm_factor"
        ]
        return [*values.clip(info["lower_bound"], info["upper_bound"]), info["pad"]]

    inputs = {
        group: np.float32([[build_row(group, name) for name in description[group]["var_names"]]])
        for group in description["input_names"]
    }
    probabilities, logits = onnxruntime.InferenceSession(path).run(None, inputs)
    assert probabilities.shape == (1, len(description["output_names"]))
    assert to_relative_logits(logits) == pytest.approx(compute_expected_logits(tagger, jet), abs=1e-3)


def test_graph_after_export_has_no_custom_operators_or_local_paths(exported):
    model = onnx.load(exported[1])
    assert {node.domain for node in model.graph.node} == {""}
    assert not any(node.op_type.startswith("Scatter") for node in model.graph.node)
    assert os.fsencode(Path(jettag.__file__).parent) not in exported[1].read_bytes()


def test_export_of_mismatching_graph_writes_nothing(exported, tmp_path, monkeypatch, run_command):
    tagger, path = exported
    model = onnx.load(path)
    weight = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    weight.CopyFrom(onnx.numpy_helper.from_array(2 * onnx.numpy_helper.to_array(weight), weight.name))
    monkeypatch.setattr(export, "to_onnx", lambda *_: model.SerializeToString())
    status, output = run_command("export", tagger.name, "--out", tmp_path / "model.onnx")
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert "differs from torch" in output


@pytest.mark.parametrize("existing", ["model.onnx", "preprocess.json"])
def test_export_onto_foreign_files_requires_overwrite(write_random_model, tmp_path, run_command, existing):
    (tmp_path / existing).write_text("user data")
    status, output = run_command("export", write_random_model(), "--out", tmp_path / "model.onnx")
    assert (status, (tmp_path / existing).read_text()) == (1, "user data")
    assert "--overwrite" in output


def test_export_with_all_input_kinds_matches_torch(tmp_path):
    preprocessing = {
        "min_pt": 1,
        "cuts": ["d0 > 0"],
        "features": {"significance": "d0 / error"},
        "jet_features": {"softdrop": {"value": "msd", "center": 80, "scale": 40}, "jet_pt": {"scale": 500}},
        "collections": {"sv": {"momenta": True, "features": {"dxy": {}}}},
    }
    tagger = build_untrained_tagger(
        FoldsConfig(members=[SMALL_NETWORK, SMALL_NETWORK]),
        preprocessing=preprocessing,
        folding={"event": "event", "folds": 2},
        targets={"mass": {"value": "truth", "center": 100, "scale": 50}},
        constituent_targets={"origin": {"value": "origin", "classes": 3}},
        pair_targets={"vertex": "vertex"},
    )
    assert jettag.export(tagger, out=tmp_path / "model.onnx", embedding=True) < 1e-3
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    description = json.loads((tmp_path / "preprocess.json").read_text())
    assert description["input_names"] == [graph_input.name for graph_input in session.get_inputs()]
    assert description["jet_features"]["var_names"] == ["msd"]
    assert description["pf_features"]["var_names"] == ["d0", "error"]
    assert description["jet_fold"]["var_names"] == ["event % 2"]
    assert {graph_input.type for graph_input in session.get_inputs()} == {"tensor(float)"}

    jets = generate_dummy_jets(tagger.card, np.full(30, 9), np.random.default_rng(3))
    vertices, probabilities = session.run(
        ["constituent_vertex", "pair_vertex"], onnx_inputs(jets, tagger.card)
    )
    embeddings = tagger.compute_outputs(jets)[PAIR_PREFIX + "vertex"]
    np.testing.assert_array_equal(vertices.ravel(), find_packed_vertices(embeddings, jets.counts))
    assert probabilities.shape == (30, 9, 9) and vertices.max() > 0
    jet_without_vertices = jets[jets.collections["sv"].counts.argmin()]
    assert not jet_without_vertices.collections["sv"].counts.any()
    inputs = {
        name: values[..., :0] if name.startswith("sv_") else values
        for name, values in onnx_inputs(jet_without_vertices, tagger.card).items()
    }
    names = ["logits", "pred_mass", "pred_mass_sigma", "embedding"]
    for name, actual in zip(names, session.run(names, inputs), strict=True):
        np.testing.assert_allclose(
            actual, tagger.compute_outputs(jet_without_vertices, embedding=True)[name], atol=1e-3
        )


class PoolingNetwork(torch.nn.Module):
    def __init__(self, inputs, outputs, sized):
        super().__init__()
        self.last = torch.nn.Linear(4, outputs)
        self.sized = sized

    def forward(self, batch):
        from torch_geometric.nn import global_mean_pool

        return self.last(
            global_mean_pool(batch.p4 / 100, batch.batch, batch.num_graphs if self.sized else None)
        )


def test_export_of_custom_network_requires_sized_pooling(tmp_path, capsys):
    sized = build_untrained_tagger(CustomNetworkConfig(sized=True), builders=[PoolingNetwork])
    unsized = build_untrained_tagger(CustomNetworkConfig(sized=False), builders=[PoolingNetwork])
    with pytest.raises(jettag.JettagError, match=r"torch cannot export it .* size=batch\.num_graphs"):
        jettag.export(unsized, out=tmp_path / "model.onnx")
    assert (list(tmp_path.iterdir()), capsys.readouterr().err) == ([], "")
    assert jettag.export(sized, out=tmp_path / "model.onnx") < 1e-3


def test_generate_jets_in_domain_with_narrow_cuts_and_calibration_gives_finite_outputs():
    rng = np.random.default_rng(0)
    columns = {"jet_pt": (2000, 2050), "jet_mass": (20, 30), "msd": (900, 1000)}
    values = rng.uniform(*np.transpose(list(columns.values())), (600, 3))
    calibration = fit_calibration(rng.normal(size=(600, 2)), values, None, list(columns), 0)
    levels = {"code": "constituent", "msd": "jet"}
    preprocessing = {"cuts": ["abs(code) == 211"], "column_levels": levels}
    tagger = build_untrained_tagger(preprocessing=preprocessing, calibration=calibration)
    ordinary_jets = generate_dummy_jets(tagger.card, np.full(20, 30), rng)
    assert np.isnan(tagger.compute_outputs(ordinary_jets)["mistag"]).all()
    mistag = tagger.compute_outputs(generate_jets_in_domain(tagger.card, rng))["mistag"]
    assert len(mistag) and np.isfinite(mistag).all()


def test_export_of_model_with_nan_weights_writes_nothing(exported, tmp_path, monkeypatch):
    tagger = jettag.load(exported[0].name)
    for parameter in tagger.network.get_submodule(tagger.network.last_layer).parameters():
        parameter.data *= np.nan
    model = onnx.load(exported[1])
    for tensor in model.graph.initializer:
        if (values := onnx.numpy_helper.to_array(tensor)).dtype == np.float32 and values.ndim == 2:
            tensor.CopyFrom(onnx.numpy_helper.from_array(values * np.nan, tensor.name))
    monkeypatch.setattr(export, "to_onnx", lambda *_: model.SerializeToString())
    with pytest.raises(jettag.JettagError, match="NaN for jets in its domain"):
        jettag.export(tagger, out=tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_of_calibrated_model_computes_mistag_from_constituents(tmp_path):
    jettag.calibrate(build_untrained_tagger(), ["demo:test", "demo:val"], out=tmp_path / "model.safetensors")
    tagger = jettag.load(tmp_path / "model.safetensors")
    jets = jettag.read_jets("demo:val")[:50]
    jettag.export(tagger, out=tmp_path / "model.onnx")
    (mistag,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["mistag"], onnx_inputs(jets))
    np.testing.assert_allclose(mistag, tagger.outputs(jets)["mistag"], atol=1e-3)
    assert mistag.std() > 0.1
    for changed in (False, True):  # a calibration is valid only for the weights that it was fitted to
        next(tagger.network.parameters()).data += changed
        tagger.save(tmp_path / "saved.safetensors", overwrite=True)
        assert ("mistag" in jettag.load(tmp_path / "saved.safetensors").outputs(jets)) != changed
