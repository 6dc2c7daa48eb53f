import awkward as ak
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jettag
from jettag import JettagError
from tests.reading import samples
from tests.reading.samples import (
    assert_same_jets,
    load_sample_jets,
    to_cartesian,
    to_jagged,
    to_padded,
    to_polar,
)

CARTESIAN_MAPPING = {"px": "a_px", "py": "a_py", "pz": "a_pz", "energy": "a_energy"}


def build_columns(jets, form=to_jagged, **options):
    return {f"a_{name}": form(jets, values, **options) for name, values in to_cartesian(jets).items()}


@pytest.mark.parametrize("fill", [0, -999, np.nan])
@pytest.mark.parametrize("write", [lambda path, arrays: samples.write_h5(path, **arrays), samples.write_tree])
def test_read_jets_common_fill_values_are_padding(tmp_path, write, fill):
    path = write(tmp_path / "a", build_columns(load_sample_jets(), to_padded, fill=fill))
    assert_same_jets(jettag.read_jets(path, columns=CARTESIAN_MAPPING), load_sample_jets())


@pytest.mark.parametrize("key", ["mask", "count"])
def test_read_jets_masked_slots_are_ignored(key):
    jets = load_sample_jets()
    rng = np.random.default_rng(0)
    mask = to_padded(jets, np.ones(len(jets.p4), bool))
    arrays = {
        name: np.where(mask, values, rng.choice([np.nan, np.inf, 7.0, -3.0], mask.shape))
        for name, values in build_columns(jets, to_padded).items()
    }
    actual = jettag.read_jets(
        arrays | {"mask": mask, "count": jets.counts}, columns=CARTESIAN_MAPPING | {key: key}
    )
    assert_same_jets(actual, jets)


def test_read_jets_nan_constituent_makes_jet_unusable():
    momenta = load_sample_jets().padded(200)
    momenta[3, 0] = momenta[5, load_sample_jets().counts[5] - 1] = np.nan
    assert np.flatnonzero(~jettag.read_jets(momenta).usable).tolist() == [3, 5]


