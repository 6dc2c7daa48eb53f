"""The result of `jettag.vary`: the changes of efficiency and mistag rate under systematic variations."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from jettag.evaluation.formatting import format_measurement, format_metric, format_rate, round_to_error
from jettag.evaluation.roc import Efficiency, compute_weighted_quantile, count_effective_jets
from jettag.evaluation.scores import MIN_PASSING_JETS, Scores
from jettag.evaluation.table import Table, TabularResult

NOMINAL = "nominal"


@dataclass(frozen=True)
class Shift:
    """The efficiency of one cut for one class, under one variation. The field names are JSON keys."""

    value: float
    change: float  # `value` minus the nominal efficiency
    error: float  # of `change`; for the same jets it is paired, so that only migrating jets contribute

    @classmethod
    def from_masks(cls, nominal: np.ndarray, varied: np.ndarray, weights: np.ndarray) -> Shift:
        """Compare the masks of the same jets that pass the cut before and after the variation."""
        migrations = varied.astype(float) - nominal
        weights = weights / weights.sum()
        change = float(weights @ migrations)
        return cls(float(weights @ varied), change, float(np.linalg.norm(weights * (migrations - change))))

    @classmethod
    def from_samples(cls, passed: Sequence[np.ndarray], weights: Sequence[np.ndarray]) -> Shift:
        """Compare the masks `passed` of the nominal and an independent sample, with their `weights`."""
        nominal, other = map(Efficiency.from_mask, passed, weights, strict=True)
        error = np.hypot(nominal.high - nominal.low, other.high - other.low) / 2
        return cls(other.value, other.value - nominal.value, float(error))


@dataclass(frozen=True)
class CutShift:
    """The effect of one variation on one cut. A field is None if a sample lacks that class."""

    efficiency: Shift | None  # of the signal
    mistag: Shift | None  # of the background


@dataclass(frozen=True, repr=False)
class SystematicShifts(TabularResult):
    """The result of `jettag.vary`."""

    cuts: Mapping[str, Mapping[str, CutShift]]  # by variation, starting with NOMINAL, and then by cut
    auc: Mapping[str, float | None]  # by variation; None for a sample of one class
    jet_count: int
    notes: Sequence[str] = ()

    @classmethod
    def from_scores(
        cls,
        nominal: Scores,
        varied: Mapping[str, Scores],
        alternatives: Mapping[str, Scores] | None = None,
        efficiencies: Sequence[float] = (),
        mistag_rates: Sequence[float] = (),
    ) -> SystematicShifts:
        """Apply cuts that are fixed on `nominal` to `varied`, the same jets, and `alternatives`, other jets.

        All are two-class scores, of which one class may have no jets. The signal `efficiencies` and the
        `mistag_rates` define the cuts.
        """
        alternatives = alternatives or {}
        background_count = count_effective_jets(nominal.jet_weights[nominal.labels == 0])
        default_rate = 0.01 if 0.01 * background_count >= MIN_PASSING_JETS else 0.1
        rates = nominal.resolve_mistag_rates(mistag_rates) if mistag_rates else [default_rate]
        thresholds = {"score > 0.5": 0.0}
        for label, name, targets in (1, "signal", efficiencies or [0.5]), (0, "background", rates):
            rows = nominal.labels == label
            for target in targets if label in _list_labels(nominal) else ():
                quantile = compute_weighted_quantile(
                    -nominal.logits[rows], nominal.jet_weights[rows], target - 1e-12
                )
                thresholds[f"{format_rate(target)} of nominal {name}"] = -float(quantile)

        def apply_cuts(scores: Scores) -> dict[str, np.ndarray]:
            masks = {cut: scores.logits >= threshold for cut, threshold in thresholds.items()}
            if scores.mistag is None:
                return masks
            return masks | {f"mistag < {rate}": scores.mistag < rate for rate in rates}

        def measure_shift(name: str, cut: str, label: int) -> Shift | None:
            scores = variations[name]
            if label not in labels[NOMINAL] & labels[name]:
                return None
            rows = [nominal.labels == label, scores.labels == label]
            if nominal.mistag is not None and scores.mistag is not None and cut not in thresholds:
                # A jet that a variation moves out of the calibrated range has not migrated across the cut.
                rows = [rows[0] & ~np.isnan(nominal.mistag), rows[1] & ~np.isnan(scores.mistag)]
                if name not in alternatives:
                    rows = [rows[0] & rows[1]] * 2
                if not (rows[0].any() and rows[1].any()):
                    return None
            passed = [masks[NOMINAL][cut][rows[0]], masks[name][cut][rows[1]]]
            weights = [nominal.jet_weights[rows[0]], scores.jet_weights[rows[1]]]
            if name in alternatives:
                return Shift.from_samples(passed, weights)
            return Shift.from_masks(passed[0], passed[1], weights[0])

        variations = {NOMINAL: nominal, **varied, **alternatives}
        labels = {name: _list_labels(scores) for name, scores in variations.items()}
        for name, scores in variations.items():
            if not labels[name] & labels[NOMINAL]:
                raise scores.make_error(
                    f"has no usable jet of a class that {nominal.name} has. Give other jets."
                )
        masks = {name: apply_cuts(scores) for name, scores in variations.items()}
        cuts = {
            name: {
                cut: CutShift(measure_shift(name, cut, 1), measure_shift(name, cut, 0)) for cut in masks[name]
            }
            for name in variations
        }
        aucs = {
            name: scores.roc().auc if len(labels[name]) == 2 else None for name, scores in variations.items()
        }
        return cls(cuts, aucs, len(nominal))

    def to_dict(self) -> dict[str, Any]:
        """Return strict JSON values."""
        content = asdict(self)
        variations = {name: {"auc": self.auc[name], "cuts": cuts} for name, cuts in content["cuts"].items()}
        return {"variations": variations, "jets": self.jet_count}

    def build_tables(self) -> list[Table]:
        def format_shift(shift: Shift | None, variation: str) -> list[str]:
            if shift is None:
                return ["", ""]
            binomial_error = abs(shift.value * (1 - shift.value) / self.jet_count) ** 0.5
            change = format_measurement(100 * shift.change, 100 * shift.error, "+")
            value = round_to_error(100 * shift.value, 100 * binomial_error)
            return [f"{value}%", "" if variation == NOMINAL else change]

        tables = []
        for cut in self.cuts[NOMINAL]:
            rows = [
                [name, *format_shift(cuts[cut].efficiency, name), *format_shift(cuts[cut].mistag, name)]
                for name, cuts in self.cuts.items()
            ]
            tables.append(Table([cut, "signal efficiency", "change", "mistag rate", "change"], rows))
        rows = [
            [name, format_metric("auc", [auc], self.jet_count)]
            for name, auc in self.auc.items()
            if auc is not None
        ]
        return tables + ([Table(["variation", "AUC"], rows)] if rows else [])

    def build_footnotes(self) -> list[str]:
        units = (
            f"Changes are in percentage points. Variations of the {self.jet_count:,} jets have paired errors."
        )
        return [units, *self.notes]


def _list_labels(scores: Scores) -> set[int]:
    """Return the labels that have jets. Raise JettagError if the weights of one have no positive sum."""
    labels = set(np.unique(scores.labels).tolist())
    for label in labels:
        if (total := scores.jet_weights[scores.labels == label].sum()) <= 0:
            cause = f"the weights of class {scores.classes[label]} add up to {total:.3g}."
            raise scores.make_error(f"{cause} Each class needs a positive sum.")
    return labels
