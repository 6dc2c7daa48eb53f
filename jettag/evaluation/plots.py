"""Figures of scores. Each `plot_` function draws on `ax`, or on new axes, and returns the axes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import expit

from jettag.evaluation import binned
from jettag.evaluation.binning import Binning
from jettag.evaluation.comparison import Comparison, list_seeds
from jettag.evaluation.figures import (
    COLORS,
    add_legend,
    add_lower_panel,
    create_axes,
    escape_label,
    get_axis_label,
    points,
    shorten_names,
)
from jettag.evaluation.figures import label as label
from jettag.evaluation.figures import style as style
from jettag.evaluation.formatting import format_metric, format_rate
from jettag.evaluation.scores import Scores, check_scores

EFFICIENCY_GRID = np.linspace(0.05, 1, 191)  # the signal efficiencies of a rejection curve
PROFILE_EFFICIENCIES = (0.3, 0.5, 0.8)  # the default signal efficiencies of binned figures


def get_rejection_label(scores: Scores) -> str:
    """Return the axis label of the rejection, which names the background of a discriminant if it has one."""
    name = escape_label(scores.background_name, 20) if len(scores.backgrounds) == 1 else "Background"
    return f"{name} rejection"


def _format_rejection_axes(ax: Axes) -> None:
    ax.update_datalim([(0.5, 1), (0.5, 2)])  # a perfect tagger has no curve that would set the limits
    ax.set(xlabel="Signal efficiency", ylabel="Background rejection", xlim=(0, 1), yscale="log")
    ax.grid(True)


def _draw_band(ax: Axes, value: np.ndarray, low: np.ndarray, high: np.ndarray, **options: Any) -> None:
    """Draw a curve over EFFICIENCY_GRID with its limits, where all three are finite."""
    finite = np.isfinite(value) & np.isfinite(low) & np.isfinite(high)
    color = ax.plot(EFFICIENCY_GRID, np.where(finite, value, np.nan), **options)[0].get_color()
    ax.fill_between(EFFICIENCY_GRID, low, high, where=finite.tolist(), color=color, alpha=0.22, linewidth=0)


def plot_rejection(scores: Scores, ax: Axes | None = None, label: str | None = None) -> Axes:
    """Plot rejection against signal efficiency with a 68% band, for each signal or background class.

    `label` names the tagger in the legend.
    """
    check_scores(scores)
    ax = ax or create_axes()
    present = scores.present()
    signals = [index for index in present if index != scores.background_index]
    curves = dict(enumerate(scores.split_backgrounds().values()))  # by the index of the color
    curves = curves or {index: scores.binary(scores.classes[index]) for index in signals}
    is_multiclass = len(curves) > 1
    for index, binary in curves.items():
        background, signal = binary.classes
        roc = binary.roc()
        name = (
            f"{label}: {background if scores.backgrounds else signal}" if label and is_multiclass else label
        )
        name = escape_label(name or f"{signal} against {background}")
        auc = format_metric("auc", [roc.auc], len(binary))
        color = COLORS[index % len(COLORS)] if len(signals) > 1 else None
        _draw_band(ax, *roc.compute_rejection(EFFICIENCY_GRID), label=f"{name}, AUC {auc}", color=color)
    _format_rejection_axes(ax)
    return add_legend(ax, loc="best" if is_multiclass else "upper right")


def plot_comparison(
    comparison: Comparison | Mapping[str, Scores | Sequence[Scores]], ax: Axes | None = None
) -> tuple[Axes, Axes]:
    """Plot each tagger's rejection, above a panel with its ratio to the baseline. Returns both axes.

    `comparison` may also map each tagger's name to its scores, or to those of its seeds.
    """
    taggers = list_seeds(comparison.taggers if isinstance(comparison, Comparison) else comparison)
    ax = ax or create_axes()
    ratio_ax = add_lower_panel(ax)
    baseline = None
    for name, seeds in zip(shorten_names(taggers), taggers.values(), strict=True):
        # The shape is (seeds, value and limits, grid).
        curves = np.array([seed.roc().compute_rejection(EFFICIENCY_GRID) for seed in seeds])
        curves[~np.isfinite(curves)] = np.nan
        value, low, high = curves[0]
        if len(seeds) > 1:
            name += f" ({len(seeds)} seeds)"
            value = curves[:, 0].mean(0)
            spread = curves[:, 0].std(0, ddof=1)
            low = np.maximum(value - spread, curves[:, 0].min(0))
            high = value + spread
        baseline = value if baseline is None else baseline
        _draw_band(ax, value, low, high, label=name)
        _draw_band(ratio_ax, value / baseline, low / baseline, high / baseline)
    _format_rejection_axes(ax)
    ax.set(xlabel="", ylabel=get_rejection_label(seeds[0]))
    if seeds[0].backgrounds:  # flavour taggers pass no background below an efficiency of about 50%
        is_drawn = np.isfinite(np.array([line.get_ydata() for line in ax.lines], float)).any(0)
        ax.set_xlim(left=np.floor(10 * EFFICIENCY_GRID[is_drawn.argmax()]) / 10)
    # Few jets pass the tightest cuts, and their noise must not set the axis limits.
    ratios = [np.append(line.get_ydata(), 1) for line in ratio_ax.lines]
    bottom = np.nanquantile(ratios, 0.1, axis=1).min()
    top = np.nanquantile(ratios, 0.9, axis=1).max()
    margin = 0.35 * (top - bottom) + (0.05 if len(taggers) > 1 else 0.5)
    ratio_ax.set(xlabel="Signal efficiency", ylabel="Ratio", ylim=(max(bottom - margin, 0), top + margin))
    ratio_ax.grid(True)
    return add_legend(ax, loc="upper right"), ratio_ax


def plot_scores(scores: Scores, ax: Axes | None = None) -> Axes:
    """Plot each class's normalized distribution of the logit of all signals against the background."""
    check_scores(scores)
    ax = ax or create_axes()
    usable = scores.select(scores.is_usable)
    logits = usable.binary().logits
    bin_count = int(np.clip(len(logits) ** 0.4, 10, 60))
    edges = np.histogram_bin_edges(np.quantile(logits, [5e-4, 1 - 5e-4]), bin_count)
    logits = logits.clip(edges[0], edges[-1])
    masks = {scores.classes[index]: (index, usable.labels == index) for index in scores.present()}
    if scores.backgrounds:
        named_masks = [*usable.backgrounds.items(), (scores.classes[1], usable.labels == 1)]
        masks = {name: (index, mask) for index, (name, mask) in enumerate(named_masks) if mask.any()}
    for name, (index, mask) in masks.items():
        weights = usable.jet_weights[mask]
        fractions, _ = np.histogram(logits[mask], edges, weights=weights / weights.sum())
        ax.stairs(
            fractions, edges, label=escape_label(name), color=COLORS[index % len(COLORS)], linewidth=1.8
        )
    ax.set(xlabel="Logit" if scores.probabilistic else "Score", ylabel="Fraction of jets", yscale="log")
    ax.set_ylim(top=ax.get_ylim()[1] * 4)
    return add_legend(ax, loc="upper center", ncols=min(len(masks), 5), columnspacing=1)


