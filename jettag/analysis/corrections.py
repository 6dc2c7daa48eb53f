"""The thresholds of a calibration as a correctionlib file."""

import gzip
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jettag.inference.mistag import Calibration
from jettag.runtime.files import write_bytes

MAX_CELL_COUNT = 50_000  # for one working point
THRESHOLD_STEP = 0.02  # the intended difference in logit between the thresholds of adjacent cells


def build_correction_set(calibration: Calibration, rates: Sequence[float], score_name: str) -> dict[str, Any]:
    """Return the thresholds of the working points `rates`, in version 2 of correctionlib's schema.

    `rates` must be in descending order. `score_name` names the signal and background in the description.
    """
    edges = _compute_cell_edges(calibration, rates[-1])
    centers = _build_grid([(axis[1:] + axis[:-1]) / 2 for axis in edges])
    logits = {f"{rate:g}": calibration.compute_thresholds(rate, centers) for rate in rates}
    binning = {"nodetype": "multibinning", "inputs": calibration.columns, "flow": "clamp"}
    binning["edges"] = [axis.tolist() for axis in edges]
    inputs = [{"name": "working_point", "type": "string", "description": "The mistag rate, such as 0.01"}]
    inputs += [{"name": name, "type": "real"} for name in calibration.columns]
    corrections = []
    for name, formula, convert in (
        ("score_threshold", "p(signal) / (p(signal) + p(background))", lambda x: 1 / (1 + np.exp(-x))),
        ("logit_threshold", "ln(p(signal) / p(background))", lambda x: x.round(4)),
    ):
        output = {"name": "threshold", "type": "real", "description": f"A jet passes if {formula} is above."}
        cells = {key: binning | {"content": convert(values).tolist()} for key, values in logits.items()}
        items = [{"key": key, "value": value} for key, value in cells.items()]
        data = {"nodetype": "category", "input": "working_point", "content": items}
        corrections.append({"name": name, "version": 1, "inputs": inputs, "output": output, "data": data})
    description = f"Thresholds with a fixed mistag rate, for {score_name}. Made by jettag."
    return {"schema_version": 2, "description": description, "corrections": corrections}


def write_correction_set(path: str | Path, correction_set: dict[str, Any]) -> None:
    """Write `correction_set` as JSON, compressed if `path` ends in `.gz`."""
    content = json.dumps(correction_set, allow_nan=False).encode()
    write_bytes(path, gzip.compress(content, mtime=0) if str(path).endswith(".gz") else content)


def _compute_cell_edges(calibration: Calibration, rate: float) -> list[np.ndarray]:
    """Return uniform edges for each column. The more the threshold varies along it, the more cells."""
    ranges = [(knots[0], knots[-1]) for knots in calibration.knots]
    ndim = len(ranges)
    sample_count = round(MAX_CELL_COUNT ** (1 / ndim))  # along each axis
    grid = _build_grid([np.linspace(low, high, sample_count) for low, high in ranges])
    thresholds = calibration.compute_thresholds(rate, grid).reshape([sample_count] * ndim)
    variations = np.array([np.abs(np.diff(thresholds, axis=axis)).sum(axis).mean() for axis in range(ndim)])
    counts = (variations / THRESHOLD_STEP).clip(1)
    counts *= min(1, MAX_CELL_COUNT / counts.prod()) ** (1 / ndim)
    return [np.linspace(*ends, int(np.ceil(count)) + 1) for ends, count in zip(ranges, counts, strict=True)]


def _build_grid(axes: Sequence[np.ndarray]) -> np.ndarray:
    """Return the Cartesian product of `axes`, (points, axes), in row-major order as in correctionlib."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
