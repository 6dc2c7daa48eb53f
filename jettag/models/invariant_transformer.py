"""`top-reln-plus`: a narrow transformer on Lorentz invariants, whose attention also sums pair features.

`kernels.attention.observables` defines the inputs, and `kernels.attention.reference` the attention.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from jettag.data import keys
from jettag.kernels.attention import fused
from jettag.kernels.attention.dense import TiledAttention
from jettag.kernels.attention.observables import (
    JET_FEATURE_COUNT,
    PARTICLE_FEATURE_COUNT,
    POOL_COUNT,
    Observables,
    compute_observables,
)
from jettag.kernels.attention.reference import LAYER_NORM_EPSILON, AttentionBackend, PaddedAttention
from jettag.kernels.layout import BEAM_COUNT, HEAD_DIM, build_tiles
from jettag.kernels.linear import Linear, round_up_row_count
from jettag.models.base import NetworkConfig, PairNetwork
from jettag.models.batch_layout import GraphBatch, get_constituent_ptr, get_ptr
from jettag.models.onnx_backend import OnnxBackend


class InvariantTransformerConfig(NetworkConfig):
    name: Literal["plus"] = "plus"  # The network of `top-reln-plus`.
    # The number of channels per particle. Multiples of 16 are fastest.
    width: int = Field(default=64, gt=0, le=1024)
    blocks: int = Field(default=4, gt=0, le=64)  # The number of transformer blocks.
    heads: int = Field(default=4, gt=0, le=64)  # The number of attention heads in each block.
    # Whether scores are infrared and collinear safe: unchanged by a collinear split or a very soft particle.
    irc_safe: bool = False

    def build(self, input_count: int, output_count: int) -> InvariantTransformer:
        return InvariantTransformer(self, input_count, output_count)


def layer_norm(x: Tensor) -> Tensor:
    """Normalise the last axis of `x`, without learned weights."""
    shape = x.shape[-1:]
    # onnxruntime 1.17 aborts on a layer normalisation that has no bias.
    weight, bias = (x.new_ones(shape), x.new_zeros(shape)) if torch.compiler.is_exporting() else (None, None)
    return F.layer_norm(x, shape, weight, bias, LAYER_NORM_EPSILON)


class Mlp(nn.Module):
    """Two linear layers with a ReLU between them, and an optional residual."""

    def __init__(self, in_features: int, hidden_features: int, out_features: int) -> None:
        super().__init__()
        self.hidden = Linear(in_features, hidden_features)
        self.output = Linear(hidden_features, out_features)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.output(self.hidden(x, relu=True), residual=residual)


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.to_heads = Linear(width, head_count * 4 * HEAD_DIM)  # query, pair query, key and value
        self.from_heads = Linear(head_count * 2 * HEAD_DIM, width)  # the output projection
        self.mlp = Mlp(width, 2 * width, width)

    def forward(self, states: Tensor, attention: AttentionBackend) -> Tensor:
        states = self.from_heads(attention.attend(self.to_heads(layer_norm(states))), residual=states)
        return self.mlp(layer_norm(states), residual=states)


class InvariantTransformer(PairNetwork):
    """A transformer over a jet's constituents. The beams enter only through the invariant input features."""

    last_layer = "head.output"
    tiles_key = keys.CONSTITUENT_TILES

    def __init__(self, config: InvariantTransformerConfig, input_count: int, output_count: int) -> None:
        super().__init__()
        width = self.node_width = config.width
        self.irc_safe = config.irc_safe
        self.use_fused_encoder = width % fused.WIDTH_MULTIPLE == 0
        self.embedding = Mlp(PARTICLE_FEATURE_COUNT + input_count, width, width)
        self.blocks = nn.ModuleList(Block(width, config.heads) for _ in range(config.blocks))
        self.head = Mlp(POOL_COUNT * width + JET_FEATURE_COUNT, 2 * width, output_count)

    @property
    def compute_options(self) -> tuple[str, ...]:  # type: ignore[override]
        """The fused encoder leaves nothing for torch.compile."""
        return ("pairs", "precision") if self._has_fused_encoder(is_cpu=False) else super().compute_options

    def forward(self, batch: GraphBatch, *, return_states: bool = False) -> Any:
        """Compute the outputs (jets, output_count), and with `return_states` the constituent states too.

        `batch` is packed or padded, as in `jettag.data.keys`. This reads its momenta (nodes, 4) and scalars
        (nodes, input_count). The first two nodes of each jet must be its beams.
        """
        backend = self._select_backend(batch)

        # Inputs: (constituents, PARTICLE_FEATURE_COUNT + input_count)
        observables = backend.compute_observables(self.irc_safe)
        scalars = backend.scalars
        if self.irc_safe:  # scalar 0 is the particle's mass, which a collinear split changes
            scalars = F.pad(scalars[..., 1:], (1, 0))
        features = torch.cat([observables.particle_features, scalars], -1)

        # Embedding, blocks and pooling: (constituents, width) and (jets, POOL_COUNT·width)
        states, pooled = backend.encode(features, self.embedding, self.blocks, observables)

        # Head: (jets, output_count)
        outputs = self.head(torch.cat([pooled, observables.jet_features], -1))
        return (outputs, _trim_padding(states, batch)) if return_states else outputs

    def _select_backend(self, batch: GraphBatch) -> LayerwiseBackend | FusedBackend | OnnxBackend:
        p4 = batch[keys.P4].double()
        scalars = batch[keys.SCALARS].to(self.embedding.hidden.weight.dtype)
        precision = self.compute.precision
        bfloat16 = precision == "bfloat16" or (precision == "mixed" and self.training)
        # Most CPUs emulate bfloat16 slowly. Only the fused encoder checks for it, so only that uses `mixed`.
        autocast = bfloat16 and (not p4.is_cpu or precision == "bfloat16")
        compiler = self._select_compiler(batch)
        is_plain = type(self) is InvariantTransformer and not self.irc_safe  # a subclass has other blocks
        if keys.MASK in batch and is_plain and torch.compiler.is_exporting():
            mask = batch[keys.MASK][:, BEAM_COUNT:]
            return OnnxBackend(p4[:, BEAM_COUNT:], scalars[:, BEAM_COUNT:], mask, layer_norm)
        if keys.MASK in batch:
            padded = PaddedAttention(batch[keys.MASK][:, BEAM_COUNT:])
            inputs = p4[:, BEAM_COUNT:], scalars[:, BEAM_COUNT:], p4[:, :BEAM_COUNT]
            return LayerwiseBackend(*inputs, padded, autocast, compiler)

        ptr = get_ptr(batch)
        needs_p4_gradient = p4.requires_grad and torch.is_grad_enabled()  # the fused kernels have none
        is_fused = self._can_use_fused_kernels(scalars.dtype, scalars.device) and not needs_p4_gradient
        prefers_layers = self.compute.pairs == "layerwise" or (self.compute.compile and not p4.is_cpu)
        if is_fused and self._has_fused_encoder(is_cpu=p4.is_cpu) and not prefers_layers:
            return FusedBackend(p4, _drop_beams(scalars, ptr), ptr, bfloat16)

        row_count = round_up_row_count(p4.shape[0] - BEAM_COUNT * (ptr.shape[0] - 1))
        layout = get_constituent_ptr(ptr), row_count
        attention = (
            fused.FusedAttention(*layout) if is_fused else TiledAttention(*layout, self._get_tiles(batch))
        )
        inputs = _split_off_beams(p4, scalars, ptr, attention.jet_index)
        return LayerwiseBackend(*inputs, attention, autocast, compiler)

    def _has_fused_encoder(self, *, is_cpu: bool) -> bool:
        return self.use_fused_encoder and (is_cpu or self.node_width <= fused.MAX_CUDA_WIDTH)

    def _build_tiles(self, ptr: Tensor, capacity: int | None = None) -> Tensor:
        return build_tiles(get_constituent_ptr(ptr), capacity)


