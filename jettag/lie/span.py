"""Features factorised as linear combinations of a few algebra elements, which is cheaper at a low rank."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from jettag.lie.algebra import LieAlgebra
from jettag.lie.bilinear import Bilinear
from jettag.lie.forms import Form


class Span(NamedTuple):
    """The features `elements @ coefficients`, with shapes (..., dim, rank) and (..., rank, channels)."""

    elements: Tensor
    coefficients: Tensor

    @property
    def rank(self) -> int:
        return self.elements.shape[-1]

    def to_features(self) -> Tensor:
        return self.elements @ self.coefficients

    def compute_form(self, form: Form, other: Tensor) -> Tensor:
        """Compute `form` (..., channels) between these features and those with the coefficients `other`."""
        return (self.coefficients * (form.compute_pairwise(self.elements) @ other)).sum(-2)

    def add_bracket(self, algebra: LieAlgebra, wedge_product: Tensor) -> Span:
        """Add the bracket of two features in this span, given the wedge product of their coefficients."""
        first, second = torch.triu_indices(self.rank, self.rank, 1, device=self.elements.device)
        brackets = algebra.feature_bracket(self.elements[..., first], self.elements[..., second])
        coefficients = torch.cat([self.coefficients, wedge_product], -2)
        return Span(torch.cat([self.elements, brackets], -1), coefficients)


@cache
def build_wedge(rank: int) -> Bilinear:
    """Build the wedge product of vectors of length `rank`: uᵢvⱼ − uⱼvᵢ for each i < j."""
    axes = torch.eye(rank, dtype=torch.float64)
    first, second = axes[torch.triu_indices(rank, rank, 1)]
    outer = first[:, :, None] * second[:, None]
    return Bilinear(outer - outer.mT)
