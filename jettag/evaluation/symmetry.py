"""The result of `jettag.symmetry_scan`: how the logits change when the input is boosted or rotated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from jettag.evaluation.table import Table, TabularResult

# Whether the beam momenta are transformed with the jet, and the name of each case in tables and plots.
BEAM_MODES = {True: "beams transformed", False: "beams fixed"}


@dataclass(frozen=True)
class Motion:
    """A one-parameter group of Lorentz transformations. `plane` has two indices into (E, px, py, pz)."""

    name: str
    plane: tuple[int, int]

    @property
    def is_boost(self) -> bool:
        return 0 in self.plane

    def matrix(self, amount: float) -> np.ndarray:
        """Return the 4×4 transformation for `amount`: a boost's rapidity, or an angle in radians."""
        even = np.cosh(amount) if self.is_boost else np.cos(amount)
        odd = np.sinh(amount) if self.is_boost else np.sin(amount)
        matrix = np.eye(4)
        matrix[np.ix_(self.plane, self.plane)] = [[even, odd if self.is_boost else -odd], [odd, even]]
        return matrix


MOTIONS = (
    Motion("boost along z", (0, 3)),
    Motion("boost along x", (0, 1)),
    Motion("rotation about z", (1, 2)),
    Motion("rotation about x", (2, 3)),
)


@dataclass(frozen=True, repr=False, eq=False)
class SymmetryScan(TabularResult):
    """The result of `jettag.symmetry_scan`."""

    amounts: Mapping[Motion, np.ndarray]  # rapidities or angles, starting at zero
    logits: Mapping[tuple[Motion, bool], np.ndarray]  # by motion and beam mode: (amounts, jets, classes)

    @classmethod
    def from_function(
        cls, compute_logits: Callable[[np.ndarray, bool], np.ndarray], max_rapidity: float, step_count: int
    ) -> SymmetryScan:
        """Scan `compute_logits(matrix, transform_beams)` in `step_count` steps, to `max_rapidity` or 180°."""
        nominal = compute_logits(np.eye(4), True)
        amounts = {}
        logits = {}
        for motion in MOTIONS:
            amounts[motion] = np.linspace(0, max_rapidity if motion.is_boost else np.pi, step_count + 1)
            for transform_beams in BEAM_MODES:
                steps = [compute_logits(motion.matrix(x), transform_beams) for x in amounts[motion][1:]]
                logits[motion, transform_beams] = np.stack([nominal, *steps])
        return cls(amounts, logits)

    def compute_deviations(self, motion: Motion, transform_beams: bool) -> np.ndarray:
        """Return each jet's largest change of a logit relative to class 0, over the scan of `motion`."""
        logits = self.logits[motion, transform_beams]
        change = logits - logits[0]
        return np.abs(change - change[..., :1]).max((0, -1))

    def build_tables(self) -> list[Table]:
        rows = []
        for motion, amounts in self.amounts.items():
            row = [motion.name, f"rapidity {amounts[-1]:g}" if motion.is_boost else "180°"]
            for transform_beams in BEAM_MODES:
                deviations = self.compute_deviations(motion, transform_beams)
                row += [f"{np.median(deviations):.2g}", f"{deviations.max():.2g}"]
            rows.append(row)
        titles = [f"{mode}: {statistic}" for mode in BEAM_MODES.values() for statistic in ("median", "max")]
        return [Table(["change of the logit", "up to", *titles], rows)]

    def build_footnotes(self) -> list[str]:
        return [
            f"Over {next(iter(self.logits.values())).shape[1]:,} jets, transformed after preprocessing.",
            "With the beams transformed, the change is a rounding error, "
            "except for jet images and imported weights.",
            "With the beams fixed, only rotations about z are a symmetry.",
        ]
