"""Bias, resolution and coverage of a regressed per-jet quantity."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jettag.evaluation.roc import TAIL_PROBABILITY, compute_weighted_quantile, restrict_metric

# Standard errors for normal residuals, in units of σ / √jets.
BIAS_ERROR_FACTOR = 1.253
RESOLUTION_ERROR_FACTOR = 0.962


@dataclass(frozen=True)
class RegressionMetrics:
    """Metrics of one target, in the target's unit. They are None if no jet has a true value."""

    jets: int
    bias: float | None = None  # the median of the residuals, predicted minus true
    resolution: float | None = None  # the half-width of the central 68.3% of the residuals
    coverage: float | None = None  # the fraction of residuals within the predicted sigma, ideally 68.3%


class Regressed(NamedTuple):
    """The true value, prediction and predicted uncertainty of one target, each of shape (jets,).

    The metrics exclude jets whose `truth` or `predicted` is not finite.
    """

    truth: np.ndarray
    predicted: np.ndarray
    sigma: np.ndarray

    def select(self, rows: np.ndarray) -> Regressed:
        """Return the jets at `rows`, which is a mask or an array of indices."""
        return Regressed(*(values[rows] for values in self))

    def metrics(self, weights: np.ndarray | None = None) -> RegressionMetrics:
        """Compute the bias, resolution and coverage, with optional per-jet `weights`."""
        with np.errstate(invalid="ignore"):
            residuals = np.subtract(self.predicted, self.truth, dtype=float)
        weights = np.ones(len(residuals)) if weights is None else weights
        valid = np.isfinite(residuals) & (weights != 0)
        residuals, weights, sigma = (values[valid] for values in (residuals, weights, self.sigma))
        if weights.sum() <= 0:
            return RegressionMetrics(len(residuals))
        quantiles = [TAIL_PROBABILITY, 0.5, 1 - TAIL_PROBABILITY]
        low, bias, high = compute_weighted_quantile(residuals, weights, quantiles)
        is_covered = np.abs(residuals) <= sigma
        coverage = float(np.average(is_covered, weights=weights)) if np.isfinite(sigma).any() else None
        coverage = coverage and restrict_metric("coverage", coverage, weights)
        return RegressionMetrics(len(residuals), float(bias), float(high - low) / 2, coverage)
