"""CPU implementations of the operators in `fused`: they pad channels to SIMD vectors for `cpu_kernels`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jettag.kernels.pairs import cpu_kernels as kernels
from jettag.kernels.pairs.packing import MATRICES, has_shift_weights
from jettag.kernels.pairs.reference import Geometry
from jettag.kernels.simd.rows import LANES
from jettag.kernels.simd.threads import as_arrays, map_on_threads, partition_jets


def sum_invariants(x: Tensor, ptr: Tensor, jet_index: Tensor, geometry: list[float]) -> Tensor:
    sums = x.new_zeros(len(x), 6)
    _launch(kernels.sum_invariants, ptr, geometry, as_arrays(x, sums))
    return sums


def sum_invariants_backward(
    d_sums: Tensor, x: Tensor, ptr: Tensor, jet_index: Tensor, geometry: list[float]
) -> Tensor:
    d_x = torch.zeros_like(x)
    _launch(kernels.sum_invariants_backward, ptr, geometry, as_arrays(x, d_sums, d_x))
    return d_x


def sum_messages(
    a: Tensor, b: Tensor, x: Tensor, weights: Tensor,
    ptr: Tensor, jet_index: Tensor, geometry: list[float], bfloat16: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    width = a.shape[1]
    a, b = _pad_channels(a), _pad_channels(b)
    messages, shifts = torch.zeros_like(a), torch.zeros_like(x)

    def run_kernel(*args: Any) -> None:
        kernels.sum_messages(*args, *_create_workspace(weights, geometry))

    inputs = as_arrays(a, b, x, _pad_weights(weights))
    _launch(run_kernel, ptr, geometry, (inputs, as_arrays(messages, shifts)))
    return messages[:, :width].contiguous(), shifts


def sum_messages_backward(
    d_messages: Tensor, d_shifts: Tensor, a: Tensor, b: Tensor, x: Tensor, weights: Tensor,
    ptr: Tensor, jet_index: Tensor, geometry: list[float], bfloat16: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    width = a.shape[1]
    a, b = _pad_channels(a), _pad_channels(b)
    padded_width = a.shape[1]
    d_a, d_b, d_x = map(torch.zeros_like, (a, b, x))

    def run_kernel(*args: Any) -> Tensor:
        d_weights = a.new_zeros(MATRICES + 2 * padded_width, padded_width)
        kernels.sum_messages_backward(*args, d_weights.numpy(), *_create_workspace(weights, geometry))
        return d_weights

    inputs = as_arrays(a, b, x, _pad_weights(weights), _pad_channels(d_messages), d_shifts)
    first, *rest = _launch(run_kernel, ptr, geometry, (inputs, as_arrays(d_a, d_b, d_x)))
    d_vectors, *d_matrices = sum(rest, first)[:, :width].split([MATRICES, padded_width, padded_width])
    d_weights = torch.cat([d_vectors, *(matrix[:width] for matrix in d_matrices)])[: len(weights)]
    return d_a[:, :width].contiguous(), d_b[:, :width].contiguous(), d_x, d_weights


def _launch(kernel: Callable, ptr: Tensor, geometry: list[float], operands: Sequence[Any]) -> list[Any]:
    """Call `kernel` on each thread's range of jets, and return the result of each call."""
    offsets = ptr.numpy()
    metric, use_difference, *_ = Geometry.from_list(geometry)
    args = np.array([metric]), use_difference, *operands
    return map_on_threads(
        lambda jet_range: kernel(jet_range, offsets, _allocate_zeros(kernels.PAIR_SCALAR_COUNT), *args),
        partition_jets(offsets),
    )


def _create_workspace(weights: Tensor, geometry: list[float]) -> tuple[Any, ...]:
    """Return one thread's arguments `scratch` and `options` for the message kernels."""
    *_, coefficient_limit, component_limit = geometry
    vector_count = -(-weights.shape[1] // LANES)
    layout = vector_count * LANES, int(has_shift_weights(weights))
    options = (0,) * vector_count, layout, np.float32(1 / coefficient_limit), component_limit
    return _allocate_zeros(kernels.TILE_COUNT * kernels.CHUNK_SIZE, vector_count * LANES), options


def _allocate_zeros(*shape: int) -> np.ndarray:
    return torch.zeros(shape, dtype=torch.float32).numpy()  # torch aligns it to a cache line


def _pad_channels(values: Tensor) -> Tensor:
    padding = -values.shape[1] % LANES
    return F.pad(values, (0, padding)) if padding else values


def _pad_weights(weights: Tensor) -> Tensor:
    """Pad packed `weights` to whole vectors and to two matrices, and append the transposes of both."""
    width = weights.shape[1]
    padding = -width % LANES
    matrices = weights[MATRICES:].view(-1, width, width)
    matrices = F.pad(matrices, (0, padding, 0, padding, 0, 2 - len(matrices)))
    return torch.cat([_pad_channels(weights[:MATRICES]), *matrices, *matrices.mT])
