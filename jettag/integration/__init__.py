"""Invariant integration and multi-stream networks on images, after chapters 3 to 5 of Rath's thesis.

Equation numbers refer to the thesis. Images and feature maps have shape (batch, channels, size, size).
A point is (row, column), in pixels from the centre. An integration layer reduces maps to (batch, outputs).
"""

from jettag.integration.backbones import Backbone, GroupConv
from jettag.integration.classifier import Classifier, ClassifierConfig
from jettag.integration.groups import PlaneGroup, invariance_error, rotations, scalings, transformed
from jettag.integration.layers import PatchMlp, Pooling, ScaleWeightedSum, SelfAttention, WeightedSum
from jettag.integration.monomials import MonomialRatios, Monomials
from jettag.integration.streams import MultiStream

__all__ = [
    "Backbone",
    "Classifier",
    "ClassifierConfig",
    "GroupConv",
    "MonomialRatios",
    "Monomials",
    "MultiStream",
    "PatchMlp",
    "PlaneGroup",
    "Pooling",
    "ScaleWeightedSum",
    "SelfAttention",
    "WeightedSum",
    "invariance_error",
    "rotations",
    "scalings",
    "transformed",
]
