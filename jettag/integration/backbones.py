"""Small convolutional networks that are equivariant under rotations, flips or rescaling of the image."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jettag.integration.groups import PlaneGroup, build_filter_basis, scalings
from jettag.runtime.norm import MomentNorm

Symmetry = PlaneGroup | Sequence[float] | None  # a group, scale factors, or None for translations only


class GroupConv(nn.Module):
    """A steerable convolution from `inputs` fields to `fields` fields, with filters of `size` pixels.

    `symmetry` is a `PlaneGroup`, a sequence of scale factors, or None for a plain convolution. A field has
    one channel for each element of the symmetry, so the output is (batch, elements · fields, rows, columns).
    With `lifts`, the input is a plain image with `inputs` channels. Scales do not mix. An even `size` halves
    the map: the filter is centred between pixels, which keeps 90° rotations exact, unlike an odd filter.
    """

    basis: Tensor
    quotients: Tensor

    def __init__(self, inputs: int, fields: int, size: int, symmetry: Symmetry, lifts: bool = False) -> None:
        super().__init__()
        if symmetry is None:
            basis = torch.eye(size * size).view(1, -1, size, size)
        elif isinstance(symmetry, PlaneGroup):
            basis = build_filter_basis(symmetry.matrices, size)
        else:
            basis = build_filter_basis(scalings(torch.tensor(symmetry, dtype=torch.float64)), size)
        quotients = torch.zeros(len(basis), 1, dtype=torch.int64)
        if isinstance(symmetry, PlaneGroup) and not lifts:
            quotients = symmetry.quotients
        self.stride = 2 - size % 2
        self.groups = 1 if lifts else len(basis) // quotients.shape[1]
        self.register_buffer("basis", basis.float(), persistent=False)
        self.register_buffer("quotients", quotients, persistent=False)
        self.weight = nn.Parameter(torch.empty(fields, inputs, quotients.shape[1], basis.shape[1]))
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)

    def forward(self, maps: Tensor) -> Tensor:
        weights = self.weight.permute(2, 0, 1, 3).index_select(0, self.quotients.flatten())
        filters = torch.einsum("ghoin,gnrc->gorchi", weights.unflatten(0, self.quotients.shape), self.basis)
        channels_last = filters.flatten(4).flatten(0, 1).permute(0, 3, 1, 2)
        padding = (self.basis.shape[-1] - 1) // 2
        return F.conv2d(maps, channels_last, None, self.stride, padding, groups=self.groups)


class Backbone(nn.Module):
    """A stack of `GroupConv`, BatchNorm and ReLU, followed by the maximum over the elements of `symmetry`.

    Layer k has `fields[k]` fields and filters of `kernels[k]` pixels. It maps images (batch, `inputs`, size,
    size) to (batch, `fields[-1]`, side, side), where each even kernel halves the side.
    """

    def __init__(
        self, inputs: int, fields: Sequence[int], kernels: Sequence[int], symmetry: Symmetry
    ) -> None:
        super().__init__()
        shapes = zip([inputs, *fields], fields, kernels, strict=False)
        convolutions = (GroupConv(*shape, symmetry, lifts=layer == 0) for layer, shape in enumerate(shapes))
        self.convolutions = nn.ModuleList(convolutions)
        self.norms = nn.ModuleList(FieldNorm(count) for count in fields)
        self.outputs = fields[-1]
        self.pooling = GroupPooling(self.outputs)

    def forward(self, maps: Tensor) -> Tensor:
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            maps = norm(convolution(maps)).relu_()
        return self.pooling(maps)


class GroupPooling(nn.Module):
    """The maximum over the elements, from (batch, elements · `field_count`, rows, columns) to the fields."""

    def __init__(self, field_count: int) -> None:
        super().__init__()
        self.field_count = field_count

    def forward(self, maps: Tensor) -> Tensor:
        # The convolutions return channels-last memory, in which the elements are contiguous.
        return maps.permute(0, 2, 3, 1).unflatten(3, (-1, self.field_count)).amax(3).permute(0, 3, 1, 2)


class FieldNorm(MomentNorm):
    """BatchNorm on (batch, elements · fields, ...), with one mean and variance for each field."""

    def forward(self, values: Tensor) -> Tensor:  # type: ignore[override]
        channels_last = values.movedim(1, -1)
        element_count = values.shape[1] // len(self.weight)
        if self.training:
            rows = channels_last.flatten(0, -2)
            count = rows.new_full((), len(rows) * element_count, dtype=torch.float64)
            sums = (power.sum(0).double().view(element_count, -1).sum(0) for power in (rows, rows.square()))
            scale, shift = self.compute_batch_affine(count, *sums)
        else:
            scale, shift = self.compute_running_affine()
        normalised = torch.addcmul(shift.repeat(element_count), channels_last, scale.repeat(element_count))
        return normalised.movedim(-1, 1)
