import awkward as ak
import numpy as np
import pytest

import jettag
from jettag import JettagError
from tests.reading import samples
from tests.reading.samples import load_sample_jets, write_layout


@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.97])
@pytest.mark.parametrize("name", ["table.h5", "weaver.parquet", "jetclass.root", "energyflow.npz"])
def test_read_jets_truncated_file_raises(tmp_path, name, fraction):
    path = write_layout(tmp_path, name, load_sample_jets())
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(JettagError, match=f"{name}: is truncated"):
        jettag.read_jets(path)


def test_read_jets_truncated_csv_raises(tmp_path):
    path = write_layout(tmp_path, "top.csv", load_sample_jets())
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(JettagError, match="cut short"):
        jettag.read_jets(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<!DOCTYPE html><html>Too many requests</html>", "is a web page"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"\x89PNG", "is not an HDF5, Parquet, ROOT, npz or CSV file"),
    ],
)
def test_read_jets_non_hdf5_content_names_the_format(tmp_path, content, message):
    (tmp_path / "train.h5").write_bytes(content)
    with pytest.raises(JettagError, match=f"train.h5: .*{message}"):
        jettag.read_jets(tmp_path / "train.h5")


@pytest.mark.parametrize("count", [1, 23])
def test_read_jets_energy_last_raises(count):
    with pytest.raises(JettagError, match=r"E is far below \|p\|.*wrong order"):
        jettag.read_jets(load_sample_jets(count).padded()[..., [1, 2, 3, 0]])


@pytest.mark.parametrize("order", [("pt", "eta", "phi", "m"), ("E", "pt", "eta", "phi")])
def test_read_jets_polar_array_raises(order):
    jets = load_sample_jets(100)
    values = samples.to_polar(jets) | {"E": jets.p4[:, 0], "m": np.zeros(len(jets.p4), np.float32)}
    with pytest.raises(JettagError, match="wrong order"):
        jettag.read_jets(np.stack([samples.to_padded(jets, values[name]) for name in order], -1))


def test_read_jets_single_massive_jet_in_last_chunk_is_accepted():
    momenta = load_sample_jets(41).padded()
    momenta[40] = 0
    momenta[40, 0] = [1, 0.3, 0, 0]  # a slow proton
    assert jettag.read_jets(momenta, chunk_size=40).usable.all()


def test_read_jets_too_many_constituents_raises():
    momenta = np.zeros((3, 2001, 4))
    momenta[:, :2000] = [1, 1, 0, 0]
    assert jettag.read_jets(momenta).counts.tolist() == [2000] * 3
    momenta[2, 2000] = [1, 1, 0, 0]
    with pytest.raises(JettagError, match="jet 2 has 2,001 constituents, and the limit is 2,000"):
        jettag.read_jets(momenta, chunk_size=2)


def test_padded_too_few_slots_raises():
    with pytest.raises(JettagError, match="that many slots or more"):
        load_sample_jets().padded(10)


def test_read_jets_pickled_array_raises(tmp_path):
    np.savez(tmp_path / "a.npz", X=np.array([np.ones((2, 4)), np.ones((3, 4))], object), y=np.arange(2))
    with pytest.raises(JettagError, match="`X` is pickled"):
        jettag.read_jets(tmp_path / "a.npz")


def test_read_jets_particle_index_out_of_range_raises():
    columns = samples.build_pfnano_columns(load_sample_jets())
    columns["FatJetPFCands_pFCandsIdx"] = columns["FatJetPFCands_pFCandsIdx"] + 1
    with pytest.raises(JettagError, match="points beyond"):
        jettag.read_jets(columns)


def test_read_jets_mismatched_column_lengths_raises(tmp_path):
    path = samples.write_h5(tmp_path / "a.h5", Pmu=load_sample_jets().padded(), is_signal=np.ones(30))
    with pytest.raises(JettagError, match="same number of rows"):
        jettag.read_jets(path)
    columns = samples.build_weaver_columns(load_sample_jets())
    with pytest.raises(JettagError, match="differ in shape"):
        jettag.read_jets(columns | {"part_px": ak.to_packed(columns["part_px"][::-1])})


@pytest.mark.parametrize("name", ["missing.h5", "missing*.h5", "demo:everything"])
def test_read_jets_missing_file_raises(name):
    with pytest.raises(JettagError, match="no such file"):
        jettag.read_jets(name)
