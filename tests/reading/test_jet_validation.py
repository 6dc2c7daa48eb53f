"""Validation rejects rows that are not jets, and accepts every kind of jet."""

import shlex
from dataclasses import replace

import awkward as ak
import numpy as np
import pytest
import uproot
from scipy.spatial.transform import Rotation

import jettag
from jettag import Jets, JettagError
from jettag.expressions.offsets import compute_offsets
from jettag.reading.detection.selection import AmbiguousLayoutError, UnknownLayoutError
from jettag.reading.memory import try_read_in_memory
from jettag.reading.options import ReadOptions
from tests.reading import experiment_samples, samples
from tests.reading.samples import (
    assert_same_jets,
    load_sample_jets,
    to_cartesian,
    to_jagged,
    to_padded,
    to_polar,
)


def to_list_columns(jets, prefix="part_", **columns):
    return {
        prefix + name: to_jagged(jets, values) for name, values in (columns or to_cartesian(jets)).items()
    }


def to_massless_p4(pt, eta, phi):
    return np.stack([pt * np.cosh(eta), pt * np.cos(phi), pt * np.sin(phi), pt * np.sinh(eta)], -1)


def concatenate_constituents(*parts):
    """Concatenate the i-th jets of all `parts` into one padded row."""
    return np.concatenate([part if isinstance(part, np.ndarray) else part.padded() for part in parts], axis=1)


def mirror_jets(jets):
    return replace(jets, p4=jets.p4 * np.float32([1, -1, -1, 1]))


@pytest.mark.parametrize("count", [6, 100])
def test_read_jets_whole_events_need_cluster_or_check_false(count):
    events = concatenate_constituents(load_sample_jets(count), mirror_jets(load_sample_jets(count)))
    with pytest.raises(JettagError, match=r"rows are not jets.*columns=\{'cluster'"):
        jettag.read_jets(events, chunk_size=1)
    assert len(jettag.read_jets(events, columns={"check": False})) == count
    assert len(jettag.read_jets(events, cluster="antikt:1")) == 2 * count


def test_read_jets_jet_momenta_as_constituents_raises():
    totals = np.stack([load_sample_jets(40).totals, mirror_jets(load_sample_jets(40)).totals], 1)
    with pytest.raises(JettagError, match="rows are not jets"):
        jettag.read_jets(totals)
    single_jets = ak.zip(
        dict(
            zip(
                ("energy", "px", "py", "pz", "msoftdrop"),
                [*totals[:, :1].transpose(2, 0, 1), totals[:, :1, 0]],
                strict=True,
            )
        )
    )
    with pytest.raises(JettagError, match="no constituents"):
        jettag.read_jets(single_jets)


def test_read_jets_unlinked_candidates_raises(reference):
    columns = experiment_samples.build_nanoaod_columns(load_sample_jets(1))
    with pytest.raises(JettagError, match="a list for each event"):
        jettag.read_jets(columns, columns={name: f"PFCand_{name}" for name in ("pt", "eta", "phi")})
    tree = uproot.open(reference / "cms_nanoaod_v15.root")["Events"]
    for prefix in ("PFCand_", "FatJet_", "Jet_"):
        with pytest.raises(JettagError, match="rows are not jets"):
            jettag.read_jets({name: tree[prefix + name].array() for name in ("pt", "eta", "phi", "mass")})
    with pytest.raises(JettagError, match="no constituents"):
        jettag.read_jets(reference / "cms_no_constituents.root")


def test_read_jets_xyz_positions_are_not_read_as_momenta():
    jets = load_sample_jets()
    values = to_polar(load_sample_jets())
    x, y, z = 130 * to_massless_p4(1, values["eta"], values["phi"])[:, 1:].T
    angles = {name: values[name] for name in ("pt", "eta", "phi")}
    for prefix in ("part_", ""):
        assert_same_jets(jettag.read_jets(to_list_columns(jets, prefix, x=x, y=y, z=z, t=x, **angles)), jets)
        with pytest.raises(JettagError, match="look like positions"):
            jettag.read_jets(to_list_columns(jets, prefix, x=x, y=y, z=z))
    assert_same_jets(
        jettag.read_jets(to_list_columns(jets, "", **dict(zip("txyz", jets.p4.T, strict=True)))), jets
    )


