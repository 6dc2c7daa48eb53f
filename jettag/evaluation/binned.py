"""Efficiencies in bins of a per-jet variable, and mass sculpting."""

from dataclasses import dataclass

import numpy as np

from jettag.errors import JettagError
from jettag.evaluation.binning import Binning
from jettag.evaluation.metrics import BinMetrics
from jettag.evaluation.roc import Efficiency, Roc
from jettag.evaluation.scores import Scores, check_scores

DEFAULT_BIN_COUNT = 5
MASS_BIN_COUNT = 30
BASELINE_SAMPLE_COUNT = 20  # random subsets behind `MassSculpting.baseline_distance`


def select_by_efficiency(binary: Scores, efficiency: float) -> np.ndarray:
    """Return a mask of the jets of two-class scores that pass the cut with this signal `efficiency`."""
    return binary.logits >= binary.roc().find_signal_point(efficiency).threshold


def select_by_mistag_rate(binary: Scores, mistag_rate: float) -> np.ndarray:
    """Return a mask of the jets that pass the cut with this `mistag_rate`, on `mistag` if there is one."""
    if binary.mistag is not None:
        return np.asarray(binary.mistag < mistag_rate)
    return binary.logits >= binary.roc().find_background_point(mistag_rate).threshold


def compute_quantile_edges(values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the edges of up to `bin_count` equally populated bins: half-integers for integer `values`."""
    values = values[np.isfinite(values)]
    edges = np.quantile(values, np.linspace(0, 1, bin_count + 1))
    if (values % 1 == 0).all() or edges[0] == edges[-1]:
        edges = np.append(edges[:-1].round() - 0.5, edges[-1].round() + 0.5)
    return np.unique(edges)


def resolve_edges(
    binning: Binning, values: np.ndarray, source: str, bin_count: int = DEFAULT_BIN_COUNT
) -> np.ndarray:
    """Return the edges of `binning`, or else of `bin_count` quantiles of `values`.

    An infinite edge is replaced by the extreme of `values`, or its bin is dropped if it is empty. `source`
    names the jets in messages.
    """
    values = values[np.isfinite(values)]
    if not len(values):
        raise JettagError(f"{source}: no jet has a finite `{binning.expression}`.")
    if not binning.edges:
        return compute_quantile_edges(values, bin_count)
    edges = np.array(binning.edges)
    if not ((values >= edges[0]) & (values <= edges[-1])).any():
        raise JettagError(
            f"{source}: `{binning.expression}` is between {values.min():.4g} and {values.max():.4g}, so "
            f"no jet is in the bins from {edges[0]:g} to {edges[-1]:g}. Correct the bin edges or their unit."
        )
    finite = edges[np.isfinite(edges)]
    lowest = min(values.min(), finite.min(initial=np.inf))
    highest = max(np.nextafter(values.max(), np.inf), finite.max(initial=-np.inf))
    return np.unique(edges.clip(lowest, highest))


def group_by_bin(values: np.ndarray, edges: np.ndarray) -> list[np.ndarray]:
    """Return the indices of the `values` in each bin. The last bin includes its upper edge."""
    bin_numbers = np.searchsorted(edges, values, "right") - (values == edges[-1])
    return [np.flatnonzero(bin_numbers == number) for number in range(1, len(edges))]


def compute_binned_efficiency(
    values: np.ndarray, passed: np.ndarray, weights: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    """Return the efficiency of the mask `passed` in bins of `values`, and its limits, with shape (3, bins).

    A bin without a positive sum of `weights` is NaN.
    """
    result = np.full((3, len(edges) - 1), np.nan)
    for index, rows in enumerate(group_by_bin(values, edges)):
        if weights[rows].sum() > 0:
            efficiency = Efficiency.from_mask(passed[rows], weights[rows])
            result[:, index] = efficiency.value, efficiency.low, efficiency.high
    return result


def _build_roc(binary: Scores, rows: np.ndarray) -> Roc | None:
    """Return the ROC curve of the jets at the indices `rows`, or None if they lack one of the classes."""
    is_signal = binary.labels[rows] == 1
    weights = None if binary.weights is None else binary.weights[rows]
    if np.bincount(is_signal, weights, 2).min() <= 0:
        return None
    return Roc(is_signal, binary.logits[rows], weights)


def compute_mistag_profile(
    binary: Scores, values: np.ndarray, edges: np.ndarray, efficiency: float, per_bin_cut: bool
) -> np.ndarray:
    """Return the mistag rate in bins of `values` (jets,) and its limits, with shape (3, bins).

    The cut has the signal `efficiency` inclusively, or with `per_bin_cut` in every bin.
    """
    if not per_bin_cut:
        rows = binary.labels == 0
        passed = select_by_efficiency(binary, efficiency)
        return compute_binned_efficiency(values[rows], passed[rows], binary.jet_weights[rows], edges)
    profile = np.full((3, len(edges) - 1), np.nan)
    for index, rows in enumerate(group_by_bin(values, edges)):
        if roc := _build_roc(binary, rows):
            rejection, low, high = roc.compute_rejection(efficiency)
            profile[:, index] = 1 / rejection, 1 / high, 1 / low
    return profile


def compute_binned_metrics(scores: Scores, binning: Binning, efficiency: float) -> list[BinMetrics]:
    """Measure the working point with the signal `efficiency` in each bin of `binning`."""
    binary = scores.binary()
    values = binary.get_column(binning.expression)
    edges = resolve_edges(binning, values, scores.name)
    passed = select_by_efficiency(binary, efficiency)
    weights = binary.jet_weights
    is_signal = binary.labels == 1
    backgrounds = binary.backgrounds or {binary.background_name: ~is_signal}

    def measure_cut(rows: np.ndarray) -> Efficiency | None:
        return Efficiency.from_mask(passed[rows], weights[rows]) if weights[rows].sum() > 0 else None

    bins = []
    for index, rows in enumerate(group_by_bin(values, edges)):
        mistag_rates = {}
        rejections = {}
        for name, mask in backgrounds.items():
            mistag_rates[name] = measure_cut(rows[mask[rows]])
            roc = _build_roc(binary, rows[mask[rows] | is_signal[rows]])
            rejections[name] = roc.find_signal_point(efficiency) if roc else None
        low, high = edges[index : index + 2].tolist()
        bins.append(
            BinMetrics(low, high, len(rows), measure_cut(rows[is_signal[rows]]), mistag_rates, rejections)
        )
    return bins


@dataclass(frozen=True, eq=False)
class MassSculpting:
    """The background's mass spectrum `before` and `after` a cut, each normalized to unit sum."""

    edges: np.ndarray  # without the user's edges, the last bin includes the overflow
    before: np.ndarray
    after: np.ndarray
    ratio: np.ndarray  # `after` / `before` and its limits, (3, bins)
    passing: int  # the unweighted count of background jets
    distance: float  # Jensen–Shannon, base 2: 0 for equal spectra, 1 for disjoint ones, NaN if no jet passes
    baseline_distance: float  # the mean `distance` of random subsets of `passing` jets: the noise floor


def mass_sculpting(
    scores: Scores, efficiency: float = 0.5, *, rate: float | None = None, against: str | Binning = "mass"
) -> MassSculpting:
    """Measure how a cut changes the background's spectrum in the column `against`, or `COLUMN:EDGE,...`.

    The cut has the mistag rate `rate` if that is given, and otherwise the signal efficiency `efficiency`.
    """
    from scipy.spatial.distance import jensenshannon

    check_scores(scores)
    binary = scores.binary()
    binning = Binning.parse(against)
    mass = binary.get_column(binning.expression)
    is_background = (binary.labels == 0) & np.isfinite(mass)
    if not is_background.any():
        raise scores.make_error(f"no background jet has a finite {binning.expression}.")
    if binning.edges:
        edges = resolve_edges(binning, mass[is_background], scores.name)
        is_background &= (mass >= edges[0]) & (mass <= edges[-1])
    else:
        edges = np.histogram_bin_edges(np.quantile(mass[is_background], [0, 0.998]), MASS_BIN_COUNT)
    passed = select_by_mistag_rate(binary, rate) if rate else select_by_efficiency(binary, efficiency)
    passed = passed[is_background]
    mass = mass[is_background]
    weights = binary.jet_weights[is_background]
    bin_indices = (np.searchsorted(edges, mass, "right") - 1).clip(0, len(edges) - 2)

    def compute_spectrum(rows: np.ndarray | slice) -> np.ndarray:
        sums = np.bincount(bin_indices[rows], weights[rows], len(edges) - 1).clip(0)
        return sums / (sums.sum() or np.nan)

    before = compute_spectrum(slice(None))
    after = compute_spectrum(passed)
    passed_count = int(passed.sum())
    rng = np.random.default_rng(0)
    subsets = (rng.choice(len(mass), passed_count, replace=False) for _ in range(BASELINE_SAMPLE_COUNT))
    baseline = float(np.mean([jensenshannon(before, compute_spectrum(rows), base=2) for rows in subsets]))
    distance = float(jensenshannon(before, after, base=2))
    ratio = compute_binned_efficiency(mass.clip(max=edges[-1]), passed, weights, edges)
    ratio /= np.average(passed, weights=weights) or np.nan
    return MassSculpting(edges, before, after, ratio, passed_count, distance, baseline)
