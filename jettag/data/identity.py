"""The identity of a jet in any file: hashes of its momenta, and its event number."""

from collections.abc import Callable

import numpy as np

from jettag.data.jets import Jets
from jettag.errors import JettagError

HASH_BITS = 48
NO_HASH = np.uint64(2**64 - 1)  # of a jet without constituents, which has no identity
LEADING_COUNT = 2  # the constituents with the highest energies, which `hash_leading_momenta` reads
CELLS_PER_UNIT = 1024  # of arcsinh(p / GeV), for each component p of a momentum
_CELL_OFFSET = 0.382  # keeps round values, such as 0, away from the boundaries of the cells
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


def hash_leading_momenta(jets: Jets) -> np.ndarray:
    """Return two HASH_BITS-bit hashes of each of `jets`, which must be usable, as (jets, 2) uint64.

    The first hashes the cells of a grid that contain the momenta of the leading constituents. So it does not
    depend on the order, masses or soft constituents. Rounding, as from storage in pT, η and φ or in MeV, can
    move a component into the next cell. The second hash moves the component that is nearest to a boundary
    across it. So either hash of a copy equals the first hash of the original: see `is_among`.
    """
    if not len(jets) or not jets.counts.all():
        return _hash_nonempty(hash_leading_momenta, jets, (2,))
    momenta = jets.p4[_find_leading_rows(jets), 1:].astype(np.float64).reshape(len(jets), -1)
    coordinates = np.arcsinh(momenta) * CELLS_PER_UNIT + _CELL_OFFSET
    cells = np.rint(coordinates)
    residuals = coordinates - cells
    nearest = np.arange(len(jets)), np.abs(residuals).argmax(1)
    cells = np.stack([cells, cells]).astype(np.int64)
    cells[1, *nearest] += np.where(residuals[nearest] > 0, 1, -1)
    constituent_hashes = _mix_bits(cells.view(np.uint64).reshape(2, len(jets), -1, 3) @ _MULTIPLIERS)
    return (_mix_bits(np.einsum("hjc->jh", constituent_hashes)) >> (64 - HASH_BITS)).copy(order="C")


def hash_all_momenta(jets: Jets) -> np.ndarray:
    """Return a (jets,) uint64 hash of the float32 bits of all momenta, independent of their order."""
    if not jets.counts.all():
        return _hash_nonempty(hash_all_momenta, jets, ())
    components = jets.p4.astype(np.float32, copy=False).view(np.uint32).T[1:]
    bits = components[0] * _MULTIPLIERS[0]
    for component, multiplier in zip(components[1:], _MULTIPLIERS[1:], strict=True):
        bits += component * multiplier  # faster than an integer matrix product
    bits ^= bits >> 29
    return np.add.reduceat(bits, jets.offsets[:-1]) * _MULTIPLIERS[0]


def is_among(hashes: np.ndarray, sorted_hashes: np.ndarray) -> np.ndarray:
    """Return the (jets,) mask of the rows of `hashes`, (jets,) or (jets, 2), with one in `sorted_hashes`."""
    if not len(sorted_hashes):
        return np.zeros(len(hashes), bool)
    is_found = sorted_hashes.take(np.searchsorted(sorted_hashes, hashes), mode="clip") == hashes
    is_found &= hashes != NO_HASH
    return is_found if is_found.ndim == 1 else is_found[:, 0] | is_found[:, 1]


def to_event_numbers(values: np.ndarray, expression: str) -> np.ndarray:
    """Return `values` (jets,), the result of `expression`, as int64. Floats must be exact integers."""
    is_exact = values.dtype.kind in "biu"
    if values.dtype.kind == "f":
        is_exact = bool(((values == np.floor(values)) & (np.abs(values) < 2.0**53)).all())
    if not is_exact:
        raise JettagError(
            f"folds need each event's number, but the values of `{expression}` are not exact integers. "
            "Store the event numbers in an integer column."
        )
    return values.astype(np.int64)


def _hash_nonempty(
    compute_hashes: Callable[[Jets], np.ndarray], jets: Jets, shape: tuple[int, ...]
) -> np.ndarray:
    hashes = np.full((len(jets), *shape), NO_HASH)
    if (is_nonempty := jets.counts > 0).any():
        hashes[is_nonempty] = compute_hashes(jets[is_nonempty])
    return hashes


def _find_leading_rows(jets: Jets) -> np.ndarray:
    """Return the (jets, LEADING_COUNT) rows of `jets.p4`. A jet with fewer constituents repeats its first."""
    energies = jets.p4[:, 0].astype(np.float32)
    starts = jets.offsets[:-1]
    leading_rows = []
    for _ in range(LEADING_COUNT):
        candidates = np.flatnonzero(energies == np.maximum.reduceat(energies, starts).repeat(jets.counts))
        rows = candidates if len(candidates) == len(jets) else candidates[np.searchsorted(candidates, starts)]
        energies[rows] = -np.inf
        leading_rows.append(rows)
    return np.column_stack(leading_rows)


def _mix_bits(values: np.ndarray) -> np.ndarray:
    return (values ^ (values >> 29)) * _MULTIPLIERS[0]
