"""Remove padding, and convert stored momentum components to (E, px, py, pz) in GeV."""

import numpy as np

from jettag.expressions.offsets import expand_ranges
from jettag.expressions.ragged import Block
from jettag.reading.column_mapping import GEV_PER_UNIT, MOMENTUM_KEYS, ColumnMapping
from jettag.reading.decoding.association import JetAssociation, has_per_event_counts, to_per_jet
from jettag.reading.layouts.vectors import CARTESIAN_ORDER


def remove_padding(
    block: Block, columns: ColumnMapping, association: JetAssociation, names: list[str], has_mask: bool
) -> JetAssociation:
    """Remove the empty slots and the beams. The columns `names` are None or NaN in an empty slot."""
    objects = association.levels[0]
    lengths = association.counts
    is_padded = objects.indices is None and len(lengths) > 0 and (lengths == lengths[0]).all()
    has_count = bool(columns.count) and (len(objects.shape) == 2 or not has_per_event_counts(block, columns))

    # Filter by a single column first, since most slots of a padded file are empty.
    if columns.pt:
        mask = ~(association.read_per_object(block, columns.pt) <= 0)  # keeps NaN
    elif columns.energy and is_padded:
        mask = association.read_per_object(block, columns.energy) != 0
    else:
        mask = np.ones(lengths.sum(), bool)
    missing = [objects.get_lists(block[name]).missing for name in names if objects.matches(block[name])]
    if missing and all(column is not None for column in missing):
        is_none = np.all(np.array(missing), axis=0)
        mask &= ~(is_none if objects.indices is None else is_none[objects.indices])
    if has_count or columns.beams:
        name = str(columns.count)
        counts = to_per_jet(association.align_per_jet(block[name]), name) if has_count else lengths
        limits = np.minimum(counts, lengths) - (columns.beams or 0)
        mask &= expand_ranges(0, lengths) < np.repeat(limits, lengths)
    elif is_padded and not has_mask and mask.size and _has_trailing_nan(block, association, names[0]):
        is_nan = np.all([np.isnan(association.read_per_object(block, name)) for name in names], axis=0)
        reversed_rows = is_nan.reshape(len(lengths), -1)[:, ::-1]
        mask &= ~np.logical_and.accumulate(reversed_rows, axis=1)[:, ::-1].ravel()
    return association.filter(mask)


def decode_momenta(
    block: Block, columns: ColumnMapping, association: JetAssociation
) -> tuple[JetAssociation, np.ndarray]:
    """Remove objects with fill values or a scale of 0. Return the others and their (objects, 4) momenta."""
    components = {
        key: association.read_per_object(block, name, broadcast=key in ("mass", "scale"))
        for key, name in columns.get_expressions(*MOMENTUM_KEYS, "scale").items()
    }
    first, *others = (values for key, values in components.items() if key != "scale")
    # Equal components that are not positive are a fill value, such as 0 or -999.
    is_fill = first <= 0
    for values in others:
        is_fill &= values == first
    if "scale" in components:
        is_fill |= components["scale"] == 0
    if is_fill.any():
        association = association.filter(~is_fill)
        components = {key: values[~is_fill] for key, values in components.items()}
    with np.errstate(all="ignore"):
        if "deta" in components:
            components["eta"] = deta = components.pop("deta").astype(np.float64)
            # The energy is then dropped, since a small error of the axis would give the jet a large mass.
            if (energy := components.pop("energy", None)) is not None:
                jet_eta = _fit_jet_eta(components["pt"], deta, energy, association.counts)
                components["eta"] = deta + jet_eta.repeat(association.counts)
        return association, _to_cartesian(components, GEV_PER_UNIT[columns.units or "GeV"])


def _fit_jet_eta(pt: np.ndarray, deta: np.ndarray, energy: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return each jet's η, from a least-squares fit of E = cosh η · pT cosh Δη + sinh η · pT sinh Δη."""
    jet_index = np.repeat(np.arange(len(counts)), counts)

    def sum_per_jet(values: np.ndarray) -> np.ndarray:
        return np.bincount(jet_index, values * pt**2, len(counts))  # soft particles' masses bias the fit

    even, odd = pt * np.cosh(deta), pt * np.sinh(deta)
    even_norm, odd_norm, overlap = sum_per_jet(even**2), sum_per_jet(odd**2), sum_per_jet(even * odd)
    even_energy, odd_energy = sum_per_jet(even * energy), sum_per_jet(odd * energy)
    determinant = even_norm * odd_norm - overlap**2
    sinh_eta = (even_norm * odd_energy - overlap * even_energy) / determinant
    is_determined = determinant > 1e-9 * even_norm**2  # otherwise all particles have the same Δη
    return np.where(is_determined, np.arcsinh(sinh_eta), np.arccosh(np.maximum(even_energy / even_norm, 1)))


def _has_trailing_nan(block: Block, association: JetAssociation, name: str) -> bool:
    last_slots = association.take(np.cumsum(association.counts) - 1, np.ones_like(association.counts))
    return bool(np.isnan(last_slots.read_per_object(block, name)).any())


def _to_cartesian(components: dict[str, np.ndarray], gev_per_unit: float) -> np.ndarray:
    """Float32 Cartesian momenta in GeV keep their dtype. All others are converted in float64."""
    is_float32 = all(key in components and components[key].dtype == np.float32 for key in CARTESIAN_ORDER)
    if is_float32 and gev_per_unit == 1 and "scale" not in components:
        return np.stack([components[key] for key in CARTESIAN_ORDER], axis=1)
    components = {key: values.astype(np.float64) for key, values in components.items()}
    energy = components.get("energy")
    mass = components.get("mass", 0.0)
    if "px" in components:
        px, py, pz = (components[key] for key in ("px", "py", "pz"))
    else:
        pt = components["pt"]
        px = pt * np.cos(components["phi"])
        py = pt * np.sin(components["phi"])
        if "eta" in components:
            pz = pt * np.sinh(components["eta"])
        elif energy is None:
            pz = np.hypot(pt, mass) * np.sinh(components["rapidity"])
        else:
            pz = energy * np.tanh(components["rapidity"])
    if energy is None:
        energy = np.sqrt(px * px + py * py + pz * pz + mass * mass)
    p4 = np.stack([energy, px, py, pz], axis=1)
    p4 *= gev_per_unit * components["scale"][:, None] if "scale" in components else gev_per_unit
    return p4