@pytest.mark.parametrize("angle", ["eta", "rapidity"])
@pytest.mark.parametrize("fourth", ["mass", "energy"])
def test_read_jets_massive_polar_momenta_in_mev_are_converted(angle, fourth):
    jets = samples.assign_pion_masses(load_sample_jets())
    energy, px, py, pz = jets.p4.astype(float).T
    energy = np.sqrt(px**2 + py**2 + pz**2 + samples.PION_MASS**2)
    values = {
        "pt": 1000 * np.hypot(px, py),
        "phi": np.arctan2(py, px),
        angle: np.arcsinh(pz / np.hypot(px, py)) if angle == "eta" else np.arctanh(pz / energy),
        fourth: 1000 * (energy if fourth == "energy" else np.full_like(px, samples.PION_MASS)),
    }
    arrays = {f"My{name}": to_jagged(jets, column) for name, column in values.items()}
    actual = jettag.read_jets(arrays, columns={name: f"my{name}" for name in values}, units="mev")
    np.testing.assert_allclose(actual.p4, jets.p4, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("write", [samples.write_parquet, samples.write_rntuple])
def test_read_jets_nested_event_records_round_trip(tmp_path, write):
    jets = load_sample_jets()
    per_event = samples.make_event_sizes(len(jets))
    particles = ak.zip({name: to_jagged(jets, values) for name, values in to_polar(jets).items()})
    records = ak.unflatten(ak.zip({"parts": particles, "truth": jets.labels}, depth_limit=1), per_event)
    path = write(tmp_path / "a", {"jets": records, "w": np.arange(len(per_event)) * 1.0})
    columns = {name: f"jets.parts.{name}" for name in ("pt", "eta", "phi")} | {
        "label": "jets.truth",
        "weight": "w",
    }
    actual = jettag.read_jets(path, columns=columns, chunk_size=5)
    assert_same_jets(actual, jets)
    np.testing.assert_array_equal(actual.labels, jets.labels)
    np.testing.assert_array_equal(actual.weights, np.repeat(np.arange(len(per_event)), per_event))


@given(st.lists(st.lists(st.integers(0, 4), max_size=3), min_size=1, max_size=5), st.integers(1, 40))
def test_read_jets_flat_events_are_split_by_index_or_count(sizes, chunk_size):
    counts = np.array([size for event in sizes for size in event], int)
    totals = [sum(event) for event in sizes]
    px = np.arange(counts.sum()) + 1.0
    index = np.array([jet for event in sizes for jet, size in enumerate(event) for _ in range(size)], int)
    arrays = {
        name: ak.unflatten(values, totals) for name, values in {"x": px, "y": px + 1, "i": index}.items()
    }
    arrays["n"] = ak.unflatten(counts, [len(event) for event in sizes])
    for links in ({"jet_index": "i", "jets": "n"}, {"count": "n"}):
        actual = jettag.read_jets(
            arrays, columns={"px": "x", "py": "y", "pz": "x"} | links, chunk_size=chunk_size
        )
        np.testing.assert_array_equal(actual.counts, counts)
        np.testing.assert_array_equal(actual.p4[:, 1], px)


def test_read_jets_reordered_hdf5_components_follow_mapping(tmp_path):
    jets = load_sample_jets()
    constituents = np.rec.fromarrays(list(build_columns(jets, to_padded).values()), names="e,x,y,z")
    path = samples.write_h5(tmp_path / "a.h5", parts=constituents, v=jets.padded()[..., [1, 2, 3, 0]])
    for names in (["parts.x", "parts.y", "parts.z", "parts.e"], ["v[0]", "v[1]", "v[2]", "v[3]"]):
        assert_same_jets(
            jettag.read_jets(path, columns=dict(zip(CARTESIAN_MAPPING, names, strict=True))), jets
        )


def test_read_jets_any_label_encoding_gives_class_indices(tmp_path):
    jets = load_sample_jets()
    arrays = build_columns(jets) | {
        "flavour": np.where(jets.labels, 6, 21),
        "name": np.where(jets.labels, "Top", "QCD"),
    }
    arrays |= {"isQ": 1 - jets.labels, "isT": jets.labels == 1, "hot": np.eye(2)[jets.labels]}
    for labels in (
        {"label": "flavour", "label_values": [21, 6]},
        {"label": "name"},
        {"label": ["isQ", "isT"]},
        {"label": "hot"},
        {"label": "isT"},
    ):
        actual = jettag.read_jets(arrays, columns=CARTESIAN_MAPPING | labels, classes=["qcd", "top"])
        np.testing.assert_array_equal(actual.labels, jets.labels)
    top, qcd = (samples.write_weaver(tmp_path / f"{name}.parquet", load_sample_jets(2)) for name in "ab")
    assert jettag.read_jets({"top": top, "qcd": [qcd]}).labels.tolist() == [1, 1, 0, 0]


def test_read_jets_published_labels_match_classes_by_name(tmp_path):
    top = samples.write_top_table(tmp_path / "top.h5", load_sample_jets())
    actual = jettag.read_jets(top, classes=["QCD", "Hbb", "Tbqq"])
    np.testing.assert_array_equal(actual.labels, 2 * load_sample_jets().labels)
    higgs = samples.write_tree(
        tmp_path / "h.root", samples.build_jetclass_columns(load_sample_jets(), ("QCD", "Hbb"))
    )
    np.testing.assert_array_equal(
        jettag.read_jets(higgs, classes=["qcd", "top"]).labels, -load_sample_jets().labels
    )


def test_read_jets_cuts_on_kinematics_select_jets():
    all_jets = jettag.read_jets("demo:val", keep=["jet_pt", "jet_eta"])
    pt, eta = all_jets.columns.values()
    expected = all_jets[(pt > 570) & (pt <= 600) & (abs(eta) < 1) & (all_jets.counts >= 30)]
    cuts = ["570 < JET_PT <= 6e2", "abs(jet_eta)<1", "jet_nparticles >= 30"]
    assert 0 < len(expected) < 100
    assert_same_jets(jettag.read_jets("demo:val", cuts=cuts), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"px": "part_px"}}, "needs px, py and pz"),
        (
            {"columns": {"pz": "part_pzz", "px": "part_px", "py": "part_py"}},
            "no column `part_pzz`. Did you mean",
        ),
        ({"columns": {"lable": "y"}}, "Did you mean `label`"),
        ({"columns": {"pt": "jet_pt", "eta": "jet_eta", "phi": "jet_eta"}}, "needs one for each constituent"),
        ({"columns": "pt=part_pt"}, "should be a valid dictionary"),
        ({"units": "eV"}, "'GeV', 'MeV' or 'TeV'"),
        ({"keep": ["part_px"]}, "`part_px` does not hold one value for each jet"),
        ({"features": ["d0"]}, "per-particle feature `d0`"),
        ({"cuts": ["jet_pt > 1 and print(1)"]}, "not one of the functions"),
    ],
)
def test_read_jets_invalid_options_name_the_cause(options, message):
    with pytest.raises(JettagError, match=message):
        jettag.read_jets("demo:val", **options)


def test_read_jets_events_split_by_count_detects_truth_columns():
    jets = load_sample_jets()
    per_event = samples.make_event_sizes(len(jets))
    per_jet = {"n": jets.counts, "label": jets.labels, "weight": np.arange(23.0)}
    arrays = {name: ak.unflatten(values, per_event) for name, values in per_jet.items()}
    arrays |= {
        name: ak.flatten(ak.unflatten(lists, per_event), axis=2)
        for name, lists in build_columns(jets).items()
    }
    actual = jettag.read_jets(arrays, columns=CARTESIAN_MAPPING | {"count": "n"})
    np.testing.assert_array_equal(actual.labels, jets.labels)
    np.testing.assert_array_equal(actual.weights, np.arange(23))


def test_read_jets_single_string_option_acts_as_list():
    actual = jettag.read_jets("demo:val", features="pid", keep="jet_eta", cuts="jet_pt > 600")
    assert (list(actual.features), list(actual.columns)) == (["pid"], ["jet_eta"])
    assert actual.kinematics()["jet_pt"].min() > 600
