"""The reference implementation of attention with pair features, and the interface of its backends.

For receiver i and sender j of the same jet, including j = i, each head computes

    sᵢⱼ = SCORE_SCALE·(queryᵢ·keyⱼ + pair_queryᵢ·fᵢⱼ) + ln wⱼ
    pᵢⱼ = exp(sᵢⱼ) / (1 + Σₖ exp(sᵢₖ))
    outputᵢ = (Σⱼ pᵢⱼ·valueⱼ, Σⱼ pᵢⱼ·fᵢⱼ)

fᵢⱼ are the pair features, and wⱼ is the multiplicity weight of the sender. The 1 in the denominator is an
attention sink with score 0 and value 0. It makes the output depend on the local particle density, which a
plain softmax would normalise away.

`coordinates` has COORDINATE_COUNT values per particle: p / mT (4 values, minus any four-vector common to the
jet), ln(mT / GeV) and ln w, where mT is the transverse mass. `qkv` has (heads, 4, HEAD_DIM) values per
particle: query, pair query, key and value.
"""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from jettag.kernels.layout import HEAD_DIM

COORDINATE_COUNT = 6
SCORE_SCALE = 0.35
DISTANCE_EPSILON = 3e-5  # added to ΔR², so that rounding errors do not distinguish collinear pairs
RADII_SQUARED = (0.03**2, 0.1**2, 0.3**2)
MASS_THRESHOLD = 3.0  # in ln(m² / GeV²)
LAYER_NORM_EPSILON = 1e-5


def compute_pair_features(receiver: Tensor, sender: Tensor) -> Tensor:
    """Compute fᵢⱼ (..., HEAD_DIM, n), of order 1, from coordinates (COORDINATE_COUNT, ..., n)."""
    t, x, y, z, log_mt_ratio = (sender[:5] - receiver[:5]).unbind(0)
    # 2(cosh Δy − cos Δφ) ≈ ΔR² for massless particles. Differences avoid the cancellation in products.
    distance = (x * x + y * y + z * z - t * t).relu() + DISTANCE_EPSILON
    log_distance = distance.log()
    log_mass = log_distance + receiver[4] + sender[4]
    features = [
        0.5 * log_distance + 1.5,
        *(2 * radius / (distance + radius) for radius in RADII_SQUARED),
        4 * distance / (distance + 1),
        0.5 * (log_mass - MASS_THRESHOLD).relu(),
        0.5 * (log_mass - log_mt_ratio.abs()).relu(),  # ln kT², above 1 GeV
        0.5 * log_mt_ratio.relu(),
    ]
    return torch.stack(features, -2)


class AttentionBackend(ABC):
    """The constituents of a batch of jets, as tensors (..., channels) that may include padding."""

    @abstractmethod
    def sum_per_jet(self, values: Tensor) -> Tensor:
        """Sum `values` (..., channels) to (jets, channels), ignoring padding."""

    @abstractmethod
    def broadcast_to_nodes(self, values: Tensor) -> Tensor:
        """Expand `values` (jets, channels) to a shape that broadcasts against (..., channels)."""

    @abstractmethod
    def set_coordinates(self, coordinates: Tensor) -> None:
        """Set the `coordinates` (..., COORDINATE_COUNT) for all later calls of `attend`."""

    @abstractmethod
    def attend(self, qkv: Tensor) -> Tensor:
        """Map `qkv` (..., heads·4·HEAD_DIM) to attended values and pair features (..., heads·2·HEAD_DIM)."""


class PaddedAttention(AttentionBackend):
    """The reference backend, on tensors (jets, slots, channels). `mask` is false for padding."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def sum_per_jet(self, values: Tensor) -> Tensor:
        return (values * self.mask[..., None].to(values.dtype)).sum(1)

    def broadcast_to_nodes(self, values: Tensor) -> Tensor:
        return values[:, None]

    def set_coordinates(self, coordinates: Tensor) -> None:
        # The sink is one additional sender slot of zeros.
        coordinates = coordinates.permute(2, 0, 1)
        self.features = F.pad(compute_pair_features(coordinates[..., None], coordinates[:, :, None]), (0, 1))
        bias = (self.mask.to(coordinates.dtype) - 1) * 1e30 + coordinates[5]
        self.bias = F.pad(bias, (0, 1))[:, None, None]

    def attend(self, qkv: Tensor) -> Tensor:
        query, pair_query, key, value = qkv.unflatten(-1, (-1, 4, HEAD_DIM)).unbind(-2)
        key, value = (F.pad(tensor.transpose(1, 2), (0, 0, 0, 1)) for tensor in (key, value))
        scores = query.transpose(1, 2) @ key.mT + (pair_query @ self.features).transpose(1, 2)
        probs = (scores * SCORE_SCALE + self.bias).softmax(-1)
        attended = (probs @ value).transpose(1, 2), probs.transpose(1, 2) @ self.features.mT
        return torch.cat(attended, -1).flatten(2)
