"""A model's domain: a summary of its training jets, and the test of a sample against it.

Every test flags single jets, and reports a violation only if most of the sample is flagged, and if so many
flags are improbable for any one class of the training jets. Small samples therefore pass.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field

from jettag.config.schema import StrictConfig
from jettag.data.jets import Collection, Jets
from jettag.data.kinematics import wrap_phi
from jettag.data.pipeline import get_pipeline
from jettag.data.preprocessing import Preprocessing

MIN_SAMPLE_SIZE = 8  # no test is significant with fewer jets
SCREENING_SIZE = 12
SCREENING_SLACK = 0.25  # is subtracted from the fraction of flagged jets that a violation requires
MAX_P_VALUE = 1e-6
FRACTION_MARGIN = 0.15  # is added to the training jets' flagged fraction, to allow for another detector

# A jet's extent is the largest ΔR from its axis to a constituent. Most jets nearly reach their radius.
EXTENT_MIN_PT = 0.5  # GeV; without its mass, the rapidity of a softer constituent is inaccurate
OUTLIER_GAP = 0.6  # in ΔR; a constituent this far beyond all others is a displaced track, and is ignored
RADIUS_QUANTILE = 0.85  # of the extents
NARROW_FACTOR = 1.5
WIDE_FACTOR = 1.3  # also the largest ratio of two known radii, which accepts R = 1.0 for R = 0.8
MAX_NARROW_FRACTION = 0.65  # above this, the training jets probably had several radii
PT_FACTOR = 2.0  # a jet is flagged if its pT is this far beyond the training range
SCALE_FACTOR = 3.0  # an input's median magnitude must be this far from that of every class
TAIL_FRACTION = 0.05  # of the training jets, on each side of the range of a per-object input
MAX_CONSTANT_FRACTION = 0.5  # above this, an input is a rare flag, which a veto may make constant
MAX_CONTINUOUS_MODE_FRACTION = 0.05  # a per-jet input with a more frequent value may be a fixed parameter


class InputSummary(StrictConfig):
    """The distribution of one input. A jet's magnitude is the geometric mean of its nonzero |values|."""

    magnitude_range: tuple[float, float] | None  # covers every class; None if all values are 0
    median_range: tuple[float, float] | None  # the lowest and highest median magnitude of a class
    # The largest fraction of a class's jets that have no value but the input's most frequent one.
    constant_fraction: float


class Domain(StrictConfig):
    """The jets that a model was trained on. The pT range and the calibrated range are in its card.

    The radius describes all constituents, and everything else those that pass the model's cuts.
    """

    radius: float | None = Field(default=None, gt=0)  # the jet radius, or None if it is unknown
    # The largest fractions of a class's jets whose extent is far below and far above `radius`.
    narrow_fraction: float = 0.5
    wide_fraction: float = 0.05
    features: dict[str, InputSummary] = {}  # by key of `Jets.features`
    columns: dict[str, InputSummary] = {}  # by key of `Jets.columns`
    collections: dict[str, dict[str, InputSummary]] = {}  # by collection, and then by feature
    # The cuts on constituents, and the pT range after them. They differ among an ensemble's members.
    selection: Preprocessing | None = None
    pt_range: tuple[float, float] | None = None

    @classmethod
    def fit(
        cls,
        jets: Jets,
        features: Sequence[str],
        columns: Sequence[str],
        collections: Mapping[str, Sequence[str]],
        radius: float | None = None,
        selection: Preprocessing | None = None,
    ) -> Self:
        """Summarise the named inputs of the usable `jets`. By default, `radius` is estimated from them."""
        jets = take_evenly(jets, len(jets), jets.counts > 0)
        labels = np.zeros(len(jets)) if jets.labels is None else jets.labels
        class_masks = [labels == label for label in np.unique(labels)]

        def summarise(objects: Jets | Collection, names: Sequence[str]) -> dict[str, InputSummary]:
            return {
                name: _summarise_input(objects.features[name], objects.offsets, class_masks) for name in names
            }

        extents = _compute_extents(jets)
        radius = radius or _estimate_radius(extents)
        return cls(
            radius=radius or None,
            narrow_fraction=_compute_max_fraction(extents < radius / NARROW_FACTOR, class_masks),
            wide_fraction=_compute_max_fraction(extents > radius * WIDE_FACTOR, class_masks),
            selection=selection,
            features=summarise(_apply_selection(jets, selection), features),
            columns={name: _summarise_input(jets.columns[name], None, class_masks) for name in columns},
            collections={name: summarise(jets.collections[name], keys) for name, keys in collections.items()},
        )

    def find_violations(
        self, jets: Jets, pt_range: tuple[float, float], radius: float | None = None
    ) -> list[Violation]:
        """Return the ways in which the usable `jets` are outside. `radius` is the jet radius, if known."""
        if radius and self.radius:
            is_smaller = radius < self.radius / WIDE_FACTOR and self.narrow_fraction < MAX_NARROW_FRACTION
            if is_smaller or radius > self.radius * WIDE_FACTOR:
                return [Violation(f"the jet radius is R = {radius:g}, but was {self.radius:g} in training")]
        jets = take_evenly(jets, len(jets), jets.counts > 0)
        if len(jets) < MIN_SAMPLE_SIZE:
            return []
        screening_sample = take_evenly(jets, SCREENING_SIZE)
        if not any(_SampleTest(screening_sample, is_screening=True).iter_violations(self, pt_range)):
            return []
        # Copies of a jet are not independent evidence.
        _, indices = np.unique(jets.total_pt.astype(np.float32), return_index=True)
        return list(_SampleTest(jets.take(indices)).iter_violations(self, pt_range))


