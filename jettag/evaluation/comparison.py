"""The comparison of several taggers on the same jets."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from jettag.data.classes import find_class
from jettag.errors import JettagError
from jettag.evaluation.bootstrap import Difference, compute_differences
from jettag.evaluation.discriminant import BackgroundSpec, RateSpec, SignalSpec, parse_rates
from jettag.evaluation.formatting import format_measurement, format_metric, format_rate, round_to_error
from jettag.evaluation.metrics import (
    SCALAR_TITLES,
    SIGNAL_EFFICIENCIES,
    BinaryMetrics,
    Metrics,
    build_rejection_titles,
    format_overshoot,
    format_rejection,
)
from jettag.evaluation.roc import Efficiency, WorkingPoint
from jettag.evaluation.scores import DEFAULT_CLASSES, Scores, check_scores
from jettag.evaluation.table import Table, TabularResult

SCORE_THRESHOLDS = (0.5, 0.9)

PUBLISHED_RESULTS = Table(
    ["published (ReLN paper, Table 4)", "parameters", "accuracy", "AUC", "rejection at 30%"],
    [
        ["PELICAN", "45k", "0.943", "0.987", "2289 ± 204"],
        ["LorentzNet", "224k", "0.942", "0.987", "2195 ± 173"],
        ["ReLN", "84k", "0.942", "0.987", "1979 ± 87"],
        ["LorentzMACE", "228k", "0.942", "0.987", "1935 ± 85"],
        ["LorentzNet, matched", "84k", "0.942", "0.987", "1821 ± 94"],
        ["ParT", "2.14M", "0.940", "0.986", "1602 ± 81"],
        ["ParticleNet", "498k", "0.938", "0.985", "1298 ± 46"],
        ["BIP", "4k", "0.931", "0.981", "853 ± 68"],
        ["EFN", "82k", "0.927", "0.979", "633 ± 31"],
        ["LGN", "4.5k", "0.929", "0.964", "435 ± 95"],
        ["TopoDNN", "59k", "0.916", "0.972", "295 ± 5"],
    ],
)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(TabularResult):
    """The result of `compare`.

    `taggers` has the scores of each tagger's seeds, and the first tagger is the baseline. `differences` has
    each other tagger's metrics minus the baseline's. `left_out` counts the jets that some tagger could not
    score, which are excluded for all. `official` marks the Top-Tagging test set, and adds published results.
    `efficiencies` and `mistag_rates` are the working points.
    """

    taggers: Mapping[str, Sequence[Scores]]
    differences: Sequence[Difference]
    left_out: int
    official: bool = False
    efficiencies: Sequence[float] = SIGNAL_EFFICIENCIES
    mistag_rates: Sequence[float] = ()

    @cached_property
    def metrics(self) -> dict[str, list[Metrics]]:
        """Each seed's metrics, by tagger. The AUC is that of all signal classes against the background."""
        return {
            name: [
                replace(seed.metrics(self.efficiencies, self.mistag_rates), auc=seed.roc().auc)
                for seed in seeds
            ]
            for name, seeds in self.taggers.items()
        }

    @property
    def _metric_titles(self) -> list[str]:
        return [*SCALAR_TITLES.values(), *build_rejection_titles(self.efficiencies).values()]

    def split_backgrounds(self) -> dict[str, Mapping[str, Sequence[Scores]]]:
        """Return `taggers` for each background of the discriminant, if it has several."""
        subsets: dict[str, dict[str, list[Scores]]] = defaultdict(lambda: defaultdict(list))
        for tagger, seeds in self.taggers.items():
            for seed in seeds:
                for name, subset in seed.split_backgrounds().items():
                    subsets[name][tagger].append(subset)
        return dict(subsets) if len(subsets) > 1 else {}

    def build_background_table(self) -> Table:
        """Tabulate the AUC and the rejections for each background of the discriminant, if it has several."""
        backgrounds = next(iter(self.metrics.values()))[0].backgrounds
        rows = []
        for background in backgrounds if len(backgrounds) > 1 else ():
            for name, seeds in self.metrics.items():
                results = [seed.backgrounds[background] for seed in seeds]
                rows.append([name, background, *_format_seeds(results, ["auc"])])
        return Table(["tagger", "background", *self._metric_titles[2:]], rows)

    def build_summary_table(self) -> Table:
        """Tabulate each metric as mean ± standard deviation over seeds, or with one seed's 68% interval."""
        rows = [
            [name, str(len(seeds)), *_format_seeds(seeds, SCALAR_TITLES)]
            for name, seeds in self.metrics.items()
        ]
        return Table(["tagger", "seeds", *self._metric_titles], rows)

    def build_numeric_table(self) -> Table:
        """Tabulate the summary for CSV, with one number in each cell, at full precision."""
        rows = []
        for name, seeds in self.metrics.items():
            row = [name, str(len(seeds))]
            values = [[getattr(seed, key) for seed in seeds] for key in SCALAR_TITLES]
            values += [[seed.rejection[key].value for seed in seeds] for key in seeds[0].rejection]
            for by_seed in np.array(values, float):
                spread = by_seed.std(ddof=1) if len(seeds) > 1 else np.nan
                row += [str(number) if np.isfinite(number) else "" for number in (by_seed.mean(), spread)]
            rows.append(row)
        titles = [title + suffix for title in self._metric_titles for suffix in ("", " spread")]
        return Table(["tagger", "seeds", *titles], rows)

    def build_difference_table(self) -> Table:
        """Tabulate `differences` with their errors, p-values and verdicts."""
        rows = []
        for difference in self.differences:
            value = round_to_error(difference.value, difference.error, "+")
            error = round_to_error(difference.error, difference.error)
            p_value = f"{difference.p_value:.2g}" if difference.p_value > 1e-4 else "<0.0001"
            rows.append([difference.tagger, difference.metric, value, error, p_value, difference.verdict])
        baseline = next(iter(self.taggers))
        return Table([f"against {baseline}", "metric", "difference", "error", "p", "verdict"], rows)

    def build_cut_table(self) -> Table:
        """Tabulate efficiency and mistag rate at fixed cuts, which can differ even if the AUC does not."""
        results: dict[str, dict[str, list[list[Efficiency]]]] = defaultdict(lambda: defaultdict(list))
        for name, seeds in self.taggers.items():
            for seed, metrics in zip(seeds, self.metrics[name], strict=True):
                for cut, efficiencies in _measure_fixed_cuts(seed.binary(), metrics).items():
                    results[cut][name].append(efficiencies)
        rows = [
            [name, cut, *map(_format_efficiencies, zip(*by_seed, strict=True))]
            for cut, by_tagger in results.items()
            for name, by_seed in by_tagger.items()
        ]
        return Table(["tagger", "cut", "signal efficiency", "mistag rate"], rows)

    def build_tables(self) -> list[Table]:
        tables = [self.build_summary_table(), self.build_background_table()]
        tables += [self.build_difference_table(), self.build_cut_table()]
        return [table for table in tables if table.rows] + ([PUBLISHED_RESULTS] if self.official else [])

    def build_footnotes(self) -> list[str]:
        baseline = next(iter(self.taggers.values()))[0]
        lines = [f"All taggers are evaluated on the same {len(baseline):,} jets."]
        if self.left_out:
            lines.append(f"Excluded for all, because a tagger could not score them: {self.left_out:,}.")
        if baseline.logits.ndim == 2:
            lines.append(f"AUC and rejection are for all signals against {baseline.background_name}.")
        if baseline.backgrounds:
            lines.append(f"The discriminant is {baseline.classes[1]} against {baseline.classes[0]}.")
        if self.differences:
            level = self.differences[0].significance_level
            lines.append(f"A difference is significant if a paired bootstrap gives p < {level:.2g}.")
            if any(difference.tied for difference in self.differences):
                lines.append("Not comparable: tied scores put the cuts at different signal efficiencies.")
            if any(len(seeds) == 1 for seeds in self.taggers.values()):
                lines.append("With one seed, a verdict applies to the trained model, not the architecture.")
        return lines


