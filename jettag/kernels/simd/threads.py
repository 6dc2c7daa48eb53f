"""Runs the Numba kernels on torch's OpenMP threads, each on a range of jets."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

_OPENMP_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def partition_jets(ptr: np.ndarray, node_cost: int = 0) -> list[tuple[int, int]]:
    """Return a (start, end) range of jets per thread. A jet of n nodes costs n·(n + `node_cost`).

    A static partition, unlike a work queue, sums gradients in a deterministic order.
    """
    thread_count = min(torch.get_num_threads(), len(ptr) - 1)
    if thread_count <= 1:
        return [(0, len(ptr) - 1)]
    sizes = np.diff(ptr)
    costs = sizes * (sizes + node_cost)
    midpoints = costs.cumsum() - costs / 2
    boundaries = np.searchsorted(midpoints, costs.sum() * np.arange(1, thread_count) / thread_count)
    return list(pairwise([0, *boundaries.tolist(), len(sizes)]))


def map_on_threads(function: Callable[[tuple[int, int]], Any], jet_ranges: list[tuple[int, int]]) -> list:
    """Return `function(jet_range)` for each of `jet_ranges`, computed on torch's OpenMP threads.

    A separate thread pool would compete with those threads, which spin between operators. Numba's
    `parallel=True` terminates any process that is forked after its first use.
    """
    if len(jet_ranges) == 1:
        return [function(jet_ranges[0])]
    pending = iter(list(enumerate(jet_ranges)))
    results: list[Any] = [None] * len(jet_ranges)
    errors = []

    def run_worker(_: Any) -> None:
        try:
            for index, jet_range in pending:
                results[index] = function(jet_range)
        except BaseException as error:  # ctypes would print the error and continue
            errors.append(error)

    _load_openmp().GOMP_parallel(_OPENMP_CALLBACK(run_worker), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    return results


@cache
def _load_openmp() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)  # the handle also resolves the symbols of linked libraries


def as_arrays(*tensors: Tensor) -> tuple[np.ndarray, ...]:
    """View CPU `tensors` as NumPy arrays, without copying."""
    return tuple([(tensor.detach() if tensor.requires_grad else tensor).numpy() for tensor in tensors])


def allocate_aligned(*shape: int) -> np.ndarray:
    """Allocate an uninitialised float32 array at a 64-byte boundary. NumPy, unlike torch, uses huge pages."""
    memory = np.empty(math.prod(shape) + 16, np.float32)
    return np.ndarray(shape, np.float32, memory, -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % 64)
