"""coffea's NanoEvents collections, such as `events.FatJet`, read branch by branch like their file.

Neither coffea nor dask is imported.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np
from awkward.typetracer import length_zero_if_typetracer

from jettag.data.kinematics import compute_eta, wrap_phi
from jettag.errors import JettagError
from jettag.io.formats.memory import from_awkward
from jettag.io.sources import Source
from jettag.io.table import Block, Table, iter_row_slices
from jettag.reading.column_mapping import ColumnMapping
from jettag.reading.options import ReadOptions

# Fields that identify a jet after any selection or energy correction. η and φ alone are stored too coarsely.
ID_FIELDS = ("eta", "phi", "area", "tau1", "nConstituents")
SELECTION_BRANCH = "jettag_selected"
MAX_AXIS_DISTANCE = 1.0  # in ΔR, between a jet's stored axis and the sum of its constituents


def is_jet_collection(jets: Any) -> bool:
    """Whether `jets` is a NanoEvents collection such as `events.FatJet`, or a selection of one."""
    name = _get_collection_name(jets) if hasattr(jets, "_events") else ""
    return "Jet" in name and "Cand" not in name


class BranchTable(Table):
    """`events` under their ROOT branch names. Only requested branches are loaded.

    `jets` is any selection of one of their collections, and SELECTION_BRANCH marks it. The branches of
    `fields` come from `jets` and not from `events`, because the caller may have corrected or added them.

    Attributes:
        collection: The name of the jet collection.
        indices: The flat index of each of `jets` in that collection.
    """

    def __init__(self, jets: Any, events: Any, fields: Iterable[str]) -> None:
        self.jets = jets
        self.events = events
        self.collection = _get_collection_name(jets)
        self.indices = _match_jets(jets, events[self.collection], self.collection)
        self.jets_per_event = ak.to_numpy(ak.num(length_zero_if_typetracer(events[self.collection].eta)))
        self.row_count = len(self.jets_per_event)
        self.event_fields = {
            "_".join(path): path
            for name in events.fields
            for path in [(name, field) for field in events.layout[name].fields] or [(name,)]
        }
        self.jet_fields = {f"{self.collection}_{field}": field for field in fields}
        self.names = [*(self.event_fields | self.jet_fields), SELECTION_BRANCH]

    def read_columns(self, names: list[str], block_size: int) -> Iterator[Block]:
        branches = {name: self._load_branch(name) for name in names}
        for rows in iter_row_slices(self.row_count or 0, block_size):
            yield {name: from_awkward(branch[rows]) for name, branch in branches.items()}

    def check_links(self, jet_p4: np.ndarray, first_index: int) -> None:
        """Raise unless the summed constituents `jet_p4` (jets, 4) point along the stored axes of their jets.

        `first_index` is the flat index of the first of them in the collection.
        """
        rows = slice(first_index, first_index + len(jet_p4))
        eta, phi = (_flatten_field(self.events[self.collection][field])[rows] for field in ("eta", "phi"))
        _, px, py, pz = jet_p4.T
        with np.errstate(all="ignore"):
            delta_eta = compute_eta(pz, np.hypot(px, py)) - eta
        is_distant = np.hypot(delta_eta, wrap_phi(np.arctan2(py, px) - phi)) > MAX_AXIS_DISTANCE
        if np.isin(first_index + np.flatnonzero(is_distant & (jet_p4[:, 0] > 0)), self.indices).any():
            raise JettagError(
                f"its links to constituents do not match events.{self.collection}, which has been filtered "
                f"or reordered. Assign selected jets to a new variable instead of events.{self.collection}."
            )

    def _load_branch(self, name: str) -> Any:
        if name in self.jet_fields:
            values = _flatten_field(self.jets[self.jet_fields[name]])
        elif name == SELECTION_BRANCH:
            values = np.ones(len(self.indices), bool)
        else:
            return length_zero_if_typetracer(self.events[self.event_fields[name]])
        branch = np.zeros(self.jets_per_event.sum(), values.dtype)
        branch[self.indices] = values
        return ak.unflatten(branch, self.jets_per_event)


def resolve_collection(source: Source, options: ReadOptions) -> tuple[Source, ReadOptions]:
    """If `source` is a jet collection, return its events, and `options` with a cut that selects its jets."""
    jets = source.data
    if type(jets).__module__.startswith("dask_awkward"):
        raise JettagError(
            f'{source}: is a dask array, which only scoring takes. Open it with mode="virtual".'
        )
    if not is_jet_collection(jets):
        return source, options
    table = BranchTable(jets, jets._events(), jets.fields)
    if (np.diff(table.indices) <= 0).any():
        raise JettagError(
            f"{source}: is not in the order of events.{table.collection}. Sort it after reading."
        )
    columns = ColumnMapping(jets=table.collection).merge(options.columns)
    return replace(source, data=table), replace(
        options, columns=columns, cuts=[*options.cuts, SELECTION_BRANCH]
    )


def _match_jets(jets: Any, collection: Any, name: str) -> np.ndarray:
    """Return the flat index in `collection` of each of `jets`, by comparing their ID_FIELDS."""
    fields = [field for field in ID_FIELDS if field in jets.fields and field in collection.fields]
    stored_ids, requested_ids = (
        np.stack([_flatten_field(array[field]) for field in fields], 1) for array in (collection, jets)
    )
    ids = np.concatenate([stored_ids, requested_ids]).astype(np.float32)
    row_bytes = ids.view(f"V{ids.itemsize * ids.shape[1]}")[:, 0]
    _, first_indices, inverse = np.unique(row_bytes, return_index=True, return_inverse=True)
    indices = first_indices[inverse[len(stored_ids) :]]
    if (indices >= len(stored_ids)).any():
        raise JettagError(
            f"Some of these jets are not in events.{name}. Read them before changing {', '.join(ID_FIELDS)}."
        )
    return indices


def _get_collection_name(jets: Any) -> str:
    return jets.layout.purelist_parameter("collection_name") or ""


def _flatten_field(field: Any) -> np.ndarray:
    return ak.to_numpy(ak.flatten(length_zero_if_typetracer(field), axis=None))
