"""The ROC curve of one signal against one background, with working points and confidence intervals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from jettag.errors import JettagError
from jettag.evaluation.formatting import format_interval

TAIL_PROBABILITY = 0.158655  # of a normal distribution beyond one standard deviation, on one side
NEIGHBOR_FACTOR = 20  # the spread of weights is estimated from this many times as many jets as pass a cut

MAX_OVERSHOOT = 0.25  # of a metric beyond its range, in a sample of a few jets

Interval = tuple[np.ndarray, np.ndarray, np.ndarray]  # value, lower limit, upper limit


@dataclass(frozen=True)
class WorkingPoint:
    """The tightest cut that reaches a target efficiency.

    For a target signal efficiency, `value` is the background rejection (1 / mistag rate), or None if no
    background passes. For a target mistag rate, `value` is the signal efficiency. `low` and `high` bound its
    68% interval. `threshold` is a logit, `passing` is the unweighted count of background jets that pass, and
    `efficiency` is the efficiency that the cut reaches, which tied scores can raise above the target.
    """

    value: float | None
    low: float
    high: float | None
    threshold: float
    passing: int
    efficiency: float


def count_effective_jets(weights: np.ndarray) -> float:
    """Return Kish's effective sample size, (Σw)² / Σw², or 0 if the sum of `weights` is negative."""
    return float(max(weights.sum(), 0) ** 2 / (np.square(weights).sum() or 1))


def restrict_metric(
    name: str, value: float, weights: np.ndarray | None, source: str = "", upper_limit: float = 1.0
) -> float:
    """Return `value`, a weighted metric called `name`, clipped to its range from 0 to `upper_limit`.

    Negative `weights` can take it outside. Raise JettagError if that is by more than a statistical
    fluctuation, because the weights then describe no distribution. `source` names the jets.
    """
    clipped = float(np.clip(value, 0, upper_limit))
    if weights is None or not abs(value - clipped) > 0:
        return clipped
    if abs(value - clipped) > max(count_effective_jets(weights), MAX_OVERSHOOT**-2) ** -0.5:
        raise JettagError(
            f"{source or 'Cannot evaluate'}: its negative weights ({np.count_nonzero(weights < 0):,} jets) "
            f"outweigh the positive ones at some scores, which gives the impossible {name} {value:.3g}. Give "
            "more jets, or weights that are not negative, such as weight=abs(COLUMN) in the mapping."
        )
    return clipped


def compute_weighted_quantile(values: np.ndarray, weights: np.ndarray, quantiles: ArrayLike) -> np.ndarray:
    """Return the smallest of `values` at which the cumulative weight reaches each of `quantiles`.

    Unlike in `np.quantile`, individual `weights` may be negative.
    """
    order = np.argsort(values)
    cumulative = np.maximum.accumulate(np.cumsum(weights[order]) / weights.sum())
    return np.asarray(values[order[np.searchsorted(cumulative, quantiles).clip(max=len(order) - 1)]])


