"""Temporal networks that predict a matrix A (batch, time, 3, 3) for each time step.

A backbone takes vectors `v` (batch, time, 3) and a sequence of symmetric `matrices` (batch, time, 3, 3). Its
features have shape (batch, time, dim, channels), with dim = 9 for gl(3) and 3 for vectors. The ResNet's
have no dim axis. Equation and section numbers refer to the ReLN paper.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from jettag import lie
from jettag.config.schema import StrictConfig

GL3 = lie.gl(3)
MAX_BRANCH_NORM = 4.0  # bounds the term that a backbone's nonlinear layers add to A


class DroneModelConfig(StrictConfig):
    # The backbone: ReLN, Vector Neurons, or a ResNet without symmetry.
    kind: Literal["reln", "vn", "resnet"] = "reln"
    # The backbone's covariance input: none, the matrix C, or log C.
    covariance: Literal["none", "plain", "log"] = "log"
    # The number of channels in the backbone.
    width: int = Field(default=8, gt=0, le=512)
    # The number of residual blocks in the backbone.
    blocks: int = Field(default=2, ge=0, le=16)
    # Smooth the velocities with weights that the backbone predicts. If false, only the paper's skew readout
    # (Eq. 46) is applied.
    fit: bool = True
    # With `fit`, use a Kalman smoother. If false, fit a local parabola, which fails in tracking gaps.
    smoother: bool = True
    # Predict the displacement over the last second, from past samples only.
    causal: bool = False

    def build_backbone(self, matrix_count: int) -> nn.Module:
        """Build the backbone for one vector and `matrix_count` matrices at each time step."""
        return {"reln": ReLN, "vn": VectorNeurons, "resnet": ResNet}[self.kind](self, matrix_count)


def matvec(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Multiply `matrices` (..., 3, 3) by `vectors` (..., 3)."""
    return (matrices * vectors[..., None, :]).sum(-1)


def approximate_exp(S: Tensor) -> Tensor:
    """Approximate exp(S) for symmetric `S` (..., 3, 3) by scaling and squaring.

    The result is always positive definite, and its gradient is cheaper than that of `matrix_exp`.
    """
    power = torch.eye(3).to(S) + S / 16 + S @ S / 512
    for _ in range(4):
        power = power @ power
    return power


class TimeLinear(lie.Linear):
    """A temporal convolution with a kernel size of 3, which mixes channels but not coordinates."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(3 * in_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        padded = torch.cat([x[:, :1], x, x[:, -1:]], 1)
        return super().forward(torch.cat([padded[:, :-2], x, padded[:, 2:]], -1))


class Trunk(nn.Module):
    """The temporal residual network of all backbones, which differ in `activation`."""

    def __init__(
        self, in_channels: int, config: DroneModelConfig, activation: Callable[[], nn.Module]
    ) -> None:
        super().__init__()
        width = config.width
        self.stem = nn.Sequential(TimeLinear(in_channels, width), activation())
        self.blocks = nn.ModuleList(
            nn.Sequential(TimeLinear(width, width), activation(), TimeLinear(width, width))
            for _ in range(config.blocks)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return x


def _build_zero_linear(in_channels: int, out_channels: int) -> lie.Linear:
    """Build a zero-initialised layer, so that an untrained backbone predicts A = 0."""
    layer = lie.Linear(in_channels, out_channels)
    nn.init.zeros_(layer.weight)
    return layer


def limit_norm(A: Tensor, max_norm: float = MAX_BRANCH_NORM) -> Tensor:
    """Smoothly limit the Frobenius norm of `A` (..., 3, 3) to `max_norm`.

    This keeps polynomial terms from dominating the linear shortcut on out-of-distribution inputs.
    """
    return A * (1 + A.square().sum((-2, -1), keepdim=True) / max_norm**2).rsqrt()


class ReLN(nn.Module):
    """Reductive Lie Neurons, with the vector's so(3) lift and the matrices as channels of gl(3)."""

    def __init__(self, config: DroneModelConfig, matrix_count: int) -> None:
        super().__init__()
        self.trunk = Trunk(1 + matrix_count, config, lambda: lie.Gate(GL3, config.width))
        self.trunk.stem.append(lie.Bracket(GL3, config.width))
        # Without a product, skew inputs could not give A a symmetric part.
        self.product = lie.Product(GL3, config.width, config.width)
        self.readout = _build_zero_linear(2 * config.width, 1)
        self.shortcut = _build_zero_linear(1 + matrix_count, 1)

    def forward(self, v: Tensor, matrices: Sequence[Tensor]) -> Tensor:
        inputs = GL3.features(torch.stack([lie.skew(v), *matrices], -3))
        x = self.trunk(inputs)
        branch = self.readout(torch.cat([x, self.product(x)], -1))
        return limit_norm(GL3.hat(branch[..., 0])) + GL3.hat(self.shortcut(inputs)[..., 0])


