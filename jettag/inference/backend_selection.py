"""The GPU backend for scoring. Small jobs use the reference implementation, and wait for no validation."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from threading import Lock

import numpy as np
import torch

from jettag.autotune.search import describe_backend, get_cache_path, search_backends, search_with_cache
from jettag.autotune.tolerance import Measurement, collect_outputs, measure_seconds
from jettag.config.schema import ComputeConfig
from jettag.inference.dummy_inputs import generate_dummy_jets
from jettag.inference.model_card import ModelCard
from jettag.models.base import JetNetwork
from jettag.runtime.cuda_graphs import Batch
from jettag.runtime.devices import get_device_name, select_device

log = logging.getLogger(__name__)

SCORING_OPTIONS = ("pairs",)  # scoring stays in float32
MIN_JETS_FOR_VALIDATION = 200_000
MIN_JETS_FOR_CACHED_BACKEND = 20_000  # fewer are scored before Triton has loaded or compiled its kernels
# The dummy jets of a trial. Sizes are constituent counts.
TRIAL_JET_COUNT = 256
TRIAL_SIZE_RANGE = (10, 80)
TRIAL_MAX_SIZE = 500

_selection_lock = Lock()


@dataclass
class ScoringTrial:
    network: JetNetwork
    batches: Sequence[Batch]
    device: torch.device

    def __call__(self, compute: ComputeConfig) -> Measurement:
        device = select_device(self.device.type, self.device.index or 0)
        self.network.to(device).set_compute_config(compute, device, training=False)
        score = partial(collect_outputs, self.network, self.batches, device)
        return Measurement({"outputs": score()}, measure_seconds(score) / len(self.batches))


class ScoringBackendSelector:
    """Switches a network to the fast backend once that is validated. It uses no collective operations."""

    def __init__(
        self, network: JetNetwork, card: ModelCard, requested: ComputeConfig, device: torch.device
    ) -> None:
        self._network = network
        self._card = card
        self._requested = requested
        self._device = device
        workload = ["scoring", network.network_config.model_dump(mode="json")]
        self._cache_path = get_cache_path(network, requested, SCORING_OPTIONS, device, workload)
        self._remaining_jets: float = (
            MIN_JETS_FOR_CACHED_BACKEND if self._cache_path.exists() else MIN_JETS_FOR_VALIDATION
        )

    def count_jets(self, jet_count: int) -> None:
        """Record that `jet_count` more jets are about to be scored, and select the backend if that is due."""
        with _selection_lock:
            self._remaining_jets -= jet_count
            if self._remaining_jets > 0:
                return
            self._remaining_jets = np.inf
            search = partial(search_backends, self._build_trial(), self._requested, SCORING_OPTIONS)
            backend = search_with_cache(self._cache_path, search).backend
            compute = self._requested.model_copy(update=backend)
            self._network.set_compute_config(compute, self._device, training=False)
            log.info("Scoring on %s: %s.", get_device_name(self._device), describe_backend(backend))

    def _build_trial(self) -> ScoringTrial:
        rng = np.random.default_rng(0)
        counts = np.append(rng.integers(*TRIAL_SIZE_RANGE, TRIAL_JET_COUNT), TRIAL_MAX_SIZE)
        jets = generate_dummy_jets(self._card, counts, rng)
        batches = [self._card.build_batch(jets[:-1]), self._card.build_batch(jets[-2:])]
        return ScoringTrial(self._network, batches, self._device)
