"""Each augmentation has its documented effect, and no other."""

from dataclasses import replace

import numpy as np
import pytest

import jettag
from jettag.data.augmentation import AugmentationConfig, find_changed_jets
from jettag.data.jets import MAX_CONSTITUENTS, Jets
from jettag.expressions.offsets import compute_offsets

ALL_AUGMENTATIONS = AugmentationConfig(
    scale=0.05, resolution=0.1, lost_tracks=0.1, threshold=1, splits=0.1, soft=60
)
SINGLE_CHANGES = ALL_AUGMENTATIONS.model_dump(exclude_unset=True) | {
    "ip_scale": 0.1,
    "ip_resolution": 1,
    "rotate": [("part_d0val", "part_d0err")],
}


def generate_jets(counts: np.ndarray) -> Jets:
    rng = np.random.default_rng(0)
    constituent_count = counts.sum()
    eta, phi = rng.uniform(-2, 2, (2, len(counts))).repeat(counts, axis=1) + rng.normal(
        0, 0.1, (2, constituent_count)
    )
    p4 = rng.exponential(10, constituent_count) * np.array(
        [np.cosh(eta), np.cos(phi), np.sin(phi), np.sinh(eta)]
    )
    charge = rng.integers(-1, 2, constituent_count)
    return Jets(
        np.ascontiguousarray(p4.T, np.float32),
        compute_offsets(counts),
        features={"part_charge": charge, "part_d0val": rng.normal(size=constituent_count) * charge},
        columns={"row": np.arange(len(counts))},
    )


JETS = generate_jets(np.random.default_rng(1).integers(20, 70, 256))


def augment(jets: Jets = JETS, **strengths: float) -> Jets:
    return AugmentationConfig(**strengths).apply(jets, np.random.default_rng(2), full=True)


def compute_pt(jets: Jets) -> np.ndarray:
    return np.hypot(jets.p4[:, 1], jets.p4[:, 2])


def test_apply_scale_and_resolution_change_only_momentum_magnitude():
    np.testing.assert_allclose(augment(scale=-0.03).p4, 0.97 * JETS.p4, rtol=1e-6)
    factors = augment(resolution=0.1).p4 / JETS.p4
    assert np.ptp(factors, axis=1).max() < 1e-6
    assert (factors.mean(), factors.std()) == pytest.approx((1, 0.1), abs=0.003)


def test_apply_lost_tracks_drops_only_charged_constituents():
    before = JETS.features["part_charge"]
    after = augment(lost_tracks=0.2).features["part_charge"]
    assert (after == 0).sum() == (before == 0).sum()
    assert (after != 0).sum() / (before != 0).sum() == pytest.approx(0.8, abs=0.015)


def test_apply_threshold_drops_soft_constituents_without_emptying_jets():
    np.testing.assert_array_equal(augment(threshold=2).p4, JETS.p4[compute_pt(JETS) >= 2])
    np.testing.assert_array_equal(augment(threshold=1e6).p4, JETS.p4)


def test_apply_splits_conserve_jet_momentum():
    split = augment(splits=0.5)
    assert len(split.p4) / len(JETS.p4) == pytest.approx(1.5, abs=0.02)
    np.testing.assert_allclose(split.totals, JETS.totals, atol=1e-3)


def test_apply_soft_fills_cone_with_neutral_massless_particles():
    augmented = augment(soft=40, radius=0.4)
    added = np.arange(len(augmented.p4)) - augmented.offsets[:-1].repeat(
        augmented.counts
    ) >= JETS.counts.repeat(augmented.counts)
    np.testing.assert_array_equal(augmented.p4[~added], JETS.p4)
    assert not any(values[added].any() for values in augmented.features.values())
    with_truth = AugmentationConfig(soft=40).apply(
        JETS, np.random.default_rng(0), full=True, truth_features=["part_d0val"]
    )
    np.testing.assert_array_equal(np.isnan(with_truth.features["part_d0val"]), added)
    soft = Jets(augmented.p4[added], np.arange(40 * len(JETS) + 1)).kinematics()
    eta, phi = (soft[name] - JETS.kinematics()[name].repeat(40) for name in ("jet_eta", "jet_phi"))
    area = (eta**2 + np.angle(np.exp(1j * phi)) ** 2) / 0.4**2
    assert (area.max(), area.mean(), soft["jet_pt"].mean()) == pytest.approx((1, 0.5, 0.7), abs=0.02)
    assert (soft["jet_mass"] < 0.01 * soft["jet_pt"]).all()