class Violation(NamedTuple):
    """One way in which a sample is outside a domain."""

    description: str
    is_input: bool = False  # whether it concerns an input other than the momenta


def take_evenly(jets: Jets, max_count: int, mask: np.ndarray | None = None) -> Jets:
    """Return at most `max_count` evenly spaced `jets`, of those where `mask` is true."""
    indices = np.arange(len(jets)) if mask is None else np.flatnonzero(mask)
    if len(indices) > max_count:
        indices = indices[np.arange(max_count) * len(indices) // max_count]
    return jets if len(indices) == len(jets) else jets.take(indices)


@dataclass(frozen=True)
class _SampleTest:
    """Tests `jets`. With `is_screening`, it uses looser thresholds and ignores their significance."""

    jets: Jets
    is_screening: bool = False

    def iter_violations(self, domain: Domain, pt_range: tuple[float, float]) -> Iterator[Violation]:
        jets = self.jets
        if domain.radius:
            extents = _compute_extents(jets)
            is_narrow = self._is_excess(extents < domain.radius / NARROW_FACTOR, 0.97, domain.narrow_fraction)
            if is_narrow or self._is_excess(extents > domain.radius * WIDE_FACTOR, 0.5, domain.wide_fraction):
                yield Violation(
                    f"the constituents fill a jet radius of about R = {_estimate_radius(extents):g}, "
                    f"but {domain.radius:g} in training"
                )
        if domain.selection:
            jets = _apply_selection(jets, domain.selection)
            jets = jets[jets.counts > 0]
        low, high = domain.pt_range or pt_range
        pt = jets.total_pt
        if self._is_excess((pt < low / PT_FACTOR) | (pt > high * PT_FACTOR), 0.9, 0):
            yield Violation(
                f"the median pT is {np.median(pt):.4g} GeV, but was {low:g} to {high:g} in training"
            )
        groups = [("", domain.features, Collection(jets.offsets, jets.features))]
        groups += [("", domain.columns, Collection(np.arange(len(jets) + 1), jets.columns))]
        groups += [
            (f"{name}.", inputs, jets.collections[name]) for name, inputs in domain.collections.items()
        ]
        for prefix, summaries, objects in groups:
            for name in filter(objects.features.__contains__, summaries):
                if description := self._test_input(summaries[name], objects.features[name], objects.offsets):
                    yield Violation(f"`{prefix}{name}` {description}", is_input=True)

    def _test_input(self, summary: InputSummary, values: np.ndarray, offsets: np.ndarray) -> str | None:
        values = _replace_non_finite(values)
        is_constant = summary.constant_fraction < MAX_CONSTANT_FRACTION and (values == values[:1]).all()
        if is_constant and self._is_excess(np.ones(len(offsets) - 1, bool), 1, summary.constant_fraction):
            return f"is always {f'{values[0]:g}' if values.any() else '0 or missing'}, but varied in training"
        if not (summary.magnitude_range and summary.median_range):
            return None
        if summary.magnitude_range == (1, 1) and (abs(values) * (abs(values) - 1) == 0).all():
            return None  # a shortcut for flags and charges
        magnitudes = _compute_magnitudes(values, offsets)
        magnitudes = magnitudes[magnitudes > 0]
        low, high = summary.magnitude_range
        lowest_median, highest_median = summary.median_range
        is_small = magnitudes < min(low, lowest_median / SCALE_FACTOR)
        is_large = magnitudes > max(high, highest_median * SCALE_FACTOR)
        if not (self._is_excess(is_small, 0.5, 0) or self._is_excess(is_large, 0.5, 0)):
            return None
        actual = float(np.median(magnitudes))
        expected = math.sqrt(lowest_median * highest_median)
        return f"is typically {actual:.2g}, or {actual / expected:.2g} times the {expected:.2g} of training"

    def _is_excess(self, flags: np.ndarray, min_fraction: float, training_fraction: float) -> bool:
        """Whether `min_fraction` of `flags` are set, and that is significantly above `training_fraction`."""
        fraction = int(np.count_nonzero(flags)) / max(len(flags), 1)
        if self.is_screening:
            return fraction > min_fraction - SCREENING_SLACK
        expected = training_fraction + FRACTION_MARGIN
        if fraction < min_fraction or fraction <= expected:
            return False
        # Chernoff's bound on the binomial tail is exp(−n·KL).
        terms = (fraction, expected), (1 - fraction, 1 - expected)
        divergence = sum(p * math.log(p / q) for p, q in terms if p)
        return len(flags) * divergence > -math.log(MAX_P_VALUE)


def _apply_selection(jets: Jets, selection: Preprocessing | None) -> Jets:
    return get_pipeline(selection).select(jets) if selection else jets


def _summarise_input(
    values: np.ndarray, offsets: np.ndarray | None, class_masks: Sequence[np.ndarray]
) -> InputSummary:
    """`offsets` is None for a per-jet input, whose tails a cut may select, so its range has no tails."""
    is_per_jet = offsets is None
    offsets = np.arange(len(values) + 1) if offsets is None else offsets
    values = _replace_non_finite(values)
    distinct, counts = np.unique(values, return_counts=True)
    mode = distinct[counts.argmax()] if len(values) else 0
    constant_fraction = _compute_max_fraction(_sum_per_jet(values != mode, offsets) == 0, class_masks)
    if is_per_jet and constant_fraction > MAX_CONTINUOUS_MODE_FRACTION:
        constant_fraction = 1
    magnitudes = _compute_magnitudes(values, offsets)
    samples = [magnitudes[mask & (magnitudes > 0)] for mask in class_masks]
    tail = 0 if is_per_jet else TAIL_FRACTION
    quantiles = [np.quantile(sample, [tail, 0.5, 1 - tail]) for sample in samples if len(sample)]
    if not quantiles:
        return InputSummary(magnitude_range=None, median_range=None, constant_fraction=constant_fraction)
    lows, medians, highs = ([float(f"{value:.3g}") for value in row] for row in np.transpose(quantiles))
    return InputSummary(
        magnitude_range=(min(lows), max(highs)),
        median_range=(min(medians), max(medians)),
        constant_fraction=constant_fraction,
    )


def _compute_max_fraction(flags: np.ndarray, class_masks: Sequence[np.ndarray]) -> float:
    return round(max(float(flags[mask].mean()) for mask in class_masks), 3)


def _replace_non_finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0).astype(np.float64)


