"""Time taggers on a GPU, side by side. The peers need the extra `peers`.

    python benchmarks/gpu.py top-reln-plus top-reln edge-list part part-narrow particlenet slim [--jets FILE]
    python benchmarks/gpu.py --scoring general-tracks MODEL:precision=bfloat16 --jets 'jets/*.root'

jettag's models are timed end to end: a step builds its batch on the host, and scoring is `score()` in
float32. The baselines' batches are already on the GPU. The peers run in bfloat16, compiled and as CUDA
graphs. A name may end in backend settings, as in top-reln:compile=false,precision=float32.

`--scoring` takes trained models, and times `score()` from memory and `predict` from the files to a directory.
The latter includes the start of its reader processes, so give it a few million jets.
"""

import argparse
import itertools
import tempfile
import time
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from edge_list import EdgeList
from interleave import run_interleaved
from peers import ENERGY_LAST, SlimNetwork, build_weaver_transformer

import jettag
from jettag.autotune.search import FAST_BACKEND
from jettag.data.graphs import to_graphs
from jettag.reading.reader import iter_passing_jets
from jettag.runtime.devices import select_device
from jettag.runtime.distributed import DistributedContext
from jettag.tagging.task import TaggingTask
from jettag.training.launch import load_config
from jettag.training.task import Step
from jettag.training.train_step import TrainStep

SCORED_JET_COUNT = 200_000
PRELOADED_BATCH_COUNT = 8
WARM_UP_STEPS = 30
PEER_FEATURE_COUNT = 7


class JettagCandidate:
    def __init__(self, name, path, batch_size):
        name, _, settings = name.partition(":")
        compute = FAST_BACKEND | dict(item.split("=") for item in settings.split(",") if item)
        config = load_config(name, {"data.train": path, "train.batch_size": batch_size, "compute": compute})
        task = self.task = TaggingTask(config, DistributedContext(select_device("cuda")))
        if "compile" not in task.compute_options and "compile=" not in settings:  # keeps the fused encoder
            config = config.model_copy(
                update={"compute": config.compute.model_copy(update={"compile": False})}
            )
            task.set_compute_config(config.compute)
        task.model.cuda()
        self.train_step = TrainStep(task, config, task.ranks)
        self.batch_size = batch_size
        self.step_indices = itertools.count()
        self.tagger = jettag.load(name, pairs=config.compute.pairs)
        jets = jettag.read_jets(path)
        self.jets = jets.take(np.arange(SCORED_JET_COUNT) % len(jets))

    def run_training(self):
        self.train_step.run(Step(0, next(self.step_indices), self.task.sample_count, self.batch_size), 1e-4)
        return self.batch_size

    def run_scoring(self):
        return len(self.tagger.score(self.jets))


class ScoringCandidate:
    def __init__(self, name, path):
        name, _, settings = name.partition(":")
        compute = {"pairs": "fused"} | dict(item.split("=") for item in settings.split(",") if item)
        self.tagger = jettag.load(name, device="cuda", allow_out_of_domain=True, **compute)
        self.path = path
        jets = next(iter_passing_jets(self.tagger.open(path)))
        self.jets = jets.take(np.arange(SCORED_JET_COUNT) % len(jets))
        self.run_memory()

    def run_memory(self):
        return len(self.tagger.score(self.jets))

    def run_files(self):
        with tempfile.TemporaryDirectory() as directory:
            return jettag.predict(self.tagger, self.path, out=f"{directory}/").cutflow.jets


