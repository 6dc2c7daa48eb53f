"""The user's choice of what to measure: the discriminant, the working points and the binned variables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jettag.evaluation.binned import compute_binned_metrics
from jettag.evaluation.binning import Binning, BinningSpec, parse_binnings
from jettag.evaluation.discriminant import BackgroundSpec, RateSpec, SignalSpec, parse_rates
from jettag.evaluation.metrics import SIGNAL_EFFICIENCIES, Metrics
from jettag.evaluation.scores import Scores


@dataclass(frozen=True)
class MetricOptions:
    """The parameters of `jettag.evaluate` that have these names. Empty fields select the defaults."""

    signal: SignalSpec = None
    background: BackgroundSpec = None
    efficiencies: Sequence[float] = ()
    mistag_rates: Sequence[float] = ()
    against: Sequence[Binning] = ()
    columns: Sequence[str] = ()  # further per-jet expressions to keep, which have no binned metrics

    @classmethod
    def parse(
        cls,
        signal: SignalSpec = None,
        background: BackgroundSpec = None,
        efficiencies: RateSpec = (),
        mistag_rates: RateSpec = (),
        against: BinningSpec = (),
    ) -> MetricOptions:
        """Validate the working points and the bins, so that an invalid one stops a job before it scores."""
        rates = parse_rates(efficiencies, "efficiency"), parse_rates(mistag_rates, "mistag rate")
        return cls(signal, background, *rates, parse_binnings(against))

    @property
    def has_discriminant(self) -> bool:
        return bool(self.signal or self.background)

    @property
    def keep(self) -> list[str]:
        """The per-jet expressions that the scores must have among their columns."""
        return list(dict.fromkeys([*(binning.expression for binning in self.against), *self.columns]))

    def compute_metrics(self, scores: Scores) -> tuple[Scores, Metrics]:
        """Return `scores` under the discriminant, and their metrics."""
        jet_count = len(scores)
        if self.has_discriminant:
            scores = scores.apply_discriminant(self.signal, self.background)
        metrics = scores.metrics(self.efficiencies, self.mistag_rates)
        efficiencies = self.efficiencies or SIGNAL_EFFICIENCIES
        binned = {
            binning.expression: {
                str(efficiency): compute_binned_metrics(scores, binning, efficiency)
                for efficiency in efficiencies
            }
            for binning in self.against
        }
        notes = {"in_other_classes": jet_count - len(scores)} if self.has_discriminant else {}
        return scores, replace(metrics, against=binned, notes={**metrics.notes, **notes})
