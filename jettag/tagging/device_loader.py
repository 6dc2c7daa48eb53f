"""The training batches of a tagger, built on the GPU inside the step's CUDA graph."""

import gc
import logging
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from jettag.data import keys
from jettag.data.device_batching import (
    DeviceAugmentation,
    gather_jets,
    is_per_constituent,
    pad_raw_batch,
    plan_batch,
    to_raw_batch,
)
from jettag.data.device_validation import check_device_batch
from jettag.data.file_kinematics import has_file_kinematics
from jettag.data.jets import Jets
from jettag.datasets.dataset import JetDataset
from jettag.errors import JettagError
from jettag.expressions.offsets import compute_offsets
from jettag.runtime.background import map_in_threads, show_progress
from jettag.runtime.cuda_graphs import (
    CALLS_BEFORE_CAPTURE,
    CudaGraphRunner,
    forbid_synchronisation,
    to_device,
)
from jettag.runtime.devices import get_first_line
from jettag.runtime.distributed import DistributedContext
from jettag.runtime.job import get_cpu_count
from jettag.tagging.data_module import TaggingDataModule
from jettag.training.task import Batch, Step

log = logging.getLogger(__name__)

MAX_RESIDENT_FRACTION = 0.5  # of the GPU's free memory
MAX_READER_THREADS = 8
VALIDATION_PADDING = 64  # the minimum number of padding nodes in the validated batch
MAX_MISMATCH_FRACTION = 0.02  # of the jets, since rounding may move a constituent across a cut


def open_device_loader(data: TaggingDataModule, ranks: DistributedContext) -> DeviceLoader | None:
    """Return a loader that has reproduced a batch of the host, or None if the host must build the batches."""
    if not _is_supported(data, ranks):
        return None
    try:
        loader = DeviceLoader(data, ranks)
        loader.validate_replay()
    except JettagError:  # the data or the config is invalid on the host too
        raise
    except Exception as error:
        log.warning("Building batches on the GPU failed, so the host builds them: %s", get_first_line(error))
        return None
    return loader


def _is_supported(data: TaggingDataModule, ranks: DistributedContext) -> bool:
    card, augment = data.card, data.config.augment
    # The mass of a smeared or soft constituent is rounding error, which differs from the host's.
    has_noisy_masses = card.preprocessing.masses != "massless" and (augment.resolution or augment.soft)
    return (
        card.pipeline.runs_on_device
        and not (card.truth_variables.program.needs_numpy or card.truth_variables.features)
        and not (card.calibration or card.folding)
        and not (augment and has_file_kinematics(data.sample_jets))
        and not has_noisy_masses
        and data.config.train.batch_size >= ranks.world_size
    )