@dataclass
class LayerwiseBackend:
    """Calls the layers one at a time, on any device. `...` is (constituents,) or (jets, slots)."""

    p4: Tensor  # (..., 4)
    scalars: Tensor  # (..., input_count)
    beams: Tensor  # (jets, BEAM_COUNT, 4)
    attention: AttentionBackend
    autocast: bool  # whether the embedding and the blocks run in bfloat16
    compile_if_enabled: Callable[[Callable], Callable]

    def compute_observables(self, irc_safe: bool) -> Observables:
        """Compute the invariant features, and pass the particle coordinates to `attention`."""
        prepare = self.compile_if_enabled(_prepare_attention)
        return prepare(self.p4, self.beams, self.attention, self.scalars.dtype, irc_safe)

    def encode(
        self, features: Tensor, embedding: Mlp, blocks: nn.ModuleList, observables: Observables
    ) -> tuple[Tensor, Tensor]:
        """Return the normalised states (..., width), and their weighted sums (jets, POOL_COUNT·width)."""
        with torch.autocast(features.device.type, torch.bfloat16, enabled=self.autocast):
            states = embedding(features).to(features.dtype)
            states = layer_norm(self.apply_blocks(states, blocks, observables))
        pools = [
            self.attention.sum_per_jet(states * weights) for weights in observables.pool_weights.split(1, -1)
        ]
        return states, torch.cat(pools, -1)

    def apply_blocks(self, states: Tensor, blocks: nn.ModuleList, observables: Observables) -> Tensor:
        """Apply `blocks` in order. benchmarks/ablations.py overrides this, and reads `observables`."""
        for block in blocks:
            states = self.compile_if_enabled(Block.forward)(block, states, self.attention)
        return states


