"""Reject input that could be scored without an error, but does not consist of jets."""

import math

import numpy as np

from jettag.data.jets import MAX_CONSTITUENTS, Jets
from jettag.data.kinematics import compute_eta
from jettag.errors import JettagError, format_option
from jettag.reading.formatting import format_cluster_option
from jettag.reading.layouts.layout import Layout, LayoutKind, ResolvedLayout

COLLIDER_PT_RANGE = (50.0, 1500.0)  # GeV; the range that training expects
MAX_SAMPLE_SIZE = 128  # a wrong column affects every jet, so the first jets suffice
MIN_SAMPLE_SIZE = 32  # fewer jets can be atypical by chance

# The optional columns of a validation sample.
STORED_PT = "sample.stored_pt"
STORED_COUNT = "sample.stored_count"
DANGLING_FRACTION = "sample.dangling_fraction"  # of the jets that refer to constituents that are not stored

# A jet is narrow if this fraction of its pT lies within this ΔR of its axis,
NARROW_PT_FRACTION = 0.8
NARROW_RADIUS = 1.6
# or this fraction of its momentum lies within this angle, in radians.
CONE_MOMENTUM_FRACTION = 0.9
CONE_ANGLE = 0.8

MAX_ETA = 8.0
MASSLESS_TOLERANCE = 1e-3  # the relative difference of E and |p| up to which particles count as massless
RAW_PT_TOLERANCE = 0.003  # the relative rounding error of an uncorrected pT that is stored with few digits

_OVERRIDE_ADVICE = "To read them as they are, give check=false in the mapping."


def validate_sample(
    sample: Jets, layout: ResolvedLayout, pt_range: tuple[float, float] | None = None
) -> float:
    """Raise JettagError unless `sample`, the first jets decoded with `layout`, is physically plausible.

    `pt_range` is the expected jet pT in GeV. Return a mismatch score that ranks competing layouts: 0 if the
    jets agree with everything that the file stores, and otherwise positive.
    """
    dangling = sample.columns.get(DANGLING_FRACTION, ())
    mismatch = float(np.mean(dangling)) if len(dangling) else 0.0
    if mismatch > 0.25:
        collection = layout.proposal.jet_collection or "its jets"
        raise JettagError(f"the constituents of {collection} are not stored in it.")
    jets = sample if sample.usable.all() else sample[sample.usable]
    if not len(jets):
        return mismatch
    check_component_order(jets)
    if layout.columns.check is False or layout.columns.cluster:
        mismatch = 0.0
    else:
        mismatch += _check_jet_structure(jets, layout)
    if pt_range:
        check_pt_scale(jets.total_pt, pt_range, layout.columns.units)
    return mismatch


def is_clearly_valid_jet(p4: np.ndarray, pt_range: tuple[float, float] | None) -> bool:
    """Test a sufficient condition for one jet, `p4` of shape (particles, 4), to pass `validate_sample`.

    It makes few NumPy calls, since an event loop scores one jet at a time.
    """
    if not 0 < len(p4) <= MAX_CONSTITUENTS:
        return False
    momenta = p4[:, 1:]
    magnitudes = _compute_magnitudes(momenta)
    scalar_sum = float(np.add.reduce(magnitudes))
    if not float(np.add.reduce(abs(p4[:, 0] - magnitudes))) < MASSLESS_TOLERANCE * scalar_sum < math.inf:
        return False
    axis = np.add.reduce(momenta)
    px, py, pz = axis.tolist()
    in_cone = momenta.dot(axis) >= magnitudes * (math.cos(CONE_ANGLE) * math.hypot(px, py, pz))
    is_narrow = magnitudes.dot(in_cone) > CONE_MOMENTUM_FRACTION * scalar_sum
    return is_narrow and (not pt_range or _is_plausible_pt(math.hypot(px, py), *pt_range))


def check_constituent_counts(jets: Jets, first_index: int = 0) -> None:
    """Reject a jet with too many constituents. `first_index` is the file index of `jets[0]`."""
    if (oversized := np.flatnonzero(jets.counts > MAX_CONSTITUENTS)).size:
        raise JettagError(
            f"jet {first_index + oversized[0]} has {jets.counts[oversized[0]]:,} constituents, and the limit "
            f"is {MAX_CONSTITUENTS:,}. For whole events give {format_cluster_option()}, and for padding a "
            "mask or count."
        )


def has_plausible_pt(jets: Jets, pt_range: tuple[float, float]) -> bool:
    """Whether some of `jets` are usable, and their median pT passes `check_pt_scale`."""
    pt = jets.total_pt[jets.usable]
    return bool(len(pt)) and _is_plausible_pt(float(np.median(pt)), *pt_range)