@pytest.mark.parametrize("order", [("E", "pt", "eta", "phi"), ("pt", "eta", "phi", "E")])
@pytest.mark.parametrize("count", [1, 30])
def test_read_jets_polar_array_of_central_jets_raises(order, count):
    jets = load_sample_jets(300)
    jets = jets[abs(jets.kinematics()["jet_eta"]) < 0.3][:count]
    with pytest.raises(JettagError, match="wrong order"):
        jettag.read_jets(np.stack([to_padded(jets, to_polar(jets)[name]) for name in order], -1))


@pytest.mark.parametrize("order", [("eta", "phi", "pt"), ("pt", "eta", "phi", "E"), None])
def test_inspect_non_energyflow_array_suggests_valid_mapping(tmp_path, run_command, order):
    jets = load_sample_jets(40)
    parts = (
        [to_padded(jets, to_polar(jets)[name]) for name in order]
        if order
        else list(jets.padded().transpose(2, 0, 1))
    )
    np.savez(path := tmp_path / "a.npz", X=np.stack([*parts, 0 * parts[0]][:4], -1), y=jets.labels)
    with pytest.raises(UnknownLayoutError, match="layout is not known"):
        jettag.read_jets(path)
    (suggestion,) = [
        shlex.split(line)[1] for line in run_command("inspect", path)[1].splitlines() if "--columns" in line
    ]
    assert_same_jets(
        jettag.read_jets(path, columns=dict(item.split("=") for item in suggestion.split(","))), jets
    )


def test_read_jets_two_valid_layouts_requires_selection():
    jets = load_sample_jets()
    reco = ak.zip(to_list_columns(jets, ""))
    table = ak.Array({"gen": reco[:, :5], "reco": reco, "muons": reco[:, :1]})
    with pytest.raises(AmbiguousLayoutError, match=r"2 ways.*'particles': 'gen'.*'particles': 'reco'"):
        jettag.read_jets(table)
    assert_same_jets(jettag.read_jets(table, columns={"particles": "reco"}), jets)


def test_read_jets_nested_records_selects_constituents():
    jets = load_sample_jets()
    jet_columns = {name: jets.kinematics()[f"jet_{name}"] for name in ("pt", "eta", "phi")}
    records = ak.zip(jet_columns | {"constituents": ak.zip(to_list_columns(jets, ""))}, depth_limit=1)
    for table in (records, ak.unflatten(records, 1), ak.Array({"jets": ak.unflatten(records, 1)})):
        assert_same_jets(jettag.read_jets(table), jets)
    with pytest.raises(JettagError, match="no constituents"):
        jettag.read_jets(jet_columns)


def pad_by_wrapping(jets):
    slots = np.arange(150) % jets.counts[:, None]
    return np.take_along_axis(jets.padded(150), slots[..., None], 1)


def pad_with_previous_jet(jets):
    rows = jets.padded(150)
    for index, count in enumerate(jets.counts[1:], 1):
        rows[index, count:] = rows[index - 1, count:]
    return rows


@pytest.mark.parametrize("fill", [pad_by_wrapping, pad_with_previous_jet])
def test_read_jets_mask_or_count_column_removes_padding(fill):
    jets = load_sample_jets(40)
    rows = fill(jets)
    mask = np.arange(150) < jets.counts[:, None]
    for extra_columns in (
        {"mask": mask},
        {"valid": mask[..., None] * 1.0},
        {"npart": jets.counts},
        {"jet_nparticles": jets.counts},
    ):
        assert_same_jets(jettag.read_jets({"p4": rows} | extra_columns), jets)
    with pytest.raises(JettagError, match="copies of other particles"):
        jettag.read_jets({"p4": rows, "filled": jets.counts})
    with pytest.raises(JettagError, match="particles or the padding"):
        jettag.read_jets({"p4": rows, "mask": ~mask})
    assert_same_jets(jettag.read_jets({"p4": rows, "mask": ~mask}, columns={"mask": "mask == 0"}), jets)


