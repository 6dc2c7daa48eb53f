"""Networks for the algebra benchmarks. Each takes features (..., dim, channels) of its `algebra`."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal

import torch
from pydantic import Discriminator, Field, Tag
from torch import Tensor, nn

from jettag import lie
from jettag.config.schema import StrictConfig
from jettag.errors import JettagError
from jettag.lie.layers import gather_members

Width = Annotated[int, Field(gt=0, le=4096)]
BlockName = Literal["relu", "leaky", "gate", "bracket"]

FORMS = {"reln": lie.Form, "killing": lie.KillingForm, "learnable": lie.LearnableForm}
ACTIVATIONS = {"relu": lie.ReLU, "leaky": lie.LeakyReLU, "gate": lie.Gate}


@dataclass(frozen=True)
class Signature:
    """The input and output shapes of a network."""

    algebra: lie.LieAlgebra
    channels: int  # of the input
    invariant_count: int | None  # None for an equivariant output: one element of the algebra, (..., dim, 1)
    set_size: int | None = None  # if the input is a set, (..., set_size, dim, channels)


class ReLNConfig(StrictConfig):
    """The paper's network."""

    # The architecture: `reln` for the paper's network, or else `product` or `mlp`.
    kind: Literal["reln"] = "reln"
    # The number of channels in each block.
    width: Width = 256
    # The nonlinearity of each block. A block is a linear layer followed by its nonlinearity.
    blocks: tuple[BlockName, ...] = Field(default=("relu", "bracket"), min_length=1, max_length=100)
    # The invariant form: B̃, the Killing form, or B̃ with learned weights.
    form: Literal["reln", "killing", "learnable"] = "reln"
    # Append the identity matrix as an input channel. The algebra must contain it.
    identity: bool = False


class ProductConfig(StrictConfig):
    # Matrix products whose traces are the inputs of a learned polynomial. For invariant regression only.
    kind: Literal["product"]
    # The number of channels of each product.
    width: Width = 16
    # The number of product layers. Each doubles the polynomial degree.
    products: int = Field(default=2, gt=0, le=8)
    # The number of quadratic layers in the head.
    depth: int = Field(default=3, ge=0, le=8)


class MLPConfig(StrictConfig):
    # A multilayer perceptron on the flattened coordinates: the baseline without symmetry.
    kind: Literal["mlp"]
    # The number of units in each hidden layer.
    width: Width = 256
    # The number of hidden layers.
    depth: int = Field(default=3, gt=0, le=100)


def _get_kind(model: Any) -> str:
    return str(model.get("kind", "reln") if isinstance(model, dict) else getattr(model, "kind", None))


AlgebraModelConfig = Annotated[
    Annotated[ReLNConfig, Tag("reln")]
    | Annotated[ProductConfig, Tag("product")]
    | Annotated[MLPConfig, Tag("mlp")],
    Discriminator(
        _get_kind, custom_error_type="kind", custom_error_message="`kind` must be reln, product or mlp"
    ),
]


def build_network(config: AlgebraModelConfig, signature: Signature) -> nn.Module:
    """Build the network that `config.kind` selects, with the shapes of `signature`."""
    return {"reln": ReLN, "product": ProductNetwork, "mlp": MLP}[config.kind](config, signature)


class ReLN(nn.Module):
    """Equivariant blocks, then pooling if the input is a set, then a linear readout."""

    def __init__(self, config: ReLNConfig, signature: Signature) -> None:
        super().__init__()
        self.algebra = algebra = signature.algebra
        self.append_identity = config.identity
        form = FORMS[config.form](algebra)
        width = config.width
        identity = algebra.features(torch.eye(algebra.n)[None])
        self.register_buffer("identity", identity, persistent=False)
        contains_identity = torch.allclose(algebra.matrices(identity), torch.eye(algebra.n), atol=1e-6)
        if config.identity and not contains_identity:
            raise JettagError(f"The identity is not in {algebra.name}, so model.identity must be false.")
        self.encoder = lie.Stack()
        for index, block in enumerate(config.blocks):
            self.encoder.append(lie.Linear(width if index else signature.channels + config.identity, width))
            layer = lie.Bracket(algebra, width) if block == "bracket" else ACTIVATIONS[block](form, width)
            self.encoder.append(layer)
        self.pool = lie.MaxKillingPool(form, width) if signature.set_size else None
        self.head = nn.Sequential()
        readout = self.head if self.pool else self.encoder
        if signature.invariant_count is None:
            readout.append(lie.Linear(width, 1))
        else:
            readout.append(lie.Invariant(form))
            readout.append(nn.Linear(width, signature.invariant_count, bias=self.pool is None))

    def forward(self, x: Tensor, sets: Tensor | None = None) -> Tensor:
        """With indices `sets` (batch, set_size), compute `self(x[sets])` but encode each row of `x` once."""
        if self.append_identity:
            x = torch.cat([x, self.get_buffer("identity").expand_as(x[..., :1])], -1)
        x = self.encoder(x)
        if self.pool is None:
            return x
        if sets is None:
            return self.head(self.pool(x))
        argmax = self.pool.compute_scores(x)[sets].max(-2).indices
        return self.head(gather_members(x, sets.gather(-1, argmax)))


class ProductNetwork(nn.Module):
    """A polynomial in the traces of matrix products. k product layers give invariants up to degree 2ᵏ."""

    def __init__(self, config: ProductConfig, signature: Signature) -> None:
        super().__init__()
        if signature.set_size or not signature.invariant_count:
            raise JettagError("model.kind=product only computes invariants of pairs. Use another model.kind.")
        self.algebra = signature.algebra
        ambient = self.algebra.ambient
        later_products = [
            lie.Product(ambient, config.width, config.width) for _ in range(config.products - 1)
        ]
        first_product = lie.Product(self.algebra, signature.channels, config.width)
        self.products = nn.ModuleList([first_product, *later_products])
        self.trace = lie.Trace(ambient)
        trace_count = config.products * config.width
        hidden = [Quadratic(trace_count) for _ in range(config.depth)]
        self.head = nn.Sequential(*hidden, nn.Linear(trace_count, signature.invariant_count))

    def forward(self, x: Tensor) -> Tensor:
        invariants = []
        for product in self.products:
            x = product(x)
            invariants.append(self.trace(x))
        return self.head(torch.cat(invariants, -1))


class Quadratic(nn.Module):
    """x + (Ax + a)(Bx + b). A stack of these extrapolates to rare, large inputs better than an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.factors = nn.Linear(width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(x, *self.factors(x).chunk(2, -1))


class MLP(nn.Module):
    """The baseline without symmetry, on the flattened coordinates."""

    def __init__(self, config: MLPConfig, signature: Signature) -> None:
        super().__init__()
        self.algebra = signature.algebra
        self.signature = signature
        in_features = (signature.set_size or 1) * self.algebra.dim * signature.channels
        widths = [in_features, *[config.width] * config.depth]
        hidden = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU())]
        out_features = signature.invariant_count or self.algebra.dim
        self.layers = nn.Sequential(*hidden, nn.Linear(config.width, out_features))

    def forward(self, x: Tensor, sets: Tensor | None = None) -> Tensor:
        y = self.layers((x if sets is None else x[sets]).flatten(-3 if self.signature.set_size else -2))
        return y if self.signature.invariant_count else y[..., None]
