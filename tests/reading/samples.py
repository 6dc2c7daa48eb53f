"""The same jets in every layout, each written with its publisher's library, and a small trained model."""

from dataclasses import replace
from functools import cache

import awkward as ak
import h5py
import numpy as np
import pandas as pd
import uproot

import jettag
from jettag.data.classes import JETCLASS_CLASSES

PION_MASS = 0.13957
BASKET_ROWS = 2000  # ROOT files are written and read basket by basket
TINY_OVERRIDES = {"model.width": 16, "model.blocks": 2, "train.max_seconds": None, "train.epochs": 1}


@cache
def load_bundled_jets():
    return jettag.read_jets("demo:val", features=["pid", "charge"])


def load_sample_jets(count=23):
    return load_bundled_jets()[:count]


_run_directories = {}


def get_trained_model(tmp_path_factory):
    """Return the directory of a run that is trained once per process."""
    if not _run_directories:
        _run_directories["run"] = tmp_path_factory.mktemp("trained") / "run"
        jettag.train(
            "demo",
            TINY_OVERRIDES | {"data.test": None, "train.learning_rate": 0.01},
            out=_run_directories["run"],
        )
    return _run_directories["run"]


def to_jagged(jets, values):
    return ak.unflatten(np.ascontiguousarray(values), jets.counts)


def to_padded(jets, values, slots=200, fill=0):
    array = np.full((len(jets), slots), fill, values.dtype)
    array[np.arange(slots) < jets.counts[:, None]] = values
    return array


def to_cartesian(jets):
    return dict(zip(("energy", "px", "py", "pz"), jets.p4.T, strict=True))


def to_polar(jets, unit=1):
    energy, px, py, pz = jets.p4.astype(float).T
    pt = np.hypot(px, py)
    values = {"pt": pt * unit, "eta": np.arcsinh(pz / pt), "phi": np.arctan2(py, px), "E": energy * unit}
    return {name: column.astype(np.float32) for name, column in values.items()}


def assign_pion_masses(jets):
    p4 = jets.p4.copy()
    p4[:, 0] = np.sqrt((p4[:, 1:].astype(float) ** 2).sum(1) + PION_MASS**2)
    return replace(jets, p4=p4)


def build_top_tagging_frame(jets, slots=200):
    names = [f"{component}_{slot}" for slot in range(slots) for component in ("E", "PX", "PY", "PZ")]
    momenta = pd.DataFrame(jets.padded(slots).reshape(len(jets), 4 * slots), columns=names)
    truth = dict.fromkeys(("truthE", "truthPX", "truthPY", "truthPZ"), np.float32(0))
    return momenta.assign(**truth, ttv=0, is_signal_new=jets.labels)


def build_weaver_columns(jets):
    particles = to_cartesian(jets) | dict(jets.features)
    return {f"part_{name}": to_jagged(jets, values) for name, values in particles.items()} | {
        "label": jets.labels
    }


def write_h5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
    return path


def write_tree(path, columns, name="tree"):
    with uproot.recreate(path) as file:
        file.mktree("meta", {"version": np.arange(2)})
        tree = file.mktree(name, {key: ak.Array(values).type.content for key, values in columns.items()})
        for start in range(0, len(next(iter(columns.values()))), BASKET_ROWS):
            tree.extend({key: values[start : start + BASKET_ROWS] for key, values in columns.items()})
    return path


def write_rntuple(path, columns, name="tree"):
    with uproot.recreate(path) as file:
        rows = ak.Array(columns)
        ntuple = file.mkrntuple(name, ak.to_packed(rows[:BASKET_ROWS]))
        for start in range(BASKET_ROWS, len(rows), BASKET_ROWS):
            ntuple.extend(ak.to_packed(rows[start : start + BASKET_ROWS]))
    return path


