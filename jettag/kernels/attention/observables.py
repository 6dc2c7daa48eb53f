"""The Lorentz-invariant input features of `InvariantTransformer`.

The two beams define the time direction and the collision axis, which makes pT and rapidity invariants of
the constituents and beams together. Every feature is symmetric under an exchange of the beams.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jettag.kernels.attention.reference import AttentionBackend, compute_pair_features
from jettag.kernels.layout import HEAD_DIM

POOL_COUNT = 2
JET_FEATURE_COUNT = 6
PARTICLE_FEATURE_COUNT = HEAD_DIM + 5 + JET_FEATURE_COUNT  # pair features with the jet axis, kinematics, jet
TYPICAL_MULTIPLICITY = 40
MT_EPSILON = 1e-3  # in GeV, added to the transverse mass mT
MIN_MT_OVER_ENERGY = 1e-3  # keeps the rapidity of a particle along the beam finite


class Observables(NamedTuple):
    """The network inputs. They are of order 1 for jets from 100 GeV to a few TeV."""

    particle_features: Tensor  # (..., PARTICLE_FEATURE_COUNT)
    jet_features: Tensor  # (jets, JET_FEATURE_COUNT)
    coordinates: Tensor  # (..., COORDINATE_COUNT), as defined in `reference`
    pool_weights: Tensor  # (..., POOL_COUNT): for a plain sum, and for a sum weighted by mT


def compute_observables(
    p4: Tensor, beams: Tensor, backend: AttentionBackend, dtype: torch.dtype, irc_safe: bool
) -> Observables:
    """Compute the observables in `dtype` from constituents `p4` (..., 4) and `beams` (jets, 2, 4).

    Both are float64, in GeV. With `irc_safe`, each constituent counts as w identical particles, with w
    proportional to its mT, so that neither a collinear split nor a soft emission changes the result.
    """
    broadcast = backend.broadcast_to_nodes
    metric = 2 * (torch.arange(4, device=p4.device) == 0).to(p4.dtype) - 1
    forward_beam, backward_beam = (beams * metric).unbind(1)
    time_axis = (forward_beam + backward_beam) / math.sqrt(8)
    beam_axis = (backward_beam - forward_beam) / 2

    jet_p4 = backend.sum_per_jet(p4)
    jet_direction, jet_mt, jet_rapidity = _compute_kinematics(jet_p4, time_axis, beam_axis, dtype)
    direction, mt, rapidity = _compute_kinematics(p4, broadcast(time_axis), broadcast(beam_axis), dtype)
    jet_mt = jet_mt + MT_EPSILON
    log_jet_mt = broadcast(jet_mt.log())
    if irc_safe:
        unit_mt = (log_jet_mt.exp() / TYPICAL_MULTIPLICITY).expand_as(mt)
        weights = mt / unit_mt
        mt = unit_mt
    else:
        weights = torch.ones_like(mt)
        mt = mt + MT_EPSILON
    jet_mass = (_dot(jet_p4, jet_p4 * metric).to(dtype).abs() + 1).sqrt()
    jet_columns = [
        2 * (jet_mt / 600).log(),
        (jet_mass / 120).log() * 2,
        8 * jet_mass / (jet_mt + jet_mass) - 1.5,
        3 * (jet_mass / 170 - 1).tanh(),
        (jet_rapidity**2 + 0.25).sqrt() - 1,
        2 * ((backend.sum_per_jet(weights) + 1) / 45).log(),
    ]
    jet_features = torch.cat(jet_columns, -1)

    log_mt = mt.log()
    coordinates = torch.cat([(direction - broadcast(jet_direction)).to(dtype), log_mt, weights.log()], -1)
    jet_rapidity = broadcast(jet_rapidity)
    jet_coordinates = F.pad(log_jet_mt, (4, 0)).movedim(-1, 0)[..., None]
    axis_features = compute_pair_features(coordinates.movedim(-1, 0)[..., None], jet_coordinates)[..., 0]
    mt_fraction = (log_mt - log_jet_mt).clamp(max=0).exp()
    rapidity_offset = (3 * (rapidity - jet_rapidity)).tanh()
    particle_columns = [
        0.5 * axis_features,
        0.6 * log_mt - 0.8,
        4 * mt_fraction.sqrt() - 0.5,
        2 * rapidity_offset**2,
        2 * rapidity_offset * jet_rapidity.tanh(),
        1 / (mt + 0.5),
        broadcast(jet_features).expand(*log_mt.shape[:-1], -1),
    ]
    pool_weights = torch.cat([weights / TYPICAL_MULTIPLICITY, weights * mt_fraction], -1)
    return Observables(torch.cat(particle_columns, -1), jet_features, coordinates, pool_weights)


def _compute_kinematics(
    p4: Tensor, time_axis: Tensor, beam_axis: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Return p4 / mT in float64, and mT and the rapidity in `dtype`."""
    energy, pz = _dot(p4, time_axis), _dot(p4, beam_axis)
    mt_squared = ((energy - pz) * (energy + pz)).abs() + (MIN_MT_OVER_ENERGY * energy) ** 2
    mt = mt_squared.clamp(min=1e-30).sqrt()
    return p4 / mt, mt.to(dtype), (pz / mt).to(dtype).asinh()


def _dot(u: Tensor, v: Tensor) -> Tensor:
    return (u * v).sum(-1, keepdim=True)
