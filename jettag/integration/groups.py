"""Transformations of the plane as 2×2 matrices, and their action on images and filters."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

RING_WIDTH = 0.6  # pixels
MAX_HARMONIC = 4


def rotations(angles: Tensor) -> Tensor:
    """Build rotation matrices (..., 2, 2) from `angles` (...), in radians."""
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))


def scalings(factors: Tensor) -> Tensor:
    """Build matrices (..., 2, 2) that enlarge by `factors` (...)."""
    return factors[..., None, None] * torch.eye(2, dtype=factors.dtype)


@dataclass(frozen=True)
class PlaneGroup:
    """The group of rotations by multiples of 360°/`angles`. With `flips`, the dihedral group."""

    angles: int = 8
    flips: bool = False

    @property
    def matrices(self) -> Tensor:
        """The group's elements, (elements, 2, 2) in float64: the rotations, then any reflections."""
        matrices = rotations(torch.arange(self.angles, dtype=torch.float64) * (2 * math.pi / self.angles))
        return torch.cat([matrices, matrices * torch.tensor([1, -1])]) if self.flips else matrices

    @property
    def quotients(self) -> Tensor:
        """The index of g⁻¹h at [g, h], (elements, elements)."""
        matrices = self.matrices
        return torch.einsum("gji,hjk,eik->ghe", matrices, matrices, matrices).argmax(-1)


def build_grid(size: int) -> Tensor:
    """Build the coordinates (size, size, 2) of a square of pixels, relative to its centre."""
    coordinates = torch.arange(size, dtype=torch.float64) - (size - 1) / 2
    return torch.cartesian_prod(coordinates, coordinates).view(size, size, 2)


def build_filter_basis(matrices: Tensor, size: int) -> Tensor:
    """Sample Gaussian rings times circular harmonics for a filter of `size` pixels, under each of `matrices`.

    The result has shape (matrices, functions, side, side), where side exceeds `size` if a matrix enlarges.
    Sampling the functions, instead of interpolating pixels, blurs all orientations equally.
    """
    areas = torch.linalg.det(matrices).abs()
    margin = math.ceil(size * (float(areas.max().sqrt()) - 1) / 2 - 1e-6)
    points = torch.einsum("gij,rcj->grci", matrices.inverse(), build_grid(size + 2 * margin))
    radius = points.norm(dim=-1)
    angle = torch.atan2(points[..., 1], points[..., 0])
    functions = []
    for diameter in range((size + 1) % 2, size, 2):
        ring = (-0.5 * ((radius - diameter / 2) / RING_WIDTH) ** 2).exp() / areas[:, None, None]
        functions.append(ring)
        for harmonic in range(1, min(diameter, MAX_HARMONIC) + 1):
            functions += [ring * (radius > 0) * wave(harmonic * angle) for wave in (torch.cos, torch.sin)]
    basis = torch.stack(functions, 1)
    return basis / basis.square().sum((2, 3)).amax(0).sqrt()[:, None, None]


def transformed(images: Tensor, matrices: Tensor) -> Tensor:
    """Transform `images` (batch, channels, size, size) about their centre.

    `matrices` is (2, 2) for the whole batch, or (batch, 2, 2). Sampling is bilinear, with zero padding.
    """
    inverse_affine = F.pad(matrices.inverse().flip(-2, -1), (0, 1)).to(images).expand(len(images), 2, 3)
    points = F.affine_grid(inverse_affine, list(images.shape), align_corners=False)
    return F.grid_sample(images, points, align_corners=False)


@torch.no_grad()
def invariance_error(function: Callable[[Tensor], Tensor], images: Tensor, matrices: Tensor) -> float:
    """Compute the mean of |f(x) − f(g·x)|² / |f(x)|² for f = `function` (Eq. 5.7).

    x runs over `images` (batch, channels, size, size) and g over `matrices` (count, 2, 2). A constant
    function also has an error of 0.
    """
    output = function(images).flatten(1)
    errors = torch.stack([function(transformed(images, matrix)).flatten(1) - output for matrix in matrices])
    return float((errors.square().sum(-1) / output.square().sum(-1)).mean())
