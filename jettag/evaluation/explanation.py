"""The result of `jettag.explain`: permutation importances, and the attributions of one jet's constituents."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from jettag.evaluation.formatting import format_measurement, format_metric
from jettag.evaluation.table import Table, TabularResult

MAX_PRINTED_CONSTITUENTS = 10


@dataclass(frozen=True)
class Importance:
    """The permutation importance of one input. The field names are JSON keys."""

    shift: float  # the mean absolute change of the logit
    error: float  # the standard error of `shift`
    auc: float | None  # after the permutation, or None unless there are signal and background jets


@dataclass(frozen=True, eq=False)
class ExplainedJet:
    """One jet. Each array has a value for each constituent, in input order. The field names are JSON keys."""

    index: int  # among the input's jets
    logit: float
    pt: np.ndarray  # in GeV
    deta: np.ndarray  # relative to the jet axis
    dphi: np.ndarray
    parts: np.ndarray  # leave-one-out attributions: the jet's logit minus its logit without the constituent


@dataclass(frozen=True, repr=False, eq=False)
class Explanation(TabularResult):
    """The result of `jettag.explain`."""

    importances: Mapping[str, Importance]  # in descending order
    jet: ExplainedJet
    score_name: str  # the classes that the logit compares
    jet_count: int
    auc: float | None  # without any permutation

    def to_dict(self) -> dict[str, Any]:
        """Return strict JSON values, with null for non-finite numbers."""
        fields = asdict(self.jet).items()
        jet = {key: np.where(np.isfinite(value), value, np.array(None)).tolist() for key, value in fields}
        importances = {name: asdict(importance) for name, importance in self.importances.items()}
        return {"importances": importances, "jets": self.jet_count, "auc": self.auc, "jet": jet}

    def build_tables(self) -> list[Table]:
        input_rows = []
        for name, importance in self.importances.items():
            auc = format_metric("auc", [importance.auc], self.jet_count)
            input_rows.append([name, format_measurement(importance.shift, importance.error), auc])
        input_rows.append(["none", "0", format_metric("auc", [self.auc], self.jet_count)])
        jet = self.jet
        jet_rows = []
        for row in np.argsort(-np.abs(jet.parts))[:MAX_PRINTED_CONSTITUENTS]:
            cells = [f"{values[row]:+.3f}" for values in (jet.deta, jet.dphi, jet.parts)]
            jet_rows.append([str(row), f"{jet.pt[row]:.1f}", *cells])
        return [
            Table(["permuted input", "mean |Δ logit|", "AUC"], input_rows),
            Table([f"constituent of jet {jet.index}", "pT [GeV]", "Δη", "Δφ", "attribution"], jet_rows),
        ]

    def build_footnotes(self) -> list[str]:
        return [
            f"The logit is that of {self.score_name}. Inputs were permuted in {self.jet_count:,} jets.",
            f"Jet {self.jet.index} has the logit {self.jet.logit:.3f}. An attribution is the decrease of the "
            "logit when that constituent is removed, so the attributions need not sum to the logit.",
        ]
