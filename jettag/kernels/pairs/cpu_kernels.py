"""Numba kernels for the messages of `reference`, whose symbols they use.

Each handles the jets in `jet_range`, one receiver i and up to CHUNK_SIZE senders `first + t` at a time, so
that the tiles stay in cache. `weights` are packed, padded to whole vectors, and followed by the transposes of
both matrices. `saturation` is 1 / coefficient_limit, and `clip` is component_limit.
"""

# mypy: allow-untyped-defs

import numpy as np

from jettag.kernels.pairs.packing import (
    COEFFICIENT,
    GATE,
    GATE_BIAS,
    MATRICES,
    MESSAGE_BIAS,
    SHIFT_BIAS,
    W0,
    W1,
)
from jettag.kernels.simd.rows import (
    as_channel_rows,
    as_four_vectors,
    jit_inline,
    jit_kernel,
    maximum,
    minimum,
    reduce_sum,
    slice_rows,
    where_positive,
    zeros_like,
)
from jettag.kernels.simd.sparse import add_outer_products, sparse_matmul

CHUNK_SIZE = 64
TILE_COUNT = 4  # (CHUNK_SIZE, width) buffers per thread

# Offsets into `scalars`, a thread's buffer of per-pair values.
F0, F1, SLOPE0, SLOPE1, GATES, COEFFICIENTS, PAIR_SCALAR_COUNT = (k * CHUNK_SIZE for k in range(7))

f32 = np.float32


@jit_inline
def _psi(z):
    """Compute ψ(z) to float32 accuracy. A call to the C library's log would not be vectorised."""
    magnitude = abs(z)
    bits = f32(magnitude + f32(1)).view(np.int32)
    exponent = np.int32(np.int32(bits - np.int32(0x3F3504F3)) >> 23)  # the mantissa lies in [√½, √2)
    r = magnitude if exponent == 0 else np.int32(bits - np.int32(exponent << 23)).view(f32) - f32(1)
    s = r / (r + f32(2))  # ln(1 + r) = 2·artanh(s), where 1 + r is the mantissa
    q = s * s
    log = s * (f32(2) + q * (f32(2 / 3) + q * (f32(2 / 5) + q * (f32(2 / 7) + q * f32(2 / 9)))))
    log += f32(exponent) * f32(np.log(2)) + (magnitude - magnitude)  # the last term propagates NaN and inf
    return -log if z < 0 else log


@jit_inline
def _sigmoid(z):
    """Compute 1 / (1 + exp(−z)), with exp(−z) = 2ⁿ·exp(r) and a Taylor series in r."""
    z = f32(40) if z > 40 else f32(-40) if z < -40 else z
    power = np.floor(f32(0.5) - z * f32(1 / np.log(2)))
    r = -z - power * f32(np.log(2))
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    exp = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * tail)))
    return f32(1) / (f32(1) + exp * np.int32(np.int32(np.int32(power) + 127) << 23).view(f32))


@jit_inline
def _fill_invariants(scalars, x, i: int, first: int, count: int, metric, use_difference: bool) -> None:
    """Store fᵢⱼ in F0 and F1, and ψ' in SLOPE0 and SLOPE1, for `count` senders from `first` on."""
    x_i = x[i]
    lowered = metric * x_i
    self_product = reduce_sum(lowered * x_i)
    for t in range(2 * CHUNK_SIZE):  # stale values past `count` would decay to slow subnormal numbers
        scalars[F0 + t] = 0
    for t in range(count):
        x_j = x[first + t]
        difference = x_i - x_j
        scalars[F0 + t] = reduce_sum(metric * difference * difference) if use_difference else self_product
        scalars[F1 + t] = reduce_sum(lowered * x_j)
    for t in range(2 * CHUNK_SIZE):
        z = scalars[F0 + t]
        scalars[F0 + t] = _psi(z)
        scalars[SLOPE0 + t] = f32(1) / (f32(1) + abs(z))


