"""Particle Transformer, ParticleNet and L-GATr-slim, from their original packages, as a `--network` file.

    jettag train top-reln-plus --network benchmarks/peers.py model.peer=part data.train=... --out RUN

All receive the particle features of top-reln-plus. With `form=packed`, BatchNorm excludes padding, and
attention pads jets in groups of similar size. `form=weaver` runs weaver's original forward pass.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

from jettag.kernels.attention.fused import compute_observables
from jettag.kernels.attention.observables import PARTICLE_FEATURE_COUNT
from jettag.kernels.layout import BEAM_COUNT
from jettag.models.batch_layout import get_constituent_indices

ENERGY_LAST = [1, 2, 3, 0]
GROUP_SIZE = 16  # jets that are padded together


class Network(nn.Module):
    beams = True
    p4_dtype = torch.float64

    def __init__(self, inputs, outputs, peer, small=False, form="packed", compiled=False, bfloat16=False):
        super().__init__()
        self.peer = PEERS[peer](PARTICLE_FEATURE_COUNT + inputs, outputs, small, form, compiled)
        self.group_size = GROUP_SIZE if form == "packed" else 1 << 30
        self.bfloat16 = bfloat16

    def forward(self, batch):
        indices = get_constituent_indices(batch.ptr)
        sizes = batch.ptr.diff() - BEAM_COUNT
        observables = compute_observables(batch.p4, batch.ptr, irc_safe=False)
        features = torch.cat([observables.particle_features, batch.x[indices]], 1)
        order = sizes.argsort(stable=True)
        starts = sizes.cumsum(0) - sizes
        # Evaluation uses no batch statistics, so it runs in chunks that fit the cache.
        chunks = [order] if self.training else order.split(2 * GROUP_SIZE)
        logits = []
        for jet_indices in chunks:
            masks = [
                torch.arange(int(group_sizes.max())) < group_sizes[:, None]
                for group_sizes in sizes[jet_indices].split(self.group_size)
            ]
            slots = torch.arange(int(sizes[jet_indices].max()))
            nodes = (starts[jet_indices, None] + slots)[slots < sizes[jet_indices, None]]
            with torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16 and self.training):
                logits.append(self.peer(features[nodes], batch.p4[indices[nodes]].float(), masks).float())
        return torch.cat(logits)[order.argsort()]


def pad_groups(values, masks):
    """Pad `values` (particles, channels) to a tensor (jets, slots, channels) for each of `masks`."""
    groups = zip(values.split([int(mask.sum()) for mask in masks]), masks, strict=True)
    return [rows.new_zeros(*mask.shape, rows.shape[1]).index_put((mask,), rows) for rows, mask in groups]


@cache
def compile_if(function, compiled, fullgraph=True):
    """Compile `function` if `compiled`. It then raises an error instead of falling back to eager mode."""
    if not compiled:
        return function
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    return torch.compile(function, dynamic=True, fullgraph=fullgraph)


def call_module(module, *arguments, **options):
    return module(*arguments, **options)


def build_weaver_transformer(features, classes, small=False, **options):
    """Build a Particle Transformer of the other models' size. These short runs need no dropout."""
    from weaver.nn.model.ParticleTransformer import ParticleTransformer

    block = {"dropout": 0, "attn_dropout": 0, "activation_dropout": 0, "ffn_ratio": 2}
    width, heads, layers = (32, 2, 3) if small else (64, 4, 4)
    return ParticleTransformer(
        features,
        classes,
        embed_dims=(width, width),
        pair_embed_dims=(width // 4, width // 4),
        num_heads=heads,
        num_layers=layers,
        num_cls_layers=1,
        block_params=block,
        cls_block_params=block,
        **options,
    )


class Transformer(nn.Module):
    def __init__(self, features, classes, small, form, compiled):
        super().__init__()
        self.network = build_weaver_transformer(features, classes, small, compile_model=compiled)
        self.form = form
        self.compiled = compiled

    def forward(self, features, p4, masks):
        network = self.network
        run = compile_if(call_module, self.compiled)
        p4 = p4[:, ENERGY_LAST]
        if self.form == "weaver":  # its trimmer is a graph break by design
            (x,), (v,) = pad_groups(features, masks), pad_groups(p4, masks)
            return compile_if(call_module, self.compiled, fullgraph=False)(
                network, x.mT, v.mT, masks[0][:, None]
            )
        triangles = [(mask[:, :, None] & mask[:, None]).tril() for mask in masks]
        pairs = [triangle.nonzero().unbind(1) for triangle in triangles]
        pair_momenta = [
            (v[jet, i], v[jet, j]) for v, (jet, i, j) in zip(pad_groups(p4, masks), pairs, strict=True)
        ]
        left, right = (torch.cat(side).T[None].contiguous() for side in zip(*pair_momenta, strict=True))
        biases = compile_if(embed_pairs, self.compiled)(network.pair_embed, left, right)[0].T
        states = pad_groups(network.embed(features.T[None])[0], masks)
        logits = []
        biases = biases.split([len(jet) for jet, _, _ in pairs])
        for x, mask, (jet, i, j), values in zip(states, masks, pairs, biases, strict=True):
            bias = values.new_zeros(*mask.shape, mask.shape[1], values.shape[1])
            bias[jet, i, j] = values
            bias[jet, j, i] = values
            bias = bias.permute(0, 3, 1, 2).contiguous()
            for block in network.blocks:
                x = run(block, x, x_cls=None, padding_mask=~mask, attn_mask=bias)
            logits.append(network.fc(network._forward_aggregator(x, ~mask)))
        return torch.cat(logits)


def embed_pairs(embedding, left, right):
    x = embedding.pairwise_lv_fts(left, right)
    for layer in embedding.embed:  # torch would compile a convolution again for each number of pairs
        x = layer.weight[..., 0] @ x + layer.bias[:, None] if isinstance(layer, nn.Conv1d) else layer(x)
    return x


class ParticleNet(nn.Module):
    """ParticleNet-Lite if `small`, and otherwise ParticleNet with half the published widths."""

    def __init__(self, features, classes, small, form, compiled):
        from weaver.nn.model.ParticleNet import ParticleNet

        super().__init__()
        blocks = [(7, (w,) * 3) for w in (32, 64)] if small else [(16, (w,) * 3) for w in (32, 64, 128)]
        dense = [(128 if small else 256, 0.0)]
        self.network = ParticleNet(features, classes, blocks, dense, use_fusion=False, compile_model=compiled)
        self.form = form
        self.compiled = compiled
        if form == "packed":  # as matrices, Muon trains them too
            for layer in self.network.modules():
                if isinstance(layer, nn.Conv1d | nn.Conv2d):
                    layer.weight = nn.Parameter(layer.weight.detach().flatten(1))

    def forward(self, features, p4, masks):
        network = self.network
        direction = p4[:, 1:] / p4[:, 1:3].norm(dim=1, keepdim=True)
        points = torch.cat([direction[:, :2], direction[:, 2:].asinh()], 1)  # cos φ, sin φ and η
        if self.form == "weaver":
            padding = (0, max(0, 17 - masks[0].shape[1]))  # it needs more slots than neighbours
            (coordinates,), (x,) = pad_groups(points, masks), pad_groups(features, masks)
            inputs = (F.pad(tensor, padding) for tensor in (coordinates.mT, x.mT, masks[0][:, None]))
            return compile_if(call_module, self.compiled, fullgraph=False)(network, *inputs)
        x = network.bn_fts(features)
        for block in network.edge_convs:
            x = points = compile_if(apply_edge_conv, self.compiled)(
                block, x, find_neighbours(points, masks, block.k)
            )
        means = [
            tensor.sum(1) / mask.sum(1, keepdim=True)
            for tensor, mask in zip(pad_groups(x, masks), masks, strict=True)
        ]
        return network.fc(torch.cat(means))


@torch.no_grad()
def find_neighbours(points, masks, k):
    """Return the row indices (particles, k) of the nearest neighbours, padded with the particle itself."""
    indices = []
    first_row = 0
    for coordinates, mask in zip(pad_groups(points.float(), masks), masks, strict=True):
        distances = torch.cdist(coordinates, coordinates).masked_fill(~mask[:, None], torch.inf)
        distances = F.pad(distances, (0, max(0, k + 1 - mask.shape[1])), value=torch.inf)
        nearest, slots = (tensor[..., 1:] for tensor in distances.topk(k + 1, largest=False))
        slots = slots.where(nearest.isfinite(), torch.arange(mask.shape[1])[:, None])
        sizes = mask.sum(1)
        indices.append((slots + (first_row + sizes.cumsum(0) - sizes)[:, None, None])[mask])
        first_row += int(sizes.sum())
    return torch.cat(indices)


def apply_edge_conv(block, x, nearest):
    # The first layer is linear, so it runs on particles.
    receiver_weight, difference_weight = block.convs[0].weight.chunk(2, 1)
    neighbour_terms = F.embedding(nearest, F.linear(x, difference_weight))
    edges = F.linear(x, receiver_weight - difference_weight)[:, None] + neighbour_terms
    edges = apply_batch_norm(block.bns[0], edges.flatten(0, 1)).relu()
    for layer, norm in zip(block.convs[1:], block.bns[1:], strict=True):
        edges = apply_batch_norm(norm, F.linear(edges, layer.weight)).relu()
    shortcut = block.sc_bn(F.linear(x, block.sc.weight)) if block.sc else x
    return (shortcut + edges.unflatten(0, nearest.shape).mean(1)).relu()


def apply_batch_norm(norm, rows):
    return F.batch_norm(rows, norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.training)


class SlimNetwork(nn.Module):
    """The beams and the time direction are three more tokens. The logits are a mean over tokens."""

    def __init__(self, features, classes, small=False, form="packed", compiled=False):
        from lgatr import LGATrSlim

        super().__init__()
        self.compiled = compiled
        self.network = LGATrSlim(
            num_blocks=3 if small else 4,
            in_v_channels=1,
            out_v_channels=0,
            hidden_v_channels=8 if small else 16,
            in_s_channels=features + 1,
            out_s_channels=classes,
            hidden_s_channels=32 if small else 64,
            num_heads=2 if small else 4,
        )

    def forward(self, features, p4, masks):
        groups = zip(pad_groups(p4, masks), pad_groups(features, masks), masks, strict=True)
        return torch.cat([self.forward_padded(*group) for group in groups])

    def forward_padded(self, p4, features, mask):
        references = p4.new_tensor([[1.0, 0, 0, 1], [1, 0, 0, -1], [1, 0, 0, 0]])
        vectors = torch.cat([references.expand(p4.shape[0], 3, 4), p4 / 20], 1)[:, :, None]
        scalars = F.pad(F.pad(features, (1, 0), value=1.0), (0, 0, 3, 0))
        mask = F.pad(mask.float(), (3, 0), value=1.0)
        bias = (mask[:, None, None] - 1) * 1e9
        _, outputs = compile_if(call_module, self.compiled)(self.network, vectors, scalars, attn_mask=bias)
        return (outputs * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


PEERS = {"part": Transformer, "particlenet": ParticleNet, "slim": SlimNetwork}
