"""Numbers as printed text. Every measured value is rounded by `round_to_error`; JSON keeps full precision."""

import math
from collections.abc import Sequence

import numpy as np

MAX_DECIMALS = 8  # smaller errors are floating-point noise


def round_to_error(value: float, error: float, sign: str = "") -> str:
    """Format `value` to the second significant digit of `error`, or return "" if `value` is not finite.

    If `error` is zero or not finite, `value` keeps four significant digits. `sign` is as in a format spec.
    """
    if not math.isfinite(value):
        return ""
    if not 0 < error < math.inf:
        error = abs(value) / 100 or 1
    decimals = min(1 - math.floor(math.log10(float(f"{error:.2g}"))), MAX_DECIMALS)
    return f"{round(value, decimals):{sign}z.{max(decimals, 0)}f}"


def format_measurement(value: float, error: float, sign: str = "") -> str:
    """Format `value` with a symmetric `error`, as in "0.9861 ± 0.0025". A non-finite `value` gives ""."""
    text = round_to_error(value, error, sign)
    return text and f"{text} ± {round_to_error(error, error)}"


def format_interval(value: float, low: float, high: float, *, percent: bool = False) -> str:
    """Format `value` with its limits, rounded to the smaller error, as in "740 (+1230 -460)"."""
    numbers = np.array([value, high - value, value - low]) * (100 if percent else 1)
    error = min((error for error in numbers[1:] if error > 0), default=0)
    center, upper, lower = (round_to_error(number, error) for number in numbers.tolist())
    return f"{center}{'%' if percent else ''} (+{upper} -{lower})"


def format_metric(key: str, values: Sequence[float | None] | np.ndarray, sample_count: int) -> str:
    """Format a metric that was measured on `sample_count` samples, given its `values` for each seed.

    Several seeds give the mean and the standard deviation. A single value has no stored error, so it is
    rounded to an estimate: that of a loss, of a resolution, or for any other `key` that of a fraction.
    """
    array = np.array(values, float)
    mean = float(array.mean())
    if len(array) > 1:
        return format_measurement(mean, array.std(ddof=1))
    variance = mean * (1 - mean)
    if key.endswith(("loss", "resolution")):
        variance = mean if key == "loss" else mean**2
    return round_to_error(mean, math.sqrt(abs(variance) / max(sample_count, 1)))


def format_rate(rate: float) -> str:
    """Format a nominal efficiency or mistag rate in percent, as in "0.1%"."""
    return f"{100 * rate:g}%"
