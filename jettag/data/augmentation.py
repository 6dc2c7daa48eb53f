"""Simulated detector, pile-up and shower effects, for `vary` and for data augmentation in training.

The host draws a few numbers for each jet, which fix its size before any constituent is dropped. The rest is a
function of those draws that runs in NumPy or torch, so a jet's changes depend on neither device nor batch.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from pydantic import Field

from jettag.config.schema import StrictConfig
from jettag.data.file_kinematics import update_file_kinematics
from jettag.data.impact_parameters import vary_impact_parameters
from jettag.data.jets import MAX_CONSTITUENTS, Jets
from jettag.data.kinematics import Array, compute_eta
from jettag.data.pipeline import select_constituents
from jettag.errors import JettagError
from jettag.expressions.offsets import compute_offsets, expand_ranges
from jettag.expressions.primitives import cast_array, take_rows
from jettag.expressions.program import ObjectLayout, PackedLayout

CHARGE_FEATURES = ("part_charge", "charge")
PID_FEATURES = ("part_pid", "pid")
# 0 is a calorimeter tower of Delphes. 1 and 2 are the forward towers of CMS.
NEUTRAL_PIDS = (0, 1, 2, 22, 111, 130, 310, 2112, 3122)
CHARGED_FRACTION = 0.6  # assumed of a jet's constituents if no feature gives their charge
RANDOM_TABLE_SIZE = 1 << 16
# The random numbers of each constituent, by their use.
UNIFORM_STREAMS = ("loss", "split", "area", "angle", "pt", "neutral")
NORMAL_STREAMS = ("resolution", "transverse", "longitudinal")


class JetDraws(NamedTuple):
    """The columns of the array that `AugmentationConfig.draw` returns. Each is (jets,) in float32."""

    original_count: Array
    split_count: Array
    soft_count: Array
    split_phase: Array  # below `original_count`: it selects the constituents that are split
    table_offset: Array  # the index in the random table of the first constituent's numbers
    factor: Array  # on all momenta
    resolution: Array
    loss_probability: Array
    threshold: Array
    ip_shift: Array
    ip_width: Array
    angle: Array  # by which the vectors of `rotate` turn
    parity: Array  # ±1, the factor on their second component before that


class AugmentationConfig(StrictConfig):
    """Random changes to the constituents of each jet. All are off by default."""

    # The relative shift of all momenta. Training draws either sign.
    scale: float = Field(default=0.0, gt=-1, lt=1)
    # The relative width by which each momentum is smeared.
    resolution: float = Field(default=0.0, ge=0, le=1)
    # The fraction of the charged constituents that is dropped.
    lost_tracks: float = Field(default=0.0, ge=0, le=1)
    # The pT in GeV below which constituents are dropped.
    threshold: float = Field(default=0.0, ge=0)
    # The fraction of the constituents that is split into two collinear ones.
    splits: float = Field(default=0.0, ge=0, le=1)
    # The number of soft neutral particles that are added to each jet.
    soft: int = Field(default=0, ge=0, le=1000)
    # The mean pT in GeV of the soft particles, whose spectrum is exponential.
    soft_pt: float = Field(default=0.7, gt=0)
    # The radius in (η, φ) of the cone that the soft particles fill uniformly.
    radius: float = Field(default=0.8, gt=0, le=3)
    # The relative shift of the tracks' impact parameters. Their errors stay. Training draws either sign.
    ip_scale: float = Field(default=0.0, gt=-1, lt=1)
    # The width by which each impact parameter is smeared, in units of its error.
    ip_resolution: float = Field(default=0.0, ge=0, le=10)
    # Pairs of per-constituent columns that are vectors across the jet axis, such as [[dphi, deta]]. All of a
    # jet's vectors get one random rotation and reflection. The momenta are unchanged.
    rotate: list[tuple[str, str]] = []
    # The fraction of the jets that training leaves unchanged.
    clean: float = Field(default=0.0, ge=0, le=1)

    def __bool__(self) -> bool:
        strengths = self.scale, self.resolution, self.lost_tracks, self.threshold, self.splits, self.soft
        return any((*strengths, self.ip_scale, self.ip_resolution, self.rotate))

    def apply(
        self, jets: Jets, rng: np.random.Generator, *, full: bool = False, truth_features: Sequence[str] = ()
    ) -> Jets:
        """Return the changed jets. See `draw` and `apply_draws`."""
        neutral_features = select_neutral_features(jets) if self.soft else {}
        return self.apply_draws(
            jets, self.draw(jets.counts, rng, full=full), neutral_features, truth_features
        )

    def draw(self, counts: np.ndarray, rng: np.random.Generator, *, full: bool = False) -> np.ndarray:
        """Return the `JetDraws` (jets, fields) of jets with `counts` constituents.

        With `full`, every change has its configured strength. Otherwise each jet draws each strength
        uniformly between zero and that.
        """
        strengths = np.ones((8, len(counts)))
        if not full:
            strengths = rng.random(strengths.shape)
            strengths[:2] = 2 * strengths[:2] - 1
            strengths *= rng.random(len(counts)) >= self.clean
        scale, ip_scale, ip_resolution, resolution, lost_tracks, threshold, splits, soft = strengths
        turns, mirrors = (
            rng.random((2, len(counts))) * strengths.any(0) if self.rotate else np.zeros((2, len(counts)))
        )
        split_counts = rng.binomial(counts, self.splits * splits) * (2 * counts <= MAX_CONSTITUENTS)
        soft_counts = np.minimum(np.rint(self.soft * soft), MAX_CONSTITUENTS - counts - split_counts)
        draws = JetDraws(
            original_count=counts,
            split_count=split_counts,
            soft_count=np.maximum(soft_counts, 0) * (counts > 0),
            split_phase=np.floor(rng.random(len(counts)) * counts),
            table_offset=rng.integers(RANDOM_TABLE_SIZE, size=len(counts)),
            factor=1 + self.scale * scale,
            resolution=self.resolution * resolution,
            loss_probability=self.lost_tracks * lost_tracks,
            threshold=self.threshold * threshold,
            ip_shift=self.ip_scale * ip_scale,
            ip_width=self.ip_resolution * ip_resolution,
            angle=2 * np.pi * turns,
            parity=np.where(mirrors > 0.5, -1, 1),
        )
        return np.stack(draws, 1, dtype=np.float32)

    def apply_draws(
        self,
        jets: Jets,
        draws: np.ndarray,
        neutral_features: Mapping[str, np.ndarray],
        truth_features: Sequence[str] = (),
    ) -> Jets:
        """Return `jets` with the changes `draws`. A jet that would lose all its constituents loses none.

        Soft particles copy random rows of `neutral_features`, but are NaN in `truth_features`.
        """
        if not self or not len(jets.p4):
            return jets
        counts = count_rows(draws)
        layout = PackedLayout(compute_offsets(counts), counts)
        rows = Augmentation(self, JetDraws(*draws.T), layout, expand_ranges(0, counts), get_random_table())
        with np.errstate(all="ignore"):  # a jet may have no axis
            p4, features, is_kept = rows.apply(jets.p4, jets.features, jets.offsets[:-1], neutral_features)
        for name in truth_features:
            features[name] = np.where(rows.is_soft, np.nan, features[name])
        varied = replace(jets, p4=p4, offsets=layout.offsets, features=features)
        return update_file_kinematics(jets, select_constituents(varied, is_kept))


@dataclass
class Augmentation:
    """The changes to some jets, in NumPy or torch.

    In `layout`, a jet has a row for each constituent, then for each copy that a split adds, and then for each
    soft particle. Dropped constituents keep their rows.
    """

    config: AugmentationConfig
    draws: JetDraws
    layout: ObjectLayout
    indices: Array  # (rows,): the index of each row within its jet
    random_table: Mapping[str, Array]  # from `get_random_table`

    def __post_init__(self) -> None:
        xp = self.layout.xp
        draws = self.draws
        self._counts = self._broadcast_integers(draws.original_count)
        added_indices = self.indices - self._counts
        self._is_original = added_indices < 0
        self.is_soft = self.indices >= self._broadcast_integers(draws.original_count + draws.split_count)
        self._sources = self.indices  # the index of the constituent whose values and random numbers a row has
        if self.config.splits:  # the split constituents are evenly spaced
            self._split_counts = self._broadcast_integers(draws.split_count)
            self._split_phases = self._broadcast_integers(draws.split_phase)
            parents = (added_indices * self._counts + self._split_phases) // self._split_counts.clip(min=1)
            self._sources = xp.where(self._is_original | self.is_soft, self.indices, parents)
        table_indices = self._broadcast_integers(draws.table_offset) + self._sources
        self._table_indices = table_indices & (RANDOM_TABLE_SIZE - 1)

    def apply(
        self, p4: Array, features: Mapping[str, Array], starts: Array, neutral_features: Mapping[str, Array]
    ) -> tuple[Array, dict[str, Array], Array]:
        """Return the momenta (rows, 4), the features (rows,), and the mask of the rows that are not dropped.

        The constituents of jet `i` begin at row `starts[i]` of `p4` and `features`.
        """
        config = self.config
        broadcast = self.layout.broadcast
        source_rows = (broadcast(starts) + self._sources).clip(max=len(p4) - 1)
        p4 = take_rows(p4, source_rows)
        varied = {name: take_rows(values, source_rows) for name, values in features.items()}
        if config.ip_scale or config.ip_resolution:
            pulls = None
            if config.ip_resolution:
                widths = broadcast(self.draws.ip_width)
                pulls = [widths * self._get_random(name) for name in ("transverse", "longitudinal")]
            varied = vary_impact_parameters(varied, broadcast(self.draws.ip_shift), pulls, self.layout.xp)
        if config.rotate:
            self._rotate_features(varied)

        factors = broadcast(self.draws.factor)
        if config.resolution:  # log-normal, so that momenta stay positive and keep their mean
            widths = broadcast(self.draws.resolution)
            factors = factors * self.layout.xp.exp(widths * (self._get_random("resolution") - widths / 2))
        is_kept = self._find_kept(p4, factors, varied)
        if config.splits:
            factors = factors * self._compute_split_fractions()
        varied_p4 = p4 * factors[:, None]
        if config.soft:
            varied_p4 = self._add_soft_particles(p4, varied_p4, varied, neutral_features)
            is_kept &= ~self.is_soft | (varied_p4[:, 0] < np.inf)  # a jet with a pT of 0 has no axis
        return varied_p4, varied, is_kept

    def _rotate_features(self, features: dict[str, Array]) -> None:
        xp = self.layout.xp
        jet_values = xp.cos(self.draws.angle), xp.sin(self.draws.angle), self.draws.parity
        cosine, sine, parity, is_rotated = map(self.layout.broadcast, (*jet_values, self.draws.angle != 0))
        for first, second in self.config.rotate:
            if missing := {first, second} - features.keys():
                raise JettagError(
                    f"`rotate` names `{min(missing)}`, which is not among the per-constituent columns that "
                    f"the model reads: {', '.join(features) or 'none'}. Remove its pair from that list."
                )
            x, y = features[first], parity * features[second]
            for name, rotated in ((first, cosine * x - sine * y), (second, sine * x + cosine * y)):
                features[name] = xp.where(is_rotated, rotated, features[name])  # 0 * NaN is not 0

    def _find_kept(self, p4: Array, factors: Array, features: Mapping[str, Array]) -> Array:
        layout = self.layout
        is_dropped = layout.xp.zeros_like(self.is_soft)
        if self.config.lost_tracks:
            charged = _find_charged(features)
            probabilities = layout.broadcast(self.draws.loss_probability)
            probabilities = probabilities * (CHARGED_FRACTION if charged is None else charged)
            is_dropped |= self._get_random("loss") < probabilities
        if self.config.threshold:
            pt_squared = (p4[:, 1] ** 2 + p4[:, 2] ** 2) * factors**2
            is_dropped |= pt_squared < layout.broadcast(self.draws.threshold**2)
        is_emptied = layout.sum(self._is_original & ~is_dropped) == 0
        return ~is_dropped | self.is_soft | layout.broadcast(is_emptied)

    def _compute_split_fractions(self) -> Array:
        """Return the fraction (rows,) of its source's momentum that each row has."""
        copy_fractions = 0.1 + 0.8 * self._get_random("split")
        remainders = (self._split_phases - self.indices * self._split_counts) % self._counts.clip(min=1)
        is_split = remainders < self._split_counts
        return self.layout.xp.where(self._is_original, 1 - copy_fractions * is_split, copy_fractions)

    def _add_soft_particles(
        self, original_p4: Array, p4: Array, features: dict[str, Array], neutral_features: Mapping[str, Array]
    ) -> Array:
        """Return `p4` with massless momenta around each jet's axis in the soft rows. Update `features`."""
        layout = self.layout
        xp = layout.xp
        # A GPU cannot list the soft rows without synchronising, so it computes all rows.
        rows = np.flatnonzero(self.is_soft) if xp is np else slice(None)

        def fill_soft_rows(values: Array, soft_values: Array) -> Array:
            if xp is not np:
                return xp.where(self.is_soft.reshape(-1, *[1] * (values.ndim - 1)), soft_values, values)
            values[rows] = soft_values
            return values

        px, py, pz = (layout.sum(xp.where(self._is_original, original_p4[:, axis], 0)) for axis in (1, 2, 3))
        jet_axis = compute_eta(pz, xp.hypot(px, py)), xp.arctan2(py, px)
        jet_eta, jet_phi = (layout.broadcast(cast_array(values, xp.float32))[rows] for values in jet_axis)
        distance = self.config.radius * xp.sqrt(self._get_random("area", rows))
        angle = 2 * np.pi * self._get_random("angle", rows)
        pt = -self.config.soft_pt * xp.log(self._get_random("pt", rows)).clip(max=-1e-3)
        eta = jet_eta + distance * xp.cos(angle)
        phi = jet_phi + distance * xp.sin(angle)
        if neutral_count := len(next(iter(neutral_features.values()), ())):
            quantiles = cast_array(self._get_random("neutral", rows), xp.float64)
            neutral_rows = cast_array(neutral_count * quantiles, xp.int64)
            for name, values in neutral_features.items():
                features[name] = fill_soft_rows(features[name], take_rows(values, neutral_rows))
        soft_p4 = pt * xp.cosh(eta), pt * xp.cos(phi), pt * xp.sin(phi), pt * xp.sinh(eta)
        return fill_soft_rows(p4, xp.stack(soft_p4, 1))

    def _get_random(self, stream: str, rows: Array = slice(None)) -> Array:
        return take_rows(self.random_table[stream], self._table_indices[rows])

    def _broadcast_integers(self, jet_values: Array) -> Array:
        return self.layout.broadcast(cast_array(jet_values, self.layout.xp.int64))


