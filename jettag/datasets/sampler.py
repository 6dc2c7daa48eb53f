"""The order in which training samples the jets of a dataset."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from threading import Lock
from typing import NamedTuple

import numpy as np

from jettag.datasets.dataset import JetDataset, StoredJets

BLOCK_SIZE = 32  # jets that are adjacent on disk and are read together
WINDOW_SIZE = 32_768  # jets that are held in memory and shuffled together


class SampledJets(NamedTuple):
    """Some of the loaded `jets`, which are not copied until a rank takes its part."""

    jets: StoredJets
    indices: np.ndarray  # in `jets`
    rows: np.ndarray  # in the dataset


class BlockShuffleSampler:
    """Samples the `rows` of `dataset`. Each epoch shuffles blocks of jets, then the jets within each window.

    Classes therefore mix even if each file holds only one, reads are not tiny, and a batch depends on nothing
    but `seed` and its step.
    """

    def __init__(self, dataset: JetDataset, rows: np.ndarray, seed: int, batch_size: int) -> None:
        self.dataset = dataset
        self.rows = rows
        self.seed = seed
        self.batch_size = batch_size
        self.steps_per_epoch = len(rows) // batch_size
        self.windows_per_epoch = max(1, min(self.steps_per_epoch, math.ceil(len(rows) / WINDOW_SIZE)))
        self._loader = ThreadPoolExecutor(1)
        self._lock = Lock()
        self._windows: dict[int, Future[SampledJets]] = {}  # the current and the next, numbered across epochs
        self._get_block_order = lru_cache(2)(self._shuffle_blocks)
        self._get_window_rows = lru_cache(2)(self._shuffle_window)

    def sample_rows(self, step_index: int) -> np.ndarray:
        """Return the `rows` of `sample_batch`, without reading any jets. This is thread-safe."""
        window, positions = self._locate_batch(step_index)
        return self._get_window_rows(window)[positions]

    def sample_batch(self, step_index: int) -> SampledJets:
        """Return the global batch of step `step_index`, and prefetch the next window. This is thread-safe."""
        current, positions = self._locate_batch(step_index)
        with self._lock:
            windows = self._windows = {
                index: self._windows.get(index) or self._loader.submit(self._load_window, index)
                for index in (current, current + 1)
            }
        jets, indices, rows = windows[current].result()
        return SampledJets(jets, indices[positions], rows[positions])

    def _locate_batch(self, step_index: int) -> tuple[int, slice]:
        """Return the window of a step, numbered across epochs, and the positions of its batch in it."""
        epoch, step = divmod(step_index, self.steps_per_epoch)
        window = ((step + 1) * self.windows_per_epoch - 1) // self.steps_per_epoch
        start = step * self.batch_size - self._get_window_start(window)
        return epoch * self.windows_per_epoch + window, slice(start, start + self.batch_size)

    def _get_window_start(self, window: int) -> int:
        """Return the position in its epoch of the first jet of `window`. A window holds whole batches."""
        return window * self.steps_per_epoch // self.windows_per_epoch * self.batch_size

    def _shuffle_blocks(self, epoch: int) -> np.ndarray:
        full_block_count = len(self.rows) // BLOCK_SIZE  # the partial block stays last
        order = np.random.default_rng([self.seed, 2, epoch]).permutation(full_block_count)
        return np.append(order, full_block_count)

    def _shuffle_window(self, index: int) -> np.ndarray:
        epoch, window = divmod(index, self.windows_per_epoch)
        stop = len(self.rows) if window == self.windows_per_epoch - 1 else self._get_window_start(window + 1)
        blocks, offsets = np.divmod(np.arange(self._get_window_start(window), stop), BLOCK_SIZE)
        rows = self.rows[self._get_block_order(epoch)[blocks] * BLOCK_SIZE + offsets]
        return np.random.default_rng([self.seed, 3, index]).permutation(rows)

    def _load_window(self, index: int) -> SampledJets:
        rows = self._get_window_rows(index)
        return SampledJets(*self.dataset.read(rows), rows)
