"""Reading in worker processes, against reading in this process."""

import os
import signal
from concurrent.futures import CancelledError
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import jettag
from jettag import JettagError
from jettag.data.preprocessing import Preprocessing
from jettag.datasets import cache
from jettag.io.sources import find_sources
from jettag.reading import parallel
from jettag.reading.column_mapping import ColumnMapping
from jettag.reading.options import ReadOptions
from jettag.reading.reader import JetFile, open_files
from jettag.runtime.distributed import DistributedContext
from jettag.runtime.process_pool import ProcessPool
from jettag.runtime.subprocesses import SubprocessError
from tests.reading import samples
from tests.tagging.untrained import build_untrained_tagger

JETS = samples.load_sample_jets(60)
OPTIONS = ReadOptions(chunk_size=4, keep=["jet_event"], selection=Preprocessing(cuts=["part_pt > 1"]))


@pytest.fixture(scope="module")
def pool():
    with ProcessPool(2) as pool:
        yield pool


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(parallel, "MIN_PART_SIZE", 10)
    monkeypatch.setattr(samples, "BASKET_ROWS", 7)


@pytest.fixture
def two_workers(monkeypatch, pool):
    """Make jobs of any size use `pool`."""
    monkeypatch.setattr(parallel, "MIN_PARALLEL_BYTES", 0)
    monkeypatch.setattr(parallel, "MIN_CPU_SCORING_THREADS", 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2, raising=False)
    for module in parallel, cache:
        monkeypatch.setattr(module, "ProcessPool", lambda _: nullcontext(pool))


def list_arrays(chunk):
    jets = chunk.jets
    return [jets.p4, jets.offsets, jets.labels, dict(jets.columns), chunk.passes_cuts, chunk.jets_per_event]


@pytest.mark.parametrize(
    "name", ["jetclass.root", "pfnano.root", "weaver.parquet", "atlas.h5", "energyflow.npz"]
)
def test_iter_chunks_in_workers_matches_serial_read(pool, tmp_path, monkeypatch, name):
    (file,) = open_files(samples.write_layout(tmp_path, name, JETS), OPTIONS)
    expected = list(map(list_arrays, file.iter_chunks()))
    assert (len(parallel.list_parts(file)) > 2) == (name != "energyflow.npz")  # that format cannot seek
    monkeypatch.setattr(JetFile, "iter_chunks", None)  # only the workers can read
    actual = [list_arrays(chunk) for _, chunk in parallel.ParallelReader(pool).iter_chunks([file])]
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("jets", "options", "message"),
    [
        (replace(JETS, labels=np.where(np.arange(60) == 57, 7, JETS.labels)), {}, "jet 57 has the label 7"),
        (JETS, {"columns": ColumnMapping(units="MeV"), "pt_range": (500, 700)}, "GeV"),
    ],
    ids=["last part", "validation sample beyond the first part"],
)
def test_iter_chunks_with_invalid_part_raises_serial_error(pool, tmp_path, jets, options, message):
    options = replace(OPTIONS, labelled=True, classes=["qcd", "top"], **options)
    (file,) = open_files(samples.write_weaver(tmp_path / "jets.parquet", jets), options)
    with pytest.raises(JettagError, match=message) as expected:
        list(file.iter_chunks())
    with pytest.raises(JettagError) as actual:
        list(parallel.ParallelReader(pool).iter_chunks([file]))
    assert str(actual.value) == str(expected.value)


def test_iter_chunks_without_working_interpreter_reads_in_process(tmp_path, monkeypatch):
    files = open_files(samples.write_weaver(tmp_path / "jets.parquet", JETS), OPTIONS)
    monkeypatch.setattr("sys.executable", "false")
    with ProcessPool(2) as pool:
        chunks = [chunk.jets for _, chunk in parallel.ParallelReader(pool).iter_chunks(files)]
    samples.assert_same_jets(jettag.Jets.concatenate(chunks), JETS)


def test_process_pool_replaces_dead_worker_and_stops_on_exit():
    with ProcessPool(1) as pool:
        with pytest.raises(SubprocessError):
            pool.call(partial(os._exit, 1))
        process_id = pool.call(os.getpid)
    with pytest.raises(ProcessLookupError):
        os.kill(process_id, 0)
    with pytest.raises(CancelledError):
        pool.call(os.getpid)


def test_process_pool_exit_with_lost_signal_stops_worker_without_timeout():
    with ProcessPool(1) as pool:
        pool.call(partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM]))
        process_id = pool.call(os.getpid)
    with pytest.raises(ProcessLookupError):  # a worker that is killed after the timeout is not reaped
        os.kill(process_id, 0)


@pytest.mark.parametrize(
    ("megabytes", "worker_count", "device_type", "expected"),
    [
        (300, 16, "cuda", True),
        (200, 16, "cuda", False),
        (300, 2, "cuda", False),
        (600, 2, "cuda", True),
        (600, 4, "cpu", False),
        (600, 8, "cpu", True),
    ],
)
def test_open_parallel_reader_uses_workers_only_if_faster(
    tmp_path, megabytes, worker_count, device_type, expected
):
    path = tmp_path / "jets.root"
    path.touch()
    os.truncate(path, megabytes << 20)  # a sparse file
    with parallel.open_parallel_reader(find_sources(path), worker_count, device_type) as reader:
        assert bool(reader._pool) == expected


def test_score_of_small_file_starts_no_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(parallel, "ProcessPool", None)
    assert len(build_untrained_tagger().score(samples.write_weaver(tmp_path / "jets.parquet", JETS))) == 60


@pytest.mark.parametrize("output_name", ["scores.csv", "scores/"])
def test_predict_with_workers_writes_serial_output(request, tmp_path, monkeypatch, output_name):
    paths = [samples.write_weaver(tmp_path / f"{index}.parquet", JETS[index::2]) for index in range(2)]
    options = {"cuts": ["jet_pt > 580"], "chunk_size": 4, "format": "csv" if "/" in output_name else None}
    tagger = build_untrained_tagger()

    def predict(directory):
        jettag.predict(tagger, paths, out=f"{directory}/{output_name}", **options)
        return [path.read_bytes() for path in sorted(directory.rglob("*.csv"))]

    expected = predict(tmp_path / "serial")
    request.getfixturevalue("two_workers")
    monkeypatch.setattr(JetFile, "iter_chunks", None)
    assert predict(tmp_path / "parallel") == expected != []


def test_open_dataset_with_workers_writes_serial_shards(request, tmp_path, monkeypatch):
    paths = [samples.write_weaver(tmp_path / f"{index}.parquet", JETS[index::2]) for index in range(2)]
    files = open_files(paths, OPTIONS)
    expected = [shard.source for shard in cache.open_dataset(files, np.float32, DistributedContext()).shards]
    request.getfixturevalue("two_workers")
    monkeypatch.setattr(cache, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(JetFile, "iter_chunks", None)
    shards = cache.open_dataset(files, np.float32, DistributedContext()).shards
    assert [shard.source.read_bytes() for shard in shards] == expected
