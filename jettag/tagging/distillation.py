"""Knowledge distillation: training on the probabilities of teacher models as well as on the labels."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from jettag.autotune.tolerance import Measurement, compare_measurements
from jettag.config.schema import StrictConfig
from jettag.data import keys
from jettag.data.classes import find_distinct_classes
from jettag.data.jets import Jets
from jettag.datasets.cache import create_cache_file, find_cache_directory
from jettag.datasets.dataset import JetDataset
from jettag.errors import JettagError
from jettag.inference.column_model import is_column_model
from jettag.inference.model_card import ModelCard
from jettag.inference.parallel import detach_from_job
from jettag.inference.tagger import Tagger, to_list
from jettag.runtime.background import map_in_threads, show_progress
from jettag.runtime.devices import get_first_line
from jettag.runtime.distributed import DistributedContext
from jettag.runtime.job import get_cpu_count
from jettag.storage.model_file import compute_checksum

log = logging.getLogger(__name__)

PRECISION_SAMPLE_SIZE = 512  # the jets on which a teacher in bfloat16 is compared with float32
MAX_READER_THREADS = 4  # each reads and hashes one chunk


class DistillationConfig(StrictConfig):
    """The teachers of a run, and how much they contribute to its loss."""

    # The teacher, or a list of teachers whose logits are averaged. Each is a model, or probability columns of
    # the training files, as in `columns:b=GN2_pb,c=GN2_pc,light=GN2_pu`.
    teacher: str | list[str] = Field(min_length=1)
    # The fraction of the loss that comes from the teacher's probabilities. The rest comes from the labels.
    share: float = Field(default=0.7, gt=0, le=1)
    # The softmax temperature, which divides the logits of both teacher and student.
    temperature: float = Field(default=1.0, gt=0)
    # A condition that selects the jets to distil on. The others are trained on their labels alone.
    where: str | None = None

    @property
    def teachers(self) -> list[str]:
        """The teachers that are models."""
        return [name for name in to_list(self.teacher) if not is_column_model(name)]

    @property
    def column_teachers(self) -> list[str]:
        """The teachers that are columns."""
        return [name for name in to_list(self.teacher) if is_column_model(name)]

    def compute_loss_correction(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        """Return what distillation adds to each jet's cross-entropy, (jets,), for the student's `logits`."""
        teacher_logits = batch[keys.TEACHER_LOGITS]
        teacher_probabilities = (teacher_logits.nan_to_num() / self.temperature).softmax(1)
        soft_loss = F.cross_entropy(logits / self.temperature, teacher_probabilities, reduction="none")
        hard_loss = F.cross_entropy(logits, batch[keys.LABELS], reduction="none")
        # The factor temperature² makes the size of the gradient independent of the temperature.
        return self.share * (self.temperature**2 * soft_loss - hard_loss) * ~teacher_logits[:, 0].isnan()

    def compute_teacher_logits(
        self,
        teachers: Sequence[Tagger],
        dataset: JetDataset,
        classes: Sequence[str],
        column_logits: Sequence[np.ndarray] = (),
    ) -> np.ndarray:
        """Return the mean of the logits of `teachers` and of `column_logits`, (jets of `dataset`, classes).

        It is NaN for a jet that fails `where`.
        """
        class_indices = [_match_classes(classes, teacher) for teacher in teachers]
        selected = np.ones(len(dataset), bool) if self.where is None else dataset.columns[self.where] > 0
        if not selected.any():
            raise JettagError(f"No training jet passes distil.where, `{self.where}`.")
        chunks = [rows[selected[rows]] for rows in dataset.list_chunks() if selected[rows].any()]
        mean_logits = np.full((len(dataset), len(classes)), np.nan, np.float32)
        mean_logits[selected] = 0
        teacher_count = len(teachers) + len(column_logits)
        for logits in column_logits:
            mean_logits += logits / teacher_count
        for teacher, indices in zip(teachers, class_indices, strict=True):
            ranks = teacher.ranks
            if teacher.network.compute.precision == "auto":
                sample = dataset.take(chunks[0][:PRECISION_SAMPLE_SIZE])
                precision = ranks.run_on_main_process(
                    partial(_select_precision, detach_from_job(teacher), sample)
                )
                _set_precision(teacher, precision)
            local_chunks = chunks[ranks.rank :: ranks.world_size]
            compute = partial(_get_or_compute_logits, detach_from_job(teacher), dataset, local_chunks, ranks)
            for rank, results in enumerate(ranks.run_on_all_ranks(compute)):
                for rows, logits in zip(chunks[rank :: ranks.world_size], results, strict=True):
                    mean_logits[rows] += logits[:, indices] / teacher_count
        return mean_logits


def _match_classes(classes: Sequence[str], teacher: Tagger) -> list[int]:
    """Return the index among the teacher's classes of each of `classes`."""
    if (indices := find_distinct_classes(classes, teacher.classes)) is None:
        raise JettagError(
            f"{teacher.name}: the teacher has the classes {', '.join(teacher.classes) or 'none'}, and the "
            f"jets {', '.join(classes) or 'none'}. Use its names in data.classes, or fine-tune the teacher."
        )
    return indices


