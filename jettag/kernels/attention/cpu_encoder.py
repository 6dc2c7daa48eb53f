"""The encoder of `InvariantTransformer` in Numba, on groups of jets that fit the cache.

    h = mlp(features)
    for each block:  h += from_heads(attend(to_heads(norm(h))));  h += mlp(norm(h))
    states = norm(h);  pooled = Σ pool_weights·states over each jet

A row of `layers` holds the offset of a linear layer's weights, and its inputs and outputs. These and every
`width` count SIMD vectors. A layer's bias follows its weights. `activations` saves the input of each layer
for the backward pass. `group` is (row_count, weights, buffers, bfloat16), and d_weights in the backward pass.
"""

# mypy: allow-untyped-defs

import numpy as np

from jettag.kernels.attention.cpu_attention import attend_jet, attend_jet_backward
from jettag.kernels.attention.reference import LAYER_NORM_EPSILON
from jettag.kernels.simd.matmul import matmul, pack_bfloat16_columns, pack_bfloat16_rows
from jettag.kernels.simd.rows import (
    LANES,
    jit_function,
    jit_inline,
    jit_kernel,
    reduce_sum,
    slice_rows,
    where_positive,
    zeros_like,
)
from jettag.kernels.simd.vectors import as_vectors, transpose

GROUP_SIZE = 128  # a group ends with the jet that brings it to this many particles
ZEROS, BFLOAT16_A, BFLOAT16_B, STATES, UPDATE, D_HIDDEN, BUFFER_COUNT = range(7)  # rows of `buffers`
RELU, LINEAR = np.float32(0), np.float32(-np.inf)  # the `minimum` of a layer's output


@jit_kernel
def pack_weights(out, weights, layers, transposed: bool, bfloat16: bool) -> None:
    """Copy `weights` to `out` as right operands of `matmul`. The forward pass needs them `transposed`."""
    for layer in layers:
        target, source = slice_rows(as_vectors(out), layer[0]), slice_rows(as_vectors(weights), layer[0])
        size = layer[1] * layer[2] * LANES
        for k in range(size if transposed else 0, size + layer[2]):
            target[k] = source[k]
        if transposed:
            transpose(target, source, layer[2], layer[1])
        if bfloat16:
            height, width = (layer[1], layer[2]) if transposed else (layer[2], layer[1])
            pack_bfloat16_rows(target, target, height * LANES, width)


@jit_inline
def _multiply(out, bias, x, matrix, inputs: int, outputs: int, minimum, group) -> None:
    """out = max(minimum, x·matrix + bias)"""
    row_count, _, buffers, bfloat16 = group[:4]
    depth = inputs * LANES
    if bfloat16:
        pack_bfloat16_columns(as_vectors(buffers[BFLOAT16_A]), x, row_count * inputs)
        x = as_vectors(buffers[BFLOAT16_A])
        depth = depth // 2
    matmul(out, bias, np.intp(0), x, depth, np.intp(1), matrix, row_count, depth, outputs, minimum, bfloat16)


@jit_function
def _linear(out, x, layer, minimum, group) -> None:
    """out = max(minimum, x·Wᵀ + b)"""
    matrix = slice_rows(group[1], layer[0])
    inputs, outputs = layer[1], layer[2]
    _multiply(out, slice_rows(matrix, inputs * outputs * LANES), x, matrix, inputs, outputs, minimum, group)


@jit_function
def _linear_backward(d_x, d_y, x, layer, group) -> None:
    """d_x = d_y·W, d_b += Σ d_y over rows, and d_W += d_yᵀ·x."""
    row_count, weights, buffers, bfloat16, d_weights = group
    inputs, outputs = layer[1], layer[2]
    d_matrix = slice_rows(d_weights, layer[0])
    matrix = slice_rows(weights, layer[0])
    _multiply(d_x, as_vectors(buffers[ZEROS]), d_y, matrix, outputs, inputs, LINEAR, group)
    d_bias = slice_rows(d_matrix, inputs * outputs * LANES)
    for k in range(outputs):
        column_sum = d_bias[k]
        for row in range(row_count):
            column_sum += d_y[row * outputs + k]
        d_bias[k] = column_sum
    if bfloat16:
        pack_bfloat16_rows(as_vectors(buffers[BFLOAT16_A]), d_y, row_count, outputs)
        pack_bfloat16_rows(as_vectors(buffers[BFLOAT16_B]), x, row_count, inputs)
        d_y, x = as_vectors(buffers[BFLOAT16_A]), as_vectors(buffers[BFLOAT16_B])
        row_count = (row_count + 1) // 2
    height = outputs * LANES
    matmul(
        d_matrix, d_matrix, inputs, d_y, np.intp(1), height, x, height, row_count, inputs, LINEAR, bfloat16
    )


