"""The classical baseline: a Kalman smoother that takes the reported covariances as exact."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.linalg import lapack

from jettag.experiments.drone.flights import Flight
from jettag.experiments.drone.tracks import compute_track_errors


@dataclass(frozen=True)
class KalmanSmoother:
    """A smoother whose prior is that velocity differences of `order` are white noise of deviation `step` m/s.

    Order 1 is the constant-velocity model, 2 constant acceleration and 3 constant jerk.
    """

    order: int
    step: float

    def __call__(self, velocities: np.ndarray, covariances: np.ndarray) -> np.ndarray:
        """Compute the Rauch–Tung–Striebel estimate (samples, 3) for a flat prior, by a banded solve."""
        precisions = np.linalg.inv(covariances)
        solve = build_smoothing_solver(precisions, {self.order: self.step**-2})
        return solve(np.einsum("tij,tj->ti", precisions, velocities))


def build_smoothing_solver(
    precisions: np.ndarray, stiffness: Mapping[int, np.ndarray | float]
) -> Callable[[np.ndarray], np.ndarray]:
    """Factorise P + Σₖ DₖᵀSₖDₖ, and return the function b ↦ (P + Σₖ DₖᵀSₖDₖ)⁻¹·b on arrays (..., samples, 3).

    P is `precisions` (..., samples, 3, 3), and Dₖ takes differences of order k in time. Sₖ is `stiffness[k]`:
    a scalar, or (..., samples − k). If the matrix is numerically singular, the function returns NaN.
    """
    *batch_shape, sample_count, _, _ = precisions.shape
    # LAPACK's lower band storage: bands[d, ..., t, i] is the entry d rows below diagonal entry 3t + i.
    bands = np.zeros((3 * max(stiffness) + 1, *batch_shape, sample_count, 3))
    for row, column in zip(*np.tril_indices(3), strict=True):
        bands[row - column, ..., column] = precisions[..., row, column]
    for order, weights in stiffness.items():
        stencil = np.diff(np.eye(order + 1), order)[:, 0]
        for row, column in zip(*np.tril_indices(order + 1), strict=True):
            entries = np.expand_dims(stencil[row] * stencil[column] * weights, -1)
            bands[3 * (row - column), ..., column : sample_count - order + column, :] += entries
    factor, status = lapack.dpbtrf(bands.reshape(len(bands), -1), lower=True)
    if status:
        factor.fill(np.nan)
    return lambda b: lapack.dpbtrs(factor, b.ravel(), lower=True)[0].reshape(b.shape)


def tune_smoother(flights: Sequence[Flight]) -> KalmanSmoother:
    """Select the smoother with the lowest ATE on `flights`, by grid search over `order` and `step`."""
    grid = product((1, 2, 3), (0.0125, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8))
    # The differences of a smooth flight decrease by a factor of about 20 with each order.
    smoothers = (KalmanSmoother(order, step / 20 ** (order - 1)) for order, step in grid)
    return min(smoothers, key=lambda smoother: compute_track_errors(smoother, flights)["ate"])
