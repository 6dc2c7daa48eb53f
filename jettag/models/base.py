"""The interface that training, scoring and export require of a jet network."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jettag.config.schema import ComputeConfig, StrictConfig
from jettag.data import keys
from jettag.errors import JettagError
from jettag.kernels.layout import build_tiles
from jettag.models.batch_layout import GraphBatch, get_jet_indices, get_max_jet_size, get_ptr, validate_graphs
from jettag.models.collection_encoder import SUMMARY_WIDTH, CollectionEncoder

NetworkBuilder = Callable[..., nn.Module]  # a user's `Network(inputs, outputs, **options)`
StateDict = Mapping[str, Tensor]
CONSTITUENT_PREFIX = "constituent_"  # + name: the key of an output with one row per constituent


@dataclass(frozen=True)
class NetworkDimensions:
    """The sizes of a network's inputs and outputs."""

    scalar_count: int  # scalars per node in the batch
    output_count: int  # outputs per jet
    collections: Mapping[str, int] = field(default_factory=dict)  # inputs per item of each collection
    constituent_classes: Mapping[str, int] = field(default_factory=dict)  # classes of each constituent target

    @property
    def input_count(self) -> int:
        """The number of scalars per node, including the summaries of the collections."""
        return self.scalar_count + SUMMARY_WIDTH * len(self.collections)


class JetNetwork(nn.Module, ABC):
    """The base class of the jet networks. A subclass implements `forward`.

    A layer that reads the node scalars must take them as its last inputs, so that fine-tuning can append
    features.
    """

    last_layer = ""  # the name of the final linear layer, whose input is the jet embedding
    node_width = 0  # the width of the constituent states, or 0 if the network does not return them
    has_fixed_inputs = False  # whether fine-tuning is unable to add or remove features
    needs_beams_first = True  # whether the beams must be the first nodes of each jet
    supports_cuda_graphs = True  # on batches from `pad_to_static_shapes`
    compute_options: tuple[str, ...] = ()  # the fields of `compute` that affect this network
    compute = ComputeConfig()
    network_config: NetworkConfig  # the config that built it, for saving
    _node_capacity = 0

    def __init__(self) -> None:
        super().__init__()
        self.summaries = nn.ModuleDict()  # a `CollectionEncoder` per collection
        self.constituent_heads = nn.ModuleDict()  # a classifier per constituent target
        self.register_forward_pre_hook(_prepare_user_batch)

    @abstractmethod
    def forward(self, batch: GraphBatch) -> Any:
        """Map a packed or padded `batch` (see `jettag.data.keys`) to outputs (jets, output_count).

        The outputs are the class logits, then two values per regression target. Export traces a padded
        batch, so that path must use standard operators only.
        """

    def compute_outputs(self, batch: GraphBatch, *, embedding: bool = False) -> dict[str, Tensor]:
        """Run the network on a `batch` that jettag built, without validating it.

        Returns `jets`, the result of `forward`, and `constituent_NAME`, the logits of each constituent
        target. With `embedding`, it also returns `embedding` (jets, width), the input of the last layer.
        """
        if not embedding:
            return self._compute_named_outputs(self.append_summaries(batch))
        with self._capture_embeddings() as embeddings:
            return self.compute_outputs(batch) | {"embedding": torch.cat(embeddings).float()}

    def append_summaries(self, batch: GraphBatch) -> GraphBatch:
        """Return `batch` with the encoded collections of each jet appended to the scalars of its nodes."""
        if not self.summaries:
            return batch
        scalars = batch[keys.SCALARS]
        encoded = [
            encoder(batch[keys.COLLECTION_PREFIX + name].to(scalars.dtype))
            for name, encoder in self.summaries.items()
        ]
        per_jet = torch.cat(encoded, -1)
        if keys.MASK in batch:
            per_node = per_jet[:, None].expand(-1, scalars.shape[1], -1)
        else:
            per_node = (
                per_jet.index_select(0, get_jet_indices(batch)) if len(per_jet) else per_jet.new_zeros(1)
            )
        per_node = per_node.expand(*scalars.shape[:-1], per_jet.shape[1])
        return dict(batch.items()) | {keys.SCALARS: torch.cat([scalars, per_node], -1)}

    def rebuild(self, dimensions: NetworkDimensions) -> JetNetwork:
        """Build the same architecture for other `dimensions`, with newly initialised weights."""
        return self.network_config.build_network(dimensions)

    def set_compute_config(self, compute: ComputeConfig, device: torch.device, *, training: bool) -> None:
        """Store `compute`, with `pairs="auto"` resolved to the default backend for `device`."""
        backend = "dense" if device.type == "cuda" else "fused"
        self.compute = compute.model_copy(update={"pairs": backend}) if compute.pairs == "auto" else compute

    def prune(self, progress: float, get_batches: Callable[[], Iterable[GraphBatch]]) -> int:
        """Prune the network as scheduled for `progress` (0 to 1), and return the number of units removed.

        `get_batches` returns a sample of training batches.
        """
        return 0

    def pad_to_static_shapes(self, batch: GraphBatch) -> dict[str, Tensor]:
        """Pad a packed `batch` on the CPU to one of a few shapes, for torch.compile and CUDA graphs."""
        tensors = {key: tensor for key, tensor in batch.items() if key not in ("batch", keys.EDGE_INDEX)}
        if self.compute.pairs == "edges":
            return tensors
        self._node_capacity = _grow_capacity(self._node_capacity, len(batch[keys.P4]), 512)
        padded = {key: _pad_rows(batch[key], self._node_capacity) for key in (keys.P4, keys.SCALARS)}
        return tensors | padded | self.build_static_layout(batch[keys.PTR])

    def build_static_layout(self, ptr: Tensor) -> dict[str, Tensor]:
        """Return the batch entries that `forward` could otherwise obtain only by synchronising the GPU.

        They carry only their shapes, since `ptr` may overestimate the size of each jet.
        """
        return {keys.SLOTS: torch.empty(32 * math.ceil(get_max_jet_size(ptr) / 32), 0)}

    def _compute_named_outputs(self, batch: GraphBatch) -> dict[str, Tensor]:
        return {"jets": self.forward(batch)}

    @contextmanager
    def _capture_embeddings(self) -> Iterator[list[Tensor]]:
        """Collect the inputs that the current thread passes to the last layer."""
        if not self.last_layer:
            raise JettagError("This network has no embedding, since it does not end in a linear layer.")
        embeddings: list[Tensor] = []
        thread_id = threading.get_ident()
        with self.get_submodule(self.last_layer).register_forward_pre_hook(
            lambda _, inputs: embeddings.append(inputs[0]) if threading.get_ident() == thread_id else None
        ):
            yield embeddings


