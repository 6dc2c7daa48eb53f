"""Every way of making a model gives the same outputs in every way of using it, or one clear refusal."""

import json
from dataclasses import replace
from functools import cache

import awkward as ak
import numpy as np
import pytest
import torch
import uproot

import jettag
from jettag import JettagError
from jettag.data import keys
from jettag.data.augmentation import AugmentationConfig
from jettag.data.pipeline import derive_inputs, select_constituents
from jettag.data.preprocessing import list_expressions
from jettag.deploy.onnxgraph import ExportableTagger, onnx_inputs
from jettag.inference.model_card import write_tagger
from jettag.models.particlenet import ParticleNetConfig
from jettag.runtime.distributed import DistributedContext
from jettag.tagging.task import TaggingTask
from jettag.training.launch import load_config
from jettag.training.task import LaunchContext, Step
from tests.reading import samples
from tests.tagging.untrained import SMALL_NETWORK, build_untrained_tagger

pytestmark = pytest.mark.filterwarnings("ignore:Missing cross-reference", "ignore:.*outside the model")

JET_COUNT = 120
CUTS = ["part_pt > 2", "abs(part_deta) < 0.5"]
MAPPING = {"jets": "FatJet", "label": "FatJet_label", "label_names": ["qcd", "top"]}
RUN = {"data.classes": ["qcd", "top"], "train.epochs": 1, "train.batch_size": 32, "compute.device": "cpu"}
RUN |= {"allow_out_of_domain": True}
DERIVED = {
    "preprocessing.features": {
        "weighted_charge": "charge * part_pt / jet_pt",
        "mapped_pt": "log(PFCands_pt)",
        "aliased": "distance",
        "fraction": "part_pt / FatJet_truth_pt",
    },
    "preprocessing.jet_features": {"jet_charge": "sum(PFCands_charge * part_pt) / jet_pt"},
    "data.columns.features": {"distance": "hypot(part_deta, part_dphi)"},
}
TARGETS = {"targets.response": "log(FatJet_truth_pt / jet_pt)", "constituent_targets.hard": "part_pt > 10"}
VERTICES = {"jet_index": "Vertex_jetIdx", "features": {"fraction": "Vertex_weight / jet_pt"}}
OVERRIDES = {
    "cuts": {"data.cuts": CUTS},
    "derived": DERIVED | {"data.cuts": ["PFCands_pt > 1"]},
    "collections": {"data.columns.collections.vertices": VERTICES},
    "targets": TARGETS | {"data.cuts": CUTS},
    "folds": {"data.folds": 2, "data.cuts": CUTS},
    "own": {"data.cuts": CUTS},
}
MODELS = [*OVERRIDES, "calibration", "import"]
WEAVER_FEATURES = ["file.part_deta", "file.part_dphi", "log(hypot(file.part_px, file.part_py) / file.jet_pt)"]


