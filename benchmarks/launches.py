"""Count the kernel launches, host synchronisations and memory traffic of a training step, on a fake GPU.

    python benchmarks/launches.py [CONFIG ...] [--batch-size N]

Each operator counts as one launch, and as the bytes of its operands and results. A fused jettag operator
may launch several kernels. gpu.py measures times on a real GPU.
"""

import argparse
import sys
from pathlib import Path

from jettag.autotune.search import REFERENCE_BACKEND, describe_backend
from jettag.runtime.cuda_graphs import CALLS_BEFORE_CAPTURE
from jettag.runtime.distributed import DistributedContext
from jettag.tagging.task import TaggingTask
from jettag.training.launch import load_config
from jettag.training.task import Step
from jettag.training.train_step import TrainStep

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.gpu.fake_cuda import GPU, fake_cuda_device

BACKEND_OVERRIDES = [{}, {"pairs": "fused"}, {"pairs": "fused", "cuda_graphs": True}]


def count_operations(config_name, batch_size, backend):
    """Return the counters of `FakeGpu` for one training step after warm-up."""
    overrides = {"data.train": "demo:val", "train.batch_size": batch_size, "compute": backend}
    config = load_config(config_name, overrides)
    with fake_cuda_device() as gpu:
        ranks = DistributedContext(GPU)
        task = TaggingTask(config, ranks)
        task.model.to(GPU)
        train_step = TrainStep(task, config, ranks)
        batch = task.build_batch(Step(0, 0, task.sample_count, batch_size))
        for _ in range(2 + CALLS_BEFORE_CAPTURE * train_step.uses_cuda_graphs):
            gpu.counts.clear()
            train_step.run_on_batch(batch, 1e-4)
    return gpu.counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("configs", nargs="*", default=["top-reln-plus", "top-reln"])
    parser.add_argument("--batch-size", type=int, default=128)
    options = parser.parse_args()
    print("| config | backend | launches | graph replays | host waits | MB |\n|---|---|---|---|---|---|")
    for name in options.configs:
        for overrides in BACKEND_OVERRIDES:
            backend = REFERENCE_BACKEND | overrides
            counts = count_operations(name, options.batch_size, backend)
            values = counts["launches"], counts["replays"], counts["waits"], round(counts["bytes"] / 1e6)
            cells = " | ".join(f"{value:,}" for value in values)
            print(f"| `{name}` | {describe_backend(backend)} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
