"""`top-images`: a CNN on the (η, φ) image of a jet, invariant under rotations and reflections of it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from jettag.data import keys
from jettag.data.kinematics import compute_eta
from jettag.integration import Classifier, ClassifierConfig
from jettag.kernels.layout import BEAM_COUNT
from jettag.models.base import JetNetwork, NetworkConfig
from jettag.models.batch_layout import GraphBatch, to_padded

KINEMATIC_CHANNEL_COUNT = 4
MIN_PT = 1e-6  # in GeV; keeps η finite for a particle along the beam
SCORING_CHUNK_SIZES = {"cpu": 64, "cuda": 2048}  # in jets; more would exceed the CPU's cache


class ImagesConfig(NetworkConfig, ClassifierConfig):
    name: Literal["images"] = "images"  # The jet-image network of `top-images`.
    pixels: int = Field(default=24, gt=0, le=128)  # The number of pixels along each side of the image.
    radius: float = Field(default=0.8, gt=0)  # Half the side length of the image, in η and φ.

    @model_validator(mode="after")
    def _validate_pixels(self) -> Self:
        self.compute_map_size(self.pixels)
        return self

    def build(self, input_count: int, output_count: int) -> JetImageNetwork:
        return JetImageNetwork(self, input_count, output_count)


class JetImageNetwork(JetNetwork):
    """Renders each jet as an image, and classifies it with `integration.Classifier`."""

    last_layer = "classifier.output"
    supports_cuda_graphs = False

    def __init__(self, config: ImagesConfig, input_count: int, output_count: int) -> None:
        super().__init__()
        self.config = config
        self.classifier = Classifier(
            config, KINEMATIC_CHANNEL_COUNT + input_count, config.pixels, output_count
        )

    def forward(self, batch: GraphBatch) -> Tensor:
        """Map a packed or padded `batch` to outputs (jets, output_count)."""
        inputs = to_padded(batch)
        if self.training or keys.MASK in batch:
            return self.classifier(self.render_images(*inputs))
        chunks = zip(
            *(tensor.split(SCORING_CHUNK_SIZES[tensor.device.type]) for tensor in inputs), strict=True
        )
        return torch.cat([self.classifier(self.render_images(*chunk)) for chunk in chunks])

    def prune(self, progress: float, get_batches: Callable[[], Iterable[GraphBatch]]) -> int:
        def iter_samples() -> Iterator[tuple[Tensor, Tensor]]:
            for batch in get_batches():
                yield self.render_images(*to_padded(self.append_summaries(batch))), batch[keys.LABELS]

        return self.classifier.prune(progress, iter_samples)

    def render_images(self, p4: Tensor, scalars: Tensor, mask: Tensor) -> Tensor:
        """Render padded jets as (jets, channels, pixels, pixels), centred on the pT-weighted mean of (η, φ).

        Each particle is spread bilinearly over its four nearest pixels. The channels are the distance from
        the centre, pT on a linear and on a logarithmic scale, the particle count, and each node scalar.
        """
        dtype = self.classifier.hidden.weight.dtype
        p4, scalars, mask = (tensor[:, BEAM_COUNT:].to(dtype) for tensor in (p4, scalars, mask[..., None]))
        _, px, py, pz = (p4 * mask).split(1, -1)
        jet_px, jet_py = px.sum(1, keepdim=True), py.sum(1, keepdim=True)
        pt = (px * px + py * py).sqrt().clamp(min=MIN_PT)
        phi = torch.atan2(py * jet_px - px * jet_py, px * jet_px + py * jet_py + MIN_PT**2)
        positions = torch.cat([compute_eta(pz, pt), phi], -1)
        masked_pt = pt * mask
        positions = positions - (positions * masked_pt).sum(1, keepdim=True) / masked_pt.sum(1, keepdim=True)

        side = self.config.pixels
        centres = torch.arange(side, dtype=dtype, device=pt.device) - (side - 1) / 2
        pixel_offsets = positions[..., None] * (side / 2 / self.config.radius) - centres
        row_weights, column_weights = (1 - pixel_offsets.abs()).relu().unbind(2)
        values = torch.cat([masked_pt, mask, scalars * mask], -1)
        image = row_weights.mT @ (column_weights[..., None] * values[:, :, None]).flatten(2)
        image = image.unflatten(2, (side, -1))
        pixel_pt = image[..., :1]
        distance = (centres**2 + centres[:, None] ** 2).sqrt()[..., None].expand_as(pixel_pt) / side
        channels = [distance, pixel_pt / 50, pixel_pt.log1p() / 2, image[..., 1:]]
        return torch.cat(channels, -1).permute(0, 3, 1, 2)
