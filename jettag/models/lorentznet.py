"""LorentzNet (Gong et al., 2022), with its original edge invariants or those of the ReLN paper's Eq. 38."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from jettag.data import keys
from jettag.kernels.layout import BEAM_COUNT
from jettag.kernels.pairs.dense import PaddedPairBackend, TiledPairBackend
from jettag.kernels.pairs.fused import FusedPairBackend
from jettag.kernels.pairs.reference import Geometry, MessageWeights, PairBackend
from jettag.lie import embedded_gram
from jettag.models.base import NetworkConfig, PairNetwork
from jettag.models.batch_layout import GraphBatch, get_constituent_indices, get_ptr
from jettag.runtime.norm import MomentNorm, apply_keyed_dropout

MINKOWSKI_METRIC = (1.0, -1.0, -1.0, -1.0)
SHIFT_LIMIT = 100.0


class LorentzNetConfig(NetworkConfig):
    name: Literal["lorentznet"] = "lorentznet"  # The network of `top-reln` and `top-lorentznet`.
    # The two invariants of each edge: those of the ReLN paper, or the Minkowski products of LorentzNet.
    invariants: Literal["reln", "minkowski"] = "reln"
    width: int = Field(default=48, gt=0, le=1024)  # The number of channels of node states and messages.
    blocks: int = Field(default=5, gt=0, le=64)  # The number of message-passing blocks.
    dropout: float = Field(default=0.2, ge=0, lt=1)  # The dropout probability before the last layer.
    step_size: float = 0.005  # The factor c of the coordinate update.
    pooling_divisor: float = Field(default=100.0, gt=0)  # The divisor of the sum of a jet's node states.
    # Whether to clip each component of a coordinate update, as published. It breaks Lorentz invariance.
    clip_components: bool = False

    def build(self, input_count: int, output_count: int) -> LorentzNet:
        return LorentzNet(self, input_count, output_count)

    @property
    def geometry(self) -> Geometry:
        """The edge invariants and the shift limits that these settings select."""
        limits = (math.inf, SHIFT_LIMIT) if self.clip_components else (SHIFT_LIMIT, math.inf)
        if self.invariants == "minkowski":
            return Geometry(MINKOWSKI_METRIC, True, *limits)
        # B̃(φ(p), φ(q)) is diagonal in the components, so no 5×5 matrix is built per edge.
        return Geometry(tuple(embedded_gram((1, 3)).diagonal().tolist()), False, *limits)


class Block(nn.Module):
    """One round of message passing, in the notation of `kernels.pairs.reference`."""

    def __init__(self, config: LorentzNetConfig, input_count: int, updates_coordinates: bool) -> None:
        super().__init__()
        width = self.width = config.width
        self.geometry = config.geometry
        self.step_size = config.step_size
        self.updates_coordinates = updates_coordinates
        self.edge_input = nn.Linear(2 * width + 2, width, bias=False)
        self.edge_norm = MomentNorm(width)
        self.message = nn.Linear(width, width)
        self.gate = nn.Linear(width, 1)
        self.node_input = nn.Linear(2 * width + input_count, width)
        self.node_norm = MomentNorm(width)
        self.node_output = nn.Linear(width, width)
        if updates_coordinates:
            self.move = nn.Linear(width, width)  # W_shift
            self.coefficient = nn.Linear(width, 1, bias=False)
            nn.init.xavier_uniform_(self.coefficient.weight, gain=0.001)

    def forward(self, h: Tensor, x: Tensor, scalars: Tensor, backend: PairBackend) -> tuple[Tensor, Tensor]:
        """Update the node states `h` (nodes, width) and the coordinates `x` (nodes, 4)."""
        # The first edge layer is linear in (hᵢ, hⱼ, fᵢⱼ), so its node terms are computed once per node.
        receiver, sender, invariants = self.edge_input.weight.split([self.width, self.width, 2], dim=1)
        a, b = F.linear(h, torch.cat([receiver, sender])).chunk(2, dim=1)
        w = invariants.T
        # Its batch normalisation is folded into a, b and w.
        if self.training:
            moments = backend.compute_moments(a, b, x, w, self.geometry)
            scale, bias = self.edge_norm.compute_batch_affine(backend.degree.sum(), *moments)
        else:
            scale, bias = self.edge_norm.compute_running_affine()
        weights = [w * scale, self.message.weight, self.message.bias, self.gate.weight, self.gate.bias]
        if self.updates_coordinates:
            weights += self.move.weight, self.move.bias, self.coefficient.weight
        a, b = torch.addcmul(bias, a, scale), b * scale
        messages, shifts = backend.sum_messages(a, b, x, MessageWeights(*weights), self.geometry)
        if self.updates_coordinates:
            x = x + self.step_size * shifts / backend.degree.clamp(min=1)
        update = self.node_norm(self.node_input(torch.cat([h, messages, scalars], dim=1)), backend.mask)
        return h + self.node_output(update.relu()), x


class LorentzNet(PairNetwork):
    """A Lorentz-equivariant graph network on the complete graph of a jet's beams and constituents."""

    last_layer = "output"
    needs_beams_first = False

    def __init__(self, config: LorentzNetConfig, input_count: int, output_count: int) -> None:
        super().__init__()
        self.config = config
        self.node_width = config.width
        self.embedding = nn.Linear(input_count, config.width)
        self.blocks = nn.ModuleList(
            Block(config, input_count, index < config.blocks - 1) for index in range(config.blocks)
        )
        self.decoder = nn.Linear(config.width, config.width)
        self.output = nn.Linear(config.width, output_count)

    def forward(self, batch: GraphBatch, *, return_states: bool = False) -> Any:
        """Compute the outputs (jets, output_count), and with `return_states` the constituent states too.

        `batch` is packed or padded, as in `jettag.data.keys`. This reads its momenta (nodes, 4) and scalars
        (nodes, input_count). If it has `RANDOM_KEY`, the dropout mask of a jet depends only on its key.
        """
        backend = self._select_backend(batch)
        compile_if_enabled = self._select_compiler(batch)
        x = batch[keys.P4].double().flatten(0, -2)  # (nodes, 4)
        scalars = batch[keys.SCALARS].to(self.embedding.weight.dtype).flatten(0, -2)  # (nodes, input_count)

        h = self.embedding(scalars)  # (nodes, width)
        for block in self.blocks:
            h, x = compile_if_enabled(Block.forward)(block, h, x, scalars, backend)
        outputs = compile_if_enabled(LorentzNet._apply_head)(self, h, backend, batch.get(keys.RANDOM_KEY))
        return (outputs, _select_constituents(h, batch)) if return_states else outputs

    def _apply_head(self, h: Tensor, backend: PairBackend, random_key: Tensor | None) -> Tensor:
        hidden = self.decoder(backend.sum_per_jet(h) / self.config.pooling_divisor).relu()
        if self.training:
            hidden = apply_keyed_dropout(hidden, self.config.dropout, random_key)
        return self.output(hidden)

    def _select_backend(self, batch: GraphBatch) -> PairBackend:
        if keys.MASK in batch:
            return PaddedPairBackend(batch[keys.MASK])
        ptr = get_ptr(batch)
        p4 = batch[keys.P4]
        if self.compute.pairs == "edges":
            from jettag.data.graphs import build_edge_index
            from jettag.kernels.pairs.edge_list import EdgeListPairBackend

            return EdgeListPairBackend(ptr, len(p4), build_edge_index(ptr))
        precision = self.compute.precision
        bfloat16 = precision == "bfloat16" or (precision == "mixed" and self.training and p4.is_cuda)
        if self._can_use_fused_kernels(self.embedding.weight.dtype, p4.device):
            return FusedPairBackend(ptr, len(p4), bfloat16)
        return TiledPairBackend(ptr, len(p4), self._get_tiles(batch), bfloat16)


def _select_constituents(h: Tensor, batch: GraphBatch) -> Tensor:
    if keys.MASK in batch:
        return h.unflatten(0, batch[keys.MASK].shape)[:, BEAM_COUNT:]
    return h[get_constituent_indices(get_ptr(batch))]
