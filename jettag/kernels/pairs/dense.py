"""Message passing in standard operators on square blocks of pairs, for any device or dtype and for export."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from jettag.kernels.layout import TileLayout
from jettag.kernels.pairs import reference
from jettag.kernels.pairs.reference import FactorisedPairBackend, Geometry, MessageWeights, PackedPairBackend

RECEIVERS, SENDERS = range(2)


class DensePairBackend(FactorisedPairBackend):
    """Evaluates the reference formulas on tensors (blocks, receivers, senders, channels)."""

    edge_mask: Tensor  # (blocks, receivers, senders, 1), true for the pairs that exchange a message
    bfloat16 = False  # whether the messages are computed under autocast

    @abstractmethod
    def _to_blocks(self, values: Tensor, side: int) -> Tensor:
        """Gather (nodes, channels) to (blocks, slots, channels). `side` is RECEIVERS or SENDERS."""

    @abstractmethod
    def _to_nodes(self, values: Tensor, side: int) -> Tensor:
        """Sum (blocks, slots, channels) to (nodes, channels): the adjoint of `_to_blocks`."""

    def sum_invariants(self, x: Tensor, geometry: Geometry) -> Tensor:
        invariants = reference.compute_edge_invariants(*self._to_pairs(x, x), geometry)
        f0, f1 = (invariants * self.edge_mask).unbind(-1)
        block_sums = torch.stack([term.sum(2) for term in (f0, f1, f0 * f0, f0 * f1, f1 * f1)], -1)
        incoming = self._to_nodes(block_sums, RECEIVERS)
        outgoing = self._to_nodes(f0.sum(1)[..., None], SENDERS)
        return torch.cat([incoming[:, :2], outgoing, incoming[:, 2:]], 1)

    def sum_messages(
        self, a: Tensor, b: Tensor, x: Tensor, weights: MessageWeights, geometry: Geometry
    ) -> tuple[Tensor, Tensor]:
        inputs = a, b, x, weights, geometry
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            # Saving the per-pair activations of every layer would take several times the memory.
            return checkpoint(self._sum_messages, *inputs, use_reentrant=False, preserve_rng_state=False)
        return self._sum_messages(*inputs)

    def _sum_messages(
        self, a: Tensor, b: Tensor, x: Tensor, weights: MessageWeights, geometry: Geometry
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(a.device.type, torch.bfloat16, enabled=self.bfloat16):
            m, dx = reference.compute_message(*self._to_pairs(a, b), *self._to_pairs(x, x), weights, geometry)
        return self._sum_over_senders(m.to(a.dtype)), self._sum_over_senders(dx)

    def _to_pairs(self, receivers: Tensor, senders: Tensor) -> tuple[Tensor, Tensor]:
        return self._to_blocks(receivers, RECEIVERS)[:, :, None], self._to_blocks(senders, SENDERS)[:, None]

    def _sum_over_senders(self, values: Tensor) -> Tensor:
        return self._to_nodes((values * self.edge_mask.to(values.dtype)).sum(2), RECEIVERS)


class PaddedPairBackend(DensePairBackend):
    """One block per jet. The nodes are the flattened slots of `slot_mask` (jets, slots)."""

    def __init__(self, slot_mask: Tensor) -> None:
        self.slot_mask = slot_mask
        slot = torch.arange(slot_mask.shape[1], device=slot_mask.device)
        self.edge_mask = (slot_mask[:, :, None] & slot_mask[:, None, :] & (slot[:, None] != slot))[..., None]
        self.mask = slot_mask.reshape(-1, 1)
        self.degree = self.edge_mask.double().sum(2).reshape(-1, 1)

    def sum_per_jet(self, values: Tensor) -> Tensor:
        return self._to_blocks(values * self.mask.to(values.dtype), RECEIVERS).sum(1)

    def _to_blocks(self, values: Tensor, side: int) -> Tensor:
        return values.reshape(*self.slot_mask.shape, values.shape[1])

    def _to_nodes(self, values: Tensor, side: int) -> Tensor:
        return values.flatten(0, 1)


class TiledPairBackend(PackedPairBackend, DensePairBackend):
    """One block per tile of a packed batch. `tiles` come from `build_tiles`."""

    def __init__(self, ptr: Tensor, node_count: int, tiles: Tensor, bfloat16: bool = False) -> None:
        super().__init__(ptr, node_count)
        self.bfloat16 = bfloat16
        self.tiles = TileLayout(tiles, node_count)
        receivers, senders = self.node_indices = self.tiles.receivers, self.tiles.senders
        self.edge_mask = (self.tiles.mask & (receivers[:, :, None] != senders[:, None]))[..., None]

    def _to_blocks(self, values: Tensor, side: int) -> Tensor:
        return self.tiles.gather(values, self.node_indices[side])

    def _to_nodes(self, values: Tensor, side: int) -> Tensor:
        return self.tiles.scatter_add(values, self.node_indices[side])
