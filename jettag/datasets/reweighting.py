"""Jet weights that give all classes the same spectrum."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from jettag.config.schema import StrictConfig
from jettag.datasets.dataset import JetDataset
from jettag.errors import JettagError

MAX_BINS = 1000  # of one variable
MAX_TOTAL_BINS = 1_000_000


def _count_bins(bins: int | list[float]) -> int:
    return bins if isinstance(bins, int) else len(bins) - 1


def _validate_bins(bins: int | list[float]) -> int | list[float]:
    if not (0 < _count_bins(bins) <= MAX_BINS and (isinstance(bins, int) or (np.diff(bins) > 0).all())):
        raise ValueError(f"needs 1 to {MAX_BINS} bins, as a number or as a list of increasing edges")
    return bins


Bins = Annotated[int | list[float], AfterValidator(_validate_bins)]


class ReweightingConfig(StrictConfig):
    """Histogram reweighting, which gives every class the same fraction of its weight in each bin."""

    # The bins in jet pT: a number of equal bins over the training range, or their edges in GeV.
    pt: Bins = 1
    # The bins in jet mass, given as for `pt`.
    mass: Bins = 1
    # Additional per-jet expressions to reweight in, each with its bins.
    over: dict[str, Bins] = {}
    # The target spectrum: uniform over the bins, or that of the first class.
    like: Literal["flat", "first"] = "flat"
    # Whether jets outside the edges get zero weight, or are counted in the outermost bins.
    outside: Literal["drop", "edge"] = "drop"
    # The maximum of a bin's factor, relative to the factor of an average bin.
    limit: float = Field(default=20.0, ge=1)
    # In place of `limit`, cap the factors at that of the bin at this percentile of occupancy, as weaver does.
    percentile: float | None = Field(default=None, ge=0, le=100)
    # Conditions that define the groups to reweight, in place of the classes.
    groups: list[str] = []
    # The relative total weight of each class or group. By default, they are equal.
    shares: list[PositiveFloat] = []

    @model_validator(mode="after")
    def _check_total_bins(self) -> Self:
        if (bin_count := math.prod(map(_count_bins, self._binnings))) > MAX_TOTAL_BINS:
            raise ValueError(f"has {bin_count:,} bins in all, which is more than {MAX_TOTAL_BINS:,}")
        return self

    @property
    def columns(self) -> list[str]:
        """The per-jet expressions that must be read."""
        return [*self.over, *self.groups]

    @property
    def _binnings(self) -> list[int | list[float]]:
        return [self.pt, self.mass, *self.over.values()]

    def compute_weights(self, datasets: Sequence[JetDataset], fit_rows: np.ndarray) -> list[np.ndarray]:
        """Return the weight of every jet of each dataset, with factors fitted on `fit_rows` of the first."""
        group_count = len(self.groups) or max(int(dataset.labels.max()) for dataset in datasets) + 1
        fractions = np.array(self.shares or np.ones(group_count))
        if len(fractions) != group_count:
            raise JettagError(f"data.flatten.shares has {len(fractions)} numbers for {group_count} groups.")
        fractions = fractions / fractions.sum()
        variables = zip(self._binnings, self._read_variables(datasets[0]), strict=True)
        edges = [_compute_edges(bins, values[fit_rows]) for bins, values in variables]
        bin_indices = [self._find_bins(dataset, edges) for dataset in datasets]
        bin_count = group_count * math.prod(len(axis_edges) - 1 for axis_edges in edges)
        fit_weights = datasets[0].read_array("weights")[fit_rows]
        histogram = np.bincount(bin_indices[0][fit_rows] + 1, fit_weights, bin_count + 1)[1:]
        spectra = histogram.reshape(group_count, -1)
        factors = np.zeros(spectra.shape)
        for spectrum, group_factors, fraction in zip(spectra, factors, fractions, strict=True):
            if (nonempty := spectrum > 0).any():
                group_factors[nonempty] = self._compute_factors(spectrum[nonempty], spectra[0, nonempty])
                group_factors *= fraction * len(fit_rows) / ((group_factors * spectrum).sum() or 1)
        bin_factors = np.append(factors, 0)  # the last is for the bin index -1
        return [
            dataset.read_array("weights") * bin_factors[indices]
            for dataset, indices in zip(datasets, bin_indices, strict=True)
        ]

    def _compute_factors(self, spectrum: np.ndarray, first_spectrum: np.ndarray) -> np.ndarray:
        target = np.ones(len(spectrum)) if self.like == "flat" else first_spectrum.clip(0)
        factors = target / spectrum
        if self.percentile is None or not factors.any():
            return np.minimum(factors, self.limit * target.sum() / spectrum.sum())
        if self.like == "first":
            return np.minimum(factors, np.percentile(factors[factors > 0], 100 - self.percentile))
        populated = spectrum[spectrum > np.median(spectrum) / 100]
        return np.minimum(factors, 1 / np.percentile(populated, self.percentile))

    def _read_variables(self, dataset: JetDataset) -> list[np.ndarray]:
        return [*map(dataset.read_array, ("pt", "mass")), *(dataset.columns[name] for name in self.over)]

    def _find_bins(self, dataset: JetDataset, edges: Sequence[np.ndarray]) -> np.ndarray:
        """Return each jet's flat index in a histogram of (group, variables...), or -1 if it has none."""
        indices = dataset.labels.astype(np.int64)
        has_bin = np.ones(len(dataset), bool)
        if self.groups:
            membership = np.stack([dataset.columns[condition] > 0 for condition in self.groups])
            indices = membership.argmax(0)
            has_bin = membership.max(0)
        for values, axis_edges in zip(self._read_variables(dataset), edges, strict=True):
            bins = np.digitize(values, axis_edges) - 1
            clipped_bins = bins.clip(0, len(axis_edges) - 2)
            has_bin &= (bins == clipped_bins) | (self.outside == "edge")
            indices = indices * (len(axis_edges) - 1) + clipped_bins
        return np.where(has_bin, indices, -1)


def _compute_edges(bins: int | list[float], values: np.ndarray) -> np.ndarray:
    if isinstance(bins, list):
        return np.array(bins)
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0, 1)
    return np.r_[-np.inf, np.linspace(low, high, bins + 1)[1:-1], np.inf]