@jit_inline
def _invariants_backward(d_x, x, i: int, j: int, d0, d1, metric, use_difference: bool):
    """Add the sender's gradient to `d_x` and return the receiver's, from the gradients d0, d1 before ψ."""
    lowered_i, lowered_j = metric * x[i], metric * x[j]
    if use_difference:
        d_difference = (lowered_i - lowered_j) * (2 * d0)
        d_x[j] += lowered_i * d1 - d_difference
        return lowered_j * d1 + d_difference
    d_x[j] += lowered_i * d1
    return lowered_j * d1 + lowered_i * (2 * d0)


@jit_inline
def _compute_tile(tiles, scalars, a_i, b, self_index: int, count: int, weights, layout):
    """Fill `tiles`, GATES and the unbounded COEFFICIENTS for a receiver. Return Σⱼ mᵢⱼ.

    `self_index` is the receiver's own index among the senders. e and u are stored before their ReLU.
    """
    hidden, e, m, u = tiles
    width, has_shift = layout
    w0, w1 = weights[W0], weights[W1]
    for t in range(count):
        hidden[t] = maximum(a_i + b[t] + w0 * scalars[F0 + t] + w1 * scalars[F1 + t], 0)
    sparse_matmul(e, hidden, slice_rows(weights, MATRICES + 2 * width), weights[MESSAGE_BIAS], count)
    gate = weights[GATE]
    gate_bias = reduce_sum(weights[GATE_BIAS])
    for t in range(count):
        scalars[GATES + t] = reduce_sum(maximum(e[t], 0) * gate)
    for t in range(CHUNK_SIZE):
        scalars[GATES + t] = _sigmoid(scalars[GATES + t] + gate_bias)
    if 0 <= self_index < count:
        scalars[GATES + self_index] = 0
    message_sum = zeros_like(m)
    for t in range(count):
        row = maximum(e[t], 0) * scalars[GATES + t]
        m[t] = row
        message_sum += row
    if has_shift:
        sparse_matmul(u, m, slice_rows(weights, MATRICES + 3 * width), weights[SHIFT_BIAS], count)
        coefficient = weights[COEFFICIENT]
        for t in range(count):
            scalars[COEFFICIENTS + t] = reduce_sum(maximum(u[t], 0) * coefficient)
    return message_sum


@jit_kernel
def sum_messages(
    jet_range, ptr, scalars, metric_array, use_difference: bool, inputs, outputs, scratch, options
) -> None:
    """message_sumsᵢ += Σⱼ mᵢⱼ and shiftsᵢ += Σⱼ Δxᵢⱼ, over the other nodes j of the jet of i."""
    row_shape, layout, saturation, clip = options
    _, has_shift = layout
    a, b = as_channel_rows(inputs[0], row_shape), as_channel_rows(inputs[1], row_shape)
    x = as_four_vectors(inputs[2])
    weights = as_channel_rows(inputs[3], row_shape)
    metric = as_four_vectors(metric_array)[0]
    message_sums = as_channel_rows(outputs[0], row_shape)
    shifts = as_four_vectors(outputs[1])
    even = as_channel_rows(scratch, row_shape)
    odd = slice_rows(even, CHUNK_SIZE)
    for jet in range(*jet_range):
        for first in range(ptr[jet], ptr[jet + 1], CHUNK_SIZE):
            count = min(CHUNK_SIZE, ptr[jet + 1] - first)
            for i in range(ptr[jet], ptr[jet + 1]):
                _fill_invariants(scalars, x, i, first, count, metric, use_difference)
                tiles = even, odd, even, odd  # a tile is no longer read once the next is filled
                b_j = slice_rows(b, first)
                message_sums[i] += _compute_tile(tiles, scalars, a[i], b_j, i - first, count, weights, layout)
                if has_shift:
                    shift_sum = zeros_like(x)
                    x_i = x[i]
                    for t in range(count):
                        c = scalars[COEFFICIENTS + t]
                        shift = (x_i - x[first + t]) * (c / (f32(1) + abs(c) * saturation))
                        shift_sum += minimum(maximum(shift, -clip), clip)
                    shifts[i] += shift_sum