class PoolingNetwork(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.last = torch.nn.Linear(4, outputs)

    def forward(self, batch):
        from torch_geometric.nn import global_mean_pool

        return self.last(global_mean_pool(batch.p4.float() / 10, batch.batch, batch.num_graphs))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A NanoAOD file with one jet in each event."""
    jets = samples.load_sample_jets(JET_COUNT)
    rng = np.random.default_rng(0)
    kinematics = jets.kinematics()
    polar = samples.to_polar(jets)
    size = len(jets.p4)

    def build_collection(fields, counts):
        dtypes = {"f": np.float32, "i": np.int32}
        arrays = {key: values.astype(dtypes[values.dtype.kind]) for key, values in fields.items()}
        return ak.unflatten(ak.zip(arrays), counts)

    jet_fields = {name: kinematics[f"jet_{name}"] for name in ("pt", "eta", "phi", "mass")}
    jet_fields |= {"truth_pt": 1.1 * kinematics["jet_pt"], "label": jets.labels}
    candidates = {name: polar[name] for name in ("pt", "eta", "phi")}
    candidates |= {"mass": np.zeros(size), "puppiWeight": np.ones(size), "charge": rng.integers(-1, 2, size)}
    links = {"jetIdx": np.zeros(size, int), "pFCandsIdx": np.concatenate(list(map(np.arange, jets.counts)))}
    vertex_counts = rng.integers(4, size=JET_COUNT)
    vertices = {"weight": 100 * rng.random(vertex_counts.sum()), "jetIdx": np.zeros(vertex_counts.sum(), int)}
    branches = dict.fromkeys(["run", "luminosityBlock", "event"], np.arange(JET_COUNT)) | {
        "FatJet": build_collection(jet_fields, 1),
        "PFCands": build_collection(candidates, jets.counts),
        "FatJetPFCands": build_collection(links, jets.counts),
        "Vertex": build_collection(vertices, vertex_counts),
    }
    branches["FatJet"] = ak.from_regular(branches["FatJet"])
    with uproot.recreate(path := tmp_path_factory.mktemp("pipeline") / "events.root") as file:
        file.mktree("Events", {name: ak.Array(values).type.content for name, values in branches.items()})
        file["Events"].extend(branches)
    return path


def build_overrides(path, overrides):
    mapping = {f"data.columns.{key}": value for key, value in MAPPING.items()}
    return RUN | mapping | {"data.train": str(path)} | overrides


def build_task(path, overrides, network=None):
    torch.manual_seed(0)
    context = LaunchContext(network=network)
    config = {"base": "fine-tune"} if "start_from" in overrides else {"base": "top-reln-plus-tiny"}
    config = load_config(config, build_overrides(path, overrides), network=network)
    return TaggingTask(config, DistributedContext(), context=context)


@cache
def write_model(name, path):
    """Return the path of the model `name`, and the class of its network if that is not built in."""
    output_path = path.with_name(f"{name}.safetensors")
    network = PoolingNetwork if name == "own" else None
    if name in ("own", "folds"):
        model = {"model": {"name": "own"} if network else SMALL_NETWORK.model_dump()}
        config = {"task": "tagging", **model}
        jettag.train(
            config, build_overrides(path, OVERRIDES[name]), out=path.with_name(name), network=network
        )
        return path.with_name(name), network
    if name == "calibration":
        jettag.calibrate(write_model("cuts", path)[0], "demo:test", out=output_path, allow_out_of_domain=True)
    elif name == "import":
        features = {
            f"input{index}": {"value": value, "center": 0, "scale": 0.3}
            for index, value in enumerate(WEAVER_FEATURES)
        }
        config = ParticleNetConfig(convolutions=((8, 8),), neighbours=4, points=(0, 1), dense=(8,))
        build_untrained_tagger(config, preprocessing={"features": features, "masses": "keep"}).save(
            output_path
        )
    else:
        card = build_task(path, OVERRIDES[name]).tagger.card
        write_tagger(output_path, build_untrained_tagger(**card.model_dump()).network, card)
    return output_path, network


@pytest.fixture(params=MODELS)
def model(request, path):
    """A tagger, the options that load it, and its logits for the file."""
    model_path, network = write_model(request.param, path)
    tagger = jettag.load(model_path, network=network, allow_out_of_domain=True)
    return tagger, network, tagger.logits(path, columns=MAPPING)


def assert_same_logits(actual, expected):
    assert np.std(expected) > 1e-3
    np.testing.assert_allclose(actual, expected, atol=2e-4, equal_nan=False)


def test_pipeline_matches_reader_that_applies_cuts_and_expressions(model, path):
    tagger, _, _ = model
    preprocessing = tagger.card.preprocessing
    actual = derive_inputs(tagger.read(path, columns=MAPPING), preprocessing)
    expected = jettag.read_jets(
        path,
        columns=tagger.card.columns.model_copy(update=MAPPING),
        cuts=preprocessing.cuts,
        features=list_expressions(preprocessing.features),
        keep=list_expressions(preprocessing.jet_features),
        collections={name: list(inputs.features) for name, inputs in preprocessing.collections.items()},
    )
    np.testing.assert_array_equal(actual.p4, expected.p4)
    pairs = [(actual.features, expected.features), (actual.columns, expected.columns)]
    pairs += [
        (actual.collections[name].features, items.features) for name, items in expected.collections.items()
    ]
    for actual_arrays, expected_arrays in pairs:
        for name, values in expected_arrays.items():
            np.testing.assert_allclose(actual_arrays[name], values, rtol=1e-5, atol=1e-6)


def test_predict_and_jets_in_memory_match_file(model, path, tmp_path):
    tagger, network, expected = model
    options = {"columns": MAPPING, "network": network, "allow_out_of_domain": True}
    jettag.predict(tagger.name, path, out=tmp_path / "scores.parquet", **options)
    assert_same_logits(np.ravel(ak.from_parquet(tmp_path / "scores.parquet").logit.tolist()), expected)
    jets = tagger.read(path, columns=MAPPING)
    assert_same_logits(tagger.logits(jets), expected)
    assert_same_logits([tagger.logits(jets[index])[0] for index in range(5)], expected[:5])


def test_nanoevents_match_file(model, path):
    nanoevents = pytest.importorskip("coffea.nanoevents")
    tagger, _, expected = model
    factory = nanoevents.NanoEventsFactory.from_root({path: "Events"}, schemaclass=nanoevents.PFNanoAODSchema)
    assert_same_logits(ak.flatten(tagger.logits(factory.events().FatJet)), expected)


def test_teacher_matches_file(model, path):
    tagger, network, expected = model
    overrides = {"distil.teacher": tagger.name, "data.cuts": ["part_pt > 5"]}
    logits = build_task(path, overrides, network).data.jet_arrays[keys.TEACHER_LOGITS]
    assert_same_logits(logits[:, 1] - logits[:, 0], expected)


def test_ensemble_with_other_cuts_averages_members(model, path, tmp_path):
    tagger, network, expected = model
    preprocessing = tagger.card.preprocessing.model_copy(update={"cuts": ["part_pt > 5"]})
    other = replace(tagger, card=tagger.card.model_copy(update={"preprocessing": preprocessing}))
    other.save(tmp_path / "other.safetensors")
    output_path = tmp_path / "ensemble.safetensors"
    jettag.ensemble(tagger.name, tmp_path / "other.safetensors", out=output_path, network=network)
    ensemble = jettag.load(output_path, network=network, allow_out_of_domain=True)
    other_logits = other.logits(path, columns=MAPPING)
    assert np.abs(other_logits - expected).max() > 1e-3
    assert_same_logits(ensemble.logits(path, columns=MAPPING), (expected + other_logits) / 2)


def test_ensemble_with_shared_cuts_and_other_encoding_keeps_kinematics(path, tmp_path):
    paths = [tmp_path / f"{index}.safetensors" for index in range(3)]
    for model_path, scale in zip(paths, (1, 2), strict=False):
        features = {"charge": {"center": 0, "scale": scale}}
        build_untrained_tagger(preprocessing={"cuts": CUTS, "features": features}).save(model_path)
    jettag.ensemble(*paths[:2], out=paths[2])
    first, second, combined = (
        jettag.load(model_path).logits(path, columns=MAPPING, cuts=["jet_mass > 60"]) for model_path in paths
    )
    np.testing.assert_allclose(combined, (first + second) / 2, atol=2e-4)


def test_fine_tuning_starts_from_same_logits(model, path):
    tagger, network, expected = model
    if tagger.card.folding:
        with pytest.raises(JettagError, match="Fine-tune"):
            build_task(path, {"start_from": tagger.name})
    else:
        task = build_task(path, {"start_from": tagger.name}, network)
        assert_same_logits(task.tagger.logits(path, columns=MAPPING), expected)


def test_vary_scale_matches_scaled_file(model, path):
    tagger, _, _ = model
    jets = tagger.read(path, columns=MAPPING)
    varied = AugmentationConfig(scale=0.25).apply(jets, np.random.default_rng(0), full=True)
    with uproot.open(path) as file:
        branches = file["Events"].arrays(how=dict)
    branches |= {name: 1.25 * branches[name] for name in ("PFCands_pt", "FatJet_pt")}
    expected = tagger.logits(branches, columns=MAPPING)
    assert_same_logits(tagger.logits(varied), expected)
    shifts = jettag.vary(tagger, path, variations=[{"scale": 0.25}], columns=MAPPING).to_dict()
    auc = jettag.evaluation.Roc(jets.labels == 1, expected).auc
    assert shifts["variations"]["scale=0.25"]["auc"] == pytest.approx(auc, abs=1e-3)


def test_explain_attribution_matches_jet_without_constituent(model, path):
    tagger, _, expected = model
    explanation = jettag.explain(tagger, path, jets=8, columns=MAPPING)
    jet = tagger.read(path, columns=MAPPING)[0]
    reduced = select_constituents(jet, np.arange(len(jet.p4)) != 0)
    assert explanation.jet.logit == pytest.approx(expected[0], abs=2e-4)
    assert explanation.jet.parts[0] == pytest.approx(expected[0] - tagger.logits(reduced)[0], abs=2e-4)


def test_exported_module_on_raw_columns_matches_file(model, path):
    """Tracing takes seconds for each model, so this runs the module that is traced."""
    tagger, _, _ = model
    jets = tagger.read(path, columns=MAPPING)[:20]
    inputs = {name: torch.from_numpy(values) for name, values in onnx_inputs(jets, tagger.card).items()}
    with torch.no_grad():
        actual = ExportableTagger(tagger.network, tagger.card)(inputs)
    for name, expected in tagger.compute_outputs(jets).items():
        if not name.startswith("constituent_"):
            np.testing.assert_allclose(actual[name], expected, atol=1e-3)


def test_onnx_graph_with_cuts_and_derived_features_matches_file(path, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    tagger = jettag.load(write_model("derived", path)[0], allow_out_of_domain=True)
    jettag.export(tagger, out=tmp_path / "model.onnx")
    inputs = onnx_inputs(tagger.read(path, columns=MAPPING), tagger.card)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], inputs)
    assert_same_logits(logits[:, 1] - logits[:, 0], tagger.logits(path, columns=MAPPING))
    description = json.loads((tmp_path / "preprocess.json").read_text())
    assert set(description["pf_features"]["var_names"]) == {"charge", "PFCands_charge", "PFCands_puppiWeight"}
    assert description["jet_features"]["var_names"] == ["FatJet_truth_pt"]


def test_augmentation_recomputes_features_and_targets(path):
    task = build_task(path, DERIVED | TARGETS | {"augment": {"scale": 0.3, "soft": 5}})
    batch = task.build_batch(Step(0, 0, task.sample_count, 32))
    is_constituent = batch[keys.SCALARS][:, 1] == 0
    feature = task.tagger.card.preprocessing.features["mapped_pt"]
    pt = batch[keys.P4][is_constituent, 1:3].norm(dim=1).numpy()
    np.testing.assert_allclose(
        batch[keys.SCALARS][is_constituent, 3], feature.encode(np.log(pt))[:, 0], atol=1e-4
    )
    assert batch["true_response"].std() > 0.05
    assert (batch["true_hard"] == -1).any()


def test_variation_recomputes_stored_phi(path):
    card = build_task(path, {"preprocessing.features": {"phi": "PFCands_phi"}}).tagger.card
    jets = build_untrained_tagger(**card.model_dump()).read(path, columns=MAPPING)
    varied = AugmentationConfig(soft=5).apply(jets, np.random.default_rng(0), full=True)
    actual = derive_inputs(varied, card.preprocessing).features["PFCands_phi"]
    np.testing.assert_allclose(actual, np.arctan2(varied.p4[:, 2], varied.p4[:, 1]), atol=1e-5)


def test_input_of_other_list_and_momenta_refuses_changed_momenta(path, tmp_path):
    overrides = {"preprocessing.jet_features": {"vertices": "sum(Vertex_weight > 0.1 * jet_pt)"}}
    model_paths = [tmp_path / "plain.safetensors", tmp_path / "cuts.safetensors"]
    for model_path, cuts in zip(model_paths, ([], CUTS), strict=True):
        card = build_task(path, overrides | {"data.cuts": cuts}).tagger.card
        write_tagger(model_path, build_untrained_tagger(**card.model_dump()).network, card)
    build_task(path, {"distil.teacher": str(model_paths[1]), "data.cuts": CUTS})
    with pytest.raises(JettagError, match="recomputed for the teacher"):
        build_task(path, {"distil.teacher": str(model_paths[1])})
    with pytest.raises(JettagError, match="recomputed for `augment`"):
        build_task(path, overrides | {"augment": {"scale": 0.1}})
    with pytest.raises(JettagError, match="recomputed for members"):
        jettag.ensemble(*model_paths, out=tmp_path / "ensemble.safetensors")


def test_jet_that_cuts_leave_empty_is_unusable(path):
    tagger = build_untrained_tagger(preprocessing={"cuts": ["part_pt > 150"]})
    jets = samples.load_sample_jets(JET_COUNT)
    expected = jets.sum_per_jet(np.hypot(*jets.p4[:, 1:3].T) > 150) == 0
    assert 0 < expected.sum() < JET_COUNT
    np.testing.assert_array_equal(np.isnan(tagger.logits(jets)), expected)
    np.testing.assert_array_equal(np.isnan(tagger.compute_outputs(jets)["logits"][:, 0]), expected)
