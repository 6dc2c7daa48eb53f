"""A linear layer that uses oneDNN for tall, narrow inputs on the CPU.

On AMD processors oneDNN is twice as fast as torch's BLAS, and it fuses a ReLU or a residual. It compiles a
kernel for each new shape, so callers round their row counts with `round_up_row_count`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

MIN_ONEDNN_ROWS = 512  # with fewer rows, the call overhead exceeds the gain


def round_up_row_count(row_count: int) -> int:
    """Round `row_count` up by at most 6.25%, to one of 16 sizes per power of two."""
    step = 1 << max(0, row_count.bit_length() - 5)
    return -(-row_count // step) * step


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, relu: bool = False, residual: Tensor | None = None
) -> Tensor:
    """Compute y = x·weightᵀ + bias. Return max(y, 0) if `relu`, or else y + `residual` if there is one."""
    if _can_use_onednn(x):
        return _OneDnnLinear.apply(x, weight, bias, relu, residual)
    y = F.linear(x, weight, bias)
    if relu:
        return y.relu()
    return y if residual is None else residual + y


class Linear(nn.Linear):
    """`nn.Linear` with the options and the oneDNN backend of `linear`."""

    def forward(self, x: Tensor, *, relu: bool = False, residual: Tensor | None = None) -> Tensor:
        return linear(x, self.weight, self.bias, relu=relu, residual=residual)


def _can_use_onednn(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or x.ndim != 2 or not x.is_cpu:
        return False
    if len(x) < MIN_ONEDNN_ROWS or not torch.backends.mkldnn.is_available():
        return False
    if x.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return x.dtype == torch.float32


def _matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """Compute x·weightᵀ + bias with oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "relu" if relu else "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, residual: Tensor | None
    ) -> Tensor:
        if residual is None:
            y = _matmul(x, weight, bias, relu)
        else:
            y = torch.ops.mkldnn._linear_pointwise.binary(x, residual, weight, bias, "add")
        ctx.save_for_backward(x, weight, y if relu else None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rectified = ctx.saved_tensors
        d_y = d_y.contiguous() if rectified is None else torch.ops.aten.threshold_backward(d_y, rectified, 0)
        # Transposing the first operand copies it, so the narrower operand goes first.
        d_weight = _matmul(d_y.T, x.T) if len(weight) <= weight.shape[1] else _matmul(x.T, d_y.T).T
        d_x = _matmul(d_y, weight.T) if ctx.needs_input_grad[0] else None
        d_bias = d_y.sum(0) if ctx.needs_input_grad[2] else None
        return d_x, d_weight, d_bias, None, d_y if ctx.needs_input_grad[4] else None
