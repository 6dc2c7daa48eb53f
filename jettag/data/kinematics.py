"""Kinematic formulas for NumPy arrays and torch tensors alike. This module does not import torch."""

import math
from typing import Any

import numpy as np

Array = Any  # a NumPy array or a torch tensor


def wrap_phi(phi: Array) -> Array:
    """Wrap an azimuth, or a difference of azimuths, into [−π, π) radians."""
    return (phi + math.pi) % (2 * math.pi) - math.pi


def compute_eta(pz: Array, pt: Array) -> Array:
    """Return the pseudorapidity η = asinh(pz / pT). It is not finite where `pt` is 0."""
    ratio = pz / pt
    return ratio.arcsinh() if hasattr(ratio, "arcsinh") else np.arcsinh(ratio)
