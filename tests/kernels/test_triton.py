"""Tests of the Triton kernels that need no GPU."""

import threading
from types import SimpleNamespace

import pytest
import torch

from jettag.autotune.compilation import compile_kernels_in_parallel
from jettag.kernels.operators import DEVICE_MODULES
from tests.kernels import agreement, attention_agreement
from tests.kernels.triton_interpreter import run_in_interpreter

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error:TRITON_DEFAULT_FP_FUSION")


def test_pair_kernels_in_interpreter_match_edge_list():
    run_in_interpreter(agreement.__file__)


def test_encoder_kernels_in_interpreter_match_reference():
    run_in_interpreter(attention_agreement.__file__)


requires_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests compile on the device")


def install_offline_driver(monkeypatch, capability):
    """Make the operators compile their Triton kernels for a GPU of `capability`. Return the fake driver."""
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setitem(DEVICE_MODULES, "cpu", "gpu")
    return driver


def record_compilations(monkeypatch, capability):
    """Make launches compile for a GPU of `capability` without running. Return the list of their kernels."""
    install_offline_driver(monkeypatch, capability)
    compiled = []

    def compile_without_launch(kernel, grid):
        return lambda *args, **options: compiled.append(kernel.warmup(*args, grid=grid, **options))

    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_without_launch)
    return compiled


@requires_no_gpu
@pytest.mark.parametrize(("capability", "shared_memory"), [(80, 163 * 1024), (90, 227 * 1024)])
@pytest.mark.parametrize("bfloat16", [True, False])
def test_kernels_compiled_for_gpu_fit_shared_memory(monkeypatch, capability, shared_memory, bfloat16):
    compiled = record_compilations(monkeypatch, capability)
    agreement.compute_pair_errors([5, 9], 48, agreement.RELN_GEOMETRY, bfloat16=bfloat16)
    assert len(compiled) == 4
    for kernel in compiled:
        # With Triton 3.6 this kernel needs 200 KB, so autotuning skips it on an A100.
        is_too_large = kernel.name == "sum_messages_backward_kernel" and not bfloat16 and capability == 80
        assert kernel.asm["cubin"] and (is_too_large or kernel.metadata.shared <= shared_memory), kernel.name


@requires_no_gpu
def test_compile_kernels_in_parallel_forward_and_backward_compiles_each_kernel_once(monkeypatch):
    thread_names = []

    def record_launcher(source, metadata):
        thread_names.append(threading.current_thread().name)

    install_offline_driver(monkeypatch, 90).launcher_cls = record_launcher
    launch = triton.JITFunction.__getitem__
    compile_kernels_in_parallel(
        lambda: attention_agreement.compute_network_errors([7, 9], precision="bfloat16", blocks=2, heads=3)
    )
    assert len(thread_names) == 14 and "MainThread" not in thread_names
    assert triton.JITFunction.__getitem__ is launch


@requires_no_gpu
def test_encoder_kernels_other_batch_sizes_reuse_compilation(monkeypatch):
    compiled = record_compilations(monkeypatch, 90)
    kernel_counts = []
    for sizes in ([7, 9], [1], [5, 9, 3]):
        attention_agreement.compute_network_errors(sizes, precision="bfloat16", blocks=2, heads=3)
        kernel_counts.append(len({kernel.hash for kernel in compiled}))
    assert kernel_counts == [14] * 3
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= 99 * 1024 for kernel in compiled)
