"""Each name in an expression has one meaning, in every layout."""

from dataclasses import replace

import awkward as ak
import numpy as np
import pytest
import vector

import jettag
from jettag import JettagError
from jettag.reading.column_mapping import parse_column_mapping
from jettag.reading.options import ReadOptions
from jettag.reading.reader import open_files
from tests.reading import experiment_samples, samples
from tests.reading.samples import assert_same_jets, load_sample_jets, to_jagged, write_layout

JET_QUANTITIES = ("pt", "eta", "phi", "mass", "energy")


@pytest.mark.parametrize("name", ["weaver.parquet", "atlas.h5", "energyflow.npz", "table.h5"])
def test_computed_names_any_layout_match_vector_package(tmp_path, name):
    jets = load_sample_jets()
    particles = vector.zip(
        {key: to_jagged(jets, values.astype(float)) for key, values in samples.to_cartesian(jets).items()}
    )
    jet = vector.zip({key: ak.sum(getattr(particles, key), axis=1) for key in ("px", "py", "pz", "energy")})
    expected = {
        f"part_{key}": getattr(particles, key) for key in ("px", "py", "pz", "energy", "pt", "eta", "phi")
    }
    expected |= {
        "part_deta": (particles.eta - jet.eta) * np.sign(jet.eta),
        "part_dphi": particles.deltaphi(jet),
    }
    expected["log(part_pt / jet_pt)"] = np.log(particles.pt / jet.pt)
    keep = {f"jet_{key}": getattr(jet, key) for key in JET_QUANTITIES} | {
        "max(part_pt)": ak.max(particles.pt, axis=1)
    }
    actual = jettag.read_jets(
        write_layout(tmp_path, name, jets), features=list(expected), keep=list(keep), chunk_size=9
    )
    for actual_values, expected_values in ((actual.features, expected), (actual.columns, keep)):
        for expression, values in expected_values.items():
            np.testing.assert_allclose(
                actual_values[expression], ak.ravel(values), rtol=2e-4, atol=3e-4, err_msg=expression
            )


def test_jet_pt_with_stored_namesake_is_computed_in_gev():
    jets = load_sample_jets(60)
    pt = jets.kinematics()["jet_pt"]
    in_mev = samples.build_weaver_columns(replace(jets, p4=1000 * jets.p4)) | {
        "jet_pt": 1000 * pt,
        "jet_mass": 0 * pt,
    }
    actual = jettag.read_jets(
        in_mev, units="MeV", cuts=["jet_pt > 600", "jet_mass > 0"], keep=["stored.jet_pt"]
    )
    np.testing.assert_array_equal(actual.columns["stored.jet_pt"], 1000 * pt[pt > 600])
    events = samples.build_pfnano_columns(jets)
    events["Jet_pt"] = events["FatJet_pt"] * 0
    assert_same_jets(jettag.read_jets(events, cuts=["jet_pt > 600"]), jets[pt > 600])


def test_particle_types_and_pdg_ids_derive_from_each_other():
    jets = load_sample_jets(100)
    jetclass = samples.build_jetclass_columns(jets)
    pid = abs(jets.features["pid"])
    charged = jets.features["charge"] != 0
    expected = {
        "part_charge": jets.features["charge"],
        "part_isChargedHadron": charged & (pid != 11) & (pid != 13),
        "part_isNeutralHadron": ~charged & (pid != 22),
        "part_isPhoton": pid == 22,
        "part_isElectron": pid == 11,
        "part_isMuon": pid == 13,
    }
    ids_only = {
        name: values for name, values in samples.build_weaver_columns(jets).items() if name != "part_charge"
    }
    for expression, values in jettag.read_jets(ids_only, features=list(expected)).features.items():
        np.testing.assert_array_equal(values, expected[expression], expression)
    del jetclass["part_pid"]
    known = np.isin(pid, (11, 13, 22, 211))
    np.testing.assert_array_equal(
        jettag.read_jets(jetclass, features="pid").features["pid"][known], jets.features["pid"][known]
    )
    with pytest.raises(JettagError, match="feature `part_isMuon`"):
        jettag.read_jets(jets.padded(), features="part_isMuon")


