import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from jettag import JettagError, lie
from tests.lie.groups import draw_general, draw_orthogonal


def draw_normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def rotate(g, v):
    return v @ g.T


def conjugate(g, X):
    return g @ X @ g.inverse()


@pytest.mark.parametrize("signature", [(1, 3), (3, 1), (3, 0), (2, 2), (0, 2)])
def test_embed_vector_is_equivariant_only_under_orthogonal_group(signature):
    def compute_error(g):
        return lie.equivariance_error(
            lambda p: lie.embed_vector(p, signature),
            draw_normal(2, 5, sum(signature)),
            [torch.from_numpy(g)],
            rotate,
            lambda g, X: conjugate(torch.block_diag(g, torch.ones(1)), X),
        )

    assert compute_error(draw_orthogonal(*signature)) < 1e-12
    assert compute_error(draw_general(sum(signature))) > 1e-2


def test_embed_vector_matches_equation_31_and_minkowski_gram():
    phi = lie.embed_vector(torch.tensor([1.0, 2, 3, 4]))
    assert phi[:, 4].tolist() == [1, 2, 3, 4, 0]
    assert phi[4].tolist() == [1, -2, -3, -4, 0]
    assert not phi[:4, :4].any()
    assert torch.equal(lie.embedded_gram(), 20 * torch.tensor([1.0, -1, -1, -1]).double().diag())
    with pytest.raises(JettagError, match="signature"):
        lie.embed_vector(torch.zeros(3))


def test_skew_is_cross_product_and_unskew_inverts_it():
    v, w = draw_normal(2, 6, 3)
    assert_close((lie.skew(v) @ w[..., None])[..., 0], torch.linalg.cross(v, w))
    assert_close(lie.unskew(lie.skew(v) + w[:, None] * w[..., None]), v)
    assert_close(lie.gl(3).form(lie.skew(v), lie.skew(w)), -12 * (v * w).sum(-1))


@given(st.integers(0, 2**32), st.integers(1, 5))
def test_log_covariance_inverts_exponential(seed, n):
    S = draw_normal(3, n, n, seed=seed)
    assert_close(lie.log_covariance(torch.from_numpy(scipy.linalg.expm((S + S.mT).numpy()))), S + S.mT)


@pytest.mark.parametrize("values", [[1, 2, 3], [2, 2, 2], [1, 1, 5], [1, 1 + 1e-12, 5], [0.05, 1, 400]])
def test_log_covariance_at_repeated_eigenvalues_passes_gradcheck(values):
    diagonal = torch.tensor(values, dtype=torch.float64).diag()
    for C in (diagonal, conjugate(torch.from_numpy(draw_orthogonal(3, 0)), diagonal)):
        assert torch.autograd.gradcheck(lie.log_covariance, C.clone().requires_grad_())


@pytest.mark.parametrize(
    ("invalid", "cause"),
    [
        ([[1.0, 0], [0, 0]], "not positive definite"),
        ([[1.0, 0.5], [0, 1]], "not finite and symmetric"),
        ([[torch.inf, 0], [0, 1]], "not finite"),
    ],
)
def test_log_covariance_with_invalid_matrix_reports_index(invalid, cause):
    with pytest.raises(JettagError, match=rf"index \(1,\) is {cause}"):
        lie.log_covariance(torch.stack([torch.eye(2), torch.tensor(invalid)]))


def test_equivariance_error_detects_broken_and_non_finite_functions():
    v = draw_normal(4, 3)
    g = [torch.eye(3).double(), torch.from_numpy(draw_orthogonal(3, 0))]
    assert lie.equivariance_error(lambda v: v.norm(dim=1), v, g, rotate) < 1e-14
    assert lie.equivariance_error(lambda v: 1e-20 * v.relu(), v, g, rotate, rotate) > 0.1
    assert not lie.equivariance_error(lambda v: v.log(), v.abs(), g, rotate) < 1
