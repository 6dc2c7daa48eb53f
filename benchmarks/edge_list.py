"""The speed baseline: a LorentzNet of top-reln's size, in plain torch with one tensor row per edge."""

import torch
from torch import nn

WIDTH = 48
BLOCK_COUNT = 5
SCALAR_COUNT = 2


def build_mlp(in_features):
    return nn.Sequential(
        nn.Linear(in_features, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)
    )


class Block(nn.Module):
    def __init__(self, updates_coordinates):
        super().__init__()
        self.message = build_mlp(2 * WIDTH + 2)
        self.update = build_mlp(2 * WIDTH + SCALAR_COUNT)
        self.register_buffer("metric", torch.tensor([1.0, -1, -1, -1]), persistent=False)
        self.gate = nn.Linear(WIDTH, 1)
        self.shift = (
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
            if updates_coordinates
            else None
        )

    def forward(self, h, x, scalars, receivers, senders):
        x_i, x_j = x[receivers], x[senders]
        difference = x_i - x_j
        products = torch.stack([difference.square() @ self.metric, (x_i * x_j) @ self.metric], 1)
        edges = torch.cat([h[receivers], h[senders], products.sign() * products.abs().log1p()], 1)
        messages = self.message(edges).relu()
        messages = messages * self.gate(messages).sigmoid()
        if self.shift:
            x = x.index_add(0, receivers, difference * self.shift(messages) * 1e-5)
        aggregated = torch.zeros_like(h).index_add(0, receivers, messages)
        return h + self.update(torch.cat([h, aggregated, scalars], 1)), x


class EdgeList(nn.Module):
    """Maps a batch from `to_graphs(jets, edges=True)` to logits (jets, 2)."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Linear(SCALAR_COUNT, WIDTH)
        self.head = nn.Linear(WIDTH, 2)
        self.blocks = nn.ModuleList(
            Block(updates_coordinates=k < BLOCK_COUNT - 1) for k in range(BLOCK_COUNT)
        )

    def forward(self, graphs):
        h = self.embedding(graphs.x)
        x = graphs.p4.float()
        for block in self.blocks:
            h, x = block(h, x, graphs.x, *graphs.edge_index.flip(0))
        return self.head(h.new_zeros(len(graphs.ptr) - 1, WIDTH).index_add(0, graphs.batch, h) / 100)
