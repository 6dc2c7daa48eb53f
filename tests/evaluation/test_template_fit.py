"""The pass and fail template fit, on histograms with a known scale factor."""

import numpy as np
import pytest
from scipy import stats

from jettag import JettagError
from jettag.evaluation.modelling import ClusteredHistogram, InputModelling
from jettag.evaluation.template_fit import Templates, compute_deviance, fit_templates

EDGES = np.linspace(50, 250, 11)
FALLING_SPECTRUM = stats.expon(0, 80)
PROCESSES = ("qcd", "top")


def build_yields(efficiencies=(0.1, 0.7), peak=172, qcd=FALLING_SPECTRUM):
    """Return the expected fraction of each process, (processes, regions, bins)."""
    shapes = np.array([np.diff(qcd.cdf(EDGES)), np.diff(stats.norm(peak, 25).cdf(EDGES))])
    regions = np.transpose([1 - np.array(efficiencies), efficiencies])
    return regions[..., None] * (shapes / shapes.sum(1, keepdims=True))[:, None]


def draw_templates(rng, yields, weights=(1.0,)):
    counts = rng.poisson(np.repeat(yields[..., None], len(weights), -1) / len(weights))
    return Templates(PROCESSES, counts @ np.array(weights), counts @ np.square(weights))


@pytest.mark.parametrize(("data_count", "weights"), [(2000, (1.0,)), (50_000, (2.0, 1.0, 1.0, -0.5))])
def test_pulls_over_pseudo_experiments_are_standard_normal(data_count, weights):
    rng = np.random.default_rng(0)
    pulls = []
    for _ in range(200):
        data = rng.poisson(data_count * build_yields((0.12, 0.56)).sum(0))
        fit = fit_templates(data, draw_templates(rng, 20_000 * build_yields(), weights))
        pulls.append((fit.scale_factors["top"].value - 0.8) / fit.scale_factors["top"].error)
    assert abs(np.mean(pulls)) < 0.2
    assert 0.85 < np.std(pulls) < 1.15


def test_shape_variation_absorbs_a_shifted_peak_and_ignores_its_own_efficiency():
    nominal = 1e6 * build_yields()
    data = 1e5 * build_yields((0.1, 0.56), peak=175).sum(0)
    variations = {"peak": [1e6 * build_yields((0.1, 0.4), peak=177)]}
    fit = fit_templates(data, Templates(PROCESSES, nominal, nominal, variations))
    assert fit.scale_factors["top"].value == pytest.approx(0.8, abs=0.003)
    assert fit.nuisances["peak"].value == pytest.approx(0.6, abs=0.03)
    assert fit_templates(data, Templates(PROCESSES, nominal, nominal)).p_value < 1e-6 < fit.p_value


@pytest.mark.parametrize("seed", range(10))
def test_templates_that_differ_only_by_noise_are_refused(seed):
    rng = np.random.default_rng(seed)
    yields = 10 ** (2 + seed / 3) * build_yields(qcd=stats.norm(172, 25))
    with pytest.raises(JettagError, match="cannot separate `qcd` from `top`"):
        fit_templates(rng.poisson(yields.sum(0)), draw_templates(rng, yields))


def test_minor_process_that_passes_with_the_signal_shape_gets_a_prior_unless_fixed():
    nominal = 1e7 * build_yields((0.035, 0.7))
    nominal[0, 1] = 0.05 * nominal[1, 1]
    templates = Templates(PROCESSES, nominal, nominal)
    fit = fit_templates(nominal.sum(0) / 10, templates)
    assert fit.constrained == ["qcd"]
    assert fit.scale_factors["top"].error == pytest.approx(0.05 * (1 - 0.7), rel=0.02)
    fit = fit_templates(nominal.sum(0) / 10, templates, fixed=["qcd"])
    assert list(fit.scale_factors) == ["top"]
    assert fit.scale_factors["top"].error < 0.002


def test_process_without_passing_jets_gets_its_prior():
    nominal = 1e5 * build_yields((0, 0.7))
    fit = fit_templates(1e4 * build_yields((0, 0.56)).sum(0), Templates(PROCESSES, nominal, nominal))
    assert fit.scale_factors["top"].value == pytest.approx(0.8, abs=1e-3)
    assert list(vars(fit.scale_factors["qcd"]).values()) == pytest.approx([1, 1], abs=0.02)


def test_deviance_of_bin_with_negative_yield_depends_on_its_count():
    expected, variances = np.array([100.0, -1.0]), np.array([100.0, 1.0])
    assert compute_deviance(np.array([100.0, 1.0]), expected, variances) < 2
    assert compute_deviance(np.array([100.0, 500.0]), expected, variances) > 500


def test_process_absent_from_data_is_refused():
    nominal = 1e5 * build_yields()
    with pytest.raises(JettagError, match=r"cannot separate `top`|did not converge"):
        fit_templates(1e4 * build_yields()[0], Templates(PROCESSES, nominal, nominal))


def test_input_chi2_with_correlated_constituents_has_uniform_p_values():
    rng = np.random.default_rng(0)

    def fill_histogram(weights):
        histogram = ClusteredHistogram(np.linspace(-1.5, 1.5, 7))
        values = rng.normal(size=len(weights)).repeat(20) + rng.normal(0, 0.3, 20 * len(weights))
        histogram.fill(values, np.full(len(weights), 20), weights)
        return histogram

    pairs = ((fill_histogram(np.ones(300)), fill_histogram(rng.exponential(size=900))) for _ in range(200))
    assert (
        stats.kstest([InputModelling.from_histograms(*pair).p_value for pair in pairs], "uniform").pvalue
        > 0.01
    )
