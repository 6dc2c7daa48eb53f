"""Select a GPU backend that agrees with the reference implementation.

The backend with every fast option is validated first. Only if it fails are the options added one at a time.
Timings are reported but select nothing, since other jobs on the GPU distort them. Each candidate runs in a
subprocess, so a crash, a hang or a wrong result excludes only that candidate. The reference implementation
precedes the first candidate in its subprocess, which saves importing torch and starting CUDA once more.
Only that subprocess compiles kernels in parallel, which is not thread-safe in every Triton release.
"""

import gc
import hashlib
import json
import logging
import pickle
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import nn

from jettag import __version__
from jettag.autotune.compilation import compile_kernels_in_parallel
from jettag.autotune.tolerance import Measurement, compare_measurements
from jettag.config.schema import ComputeConfig
from jettag.errors import JettagError
from jettag.runtime.devices import get_device_name, get_software_versions
from jettag.runtime.files import get_cache_directory, write_json
from jettag.runtime.job import get_remaining_seconds
from jettag.runtime.subprocesses import SubprocessError, run_in_subprocess

log = logging.getLogger(__name__)

Backend = dict[str, Any]  # a value for each key of REFERENCE_BACKEND
Trial = Callable[[ComputeConfig], Measurement]

REFERENCE_BACKEND: Backend = {
    "pairs": "dense",
    "precision": "float32",
    "compile": False,
    "cuda_graphs": False,
}
FAST_BACKEND: Backend = {"pairs": "fused", "precision": "mixed", "compile": True, "cuda_graphs": True}
# The order in which options are added. A kernel that cannot load in float32 may load in mixed precision, and
# with `compile`, separate layers replace the fused encoder.
OPTION_ORDER = ("cuda_graphs", "pairs", "precision", "pairs", "compile", "pairs")
VALIDATED_PACKAGES = ("kernels", "models", "runtime", "training")  # a change in these invalidates the cache
TRIAL_TIMEOUT, SEARCH_TIMEOUT = 300, 900  # seconds


class TrialResult(NamedTuple):
    backend: Backend
    seconds: float | None = None  # per batch; None if the trial failed
    error: float | None = None  # relative to the reference implementation
    failure: str = ""
    out_of_memory: bool = False

    def __str__(self) -> str:
        verdict = self.failure or f"{1000 * (self.seconds or 0):.2f} ms a batch, error {self.error:.0e}"
        return f"{describe_backend(self.backend)}: {verdict}"


class AutotuneResult(NamedTuple):
    backend: Backend
    trials: list[TrialResult]  # the first is the reference implementation's
    cacheable: bool = True  # false if the result depends on this job, as when it ran out of time


def describe_backend(backend: Backend) -> str:
    labels = {"compile": "compiled", "cuda_graphs": "CUDA graphs"}
    return ", ".join(
        [backend["pairs"], backend["precision"], *(labels[key] for key in labels if backend[key])]
    )


def get_automatic_options(requested: ComputeConfig, options: Collection[str]) -> set[str]:
    """Return those of `options` that the user left to the search."""
    return {key for key in options if getattr(requested, key) in ("auto", None)}


def get_baseline_backend(requested: ComputeConfig) -> Backend:
    """Return the user's settings, with the reference implementation's for the automatic ones."""
    automatic = get_automatic_options(requested, REFERENCE_BACKEND)
    return {
        key: value if key in automatic else getattr(requested, key)
        for key, value in REFERENCE_BACKEND.items()
    }


