"""Index arithmetic for lists of different lengths that are stored consecutively in one flat array."""

import numpy as np


def compute_offsets(counts: np.ndarray) -> np.ndarray:
    """Return the int64 boundaries (n + 1,) of lists with the lengths `counts` (n,), starting at 0."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def expand_ranges(starts: np.ndarray | int, counts: np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, start + count)` for each of the `starts` and `counts`."""
    offsets = compute_offsets(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
