"""The functions that an expression can call. Their names and keywords are those of NumPy and awkward."""

import operator
from functools import partial, reduce
from typing import Any

import numpy as np

from jettag.expressions import arithmetic, lists
from jettag.expressions.arithmetic import Function, apply_exact, apply_float, to_bool
from jettag.expressions.lists import compute_sum, make_reduction, reduce_segments
from jettag.expressions.ragged import broadcast_apply


def _vectorize(arity: int, function: Function, *bound_arguments: Any) -> Function:
    """Make a function of `arity` columns from the elementwise `function(*bound_arguments, *arrays)`."""
    elementwise = partial(function, *bound_arguments)

    def apply_to_columns(*columns: Any) -> Any:
        if len(columns) != arity:
            raise TypeError
        return broadcast_apply(elementwise, *columns)

    return apply_to_columns


def _clip(a: Any, a_min: Any = None, a_max: Any = None) -> Any:
    a = a if a_min is None else FUNCTIONS["maximum"](a, a_min)
    return a if a_max is None else FUNCTIONS["minimum"](a, a_max)


def _nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    largest = float(np.finfo(np.float32).max)  # so that it stays finite as a network's input
    posinf = largest if posinf is None else float(posinf)
    neginf = -largest if neginf is None else float(neginf)
    replace_values = partial(np.nan_to_num, nan=float(nan), posinf=posinf, neginf=neginf)
    return broadcast_apply(partial(arithmetic.apply_rounding, replace_values), x)


def _fill_none(array: Any, value: Any) -> Any:
    return broadcast_apply(lambda x, fill: arithmetic.select_where(x != x, fill, x), array, value)


def _full_like(array: Any, fill_value: Any, dtype: Any = None) -> Any:
    return broadcast_apply(lambda values, fill: np.broadcast_to(fill, values.shape).copy(), array, fill_value)


def _isin(element: Any, test_elements: Any) -> Any:
    if not isinstance(test_elements, list):
        return lists.find_in_lists(element, test_elements)
    matches = (FUNCTIONS["equal"](element, candidate) for candidate in lists.require_list(test_elements))
    return reduce(FUNCTIONS["logical_or"], matches)


def _compute_delta_phi(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first - second + np.pi) % (2 * np.pi) - np.pi


def _compute_delta_r(eta1: Any, phi1: Any, eta2: Any, phi2: Any) -> Any:
    return FUNCTIONS["hypot"](FUNCTIONS["subtract"](eta1, eta2), FUNCTIONS["delta_phi"](phi1, phi2))


def _count_values(array: Any, axis: Any = 1) -> Any:
    return lists.apply_along_axis(lambda rows: rows.drop_missing().counts.astype(np.int64), array, axis)


_TRIGONOMETRIC = "sin cos tan sinh cosh tanh"
# Each row has an arity, a rule for dtypes, and the NumPy functions that follow it.
_NUMPY_FUNCTIONS: list[tuple[int, Function, str]] = [
    (1, apply_float, "sqrt cbrt exp expm1 log log2 log10 log1p square sign isnan isinf isfinite"),
    (1, apply_float, " ".join(f"{name} a{name} arc{name}" for name in _TRIGONOMETRIC.split())),
    (2, apply_float, "arctan2 atan2 hypot divide"),
    (1, arithmetic.apply_rounding, "floor ceil trunc round rint"),
    (2, arithmetic.apply_comparison, "less less_equal greater greater_equal equal not_equal"),
    (2, arithmetic.apply_bitwise, "bitwise_and bitwise_or"),
    (2, arithmetic.apply_logical, "logical_and logical_or logical_xor"),
    (1, arithmetic.apply_logical, "logical_not"),
]

FUNCTIONS: dict[str, Function] = {
    name: _vectorize(arity, rule, getattr(np, name))
    for arity, rule, names in _NUMPY_FUNCTIONS
    for name in names.split()
} | {
    **dict.fromkeys(("abs", "absolute", "fabs"), _vectorize(1, arithmetic.compute_absolute)),
    **dict.fromkeys(("power", "pow"), _vectorize(2, apply_exact, operator.pow)),
    "add": _vectorize(2, apply_exact, operator.add),
    "subtract": _vectorize(2, apply_exact, operator.sub),
    "multiply": _vectorize(2, apply_exact, operator.mul),
    "floor_divide": _vectorize(2, arithmetic.apply_division, operator.floordiv),
    "mod": _vectorize(2, arithmetic.apply_division, operator.mod),
    "negative": _vectorize(1, apply_exact, operator.neg),
    "positive": _vectorize(1, apply_exact, operator.pos),
    "left_shift": _vectorize(2, arithmetic.apply_shift, operator.mul),
    "right_shift": _vectorize(2, arithmetic.apply_shift, operator.floordiv),
    "invert": _vectorize(1, lambda values: np.asarray(~arithmetic.to_mask(values))),
    "minimum": _vectorize(2, arithmetic.select_extreme, np.less),
    "maximum": _vectorize(2, arithmetic.select_extreme, np.greater),
    "where": _vectorize(3, arithmetic.select_where),
    **dict.fromkeys(("clip", "_clip"), _clip),
    "delta_phi": _vectorize(2, apply_float, _compute_delta_phi),
    "delta_r": _compute_delta_r,
    "isin": _isin,
    "nan_to_num": _nan_to_num,
    "fill_none": _fill_none,
    "full_like": _full_like,
    "ones_like": lambda array, dtype=None: _full_like(array, np.asarray(1)),
    "zeros_like": lambda array, dtype=None: _full_like(array, np.asarray(0)),
    **dict.fromkeys(("astype", "values_astype"), _vectorize(2, arithmetic.cast_values)),
    **dict.fromkeys(("to_numpy", "asarray"), _vectorize(1, np.asarray)),
    "num": _count_values,
    "count": make_reduction(lambda _, rows: rows.counts.astype(np.int64)),
    "count_nonzero": make_reduction(lambda values, rows: compute_sum(to_bool(values), rows)),
    "sum": make_reduction(compute_sum),
    "mean": make_reduction(lambda values, rows: compute_sum(values, rows) / rows.counts),
    "min": make_reduction(partial(lists.compute_extreme, np.minimum)),
    "max": make_reduction(partial(lists.compute_extreme, np.maximum)),
    "argmin": make_reduction(partial(lists.find_extreme_index, np.minimum)),
    "argmax": make_reduction(partial(lists.find_extreme_index, np.maximum)),
    "any": make_reduction(lambda values, rows: reduce_segments(np.logical_or, False, to_bool(values), rows)),
    "all": make_reduction(lambda values, rows: reduce_segments(np.logical_and, True, to_bool(values), rows)),
    "firsts": make_reduction(lists.get_first_values),
    "local_index": lists.get_local_indices,
    "stack": lists.stack_columns,
    "concatenate": lists.concatenate_lists,
}
