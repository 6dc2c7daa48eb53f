"""Numba compilation, with a disk cache that is checked for damage and for changed sources."""

import hashlib
import json
import logging
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.serialize import dumps

from jettag.errors import JettagError
from jettag.runtime.files import write_bytes

log = logging.getLogger(__name__)

CHECKSUM_BYTES = 32
_IMPORT_STATEMENT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*|.*)", re.MULTILINE)


def cached_jit(**options: Any) -> Callable[[Callable], Any]:
    """A decorator like `numba.njit(nogil=True, cache=True, **options)`, with the checked cache."""

    def compile_kernel(function: Callable) -> Any:
        kernel = numba.njit(nogil=True, **options)(function)
        try:
            kernel.enable_caching()
        except RuntimeError:
            # The cache holds pickles, so a shared temporary directory is not a safe fallback.
            _warn_uncached_once()
            return kernel
        kernel._cache._cache_file = _CheckedCache(kernel._cache.cache_path, function, options)
        if options.get("_nrt") is False:
            # Such a kernel loads without Numba's registries and extensions, which take 0.6 s to import.
            kernel._cache.load_overload = kernel._cache._load_overload
            kernel._compilation_chain_init_hook = lambda: None
        return kernel

    return compile_kernel


class _CheckedCache:
    """Replaces Numba's IndexDataCacheFile, which tracks only the kernel's own file and has no checksums."""

    def __init__(self, directory: str, function: Callable, options: dict[str, Any]) -> None:
        options_json = json.dumps(options, sort_keys=True, default=sorted)  # a set's order differs by process
        self.stem = Path(directory, f"{Path(function.__code__.co_filename).stem}.{function.__name__}")
        self.variant = function.__qualname__, function.__code__.co_firstlineno, options_json
        self.source_hash = _hash_sources(function.__module__)

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            content = self._get_path(key).read_bytes()
            if content[:CHECKSUM_BYTES] == self._compute_checksum(content[CHECKSUM_BYTES:]):
                return pickle.loads(content[CHECKSUM_BYTES:])

    def save(self, key: Any, compiled: Any) -> None:
        payload = dumps(compiled)
        try:
            write_bytes(self._get_path(key), self._compute_checksum(payload) + payload)
        except JettagError:
            _warn_uncached_once()

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self.source_hash + payload).digest()

    def _get_path(self, key: Any) -> Path:
        full_key = repr([key, self.variant, numba.__version__, sys.implementation.cache_tag])
        return Path(f"{self.stem}.{hashlib.sha256(full_key.encode()).hexdigest()[:16]}.nbc")


@cache
def _hash_sources(module: str) -> bytes:
    """Hash `module` and its transitive imports within the package, since their constants are compiled in."""
    package = module.partition(".")[0]
    pending = [module]
    sources: dict[str, str] = {}
    while pending:
        name = pending.pop()
        path = getattr(sys.modules.get(name), "__file__", None)
        if path and name not in (*sources, __name__) and name.partition(".")[0] == package:
            sources[name] = Path(path).read_text(encoding="utf-8")
            for parent, import_list in _IMPORT_STATEMENT.findall(sources[name]):
                members = re.findall(r"[\w.]+", import_list)
                pending += [parent, *(f"{parent}.{member}".lstrip(".") for member in members)]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).digest()


@cache
def _warn_uncached_once() -> None:
    log.warning("Kernels cannot be cached. To start faster, set NUMBA_CACHE_DIR to a writable directory.")
