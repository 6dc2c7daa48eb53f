"""Figures and pages of data over stacked simulation. `ax` is as in `plots`."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from jettag.evaluation import figures
from jettag.evaluation.figures import COLORS, add_legend, create_axes, escape_label
from jettag.evaluation.modelling import DataComparison
from jettag.evaluation.page import Panel, PlotLabels, write_page
from jettag.evaluation.scale_factors import ScaleFactors, format_p_value
from jettag.evaluation.template_fit import FAIL, PASS

PLOTTED_INPUT_COUNT = 4
_BAND_STYLE: dict[str, Any] = {
    "fill": True,
    "facecolor": "none",
    "hatch": "////",
    "edgecolor": "0.35",
    "linewidth": 0,
}


def plot_distribution(comparison: DataComparison, expression: str = "score", ax: Axes | None = None) -> Axes:
    """Plot the data over the stacked processes for the variable `expression`, above their ratio."""
    ax = ax or create_axes()
    item = comparison.distributions[expression]
    stack = list(item.simulation), item.values, item.variances
    _draw_stack(ax, expression, item.edges, item.data.values(), *stack, log=expression == "score")
    return add_legend(ax, title=_format_goodness(**item.goodness_of_fit), loc="upper center", ncols=3)


def plot_fit(
    result: ScaleFactors,
    *,
    passing: bool = True,
    postfit: bool = True,
    index: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot the passing or the failing jets of the bin `index`, after or before the fit."""
    ax = ax or create_axes()
    fit = result.fits[index]
    region = PASS if passing else FAIL
    templates = fit.postfit if postfit else fit.prefit
    scale = 1 if postfit else fit.data.sum() / templates.values.sum()
    stack = (
        templates.processes,
        scale * templates.values[:, region],
        scale**2 * templates.variances[:, region],
    )
    _draw_stack(ax, result.fit.expression, np.array(result.fit.edges), fit.data[region], *stack)
    title = f"{'Post' if postfit else 'Pre'}-fit, {result.cut.format_region(passing)}"
    title += f", {escape_label(result.bin_names[index])}" if result.bins else ""
    return add_legend(ax, title=title, loc="upper center", ncols=3)


def plot_scale_factors(result: ScaleFactors, process: str, ax: Axes | None = None) -> Axes:
    """Plot the scale factor of `process` in each of the result's `bins`."""
    ax = ax or create_axes()
    bins = result.bins or result.fit
    edges = np.array(bins.edges if result.bins else [bins.edges[0], bins.edges[-1]])
    values, errors = np.transpose([(item.value, item.error) for item in result.get_estimates(process)])
    figures.points(
        ax, _close_edges(edges), values, values - errors, values + errors, label=escape_label(process)
    )
    ax.axhline(1, color="grey", linewidth=1, zorder=0)
    ax.margins(y=0.3)
    ax.set(xlabel=figures.get_axis_label(bins.expression), ylabel="Scale factor")
    return add_legend(ax, loc="upper right")


def plot_input(comparison: DataComparison, name: str, ax: Axes | None = None) -> Axes:
    """Plot the shape of the input `name` in the bins that rank it, which are drawn with equal widths."""
    ax = ax or create_axes()
    item = comparison.inputs[name]
    has_missing = bool(item.data.values[-1] or item.simulation.values[-1])
    edges = np.arange(len(item.data.values) + has_missing, dtype=float)
    (observed, errors), (expected, expected_errors) = (
        (fractions[: len(edges) - 1], np.sqrt(covariance.diagonal().clip(0))[: len(edges) - 1])
        for fractions, covariance in (item.data.compute_shape(), item.simulation.compute_shape())
    )
    ax.stairs(expected, edges, fill=True, color=COLORS[0], label="Simulation")
    ratio_ax = _draw_data(
        ax, edges, observed, observed - errors, observed + errors, expected, expected_errors
    )
    ticks: dict[float, str] = {index: f"{edge:.3g}" for index, edge in enumerate(item.data.edges, 1)}
    ticks |= {len(edges) - 1.5: "NaN"} if has_missing else {}
    ratio_ax.set_xticks(list(ticks), list(ticks.values()), fontsize=10, rotation=45)
    ratio_ax.tick_params(axis="x", which="minor", length=0)
    ax.tick_params(axis="x", which="minor", length=0)
    ratio_ax.set_xlabel(figures.get_axis_label(name))
    ax.set(ylabel="Fraction of entries", ylim=(0, 1.5 * max(expected.max(), (observed + errors).max(), 1e-9)))
    return add_legend(
        ax, title=_format_goodness(item.chi2, item.ndof, item.p_value), loc="upper center", ncols=3
    )


def write_data_comparison(
    comparison: DataComparison, path: Path, labels: PlotLabels = None, inputs: Sequence[Path] = ()
) -> Path:
    """Write the page `path`, with a figure for each variable and for the worst modelled inputs."""
    caption = "The outer bins include the jets beyond them."
    panels = [
        Panel("Variables", f"variable_{number}", caption, partial(plot_distribution, comparison, expression))
        for number, expression in enumerate(comparison.distributions, 1)
    ]
    caption = "Shapes only. The errors count jets as independent, and not their constituents."
    panels += [
        Panel("The worst modelled inputs", f"input_{number}", caption, partial(plot_input, comparison, name))
        for number, name in enumerate(list(comparison.inputs)[:PLOTTED_INPUT_COUNT], 1)
    ]
    return write_page(path, "Data and simulation", comparison._repr_html_(), panels, labels, inputs=inputs)


