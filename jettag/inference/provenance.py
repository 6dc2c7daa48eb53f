"""The record of the jets that a model and its ancestors were trained on, and the search for jets in it."""

import base64
import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import Field

from jettag.config.schema import StrictConfig
from jettag.data.identity import HASH_BITS, is_among
from jettag.errors import JettagError

SKETCH_CAPACITY = 1 << 17  # hashes, which take 0.75 MB in a model file
MAX_FULL_SKETCHES = 4  # a model with more folds divides their capacity among its sketches
EXACT_SKETCH_SIZE = 1024  # the capacity of `ModelCard.trained_on`
HASH_RANGE = 1 << HASH_BITS


class JetSketch(StrictConfig):
    """A set of jets, stored as all of its hashes (see `hash_leading_momenta`) that are below `threshold`.

    Up to SKETCH_CAPACITY jets, that is every hash. For more, it is a uniform sample of constant size.
    """

    threshold: int = Field(gt=0, le=HASH_RANGE)
    # The differences of the sorted hashes as little-endian uint64, byte-transposed, in zlib and base64.
    encoded_hashes: str = Field(repr=False)

    @classmethod
    def from_hashes(cls, hashes: np.ndarray, parents: Sequence[JetSketch] = (), fold_count: int = 1) -> Self:
        """Return the union of `hashes` (jets,) and `parents`, for a model with `fold_count` sketches."""
        capacity = SKETCH_CAPACITY * MAX_FULL_SKETCHES // max(fold_count, MAX_FULL_SKETCHES)
        threshold = min((parent.threshold for parent in parents), default=HASH_RANGE)
        if len(hashes) > capacity:  # avoids sorting all of them
            threshold = min(threshold, int(np.partition(hashes, capacity)[capacity]))
        parts = (hashes, *(parent.hashes for parent in parents))
        kept = np.unique(np.concatenate([part[part < threshold] for part in parts]))
        if len(kept) > capacity:
            threshold = int(kept[capacity])
        differences = np.diff(kept[:capacity], prepend=np.uint64(0)).astype("<u8")
        content = zlib.compress(differences.view(np.uint8).reshape(-1, 8).T.tobytes())
        return cls(threshold=threshold, encoded_hashes=base64.b64encode(content).decode())

    @classmethod
    def merge(cls, sketches: Sequence[JetSketch], fold_count: int) -> Self:
        """Return the union of `sketches`, for a model with `fold_count` sketches."""
        return cls.from_hashes(np.empty(0, np.uint64), sketches, fold_count)

    @cached_property
    def hashes(self) -> np.ndarray:
        """The sorted hashes, as uint64."""
        try:
            compressed = base64.b64decode(self.encoded_hashes)
            content = zlib.decompressobj().decompress(compressed, 8 * SKETCH_CAPACITY)
            return np.frombuffer(content, np.uint8).reshape(8, -1).T.copy().view("<u8").ravel().cumsum()
        except ValueError, zlib.error:
            raise JettagError("The model's `training_jets` are damaged. Copy its file again.") from None

    def __eq__(self, other: object) -> bool:  # pydantic would also compare the cached array
        return isinstance(other, JetSketch) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash(self.encoded_hashes)


def estimate_multiplicities(
    sketches: Sequence[JetSketch], hashes: np.ndarray, folds: np.ndarray | None
) -> np.ndarray:
    """Return, for each row of `hashes` (jets, 2), the number of training jets that it represents.

    That is 0 for a jet that is not in its sketch, and otherwise the inverse of the sampling fraction. `folds`
    (jets,) gives the index of each jet's sketch, and is None if there is one sketch.
    """
    multiplicities = np.zeros(len(hashes))
    for index, sketch in enumerate(sketches):
        rows = slice(None) if folds is None else folds == index
        multiplicities[rows] = is_among(hashes[rows], sketch.hashes) * (HASH_RANGE / sketch.threshold)
    return multiplicities


def estimate_exact_multiplicities(smallest_hashes: Sequence[int], hashes: np.ndarray) -> np.ndarray:
    """As `estimate_multiplicities`, for `ModelCard.trained_on` and the `hashes` of `hash_all_momenta`."""
    sorted_hashes = np.sort(np.array(smallest_hashes, np.uint64))
    # A full sketch may have lost some entries as duplicates.
    is_sample = len(sorted_hashes) > EXACT_SKETCH_SIZE // 4 and sorted_hashes[-1] < 0.98 * 2**64
    return is_among(hashes, sorted_hashes) * (2**64 / float(sorted_hashes[-1]) if is_sample else 1.0)


def check_fold_assignment(sketches: Sequence[JetSketch], hashes: np.ndarray, folds: np.ndarray) -> None:
    """Raise if `folds` assigns a jet to a member that trained on it, although another member did not."""
    hashes = hashes[estimate_multiplicities(sketches, hashes, folds) > 0]
    for sketch in sketches if len(hashes) else ():
        if ((hashes < sketch.threshold).all(1) & ~is_among(hashes, sketch.hashes)).any():
            raise JettagError(
                "Some of these jets were training jets with other event numbers, so the model would score "
                "them with a fold that trained on them. Restore their original event numbers."
            )