class VectorReLU(nn.Module):
    """The ReLU of Vector Neurons, which removes the component of x that opposes a learned direction d."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.direction = lie.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        d = self.direction(x)
        return x + (-(x * d).sum(-2, keepdim=True)).relu() / (d.square().sum(-2, keepdim=True) + 1e-6) * d


class VectorNeurons(nn.Module):
    """Vector Neurons on the vector and the eigenvectors. An MLP of eigenvalues scales the readout (G.3)."""

    def __init__(self, config: DroneModelConfig, matrix_count: int) -> None:
        super().__init__()
        axis_count = 3 * matrix_count
        self.trunk = Trunk(1 + axis_count, config, lambda: VectorReLU(config.width))
        channels = 1 + axis_count + config.width
        self.readout = _build_zero_linear(channels, 1 + channels)
        if matrix_count:
            self.gains = nn.Sequential(nn.Linear(axis_count, 32), nn.ReLU(), nn.Linear(32, 1 + channels))

    def forward(self, v: Tensor, matrices: Sequence[Tensor]) -> Tensor:
        decompositions = [_compute_oriented_axes(C, v) for C in matrices]
        inputs = torch.cat([v[..., None], *(axes for _, axes in decompositions)], -1)
        x = torch.cat([inputs, self.trunk(inputs)], -1)
        vectors = self.readout(x)
        if matrices:
            eigenvalues = torch.cat([values for values, _ in decompositions], -1)
            vectors = vectors * (1 + self.gains(eigenvalues)[..., None, :])
        outer = vectors[..., 1:] @ x.mT
        return lie.skew(vectors[..., 0]) + limit_norm((outer + outer.mT) / 2)


def _compute_oriented_axes(C: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the eigenvalues of `C`, and eigenvectors oriented along `v` (G.5), or zero if degenerate."""
    values, axes = torch.linalg.eigh(C)
    distinct = ((values[..., None] - values[..., None, :]).abs() < 1e-5).sum(-1) == 1
    return values, axes * (matvec(axes.mT, v).sign() * distinct)[..., None, :]


class ResNet(nn.Module):
    """The baseline without symmetry, in which every component is a channel."""

    def __init__(self, config: DroneModelConfig, matrix_count: int) -> None:
        super().__init__()
        in_channels = 3 + 9 * matrix_count
        self.trunk = Trunk(in_channels + 1, config, nn.ReLU)
        self.readout = _build_zero_linear(config.width, 9)
        self.shortcut = _build_zero_linear(in_channels, 9)

    def forward(self, v: Tensor, matrices: Sequence[Tensor]) -> Tensor:
        inputs = torch.cat([v, *(C.flatten(-2) for C in matrices)], -1)
        x = self.trunk(nn.functional.pad(inputs, (0, 1), value=1.0))  # the constant channel gives biases
        return limit_norm(GL3.hat(self.readout(x))) + GL3.hat(self.shortcut(inputs))