def write_scale_factors(
    result: ScaleFactors, path: Path, labels: PlotLabels = None, inputs: Sequence[Path] = ()
) -> Path:
    """Write the page `path`, with the passing and failing jets before and after each fit."""

    def draw_fit(index: int, postfit: bool, passing: bool, ax: Axes) -> None:
        plot_fit(result, passing=passing, postfit=postfit, index=index, ax=ax)

    panels = [
        Panel("Scale factors", f"scale_factor_{number}", "", partial(plot_scale_factors, result, process))
        for number, process in enumerate(result.fits[0].scale_factors if result.bins else (), 1)
    ]
    for index, name in enumerate(result.bin_names):
        for stage, caption in ("prefit", "The simulation is scaled to the data's total."), ("postfit", ""):
            for region in "pass", "fail":
                stem = f"{stage}_{region}" + (f"_{index + 1}" if result.bins else "")
                draw = partial(draw_fit, index, stage == "postfit", region == "pass")
                panels.append(Panel(f"The fit of {name}", stem, caption, draw))
    return write_page(path, "Scale factors", result._repr_html_(), panels, labels, inputs=inputs)


def _format_goodness(chi2: float, ndof: float, p_value: float) -> str:
    text = f"χ² / ndof = {chi2:.1f} / {ndof}, p = {format_p_value(p_value)}"
    return text.replace("= <", "<").removesuffix(", p = ")


def _close_edges(edges: np.ndarray) -> np.ndarray:
    """Replace infinite outer `edges`, giving their bins the mean width of the others."""
    finite = edges[np.isfinite(edges)]
    low, high = (finite[0], finite[-1]) if len(finite) else (0, 0)
    width = np.diff(finite).mean() if len(finite) > 1 else 1
    return np.nan_to_num(edges, neginf=low - width, posinf=high + width)


def _draw_stack(
    ax: Axes,
    expression: str,
    edges: np.ndarray,
    counts: np.ndarray,
    processes: Sequence[str],
    values: np.ndarray,
    variances: np.ndarray,
    *,
    log: bool = False,
) -> None:
    """Draw `counts` (bins,) with Poisson intervals over `values` (processes, bins), the first on top."""
    edges = _close_edges(edges)
    tops = values[::-1].cumsum(0)[::-1]
    for name, top, height, color in zip(processes, tops, values, cycle(COLORS)):
        ax.stairs(
            top,
            edges,
            baseline=top - height,
            fill=True,
            color=color,
            linewidth=0,
            label=escape_label(name, 18),
        )
    low = np.nan_to_num(stats.gamma.ppf(stats.norm.cdf(-1), counts))
    high = stats.gamma.ppf(stats.norm.cdf(1), counts + 1)
    errors = np.sqrt(variances.sum(0))
    ratio_ax = _draw_data(ax, edges, counts, low, high, tops[0], errors)
    ratio_ax.set_xlabel(figures.get_axis_label(expression))
    peak = max(high.max(), (tops[0] + errors).max())
    headroom = 1.35 + 0.13 * np.ceil((len(processes) + 2) / 3)  # for the rows of the legend
    limits = (0.5, 0.5 * (2 * peak) ** headroom) if log else (0, headroom * peak)
    ax.set(ylabel="Jets / bin", yscale="log" if log else "linear", ylim=limits)


def _draw_data(
    ax: Axes,
    edges: np.ndarray,
    observed: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    expected: np.ndarray,
    errors: np.ndarray,
) -> Axes:
    """Draw the data and the band of the simulation on `ax`, and return a new panel with their ratios."""
    ratio_ax = figures.add_lower_panel(ax)
    denominator = np.where(expected > 0, expected, np.nan)
    for panel, divisor in (ax, 1), (ratio_ax, denominator):
        upper, lower = (np.nan_to_num((expected + sign * errors) / divisor) for sign in (1, -1))
        panel.stairs(upper, edges, baseline=lower, label="Stat. error of sim.", **_BAND_STYLE)
        figures.points(
            panel, edges, observed / divisor, low / divisor, high / divisor, color="black", label="Data"
        )
    ratio_ax.axhline(1, color="grey", linewidth=1, zorder=0)
    deviations = np.nan_to_num(np.abs([low, high] / denominator - 1)).max(0)
    extent = np.clip(1.3 * np.quantile(deviations, 0.9), 0.02, 0.99)
    ratio_ax.set(ylabel="Data / sim.", xlim=edges[[0, -1]], ylim=(1 - extent, 1 + extent))
    for ratios, sign, marker in (observed / denominator, 1, "^"), (observed / denominator, -1, "v"):
        centers = ((edges[1:] + edges[:-1]) / 2)[sign * (ratios - 1) > extent]  # of the points off the scale
        ratio_ax.plot(
            centers, np.full(len(centers), 1 + 0.88 * sign * extent), marker, color="black", mfc="white"
        )
    return ratio_ax
