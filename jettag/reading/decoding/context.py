"""Evaluate resolved expressions for the jets of one block."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from jettag.data.jets import EVENT_COLUMN, Collection, Jets
from jettag.data.kinematics import compute_eta, wrap_phi
from jettag.expressions.offsets import compute_offsets
from jettag.expressions.ragged import Block, Column, Ragged
from jettag.reading.decoding.association import JetAssociation, to_per_jet
from jettag.reading.decoding.names import PARTICLE_KINEMATICS, Binding, ResolvedExpression, TruthDistance
from jettag.reading.decoding.truth import compute_truth_distances

_PAIRING_FUNCTIONS = ("delta_r", "delta_phi")  # these pair each jet with every entry of its event's lists


@dataclass(frozen=True)
class EvaluationContext:
    """A block of stored columns, with the objects of each jet and their momenta."""

    block: Block
    association: JetAssociation
    p4: np.ndarray | None  # (objects, 4) in GeV; None for a collection without momenta
    event_numbers: np.ndarray | None = None  # (rows,)
    parent: EvaluationContext | None = None  # the constituents, if the objects are another collection
    collections: Mapping[str, Collection] = field(default_factory=dict)  # those that are already decoded
    allow_empty: bool = False  # as in `Jets`

    @cached_property
    def jets(self) -> Jets:
        p4 = np.empty((0, 4)) if self.p4 is None else self.p4
        return Jets(p4, compute_offsets(self.association.counts), allow_empty=self.allow_empty)

    def filter(self, mask: np.ndarray) -> EvaluationContext:
        """Keep the objects for which `mask`, of shape (objects,), is true."""
        if mask.all():
            return self
        p4 = None if self.p4 is None else self.p4[mask]
        return replace(self, association=self.association.filter(mask), p4=p4)

    def evaluate_per_jet(self, resolved: ResolvedExpression) -> np.ndarray:
        """Evaluate `resolved` to shape (jets,)."""
        return to_per_jet(self.evaluate(resolved), resolved.text)

    def evaluate_per_object(self, resolved: ResolvedExpression) -> np.ndarray:
        """Evaluate `resolved` to shape (objects,)."""
        return self.association.to_per_object(self.evaluate(resolved), resolved.text)

    def evaluate(self, resolved: ResolvedExpression, *, as_mask: bool = False) -> Column:
        """Evaluate `resolved` with one row for each jet. With `as_mask`, the result is boolean."""
        if (stored := self.evaluate_per_row(resolved, as_mask=as_mask)) is not None:
            return self.association.align(stored, next(resolved.iter_references()))
        expression = resolved.expression
        columns = {name: self.evaluate_name(name, resolved.bindings.get(name)) for name in expression.names}
        columns = columns or {"": self.association.counts}  # gives a constant its length
        return expression.evaluate_mask(columns) if as_mask else expression.evaluate(columns)

    def evaluate_per_row(self, resolved: ResolvedExpression, *, as_mask: bool = False) -> Column | None:
        """Evaluate `resolved` on the table's own rows. Return None if it depends on the jets."""
        expression = resolved.expression
        if any(instruction.opcode in _PAIRING_FUNCTIONS for instruction in expression.instructions):
            return None
        columns = {}
        for name in expression.names:
            if not isinstance(binding := resolved.bindings.get(name), str):
                return None
            columns[name] = self.block[binding]
            if self.association.find_object_level(columns[name], binding):
                return None
        if not columns:
            return None
        return expression.evaluate_mask(columns) if as_mask else expression.evaluate(columns)

    def evaluate_name(self, name: str, binding: Binding | None) -> Column:
        """Evaluate one name with a row for each jet. Without a `binding`, it comes from the momenta."""
        if isinstance(binding, str):
            return self.association.align(self.block[binding], binding)
        if isinstance(binding, TruthDistance):
            if not self._truth_distances:
                axis = (self.evaluate_per_jet(component) for component in (binding.eta, binding.phi))
                counts = self.association.jets_per_event
                counts = np.ones(len(self.jets), np.int64) if counts is None else counts
                self._truth_distances.update(
                    compute_truth_distances(self.block, binding.columns, counts, *axis)
                )
            return self._truth_distances[name]
        if binding:
            return self.evaluate(binding)
        if name.lower() in PARTICLE_KINEMATICS:
            return Ragged(self._get_particle_column(name.lower()), self.association.counts)
        return self._jet_columns[name.lower()]

    @cached_property
    def _truth_distances(self) -> dict[str, np.ndarray]:
        """Filled on first use, because all distances are computed together."""
        return {}

    @cached_property
    def _jet_columns(self) -> dict[str, np.ndarray]:
        if self.parent:
            return self.parent._jet_columns
        columns = self.jets.kinematics()
        if self.event_numbers is not None:
            columns[EVENT_COLUMN] = np.asarray(self.association.align_per_jet(self.event_numbers))
        return columns

    @cached_property
    def _particle_columns(self) -> dict[str, np.ndarray]:
        """The four Cartesian components. The other kinematics are added on first use."""
        components = np.ascontiguousarray(self.jets.p4.T, np.float64)
        return dict(zip(PARTICLE_KINEMATICS[:4], components, strict=True))

    def _get_particle_column(self, name: str) -> np.ndarray:
        if name not in self._particle_columns:
            with np.errstate(all="ignore"):
                self._particle_columns[name] = self._compute_particle_column(name)
        return self._particle_columns[name]

    def _compute_particle_column(self, name: str) -> np.ndarray:
        get_column = self._get_particle_column
        if name == "part_pt":
            return np.hypot(get_column("part_px"), get_column("part_py"))
        if name == "part_eta":
            return compute_eta(get_column("part_pz"), get_column("part_pt"))
        if name == "part_phi":
            return np.arctan2(get_column("part_py"), get_column("part_px"))
        if name == "part_deta":  # positive away from η = 0, as in JetClass
            jet_eta = self._jet_columns["jet_eta"].repeat(self.association.counts)
            return np.where(jet_eta < 0, -1, 1) * (get_column("part_eta") - jet_eta)
        return wrap_phi(get_column("part_phi") - self._jet_columns["jet_phi"].repeat(self.association.counts))
