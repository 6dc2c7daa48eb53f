"""Truth matching and `delta_r`, against a loop over each event's decay tree."""

import math

import awkward as ak
import numpy as np
import pytest
import uproot

import jettag
from jettag import JettagError
from jettag.reading.decoding.truth import GENERATOR_RECORDS, RESONANCE_IDS, TRUTH_DEFINITIONS
from tests.tagging.runs import TINY_OVERRIDES

# Each particle is (PDG id, mother, η, φ). The jets point along (0, 3.1) and (0, 0), so φ must wrap.
TOP_DECAY = [
    (6, -1, 0, -3.1),
    (6, 0, 0, -3.1),
    (24, 1, 0.1, 3),
    (24, 2, 0.1, 3),
    (1, 3, 0.3, -3),
    (-2, 3, 0, 2.7),
]
EVENTS = {
    "top_merged": [*TOP_DECAY, (5, 1, -0.5, 3), (22, 1, 2, 1), (21, 0, 2, 1)],
    "top_partial w_merged": [*TOP_DECAY, (5, 1, -0.9, 3)],
    "top_partial w_partial": [*TOP_DECAY[:4], (13, 3, 0, 3), (-14, 3, 0, 3), (5, 1, 0, 3)],
    "higgs_merged": [(25, -1, 0, 3), (21, 0, 0.2, 3), (21, 0, -0.2, 3)],
    "higgs_partial z_merged": [
        *[(25, -1, 0, 3), (23, 0, 0, 3), (23, 0, 2, 3)],
        *[(4, 1, 0.1, 3), (-4, 1, -0.1, 3), (1, 2, 2, 3), (-1, 2, 2.1, 3)],
    ],
    "": [(21, -1, 0, 3)],
}
CATEGORIES = [name for name in TRUTH_DEFINITIONS if not name.endswith("unmatched")]


@pytest.fixture(scope="module")
def events():
    """NanoAOD-like events with two jets each, of which the first is near the decay."""
    event_count = len(EVENTS)
    columns = {
        "FatJet_pt": [[500.0, 500.0]],
        "FatJet_eta": [[0.0, 0.0]],
        "FatJet_phi": [[3.1, 0.0]],
        "PFCands_pt": [[250.0] * 4],
        "PFCands_eta": [[0.1, -0.1, 0.1, -0.1]],
        "PFCands_phi": [[3.1, 3.1, 0.0, 0.0]],
        "PFCands_mass": [[0.0] * 4],
        "PFCands_puppiWeight": [[1.0] * 4],
        "FatJetPFCands_jetIdx": [[0, 0, 1, 1]],
        "FatJetPFCands_pFCandsIdx": [[0, 1, 2, 3]],
    }
    columns = {name: values * event_count for name, values in columns.items()}
    for index, name in enumerate(("pdgId", "genPartIdxMother", "eta", "phi")):
        columns[f"GenPart_{name}"] = [[particle[index] for particle in event] for event in EVENTS.values()]
    columns["GenPart_status"] = [[22] * len(event) for event in EVENTS.values()]
    return ak.Array(columns)


@pytest.mark.parametrize("chunk_size", [1, 100])
def test_truth_categories_of_constructed_decays_are_as_defined(events, chunk_size):
    columns = jettag.read_jets(events, keep=[*CATEGORIES, "truth.unmatched"], chunk_size=chunk_size).columns
    for index, expected in enumerate(EVENTS):
        actual = {name.removeprefix("truth.") for name in CATEGORIES if columns[name][2 * index]}
        assert actual == set(expected.split())
    assert columns["truth.unmatched"].tolist() == [flag for name in EVENTS for flag in (not name, True)]


def test_truth_labels_and_radius_in_mapping_select_classes(events):
    mapping = {"label": ["truth.unmatched", "truth.top_merged"], "label_names": ["qcd", "top"]}
    assert jettag.read_jets(events, columns=mapping).labels[:4].tolist() == [1, 0, -1, 0]
    mapping["features"] = {"truth.radius": 1.0}
    assert jettag.read_jets(events, columns=mapping).labels[:4].tolist() == [1, 0, 1, 0]


