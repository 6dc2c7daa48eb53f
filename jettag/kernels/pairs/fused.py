"""Fused message passing as torch operators: Numba on the CPU (`cpu`), and Triton on CUDA (`gpu`).

Neither stores per-pair values: the backward pass recomputes each tile.
"""

import torch
from torch import Tensor

from jettag.kernels.operators import define_differentiable_operator
from jettag.kernels.pairs.packing import pack_weights
from jettag.kernels.pairs.reference import FactorisedPairBackend, Geometry, MessageWeights, PackedPairBackend


class FusedPairBackend(PackedPairBackend, FactorisedPairBackend):
    """For float32 models. `bfloat16` rounds the operands of matrix products, on the GPU only."""

    def __init__(self, ptr: Tensor, node_count: int, bfloat16: bool = False) -> None:
        super().__init__(ptr, node_count)
        self.bfloat16 = bfloat16

    def sum_invariants(self, x: Tensor, geometry: Geometry) -> Tensor:
        return _sum_invariants(x.contiguous(), self.ptr, self.jet_index, geometry.to_list())

    def sum_messages(
        self, a: Tensor, b: Tensor, x: Tensor, weights: MessageWeights, geometry: Geometry
    ) -> tuple[Tensor, Tensor]:
        inputs = a.contiguous(), b.contiguous(), x.contiguous(), pack_weights(weights)
        return _sum_messages(*inputs, self.ptr, self.jet_index, geometry.to_list(), self.bfloat16)


_LAYOUT_PARAMETERS = "Tensor ptr, Tensor jet_index, float[] geometry"
_sum_invariants = define_differentiable_operator(
    "pairs",
    "sum_invariants",
    f"Tensor x, {_LAYOUT_PARAMETERS}",
    lambda x, *_: x.new_empty(x.shape[0], 6),
    gradient_count=1,
    output_count=1,
)
_sum_messages = define_differentiable_operator(
    "pairs",
    "sum_messages",
    f"Tensor a, Tensor b, Tensor x, Tensor weights, {_LAYOUT_PARAMETERS}, bool bfloat16",
    lambda a, b, x, *_: (torch.empty_like(a), torch.empty_like(x)),
    gradient_count=4,
    output_count=2,
)