def check_pt_scale(pt: np.ndarray, pt_range: tuple[float, float], units: str | None) -> None:
    """Raise JettagError if the median `pt` is so far from `pt_range`, both in GeV, that `units` are wrong."""
    if len(pt) and not _is_plausible_pt(median := float(np.median(pt)), *pt_range):
        low, high = pt_range
        units = units or "GeV"
        larger_units = "TeV" if units == "GeV" else "GeV"
        likely_units = "MeV" if median > high else larger_units
        raise JettagError(
            f"read as {units}, its jets have a median pT of {median:.4g} GeV, far from the expected "
            f"{low:.4g} to {high:.4g} GeV. If it is in {likely_units}, give "
            f"{format_option('units', likely_units)} (data.columns.units in a config)."
        )


def check_component_order(jets: Jets) -> None:
    """Raise JettagError if the components of `jets.p4` are not (E, px, py, pz). All jets must be usable."""
    p4 = jets.p4.astype(np.float64)
    magnitudes = _compute_magnitudes(p4[:, 1:])
    scalar_sum, off_shell = jets.sum_per_jet(np.c_[magnitudes, abs(p4[:, 0] - magnitudes)]).T
    energy = jets.totals[:, 0]
    symptoms = {
        "E is far below |p|": energy < 0.9 * scalar_sum,
        "E is far above |p|": energy > 1.3 * scalar_sum,
    }
    if (off_shell > MASSLESS_TOLERANCE * scalar_sum).any():
        with np.errstate(all="ignore"):
            for energy_index, pt_index, eta_index in ((0, 1, 2), (3, 0, 1)):
                residuals = abs(p4[:, energy_index] - p4[:, pt_index] * np.cosh(p4[:, eta_index]))
                is_polar = jets.sum_per_jet(residuals) < 0.2 * off_shell
                symptoms[f"component {eta_index} is a pseudorapidity"] = is_polar
    for symptom, is_affected in symptoms.items():
        if is_affected.sum() > len(jets) / 4:
            raise JettagError(
                f"{symptom} in {is_affected.sum()} of {len(jets)} jets, so the components are in the "
                "wrong order. An array must hold (E, px, py, pz). For any other, give a column mapping, or "
                'in Python a dict such as {"pt": ..., "eta": ..., "phi": ...}.'
            )


