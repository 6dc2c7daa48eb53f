"""Distribute input files over the ranks of a job, and over the threads of each rank."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from jettag.inference.engine import InferenceEngine
from jettag.reading.reader import JetFile, count_rows
from jettag.runtime.background import cancel_on_exit, show_progress
from jettag.runtime.distributed import DistributedContext

ProgressCallback = Callable[[int], None]  # takes the amount of work that was just completed

MAX_CONCURRENT_FILES = 8  # each holds a few chunks in memory
MAX_IMBALANCE = 1.25  # the rows of the largest file over the mean rows per rank


def detach_from_job[Engine: InferenceEngine](engine: Engine) -> Engine:
    """Return a shallow copy of `engine` that scores on this rank alone, without collective operations."""
    return replace(engine, ranks=DistributedContext(engine.ranks.device))


def map_over_threads[Item, Result](
    engine: InferenceEngine,
    process: Callable[[Item, ProgressCallback], Result],
    items: Sequence[Item],
    advance: ProgressCallback,
) -> list[Result]:
    """Return `process(item, advance)` for each item, running several at once.

    After an error or a signal, the other threads stop at their next call of `advance`.
    """
    thread_count = min(torch.get_num_threads(), len(items), MAX_CONCURRENT_FILES)
    if thread_count < 2 or engine.ranks.world_size > 1:  # collective operations must keep their order
        return [process(item, advance) for item in items]

    def process_on_device(item: Item) -> Result:
        if engine.ranks.device.type == "cuda":  # the current CUDA device is thread-local
            torch.cuda.set_device(engine.ranks.device)
        return process(item, advance_unless_cancelled)

    with (
        engine.evaluation_mode(),
        ThreadPoolExecutor(thread_count) as pool,
        cancel_on_exit(advance) as advance_unless_cancelled,
    ):
        return list(pool.map(process_on_device, items))


def map_over_ranks[Engine: InferenceEngine, Result](
    engine: Engine, process: Callable[[Engine, JetFile, ProgressCallback], Result], files: Sequence[JetFile]
) -> list[Result]:
    """Return `process(engine, file, advance)` for each of `files`, in order and on every rank.

    Each rank takes whole files, unless their sizes exceed MAX_IMBALANCE. In that case all ranks read every
    file, and the engine distributes its jets.
    """
    ranks = engine.ranks
    row_counts = np.array([file.row_count or 1 for file in files])

    def process_files(engine: Engine, indices: Sequence[int]) -> dict[int, Result]:
        local_files = [files[index] for index in indices]
        with show_progress("Scoring", count_rows(local_files), visible=ranks.is_main_process) as advance:
            results = map_over_threads(engine, partial(process, engine), local_files, advance)
        return dict(zip(indices, results, strict=True))

    if row_counts.max() * ranks.world_size > MAX_IMBALANCE * row_counts.sum():
        return list(process_files(engine, range(len(files))).values())
    local_indices = sorted(ranks.get_local_indices(row_counts))
    results = ChainMap(*ranks.run_on_all_ranks(lambda: process_files(detach_from_job(engine), local_indices)))
    return [results[index] for index in range(len(files))]
