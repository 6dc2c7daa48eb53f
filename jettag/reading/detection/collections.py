"""Detect the columns of an additional collection, such as the vertices or tracks of each jet."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from jettag.errors import JettagError
from jettag.io.table import Table
from jettag.reading.column_mapping import MOMENTUM_KEYS, STRUCTURE_KEYS, CollectionMapping, ColumnMapping
from jettag.reading.decoding.decoder import Decoder
from jettag.reading.decoding.names import NameResolver
from jettag.reading.decoding.plan import CollectionReader
from jettag.reading.detection.padding import resolve_layout
from jettag.reading.detection.proposals import propose_layouts
from jettag.reading.layouts.layout import Layout, LayoutKind, ResolvedLayout
from jettag.reading.layouts.vectors import JET_INDEX_NAMES, find_momentum_columns


def detect_collection(
    table: Table, constituents: ResolvedLayout, name: str, features: Sequence[str]
) -> CollectionReader:
    """Build the reader of `features` for the collection `name`. `constituents` is the table's main layout."""
    proposal = _propose_layout(table, constituents, name, features)
    resolver = replace(NameResolver.from_layout(table, proposal), collection=name)
    expressions = [resolver.resolve(text, per_object=True) for text in features]
    object_columns = [
        column
        for expression in expressions
        for column in expression.iter_references()
        if column.startswith(resolver.prefixes[:1]) and table.read_first_row(column).ndim > 1
    ]
    columns = proposal.columns
    reference_column = columns.px or columns.pt or next(iter(object_columns), columns.jet_index)
    if not reference_column:
        raise JettagError(f"has no columns for the collection `{name}`. Map them under collections.{name}.")
    layout = resolve_layout(table, proposal, reference_column)[0]
    if constituents.has_events and (constituents.columns.cluster or not layout.has_events):
        raise JettagError(
            f"does not say which of `{name}` belong to which jet. Give collections.{name}.jet_index."
        )
    return CollectionReader(Decoder(layout, resolver, object_columns), expressions)


def _propose_layout(table: Table, constituents: ResolvedLayout, name: str, features: Sequence[str]) -> Layout:
    """Look under the collection's prefix for the columns that its mapping omits."""
    mapping = constituents.columns.collections.get(name, CollectionMapping())
    if has_momenta := bool(mapping.get_expressions(*MOMENTUM_KEYS)):
        mapping.check_momenta()
    elif constituents.proposal.kind is LayoutKind.SALT:
        for layout in propose_layouts(table):
            if layout.particle_collection == name:
                return replace(layout, columns=layout.columns.merge(mapping), stored_pt=None)
    prefix = _find_prefix(table, name, mapping, features)
    momenta = find_momentum_columns(table, prefix) if prefix and not has_momenta else {}
    # CMS stores such a collection for each jet collection, and only that of the selected jets is linked.
    jets = constituents.proposal.jet_collection
    matches_jets = not jets or "Jet" not in prefix or prefix.startswith(jets)
    jet_index = None
    if constituents.has_events and matches_jets and not mapping.get_expressions(*STRUCTURE_KEYS):
        jet_index = table.find_first(*(prefix + leaf for leaf in JET_INDEX_NAMES))
    inherited = constituents.columns.model_dump(include={"units", "correct_dz_error"})
    columns = ColumnMapping(**momenta, **inherited, jet_index=jet_index).merge(mapping)
    return Layout(name, columns, prefixes=(prefix,), jet_prefix=constituents.proposal.jet_prefix)


def _find_prefix(table: Table, name: str, mapping: CollectionMapping, features: Sequence[str]) -> str:
    """Prefer the prefix of the mapped columns, since the name `sv` need not mean NanoAOD's `SV_`."""

    def list_prefixes(expressions: Iterable[str]) -> list[str]:
        columns = (column for text in expressions for column in table.parse(text).names)
        return [re.sub(r"[^_./]*$", "", column) for column in columns if table.find_column(column)]

    keys = MOMENTUM_KEYS if mapping.particle_index else (*MOMENTUM_KEYS, "jet_index")
    from_mapping = list_prefixes([*mapping.get_expressions(*keys).values(), *mapping.features.values()])
    from_name = [
        prefix
        for prefix in (f"{name}_", f"{name}.", f"{name}/")
        if any(column.casefold().startswith(prefix.casefold()) for column in table.names)
    ]
    return [*filter(None, from_mapping), *from_name, *from_mapping, *list_prefixes(features), f"{name}_"][0]
