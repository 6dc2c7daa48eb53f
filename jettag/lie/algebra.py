"""Matrix Lie algebras and the invariant form B̃. Equation numbers refer to the Reductive Lie Neurons paper.

Capital letters denote matrices (..., n, n). Coordinates have shape (..., dim), and features, which the layers
take, have shape (..., dim, channels). Both are real even if the matrices are complex. Every method computes
in the dtype and on the device of its arguments.
"""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from itertools import combinations, combinations_with_replacement, permutations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jettag.errors import JettagError
from jettag.lie.bilinear import Bilinear, Constant

MAX_DIM = 256  # limits the memory of the dim³ structure constants
TOLERANCE = 1e-6  # relative; accepts a basis that was rounded to float32
ZERO_THRESHOLD = 1e-14  # relative; smaller structure constants are rounding errors

SparseMatrix = Mapping[Any, complex]  # a sparse matrix: (row, column) -> value


class LieAlgebra:
    """The Lie algebra spanned over the reals by `basis`: real or complex matrices Eᵢ of shape (dim, n, n).

    The matrices must be linearly independent and closed under the bracket, and B̃ must be non-degenerate on
    their span. `name` identifies the algebra in messages. Float64 attributes: `gram[i, j]` is Re B̃(Eᵢ, Eⱼ),
    and `structure_constants[k, i, j]` is coordinate k of [Eᵢ, Eⱼ].
    """

    def __init__(self, basis: Any, name: str = "custom") -> None:
        self.name = name
        self.basis = _validate_basis(basis)
        self.dim, self.n = self.basis.shape[:2]
        self.complex = self.basis.is_complex()
        entries = self.flatten_entries(self.basis)
        self._norms = entries.norm(dim=1).clamp_min(torch.finfo(torch.float64).tiny)
        directions = entries / self._norms[:, None]  # so that no check depends on scale
        _, singular_values, orthonormal_basis = torch.linalg.svd(directions, full_matrices=False)
        if len(singular_values) < self.dim or singular_values[-1] < TOLERANCE:
            raise JettagError("`basis` is linearly dependent. Remove the matrices that the others span.")
        self._hat = Constant(entries)
        self._vee = Constant(torch.linalg.pinv(directions) / self._norms)
        self.structure_constants = self._compute_structure_constants()
        self.feature_bracket = Bilinear(self.structure_constants)
        self.gram = self.form(self.basis[:, None], self.basis).real
        frame = self._unflatten_entries(orthonormal_basis)
        if torch.linalg.eigvalsh(self.form(frame[:, None], frame).real).abs().min() < TOLERANCE:
            raise JettagError(
                "The form B̃ is degenerate on the span of `basis`, as on any non-reductive algebra. "
                f"Use a larger algebra, such as {_format_name('gl', self.n, self.complex)}."
            )

    def __repr__(self) -> str:
        return f"LieAlgebra({self.name}, dim={self.dim})"

    def hat(self, x: Tensor) -> Tensor:
        """Convert coordinates `x` (..., dim) to matrices Σᵢ xᵢEᵢ, (..., n, n)."""
        check_shape(self.name, x, self.dim)
        return self._unflatten_entries(x @ self._hat.cast_like(x))

    def vee(self, X: Tensor) -> Tensor:
        """Convert matrices `X` (..., n, n) to coordinates (..., dim), projecting them onto the algebra."""
        entries = self.flatten_entries(X)
        return entries @ self._vee.cast_like(entries)

    def flatten_entries(self, X: Tensor) -> Tensor:
        """Flatten `X` (..., n, n) to coordinates of `ambient`: row-major, real before imaginary parts."""
        check_shape(self.name, X, self.n, self.n)
        if not self.complex:
            return X.flatten(-2)
        return torch.stack([X.real, X.imag if X.is_complex() else torch.zeros_like(X)], -1).flatten(-3)

    @property
    def ambient(self) -> LieAlgebra:
        """The algebra gl(n), real or complex like the basis, which contains all matrix products."""
        return gl(self.n, complex=True) if self.complex else gl(self.n)

    def features(self, X: Tensor) -> Tensor:
        """Convert matrices `X` (..., channels, n, n) to features (..., dim, channels)."""
        check_shape(self.name, X, "channels", self.n, self.n)
        return self.vee(X).mT

    def matrices(self, x: Tensor) -> Tensor:
        """Convert features `x` (..., dim, channels) to matrices (..., channels, n, n)."""
        self.check_features(x)
        return self.hat(x.mT)

    def lift(self, x: Tensor) -> Tensor:
        """Convert features `x` (..., dim, channels) to the features of the same matrices in `ambient`."""
        self.check_features(x)
        return self._hat.cast_like(x).T @ x

    def check_features(self, x: Tensor) -> None:
        """Raise `JettagError` unless `x` is a tensor of shape (..., dim, channels)."""
        check_shape(self.name, x, self.dim, "channels")

    def bracket(self, X: Tensor, Y: Tensor) -> Tensor:
        """Compute the commutator [X, Y] = XY − YX of matrices (..., n, n)."""
        return X @ Y - Y @ X

    def form(self, X: Tensor, Y: Tensor) -> Tensor:
        """Compute the indefinite form B̃(X, Y) = 2n·tr(XY) − tr X·tr Y (Eq. 2) of matrices (..., n, n)."""
        check_shape(self.name, X, self.n, self.n)
        check_shape(self.name, Y, self.n, self.n)
        return 2 * self.n * torch.einsum("...ij,...ji->...", X, Y) - trace(X) * trace(Y)

    def adjoint(self, g: Tensor, x: Tensor) -> Tensor:
        """Compute the features of g·X·g⁻¹. `g` (..., n, n) broadcasts against `x` (..., dim, channels)."""
        check_shape(self.name, g, self.n, self.n)
        g = g[..., None, :, :]
        X = self.matrices(x)
        return self.features(g.to(X) @ X @ g.inverse().to(X))

    def sample(self, *shape: int, scale: float = 0.5, rng: np.random.Generator | int | None = None) -> Tensor:
        """Draw float64 coordinates (*shape, dim), uniform in ±`scale`.

        `rng` is a NumPy generator or a seed. By default, torch's global generator is used.
        """
        size = (*shape, self.dim)
        if rng is None:
            return torch.empty(size, dtype=torch.float64).uniform_(-scale, scale)
        return torch.from_numpy(np.random.default_rng(rng).uniform(-scale, scale, size))

    def sample_group(
        self, *shape: int, scale: float = 0.5, rng: np.random.Generator | int | None = None
    ) -> Tensor:
        """Draw double-precision group elements exp(H), (*shape, n, n), with H distributed as in `sample`."""
        return torch.linalg.matrix_exp(self.hat(self.sample(*shape, scale=scale, rng=rng)))

    @cached_property
    def killing_gram(self) -> Tensor:
        """The Gram matrix tr(ad Eᵢ · ad Eⱼ) of the Killing form, (dim, dim). It is zero on the centre."""
        return torch.einsum("kil,ljk->ij", self.structure_constants, self.structure_constants)

    @cached_property
    def centre_gram(self) -> Tensor:
        """The centre's term of `gram`, (dim, dim). The remainder is the term of the semisimple ideal."""
        # In a reductive algebra the centre is the kernel of the Killing form.
        values, vectors = torch.linalg.eigh(self.killing_gram / self._norms / self._norms[:, None])
        centre = vectors[:, values.abs() < TOLERANCE**2] / self._norms[:, None]
        lowered = self.gram @ centre
        return lowered @ torch.linalg.solve(centre.T @ lowered, lowered.T)

    def _unflatten_entries(self, entries: Tensor) -> Tensor:
        if self.complex:
            entries = torch.complex(entries[..., 0::2], entries[..., 1::2])
        return entries.unflatten(-1, (self.n, self.n))

    def _compute_structure_constants(self) -> Tensor:
        brackets = torch.stack([self.bracket(element, self.basis) for element in self.basis])
        constants = self.vee(brackets)
        norm_products = self._norms[:, None] * self._norms
        residuals = self.flatten_entries(brackets - self.hat(constants)).norm(dim=-1) / norm_products
        if residuals.max() > TOLERANCE:
            i, j = divmod(int(residuals.argmax()), self.dim)
            raise JettagError(
                f"`basis` does not close: the bracket of matrices {i} and {j} lies outside its span. "
                "Add that bracket to the basis, or specify the entries with more digits."
            )
        # Exact zeros keep the constants sparse.
        constants[constants.abs() * self._norms < ZERO_THRESHOLD * norm_products[..., None]] = 0
        return constants.permute(2, 0, 1).contiguous()


