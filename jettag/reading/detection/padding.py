"""Resolve a layout against the first rows of a table: its nesting, and a mask or count for its padding."""

import re
from dataclasses import replace
from itertools import product

import numpy as np

from jettag.errors import JettagError
from jettag.expressions.parser import quote_name
from jettag.expressions.ragged import Block, Column, Ragged, to_ragged
from jettag.io.table import Table
from jettag.reading.column_mapping import ColumnMapping
from jettag.reading.decoding.association import has_per_event_counts
from jettag.reading.layouts.layout import Layout, ResolvedLayout
from jettag.reading.layouts.per_jet import get_row_shape

SAMPLE_ROWS = 16
MASK_NAMES = ("mask", "masks", "valid", "is_valid", "isValid", "is_real", "real")
_PARTICLE_PATTERN = r"(part(icle)?|const(it(uent)?)?|cand(idate)?|obj(ect)?|pf(cand)?)s?"


def resolve_layout(table: Table, proposal: Layout, reference_column: str = "") -> list[ResolvedLayout]:
    """Detect the nesting and padding of `proposal`. `reference_column` defaults to its px or pt.

    If padded rows have a count column beside them, return two layouts: with that count and without it.
    """
    columns = proposal.columns
    reference_column = reference_column or columns.px or str(columns.pt)
    layout = ResolvedLayout(proposal, columns, reference_column, proposal.padding_mask)
    if columns.jet_index or columns.particle_index:
        return [replace(layout, has_events=True)]
    block = _read_first_rows(table, reference_column, *columns.get_expressions("count").values())
    depth = block[reference_column].ndim
    lengths = _get_innermost_lists(block[reference_column]).counts
    is_split_by_count = depth == 2 and has_per_event_counts(block, columns)
    layout = replace(
        layout,
        depth=depth,
        is_padded=bool(lengths.any() and (lengths == lengths[0]).all()),
        has_events=is_split_by_count or depth > 2 or bool(columns.cluster),
    )
    if is_split_by_count or not layout.is_padded or layout.padding_mask:
        return [layout]
    prefixes = [prefix for prefix in proposal.get_prefixes(table) if prefix[-1:] in "_./"]
    if columns.mask is not False and (mask := _find_mask(table, layout, prefixes)):
        return [replace(layout, padding_mask=mask)]
    if columns.count is None and (count := _find_count(table, depth, prefixes)):
        return [
            replace(layout, columns=columns.merge(ColumnMapping(count=count)), count_choice=count),
            replace(layout, proposal=replace(proposal, stored_count=None), count_choice=False),
        ]
    return [layout]


def estimate_objects_per_row(table: Table, layout: ResolvedLayout) -> float:
    """Return the mean number of objects in the first rows of `table`."""
    column = _read_first_rows(table, layout.reference_column)[layout.reference_column]
    return float(_get_innermost_lists(column).counts.sum() / max(len(column), 1))


def _find_mask(table: Table, layout: ResolvedLayout, prefixes: list[str]) -> str | None:
    """Find a column of flags with the shape of the momenta, unless the mapping's `mask` already uses it."""
    array_name = layout.reference_column.partition("[")[0]
    user_mask_names = table.parse(layout.columns.mask).names if layout.columns.mask else ()
    prefixes = list(dict.fromkeys([*prefixes, f"{array_name}_", "", "part_"]))
    for name in filter(table.has_columns, map("".join, product(prefixes, MASK_NAMES))):
        if table.find_column(name) in map(table.find_column, user_mask_names):
            return None
        mask = f"{quote_name(name)}[0]" if table.read_first_row(name).ndim > layout.depth else name
        block = _read_first_rows(table, mask, layout.reference_column)
        flags = _get_innermost_lists(block[mask])
        objects = _get_innermost_lists(block[layout.reference_column])
        if block[mask].ndim != layout.depth or not np.array_equal(flags.counts, objects.counts):
            continue
        is_set = (np.asarray(flags.values) > 0).reshape(len(objects), -1)
        is_filled = (np.nan_to_num(np.asarray(objects.values)) != 0).reshape(len(objects), -1)
        if not (is_set & is_filled).any():  # it marks the padding, which is zero and is removed anyway
            return None
        is_first_object_set = is_set[np.arange(len(objects)), is_filled.argmax(axis=1)]
        if is_first_object_set[is_filled.any(axis=1)].mean() < 0.5:
            raise JettagError(
                f"`{name}` may mark the particles or the padding. Give mask={name} or 'mask={name} == 0'."
            )
        return mask
    return None


def _find_count(table: Table, depth: int, prefixes: list[str]) -> str | None:
    """Find a column that is named like a constituent count and has one value per jet."""
    objects = "|".join([_PARTICLE_PATTERN, *(f"{re.escape(prefix[:-1])}s?" for prefix in prefixes if prefix)])
    pattern = re.compile(rf"(jet_?)?((n|num)_?({objects})|counts?|multiplicity|lengths?|n)", re.IGNORECASE)
    prefixed_names = {prefix + name for prefix in prefixes for name in ("n", "count", "size")}
    for name in table.names:
        is_count = pattern.fullmatch(name) or name in prefixed_names
        if is_count and (table.read_first_row(name).ndim == depth - 1 or get_row_shape(table, name) == (1,)):
            return name
    return None


def _read_first_rows(table: Table, *references: str) -> Block:
    return next(table.iter_blocks(references, SAMPLE_ROWS))


def _get_innermost_lists(column: Column) -> Ragged:
    lists = to_ragged(column) if column.ndim > 1 else Ragged(column, np.zeros(0, np.int64))
    return _get_innermost_lists(lists.values) if lists.values.ndim > 1 else lists
