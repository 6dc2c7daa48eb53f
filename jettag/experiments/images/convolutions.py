"""Layers of the thesis's image backbones: scale and harmonic convolutions, and group restriction."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jettag.integration.backbones import FieldNorm
from jettag.integration.groups import RING_WIDTH, PlaneGroup, build_grid

MIN_MODULUS = 0.1  # regularises z/|z|, since the phase of a smaller harmonic feature is noise


class ScaleConv(nn.Module):
    """A convolution with a filter of `size` pixels at each of `scales`. Channels are ordered (scale, field).

    DISCO requires that shrinking an image and filtering it equal filtering it at scale s and shrinking the
    result. The tap at offset d therefore moves to s·d: a dilation for integer s, and otherwise bilinear
    interpolation. Scales do not mix. With `lifts`, the input is a plain image.
    """

    def __init__(
        self, in_fields: int, out_fields: int, size: int, scales: Sequence[float], lifts: bool = False
    ) -> None:
        super().__init__()
        self.scales = scales
        self.lifts = lifts
        self.weight = nn.Parameter(torch.empty(out_fields, in_fields, size, size))
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)

    def forward(self, maps: Tensor) -> Tensor:
        inputs = [maps] * len(self.scales) if self.lifts else maps.chunk(len(self.scales), 1)
        return torch.cat(list(map(self._convolve_at_scale, self.scales, inputs, strict=True)), 1)

    def _convolve_at_scale(self, scale: float, maps: Tensor) -> Tensor:
        radius = self.weight.shape[-1] // 2
        padding = math.ceil(scale * radius)
        dilation = int(scale)
        filters: Tensor = self.weight
        if scale != dilation:
            pixels, taps = (torch.arange(-end, end + 1).to(filters) for end in (padding, radius))
            interpolation = (1 - (pixels[:, None] - scale * taps).abs()).relu()
            filters = interpolation @ filters @ interpolation.T
            dilation = 1
        filters = filters.to(memory_format=torch.channels_last)
        return F.conv2d(maps, filters, padding=padding, dilation=dilation)


class Restriction(nn.Module):
    """Restricts the fields of `group` to `subgroup`. Each coset of each field becomes a field."""

    order: Tensor

    def __init__(self, group: PlaneGroup, subgroup: PlaneGroup) -> None:
        super().__init__()
        self.coset_count = group.angles // subgroup.angles
        products = subgroup.matrices[:, None] @ group.matrices[: self.coset_count]
        order = torch.einsum("hcij,gij->hcg", products, group.matrices).argmax(-1).flatten()
        self.register_buffer("order", order, persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        return maps.unflatten(1, (len(self.order), -1)).index_select(1, self.order).flatten(1, 2)


class HarmonicConv(nn.Module):
    """The convolution of Harmonic Networks. Channels are ordered (real or imaginary, order, field).

    A field of order m gains the phase m·θ when the image is rotated by θ, so the filter from order n to m is
    R(r)·exp(i·(m − n)·φ), with a learned complex radial profile R. The output has the first `orders` orders.
    With `lifts`, the input is a real image.
    """

    basis: Tensor

    def __init__(
        self, in_fields: int, out_fields: int, size: int, orders: int = 2, lifts: bool = False
    ) -> None:
        super().__init__()
        self.lifts = lifts
        rows, columns = build_grid(size).unbind(-1)
        radius = rows.hypot(columns)
        rings = (-0.5 * ((radius - torch.arange(size // 2 + 1)[:, None, None]) / RING_WIDTH) ** 2).exp()
        in_orders = 1 if lifts else 2
        harmonics = (torch.arange(orders)[:, None] - torch.arange(in_orders))[..., None, None, None]
        waves = rings * ((radius > 0) | (harmonics == 0)) * (1j * harmonics * columns.atan2(rows)).exp()
        basis = torch.view_as_real(waves / rings.norm(dim=(1, 2), keepdim=True))
        self.register_buffer("basis", basis.float(), persistent=False)
        self.weight = nn.Parameter(torch.empty(orders * out_fields, in_orders, in_fields, len(rings), 2))
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)

    def forward(self, maps: Tensor) -> Tensor:
        profiles = torch.view_as_complex(self.weight).unflatten(0, (len(self.basis), -1))
        filters = torch.einsum("monik,mnkrc->monirc", profiles, torch.view_as_complex(self.basis))
        filters = filters.flatten(2, 3).flatten(0, 1)
        weight = torch.cat([filters.real, filters.imag])  # acts on the real parts of the input
        if not self.lifts:
            weight = torch.cat([weight, torch.cat([-filters.imag, filters.real])], 1)
        return F.conv2d(maps, weight, padding="same")


class Modulus(nn.Module):
    """ReLU(BatchNorm(|z|)) of each complex channel z. With `keeps_phase`, it is multiplied by z/|z|."""

    def __init__(self, channels: int, keeps_phase: bool) -> None:
        super().__init__()
        self.norm = FieldNorm(channels)
        self.keeps_phase = keeps_phase

    def forward(self, maps: Tensor) -> Tensor:
        real, imaginary = maps.chunk(2, 1)
        modulus = (real.square() + imaginary.square() + MIN_MODULUS**2).sqrt()
        rectified = self.norm(modulus).relu()
        return maps * (rectified / modulus).repeat(1, 2, 1, 1) if self.keeps_phase else rectified
