"""Very small tagging runs."""

import pytest
import torch

import jettag
from jettag.errors import RunStopped
from jettag.runtime.distributed import DistributedContext
from jettag.tagging.task import TaggingTask
from jettag.training.launch import load_config
from jettag.training.task import Step
from tests.reading import samples

BATCH_SIZE = 16
TINY_OVERRIDES = samples.TINY_OVERRIDES | {"train.batch_size": BATCH_SIZE, "compute.device": "cpu"}


def build_task(overrides=None, config="top-reln", **data):
    """Return a seeded task. `data` has keys of the config's `data` section."""
    torch.manual_seed(0)
    overrides = TINY_OVERRIDES | (overrides or {}) | {f"data.{key}": value for key, value in data.items()}
    return TaggingTask(load_config(config, overrides), DistributedContext())


def get_first_step(task):
    return Step(0, 0, task.sample_count, BATCH_SIZE)


def train_until_step(stop_index, config, overrides, run_directory, **train_options):
    """Leave in `run_directory` a run that was stopped after `stop_index` steps."""
    build_batch = TaggingTask.build_batch

    def build_batch_or_stop(self, step):
        if step.index == stop_index:
            raise RunStopped("stopped")
        return build_batch(self, step)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunStopped):
        patch.setattr(TaggingTask, "build_batch", build_batch_or_stop)
        jettag.train(
            config, overrides | {"compute.checkpoint_seconds": 0}, out=run_directory, **train_options
        )
