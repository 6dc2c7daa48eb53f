"""Figures that compare taggers in bins of a variable, above a panel with the ratio to the first."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from jettag.evaluation import binned, figures, plots
from jettag.evaluation.binning import Binning
from jettag.evaluation.formatting import format_rate
from jettag.evaluation.scores import Scores


def plot_binned_comparison(
    taggers: Mapping[str, Sequence[Scores]],
    against: str | Binning,
    efficiency: float,
    ax: Axes | None = None,
    per_bin_cut: bool = False,
) -> tuple[Axes, Axes]:
    """Plot each tagger's rejection in bins of `against`, and its ratio to the first. Returns both axes.

    `taggers` has the scores of each seed on the same jets, and seeds are averaged. The cut has the signal
    `efficiency` inclusively, or with `per_bin_cut` in every bin. A triangle is a lower limit.
    """
    ax = ax or figures.create_axes()
    ratio_ax = figures.add_lower_panel(ax)
    binning = Binning.parse(against)
    first = next(iter(taggers.values()))[0].binary()
    values = first.get_column(binning.expression)
    edges = binned.resolve_edges(binning, values, first.name)
    baseline = None
    for name, seeds in zip(figures.shorten_names(taggers), taggers.values(), strict=True):
        profiles = [
            binned.compute_mistag_profile(seed.binary(), values, edges, efficiency, per_bin_cut)
            for seed in seeds
        ]
        rejection, low, high, color = plots.draw_rejection_profile(ax, edges, np.mean(profiles, 0), name)
        baseline = rejection if baseline is None else baseline
        figures.points(ratio_ax, edges, rejection / baseline, low / baseline, high / baseline, color=color)
    title = f"{format_rate(efficiency)} signal efficiency {'in each bin' if per_bin_cut else 'inclusively'}"
    plots.format_log_profile(ax, binning.expression, plots.get_rejection_label(first), title)
    ratio_ax.set(xlabel=ax.get_xlabel(), ylabel="Ratio")
    ratio_ax.axhline(1, color="grey", linewidth=1, zorder=0)
    ax.set_xlabel("")
    return ax, ratio_ax
