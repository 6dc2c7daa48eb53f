"""The attention of `reference` in Numba, with one receiver per SIMD lane.

A jet has the `size` particles `start:end`. A tile has its `count` ≤ LANES receivers from `first` on. `qkv`
and `attended` are viewed as rows of HEAD_DIM values: `stride` rows per particle in `qkv`, and half as many in
`attended`.
"""

# mypy: allow-untyped-defs

import numpy as np

from jettag.kernels.attention.reference import DISTANCE_EPSILON, MASS_THRESHOLD, RADII_SQUARED, SCORE_SCALE
from jettag.kernels.layout import HEAD_DIM
from jettag.kernels.simd.rows import (
    LANES,
    jit_function,
    jit_inline,
    jit_kernel,
    maximum,
    slice_rows,
    zeros_like,
)
from jettag.kernels.simd.vectors import (
    as_component_vectors,
    as_lane_vectors,
    as_vectors,
    broadcast_lanes,
    dot,
    exp,
    gather_lanes,
    log,
    scatter_lanes,
)

QUERY, PAIR_QUERY, KEY, VALUE = range(4)
# Rows of a thread's `scratch`. Each holds a vector per sender, and FEATURES spans HEAD_DIM rows.
TEMPORARY, BIASES, PROBS, D_SCORES, FEATURES = range(5)
SCRATCH_ROW_COUNT = FEATURES + HEAD_DIM


@jit_inline
def load_coordinates(buffer, coordinates, first: int, count: int):
    """Return the first five coordinates of the tile's receivers, each as a vector backed by `buffer`."""
    for lane in range(LANES):
        for k in range(5):
            buffer[k * LANES + lane] = coordinates[first + min(lane, count - 1), k]
    vectors = as_vectors(buffer)
    return vectors[0], vectors[1], vectors[2], vectors[3], vectors[4]


@jit_inline
def fill_pair_features(features, receiver, sender) -> None:
    """Store the HEAD_DIM vectors of `reference.compute_pair_features` in `features`."""
    t = receiver[0] - sender[0]
    x, y, z = receiver[1] - sender[1], receiver[2] - sender[2], receiver[3] - sender[3]
    distance = maximum(x * x + y * y + z * z - t * t, 0) + DISTANCE_EPSILON
    log_distance = log(distance)
    log_mt_ratio = sender[4] - receiver[4]
    log_mass = log_distance + receiver[4] + sender[4]
    features[0] = 0.5 * log_distance + 1.5
    for k in range(3):
        features[1 + k] = 2 * RADII_SQUARED[k] / (distance + RADII_SQUARED[k])
    features[4] = 4 * distance / (distance + 1)
    features[5] = 0.5 * maximum(log_mass - MASS_THRESHOLD, 0)
    features[6] = 0.5 * maximum(log_mass - maximum(log_mt_ratio, 0 - log_mt_ratio), 0)
    features[7] = 0.5 * maximum(log_mt_ratio, 0)


@jit_function
def _fill_pairs(scratch, coordinates, start: int, end: int, first: int, count: int) -> None:
    """Store fᵢⱼ in FEATURES and ln wⱼ in BIASES, for the tile's receivers i and all senders j."""
    receiver = load_coordinates(scratch[TEMPORARY], coordinates, first, count)
    features = as_vectors(scratch[FEATURES])
    for j in range(start, end):
        sender = coordinates[j, 0], coordinates[j, 1], coordinates[j, 2], coordinates[j, 3], coordinates[j, 4]
        fill_pair_features(slice_rows(features, (j - start) * HEAD_DIM), receiver, sender)
        scratch[BIASES, j - start] = coordinates[j, 5]


@jit_inline
def _fill_products(out, left, pair_left, rows, row: int, stride: int, pairs, size: int, biases):
    """out[j] = left·rows[row + j·stride] + pair_left·pairs[j] + biases[j]. Return max(0, maxⱼ out[j])."""
    max_product = zeros_like(out)
    for j in range(size):
        product = dot(left, broadcast_lanes(rows, row + j * stride)) + dot(pair_left, pairs[j])
        out[j] = product = product if biases is None else product + biases[j]
        max_product = maximum(max_product, product)
    return max_product


