"""Vectors and covariances as matrices on which their group acts by conjugation."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from jettag.errors import JettagError
from jettag.lie.algebra import gl, so

_SO3 = so(3)


def embed_vector(p: Tensor, signature: tuple[int, int] = (1, 3)) -> Tensor:
    """Embed vectors `p` (..., d) as matrices φ(p) = [[0, p], [pᵀη, 0]] of shape (..., d + 1, d + 1) (Eq. 31).

    The metric η has `signature[0]` plus signs, then `signature[1]` minus signs. For Λ in O(η), conjugating
    φ(p) by diag(Λ, 1) gives φ(Λp).
    """
    plus, minus = signature
    if min(signature) < 0 or p.shape[-1:] != (plus + minus,):
        raise JettagError(f"`p` has shape {tuple(p.shape)}, which does not match signature={signature}.")
    lowered = torch.cat([p[..., :plus], -p[..., plus:]], -1)
    return torch.cat([pad(p[..., None], (plus + minus, 0)), pad(lowered, (0, 1))[..., None, :]], -2)


def embedded_gram(signature: tuple[int, int] = (1, 3)) -> Tensor:
    """Compute the float64 matrix G (d, d) with B̃(φ(p), φ(q)) = pᵀGq. See `embed_vector` for `signature`."""
    axes = embed_vector(torch.eye(sum(signature), dtype=torch.float64), signature)
    return gl(sum(signature) + 1).form(axes[:, None], axes)


def skew(v: Tensor) -> Tensor:
    """Convert vectors `v` (..., 3) to the so(3) matrices (..., 3, 3) of w ↦ v × w (Eq. 24).

    The map is equivariant under rotations, but not under reflections.
    """
    return _SO3.hat(v)


def unskew(X: Tensor) -> Tensor:
    """Convert the antisymmetric parts of `X` (..., 3, 3) to vectors (..., 3). It inverts `skew`."""
    return _SO3.vee(X)


def log_covariance(C: Tensor) -> Tensor:
    """Compute the matrix logarithm of symmetric positive-definite `C` (..., n, n) (Eq. 41).

    `C` is float32 or float64. The gradient is finite at repeated eigenvalues.
    """
    if C.ndim < 2 or C.shape[-1] != C.shape[-2]:
        raise JettagError(f"The covariances `C` must have shape (..., n, n), not {tuple(C.shape)}.")
    if C.dtype not in (torch.float32, torch.float64):
        raise JettagError(f"The covariances `C` must be float32 or float64, not {C.dtype}.")
    symmetric = torch.linalg.matrix_norm(C - C.mT) <= 1e-3 * torch.linalg.matrix_norm(C)
    _check_covariances(symmetric & C.isfinite().flatten(-2).all(-1), "is not finite and symmetric")
    return _SymmetricLog.apply((C + C.mT) / 2)


def _check_covariances(valid: Tensor, error_message: str) -> None:
    if not valid.all():
        index = tuple((~valid).nonzero()[0].tolist())
        location = f" at index {index}" if index else ""
        raise JettagError(f"The covariance{location} {error_message}.")


class _SymmetricLog(torch.autograd.Function):
    """Differentiates log C by divided differences, since autograd of `eigh` divides by eigenvalue gaps."""

    @staticmethod
    def forward(ctx: Any, C: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(C)
        is_positive = values[..., 0] > 0
        _check_covariances(is_positive, "is not positive definite. Add a small multiple of the identity")
        ctx.save_for_backward(values, vectors)
        return (vectors * values.log()[..., None, :]) @ vectors.mT

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        values, vectors = ctx.saved_tensors
        gap = (values[..., None] - values[..., None, :]).abs()
        lower = torch.minimum(values[..., None], values[..., None, :])
        slopes = torch.where(gap > 0, torch.log1p(gap / lower) / gap, 1 / lower)
        return vectors @ (slopes * (vectors.mT @ gradient @ vectors)) @ vectors.mT
