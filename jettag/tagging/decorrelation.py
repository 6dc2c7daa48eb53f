"""A loss term that decorrelates the background's score from its mass (DisCo, arXiv:2001.05310)."""

import math
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jettag.datasets.splits import Split
from jettag.errors import JettagError
from jettag.runtime.distributed import DistributedContext, all_reduce_sum
from jettag.training.task import Step

INITIAL_STRENGTH = 0.1
RAMP_FRACTION = 0.3  # of the run, for the ramp `progress`
DOUBLING_STEPS = 50  # for the ramp `steps`
VALIDATION_SAMPLE_SIZE = 2048  # the most jets whose correlation is computed at once, at quadratic cost
MAX_VALIDATION_SAMPLES = 8
_EPSILON = 1e-12  # makes the term zero for a batch without background, or with equal scores


def compute_strength(step: Step, final_strength: float, ramp: Literal["progress", "steps"]) -> float:
    """Return the term's weight at `step`, which grows geometrically up to `final_strength`.

    The term's gradient grows as the spread of the scores shrinks, so the full weight would keep an untrained
    network from learning.
    """
    if ramp == "steps":
        growth = 2 ** min(step.index / DOUBLING_STEPS, 64)
    elif step.progress < RAMP_FRACTION:
        growth = (final_strength * (1 / INITIAL_STRENGTH)) ** (step.progress / RAMP_FRACTION)
    else:
        return final_strength
    return min(final_strength, INITIAL_STRENGTH * growth)


def read_decorrelation_variable(split: Split, expression: str | None) -> np.ndarray:
    """Return `expression`, or else the mass, for each jet of the dataset of `split`."""
    if expression is None:
        return split.dataset.read_array("mass")
    values = split.dataset.read_column(expression)
    if values.dtype.kind not in "biuf" or not np.isfinite(values[split.rows]).all():
        raise JettagError(
            f"{split.name}: decorrelation_against={expression} is not a finite number for every jet. "
            "Exclude the other jets with data.cuts."
        )
    return values.astype(np.float32)


def compute_distance_correlation(u: Tensor, v: Tensor, weights: Tensor) -> Tensor:
    """Return the squared distance correlation of `u` and `v` (samples,): 0 if independent, 1 if linear."""
    p = weights / (weights.sum() + _EPSILON)  # the probability of each sample

    def centre_distances(values: Tensor) -> Tensor:
        distances = (values[:, None] - values).abs()
        means = distances @ p
        return distances - means - means[:, None] + means @ p

    a, b = centre_distances(u), centre_distances(v)
    covariance, u_variance, v_variance = (p @ product @ p for product in (a * b, a * a, b * b))
    return covariance * (u_variance * v_variance + _EPSILON).rsqrt()


def compute_mass_correlation(
    logits: Tensor,
    labels: Tensor,
    mass: Tensor,
    weights: Tensor,
    ranks: DistributedContext,
    batch_size: int,
    background: int = 0,
) -> Tensor:
    """Return this rank's term of the correlation of score and mass over the global batch's background jets.

    `logits` is (jets, classes), and `labels`, `mass` and `weights` are (jets,). `batch_size` counts the jets
    of all ranks, and `background` is a class index. No shape depends on the labels, as CUDA graphs require.
    """
    score = 1 - logits.double().softmax(1)[:, background]
    background_weights = weights.double().abs() * (labels == background)  # a negative one would reward it
    columns = torch.stack([score, mass.double(), background_weights])
    if ranks.world_size > 1:
        # A differentiable all-gather: each rank fills its own slots, and they are summed.
        slots_per_rank = math.ceil(batch_size / ranks.world_size)
        start = slots_per_rank * ranks.rank
        padding = start, slots_per_rank * ranks.world_size - start - columns.shape[1]
        columns = all_reduce_sum(F.pad(columns, padding))
    return (compute_distance_correlation(*columns) / ranks.world_size).to(logits.dtype)


def estimate_mass_correlation(
    logits: np.ndarray, mass: np.ndarray, weights: np.ndarray, background: int, device: torch.device
) -> float:
    """Return the mean correlation over fixed random samples of jets, which are all of class `background`."""
    indices = np.random.default_rng(0).permutation(len(logits))
    samples = np.array_split(indices, len(indices) // VALIDATION_SAMPLE_SIZE + 1)
    correlations = []
    for sample in samples[:MAX_VALIDATION_SAMPLES]:
        score = 1 - torch.from_numpy(logits[sample]).to(device).softmax(1)[:, background]
        sample_mass, sample_weights = (torch.from_numpy(array[sample]).to(score) for array in (mass, weights))
        correlations.append(compute_distance_correlation(score, sample_mass, sample_weights.abs()).item())
    return float(np.mean(correlations))
