"""The interface between the trainer and a learning problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor, nn

from jettag.config.overrides import ConfigTree
from jettag.config.schema import ComputeConfig, RunConfig
from jettag.errors import JettagError
from jettag.runtime.distributed import DistributedContext
from jettag.runtime.user_code import import_sources
from jettag.training.run_directory import RunDirectory
from jettag.training.state import ExistingRun

Batch = dict[str, Tensor]
# Trains or resumes one run in an open run directory, and returns its metrics.
TrainFunction = Callable[[Any, RunDirectory], dict[str, Any]]

SAMPLE_BATCH_COUNT = 32


@dataclass(frozen=True)
class Step:
    """One optimiser step. These fields determine its batch and its random numbers, so a run can resume."""

    seed: int
    index: int
    sample_count: int  # in one epoch
    batch_size: int  # over all ranks
    progress: float = 0.0  # the completed fraction of the run

    def get_sample_indices(self) -> np.ndarray:
        """Return the (batch_size,) indices of the global batch. Each epoch has a new permutation."""
        epoch, batch_index = divmod(self.index, self.sample_count // self.batch_size)
        start = batch_index * self.batch_size
        return _shuffle_indices(self.seed, epoch, self.sample_count)[start : start + self.batch_size]

    def create_rng(self) -> np.random.Generator:
        """Return a generator for this step, which is the same on every rank."""
        return np.random.default_rng([self.seed, 1, self.index])


@lru_cache(maxsize=1)
def _shuffle_indices(seed: int, epoch: int, sample_count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(sample_count)


@dataclass(frozen=True)
class LaunchContext:
    """The arguments of one `jettag.train` call that a config cannot hold."""

    network: Any = None  # a custom network class, or the files that define such classes
    loss: Callable | None = None  # a custom loss function
    callback: Callable | None = None  # the class of an experiment tracker's callback
    # The saved runs whose pretrained models the launch keeps: the one that it resumes, and those of its grid.
    related_runs: Sequence[ExistingRun] = ()
    cache: dict[Any, Any] = field(default_factory=dict)  # for files that several hooks of a task read

    def with_existing_run(self, run: ExistingRun | None) -> Self:
        """Return a copy that has `run` first in `related_runs`. It shares `cache`."""
        return replace(self, related_runs=[run, *self.related_runs]) if run else self

    def import_network_sources(self) -> tuple[Callable, ...]:
        """Return the classes and the imported files of `network`. Each file is imported once."""
        if "network" not in self.cache:
            self.cache["network"] = import_sources(self.network)
        return self.cache["network"]

    def has_custom_network(self) -> bool:
        """Whether `network` has a class, or a file that defines more than a loss."""
        return any(getattr(source, "network_code", True) for source in self.import_network_sources())


class TrainingModule(ABC):
    """A model and its loss. Autotuning pickles this object to time its steps in a subprocess."""

    model: nn.Module
    ranks: DistributedContext
    # True if padded batches have few distinct shapes, and `compute_loss` never synchronises with the GPU.
    supports_cuda_graphs: bool = False
    # The keys among `pairs`, `precision` and `compile` that `set_compute_config` uses.
    compute_options: Collection[str] = ()

    @abstractmethod
    def compute_loss(self, batch: Batch) -> Tensor:
        """Return this rank's term of the loss. The terms of all ranks sum to the loss of the global batch."""

    def set_compute_config(self, compute: ComputeConfig) -> None:  # noqa: B027
        """Switch the model to the backend that `compute` describes."""

    def pad_batch(self, batch: Batch) -> Batch:
        """Pad `batch` on the CPU to one of a few shapes, without changing its loss."""
        return batch


class Task(TrainingModule):
    """A training module with its data and metrics. Every method runs on every rank.

    `__init__` loads the data and builds `model`, with torch already seeded. The trainer moves the model and
    each batch to `ranks.device`. It calls `validate` and `build_report` in evaluation mode without gradients.
    """

    schema: ClassVar[type[RunConfig]]
    sample_count: int  # in one epoch
    maximised_suffixes: tuple[str, ...] = ("accuracy", "auc")  # of the metrics for which higher is better

    @abstractmethod
    def __init__(self, config: Any, ranks: DistributedContext) -> None: ...

    @classmethod
    def complete_config(
        cls, tree: ConfigTree, existing_run: ExistingRun | None, context: LaunchContext
    ) -> ConfigTree:
        """Fill in `tree` before it is validated against `schema`. `existing_run` is None for a new run."""
        if names := [name for name in ("network", "loss") if getattr(context, name) is not None]:
            raise JettagError(f"The task `{tree['task']}` takes no {' or '.join(names)} argument.")
        return tree

    @classmethod
    def check_config(cls, config: Any, context: LaunchContext) -> None:
        """Reject a config that cannot run, for example for a missing file, without loading the data."""

    @classmethod
    def train_runs(
        cls, config: Any, run_directory: RunDirectory, train_single: TrainFunction, context: LaunchContext
    ) -> dict[str, Any]:
        """Call `train_single` for each run that `config` describes, and return the overall metrics."""
        return train_single(config, run_directory)

    @classmethod
    def from_config(
        cls, config: Any, ranks: DistributedContext, existing_run: ExistingRun | None, context: LaunchContext
    ) -> Self:
        """Construct the task. A subclass overrides this if it needs `existing_run` or `context`."""
        return cls(config, ranks)

    def get_training_module(self) -> TrainingModule:
        """Return the model and loss. A task with a large data set returns an object without the data."""
        return self

    @abstractmethod
    def build_batch(self, step: Step) -> Batch:
        """Return this rank's part of the global batch, on the CPU. All randomness must come from `step`.

        When training on a GPU, several threads call this concurrently, a few steps in advance.
        """

    def open_gpu_batches(self) -> Callable[[Step], Batch]:
        """Return the function that replaces `build_batch` in training on a GPU. This is called once.

        Its batches may be incomplete, if `compute_loss` completes them on the GPU with the same result.
        """
        return self.build_batch

    def build_largest_batch(self, step: Step) -> Batch:
        """Return a batch like that of `step`, which includes the largest sample of the data."""
        return self.build_batch(step)

    def iter_sample_batches(self, config: RunConfig, ranks: DistributedContext) -> Iterator[Batch]:
        """Yield the first batches of the run, on `ranks.device`."""
        for index in range(SAMPLE_BATCH_COUNT):
            step = Step(config.train.seed, index, self.sample_count, config.train.batch_size)
            yield {name: tensor.to(ranks.device) for name, tensor in self.build_batch(step).items()}

    def after_step(self, progress: float) -> int:
        """Make the changes that are due at `progress`, such as pruning, and return the stage of the run.

        Models of different stages are not compared: the best model is selected within the last stage.
        """
        return 0

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """Return the validation metrics, one of which `train.select` names."""

    @abstractmethod
    def build_report(self) -> dict[str, Any]:
        """Return the content of metrics.json. The model holds its best weights."""

    def build_header(self) -> dict[str, Any]:
        """Return the JSON values that the model file needs besides the weights and the config."""
        return {}

    def get_source_files(self) -> Mapping[str, Mapping[str, bytes]]:
        """Return the user's code to copy into the run: for each digest, the files by relative path."""
        return {}

    def compute_fingerprint(self) -> dict[str, Any]:
        """Return JSON values that identify the data. A run resumes only if they agree to rounding error."""
        return {"samples": self.sample_count}

    def compute_report_fingerprint(self) -> dict[str, Any]:
        """Return JSON values that identify the test data. If they change, a finished run is tested again."""
        return {}