def check_shape(caller: str, values: Tensor, *suffix: int | str) -> None:
    """Raise `JettagError` unless `values` is a tensor whose shape ends in `suffix`.

    A string in `suffix` matches any size. `caller` is the subject of the message.
    """
    if not isinstance(values, Tensor):
        raise JettagError(f"{caller} requires a tensor, not {type(values).__name__}. Use torch.as_tensor.")
    for axis, size in enumerate(suffix, -len(suffix)):
        if values.ndim < -axis or (isinstance(size, int) and values.shape[axis] != size):
            expected = ", ".join(map(str, suffix))
            raise JettagError(f"{caller} requires the shape (..., {expected}), not {tuple(values.shape)}.")


def require_algebra(algebra: LieAlgebra) -> LieAlgebra:
    if not isinstance(algebra, LieAlgebra):
        raise JettagError(f"The first argument must be an algebra, such as lie.sl(3), not {algebra!r}.")
    return algebra


def trace(X: Tensor) -> Tensor:
    """Compute the traces (...) of matrices `X` (..., n, n)."""
    return X.diagonal(dim1=-2, dim2=-1).sum(-1)


@cache
def gl(n: int, /, complex: bool = False) -> LieAlgebra:
    """The algebra of all `n`×`n` matrices, with complex entries if `complex`.

    The coordinates are the entries in row-major order. A complex entry has two: real, then imaginary.
    """
    name = _format_name("gl", n, complex)
    _check_dim(name, n * abs(n) * (1 + complex))
    return _build_algebra(name, n, [{(i, j): 1} for i in range(n) for j in range(n)], complex)


