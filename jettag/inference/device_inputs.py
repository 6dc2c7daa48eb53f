"""Scoring batches that a GPU builds from raw columns, once it has agreed with the host on a sample."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import torch

from jettag.data.device_batching import gather_jets, plan_batch, to_raw_batch
from jettag.data.device_validation import check_device_batch
from jettag.data.jets import Jets
from jettag.data.pipeline import InputPipeline
from jettag.inference.model_card import ModelCard
from jettag.runtime.cuda_graphs import Batch, to_device
from jettag.runtime.devices import get_first_line

log = logging.getLogger(__name__)

MIN_CONSTITUENTS = 10_000  # for fewer, the host builds a batch faster than it launches the kernels
VALIDATION_JET_COUNT = 64

_is_valid: WeakKeyDictionary[InputPipeline, bool] = WeakKeyDictionary()


def can_build_on_device(card: ModelCard, jets: Jets) -> bool:
    """Whether `iter_device_batches` supports `card`, has not failed validation, and is faster for `jets`."""
    if len(jets.p4) < MIN_CONSTITUENTS or card.folding or card.dimensions.constituent_classes:
        return False
    pipeline = card.pipeline
    calibration = pipeline.get_variables(columns=card.calibration.columns if card.calibration else ())
    return pipeline.runs_on_device and not calibration.program.needs_numpy and _is_valid.get(pipeline, True)


def iter_device_batches(
    card: ModelCard, jets: Jets, batch_indices: Sequence[np.ndarray], device: torch.device
) -> Iterator[Batch]:
    """Yield `card.build_batch` of the `jets` at each of `batch_indices`, on `device`.

    A batch may end with padding nodes. The first call for a pipeline validates it, which waits for the GPU.
    """
    if not batch_indices:
        return
    if card.pipeline not in _is_valid:
        indices = batch_indices[0][:VALIDATION_JET_COUNT]
        _is_valid[card.pipeline] = _validate_pipeline(card, jets, indices, device)
    if _is_valid[card.pipeline]:
        yield from _build_batches(card, jets, batch_indices, device)
    else:
        yield from (to_device(card.build_batch(jets.take(indices)), device) for indices in batch_indices)


def _build_batches(
    card: ModelCard, jets: Jets, batch_indices: Sequence[np.ndarray], device: torch.device
) -> Iterator[Batch]:
    features = {name: jets.features[name] for name in jets.features.keys() & set(card.features)}
    columns = {name: jets.columns[name] for name in jets.columns.keys() & set(card.jet_columns)}
    raw = to_device(to_raw_batch(replace(jets, features=features, columns=columns)), device)
    for indices in batch_indices:
        plan = to_device(plan_batch(indices, jets.counts[indices]), device)
        yield card.build_padded_batch(gather_jets(raw, plan))


def _validate_pipeline(card: ModelCard, jets: Jets, indices: np.ndarray, device: torch.device) -> bool:
    """Return whether `device` builds the host's batch of the `jets` at `indices`, or else log a warning."""
    expected = card.build_batch(jets.take(indices))
    try:
        (actual,) = _build_batches(card, jets, [indices], device)
        check_device_batch(actual, {key: expected[key] for key in actual})
    except Exception as error:
        log.warning("Computing the inputs on the host, since the GPU failed: %s", get_first_line(error))
        return False
    return True
