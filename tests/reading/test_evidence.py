"""Layouts that names alone would misread: the jets must confirm the reading."""

import re
import shlex
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import awkward as ak
import numpy as np
import pandas as pd
import pytest
import uproot

import jettag
from jettag import JettagError
from jettag.io.formats import root
from jettag.io.sources import find_sources
from jettag.io.table import iter_row_slices
from jettag.reading.column_mapping import ColumnMapping
from jettag.reading.detection import particle_rows
from jettag.reading.options import ReadOptions
from jettag.reading.reader import iter_passing_jets, open_files
from tests.reading import experiment_samples, samples
from tests.reading.experiment_samples import EventGrouping
from tests.reading.samples import assert_same_jets, load_sample_jets, to_cartesian, to_polar


def test_read_jets_omnilearned_recovers_axis_and_weights(tmp_path):
    jets = load_sample_jets(100)
    weights = np.linspace(1, 2, 100)
    path = experiment_samples.write_omnilearned(
        tmp_path / "a.h5", samples.assign_pion_masses(jets), weights=weights
    )
    actual = jettag.read_jets(path)
    np.testing.assert_array_equal(actual.counts, jets.counts)
    np.testing.assert_array_equal(actual.labels, jets.labels)
    np.testing.assert_array_equal(actual.weights, weights)
    for name, tolerance in {"jet_pt": 1e-3, "jet_eta": 0.01, "jet_mass": 0.05}.items():
        np.testing.assert_allclose(actual.kinematics()[name], jets.kinematics()[name], atol=tolerance)


def test_read_jets_omnilearned_sample_id_is_no_label(tmp_path):
    path = experiment_samples.write_omnilearned(tmp_path / "a.h5", load_sample_jets(), pid=np.full(23, 200.0))
    assert jettag.read_jets(path).labels is None


def to_lists(jets, prefix, columns):
    return {prefix + name: samples.to_jagged(jets, values) for name, values in columns.items()}


def to_angles(jets):
    return {name: values for name, values in to_polar(jets).items() if name != "E"}


def group_by_event(jets, values):
    """Concatenate the constituents' `values` within each event."""
    return ak.flatten(EventGrouping(jets).group_jets(samples.to_jagged(jets, values)), axis=2)


def read_suggestions(run_command, path):
    mappings = re.findall(r"^ +--columns (.*)$", run_command("inspect", path)[1], re.MULTILINE)
    items = (re.split(r",(?=\w+=)", shlex.split(mapping)[0]) for mapping in mappings)
    return [jettag.read_jets(path, columns=dict(item.split("=", 1) for item in pairs)) for pairs in items]


def test_read_jets_two_cms_candidate_tables_follows_own_links():
    columns = experiment_samples.build_nanoaod_columns(jets := load_sample_jets())
    other = {f"PFCands_{name}": columns[f"PFCand_{name}"][:, ::-1] for name in ("pt", "eta", "phi", "mass")}
    assert_same_jets(jettag.read_jets(other | columns), jets)
    links = {name: values for name, values in columns.items() if not name.startswith("PFCand_")}
    with pytest.raises(JettagError, match="not linked to jets"):
        jettag.read_jets(other | links)


@pytest.mark.parametrize("is_nested", [False, True])
def test_read_jets_treemaker_splits_events_into_jets(is_nested):
    events = EventGrouping(jets := load_sample_jets())
    columns = {}
    for name, values in to_polar(jets, 2).items():
        columns[f"JetsConstituents.fCoordinates.f{name.title()}"] = events.group_particles(values)
    for name in ("pt", "eta", "phi"):
        columns[f"JetsAK8.fCoordinates.f{name.title()}"] = events.group_jets(jets.kinematics()[f"jet_{name}"])
    columns["JetsConstituents_PuppiWeight"] = events.group_particles(np.full(len(jets.p4), 0.5))
    columns["JetsConstituents_PdgId"] = events.group_particles(jets.features["pid"])
    indices = events.get_link_indices()
    if is_nested:
        indices = events.group_jets(ak.unflatten(ak.flatten(indices), jets.counts))
    else:
        columns["JetsAK8_constituentsIndexCounts"] = events.group_jets(jets.counts)
    actual = jettag.read_jets(columns | {"JetsAK8_constituentsIndex": indices}, features=["part_pid"])
    assert_same_jets(actual, jets)
    np.testing.assert_array_equal(actual.features["part_pid"], jets.features["pid"])
    with pytest.raises(JettagError):
        jettag.read_jets(columns, chunk_size=1)


