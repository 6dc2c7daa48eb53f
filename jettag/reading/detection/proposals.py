"""Propose layouts from the column names of a table, and classify tables that have none."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jettag.errors import JettagError
from jettag.expressions.ragged import Ragged, to_ragged
from jettag.io.table import Table
from jettag.reading.column_mapping import STRUCTURE_KEYS, ColumnMapping
from jettag.reading.layouts.layout import Layout, LayoutKind, LayoutProposer
from jettag.reading.layouts.per_event import (
    LINKED_JET_PROPOSERS,
    UNCLUSTERED_PROPOSERS,
    propose_cms_particles,
)
from jettag.reading.layouts.per_jet import PER_JET_PROPOSERS
from jettag.reading.layouts.vectors import JET_INDEX_NAMES, propose_generic_layouts

SAMPLE_ROWS = 256
MAX_PROBED_COLUMNS = 200  # wider tables are not checked for the absence of lists
MIN_SERIES_LENGTH = 10  # of numbered columns that count as one list
_JET_FIELDS = ("nConstituents", "msoftdrop", "rawFactor", "jetArea", "jetId", "tau1", "Constituents.refs")
_JET_COLLECTION_PATTERN = re.compile(
    r"(fat|gen|pf|puppi|calo)?jets?((ak|ca)\d+)?|(ak|ca)\d+[a-z]*", re.IGNORECASE
)


def propose_layouts(table: Table, *, for_clustering: bool = False) -> list[Layout]:
    """Return the layouts of the first format that matches `table`, including those that need selection."""
    if for_clustering:
        layouts = _propose_first(table, *UNCLUSTERED_PROPOSERS, *PER_JET_PROPOSERS, propose_generic_layouts)
    else:
        layouts = _propose_first(table, *PER_JET_PROPOSERS, *LINKED_JET_PROPOSERS, _propose_unspecific)
    return [variant for layout in layouts for variant in iter_puppi_variants(table, layout)]


def iter_puppi_variants(table: Table, layout: Layout) -> Iterator[Layout]:
    """Yield `layout` with its PUPPI weights, and also without them if a stored pT can tell which is right."""
    prefixes = [prefix for prefix in layout.get_prefixes(table) if prefix[-1:] in "_."]
    # Files with the other spellings often store weighted momenta, so those need a stored pT.
    names = ("puppiWeight", "puppi_weight", "puppiw") if layout.stored_pt else ("puppiWeight",)
    weight = table.find_first(*(prefix + name for prefix in prefixes for name in names))
    if weight and layout.columns.scale is None:
        layout = replace(layout, is_ranked_by_pt=True)
        yield replace(layout, columns=layout.columns.merge(ColumnMapping(scale=weight)))
        if not layout.stored_pt:
            return
    yield layout


def link_by_jet_index(table: Table, layout: Layout) -> Layout:
    """Add the `jet_index` of the layout's objects, unless it only numbers rows that are single jets."""
    columns = layout.columns
    if columns.get_expressions(*STRUCTURE_KEYS, "cluster"):
        return layout
    prefix = _get_collection_prefix(table, layout)
    # In a collection that may hold jets, `jetId` is CMS's quality flag.
    other_names = ("jet", "jetId") if prefix == "part_" else ("jet",)
    name = table.find_first(*(prefix + name for name in (*JET_INDEX_NAMES, *other_names)))
    momentum = columns.px or str(columns.pt)
    if not name or count_axes(table, name) != 2 or count_axes(table, momentum) != 2:
        return layout
    lists, momenta = _read_first_lists(table, name), _read_first_lists(table, momentum)
    indices = np.asarray(lists.values)
    if indices.dtype.kind not in "iuf" or not np.array_equal(lists.counts, momenta.counts):
        return layout
    is_linked = (indices >= 0) & (np.nan_to_num(np.asarray(momenta.values)) != 0)
    rows = np.arange(len(lists)).repeat(lists.counts)[is_linked]
    has_several_jets = np.diff(indices[is_linked])[np.diff(rows) == 0].any()
    # If every index is 0, later rows may hold further jets.
    is_first_jet_only = not len(indices) or (is_linked.any() and not indices[is_linked].any())
    if not (has_several_jets or is_first_jet_only):
        return layout
    jets = layout.stored_pt if _lists_several_jets(table, layout, layout.stored_pt) else None
    return replace(layout, columns=ColumnMapping(jet_index=name, jets=jets).merge(columns))


