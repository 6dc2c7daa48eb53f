"""The reference implementation of the layers, for tests and benchmarks: the paper's formulas on matrices."""

import torch
from torch import Tensor, nn

from jettag.lie import layers
from jettag.lie.algebra import LieAlgebra, trace


def apply_reference(layer: nn.Module, algebra: LieAlgebra, x: Tensor) -> Tensor:
    """Compute `layer(x)` for features `x` (..., dim, channels). `layer` must use the form B̃ of `algebra`."""
    hat, vee = algebra.matrices, algebra.features

    def form(X: Tensor, Y: Tensor) -> Tensor:
        return 2 * algebra.n * trace(X @ Y) - trace(X) * trace(Y)

    match layer:
        case nn.Sequential():
            for sublayer in layer:
                x = apply_reference(sublayer, algebra, x)
            return x
        case layers.Linear():
            return x @ layer.weight.T
        case layers.ReLU():
            d = x @ layer.direction.weight.T
            s = form(hat(x), hat(d)).real.relu()[..., None, :]
            rectified = x + (s / (1 + s) if isinstance(layer, layers.Gate) else s) * d
            return layer.leak * x + (1 - layer.leak) * rectified if layer.leak else rectified
        case layers.Bracket():
            return x + vee(algebra.bracket(hat(x @ layer.left.weight.T), hat(x @ layer.right.weight.T)))
        case layers.Invariant():
            X = hat(x)
            return form(X, X).real if layer.imaginary is None else _concatenate_real_imaginary(form(X, X))
        case layers.MaxKillingPool():
            argmax = form(hat(x), hat(x @ layer.direction.weight.T)).real.argmax(-2)
            return x.take_along_dim(argmax[..., None, None, :], -3).squeeze(-3)
        case layers.Product():
            shifts = layer.shifts[0::2] + 1j * layer.shifts[1::2] if algebra.complex else layer.shifts
            a, b = shifts[..., None, None] * torch.eye(algebra.n).to(x)
            product = (hat(x @ layer.left.weight.T) + a) @ (hat(x @ layer.right.weight.T) + b)
            return algebra.ambient.features(product)
        case layers.Trace():
            return _concatenate_real_imaginary(trace(hat(x)))
    raise TypeError(f"{layer} has no reference implementation.")


def _concatenate_real_imaginary(values: Tensor) -> Tensor:
    return torch.cat([values.real, values.imag], -1) if values.is_complex() else values
