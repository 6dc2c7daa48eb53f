"""Columns whose rows are lists, stored as flat arrays with offsets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jettag.errors import JettagError
from jettag.expressions.offsets import compute_offsets

LENGTH_MISMATCH = "combines lists of different lengths"


@dataclass(frozen=True)
class Ragged:
    """Rows of different lengths. Row `i` has the next `counts[i]` of the `values`."""

    values: Column
    counts: np.ndarray
    missing: np.ndarray | None = None  # masks the values that were stored as None, and are now NaN or empty

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: slice | np.ndarray) -> Ragged:
        """Select `rows` by a slice without a step, or by a boolean mask."""
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            return self._select_values(slice(self.offsets[start], self.offsets[stop]), self.counts[rows])
        return self._select_values(np.repeat(rows, self.counts), self.counts[rows])

    @cached_property
    def offsets(self) -> np.ndarray:
        return compute_offsets(self.counts)

    @property
    def ndim(self) -> int:
        return 1 + self.values.ndim

    def where(self, mask: np.ndarray) -> Ragged:
        """Keep every row, but only the values for which the flat `mask` is true."""
        return self._select_values(mask, np.diff(compute_offsets(mask)[self.offsets]))

    def drop_missing(self) -> Ragged:
        """Remove the values that were stored as None."""
        return self if self.missing is None else Ragged(self.values, self.counts).where(~self.missing)

    def _select_values(self, selection: slice | np.ndarray, counts: np.ndarray) -> Ragged:
        missing = None if self.missing is None else self.missing[selection]
        return Ragged(self.values[selection], counts, missing)


type Column = np.ndarray | Ragged  # the first axis is the rows
type Block = dict[str, Column]  # the same rows of several columns, by name


def to_ragged(column: Column) -> Ragged:
    """View an array (rows, width, ...) as lists of length `width`. A Ragged is returned unchanged."""
    if isinstance(column, Ragged):
        return column
    row_count, width, *value_shape = column.shape
    return Ragged(column.reshape(row_count * width, *value_shape), np.full(row_count, width))


def concatenate_columns(columns: Sequence[Any]) -> Column:
    """Concatenate the rows of `columns`, which are either all arrays or all Ragged."""
    if len(columns) == 1:
        return columns[0]
    if not isinstance(columns[0], Ragged):
        return np.concatenate(columns)
    values = concatenate_columns([rows.values for rows in columns])
    counts = np.concatenate([rows.counts for rows in columns])
    masks = [np.zeros(len(rows.values), bool) if rows.missing is None else rows.missing for rows in columns]
    missing = np.concatenate(masks)
    return Ragged(values, counts, missing if missing.any() else None)


def broadcast_apply(function: Callable[..., Any], *columns: Any) -> Any:
    """Apply the elementwise `function` to `columns`. A row's scalar is broadcast over that row's list."""
    if not any(isinstance(column, Ragged) for column in columns):
        return function(*_align_leading_axes(columns))
    operands = list(map(_to_list_operand, columns))
    ragged_operands = [operand for operand in operands if isinstance(operand, Ragged)]
    counts = ragged_operands[0].counts
    if not all(np.array_equal(counts, lists.counts) for lists in ragged_operands[1:]):
        raise JettagError(LENGTH_MISMATCH)
    values = broadcast_apply(function, *(_flatten_operand(operand, counts) for operand in operands))
    masks = [lists.missing for lists in ragged_operands if lists.missing is not None]
    missing: Any = np.any(masks, axis=0) if masks else None
    if masks and isinstance(values, np.ndarray) and values.ndim == 1:
        missing &= values != values  # a value that `function` filled in is no longer missing
    return Ragged(values, counts, missing)


def _to_list_operand(column: Any) -> Any:
    if isinstance(column, np.ndarray) and column.shape[1:] == (1,):
        return column[:, 0]
    return to_ragged(column) if column.ndim > 1 else column


def _flatten_operand(operand: Any, counts: np.ndarray) -> Any:
    if isinstance(operand, Ragged):
        return operand.values
    return operand.repeat(counts) if operand.ndim else operand


def _align_leading_axes(arrays: tuple[np.ndarray, ...]) -> list[np.ndarray]:
    """Append axes of length 1, since NumPy broadcasts by the trailing axes and rows are the leading one."""
    full_shape = max((array.shape for array in arrays), key=lambda shape: (len(shape), shape))
    for array in arrays:
        shape = array.shape[:1] if array.shape[1:] == (1,) else array.shape
        if shape != full_shape[: len(shape)]:
            raise JettagError(LENGTH_MISMATCH)
    return [x.reshape(x.shape + (1,) * (len(full_shape) - x.ndim)) if x.ndim else x for x in arrays]