class BaselineCandidate:
    def __init__(self, name, path, batch_size):
        self.batch_size = batch_size
        self.is_peer = name != "edge-list"
        jets = jettag.read_jets(path)
        batch_count = min(PRELOADED_BATCH_COUNT, len(jets) // batch_size)
        chunks = [jets[index * batch_size : (index + 1) * batch_size] for index in range(batch_count)]
        if self.is_peer:
            slot_count = max(chunk.counts.max() for chunk in chunks)
            self.network, to_arguments = build_peer(name)
            self.call = torch.compile(self.network, mode="reduce-overhead")
            arguments = [to_arguments(*pad_jets(chunk, slot_count)) for chunk in chunks]
            batches = [[tensor.contiguous() for tensor in tensors] for tensors in arguments]
        else:
            self.network = self.call = EdgeList()
            batches = [[to_graphs(chunk, edges=True).cuda()] for chunk in chunks]
        labels = [torch.from_numpy(chunk.labels).long().cuda() for chunk in chunks]
        self.batches = itertools.cycle(zip(batches, labels, strict=True))
        self.optimiser = torch.optim.AdamW(self.network.cuda().parameters(), 1e-4, fused=True)

    def compute_loss(self, training):
        inputs, labels = next(self.batches)
        if training != self.network.training:
            self.network.train(training)
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast("cuda", torch.bfloat16, enabled=self.is_peer):
            return F.cross_entropy(self.call(*inputs), labels)

    def run_training(self):
        self.optimiser.zero_grad()
        self.compute_loss(True).backward()
        self.optimiser.step()
        return self.batch_size

    @torch.no_grad()
    def run_scoring(self):
        self.compute_loss(False)
        return self.batch_size


def pad_jets(jets, slot_count):
    """Return the momenta, random features and the mask, each as (jets, slot_count, ...)."""
    mask = torch.arange(slot_count) < torch.from_numpy(jets.counts)[:, None]
    p4 = torch.zeros(*mask.shape, 4).index_put((mask,), torch.from_numpy(jets.p4).float())
    return p4.cuda(), torch.randn(*mask.shape, PEER_FEATURE_COUNT).cuda(), mask.cuda()


def build_peer(name):
    """Return the network `name`, and a function from the result of `pad_jets` to its arguments."""
    from weaver.nn.model.ParticleNet import ParticleNet
    from weaver.nn.model.ParticleTransformer import ParticleTransformer

    options = {"trim": False, "compile_model": True}
    if name == "slim":
        network = SlimNetwork(PEER_FEATURE_COUNT, 2)
        network.forward = network.forward_padded
        return network, lambda *inputs: inputs
    if name == "particlenet":
        blocks = [(16, (width,) * 3) for width in (64, 128, 256)]
        network = ParticleNet(PEER_FEATURE_COUNT, 2, blocks, [(256, 0.1)], use_fusion=False, **options)
        return network, lambda p4, x, mask: (x[..., :2].mT, x.mT, mask[:, None])
    build_network = {"part": ParticleTransformer, "part-narrow": build_weaver_transformer}[name]
    network = build_network(PEER_FEATURE_COUNT, 2, **options)
    return network, lambda p4, x, mask: (x.mT, p4[..., ENERGY_LAST].mT, mask[:, None])


@cache
def get_warm_candidate(name, path, batch_size, scoring):
    if scoring:
        return ScoringCandidate(name, path)
    model = (JettagCandidate if name.startswith("top-") else BaselineCandidate)(name, path, batch_size)
    for _ in range(WARM_UP_STEPS):
        model.run_training()
    for _ in range(3):
        model.run_scoring()
    return model


def prepare_candidate(options, name):
    get_warm_candidate(name, options.jets, options.batch_size, options.scoring)


def measure_throughput(options, name, job):
    run_job = getattr(
        get_warm_candidate(name, options.jets, options.batch_size, options.scoring), f"run_{job}"
    )
    jet_count = 0
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < options.seconds:
        jet_count += run_job()
    torch.cuda.synchronize()
    return jet_count / (time.perf_counter() - start_time), torch.cuda.max_memory_reserved() / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", help="the first is compared with each of the others")
    parser.add_argument("--jets", default="demo:train")
    parser.add_argument("--scoring", action="store_true", help="time trained models, from memory and files")
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.3, help="minimum duration of a measurement")
    options = parser.parse_args()
    jobs = ("memory", "files") if options.scoring else ("training", "scoring")
    run_interleaved(
        options.models,
        jobs,
        partial(prepare_candidate, options),
        partial(measure_throughput, options),
        options.repeats,
    )


if __name__ == "__main__":
    main()