def write_parquet(path, columns):
    ak.to_parquet(ak.Array(columns), path, row_group_size=max(10, len(ak.Array(columns)) // 4))
    return path


def write_top_table(path, jets):
    build_top_tagging_frame(jets).to_hdf(path, key="table", format="table", complib="blosc", complevel=9)
    return path


def write_top_fixed(path, jets):
    build_top_tagging_frame(jets, 150).astype(float).to_hdf(path, key="my/subset")
    return path


def write_top_csv(path, jets):
    build_top_tagging_frame(jets).to_csv(path)
    return path


def write_lorentznet(path, jets):
    return write_h5(path, Pmu=jets.padded(200), Nobj=jets.counts, is_signal=jets.labels)


def write_pelican(path, jets, per_particle_label=True):
    beams = np.tile(np.float32([[1, 0, 0, 1], [1, 0, 0, -1]]), (len(jets), 1, 1))
    particle_types = np.c_[to_padded(jets, np.ones(len(jets.p4), int)), -np.ones((len(jets), 2), int)]
    optional = {"label": particle_types} if per_particle_label else {}
    momenta = np.concatenate([jets.padded(200), beams], 1)
    return write_h5(path, Pmu=momenta, Nobj=jets.counts + 2, is_signal=jets.labels, **optional)


def write_lgatr(path, jets):
    splits = {"train": load_sample_jets(3), "test": jets}
    arrays = {f"kinematics_{split}": subset.padded(200) for split, subset in splits.items()}
    np.savez_compressed(
        path, **arrays, **{f"labels_{split}": subset.labels for split, subset in splits.items()}
    )
    return f"{path}:test"


def write_weaver(path, jets):
    return write_parquet(path, build_weaver_columns(jets))


def build_jetclass_columns(jets, names=("QCD", "Tbqq")):
    """Label `i` becomes the class `names[i]`."""
    columns = build_weaver_columns(jets)
    labels = np.array(names)[columns.pop("label")]
    dtypes = (np.float32, *[bool] * 5, *[np.int32] * 4)
    columns |= {
        f"label_{name}": (labels == name).astype(dtype)
        for name, dtype in zip(JETCLASS_CLASSES, dtypes, strict=True)
    }
    noise = np.random.default_rng(0).normal(size=len(jets.p4)).astype(np.float32)
    for name in ("d0val", "d0err", "dzval", "dzerr"):
        columns[f"part_{name}"] = to_jagged(jets, noise)
    for name, pid in {
        "ChargedHadron": 211,
        "NeutralHadron": 130,
        "Photon": 22,
        "Electron": 11,
        "Muon": 13,
    }.items():
        columns[f"part_is{name}"] = to_jagged(jets, (abs(jets.features["pid"]) == pid).astype(np.float32))
    return columns


def write_energyflow(path, jets):
    values = to_polar(jets)
    components = values["pt"], values["eta"], values["phi"] + 2 * np.pi, jets.features["pid"]
    np.savez(
        path,
        X=np.stack([to_padded(jets, column.astype(float), 140) for column in components], -1),
        y=jets.labels * 1.0,
    )
    return path


def write_atlas(path, jets, weights=None):
    fills = {"pt": 0, "eta": np.nan, "phi": -999, "E": np.nan}
    arrays = {
        f"fjet_clus_{name}": to_padded(jets, values, fill=fills[name])
        for name, values in to_polar(jets, 1000).items()
    }
    weights = np.ones(len(jets)) if weights is None else weights
    return write_h5(path, **arrays, labels=jets.labels, training_weights=weights)


def make_event_sizes(count):
    """Events with 0, 1 and 2 jets in turn, and an empty one at the end."""
    sizes = []
    while sum(sizes) < count:
        sizes.append(min(len(sizes) % 3, count - sum(sizes)))
    return np.array([*sizes, 0])


def build_pfnano_columns(jets):
    """Candidates are in reverse order, with the pion mass, and at twice the momentum with a weight of ½."""
    jets_per_event = make_event_sizes(len(jets))
    event_index = np.repeat(np.repeat(np.arange(len(jets_per_event)), jets_per_event), jets.counts)
    sizes = np.bincount(event_index, minlength=len(jets_per_event))

    def group_by_event(values):
        return ak.unflatten(values, sizes)

    values = to_polar(jets, 2)
    values |= {
        "mass": np.full_like(values.pop("E"), 2 * PION_MASS),
        "puppiWeight": np.full(len(event_index), 0.5),
    }
    values |= {"pdgId": jets.features["pid"]}
    columns = {
        f"PFCands_{name}": ak.to_packed(group_by_event(column)[:, ::-1]) for name, column in values.items()
    }
    jet_index = np.repeat(np.concatenate([np.arange(size) for size in jets_per_event]), jets.counts)
    return columns | {
        "FatJetPFCands_jetIdx": group_by_event(jet_index.astype(np.int32)),
        "FatJetPFCands_pFCandsIdx": ak.to_packed(ak.local_index(group_by_event(jet_index))[:, ::-1]),
        "FatJet_pt": ak.unflatten(jets.kinematics()["jet_pt"], jets_per_event),
        "event": np.arange(len(jets_per_event), dtype=np.uint64) + 2**60,
    }


LAYOUT_WRITERS = {
    "table.h5": write_top_table,
    "fixed.h5": write_top_fixed,
    "top.csv": write_top_csv,
    "lorentznet.h5": write_lorentznet,
    "pelican.h5": write_pelican,
    "pelican_subset.h5": lambda path, jets: write_pelican(path, jets, per_particle_label=False),
    "lgatr.npz": write_lgatr,
    "weaver.parquet": write_weaver,
    "pions.parquet": lambda path, jets: write_weaver(path, assign_pion_masses(jets)),
    "upper.parquet": lambda path, jets: write_parquet(
        path, {name.upper(): column for name, column in build_weaver_columns(jets).items()}
    ),
    "jetclass.root": lambda path, jets: write_tree(path, build_jetclass_columns(jets)),
    "jetclass_rntuple.root": lambda path, jets: write_rntuple(path, build_jetclass_columns(jets)),
    "jetclass.parquet": lambda path, jets: write_parquet(path, build_jetclass_columns(jets)),
    "energyflow.npz": write_energyflow,
    "atlas.h5": write_atlas,
    "pfnano.root": lambda path, jets: write_tree(path, build_pfnano_columns(jets), "Events"),
    "pfnano_rntuple.root": lambda path, jets: write_rntuple(path, build_pfnano_columns(jets), "Events"),
}


def write_layout(directory, name, jets):
    return LAYOUT_WRITERS[name](directory / name, jets)


def assert_same_jets(actual, expected):
    np.testing.assert_array_equal(actual.counts, expected.counts)
    np.testing.assert_allclose(actual.p4[:, 1:], expected.p4[:, 1:], rtol=1e-5, atol=3e-4)
