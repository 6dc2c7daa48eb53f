"""Encodes an additional collection of a jet, such as vertices or tracks, as node scalars for any network."""

import torch
from torch import Tensor, nn

HIDDEN_WIDTH = 32
SUMMARY_WIDTH = 16  # node scalars per collection


class CollectionEncoder(nn.Module):
    """A Deep Sets network: an MLP on each item, sum and max pooling, and a linear layer."""

    def __init__(self, input_count: int) -> None:
        super().__init__()
        # The per-item MLP. Model files store its weights under this name.
        self.each = nn.Sequential(
            nn.Linear(input_count, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH), nn.ReLU()
        )
        self.output = nn.Linear(2 * HIDDEN_WIDTH, SUMMARY_WIDTH)

    def forward(self, items: Tensor) -> Tensor:
        """Map `items` (jets, slots, input_count) to (jets, SUMMARY_WIDTH). Input 0 is the padding mask."""
        mask = items[..., :1]
        states = self.each(items) * mask
        # Dividing by √count keeps 1 vertex and 50 tracks on a similar scale, and still encodes the count.
        scaled_sum = states.sum(1) * mask.sum(1).clamp(min=1).rsqrt()
        return self.output(torch.cat([scaled_sum, states.amax(1)], -1))
