"""Jets as PyG graphs. Each graph is fully connected, so `ptr` determines its edges."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Batch, Data, Dataset

from jettag.data import keys
from jettag.data.batching import DEFAULT_PREPROCESSING, build_batch, count_slots
from jettag.data.jets import Jets
from jettag.data.preprocessing import Preprocessing
from jettag.errors import JettagError
from jettag.expressions.offsets import expand_ranges


def to_graphs(
    jets: Jets, preprocessing: Preprocessing = DEFAULT_PREPROCESSING, *, edges: bool = False
) -> Batch:
    """Return `jets` as one PyG batch: the tensors of `build_batch`, `batch`, and `edge_index` if `edges`."""
    tensors = _build_tensors(jets, preprocessing)
    ptr = tensors.pop(keys.PTR)
    node_counts = ptr.diff()
    slices = {name: ptr if name in (keys.P4, keys.SCALARS) else torch.arange(len(ptr)) for name in tensors}
    increments = dict.fromkeys(tensors, torch.zeros(len(jets), dtype=torch.int64))
    if edges:
        tensors[keys.EDGE_INDEX] = build_edge_index(ptr)
        slices[keys.EDGE_INDEX] = F.pad((node_counts * (node_counts - 1)).cumsum(0), (1, 0))
        increments[keys.EDGE_INDEX] = ptr[:-1]
    graphs = Batch(**tensors, ptr=ptr, batch=torch.repeat_interleave(node_counts))
    # `Batch.from_data_list` sets these attributes, which indexing and `to_data_list` need.
    graphs._slice_dict = slices
    graphs._inc_dict = increments
    graphs._num_graphs = len(jets)
    return graphs


def _build_tensors(jets: Jets, preprocessing: Preprocessing) -> dict[str, Tensor]:
    if preprocessing.members:
        raise JettagError(
            "The ensemble's members have different graphs. Give one of `preprocessing.members`."
        )
    return build_batch(jets, preprocessing)


def build_edge_index(ptr: Tensor) -> Tensor:
    """Return every ordered pair of distinct nodes within a graph, as (2, pairs) sorted by target."""
    node_counts = ptr.diff().cpu().numpy()
    degrees = np.repeat(node_counts - 1, node_counts)
    targets = np.repeat(np.arange(len(degrees)), degrees)
    sources = expand_ranges(np.repeat(ptr[:-1].cpu().numpy(), node_counts), degrees)
    sources += sources >= targets  # skips self-loops
    return torch.from_numpy(np.stack([sources, targets])).to(ptr.device)


class JetGraphs(Dataset):
    """A PyG dataset with one graph for each usable jet. The arguments are those of `to_graphs`."""

    def __init__(
        self, jets: Jets, preprocessing: Preprocessing = DEFAULT_PREPROCESSING, *, edges: bool = False
    ) -> None:
        super().__init__()
        self.jets = jets
        self.preprocessing = preprocessing
        self.edges = edges
        self.rows = np.flatnonzero(jets.usable)
        self.slot_counts = {name: count_slots(jets.collections[name]) for name in preprocessing.collections}

    def len(self) -> int:
        return len(self.rows)

    def get(self, idx: int) -> Data:
        tensors = _build_tensors(self.jets.take(self.rows[[idx]]), self.preprocessing)
        ptr = tensors.pop(keys.PTR)
        for name, slot_count in self.slot_counts.items():  # equal in all graphs, so that they can be batched
            key = keys.COLLECTION_PREFIX + name
            tensors[key] = F.pad(tensors[key], (0, 0, 0, slot_count - tensors[key].shape[1]))
        return Data(edge_index=build_edge_index(ptr) if self.edges else None, **tensors)