class DeviceLoader:
    """Builds the batches of `data.build_batch` in two parts: `plan_step` on the host, then `complete_batch`.

    A dataset that fits is uploaded once. Otherwise each plan includes the raw columns of its jets.
    """

    def __init__(self, data: TaggingDataModule, ranks: DistributedContext) -> None:
        self.data = data
        self.ranks = ranks
        self._dataset = data.train.dataset
        self._counts = self._dataset.counts
        self._column_names = [*data.card.pipeline.raw_columns, *data.card.truth_variables.raw_columns]
        self._augmentation = None
        if data.config.augment:
            self._augmentation = DeviceAugmentation(data.config.augment, data.neutral_features, ranks.device)
        self.resident = self._upload_dataset(self._dataset)

    def plan_step(self, step: Step) -> Batch:
        """Return the host's part of this rank's batch. This is thread-safe."""
        rows = self.data.sampler.sample_rows(step.index)
        selection = self.data.select_local_jets(rows, self._counts[rows], step, self.ranks)
        rows = rows[selection.positions]
        batch = selection.loss_inputs
        if self.data.card.classes:
            batch[keys.LABELS] = torch.from_numpy(self._dataset.labels[rows].astype(np.int64))
        if selection.draws is not None:
            batch[keys.AUGMENTATION_DRAWS] = torch.from_numpy(selection.draws)
        if self.resident:
            return batch | plan_batch(rows, selection.row_counts)
        jets, indices, _ = self.data.sampler.sample_batch(step.index)
        raw = self._to_raw_batch(jets.take(indices[selection.positions]))
        return batch | raw | plan_batch(np.arange(len(rows)), selection.row_counts)

    def complete_batch(self, plan: Batch) -> Batch:
        """Return the inputs of the network and of the loss, given the result of `plan_step` on the device."""
        card = self.data.card
        jets = gather_jets(self.resident or plan, plan, self._augmentation)
        batch = plan | card.build_padded_batch(jets)
        if card.targets:
            columns = jets.evaluate_columns(card.pipeline, card.truth_variables)
            for name, target in card.targets.items():
                batch[keys.TRUTH_PREFIX + name] = columns[target.value].float()
        return batch

    def validate_replay(self) -> None:
        """Raise RuntimeError unless a CUDA graph of step 0, replayed for step 1, gives the host's batch."""
        train = self.data.config.train
        steps = [Step(train.seed, index, len(self.data.train.rows), train.batch_size) for index in (0, 1)]
        captured_plan, replayed_plan = _pad_plans([self.plan_step(step) for step in steps])
        device_plan = to_device(captured_plan, self.ranks.device)
        self.complete_batch(device_plan)  # uploads the constants
        with forbid_synchronisation():
            self.complete_batch(device_plan)
        batch: Batch = {}
        runner = CudaGraphRunner(lambda plan: batch.update(self.complete_batch(plan)), self.ranks.device)
        for _ in range(CALLS_BEFORE_CAPTURE + 1):
            runner(captured_plan)
        runner(replayed_plan)
        check_device_batch(batch, self.data.build_batch(steps[1], self.ranks), MAX_MISMATCH_FRACTION)

    def _to_raw_batch(self, jets: Jets) -> Batch:
        return to_raw_batch(replace(jets, columns={name: jets.columns[name] for name in self._column_names}))

    def _upload_dataset(self, dataset: JetDataset) -> Batch:
        """Return `to_raw_batch` of all jets on the device, or nothing if they would take too much memory."""
        device = self.ranks.device
        offsets = compute_offsets(self._counts)
        template = self._to_raw_batch(self.data.sample_jets)
        del template[keys.RAW_OFFSETS]
        shapes = {
            key: (int(offsets[-1]) if is_per_constituent(key) else len(dataset), *values.shape[1:])
            for key, values in template.items()
        }
        byte_count = sum(math.prod(shapes[key]) * values.itemsize for key, values in template.items())
        if not _fits_on_device(byte_count + offsets.nbytes, device):
            return {}
        resident = {key: torch.empty(shapes[key], dtype=template[key].dtype, device=device) for key in shapes}

        def read_chunk(rows: np.ndarray) -> tuple[np.ndarray, dict[str, Tensor]]:
            return rows, self._to_raw_batch(dataset.take(rows))

        thread_count = min(MAX_READER_THREADS, get_cpu_count())
        with show_progress("Uploading jets", len(dataset), visible=self.ranks.is_main_process) as advance:
            for rows, raw in map_in_threads(read_chunk, dataset.list_chunks(), thread_count):
                for key, values in resident.items():
                    start = int(offsets[rows[0]] if is_per_constituent(key) else rows[0])
                    values[start : start + len(raw[key])].copy_(raw[key])
                advance(len(rows))
        return resident | {keys.RAW_OFFSETS: torch.from_numpy(offsets).to(device)}


def _fits_on_device(byte_count: int, device: torch.device) -> bool:
    if byte_count > MAX_RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]:
        gc.collect()  # the dataset of an earlier run or fold is in a reference cycle
        torch.cuda.empty_cache()
    return byte_count <= MAX_RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]


def _pad_plans(plans: list[Batch]) -> list[Batch]:
    """Pad the results of `plan_step` to equal shapes, as training does."""
    nodes = torch.empty(max(len(plan[keys.P4]) for plan in plans) + VALIDATION_PADDING, 0)
    return [pad_raw_batch(plan | {keys.P4: nodes, keys.SCALARS: nodes}) for plan in plans]
