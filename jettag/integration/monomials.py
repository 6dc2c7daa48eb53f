"""Group averages of monomials in neighbouring pixels, from a pool that is pruned during training."""

from collections.abc import Sequence
from itertools import combinations_with_replacement, cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jettag.integration.groups import PlaneGroup, build_grid
from jettag.integration.layers import MIN_ACTIVATION, Integration
from jettag.runtime.distributed import all_reduce_min

FACTOR_COUNT = 3  # of a monomial; the first factor is the centre pixel


class MonomialPool(Integration):
    """The base of the monomial layers. The output axis is ordered (monomial, channel).

    A pruned monomial is not computed and its outputs are 0. Pruning therefore changes no shape, and does not
    affect the optimiser or the checkpoints.

    `points` (positions, orientations, 2) lists the positions at which a factor can be sampled, the centre
    first. Each of the `pool` outputs consists of `term_count` monomials.
    """

    stencils: Tensor  # bilinear weights of each point, (positions, orientations, side, side)
    places: Tensor  # the position index of each factor, (pool, terms, factors); a stored name
    kept: Tensor  # False for pruned monomials, (pool,)

    def __init__(self, channels: int, points: Tensor, pool: int, term_count: int, catalogue: bool) -> None:
        super().__init__()
        side = 2 * int((points.abs().max() - 1e-9).ceil()) + 1
        bilinear = (1 - (points[:, :, None, None] - build_grid(side)).abs()).relu().prod(-1)
        self.register_buffer("stencils", bilinear.float(), persistent=False)
        neighbours = torch.randint(len(points), (pool * term_count, FACTOR_COUNT - 1))
        if catalogue:
            choices = cycle(combinations_with_replacement(range(len(points)), FACTOR_COUNT - 1))
            neighbours = torch.tensor(list(islice(choices, pool * term_count)))
        self.register_buffer("places", F.pad(neighbours, (1, 0)).view(pool, term_count, FACTOR_COUNT))
        self.register_buffer("kept", torch.ones(pool, dtype=torch.bool))
        self.exponents = nn.Parameter(torch.rand(pool, term_count, FACTOR_COUNT))
        self.outputs = pool * channels
        self.active_indices = list(range(pool))
        self.register_load_state_dict_post_hook(MonomialPool._update_active_indices)

    def keep_monomials(self, indices: Sequence[int]) -> None:
        """Prune all monomials except those at `indices`."""
        self.kept.zero_()[list(indices)] = True
        self._update_active_indices()

    def _update_active_indices(self, *_: Any) -> None:
        # A Python list gives an exported graph static shapes, and avoids GPU synchronisation.
        self.active_indices = self.kept.nonzero()[:, 0].tolist()

    def _sample_points(self, maps: Tensor) -> Tensor:
        """Sample zero-padded `maps` around each pixel: (positions, orientations · pixels · batch · channels).

        With the batch axis last, this step and each later one is a single large matrix product.
        """
        side, size = self.stencils.shape[-1], maps.shape[-1]
        padded = F.pad(maps, [side // 2] * 4).permute(2, 3, 0, 1).flatten(2).flatten(0, 1)
        windows = torch.arange(side, device=maps.device)[:, None] + torch.arange(size, device=maps.device)
        pixel_indices = windows[:, None, :, None] * (size + side - 1) + windows[:, None]
        shifted = padded.index_select(0, pixel_indices.flatten()).reshape(side * side, -1)
        return (self.stencils.flatten(2).flatten(0, 1) @ shifted).reshape(len(self.stencils), -1)

    def _evaluate_monomials(self, samples: Tensor, exponents: Tensor, maps: Tensor) -> Tensor:
        """Evaluate the active monomials: (active · terms, orientations · pixels, batch · channels)."""
        positions = torch.arange(len(samples), device=samples.device)
        one_hot = self.places[self.active_indices, ..., None] == positions
        powers = (exponents[self.active_indices, ..., None] * one_hot).sum(2).flatten(0, 1)
        point_count = self.stencils.shape[1] * maps.shape[2] * maps.shape[3]
        return (powers @ samples.clamp(min=MIN_ACTIVATION).log()).unflatten(1, (point_count, -1)).exp()

    def _scatter_outputs(self, values: Tensor) -> Tensor:
        """Scatter `values` (active, batch · channels) into the output (batch, pool · channels)."""
        one_hot = torch.eye(len(self.kept), dtype=values.dtype, device=values.device)[self.active_indices]
        return (values.T @ one_hot).unflatten(0, (-1, self.outputs // len(self.kept))).mT.flatten(1)


class Monomials(MonomialPool):
    """The mean of Πᵢ x̃(t + dᵢ·u)^bᵢ over pixels t and the directions u of `group` (Eq. 3.2).

    x̃ = x − x_min + 1 is the shifted map (Eq. 3.6), and the three exponents bᵢ are learned. d₁ is 0, and the
    other dᵢ are 0 or one of `distances`, in pixels: drawn at random, or with `catalogue` enumerated in order.
    The factors lie on one ray, so the result is also invariant under flips. The layer has `pool` monomials,
    and reduces maps (batch, `channels`, size, size) to (batch, `pool`·`channels`).
    """

    least: Tensor  # x_min, the running minimum of each channel, which stays 0 after a ReLU; a stored name

    def __init__(
        self,
        channels: int,
        group: PlaneGroup,
        pool: int = 5,
        distances: Sequence[float] = (1.0, 2.0),
        catalogue: bool = False,
    ) -> None:
        rays = PlaneGroup(group.angles).matrices[..., 0]
        super().__init__(channels, torch.tensor([0, *distances])[:, None, None] * rays, pool, 1, catalogue)
        self.register_buffer("least", torch.zeros(channels))

    def forward(self, maps: Tensor) -> Tensor:
        if self.training:
            local_minimum = torch.cat([self.least[None], maps.detach().amin((2, 3))]).amin(0)
            self.least.copy_(all_reduce_min(local_minimum))
        samples = self._sample_points(maps - self.least[:, None, None]) + 1
        values = self._evaluate_monomials(samples, self.exponents, maps)
        return self._scatter_outputs(values.sum(1) / values.shape[1])


class MonomialRatios(MonomialPool):
    """Σₜ m₁(x, t) / Σₜ m₂(x, t), for monomials m₁ and m₂ of equal degree in 3×3 pixels around t (Eq. 5.3).

    The offsets do not scale, so the ratio is exactly scale-invariant only for smooth maps. The divisor is the
    mean over all channels, because within one channel the ratio of any smooth map is 1. The layer has `pool`
    ratios, and reduces maps (batch, `channels`, size, size) to (batch, `pool`·`channels`). The offsets are
    drawn at random, or with `catalogue` enumerated in order.
    """

    def __init__(self, channels: int, pool: int = 5, catalogue: bool = False) -> None:
        super().__init__(channels, build_grid(3).view(9, 1, 2).roll(-4, 0), pool, 2, catalogue)

    def forward(self, maps: Tensor) -> Tensor:
        # With a degree of at least 1, empty pixels clamped to MIN_ACTIVATION contribute little to the sums.
        exponents = self.exponents.abs() + (torch.arange(FACTOR_COUNT, device=maps.device) == 0)
        degrees = exponents.sum(-1, keepdim=True)
        exponents = exponents * degrees[:, :1] / degrees
        values = self._evaluate_monomials(self._sample_points(maps), exponents, maps)
        sums = values.sum(1).unflatten(1, (-1, maps.shape[1]))
        return self._scatter_outputs((sums[0::2] / sums[1::2].mean(2, keepdim=True)).flatten(1))
