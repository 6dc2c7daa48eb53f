"""The config, task and model loader that all experiments build on."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from jettag.config.schema import RunConfig, validate_config
from jettag.errors import JettagError
from jettag.runtime.distributed import DistributedContext
from jettag.storage.model_file import load_weights, read_model
from jettag.training.launch import get_task_class
from jettag.training.task import Batch, Task


class ExperimentConfig(RunConfig):
    data: Any

    @abstractmethod
    def build_network(self) -> nn.Module:
        """Build the network of this config, ready for training."""

    def rebuild_network(self, header: dict[str, Any], source: str | Path) -> nn.Module:
        """Build the network that receives the weights of the model file `source`, given its `header`."""
        return self.build_network()


class ExperimentTask(Task):
    """A task with its data in memory, whose loss is the mean of a loss for each sample."""

    def __init__(self, config: ExperimentConfig, ranks: DistributedContext) -> None:
        self.config = config
        self.data = config.data
        self.ranks = ranks

    @abstractmethod
    def sum_losses(self, batch: Batch) -> Tensor:
        """Compute the sum of the losses of the samples in `batch`."""

    def compute_loss(self, batch: Batch) -> Tensor:
        return self.sum_losses(batch) / self.config.train.batch_size

    def select_local_samples(self, **global_batch: Tensor) -> Batch:
        """Select this rank's rows of each tensor in `global_batch`."""
        indices = self.ranks.get_local_indices(np.ones(self.config.train.batch_size))
        return {name: tensor[indices] for name, tensor in global_batch.items()}


def load_experiment(source: str | Path, *tasks: str) -> tuple[Any, Any, dict[str, Any]]:
    """Load the network, config and header of the model file or run directory `source`, of one of `tasks`."""
    weights, header = read_model(source)
    if (task := header.get("config", {}).get("task")) not in tasks:
        raise JettagError(f"{source}: is a model for the task `{task}`, and not for {' or '.join(tasks)}.")
    config: Any = validate_config(get_task_class(task).schema, header["config"], source)
    return load_weights(config.rebuild_network(header, source), weights, source).eval(), config, header
