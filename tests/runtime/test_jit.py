import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jettag.runtime import jit
from jettag.runtime.jit import cached_jit

KERNEL = """
from jettag.runtime.jit import cached_jit
from sample_kernels.middle import (
    FACTOR,
)

@cached_jit()
def scaled(x):
    return FACTOR * x
"""
STANDALONE_SCRIPT = """
import math
from jettag.runtime.jit import cached_jit

@cached_jit(_nrt=False, fastmath={"contract", "reassoc", "nsz", "arcp"})
def root(x):
    return math.sqrt(x)

print(root(4.0), sum(root.stats.cache_hits.values()))
"""


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """A function that imports the kernel as a new process would, with `factor` two imports away."""
    package = tmp_path / "sample_kernels"
    package.mkdir()
    (package / "kernel.py").write_text(KERNEL)
    (package / "middle.py").write_text("from sample_kernels import constants\nFACTOR = constants.FACTOR")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name in [name for name in sys.modules if name.startswith(package.name)]:
            del sys.modules[name]
        jit._hash_sources.cache_clear()

    def import_with_factor(factor):
        unload_modules()
        (package / "constants.py").write_text(f"FACTOR = {factor}")
        return importlib.import_module("sample_kernels.kernel").scaled

    yield import_with_factor
    unload_modules()


def call_and_count_hits(kernel):
    return kernel(4), sum(kernel.stats.cache_hits.values())


def test_cached_jit_after_imported_constant_changes_recompiles(import_kernel):
    assert [call_and_count_hits(import_kernel(factor)) for factor in (2, 2, 3)] == [(8, 0), (8, 1), (12, 0)]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-99], lambda data: data[:99] + bytes(9) + data[108:]]
)
def test_cached_jit_with_damaged_cache_recompiles(import_kernel, damage):
    kernel = import_kernel(2)
    kernel(4)
    (path,) = Path(kernel.stats.cache_path).glob("*.nbc")
    path.write_bytes(damage(path.read_bytes()))
    assert [call_and_count_hits(import_kernel(2)) for _ in range(2)] == [(8, 0), (8, 1)]


def test_cached_jit_in_second_process_hits_cache(tmp_path):
    (tmp_path / "alone.py").write_text(STANDALONE_SCRIPT)
    outputs = [
        subprocess.check_output(
            [sys.executable, "alone.py"], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    ]
    assert outputs == [b"2.0 0\n", b"2.0 1\n"]


def test_cached_jit_without_cache_directory_warns_and_runs(caplog):
    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # it has no file, so Numba finds no directory for it
    assert cached_jit()(namespace["double"])(4) == 8
    assert "NUMBA_CACHE_DIR" in caplog.text
