"""Adjoint-equivariant layers on features (..., dim, channels).

A layer that has `forward_span` also accepts features factorised as a `Span`, which `Stack` uses for speed.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeGuard

import torch
from torch import Tensor, nn

from jettag.errors import JettagError
from jettag.lie.algebra import TOLERANCE, LieAlgebra, check_shape, require_algebra, trace
from jettag.lie.bilinear import Bilinear, Constant, is_tracing
from jettag.lie.forms import Form, ImaginaryForm, to_form
from jettag.lie.span import Span, build_wedge


class Linear(nn.Linear):
    """x·W (Eq. 26), from (..., dim, `in_channels`) to (..., dim, `out_channels`).

    It has no bias, which would break equivariance.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        check_shape("Linear", x, "dim", self.in_features)
        if is_tracing() or not self._should_use_onednn(x):
            return super().forward(x)
        pixels = x.reshape(-1, x.shape[-2], 1, x.shape[-1]).permute(0, 3, 1, 2)
        output = nn.functional.conv2d(pixels, self.weight[..., None, None])
        return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], self.out_features)

    def _should_use_onednn(self, x: Tensor) -> bool:
        """Whether a 1×1 convolution in oneDNN is faster than matmul, as it is up to twofold on large `x`."""
        is_large = x.ndim > 2 and x.shape[:-1].numel() >= 512 and x.numel() * self.out_features >= 10**7
        return is_large and x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()

    def forward_span(self, span: Span) -> Span:
        return Span(span.elements, self(span.coefficients))


class ReLU(nn.Module):
    """x + (1 − `leak`)·max(0, B(x, d))·d with d = x·U (Eq. 28), on features (..., dim, `channels`).

    `form` is B: a `Form`, or an algebra for its B̃. The output is cubic in x, so use `Gate` in deep stacks.
    """

    def __init__(self, form: LieAlgebra | Form, channels: int, leak: float = 0.0) -> None:
        super().__init__()
        self.form = to_form(form)
        self.direction = Linear(channels, channels)
        self.leak = leak

    def compute_gate(self, overlap: Tensor) -> Tensor:
        """Compute the coefficient of d from `overlap` = B(x, d)."""
        return overlap.relu()

    def forward(self, x: Tensor) -> Tensor:
        d = self.direction(x)
        return self._update(x, d, self.form(x, d))

    def forward_span(self, span: Span) -> Span:
        d = self.direction(span.coefficients)
        return Span(span.elements, self._update(span.coefficients, d, span.compute_form(self.form, d)))

    def _update(self, x: Tensor, d: Tensor, overlap: Tensor) -> Tensor:
        gate = self.compute_gate(overlap)[..., None, :]
        return torch.addcmul(x, (1 - self.leak) * gate if self.leak else gate, d)


class LeakyReLU(ReLU):
    """`leak`·x + (1 − `leak`)·ReLU(x), on features (..., dim, `channels`). See `ReLU` for `form`."""

    def __init__(self, form: LieAlgebra | Form, channels: int, leak: float = 0.2) -> None:
        super().__init__(form, channels, leak)


class Gate(ReLU):
    """x + (1 − `leak`)·s/(1 + s)·d with d = x·U and s = max(0, B(x, d)), on features (..., dim, `channels`).

    It approximates `ReLU` for small s, but the coefficient of d is below 1. See `ReLU` for `form`.
    """

    def compute_gate(self, overlap: Tensor) -> Tensor:
        return 1 - 1 / (1 + overlap.relu())


