"""The reference implementation of LorentzNet's messages, and the interface of its backends.

Node i receives from every other node j of its jet:

    fᵢⱼ = (ψ⟨u, u⟩, ψ⟨xᵢ, xⱼ⟩), where u is xᵢ − xⱼ or xᵢ     edge invariants
    zᵢⱼ = aᵢ + bⱼ + fᵢⱼ·w                                    first layer of φe
    eᵢⱼ = relu(W_message·relu(zᵢⱼ) + message_bias)           second layer of φe
    mᵢⱼ = eᵢⱼ·sigmoid(gate·eᵢⱼ + gate_bias)                  message, gated by φm
    cᵢⱼ = coefficient·relu(W_shift·mᵢⱼ + shift_bias)         φx
    Δxᵢⱼ = (xᵢ − xⱼ)·cᵢⱼ / (1 + |cᵢⱼ| / coefficient_limit)    coordinate shift, clipped to ±component_limit

a and b (nodes, width) are the receiver and sender projections of the node states. The coordinates x
(nodes, 4) are float64, and everything else has the dtype of the model. All backends use these symbols, and
`d_y` for the gradient of the loss with respect to y.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jettag.kernels.layout import PackedLayout


class Geometry(NamedTuple):
    """The definition of the edge invariants, and the limits of a coordinate shift."""

    metric: tuple[float, ...]  # the diagonal of the bilinear form ⟨·,·⟩ on (E, px, py, pz)
    use_difference: bool  # whether the first invariant is of u = xᵢ − xⱼ, and not of u = xᵢ
    coefficient_limit: float = math.inf  # a smooth bound on φx, which preserves Lorentz equivariance
    component_limit: float = math.inf  # LorentzNet's clipping of each component, which breaks it

    def to_list(self) -> list[float]:
        """Flatten to a list, since a torch operator cannot take a named tuple."""
        return [*self.metric, float(self.use_difference), self.coefficient_limit, self.component_limit]

    @staticmethod
    def from_list(values: list[float]) -> Geometry:
        """Invert `to_list`."""
        return Geometry(tuple(values[:4]), bool(values[4]), *values[5:])


class MessageWeights(NamedTuple):
    """The weights that follow aᵢ + bⱼ. Matrices are (out, in). The last block has no φx."""

    invariants: Tensor  # w, (2, width)
    message: Tensor  # W_message, (width, width)
    message_bias: Tensor
    gate: Tensor  # (1, width)
    gate_bias: Tensor
    shift: Tensor | None = None  # W_shift, (width, width)
    shift_bias: Tensor | None = None
    coefficient: Tensor | None = None  # (1, width)


def psi(z: Tensor) -> Tensor:
    """Compute ψ(z) = sign(z)·ln(1 + |z|), such that autograd gives the derivative 1 at z = 0."""
    sign = 1 - 2 * (z < 0).to(z.dtype)
    return sign * torch.log1p(sign * z)


def compute_edge_invariants(x_i: Tensor, x_j: Tensor, geometry: Geometry) -> Tensor:
    """Compute fᵢⱼ (..., 2) from coordinates (..., 4) that broadcast against each other."""

    def dot(u: Tensor, v: Tensor) -> Tensor:
        terms = [g * u[..., k] * v[..., k] for k, g in enumerate(geometry.metric)]
        return sum(terms[1:], terms[0])

    u = x_i - x_j if geometry.use_difference else x_i
    return torch.stack(torch.broadcast_tensors(psi(dot(u, u)), psi(dot(x_i, x_j))), dim=-1)


def apply_first_layer(
    a_i: Tensor, b_j: Tensor, x_i: Tensor, x_j: Tensor, w: Tensor, geometry: Geometry
) -> Tensor:
    """Compute zᵢⱼ (..., width)."""
    f = compute_edge_invariants(x_i, x_j, geometry).to(w.dtype)
    return a_i + b_j + f[..., :1] * w[0] + f[..., 1:] * w[1]


def compute_message(
    a_i: Tensor, b_j: Tensor, x_i: Tensor, x_j: Tensor, weights: MessageWeights, geometry: Geometry
) -> tuple[Tensor, Tensor]:
    """Compute mᵢⱼ (..., width) and Δxᵢⱼ (..., 4) from inputs that broadcast against each other."""
    hidden = apply_first_layer(a_i, b_j, x_i, x_j, weights.invariants, geometry).relu()
    e = F.linear(hidden, weights.message, weights.message_bias).relu()
    m = e * F.linear(e, weights.gate, weights.gate_bias).sigmoid()
    if weights.shift is None or weights.coefficient is None:
        return m, x_i.new_zeros(4).expand(*m.shape[:-1], 4)
    shift_hidden = F.linear(m, weights.shift, weights.shift_bias).relu()
    coefficient = F.linear(shift_hidden, weights.coefficient).to(a_i.dtype)
    coefficient = coefficient / (1 + coefficient.abs() * (1 / geometry.coefficient_limit))
    shift = (x_i - x_j) * coefficient.to(x_i.dtype)
    limit = geometry.component_limit
    return m, shift.clamp(-limit, limit) if limit < math.inf else shift


class PairBackend(ABC):
    """The jets of a batch as complete graphs, over a flat list of nodes that may include padding."""

    mask: Tensor  # (nodes, 1), false for padding
    degree: Tensor  # (nodes, 1) float64: the number of senders of each node, 0 for padding

    @abstractmethod
    def sum_per_jet(self, values: Tensor) -> Tensor:
        """Sum `values` (nodes, channels) to (jets, channels), ignoring padding."""

    @abstractmethod
    def compute_moments(
        self, a: Tensor, b: Tensor, x: Tensor, w: Tensor, geometry: Geometry
    ) -> tuple[Tensor, Tensor]:
        """Return Σ zᵢⱼ and Σ zᵢⱼ² over all edges, each (width,) in float64, for batch normalisation."""

    @abstractmethod
    def sum_messages(
        self, a: Tensor, b: Tensor, x: Tensor, weights: MessageWeights, geometry: Geometry
    ) -> tuple[Tensor, Tensor]:
        """Return Σⱼ mᵢⱼ (nodes, width) and Σⱼ Δxᵢⱼ (nodes, 4)."""


class FactorisedPairBackend(PairBackend):
    """Computes the moments from per-node sums, without a tensor of size pairs × width."""

    @abstractmethod
    def sum_invariants(self, x: Tensor, geometry: Geometry) -> Tensor:
        """Return Σⱼ (f⁰ᵢⱼ, f¹ᵢⱼ, f⁰ⱼᵢ, f⁰ᵢⱼ², f⁰ᵢⱼf¹ᵢⱼ, f¹ᵢⱼ²), as (nodes, 6) in float64."""

    def compute_moments(
        self, a: Tensor, b: Tensor, x: Tensor, w: Tensor, geometry: Geometry
    ) -> tuple[Tensor, Tensor]:
        a, b, (w0, w1) = a.double(), b.double(), w.double()
        sums = self.sum_invariants(x, geometry)
        f0, f1, _, f00, f01, f11 = sums.sum(0)
        # One matrix product takes all weighted sums over nodes. f¹ is symmetric in i and j.
        factors = torch.cat([self.degree, sums[:, :3]], 1).T
        a_sum, a_f0, a_f1, _ = factors @ a
        b_sum, _, b_f1, b_f0 = factors @ b
        linear_terms = 2 * ((a_f0 + b_f0) * w0 + (a_f1 + b_f1) * w1)
        invariant_terms = f00 * w0**2 + f01 * (2 * w0 * w1) + f11 * w1**2
        # Σ aᵢbⱼ over the edges of a jet is (Σa)(Σb) minus the terms with i = j.
        a_b = (self.sum_per_jet(a) * self.sum_per_jet(b)).sum(0) - self.mask[:, 0].double() @ (a * b)
        square_sum = self.degree[:, 0] @ torch.addcmul(a * a, b, b) + 2 * a_b + linear_terms + invariant_terms
        return a_sum + b_sum + f0 * w0 + f1 * w1, square_sum


class PackedPairBackend(PackedLayout, PairBackend):
    """The base of the backends for packed batches."""

    def __init__(self, ptr: Tensor, node_count: int) -> None:
        super().__init__(ptr, node_count)
        self.mask = (self.jet_index < len(ptr) - 1)[:, None]
        self.degree = self.broadcast_to_nodes(ptr.diff()[:, None] - 1).double()
