"""Convert stored labels to class indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from jettag.data.classes import match_classes
from jettag.data.jets import NO_CLASS
from jettag.errors import JettagError
from jettag.expressions.ragged import to_ragged
from jettag.reading.column_mapping import LabelValue
from jettag.reading.decoding.association import to_per_jet
from jettag.reading.decoding.context import EvaluationContext
from jettag.reading.decoding.names import NameResolver
from jettag.reading.options import ReadOptions

MAX_CLASSES = 1000


@dataclass(frozen=True)
class LabelMapping:
    """Where one file stores its labels, and what they mean."""

    column: str | list[str] | Literal[False] | None  # a list names one-hot columns
    values: list[LabelValue] | None  # the stored value of each class, if it is not the index
    classes: tuple[str, ...]  # the file's class names
    classes_are_default: bool  # `classes` are the layout's default, and may not apply to this file
    class_indices: tuple[int, ...] | None = None  # each file class's index among the requested ones
    file_label: int | None = None  # the class index of every jet, if the user gave the file a class


class LabelDecoder:
    """Decodes the labels of one file."""

    def __init__(self, mapping: LabelMapping, resolver: NameResolver, options: ReadOptions) -> None:
        self.mapping = mapping
        self.options = options
        columns = [mapping.column] if isinstance(mapping.column, str) else mapping.column or []
        self.expressions = [resolver.resolve(column) for column in columns if column]

    def decode(self, context: EvaluationContext, first_index: int) -> np.ndarray | None:
        """Return the (jets,) indices into the requested classes, or None if the file has no labels.

        `first_index` is the index of the context's first jet in the file.
        """
        mapping = self.mapping
        classes = self.options.classes
        if mapping.file_label is not None:
            return np.full(len(context.jets), mapping.file_label)
        if not self.expressions:
            return None
        stored = self._read_stored(context)
        if isinstance(mapping.column, list):
            labels = stored
        elif mapping.values:
            labels = encode_label_values(stored, mapping.values)
        elif stored.dtype.kind in "biuf":
            valid_classes = classes if mapping.class_indices is None else mapping.classes
            labels = _to_class_indices(stored + 0, valid_classes, first_index, strict=self.options.labelled)
        elif self.options.labelled and len(stored) and not classes:
            raise JettagError(
                f"`{mapping.column}` holds text. List its values, background first, in data.classes."
            )
        else:
            return encode_label_values(stored, classes or mapping.classes)
        if mapping.class_indices is None:
            return labels
        lookup = np.array([*mapping.class_indices, NO_CLASS])
        return lookup[np.where(labels < 0, -1, np.minimum(labels, len(lookup) - 1))]

    def _read_stored(self, context: EvaluationContext) -> np.ndarray:
        """Return one stored value per jet. One-hot labels are converted to indices."""
        if isinstance(self.mapping.column, list):
            return _from_one_hot(np.column_stack(list(map(context.evaluate_per_jet, self.expressions))))
        (label,) = self.expressions
        binding = label.bindings.get(label.expression.name or "")
        if isinstance(binding, str):  # not `evaluate`: a one-hot row can be as long as a row of particles
            stored = context.association.align_per_jet(context.block[binding])
        else:
            stored = context.evaluate(label)
        if stored.ndim == 2 and len(stored):
            rows = to_ragged(stored)
            if rows.counts[0] > 1 and (rows.counts == rows.counts[0]).all():
                return _from_one_hot(np.asarray(rows.values).reshape(len(stored), -1))
        return to_per_jet(stored, label.text)


def encode_label_values(stored: np.ndarray, values: Sequence[LabelValue]) -> np.ndarray:
    """Return the index in `values` of each `stored` label, or NO_CLASS."""
    if stored.dtype.kind in "OS":
        stored = stored.astype(str)
    unique, inverse = np.unique(stored, return_inverse=True)
    groups = [value if isinstance(value, list) else [value] for value in values]
    classes = [str(value) for group in groups for value in group]
    indices = np.array([*(index for index, group in enumerate(groups) for _ in group), NO_CLASS])
    names = [value.strip() if isinstance(value, str) else f"{value:.15g}" for value in unique.tolist()]
    return indices[[match_classes([name], classes)[0] for name in names]][inverse]


def _from_one_hot(flags: np.ndarray) -> np.ndarray:
    """`flags` has shape (jets, classes). A jet with no flag set gets NO_CLASS."""
    is_set = flags > 0
    if (is_set.sum(axis=1) > 1).any():
        raise JettagError("a jet has two of its one-hot labels set. Give columns that exclude each other.")
    return np.where(is_set.any(axis=1), is_set.argmax(axis=1), NO_CLASS)


def _to_class_indices(
    stored: np.ndarray, classes: Sequence[str], first_index: int, *, strict: bool
) -> np.ndarray:
    """Cast numeric labels to integers. With `strict`, each must be an index into `classes`."""
    is_integer = np.isfinite(stored) & (stored == np.floor(stored))
    is_valid = is_integer & (stored >= 0) & (stored < (len(classes) or MAX_CLASSES))
    if strict and not is_valid.all():
        index = is_valid.argmin()
        suffix = f" for the classes {', '.join(classes)}" if classes else ""
        raise JettagError(
            f"jet {first_index + index} has the label {stored[index]:g}, but labels count from 0{suffix}. "
            "Give the label of each class in the mapping, as in label_values=[0,1], to exclude other jets."
        )
    return np.where(is_integer, stored, NO_CLASS).astype(np.int64)
