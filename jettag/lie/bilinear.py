"""Fixed bilinear maps of features, such as a form, the bracket or the matrix product."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jettag.errors import JettagError


class Constant:
    """A float64 tensor with a cached copy for each dtype and device.

    It is not a module buffer, because `Module.float()` would round a buffer irreversibly.
    """

    def __init__(self, value: Tensor) -> None:
        self.value = value
        self._copies: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def cast_like(self, other: Tensor) -> Tensor:
        if not other.is_floating_point():
            raise JettagError(f"Expected a floating-point tensor, not {other.dtype}. Use .float().")
        if is_tracing():
            return self.value.to(other)
        key = (other.dtype, other.device)
        if key not in self._copies:
            with torch.inference_mode(False):  # autograd may use the cached copy later
                self._copies[key] = self.value.to(other, copy=True)
        return self._copies[key]


class Bilinear:
    """z[..., o, c] = Σᵢⱼ coefficients[o, i, j] · x[..., i, c] · y[..., j, c]."""

    def __init__(self, coefficients: Tensor) -> None:
        self.coefficients = coefficients
        self._dense = Constant(coefficients.flatten(0, 1))

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        if (x.shape[-2:-1], y.shape[-2:-1]) != (self.coefficients.shape[1:2], self.coefficients.shape[2:]):
            raise JettagError(
                f"Features of this algebra have shape (..., {self.coefficients.shape[2]}, channels), "
                f"not {tuple(x.shape)} and {tuple(y.shape)}."
            )
        same_layout = x.dtype == y.dtype and (x.shape[:-2], x.shape[-1]) == (y.shape[:-2], y.shape[-1])
        if same_layout and x.is_cpu and x.dtype in (torch.float32, torch.float64) and not is_tracing():
            return _SparseBilinear.apply(self, x, y)
        return self.apply_dense(x, y)

    def apply_dense(self, x: Tensor, y: Tensor) -> Tensor:
        """Compute the map with dense torch operations, on any device and with broadcasting."""
        partial = (self._dense.cast_like(y) @ y).unflatten(-2, self.coefficients.shape[:2])
        return (partial * x[..., None, :, :]).sum(-2)

    @cached_property
    def terms(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices (terms, 3) and values (terms,) of the non-zero coefficients."""
        indices = self.coefficients.nonzero().contiguous()
        return indices.numpy(), self.coefficients[self.coefficients != 0].numpy()

    @cached_property
    def transposes(self) -> tuple[Bilinear, Bilinear]:
        """The maps from (dz, y) to dx and from (dz, x) to dy."""
        return Bilinear(self.coefficients.permute(1, 0, 2)), Bilinear(self.coefficients.permute(2, 0, 1))


class _SparseBilinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bilinear: Bilinear, x: Tensor, y: Tensor) -> Tensor:
        from jettag.lie._kernel import sum_terms  # deferred because Numba is slow to import

        ctx.bilinear = bilinear
        ctx.save_for_backward(x, y)
        z = x.new_empty(*x.shape[:-2], len(bilinear.coefficients), x.shape[-1])
        sample_count = x.shape[:-2].numel()
        views = (tensor.detach().contiguous().view(sample_count, *tensor.shape[-2:]) for tensor in (x, y, z))
        sum_terms(*bilinear.terms, *(view.numpy() for view in views))
        return z

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        x, y = ctx.saved_tensors
        to_x, to_y = ctx.bilinear.transposes
        grad_x = to_x(gradient, y) if ctx.needs_input_grad[1] else None
        grad_y = to_y(gradient, x) if ctx.needs_input_grad[2] else None
        return None, grad_x, grad_y


def is_tracing() -> bool:
    """Whether torch.compile, an exporter or torch.func is active, so that tensors may have no storage."""
    return (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    )