def test_truth_without_complete_generator_record_raises(events):
    with pytest.raises(JettagError, match="neither NanoAOD's GenPart"):
        jettag.read_jets("demo:val", cuts=["truth.top_merged"])
    with pytest.raises(JettagError, match="complete generator record"):
        jettag.read_jets(
            ak.with_field(events, events.GenPart_status * 0 + 1, "GenPart_status"), keep=CATEGORIES
        )


@pytest.mark.parametrize("axis", ["jet_eta, jet_phi", "FatJet_eta, FatJet_phi"])
def test_delta_r_between_jets_and_event_list_wraps_phi(events, axis):
    expression = f"min(delta_r({axis}, GenPart_eta, GenPart_phi)[abs(GenPart_pdgId) == 6])"
    distances = jettag.read_jets(events, keep=[expression]).columns[expression]
    np.testing.assert_allclose(distances[:2], [2 * math.pi - 6.2, 3.1], atol=1e-5)
    assert np.isnan(distances[-1])


def compute_expected_distances(particles, jet_eta, jet_phi, resonance_id):
    """Return the two distances of one jet, by recursion from each resonance down to its decay products."""
    pid, mother, _, eta, phi = particles

    def list_products(index):
        children = [child for child in range(len(pid)) if mother[child] == index]
        if copies := [child for child in children if pid[child] == pid[index]]:
            return list_products(copies[0])
        products = []
        for child in children:
            if abs(pid[child]) in RESONANCE_IDS.values():
                products += list_products(child)[1]
            elif abs(pid[child]) < 21 or (pid[index] == 25 and pid[child] in (21, 22)):
                products.append(child)
        return index, products

    def compute_distance(index):
        return math.hypot(eta[index] - jet_eta, math.remainder(phi[index] - jet_phi, 2 * math.pi))

    distance = decay_distance = math.inf
    for first in (index for index in range(len(pid)) if abs(pid[index]) == resonance_id):
        last, products = list_products(first)
        distance = min(distance, compute_distance(last))
        if products and all(abs(pid[index]) in (1, 2, 3, 4, 5, 21) for index in products):
            decay_distance = min(decay_distance, max(map(compute_distance, [last, *products])))
    return distance, decay_distance


@pytest.mark.parametrize(
    ("file_name", "tree", "record", "collection", "axis", "names"),
    [
        ("cms_nanoaod_v15.root", "Events", 0, "FatJet", ("FatJet_eta", "FatJet_phi"), ("top", "w")),
        (
            "delphes_events.root",
            "Delphes",
            1,
            "JetPUPPIAK8",
            ("JetPUPPIAK8.Eta", "JetPUPPIAK8.Phi"),
            ("higgs",),
        ),
    ],
)
def test_truth_distances_of_reference_files_match_loop(
    reference, file_name, tree, record, collection, axis, names
):
    with uproot.open(reference / file_name) as file:
        *particles, jet_eta, jet_phi = (
            file[tree][name].array().tolist() for name in (*GENERATOR_RECORDS[record], *axis)
        )
    for name in names:
        keep = [f"truth.{name}_dr", f"truth.{name}_decay_dr", f"truth.{name}_merged"]
        columns = jettag.read_jets(reference / file_name, columns={"jets": collection}, keep=keep).columns
        expected = [
            compute_expected_distances(event, eta, phi, RESONANCE_IDS[name])
            for *event, etas, phis in zip(*particles, jet_eta, jet_phi, strict=True)
            for eta, phi in zip(etas, phis, strict=True)
        ]
        np.testing.assert_allclose(np.column_stack([columns[key] for key in keep[:2]]), expected, atol=1e-5)
        assert 0 < columns[keep[2]].sum() < len(expected)


def test_train_with_truth_labels_and_cuts_saves_them_for_evaluation(reference, tmp_path):
    path = reference / "delphes_events.root"
    mapping = {"jets": "JetPUPPIAK8", "label": ["truth.higgs_partial", "truth.higgs_merged"]}
    data = {"data.train": str(path), "data.columns": mapping, "data.cuts": ["not truth.unmatched"]}
    overrides = TINY_OVERRIDES | data | {"train.batch_size": 4, "data.val_fraction": 0.5}
    jettag.train("top-reln", overrides, out=tmp_path)
    assert jettag.evaluate(tmp_path, path).jets == 20