@jit_kernel
def sum_messages_backward(
    jet_range, ptr, scalars, metric_array, use_difference: bool, inputs, outputs, d_packed, scratch, options
) -> None:
    """Add the gradients of Σᵢⱼ (d_messagesᵢ·mᵢⱼ + d_shiftsᵢ·Δxᵢⱼ) to d_a, d_b, d_x and `d_packed`."""
    row_shape, layout, saturation, clip = options
    width, has_shift = layout
    a, b = as_channel_rows(inputs[0], row_shape), as_channel_rows(inputs[1], row_shape)
    x = as_four_vectors(inputs[2])
    weights = as_channel_rows(inputs[3], row_shape)
    metric = as_four_vectors(metric_array)[0]
    d_messages = as_channel_rows(inputs[4], row_shape)
    d_shifts = as_four_vectors(inputs[5])
    d_a, d_b = as_channel_rows(outputs[0], row_shape), as_channel_rows(outputs[1], row_shape)
    d_x = as_four_vectors(outputs[2])
    d_weights, hidden = as_channel_rows(d_packed, row_shape), as_channel_rows(scratch, row_shape)
    e = slice_rows(hidden, CHUNK_SIZE)
    m = slice_rows(hidden, 2 * CHUNK_SIZE)
    u = slice_rows(hidden, 3 * CHUNK_SIZE)
    zero = zeros_like(a)
    for jet in range(*jet_range):
        for first in range(ptr[jet], ptr[jet + 1], CHUNK_SIZE):
            count = min(CHUNK_SIZE, ptr[jet + 1] - first)
            for i in range(ptr[jet], ptr[jet + 1]):
                _fill_invariants(scalars, x, i, first, count, metric, use_difference)
                b_j = slice_rows(b, first)
                _compute_tile((hidden, e, m, u), scalars, a[i], b_j, i - first, count, weights, layout)
                d_x_i = zeros_like(x)
                # Backpropagate through φx, the gate and φe. Gradients overwrite the tiles.
                if has_shift:
                    coefficient = weights[COEFFICIENT]
                    d_coefficient = d_bias = zero
                    for t in range(count):
                        c = scalars[COEFFICIENTS + t]
                        difference = x[i] - x[first + t]
                        damping = f32(1) / (f32(1) + abs(c) * saturation)
                        shift = difference * (c * damping)
                        d_shift = where_positive(clip * clip - shift * shift, d_shifts[i])
                        d_x_i += d_shift * (c * damping)
                        d_x[first + t] -= d_shift * (c * damping)
                        d_c = f32(reduce_sum(d_shift * difference)) * damping * damping
                        d_coefficient += maximum(u[t], 0) * d_c
                        u[t] = where_positive(u[t], coefficient * d_c)
                        d_bias += u[t]
                    d_weights[COEFFICIENT] += d_coefficient
                    d_weights[SHIFT_BIAS] += d_bias
                    add_outer_products(slice_rows(d_weights, MATRICES + width), u, m, count)
                    sparse_matmul(m, u, slice_rows(weights, MATRICES + width), d_messages[i], count)

                gate = weights[GATE]
                d_gate = d_bias = zero
                d_gate_bias = f32(0)
                for t in range(count):
                    d_m = m[t] if has_shift else d_messages[i]
                    rectified = maximum(e[t], 0)
                    gate_value = scalars[GATES + t]
                    d_logit = reduce_sum(d_m * rectified) * gate_value * (f32(1) - gate_value)
                    d_gate += rectified * d_logit
                    d_gate_bias += d_logit
                    e[t] = where_positive(rectified, d_m * gate_value + gate * d_logit)
                    d_bias += e[t]
                d_weights[GATE] += d_gate
                d_weights[GATE_BIAS] += d_gate_bias
                d_weights[MESSAGE_BIAS] += d_bias
                add_outer_products(slice_rows(d_weights, MATRICES), e, hidden, count)
                sparse_matmul(m, e, slice_rows(weights, MATRICES), zero, count)

                w0, w1 = weights[W0], weights[W1]
                d_w0 = d_w1 = d_a_i = zero
                for t in range(count):
                    d_z = where_positive(hidden[t], m[t])
                    d_a_i += d_z
                    d_b[first + t] += d_z
                    d_w0 += d_z * scalars[F0 + t]
                    d_w1 += d_z * scalars[F1 + t]
                    d0 = reduce_sum(d_z * w0) * scalars[SLOPE0 + t]
                    d1 = reduce_sum(d_z * w1) * scalars[SLOPE1 + t]
                    d_x_i += _invariants_backward(d_x, x, i, first + t, d0, d1, metric, use_difference)
                d_weights[W0] += d_w0
                d_weights[W1] += d_w1
                d_a[i] += d_a_i
                d_x[i] += d_x_i


