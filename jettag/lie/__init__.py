"""Matrix Lie algebras, the form B̃, embeddings and adjoint-equivariant layers."""

from jettag.lie.algebra import LieAlgebra, gl, sl, so, sp, su, u
from jettag.lie.embeddings import embed_vector, embedded_gram, log_covariance, skew, unskew
from jettag.lie.equivariance import equivariance_error
from jettag.lie.forms import Form, ImaginaryForm, KillingForm, LearnableForm
from jettag.lie.layers import (
    Bracket,
    Gate,
    Invariant,
    LeakyReLU,
    Linear,
    MaxKillingPool,
    Product,
    ReLU,
    Stack,
    Trace,
)

__all__ = [
    "Bracket",
    "Form",
    "Gate",
    "ImaginaryForm",
    "Invariant",
    "KillingForm",
    "LeakyReLU",
    "LearnableForm",
    "LieAlgebra",
    "Linear",
    "MaxKillingPool",
    "Product",
    "ReLU",
    "Stack",
    "Trace",
    "embed_vector",
    "embedded_gram",
    "equivariance_error",
    "gl",
    "log_covariance",
    "skew",
    "sl",
    "so",
    "sp",
    "su",
    "u",
    "unskew",
]
