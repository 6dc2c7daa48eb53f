"""Operations on each row's list: reductions, stacking and indexing.

TypeError means that the arguments do not suit the function. The evaluator turns it into a message.
"""

import operator
from typing import Any

import numpy as np

from jettag.errors import JettagError
from jettag.expressions.arithmetic import Function, apply_exact, require_numeric
from jettag.expressions.offsets import compute_offsets, expand_ranges
from jettag.expressions.ragged import LENGTH_MISMATCH, Column, Ragged, broadcast_apply, to_ragged


def require_list(items: Any) -> list[Any]:
    """Return `items` if it is a non-empty list literal."""
    if not (isinstance(items, list) and items):
        raise TypeError
    return items


def apply_along_axis(function: Function, column: Any, axis: Any = -1) -> Any:
    """Apply `function`, which takes a Ragged, to the lists along `axis` of `column`. Axis 0 is the rows."""
    axis = operator.index(axis)
    axis += column.ndim if axis < 0 else 0
    if not 0 < axis < column.ndim:
        raise JettagError("needs a list in each row, and an axis that lies along it")
    lists = to_ragged(column)
    if axis == 1:
        return function(lists)
    if (missing := lists.missing) is not None and axis == column.ndim - 1 == 2:
        results = function(to_ragged(lists.values[~missing]))
        if results.ndim == 1:  # a missing list has a missing result
            values = np.full(len(missing), np.nan, np.result_type(results, np.float32))
            values[~missing] = results
            return Ragged(values, lists.counts, missing)
    values = apply_along_axis(function, lists.values, axis - 1)
    if isinstance(column, np.ndarray) and isinstance(values, np.ndarray):
        return values.reshape(*column.shape[:2], *values.shape[1:])
    return Ragged(values, lists.counts, missing)


def make_reduction(function: Function) -> Function:
    """Make `f(array, axis=-1)` from `function(values, lists)`. Missing values are left out."""

    def reduce_lists(lists: Ragged) -> np.ndarray:
        lists = lists.drop_missing()
        if not isinstance(lists.values, np.ndarray) or lists.ndim > 2:
            raise JettagError("can reduce only the last axis")
        return function(require_numeric(lists.values), lists)

    return lambda array, axis=-1: apply_along_axis(reduce_lists, array, axis)


def reduce_segments(ufunc: np.ufunc, default: float, values: np.ndarray, lists: Ragged) -> np.ndarray:
    """Reduce the flat `values` over each of the `lists`. An empty list gives `default`."""
    is_nonempty = lists.counts > 0
    result = np.full(len(lists), default, values.dtype)
    result[is_nonempty] = ufunc.reduceat(values, lists.offsets[:-1][is_nonempty])
    return result


def compute_sum(values: np.ndarray, lists: Ragged) -> np.ndarray:
    return apply_exact(lambda flat: reduce_segments(np.add, 0, flat, lists), values)


def compute_extreme(ufunc: np.ufunc, values: np.ndarray, lists: Ragged) -> np.ndarray:
    """Return each list's minimum or maximum, or NaN for an empty list."""
    return reduce_segments(ufunc, np.nan, values.astype(np.float64), lists)


def find_extreme_index(ufunc: np.ufunc, values: np.ndarray, lists: Ragged) -> np.ndarray:
    """Return the first index of each list's extreme, or -1 for an empty list."""
    is_extreme = (values == compute_extreme(ufunc, values, lists).repeat(lists.counts)) | (values != values)
    indices = np.where(is_extreme, expand_ranges(0, lists.counts), len(values))
    return reduce_segments(np.minimum, -1, indices, lists)


def get_first_values(values: np.ndarray, lists: Ragged) -> np.ndarray:
    """Return each list's first value, or NaN for an empty list."""
    return np.append(values.astype(np.float64), np.nan)[np.where(lists.counts > 0, lists.offsets[:-1], -1)]


def get_local_indices(array: Any, axis: Any = -1) -> Any:
    """Return the index of each value within its list."""
    return apply_along_axis(lambda lists: Ragged(expand_ranges(0, lists.counts), lists.counts), array, axis)


def find_in_lists(elements: Any, candidates: Any) -> Ragged:
    """Test whether each of a row's `elements` is among that row's `candidates`."""
    if elements.ndim != 2 or candidates.ndim != 2:
        raise TypeError
    lists = to_ragged(elements), to_ragged(candidates)
    keys, candidate_keys = (
        np.arange(len(rows)).repeat(rows.counts) + 1j * require_numeric(np.asarray(rows.values))
        for rows in lists
    )
    return Ragged(np.isin(keys, candidate_keys), lists[0].counts)


