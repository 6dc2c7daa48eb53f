import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from jettag import JettagError, lie
from jettag.lie.algebra import trace
from tests.lie.groups import GROUPS, PAULI, U2, draw_features

parametrize_groups = pytest.mark.parametrize("group", GROUPS.values(), ids=GROUPS)


@parametrize_groups
def test_matrix_operations_agree_with_coordinate_operations(group):
    g = group.algebra
    x, y = draw_features(g, 2, 5)
    X, Y = g.matrices(x), g.matrices(y)
    assert_close(g.features(X), x)
    assert_close(g.ambient.matrices(g.lift(x)), X)
    assert_close(g.matrices(g.feature_bracket(x, y)), X @ Y - Y @ X)
    assert_close(g.form(X, Y), 2 * g.n * trace(X @ Y) - trace(X) * trace(Y))
    assert_close(lie.Form(g)(x, y), g.form(X, Y).real)


@parametrize_groups
def test_adjoint_equals_conjugation(group):
    x = draw_features(group.algebra, 4, 2)
    for g in group.elements:
        assert_close(group.algebra.adjoint(torch.from_numpy(g), x), group.act(g, x))


@pytest.mark.parametrize(
    ("algebra", "dim", "preserved"),
    [
        (lie.sp(4), 10, np.kron([[0, 1], [-1, 0]], np.eye(2))),
        (lie.sp(6), 21, np.kron([[0, 1], [-1, 0]], np.eye(3))),
        (lie.so(4), 6, np.eye(4)),
        (lie.so(1, 3), 6, np.diag([1.0, -1, -1, -1])),
        (lie.so(3, 2), 10, np.diag([1.0, 1, 1, -1, -1])),
    ],
)
def test_sample_group_preserves_defining_form(algebra, dim, preserved):
    g = algebra.sample_group(6, scale=1, rng=1).numpy()
    assert algebra.dim == dim
    assert np.allclose(g.mT @ preserved @ g, preserved)
    assert np.abs(g - np.eye(algebra.n)).max() > 0.5


def test_sampling_is_seeded_and_sl_has_unit_determinant():
    assert_close(lie.sl(4).sample_group(5, rng=3).det(), torch.ones(5).double())
    assert torch.equal(lie.sl(4).sample(5, rng=3), lie.sl(4).sample(5, rng=3))
    assert not torch.equal(lie.sl(4).sample(5), lie.sl(4).sample(5))


def test_sp4_coordinates_match_benchmark():
    expected = [[1, 2, 8, 9], [3, 4, 9, 10], [5, 6, -1, -3], [6, 7, -2, -4]]
    assert lie.sp(4).hat(torch.arange(1.0, 11)).tolist() == expected


@pytest.mark.parametrize(("algebra", "ratio"), [(lie.sl(3), 1), (lie.sp(4), 4 / 3), (lie.so(3), 6)])
def test_gram_on_simple_algebra_is_multiple_of_killing(algebra, ratio):
    assert_close(algebra.gram, ratio * algebra.killing_gram)
    assert not algebra.centre_gram.any()


@given(st.integers(1, 5))
def test_gram_on_gl_is_killing_plus_trace_product(n):
    g = lie.gl(n)
    traces = torch.outer(trace(g.basis), trace(g.basis))
    assert_close(g.centre_gram, traces)
    assert_close(g.killing_gram + traces, g.gram)
    assert (torch.linalg.eigvalsh(g.gram) > 0).sum() == n * (n + 1) // 2


@given(st.integers(0, 2**32), st.sampled_from([lie.gl(2), lie.gl(3), lie.so(1, 3), U2]))
def test_grams_under_basis_change_are_covariant(seed, algebra):
    rng = np.random.default_rng(seed)
    mixing = np.linalg.qr(rng.normal(size=(algebra.dim,) * 2))[0] * 10 ** rng.uniform(-6, 6, (algebra.dim, 1))
    other = lie.LieAlgebra(np.einsum("ij,jab->iab", mixing, algebra.basis))
    change = other.vee(algebra.basis)
    for name in ("gram", "killing_gram", "centre_gram"):
        assert_close(change @ getattr(other, name) @ change.T, getattr(algebra, name))


def test_centre_gram_with_float32_basis_is_preserved():
    g = lie.gl(4).sample_group(rng=0)
    rounded = lie.LieAlgebra((g @ U2.basis @ g.inverse()).float())
    assert_close(rounded.centre_gram, U2.centre_gram, atol=1e-4, rtol=1e-4)


E01, E10, H = [[0, 1], [0, 0]], [[0, 0], [1, 0]], [[1, 0], [0, -1]]


@pytest.mark.parametrize(
    ("basis", "cause"),
    [
        ([E01, E10, H, np.add(E01, H)], "dependent"),
        ([E01, E10, H, np.eye(2), np.ones((2, 2))], "dependent"),
        ([H, np.zeros((2, 2))], "dependent"),
        ([E01, E10], "does not close.*0 and 1"),
        (1e-9 * np.array([E01, E10]), "does not close"),
        ([E01, H], "degenerate"),
        ([E01], "degenerate"),
        (PAULI, "does not close"),
        ([[[np.nan]]], "NaN"),
        (np.eye(2), "square"),
        ([np.eye(2), np.eye(3)], "square"),
        ([], "square"),
    ],
)
def test_lie_algebra_with_invalid_basis_raises(basis, cause):
    with pytest.raises(JettagError, match=cause):
        lie.LieAlgebra(basis)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: lie.sp(3), "even"),
        (lambda: lie.gl(1000), "1 to 256"),
        (lambda: lie.gl(-2), "1 to 256"),
        (lambda: lie.sl(1), "1 to 256"),
        (lambda: lie.su(1), "1 to 256"),
        (lambda: lie.gl(12, complex=True), "1 to 256"),
        (lambda: lie.so(4, -1), "1 to 256"),
        (lambda: lie.gl(3).hat(torch.zeros(8)), r"\(..., 9\), not \(8,\)"),
        (lambda: lie.gl(3).form(torch.eye(4), torch.eye(4)), r"\(..., 3, 3\), not \(4, 4\)"),
        (lambda: lie.so(3).hat(torch.tensor([1, 2, 3])), "floating-point"),
    ],
)
def test_invalid_argument_raises_with_cause(call, cause):
    with pytest.raises(JettagError, match=cause):
        call()


def test_import_lie_does_not_import_numba():
    script = "import sys, jettag.lie; jettag.lie.embedded_gram(); sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
