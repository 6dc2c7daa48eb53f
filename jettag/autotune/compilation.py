"""Parallel compilation of Triton kernels, which otherwise compile one by one at their first launch."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch

from jettag.runtime.job import get_cpu_count


def compile_kernels_in_parallel(function: Callable[[], object]) -> None:
    """Compile the kernels that `function` launches, without running them, so its results are undefined.

    This affects every thread's launches, so call it only in a trial's subprocess.
    """
    import triton

    kernels: list[Any] = []

    def get_compile_function(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *args, **options: kernels.append(kernel.warmup(*args, grid=grid, **options))

    def build_launcher(kernel: Any) -> None:  # Triton 3.6 runs the C compiler for each signature
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)

    with ThreadPoolExecutor(get_cpu_count()) as pool:
        with (
            triton.AsyncCompileMode(pool),
            torch.autograd.set_multithreading_enabled(False),  # that mode applies to this thread only
            mock.patch.object(triton.JITFunction, "__getitem__", get_compile_function),
        ):
            function()
        compiled = {kernel.result() if hasattr(kernel, "result") else kernel for kernel in kernels}
        list(pool.map(build_launcher, compiled))
