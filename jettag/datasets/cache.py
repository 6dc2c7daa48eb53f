"""The cache directory, which holds a shard for each large file of training jets.

A shard's name is a hash of its inputs, and it is written atomically. Jobs can therefore share the directory
without locks, which many cluster file systems lack: at worst, two jobs decode the same file.
"""

import hashlib
import io
import logging
import os
import socket
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from jettag import __version__
from jettag.data.jets import Jets
from jettag.datasets.dataset import JetDataset
from jettag.datasets.shard import Shard, write_shard
from jettag.errors import JettagError
from jettag.io.column_digests import ColumnDigests
from jettag.reading.cutflow import Cutflow
from jettag.reading.parallel import is_worth_workers
from jettag.reading.reader import JetFile, count_rows
from jettag.runtime.background import cancel_on_exit, prefetch_in_thread, show_progress
from jettag.runtime.files import WriteError, get_cache_directory, write_atomically
from jettag.runtime.job import get_cpu_count
from jettag.runtime.process_pool import ProcessPool
from jettag.runtime.subprocesses import SubprocessError

if TYPE_CHECKING:  # workers import this module, and start several times faster without torch
    from jettag.runtime.distributed import DistributedContext

log = logging.getLogger(__name__)

MAX_IN_MEMORY_BYTES = 32 << 20  # input files up to this total size are decoded into memory, not cached
MAX_READER_THREADS = 8  # for each rank, without worker processes


def find_cache_directory() -> Path:
    """Return jettag's cache directory, or a temporary one if the default directory is read-only."""
    directory = get_cache_directory()
    existing_ancestor = next(filter(os.path.exists, (directory, *directory.parents)))
    if os.environ.get("JETTAG_CACHE") or os.access(existing_ancestor, os.W_OK):
        return directory
    return Path(_get_temporary_directory().name)


@cache
def _get_temporary_directory() -> TemporaryDirectory:
    return TemporaryDirectory(prefix="jettag-")