def _compute_profiles(
    scores: Scores,
    against: Binning,
    class_index: int,
    select: Callable[[Scores, float], np.ndarray],
    targets: Sequence[float],
) -> tuple[np.ndarray, dict[float, np.ndarray]]:
    """Return common bin edges of `against`, and one class's efficiency for `select` at each of `targets`."""
    binary = scores.binary()
    rows = binary.labels == class_index
    masks = {target: select(binary, target)[rows] for target in targets}
    values = binary.get_column(against.expression)[rows]
    if not np.isfinite(values).any():
        name = binary.classes[class_index]
        raise binary.make_error(f"no jet of class {name} has a finite `{against.expression}`.")
    # The rarer outcome of a typical cut limits the number of bins that the sample can populate.
    minority_count = np.median([min(mask.sum(), (~mask).sum()) for mask in masks.values()])
    edge_values = binary.get_column(against.expression) if against.edges else values
    edges = binned.resolve_edges(against, edge_values, binary.name, int(np.clip(minority_count // 10, 3, 10)))
    weights = binary.jet_weights[rows]
    return edges, {x: binned.compute_binned_efficiency(values, masks[x], weights, edges) for x in targets}


def _draw_limits(ax: Axes, edges: np.ndarray, limits: np.ndarray, marker: str, color: Any) -> None:
    points(ax, edges, limits, limits, limits, fmt=marker, color=color, ms=8, elinewidth=0.6)


def draw_rejection_profile(
    ax: Axes, edges: np.ndarray, mistag_profile: np.ndarray, name: str
) -> tuple[Any, ...]:
    """Draw the inverse of `mistag_profile` (3, bins), and return the rejection, its limits and its color."""
    rate, low, high = mistag_profile
    with np.errstate(divide="ignore"):
        rejection, upper = 1 / np.where(rate == 0, np.nan, [rate, low])
    color = points(ax, edges, rejection, 1 / high, upper, label=name).lines[0].get_color()
    _draw_limits(ax, edges, np.where(rate == 0, 1 / high, np.nan), "^", color)
    return rejection, 1 / high, upper, color


def format_log_profile(ax: Axes, column: str, ylabel: str, legend_title: str) -> Axes:
    """Label the logarithmic axes `ax` of a quantity in bins of `column`, and add the legend."""
    ax.set(xlabel=get_axis_label(column), ylabel=ylabel, yscale="log")
    bottom, top = ax.get_ylim()
    ax.set_ylim(bottom, top * (top / bottom) ** 0.25)  # space for the legend
    return add_legend(ax, title=legend_title, loc="upper center", ncols=3)


def plot_efficiency_against(
    scores: Scores,
    against: str | Binning,
    ax: Axes | None = None,
    efficiencies: Sequence[float] = PROFILE_EFFICIENCIES,
) -> Axes:
    """Plot the signal efficiency in bins of `against`, for cuts with inclusive `efficiencies`.

    `against` is a key of `scores.columns`, or `KEY:EDGE,EDGE,...`, here and in the other functions.
    """
    check_scores(scores)
    ax = ax or create_axes()
    against = Binning.parse(against)
    edges, profiles = _compute_profiles(scores, against, 1, binned.select_by_efficiency, efficiencies)
    for efficiency, profile in profiles.items():
        points(ax, edges, *profile, label=format_rate(efficiency))
    ax.set(xlabel=get_axis_label(against.expression), ylabel="Signal efficiency", ylim=(0, 1.25))
    ax.set_yticks(np.linspace(0, 1, 6))
    return add_legend(ax, title="Inclusive signal efficiency", loc="upper center", ncols=3)


def plot_rejection_against(
    scores: Scores,
    against: str | Binning,
    ax: Axes | None = None,
    efficiencies: Sequence[float] = PROFILE_EFFICIENCIES,
    per_bin_cut: bool = False,
) -> Axes:
    """Plot the rejection in bins of `against`. A triangle is a lower limit, where no background passes.

    The cuts have the signal `efficiencies` inclusively, or with `per_bin_cut` in every bin.
    """
    check_scores(scores)
    ax = ax or create_axes()
    against = Binning.parse(against)
    binary = scores.binary()
    values = binary.get_column(against.expression)
    edges, profiles = _compute_profiles(binary, against, 0, binned.select_by_efficiency, efficiencies)
    for efficiency, profile in profiles.items():
        if per_bin_cut:
            profile = binned.compute_mistag_profile(binary, values, edges, efficiency, per_bin_cut)
        draw_rejection_profile(ax, edges, profile, format_rate(efficiency))
    title = "Signal efficiency in each bin" if per_bin_cut else "Inclusive signal efficiency"
    return format_log_profile(ax, against.expression, get_rejection_label(scores), title)


def plot_mistag_against(
    scores: Scores,
    against: str | Binning = "mass",
    ax: Axes | None = None,
    rates: Sequence[float] = (0.1, 0.01),
) -> Axes:
    """Plot the mistag rate in bins of the column `against`. A triangle is an upper limit.

    The cuts are `mistag < rate` for a calibrated model, and otherwise fixed cuts with inclusive `rates`.
    """
    check_scores(scores)
    ax = ax or create_axes()
    against = Binning.parse(against)
    edges, profiles = _compute_profiles(scores, against, 0, binned.select_by_mistag_rate, rates)
    for target, (rate, low, high) in profiles.items():
        bars = points(ax, edges, np.where(rate > 0, rate, np.nan), low, high, label=format_rate(target))
        color = bars.lines[0].get_color()
        _draw_limits(ax, edges, np.where(rate == 0, high, np.nan), "v", color)
        ax.axhline(target, color=color, linestyle=":", linewidth=1)
    title = "Inclusive mistag rate" if scores.mistag is None else "Calibrated working point"
    return format_log_profile(ax, against.expression, "Mistag rate", title)


def plot_calibration(scores: Scores, ax: Axes | None = None) -> Axes:
    """Plot a reliability diagram: the observed signal fraction against the predicted signal probability."""
    check_scores(scores)
    if not scores.probabilistic:
        raise scores.make_error("its scores are not probabilities, so they have no calibration.")
    ax = ax or create_axes()
    binary = scores.binary()
    edges = np.linspace(0, 1, 21 if len(binary) > 20_000 else 11)
    probability = expit(binary.logits)
    fractions = binned.compute_binned_efficiency(probability, binary.labels == 1, binary.jet_weights, edges)
    sums, counts = (np.histogram(probability, edges, weights=weights)[0] for weights in (probability, None))
    ax.plot([0, 1], [0, 1], "--", color="grey", linewidth=1, label="Perfect calibration")
    errors = np.abs(fractions[1:] - fractions[0])
    ax.errorbar(sums / np.where(counts, counts, np.nan), fractions[0], errors, fmt="o", label="Observed")
    ax.set(xlabel="Predicted signal probability", ylabel="Signal fraction")
    return add_legend(ax, loc="upper left")


def plot_confusion(scores: Scores, ax: Axes | None = None) -> Axes:
    """Plot the confusion matrix, normalized within each true class."""
    check_scores(scores)
    ax = ax or create_axes()
    matrix = scores.confusion()
    totals = matrix.sum(1, keepdims=True)
    fractions = matrix / np.where(totals > 0, totals, np.nan)
    ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    names = [escape_label(name, 16) for name in scores.classes]
    font_size = min(14, 100 / len(names))
    for (row, column), fraction in np.ndenumerate(fractions):
        if np.isfinite(fraction) and len(names) <= 20:
            color = "white" if fraction > 0.55 else "black"
            ax.text(column, row, f"{fraction:z.2f}", ha="center", va="center", color=color, size=font_size)
    ticks = range(len(names))
    ax.set_xticks(ticks, names, rotation=40, ha="right", rotation_mode="anchor", fontsize=font_size + 1)
    ax.set_yticks(ticks, names, fontsize=font_size + 1)
    ax.tick_params(which="both", length=0)
    ax.set(xlabel="Predicted class", ylabel="True class")
    return ax


def plot_sculpting(
    scores: Scores,
    ax: Axes | None = None,
    efficiencies: Sequence[float] = (0.5, 0.8),
    rates: Sequence[float] = (),
    against: str | Binning = "mass",
) -> Axes:
    """Plot the background's `against` before and after cuts, with their ratio and Jensen–Shannon distance.

    The cuts have the signal `efficiencies`, unless `rates` defines them as in `plot_mistag_against`.
    """
    check_scores(scores)
    ax = ax or create_axes()
    ratio_ax = add_lower_panel(ax)
    kind = "Background" if scores.mistag is None else "Calibrated"
    against = Binning.parse(against)
    measure_sculpting = partial(binned.mass_sculpting, scores, against=against)
    cuts = {f"{kind} {format_rate(rate)}": measure_sculpting(rate=rate) for rate in rates}
    cuts = cuts or {f"Signal {format_rate(target)}": measure_sculpting(target) for target in efficiencies}
    first = next(iter(cuts.values()))
    ax.stairs(first.before, first.edges, fill=True, color="0.85", label="Before the cut")
    for (name, cut), color in zip(cuts.items(), COLORS, strict=False):
        distance = f"JS distance {cut.distance:.2f} (random cut {cut.baseline_distance:.2f})"
        name += f": {distance if cut.passing else 'no jet passes'}"
        ratio = np.where(cut.ratio[0] > 0, cut.ratio, np.nan)  # omits empty bins
        points(ax, cut.edges, *ratio * cut.before, color=color, ms=4, label=name)
        points(ratio_ax, cut.edges, *ratio, color=color, ms=4)
    ax.set(ylabel="Fraction of jets", ylim=(0, ax.get_ylim()[1] * 1.35))
    max_ratio = np.nan_to_num([cut.ratio[0] for cut in cuts.values()]).max()
    ratio_ax.axhline(1, color="grey", linewidth=1, zorder=0)
    xlabel = (
        "Background jet mass [GeV]" if against.expression == "mass" else get_axis_label(against.expression)
    )
    ratio_ax.set(xlabel=xlabel, ylabel="Ratio", ylim=(0, max(2.4, 1.25 * max_ratio)))
    return add_legend(ax, loc="upper left")


def plot_history(
    history: Sequence[Mapping[str, Any]], curves: Mapping[str, str], ax: Axes | None = None, ylabel: str = ""
) -> Axes:
    """Plot learning curves. `history` has a row for each epoch, and `curves` maps its keys to labels."""
    ax = ax or create_axes()
    for key, name in curves.items():
        values = np.array([row.get(key) for row in history], float)
        ax.plot([row["epoch"] for row in history], values, "o-", label=escape_label(name))
    ax.set(xlabel="Epoch", ylabel=ylabel)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return add_legend(ax)
