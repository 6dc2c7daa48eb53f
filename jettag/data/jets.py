"""The in-memory representation of jets: flat arrays of constituents, with offsets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jettag.data.kinematics import compute_eta
from jettag.errors import JettagError
from jettag.expressions.offsets import compute_offsets, expand_ranges

MAX_CONSTITUENTS = 2000
SUM_BLOCK_SIZE = 512  # jets whose values, converted to float64, stay in the processor's cache
NO_CLASS = -1  # the label of a jet that belongs to none of the classes in use
KINEMATIC_COLUMNS = ("jet_pt", "jet_eta", "jet_phi", "jet_mass", "jet_energy", "jet_nparticles")
EVENT_COLUMN = "jet_event"  # a number that is equal for the jets of one event


@dataclass(frozen=True, eq=False)
class Collection:
    """Objects that belong to jets, such as vertices. Jet `i` has the rows `offsets[i]:offsets[i + 1]`."""

    offsets: np.ndarray  # (jets + 1,) int64, from 0
    features: Mapping[str, np.ndarray] = field(default_factory=dict)  # each (objects,)
    p4: np.ndarray | None = None  # (objects, 4), if the column mapping gives momenta

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of objects in each jet, which may be 0."""
        return np.diff(self.offsets)

    def take(self, indices: np.ndarray) -> Collection:
        """Return the objects of the jets at `indices`."""
        counts = self.counts[indices]
        rows = expand_ranges(self.offsets[:-1][indices], counts)
        features = {name: values.take(rows) for name, values in self.features.items()}
        p4 = None if self.p4 is None else self.p4.take(rows, axis=0)
        return Collection(compute_offsets(counts), features, p4)

    @staticmethod
    def concatenate(chunks: Sequence[Collection]) -> Collection:
        """Concatenate one or more collections. The result has momenta only if all of them do."""
        momenta = [chunk.p4 for chunk in chunks if chunk.p4 is not None]
        return Collection(
            compute_offsets(np.concatenate([chunk.counts for chunk in chunks])),
            concatenate_by_name([chunk.features for chunk in chunks]),
            np.concatenate(momenta) if len(momenta) == len(chunks) else None,
        )


