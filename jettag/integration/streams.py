"""A classification head on the features of several networks (Eq. 5.6 and Table 5.5)."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

Head = Literal["map", "map_all", "concatenate"]


class MultiStream(nn.Module):
    """Combine the features of `streams` into logits (batch, `classes`).

    The last linear layer of each stream, named in `last_layers`, is removed in place. The streams are frozen,
    except those whose indices are in `fresh`. With `head="map"`, the other streams' features are mapped
    linearly to the width of the first, and averaged with softmax weights for each channel. `"map_all"` also
    maps the first stream's features, and `"concatenate"` concatenates all features.
    """

    def __init__(
        self,
        streams: Sequence[nn.Module],
        last_layers: Sequence[str],
        classes: int,
        head: Head = "map",
        fresh: Collection[int] = (),
    ) -> None:
        super().__init__()
        self.streams = nn.ModuleList(streams)
        self.head = head
        self.frozen_streams = [stream for index, stream in enumerate(streams) if index not in fresh]
        widths = []
        for stream, name in zip(streams, last_layers, strict=True):
            widths.append(stream.get_parameter(f"{name}.weight").shape[1])
            stream.set_submodule(name, _Identity())
        for stream in self.frozen_streams:
            stream.requires_grad_(False).eval()
        if head != "concatenate":
            self.maps = nn.ModuleList(
                nn.Linear(width, widths[0], bias=False) if index or head == "map_all" else _Identity()
                for index, width in enumerate(widths)
            )
            self.log_weights = nn.Parameter(torch.zeros(len(streams), widths[0]))
        self.output = nn.Linear(sum(widths) if head == "concatenate" else widths[0], classes)

    def load_streams(self, state_dicts: Sequence[Mapping[str, Tensor]]) -> None:
        """Load each stream from the state dict of its complete network. The removed last layer is ignored."""
        for stream, state in zip(self.streams, state_dicts, strict=True):
            stream.load_state_dict({name: state[name] for name in stream.state_dict()})

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for stream in self.frozen_streams:
            stream.eval()
        return self

    def forward(self, inputs: Any) -> Tensor:
        return self.combine_features([stream(inputs) for stream in self.streams])

    def combine_features(self, features: Sequence[Tensor]) -> Tensor:
        """Compute logits (batch, classes) from each stream's `features` (batch, width)."""
        if self.head == "concatenate":
            return self.output(torch.cat(list(features), 1))
        mapped = torch.stack([layer(x) for layer, x in zip(self.maps, features, strict=True)], 1)
        return self.output((mapped * self.log_weights.softmax(0)).sum(1))


class _Identity(nn.Module):
    """An identity that, unlike `nn.Identity`, accepts the keyword arguments of the layer it replaces."""

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        return x