def _hash_teacher(teacher: Tagger) -> str:
    configs = teacher.card.preprocessing, teacher.network.network_config
    settings = [config.model_dump() for config in configs], teacher.network.compute.precision
    return compute_checksum(teacher.network.state_dict(), repr(settings))


def _set_precision(teacher: Tagger, precision: str) -> None:
    teacher.set_compute_config(teacher.requested_compute.model_copy(update={"precision": precision}))


def _select_precision(teacher: Tagger, sample: Jets) -> str:
    """Return bfloat16 if the logits of `teacher` on `sample` then agree with float32, or else float32."""

    def measure_logits(precision: str) -> Measurement:
        _set_precision(teacher, precision)
        logits = np.nan_to_num(teacher.compute_outputs(sample)["logits"])
        return Measurement({"outputs": {"logits": logits - logits.mean(1, keepdims=True)}}, seconds=0)

    expected = measure_logits("float32")
    try:
        failure = compare_measurements(measure_logits("bfloat16"), expected, float32=False)[1]
    except Exception as error:  # a custom network may not support autocast
        failure = get_first_line(error)
    if failure:
        log.info("%s: the teacher runs in float32. In bfloat16: %s", teacher.name, failure)
    return "float32" if failure else "bfloat16"


def _get_or_compute_logits(
    teacher: Tagger, dataset: JetDataset, chunks: Sequence[np.ndarray], ranks: DistributedContext
) -> list[np.ndarray]:
    """Return the logits of the rows of each of `chunks`.

    The cache key covers only the teacher and its inputs, so different students share entries.
    """
    teacher_hash = _hash_teacher(teacher)
    pipeline = teacher.card.pipeline
    results: dict[int, np.ndarray] = {}

    def read_chunk(rows: np.ndarray) -> tuple[Jets, np.ndarray, Path]:
        jets = dataset.take(rows)
        return (
            jets,
            jets.usable,
            find_cache_directory() / f"{_hash_inputs(teacher_hash, teacher.card, jets)}.npy",
        )

    def iter_uncached_chunks() -> Iterator[tuple[Jets, np.ndarray, Path, int]]:
        thread_count = min(get_cpu_count(), MAX_READER_THREADS)
        for index, (jets, mask, path) in enumerate(map_in_threads(read_chunk, chunks, thread_count)):
            if (logits := _try_read_logits(path)) is None:
                yield jets, mask, path, index
            else:
                results[index] = logits
                advance(len(jets))

    with show_progress("Teacher logits", sum(map(len, chunks)), visible=ranks.is_main_process) as advance:
        for (jets, _, path, index), outputs in teacher.stream_outputs(iter_uncached_chunks()):
            logits = results[index] = outputs["logits"].astype(np.float32)
            # A jet that the teacher's cuts empty is trained on its label alone.
            if not np.isfinite(logits[~pipeline.find_empty_jets(jets, pipeline.compute_mask(jets))]).all():
                raise JettagError(
                    f"{teacher.name}: the teacher's output is not finite for some training jets."
                )
            with create_cache_file(path) as stream:
                np.save(stream, logits)
            advance(len(jets))
    return [results[index] for index in range(len(chunks))]


def _hash_inputs(teacher_hash: str, card: ModelCard, jets: Jets) -> str:
    arrays = [jets.offsets, jets.p4, *(jets.features[expression] for expression in card.features)]
    arrays += [jets.columns[expression] for expression in card.jet_columns]
    for name, features in card.collections.items():
        collection = jets.collections[name]
        arrays += [collection.offsets, *(collection.features[expression] for expression in features)]
        arrays += [] if collection.p4 is None else [collection.p4]
    digest = hashlib.sha256(teacher_hash.encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def _try_read_logits(path: Path) -> np.ndarray | None:
    try:
        return np.load(path)
    except OSError, ValueError, EOFError:
        return None