class PairNetwork(JetNetwork):
    """A network over all node pairs of a jet, with dense and fused backends and constituent states."""

    compute_options = ("pairs", "precision", "compile")
    tiles_key = keys.TILES
    _tile_capacity = 0

    @abstractmethod
    def forward(self, batch: GraphBatch, *, return_states: bool = False) -> Any:
        """Return the outputs, or with `return_states` a tuple of the outputs and the constituent states.

        The states exclude the beams. They are (constituents, node_width) for a packed batch, and
        (jets, slots − 2, node_width) for a padded one.
        """

    def build_static_layout(self, ptr: Tensor) -> dict[str, Tensor]:
        tiles = self._build_tiles(ptr if self.compute.pairs == "dense" else ptr[:1])
        self._tile_capacity = _grow_capacity(self._tile_capacity, len(tiles), 64)
        return {self.tiles_key: torch.empty(self._tile_capacity, 0)}

    def _compute_named_outputs(self, batch: GraphBatch) -> dict[str, Tensor]:
        if not self.constituent_heads:
            return super()._compute_named_outputs(batch)
        outputs, states = self.forward(batch, return_states=True)
        return {"jets": outputs} | {
            CONSTITUENT_PREFIX + name: head(states.to(outputs.dtype))
            for name, head in self.constituent_heads.items()
        }

    def _build_tiles(self, ptr: Tensor, capacity: int | None = None) -> Tensor:
        return build_tiles(ptr, capacity)

    def _get_tiles(self, batch: GraphBatch) -> Tensor:
        return self._build_tiles(get_ptr(batch), len(batch.get(self.tiles_key, ())) or None)

    def _can_use_fused_kernels(self, dtype: torch.dtype, device: torch.device) -> bool:
        if dtype != torch.float32:
            return False
        if self.compute.pairs == "auto":
            return device.type == "cpu"
        return self.compute.has_fused_pairs and device.type in ("cpu", "cuda")

    def _select_compiler(self, batch: GraphBatch) -> Callable[[Callable], Callable]:
        """Return `torch.compile` if it is enabled and `batch` has static shapes, or else the identity."""
        return (
            _compile_cached if self.compute.compile and self.tiles_key in batch else lambda function: function
        )


@cache
def _compile_cached(function: Callable) -> Callable:
    # All blocks share one compilation, which is several times faster than compiling the whole network.
    return torch.compile(function)


def _grow_capacity(capacity: int, required: int, multiple: int) -> int:
    """Keep `capacity` if it suffices, or leave 15% spare: padding is cheaper than recompiling."""
    return capacity if required <= capacity else multiple * math.ceil(1.15 * required / multiple)


def _pad_rows(values: Tensor, row_count: int) -> Tensor:
    return F.pad(values, (0, 0, 0, row_count - len(values)))


def _prepare_user_batch(network: JetNetwork, args: tuple[GraphBatch]) -> tuple[GraphBatch]:
    """The forward pre-hook for `network(batch)`. jettag's own calls use `compute_outputs`, and bypass it."""
    (batch,) = args
    would_synchronise = isinstance(batch, dict) and not batch[keys.P4].is_cpu
    if not would_synchronise and keys.MASK not in batch:
        validate_graphs(batch, beams_first=network.needs_beams_first)
    return (network.append_summaries(batch),)


class NetworkConfig(StrictConfig, ABC):
    """The architecture of a network: the section `model` of a config."""

    name: str  # The type of network, which determines the other keys.

    @abstractmethod
    def build(self, input_count: int, output_count: int) -> JetNetwork:
        """Build the bare network, for `input_count` scalars per node and `output_count` outputs per jet."""

    def build_network(
        self,
        dimensions: NetworkDimensions,
        builders: Sequence[NetworkBuilder] = (),
        weights: StateDict | None = None,
    ) -> JetNetwork:
        """Build the network for `dimensions`, with its collection encoders and constituent heads.

        `builders` are the user's network classes, for `model.name: own`. Stored `weights` select among
        several builders, and are not loaded.
        """
        return self._add_modules(self.build(dimensions.input_count, dimensions.output_count), dimensions)

    def _add_modules(self, network: JetNetwork, dimensions: NetworkDimensions) -> JetNetwork:
        width = network.node_width
        if dimensions.constituent_classes and not width:
            raise JettagError(
                f"The network `{self.name}` cannot classify constituents. Use top-reln or top-reln-plus."
            )
        for name, input_count in dimensions.collections.items():
            network.summaries[name] = CollectionEncoder(input_count)
        for name, class_count in dimensions.constituent_classes.items():
            network.supports_cuda_graphs = False
            network.constituent_heads[name] = nn.Sequential(
                nn.Linear(width, width), nn.ReLU(), nn.Linear(width, class_count)
            )
        network.network_config = self
        return network
