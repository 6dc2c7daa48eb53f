"""Criteria for pruning monomials. Statistics are summed over the ranks, so all ranks select the same ones."""

from collections.abc import Iterable

import torch
from torch import Tensor

from jettag.runtime.distributed import all_reduce_sum

RIDGE = 1e-3  # L2 regularisation for each sample


def score_by_magnitude(weight: Tensor) -> Tensor:
    """Compute the mean |w| of each monomial in the next layer's `weight` (outputs, monomials, channels)."""
    return weight.abs().mean((0, 2))  # Eq. 4.3


def score_by_connectivity(weight: Tensor, gradient: Tensor) -> Tensor:
    """Compute |Σ w·∂L/∂w| for each monomial: the loss's derivative with respect to its mask (Eq. 4.4).

    `weight` and `gradient` belong to the next layer, and have shape (outputs, monomials, channels).
    """
    return all_reduce_sum((weight * gradient).sum((0, 2))).abs()


def select_by_least_squares(
    batches: Iterable[tuple[Tensor, Tensor]], class_count: int, count: int
) -> list[int]:
    """Greedily select the `count` monomials that minimise a linear classifier's squared error (§3.3.2).

    Each of `batches` holds standardised features (samples, monomials, channels) and labels (samples,).
    """
    features, labels = map(torch.cat, zip(*batches, strict=True))
    one_hot = labels[:, None] == torch.arange(class_count).to(labels)
    rows = torch.cat([features.flatten(1), one_hot], 1).double()
    moments = all_reduce_sum(rows.T @ rows).cpu()
    feature_columns = torch.arange(len(moments) - class_count).view(features.shape[1:])
    ridge = RIDGE * moments[-class_count:, -class_count:].trace()

    def compute_explained_variance(monomials: list[int]) -> float:
        columns = feature_columns[monomials].flatten()
        gram = moments[columns][:, columns] + ridge * torch.eye(len(columns))
        cross_moments = moments[columns, -class_count:]
        return float((cross_moments * torch.linalg.solve(gram, cross_moments)).sum())

    selected: list[int] = []
    for _ in range(count):
        candidates = (index for index in range(len(feature_columns)) if index not in selected)
        selected.append(max(candidates, key=lambda index: compute_explained_variance([*selected, index])))
    return selected