def build_linked_events(jets):
    """PFNano with a value on each link, impact parameters, and vertices for every second jet."""
    columns = samples.build_pfnano_columns(jets)
    events = experiment_samples.EventGrouping(jets)
    number = np.arange(len(jets.p4), dtype=float)
    has_track = jets.features["charge"] != 0
    for name in ("d0", "d0Err", "dz", "dzErr"):
        columns[f"PFCands_{name}"] = events.group_particles(np.where(has_track, number + 1, -1))
    columns["FatJetPFCands_btagSip3dSig"] = events.group_particles(number)[:, ::-1]
    columns["FatJet_msoftdrop"] = events.group_jets(np.arange(len(jets)) * 1.0)
    jet_indices = ak.local_index(columns["FatJet_pt"])[columns["FatJet_msoftdrop"] % 2 == 1][:, ::-1]
    return columns | {
        "FatJetSVs_jetIdx": jet_indices,
        "FatJetSVs_dxy": columns["FatJet_msoftdrop"][jet_indices],
    }


@pytest.mark.parametrize("chunk_size", [1, 100])
def test_expression_mixing_nesting_levels_is_aligned(chunk_size):
    """Every event has as many links as candidates, in another order."""
    jets = load_sample_jets()
    mixed = "FatJetPFCands_btagSip3dSig - PFCands_d0 + FatJet_msoftdrop"
    actual = jettag.read_jets(
        build_linked_events(jets),
        features=["btagSip3dSig", mixed, "part_d0val", "part_d0err", "d0Err"],
        keep=["jet_event", "event % 2", "num(FatJet_pt)", "sum(PFCands_puppiWeight)"],
        collections={"FatJetSVs": ["dxy", "FatJetSVs_dxy / jet_nparticles"]},
        chunk_size=chunk_size,
    )
    number = np.arange(len(jets.p4))
    has_track = jets.features["charge"] != 0
    index = np.arange(23)
    stored = np.where(has_track, number + 1, -1)
    per_particle = (
        number,
        number - stored + index.repeat(jets.counts),
        -10 * stored * has_track,
        10 * stored * has_track,
        stored,
    )
    per_event = samples.make_event_sizes(23)
    event = np.repeat(np.arange(len(per_event)), per_event)
    per_jet = event + 2**60, event % 2, per_event[event], jets.counts / 2
    vertices = actual.collections["FatJetSVs"]
    actual_values = [
        *actual.features.values(),
        *actual.columns.values(),
        vertices.counts,
        *vertices.features.values(),
    ]
    for values, expected in zip(
        actual_values,
        [*per_particle, *per_jet, index % 2, index[1::2], (index / jets.counts)[1::2]],
        strict=True,
    ):
        np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(actual[::-1].collections["FatJetSVs"].features["dxy"], index[1::2][::-1])


def test_collection_mapped_prefix_overrides_its_name():
    columns = build_linked_events(load_sample_jets())
    columns |= {f"SV_{name}": columns["PFCands_pt"] for name in ("pt", "eta", "phi")}
    for mapping in ({"jet_index": "FatJetSVs_jetIdx"}, {"features": {"dxy": "FatJetSVs_dxy"}}):
        actual = jettag.read_jets(
            columns, columns={"collections": {"sv": mapping}}, collections={"sv": ["dxy"]}
        )
        np.testing.assert_array_equal(actual.collections["sv"].features["dxy"], np.arange(1, 23, 2))


@pytest.mark.parametrize("form", [to_jagged, samples.to_padded])
def test_collection_mapped_momenta_are_decoded(form):
    jets = load_sample_jets()
    hard = jettag.read_jets(jets, cuts=["part_pt > 150"], features=["part_deta"])
    assert 0 in hard.counts
    columns = samples.build_weaver_columns(jets) | {
        f"vtx{key}": form(hard, values) for key, values in samples.to_polar(hard).items()
    }
    mapping = {
        "collections": {"sv": {"pt": "vtxpt", "eta": "vtxeta", "phi": "vtxphi", "features": {"e": "vtxE"}}}
    }
    actual_values = jettag.read_jets(
        columns, columns=mapping, collections={"sv": ["e", "part_pt / jet_pt"]}
    ).collections["sv"]
    assert_same_jets(actual_values, hard)
    np.testing.assert_array_equal(actual_values.features["e"], hard.p4[:, 0])
    fractions = samples.to_polar(hard)["pt"] / jets.kinematics()["jet_pt"].repeat(hard.counts)
    np.testing.assert_allclose(actual_values.features["part_pt / jet_pt"], fractions, rtol=1e-5)
    with pytest.raises(JettagError, match="`absent` collection's feature `dxy`"):
        jettag.read_jets(columns, collections={"absent": ["dxy"]})


