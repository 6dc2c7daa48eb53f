"""The tables and figures of each kind of report. Each writer returns the path of its HTML page."""

import csv
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from jettag.errors import JettagError
from jettag.evaluation import plots, study_plots
from jettag.evaluation.binning import Binning
from jettag.evaluation.comparison import Comparison
from jettag.evaluation.comparison_plots import plot_binned_comparison
from jettag.evaluation.explanation import Explanation
from jettag.evaluation.metrics import Metrics
from jettag.evaluation.options import MetricOptions
from jettag.evaluation.page import Panel, PlotLabels, write_page
from jettag.evaluation.scores import Scores
from jettag.evaluation.shifts import NOMINAL, SystematicShifts
from jettag.evaluation.symmetry import SymmetryScan
from jettag.evaluation.table import Table, format_html

REPORT_EFFICIENCIES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)  # of the signal
_COLUMN_TITLES = {"pt": "pT", "eta": "η", "multiplicity": "multiplicity", "mass": "mass"}
_OVERFLOW_CAPTION = "The outer bins include the underflow and overflow."
_LIMIT_CAPTION = "A triangle is a lower limit: no background passes."
_CUT_MODES = {"": False, "_flat": True}  # the suffix of a figure's name, and `per_bin_cut`
_CONFUSION_CAPTION = "Each row is normalized to one."


def write_report(
    scores: Scores,
    directory: str | Path,
    run_directory: str | Path | None = None,
    metrics: Metrics | None = None,
    plot_labels: PlotLabels = None,
    options: MetricOptions | None = None,
) -> Path:
    """Write `report.html` and its figures to `directory`.

    `run_directory` adds learning curves. `metrics` replaces `scores.metrics()`, for example to add notes.
    `options` has the working points and the bins. Every numeric one of `scores.columns` is plotted.
    """
    options = options or MetricOptions()
    metrics = metrics or scores.metrics()
    columns = [name for name in _COLUMN_TITLES if np.isfinite(scores.columns.get(name, np.nan)).any()]
    sources = {"Model": run_directory, "Jets": scores.name}
    footnotes = [f"{kind}: {name}" for kind, name in sources.items() if name]
    footnotes += metrics.build_footnotes()
    if missing := ", ".join(title for name, title in _COLUMN_TITLES.items() if name not in columns):
        footnotes.append(f"The scores came without the jets' {missing}, so those figures are omitted.")
    titles = []
    panels: list[Panel] = []
    if metrics.rejection:
        roc = scores.roc()
        efficiencies = sorted({*REPORT_EFFICIENCIES, *options.efficiencies})
        points = {str(efficiency): roc.find_signal_point(efficiency) for efficiency in efficiencies}
        metrics = replace(metrics, rejection=points)
        panels += _iter_classification_panels(scores, columns, options.efficiencies)
        for binning in _list_binnings(scores, options.against):
            panels += _iter_variable_panels(scores.binary(), binning, options)
        signal = f"{len(metrics.per_class)} classes" if metrics.per_class else scores.classes[1]
        titles.append(f"Tagging {signal} against {scores.background_name}")
        if metrics.per_class:
            footnotes.append("Unless a class is named, all signal classes are combined.")
    if scores.targets:
        titles.append(f"Regression of {', '.join(scores.targets)}")
    panels += _iter_target_panels(scores, metrics, columns)
    if run_directory and Path(run_directory, "history.csv").is_file():
        panels += _iter_history_panels(Path(run_directory, "history.csv"))
    title = ". ".join(titles) or "Evaluation"
    summary = format_html(metrics.build_tables(), footnotes)
    return write_page(Path(directory, "report.html"), title, summary, panels, plot_labels)


