"""The file descriptions that `jettag inspect` prints."""

import re
import shlex
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from jettag.data.jets import NO_CLASS
from jettag.errors import JettagError
from jettag.evaluation.table import replace_control_characters
from jettag.io.sources import Source, find_sources
from jettag.io.table import Table
from jettag.reading.column_mapping import parse_column_mapping
from jettag.reading.cutflow import Cutflow
from jettag.reading.detection import selection
from jettag.reading.detection.particle_rows import group_particle_rows
from jettag.reading.detection.proposals import MIN_SERIES_LENGTH, has_unclustered_events
from jettag.reading.detection.suggestions import suggest_layouts
from jettag.reading.formatting import format_mapping
from jettag.reading.layouts.layout import LayoutKind, ResolvedLayout
from jettag.reading.options import ReadOptions
from jettag.reading.reader import EmptyInputError, JetFile
from jettag.reading.validation import COLLIDER_PT_RANGE, check_pt_scale

DEFAULT_MAX_JETS = 500_000
MAX_COLUMNS_SHOWN = 40  # a wider table is listed by collection
MAX_COLLECTIONS_SHOWN = 200
MAX_CLASSES_SHOWN = 30
MAX_FIELD_LIST_LENGTH = 80  # characters
MAX_MAPPING_LENGTH = 400  # characters; a longer mapping, such as Delphes's, is replaced by its selector
_EVENT_WEIGHT_PATTERN = re.compile(
    r"(jets[._])?(gen|generator|mc|event|evt)[._]?(event)?weight", re.IGNORECASE
)


def describe_files(
    files: Any,
    *,
    columns: Mapping[str, Any] | None = None,
    units: str | None = None,
    max_jets: int = DEFAULT_MAX_JETS,
) -> Iterator[str]:
    """Yield a description of each file's first `max_jets` jets, or of the mapping that the file needs.

    `files`, `columns` and `units` are as in `iter_jets`.
    """
    options = ReadOptions(parse_column_mapping(columns, units))
    for source in map(Source.with_file_cache, find_sources(files)):
        classes = [source.label] if source.label else []
        failure = None
        try:
            lines = _describe_jets(JetFile(source, replace(options, classes=classes)), max_jets)
        except EmptyInputError as error:
            lines = [_to_sentence(source, error)]
        except JettagError as error:
            lines, is_resolved = _describe_failure(source, error)
            failure = None if is_resolved else JettagError(_remove_inspect_advice(error))
        yield "\n  ".join(map(replace_control_characters, [str(source), *lines]))
        if failure:
            raise failure


def _describe_jets(file: JetFile, max_jets: int) -> list[str]:
    cutflow = Cutflow()
    label_counts = Counter[int]()
    row_count = 0
    values = defaultdict(list)
    notes = []
    with closing(file.iter_chunks()) as chunks:
        for chunk in chunks:
            jets = chunk.jets
            row_count += chunk.row_count
            cutflow.record_chunk(file, chunk)
            label_counts.update([] if jets.labels is None else jets.labels.tolist())
            values["constituents"].append(jets.counts[jets.usable])
            values["pT (GeV)"].append(jets.total_pt[jets.usable])
            values["weights"].append(np.empty(0) if jets.weights is None else jets.weights)
            if cutflow.jets >= max_jets and row_count != file.row_count:
                total = f" of {file.row_count:,}" if file.row_count else ""
                notes.append(f"Only the first {row_count:,} rows were read{total}.")
                break
    try:
        check_pt_scale(np.concatenate(values["pT (GeV)"]), COLLIDER_PT_RANGE, file.columns.units)
    except JettagError as error:
        notes.append(f"Check the units: {error}")
    if len(label_counts) > MAX_CLASSES_SHOWN:
        notes.append(f"Only the first {MAX_CLASSES_SHOWN} of its {len(label_counts)} classes are shown.")
    with file.source.open_tables() as tables:
        table = tables[file.table_name]
        column_lines = _describe_columns(table, file.table_name)
        other_selectors = _format_other_selectors(table, file)
        weights = [name for name in table.names if _EVENT_WEIGHT_PATTERN.fullmatch(name)]
    if not file.columns.weight and (weight := min(weights, key=len, default=None)):
        notes.append(f"`{weight}` is not used. To weight the jets, add weight={weight} to --columns.")
    mapping = _format_layout(file.layout)
    fields = {
        "layout": file.layout.proposal.name + (f", in `{file.table_name}`" if file.table_name else ""),
        "mapping": mapping if len(mapping) < MAX_MAPPING_LENGTH else format_mapping(file.layout.selector),
        "also holds": other_selectors,
        "jets": f"{cutflow}" + ("" if chunk.jets_per_event is None else f" in {row_count:,} events"),
        "classes": _format_class_counts(file, label_counts) or "no labels",
        **{name: _format_distribution(np.concatenate(arrays)) for name, arrays in values.items()},
    }
    return [*column_lines, *(f"{name:14}{value}" for name, value in fields.items() if value), *notes]


def _format_other_selectors(table: Table, file: JetFile) -> str:
    if file.layout.proposal.kind is LayoutKind.GENERIC or not file.layout.proposal.selector:
        return ""
    selected = format_mapping(file.layout.proposal.selector)
    return ", ".join(
        name for name in selection.list_valid_selectors(table, file.columns.cluster) if name != selected
    )