@dataclass(frozen=True, eq=False, repr=False)
class Jets:
    """Jets without padding. Jet `i` has the rows `offsets[i]:offsets[i + 1]` of `p4` and of each feature.

    `p4` is (constituents, 4), as (E, px, py, pz) in GeV. `labels` (class indices), `weights` and each of
    `columns` are (jets,). `collections` holds other objects of the jets, such as vertices.
    """

    p4: np.ndarray
    offsets: np.ndarray  # (jets + 1,) int64, from 0
    labels: np.ndarray | None = None
    weights: np.ndarray | None = None
    features: Mapping[str, np.ndarray] = field(default_factory=dict)
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    collections: Mapping[str, Collection] = field(default_factory=dict)
    allow_empty: bool = False  # whether a jet without constituents is usable, as one without tracks is

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        return f"<Jets: {len(self):,} jets, {len(self.p4):,} particles>"

    def __getitem__(self, index: Any) -> Jets:
        """Select jets by an integer, a slice, an array of indices or a mask."""
        if isinstance(index, slice):
            return self.take(np.arange(*index.indices(len(self))))
        return self.take(np.atleast_1d(np.arange(len(self))[index]))

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of constituents in each jet."""
        return np.diff(self.offsets)

    @cached_property
    def totals(self) -> np.ndarray:
        """The four-momentum of each jet, (jets, 4) in float64."""
        return self.sum_per_jet(self.p4)

    @property
    def total_pt(self) -> np.ndarray:
        """The pT of each jet, (jets,) in float64."""
        return np.hypot(self.totals[:, 1], self.totals[:, 2])

    @cached_property
    def usable(self) -> np.ndarray:
        """The mask of the jets that have only finite momenta, and some unless `allow_empty` is set."""
        return ((self.counts > 0) | self.allow_empty) & np.isfinite(self.totals).all(axis=1)

    @property
    def effective_weights(self) -> np.ndarray:
        """`weights`, or 1 for each jet if there are none."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def kinematics(self) -> dict[str, np.ndarray]:
        """Compute `jet_pt`, `jet_eta`, `jet_phi`, `jet_mass`, `jet_energy` and `jet_nparticles`.

        Each is (jets,), from the sum of the constituents. Momenta are in GeV, and `jet_phi` in radians.
        """
        energy, px, py, pz = self.totals.T
        with np.errstate(all="ignore"):
            pt = np.hypot(px, py)
            mass = np.sqrt(np.maximum(energy**2 - pt**2 - pz**2, 0))
            values = pt, compute_eta(pz, pt), np.arctan2(py, px), mass, energy, self.counts
        return dict(zip(KINEMATIC_COLUMNS, values, strict=True))

    def sum_per_jet(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` (constituents, ...) over each jet, giving (jets, ...) in float64."""
        sums = np.zeros((len(self), *values.shape[1:]))
        with np.errstate(invalid="ignore"):
            for start in range(0, len(self), SUM_BLOCK_SIZE):
                offsets = self.offsets[start : start + SUM_BLOCK_SIZE + 1]
                nonempty = (offsets[1:] > offsets[:-1]).nonzero()[0]
                block = values[offsets[0] : offsets[-1]]
                sums[start + nonempty] = np.add.reduceat(block, offsets[nonempty] - offsets[0], dtype=float)
        return sums

    def take(self, indices: np.ndarray) -> Jets:
        """Return the jets at `indices`, in that order."""
        counts = self.counts[indices]
        rows = expand_ranges(self.offsets[:-1][indices], counts)
        return Jets(
            self.p4.take(rows, axis=0),
            compute_offsets(counts),
            None if self.labels is None else self.labels[indices],
            None if self.weights is None else self.weights[indices],
            {name: values.take(rows) for name, values in self.features.items()},
            {name: values[indices] for name, values in self.columns.items()},
            {name: collection.take(indices) for name, collection in self.collections.items()},
            self.allow_empty,
        )

    @staticmethod
    def concatenate(parts: Sequence[Jets]) -> Jets:
        """Concatenate `parts`. If only some have labels or weights, the others get -1 and 1."""
        labels = [np.full(len(part), NO_CLASS) if part.labels is None else part.labels for part in parts]
        weights = [part.effective_weights for part in parts]
        names = parts[0].collections
        return Jets(
            np.concatenate([part.p4 for part in parts]),
            compute_offsets(np.concatenate([part.counts for part in parts])),
            np.concatenate(labels) if any(part.labels is not None for part in parts) else None,
            np.concatenate(weights) if any(part.weights is not None for part in parts) else None,
            concatenate_by_name([part.features for part in parts]),
            concatenate_by_name([part.columns for part in parts]),
            {name: Collection.concatenate([part.collections[name] for part in parts]) for name in names},
            any(part.allow_empty for part in parts),
        )

    def to_awkward(self) -> Any:
        """Return an awkward record per jet, with `constituents`, each collection, and the per-jet values.

        Constituents have the fields px, py, pz and energy. They are `Momentum4D` to the `vector` package.
        """
        import awkward as ak

        def to_records(objects: Jets | Collection) -> Any:
            fields = dict(objects.features)
            if objects.p4 is not None:
                fields |= zip(("energy", "px", "py", "pz"), objects.p4.T, strict=True)
            fields = {name: np.ascontiguousarray(values) for name, values in fields.items()}
            records = ak.zip(fields, with_name=None if objects.p4 is None else "Momentum4D")
            return ak.unflatten(records, objects.counts)

        fields = {"constituents": to_records(self)}
        fields |= {name: to_records(collection) for name, collection in self.collections.items()}
        for name, values in (*self.columns.items(), ("label", self.labels), ("weight", self.weights)):
            if values is not None:
                fields[name] = values.tolist() if values.dtype == object else values
        return ak.Array(fields)

    def padded(self, slots: int | None = None) -> np.ndarray:
        """Return the momenta as (jets, slots, 4), padded with zeros. By default, `slots` fits the longest."""
        max_count = int(self.counts.max(initial=0))
        slots = max_count if slots is None else slots
        if slots < max_count:
            raise JettagError(f"A jet has {max_count} constituents. Ask for that many slots or more.")
        padded = np.zeros((len(self), slots, 4), self.p4.dtype)
        padded[np.arange(slots) < self.counts[:, None]] = self.p4
        return padded


def concatenate_by_name[Key](chunks: Sequence[Mapping[Key, np.ndarray]]) -> dict[Key, np.ndarray]:
    """Concatenate the arrays that `chunks` have under each key of the first."""
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
