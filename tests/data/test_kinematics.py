"""The kinematic formulas, in NumPy and torch."""

import numpy as np
import pytest
import torch

from jettag.data.kinematics import compute_eta, wrap_phi


@pytest.mark.parametrize("to_array", [np.asarray, torch.from_numpy])
def test_wrap_phi_any_angle_lies_within_pi(to_array):
    phi = np.linspace(-10, 10, 41)
    np.testing.assert_allclose(wrap_phi(to_array(phi)), np.angle(np.exp(1j * phi)), atol=1e-12)


@pytest.mark.parametrize("to_array", [np.asarray, torch.from_numpy])
def test_compute_eta_matches_polar_angle(to_array):
    theta = np.linspace(0.1, 3, 30)
    actual = compute_eta(to_array(np.cos(theta)), to_array(np.sin(theta)))
    np.testing.assert_allclose(actual, -np.log(np.tan(theta / 2)))