@pytest.mark.parametrize(
    ("prefix", "index_name"),
    [("", "jetIdx"), ("constituents.", "jet"), ("pfcand_", "jet_id"), ("part_", "jetId")],
)
def test_read_jets_records_with_jet_index_split_only_events(prefix, index_name):
    jets = load_sample_jets()
    jet_index = ak.to_numpy(ak.ravel(ak.local_index(EventGrouping(jets).group_jets(jets.counts))))
    columns = to_angles(jets) | {index_name: jet_index.repeat(jets.counts)}
    events = {prefix + name: group_by_event(jets, values) for name, values in columns.items()}
    assert_same_jets(jettag.read_jets(events), jets)
    assert_same_jets(jettag.read_jets(events, columns={key: prefix + key for key in to_angles(jets)}), jets)
    assert_same_jets(jettag.read_jets(to_lists(jets, prefix, columns)), jets)


@pytest.mark.parametrize("fill_value", [-1, 0])
def test_read_jets_padded_or_unset_jet_index_keeps_rows(fill_value):
    jets = load_sample_jets()
    row_index = np.arange(len(jets)).repeat(jets.counts)
    lists = to_lists(jets, "", to_angles(jets) | {"jet_index": row_index})
    padded = {
        name: ak.fill_none(ak.pad_none(values, 200, clip=True), fill_value) for name, values in lists.items()
    }
    assert_same_jets(jettag.read_jets(padded), jets)
    assert_same_jets(jettag.read_jets(lists | {"jet_index": 0 * lists["jet_index"] - 1}), jets)


def test_read_jets_jet_pt_for_each_constituent_keeps_rows():
    jets = load_sample_jets()
    columns = to_lists(jets, "jet_", to_angles(jets))
    assert_same_jets(jettag.read_jets(columns, columns={key: f"jet_{key}" for key in to_angles(jets)}), jets)


def test_read_jets_label_columns_are_classes_only_if_one_hot():
    jets = load_sample_jets()
    columns = to_lists(jets, "", to_angles(jets))
    flags = {"label_isQCD": 1 - jets.labels, "label_isTop": jets.labels}
    np.testing.assert_array_equal(jettag.read_jets(columns | flags).labels, jets.labels)
    assert jettag.read_jets(columns | {"label_size": jets.counts, "label_top": jets.labels}).labels is None


def test_read_jets_unlinked_particles_beside_list_of_jet_pt_raises():
    jets = load_sample_jets()
    events = {f"part_{name}": group_by_event(jets, values) for name, values in to_angles(jets).items()}
    events["jet_pt"] = EventGrouping(jets).group_jets(jets.kinematics()["jet_pt"])
    with pytest.raises(JettagError, match="has a list for each event"):
        jettag.read_jets(events, columns={key: f"part_{key}" for key in to_angles(jets)})
    with pytest.raises(JettagError):
        jettag.read_jets(events)


@pytest.mark.parametrize("prefix", ["converted_particles.", "electronjet_constituents."])
def test_read_jets_constituents_named_like_other_objects_gives_jets(prefix):
    jets = load_sample_jets()
    assert_same_jets(jettag.read_jets(to_lists(jets, prefix, to_angles(jets))), jets)


@pytest.mark.parametrize("prefix", ["part_", "pfcand_"])
def test_read_jets_puppiw_with_stored_pt_scales_momenta(prefix):
    jets = load_sample_jets()
    weights = np.random.default_rng(0).uniform(0.5, 1, len(jets.p4))
    momenta = {name: values / weights for name, values in to_cartesian(jets).items()}
    columns = to_lists(jets, prefix, momenta | {"puppiw": weights}) | {"jet_pt": jets.kinematics()["jet_pt"]}
    assert_same_jets(jettag.read_jets(columns), jets)
    unweighted = jettag.read_jets(columns, columns={"ntuple_puppi": False})
    np.testing.assert_allclose(unweighted.p4[:, 0], momenta["energy"])


def stack_padded(jets, columns, fill_value, axis):
    lists = (ak.pad_none(samples.to_jagged(jets, values), 200, clip=True) for values in columns)
    return np.stack([ak.to_numpy(ak.fill_none(values, fill_value)) for values in lists], axis)