@contextmanager
def create_cache_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield a stream whose content becomes the file `path` if the block succeeds."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
            yield stream
    except (OSError, WriteError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        raise JettagError(
            f"{path.parent}: cannot hold the cache: {getattr(cause, 'strerror', cause)}. "
            "Set JETTAG_CACHE to a writable directory with free space."
        ) from error


def open_dataset(files: Sequence[JetFile], dtype: type | None, ranks: DistributedContext) -> JetDataset:
    """Return the jets of `files`, decoding those that have no shard in the cache. All ranks must call this.

    `dtype` is that of the momenta and features. If it is None, the dataset has per-jet arrays only.
    """
    signatures = {file: file.source.get_signature() for file in files if not file.source.in_memory}
    total_bytes = sum(size for _, size, _ in signatures.values())
    if len(signatures) < len(files) or total_bytes <= MAX_IN_MEMORY_BYTES:
        return JetDataset(_decode_files(files, dtype, ranks, paths={}))
    paths = {file: _get_shard_path(file, signature, dtype) for file, signature in signatures.items()}
    shards: dict[JetFile, Shard] = {}

    def find_uncached_files() -> list[JetFile]:
        for file in paths.keys() - shards.keys():
            with suppress(JettagError, ValueError, KeyError, TypeError, OverflowError):  # absent or corrupt
                shards[file] = Shard(paths[file])
        return [file for file in files if file not in shards]

    def cache_files(local_files: Sequence[JetFile]) -> None:
        _remove_stale_shards([paths[file] for file in local_files])
        shards.update(zip(local_files, _decode_files(local_files, dtype, ranks, paths), strict=True))

    if find_uncached_files() and ranks.is_main_process:
        log.info("Decoding the jets into %s. Set JETTAG_CACHE to change that.", find_cache_directory())
    # The directory may be shared by all ranks, by those of one node, or by none. So the uncached files are
    # divided among the ranks of each such group in turn.
    for group in ("all", socket.gethostname(), ranks.rank):
        uncached_files = find_uncached_files()
        groups = ranks.all_gather(group)
        rank_in_group = groups[: ranks.rank].count(group)
        ranks.run_on_all_ranks(partial(cache_files, uncached_files[rank_in_group :: groups.count(group)]))
    return JetDataset([shards[file] for file in files])


def _get_shard_path(file: JetFile, signature: tuple[Any, ...], dtype: type | None) -> Path:
    """Return SOURCE-VERSION-OPTIONS.jets: hashes of the file's location, signature and read options."""
    options = file.table_name, file.file_label, file.columns, file.options, dtype
    keys = signature[0], (__version__, signature), options
    name = "-".join(hashlib.sha256(repr(key).encode()).hexdigest()[:16] for key in keys)
    return find_cache_directory() / f"{name}.jets"


def _remove_stale_shards(current_paths: Sequence[Path]) -> None:
    """Delete every shard that has the source of one of `current_paths`, but another version."""
    current_versions = dict(path.name.split("-")[:2] for path in current_paths)
    for path in find_cache_directory().glob("[!.]*-*-*.jets") if current_paths else ():
        source, version, *_ = path.name.split("-")
        if current_versions.get(source, version) != version:
            path.unlink(missing_ok=True)


def _decode_files(
    files: Sequence[JetFile], dtype: type | None, ranks: DistributedContext, paths: Mapping[JetFile, Path]
) -> list[Shard]:
    """Decode `files` in parallel, each into its path in `paths`, or into memory if it has none."""
    worker_count = min(get_cpu_count(), len(files))
    use_workers = is_worth_workers([file.source for file in files], worker_count)
    thread_count = worker_count if use_workers else min(get_cpu_count(), MAX_READER_THREADS)

    def decode_file(file: JetFile) -> Shard:
        decode = partial(_decode_file, file, dtype, paths.get(file))
        if use_workers and file.source.path:
            with suppress(SubprocessError):  # decoding it again here raises the worker's error
                shard = pool.call(decode)
                advance_progress(file.row_count or 0)
                return shard
        return decode(advance_unless_cancelled)

    visible = ranks.is_main_process and bool(files)
    with (
        show_progress("Reading jets", count_rows(files), visible=visible) as advance_progress,
        ThreadPoolExecutor(thread_count) as executor,
        ProcessPool(worker_count) as pool,
        cancel_on_exit(advance_progress) as advance_unless_cancelled,
    ):
        return list(executor.map(decode_file, files))


def _decode_file(
    file: JetFile, dtype: type | None, path: Path | None, advance: Callable[[int], None] = lambda _: None
) -> Shard:
    """Decode `file` into `path`, or into memory. `advance` is called with the row count of each chunk."""
    cutflow = Cutflow()
    digests = ColumnDigests()

    def iter_selected_jets() -> Generator[Jets]:
        for chunk in file.iter_chunks(digests):
            advance(chunk.row_count)
            selected = cutflow.record_chunk(file, chunk) & chunk.jets.usable
            if selected.any():
                yield _select_requested_fields(file, chunk.jets if selected.all() else chunk.jets[selected])

    buffer = io.BytesIO()
    with create_cache_file(path) if path else nullcontext(buffer) as stream:
        write_shard(
            stream, prefetch_in_thread(iter_selected_jets()), cutflow, digests, dtype, file.plan.pipeline
        )
    return Shard(path or buffer.getvalue())


def _select_requested_fields(file: JetFile, jets: Jets) -> Jets:
    if not np.isfinite(jets.effective_weights).all():
        raise JettagError(f"{file.source}: a jet's weight is not finite. Fix it, or map weight=false.")
    return replace(
        jets,
        labels=jets.labels if file.options.labelled else None,
        features={expression: jets.features[expression] for expression in file.options.features},
        columns={expression: jets.columns[expression] for expression in file.options.keep},
    )
