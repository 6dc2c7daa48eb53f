"""Measure the CPU time of `predict` without its network, reading in one process and in worker processes.

    python benchmarks/reading_workers.py 'FILES' [--model general-tracks] [--repeats N]

This is the host's work beside a GPU: the raw columns are copied once, as into pinned memory, and every jet
gets the same outputs. With workers, the main process's time bounds the rate, however many cores there are.
"""

import argparse
import os
import tempfile
import time
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import torch

import jettag
from jettag.data.device_batching import to_raw_batch
from jettag.inference.engine import InferenceEngine
from jettag.reading.parallel import ParallelReader
from jettag.runtime.process_pool import ProcessPool

WORKER_COUNT = 2


def remove_network(tagger):
    """Return a context in which scoring only copies its inputs."""
    examples = {
        name: torch.from_numpy(values[:1]) for name, values in tagger._compute_dummy_outputs(False).items()
    }

    def submit_batches(jets, batch_indices):
        for values in to_raw_batch(jets).values():
            values.clone()
        indices = np.concatenate(batch_indices)
        return [(indices, {name: row.expand(len(indices), *row.shape[1:]) for name, row in examples.items()})]

    return patch.object(InferenceEngine, "_open_executor", lambda *_: nullcontext(submit_batches))


def time_predict(tagger, files, use_workers):
    """Return the CPU time of this process and of its workers, in µs a jet. Starting them is included."""
    start, child_start = time.process_time(), sum(os.times()[2:4])
    with tempfile.TemporaryDirectory() as directory, ProcessPool(WORKER_COUNT) as pool:
        reader = ParallelReader(pool if use_workers else None)
        with patch("jettag.inference.tagger.open_parallel_reader", lambda *_: nullcontext(reader)):
            jet_count = jettag.predict(tagger, files, out=f"{directory}/").cutflow.jets
    seconds = time.process_time() - start, sum(os.times()[2:4]) - child_start
    return [1e6 * value / jet_count for value in seconds]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files")
    parser.add_argument("--model", default="general-tracks")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    tagger = jettag.load(options.model, device="cpu", allow_out_of_domain=True)
    with remove_network(tagger):
        runs = [
            [time_predict(tagger, options.files, flag) for flag in (False, True)]
            for _ in range(options.repeats)
        ]
    print("| reading | main process, µs a jet | workers, µs a jet |\n|---|--:|--:|")
    for name, times in zip(("in one process", "in workers"), np.median(runs, 0), strict=True):
        print(f"| {name} | {times[0]:.1f} | {times[1]:.1f} |")


if __name__ == "__main__":
    main()