def _sum_per_jet(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    cumulative = np.zeros(len(values) + 1)
    np.cumsum(values, out=cumulative[1:])
    return cumulative[offsets[1:]] - cumulative[offsets[:-1]]


def _compute_magnitudes(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the geometric mean of each jet's nonzero |values|, or 0 if it has none."""
    is_zero = values == 0
    counts = _sum_per_jet(~is_zero, offsets)
    return np.exp(_sum_per_jet(np.log(abs(values) + is_zero), offsets) / np.maximum(counts, 1)) * (counts > 0)


def _compute_extents(jets: Jets) -> np.ndarray:
    """Return the largest distance in (rapidity, φ) from each jet's axis to one of its constituents."""
    energy, px, py, pz = np.concatenate([jets.totals, jets.p4]).T
    with np.errstate(all="ignore"):
        rapidity = np.arctanh(pz / energy)
        phi = np.arctan2(py, px)
        jet_count = len(jets)
        delta_y, delta_phi = (x[jet_count:] - x[:jet_count].repeat(jets.counts) for x in (rapidity, phi))
        squared = delta_y**2 + wrap_phi(delta_phi) ** 2
        is_valid = (px * px + py * py > EXTENT_MIN_PT**2)[jet_count:] & np.isfinite(squared)
    distances = np.sqrt(np.where(is_valid, squared, 0))
    largest = np.maximum.reduceat(distances, jets.offsets[:-1])
    second = np.maximum.reduceat(distances * (distances < largest.repeat(jets.counts)), jets.offsets[:-1])
    return np.where(largest - second > OUTLIER_GAP, second, largest)


def _estimate_radius(extents: np.ndarray) -> float:
    return round(float(np.quantile(extents, RADIUS_QUANTILE)), 1)
