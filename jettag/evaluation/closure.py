"""The closure test of a calibration: whether a cut on `mistag` has its nominal mistag rate in every bin."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from jettag.evaluation.binned import compute_quantile_edges, group_by_bin
from jettag.evaluation.formatting import format_measurement, format_rate
from jettag.evaluation.roc import count_effective_jets
from jettag.evaluation.table import Table, TabularResult

MAX_BIN_COUNT = 10
MIN_EXPECTED_PER_BIN = 10  # passing jets, so that a pull is approximately normal
SIGNIFICANCE_LEVEL = 0.01  # the closure test fails below this p-value


@dataclass(frozen=True)
class ClosureBin:
    """The background jets with `column` between `low` and `high`, or all of them if these are None."""

    column: str | None
    low: float | None
    high: float | None
    jets: int
    rate: float  # the observed mistag rate
    error: float  # its standard error at the nominal rate
    pull: float  # (observed − nominal) / error


@dataclass(frozen=True, repr=False)
class Closure(TabularResult):
    """The result of `jettag.calibrate`."""

    bins: Mapping[float, Sequence[ClosureBin]]  # by nominal rate: all jets, then the bins of each column
    notes: Sequence[str] = ()

    @classmethod
    def from_mistag(
        cls,
        mistag: np.ndarray,
        columns: Mapping[str, np.ndarray],
        weights: np.ndarray | None = None,
        rates: Sequence[float] = (0.01,),
        user_edges: Mapping[str, np.ndarray] | None = None,
    ) -> Closure:
        """Test `mistag < rate` for each of `rates`, in bins of each of `columns`.

        All arrays have a value for each background jet. A column without `user_edges` has quantile bins.
        """
        weights = np.ones(len(mistag)) if weights is None else weights
        bins: dict[float, list[ClosureBin]] = {rate: [] for rate in rates}
        for rate in rates:
            bin_count = int(min(count_effective_jets(weights) * rate // MIN_EXPECTED_PER_BIN, MAX_BIN_COUNT))
            regions: list[tuple[Any, Any, Any, np.ndarray]] = [(None, None, None, np.arange(len(mistag)))]
            for name, values in columns.items():
                if (edges := (user_edges or {}).get(name)) is None:
                    edges = compute_quantile_edges(values, bin_count) if bin_count > 1 else np.empty(0)
                for index, rows in enumerate(group_by_bin(values, edges) if len(edges) else ()):
                    regions.append((name, float(edges[index]), float(edges[index + 1]), rows))
            for column, low, high, rows in regions:
                if weights[rows].sum() > 0:
                    observed = float(np.average(mistag[rows] < rate, weights=weights[rows]))
                    error = (rate * (1 - rate) / count_effective_jets(weights[rows])) ** 0.5
                    pull = (observed - rate) / error
                    bins[rate].append(ClosureBin(column, low, high, len(rows), observed, error, pull))
        return cls(bins)

    def find_max_pull(self, rate: float) -> float:
        """Return the largest absolute pull among the bins of the working point `rate`."""
        return max(abs(region.pull) for region in self.bins[rate])

    def compute_p_value(self, rate: float) -> float:
        """Return the p-value of the worst bin of the working point `rate`, corrected for the number of bins.

        Each bin gets a binomial likelihood-ratio test, which unlike the pull is accurate at small counts.
        """
        p_values = []
        for region in self.bins[rate]:
            outcomes = [(region.rate, rate), (1 - region.rate, 1 - rate)]
            divergence = sum(p * math.log(p / q) for p, q in outcomes if p > 0)  # Kullback–Leibler
            p_values.append(math.erfc(math.sqrt(max(divergence, 0) * rate * (1 - rate)) / region.error))
        return 1 - (1 - min(p_values)) ** len(p_values)

    def to_dict(self) -> dict[str, Any]:
        """Return strict JSON values."""
        return {"closure": {str(rate): list(map(asdict, bins)) for rate, bins in self.bins.items()}}

    def build_tables(self) -> list[Table]:
        return [
            Table([f"mistag < {rate:g}", "jets", "mistag rate [%]", "pull"], list(map(_format_bin, bins)))
            for rate, bins in self.bins.items()
        ]

    def build_footnotes(self) -> list[str]:
        lines = list(self.notes)
        for rate in self.bins:
            p_value = self.compute_p_value(rate)
            statistics = f"the largest pull is {self.find_max_pull(rate):.1f} (p-value {p_value:.2g})"
            closes = p_value >= SIGNIFICANCE_LEVEL
            verdict = "It closes." if closes else "IT DOES NOT CLOSE. Calibrate on more jets."
            lines.append(f"At a mistag rate of {format_rate(rate)}, {statistics}. {verdict}")
        return lines


def _format_bin(region: ClosureBin) -> list[str]:
    name = f"{region.column} {region.low:.4g} to {region.high:.4g}" if region.column else "all"
    rate = format_measurement(100 * region.rate, 100 * region.error)
    return [name, f"{region.jets:,}", rate, f"{region.pull:+.1f}"]
