"""CUDA implementations of the operators in `fused`: they allocate buffers and launch the Triton kernels.

Rows from `ptr[-1]` on are padding. No function synchronises with the host, and no kernel uses atomics.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from jettag.kernels.attention import fused, gpu_attention, gpu_encoder
from jettag.kernels.attention.gpu_observables import observables_kernel
from jettag.kernels.attention.observables import POOL_COUNT
from jettag.kernels.layout import HEAD_DIM, PackedLayout

WARP_SIZE = 32
ATTENTION_WARP_COUNT = 4
TILE_SIZE = 64  # of the results of matrix products
LINEAR_OPTIONS = {"BLOCK_M": TILE_SIZE, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3}
GRADIENT_OPTIONS = {
    "BLOCK_M": TILE_SIZE,
    "BLOCK_N": TILE_SIZE,
    "BLOCK_K": 64,
    "num_warps": 4,
    "num_stages": 3,
}
PARTIAL_SUM_COUNT = 128  # of each weight's gradient, if the width fits one tile
POOL_BLOCK_M = 32


def attend(qkv: Tensor, coordinates: Tensor, ptr: Tensor, jet_index: Tensor) -> tuple[Tensor, Tensor]:
    outputs = fused.allocate_attention_outputs(qkv)
    _launch_attention(gpu_attention.attend_kernel, ptr, jet_index, coordinates, qkv, *outputs)
    return outputs


def attend_backward(
    d_attended: Tensor, attended: Tensor, logsumexp: Tensor,
    qkv: Tensor, coordinates: Tensor, ptr: Tensor, jet_index: Tensor,
) -> Tensor:  # fmt: skip
    d_qkv = torch.empty_like(qkv)
    inputs = ptr, jet_index, coordinates, qkv
    shared = logsumexp, d_attended, torch.empty_like(logsumexp), d_qkv
    _launch_attention(gpu_attention.query_backward_kernel, *inputs, attended, *shared)
    _launch_attention(gpu_attention.key_backward_kernel, *inputs, *shared)
    return d_qkv


def _launch_attention(
    kernel: Any, ptr: Tensor, jet_index: Tensor, coordinates: Tensor, qkv: Tensor, *rest: Tensor
) -> None:
    head_count = qkv.shape[1] // (4 * HEAD_DIM)
    block = ATTENTION_WARP_COUNT * WARP_SIZE
    indexing = ptr, jet_index, len(qkv), len(ptr) - 1
    grid = (triton.cdiv(len(qkv) * head_count, block),)
    kernel[grid](*indexing, coordinates, qkv, *rest, head_count, block, num_warps=ATTENTION_WARP_COUNT)


def compute_observables(p4: Tensor, ptr: Tensor, irc_safe: bool) -> tuple[Tensor, ...]:
    outputs = tuple(tensor.zero_() for tensor in fused.allocate_observables(p4, ptr, irc_safe))
    observables_kernel[(len(ptr) - 1,)](ptr, p4, *outputs, irc_safe, 2 * WARP_SIZE, num_warps=2)
    return outputs


def encode(
    features: Tensor, weights: Tensor, coordinates: Tensor, pool_weights: Tensor, ptr: Tensor,
    width: int, block_count: int, head_count: int, bfloat16: bool, needs_grad: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    sizes = width, block_count, head_count
    outputs = fused.allocate_encoder_outputs(features, ptr, *sizes, bfloat16, needs_grad)
    states, pooled, activations, inverse_std, logsumexp = outputs
    states.zero_()
    if not needs_grad:  # all blocks reuse one buffer
        activations = features.new_empty(len(features), fused.count_activations(width, 1, head_count))
    hidden, blocks, streams = _split_activations(activations, states, inverse_std, *sizes)
    jet_index = PackedLayout(ptr, len(features)).jet_index
    layers = _LinearLayers(weights, ptr, bfloat16)
    layers.apply(features, hidden, relu=True)
    layers.apply(hidden, *streams[0])
    for index, (qkv, attended, hidden) in enumerate(blocks):
        first, second, result = streams[2 * index : 2 * index + 3]
        layers.apply(first.normalised, qkv)
        _launch_attention(
            gpu_attention.attend_kernel, ptr, jet_index, coordinates, qkv, attended, logsumexp[index]
        )
        layers.apply(attended, *second, residual=first)
        layers.apply(second.normalised, hidden, relu=True)
        layers.apply(hidden, *result, residual=second)
    tile = POOL_BLOCK_M, triton.next_power_of_2(width)
    gpu_encoder.pool_kernel[len(pooled), POOL_COUNT](ptr, states, pool_weights, pooled, width, *tile)
    return outputs


def encode_backward(
    d_states: Tensor, d_pooled: Tensor,
    states: Tensor, pooled: Tensor, activations: Tensor, inverse_std: Tensor, logsumexp: Tensor,
    features: Tensor, weights: Tensor, coordinates: Tensor, pool_weights: Tensor, ptr: Tensor,
    width: int, block_count: int, head_count: int, bfloat16: bool, needs_grad: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    sizes = width, block_count, head_count
    embedding_hidden, blocks, streams = _split_activations(activations, states, inverse_std, *sizes)
    jet_index = PackedLayout(ptr, len(features)).jet_index
    layers = _LinearGradients(weights, ptr, bfloat16, width)
    d_stream = torch.empty_like(states)
    tile = POOL_BLOCK_M, triton.next_power_of_2(width)
    gpu_encoder.pool_backward_kernel[(len(pooled),)](
        ptr, *streams[-1], pool_weights, d_states, d_pooled, d_stream, width, *tile
    )
    for index, (qkv, attended, hidden) in reversed(list(enumerate(blocks))):
        d_hidden = layers.propagate(d_stream, torch.empty_like(hidden), hidden, relu=True)
        layers.propagate(d_hidden, d_stream, *streams[2 * index + 1])
        d_attended = layers.propagate(d_stream, torch.empty_like(attended), attended)
        d_qkv = attend_backward(d_attended, attended, logsumexp[index], qkv, coordinates, ptr, jet_index)
        layers.propagate(d_qkv, d_stream, *streams[2 * index])
    d_hidden = layers.propagate(d_stream, torch.empty_like(embedding_hidden), embedding_hidden, relu=True)
    d_features = layers.propagate(d_hidden, torch.zeros_like(features), features)
    return d_features, layers.partial_sums.sum(0)


class _Stream(NamedTuple):
    """The residual stream at one layer norm."""

    normalised: Tensor
    inverse_std: Tensor


def _split_activations(
    activations: Tensor, states: Tensor, inverse_std: Tensor, width: int, block_count: int, head_count: int
) -> tuple[Tensor, list[list[Tensor]], list[_Stream]]:
    """Return the embedding's hidden layer, each block's (qkv, attended, hidden), and all streams.

    They are contiguous parts of `activations`. If that has the size for one block, all blocks share it.
    """
    row_count = len(states)
    block_widths = [4 * HEAD_DIM * head_count, 2 * HEAD_DIM * head_count, 2 * width, width, width]
    stored_count = (activations.shape[1] - width) // sum(block_widths)
    widths = [width, *block_widths * stored_count]
    parts = activations.flatten().split([row_count * size for size in widths])
    hidden, *rest = (part.view(row_count, size) for part, size in zip(parts, widths, strict=True))
    blocks = [rest[5 * (index % stored_count) :][:5] for index in range(block_count)]
    normalised = [*(tensor for block in blocks for tensor in block[3:]), states]
    return hidden, [block[:3] for block in blocks], list(map(_Stream, normalised, inverse_std, strict=True))


class _LinearLayers:
    """Applies the linear layers in `weights`, from the first to the last."""

    def __init__(self, weights: Tensor, ptr: Tensor, bfloat16: bool) -> None:
        self.weights = weights  # of the remaining layers
        self.row_count = ptr[-1:]  # without padding
        self.bfloat16 = bfloat16

    def apply(
        self, x: Tensor, y: Tensor, inverse_std: Tensor | None = None,
        *, relu: bool = False, residual: _Stream | None = None,
    ) -> None:  # fmt: skip
        """Fill `y`. With `inverse_std`, fill both with the layer norm of the result."""
        operands = x, self.weights, y, inverse_std, *(residual or (None, None)), x.shape[1], y.shape[1]
        self._launch(gpu_encoder.linear_kernel, y, inverse_std is not None, *operands, relu)
        self.weights = self.weights[(x.shape[1] + 1) * y.shape[1] :]

    def _launch(self, kernel: Any, output: Tensor, needs_whole_rows: bool, *arguments: Any) -> None:
        row_count, column_count = output.shape
        block_n = triton.next_power_of_2(column_count) if needs_whole_rows else TILE_SIZE
        grid = (triton.cdiv(row_count, LINEAR_OPTIONS["BLOCK_M"]) * triton.cdiv(column_count, block_n),)
        kernel[grid](self.row_count, *arguments, self.bfloat16, BLOCK_N=block_n, **LINEAR_OPTIONS)


class _LinearGradients(_LinearLayers):
    """Propagates gradients through the linear layers in `weights`, from the last to the first."""

    def __init__(self, weights: Tensor, ptr: Tensor, bfloat16: bool, width: int) -> None:
        super().__init__(weights, ptr, bfloat16)
        sum_count = PARTIAL_SUM_COUNT // triton.cdiv(width, TILE_SIZE) ** 2
        self.partial_sums = weights.new_empty(sum_count, len(weights))

    def propagate(
        self, d_y: Tensor, d_x: Tensor, x: Tensor, inverse_std: Tensor | None = None, *, relu: bool = False
    ) -> Tensor:
        """Fill and return `d_x`, and fill this layer's columns of `partial_sums`."""
        input_count, output_count = sizes = x.shape[1], d_y.shape[1]
        start = len(self.weights) - (input_count + 1) * output_count
        sums = self.partial_sums[:, start:]
        grid = triton.cdiv(output_count, TILE_SIZE), triton.cdiv(input_count, TILE_SIZE), len(sums)
        gpu_encoder.weight_gradient_kernel[grid](
            self.row_count, d_y, x, sums, sums.stride(0), *sizes, self.bfloat16, **GRADIENT_OPTIONS
        )
        operands = d_y, self.weights[start:], d_x, x, inverse_std, *sizes
        self._launch(gpu_encoder.input_gradient_kernel, d_x, inverse_std is not None, *operands, relu)
        self.weights = self.weights[:start]
        return d_x
