"""Figures of regressions, systematic variations, explanations and symmetry scans. `ax` is as in `plots`."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from scipy.special import softmax

from jettag.evaluation import binned, figures
from jettag.evaluation.explanation import Explanation
from jettag.evaluation.figures import COLORS, add_legend, create_axes, escape_label
from jettag.evaluation.regression import BIAS_ERROR_FACTOR, RESOLUTION_ERROR_FACTOR
from jettag.evaluation.roc import compute_weighted_quantile, count_effective_jets
from jettag.evaluation.scores import Scores, check_scores
from jettag.evaluation.shifts import NOMINAL, SystematicShifts
from jettag.evaluation.symmetry import BEAM_MODES, Motion, SymmetryScan


def plot_pulls(scores: Scores, target: str, ax: Axes | None = None) -> Axes:
    """Plot the residuals of `target` in units of the predicted sigma, with a standard normal density."""
    check_scores(scores)
    ax = ax or create_axes()
    truth, predicted, sigma = scores.targets[target]
    with np.errstate(all="ignore"):
        pulls = (predicted - truth) / sigma
    finite = np.isfinite(pulls)
    weights = scores.jet_weights[finite]
    density, edges = np.histogram(pulls[finite].clip(-5, 5), 40, (-5, 5), weights=weights, density=True)
    ax.stairs(density, edges, linewidth=1.8, label=escape_label(target))
    grid = np.linspace(-5, 5, 201)
    ax.plot(grid, np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), "--", color="grey", label="Standard normal")
    ax.set(xlabel="(Predicted − true) / predicted σ", ylabel="Density")
    return add_legend(ax, loc="upper right")


def plot_resolution_against(scores: Scores, target: str, against: str, ax: Axes | None = None) -> Axes:
    """Plot the resolution of `target` in bins of the column `against`, above a panel with its bias."""
    check_scores(scores)
    ax = ax or create_axes()
    regressed = scores.targets[target]
    finite = np.isfinite(regressed.truth) & np.isfinite(regressed.predicted)
    values = np.where(finite, scores.get_column(against), np.nan)
    edges = binned.compute_quantile_edges(values, int(np.clip(np.isfinite(values).sum() // 100, 1, 10)))
    profile = np.full((4, len(edges) - 1), np.nan)
    for index, rows in enumerate(binned.group_by_bin(values, edges)):
        weights = scores.jet_weights[rows]
        metrics = regressed.select(rows).metrics(weights)
        if metrics.resolution is not None:
            error = metrics.resolution / np.sqrt(count_effective_jets(weights))
            median_sigma = compute_weighted_quantile(regressed.sigma[rows], weights, 0.5)
            profile[:, index] = metrics.bias, metrics.resolution, error, median_sigma
    bias, resolution, error, median_sigma = profile
    bias_ax = figures.add_lower_panel(ax, 0.6)
    for panel, y, factor in (ax, resolution, RESOLUTION_ERROR_FACTOR), (bias_ax, bias, BIAS_ERROR_FACTOR):
        figures.points(panel, edges, y, y - factor * error, y + factor * error, label="Observed")
    ax.stairs(median_sigma, edges, baseline=None, color=COLORS[1], linewidth=1.5, label="Median predicted σ")
    ax.set(ylabel="Resolution", ylim=(0, 1.35 * ax.get_ylim()[1]))
    bias_ax.axhline(0, color="grey", linewidth=1, zorder=0)
    bias_ax.set(xlabel=figures.get_axis_label(against), ylabel="Bias")
    return add_legend(ax, title=escape_label(target), loc="upper center", ncols=2)


def _label_rows(ax: Axes, names: list[str]) -> None:
    labels = [escape_label(name, 32) for name in names]
    ax.set_yticks(range(len(names)), labels, fontsize=min(13, 250 / len(names)))
    ax.tick_params(axis="y", which="both", length=0)


def plot_shifts(shifts: SystematicShifts, cut: str, ax: Axes | None = None) -> Axes:
    """Plot the relative change of the efficiency and mistag rate of `cut` under each variation."""
    ax = ax or create_axes()
    names = [name for name in shifts.cuts if name != NOMINAL]
    for key, title, offset in ("efficiency", "Signal efficiency", -0.13), ("mistag", "Mistag rate", 0.13):
        nominal, *varied = (getattr(shifts.cuts[name][cut], key) for name in (NOMINAL, *names))
        if nominal is None:
            continue
        scale = 100 / (nominal.value or np.nan)
        change, error = (
            np.transpose([(shift.change, shift.error) if shift else (np.nan, np.nan) for shift in varied])
            * scale
        )
        positions = np.arange(len(names)) + offset
        label = f"{title} ({100 * nominal.value:.3g}%)"
        ax.errorbar(change, positions, xerr=np.abs(error), fmt="o", elinewidth=1.2, label=label)
    ax.vlines(0, -0.5, len(names), color="grey", linewidth=1, zorder=0)
    _label_rows(ax, names)
    ax.set(xlabel="Relative change [%]", ylim=(len(names) - 0.5, -0.6 - 0.3 * len(names)))
    return add_legend(ax, title=f"Cut: {cut}", loc="upper center")


def plot_importance(explanation: Explanation, ax: Axes | None = None) -> Axes:
    """Plot the permutation importance of each input."""
    ax = ax or create_axes()
    shifts, errors = np.transpose([(item.shift, item.error) for item in explanation.importances.values()])
    ax.barh(range(len(shifts)), shifts, 0.6, xerr=errors)
    _label_rows(ax, list(explanation.importances))
    ax.set(xlabel="Permutation importance (mean |Δ logit|)", ylim=(len(shifts) - 0.4, -0.6))
    return ax


def plot_jet(explanation: Explanation, ax: Axes | None = None) -> Axes:
    """Plot the explained jet's constituents, sized by pT and colored by their attribution."""
    ax = ax or create_axes()
    jet = explanation.jet
    rows = np.argsort(-jet.pt)  # soft constituents are drawn on top
    extent = 1.25 * np.nanmax(np.abs([jet.deta, jet.dphi])) or 1
    limit = np.nanmax(np.abs(jet.parts)) or 1
    colors: dict[str, Any] = {"c": jet.parts[rows], "cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    sizes = 14 + 3000 * jet.pt[rows] / jet.pt.sum()
    markers = ax.scatter(jet.deta[rows], jet.dphi[rows], sizes, edgecolors="0.3", linewidths=0.6, **colors)
    ax.set(xlabel="Δη", ylabel="Δφ", xlim=(-extent, extent), ylim=(-extent, extent))
    with plt.style.context(figures.RC_PARAMS):
        ax.figure.colorbar(markers, ax=ax, label="Attribution to the logit")
        title = f"Jet {jet.index}, logit {jet.logit:.2f}"
        ax.text(0.04, 0.95, title, transform=ax.transAxes, va="top", fontsize=12)
    return ax


def plot_symmetry(scan: SymmetryScan, motion: Motion, ax: Axes | None = None) -> Axes:
    """Plot the mean score under `motion`, for the jets that are tagged before it and for the others."""
    ax = ax or create_axes()
    amounts = scan.amounts[motion] if motion.is_boost else np.degrees(scan.amounts[motion])
    for transform_beams, mode in BEAM_MODES.items():
        score = 1 - softmax(scan.logits[motion, transform_beams], -1)[..., 0]
        tagged = score[0] > 0.5
        line_style = "-" if transform_beams else "o--"
        for name, mask, color in (("Tagged", tagged, COLORS[1]), ("Not tagged", ~tagged, COLORS[0])):
            if mask.any():
                ax.plot(amounts, score[:, mask].mean(1), line_style, color=color, label=f"{name}, {mode}")
    xlabel = f"Rapidity of the {motion.name}" if motion.is_boost else f"{motion.name.capitalize()} [degrees]"
    ax.set(xlabel=xlabel, ylabel="Mean signal probability", ylim=(0, 1.25), yticks=np.linspace(0, 1, 6))
    return add_legend(ax, loc="upper center", ncols=2)
