"""The input and output types of the reader."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from jettag.data.jets import Jets
from jettag.data.preprocessing import Preprocessing
from jettag.errors import JettagError
from jettag.reading.column_mapping import ColumnMapping

CHUNK_SIZE = 4096


@dataclass(frozen=True)
class ReadOptions:
    """What to read from each file."""

    columns: ColumnMapping = field(default_factory=ColumnMapping)  # the user's mapping
    saved_mapping: ColumnMapping = field(default_factory=ColumnMapping)  # the one a model was trained with
    features: Sequence[str] = ()  # expressions to evaluate for each constituent
    classes: Sequence[str] = ()  # the class names that labels are matched to, background first
    keep: Sequence[str] = ()  # expressions to evaluate for each jet
    cuts: Sequence[str] = ()  # conditions on jets or on constituents
    labelled: bool = False  # whether every jet must have a valid label and weight
    pt_range: tuple[float, float] | None = None  # GeV; a file whose median pT is far outside is rejected
    chunk_size: int = CHUNK_SIZE  # the maximum number of rows in a chunk
    collections: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the features of each collection
    classes_from_model: bool = False  # `classes` are a trained model's, so they need not describe the files
    event_numbers: Sequence[str] = ()  # those of `keep` that assign jets to folds, and must be exact
    check_domain: bool = False  # whether a model that scores these jets checks them against its domain
    # A model's cuts on constituents. Chunks keep those that fail them, but `keep` and `cuts` do not see them.
    selection: Preprocessing | None = None

    def __post_init__(self) -> None:
        if self.chunk_size < 1:
            raise JettagError(f"The chunk size must be at least 1, but chunk_size is {self.chunk_size}.")
        for name in ("features", "keep", "cuts"):
            if isinstance(expression := getattr(self, name), str):
                object.__setattr__(self, name, [expression])


@dataclass(frozen=True)
class Chunk:
    """The jets of consecutive rows of a file, including those that fail the cuts."""

    jets: Jets
    passes_cuts: np.ndarray  # (jets,) bool
    jets_per_event: np.ndarray | None = None  # (rows,), if the rows are events
    event_columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # the per-event ones of `keep`

    @property
    def row_count(self) -> int:
        return len(self.jets if self.jets_per_event is None else self.jets_per_event)
