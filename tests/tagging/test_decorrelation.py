"""The distance correlation, its loss term and the ramp of its weight."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import jettag
from jettag.data import keys
from jettag.runtime.distributed import DistributedContext
from jettag.tagging import decorrelation
from jettag.tagging.decorrelation import (
    compute_distance_correlation,
    compute_mass_correlation,
    compute_strength,
)
from jettag.training.task import Step
from tests.tagging.runs import build_task, get_first_step


def make_step(index, progress=0.0):
    return Step(seed=0, index=index, sample_count=1, batch_size=1, progress=progress)


def generate_batch(jet_count=41):
    torch.manual_seed(0)
    logits = torch.randn(jet_count, 2, dtype=torch.float64, requires_grad=True)
    return logits, torch.arange(jet_count) % 2, 100 + 20 * logits[:, 1].detach(), torch.randn(jet_count) + 1


def test_distance_correlation_detects_nonlinear_dependence():
    u, v = torch.from_numpy(np.random.default_rng(0).normal(size=(2, 1500)))
    ones = torch.ones_like(u)
    assert compute_distance_correlation(u, 3 - 2 * u, ones) == pytest.approx(1)
    assert compute_distance_correlation(u, v, ones) < 0.01
    assert compute_distance_correlation(u, u**2, ones) > 0.2
    # Székely, Rizzo and Bakirov (2007), Theorem 7, for normal variables with correlation 0.6.
    assert compute_distance_correlation(u, 0.6 * u + 0.8 * v, ones) == pytest.approx(0.303, abs=0.04)


def test_distance_correlation_integer_weights_equal_repetition():
    torch.manual_seed(0)
    u, v = torch.randn(2, 30, dtype=torch.float64)
    copies = torch.randint(4, (30,))
    repeated = (
        u.repeat_interleave(copies),
        v.repeat_interleave(copies),
        torch.ones(int(copies.sum())).double(),
    )
    assert compute_distance_correlation(u, v, copies.double()) == pytest.approx(
        compute_distance_correlation(*repeated)
    )


def test_mass_correlation_has_gradient_only_for_background():
    logits, labels, mass, weights = generate_batch()
    (gradient,) = torch.autograd.grad(
        compute_mass_correlation(logits, labels, mass, weights, DistributedContext(), 41), logits
    )
    assert gradient[labels == 0].all()
    assert not gradient[labels == 1].any()
    without_background = compute_mass_correlation(
        logits, labels * 0 + 1, mass, weights, DistributedContext(), 41
    )
    assert without_background == 0
    assert not torch.autograd.grad(without_background, logits)[0].any()


def test_strength_progress_ramp_reaches_final_value():
    ramp = [compute_strength(make_step(3, progress), 10, "progress") for progress in (0, 0.15, 0.3, 1)]
    assert ramp == pytest.approx([0.1, 1, 10, 10])
    assert compute_strength(make_step(0, 0.1), 0.05, "progress") == pytest.approx(0.05)


def test_strength_steps_ramp_doubles_until_final_value():
    ramp = [compute_strength(make_step(index), 20, "steps") for index in (0, 100, 400, 10**7)]
    assert ramp == pytest.approx([0.1, 0.4, 20, 20])


def test_mass_correlation_any_background_index_gives_same_value():
    logits, labels, mass, weights = generate_batch()
    swapped = compute_mass_correlation(
        logits.flip(1), 1 - labels, mass, weights, DistributedContext(), 41, background=1
    )
    assert swapped.item() == pytest.approx(
        compute_mass_correlation(logits, labels, mass, weights, DistributedContext(), 41).item()
    )


def test_mass_correlation_rank_terms_sum_to_single_process_value(monkeypatch):
    global_batch = generate_batch()
    contributions = []

    def compute_rank_terms():
        return [
            compute_mass_correlation(
                *(tensor[rank::3] for tensor in global_batch), DistributedContext(rank=rank, world_size=3), 41
            )
            for rank in range(3)
        ]

    monkeypatch.setattr(
        decorrelation, "all_reduce_sum", lambda values: contributions.append(values) or values
    )
    compute_rank_terms()
    monkeypatch.setattr(decorrelation, "all_reduce_sum", lambda _: sum(contributions))
    assert sum(compute_rank_terms()).item() == pytest.approx(
        compute_mass_correlation(*global_batch, DistributedContext(), 41).item()
    )


def test_train_decorrelation_against_expression_uses_it_in_loss_and_calibration(tmp_path):
    def read_with_column(name):
        jets = jettag.read_jets(name)
        return replace(jets, columns={"msd": np.random.default_rng(0).uniform(2000, 3000, len(jets))})

    overrides = {"decorrelation": 5, "decorrelation_against": "msd / 2", "train.select": "loss"}
    train = read_with_column("demo:val")[:48]
    task = build_task(overrides, train=train)
    assert np.isin(
        task.build_batch(get_first_step(task))[keys.JET_MASS], np.float32(train.columns["msd"] / 2)
    ).all()
    val = read_with_column("demo:test")
    overrides |= {"data.train": train, "data.val": val}
    jettag.train("top-reln-plus-tiny", {"train.epochs": 1, "train.batch_size": 16} | overrides, out=tmp_path)
    tagger = jettag.load(tmp_path)
    assert tagger.card.calibration.columns == ("msd / 2", "jet_pt")
    assert np.isfinite(tagger.outputs(val[:20])["mistag"]).any()
