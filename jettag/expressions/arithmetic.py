"""Elementwise operations on flat arrays. Integers stay exact and never wrap; other arithmetic is float64."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jettag.errors import JettagError

Function = Callable[..., Any]


def _is_integral(values: np.ndarray) -> bool:
    return values.dtype.kind in "biu"


def require_numeric(values: np.ndarray) -> np.ndarray:
    """Return `values`, or raise JettagError with an example if they are text."""
    if values.dtype.kind in "biuf":
        return values
    if not values.size:
        return values.astype(np.float64)
    for cell in map(str, values.flat):
        try:
            float(cell or "nan")
        except ValueError:
            break
    raise JettagError(f"calculates with a column that does not hold numbers, as {cell[:40]!r} shows")


def apply_float(function: Function, *arrays: np.ndarray) -> np.ndarray:
    """Apply `function` in float64."""
    return np.asarray(function(*(require_numeric(array).astype(np.float64, copy=False) for array in arrays)))


def apply_exact(function: Function, *arrays: np.ndarray) -> np.ndarray:
    """Apply `function` in 64-bit integers if the operands and results are such, and otherwise in float64."""
    estimate = apply_float(function, *arrays)
    if not all(map(_is_integral, arrays)):
        return estimate
    largest = np.max([apply_float(np.abs, array).max(initial=0) for array in (estimate, *arrays)])
    if not largest <= 2.0**65 or (function is operator.pow and (arrays[1] < 0).any()):
        return estimate
    if largest < 2.0**62:
        return np.asarray(function(*(array.astype(np.int64, copy=False) for array in arrays)))
    python_integers = (np.asarray(array.astype(object) + 0, object) for array in arrays)
    exact = np.asarray(function(*python_integers), object)
    for dtype in (np.int64, np.uint64):
        if ((exact >= np.iinfo(dtype).min) & (exact <= np.iinfo(dtype).max)).all():
            return exact.astype(dtype)
    return estimate


def _match_constant(constant: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Convert an integral float constant to an integer beside an integer column: `event % 1e6` is exact."""
    if constant.ndim or constant.dtype.kind != "f":
        return constant
    if _is_integral(column) and constant % 1 == 0 and -(2.0**63) <= constant < 2.0**64:
        return np.asarray(int(constant))
    return constant


def apply_division(function: Function, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Apply floor division or the remainder, exactly for integers."""
    return apply_exact(function, left, _match_constant(right, left))


def apply_comparison(function: Function, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Compare two arrays of numbers, or two arrays of text."""
    is_text = [array.dtype.kind in "OSU" for array in (left, right)]
    if all(is_text):
        return np.asarray(function(left.astype(str), right.astype(str)))
    if any(is_text) and left.size and right.size:
        raise JettagError("compares text with numbers")
    if any(is_text):
        return np.zeros(np.broadcast(left, right).shape, bool)
    return np.asarray(function(_to_comparable(left, right), _to_comparable(right, left)))


def _to_comparable(operand: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Round a constant to float32 beside a float32 column, so that a stored 0.1 equals the constant 0.1."""
    needs_rounding = not operand.ndim and other.dtype == np.float32 and not _is_integral(operand)
    return operand.astype(np.float32) if needs_rounding else _match_constant(operand, other)


def to_bool(values: np.ndarray) -> np.ndarray:
    """Return true for every number except 0 and NaN."""
    return np.asarray((require_numeric(values) != 0) & (values == values))


def to_mask(values: np.ndarray) -> np.ndarray:
    """Like `to_bool`, but refuse numbers other than 0, 1 and NaN."""
    if values.dtype != bool and (to_bool(values) & (values != 1)).any():
        raise JettagError(
            "takes a number other than 0 or 1 for a condition. Compare it, as in `n > 0` or `(bits & 2) != 0`"
        )
    return to_bool(values)


def apply_logical(function: Function, *arrays: np.ndarray) -> np.ndarray:
    """Apply `function` to the truth values of `arrays`."""
    return np.asarray(function(*map(to_bool, arrays)))


def apply_bitwise(function: Function, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Apply `function` to the bits of two integers, and otherwise to two masks."""
    if left.dtype.kind in "iu" and right.dtype.kind in "iu":
        dtype = np.uint64 if np.uint64 in (left.dtype, right.dtype) else np.int64
        return np.asarray(function(left.astype(dtype), right.astype(dtype)))
    return np.asarray(function(to_mask(left), to_mask(right)))


def apply_shift(function: Function, values: np.ndarray, bit_count: np.ndarray) -> np.ndarray:
    """Shift by multiplying or dividing by 2 ** `bit_count`, which cannot wrap."""
    return apply_exact(function, values, apply_exact(operator.pow, np.asarray(2), bit_count))


def apply_rounding(function: Function, values: np.ndarray) -> np.ndarray:
    """Apply a `function` that leaves integers unchanged."""
    return values if _is_integral(values) else apply_float(function, values)


def compute_absolute(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(values)) if values.dtype.kind == "f" else apply_exact(abs, values)


def select_where(condition: np.ndarray, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
    """`np.where`, exact for integers."""
    if {if_true.dtype.kind, if_false.dtype.kind} <= set("OSU") or if_true.dtype == if_false.dtype == bool:
        return np.where(to_bool(condition), if_true, if_false)
    return apply_exact(partial(np.where, to_bool(condition)), if_true, if_false)


def select_extreme(comparison: Function, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left` where it wins the `comparison`, and otherwise `right`. NaN propagates."""
    is_left = comparison(require_numeric(left), require_numeric(right)) | (left != left)
    return select_where(is_left, left, right)


def cast_values(values: np.ndarray, dtype: np.ndarray) -> np.ndarray:
    """Cast to bool, int64 or float64, by the kind of the name `dtype`. A narrower type could wrap."""
    name = str(dtype)
    if name.startswith("bool"):
        return to_bool(values)
    if not name.startswith(("int", "uint", "float", "double")):
        raise JettagError(f"asks for the type `{name}`. Use bool, int or float")
    if "int" not in name:
        return apply_float(np.asarray, values)
    truncated = apply_rounding(np.trunc, values)
    return truncated.astype(np.int64) if (apply_float(np.abs, truncated) < 2.0**63).all() else truncated
