"""The basis of sl(3) and the model loader of the algebra benchmarks."""

from pathlib import Path

from torch import nn

from jettag.experiments.task import load_experiment
from jettag.lie import LieAlgebra

# The published benchmarks draw samples and measure errors in this basis, which differs from `lie.sl(3)`'s.
SL3_BASIS = [
    [[1, 0, 0], [0, -1, 0], [0, 0, 0]],
    [[0, 1, 0], [1, 0, 0], [0, 0, 0]],
    [[0, -1, 0], [1, 0, 0], [0, 0, 0]],
    [[1, 0, 0], [0, 1, 0], [0, 0, -2]],
    [[0, 0, 1], [0, 0, 0], [0, 0, 0]],
    [[0, 0, 0], [0, 0, 1], [0, 0, 0]],
    [[0, 0, 0], [0, 0, 0], [1, 0, 0]],
    [[0, 0, 0], [0, 0, 0], [0, 1, 0]],
]
SL3 = LieAlgebra(SL3_BASIS, "sl(3)")


def load_algebra_model(source: str | Path) -> nn.Module:
    """Load the network of a regression or Platonic run from the model file or run directory `source`.

    The network is in evaluation mode, and takes features (..., dim, channels) of `network.algebra`.
    """
    return load_experiment(source, "regression", "platonic")[0]
