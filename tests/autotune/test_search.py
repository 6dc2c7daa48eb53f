"""The selection of a backend, with candidates that fail in real subprocesses."""

import os
import signal
import time

import numpy as np
import pytest
import torch

from jettag.autotune import search
from jettag.autotune.search import FAST_BACKEND, REFERENCE_BACKEND, describe_backend, search_backends
from jettag.autotune.tolerance import Measurement
from jettag.config.schema import ComputeConfig
from jettag.runtime.subprocesses import SubprocessError, run_in_subprocess


def make_trial(**failures):
    """Each fast option halves the time. `failures` maps an option to its effect on backends that have it.

    A failure of `pairs` also affects `layerwise`, and one of `encoder` does not.
    """

    def run_trial(compute):
        options = [key for key, value in FAST_BACKEND.items() if getattr(compute, key) == value]
        kernels = {"fused": ["encoder"], "layerwise": ["pairs"]}.get(compute.pairs, [])
        effects = [failures[key] for key in (*options, *kernels) if key in failures]
        if "crash" in effects:
            os.kill(os.getpid(), signal.SIGSEGV)
        if "hang" in effects:
            time.sleep(600)
        if "raise" in effects or ("raise in float32" in effects and compute.precision == "float32"):
            raise RuntimeError("out of resource:\nshared memory")
        outputs = np.arange(4.0) * (np.nan if "nan" in effects else 1.01 if "wrong" in effects else 1)
        gradients = {"large": np.ones(100), "small": np.full(2, -0.1 if "wrong gradient" in effects else 0.1)}
        seconds = 0.5 ** len(options) * (100 if "slow" in effects else 1)
        return Measurement({"outputs": {"batch": outputs}, "gradients": gradients}, seconds)

    return run_trial


@pytest.fixture
def no_subprocess(monkeypatch):
    calls = []

    def call_directly(function, timeout):
        calls.append(function)
        try:
            return function()
        except RuntimeError as error:
            raise SubprocessError(str(error)) from None

    monkeypatch.setattr(search, "run_in_subprocess", call_directly)
    monkeypatch.setattr(search.gc, "collect", lambda: 0)  # these trials hold no GPU memory
    return calls


def test_search_crash_hang_or_wrong_gradient_excludes_only_its_option(monkeypatch):
    def run_with_short_timeout(function, timeout):
        return run_in_subprocess(function, 1 if function.args[1][-1].compile else timeout)

    monkeypatch.setattr(search, "run_in_subprocess", run_with_short_timeout)
    trial = make_trial(cuda_graphs="crash", compile="hang", pairs="wrong gradient")
    result = search_backends(trial, ComputeConfig(), FAST_BACKEND)
    assert result.backend == REFERENCE_BACKEND | {"precision": "mixed"} and result.cacheable
    assert result.trials[0].backend == REFERENCE_BACKEND
    failures = {describe_backend(trial.backend): trial.failure for trial in result.trials}
    assert "Segmentation fault" in failures["dense, float32, CUDA graphs"]
    assert "1 s" in failures["dense, mixed, compiled"]
    assert "wrong gradients: small" in failures["fused, float32"]


@pytest.mark.parametrize(
    ("failures", "requested", "expected"),
    [
        ({}, {}, "fused, mixed, compiled, CUDA graphs"),
        ({"pairs": "raise in float32"}, {}, "fused, mixed, compiled, CUDA graphs"),
        ({"pairs": "raise in float32", "compile": "raise"}, {}, "fused, mixed, CUDA graphs"),
        ({"encoder": "nan"}, {"compile": False}, "layerwise, mixed, CUDA graphs"),
        ({"pairs": "nan"}, {}, "dense, mixed, compiled, CUDA graphs"),
        ({"pairs": "wrong"}, {"precision": "float32"}, "dense, float32, compiled, CUDA graphs"),
        ({}, {"pairs": "edges", "compile": False, "cuda_graphs": "auto"}, "edges, mixed, CUDA graphs"),
        ({"pairs": "raise"}, {"pairs": "fused"}, "dense, float32"),
    ],
)
@pytest.mark.parametrize("exhaustive", [False, True])
def test_search_keeps_every_valid_option(no_subprocess, failures, requested, expected, exhaustive):
    trial = make_trial(**failures)
    result = search_backends(trial, ComputeConfig(**requested), FAST_BACKEND, exhaustive=exhaustive)
    assert describe_backend(result.backend) == expected


def test_search_valid_fast_backend_takes_one_subprocess_whatever_its_timing(no_subprocess):
    result = search_backends(make_trial(precision="slow"), ComputeConfig(), FAST_BACKEND)
    assert [trial.backend for trial in result.trials] == [REFERENCE_BACKEND, FAST_BACKEND]
    assert result.backend == FAST_BACKEND and len(no_subprocess) == 1


def test_search_failed_parallel_compilation_keeps_fast_backend(no_subprocess, monkeypatch):
    def fail_compilation(function):
        assert function.args[0].pairs == "fused" and not function.args[0].cuda_graphs
        raise RuntimeError("crashed")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(search, "compile_kernels_in_parallel", fail_compilation)
    assert search_backends(make_trial(), ComputeConfig(), FAST_BACKEND).backend == FAST_BACKEND
    assert [len(call.args[1]) for call in no_subprocess] == [2, 1, 1]


def test_search_without_reference_or_time_is_not_cacheable(no_subprocess, monkeypatch):
    def run_out_of_memory(compute):
        raise torch.OutOfMemoryError

    result = search_backends(run_out_of_memory, ComputeConfig(), FAST_BACKEND)
    assert result.backend == REFERENCE_BACKEND and not result.cacheable
    assert result.trials[0].out_of_memory
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time())))
    assert not search_backends(make_trial(), ComputeConfig(), FAST_BACKEND).cacheable


def test_get_cache_path_changed_kernel_source_gives_other_path(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "VALIDATED_PACKAGES", [tmp_path])
    monkeypatch.setattr(search, "_hash_validated_sources", search._hash_validated_sources.__wrapped__)
    arguments = torch.nn.Identity(), ComputeConfig(), ["pairs"], torch.device("cpu"), "scoring"
    paths = []
    for source in ("BLOCK = 1", "BLOCK = 1", "BLOCK = 2"):
        (tmp_path / "kernel.py").write_text(source)
        paths.append(search.get_cache_path(*arguments))
    assert paths[0] == paths[1] != paths[2]


def test_subprocess_failure_names_its_cause():
    with pytest.raises(SubprocessError, match=r"^ZeroDivisionError"):
        run_in_subprocess(lambda: 1 / 0, 60)
    with pytest.raises(SubprocessError, match="could not be started"):
        run_in_subprocess((character for character in "unpicklable").__next__, 60)
