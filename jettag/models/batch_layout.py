"""Index arithmetic and validation for the batches that `jettag.data.keys` describes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from jettag.data import keys
from jettag.data.batching import BEAM_SCALAR
from jettag.errors import JettagError, format_option
from jettag.kernels.layout import BEAM_COUNT

# A PyG `Data` or `Batch`, or a dict with the same keys. Importing PyG takes longer than scoring 10,000 jets.
GraphBatch = Mapping[str, Tensor]


def get_ptr(batch: GraphBatch) -> Tensor:
    """Return the node offsets (jets + 1,) of a packed batch. A single graph need not store them."""
    p4 = batch[keys.P4]
    return batch[keys.PTR] if keys.PTR in batch else torch.tensor([0, len(p4)], device=p4.device)


def get_constituent_ptr(ptr: Tensor) -> Tensor:
    """Convert the node offsets `ptr` to offsets among the constituents, without beams."""
    return ptr - BEAM_COUNT * torch.arange(ptr.shape[0], device=ptr.device)


def get_jet_indices(batch: GraphBatch) -> Tensor:
    """Return the jet index (nodes,) of each node. Padding nodes are assigned to the last jet."""
    ptr = get_ptr(batch)
    return torch.searchsorted(ptr[1:-1], torch.arange(len(batch[keys.P4]), device=ptr.device), right=True)


def get_constituent_indices(ptr: Tensor) -> Tensor:
    """Return the indices of the nodes that are neither beams nor padding."""
    if len(ptr) == 2:  # fast path for one jet, as in an event loop
        return torch.arange(BEAM_COUNT, ptr.tolist()[1], device=ptr.device)
    jet_index = torch.repeat_interleave(ptr.diff() - BEAM_COUNT)
    return torch.arange(len(jet_index), device=ptr.device) + BEAM_COUNT * (jet_index + 1)


def get_max_jet_size(ptr: Tensor) -> int:
    """Return the largest node count of a jet, or that of a one-particle jet if the batch is empty."""
    return max(ptr.diff().tolist(), default=BEAM_COUNT + 1)


def to_padded(batch: GraphBatch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the momenta, scalars and mask of a packed or padded batch, each as (jets, slots, ...)."""
    if keys.MASK in batch:
        return batch[keys.P4], batch[keys.SCALARS], batch[keys.MASK]
    ptr = get_ptr(batch)
    slot_count = len(batch[keys.SLOTS]) if keys.SLOTS in batch else get_max_jet_size(ptr)
    node_index = ptr[:-1, None] + torch.arange(slot_count, device=ptr.device)
    mask = node_index < ptr[1:, None]
    node_index = node_index * mask
    return batch[keys.P4][node_index], batch[keys.SCALARS][node_index], mask


def validate_graphs(batch: GraphBatch, *, beams_first: bool) -> None:
    """Raise `JettagError` unless each jet of a packed batch has its beams, and is a complete graph.

    With `beams_first`, the beams must be the first nodes of their jet.
    """
    ptr, scalars = get_ptr(batch), batch[keys.SCALARS]
    beam_indices = ((scalars[:, 1] - BEAM_SCALAR).abs() < 1e-2).nonzero()[:, 0]
    ends = (ptr[:-1] + BEAM_COUNT).minimum(ptr[1:]) if beams_first else ptr[1:]
    beam_counts = torch.searchsorted(beam_indices, ends) - torch.searchsorted(beam_indices, ptr[:-1])
    if (beam_counts != BEAM_COUNT).any():
        raise JettagError(
            "Each graph must start with its two beams. Build graphs with `to_graphs` or `JetGraphs` from "
            "jettag.data.graphs, and do not remove or reorder their first two nodes."
        )
    if keys.EDGE_INDEX in batch:
        edges, jet_index, sizes = batch[keys.EDGE_INDEX], get_jet_indices(batch), ptr.diff()
        senders, receivers = edges[:, edges[0] != edges[1]]
        edge_count = len((senders * len(scalars) + receivers).unique())
        if edge_count != (sizes * (sizes - 1)).sum() or (jet_index[senders] != jet_index[receivers]).any():
            raise JettagError(
                "This network connects all pairs of nodes within a jet, but `edge_index` has other edges. "
                f"Remove `edge_index`, or train a custom network with {format_option('network', 'FILE.py')}."
            )
