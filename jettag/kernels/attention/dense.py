"""The attention of `reference` in standard operators on tiles, with a softmax across a receiver's tiles."""

import torch
from torch import Tensor

from jettag.kernels.attention.reference import SCORE_SCALE, AttentionBackend, compute_pair_features
from jettag.kernels.layout import HEAD_DIM, PackedLayout, TileLayout


class TiledAttention(PackedLayout, AttentionBackend):
    """For a packed batch on any device. `tiles` come from `build_tiles`."""

    def __init__(self, ptr: Tensor, node_count: int, tiles: Tensor) -> None:
        super().__init__(ptr, node_count)
        self.tiles = TileLayout(tiles, node_count)

    def set_coordinates(self, coordinates: Tensor) -> None:
        receiver = self.tiles.gather(coordinates, self.tiles.receivers).permute(2, 0, 1)
        sender = self.tiles.gather(coordinates, self.tiles.senders).permute(2, 0, 1)
        self.features = compute_pair_features(receiver[..., None], sender[:, :, None])
        self.bias = torch.where(self.tiles.mask, sender[5, :, None], -1e30)[:, :, None]

    def attend(self, qkv: Tensor) -> Tensor:
        tiles = self.tiles
        queries, keys_and_values = qkv.unflatten(1, (-1, 2, 2, HEAD_DIM)).unbind(2)
        query, pair_query = tiles.gather(queries * SCORE_SCALE, tiles.receivers).unbind(3)
        key, value = tiles.gather(keys_and_values, tiles.senders).transpose(1, 2).unbind(3)
        # (tiles, receivers, heads, senders)
        scores = pair_query @ self.features + self.bias + (query.transpose(1, 2) @ key.mT).transpose(1, 2)
        # The maximum score of each receiver and head starts from the sink's score, 0.
        tile_max = scores.detach().amax(-1).flatten(0, 1)
        index = tiles.receivers.reshape(-1, 1).expand_as(tile_max)
        max_score = tile_max.new_zeros(tiles.node_count, tile_max.shape[1])
        max_score = max_score.scatter_reduce_(0, index, tile_max, "amax")[..., None]
        probs = (scores - tiles.gather(max_score, tiles.receivers)).exp()
        attended = (probs.transpose(1, 2) @ value).transpose(1, 2), probs @ self.features.mT
        sums = tiles.scatter_add(torch.cat([*attended, probs.sum(-1, keepdim=True)], -1), tiles.receivers)
        numerator, denominator = sums.split(2 * HEAD_DIM, -1)
        return (numerator / (denominator + (-max_score).exp())).flatten(1)