@jit_function
def _add_layer_norm(out, inverse_std, h, update, width: int) -> None:
    """h += update, and then out = (h − mean)·inverse_std in each row."""
    inverse_width = np.float32(1 / (width * LANES))
    for row in range(len(inverse_std)):
        sums = zeros_like(out)
        for k in range(row * width, (row + 1) * width):
            h[k] = value = h[k] + update[k]
            sums += value
        mean = reduce_sum(sums) * inverse_width
        squares = zeros_like(out)
        for k in range(row * width, (row + 1) * width):
            squares += (h[k] - mean) * (h[k] - mean)
        variance = reduce_sum(squares) * inverse_width
        inverse_std[row] = scale = np.float32(1) / np.sqrt(variance + np.float32(LAYER_NORM_EPSILON))
        for k in range(row * width, (row + 1) * width):
            out[k] = (h[k] - mean) * scale


@jit_function
def _layer_norm_backward(d_h, d_y, y, inverse_std, width: int) -> None:
    """d_h += (d_y − mean(d_y) − y·mean(d_y·y))·inverse_std in each row."""
    inverse_width = np.float32(1 / (width * LANES))
    for row in range(len(inverse_std)):
        sums, products = zeros_like(y), zeros_like(y)
        for k in range(row * width, (row + 1) * width):
            sums += d_y[k]
            products += d_y[k] * y[k]
        mean, projection = reduce_sum(sums) * inverse_width, reduce_sum(products) * inverse_width
        for k in range(row * width, (row + 1) * width):
            d_h[k] += (d_y[k] - mean - y[k] * projection) * inverse_std[row]


@jit_function
def _mlp_backward(d_x, d_y, hidden, x, layers, group) -> None:
    d_hidden = as_vectors(group[2][D_HIDDEN])
    _linear_backward(d_hidden, d_y, hidden, layers[1], group)
    for k in range(group[0] * layers[1, 1]):
        d_hidden[k] = where_positive(hidden[k], d_hidden[k])
    _linear_backward(d_x, d_hidden, x, layers[0], group)


@jit_inline
def _clear(matrix, vector_count: int) -> None:
    for k in range(vector_count):
        matrix[k] = zeros_like(matrix)


@jit_inline
def _slice_activations(activations, block: int, row_count: int, layers):
    """Return a block's buffers: attention input, qkv, attended values, MLP input and MLP hidden layer."""
    width, qkv_width, attended_width = layers[2, 1], layers[2, 2], layers[3, 1]
    block_width = 4 * width + qkv_width + attended_width
    attention_input = slice_rows(activations, row_count * (width + block * block_width))
    qkv = slice_rows(attention_input, row_count * width)
    attended = slice_rows(attention_input, row_count * (width + qkv_width))
    mlp_input = slice_rows(attention_input, row_count * (width + qkv_width + attended_width))
    return attention_input, qkv, attended, mlp_input, slice_rows(mlp_input, row_count * width)


@jit_inline
def _find_group_end(ptr, first: int, limit: int) -> int:
    end = first + 1
    while end < limit and ptr[end] - ptr[first] < GROUP_SIZE:
        end += 1
    return end