@pytest.mark.parametrize("name", ["weaver.parquet", "pelican.h5", "pfnano.root"])
def test_constituent_cuts_with_jet_cuts_apply_first(tmp_path, name):
    path = write_layout(tmp_path, name, load_sample_jets())
    jets = load_sample_jets()
    keep = samples.to_polar(jets)["pt"] > 5
    counts = jets.sum_per_jet(keep)
    expected = jettag.Jets(jets.p4[keep], np.r_[0, counts.cumsum()].astype(int))
    assert_same_jets(jettag.read_jets(path, columns={"mask": "part_pt > 5"}), expected)
    cuts = ["jet_nparticles > 15", "part_pt > 5"]
    assert_same_jets(jettag.read_jets(path, cuts=cuts), expected[counts > 15])
    saved_mapping = open_files(path, ReadOptions(parse_column_mapping({"mask": cuts[1]})))[
        0
    ].build_saved_mapping()
    for in_memory in (jets, jets.padded()):
        assert_same_jets(
            next(open_files(in_memory, ReadOptions(saved_mapping=saved_mapping))[0].iter_chunks()).jets,
            expected,
        )


def test_mapping_expressions_for_any_key_are_evaluated():
    jets = load_sample_jets()
    values = samples.to_polar(load_sample_jets())
    columns = {
        "lnpt": to_jagged(jets, np.log(values["pt"])),
        "a": to_jagged(jets, values["eta"]),
        "b": to_jagged(jets, values["phi"]),
    }
    mapping = {
        "pt": "exp(lnpt)",
        "eta": "a",
        "phi": "b",
        "mass": 0.14,
        "label": "jet_mass > 150",
        "weight": "1 / jet_pt",
    }
    actual = jettag.read_jets(
        columns, columns=mapping | {"features": {"z": "part_pt / jet_pt"}}, features=["2 * z"]
    )
    assert_same_jets(actual, jets)
    np.testing.assert_allclose(actual.p4[:, 0] ** 2 - (actual.p4[:, 1:] ** 2).sum(1), 0.14**2, rtol=1e-6)
    np.testing.assert_array_equal(actual.labels, actual.kinematics()["jet_mass"] > 150)
    np.testing.assert_allclose(
        actual.features["2 * z"], 2 * values["pt"] * actual.weights.repeat(jets.counts), rtol=1e-5
    )


def test_to_awkward_with_collections_round_trips():
    jets = jettag.read_jets(
        build_linked_events(load_sample_jets()),
        features=["pid"],
        keep=["event"],
        collections={"FatJetSVs": ["dxy"]},
    )
    records = replace(jets, labels=load_sample_jets().labels).to_awkward()
    np.testing.assert_allclose(ak.sum(vector.Array(records.constituents).px, axis=1), jets.totals[:, 1])
    assert records.FatJetSVs.dxy[:2].tolist() == [[], [1]]
    actual = jettag.read_jets(records, features=["pid"], keep=["event"], collections={"FatJetSVs": ["dxy"]})
    assert actual.to_awkward().tolist() == records.tolist()


def test_saved_jet_collection_if_absent_falls_back_to_default():
    saved_mapping = parse_column_mapping({"jets": "Jet"})
    large = samples.build_pfnano_columns(load_sample_jets())
    both = large | {
        name: values
        for name, values in experiment_samples.build_small_jet_columns(load_sample_jets(), True).items()
        if name.startswith("Jet")
    }
    selected = [
        open_files(columns, ReadOptions(saved_mapping=saved_mapping))[0].layout.proposal.jet_collection
        for columns in (both, large, load_sample_jets().padded())
    ]
    assert selected == ["Jet", "FatJet", ""]


def test_iter_chunks_with_cuts_returns_mask_and_no_extra_column():
    jets = load_sample_jets()
    (chunk,) = open_files(jets, ReadOptions(cuts=["jet_pt > 600"]))[0].iter_chunks()
    np.testing.assert_array_equal(chunk.passes_cuts, jets.kinematics()["jet_pt"] > 600)
    assert not chunk.jets.columns
