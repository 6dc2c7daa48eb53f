"""Metrics, plots and comparisons of taggers. No module of this package imports torch.

Conventions:
- `labels` are class indices.
- `logits` have the shape (jets,), signal minus background, or (jets, classes).
- A jet with a NaN logit is unusable: it is counted and excluded.
- A jet passes a cut if its logit is at or above the threshold.
- Intervals are central and have 68.3% coverage.

`figures`, `report` and the modules of plots import matplotlib, so they must be imported explicitly.
"""

from jettag.evaluation.binned import mass_sculpting
from jettag.evaluation.comparison import Comparison, compare
from jettag.evaluation.metrics import Metrics
from jettag.evaluation.regression import Regressed
from jettag.evaluation.roc import Roc, WorkingPoint
from jettag.evaluation.scorefile import read_scores
from jettag.evaluation.scores import Scores, classification_metrics

__all__ = [
    "Comparison",
    "Metrics",
    "Regressed",
    "Roc",
    "Scores",
    "WorkingPoint",
    "classification_metrics",
    "compare",
    "mass_sculpting",
    "read_scores",
]
