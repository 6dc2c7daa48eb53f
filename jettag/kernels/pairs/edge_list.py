"""PyG message passing over an explicit edge list. The other backends are tested against this one."""

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import segment

from jettag.kernels.pairs import reference
from jettag.kernels.pairs.reference import Geometry, MessageWeights, PackedPairBackend


class LorentzMessagePassing(MessagePassing):
    """Sums mᵢⱼ and Δxᵢⱼ over the edges of any graph whose `edge_index` is sorted by receiver."""

    def __init__(self) -> None:
        super().__init__(aggr=None, node_dim=0)

    def forward(
        self, edge_index: Tensor, a: Tensor, b: Tensor, x: Tensor, weights: MessageWeights, geometry: Geometry
    ) -> tuple[Tensor, Tensor]:
        return self.propagate(edge_index, a=a, b=b, x=x, weights=weights, geometry=geometry)

    def message(
        self, a_i: Tensor, b_j: Tensor, x_i: Tensor, x_j: Tensor, weights: MessageWeights, geometry: Geometry
    ) -> tuple[Tensor, Tensor]:
        return reference.compute_message(a_i, b_j, x_i, x_j, weights, geometry)

    def aggregate(self, inputs: tuple[Tensor, Tensor], index: Tensor, dim_size: int) -> tuple[Tensor, Tensor]:
        ptr = torch.searchsorted(index, torch.arange(dim_size + 1, device=index.device))
        return segment(inputs[0], ptr), segment(inputs[1], ptr)


class EdgeListPairBackend(PackedPairBackend):
    """One tensor row per edge. `edge_index` (2, edges) holds senders and receivers, sorted by receiver."""

    message_passing = LorentzMessagePassing()

    def __init__(self, ptr: Tensor, node_count: int, edge_index: Tensor) -> None:
        super().__init__(ptr, node_count)
        self.edge_index = edge_index

    def compute_moments(
        self, a: Tensor, b: Tensor, x: Tensor, w: Tensor, geometry: Geometry
    ) -> tuple[Tensor, Tensor]:
        j, i = self.edge_index
        a_i, b_j, x_i, x_j = (values.index_select(0, k) for values, k in ((a, i), (b, j), (x, i), (x, j)))
        z = reference.apply_first_layer(a_i, b_j, x_i, x_j, w, geometry)
        return z.sum(0).double(), z.square().sum(0).double()

    def sum_messages(
        self, a: Tensor, b: Tensor, x: Tensor, weights: MessageWeights, geometry: Geometry
    ) -> tuple[Tensor, Tensor]:
        return self.message_passing(self.edge_index, a, b, x, weights, geometry)
