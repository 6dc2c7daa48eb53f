"""The cache of shards, random access to it, sampling and reweighting."""

import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jettag import JettagError
from jettag.data.jets import Collection
from jettag.datasets import cache
from jettag.datasets import sampler as sampler_module
from jettag.datasets.dataset import JetDataset
from jettag.datasets.reweighting import ReweightingConfig
from jettag.datasets.sampler import BlockShuffleSampler
from jettag.datasets.shard import Shard, write_shard
from jettag.expressions.offsets import compute_offsets
from jettag.io.column_digests import ColumnDigests
from jettag.reading.cutflow import Cutflow
from jettag.reading.options import ReadOptions
from jettag.reading.reader import open_files
from jettag.runtime.distributed import DistributedContext
from tests.reading import samples
from tests.reading.samples import load_sample_jets


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JETTAG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "MAX_IN_MEMORY_BYTES", 0)
    return tmp_path / "cache"


@pytest.fixture
def shard_writes(monkeypatch):
    calls = []
    write = cache.write_shard
    monkeypatch.setattr(cache, "write_shard", lambda *arguments: (calls.append(1), write(*arguments)))
    return calls


def open_labelled_dataset(files, **options):
    return cache.open_dataset(
        open_files(files, ReadOptions(labelled=True, chunk_size=100, **options)),
        np.float32,
        DistributedContext(),
    )


def test_take_random_rows_returns_source_jets(cache_directory):
    rows = np.random.default_rng(0).permutation(500)[:60]
    actual = open_labelled_dataset("demo:val", features=["pid"]).take(rows)
    jets = load_sample_jets(500)[rows]
    np.testing.assert_array_equal(actual.padded(), jets.padded())
    np.testing.assert_array_equal(actual.features["pid"], jets.features["pid"])
    np.testing.assert_array_equal(actual.labels, jets.labels)


def test_open_dataset_read_only_home_uses_temporary_cache(tmp_path, cache_directory, monkeypatch):
    monkeypatch.delenv("JETTAG_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    np.testing.assert_array_equal(
        open_labelled_dataset("demo:val").take(np.arange(23)).padded(), load_sample_jets().padded()
    )
    assert not any(tmp_path.iterdir())


