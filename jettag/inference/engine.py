"""Run a network on jets in memory, in batches that are distributed over threads and ranks."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from threading import Event, Lock, Thread
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jettag.config.schema import ComputeConfig
from jettag.data import keys
from jettag.data.batching import count_pairs
from jettag.data.jets import Jets
from jettag.expressions.offsets import expand_ranges
from jettag.inference.backend_selection import ScoringBackendSelector
from jettag.inference.device_inputs import can_build_on_device, iter_device_batches
from jettag.inference.dummy_inputs import generate_dummy_jets
from jettag.inference.model_card import ModelCard
from jettag.models.base import CONSTITUENT_PREFIX, JetNetwork
from jettag.models.weaver_base import WeaverNetwork
from jettag.runtime.background import prefetch_in_thread, read_ahead
from jettag.runtime.cuda_graphs import start_copy_to_host, to_device
from jettag.runtime.distributed import DistributedContext

# The maximum cost of a batch in particle pairs, by (device type, whether the pair stage is fused).
PAIR_BUDGETS = {("cpu", True): 1e6, ("cpu", False): 5e4, ("cuda", True): 32e6, ("cuda", False): 2e6}
WEAVER_GPU_PAIR_BUDGET = 8e6  # the baselines store less for each pair, and launch more kernels
PAIRS_PER_PARTICLE = 20  # the cost of one particle's layers, in pairs
BATCHES_PER_THREAD = 8

Outputs = dict[str, np.ndarray]  # named as by `ModelCard.run_network`; logits are (jets, classes) in float64
BatchResult = tuple[np.ndarray, dict[str, Tensor]]  # the indices of a batch's jets, and their outputs
SubmitBatches = Callable[[Jets, list[np.ndarray]], Iterable[BatchResult]]
GetResults = Callable[[], list[BatchResult]]

_launch_lock = Lock()  # so that the GPU holds the activations of one batch, however many threads score


@dataclass(repr=False, eq=False)
class InferenceEngine:
    """A network and its model card on the device of `ranks`. It does not validate the jets."""

    network: JetNetwork
    card: ModelCard
    name: str = ""
    ranks: DistributedContext = field(default_factory=DistributedContext)
    requested_compute: ComputeConfig = field(default_factory=ComputeConfig, kw_only=True)  # may hold `auto`
    _backend_selector: ScoringBackendSelector | None = field(default=None, kw_only=True)

    def compute_outputs(self, jets: Jets, *, embedding: bool = False) -> Outputs:
        """Compute the outputs of the usable `jets`, and fill in NaN for the others.

        All ranks must call this with the same jets, and all get the result.
        """
        if (
            len(jets) == 1 and self.ranks.world_size == 1 and jets.usable[0]
        ):  # minimal latency for event loops
            with self.evaluation_mode():
                return _to_numpy(self._run_batch(self.card.build_batch(jets), embedding))
        batch_indices = self._plan_batches(jets, jets.usable)
        thread_count = torch.get_num_threads() if len(batch_indices) > 1 else 1
        with self._open_executor(thread_count, embedding) as submit_batches:
            return self._gather_outputs(
                jets, self._launch_batches(submit_batches(jets, batch_indices)), embedding
            )

    def stream_outputs[Item: tuple[Any, ...]](
        self, items: Iterable[Item], *, embedding: bool = False
    ) -> Iterator[tuple[Item, Outputs]]:
        """Yield each item `(jets, mask, ...)` with the outputs where `mask` is true, prefetching the next."""
        with self._open_executor(torch.get_num_threads(), embedding) as submit_batches:
            submitted = ((item, submit_batches(item[0], self._plan_batches(*item[:2]))) for item in items)
            launched = (
                (item, self._launch_batches(results)) for item, results in prefetch_in_thread(submitted)
            )
            # A GPU works on the next item while the caller handles this one.
            for item, get_results in read_ahead(launched, int(self.ranks.device.type == "cuda")):
                yield item, self._gather_outputs(item[0], get_results, embedding)

    def set_compute_config(self, compute: ComputeConfig) -> None:
        """Apply `compute`, and move the network to the device.

        On a GPU, `pairs=auto` switches to the fused kernels once they are validated.
        """
        self.network.set_compute_config(compute, self.ranks.device, training=False)
        self.requested_compute = compute
        self._backend_selector = None
        is_automatic = compute.pairs == "auto" and "pairs" in self.network.compute_options
        if is_automatic and self.ranks.device.type == "cuda":
            self._backend_selector = ScoringBackendSelector(
                self.network, self.card, compute, self.ranks.device
            )
        self.network.to(self.ranks.device)

    @contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        """Put the network in evaluation mode for the block. Enter this before starting threads that score."""
        if was_training := self.network.training:
            self.network.eval()
        try:
            yield
        finally:
            if was_training:
                self.network.train()

    def _plan_batches(self, jets: Jets, mask: np.ndarray) -> list[np.ndarray]:
        """Return the jet indices of each batch of this rank, in order of decreasing cost per jet."""
        indices = np.flatnonzero(mask)
        if self._backend_selector:
            self._backend_selector.count_jets(len(indices))
        counts = jets.counts[indices]
        costs = count_pairs(counts) + PAIRS_PER_PARTICLE * counts
        local = self.ranks.get_local_indices(costs)
        is_fused = self.network.compute.has_fused_pairs
        budget = PAIR_BUDGETS[self.ranks.device.type, is_fused]
        if self.ranks.device.type == "cuda":
            budget = WEAVER_GPU_PAIR_BUDGET if isinstance(self.network, WeaverNetwork) else budget
        elif is_fused and (thread_count := torch.get_num_threads()) > 1:
            # Several batches per thread balance the load.
            budget = np.clip(costs[local].sum() / (BATCHES_PER_THREAD * thread_count), budget / 2, budget)
        return list(_split_by_cost(indices[local], costs[local], budget, padded=not is_fused))

    @contextmanager
    def _open_executor(self, thread_count: int, embedding: bool) -> Iterator[SubmitBatches]:
        """Yield a function that submits batches and returns a lazy iterable of their results.

        On the CPU, each thread builds and runs whole batches, and those still queued when the block exits are
        skipped. On a GPU, the consumer of the results launches the batches. The threads only build those
        that the GPU cannot.
        """
        cancelled = Event()

        def build_batch(jets: Jets, indices: np.ndarray) -> dict[str, Tensor]:
            return self.card.build_batch(jets.take(indices))

        def build_and_run(jets: Jets, indices: np.ndarray) -> dict[str, Tensor]:
            return {} if cancelled.is_set() else self._run_batch(build_batch(jets, indices), embedding)

        def submit_batches(jets: Jets, batch_indices: list[np.ndarray]) -> Iterable[BatchResult]:
            pool = _get_thread_pool(thread_count, os.getpid())
            outputs: Iterable[dict[str, Tensor]]
            if self.ranks.device.type == "cpu":
                map_batches = pool.map if thread_count > 1 else map
                outputs = map_batches(partial(build_and_run, jets), batch_indices)
            elif can_build_on_device(self.card, jets):
                batches = iter_device_batches(self.card, jets, batch_indices, self.ranks.device)
                outputs = (self._run_network(batch, embedding) for batch in batches)
            else:
                batches = pool.map(partial(build_batch, jets), batch_indices)
                outputs = (self._run_batch(batch, embedding) for batch in batches)
            return zip(batch_indices, outputs, strict=True)

        with self.evaluation_mode():
            try:
                yield submit_batches
            finally:
                cancelled.set()

    def _launch_batches(self, results: Iterable[BatchResult]) -> GetResults:
        """Consume the lazy `results`. On a GPU, that only queues work, which the returned function awaits."""
        if self.ranks.device.type == "cpu":
            return list(results).copy
        with _launch_lock:
            return start_copy_to_host(list(results), self.ranks.device)

    def _run_batch(self, batch: dict[str, Tensor], embedding: bool) -> dict[str, Tensor]:
        return self._run_network(to_device(batch, self.ranks.device), embedding)

    @torch.no_grad()
    def _run_network(self, batch: dict[str, Tensor], embedding: bool) -> dict[str, Tensor]:
        outputs = self.card.run_network(self.network, batch, embedding=embedding)
        for name, values in outputs.items() if keys.EMPTY in batch else ():
            if not name.startswith(CONSTITUENT_PREFIX):
                is_empty = batch[keys.EMPTY].view(-1, *[1] * (values.ndim - 1))
                outputs[name] = values.masked_fill(is_empty, torch.nan)
        return outputs

    def _gather_outputs(self, jets: Jets, get_results: GetResults, embedding: bool) -> Outputs:
        """Scatter the results of all ranks into arrays in the order of `jets`, with NaN for unscored jets."""
        local_results = [(indices, _to_numpy(outputs)) for indices, outputs in get_results()]
        all_results = [result for results in self.ranks.all_gather(local_results) for result in results]
        template = all_results[0][1] if all_results else self._compute_dummy_outputs(embedding)
        gathered = {}
        for name, example in template.items():
            per_constituent = name.startswith(CONSTITUENT_PREFIX)
            row_count = len(jets.p4 if per_constituent else jets)
            gathered[name] = np.full((row_count, *example.shape[1:]), np.nan, example.dtype)
            for indices, outputs in all_results:
                rows = (
                    expand_ranges(jets.offsets[indices], jets.counts[indices]) if per_constituent else indices
                )
                gathered[name][rows] = outputs[name]
        return gathered

    def _compute_dummy_outputs(self, embedding: bool) -> Outputs:
        """Score two dummy jets, which give the names, shapes and dtypes of the outputs."""
        jets = generate_dummy_jets(self.card, np.array([30, 20]), np.random.default_rng(0))
        return _to_numpy(self._run_batch(self.card.build_batch(jets), embedding))


def _to_numpy(outputs: dict[str, Tensor]) -> Outputs:
    """Copy `outputs` to the host. Logits become float64, and all NaN for a jet with any non-finite logit."""
    arrays = {name: values.cpu().numpy() for name, values in outputs.items()}
    if "logits" in arrays:
        logits = arrays["logits"] = arrays["logits"].astype(np.float64)
        if not (is_finite := np.isfinite(logits)).all():
            logits[~is_finite.all(axis=1)] = np.nan
    return arrays


def _split_by_cost(
    indices: np.ndarray, costs: np.ndarray, budget: float, *, padded: bool
) -> Iterator[np.ndarray]:
    """Split `indices`, sorted by decreasing `costs`, into batches that cost at most `budget` or hold one jet.

    If `padded`, every jet of a batch costs as much as the first.
    """
    cumulative_costs = np.cumsum(costs, dtype=np.float64)
    start = 0
    while start < len(indices):
        cost_limit = cumulative_costs[start] - costs[start] + budget
        unpadded_size = np.searchsorted(cumulative_costs, cost_limit, "right") - start
        batch_size = max(1, int(budget // costs[start] if padded else unpadded_size))
        yield indices[start : start + batch_size]
        start += batch_size


@cache
def _get_thread_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return a pool whose threads run torch single-threaded, which avoids a barrier after each operator.

    `process_id` is only a cache key: a forked process inherits no threads, and needs a new pool.
    """

    def disable_intra_op_threads() -> None:
        torch.get_num_threads()  # a thread's first call resets its count, so it must come first
        torch.set_num_threads(1)
        # That call also changed the initial count of later threads, which only another thread can restore.
        restorer = Thread(target=torch.set_num_threads, args=(thread_count,))
        restorer.start()
        restorer.join()

    return ThreadPoolExecutor(thread_count, "jettag-scoring", disable_intra_op_threads)
