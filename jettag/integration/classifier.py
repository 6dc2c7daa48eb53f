"""An image classifier: a backbone, an integration layer and two dense layers."""

from collections.abc import Callable, Iterable
from typing import Annotated, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

from jettag.config.schema import StrictConfig
from jettag.integration import layers, selection
from jettag.integration.backbones import Backbone, FieldNorm, Symmetry
from jettag.integration.groups import PlaneGroup
from jettag.integration.monomials import MonomialPool, MonomialRatios, Monomials

BatchFactory = Callable[[], Iterable[tuple[Tensor, Tensor]]]  # returns batches of training images and labels
IntegrationName = Literal["mean", "max", "monomials", "local_sum", "global_sum", "mlp", "attention"]
ScaleFactor = Annotated[float, Field(ge=1, le=4)]
FieldCount = Annotated[int, Field(gt=0, le=1024)]

PRUNING_PROGRESS = (0.1, 0.2)  # the fractions of the run at which monomials are pruned
MAX_ATTENTION_SIZE = 16  # pixels a side; the memory of attention grows with the fourth power
MAX_FILTER_ENTRIES = 200_000_000


class Selection(StrictConfig):
    """The pruning schedule: `pool` monomials are pruned to half as many, and then to `keep`."""

    # The criterion that ranks monomials for pruning. With `random`, only `keep` monomials are ever drawn.
    method: Literal["random", "least_squares", "magnitude", "connectivity"] = "magnitude"
    # The initial number of monomials. It is halved after 10% of the run.
    pool: int = Field(default=20, gt=0, le=200)
    # The number of monomials that remain after 20% of the run.
    keep: int = Field(default=5, gt=0, le=50)
    # Enumerate the combinations of distances for the initial monomials, instead of drawing them at random.
    catalogue: bool = False

    def count_monomials(self, progress: float) -> int:
        """Return the number of monomials that remain after the fraction `progress` of the run."""
        pruning_count = sum(progress >= threshold for threshold in PRUNING_PROGRESS)
        if self.method == "random" or pruning_count == len(PRUNING_PROGRESS):
            return self.keep
        return max(self.keep, self.pool >> pruning_count)


class ClassifierConfig(StrictConfig):
    """The architecture of a `Classifier`. The reference of config keys describes each field."""

    # The transformations under which the network is invariant, in addition to translations.
    symmetry: Literal["none", "rotations", "rotations_and_flips", "scales"] = "rotations"
    # The number of orientations of each filter, for a symmetry with rotations.
    angles: Literal[4, 8, 16] = 8
    # The scale factors of each filter, for the symmetry `scales`.
    scales: list[ScaleFactor] = Field(default=[1, 1.41, 2], min_length=1, max_length=8)
    # The number of output fields of each convolution. A field has one channel for each orientation or scale.
    fields: list[FieldCount] = Field(default=[6, 8, 12, 16], min_length=1, max_length=16)
    # The filter size of each convolution, in pixels. An even size halves the feature map.
    kernels: list[Annotated[int, Field(gt=0, le=15)]] = [6, 3, 4, 3]
    # The layer that reduces the last feature map to invariants.
    integration: IntegrationName = "monomials"
    # The pruning of monomials, for the integration `monomials`.
    selection: Selection = Selection()
    # The number of heads, for the integration `attention`.
    heads: int = Field(default=1, gt=0, le=8)
    # The width of the hidden dense layer.
    hidden: int = Field(default=64, gt=0, le=4096)
    # The dropout probability after the hidden dense layer.
    dropout: float = Field(default=0.0, ge=0, lt=1)

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len(self.fields) != len(self.kernels):
            raise ValueError(f"needs as many `kernels` as `fields`, not {self.kernels} for {self.fields}")
        if self.symmetry == "scales" and self.integration in ("global_sum", "mlp", "attention"):
            raise ValueError("with symmetry=scales, `integration` must be monomials, local_sum, mean or max")
        for layer, kernel in enumerate(self.kernels):
            symmetry = self.get_symmetry(layer)
            element_count = len(symmetry.matrices if isinstance(symmetry, PlaneGroup) else symmetry or [1])
            channel_count = element_count * max(self.fields[layer], self.fields[max(layer - 1, 0)])
            if (channel_count * kernel) ** 2 > MAX_FILTER_ENTRIES:
                raise ValueError(f"layer {layer} uses too much memory. Lower `fields`, `kernels` or `angles`")
        return self

    def get_group(self, layer: int) -> PlaneGroup:
        """Return the rotation group of the convolution with index `layer`."""
        return PlaneGroup(self.angles, flips=self.symmetry == "rotations_and_flips")

    def get_symmetry(self, layer: int) -> Symmetry:
        """Return the `symmetry` argument of the convolution with index `layer`."""
        return {"none": None, "scales": self.scales}.get(self.symmetry, self.get_group(layer))

    def compute_map_size(self, size: int) -> int:
        """Compute the side of the last feature map for images of `size` pixels, or raise `ValueError`."""
        halvings = sum(kernel % 2 == 0 for kernel in self.kernels)
        if size % 2**halvings:
            raise ValueError(f"{size} pixels cannot be halved by each of {halvings} even `kernels`")
        if self.integration == "attention" and size >> halvings > MAX_ATTENTION_SIZE:
            raise ValueError(
                f"attention takes maps of up to {MAX_ATTENTION_SIZE} pixels a side. Use more even `kernels`"
            )
        return size >> halvings

    def build_backbone(self, channels: int) -> nn.Module:
        """Build the network from images with `channels` to feature maps with `fields[-1]` channels."""
        return Backbone(channels, self.fields, self.kernels, self.get_symmetry(0))

    def build_integration(self, map_size: int) -> layers.Integration:
        """Build the integration layer, for feature maps of `map_size` pixels a side."""
        channels = self.fields[-1]
        group = self.get_group(-1)
        pool = self.selection.count_monomials(0)
        match self.integration:
            case "mean" | "max":
                return layers.Pooling(channels, maximum=self.integration == "max")
            case "monomials" if self.symmetry == "scales":
                return MonomialRatios(channels, pool, self.selection.catalogue)
            case "monomials":
                return Monomials(channels, group, pool, catalogue=self.selection.catalogue)
            case "local_sum" if self.symmetry == "scales":
                return layers.ScaleWeightedSum(channels)
            case "local_sum":
                return layers.WeightedSum(channels, group, 3, local=True)
            case "global_sum":
                return layers.WeightedSum(channels, group, map_size)
            case "mlp":
                return layers.PatchMlp(channels, group)
            case "attention":
                return layers.SelfAttention(channels, group, map_size, self.heads)