def test_open_dataset_rebuilds_cache_only_if_source_changes(tmp_path, cache_directory, shard_writes):
    path = samples.write_lorentznet(tmp_path / "a.h5", load_sample_jets())
    with ThreadPoolExecutor(3) as executor:
        (digest,) = {dataset.digest for dataset in executor.map(open_labelled_dataset, [path] * 3)}
    shard_writes.clear()
    assert open_labelled_dataset(path).digest == digest
    assert not shard_writes
    path.touch()
    assert open_labelled_dataset(path).digest == digest
    before = path.stat()
    samples.write_lorentznet(path, load_sample_jets()[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert open_labelled_dataset(path).digest != digest
    assert len(list(cache_directory.glob("*.jets"))) == 1


def test_open_dataset_corrupt_shard_is_rebuilt(cache_directory, shard_writes):
    digest = open_labelled_dataset("demo:val").digest
    (path,) = cache_directory.glob("*.jets")
    for size in (1000, 0):
        os.truncate(path, size)
        assert open_labelled_dataset("demo:val").digest == digest
    assert len(shard_writes) == 3


def test_open_dataset_failed_decoding_leaves_no_shard(tmp_path, cache_directory):
    path = samples.write_lorentznet(
        tmp_path / "a.h5", replace(load_sample_jets(200), labels=np.r_[np.zeros(199), 0.5])
    )
    with pytest.raises(JettagError, match=r"jet 199 has the label 0\.5"):
        open_labelled_dataset(path)
    assert not list(cache_directory.glob("*.jets"))


def test_open_dataset_unwritable_cache_names_variable(cache_directory):
    cache_directory.write_text("a file")
    with pytest.raises(JettagError, match="Set JETTAG_CACHE"):
        open_labelled_dataset("demo:val")


def test_sampler_single_class_files_give_mixed_reproducible_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(sampler_module, "WINDOW_SIZE", 1000)
    monkeypatch.setattr(sampler_module, "BLOCK_SIZE", 4)
    momenta = np.tile([600.0, 600, 0, 0], (2501, 1, 1))
    jets = open_labelled_dataset(
        {name: samples.write_h5(tmp_path / f"{name}.h5", Pmu=momenta) for name in ("qcd", "top")}
    )

    def sample_rows(steps):
        sampler = BlockShuffleSampler(jets, np.arange(5002), seed=1, batch_size=100)
        return np.array([sampler.sample_batch(step).rows for step in steps])

    first, second = np.split(sample_rows(range(100)), 2)
    assert len(np.unique(first)) == len(np.unique(second)) == 5000
    assert np.abs(jets.labels[first].mean(1) - 0.5).max() < 0.2
    assert len(np.intersect1d(first[:8], second[:8])) < 250
    np.testing.assert_array_equal(sample_rows([67, 3]), [second[17], first[3]])


def test_reweighting_flat_target_gives_uniform_spectra():
    jets = open_labelled_dataset("demo:train")
    edges = [550, 580, 650], [60, 120, 160, 200]
    pt = jets.read_array("pt")
    mass = jets.read_array("mass")
    (weights,) = ReweightingConfig(pt=edges[0], mass=edges[1], limit=1000).compute_weights(
        [jets], np.arange(len(jets))
    )
    spectra = [
        np.histogram2d(pt, mass, edges, weights=weights * (jets.labels == label))[0] for label in (0, 1)
    ]
    np.testing.assert_allclose(spectra, len(jets) / 12)
    assert not weights[mass < 60].any()
    (capped,) = ReweightingConfig(pt=10, mass=50, limit=3).compute_weights([jets], np.arange(len(jets)))
    assert capped.max() < 6


def test_open_dataset_changed_source_removes_only_its_stale_shards(tmp_path, cache_directory):
    path, other = (samples.write_lorentznet(tmp_path / name, load_sample_jets()) for name in ("a.h5", "b.h5"))
    open_labelled_dataset(other)
    (unrelated,) = cache_directory.glob("*.jets")
    open_labelled_dataset(path, cuts=["jet_pt > 600"])
    open_labelled_dataset([path, other])
    assert len(list(cache_directory.glob("*.jets"))) == 3  # `other` is decoded once for both splits
    samples.write_lorentznet(path, load_sample_jets(30))
    assert len(open_labelled_dataset(path)) == 30
    assert len(list(cache_directory.glob("*.jets"))) == 2
    assert unrelated.exists()


def test_reweighting_like_first_matches_spectrum_of_first_group():
    groups = ["jet_nparticles < 45", "jet_nparticles >= 45 and jet_eta > 0"]
    edges = [560, 590, 620]
    reweighting = ReweightingConfig(
        over={"jet_pt": edges}, like="first", groups=groups, shares=[1, 3], outside="edge"
    )
    jets = open_labelled_dataset("demo:val", keep=reweighting.columns)
    (weights,) = reweighting.compute_weights([jets], np.arange(len(jets)))
    members = [jets.columns[condition] > 0 for condition in groups]
    is_high_pt = jets.read_array("pt") >= 590
    first, second = (np.bincount(is_high_pt, weights * member) for member in members)
    np.testing.assert_allclose(second, 3 * first)
    assert np.ptp(weights[members[0]]) == 0 < weights[members[0]].min()
    assert not weights[~np.any(members, axis=0)].any()


@given(st.lists(st.integers(0, 59), min_size=1))
def test_take_across_shards_returns_all_fields(rows):
    jets = load_sample_jets(60)
    counts = np.arange(60) % 3
    vertices = Collection(compute_offsets(counts), {"dxy": np.arange(60, dtype=np.float32)}, jets.p4[:60])
    jets = replace(jets, columns={"run": np.arange(60.0)}, collections={"sv": vertices})
    shards = []
    for chunks in ([jets[:7], jets[7:20]], [], [jets[20:21]], [jets[21:]]):
        write_shard(stream := io.BytesIO(), chunks, Cutflow(), ColumnDigests(), np.float32)
        shards.append(Shard(stream.getvalue()))
    actual = JetDataset(shards).take(np.array(rows))
    expected = jets[rows]
    np.testing.assert_array_equal(actual.padded(), expected.padded())
    np.testing.assert_array_equal(actual.columns["run"], rows)
    np.testing.assert_equal(vars(actual.collections["sv"]), vars(expected.collections["sv"]))


@pytest.mark.parametrize("is_cache_shared", [True, False])
def test_open_dataset_two_ranks_divide_the_decoding(
    tmp_path, cache_directory, shard_writes, monkeypatch, is_cache_shared
):
    paths = [
        samples.write_lorentznet(tmp_path / f"{index}.h5", load_sample_jets(20 + index)) for index in range(4)
    ]
    barrier = threading.Barrier(2, timeout=30)
    posted = {}
    thread_state = threading.local()
    monkeypatch.setattr(
        cache,
        "find_cache_directory",
        lambda: cache_directory / ("" if is_cache_shared else thread_state.name),
    )

    class ThreadRanks(DistributedContext):
        def all_gather(self, value):
            posted[self.rank] = value
            barrier.wait()
            values = [posted[0], posted[1]]
            barrier.wait()
            return values

    def open_on_rank(rank):
        thread_state.name = str(rank)
        return cache.open_dataset(
            open_files(paths, ReadOptions(labelled=True)), np.float32, ThreadRanks(rank=rank, world_size=2)
        )

    with ThreadPoolExecutor(2) as executor:
        assert [len(dataset) for dataset in executor.map(open_on_rank, range(2))] == [86, 86]
    assert len(shard_writes) == (4 if is_cache_shared else 8)