def test_read_jets_unrelated_mask_or_count_is_not_applied():
    jets = load_sample_jets()
    rows = jets.padded()
    for extra_columns in ({"mask": rows[..., 0] == 0}, {"mask": jets.labels}, {"n_tracks": jets.counts // 2}):
        assert_same_jets(jettag.read_jets({"p4": rows} | extra_columns), jets)
    with pytest.raises(JettagError, match=r"'count': 'npart'.*'count': False"):
        jettag.read_jets({"p4": rows, "npart": jets.counts - 3})


@pytest.mark.parametrize("clip", [False, True])
def test_read_jets_none_entries_are_padding(tmp_path, clip):
    columns = {
        name: ak.pad_none(values, 150 if clip else 50, clip=clip)
        for name, values in to_list_columns(load_sample_jets()).items()
    }
    for source in (columns, samples.write_parquet(tmp_path / "a.parquet", columns)):
        assert_same_jets(jettag.read_jets(source), load_sample_jets())
    records = ak.zip(to_list_columns(load_sample_jets(), ""))
    hard = jettag.read_jets(records[records.energy > 5])
    assert_same_jets(jettag.read_jets(ak.mask(records, records.energy > 5)), hard)


def test_read_jets_records_with_puppi_weights_are_scaled():
    jets = load_sample_jets()
    values = to_polar(jets, 2) | {"puppiWeight": np.full(len(jets.p4), 0.5)}
    assert_same_jets(jettag.read_jets(ak.zip(to_list_columns(jets, "", **values))), jets)


def test_read_jets_mismatch_with_stored_totals_raises():
    jets = load_sample_jets()
    pt = jets.kinematics()["jet_pt"]
    for factor in (0.7, 1.5, 1000):
        assert_same_jets(jettag.read_jets(to_list_columns(jets) | {"jet_pt": factor * pt}), jets)
    with pytest.raises(JettagError, match=r"add up to 0\.2 times `jet_pt`"):
        jettag.read_jets(to_list_columns(jets) | {"jet_pt": 5 * pt})
    with pytest.raises(JettagError, match="more constituents than `jet_nparticles`"):
        jettag.read_jets(to_list_columns(jets) | {"jet_nparticles": jets.counts // 3})


def make_unusual_jets(kind):
    rng = np.random.default_rng(0)
    jets = load_sample_jets(60)
    axis = {name: jets.kinematics()[f"jet_{name}"][:, None] for name in ("eta", "phi")}

    def make_disc(slots, radius, pt):
        offsets = radius * np.sqrt(rng.random((60, slots))) * np.exp(2j * np.pi * rng.random((60, slots)))
        return to_massless_p4(
            rng.exponential(pt, (60, slots)), axis["eta"] + offsets.real, axis["phi"] + offsets.imag
        )

    def rotate(rows, rotation):
        return np.concatenate(
            [rows[..., :1], np.einsum("jab,jsb->jsa", rotation.as_matrix(), rows[..., 1:])], -1
        )

    along_beam = Rotation.concatenate(
        [Rotation.align_vectors([0, 0, 1], total[1:])[0] for total in jets.totals]
    )
    factories = {
        "one particle": lambda: jets.padded()[:, :1],
        "R = 1.5": lambda: make_disc(4, 1.4, 100),
        "pile-up": lambda: concatenate_constituents(jets, make_disc(600, 1.5, 1)),
        "along the beam": lambda: rotate(jets.padded(), along_beam),
        "lepton collider": lambda: rotate(
            to_massless_p4(rng.exponential(3, (60, 15)), *rng.normal(0, 0.4, (2, 60, 15))),
            Rotation.random(60, rng),
        ),
    }
    return factories[kind]()


@pytest.mark.parametrize("kind", ["one particle", "R = 1.5", "pile-up", "along the beam", "lepton collider"])
def test_read_jets_unusual_jets_are_accepted(kind):
    rows = make_unusual_jets(kind)
    assert jettag.read_jets(rows).usable.sum() == 60
    assert all(jettag.read_jets(rows[[index]]).usable.all() for index in range(10))


def test_read_jets_rest_frame_jets_object_is_unchanged():
    p = np.random.default_rng(0).normal(size=(200, 3))
    jets = Jets(np.c_[np.linalg.norm(p, axis=1), p], compute_offsets(np.full(10, 20)))
    np.testing.assert_array_equal(jettag.read_jets(jets, chunk_size=3).p4, jets.p4)
    assert try_read_in_memory(jets, ReadOptions()) is jets
    assert try_read_in_memory(jets.padded(), ReadOptions()) is None


def test_try_read_in_memory_padded_array_matches_read_jets():
    jets = load_sample_jets()
    options = ReadOptions(pt_range=(550, 650))
    np.testing.assert_array_equal(
        try_read_in_memory(jets.padded(), options).p4, jettag.read_jets(jets.padded()).p4
    )
    filled = np.where(jets.padded() == 0, -999.0, jets.padded())
    for invalid in (filled, 1000 * jets.padded(), jets.padded()[..., ::-1]):
        assert try_read_in_memory(invalid, options) is None
    assert try_read_in_memory(jets, replace(options, features=["part_pt"])) is None


def test_try_read_in_memory_single_jet_is_accepted_only_if_valid():
    options = ReadOptions(pt_range=(550, 650))
    jet = load_sample_jets(1).padded(200)
    columns = dict(zip(("pz", "py", "px", "E"), jet.transpose(2, 0, 1)[::-1], strict=True))
    np.testing.assert_array_equal(try_read_in_memory(jet, options).p4, load_sample_jets(1).p4)
    for data in (jet, [jet[0]], {"p4": jet}, columns, ak.zip(to_list_columns(load_sample_jets(1), ""))):
        np.testing.assert_array_equal(jettag.read_jets(data).p4, load_sample_jets(1).p4)
    with_nan = np.where(np.arange(200)[:, None] == 3, np.nan, jet)
    for invalid in (
        0 * jet,
        1000 * jet,
        -jet,
        jet[..., ::-1],
        with_nan,
        concatenate_constituents(jet, jet * [1, -1, -1, -1] / 2),
    ):
        assert try_read_in_memory(invalid, options) is None


def test_read_jets_directory_skips_empty_and_score_files(tmp_path):
    samples.write_tree(tmp_path / "a.root", samples.build_weaver_columns(load_sample_jets()))
    samples.write_tree(tmp_path / "b.root", {"run": np.zeros(0, "u4")}, "Events")
    samples.write_parquet(tmp_path / "scores.parquet", {"score": np.ones(3)})
    assert_same_jets(jettag.read_jets([tmp_path, f"{tmp_path}/a.root:tree"]), load_sample_jets())
    with pytest.raises(JettagError, match="holds no events"):
        jettag.read_jets(tmp_path / "b.root")


def test_inspect_ambiguous_input_advises_command_line_options(tmp_path, run_command):
    jets = load_sample_jets()
    path = samples.write_h5(tmp_path / "a.h5", p4=jets.padded(), npart=jets.counts - 3)
    _, output = run_command("inspect", path)
    assert "--columns count=npart, --columns count=false" in output
    events = concatenate_constituents(jets, mirror_jets(jets))
    _, output = run_command("inspect", samples.write_h5(tmp_path / "events.h5", p4=events))
    assert "--cluster antikt:0.8" in output