class Classifier(nn.Module):
    """The backbone and integration layer of `config`, followed by BatchNorm and two dense layers.

    It maps images (batch, `channels`, `size`, `size`) to logits (batch, `classes`).
    """

    def __init__(self, config: ClassifierConfig, channels: int, size: int, classes: int) -> None:
        super().__init__()
        self.config = config
        self.backbone = config.build_backbone(channels)
        self.integration = config.build_integration(config.compute_map_size(size))
        self.norm = FieldNorm(self.integration.outputs)
        self.hidden = nn.Linear(self.integration.outputs, config.hidden)
        self.output = nn.Linear(config.hidden, classes)

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.hidden(self._compute_features(images)).relu()
        return self.output(F.dropout(hidden, self.config.dropout, self.training))

    def compute_invariants(self, images: Tensor) -> Tensor:
        """Compute the integration layer's output (batch, outputs) for `images`."""
        return self.integration(self.backbone(images.contiguous(memory_format=torch.channels_last)))

    def count_active_parameters(self) -> int:
        """Count the parameters that remain at the end of the pruning schedule."""
        total = sum(parameter.numel() for parameter in self.parameters())
        if not isinstance(pool := self.integration, MonomialPool):
            return total
        prunable = (pool.exponents, self.hidden.weight, *self.norm.parameters())
        per_monomial = sum(parameter.numel() for parameter in prunable) // len(pool.kept)
        return total - per_monomial * (len(pool.kept) - self.config.selection.keep)

    def prune(self, progress: float, get_batches: BatchFactory) -> int:
        """Prune monomials as scheduled for the fraction `progress` of the run. Return the total pruned.

        `get_batches` is called only if the selection method needs training data.
        """
        if not isinstance(pool := self.integration, MonomialPool):
            return 0
        if (count := self.config.selection.count_monomials(progress)) < len(pool.active_indices):
            selected = self._select_monomials(pool, count, get_batches)
            pool.keep_monomials([pool.active_indices[index] for index in selected])
        return len(pool.kept) - len(pool.active_indices)

    def _select_monomials(self, pool: MonomialPool, count: int, get_batches: BatchFactory) -> list[int]:
        """Return the `count` best monomials, as indices into `pool.active_indices`."""

        def take_active(values: Tensor) -> Tensor:
            return values.detach().unflatten(1, (len(pool.kept), -1))[:, pool.active_indices]

        weight = self.hidden.weight
        match self.config.selection.method:
            case "least_squares":
                batches = ((take_active(self._compute_features(x)), labels) for x, labels in get_batches())
                return selection.select_by_least_squares(batches, self.output.out_features, count)
            case "connectivity":
                losses = (F.cross_entropy(self(x), labels, reduction="sum") for x, labels in get_batches())
                gradient = torch.stack([torch.autograd.grad(loss, weight)[0] for loss in losses]).sum(0)
                scores = selection.score_by_connectivity(take_active(weight), take_active(gradient))
            case _:
                scores = selection.score_by_magnitude(take_active(weight))
        return scores.topk(count).indices.tolist()

    def _compute_features(self, images: Tensor) -> Tensor:
        features = self.norm(self.compute_invariants(images))
        if isinstance(pool := self.integration, MonomialPool):
            # The normalisation shifts the zeros of pruned monomials, so they are masked again.
            return (features.unflatten(1, (len(pool.kept), -1)) * pool.kept[:, None]).flatten(1)
        return features
