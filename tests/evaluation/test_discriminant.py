"""Discriminants, working points and binned variables, against direct computations."""

import json

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import mannwhitneyu

from jettag import JettagError
from jettag.evaluation import Metrics, Scores, compare, mass_sculpting
from jettag.evaluation.binning import Binning, parse_binnings
from jettag.evaluation.options import MetricOptions
from jettag.evaluation.output import evaluate_scores

CLASSES = ("light", "c", "b", "tau")
BACKGROUND = {"c": 0.2, "light": 0.8}


def make_scores(jet_count=4000, separation=2.0, seed=0):
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=jet_count)
    columns = {"msd": rng.uniform(0, 300, jet_count)}
    logits = np.random.default_rng(seed + 1).normal(size=(jet_count, 4)) + separation * np.eye(4)[labels]
    return Scores(labels, logits, classes=CLASSES, columns=columns)


def compute_discriminant(scores):
    light, c, b, _ = softmax(scores.logits, 1).T
    return np.log(b / (0.2 * c + 0.8 * light))


def compute_rejection(signal, background, efficiency):
    threshold = np.sort(signal)[::-1][int(np.ceil(efficiency * len(signal) - 1e-9)) - 1]
    return 1 / np.mean(background >= threshold)


def test_discriminant_with_fractions_matches_direct_computation():
    scores = make_scores()
    values = compute_discriminant(scores)
    metrics = scores.apply_discriminant("b", "c=0.2,light=0.8").metrics(efficiencies=[0.77])
    assert metrics.jets == np.sum(scores.labels != 3)
    assert list(metrics.backgrounds) == ["light", "c"]
    signal = values[scores.labels == 2]
    for name, result in metrics.backgrounds.items():
        background = values[scores.labels == CLASSES.index(name)]
        assert result.jets == len(background)
        assert result.auc == pytest.approx(
            mannwhitneyu(signal, background)[0] / len(signal) / len(background)
        )
        assert result.rejection["0.77"].value == pytest.approx(compute_rejection(signal, background, 0.77))
    assert Metrics.from_dict(metrics.to_dict()).backgrounds["c"].auc == metrics.backgrounds["c"].auc


def test_discriminant_of_class_without_jets_keeps_its_probability():
    scores = make_scores()
    scores = scores.select(np.isin(scores.labels, [0, 2]))
    binary = scores.narrowed().apply_discriminant("b", BACKGROUND)
    np.testing.assert_allclose(binary.logits, compute_discriminant(scores), atol=1e-12)
    assert list(binary.metrics().backgrounds) == ["light"]


def test_discriminant_with_background_name_as_signal_is_not_inverted():
    scores = make_scores()
    binary = scores.apply_discriminant("light", "b")
    assert binary.labels.sum() == np.sum(scores.labels == 0)
    assert binary.metrics().auc > 0.9


@pytest.mark.parametrize(
    ("signal", "background", "message"),
    [
        ("top", None, "no signal class 'top'"),
        ("b", "b,c", "both signal and background"),
        ("b", "c,c", "given twice"),
        ("b", "c=-1", "finite number"),
        ("b", "c=x", "finite number"),
        ("b", {"c": 0}, "all fractions are 0"),
    ],
)
def test_discriminant_with_invalid_classes_raises(signal, background, message):
    with pytest.raises(JettagError, match=message):
        make_scores(50).apply_discriminant(signal, background)


def test_metrics_with_invalid_working_points_raise():
    with pytest.raises(JettagError, match="between 0 and 1"):
        make_scores().metrics(efficiencies=[70])
    with pytest.raises(JettagError, match="needs 100,000 background jets"):
        make_scores().metrics(mistag_rates=[1e-4])


def test_parse_binnings_with_commas_and_slices_separates_expressions():
    assert parse_binnings("a:1,2,inf,X[:, 2],min(a,b):-1,3") == [
        Binning("a", (1, 2, np.inf)),
        Binning("X[:, 2]"),
        Binning("min(a,b)", (-1, 3)),
    ]
    for text in ("a:2,1", "a:1", ":1,2", "a:1,nan", "a:1,2x"):
        with pytest.raises(JettagError, match="EXPRESSION:EDGE"):
            Binning.parse(text)


def test_binned_metrics_with_user_edges_match_direct_computation():
    scores = make_scores()
    options = MetricOptions.parse("b", BACKGROUND, [0.7], against="msd:50,100,inf")
    binary, metrics = options.compute_metrics(scores)
    first, last = metrics.against["msd"]["0.7"]
    values = compute_discriminant(scores)
    rows = (scores.columns["msd"] >= 50) & (scores.columns["msd"] < 100)
    signal, background = (values[rows & (scores.labels == label)] for label in (2, 1))
    threshold = metrics.rejection["0.7"].threshold - 1e-9
    assert first.signal_efficiency.value == pytest.approx(np.mean(signal >= threshold))
    assert first.mistag_rate["c"].value == pytest.approx(np.mean(background >= threshold))
    assert first.flat_rejection["c"].value == pytest.approx(compute_rejection(signal, background, 0.7))
    assert last.jets == np.sum(binary.columns["msd"] >= 100)
    json.dumps(metrics.to_dict(), allow_nan=False)
    assert mass_sculpting(binary, against="msd:0,100,250").edges.tolist() == [0, 100, 250]
    with pytest.raises(JettagError, match="no jet is in the bins"):
        MetricOptions.parse(against="msd:5e4,1e5").compute_metrics(scores)


def test_compare_with_discriminant_tests_each_background():
    taggers = {"weak": make_scores(), "strong": make_scores(separation=3, seed=1)}
    comparison = compare(taggers, "b", 50, background=BACKGROUND, efficiencies=[0.85])
    differences = {difference.metric: difference for difference in comparison.differences}
    weak, strong = (seeds[0].backgrounds["c"] for seeds in comparison.metrics.values())
    assert differences["c: AUC"].value == pytest.approx(strong.auc - weak.auc)
    expected = strong.rejection["0.85"].value - weak.rejection["0.85"].value
    assert differences["c: rejection at 85%"].value == pytest.approx(expected)
    assert differences["light: AUC"].verdict == "better"


def test_evaluate_scores_with_expression_reads_its_columns(tmp_path):
    frame = make_scores().to_pandas().astype({"label": int})
    frame.loc[:99, "label"] = -1
    frame.to_parquet(tmp_path / "scores.parquet")
    metrics = evaluate_scores(tmp_path / "scores.parquet", MetricOptions.parse("b", against="msd / 2:0,50"))
    expected = (frame.label.isin([0, 2]) & (frame.msd <= 100)).sum()
    assert metrics.against["msd / 2"]["0.5"][0].jets == expected
