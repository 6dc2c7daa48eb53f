"""The container `Jets`."""

import numpy as np

from jettag.data.jets import SUM_BLOCK_SIZE, Jets
from jettag.expressions.offsets import compute_offsets


def test_totals_with_empty_jets_and_blocks_match_each_jets_sum():
    rng = np.random.default_rng(0)
    counts = rng.integers(4, size=3 * SUM_BLOCK_SIZE + 5)
    counts[SUM_BLOCK_SIZE - 1 : 2 * SUM_BLOCK_SIZE] = 0
    jets = Jets(rng.random((counts.sum(), 4), np.float32), compute_offsets(counts))
    expected = [p4.sum(0, np.float64) for p4 in np.split(jets.p4, jets.offsets[1:-1])]
    np.testing.assert_array_equal(jets.totals, expected)
