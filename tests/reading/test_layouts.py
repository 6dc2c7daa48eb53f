import pickle
import subprocess
import sys

import h5py
import numpy as np
import pytest
import uproot

import jettag
from tests.reading import samples
from tests.reading.samples import LAYOUT_WRITERS, assert_same_jets, load_sample_jets, write_layout


@pytest.mark.parametrize("name", LAYOUT_WRITERS)
def test_read_jets_any_layout_and_chunk_size_round_trips(tmp_path, name):
    jets = load_sample_jets()
    path = write_layout(tmp_path, name, jets)
    for chunk_size in (7, 1000):
        classes = ["gluon", "quark"] if "energyflow" in name else ["qcd", "top"]
        actual = jettag.read_jets(path, classes=classes, chunk_size=chunk_size)
        assert_same_jets(actual, jets)
        if "pfnano" not in name:
            np.testing.assert_array_equal(actual.labels, jets.labels)


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("name", LAYOUT_WRITERS)
def test_read_jets_zero_or_one_jet_round_trips(tmp_path, name, count):
    path = write_layout(tmp_path, name, load_sample_jets(max(count, name == "table.h5")))
    if name == "table.h5":  # pandas writes no table for an empty frame
        with h5py.File(path, "a") as file:
            file["table/table"].resize((count,))
    assert_same_jets(jettag.read_jets(path), load_sample_jets(count))


@pytest.mark.parametrize("name", ["weaver.parquet", "jetclass.root", "energyflow.npz", "pfnano.root"])
def test_read_jets_pid_in_any_layout_is_resolved(tmp_path, name):
    actual = jettag.read_jets(write_layout(tmp_path, name, load_sample_jets()), features=["pid"])
    np.testing.assert_array_equal(actual.features["pid"], load_sample_jets().features["pid"])


@pytest.mark.parametrize("name", ["table.h5", "fixed.h5", "top.csv", "lorentznet.h5", "weaver.parquet"])
def test_read_jets_float32_cartesian_momenta_are_exact(tmp_path, name):
    actual = jettag.read_jets(write_layout(tmp_path, name, load_sample_jets()))
    np.testing.assert_array_equal(actual.p4.astype(np.float32), load_sample_jets().p4)


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.rename(columns=str.lower),
        lambda frame: frame[sorted(frame.columns)],
        lambda frame: frame.astype({"PX_1": float}),
        lambda frame: frame.assign(sample_name="ttbar"),
    ],
    ids=["lower case", "sorted columns", "mixed types", "a text column"],
)
@pytest.mark.parametrize("form", ["table", "fixed"])
def test_read_jets_modified_data_frame_round_trips(tmp_path, change, form):
    change(samples.build_top_tagging_frame(load_sample_jets(), 100)).to_hdf(
        tmp_path / "a.h5", key="df", format=form
    )
    assert_same_jets(jettag.read_jets(tmp_path / "a.h5"), load_sample_jets())


@pytest.mark.parametrize(
    "style", [{"sep": ";", "decimal": ","}, {"encoding": "utf-8-sig", "lineterminator": "\r\n"}]
)
def test_read_jets_spreadsheet_csv_round_trips(tmp_path, style):
    samples.build_top_tagging_frame(load_sample_jets()).to_csv(tmp_path / "a.csv", index=False, **style)
    assert_same_jets(jettag.read_jets(tmp_path / "a.csv"), load_sample_jets())


def test_read_jets_csv_with_title_and_whitespace_round_trips(tmp_path):
    text = samples.build_top_tagging_frame(load_sample_jets()).to_csv().replace(",", ", ")
    (tmp_path / "a.csv").write_text(f"Jets, first try\n\n{text}  \n")
    assert_same_jets(jettag.read_jets(tmp_path / "a.csv"), load_sample_jets())


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_read_jets_pickled_column_names_are_not_executed(tmp_path):
    path = samples.write_top_table(tmp_path / "a.h5", load_sample_jets())
    with h5py.File(path, "a") as file:
        file["table/table"].attrs["values_block_1_kind"] = np.bytes_(
            pickle.dumps(CreatesFileWhenUnpickled(tmp_path / "ran"), 0)
        )
    assert_same_jets(jettag.read_jets(path), load_sample_jets())
    assert not (tmp_path / "ran").exists()


def test_read_jets_parquet_or_hdf5_imports_no_other_reader(tmp_path):
    path = write_layout(tmp_path, "lorentznet.h5", load_sample_jets())
    code = (
        "import sys, jettag; jettag.read_jets(['demo:val', sys.argv[1]]);"
        "print({'awkward', 'uproot', 'hdf5plugin', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).strip() == "set()"


def test_read_jets_real_pfnano_matches_raw_pt(reference):
    jets = jettag.read_jets(
        reference / "cms_pfnano.root", keep=["FatJet_pt", "FatJet_rawFactor"], chunk_size=40
    )
    raw = jets.columns["FatJet_pt"] * (1 - jets.columns["FatJet_rawFactor"])
    assert len(jets) == 24
    np.testing.assert_allclose(jets.kinematics()["jet_pt"], raw, rtol=0.003)


def test_read_jets_several_tables_requires_table_name(tmp_path):
    with uproot.recreate(tmp_path / "two.root") as file:
        file.mktree("first", samples.build_weaver_columns(load_sample_jets(3)))
        file.mktree("directory/second", samples.build_weaver_columns(load_sample_jets(5)))
    with pytest.raises(jettag.JettagError, match="holds jets in first, directory/second"):
        jettag.read_jets(tmp_path / "two.root")
    with pytest.raises(jettag.JettagError, match="no tree, group or split `third`"):
        jettag.read_jets(f"{tmp_path}/two.root:third")
    assert len(jettag.read_jets(f"{tmp_path}/two.root:directory/second")) == 5
    samples.write_lgatr(tmp_path / "all.npz", load_sample_jets())
    with pytest.raises(jettag.JettagError, match="holds jets in train, test"):
        jettag.read_jets(tmp_path / "all.npz")


def test_read_jets_glob_or_directory_uses_natural_order(tmp_path):
    directory = tmp_path / "year=2018 [v2]"
    directory.mkdir()
    for number in (10, 2):
        samples.write_weaver(directory / f"a:{number}.parquet", load_sample_jets(number))
    expected = jettag.Jets.concatenate([load_sample_jets(2), load_sample_jets(10)])
    assert_same_jets(jettag.read_jets(directory), expected)
    assert_same_jets(jettag.read_jets(f"{tmp_path}/**/*.parquet"), expected)
    assert_same_jets(jettag.read_jets(directory / "a:2.parquet"), load_sample_jets(2))
