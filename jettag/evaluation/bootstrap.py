"""The significance of differences between taggers, from a paired bootstrap and the variance over seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jettag.evaluation.metrics import (
    SCALAR_TITLES,
    SIGNAL_EFFICIENCIES,
    TIE_TOLERANCE,
    build_rejection_titles,
    is_maximized,
)
from jettag.evaluation.roc import Roc
from jettag.evaluation.scores import Scores

FAMILY_SIGNIFICANCE_LEVEL = 0.05  # for all metrics of a tagger together, by Bonferroni's correction


@dataclass(frozen=True)
class Difference:
    """One metric of one tagger, minus that of the baseline."""

    tagger: str
    metric: str
    value: float  # NaN if a rejection has only a lower limit
    error: float  # one standard deviation
    p_value: float  # two-sided
    better: bool
    tied: bool = False  # tied scores put the two cuts at different signal efficiencies
    significance_level: float = 0.01

    @property
    def verdict(self) -> str:
        if self.tied:
            return "not comparable"
        if self.p_value >= self.significance_level:
            return "not resolved"
        return "better" if self.better else "worse"


class WeightedMetrics:
    """The metrics of `scores` as a function of the jets' weights. The logits are sorted only once.

    It returns mistag rates instead of rejections, because they are always finite.
    """

    def __init__(self, scores: Scores, efficiencies: Sequence[float] = SIGNAL_EFFICIENCIES) -> None:
        self._efficiencies = efficiencies
        per_jet = np.stack([scores.losses(), scores.predict_classes() == scores.labels])
        self._per_jet = per_jet if scores.probabilistic else per_jet * np.nan
        binary = scores.binary()
        _, ranks = np.unique(binary.logits, return_inverse=True)
        # Consecutive ranks that hold only one class are merged into a group, which changes no metric.
        purity = np.bincount(ranks, binary.labels) / np.bincount(ranks)
        merged_ranks = np.cumsum(np.append(False, (purity[1:] != purity[:-1]) | (purity[1:] % 1 > 0)))
        groups, self._group_indices = np.unique(2 * merged_ranks[ranks] + binary.labels, return_inverse=True)
        self._ranks = groups // 2
        self._is_signal = groups % 2 == 1

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        sums = np.bincount(self._group_indices, weights)
        if min(sums[self._is_signal].sum(), sums[~self._is_signal].sum()) <= 0:  # as in a small replica
            return np.full(len(SCALAR_TITLES) + len(self._efficiencies), np.nan)
        roc = Roc(self._is_signal, self._ranks, sums)
        loss, accuracy = self._per_jet @ weights / sums.sum()
        return np.array([loss, accuracy, roc.unrestricted_auc, *roc.compute_mistag_rate(self._efficiencies)])


def compute_differences(
    taggers: Mapping[str, Sequence[Scores]],
    replica_count: int,
    efficiencies: Sequence[float] = SIGNAL_EFFICIENCIES,
    backgrounds: Mapping[str, Mapping[str, Sequence[Scores]]] | None = None,
) -> list[Difference]:
    """Test each metric of each tagger against the first. `taggers` has each seed's scores on the same jets.

    All taggers share `replica_count` bootstrap replicas. The variance over seeds is added as in Welch's test.
    `backgrounds` has the `taggers` on each background, whose AUC and rejections are tested too.
    """
    titles = SCALAR_TITLES | build_rejection_titles(efficiencies)
    differences = _test_metrics(taggers, replica_count, efficiencies, titles)
    metric_count = len(titles)
    for name, subsets in (backgrounds or {}).items():
        names = {key: f"{name}: {title}" for key, title in titles.items() if key not in ("loss", "accuracy")}
        differences += _test_metrics(subsets, replica_count, efficiencies, names)
        metric_count += len(names)
    significance_level = FAMILY_SIGNIFICANCE_LEVEL / metric_count
    return [replace(difference, significance_level=significance_level) for difference in differences]


def _test_metrics(
    taggers: Mapping[str, Sequence[Scores]],
    replica_count: int,
    efficiencies: Sequence[float],
    titles: Mapping[str, str],
) -> list[Difference]:
    """Return the differences of the metrics that are keys of `titles`."""
    from scipy.special import stdtr

    baseline, *others = taggers
    sample = taggers[baseline][0].binary()
    replicas = _compute_replicas(taggers, sample.jet_weights, replica_count, efficiencies)
    keys = [*SCALAR_TITLES, *map(str, efficiencies)]  # in the order of the metrics axis
    min_rate = 1 / np.count_nonzero(sample.labels == 0)
    differences = []
    for name in others:
        for key, title in titles.items():
            index = keys.index(key)
            pair = [replicas[name][:, :, index], replicas[baseline][:, :, index]]
            value, error, degrees_of_freedom = _compute_paired_difference(*pair)
            if np.isnan(value):
                continue
            p_value = 2 * stdtr(degrees_of_freedom, -abs(value) / error) if error else value == 0
            better = value > 0 if is_maximized(key) else value < 0
            tied = False
            if key not in SCALAR_TITLES:
                # The test uses mistag rates, which are closer to normal, and the table shows rejections. A
                # replica in which no background jet passes counts as passing one.
                rejections = [1 / np.where(rates <= 0, min_rate, rates) for rates in pair]
                value, error, _ = _compute_paired_difference(*rejections)
                if not all((rates[0] > 0).all() for rates in pair):
                    value = error = np.nan
                seeds = [*taggers[name], *taggers[baseline]]
                tied = bool(np.ptp([_find_efficiency(seed, float(key)) for seed in seeds]) >= TIE_TOLERANCE)
            differences.append(Difference(name, title, value, error, float(p_value), better, tied))
    return differences


def _compute_replicas(
    taggers: Mapping[str, Sequence[Scores]],
    weights: np.ndarray,
    replica_count: int,
    efficiencies: Sequence[float],
) -> dict[str, np.ndarray]:
    """Return each tagger's metrics, (1 + replicas, seeds, metrics). Row 0 is the observed sample."""
    rng = np.random.default_rng(0)
    functions = {
        name: [WeightedMetrics(seed, efficiencies) for seed in seeds] for name, seeds in taggers.items()
    }
    results: dict[str, list[list[np.ndarray]]] = {name: [] for name in taggers}
    jet_count = len(weights)
    for replica in range(1 + replica_count):
        counts = np.bincount(rng.integers(jet_count, size=jet_count), minlength=jet_count) if replica else 1
        for name, seeds in functions.items():
            results[name].append([compute_metrics(weights * counts) for compute_metrics in seeds])
    return {name: np.array(rows) for name, rows in results.items()}


def _compute_paired_difference(values: np.ndarray, baseline: np.ndarray) -> tuple[float, float, float]:
    """Return the difference, its error and the degrees of freedom. Both inputs are (1 + replicas, seeds)."""
    differences = values.mean(1) - baseline.mean(1)
    if np.isnan(differences[0]):
        return np.nan, np.nan, np.nan
    terms = [(np.nanvar(differences[1:], ddof=1), len(differences) - 2)]  # variance, degrees of freedom
    for seeds in (values[0], baseline[0]):
        if len(seeds) > 1:
            terms.append((seeds.var(ddof=1) / len(seeds), len(seeds) - 1))
    variance = sum(term for term, _ in terms)
    degrees_of_freedom = variance**2 / (sum(term**2 / degrees for term, degrees in terms) or 1)
    return float(differences[0]), float(np.sqrt(variance)), float(degrees_of_freedom)


def _find_efficiency(scores: Scores, target: float) -> float:
    """Return the signal efficiency of the cut for `target`, which differs only if scores are tied."""
    binary = scores.binary()
    point = binary.roc().find_signal_point(target)
    return point.efficiency if (binary.logits[binary.labels == 1] == point.threshold).sum() > 1 else target