def test_apply_in_training_draws_strength_per_jet():
    rng = np.random.default_rng(3)
    added = AugmentationConfig(soft=60).apply(JETS, rng).counts - JETS.counts
    assert added.min() < 3 and 57 < added.max() <= 60 and added.mean() == pytest.approx(30, abs=3)
    factors = AugmentationConfig(scale=0.1).apply(JETS, rng).totals[:, 0] / JETS.totals[:, 0]
    assert (factors.min(), factors.max()) == pytest.approx((0.9, 1.1), abs=0.01)
    mixed = ALL_AUGMENTATIONS.model_copy(update={"clean": 0.25}).apply(JETS, rng)
    assert (mixed.totals == JETS.totals).all(axis=1).mean() == pytest.approx(0.25, abs=0.07)
    assert mixed.columns["row"] is JETS.columns["row"] and mixed.p4.dtype == np.float32


@pytest.mark.parametrize("key", SINGLE_CHANGES)
def test_find_changed_jets_is_false_only_for_jets_that_apply_draws_keeps(key):
    config = AugmentationConfig(**{key: SINGLE_CHANGES[key]}, clean=0.5)
    errors = np.where(np.arange(len(JETS.p4)) % 7, 1, np.nan)
    jets = replace(JETS, features={**JETS.features, "part_d0err": errors})
    draws = config.draw(jets.counts, np.random.default_rng(0))
    is_clean = ~find_changed_jets(draws)
    assert 0.3 < is_clean.mean() < 0.7
    actual = config.apply_draws(jets, draws, jets.features)[is_clean]
    np.testing.assert_equal((actual.p4, actual.features), (jets[is_clean].p4, jets[is_clean].features))


@pytest.mark.parametrize("counts", [[], [0], [0, 1, MAX_CONSTITUENTS, 0]])
def test_apply_empty_or_full_jets_stay_within_limits(counts):
    jets = replace(generate_jets(np.array(counts, np.int64)), features={})
    result = ALL_AUGMENTATIONS.model_copy(update={"threshold": 0}).apply(
        jets, np.random.default_rng(0), full=True
    )
    np.testing.assert_array_equal(result.usable, jets.usable)
    assert result.counts.max(initial=0) <= MAX_CONSTITUENTS


def test_impact_parameter_variation_scales_and_smears_tracks_only():
    jets = jettag.read_jets("demo:val")[:200]
    rng = np.random.default_rng(0)
    errors = rng.uniform(0.01, 0.1, len(jets.p4)) * (rng.random(len(jets.p4)) < 0.6)
    d0 = rng.normal(size=len(errors)) * errors
    is_track = errors > 0
    significance = np.abs(d0) / np.where(is_track, errors, 1)
    features = {"part_d0val": d0, "part_d0err": errors, "lifetimeSignedD0Significance": significance}
    jets = replace(jets, features=features)
    scaled = AugmentationConfig(ip_scale=0.1).apply(jets, rng, full=True).features
    np.testing.assert_allclose(scaled["part_d0val"], 1.1 * d0)
    smeared = AugmentationConfig(ip_resolution=0.5).apply(jets, rng, full=True).features
    assert np.std((smeared["part_d0val"] - d0)[is_track] / errors[is_track]) == pytest.approx(0.5, rel=0.05)
    assert not smeared["part_d0val"][~is_track].any()
    np.testing.assert_array_equal(smeared["part_d0err"], errors)
    np.testing.assert_allclose(
        abs(smeared["lifetimeSignedD0Significance"]) * errors, abs(smeared["part_d0val"])
    )
    with pytest.raises(jettag.JettagError, match="need impact parameters"):
        AugmentationConfig(ip_scale=0.1).apply(replace(jets, features={}), rng)


def test_rotate_applies_one_orthogonal_matrix_to_each_jet():
    ones = np.ones(len(JETS.p4), np.uint8)
    jets = replace(JETS, features={"a": ones, "b": 0 * ones, "c": 0 * ones, "d": ones, "e": ones})
    config = AugmentationConfig(rotate=[("a", "b"), ("c", "d")])
    varied = config.apply(jets, np.random.default_rng(0))
    rows = np.stack([varied.features[name] for name in "abcd"], 1).reshape(-1, 2, 2)
    matrices = rows[jets.offsets[:-1]]
    np.testing.assert_array_equal(rows, matrices.repeat(jets.counts, 0))
    np.testing.assert_allclose(matrices @ matrices.mT - np.eye(2), 0, atol=1e-6)
    assert abs(matrices.mean(0)).max() < 0.2 and abs(np.linalg.det(matrices).mean()) < 0.25
    assert (varied.p4 == jets.p4).all() and (varied.features["e"] == 1).all()
    unchanged = config.model_copy(update={"clean": 1}).apply(jets, np.random.default_rng(0))
    assert all((unchanged.features[name] == values).all() for name, values in jets.features.items())
    with pytest.raises(jettag.JettagError, match="names `f`"):
        AugmentationConfig(rotate=[("a", "f")]).apply(jets, np.random.default_rng(0))
