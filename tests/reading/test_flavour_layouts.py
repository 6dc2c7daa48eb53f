"""JetSet and salt's training files: their classes, and their jets without tracks."""

import h5py
import numpy as np
import pytest

import jettag
from jettag.reading.options import ReadOptions
from jettag.reading.reader import open_files
from tests.reading import samples

JET_COUNT = 80
CLASSES = ("light", "c", "b", "tau")
LABELS = np.arange(JET_COUNT) % 4
TRACK_COUNTS = np.arange(JET_COUNT) % 9


def build_datasets(**label_columns):
    """Return the datasets of JetSet's HDF5 files, which store some fields in half precision."""
    rng = np.random.default_rng(0)
    valid = np.arange(40) < TRACK_COUNTS[:, None]

    def build_objects(**fields):
        padded = [np.where(valid, values, np.nan).astype(dtype) for values, dtype in fields.values()]
        return np.rec.fromarrays([*padded, valid], names=[*fields, "valid"])

    deta, dphi, d0 = ((rng.normal(0, 0.1, valid.shape), "f2") for _ in range(3))
    pt = rng.uniform(5e3, 2e4, valid.shape), "f4"
    jets = {
        "pt_btagJes": np.full(JET_COUNT, 1e5, "f4"),
        "eta": rng.uniform(-2, 2, JET_COUNT).astype("f2"),
        "phi": rng.uniform(-3, 3, JET_COUNT).astype("f2"),
        "eventNumber": np.arange(JET_COUNT) // 2 + 100,
    } | (label_columns or {"HadronConeExclTruthLabelID": np.array([0, 4, 5, 15])[LABELS]})
    return {
        "jets": np.rec.fromarrays(list(jets.values()), names=list(jets)),
        "tracks": build_objects(pt=pt, deta=deta, dphi=dphi, d0=d0, qOverP=(1 / pt[0], "f4")),
        "truth_hadrons": build_objects(pt=pt, deta=dphi, dphi=deta),
    }


def write_jetset(path, **label_columns):
    datasets = build_datasets(**label_columns)
    if path.suffix == ".h5":
        return samples.write_h5(path, **datasets, eventwise=np.zeros(JET_COUNT // 2, [("nJets", "i4")]))
    columns = {
        f"{name}_{field}": rows[field] for name, rows in datasets.items() for field in rows.dtype.names
    }
    return samples.write_tree(
        path,
        {
            name: np.ascontiguousarray(values, "f4" if values.dtype == "f2" else None)
            for name, values in columns.items()
        },
    )


@pytest.mark.parametrize("name", ["a.h5", "a.root"])
def test_read_jets_jetset_needs_no_mapping(tmp_path, name):
    path = write_jetset(tmp_path / name)
    assert open_files(path, ReadOptions())[0].classes == CLASSES
    jets = jettag.read_jets(path, features=["d0"], keep=["jet_event"])
    tracks = build_datasets()["tracks"]
    np.testing.assert_array_equal(jets.counts, TRACK_COUNTS)
    np.testing.assert_array_equal(jets.labels, LABELS)
    np.testing.assert_array_equal(jets.columns["jet_event"], np.arange(JET_COUNT) // 2 + 100)
    np.testing.assert_array_equal(jets.features["d0"], tracks.d0[tracks.valid])
    np.testing.assert_allclose(samples.to_polar(jets, 1000)["pt"], tracks.pt[tracks.valid], rtol=1e-6)
    assert jets.usable.all() and jets[:5].usable.all() and jettag.read_jets(jets, chunk_size=9).usable.all()
    np.testing.assert_array_equal(
        jettag.read_jets(path, columns={"allow_empty": False}).usable, TRACK_COUNTS > 0
    )


@pytest.mark.parametrize("column", ["flavour_label", "class_label"])
def test_read_jets_salt_class_attribute_gives_standard_classes(tmp_path, column):
    path = write_jetset(tmp_path / "a.h5", **{column: np.array([2, 1, 0, 3])[LABELS]})
    with h5py.File(path, "a") as file:
        file["jets"].attrs[column] = ["bjets", "cjets", "ujets", "taujets"]
    assert open_files(path, ReadOptions())[0].classes == CLASSES
    for classes in ((), ("ujets", "cjets", "bjets", "taujets")):
        np.testing.assert_array_equal(jettag.read_jets(path, classes=classes).labels, LABELS)


def test_read_jets_ftag_top_has_three_truth_labels(tmp_path):
    path = write_jetset(tmp_path / "a.h5", R10TruthLabel_R22v1=np.array([10, 1, 6, 7])[LABELS])
    np.testing.assert_array_equal(jettag.read_jets(path, classes=["qcd", "top"]).labels, LABELS > 0)
    restricted = jettag.read_jets(path, columns={"all_top_labels": False})
    np.testing.assert_array_equal(restricted.labels, np.array([0, 1, -1, -1])[LABELS])
    contained = jettag.read_jets(path, columns={"label_values": [10, [1, 6]]})
    np.testing.assert_array_equal(contained.labels, np.array([0, 1, 1, -1])[LABELS])


def test_train_jets_without_tracks_are_trained_on_and_scored(tmp_path):
    path = str(write_jetset(tmp_path / "a.h5"))
    overrides = {"data.train": path, "train.batch_size": 8, "preprocessing.features": {"d0": None}}
    jettag.train("top-reln-plus-tiny", samples.TINY_OVERRIDES | overrides, out=tmp_path / "run")
    tagger = jettag.load(tmp_path / "run")
    assert tuple(tagger.card.classes) == CLASSES
    logits = tagger.logits(path)
    assert np.isfinite(logits).all()
    np.testing.assert_allclose(
        tagger.logits(jettag.read_jets(path, features=["d0"])[:1]), logits[:1], atol=1e-5
    )
