"""Counts of the jets that were read and excluded."""

from dataclasses import dataclass

import numpy as np

from jettag.data.jets import NO_CLASS
from jettag.reading.options import Chunk
from jettag.reading.reader import JetFile


@dataclass
class Cutflow:
    """The number of jets read, and of those excluded for each reason. The field names are stored in files."""

    jets: int = 0
    cut: int = 0
    in_no_class: int = 0
    unusable: int = 0
    first_unusable: int | None = None  # an index among all jets, in input order
    outside_pt_range: int = 0
    without_mistag: int = 0
    trained_on: int = 0  # an estimate if the model records only a sample of its training jets

    def record_chunk(self, file: JetFile, chunk: Chunk) -> np.ndarray:
        """Count the jets of `chunk`, and return the (jets,) mask of the selected ones.

        A jet is selected if it passes the cuts and, if `file` was opened as labelled, has a class.
        """
        jets = chunk.jets
        selected = chunk.passes_cuts
        if file.options.labelled:
            selected = selected & (jets.labels != NO_CLASS)
        self.cut += int((~chunk.passes_cuts).sum())
        self.in_no_class += int(chunk.passes_cuts.sum() - selected.sum())
        unusable = selected & ~jets.usable
        if self.first_unusable is None and unusable.any():
            self.first_unusable = self.jets + int(unusable.argmax())
        self.unusable += int(unusable.sum())
        self.jets += len(jets)
        return selected

    def record_overlap(self, multiplicities: np.ndarray) -> None:
        """Count the training jets of a chunk, given the result of `ModelCard.estimate_overlap`."""
        self.trained_on = min(self.trained_on + round(float(multiplicities.sum())), self.jets)

    def __add__(self, other: Cutflow) -> Cutflow:
        """Return the cutflow of these jets followed by those of `other`."""
        first_unusable = self.first_unusable
        if first_unusable is None and other.first_unusable is not None:
            first_unusable = self.jets + other.first_unusable
        names = vars(self).keys() - {"first_unusable"}
        counts = {name: getattr(self, name) + getattr(other, name) for name in names}
        return Cutflow(**counts, first_unusable=first_unusable)

    def __str__(self) -> str:
        counts = {
            "fail the cuts": self.cut,
            "in none of the classes": self.in_no_class,
            f"unusable (empty or not finite; the first at index {self.first_unusable})": self.unusable,
            "outside the model's pT range": self.outside_pt_range,
            "outside the calibrated range, without `mistag`": self.without_mistag,
            "used to train the model": self.trained_on,
        }
        exclusions = [f"{count:,} {reason}" for reason, count in counts.items() if count]
        return ", ".join([f"{self.jets:,} jets", *exclusions])
