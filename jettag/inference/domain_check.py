"""Check the jets that a model scores against its domain."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jettag.data.jets import Jets
from jettag.errors import JettagError, format_option
from jettag.inference.domain import MIN_SAMPLE_SIZE, take_evenly
from jettag.inference.engine import Outputs
from jettag.inference.model_card import ModelCard
from jettag.reading.column_mapping import parse_jet_definition
from jettag.reading.reader import JetFile

JETS_PER_CHUNK = 128  # the size of the sample that is taken from each chunk
MAX_BUFFERED_JETS = 1024
POOLED_JET_COUNT = 64
# In a loop of calls with fewer than POOLED_JET_COUNT jets, checking each would add up to 9% to the time.
CHECKED_CALL_COUNT = 16  # the first calls of such a loop, which are all checked
CHECK_INTERVAL = 256  # the jets between later checks
MOMENTUM_ONLY_ADVICE = "use a model that reads only momenta, such as `general`"


class OutOfDomainError(JettagError):
    """A sample is plainly unlike the jets that the model was trained on."""


def check_domain(
    card: ModelCard, jets: Jets, source: object, radius: float | None = None, *, override: str = ""
) -> None:
    """Raise OutOfDomainError if the usable `jets` of `source` are outside any of `card.domains`.

    `radius` is their jet radius, if it is known. `override` is the option that disables this check.
    """
    for domain in card.domains:
        if violations := domain.find_violations(jets, card.pt_range, radius):
            remedy = "Fine-tune the model on such jets"
            if any(violation.is_input for violation in violations):
                remedy = (
                    f"Convert other units in the mapping (features.NAME=10*COLUMN), {MOMENTUM_ONLY_ADVICE}"
                )
                remedy += ", or fine-tune this one"
            raise OutOfDomainError(
                f"{source}: is outside the model's domain: "
                f"{'; '.join(violation.description for violation in violations)}. {remedy}. "
                f"To score these jets anyway, give {override or format_option('allow_out_of_domain')}."
            )


def get_clustering_radius(file: JetFile) -> float | None:
    """Return the radius with which the reader clusters the jets of `file`, or None if they are stored."""
    return parse_jet_definition(file.columns.cluster)[1] if file.columns.cluster else None


def check_file_sample(card: ModelCard, file: JetFile, sample: Jets) -> None:
    """Apply `check_domain` to usable jets of `file`, unless its options allow jets outside the domain."""
    if file.options.check_domain:
        check_domain(card, sample, file.source, get_clustering_radius(file))


@dataclass
class DomainMonitor:
    """Samples the chunks of `file`, and checks the sample whenever it is full. Call `flush` at the end."""

    card: ModelCard
    file: JetFile
    _samples: list[Jets] = field(default_factory=list)
    _jet_count: int = 0

    def record_chunk(self, jets: Jets, mask: np.ndarray) -> None:
        """Sample the `jets` where `mask` is true, which must be usable."""
        if self.file.options.check_domain and self.card.domains and mask.any():
            self._samples.append(take_evenly(jets, JETS_PER_CHUNK, mask))
            self._jet_count += len(self._samples[-1])
            if self._jet_count >= MAX_BUFFERED_JETS:
                self.flush()

    def flush(self) -> None:
        """Check the jets that have been sampled since the last check."""
        if self._samples:
            sample = Jets.concatenate(self._samples)
            self._samples = []
            self._jet_count = 0
            check_file_sample(self.card, self.file, sample)


@dataclass
class CallMonitor:
    """Checks jets in memory. The first calls that are too small to be checked alone are checked together."""

    _pool: list[Jets] = field(default_factory=list)
    _jet_count: int = 0  # in `_pool`
    _passed_call_count: int = 0
    _unchecked_jet_count: int = 0

    def check_call(self, card: ModelCard, jets: Jets) -> None:
        """Check the usable `jets` of one call. Pooled jets only warn, since they may be copies of one jet."""
        if len(jets) >= MIN_SAMPLE_SIZE:
            self._unchecked_jet_count += len(jets)
            is_loop = len(jets) < POOLED_JET_COUNT and self._passed_call_count >= CHECKED_CALL_COUNT
            if not is_loop or self._unchecked_jet_count >= CHECK_INTERVAL:
                check_domain(card, take_evenly(jets, JETS_PER_CHUNK), "The array of jets")
                self._passed_call_count += 1
                self._unchecked_jet_count = 0
        elif card.domains and self._jet_count < POOLED_JET_COUNT:
            features = {name: jets.features[name] for name in card.features}
            columns = {name: jets.columns[name] for name in card.jet_columns}
            collections = {name: jets.collections[name] for name in card.collections}
            self._pool.append(Jets(jets.p4, jets.offsets, None, None, features, columns, collections)[:])
            self._jet_count += len(jets)
            if self._jet_count >= POOLED_JET_COUNT:
                try:
                    check_domain(card, Jets.concatenate(self._pool), "The sample of the calls so far")
                except OutOfDomainError as error:
                    _warn_caller(str(error))


def mask_outside_jets(card: ModelCard, jets: Jets, mask: np.ndarray, outputs: Outputs) -> tuple[int, int]:
    """Set `mistag` in `outputs` to NaN outside the pT range, except where the calibration covers the pT.

    Return how many of the jets in `mask` are outside the pT range, and how many have no `mistag`.
    """
    low, high = card.pt_range
    pt = card.pipeline.select(jets).total_pt
    is_outside = mask & ((pt < low) | (pt > high))
    outside_count = int(np.count_nonzero(is_outside))
    if not card.calibration:
        return outside_count, 0
    if "jet_pt" not in card.calibration.columns:
        low, high = card.calibration.pt_range or card.pt_range
        outputs["mistag"][is_outside & ((pt < low) | (pt > high))] = np.nan
    return outside_count, int(np.count_nonzero(mask & np.isnan(outputs["mistag"])))


def warn_outside_jets(card: ModelCard, outside_count: int, without_mistag_count: int, jet_count: int) -> None:
    """Warn of the counts that `mask_outside_jets` returned for `jet_count` jets."""
    if outside_count:
        low, high = card.pt_range
        _warn_caller(
            f"{outside_count:,} of {jet_count:,} jets lie outside the model's pT range of {low:g} to "
            f"{high:g} GeV, where it was not trained."
        )
    if without_mistag_count:
        _warn_caller(
            f"{without_mistag_count:,} of {jet_count:,} jets lie outside the calibrated range, so their "
            "`mistag` is NaN."
        )


def _warn_caller(message: str) -> None:
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),))