@pytest.mark.parametrize(("feature_count", "fill_value"), [(4, 0), (4, -999), (3, 0)])
def test_inspect_log_features_never_suggests_log_pt_as_pt(tmp_path, run_command, feature_count, fill_value):
    jets = load_sample_jets(40)
    polar = to_polar(jets)
    features = polar["eta"], polar["phi"], np.log(polar["pt"]), np.log(polar["E"])
    np.savez(tmp_path / "a.npz", points=stack_padded(jets, features[:feature_count], fill_value, -1))
    suggestions = read_suggestions(run_command, tmp_path / "a.npz")
    assert len(suggestions) == (feature_count == 4)
    for actual in suggestions:
        np.testing.assert_allclose(actual.kinematics()["jet_pt"], jets.kinematics()["jet_pt"], rtol=1e-4)


def test_read_jets_channels_first_polar_array_raises():
    jets = load_sample_jets()
    with pytest.raises(JettagError, match="wrong order"):
        jettag.read_jets(stack_padded(jets, [*to_angles(jets).values(), np.zeros(len(jets.p4))], 0, 1))


def build_edm4hep_particles(jets, name):
    members = dict(zip(("energy", "momentum.x", "momentum.y", "momentum.z"), jets.p4.T, strict=True))
    return to_lists(jets, f"{name}.", members)


def test_cluster_edm4hep_uses_particle_flow_or_asks():
    jets = load_sample_jets()
    subset = {
        name: lists[:, :1] for name, lists in build_edm4hep_particles(jets, "BuildUpVertices_RP").items()
    }
    clustered = jettag.read_jets(subset | build_edm4hep_particles(jets, "PandoraPFOs"), cluster="antikt:1.5")
    np.testing.assert_array_equal(clustered.counts, jets.counts)
    other = build_edm4hep_particles(jets[::-1], "Mine")
    with pytest.raises(JettagError, match=r"Mine.*Yours"):
        jettag.read_jets(other | build_edm4hep_particles(jets, "Yours"), cluster="antikt:1.5")


@pytest.mark.parametrize("muon_list", ["Muon_objIdx", "Muon#0"])
def test_read_jets_fcc_ids_come_from_lepton_lists_and_masses(muon_list):
    jets = load_sample_jets()
    rank = ak.to_numpy(ak.ravel(ak.local_index(samples.to_jagged(jets, jets.p4[:, 0]))))
    members = {
        "PDG": np.where(rank < 3, 0, 22),
        "charge": np.where(rank < 3, -1.0, 0),
        "mass": np.where(rank == 2, 0.000511, 0),
    }
    columns = build_edm4hep_particles(jets, "ReconstructedParticles")
    columns |= to_lists(jets, "ReconstructedParticles.", members)
    columns[f"{muon_list}.index"] = ak.unflatten(np.ones(len(jets), int), 1)
    actual = jettag.read_jets(columns, cluster="antikt:1.5", features=["part_pid"])
    expected = np.select([rank == 0, rank == 1, rank == 2], [-211, 13, 11], 22)
    np.testing.assert_array_equal(actual.features["part_pid"], expected)


@pytest.mark.parametrize("prefix", ["Muon.", "Muon.pf", "el_", "SV.", "Objects.pf", ""])
def test_read_jets_leptons_are_neither_read_nor_suggested(tmp_path, run_command, prefix):
    jets = load_sample_jets(40)
    length = 5 if prefix in ("Muon.", "el_", "SV.") else 1  # only the name excludes the longer lists
    columns = {name: lists[:, :length] for name, lists in to_lists(jets, prefix, to_angles(jets)).items()}
    path = samples.write_parquet(tmp_path / "a.parquet", columns)
    with pytest.raises(JettagError):
        jettag.read_jets(path)
    assert not read_suggestions(run_command, path)


@pytest.mark.parametrize("prefix", ["tracks.", "tracks.v", "tracks.position.", "vertices."])
def test_read_jets_positions_along_momenta_raise(prefix):
    jets = load_sample_jets()
    with pytest.raises(JettagError):
        jettag.read_jets(to_lists(jets, prefix, dict(zip("xyz", jets.p4.T[1:], strict=True))))


@pytest.mark.parametrize(("is_weighted", "correction"), [(False, None), (False, 1.2), (True, 0.9), (True, 1)])
def test_read_jets_puppi_weights_apply_unless_already_applied(is_weighted, correction):
    jets = load_sample_jets()
    weights = np.random.default_rng(0).uniform(0.7, 1, len(jets.p4))
    momenta = {name: values / (1 if is_weighted else weights) for name, values in to_cartesian(jets).items()}
    columns = to_lists(jets, "part_", momenta | {"puppiWeight": weights})
    if correction:
        columns["jet_pt"] = correction * jets.kinematics()["jet_pt"]
    assert_same_jets(jettag.read_jets(columns), jets)
    unweighted = jettag.read_jets(columns, columns={"ntuple_puppi": False})
    np.testing.assert_allclose(unweighted.p4[:, 0], momenta["energy"])


