"""The paper's readout, optionally followed by a local weighted fit of a parabola.

The skew part of the backbone's A corrects the velocity (Eq. 46). A sample's weight matrix in the fit is
exp(2·(A + Aᵀ)).
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from jettag import lie
from jettag.experiments.drone.backbones import DroneModelConfig, approximate_exp, matvec
from jettag.lie.algebra import trace

WINDOW_RADIUS = 24  # of a local mean or fit, in samples
MAX_LOG_WEIGHT = 30.0  # bounds the norm of a log weight matrix, to prevent overflow


class LocalFit(nn.Module):
    """Maps velocities (batch, time, 3) and covariances (batch, time, 3, 3) to velocity estimates."""

    def __init__(self, config: DroneModelConfig) -> None:
        super().__init__()
        self.covariance = config.covariance
        self.fit = config.fit
        self.backbone = config.build_backbone(int(config.covariance != "none"))
        self.log_width = nn.Parameter(torch.tensor(2.0))  # of the Gaussian window, in samples
        self.receptive_radius = 3 * WINDOW_RADIUS + 2 * config.blocks + 1  # in samples

    def forward(self, velocities: Tensor, covariances: Tensor) -> Tensor:
        # The backbone's inputs are standardised locally, so it is independent of speed and units.
        deviations = velocities - _compute_local_mean(velocities)
        scale = (_compute_local_mean(deviations.square().sum(-1, keepdim=True)) + 1e-12).sqrt()
        A = self.backbone(deviations / scale, self._normalise_covariances(covariances))
        corrected = velocities + scale * lie.unskew(A)
        return self.fit_parabola(corrected.double(), 2 * (A + A.mT).double()).to(A) if self.fit else corrected

    def _normalise_covariances(self, C: Tensor) -> list[Tensor]:
        if self.covariance == "none":
            return []
        if self.covariance == "plain":
            return [C / _compute_local_mean(trace(C))[..., None, None]]
        logarithm = lie.log_covariance(C)
        log_scale = _compute_local_mean(trace(logarithm) / 3)
        return [(logarithm - log_scale[..., None, None] * torch.eye(3).to(C)) / 4]

    def fit_parabola(self, velocities: Tensor, log_weights: Tensor) -> Tensor:
        """Fit a parabola to `velocities` (batch, time, 3) around each sample, and return its value there.

        It uses least squares with weights exp(`log_weights`), (batch, time, 3, 3), in a Gaussian window.
        """
        norm = torch.linalg.matrix_norm(log_weights, keepdim=True)
        weights = approximate_exp(log_weights * MAX_LOG_WEIGHT / norm.clamp_min(MAX_LOG_WEIGHT))
        lags = _build_lags(weights) / self.log_width.exp()
        windows = [torch.exp(-(lags**2) / 2) * lags**power for power in range(5)]
        moments = [_convolve(weights, window) for window in windows]
        weighted_velocities = matvec(weights, velocities)
        normal = torch.cat([torch.cat(moments[row : row + 3], -1) for row in range(3)], -2)
        # The ridge keeps the normal equations solvable for flights of one or two samples.
        ridge = 1e-14 * trace(normal)[..., None, None] * torch.eye(9).to(normal)
        sums = torch.cat([_convolve(weighted_velocities, window) for window in windows[:3]], -1)
        return torch.linalg.solve_ex(normal + ridge, sums).result[..., :3]


def _compute_local_mean(x: Tensor) -> Tensor:
    window = torch.exp(-((3 * _build_lags(x) / WINDOW_RADIUS) ** 2) / 2)
    return _convolve(x, window) / _convolve(x.new_ones(1, x.shape[1], *[1] * (x.ndim - 2)), window)


def _build_lags(reference: Tensor) -> Tensor:
    return torch.arange(-WINDOW_RADIUS, WINDOW_RADIUS + 1).to(reference)


def _convolve(x: Tensor, window: Tensor) -> Tensor:
    """Convolve along time with zero padding. A banded matrix product is four times as fast as `conv1d`."""
    length = x.shape[1]
    padded = pad(x[..., None].flatten(2).mT, (WINDOW_RADIUS, WINDOW_RADIUS + -length % WINDOW_RADIUS))
    band = pad(window, (WINDOW_RADIUS - 1, WINDOW_RADIUS - 1)).unfold(0, WINDOW_RADIUS, 1).flip(1)
    blocks = padded.unfold(-1, 3 * WINDOW_RADIUS, WINDOW_RADIUS).contiguous() @ band
    return blocks.flatten(-2)[..., :length].mT.reshape(x.shape)