def stack_columns(arrays: list[Any], axis: Any = -1) -> Any:
    """Stack `arrays` along a new last axis."""
    if len({array.ndim for array in require_list(arrays)}) > 1 or axis not in (-1, arrays[0].ndim or -1):
        raise JettagError("can stack only columns of one shape, along a new last axis")
    return broadcast_apply(lambda *flat: np.stack(list(map(require_numeric, flat)), axis=-1), *arrays)


def concatenate_lists(arrays: list[Any], axis: Any = 1) -> Ragged:
    """Concatenate the lists of `arrays` within each row."""
    if axis not in (1, -1) or any(array.ndim != 2 for array in require_list(arrays)):
        raise JettagError("can concatenate only lists of numbers, along axis 1")
    columns: list[Any] = [to_ragged(array).drop_missing() for array in arrays]
    values = np.concatenate([require_numeric(column.values) for column in columns])
    counts = np.array([column.counts for column in columns])  # (columns, rows)
    starts = compute_offsets(counts.ravel())[:-1].reshape(counts.shape)
    return Ragged(values.take(expand_ranges(starts.T.ravel(), counts.T.ravel())), counts.sum(axis=0))


def index_column(column: Any, index: Any, axis: int) -> Any:
    """Return `column[index]` along `axis`, which is not the row axis."""
    is_slice = isinstance(index, slice)
    if isinstance(column, np.ndarray) and column.ndim > 1 and axis == -1:
        if is_slice:
            return column[..., index]
        if not index.ndim and index.dtype.kind == "i" and -column.shape[-1] <= index < column.shape[-1]:
            return column[..., int(index)]  # a view, which avoids copying padded jets
    select = _slice_lists if is_slice else _index_lists
    axis = axis if is_slice or not index.ndim else 1  # a column of indices applies to each row's outer list
    return apply_along_axis(lambda lists: select(lists, index), column, axis)


def _take_rows(column: Column, indices: np.ndarray) -> Column:
    if isinstance(column, np.ndarray):
        return column[indices]
    counts = column.counts[indices]
    return Ragged(_take_rows(column.values, expand_ranges(column.offsets[indices], counts)), counts)


def _slice_lists(lists: Ragged, index: slice) -> Column:
    lengths, inverse = np.unique(lists.counts, return_inverse=True)
    spans = [range(length)[index] for length in lengths]
    starts, counts = np.array([(span.start, len(span)) for span in spans], np.int64).reshape(-1, 2)[inverse].T
    indices = (lists.offsets[:-1] + starts).repeat(counts) + expand_ranges(0, counts) * (index.step or 1)
    missing = None if lists.missing is None else lists.missing[indices]
    return Ragged(_take_rows(lists.values, indices), counts, missing)


def _index_lists(lists: Ragged, index: Any) -> Column:
    """Select from each list by one index, a list of indices, or a list of booleans.

    A negative constant counts from the end. In a column, a negative or NaN index (no match) gives NaN.
    """
    is_constant = not index.ndim
    if index.ndim == 2:
        index = to_ragged(index)
        if index.values.dtype == bool:
            if not np.array_equal(index.counts, lists.counts):
                raise JettagError(LENGTH_MISMATCH)
            return lists.where(index.values)

    def take_values(indices: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> Column:
        has_no_match = ~(indices >= 0) & (not is_constant)
        if has_no_match.any() and lists.values.ndim == 1:
            matched = ~has_no_match
            starts, counts = np.broadcast_arrays(starts, counts, indices)[:2]
            found: Any = take_values(indices[matched], starts[matched], counts[matched])
            values = np.full(indices.shape, np.nan, np.result_type(require_numeric(found), np.float32))
            values[matched] = found
            return values
        if indices.dtype.kind not in "iu" and (
            indices.dtype.kind != "f" or is_constant or (indices % 1).any()
        ):
            raise TypeError
        if ((indices >= counts) | (indices < -counts) | has_no_match).any():
            raise JettagError("lies beyond the last axis of that column, which counts from 0")
        return _take_rows(lists.values, starts + indices.astype(np.int64) % np.maximum(counts, 1))

    if index.ndim > 2 or (index.ndim == 2 and lists.ndim > 2):
        raise TypeError
    return broadcast_apply(take_values, index, lists.offsets[:-1], lists.counts.astype(np.int64))
