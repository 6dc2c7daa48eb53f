"""The results of a backend's trial, and their comparison with the reference implementation."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jettag.runtime.cuda_graphs import Batch, to_device

# The largest relative error in float32, and with bfloat16 products. Rounding flips an occasional ReLU, which
# changes its gradient, and Adam turns gradients that are only noise into full-size updates.
TOLERANCES = {"outputs": (1e-3, 5e-2), "losses": (1e-3, 5e-2), "gradients": (1e-2, 0.2), "update": (0.5, 0.7)}
NORM_FLOOR = 0.01  # this fraction of the norm of all arrays of a quantity is added to each array's norm
MIN_TIMING_SECONDS = 0.2

Arrays = dict[str, np.ndarray]


class Measurement(NamedTuple):
    values: dict[str, Arrays]  # by the keys of TOLERANCES, then by name
    seconds: float  # per batch


def compare_measurements(actual: Measurement, expected: Measurement, *, float32: bool) -> tuple[float, str]:
    """Return the relative error that is largest for its tolerance, and a message if it exceeds that."""
    worst = 0.0, 0.0, ""
    for quantity, arrays in expected.values.items():
        tolerance = TOLERANCES[quantity][not float32]
        floor = NORM_FLOOR * np.linalg.norm([np.linalg.norm(array) for array in arrays.values()]) + 1e-30
        for name, reference in arrays.items():
            array = actual.values[quantity].get(name)
            if array is None or array.shape != reference.shape or not np.isfinite(array).all():
                return 1.0, f"wrong {quantity}: {name} is missing or not finite"
            error = float(np.linalg.norm(array - reference) / (np.linalg.norm(reference) + floor))
            worst = max(worst, (error / tolerance, error, f"wrong {quantity}: {name} is off by {error:.1e}"))
    ratio, error, message = worst
    return error, message if ratio > 1 else ""


@torch.no_grad()
def collect_outputs(network: nn.Module, batches: Sequence[Batch], device: torch.device) -> Arrays:
    outputs = [network(to_device(batch, device)) for batch in batches]
    return {f"batch {index}": copy_to_numpy(output) for index, output in enumerate(outputs)}


def copy_to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy()


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the median duration of `function`, which must synchronise with the device."""
    durations: list[float] = []
    while len(durations) < 3 or sum(durations) < MIN_TIMING_SECONDS:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)
