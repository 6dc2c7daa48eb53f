"""Measure the CPU time that the host takes to make a training batch, with and without features.

    python benchmarks/batches.py 'JETCLASS/*.root' [--config weights/general-tracks.yaml] [--epochs N]

The time includes reading from the dataset's cache, augmentation and the input pipeline. The cases take turns,
an epoch at a time, and the table has the median and the fastest epoch, and their excess over the first case.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from jettag.runtime.distributed import DistributedContext
from jettag.tagging.task import TaggingTask
from jettag.training.launch import load_config
from jettag.training.task import Step

DEFAULT_CONFIG = Path(__file__).parents[1] / "weights/general-tracks.yaml"
# The overrides of each case. The first is the baseline.
CASES = {
    "momenta alone": {"preprocessing.features": {}, "augment.clean": 1},
    "momenta, augmentation as configured": {"preprocessing.features": {}},
    "momenta, every jet augmented": {"preprocessing.features": {}, "augment.clean": 0},
    "features": {"augment.clean": 1},
    "features, augmentation as configured": {},
    "features, every jet augmented": {"augment.clean": 0},
}


def build_task(config_path, files, batch_size, overrides):
    """Return the task of `config_path` on `files`, without its teacher and its initial weights."""
    data = {"data.train": files, "data.val": None, "train.batch_size": batch_size}
    config = load_config(config_path, data | {"start_from": None, "distil": None} | overrides)
    if config.augment.clean == 1:  # skip the random numbers too
        config = config.model_copy(update={"augment": type(config.augment)()})
    return TaggingTask(config, DistributedContext())


def time_epoch(task, epoch):
    """Return the CPU time of all threads, in µs a jet, for the batches of `epoch`."""
    batch_size = task.config.train.batch_size
    step_count = task.sample_count // batch_size
    start = time.process_time()
    for index in range(epoch * step_count, (epoch + 1) * step_count):
        task.build_batch(Step(0, index, task.sample_count, batch_size))
    return 1e6 * (time.process_time() - start) / (step_count * batch_size)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files")
    parser.add_argument("--config", default=DEFAULT_CONFIG)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=9)
    options = parser.parse_args()
    tasks = [build_task(options.config, options.files, options.batch_size, case) for case in CASES.values()]
    _warm_up, *epochs = ([time_epoch(task, epoch) for task in tasks] for epoch in range(options.epochs + 1))
    print("| batch | median, µs a jet | added | fastest, µs a jet | added |\n|---|--:|--:|--:|--:|")
    summaries = np.median(epochs, 0), np.min(epochs, 0)
    for index, name in enumerate(CASES):
        cells = (f"{times[index]:.1f} | {times[index] - times[0]:.1f}" for times in summaries)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
