"""The paired bootstrap and the tables of `evaluation.compare`."""

from dataclasses import replace

import numpy as np
import pytest

from jettag import JettagError
from jettag.evaluation import Scores, compare
from jettag.evaluation.bootstrap import WeightedMetrics
from jettag.evaluation.formatting import format_measurement


def make_taggers(seed, *noises, jet_count=3000):
    """Return scores of the same jets, each with independent Gaussian noise of a width in `noises`."""
    rng = np.random.default_rng(seed)
    labels = np.arange(jet_count) % 2
    ideal = 2 * (rng.normal(size=jet_count) + 2 * labels - 1)
    return [Scores(labels, ideal + x * rng.normal(size=jet_count), name=f"noise {x}") for x in noises]


def collect_verdicts(comparison):
    return {difference.metric: difference.verdict for difference in comparison.differences}


@pytest.mark.parametrize("decimals", [0, 8])
def test_weighted_metrics_match_scores_metrics(decimals):
    (scores,) = make_taggers(0, 1)
    weights = np.random.default_rng(1).poisson(size=len(scores)) * 1.0
    scores = replace(scores, logits=scores.logits.round(decimals), weights=weights)
    metrics = scores.metrics()
    mistag_rates = [1 / point.value for point in metrics.rejection.values()]
    expected = [metrics.loss, metrics.accuracy, metrics.auc, *mistag_rates]
    assert WeightedMetrics(scores)(weights) == pytest.approx(expected)


def test_compare_resolves_difference_below_unpaired_error():
    good, poor = make_taggers(0, 0, 0.4, jet_count=6000)
    differences = compare({"good": good, "poor": poor}).differences
    (auc,) = (difference for difference in differences if difference.metric == "AUC")
    aucs = [make_taggers(seed, 0, jet_count=6000)[0].roc().auc for seed in range(50)]
    unpaired_error = np.sqrt(2) * np.std(aucs)
    assert abs(auc.value) < 2 * unpaired_error
    assert auc.verdict == "worse"
    assert collect_verdicts(compare({"poor": poor, "good": good}))["loss"] == "better"


def test_compare_equivalent_taggers_gives_uniform_p_values():
    comparisons = [
        compare(dict(zip("ab", make_taggers(seed, 2, 2, jet_count=1500), strict=True)), replicas=40)
        for seed in range(150)
    ]
    p_values = np.array([[difference.p_value for difference in result.differences] for result in comparisons])
    assert (p_values[:, :3] < 0.317).mean(0) == pytest.approx(0.317, abs=0.1)
    assert (p_values < 0.01).any(1).mean() <= 0.08


def test_compare_rejection_error_matches_reference_bootstrap():
    good, poor = make_taggers(0, 0, 3, jet_count=12_000)
    rng = np.random.default_rng(1)
    differences = []
    for _ in range(200):
        rows = rng.integers(len(good), size=len(good))
        is_signal = good.labels[rows] == 1
        good_rate, poor_rate = (
            np.mean(logits[~is_signal] >= np.quantile(logits[is_signal], 0.7))
            for logits in (good.logits[rows], poor.logits[rows])
        )
        differences.append(1 / good_rate - 1 / poor_rate)
    actual = compare({"poor": poor, "good": good}, replicas=200).differences[3]
    assert actual.metric == "rejection at 30%"
    assert actual.error == pytest.approx(np.std(differences), rel=0.2)


def test_compare_cut_moved_by_ties_is_not_comparable():
    (fine,) = make_taggers(0, 0)
    actual = compare({"fine": fine, "coarse": replace(fine, logits=np.sign(fine.logits))}, replicas=20)
    assert f"(reached {np.mean(fine.logits[1::2] > 0):.1%})" in str(actual)
    assert collect_verdicts(actual)["rejection at 30%"] == "not comparable"
    assert collect_verdicts(actual)["AUC"] == "worse"


def test_compare_shifted_logits_change_fixed_cuts_but_not_auc():
    (scores,) = make_taggers(0, 0)
    actual = compare({"a": scores, "shifted": replace(scores, logits=scores.logits - 2)}, replicas=20)
    assert collect_verdicts(actual)["AUC"] == "not resolved"
    percent = {(name, cut): float(text.split("%")[0]) for name, cut, text, _ in actual.build_cut_table().rows}
    expected = 100 * np.mean(scores.logits[1::2] > 2)
    assert percent["shifted", "score > 0.5"] == pytest.approx(expected, abs=0.06)
    assert percent["a", "score > 0.5"] > 80
    assert percent["a", "1% of background"] == percent["shifted", "1% of background"]


def test_compare_identical_taggers_resolves_nothing():
    (scores,) = make_taggers(0, 1)
    actual = compare({"a": scores, "b": scores}, replicas=20)
    assert set(collect_verdicts(actual).values()) == {"not resolved"}


def test_compare_variance_over_seeds_reduces_significance():
    baseline, *seeds = make_taggers(0, 1.5, 0, 0.2, 2)
    all_seeds = compare({"baseline": baseline, "seeds": seeds}, replicas=50)
    assert collect_verdicts(all_seeds)["AUC"] == "not resolved"
    assert collect_verdicts(compare({"baseline": baseline, "best": seeds[0]}, replicas=50))["AUC"] == "better"
    aucs = [seed.metrics().auc for seed in seeds]
    assert format_measurement(np.mean(aucs), np.std(aucs, ddof=1)) in str(all_seeds)


def test_compare_jet_unusable_for_one_tagger_is_excluded_for_all():
    first, second = make_taggers(0, 1, 1)
    second.logits[:5] = np.nan
    actual = compare({"a": first, "b": second}, replicas=20)
    assert (actual.left_out, actual.metrics["a"][0].jets) == (5, 2995)


def test_compare_signal_selects_one_of_several_classes():
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 3
    weak, strong = (
        Scores(labels, rng.normal(size=(300, 3)) + separation * np.eye(3)[labels], None, "QWZ")
        for separation in (1, 3)
    )
    actual = compare({"weak": weak, "strong": strong}, signal="Z", replicas=50)
    assert actual.metrics["weak"][0].auc == weak.metrics().per_class["Z"].auc
    assert collect_verdicts(compare({"weak": weak, "strong": strong}, replicas=50))["AUC"] == "better"


def test_compare_different_jets_raises():
    first, second = make_taggers(0, 1, 2)
    with pytest.raises(JettagError, match="noise 2: has 1,500 jets"):
        compare({"a": first, "b": second.select(np.arange(3000) < 1500)})
    with pytest.raises(JettagError, match="label at index 0 differs"):
        compare({"a": first, "b": replace(second, labels=second.labels[::-1])})
