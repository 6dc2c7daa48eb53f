"""Detect a file's label and weight columns, and match its labels to the requested classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np

from jettag.data.classes import (
    JETCLASS_CLASSES,
    TOP_CLASSES,
    find_class,
    get_background_index,
    is_physical_class,
    match_classes,
    match_classes_with_fallback,
    remove_flag_prefix,
    sort_background_first,
)
from jettag.data.jets import NO_CLASS
from jettag.errors import JettagError
from jettag.io.table import Ragged, Table
from jettag.reading.column_mapping import ColumnMapping, LabelValue
from jettag.reading.decoding.decoder import Decoder
from jettag.reading.decoding.labels import LabelMapping, encode_label_values
from jettag.reading.formatting import format_mapping
from jettag.reading.layouts.per_jet import get_row_shape
from jettag.reading.options import ReadOptions

LABEL_NAMES = ("label", "labels", "is_signal")
LABEL_BLOCK_SIZE = 1 << 16
MAX_LABEL_BLOCKS = 16


class AmbiguousLabelsError(JettagError):
    """The labels could mean several sets of classes. It is raised to the user only if labels are needed."""


@dataclass(frozen=True)
class LabelDetector:
    """Detects the labels and weights of one table."""

    table: Table
    decoder: Decoder
    mapping: ColumnMapping  # the user's mapping merged over the saved one
    options: ReadOptions
    path: Path | None = None  # of a local file

    def detect_weight(self) -> str | Literal[False] | None:
        """Return the weight expression of the mapping, or else of the layout, or else the column `weight`."""
        weight = self.decoder.layout.columns.weight if self.mapping.weight is None else self.mapping.weight
        return self._find_per_jet_column(["weight"]) if weight is None else weight

    def detect_labels(self, file_class: str | None) -> LabelMapping:
        """Find the labels, and match them to the requested classes. `file_class` labels the whole file."""
        layout = self.decoder.layout.proposal
        labels = LabelMapping(False, layout.columns.label_values, layout.classes, layout.classes_are_default)
        if self.path and self.path.parent == files("jettag.assets"):  # the bundled jets
            labels = replace(labels, classes=TOP_CLASSES, classes_are_default=False)
        if file_class is not None:
            return replace(labels, file_label=_find_file_label(file_class, self.options.classes))
        if self.mapping.label is False:
            return labels
        column = layout.columns.label or self._find_per_jet_column(LABEL_NAMES)
        try:
            return self._match_to_classes(self._apply_mapping(replace(labels, column=column)))
        except AmbiguousLabelsError:
            if self.options.labelled:
                raise
            return labels

    def _find_per_jet_column(self, names: Sequence[str]) -> str | None:
        layout = self.decoder.layout
        max_depth = 2 if layout.has_events else 1
        candidates = (prefix + name for prefix in ("", layout.proposal.jet_prefix) for name in names)
        for name in filter(self.table.has_columns, dict.fromkeys(candidates)):
            if self.table.read_first_row(name).ndim <= max_depth or get_row_shape(self.table, name) == (1,):
                return name
        return None

    def _apply_mapping(self, labels: LabelMapping) -> LabelMapping:
        """Override the file's default `labels` with the label keys of the mapping."""
        column = self.mapping.label
        values = self.mapping.label_values
        is_same_column = column is None or str(column).casefold() == str(labels.column).casefold()
        # A saved mapping that names a standard label column stands for this file's label column.
        is_saved_standard_name = self.options.columns.label is None and column in LABEL_NAMES
        if not (is_same_column or (labels.column and is_saved_standard_name)):
            labels = LabelMapping(column, values, (), False)
        elif values and (self.options.columns.label_values or self._should_use_saved_values(labels, values)):
            labels = LabelMapping(labels.column, values, (), False)
        if self.mapping.label_names:
            labels = replace(labels, classes=tuple(self.mapping.label_names), classes_are_default=False)
        return labels

    def _should_use_saved_values(self, labels: LabelMapping, values: Sequence[LabelValue]) -> bool:
        """Decide whether a model's label `values` apply to a column that could also hold class indices."""
        if not labels.column:
            return False
        stored = self._read_distinct_labels(str(labels.column), len(values))
        if not len(stored) or not np.isin(stored, range(len(values))).all():
            return True
        encoded = encode_label_values(stored, values)
        if np.array_equal(encoded, stored):
            return True
        if (labels.classes and not labels.classes_are_default) or (encoded == NO_CLASS).all():
            return False
        saved = format_mapping({"label_values": values})
        identity = format_mapping({"label_values": list(range(len(values)))})
        raise AmbiguousLabelsError(
            f"the model was trained with {saved}, which may not hold for this file. Give that in the "
            f"mapping, or {identity} if its labels count from the background."
        )

    def _match_to_classes(self, labels: LabelMapping) -> LabelMapping:
        """Name the file's classes, and find the index of each in `options.classes`."""
        if not labels.column:
            return labels
        classes = self.options.classes
        entries = labels.column if isinstance(labels.column, list) else labels.values
        names = labels.classes or classes
        if entries and names and len(entries) != len(names):
            raise JettagError(
                f"the mapping gives {len(entries)} labels for the classes {', '.join(names)}. "
                "To give only some of them, name them too, as in label_names=[qcd,top]."
            )
        if isinstance(labels.column, list) and labels.classes:
            return _match_one_hot(labels, dict(zip(labels.classes, labels.column, strict=True)), classes)
        if one_hot_columns := find_one_hot_columns(self.table, labels.column):
            return _match_one_hot(labels, one_hot_columns, classes)
        if entries and not labels.classes:
            names = tuple(str(entry).removeprefix("label_") for entry in entries)
            # Names that are themselves indices would mislead: the class `1` may have the index 0.
            are_indices = set(names) == set(map(str, range(len(names))))
            return replace(labels, classes=() if are_indices else names)
        if labels.classes_are_default or not labels.classes:
            if self.options.classes_from_model:
                self._check_unnamed_labels(str(labels.column))
            return labels
        if not classes:
            return labels
        # The `data.classes` of a run name the labels of other jets that are stored in a top-tagging layout.
        is_renamed = not (self.options.classes_from_model or self.mapping.label_names)
        if is_renamed and labels.classes == TOP_CLASSES and find_class("top", classes) is None:
            return replace(labels, classes_are_default=True)
        indices = tuple(match_classes_with_fallback(labels.classes, classes))
        return labels if indices == tuple(range(len(indices))) else replace(labels, class_indices=indices)

    def _check_unnamed_labels(self, column: str) -> None:
        """Raise unless the numbers in `column` can only be the indices of a model's classes."""
        classes = self.options.classes
        is_top_second = find_class("top", classes) == 1
        is_background_first = get_background_index(classes) == 0
        if is_background_first and (len(classes) <= 2 or is_top_second or not is_physical_class(classes[1])):
            return
        stored = self._read_distinct_labels(column, len(classes))
        max_label = int(stored.max(initial=0))
        if is_background_first:
            # Users who number their own classes may store each in a separate file.
            is_class_file = len(stored) == 1 and tuple(classes) != JETCLASS_CLASSES
            is_ambiguous = 0 < max_label < len(classes) - 1 and not is_class_file
        else:  # the file may count from the background
            is_ambiguous = len(stored) > 0 and max_label < 2
        if is_ambiguous:
            example = format_mapping({"label_names": list(sort_background_first(classes)[:2])})
            raise AmbiguousLabelsError(
                f"its labels go up to {max_label}, and do not say which of the model's classes "
                f"({', '.join(classes)}) they are. Name them from 0 in the mapping, as in {example}."
            )

    def _read_distinct_labels(self, column: str, class_count: int) -> np.ndarray:
        """Return the distinct numeric labels of the first rows. Reading stops at `class_count` of them."""
        distinct = np.empty(0)
        if not self.table.has_columns(column):
            return distinct
        for block in islice(self.table.iter_blocks([column], LABEL_BLOCK_SIZE), MAX_LABEL_BLOCKS):
            values = block[column]
            if isinstance(values, np.ndarray) and values.ndim == 2 and not self.decoder.layout.has_events:
                values = np.arange(values.shape[1]) if values.shape[1] > 1 else values  # one-hot
            while isinstance(values, Ragged):
                values = values.values
            if values.dtype.kind not in "biuf":
                break
            distinct = np.union1d(distinct, values[np.isfinite(values)])
            if len(distinct) >= class_count:
                break
        return distinct