def compare(
    taggers: Mapping[str, Scores | Sequence[Scores]],
    signal: SignalSpec = None,
    replicas: int = 500,
    *,
    background: BackgroundSpec = None,
    efficiencies: RateSpec = (),
    mistag_rates: RateSpec = (),
) -> Comparison:
    """Compare each tagger with the first, by a paired bootstrap with `replicas` replicas.

    `taggers` maps each name to its scores, or to a list with the scores of each seed. All must be for the
    same jets in the same order. The other parameters are those of `jettag.evaluate`.
    """

    def prepare_scores(scores: Scores) -> Scores:
        scores = scores.narrowed()
        has_class_names = scores.classes != DEFAULT_CLASSES and not scores.backgrounds
        return (
            scores.apply_discriminant(signal, background)
            if (signal or background) and has_class_names
            else scores
        )

    efficiencies = parse_rates(efficiencies, "efficiency") or SIGNAL_EFFICIENCIES
    mistag_rates = parse_rates(mistag_rates, "mistag rate")
    groups = {name: list(map(prepare_scores, seeds)) for name, seeds in list_seeds(taggers).items()}
    all_scores = [seed for seeds in groups.values() for seed in seeds]
    if len(all_scores) < 2 or not all(groups.values()):
        raise JettagError("A comparison needs at least two models, seeds or score files.")
    for scores in all_scores[1:]:
        check_same_jets(all_scores[0], scores)
        _check_same_classes(all_scores[0], scores)
    weights = next((scores.weights for scores in all_scores if scores.weights is not None), None)
    usable = np.all([scores.is_usable for scores in all_scores], axis=0)
    # The jets are the same, so all taggers get the columns and the background classes that any has.
    shared: dict[str, Any] = {"weights": weights}
    shared["columns"] = {key: values for seed in all_scores for key, values in seed.columns.items()}
    if signal or background or any(scores.backgrounds for scores in all_scores):
        reference = next((scores for scores in all_scores if scores.backgrounds), None)
        if reference is None:
            raise all_scores[0].make_error(
                "its classes have no names, so omit the signal and the background."
            )
        shared |= {"backgrounds": reference.backgrounds, "classes": reference.classes}
    for name, seeds in groups.items():
        groups[name] = [replace(seed, **shared).select(usable) for seed in seeds]
        groups[name][0].binary().present()  # raises unless both classes have jets
        groups[name][0].resolve_mistag_rates(mistag_rates)  # raises if there are too few jets
    comparison = Comparison(groups, [], int((~usable).sum()), False, efficiencies, mistag_rates)
    if len(groups) == 1:
        return comparison
    differences = compute_differences(groups, replicas, efficiencies, comparison.split_backgrounds())
    return replace(comparison, differences=differences)