@pytest.mark.parametrize("to_momenta", [to_polar, to_cartesian])
def test_read_jets_cms_dz_error_grows_with_cosh_eta(to_momenta):
    jets = load_sample_jets()
    tracks = dict.fromkeys(("d0", "d0Err", "dz", "dzErr", "pdgId"), np.full(len(jets.p4), 0.002))
    columns = to_lists(jets, "pfcand_", to_momenta(jets) | tracks)
    features = jettag.read_jets(columns, features=["part_dzerr", "part_d0err"]).features
    np.testing.assert_allclose(features["part_dzerr"], 0.02 * np.cosh(to_polar(jets)["eta"]), rtol=1e-5)
    np.testing.assert_allclose(features["part_d0err"], 0.02)


@pytest.mark.parametrize("mapping", [{}, {key: f"pfcand_{key}" for key in ("pt", "eta", "phi")}])
def test_open_files_with_saved_uncorrected_dz_error_keeps_it(mapping):
    jets = load_sample_jets()
    tracks = dict.fromkeys(("d0", "d0Err", "dz", "dzErr", "pdgId"), np.full(len(jets.p4), 0.002))
    saved_mapping = ColumnMapping(correct_dz_error=False)
    options = ReadOptions(ColumnMapping(**mapping), saved_mapping=saved_mapping, features=["part_dzerr"])
    (actual,) = iter_passing_jets(open_files(to_lists(jets, "pfcand_", to_polar(jets) | tracks), options))
    np.testing.assert_allclose(actual.features["part_dzerr"], 0.02)


def test_build_saved_mapping_of_jets_keeps_allow_empty():
    (file,) = open_files(replace(load_sample_jets(), allow_empty=True), ReadOptions())
    assert file.build_saved_mapping().allow_empty


def test_read_jets_momentum_and_polar_angle_give_jets():
    jets = load_sample_jets()
    polar = to_polar(jets)
    theta = np.arctan2(polar["pt"], jets.p4[:, 3].astype(float))
    columns = {"p": polar["pt"] / np.sin(theta), "theta": theta, "phi": polar["phi"], "e": polar["E"]}
    assert_same_jets(jettag.read_jets(to_lists(jets, "pfcand_", columns)), jets)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [1, 2, 3, 0]])
def test_read_jets_channels_first_array_gives_jets(tmp_path, run_command, order):
    jets = load_sample_jets()
    np.save(tmp_path / "a.npy", vectors := jets.padded()[..., order].transpose(0, 2, 1))
    assert_same_jets(jettag.read_jets(tmp_path / "a.npy"), jets)
    (suggested,) = read_suggestions(run_command, samples.write_h5(tmp_path / "a.h5", pf_vectors=vectors))
    assert_same_jets(suggested, jets)


def build_particle_rows(jets, **keys):
    per_jet = keys | {"label": jets.labels}
    columns = {name: np.repeat(values, jets.counts) for name, values in per_jet.items()}
    return pd.DataFrame(columns | to_angles(jets) | {"mass": 0.0, "charge": jets.features["charge"]})


