"""HTML reports, plots and mass sculpting."""

from dataclasses import replace
from html.parser import HTMLParser

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import jensenshannon

from jettag import JettagError
from jettag.evaluation import Regressed, Scores, binned, compare, mass_sculpting, plots, study_plots
from jettag.evaluation.report import write_comparison, write_report

MARKUP = '_<script>alert("x")</script> $\\frac{$ 夸克'


def make_scores(jet_count=4000, classes=("QCD", "top")):
    rng = np.random.default_rng(0)
    labels = np.arange(jet_count) % len(classes)
    columns = {
        "pt": rng.uniform(500, 700, jet_count),
        "eta": rng.normal(size=jet_count),
        "mass": rng.gamma(3, 30, jet_count),
        "multiplicity": rng.poisson(40, jet_count),
    }
    logits = rng.normal(size=(jet_count, len(classes))) + np.eye(len(classes))[labels]
    return Scores(labels, logits, None, classes, columns, MARKUP)


class PageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.links = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def list_stems(directory, suffix):
    return {path.stem for path in directory.glob(f"*.{suffix}")}


def test_report_is_self_contained_and_escapes_markup(tmp_path):
    (tmp_path / "history.csv").write_text("epoch,train_loss,val_loss,val_auc,val_accuracy\n1,.5,.4,.9,.8\n")
    scores = replace(
        make_scores(classes=("QCD", MARKUP, "W")), weights=np.random.default_rng(1).normal(1, 1, 4000)
    )
    before = dict(mpl.rcParams)
    page = PageParser(write_report(scores, tmp_path / "out", run_directory=tmp_path))
    figures = {
        "rejection",
        "scores",
        "calibration",
        "confusion",
        "sculpting",
        "mistag_mass",
        "rejection_pt_flat",
        "learning_loss",
        "learning_metrics",
    }
    figures |= {
        f"{kind}_{column}" for kind in ("efficiency", "rejection") for column in ("pt", "eta", "multiplicity")
    }
    assert list_stems(tmp_path / "out", "pdf") == list_stems(tmp_path / "out", "png") == figures
    assert sum(link.startswith("data:image/png") for link in page.links) == len(figures)
    assert all(link.startswith("data:") for link in page.links)
    assert "script" not in page.tags
    assert page.text.count(MARKUP) == 2  # the source and the class
    assert dict(mpl.rcParams) == before


def test_report_of_two_jets_without_columns_omits_figures(tmp_path):
    page = PageParser(
        write_report(Scores(np.array([0, 1]), np.array([-3, 7]), probabilistic=False), tmp_path)
    )
    assert list_stems(tmp_path, "png") == {"rejection", "scores"}
    assert "without the jets' pT" in page.text


def test_report_replaces_only_its_earlier_files(tmp_path):
    scores = replace(make_scores(200), columns={})
    (tmp_path / "user.png").write_text("user content")
    write_report(scores, tmp_path)
    write_report(replace(scores, probabilistic=False), tmp_path)
    assert list_stems(tmp_path, "png") == {"user", "rejection", "scores"}
    assert list_stems(tmp_path, "pdf") == {"rejection", "scores"}
    for name in ("calibration.pdf", "report.html"):
        (tmp_path / name).write_text("user content")
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        with pytest.raises(JettagError, match=f"{name}: exists already"):
            write_report(scores, tmp_path)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_report_of_pure_regression_plots_targets(tmp_path):
    scores = make_scores()
    noise = np.random.default_rng(1).normal(size=4000)
    pt = scores.columns["pt"]
    targets = {"m/GeV": Regressed(pt * 0, pt / 100 + noise * pt / 500, pt / 500)}
    scores = replace(scores, logits=np.empty((4000, 0)), classes=(), targets=targets)
    page = PageParser(write_report(scores, tmp_path, plot_labels={"sample": MARKUP}))
    assert list_stems(tmp_path, "png") == {f"target_m_GeV_{suffix}" for suffix in ("pt", "mass", "pulls")}
    assert "Regression of m/GeV" in page.text
    assert "script" not in page.tags
    resolution_ax, bias_ax = study_plots.plot_resolution_against(
        scores, "m/GeV", "pt", Figure().subplots()
    ).figure.axes
    centers, resolution = resolution_ax.lines[0].get_data()
    assert resolution == pytest.approx(centers / 500, rel=0.15)
    assert bias_ax.lines[0].get_ydata() == pytest.approx(centers / 100, abs=0.25)


