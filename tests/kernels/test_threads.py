import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jettag
from jettag.kernels.simd.threads import map_on_threads, partition_jets


@pytest.fixture
def two_threads():
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_thread_count)


def test_partition_jets_any_sizes_covers_each_jet_once(two_threads):
    @given(st.lists(st.integers(0, 300), max_size=9))
    def check_partition(sizes):
        jet_ranges = partition_jets(np.cumsum([0, *sizes]))
        assert [jet for jet_range in jet_ranges for jet in range(*jet_range)] == list(range(len(sizes)))

    check_partition()


def test_map_on_threads_worker_error_is_reraised(two_threads):
    with pytest.raises(ZeroDivisionError):
        map_on_threads(lambda jet_range: 1 / (jet_range[0] - 1), [(0, 1), (1, 2)])


def test_score_in_forked_process_or_thread_matches_parent(two_threads):
    tagger = jettag.load("top-reln-plus", device="cpu")
    jets = jettag.read_jets("demo:test")[:300]
    expected = tagger.score(jets)
    torch.ones(1 << 20).exp()  # starts OpenMP's threads, however scoring shares its work
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    worker = context.Process(
        target=lambda: results.put((tagger.score(jets), torch.ones(1 << 20).sum().item()))
    )
    worker.start()
    try:
        actual, _ = results.get(timeout=120)
    finally:
        worker.kill()
    with ThreadPoolExecutor(3) as pool:
        for scores in (actual, *pool.map(tagger.score, [jets] * 3)):
            np.testing.assert_allclose(scores, expected, atol=1e-6)