def _compute_magnitudes(momenta: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", momenta, momenta))


def _is_plausible_pt(pt: float, low: float, high: float) -> bool:
    """The bounds admit any jets that a model may be tried on, and exclude a factor of 1,000."""
    return max(1, min(low / 2, high / 300)) <= pt <= max(2 * high, min(30 * high, 300 * low))


def _check_jet_structure(jets: Jets, layout: ResolvedLayout) -> float:
    """Run the checks that `check=false` disables, and return the mismatch with the stored pT."""
    proposal = layout.proposal
    if layout.columns.pt:
        _check_eta(jets)
    _check_stored_count(jets, proposal)
    ratios = _check_stored_pt(jets, proposal)
    residual = np.quantile(abs(ratios - 1), 0.75) if len(ratios) else np.inf
    if residual > 0.1:  # agreement with the stored pT already shows that the rows are jets
        _check_collimation(jets)
        if proposal.may_be_positions:
            _check_not_positions(jets, has_energy=bool(layout.columns.energy))
        if proposal.kind is LayoutKind.GENERIC:
            _check_multiplicity(jets)
    _check_repeated_particles(jets)
    if not (proposal.is_ranked_by_pt and len(ratios)) or residual <= RAW_PT_TOLERANCE:
        return 0.0
    # A jet energy correction shifts all ratios alike, so their spread counts more than their offset.
    return float(np.quantile(abs(ratios / np.median(ratios) - 1), 0.75) + 0.1 * residual)


def _check_multiplicity(jets: Jets) -> None:
    if len(jets) >= MIN_SAMPLE_SIZE and np.quantile(jets.counts, 0.9) <= 2:
        raise JettagError(
            f"its lists hold one or two objects, like an event's leptons or jets. {_OVERRIDE_ADVICE}"
        )


def _check_eta(jets: Jets) -> None:
    scalar_pt = jets.sum_per_jet(np.hypot(jets.p4[:, 1], jets.p4[:, 2]))
    if np.mean(abs(jets.totals[:, 3]) > np.sinh(MAX_ETA) * scalar_pt) > 0.5:
        raise JettagError(
            f"its jets lie beyond |η| = {MAX_ETA:g}, so eta is mapped wrongly. {_OVERRIDE_ADVICE}"
        )


def _check_stored_count(jets: Jets, layout: Layout) -> None:
    stored = jets.columns.get(STORED_COUNT)
    if stored is not None and np.mean((jets.counts > 1.5 * stored + 2) & (stored > 0)) > 0.5:
        raise JettagError(
            f"its jets have far more constituents than `{layout.stored_count}` says. If the rest is padding, "
            f"give count={layout.stored_count} in the mapping. {_OVERRIDE_ADVICE}"
        )


def _check_stored_pt(jets: Jets, layout: Layout) -> np.ndarray:
    """Return pT / stored pT for the jets that have both."""
    stored = jets.columns.get(STORED_PT, np.zeros(len(jets)))
    pt = jets.total_pt[stored > 0]
    stored = stored[stored > 0]
    if not pt.any():
        return np.empty(0)
    # The stored pT may have other units than the constituents.
    stored *= 1000.0 ** np.round(np.log10(np.median(pt[pt > 0] / stored[pt > 0])) / 3)
    # Corrections and pile-up shift it, and a file may keep only the tracks or the leading constituents.
    if np.mean((pt < 0.35 * stored - 10) | (pt > 2.5 * stored + 30)) > 0.5:
        raise JettagError(
            f"its constituents add up to {np.median(pt / stored):.2g} times `{layout.stored_pt}`, "
            f"so they are not those of its jets. Check the mapping. {_OVERRIDE_ADVICE}"
        )
    return (pt / stored)[pt > 0]


def _check_collimation(jets: Jets) -> None:
    """Test both ΔR and the opening angle, which applies at lepton colliders and along the beam."""
    momenta = jets.p4[:, 1:].astype(np.float64)
    axes = jets.totals[:, 1:].repeat(jets.counts, axis=0)
    with np.errstate(all="ignore"):
        magnitudes = np.linalg.norm(momenta, axis=1)
        projections = np.einsum("ij,ij->i", momenta, axes)
        in_cone = projections >= np.cos(CONE_ANGLE) * magnitudes * np.linalg.norm(axes, axis=1)
        is_wide_in_angle = jets.sum_per_jet(magnitudes * (in_cone - CONE_MOMENTUM_FRACTION)) < 0
        if not is_wide_in_angle.any():
            return
        px, py, pz = momenta.T
        pt = np.hypot(px, py)
        jet_rapidity = np.arctanh(jets.totals[:, 3] / jets.totals[:, 0])
        delta_eta = compute_eta(pz, pt) - jet_rapidity.repeat(jets.counts)
        delta_phi = np.angle((px + 1j * py) * (axes[:, 0] - 1j * axes[:, 1]))
        in_radius = np.hypot(delta_eta, delta_phi) < NARROW_RADIUS
        is_wide_in_radius = jets.sum_per_jet(pt * (in_radius - NARROW_PT_FRACTION)) < 0
    jet_count = np.count_nonzero(jets.counts > 1)
    wide_count = is_wide_in_radius.sum()
    # Much of an event that is boosted along the beam lies within the cone, so the limit is then lower.
    max_fraction = 0.1 if wide_count > 0.6 * jet_count else 0.2
    if (is_wide_in_angle & is_wide_in_radius).sum() > max_fraction * jet_count:
        raise JettagError(
            f"its rows are not jets: in {wide_count} of {jet_count}, much of the pT lies far from the axis. "
            f"For whole events give {format_cluster_option()}. Otherwise `jettag inspect` helps to map the "
            f"constituents, their order of components, and a mask or count for padding. {_OVERRIDE_ADVICE}"
        )


def _check_repeated_particles(jets: Jets) -> None:
    """Detect padding that repeats the jet's own particles, or holds those of the previous jet."""
    if len(jets) < 8:
        return
    first = jets.p4[jets.offsets[:-1]]
    last = jets.p4[jets.offsets[1:] - 1]
    ends_in_copy = (last[1:] == last[:-1]).all(axis=1) & (first[1:] != first[:-1]).any(axis=1)
    if jets.counts[0] > 3 and (jets.counts == jets.counts[0]).all():
        slots = jets.p4.reshape(len(jets), -1, 4)[1:]
        repeats_last = (slots[:, :-1] == slots[:, -1:]).all(axis=2).any(axis=1)
        ends_in_copy |= repeats_last & (slots[:, 0] != slots[:, 1]).any(axis=1)
    if ends_in_copy.mean() > 0.5:
        raise JettagError(
            f"its rows end in copies of other particles. Map their mask or count. {_OVERRIDE_ADVICE}"
        )


def _check_not_positions(jets: Jets, *, has_energy: bool) -> None:
    """Only an energy confirms x, y and z as momenta. Times do so too, but hits have similar magnitudes."""
    magnitudes = np.linalg.norm(jets.p4[:, 1:].astype(np.float64), axis=1)
    mean = jets.sum_per_jet(magnitudes) / jets.counts
    is_uniform = np.maximum.reduceat(magnitudes, jets.offsets[:-1]) < 2 * mean
    if not has_energy or (is_uniform & (jets.counts > 7)).mean() > 0.5:
        raise JettagError("its x, y and z look like positions. Name the momenta in the mapping.")
