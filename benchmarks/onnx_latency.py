"""The time to score one jet on one core through ONNX, beside L-GATr-slim in the same run.

    python benchmarks/onnx_latency.py [MODEL | SHIPPED_CONFIG ...] [--particles 20 50 100]

Needs the extras onnx and peers. Weights do not affect latency, so configs and the peer are untrained.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from peers import SlimNetwork
from torch import Tensor, nn

import jettag
from jettag.config.loading import list_shipped_configs
from jettag.deploy.onnxgraph import ExportableTagger, onnx_inputs
from jettag.deploy.tracing import to_onnx
from jettag.evaluation.table import Table
from jettag.inference.dummy_inputs import generate_dummy_jets
from jettag.inference.model_card import ModelCard
from jettag.training.launch import load_config

PEER = "L-GATr-slim"
ROUND_COUNT = 15
CALLS_PER_ROUND = 20


class SlimTagger(SlimNetwork):
    """L-GATr-slim with the inputs and outputs of jettag's exported models."""

    def __init__(self) -> None:
        super().__init__(features=2, classes=2)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        px, py, pz, energy = inputs["pf_vectors"].unbind(1)
        features = torch.stack([(px * px + py * py + 1e-6).log(), (energy + 1e-6).log()], -1)
        logits = self.forward_padded(torch.stack([energy, px, py, pz], -1), features, inputs["pf_mask"][:, 0])
        return {"softmax": logits.softmax(1), "logits": logits}


def build_exportable_tagger(name: str) -> tuple[nn.Module, ModelCard]:
    if name in list_shipped_configs() and not Path(name).exists():
        config = load_config(name, {"data.train": "demo:train"})
        card = ModelCard(preprocessing=config.preprocessing, classes=("qcd", "top"), pt_range=(550, 650))
        return ExportableTagger(config.model.build_network(card.dimensions), card), card
    tagger = jettag.load(name, device="cpu")
    return ExportableTagger(tagger.network, tagger.card), tagger.card


def generate_inputs(card: ModelCard, *counts: int) -> dict[str, np.ndarray]:
    jets = generate_dummy_jets(card, np.array(counts), np.random.default_rng(0))
    return onnx_inputs(jets, card)


def create_session(module: nn.Module, card: ModelCard) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(to_onnx(module, generate_inputs(card, 5, 11, 7), {}), options)


def measure_latency(model: onnxruntime.InferenceSession, jet: dict[str, np.ndarray]) -> float:
    """Return the mean CPU time of one call in milliseconds, after a warm-up call."""
    model.run(None, jet)
    start = time.thread_time()
    for _ in range(CALLS_PER_ROUND):
        model.run(None, jet)
    return (time.thread_time() - start) / CALLS_PER_ROUND * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["top-reln"])
    parser.add_argument("--particles", nargs="+", type=int, default=[20, 50, 100])
    arguments = parser.parse_args()

    modules = {PEER: (SlimTagger(), build_exportable_tagger("top-reln")[1])} | {
        name: build_exportable_tagger(name) for name in arguments.models
    }
    sessions = {name: create_session(*entry) for name, entry in modules.items()}
    rows = {
        name: [name, f"{sum(parameter.numel() for parameter in module.parameters()):,}"]
        for name, (module, _) in modules.items()
    }
    for particles in arguments.particles:
        jets = {name: generate_inputs(card, particles) for name, (_, card) in modules.items()}
        # The models are interleaved, so that load on the machine affects them equally.
        rounds = [
            {name: measure_latency(sessions[name], jets[name]) for name in modules}
            for _ in range(ROUND_COUNT)
        ]
        medians = {name: statistics.median(times[name] for times in rounds) for name in modules}
        for name, median in medians.items():
            rows[name].append(f"{median:.2f} ms ({median / medians[PEER]:.2f}×)")
    print(
        f"onnxruntime {onnxruntime.__version__}, one thread, CPU time for one jet, and its ratio to the peer"
    )
    print(
        Table(
            ["model", "parameters", *(f"{count} particles" for count in arguments.particles)],
            list(rows.values()),
        )
    )


if __name__ == "__main__":
    main()