@jit_inline
def _sum_weighted(weights, rows, row: int, stride: int, pairs, size: int):
    """Return Σⱼ weights[j]·rows[row + j·stride] and Σⱼ weights[j]·pairs[j]."""
    row_sum, pair_sum = zeros_like(pairs), zeros_like(pairs)
    for j in range(size):
        row_sum += broadcast_lanes(rows, row + j * stride) * weights[j]
        pair_sum += pairs[j] * weights[j]
    return row_sum, pair_sum


@jit_inline
def _fill_scores(scratch, qkv, receiver_row: int, sender_row: int, stride: int, count: int, size: int):
    """Store sᵢⱼ in PROBS, and return max(0, maxⱼ sᵢⱼ)."""
    query = gather_lanes(qkv, receiver_row + QUERY, stride, count) * SCORE_SCALE
    pair_query = gather_lanes(qkv, receiver_row + PAIR_QUERY, stride, count) * SCORE_SCALE
    scores = as_vectors(scratch[PROBS])
    pairs = as_lane_vectors(scratch[FEATURES])
    key_row = sender_row + KEY
    return _fill_products(scores, query, pair_query, qkv, key_row, stride, pairs, size, scratch[BIASES])


@jit_function
def attend_jet(start: int, end: int, scratch, coordinates, logsumexp, inputs, out) -> None:
    """outᵢ = Σⱼ pᵢⱼ·(valueⱼ, fᵢⱼ) and logsumexpᵢ = ln(1 + Σⱼ exp sᵢⱼ), for one jet."""
    features = as_lane_vectors(scratch[FEATURES])
    probs = as_vectors(scratch[PROBS])
    buffer = scratch[TEMPORARY]
    qkv = as_component_vectors(inputs)
    attended = as_component_vectors(out)
    size = end - start
    stride = 4 * logsumexp.shape[1]
    for first in range(start, end, LANES):
        count = min(LANES, end - first)
        _fill_pairs(scratch, coordinates, start, end, first, count)
        for head in range(logsumexp.shape[1]):
            receiver_row, sender_row = first * stride + 4 * head, start * stride + 4 * head
            max_score = _fill_scores(scratch, qkv, receiver_row, sender_row, stride, count, size)
            denominator = exp(0 - max_score)
            for j in range(size):
                probs[j] = prob = exp(probs[j] - max_score)
                denominator += prob
            values, pair_values = _sum_weighted(probs, qkv, sender_row + VALUE, stride, features, size)
            out_row = receiver_row // 2
            scatter_lanes(attended, out_row, stride // 2, count, values * (1 / denominator))
            scatter_lanes(attended, out_row + 1, stride // 2, count, pair_values * (1 / denominator))
            as_vectors(buffer)[0] = max_score + log(denominator)
            for lane in range(count):
                logsumexp[first + lane, head] = buffer[lane]


@jit_function
def attend_jet_backward(start: int, end: int, scratch, coordinates, logsumexp, tensors) -> None:
    """d_qkvᵢ = Σⱼ (d_scoreᵢⱼ·keyⱼ, d_scoreᵢⱼ·fᵢⱼ, d_scoreⱼᵢ·queryⱼ, pⱼᵢ·d_valuesⱼ), for one jet.

    d_scoreᵢⱼ = SCORE_SCALE·pᵢⱼ·(d_attendedᵢ·(valueⱼ, fᵢⱼ) − deltaᵢ), and deltaᵢ = d_attendedᵢ·attendedᵢ.
    """
    features = as_lane_vectors(scratch[FEATURES])
    probs = as_vectors(scratch[PROBS])
    d_scores = as_vectors(scratch[D_SCORES])
    buffer = scratch[TEMPORARY]
    qkv, attended = as_component_vectors(tensors[0]), as_component_vectors(tensors[1])
    d_attended, d_qkv = as_component_vectors(tensors[2]), as_component_vectors(tensors[3])
    size = end - start
    stride = 4 * logsumexp.shape[1]
    for row in range(start * stride, end * stride):
        d_qkv[row] = zeros_like(d_qkv)
    for first in range(start, end, LANES):
        count = min(LANES, end - first)
        _fill_pairs(scratch, coordinates, start, end, first, count)
        for head in range(logsumexp.shape[1]):
            receiver_row, sender_row = first * stride + 4 * head, start * stride + 4 * head
            _fill_scores(scratch, qkv, receiver_row, sender_row, stride, count, size)
            out_row = receiver_row // 2
            d_values = gather_lanes(d_attended, out_row, stride // 2, count)
            d_pair_values = gather_lanes(d_attended, out_row + 1, stride // 2, count)
            delta = dot(d_values, gather_lanes(attended, out_row, stride // 2, count))
            delta += dot(d_pair_values, gather_lanes(attended, out_row + 1, stride // 2, count))
            key_row, value_row = sender_row + KEY, sender_row + VALUE
            _fill_products(d_scores, d_values, d_pair_values, qkv, value_row, stride, features, size, None)
            for lane in range(LANES):
                buffer[lane] = logsumexp[first + min(lane, count - 1), head]
            row_logsumexp = as_vectors(buffer)[0]
            for j in range(size):
                probs[j] = prob = exp(probs[j] - row_logsumexp)
                d_scores[j] = (d_scores[j] - delta) * prob * SCORE_SCALE
            d_query, d_pair_query = _sum_weighted(d_scores, qkv, key_row, stride, features, size)
            scatter_lanes(d_qkv, receiver_row + QUERY, stride, count, d_query)
            scatter_lanes(d_qkv, receiver_row + PAIR_QUERY, stride, count, d_pair_query)
            queries = qkv, receiver_row + QUERY, stride
            _add_over_receivers(d_qkv, key_row, stride, size, scratch[D_SCORES], *queries, count)
            d_outputs = d_attended, out_row, stride // 2
            _add_over_receivers(d_qkv, value_row, stride, size, scratch[PROBS], *d_outputs, count)


@jit_inline
def _add_over_receivers(
    out, target: int, stride: int, size: int, weights, rows, row: int, row_stride: int, count: int
) -> None:
    """out[target + j·stride] += Σ weights[j, lane]·rows[row + lane·row_stride], over lane < `count`."""
    for j in range(0, size, 4):  # four independent sums hide the latency of an addition
        j1, j2, j3 = min(j + 1, size - 1), min(j + 2, size - 1), min(j + 3, size - 1)
        index0, index1 = target + j * stride, target + j1 * stride
        index2, index3 = target + j2 * stride, target + j3 * stride
        sum0, sum1, sum2, sum3 = out[index0], out[index1], out[index2], out[index3]
        for lane in range(count):
            factor = rows[row + lane * row_stride]
            sum0 += factor * weights[np.uintp(j * LANES + lane)]
            sum1 += factor * weights[np.uintp(j1 * LANES + lane)]
            sum2 += factor * weights[np.uintp(j2 * LANES + lane)]
            sum3 += factor * weights[np.uintp(j3 * LANES + lane)]
        out[index0], out[index1], out[index2], out[index3] = sum0, sum1, sum2, sum3


@jit_kernel
def attend(jet_range, ptr, scratch, coordinates, logsumexp, qkv, attended) -> None:
    """Run `attend_jet` on each jet in `jet_range`."""
    for jet in range(*jet_range):
        attend_jet(ptr[jet], ptr[jet + 1], scratch, coordinates, logsumexp, qkv, attended)


@jit_kernel
def attend_backward(jet_range, ptr, scratch, coordinates, logsumexp, *tensors) -> None:
    """Run `attend_jet_backward` on each jet in `jet_range`."""
    for jet in range(*jet_range):
        attend_jet_backward(ptr[jet], ptr[jet + 1], scratch, coordinates, logsumexp, tensors)