def list_seeds(taggers: Mapping[str, Scores | Sequence[Scores]]) -> dict[str, list[Scores]]:
    """Return the scores of each tagger's seeds as a list. Raise JettagError for any other type."""
    if not isinstance(taggers, Mapping):
        raise JettagError(f"Expected a dict from names to `Scores`, but got {type(taggers).__name__}.")
    groups = {name: list(item) if isinstance(item, Sequence) else [item] for name, item in taggers.items()}
    for scores in chain.from_iterable(groups.values()):
        check_scores(scores)
    return groups


def check_same_jets(reference: Scores, scores: Scores) -> None:
    """Raise JettagError if the length, labels or weights of `scores` differ from those of `reference`."""
    advice = "A comparison needs the same jets in the same order."
    if len(scores) != len(reference):
        cause = f"has {len(scores):,} jets, but {reference.name} has {len(reference):,}."
        raise scores.make_error(f"{cause} {advice}")
    for quantity, expected, actual, tolerance in (
        ("label", reference.labels, scores.labels, 0),
        ("weight", reference.weights, scores.weights, 1e-3),
    ):
        if expected is not None and actual is not None:
            mismatches = np.flatnonzero(~np.isclose(expected, actual, rtol=tolerance, atol=0))
            if mismatches.size:
                cause = f"its {quantity} at index {mismatches[0]} differs from that of {reference.name}."
                raise scores.make_error(f"{cause} {advice}")


def _check_same_classes(reference: Scores, scores: Scores) -> None:
    indices = [find_class(name, reference.classes) for name in scores.classes]
    is_reordered = scores.logits.ndim == 2 and indices != list(range(len(indices)))
    if is_reordered or scores.logits.shape != reference.logits.shape:
        expected = ", ".join(reference.classes)
        raise scores.make_error(f"its classes are not those of {reference.name}: {expected}.")


def _measure_fixed_cuts(binary: Scores, metrics: Metrics) -> dict[str, list[Efficiency]]:
    """Return the efficiencies of each cut for the signal and for the background."""

    def measure_cut(passed: np.ndarray) -> list[Efficiency]:
        classes = (binary.labels == 1, binary.labels == 0)
        return [Efficiency.from_mask(passed[rows], binary.jet_weights[rows]) for rows in classes]

    cuts = {}
    for score in SCORE_THRESHOLDS if binary.probabilistic else ():
        cuts[f"score > {score}"] = measure_cut(binary.logits > np.log(score / (1 - score)))
    for rate, point in metrics.efficiency.items():
        signal, background = measure_cut(binary.logits >= point.threshold)
        signal = replace(signal, low=point.low, high=point.high or 1)  # with the threshold's uncertainty
        cuts[f"{format_rate(float(rate))} of background"] = [signal, background]
    if binary.mistag is not None:
        cuts |= {f"mistag < {rate}": measure_cut(binary.mistag < float(rate)) for rate in metrics.efficiency}
    return cuts


def format_rejections(seeds: Sequence[WorkingPoint], target: float) -> str:
    """Format the rejections of several `seeds` as mean ± standard deviation, or of one with its interval."""
    values = np.array([point.value for point in seeds], float)
    if len(seeds) > 1 and np.isfinite(values).all():
        text = format_measurement(values.mean(), values.std(ddof=1))
    else:
        lowest = min(seeds, key=lambda point: point.low)
        text = format_rejection(lowest if len(seeds) == 1 else replace(lowest, value=None))
    return text + format_overshoot(max(point.efficiency for point in seeds), target)


def _format_seeds(seeds: Sequence[Metrics | BinaryMetrics], scalar_keys: Iterable[str]) -> list[str]:
    """Return a cell for each of `scalar_keys`, and then for each rejection."""
    cells = [format_metric(key, [getattr(seed, key) for seed in seeds], seeds[0].jets) for key in scalar_keys]
    for key in seeds[0].rejection:
        cells.append(format_rejections([seed.rejection[key] for seed in seeds], float(key)))
    return cells


def _format_efficiencies(seeds: Sequence[Efficiency]) -> str:
    percent = np.array([100 * efficiency.value for efficiency in seeds])
    return f"{format_measurement(percent.mean(), percent.std(ddof=1))}%" if len(seeds) > 1 else str(seeds[0])