def count_rows(draws: np.ndarray) -> np.ndarray:
    """Return the number of constituents (jets,) that each jet has under `draws`, including dropped ones."""
    fields = JetDraws(*draws.T)
    return np.asarray(fields.original_count + fields.split_count + fields.soft_count, np.int64)


def find_changed_jets(draws: np.ndarray) -> np.ndarray:
    """Return a mask (jets,) that is false for the jets that `draws` leave unchanged."""
    fields = JetDraws(*draws.T)
    momentum_changes = fields.factor - 1, fields.resolution, fields.loss_probability, fields.threshold
    other_changes = fields.split_count, fields.soft_count, fields.ip_shift, fields.ip_width, fields.angle
    return np.array([*momentum_changes, *other_changes]).any(0)


@cache
def get_random_table() -> dict[str, np.ndarray]:
    """Return the float32 quantiles of each stream's distribution, in a fixed random order.

    A lookup gives the same numbers on every device, which generators do not, and takes one operation.
    """
    from scipy.special import ndtri  # slow to import

    rng = np.random.default_rng(0)
    uniform = (np.arange(RANDOM_TABLE_SIZE) + 0.5) / RANDOM_TABLE_SIZE
    quantiles = dict.fromkeys(UNIFORM_STREAMS, uniform) | dict.fromkeys(NORMAL_STREAMS, ndtri(uniform))
    return {name: rng.permutation(values).astype(np.float32) for name, values in quantiles.items()}


def select_neutral_features(jets: Jets) -> Mapping[str, np.ndarray]:
    """Return the features of the neutral constituents of `jets`, or of all if none is known to be neutral."""
    charged = _find_charged(jets.features)
    if charged is None or charged.all():
        return jets.features
    rows = np.flatnonzero(~charged)
    return {name: values.take(rows) for name, values in jets.features.items()}


def _find_charged(features: Mapping[str, Array]) -> Array | None:
    """Return the mask of the charged constituents, or None if no feature gives the charge or the PDG id."""
    for name, values in features.items():
        if name in CHARGE_FEATURES:
            return values != 0
    for name, values in features.items():
        if name in PID_FEATURES:
            magnitudes = abs(values)
            return reduce(operator.and_, (magnitudes != pid for pid in NEUTRAL_PIDS))
    return None
