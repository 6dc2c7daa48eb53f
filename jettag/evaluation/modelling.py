"""How well simulation describes data: the result of `jettag.data_mc`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import hist
import numpy as np
from scipy import stats

from jettag.evaluation.scale_factors import encode_edges, encode_number, format_p_value
from jettag.evaluation.table import Table, TabularResult
from jettag.evaluation.template_fit import compute_deviance


@dataclass(frozen=True)
class Distribution:
    """One variable's histograms. `simulation` has one for each process, already normalised."""

    data: hist.Hist
    simulation: Mapping[str, hist.Hist]
    is_scaled_to_data: bool  # which costs one degree of freedom

    @property
    def edges(self) -> np.ndarray:
        return np.asarray(self.data.axes[0].edges)

    @property
    def values(self) -> np.ndarray:
        """The simulated yields, (processes, bins)."""
        return np.array([histogram.values() for histogram in self.simulation.values()])

    @property
    def variances(self) -> np.ndarray:
        return np.array([histogram.variances() for histogram in self.simulation.values()])

    @cached_property
    def goodness_of_fit(self) -> dict[str, float]:
        """The likelihood-ratio `chi2` with the errors of both samples, its `ndof` and `p_value`."""
        counts, variances = self.data.values(), self.variances.sum(0)
        if not variances.any():
            return {"chi2": np.nan, "ndof": 0, "p_value": np.nan}
        chi2 = compute_deviance(counts, self.values.sum(0), variances)
        ndof = int(np.count_nonzero(counts + variances)) - self.is_scaled_to_data
        return {"chi2": chi2, "ndof": ndof, "p_value": float(stats.chi2.sf(chi2, ndof))}


class ClusteredHistogram:
    """A histogram with the covariance of its bins, for entries that come in groups, as constituents do.

    The bins lie between the inner `edges` and are open at both ends. One more holds the non-finite values.
    """

    def __init__(self, edges: np.ndarray) -> None:
        self.edges = edges
        self.values = np.zeros(len(edges) + 2)
        self.covariance = np.zeros((len(self.values), len(self.values)))
        self.weight_moments = np.zeros(2)  # Σw and Σw² over the jets

    def fill(self, values: np.ndarray, counts: np.ndarray, weights: np.ndarray) -> None:
        """Add `values`, of which jet `i` has `counts[i]` consecutive ones, each with `weights[i]`."""
        bin_count = len(self.values)
        indices = np.where(np.isfinite(values), np.searchsorted(self.edges, values, "right"), bin_count - 1)
        indices += np.repeat(np.arange(len(counts)) * bin_count, counts)
        rows = (
            np.bincount(indices, minlength=len(counts) * bin_count).reshape(-1, bin_count) * weights[:, None]
        )
        self.values += rows.sum(0)
        self.covariance += rows.T @ rows
        self.weight_moments += weights.sum(), weights @ weights

    @property
    def effective_jet_count(self) -> float:
        return float(self.weight_moments[0] ** 2 / self.weight_moments[1])

    def compute_shape(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the fraction of the entries in each bin, and the covariance of these fractions."""
        total = self.values.sum() or 1  # a collection may be empty
        fractions = self.values / total
        jacobian = (np.eye(len(fractions)) - fractions[:, None]) / total
        return fractions, jacobian @ self.covariance @ jacobian.T


@dataclass(frozen=True)
class InputModelling:
    """The comparison of one input's shape. `distance` is the fraction of its entries that is misplaced."""

    data: ClusteredHistogram
    simulation: ClusteredHistogram
    distance: float
    chi2: float
    ndof: int

    @classmethod
    def from_histograms(cls, data: ClusteredHistogram, simulation: ClusteredHistogram) -> InputModelling:
        (observed, data_covariance), (expected, covariance) = data.compute_shape(), simulation.compute_shape()
        # Under the hypothesis, both samples estimate one covariance. Pooling them protects sparse bins.
        data_count, simulated_count = data.effective_jet_count, simulation.effective_jet_count
        pooled = data_covariance * data_count / simulated_count + covariance * simulated_count / data_count
        eigenvalues, eigenvectors = np.linalg.eigh(pooled)
        is_free = eigenvalues > max(1e-10 * eigenvalues.max(), 1e-24)  # the fractions add up to 1
        chi2 = (((observed - expected) @ eigenvectors[:, is_free]) ** 2 / eigenvalues[is_free]).sum()
        distance = np.abs(observed - expected).sum() / 2
        return cls(data, simulation, float(distance), float(chi2), int(is_free.sum()))

    @property
    def p_value(self) -> float:
        return float(stats.chi2.sf(self.chi2, self.ndof))

    @property
    def significance(self) -> float:
        """The p-value in standard deviations, by Fisher's approximation, which does not underflow."""
        if not self.ndof:  # a constant in both samples
            return np.inf if self.distance > 1e-9 else 0.0
        return max(float(np.sqrt(2 * self.chi2) - np.sqrt(2 * self.ndof - 1)), 0.0)


@dataclass(frozen=True, repr=False)
class DataComparison(TabularResult):
    """`distributions` by expression, and the model's `inputs` by name, from the worst to the best modelled.

    `yields` are the jets of each process, which include the factor `scale`.
    """

    distributions: Mapping[str, Distribution]
    inputs: Mapping[str, InputModelling]
    data_jets: int
    yields: Mapping[str, float]
    scale: float
    score_name: str
    notes: Sequence[str] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the JSON file."""
        variables = {
            name: {key: encode_number(value) for key, value in item.goodness_of_fit.items()}
            | {
                "edges": encode_edges(item.edges.tolist()),
                "data": item.data.values().tolist(),
                "simulation": dict(zip(item.simulation, item.values.tolist(), strict=True)),
                "simulation_error": np.sqrt(item.variances.sum(0)).tolist(),
            }
            for name, item in self.distributions.items()
        }
        keys = ("distance", "significance", "chi2", "ndof", "p_value")
        inputs = {
            name: {key: encode_number(getattr(item, key)) for key in keys}
            for name, item in self.inputs.items()
        }
        totals = {"data_jets": self.data_jets, "yields": self.yields, "scale": self.scale}
        return {"variables": variables, "inputs": inputs, **totals, "notes": self.build_footnotes()}

    def build_tables(self) -> list[Table]:
        yields = {**self.yields, "All simulation": sum(self.yields.values()), "Data": self.data_jets}
        variable_rows = [
            [name, f"{fit['chi2']:.1f} / {fit['ndof']}", format_p_value(fit["p_value"])]
            for name, item in self.distributions.items()
            if (fit := item.goodness_of_fit)
        ]
        input_rows = [
            [name, f"{item.significance:.1f}σ", f"{item.distance:.1%}", f"{item.chi2:.1f} / {item.ndof}"]
            for name, item in self.inputs.items()
        ]
        return [
            Table(["process", "jets"], [[name, f"{value:,.1f}"] for name, value in yields.items()]),
            Table(["variable", "χ² / ndof", "p-value"], variable_rows),
            Table(["input, worst first", "significance", "distance", "χ² / ndof"], input_rows),
        ]

    def build_footnotes(self) -> list[str]:
        notes = [f"The score is {self.score_name}."]
        for name, item in self.distributions.items():
            # Values are clipped to the edges, so the overflow bin holds only NaN.
            observed, *expected = (x.values(flow=True)[-1] for x in (item.data, *item.simulation.values()))
            if observed or any(expected):
                notes.append(
                    f"`{name}` is NaN for {observed:,.0f} jets of the data and {sum(expected):,.1f} of the "
                    "simulation, which its histogram and χ² omit."
                )
        return [*notes, *self.notes]
