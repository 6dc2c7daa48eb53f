"""The thesis's image backbones, and the config that selects one.

They halve a map by 2×2 average pooling, which keeps 90° rotations exact and aliases less than a stride.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator
from torch import Tensor, nn

from jettag.experiments.images.convolutions import HarmonicConv, Modulus, Restriction, ScaleConv
from jettag.integration import ClassifierConfig, GroupConv, PlaneGroup
from jettag.integration.backbones import FieldNorm, GroupPooling


class ImageModelConfig(ClassifierConfig):
    # The convolutional network. Except in `strided`, an even entry of `kernels` means the next odd size,
    # with 2×2 average pooling.
    backbone: Literal["strided", "pooled", "harmonic", "wide_resnet"] = "strided"
    # The factor by which the image is enlarged, bilinearly, before the backbone.
    upsample: int = Field(default=1, gt=0, le=4)
    # The number of residual blocks in each stage of a Wide-ResNet: 2 for depth 16, and 4 for depth 28.
    blocks: int = Field(default=2, gt=0, le=8)
    # The dropout probability within each residual block of a Wide-ResNet.
    block_dropout: float = Field(default=0.0, ge=0, lt=1)
    # The number of orientations for each entry of `fields` in a Wide-ResNet, instead of `angles`.
    stage_angles: list[Literal[1, 2, 4, 8, 16]] = []

    @field_validator("stage_angles")
    @classmethod
    def _check_stage_angles(cls, angles: list[int], info: ValidationInfo) -> list[int]:
        is_resnet = info.data.get("backbone") == "wide_resnet"
        stage_count = len(info.data.get("fields", angles)) if is_resnet else 0
        if len(angles) not in (0, stage_count):
            raise ValueError("requires backbone=wide_resnet, and one entry for each of `fields`")
        if angles != sorted(angles, reverse=True):
            raise ValueError("cannot increase, because a stage cannot restore a broken symmetry")
        return angles

    @model_validator(mode="after")
    def _check_backbone(self) -> Self:
        if self.backbone == "harmonic" and self.symmetry != "rotations":
            raise ValueError("the harmonic backbone needs the symmetry `rotations`")
        return self

    def get_group(self, layer: int) -> PlaneGroup:
        group = super().get_group(layer)
        return PlaneGroup(self.stage_angles[layer], group.flips) if self.stage_angles else group

    def compute_map_size(self, size: int) -> int:
        return super().compute_map_size(size * self.upsample)

    def build_backbone(self, channels: int) -> nn.Module:
        if self.backbone == "strided":
            backbone = super().build_backbone(channels)
        else:
            builders = {
                "pooled": _build_pooled,
                "harmonic": _build_harmonic,
                "wide_resnet": _build_wide_resnet,
            }
            backbone = nn.Sequential(*builders[self.backbone](self, channels))
        if self.upsample == 1:
            return backbone
        return nn.Sequential(nn.Upsample(scale_factor=self.upsample, mode="bilinear"), backbone)

    def build_convolution(self, layer: int, in_fields: int, lifts: bool = False, size: int = 0) -> nn.Module:
        """Build a convolution to `fields[layer]` fields. `size` defaults to `kernels[layer]`, made odd."""
        size = size or self.kernels[layer] | 1
        if self.symmetry == "scales":
            return ScaleConv(in_fields, self.fields[layer], size, self.scales, lifts)
        return GroupConv(in_fields, self.fields[layer], size, self.get_symmetry(layer), lifts)

    def build_pooling(self, layer: int) -> nn.Module:
        """Build the 2×2 average pooling of a layer with an even kernel, and otherwise an identity."""
        return nn.Identity() if self.kernels[layer] % 2 else nn.AvgPool2d(2)


def _build_pooled(config: ImageModelConfig, channels: int) -> Iterator[nn.Module]:
    """Yield the layers of the steerable CNN of §4.4.1, or of the scale CNN of Table B.6."""
    for layer, (in_fields, fields) in enumerate(pairwise([channels, *config.fields])):
        yield config.build_convolution(layer, in_fields, lifts=layer == 0)
        yield from (FieldNorm(fields), nn.ReLU(), config.build_pooling(layer))
    yield GroupPooling(config.fields[-1])


def _build_harmonic(config: ImageModelConfig, channels: int) -> Iterator[nn.Module]:
    """Yield layers with fields of order 0 and 1. The last outputs the modulus of order 0 (§3.4)."""
    for layer, (in_fields, fields) in enumerate(pairwise([channels, *config.fields])):
        orders = 2 if layer < len(config.fields) - 1 else 1
        yield HarmonicConv(in_fields, fields, config.kernels[layer] | 1, orders, lifts=layer == 0)
        yield from (Modulus(orders * fields, keeps_phase=orders == 2), config.build_pooling(layer))


def _build_wide_resnet(config: ImageModelConfig, channels: int) -> Iterator[nn.Module]:
    """Yield a convolution, then a stage of blocks for each further entry of `fields` (Tables B.9 to B.18)."""
    yield from (config.build_convolution(0, channels, lifts=True), config.build_pooling(0))
    for stage, in_fields in enumerate(config.fields[:-1], 1):
        if config.get_symmetry(stage) != config.get_symmetry(stage - 1):
            yield (restriction := Restriction(config.get_group(stage - 1), config.get_group(stage)))
            in_fields *= restriction.coset_count
        yield config.build_pooling(stage)
        for block in range(config.blocks):
            yield ResidualBlock(config, stage, config.fields[stage] if block else in_fields)
    yield from (FieldNorm(config.fields[-1]), nn.ReLU(), GroupPooling(config.fields[-1]))


class ResidualBlock(nn.Module):
    """A pre-activation residual block: BatchNorm and a ReLU precede each convolution."""

    def __init__(self, config: ImageModelConfig, stage: int, in_fields: int) -> None:
        super().__init__()
        fields = config.fields[stage]
        self.activation = nn.Sequential(FieldNorm(in_fields), nn.ReLU())
        self.branch = nn.Sequential(
            config.build_convolution(stage, in_fields),
            FieldNorm(fields),
            nn.ReLU(),
            nn.Dropout(config.block_dropout),
            config.build_convolution(stage, fields),
        )
        self.shortcut = None if in_fields == fields else config.build_convolution(stage, in_fields, size=1)

    def forward(self, maps: Tensor) -> Tensor:
        activated = self.activation(maps)
        return self.branch(activated) + (maps if self.shortcut is None else self.shortcut(activated))
