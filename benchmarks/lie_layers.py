"""Time the layers of jettag.lie against their reference implementation: python benchmarks/lie_layers.py."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from jettag import lie
from jettag.evaluation.table import Table
from jettag.lie.reference import apply_reference

CASES = [  # algebra, samples, channels
    (lie.sp(4), 100, 256),
    (lie.sl(3), 100, 256),
    (lie.gl(3), 2000, 32),
    (lie.so(1, 3), 500, 64),
    (lie.gl(6), 100, 64),
]


def build_layers_and_inputs(
    g: lie.LieAlgebra, sample_count: int, channels: int
) -> dict[str, tuple[nn.Module, Tensor]]:
    x = g.sample(sample_count, channels).mT.float().contiguous().requires_grad_()
    network = lie.Stack(
        lie.Linear(2, channels),
        lie.ReLU(g, channels),
        lie.Linear(channels, channels),
        lie.Bracket(g, channels),
        lie.Invariant(g),
    )
    return {
        "Linear": (lie.Linear(channels, channels), x),
        "ReLU": (lie.ReLU(g, channels), x),
        "LeakyReLU": (lie.LeakyReLU(g, channels), x),
        "Gate": (lie.Gate(g, channels), x),
        "Bracket": (lie.Bracket(g, channels), x),
        "MaxKillingPool": (
            lie.MaxKillingPool(g, channels),
            x.detach().unflatten(0, (-1, 10)).requires_grad_(),
        ),
        "Invariant": (lie.Invariant(g), x),
        "Product": (lie.Product(g, channels, channels), x),
        "the paper's network": (network, g.sample(sample_count, 2).mT.float()),
    }


def time_passes(function: Callable[[Tensor], Tensor], layer: nn.Module, x: Tensor) -> tuple[float, float]:
    """Time one forward and one backward pass, in seconds."""
    leaves = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    start = read_clock(x)
    y = function(x)
    forward = read_clock(x) - start
    upstream = torch.ones_like(y)
    start = read_clock(x)
    torch.autograd.grad(y, leaves, upstream)
    return forward, read_clock(x) - start


def read_clock(x: Tensor) -> float:
    """Return CPU time on a single CPU thread, where it is least affected by other load, or else wall time."""
    if x.is_cuda:
        torch.cuda.synchronize()
    return time.process_time() if x.is_cpu and torch.get_num_threads() == 1 else time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    rows: dict[str, list[str]] = {}
    for case in CASES:
        for name, (layer, x) in build_layers_and_inputs(*case).items():
            layer, x = layer.to(options.device), x.to(options.device)
            implementations = (partial(apply_reference, layer, case[0]), layer)
            timings = [
                [time_passes(function, layer, x) for function in implementations]
                for _ in range(options.repeats + 2)
            ][2:]
            forward, backward, both = (
                statistics.median(
                    sum(reference[passes]) / sum(optimised[passes]) for reference, optimised in timings
                )
                for passes in (slice(1), slice(1, 2), slice(2))
            )
            rows.setdefault(name, []).append(f"{both:.1f} ({forward:.1f}, {backward:.1f})")
    print(f"Speedup over the reference: both passes (forward, backward). Threads: {torch.get_num_threads()}.")
    header = ["layer", *(f"{g.name} {sample_count}×{channels}" for g, sample_count, channels in CASES)]
    print(Table(header, [[name, *cells] for name, cells in rows.items()]))


if __name__ == "__main__":
    main()