def _compute_interval(
    passed_sum: np.ndarray, passed_sumw2: np.ndarray, total_sum: ArrayLike, total_sumw2: ArrayLike
) -> Interval:
    """Return a weighted fraction and its limits, from sums of weights and of squared weights (`sumw2`).

    The limits are Wilson's, for the number of unweighted jets that would give the same variance. At a
    fraction of 0 or 1, they are Clopper–Pearson limits for the effective number of jets.
    """
    fraction = np.clip(passed_sum / total_sum, 0, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = (1 - fraction) ** 2 * passed_sumw2 + fraction**2 * (total_sumw2 - passed_sumw2)
        variance = variance / np.square(total_sum)
        inverse_count = variance / (fraction * (1 - fraction))
        center = (fraction + inverse_count / 2) / (1 + inverse_count)
        half_width = np.sqrt(variance + inverse_count**2 / 4) / (1 + inverse_count)
    clopper_pearson = 1 - TAIL_PROBABILITY ** (total_sumw2 / np.square(total_sum))
    # Weights of both signs can sum to zero and still have a variance.
    boundary_width = np.hypot(clopper_pearson, np.sqrt(np.abs(variance))).clip(max=1)
    low = np.select([fraction == 0, fraction == 1], [0, 1 - boundary_width], center - half_width)
    high = np.select([fraction == 0, fraction == 1], [boundary_width, 1], center + half_width)
    return fraction, low, high


def _compute_weight_moments(weights: np.ndarray) -> np.ndarray:
    """Return (w ≠ 0, |w|, w², ln |w|) for each jet, with the shape (4, jets)."""
    magnitude = np.abs(weights)
    return np.array([magnitude > 0, magnitude, magnitude**2, np.log(np.where(magnitude > 0, magnitude, 1))])


def _estimate_sumw2(moments: np.ndarray, reference_moments: np.ndarray) -> np.ndarray:
    """Return the sum of squared weights of a subset, raised towards the prediction of a larger reference set.

    Both arguments are sums over jets of `_compute_weight_moments`. Rare large weights dominate the variance
    of a heavy-tailed distribution, so a subset without them underestimates both its rate and its error. The
    prediction is scaled by the ratio of the geometric means, which is robust and follows a trend in the
    weights. The exponent 2/3 gives 68% coverage for log-normal weights up to σ = 2.5.
    """
    count, abs_sum, sumw2, log_sum = moments
    reference_count, reference_abs_sum, reference_sumw2, reference_log_sum = reference_moments
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = np.exp(log_sum / count - reference_log_sum / reference_count)
        expected = abs_sum * reference_sumw2 / reference_abs_sum * scale
        return np.asarray(sumw2 * np.fmax(expected / sumw2, 1) ** (2 / 3))


@dataclass(frozen=True)
class Efficiency:
    """The weighted fraction of jets that pass a fixed cut, with its 68% interval."""

    value: float
    low: float
    high: float
    passing: int  # the unweighted count

    @classmethod
    def from_mask(cls, passed: np.ndarray, weights: np.ndarray) -> Efficiency:
        """Measure the fraction of jets where `passed` is true. `weights` must have a positive sum."""
        moments = _compute_weight_moments(weights)
        passed_moments = moments[:, passed].sum(1)
        total_moments = moments.sum(1)
        sumw2 = _estimate_sumw2(passed_moments, total_moments)
        total_sumw2 = total_moments[2] - passed_moments[2] + sumw2
        value, low, high = _compute_interval(weights[passed].sum(), sumw2, weights.sum(), total_sumw2)
        return cls(float(value), float(low), float(high), int(passed.sum()))

    def __str__(self) -> str:
        return format_interval(self.value, self.low, self.high, percent=True)


class _EfficiencyCurve:
    """The jets of one class that pass each threshold.

    `counts` has the unweighted count at each threshold. `weights` are the jets', by descending logit.
    """

    def __init__(self, counts: np.ndarray, weights: np.ndarray | None) -> None:
        self.counts = counts
        self._weights = weights
        self.sums = counts if weights is None else np.append(0, np.cumsum(weights))[counts]
        # Negative weights make the curve non-monotonic. A cut is where it first reaches an efficiency.
        self.efficiencies = np.maximum.accumulate(self.sums / self.sums[-1]).clip(0, 1)

    @cached_property
    def _cumulative_moments(self) -> np.ndarray:
        return np.cumsum(_compute_weight_moments(np.append(0, np.asarray(self._weights))), axis=1)

    def find_cut(self, efficiency: ArrayLike) -> np.ndarray:
        return np.searchsorted(self.efficiencies, np.clip(np.subtract(efficiency, 1e-12), 1e-300, 1))

    def compute_sumw2(self, cut_index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sums of squared weights of the jets that pass the cuts, and of all jets."""
        count = self.counts[cut_index]
        total = self.counts[-1]
        if self._weights is None:
            return count, total
        moments = self._cumulative_moments
        sumw2 = _estimate_sumw2(moments[:, count], moments[:, np.minimum(NEIGHBOR_FACTOR * count, total)])
        return sumw2, sumw2 + moments[2, total] - moments[2, count]

    def compute_efficiency(self, other: _EfficiencyCurve, target: np.ndarray) -> Interval:
        """Return this class's efficiency and its limits, where `other` has the efficiency `target`.

        The limits combine the counting error of this class with the uncertainty of the threshold, which
        dominates when `other` has few jets.
        """
        cut_index = other.find_cut(target)
        sumw2, total_sumw2 = self.compute_sumw2(cut_index)
        value, low, high = _compute_interval(self.sums[cut_index], sumw2, self.sums[-1], total_sumw2)
        typical_weight = total_sumw2 / self.sums[-1]
        sumw2, total_sumw2 = other.compute_sumw2(cut_index)
        target_error = np.sqrt((1 - target) ** 2 * sumw2 + target**2 * (total_sumw2 - sumw2)) / other.sums[-1]
        # The slope of the curve is measured over ±2σ, where it is less noisy than over ±1σ.
        odds_ratio = np.exp(np.minimum(2 * target_error / np.maximum(target * (1 - target), 1e-9), 30))
        shifted_targets = (target * r / (1 - target + target * r) for r in (odds_ratio, 1 / odds_ratio))
        looser, tighter = (self.sums[other.find_cut(shifted)].clip(0) for shifted in shifted_targets)
        log_error = np.log((looser + typical_weight) / (tighter + typical_weight)) / 4
        with np.errstate(divide="ignore", invalid="ignore"):
            low = np.where(value > 0, value * np.exp(-np.hypot(np.log(value / low), log_error)), 0)
            high = np.where(value > 0, value * np.exp(np.hypot(np.log(high / value), log_error)), high)
        return value, low, high.clip(max=1)


class Roc:
    """The ROC curve of `logits`, given the mask `is_signal` and optional `weights`, each of shape (jets,).

    `thresholds` are the distinct logits in descending order. `signal` and `background` are the sums of the
    weights that pass each threshold. Both classes must have a positive total weight. `name` identifies
    the jets in messages.
    """

    def __init__(
        self, is_signal: np.ndarray, logits: np.ndarray, weights: np.ndarray | None = None, name: str = ""
    ) -> None:
        self.name = name
        self._weights = weights
        order = np.argsort(logits)[::-1]
        logits = logits[order]
        is_signal = is_signal[order]
        tie_ends = np.flatnonzero(np.append(logits[1:] != logits[:-1], True))
        self.thresholds = logits[tie_ends]
        self._signal, self._background = (
            _EfficiencyCurve(np.cumsum(mask)[tie_ends], None if weights is None else weights[order[mask]])
            for mask in (is_signal, ~is_signal)
        )
        self.signal = self._signal.sums
        self.background = self._background.sums

    @property
    def auc(self) -> float:
        """The probability that a signal jet outranks a background jet, where a tie counts as one half."""
        return restrict_metric("AUC", self.unrestricted_auc, self._weights, self.name)

    @property
    def unrestricted_auc(self) -> float:
        """`auc`, which negative weights may take outside [0, 1]."""
        signal_above = self.signal - np.diff(self.signal, prepend=0) / 2
        background_steps = np.diff(self.background / self.background[-1], prepend=0)
        return float(signal_above @ background_steps / self.signal[-1])

    def compute_mistag_rate(self, efficiency: ArrayLike) -> np.ndarray:
        """Return the background efficiency at each signal `efficiency`, without limits."""
        return np.asarray(self.background[self._signal.find_cut(efficiency)] / self.background[-1])

    def compute_rejection(self, efficiency: ArrayLike) -> Interval:
        """Return the rejection at each signal `efficiency` and its limits: inf if no background passes."""
        rate, low, high = self._background.compute_efficiency(self._signal, np.asarray(efficiency, float))
        with np.errstate(divide="ignore"):
            return 1 / rate, 1 / high, 1 / low

    def find_signal_point(self, efficiency: float) -> WorkingPoint:
        """Return the working point at a signal `efficiency`. Its value is the background rejection."""
        return self._build_point(self._signal, efficiency, self.compute_rejection(efficiency))

    def find_background_point(self, mistag_rate: float) -> WorkingPoint:
        """Return the working point at a `mistag_rate`. Its value is the signal efficiency."""
        interval = self._signal.compute_efficiency(self._background, np.asarray(mistag_rate))
        return self._build_point(self._background, mistag_rate, interval)

    def _build_point(self, curve: _EfficiencyCurve, target: float, interval: Interval) -> WorkingPoint:
        value, low, high = interval
        cut_index = curve.find_cut(target)
        return WorkingPoint(
            value=float(value) if np.isfinite(value) else None,
            low=float(low),
            high=float(high) if np.isfinite(high) else None,
            threshold=float(self.thresholds[cut_index]),
            passing=int(self._background.counts[cut_index]),
            efficiency=float(curve.efficiencies[cut_index]),
        )