@jit_kernel
def sum_invariants(jet_range, ptr, scalars, metric_array, use_difference: bool, x_array, sums) -> None:
    """sumsᵢ += Σⱼ (f⁰ᵢⱼ, f¹ᵢⱼ, f⁰ⱼᵢ, f⁰ᵢⱼ², f⁰ᵢⱼf¹ᵢⱼ, f¹ᵢⱼ²)."""
    x = as_four_vectors(x_array)
    metric = as_four_vectors(metric_array)[0]
    for jet in range(*jet_range):
        for first in range(ptr[jet], ptr[jet + 1], CHUNK_SIZE):
            count = min(CHUNK_SIZE, ptr[jet + 1] - first)
            for i in range(ptr[jet], ptr[jet + 1]):
                _fill_invariants(scalars, x, i, first, count, metric, use_difference)
                s0 = s1 = s00 = s01 = s11 = 0.0
                for t in range(count):
                    if first + t != i:
                        f0, f1 = np.float64(scalars[F0 + t]), np.float64(scalars[F1 + t])
                        s0, s1, s00, s01, s11 = s0 + f0, s1 + f1, s00 + f0 * f0, s01 + f0 * f1, s11 + f1 * f1
                        sums[first + t, 2] += f0
                for column, value in ((0, s0), (1, s1), (3, s00), (4, s01), (5, s11)):
                    sums[i, column] += value


@jit_kernel
def sum_invariants_backward(
    jet_range, ptr, scalars, metric_array, use_difference: bool, x_array, d_sums, d_x_array
) -> None:
    """d_xᵢ += ∂/∂xᵢ Σₖ d_sumsₖ·sumsₖ."""
    x = as_four_vectors(x_array)
    d_x = as_four_vectors(d_x_array)
    metric = as_four_vectors(metric_array)[0]
    for jet in range(*jet_range):
        for first in range(ptr[jet], ptr[jet + 1], CHUNK_SIZE):
            count = min(CHUNK_SIZE, ptr[jet + 1] - first)
            for i in range(ptr[jet], ptr[jet + 1]):
                _fill_invariants(scalars, x, i, first, count, metric, use_difference)
                d_x_i = zeros_like(x)
                g0, g1, g00, g01, g11 = d_sums[i, 0], d_sums[i, 1], d_sums[i, 3], d_sums[i, 4], d_sums[i, 5]
                for t in range(count):
                    if first + t != i:
                        f0, f1 = scalars[F0 + t], scalars[F1 + t]
                        d0 = (g0 + d_sums[first + t, 2] + 2 * g00 * f0 + g01 * f1) * scalars[SLOPE0 + t]
                        d1 = (g1 + g01 * f0 + 2 * g11 * f1) * scalars[SLOPE1 + t]
                        d_x_i += _invariants_backward(d_x, x, i, first + t, d0, d1, metric, use_difference)
                d_x[i] += d_x_i
