"""`observables.compute_observables` in Numba, where the formulas are given."""

# mypy: allow-untyped-defs

import math

import numpy as np

from jettag.kernels.attention.cpu_attention import FEATURES, TEMPORARY, fill_pair_features, load_coordinates
from jettag.kernels.attention.observables import (
    JET_FEATURE_COUNT,
    MIN_MT_OVER_ENERGY,
    MT_EPSILON,
    PARTICLE_FEATURE_COUNT,
    TYPICAL_MULTIPLICITY,
)
from jettag.kernels.layout import BEAM_COUNT, HEAD_DIM
from jettag.kernels.simd.rows import (
    LANES,
    as_four_vectors,
    extract_lane,
    jit_function,
    jit_inline,
    jit_kernel,
    reduce_sum,
    zeros_like,
)
from jettag.kernels.simd.vectors import as_vectors

METRIC = np.array([[1.0, -1.0, -1.0, -1.0]])
FIRST_JET_COLUMN = PARTICLE_FEATURE_COUNT - JET_FEATURE_COUNT


@jit_inline
def _compute_mt(p, time_axis, beam_axis) -> float:
    """mT = √(|E² − pz²| + (MIN_MT_OVER_ENERGY·E)²)"""
    energy, pz = reduce_sum(p * time_axis), reduce_sum(p * beam_axis)
    mt_squared = abs((energy - pz) * (energy + pz)) + (MIN_MT_OVER_ENERGY * energy) ** 2
    return math.sqrt(1e-30 if mt_squared < 1e-30 else mt_squared)


@jit_function
def _fill_jet_features(out, mt: float, mass: float, rapidity: float, multiplicity: float) -> None:
    out[0] = 2 * math.log(mt / 600)
    out[1] = 2 * math.log(mass / 120)
    out[2] = 8 * mass / (mt + mass) - 1.5
    out[3] = 3 * math.tanh(mass / 170 - 1)
    out[4] = math.sqrt(rapidity**2 + 0.25) - 1
    out[5] = 2 * math.log((multiplicity + 1) / 45)


@jit_kernel
def fill_observables(
    jet_range, ptr, scratch, momenta, particle_features, jet_features, coordinates, pool_weights, irc_safe
) -> None:
    """Fill the fields of `Observables` for `jet_range`. `momenta` has the beams, and the outputs do not."""
    p4 = as_four_vectors(momenta)
    metric = as_four_vectors(METRIC)[0]
    zero = np.float32(0)
    for jet in range(*jet_range):
        first_beam = ptr[jet]
        node_offset = BEAM_COUNT * (jet + 1)
        start, end = first_beam + BEAM_COUNT - node_offset, ptr[jet + 1] - node_offset
        time_axis = (p4[first_beam] + p4[first_beam + 1]) * metric * (1 / math.sqrt(8))
        beam_axis = (p4[first_beam + 1] - p4[first_beam]) * metric * 0.5
        jet_p4 = zeros_like(p4)
        for i in range(start, end):
            jet_p4 += p4[i + node_offset]
        raw_jet_mt = _compute_mt(jet_p4, time_axis, beam_axis)
        jet_mt = raw_jet_mt + MT_EPSILON
        jet_rapidity = math.asinh(reduce_sum(jet_p4 * beam_axis) / raw_jet_mt)
        log_jet_mt = np.float32(math.log(jet_mt))
        tanh_jet_rapidity = math.tanh(jet_rapidity)
        multiplicity = 0.0
        for i in range(start, end):
            p = p4[i + node_offset]
            raw_mt = _compute_mt(p, time_axis, beam_axis)
            weight = TYPICAL_MULTIPLICITY * raw_mt / jet_mt if irc_safe else 1.0
            mt = jet_mt / TYPICAL_MULTIPLICITY if irc_safe else raw_mt + MT_EPSILON
            log_mt = math.log(mt)
            mt_fraction = min(mt / jet_mt, 1.0)
            multiplicity += weight
            for k in range(4):
                coordinates[i, k] = (
                    momenta[i + node_offset, k] / raw_mt - extract_lane(jet_p4, k) / raw_jet_mt
                )
            coordinates[i, 4] = log_mt
            coordinates[i, 5] = math.log(weight) if irc_safe else 0.0
            pool_weights[i, 0] = weight / TYPICAL_MULTIPLICITY
            pool_weights[i, 1] = weight * mt_fraction
            # tanh(3·Δy), from e^y = sinh y + cosh y, at a fifth of the cost of asinh and tanh
            sinh = reduce_sum(p * beam_axis) / raw_mt
            ratio = ((sinh + math.sqrt(sinh * sinh + 1)) * math.exp(-jet_rapidity)) ** 6
            rapidity_offset = (ratio - 1) / (ratio + 1)
            particle_features[i, HEAD_DIM] = 0.6 * log_mt - 0.8
            particle_features[i, HEAD_DIM + 1] = 4 * math.sqrt(mt_fraction) - 0.5
            particle_features[i, HEAD_DIM + 2] = 2 * rapidity_offset**2
            particle_features[i, HEAD_DIM + 3] = 2 * rapidity_offset * tanh_jet_rapidity
            particle_features[i, HEAD_DIM + 4] = 1 / (mt + 0.5)
        mass = math.sqrt(abs(reduce_sum(jet_p4 * jet_p4 * metric)) + 1)
        _fill_jet_features(jet_features[jet], jet_mt, mass, jet_rapidity, multiplicity)
        for first in range(start, end, LANES):
            lane_count = min(LANES, end - first)
            receiver = load_coordinates(scratch[TEMPORARY], coordinates, first, lane_count)
            fill_pair_features(as_vectors(scratch[FEATURES]), receiver, (zero, zero, zero, zero, log_jet_mt))
            for lane in range(lane_count):
                for k in range(HEAD_DIM):
                    particle_features[first + lane, k] = 0.5 * scratch[FEATURES, k * LANES + lane]
                for k in range(JET_FEATURE_COUNT):
                    particle_features[first + lane, FIRST_JET_COLUMN + k] = jet_features[jet, k]