@cache
def sl(n: int, /, complex: bool = False) -> LieAlgebra:
    """The algebra of traceless `n`×`n` matrices, with complex entries if `complex`.

    The coordinates are the off-diagonal entries, then the diagonal entries except the last.
    """
    name = _format_name("sl", n, complex)
    _check_dim(name, (n * abs(n) - 1) * (1 + complex))
    off_diagonal = [{entry: 1} for entry in permutations(range(n), 2)]
    return _build_algebra(name, n, off_diagonal + _list_traceless_diagonals(n, 1), complex)


@cache
def u(n: int, /) -> LieAlgebra:
    """The algebra of anti-Hermitian `n`×`n` matrices, X† = −X.

    The coordinates are the complex entries above the diagonal, then the imaginary parts of the diagonal.
    """
    _check_dim(f"u({n})", n * abs(n))
    return _build_algebra(f"u({n})", n, _list_anti_hermitian_pairs(n) + [{(i, i): 1j} for i in range(n)])


@cache
def su(n: int, /) -> LieAlgebra:
    """The algebra of traceless anti-Hermitian `n`×`n` matrices: the coordinates of u(n) except the last."""
    _check_dim(f"su({n})", n * abs(n) - 1)
    return _build_algebra(f"su({n})", n, _list_anti_hermitian_pairs(n) + _list_traceless_diagonals(n, 1j))


@cache
def sp(n: int, /) -> LieAlgebra:
    """The algebra of `n`×`n` matrices [[A, B], [C, −Aᵀ]] with symmetric B and C. `n` must be even.

    The coordinates are the entries of A, then the upper triangles of C and of B.
    """
    if n % 2:
        raise JettagError(f"sp({n}): `n` is the matrix size and must be even, as in sp(4).")
    _check_dim(f"sp({n})", n * abs(n + 1) // 2)
    half = n // 2
    upper = list(combinations_with_replacement(range(half), 2))
    a = [{(i, j): 1, (half + j, half + i): -1} for i in range(half) for j in range(half)]
    c = [{(half + i, j): 1, (half + j, i): 1} for i, j in upper]
    b = [{(i, half + j): 1, (j, half + i): 1} for i, j in upper]
    return _build_algebra(f"sp({n})", n, a + c + b)


@cache
def so(p: int, q: int = 0) -> LieAlgebra:
    """The algebra of matrices with Xᵀη + ηX = 0, for the metric η with `p` plus signs, then `q` minus signs.

    The coordinates are ordered and signed so that so(3).hat(v)·w = v × w.
    """
    name = f"so({p},{q})" if q else f"so({p})"
    n = p + q
    _check_dim(name, n * (n - 1) // 2 if min(p, q) >= 0 else 0)
    planes = reversed(list(combinations(range(n), 2)))
    signs = [(i, j, (-1) ** (i + j)) for i, j in planes]
    elements = [{(i, j): sign, (j, i): sign if i < p <= j else -sign} for i, j, sign in signs]
    return _build_algebra(name, n, elements)


def _format_name(family: str, n: int, is_complex: bool) -> str:
    return f"{family}({n}, complex=True)" if is_complex else f"{family}({n})"


def _list_traceless_diagonals(n: int, unit: complex) -> list[SparseMatrix]:
    return [{(i, i): unit, (n - 1, n - 1): -unit} for i in range(n - 1)]


def _list_anti_hermitian_pairs(n: int) -> list[SparseMatrix]:
    return [{(i, j): z, (j, i): -z.conjugate()} for i, j in combinations(range(n), 2) for z in (1, 1j)]


def _build_algebra(
    name: str, n: int, elements: Sequence[SparseMatrix], complexify: bool = False
) -> LieAlgebra:
    """Build the span of sparse `elements`. If `complexify`, each is followed by i times itself."""
    basis = np.zeros((len(elements), n, n), complex)
    for matrix, entries in zip(basis, elements, strict=True):
        for index, value in entries.items():
            matrix[index] = value
    return LieAlgebra([z * matrix for matrix in basis for z in (1, 1j)] if complexify else basis, name)


def _check_dim(name: str, dim: int) -> None:
    if not 0 < dim <= MAX_DIM:
        raise JettagError(f"{name}: the dimension must be from 1 to {MAX_DIM}, not {dim}.")


def _validate_basis(basis: Any) -> Tensor:
    shape_message = "`basis` must be square matrices of equal size, with shape (dim, n, n)."
    try:
        matrices = np.stack([np.asarray(matrix) for matrix in basis]).astype(np.complex128)
    except TypeError, ValueError:
        raise JettagError(shape_message) from None
    if matrices.ndim != 3 or matrices.shape[1] != matrices.shape[2]:
        raise JettagError(f"{shape_message} It has shape {matrices.shape}.")
    _check_dim("`basis`", len(matrices))
    if not np.isfinite(matrices).all():
        raise JettagError("`basis` has an entry that is NaN or infinite.")
    return torch.from_numpy(matrices if matrices.imag.any() else matrices.real.copy())
