"""Suggest mappings for a table of unknown layout. Each suggestion has been validated on the first jets."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from jettag.errors import JettagError
from jettag.expressions.ragged import to_ragged
from jettag.io.table import Table
from jettag.reading.column_mapping import ColumnMapping
from jettag.reading.detection.padding import resolve_layout
from jettag.reading.detection.proposals import (
    SAMPLE_ROWS,
    count_axes,
    has_several_jets_per_row,
    iter_puppi_variants,
    link_by_jet_index,
    list_jet_collections,
)
from jettag.reading.detection.selection import evaluate_layouts, read_validation_sample
from jettag.reading.formatting import EXAMPLE_JET_DEFINITION
from jettag.reading.layouts.layout import Layout, ResolvedLayout
from jettag.reading.layouts.per_jet import get_row_shape, map_log_features
from jettag.reading.layouts.vectors import map_components, names_other_objects, propose_generic_layouts

COMPONENT_ORDERS = (
    ("energy", "px", "py", "pz"),
    ("px", "py", "pz", "energy"),
    ("pt", "eta", "phi"),
    ("eta", "phi", "pt"),
    ("energy", "pt", "eta", "phi"),
)
MAX_COMPONENT_COUNT = 8  # a longer second axis holds the slots
MAX_PROBED_ARRAYS = 50  # wider tables are not searched for arrays of components
MAX_PT_IN_GEV = 2e4  # a higher median pT implies MeV
MAX_PT_IN_MEV = 1e7
MIN_EVENT_SIZE = 100  # a list with more particles than this may be a whole event


def suggest_layouts(table: Table) -> list[ResolvedLayout]:
    """Return the guessed layouts that yield jets, or else those that yield events to cluster."""
    has_events = bool(list_jet_collections(table))
    layouts = []
    for proposal in _guess_layouts(table):
        with suppress(JettagError):
            layouts += resolve_layout(table, replace(proposal, is_tentative=True))
    layouts = [
        layout
        for layout in layouts
        if layout.has_events or not (has_events or has_several_jets_per_row(table, layout.proposal))
    ]
    candidates, _ = evaluate_layouts({"": table}, [("", layout) for layout in layouts])
    suggestions = []
    for _, layout, sample in candidates:
        pt = np.median(sample.total_pt[sample.usable])
        if pt < MAX_PT_IN_MEV:
            units = ColumnMapping(units="MeV" if pt > MAX_PT_IN_GEV else None)
            suggestions.append(replace(layout, columns=layout.columns.merge(units)))
    return suggestions or list(_guess_event_layouts(table))


def _guess_layouts(table: Table) -> Iterator[Layout]:
    for layout in propose_generic_layouts(table):
        if not names_other_objects(layout.particle_collection):
            yield from iter_puppi_variants(table, link_by_jet_index(table, layout))
    for name in table.names if len(table.names) <= MAX_PROBED_ARRAYS else ():
        if momenta := count_axes(table, name) == 3 and map_log_features(table, name):
            yield Layout("array", ColumnMapping(**momenta), particle_collection=name)
        elif count_axes(table, name) == 3:
            shape = get_row_shape(table, name)
            axis = 1 if shape and shape[0] < shape[1] and shape[0] <= MAX_COMPONENT_COUNT else -1
            for order in COMPONENT_ORDERS:
                columns = ColumnMapping(**map_components(name, order, axis))
                if not (columns.pt and _has_negative_values(table, columns.pt)):
                    yield Layout("array", columns, particle_collection=f"{name} {order}")


def _has_negative_values(table: Table, column: str) -> bool:
    """Test whether `column` has negative values other than one fill value, as ln pT does."""
    with suppress(JettagError):
        values = np.asarray(to_ragged(next(table.iter_blocks([column], SAMPLE_ROWS))[column]).values)
        return len(np.unique(values[values < 0])) > 1
    return False


def _guess_event_layouts(table: Table) -> Iterator[ResolvedLayout]:
    """Skip generator records, which repeat each particle before and after it radiates."""
    for proposal in propose_generic_layouts(table):
        with suppress(JettagError):
            layout = resolve_layout(table, proposal)[0]
            is_list = layout.depth == 2 and not proposal.particle_collection.startswith("Gen")
            if is_list and np.median(read_validation_sample(table, layout).counts) > MIN_EVENT_SIZE:
                clustering = ColumnMapping(cluster=EXAMPLE_JET_DEFINITION)
                yield replace(layout, columns=layout.columns.merge(clustering))