def _propose_unspecific(table: Table) -> Iterator[Layout]:
    """A per-jet ntuple's `pfcand_pt` differs from CMS's whole events only in letter case, if at all."""
    layouts: list[Layout] = []
    if not has_unclustered_events(table):
        layouts += propose_generic_layouts(table)
    elif not list_jet_collections(table):
        stored_pt = table.find_first("jet_pt", "fj_pt")
        if stored_pt or not any(name.startswith("PFCand") for name in table.names):
            layouts += (
                replace(
                    layout,
                    name="four-vectors",
                    kind=LayoutKind.GENERIC,
                    is_tentative=True,
                    stored_pt=stored_pt,
                )
                for layout in propose_cms_particles(table)
            )
    flags = [name for name in table.names if name.startswith("label_")]
    has_flags = len(flags) > 1 and not table.has_columns("label") and _are_one_hot(table, flags)
    labels = ColumnMapping(label="label_*" if has_flags else None)
    yield from (replace(layout, columns=layout.columns.merge(labels)) for layout in layouts)


def has_unclustered_events(table: Table) -> bool:
    """Test whether `table` holds the particles of whole events in a known format."""
    return bool(_propose_first(table, *UNCLUSTERED_PROPOSERS))


def is_per_event_list(table: Table, layout: Layout) -> bool:
    """Test whether the lists that `layout` reads as jets hold an event's jets, or all of its particles."""
    if layout.kind not in (LayoutKind.USER, LayoutKind.GENERIC):
        return False
    prefix = _get_collection_prefix(table, layout)
    return _is_jet_collection(table, prefix) or any(
        prefix in (linked.prefixes or ()) for linked in _propose_first(table, *LINKED_JET_PROPOSERS)
    )


def list_jet_collections(table: Table) -> list[str]:
    """Return the names of the jet collections in a table of events."""
    return [
        layout.particle_collection or "these records"
        for layout in propose_generic_layouts(table)
        if _is_jet_collection(table, _get_collection_prefix(table, layout))
    ]


def has_several_jets_per_row(table: Table, layout: Layout) -> bool:
    """Test whether the stored jet pT, or else another collection that is named as jets, lists several."""
    columns = [layout.stored_pt] if layout.stored_pt else []
    if not columns and layout.kind is LayoutKind.GENERIC:
        columns = [
            other.columns.px or str(other.columns.pt)
            for other in propose_generic_layouts(table)
            if other.particle_collection != layout.particle_collection
            and _JET_COLLECTION_PATTERN.fullmatch(other.particle_collection)
        ]
    return any(_lists_several_jets(table, layout, column) for column in columns)


def _lists_several_jets(table: Table, layout: Layout, column: str | None) -> bool:
    """Test whether `column` has several values in a row, but not one for each object of `layout`."""
    if not column or count_axes(table, column) != 2:
        return False
    counts = _read_first_lists(table, column).counts
    object_counts = _read_first_lists(table, layout.columns.px or str(layout.columns.pt)).counts
    return bool((counts > 1).any()) and not np.array_equal(counts, object_counts)


def is_flat(table: Table) -> bool:
    """Test whether `table` has one value a row in each column, and no series of numbered columns."""
    has_series = any(len(names) >= MIN_SERIES_LENGTH for names in table.numbered_columns.values())
    is_probed = not has_series and len(table.names) < MAX_PROBED_COLUMNS
    return is_probed and all(count_axes(table, name) == 1 for name in table.names)


def count_axes(table: Table, name: str) -> int:
    """Return the number of axes of the column `name`, or 0 if it cannot be read."""
    try:
        return table.read_first_row(name).ndim
    except JettagError:
        return 0


def _read_first_lists(table: Table, name: str) -> Ragged:
    return to_ragged(next(table.iter_blocks([name], SAMPLE_ROWS))[name])


def _are_one_hot(table: Table, names: list[str]) -> bool:
    """Test whether the first rows of the columns `names` are flags, of which at most one is set."""
    if any(count_axes(table, name) != 1 for name in names):
        return False
    flags = np.stack([np.asarray(column) for column in next(table.iter_blocks(names, SAMPLE_ROWS)).values()])
    return bool(np.isin(flags, (0, 1)).all() and (flags.sum(axis=0) <= 1).all())


def _is_jet_collection(table: Table, prefix: str) -> bool:
    column = table.find_first(*(prefix + name for name in _JET_FIELDS))
    return column is not None and table.read_first_row(column).ndim > 1


def _get_collection_prefix(table: Table, layout: Layout) -> str:
    return next((prefix for prefix in layout.get_prefixes(table) if prefix[-1:] in "_."), "")


def _propose_first(table: Table, *proposers: LayoutProposer) -> list[Layout]:
    return next(filter(None, (list(propose(table)) for propose in proposers)), [])
