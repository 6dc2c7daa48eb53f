import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from jettag import lie
from jettag.lie.algebra import trace
from tests.lie.groups import PAULI, draw_features, to_real_matrix


@pytest.mark.parametrize(("algebra", "dim", "special"), [(lie.su(3), 8, True), (lie.u(3), 9, False)])
def test_sample_group_of_unitary_algebra_is_unitary(algebra, dim, special):
    g = algebra.sample_group(6, rng=0)
    assert algebra.dim == dim
    assert_close(g @ g.mH, torch.eye(3).to(g).expand_as(g))
    assert ((g.det() - 1).abs().max() < 1e-9) == special


def test_lie_algebra_with_complex_basis_is_accepted():
    g = lie.LieAlgebra(-0.5j * PAULI[1:])
    assert_close(g.killing_gram, -2 * torch.eye(3).double())
    assert g.hat(torch.ones(3)).dtype == torch.complex64


def test_vee_of_real_matrix_has_zero_imaginary_part():
    assert lie.gl(1, complex=True).vee(torch.tensor([[3.0]])).tolist() == [3, 0]


def test_invariant_has_imaginary_part_only_for_complex_form():
    g = lie.sl(3, complex=True)
    x = draw_features(g, 4, 2)
    squares = 6 * trace(g.matrices(x) @ g.matrices(x))
    assert g.dim == 16
    assert_close(lie.Invariant(g)(x), torch.cat([squares.real, squares.imag], -1))
    assert_close(lie.Invariant(lie.ImaginaryForm(g))(x), squares.imag)
    assert lie.Invariant(lie.su(3))(draw_features(lie.su(3), 4, 2)).shape == (4, 2)


def compute_unexplained_variance(g):
    """Train on Im tr X³, and return the unexplained fraction of its variance. `g` has su(3)'s coordinates."""
    torch.manual_seed(0)
    x = draw_features(lie.su(3), 400, 1).float() / 2
    target = trace(lie.su(3).matrices(x).matrix_power(3)).imag
    products = lie.Product(g, 1, 4), lie.Product(g.ambient, 4, 4), lie.Trace(g.ambient)
    network = nn.Sequential(*products, nn.Linear(8 if g.complex else 4, 1))
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 600)
    for _ in range(600):
        optimiser.zero_grad()
        (network(x[:200]) - target[:200]).square().mean().backward()
        optimiser.step()
        schedule.step()
    return ((network(x[200:]) - target[200:]).square().mean() / target[200:].var()).item()


def test_cubic_casimir_is_learned_only_from_complex_matrices():
    assert compute_unexplained_variance(lie.su(3)) < 1e-3
    assert compute_unexplained_variance(lie.LieAlgebra(to_real_matrix(np.asarray(lie.su(3).basis)))) > 0.9