def _format_class_counts(file: JetFile, counts: Counter[int]) -> str:
    classes = file.options.classes or file.classes
    if file.classes_are_default and max(counts, default=0) >= len(classes):
        classes = ()
    names = {NO_CLASS: "no class", **dict(enumerate(classes))}
    labels = sorted(counts)[:MAX_CLASSES_SHOWN]
    return ", ".join(f"{names.get(label, f'label {label}')} {counts[label]:,}" for label in labels)


def _format_distribution(values: np.ndarray) -> str:
    if not len(values):
        return ""
    extent = f"{values.min():.5g} to {values.max():.5g}"
    return f"{extent}, median {np.median(values):.5g}, mean {values.mean():.5g}"


def _format_layout(layout: ResolvedLayout) -> str:
    mask = {"mask": layout.padding_mask} if layout.padding_mask else {}
    columns = layout.columns.model_dump(exclude_defaults=True, exclude={"features", "collections"})
    return format_mapping(mask | columns)


def _remove_inspect_advice(error: JettagError) -> str:
    return re.sub(r"(?<=[.?]) [^.`]*`jettag inspect`[^.]*\.", "", str(error))


def _to_sentence(source: Source, error: JettagError) -> str:
    reason = _remove_inspect_advice(error).removeprefix(f"{source}: ")
    return f"It {reason}" if re.match(r"(holds|has|can) ", reason) else reason[:1].upper() + reason[1:]


def _describe_columns(table: Table, table_name: str) -> list[str]:
    title = f"`{table_name}` has these columns:" if table_name else "It has these columns:"
    return [title, *(f"  {line}" for line in _list_columns(table))]


def _describe_failure(source: Source, error: JettagError) -> tuple[list[str], bool]:
    """Return the columns and the mappings that give jets, and whether those lines stand in for `error`."""
    is_undetected = isinstance(error, selection.LayoutDetectionError)
    with source.open_tables() as stored_tables:
        tables = {name: group_particle_rows(table) for name, table in stored_tables.items()}
        name = getattr(error, "table_name", None) or source.table_name
        name = name if name in tables else selection.find_main_table(tables)
        lines = _describe_columns(tables[name], name)
        is_known = isinstance(error, selection.AmbiguousLayoutError) or has_unclustered_events(tables[name])
        suggestions = [] if is_known else suggest_layouts(tables[name])
    if other_tables := ", ".join(other for other in tables if other and other != name):
        lines.append(f"Add `:NAME` to the file's name to see one of {other_tables}.")
    if suggestions:
        lines.append("These mappings give jets. Add label=COLUMN if there are labels:")
        lines += [f"  --columns {shlex.quote(_format_layout(layout))}" for layout in suggestions]
    elif isinstance(error, selection.UnknownLayoutError):
        lines += [
            "The layout is not known.",
            "Name the columns of the constituents, with --columns or under data.columns in a config.",
            "Keys: px, py, pz or pt, eta, phi; energy or mass; units; mask or count for padding;",
            "jet_index and particle_index where a row is an event; label and weight, which are optional.",
        ]
    elif is_undetected:
        lines.append(_to_sentence(source, error))
    return lines, is_undetected


def _is_array_column(table: Table, name: str) -> bool:
    return table.describe_shape(name).count(" × ") > 1


def _list_columns(table: Table) -> list[str]:
    """Return a line for each column, or for each collection if the table is wide."""
    series = {
        pattern: names for pattern, names in table.numbered_columns.items() if len(names) >= MIN_SERIES_LENGTH
    }
    numbered = {name for names in series.values() for name in names}
    names = [name for name in table.names if name not in numbered] + list(series)
    if len(names) <= MAX_COLUMNS_SHOWN:
        return [f"{name:30} {table.describe_shape(name)}" for name in names]
    # uproot writes a counter `nNAME` for each array column that is not part of a record.
    counted = {name[1:] for name in names if name.startswith("n")} & set(names)
    counters = {f"n{name}" for name in counted if _is_array_column(table, name)}
    names = [name for name in names if name not in counters]
    collections = defaultdict(list)
    for name in names:
        match = re.match(r"[^./]+[./]|_?[^_]+_", name)
        collections[match[0] if match else ""].append(name)
    lines = []
    ungrouped = []
    for prefix, members in collections.items():
        if prefix and len(members) > 1:
            fields = " ".join(sorted((name.removeprefix(prefix) for name in members), key=len))
            fields = textwrap.shorten(fields, MAX_FIELD_LIST_LENGTH, placeholder=" ...")
            kind = "array" if _is_array_column(table, min(members, key=len)) else "scalar"
            lines.append(f"{prefix + '*':30} {len(members):4} {kind + ' columns:':15} {fields}")
        else:
            ungrouped += members
    if len(lines) > MAX_COLLECTIONS_SHOWN:
        lines[MAX_COLLECTIONS_SHOWN:] = [f"and {len(lines) - MAX_COLLECTIONS_SHOWN} more"]
    # Omit the counts of collections, such as `nJet` and `Jet_size`.
    ungrouped = [
        name for name in ungrouped if f"{name[1:]}_" not in collections and not name.endswith("_size")
    ]
    return lines + textwrap.wrap(" ".join(ungrouped), 116, max_lines=8)
