"""A differentiable Kalman smoother whose precisions are predicted by an equivariant network.

A first smoothing pass without learned parameters gives residuals. From these and the reported covariances C,
the backbone predicts a symmetric S, and a sample's precision is C^(-1/2)·exp(S)·C^(-1/2). Since S is bounded,
a sample with a large reported covariance always has a small weight.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor, nn
from torch.nn.functional import pad

from jettag.experiments.drone.backbones import DroneModelConfig, approximate_exp, limit_norm, matvec
from jettag.experiments.drone.kalman import build_smoothing_solver
from jettag.lie.algebra import trace

SHORT_DECAY, LONG_DECAY = 6, 120  # the decay lengths of local means, in samples
ROUGHNESS_LAG = 16  # the number of samples over which a change of velocity exceeds the noise
INITIAL_STIFFNESS = (0.01, 100.0, 1e5)  # penalties on differences of order 1, 2 and 3, times the roughness
INITIAL_DOF = 8.0  # the degrees of freedom of the Student's t weights that suppress outliers
MAX_CORRECTION_NORM = 8.0  # bounds the norm of S


class Smoother(nn.Module):
    """Maps velocities (batch, time, 3) and covariances (batch, time, 3, 3) to velocity estimates."""

    receptive_radius = 20 * LONG_DECAY  # in samples; more distant inputs have a negligible effect

    def __init__(self, config: DroneModelConfig) -> None:
        super().__init__()
        self.covariance = config.covariance
        self.backbone = config.build_backbone(3 if config.covariance == "none" else 5)
        self.log_stiffness = nn.Parameter(torch.tensor(INITIAL_STIFFNESS).log())
        self.log_freedom = nn.Parameter(torch.tensor(INITIAL_DOF).log())

    def forward(self, velocities: Tensor, covariances: Tensor) -> Tensor:
        if velocities.shape[1] <= len(INITIAL_STIFFNESS):
            return velocities
        v = velocities.double()
        C = torch.eye(3).to(v).expand_as(covariances) if self.covariance == "none" else covariances.double()
        noise_scale, roughness = _estimate_scales(v, trace(C))
        variances, axes = torch.linalg.eigh(C)
        whitening = axes * (variances * noise_scale[..., None]).rsqrt()[..., None, :] @ axes.mT

        # Two iterations of reweighted least squares give the whitened residuals z.
        precisions = whitening @ whitening
        stiffness = v.new_tensor(INITIAL_STIFFNESS) / roughness[..., None]
        z = torch.zeros_like(v)
        for _ in range(2):
            weights = _compute_student_weights(z, v.new_tensor(INITIAL_DOF))
            z = matvec(whitening, v - smooth_velocities(v, weights * precisions, stiffness))

        vector, *matrices = (x.to(velocities) for x in self._compute_features(z, variances, axes))
        A = self.backbone(vector, matrices).double()
        weights = _compute_student_weights(z, self.log_freedom.exp())
        correction = approximate_exp(limit_norm(A + A.mT, MAX_CORRECTION_NORM)) * weights
        stiffness = self.log_stiffness.exp() / roughness[..., None]
        return smooth_velocities(v, whitening @ correction @ whitening, stiffness).to(velocities)

    def _compute_features(self, z: Tensor, variances: Tensor, axes: Tensor) -> list[Tensor]:
        """Compute a vector and symmetric matrices, all dimensionless and at most logarithmic in outliers."""
        identity = torch.eye(3).to(z)
        squared_norm = z.square().sum(-1, keepdim=True)
        clipped = z * (1 + squared_norm / 16).rsqrt()
        scatter = _compute_local_mean(clipped[..., None] * clipped[..., None, :], SHORT_DECAY) - identity / 2
        magnitude = (squared_norm / 4).log1p()[..., None] * identity
        features = [clipped / 2, magnitude, scatter, identity.expand_as(scatter)]
        if self.covariance == "none":
            return features
        log_variances = variances.log()
        log_scale = log_variances.mean(-1, keepdim=True)
        relative = log_variances - _compute_local_mean(log_scale)
        reported = relative.sigmoid() if self.covariance == "plain" else relative / 4
        # Large residuals along the low-variance axes indicate that the reported covariance is too elongated.
        anisotropy = (log_variances - log_scale) / 4
        mismatch = _compute_local_mean((matvec(axes.mT, clipped).square() * anisotropy).sum(-1, keepdim=True))
        spectra = reported, mismatch * anisotropy
        return features + [axes * spectrum[..., None, :] @ axes.mT for spectrum in spectra]


def smooth_velocities(velocities: Tensor, precisions: Tensor, stiffness: Tensor) -> Tensor:
    """Compute the x that minimises Σ (x − v)ᵀP(x − v) + Σₖ sₖ·|Dₖx|², where Dₖ takes k-th differences.

    v is `velocities` (batch, time, 3), P is `precisions` (batch, time, 3, 3), and s is `stiffness`
    (batch, time, orders).
    """
    penalties = {order: s[:, order:] for order, s in enumerate(stiffness.unbind(-1), 1)}
    penalty_arrays = {order: s.numpy(force=True) for order, s in penalties.items()}
    solve = build_smoothing_solver(precisions.numpy(force=True), penalty_arrays)

    def take_newton_step(x: Tensor) -> Tensor:
        gradient = matvec(precisions, x - velocities)
        for order, s in penalties.items():
            weighted_differences = pad(s[..., None] * x.diff(order, 1), (0, 0, order, order))
            gradient = gradient + (-1) ** order * weighted_differences.diff(order, 1)
        return x - _Solve.apply(solve, gradient)

    # The first step reaches the minimum. The second carries its derivative and corrects rounding errors.
    with torch.no_grad():
        minimum = take_newton_step(velocities)
    return take_newton_step(minimum)


class _Solve(torch.autograd.Function):
    """Applies `solve`, a constant symmetric linear map on NumPy arrays."""

    @staticmethod
    def forward(ctx: Any, solve: Callable[[np.ndarray], np.ndarray], b: Tensor) -> Tensor:
        ctx.solve = solve
        return torch.from_numpy(solve(b.numpy(force=True))).to(b)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _Solve.apply(ctx.solve, gradient)


def _compute_student_weights(z: Tensor, dof: Tensor) -> Tensor:
    return ((dof + 3) / (dof + z.square().sum(-1)))[..., None, None]


def _estimate_scales(v: Tensor, traces: Tensor) -> tuple[Tensor, Tensor]:
    """Estimate the noise scale and the roughness around each sample, both (batch, time).

    The noise scale is the actual over the reported variance, and the roughness is the squared change of
    velocity in a time step. They make the smoother independent of the unit of length and the noise level.
    """
    # Third differences consist almost entirely of noise.
    reported = traces.unfold(1, 4, 1) @ traces.new_tensor([1, 9, 9, 1])
    variance_ratios = v.diff(3, 1).square().sum(-1) / reported
    noise_scale = _compute_robust_mean(variance_ratios, 1 / reported, 3) / 0.6 + 1e-24
    lag = min(ROUGHNESS_LAG, v.shape[1] - 1)
    changes = (v[:, lag:] - v[:, :-lag]).square().sum(-1)
    typical_change = _compute_robust_mean(changes, 1 / (traces[:, lag:] + traces[:, :-lag]), lag)
    return noise_scale, (typical_change + noise_scale / _compute_local_mean(1 / traces)) / lag**2


def _compute_robust_mean(squares: Tensor, weights: Tensor, padding: int) -> Tensor:
    """Compute a weighted local power mean with exponent 1/4, `padding` samples longer than `squares`."""
    ends = (padding // 2, padding - padding // 2)
    weighted_roots = pad(squares**0.25 * weights, ends)
    return (_compute_local_mean(weighted_roots) / _compute_local_mean(pad(weights, ends))) ** 4


def _compute_local_mean(x: Tensor, decay_length: float = LONG_DECAY) -> Tensor:
    """Average along time, without gradient, in a two-sided exponential window, whose tails span long gaps."""
    decay = math.exp(-1 / decay_length)

    def convolve(values: np.ndarray) -> np.ndarray:
        forward, backward = (lfilter([1], [1, -decay], series, 1) for series in (values, values[:, ::-1]))
        return forward + backward[:, ::-1] - values

    window_sums = convolve(np.ones((1, x.shape[1], *[1] * (x.ndim - 2))))
    return torch.from_numpy(convolve(x.numpy(force=True)) / window_sums).to(x)