def search_backends(
    trial: Trial,
    requested: ComputeConfig,
    options: Collection[str],
    *,
    fallback_options: Collection[str] = (),
    exhaustive: bool = False,
) -> AutotuneResult:
    """Find the backend with the most fast options on which `trial` agrees with the reference implementation.

    `options` are the keys that the network acts on. `fallback_options` are further keys, which help only if
    the fastest backend is invalid. With `exhaustive`, the intermediate backends are tried even if the fastest
    is valid, and the trials are not logged.
    """
    deadline = time.monotonic() + min(SEARCH_TIMEOUT, get_remaining_seconds() / 3)
    automatic = get_automatic_options(requested, options)
    results: dict[str, TrialResult] = {}
    measurements: list[Measurement] = []

    def run_trials(*backends: Backend) -> None:
        timeout = max(1.0, min(TRIAL_TIMEOUT, deadline - time.monotonic()))
        computes = [requested.model_copy(update=backend) for backend in backends]
        try:
            measured = run_in_subprocess(partial(_measure_backends, trial, computes), timeout)
        except SubprocessError as failure:
            # Several backends are retried one by one, since any of them or the compilation may have failed.
            new_results = [TrialResult(backends[0], failure=str(failure))] if len(backends) == 1 else []
        else:
            new_results = list(map(compare_with_reference, backends, measured, strict=False))
        for result in new_results:
            results[describe_backend(result.backend)] = result
            log.log(logging.DEBUG if exhaustive else logging.INFO, "  %s", result)

    def compare_with_reference(backend: Backend, actual: Measurement | None) -> TrialResult:
        if actual is None:
            return TrialResult(backend, failure="ran out of memory", out_of_memory=True)
        measurements.append(actual)
        error, message = compare_measurements(
            actual, measurements[0], float32=backend["precision"] == "float32"
        )
        return TrialResult(backend, None if message else actual.seconds, error, message)

    def is_valid(backend: Backend) -> bool:
        if (name := describe_backend(backend)) not in results:
            run_trials(backend)
        return not results[name].failure

    selected = get_baseline_backend(requested)
    fastest = selected | {key: FAST_BACKEND[key] for key in automatic}
    if not exhaustive and fastest != REFERENCE_BACKEND:
        run_trials(REFERENCE_BACKEND, fastest)
    is_reference_valid = is_valid(REFERENCE_BACKEND)
    results = {(name := describe_backend(REFERENCE_BACKEND)): results[name]} | results
    if not is_reference_valid:  # nothing can be validated
        return AutotuneResult(selected, [results[name]], cacheable=False)
    if exhaustive or not is_valid(fastest):
        automatic |= get_automatic_options(requested, fallback_options)
        for key in filter(automatic.__contains__, OPTION_ORDER):
            if is_valid(candidate := selected | {key: FAST_BACKEND[key]}):
                selected = candidate
        needs_layers = "pairs" in automatic and selected["pairs"] != "fused"
        if needs_layers and is_valid(candidate := selected | {"pairs": "layerwise"}):
            selected = candidate  # only the fused encoder is invalid
    selected = next(filter(is_valid, (fastest, selected, REFERENCE_BACKEND)))
    return AutotuneResult(selected, list(results.values()), time.monotonic() < deadline)


def _measure_backends(trial: Trial, computes: Sequence[ComputeConfig]) -> list[Measurement | None]:
    """Run a copy of `trial` with each of `computes`. If one runs out of memory, the list ends with None."""
    pickled_trial = cloudpickle.dumps(trial)
    measurements: list[Measurement | None] = []
    try:
        for compute in computes:
            if measurements and compute.has_fused_pairs and torch.cuda.is_initialized():
                eager = compute.model_copy(update={"compile": False, "cuda_graphs": False})
                compile_kernels_in_parallel(partial(pickle.loads(pickled_trial), eager))
            measurements.append(pickle.loads(pickled_trial)(compute))
            gc.collect()  # the trial's GPU memory is in reference cycles
    except torch.OutOfMemoryError:
        measurements.append(None)
    return measurements


def get_cache_path(
    network: nn.Module,
    requested: ComputeConfig,
    options: Collection[str],
    device: torch.device,
    workload: Any,
) -> Path:
    """Return the cache file for this GPU, software and network. `workload` is any JSON that also matters."""
    shapes = [(name, list(tensor.shape)) for name, tensor in network.state_dict().items()]
    settings = get_baseline_backend(requested), sorted(get_automatic_options(requested, options))
    system = __version__, _hash_validated_sources(), get_device_name(device), get_software_versions()
    key = json.dumps([system, type(network).__name__, shapes, workload, settings])
    return get_cache_directory() / "backends" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


@cache
def _hash_validated_sources() -> str:
    """Hash the code that a trial validates, since it changes between releases without a new version."""
    root = Path(__file__).parents[1]
    paths = sorted(path for package in VALIDATED_PACKAGES for path in (root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def search_with_cache(cache_path: Path, search: Callable[[], AutotuneResult]) -> AutotuneResult:
    """Return the result in `cache_path`, or else call `search` and store its result there."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        backend, trials = json.loads(cache_path.read_bytes())
        validated = get_baseline_backend(ComputeConfig(**{key: backend[key] for key in REFERENCE_BACKEND}))
        return AutotuneResult(validated, [TrialResult(*trial) for trial in trials])
    log.info("Validating the GPU backend, once. To repeat this, delete %s.", cache_path)
    result = search()
    if result.cacheable:
        with suppress(JettagError):
            write_json(cache_path, [result.backend, result.trials])
    return result
