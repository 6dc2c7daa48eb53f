"""Normalisation and dropout whose results depend neither on padding nor on the number of ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jettag.runtime.distributed import all_reduce_sum


class MomentNorm(nn.Module):
    """BatchNorm over `width` channels, as a scale and a shift that follow from sums over all ranks."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int, momentum: float = 0.1, eps: float = 1e-5) -> None:
        super().__init__()
        self.momentum = momentum
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, values: Tensor, mask: Tensor) -> Tensor:
        """Normalise `values` (rows, width). `mask` (rows, 1) is true for the rows that are not padding."""
        if self.training:
            masked = values.double() * mask
            count = mask.sum(dtype=torch.float64)
            scale, shift = self.compute_batch_affine(count, masked.sum(0), masked.square().sum(0))
        else:
            scale, shift = self.compute_running_affine()
        return torch.addcmul(shift, values, scale)

    def compute_batch_affine(self, count: Tensor, total: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
        """Return this batch's scale and shift, each (width,), and update the running statistics.

        The arguments are this rank's row count, and its float64 sums of the values and of their squares.
        """
        if torch.distributed.is_initialized():
            count, total, squares = all_reduce_sum(torch.stack([count.expand_as(total), total, squares]))
        mean = total / count
        variance = (squares / count - mean**2).clamp(min=0)
        with torch.no_grad():
            unbiased = variance * count / (count - 1).clamp(min=1)
            self.running_mean.lerp_(mean.to(self.weight.dtype), self.momentum)
            self.running_var.lerp_(unbiased.to(self.weight.dtype), self.momentum)
        return self._compute_affine(mean, variance)

    def compute_running_affine(self) -> tuple[Tensor, Tensor]:
        """Return the scale and shift, each (width,), of the running statistics."""
        return self._compute_affine(self.running_mean, self.running_var)

    def _compute_affine(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.weight * (variance + self.eps).rsqrt()
        return scale.to(self.weight.dtype), (self.bias - mean * scale).to(self.weight.dtype)


def apply_keyed_dropout(values: Tensor, rate: float, key: Tensor | None) -> Tensor:
    """Drop `values` (jets, width) with probability `rate`, by a hash of `key` (jets,), or else at random."""
    if key is None:
        return F.dropout(values, rate)
    bits = key[:, None] + (torch.arange(values.shape[1], device=key.device) << 20)
    for _ in range(3):
        bits = bits & 0xFFFFFFFF
        bits = (bits ^ (bits >> 16)) * 0x45D9F3B
    return values * ((bits & 0xFFFFFFFF) >= int(rate * 2**32)) / (1 - rate)