@dataclass
class FusedBackend:
    """Computes what `LayerwiseBackend` does with one operator per method, for a packed float32 batch."""

    p4: Tensor  # (nodes, 4), with the beams
    scalars: Tensor  # (constituents, input_count)
    ptr: Tensor  # (jets + 1,), with the beams
    bfloat16: bool

    def compute_observables(self, irc_safe: bool) -> Observables:
        return fused.compute_observables(self.p4, self.ptr, irc_safe)

    def encode(
        self, features: Tensor, embedding: Mlp, blocks: Any, observables: Observables
    ) -> tuple[Tensor, Tensor]:
        layers = [embedding.hidden, embedding.output]
        for block in blocks:
            layers += block.to_heads, block.from_heads, block.mlp.hidden, block.mlp.output
        parameters = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
        return fused.encode(features, parameters, observables, get_constituent_ptr(self.ptr), self.bfloat16)


def _prepare_attention(
    p4: Tensor, beams: Tensor, attention: AttentionBackend, dtype: torch.dtype, irc_safe: bool
) -> Observables:
    observables = compute_observables(p4, beams, attention, dtype, irc_safe)
    attention.set_coordinates(observables.coordinates)
    return observables


def _drop_beams(values: Tensor, ptr: Tensor) -> Tensor:
    """Return the rows of `values` that are constituents or padding, without synchronising a GPU."""
    if len(ptr) == 2:  # fast path for one jet, as in an event loop
        return values[BEAM_COUNT:]
    row_index = torch.arange(len(values) - BEAM_COUNT * (len(ptr) - 1), device=ptr.device)
    jet_index = torch.searchsorted(get_constituent_ptr(ptr)[1:-1], row_index, right=True)
    return values.index_select(0, row_index + BEAM_COUNT * (jet_index + 1))


def _split_off_beams(
    p4: Tensor, scalars: Tensor, ptr: Tensor, jet_index: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the constituents' momenta and scalars, with a row per entry of `jet_index`, and the beams."""
    node_index = torch.arange(jet_index.shape[0], device=ptr.device) + BEAM_COUNT * (jet_index + 1)
    node_index = node_index.clamp(max=p4.shape[0])  # padding reads an appended row of zeros
    beams = p4[ptr[:-1, None] + torch.arange(BEAM_COUNT, device=ptr.device)]
    p4, scalars = (F.pad(values, (0, 0, 0, 1)).index_select(0, node_index) for values in (p4, scalars))
    return p4, scalars, beams


def _trim_padding(states: Tensor, batch: GraphBatch) -> Tensor:
    return states if keys.MASK in batch else states[: int(get_constituent_ptr(get_ptr(batch))[-1])]