class Bracket(nn.Module):
    """x + [x·Wa, x·Wb] (Eq. 5), on features (..., dim, `channels`) of `algebra`."""

    def __init__(self, algebra: LieAlgebra, channels: int) -> None:
        super().__init__()
        self.algebra = require_algebra(algebra)
        self.left, self.right = Linear(channels, channels), Linear(channels, channels)
        ranks = range(1, algebra.dim)
        self._wedges = {rank: build_wedge(rank) for rank in ranks if rank * (rank + 1) // 2 <= algebra.dim}

    def forward(self, x: Tensor) -> Tensor:
        return x + self.algebra.feature_bracket(self.left(x), self.right(x))

    def forward_span(self, span: Span) -> Span | Tensor:
        if span.rank not in self._wedges:  # the new rank would exceed the algebra's dimension
            return self(span.to_features())
        wedge_product = self._wedges[span.rank](self.left(span.coefficients), self.right(span.coefficients))
        return span.add_bracket(self.algebra, wedge_product)


class Invariant(nn.Module):
    """B(x, x), from features (..., dim, channels) to invariants (..., channels).

    `form` is B: a `Form`, or an algebra for its B̃. If it is an algebra on which B̃ takes complex values, the
    output is (..., 2·channels): the real parts, then the imaginary parts.
    """

    def __init__(self, form: LieAlgebra | Form) -> None:
        super().__init__()
        self.form = to_form(form)
        self.imaginary = None
        if isinstance(form, LieAlgebra) and form.complex:
            imaginary = ImaginaryForm(form)
            if imaginary.build_grams().norm() > TOLERANCE * form.gram.norm():
                self.imaginary = imaginary

    def forward(self, x: Tensor) -> Tensor:
        return self._evaluate_forms(lambda form: form(x, x))

    def forward_span(self, span: Span) -> Tensor:
        return self._evaluate_forms(lambda form: span.compute_form(form, span.coefficients))

    def _evaluate_forms(self, evaluate: Callable[[Form], Tensor]) -> Tensor:
        real = evaluate(self.form)
        return real if self.imaginary is None else torch.cat([real, evaluate(self.imaginary)], -1)


class MaxKillingPool(nn.Module):
    """Select, for each of the `channels`, the member of a set with the largest B(x, x·U).

    See `ReLU` for `form`. Ties go to the first member, and an empty set gives zeros. U only enters an argmax,
    so it is not trained.
    """

    def __init__(self, form: LieAlgebra | Form, channels: int) -> None:
        super().__init__()
        self.form = to_form(form)
        self.direction = Linear(channels, channels).requires_grad_(False)

    @torch.no_grad()
    def compute_scores(self, x: Tensor) -> Tensor:
        """Compute B(x, x·U), (..., channels), for features `x` (..., dim, channels)."""
        return self.form(x, self.direction(x))

    def forward(self, x: Tensor, batch: Tensor | None = None, size: int | None = None) -> Tensor:
        """Pool `x` (..., members, dim, channels) to (..., dim, channels).

        With `batch` (nodes,), PyG's graph index of each node, pool (nodes, dim, channels) to
        (`size`, dim, channels). By default, `size` is the largest graph index plus 1.
        """
        if x.ndim < 3 or (batch is not None and batch.shape != x.shape[:-2]):
            raise JettagError(
                f"Cannot pool `x` of shape {tuple(x.shape)}. Expected (..., members, dim, channels), "
                "or (nodes, dim, channels) with one `batch` entry for each node."
            )
        if x.shape[-3] == 0:
            return x.sum(-3) if batch is None else x.new_zeros(size or 0, *x.shape[1:])
        scores = self.compute_scores(x)
        if batch is None:
            return gather_members(x, scores.max(-2, keepdim=True).indices).squeeze(-3)
        shape = (int(batch.max()) + 1 if size is None else size, x.shape[-1])
        graph_indices = batch[:, None].expand_as(scores)
        max_scores = scores.new_full(shape, -torch.inf).scatter_reduce(0, graph_indices, scores, "amax")
        sentinel = len(x)  # larger than every node index
        node_indices = torch.arange(sentinel, device=x.device)[:, None]
        candidates = torch.where((scores == max_scores[batch]) | scores.isnan(), node_indices, sentinel)
        argmax = candidates.new_full(shape, sentinel).scatter_reduce(0, graph_indices, candidates, "amin")
        return gather_members(x, argmax.clamp_max(sentinel - 1)).masked_fill(argmax[:, None] == sentinel, 0)


def gather_members(x: Tensor, indices: Tensor) -> Tensor:
    """Index `x` (..., members, dim, channels) by `indices` (..., k, channels), to (..., k, dim, channels)."""
    return x.gather(-3, indices[..., None, :].expand(*indices.shape[:-1], *x.shape[-2:]))


class Product(nn.Module):
    """The matrix product (X·Wa + a·I)(X·Wb + b·I) for each output channel, equivariant under any conjugation.

    It maps features (..., dim, `in_channels`) of `algebra` to features (..., ambient dim, `out_channels`) of
    `algebra.ambient`. a and b are learned, and complex if X is. Followed by `Trace`, it can express tr X³ and
    det X, which forms and brackets cannot.
    """

    def __init__(self, algebra: LieAlgebra, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.algebra = require_algebra(algebra)
        self.left, self.right = Linear(in_channels, out_channels), Linear(in_channels, out_channels)
        shifts = torch.empty(4 if algebra.complex else 2, out_channels)
        self.shifts = nn.Parameter(shifts.uniform_(-1, 1) / in_channels**0.5)
        self._multiply = _build_matrix_product(algebra)

    def forward(self, x: Tensor) -> Tensor:
        self.algebra.check_features(x)
        a, b = (shift.expand(*x.shape[:-2], -1, -1) for shift in self.shifts.chunk(2))
        return self._multiply(torch.cat([self.left(x), a], -2), torch.cat([self.right(x), b], -2))


@lru_cache(maxsize=8)
def _build_matrix_product(algebra: LieAlgebra) -> Bilinear:
    """Build the matrix product, from coordinates of `algebra` extended by the identity to those of gl(n)."""
    identity = torch.eye(algebra.n, dtype=torch.float64)[None]
    factors = torch.cat([algebra.basis, identity, *[1j * identity] * algebra.complex])
    return Bilinear(algebra.flatten_entries(factors[:, None] @ factors).permute(2, 0, 1).contiguous())


class Trace(nn.Module):
    """tr X, from features (..., dim, channels) of `algebra` to invariants (..., channels).

    For complex matrices the output is (..., 2·channels): the real parts, then the imaginary parts.
    """

    def __init__(self, algebra: LieAlgebra) -> None:
        super().__init__()
        self.algebra = require_algebra(algebra)
        traces = trace(algebra.basis)
        self._traces = Constant(torch.stack([traces.real, traces.imag]) if algebra.complex else traces[None])

    def forward(self, x: Tensor) -> Tensor:
        self.algebra.check_features(x)
        return (self._traces.cast_like(x)[..., None] * x[..., None, :, :]).sum(-2).flatten(-2)


class Stack(nn.Sequential):
    """An `nn.Sequential` of layers that is faster if the input has fewer channels than `dim`.

    Linear layers and gates keep every channel in the span of the inputs, and a bracket only adds the inputs'
    brackets to it. While the rank of that span is small, the layers compute on coefficients in the span.
    """

    def forward(self, x: Tensor, batch: Tensor | None = None, size: int | None = None) -> Tensor:
        """Apply the layers to `x` (..., dim, channels). `batch` and `size` go to the first pooling layer."""
        check_shape("Stack", x, "dim", "channels")
        if batch is not None and not any(isinstance(layer, MaxKillingPool) for layer in self):
            raise JettagError("`batch` was passed to a Stack that contains no MaxKillingPool.")
        dim, channels = x.shape[-2:]
        state: Span | Tensor = x
        if channels < dim:
            state = Span(x, torch.eye(channels, dtype=x.dtype, device=x.device))
        for layer in self:
            if isinstance(layer, MaxKillingPool):
                state = layer(_to_features(state), batch, size)
                batch = size = None
            elif isinstance(state, Span) and _supports_span(layer):
                state = layer.forward_span(state)
            else:
                state = layer(_to_features(state))
        return _to_features(state)


def _supports_span(layer: nn.Module) -> TypeGuard[Linear | ReLU | Bracket | Invariant]:
    """Exclude subclasses, which may override `forward`, and layers with hooks, which expect features."""
    if type(layer) not in (Linear, ReLU, LeakyReLU, Gate, Bracket, Invariant):
        return False
    return not any(module._forward_hooks or module._forward_pre_hooks for module in layer.modules())


def _to_features(state: Span | Tensor) -> Tensor:
    return state.to_features() if isinstance(state, Span) else state
