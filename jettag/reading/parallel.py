"""Read files, and parts of large files, in worker processes. The chunks are those of a serial read."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache, partial

from jettag.errors import JettagError
from jettag.io.sources import Source
from jettag.reading.options import Chunk
from jettag.reading.reader import JetFile
from jettag.runtime.process_pool import ProcessPool
from jettag.runtime.subprocesses import SubprocessError

MIN_PARALLEL_BYTES = 256 << 20  # one process reads this much of a fast file while a worker starts
# A network on the CPU takes 3 to 10 times as long as reading, so one process can supply fewer threads.
MIN_CPU_SCORING_THREADS = 8
# The size of a part, in jets. Files of events have proportionally fewer rows, as their chunks do.
MIN_PART_SIZE = 16_384
MAX_PART_SIZE = 131_072
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".zst", ".lz4")  # each worker would decompress the whole file


class ParallelReader:
    """Reads with the workers of `pool`, or in this process if it is None. Threads may share it."""

    def __init__(self, pool: ProcessPool | None = None) -> None:
        self._pool = pool
        self._streams: set[object] = set()  # one for each `iter_chunks` in progress

    def iter_chunks(self, files: Sequence[JetFile]) -> Generator[tuple[JetFile, Chunk]]:
        """Yield the chunks of `files` in order. All threads together read about one part ahead per worker."""
        if not (pool := self._pool):
            yield from ((file, chunk) for file in files for chunk in file.iter_chunks())
            return
        executor = ThreadPoolExecutor(pool.size)
        pending: deque[tuple[JetFile, range | None, Future[list[Chunk]] | None]] = deque()
        self._streams.add(executor)
        try:
            for file in files:
                parts: Sequence[range | None] = list_parts(file) or [None]
                for rows in parts:
                    future = executor.submit(pool.call, partial(_read_part, file, rows)) if rows else None
                    pending.append((file, rows, future))
                    while len(pending) > -(-pool.size // len(self._streams)):
                        yield from _collect_part(*pending.popleft())
            while pending:
                yield from _collect_part(*pending.popleft())
        finally:
            self._streams.remove(executor)
            executor.shutdown(wait=False, cancel_futures=True)


@contextmanager
def open_parallel_reader(
    sources: Sequence[Source], worker_count: int, device_type: str
) -> Iterator[ParallelReader]:
    """Yield a reader that has `worker_count` workers if they speed up scoring `sources` on `device_type`."""
    is_network_bound = device_type == "cpu" and worker_count < MIN_CPU_SCORING_THREADS
    if is_network_bound or not is_worth_workers(sources, worker_count):
        yield ParallelReader()
        return
    with ProcessPool(worker_count) as pool:
        yield ParallelReader(pool)


def is_worth_workers(sources: Sequence[Source], worker_count: int) -> bool:
    """Whether each of `worker_count` workers reads MIN_PARALLEL_BYTES less of `sources` than one process."""
    total_bytes = 0
    for source in sources if worker_count > 1 else ():
        with suppress(OSError):  # reading it reports the error
            total_bytes += source.path.stat().st_size if source.path else 0
        if total_bytes - total_bytes // worker_count >= MIN_PARALLEL_BYTES:
            return True
    return False


def list_parts(file: JetFile) -> list[range]:
    """Divide the rows of `file` between chunks. The result is empty if only this process can read it."""
    path = file.source.path
    if not (path and file.row_count) or path.suffix.lower() in COMPRESSED_SUFFIXES:
        return []
    if file.row_count <= file.options.chunk_size and not file.layout.has_events:
        return [range(file.row_count)]
    with suppress(JettagError), file.open_tables() as tables:  # an error is raised in its turn, by reading
        table = tables[file.table_name]
        block_size = file.compute_block_size(table)
        rows_per_jet = block_size / file.options.chunk_size
        # A worker decodes whole storage blocks, so smaller parts would repeat most of its work.
        storage_rows = table.get_storage_block_size(file.layout.reference_column) or file.row_count
        part_size = max(storage_rows, int(MIN_PART_SIZE * rows_per_jet))
        if min(part_size, file.row_count) <= MAX_PART_SIZE * rows_per_jet:
            part_size += -part_size % block_size
            rows = range(file.row_count)
            return [rows[start : start + part_size] for start in rows[::part_size]]
    return []


_get_cached_source = lru_cache(1)(Source.with_file_cache)  # a worker parses a file once for all its parts


def _read_part(file: JetFile, rows: range) -> list[Chunk]:
    file.source = _get_cached_source(file.source)
    chunks = list(file.iter_chunks(rows=rows))
    for chunk in chunks:
        _ = chunk.jets.usable  # it is cached, with the jets' momenta, so the parent need not compute them
    return chunks


def _collect_part(
    file: JetFile, rows: range | None, future: Future[list[Chunk]] | None
) -> Iterator[tuple[JetFile, Chunk]]:
    """Yield the chunks of `rows`, which this process reads if no worker was given them or if that failed."""
    try:
        chunks = iter(future.result()) if future else file.iter_chunks()
    except SubprocessError:
        chunks = _read_failed_part(file, rows)
    return ((file, chunk) for chunk in chunks)


def _read_failed_part(file: JetFile, rows: range | None) -> Iterator[Chunk]:
    try:
        yield from file.iter_chunks(rows=rows)
    except JettagError:
        deque(file.iter_chunks(), maxlen=0)  # raises it with the jets counted from the start of the file
        raise