@jit_kernel
def encode(
    jet_range, ptr, scratch, buffers, layers, weights, bfloat16: bool,
    features, coordinates, pool_weights, activations, inverse_std, logsumexp, states, pooled, needs_grad,
) -> None:  # fmt: skip
    """Compute `states` and `pooled` for the jets in `jet_range`."""
    width = layers[2, 1]
    next_jet = jet_range[0]
    h, update = as_vectors(buffers[STATES]), as_vectors(buffers[UPDATE])
    while next_jet < jet_range[1]:
        group_jets = next_jet, _find_group_end(ptr, next_jet, jet_range[1])
        first, end = ptr[next_jet], ptr[group_jets[1]]
        next_jet = group_jets[1]
        row_count = end - first
        saved = as_vectors(activations[first if needs_grad else 0])
        group = row_count, as_vectors(weights), buffers, bfloat16
        _clear(h, row_count * width)
        _linear(saved, as_vectors(features[first]), layers[0], RELU, group)
        _linear(update, saved, layers[1], LINEAR, group)
        for block in range(len(logsumexp)):
            block_buffers = _slice_activations(saved, block if needs_grad else 0, row_count, layers)
            attention_input, qkv, attended, mlp_input, hidden = block_buffers
            _add_layer_norm(attention_input, inverse_std[2 * block, first:end], h, update, width)
            _linear(qkv, attention_input, layers[4 * block + 2], LINEAR, group)
            for jet in range(*group_jets):
                span = ptr[jet] - first, ptr[jet + 1] - first
                attend_jet(*span, scratch, coordinates[first:], logsumexp[block, first:], qkv, attended)
            _linear(update, attended, layers[4 * block + 3], LINEAR, group)
            _add_layer_norm(mlp_input, inverse_std[2 * block + 1, first:end], h, update, width)
            _linear(hidden, mlp_input, layers[4 * block + 4], RELU, group)
            _linear(update, hidden, layers[4 * block + 5], LINEAR, group)
        _add_layer_norm(as_vectors(states[first]), inverse_std[-1, first:end], h, update, width)
        for jet in range(*group_jets):
            for pool in range(pool_weights.shape[1]):
                for k in range(width):
                    sums = zeros_like(h)
                    for row in range(ptr[jet], ptr[jet + 1]):
                        sums += as_vectors(states[row])[k] * pool_weights[row, pool]
                    as_vectors(pooled[jet])[pool * width + k] = sums


@jit_kernel
def encode_backward(
    jet_range, ptr, scratch, buffers, layers, weights, bfloat16: bool,
    features, coordinates, pool_weights, activations, inverse_std, logsumexp, states,
    d_states, d_pooled, d_features, d_weights,
) -> None:  # fmt: skip
    """Compute `d_features` and add to `d_weights`, from `d_states` and `d_pooled`."""
    width = layers[2, 1]
    next_jet = jet_range[0]
    d_h = as_vectors(buffers[STATES])
    gradient = as_vectors(buffers[UPDATE])
    d_qkv = as_vectors(buffers[D_HIDDEN])
    while next_jet < jet_range[1]:
        group_jets = next_jet, _find_group_end(ptr, next_jet, jet_range[1])
        first, end = ptr[next_jet], ptr[group_jets[1]]
        next_jet = group_jets[1]
        row_count = end - first
        saved = as_vectors(activations[first])
        group = row_count, as_vectors(weights), buffers, bfloat16, as_vectors(d_weights)
        for jet in range(*group_jets):
            for row in range(ptr[jet], ptr[jet + 1]):
                for k in range(width):
                    sums = as_vectors(d_states[row])[k]
                    for pool in range(pool_weights.shape[1]):
                        sums += as_vectors(d_pooled[jet])[pool * width + k] * pool_weights[row, pool]
                    gradient[(row - first) * width + k] = sums
        _clear(d_h, row_count * width)
        _layer_norm_backward(d_h, gradient, as_vectors(states[first]), inverse_std[-1, first:end], width)
        for block in range(len(logsumexp) - 1, -1, -1):
            block_buffers = _slice_activations(saved, block, row_count, layers)
            attention_input, qkv, attended, mlp_input, hidden = block_buffers
            _mlp_backward(gradient, d_h, hidden, mlp_input, layers[4 * block + 4 :], group)
            _layer_norm_backward(d_h, gradient, mlp_input, inverse_std[2 * block + 1, first:end], width)
            _linear_backward(gradient, d_h, attended, layers[4 * block + 3], group)
            for jet in range(*group_jets):
                span, tensors = (ptr[jet] - first, ptr[jet + 1] - first), (qkv, attended, gradient, d_qkv)
                attend_jet_backward(*span, scratch, coordinates[first:], logsumexp[block, first:], tensors)
            _linear_backward(gradient, d_qkv, attention_input, layers[4 * block + 2], group)
            _layer_norm_backward(d_h, gradient, attention_input, inverse_std[2 * block, first:end], width)
        _mlp_backward(as_vectors(d_features[first]), d_h, saved, as_vectors(features[first]), layers, group)
