"""Test algebras, with group elements and an action that are independent of jettag's sampler, exp and vee."""

from dataclasses import dataclass

import numpy as np
import torch

from jettag import lie

rng = np.random.default_rng(0)


def draw_general(n):
    return np.eye(n) + 0.4 * rng.normal(size=(n, n)) / n**0.5


def draw_symplectic(n):
    half = n // 2
    a, b, c = (draw_general(half) for _ in range(3))
    identity = np.eye(half)
    zero = np.zeros((half, half))
    shears = np.block([[identity, (b + b.T) / 2], [zero, identity]]) @ np.block(
        [[identity, zero], [(c + c.T) / 2, identity]]
    )
    return shears @ np.block([[a, zero], [zero, np.linalg.inv(a).T]])


def draw_orthogonal(p, q):
    """Three reflections, so the result lies outside the identity's component."""
    eta = np.diag([1.0] * p + [-1.0] * q)
    g = np.eye(p + q)
    for axis in rng.integers(p + q, size=3):
        v = np.eye(p + q)[axis] + rng.uniform(-0.35, 0.35, p + q)
        g = g - 2 * np.outer(v, v @ eta @ g) / (v @ eta @ v)
    return g


def to_real_matrix(matrix):
    return np.block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])


def draw_unitary(n):
    return np.linalg.qr(rng.normal(size=(n, n)) + 1j * rng.normal(size=(n, n)))[0]


PAULI = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
# u(2), in a basis that is not orthogonal and mixes the centre with the rest.
U2 = lie.LieAlgebra(
    np.einsum("ij,jab->iab", draw_general(4), [to_real_matrix(1j * s) for s in PAULI]), "real u(2)"
)


@dataclass
class Group:
    algebra: lie.LieAlgebra
    elements: list

    def act(self, g, x):
        basis = self.algebra.basis.numpy()
        columns = (
            to_real_matrix(matrices).reshape(len(basis), -1).T
            for matrices in (basis, g @ basis @ np.linalg.inv(g))
        )
        return torch.from_numpy(np.linalg.lstsq(*columns)[0]) @ x

    def act_on_matrices(self, g, x):
        return Group(self.algebra.ambient, []).act(g, x)


GROUPS = {
    algebra.name: Group(algebra, [draw() for _ in range(3)])
    for algebra, draw in [
        (lie.gl(2), lambda: 3 * draw_general(2)),
        (lie.gl(3), lambda: -draw_general(3)),
        (lie.gl(5), lambda: draw_general(5)),
        (lie.sl(2), lambda: draw_general(2)),
        (lie.sl(3), lambda: draw_general(3)),
        (lie.sp(4), lambda: draw_symplectic(4)),
        (lie.sp(6), lambda: draw_symplectic(6)),
        (lie.so(3), lambda: draw_orthogonal(3, 0)),
        (lie.so(1, 3), lambda: draw_orthogonal(1, 3)),
        (lie.so(3, 2), lambda: draw_orthogonal(3, 2)),
        (U2, lambda: to_real_matrix(draw_unitary(2))),
        (lie.u(2), lambda: draw_unitary(2)),
        (lie.su(3), lambda: draw_unitary(3)),
        (lie.sl(2, complex=True), lambda: draw_general(2) @ draw_unitary(2)),
        (lie.gl(2, complex=True), lambda: draw_unitary(2) @ draw_general(2)),
    ]
}


def draw_features(algebra, *shape, seed=0):
    *batch_shape, channels = shape
    return torch.from_numpy(np.random.default_rng(seed).normal(size=(*batch_shape, algebra.dim, channels)))