def write_comparison(
    comparison: Comparison,
    directory: str | Path,
    inputs: Sequence[str] = (),
    plot_labels: PlotLabels = None,
    against: Sequence[Binning] = (),
) -> Path:
    """Write `comparison.html`, its figure, and the tables in Markdown, LaTeX and CSV to `directory`.

    None of the paths `inputs` is overwritten. `against` adds figures of the rejection in those bins.
    """
    tables = comparison.build_tables()
    attachments = {
        "comparison.md": "\n".join(map(Table.to_markdown, tables)),
        "comparison.tex": "\n".join(map(Table.to_latex, tables)),
        "comparison.csv": comparison.build_numeric_table().to_csv(),
        "differences.csv": comparison.build_difference_table().to_csv(),
    }
    caption = "The band is the standard deviation over seeds, or the 68% interval of a single seed."
    panels = [Panel("Rejection", "comparison", caption, partial(plots.plot_comparison, comparison))]
    subsets = {f"_{name}": taggers for name, taggers in comparison.split_backgrounds().items()}
    for suffix, taggers in subsets.items():
        panels.append(
            Panel("Rejection", f"comparison{suffix}", caption, partial(plots.plot_comparison, taggers))
        )
    baseline = next(iter(comparison.taggers.values()))[0]
    if not against and baseline.backgrounds and "pt" in baseline.columns:
        against = [Binning("pt")]
    for binning, efficiency in product(against, comparison.efficiencies):
        section = f"Rejection against {binning.expression}"
        for (suffix, taggers), (mode, per_bin_cut) in product(
            (subsets or {"": comparison.taggers}).items(), _CUT_MODES.items()
        ):
            draw = partial(plot_binned_comparison, taggers, binning, efficiency, per_bin_cut=per_bin_cut)
            stem = f"comparison_{binning.expression}{suffix}_{100 * efficiency:g}{mode}"
            panels.append(Panel(section, stem, _LIMIT_CAPTION, draw))
    path = Path(directory, "comparison.html")
    summary = comparison._repr_html_()
    return write_page(path, "Comparison of taggers", summary, panels, plot_labels, attachments, inputs)


def write_symmetry(scan: SymmetryScan, directory: str | Path) -> Path:
    """Write `symmetry.html` and a figure for each boost and rotation to `directory`."""
    plot = partial(study_plots.plot_symmetry, scan)
    panels = [Panel("Score", motion.name, "", partial(plot, motion)) for motion in scan.amounts]
    return write_page(Path(directory, "symmetry.html"), "Symmetry scan", scan._repr_html_(), panels)


def write_shifts(shifts: SystematicShifts, path: Path, plot_labels: PlotLabels = None) -> Path:
    """Write the page `path` and a figure for each cut."""
    panels = []
    for number, cut in enumerate(shifts.cuts[NOMINAL], 1):
        draw = partial(study_plots.plot_shifts, shifts, cut)
        panels.append(
            Panel(
                "Changes", f"variations_{number}", "Errors are paired, except for alternative samples.", draw
            )
        )
    return write_page(path, "Systematic variations at fixed cuts", shifts._repr_html_(), panels, plot_labels)


def write_explanation(explanation: Explanation, path: Path, plot_labels: PlotLabels = None) -> Path:
    """Write the page `path`, with figures of the importances and of the explained jet."""
    figures = (
        ("importance", "Correlated inputs divide their importance.", study_plots.plot_importance),
        ("jet", "A marker's area grows with the constituent's pT.", study_plots.plot_jet),
    )
    panels = [Panel("Figures", stem, caption, partial(plot, explanation)) for stem, caption, plot in figures]
    title = f"Feature importance for {explanation.score_name}"
    return write_page(path, title, explanation._repr_html_(), panels, plot_labels)


def _list_binnings(scores: Scores, against: Sequence[Binning]) -> list[Binning]:
    """Return `against`, and the other kept columns of `scores` that have finite numbers."""
    listed = {*_COLUMN_TITLES, *(binning.expression for binning in against)}
    kept = {name: np.asarray(values) for name, values in scores.columns.items() if name not in listed}
    names = [
        name for name, values in kept.items() if values.dtype.kind in "biuf" and np.isfinite(values).any()
    ]
    return [*against, *map(Binning, names)]


def _iter_rejection_panels(
    binary: Scores, section: str, binning: Binning, efficiencies: Sequence[float], modes: Mapping[str, bool]
) -> Iterator[Panel]:
    """Yield the signal efficiency in the bins, and each background's rejection for each of `modes`."""
    efficiencies = efficiencies or plots.PROFILE_EFFICIENCIES
    draw = partial(plots.plot_efficiency_against, binary, binning, efficiencies=efficiencies)
    yield Panel(section, f"efficiency_{binning.expression}", "Each cut is the same in all bins.", draw)
    subsets = {f"_{name}": subset for name, subset in binary.split_backgrounds().items()}
    for suffix, subset in subsets.items() if len(subsets) > 1 else [("", binary)]:
        for mode, per_bin_cut in modes.items():
            plot = partial(plots.plot_rejection_against, efficiencies=efficiencies, per_bin_cut=per_bin_cut)
            stem = f"rejection_{binning.expression}{suffix}{mode}"
            yield Panel(section, stem, _LIMIT_CAPTION, partial(plot, subset, binning))


