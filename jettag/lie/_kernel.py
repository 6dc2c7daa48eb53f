"""The CPU kernel of `Bilinear`, which iterates over non-zero coefficients and vectorises over channels."""

import numba
import numpy as np
import torch

from jettag.runtime.jit import cached_jit

MIN_THREADED_PRODUCTS = 100_000


def sum_terms(indices: np.ndarray, values: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> None:
    """Set z[s, o, c] = Σ values[t] · x[s, i, c] · y[s, j, c], over the terms t with indices[t] = (o, i, j).

    `x`, `y` and `z` have shape (samples, coordinates, channels).
    """
    thread_count = torch.get_num_threads()
    if thread_count == 1 or len(values) * len(z) * z.shape[2] < MIN_THREADED_PRODUCTS:
        _sum_serial(indices, values, x, y, z)
        return
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    _sum_parallel(indices, values, x, y, z, thread_count)
    torch.set_num_threads(thread_count)  # torch and Numba use the same OpenMP setting


@cached_jit(fastmath={"contract"})
def _sum_serial(indices: np.ndarray, values: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> None:
    weights = values.astype(z.dtype)
    for sample in range(len(z)):
        z[sample] = 0
        for term, weight in enumerate(weights):
            total = z[sample, indices[term, 0]]
            left, right = x[sample, indices[term, 1]], y[sample, indices[term, 2]]
            for channel in range(len(total)):
                total[channel] += weight * left[channel] * right[channel]


@cached_jit(parallel=True)
def _sum_parallel(
    indices: np.ndarray, values: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray, chunk_count: int
) -> None:
    for chunk in numba.prange(chunk_count):
        start, stop = chunk * len(z) // chunk_count, (chunk + 1) * len(z) // chunk_count
        _sum_serial(indices, values, x[start:stop], y[start:stop], z[start:stop])