def test_mistag_plot_curves_use_same_bins():
    ax = plots.plot_mistag_against(make_scores(), "mass", Figure().subplots(), rates=(0.3, 0.02))
    loose, _, tight, _ = (np.array(bars.lines[0].get_data(), float) for bars in ax.containers)
    assert loose[0].tolist() == tight[0].tolist()
    assert (loose[1].mean(), np.nan_to_num(tight[1]).mean()) == pytest.approx((0.3, 0.02), rel=0.03)


def test_comparison_is_written_in_every_format(tmp_path):
    scores = make_scores()
    page = PageParser(
        write_comparison(compare({MARKUP: scores, "b": [scores, scores]}, replicas=10), tmp_path)
    )
    assert MARKUP in page.text
    assert "script" not in page.tags
    assert "Table 4" not in page.text
    suffixes = {path.suffix for path in tmp_path.glob("comparison.*")}
    assert suffixes == {".html", ".md", ".csv", ".tex", ".pdf", ".png"}
    row = (tmp_path / "comparison.csv").read_text().splitlines()[2]
    assert float(row.split(",")[2]) == scores.metrics().loss


def test_plot_rejection_draws_on_given_axes():
    scores = make_scores()
    ax = Figure().subplots()
    assert plots.plot_rejection(scores, ax, label=MARKUP) is ax
    assert np.interp(0.3, *ax.lines[0].get_data()) == pytest.approx(scores.metrics().rejection["0.3"].value)
    assert len(ax.get_legend().get_texts()) == 1


def test_efficiency_plot_follows_pt_dependent_score():
    scores = make_scores()
    ax = plots.plot_efficiency_against(
        replace(scores, logits=scores.columns["pt"]), "pt", Figure().subplots(), [0.5]
    )
    assert ax.lines[0].get_ydata().tolist() == pytest.approx([0] * 5 + [1] * 5, abs=0.01)


def test_mass_sculpting_distinguishes_mass_cut_from_independent_cut():
    scores = make_scores()
    independent = mass_sculpting(scores)
    assert independent.distance == pytest.approx(independent.baseline_distance, rel=0.35)
    sculpted = mass_sculpting(replace(scores, logits=scores.columns["mass"]))
    mass = scores.columns["mass"][::2]
    signal_mass = scores.columns["mass"][1::2]
    edges = [*sculpted.edges[:-1], np.inf]
    before, after = (
        np.histogram(masses, edges)[0] for masses in (mass, mass[mass >= np.sort(signal_mass)[1000]])
    )
    assert sculpted.distance == pytest.approx(jensenshannon(before, after, base=2))
    assert np.nan_to_num(sculpted.ratio[0]) * sculpted.before == pytest.approx(sculpted.after)
    assert sculpted.distance > 5 * sculpted.baseline_distance
    assert np.isnan(mass_sculpting(replace(scores, logits=scores.labels * 1.0)).distance)


def test_quantile_edges_of_integers_are_half_integers():
    assert binned.compute_quantile_edges(np.array([10.0] * 9), 5).tolist() == [9.5, 10.5]


@pytest.mark.parametrize(
    "name", [name for name in vars(plots) if name.startswith("plot_") and name != "plot_history"]
)
def test_plot_of_bare_array_raises_with_remedy(name):
    arguments = ["pt"] if name.endswith("_against") else []
    with pytest.raises(JettagError, match=r"`Scores`.* but got ndarray"):
        getattr(plots, name)(np.linspace(0, 1, 10), *arguments)


@pytest.mark.parametrize("function", [compare, plots.plot_comparison])
def test_comparison_of_bare_arrays_raises_with_remedy(function):
    with pytest.raises(JettagError, match=r"Scores\(labels, logits\)"):
        function({"first": make_scores(100), "second": np.linspace(0, 1, 100)})