def _iter_variable_panels(binary: Scores, binning: Binning, options: MetricOptions) -> Iterator[Panel]:
    """Yield the figures of a variable that the user has chosen."""
    section = f"Dependence on {binning.expression}"
    yield from _iter_rejection_panels(binary, section, binning, options.efficiencies, _CUT_MODES)
    rates = options.mistag_rates or (0.1, 0.01)
    draw = partial(plots.plot_mistag_against, binary, binning, rates=rates)
    yield Panel(section, f"mistag_{binning.expression}", "A triangle is an upper limit.", draw)
    draw = partial(plots.plot_sculpting, binary, rates=rates, against=binning)
    yield Panel(section, f"sculpting_{binning.expression}", "The background before and after each cut.", draw)


def _iter_classification_panels(
    scores: Scores, columns: Sequence[str], efficiencies: Sequence[float]
) -> Iterator[Panel]:
    for stem, caption, plot, is_applicable in (
        ("rejection", "Drawn where any background passes.", plots.plot_rejection, True),
        ("scores", _OVERFLOW_CAPTION, plots.plot_scores, True),
        ("calibration", "It depends on the class fractions.", plots.plot_calibration, scores.probabilistic),
        ("confusion", _CONFUSION_CAPTION, plots.plot_confusion, scores.logits.ndim == 2),
    ):
        if is_applicable:
            yield Panel("Separation", stem, caption, partial(plot, scores))
    for name, subset in scores.split_backgrounds().items():
        draw: Callable[..., object] = partial(
            plots.plot_comparison, {f"{scores.classes[1]} against {name}": [subset]}
        )
        yield Panel("Separation", f"rejection_{name}", "The lower panel shows the relative error.", draw)
    binary = scores.binary()
    for name in (name for name in columns if name != "mass"):
        modes = _CUT_MODES if name == "pt" else {"": False}
        yield from _iter_rejection_panels(binary, "Kinematic dependence", Binning(name), efficiencies, modes)
    section = "Mass sculpting"
    is_calibrated = scores.mistag is not None
    for name in ("mass", "pt") if is_calibrated else ("mass",):
        if name in columns:
            caption = "A triangle is an upper limit: no background passes."
            yield Panel(section, f"mistag_{name}", caption, partial(plots.plot_mistag_against, binary, name))
    if "mass" in columns:
        caption = "Fixed cuts. The Jensen–Shannon distance is 0 for equal spectra and 1 for disjoint ones."
        yield Panel(section, "sculpting", caption, partial(plots.plot_sculpting, binary))
        if is_calibrated:
            draw = partial(plots.plot_sculpting, binary, rates=(0.1, 0.01))
            yield Panel(section, "sculpting_calibrated", "Cuts on mistag.", draw)


def _iter_target_panels(scores: Scores, metrics: Metrics, columns: Sequence[str]) -> Iterator[Panel]:
    for name, target in metrics.targets.items():
        section = f"Regression of {name}"
        for column in ("pt", "mass"):
            if column in columns and target.bias is not None:
                caption = "The bias is the median residual, and the resolution is half the central 68% width."
                draw = partial(study_plots.plot_resolution_against, scores, name, column)
                yield Panel(section, f"target_{name}_{column}", caption, draw)
        if target.coverage is not None:
            draw = partial(study_plots.plot_pulls, scores, name)
            yield Panel(section, f"target_{name}_pulls", _OVERFLOW_CAPTION, draw)
    for name, constituents in scores.constituents.items():
        draw = partial(plots.plot_confusion, constituents)
        yield Panel("Constituent classification", f"constituent_{name}", _CONFUSION_CAPTION, draw)


def _iter_history_panels(path: Path) -> Iterator[Panel]:
    try:
        with path.open(newline="", encoding="utf-8") as stream:
            history = [{key: float(value) for key, value in row.items()} for row in csv.DictReader(stream)]
    except (OSError, ValueError, TypeError) as error:
        raise JettagError(f"{path}: is damaged ({error}). Evaluate the model file to skip it.") from None
    loss_curves = {"train_loss": "Training", "val_loss": "Validation"}
    metric_curves = {"val_auc": "AUC", "val_accuracy": "Accuracy"}
    for stem, caption, curves, ylabel in (
        ("learning_loss", "The training loss is the mean over the epoch.", loss_curves, "Loss"),
        ("learning_metrics", "On the validation jets.", metric_curves, "Validation"),
    ):
        if history and {"epoch", *curves} <= set(history[0]):
            draw = partial(plots.plot_history, history, curves, ylabel=ylabel)
            yield Panel("Training", stem, caption, draw)