@pytest.mark.parametrize("block_size", [100, 1 << 16])
def test_read_jets_row_for_each_particle_groups_rows(tmp_path, monkeypatch, block_size):
    monkeypatch.setattr(particle_rows, "PARTICLE_BLOCK_SIZE", 5 * block_size)
    jets = load_sample_jets(60)
    index = np.arange(60)
    build_particle_rows(jets, jet_index=index).to_parquet(tmp_path / "a.parquet")
    build_particle_rows(jets, event=index // 2, jetIdx=index % 2).to_csv(tmp_path / "a.csv")
    readings = [(tmp_path / "a.parquet", {}), (tmp_path / "a.csv", {})]
    for source, columns in [*readings, (build_particle_rows(jets, mine=index), {"jet_index": "mine"})]:
        actual = jettag.read_jets(source, columns=columns, features=["part_charge"], chunk_size=7)
        assert_same_jets(actual, jets)
        np.testing.assert_array_equal(actual.labels, jets.labels)
        np.testing.assert_array_equal(actual.features["part_charge"], jets.features["charge"])


def test_read_jets_shuffled_particle_rows_raise():
    rows = build_particle_rows(load_sample_jets(), jet_index=np.arange(23))
    with pytest.raises(JettagError, match="jet_index are not adjacent"):
        jettag.read_jets(rows.sample(frac=1, random_state=0))


@pytest.mark.parametrize("prefix", ["part_", "pfcand_"])
def test_read_jets_is_flags_name_classes(prefix):
    jets = load_sample_jets()
    flags = {"label_isTop": jets.labels, "label_isQCD": 1 - jets.labels}
    columns = to_lists(jets, prefix, to_cartesian(jets)) | flags
    for classes in ((), ("qcd", "top")):
        np.testing.assert_array_equal(jettag.read_jets(columns, classes=classes).labels, jets.labels)


def test_read_jets_negative_index_column_gives_nan():
    columns = experiment_samples.build_nanoaod_columns(jets := load_sample_jets())
    events = EventGrouping(jets)
    rank = ak.local_index(columns["FatJet_pt"])
    columns |= {"SubJet_mass": events.group_jets(np.arange(23)), "FatJet_subJetIdx2": rank - 1}
    (actual,) = jettag.read_jets(columns, keep=["SubJet_mass[FatJet_subJetIdx2]"]).columns.values()
    np.testing.assert_array_equal(actual, np.where(ak.ravel(rank) > 0, np.arange(23) - 1, np.nan))


def test_inspect_lists_columns_and_never_advises_itself(tmp_path, run_command):
    jets = load_sample_jets(40)
    events = {
        f"pf.{name}": ak.flatten(ak.unflatten(samples.to_jagged(jets, values), 4), axis=2)
        for name, values in to_angles(jets).items()
    }
    path = samples.write_parquet(tmp_path / "a.parquet", events)
    for options in ((), ("--columns", "pt=absent,eta=pf.eta,phi=pf.phi")):
        status, output = run_command("inspect", path, *options)
        assert status == 1 and "pf.phi " in output and "jettag inspect" not in output


def test_inspect_offers_valid_collections_and_notes_unused_weight(tmp_path, run_command):
    jets = load_sample_jets()
    columns = samples.build_pfnano_columns(jets) | experiment_samples.build_small_jet_columns(jets, True)
    columns["genWeight"] = np.ones(len(columns["FatJet_pt"]))
    path = samples.write_tree(tmp_path / "a.root", columns, "Events")  # uproot adds a counter for each branch
    status, output = run_command("inspect", path)
    assert status == 0 and re.search(r"also holds +jets=Jet\n", output)
    assert "PFCands_" in output.partition("layout")[0] and "weight=genWeight" in output
    assert "not used" not in run_command("inspect", path, "--columns", "weight=genWeight")[1]


def test_tree_table_strided_objects_never_stop_on_basket_edge(reference):
    with find_sources(reference / "track_jets.root")[0].open_tables() as tables:
        expected = tables["tree"].tree["jet1P4"].array()["fE"]
        blocks = tables["tree"].iter_blocks(["jet1P4.fE"], 100)
        np.testing.assert_array_equal(np.concatenate([block["jet1P4.fE"] for block in blocks]), expected)


def test_branch_reader_objects_in_several_baskets_are_read():
    """uproot cannot write a TLorentzVector, so its interpretation is applied to baskets of plain numbers."""
    interpretation = uproot.AsStridedObjects(uproot.models.TObject.Model_TObject, [("x", np.dtype(">f8"))])
    edges = [0, 4, 5, 9]
    values = np.arange(9.0).view([("x", "f8")])

    def read_entries(_, entry_start, entry_stop):
        ranges = enumerate(pairwise(edges))
        baskets = {index: values[low:high] for index, (low, high) in ranges if low < entry_stop}
        library = uproot.interpretation.library.NumPy()
        interpretation._wrap_almost_finalized = lambda array: array["x"]
        return ak.Array(
            interpretation.final_array(baskets, entry_start, entry_stop, edges, library, None, {})
        )

    branch = SimpleNamespace(
        name="v", typename="V", interpretation=interpretation, entry_offsets=edges, array=read_entries
    )
    reader = root._BranchReader(branch)
    reader.members["v"] = ()
    blocks = [reader.read_rows(rows)["v"] for rows in iter_row_slices(9, 2)]
    np.testing.assert_array_equal(np.concatenate(blocks), np.arange(9))
