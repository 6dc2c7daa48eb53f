"""Invariant bilinear forms on features. A layer that needs a form also accepts an algebra, and uses its B̃."""

import torch
from torch import Tensor, nn

from jettag.lie.algebra import LieAlgebra, require_algebra
from jettag.lie.bilinear import Bilinear, Constant


class Form(nn.Module):
    """The real part of B̃(X, Y) = 2n·tr(XY) − tr X·tr Y on `algebra` (Eq. 2), for each channel.

    `form(x, y)` maps two feature tensors (..., dim, channels) to (..., channels).
    """

    def __init__(self, algebra: LieAlgebra) -> None:
        super().__init__()
        self.algebra = require_algebra(algebra)
        grams = self.build_grams()
        self._grams = Constant(grams)
        self._contract = Bilinear(grams)

    def build_grams(self) -> Tensor:
        """Return the Gram matrix of each term of the form, (terms, dim, dim)."""
        return self.algebra.gram[None]

    def combine_terms(self, terms: Tensor) -> Tensor:
        """Reduce `terms` (..., terms, channels) to the value of the form, (..., channels)."""
        return terms.squeeze(-2)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        self.algebra.check_features(x)
        return self.combine_terms(self._contract(x, y))

    def compute_pairwise(self, x: Tensor) -> Tensor:
        """Compute the form between all pairs of channels of `x`, (..., channels, channels)."""
        self.algebra.check_features(x)
        return x.mT @ (self.combine_terms(self._grams.cast_like(x).transpose(0, 1)) @ x)

    def extra_repr(self) -> str:
        return self.algebra.name


class KillingForm(Form):
    """The Killing form tr(ad X · ad Y) of `algebra`, as in Lie Neurons. It is called like `Form`.

    It is zero on the centre, so on gl(n) it does not depend on the trace.
    """

    def build_grams(self) -> Tensor:
        return self.algebra.killing_gram[None]


class ImaginaryForm(Form):
    """The imaginary part of B̃ on `algebra`: a second invariant form on complex sl(n) and gl(n)."""

    def build_grams(self) -> Tensor:
        basis = self.algebra.basis.to(torch.complex128)
        return self.algebra.form(basis[:, None], basis).imag[None]


class LearnableForm(Form):
    """w₁·B̃ on the semisimple ideal of `algebra` plus w₂·B̃ on its centre, with learned weights.

    Both weights start at 1 and are bounded by e⁻⁵ and e⁵, so the form cannot become degenerate.
    """

    LOG_RANGE = 5.0

    def __init__(self, algebra: LieAlgebra) -> None:
        super().__init__(algebra)
        self.log_weights = nn.Parameter(torch.zeros(2))

    @property
    def weights(self) -> Tensor:
        """The weights of the semisimple ideal and of the centre, (2,)."""
        return torch.exp(self.LOG_RANGE * torch.tanh(self.log_weights / self.LOG_RANGE))

    def build_grams(self) -> Tensor:
        return torch.stack([self.algebra.gram - self.algebra.centre_gram, self.algebra.centre_gram])

    def combine_terms(self, terms: Tensor) -> Tensor:
        return (self.weights[:, None] * terms).sum(-2)


def to_form(source: LieAlgebra | Form) -> Form:
    return source if isinstance(source, Form) else Form(source)
