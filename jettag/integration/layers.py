"""Integration layers: group averages of a weighted sum, an MLP or self-attention, and plain pooling."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jettag.integration.backbones import GroupConv
from jettag.integration.groups import PlaneGroup, build_filter_basis, build_grid

MIN_ACTIVATION = 1e-3  # the ε of §5.3.3 and Eq. 3.6


class Integration(nn.Module):
    """A layer that reduces maps (batch, channels, size, size) to invariants (batch, `outputs`)."""

    outputs: int


class Pooling(Integration):
    """Reduce maps (batch, `channels`, size, size) to (batch, `channels`) by their mean or `maximum`."""

    def __init__(self, channels: int, maximum: bool = False) -> None:
        super().__init__()
        self.outputs = channels
        self.maximum = maximum

    def forward(self, maps: Tensor) -> Tensor:
        return maps.amax((2, 3)) if self.maximum else maps.mean((2, 3))


class WeightedSum(Integration):
    """The mean over g in `group` of Σₜ (g·ψ)(t)·x(t), for a learned kernel ψ (Eq. 4.5, 5.1 and 5.2).

    It reduces maps (batch, `channels`, side, side) to (batch, `channels`). The kernel has `size` pixels a
    side. If `local`, it is also averaged over translations, which away from the border equals pooling and a
    linear map. Otherwise `size` must be the side of the map, and the sum depends on each feature's radius.
    """

    basis: Tensor

    def __init__(self, channels: int, group: PlaneGroup, size: int, local: bool = False) -> None:
        super().__init__()
        # The group average is linear, so it is applied once, to the kernel's basis.
        averaged = build_filter_basis(group.matrices, size).mean(0)
        self.register_buffer("basis", averaged[averaged.norm(dim=(1, 2)) > 1e-6].float(), persistent=False)
        self.outputs = channels
        self.padding = size // 2 if local else 0
        self.weight = nn.Parameter(torch.empty(channels, channels, len(self.basis)))
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)

    def forward(self, maps: Tensor) -> Tensor:
        kernel = torch.tensordot(self.weight, self.basis, 1)
        if self.padding:
            return F.conv2d(maps, kernel, padding=self.padding).mean((2, 3))
        return F.linear(maps.flatten(1), kernel.flatten(1))


class PatchMlp(Integration):
    """The mean of a three-layer ReLU MLP over all patches and all elements of `group` (Eq. 4.8).

    It reduces maps (batch, `channels`, side, side) to (batch, 2·`channels`). A patch is `size` pixels wide.
    """

    def __init__(self, channels: int, group: PlaneGroup, size: int = 3) -> None:
        super().__init__()
        self.outputs = width = 2 * channels
        self.patches = GroupConv(channels, width, size, group, lifts=True)
        self.rest = nn.Sequential(
            nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )

    def forward(self, maps: Tensor) -> Tensor:
        hidden = self.patches(maps).permute(0, 2, 3, 1).unflatten(3, (-1, self.outputs))
        return self.rest(hidden).mean((1, 2, 3))


class SelfAttention(Integration):
    """Self-attention between pixels, averaged over the pixels and over `group` (Eq. 4.9 to 4.11).

    The score of pixels i and j is qᵢ·(kⱼ + K·p(g⁻¹(j − i))), for the key map K and a learned encoding p of
    relative positions. Transforming p equals transforming the map, and needs no interpolation. The layer
    reduces maps (batch, `channels`, `size`, `size`) to (batch, `channels`). Each of the `heads` has
    `channels` features, and a linear layer combines several heads.
    """

    basis: Tensor
    offsets: Tensor

    def __init__(self, channels: int, group: PlaneGroup, size: int, heads: int = 1) -> None:
        super().__init__()
        self.outputs = channels
        span = 2 * size - 1  # of the relative positions, in pixels
        points = build_grid(size).flatten(0, 1)
        rows, columns = (points - points[:, None] + size - 1).round().long().unbind(-1)
        self.register_buffer("offsets", rows * span + columns, persistent=False)
        basis = build_filter_basis(group.matrices, span).flatten(2)
        self.register_buffer("basis", basis.float(), persistent=False)
        self.query, self.key, self.value = (nn.Linear(channels, heads * channels, False) for _ in range(3))
        self.positions = nn.Parameter(torch.randn(self.basis.shape[1], channels))
        self.join = nn.Linear(heads * channels, channels, False) if heads > 1 else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        pixels = maps.flatten(2).mT
        projections = [self.query(pixels), self.key(pixels), self.value(pixels)]
        projections.append(self.key(self.basis.mT @ self.positions))
        heads = zip(*(projection.split(self.outputs, -1) for projection in projections), strict=True)
        return self.join(torch.cat([self._attend(*head) for head in heads], -1))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, position_keys: Tensor) -> Tensor:
        pair_keys = position_keys.index_select(1, self.offsets.flatten()).unflatten(1, self.offsets.shape)
        scores = (query @ key.mT)[:, None] + torch.einsum("bic,gijc->bgij", query, pair_keys)
        return (scores.softmax(-1).mean((1, 2))[..., None] * value).sum(1)


class ScaleWeightedSum(Integration):
    """mean(ψ ∗ x) / mean(x), a scale-invariant sum with a learned kernel ψ of `size` pixels (Eq. 5.4).

    It reduces maps (batch, `channels`, side, side) to (batch, `channels`). The divisor is the mean over all
    channels, because dividing each channel by its own mean would give a constant.
    """

    def __init__(self, channels: int, size: int = 3) -> None:
        super().__init__()
        self.outputs = channels
        self.kernel = nn.Conv2d(channels, channels, size, padding="same", bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        maps = maps.clamp(min=MIN_ACTIVATION)
        return self.kernel(maps).mean((2, 3)) / maps.mean((1, 2, 3))[:, None]
