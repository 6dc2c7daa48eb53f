"""Negative weights give metrics within their ranges and a bounded training loss, or a refusal."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import jettag
from jettag import JettagError
from jettag.data import keys
from jettag.evaluation import Scores
from tests.tagging.runs import build_task, get_first_step


@pytest.mark.parametrize("probabilistic", [True, False])
def test_metrics_dominant_negative_weights_raise(probabilistic):
    logits = np.array([2.2, 1.4, 0.8, -2.2, -0.8, -1.4])
    weights = np.array([1, 1, 1, -1, 1, 1])
    scores = Scores(np.array([1, 1, 1, 1, 0, 0]), logits, weights, name="s.csv", probabilistic=probabilistic)
    with pytest.raises(JettagError, match=r"s\.csv: its negative weights"):
        scores.metrics()


def test_metrics_fluctuation_beyond_range_is_clipped():
    labels = np.arange(1001) % 2
    logits = np.append(2.0 * labels[:-1] - 1, 2)
    metrics = Scores(labels, logits, np.append(np.ones(1000), -1)).metrics()
    assert (metrics.auc, metrics.accuracy) == (1, 1)


def test_training_loss_misclassified_negative_jets_is_bounded():
    jets = jettag.read_jets("demo:val")[:100]
    task = build_task(train=replace(jets, weights=np.where(np.arange(100) % 9, 1.0, -1.0)))
    batch = task.build_batch(get_first_step(task))
    batch[keys.WEIGHT][0] = -0.1
    predicted = torch.where(batch[keys.WEIGHT] < 0, 1 - batch[keys.LABELS], batch[keys.LABELS])

    def compute_loss(logit):
        logits = logit * torch.nn.functional.one_hot(predicted, 2)
        task.model.compute_outputs = lambda *_, **__: {"jets": logits}
        return float(task.compute_loss(batch))

    assert compute_loss(1e4) == pytest.approx(compute_loss(20.0))
