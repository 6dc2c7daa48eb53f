"""Compare the CPU throughput of taggers, with interleaved measurements in separate processes.

    python benchmarks/cpu.py top-reln edge-list --jets FILE [--threads 2] [--avx2]
    python benchmarks/cpu.py top-reln-plus top-reln-plus@OTHER_CHECKOUT top-reln-plus-tiny --jets FILE

`edge-list` is the baseline. Use trained weights for top-reln, since its kernel skips zero activations.
"""

import argparse
import os
import resource
import sys
import time
from functools import cache, partial

from interleave import run_interleaved

BASELINE = "edge-list"
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2,+popcnt,+lzcnt,+f16c",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
TRAINING_BATCH_SIZE = 128
BASELINE_SCORING_BATCH_SIZE = 32


class Workload:
    """A model and its jets. Imports are deferred until the checkout and the instruction set are selected."""

    def __init__(self, name, path, precision):
        model, _, checkout = name.partition("@")
        sys.path[:0] = [checkout] if checkout else []
        import torch
        from edge_list import EdgeList

        import jettag

        self.jets = jettag.read_jets(path)
        self.tagger = None if model == BASELINE else jettag.load(model, device="cpu", precision=precision)
        self.network = self.tagger.network if self.tagger else EdgeList()
        self.optimiser = torch.optim.AdamW(self.network.parameters(), 1e-6, fused=True)
        # A training step also warms the allocator, without which the baseline scores 40% slower.
        self.run_training(self.jets[:TRAINING_BATCH_SIZE])
        self.run_scoring(self.jets[:TRAINING_BATCH_SIZE])

    def iter_batches(self, jets, batch_size):
        from jettag.data.graphs import to_graphs

        for start in range(0, len(jets), batch_size):
            chunk = jets[start : start + batch_size]
            yield (
                to_graphs(chunk, self.tagger.card.preprocessing)
                if self.tagger
                else to_graphs(chunk, edges=True)
            )

    def run_training(self, jets):
        import torch.nn.functional as F

        self.network.train()
        for graphs in self.iter_batches(jets, TRAINING_BATCH_SIZE):
            self.optimiser.zero_grad()
            F.cross_entropy(self.network(graphs), graphs.y).backward()
            self.optimiser.step()

    def run_scoring(self, jets):
        import torch

        self.network.eval()
        with torch.no_grad():
            if self.tagger:
                return self.tagger.score(jets)
            return [self.network(graphs) for graphs in self.iter_batches(jets, BASELINE_SCORING_BATCH_SIZE)]


@cache
def get_workload(*arguments):
    return Workload(*arguments)


def prepare_workload(options, name):
    get_workload(name, options.jets, options.precision)


def measure_throughput(options, name, job):
    """Return the jets per second over about `options.seconds`, and the peak memory of the process in MB."""
    model = get_workload(name, options.jets, options.precision)
    jet_count = 0
    batch_size = 16 * TRAINING_BATCH_SIZE if model.tagger and job == "scoring" else TRAINING_BATCH_SIZE
    start_time = time.perf_counter()
    while (elapsed := time.perf_counter() - start_time) < options.seconds:
        jets = model.jets[jet_count % len(model.jets) :][:batch_size]
        getattr(model, f"run_{job}")(jets)
        jet_count += len(jets)
    return jet_count / elapsed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", help="the first is compared with each of the others")
    parser.add_argument("--jets", default="demo:train")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--avx2", action="store_true", help="use no instructions newer than AVX2")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--jobs", nargs="+", choices=["scoring", "training"], default=["scoring", "training"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="minimum duration of a measurement")
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": str(options.threads)} | (AVX2_ENVIRONMENT if options.avx2 else {})
    callbacks = partial(prepare_workload, options), partial(measure_throughput, options)
    run_interleaved(options.models, options.jobs, *callbacks, options.repeats)


if __name__ == "__main__":
    main()