def find_one_hot_columns(table: Table, label: object) -> dict[str, str]:
    """Return the columns that match a `label` pattern such as `label_*`, by class name."""
    if not (isinstance(label, str) and label.endswith("*")):
        return {}
    prefix = label[:-1].casefold()
    names = [name for name in table.names if name.casefold().startswith(prefix)]
    return {remove_flag_prefix(name[len(prefix) :]): name for name in names}


def _find_file_label(name: str, classes: Sequence[str]) -> int:
    if (index := match_classes([name], classes)[0]) != NO_CLASS:
        return index
    if name.isdecimal() and int(name) < len(classes):
        return int(name)
    raise JettagError(f"is given the class `{name}`, but the classes are {', '.join(classes)}.")


def _match_one_hot(labels: LabelMapping, columns: dict[str, str], classes: Sequence[str]) -> LabelMapping:
    """`columns` maps the file's class names to one-hot columns. Only those of `classes` are read."""
    file_classes = labels.classes or sort_background_first(list(columns))
    indices = dict(zip(columns.values(), match_classes(list(columns), classes or file_classes), strict=True))
    used = sorted((column for column in indices if indices[column] != NO_CLASS), key=indices.__getitem__)
    class_indices = tuple(indices[column] for column in used)
    return replace(labels, column=used, classes=file_classes, class_indices=class_indices)
