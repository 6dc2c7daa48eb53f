"""Random access to the jets of several shards. Only a few numbers for each jet are held in memory."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from jettag.data.jets import EVENT_COLUMN, Collection, Jets
from jettag.datasets.shard import COLUMN_PREFIX, CONSTITUENTS, COUNTS_PREFIX, Shard
from jettag.expressions.offsets import compute_offsets, expand_ranges
from jettag.io.column_digests import DIGEST_LENGTH
from jettag.reading.cutflow import Cutflow

MAX_READ_GAP = 4  # reading through a gap of this many jets is cheaper than another read
CHUNK_SIZE = 16_384  # jets


@dataclass(frozen=True)
class StoredJets:
    """Jets whose constituents are still a shard's rows, so that one gather selects all their columns."""

    packed: Jets  # its `p4` has the features as further columns
    feature_columns: Mapping[str, int]

    @property
    def counts(self) -> np.ndarray:
        return self.packed.counts

    def take(self, indices: np.ndarray) -> Jets:
        """Return the jets at `indices`, in that order."""
        is_identity = np.array_equal(indices, np.arange(len(self.packed)))
        jets = self.packed if is_identity else self.packed.take(indices)
        return replace(
            jets, p4=_copy_momenta(jets.p4), features=_copy_features(jets.p4, self.feature_columns)
        )


class JetDataset:
    """The usable jets of some files that pass the cuts and, if classes are needed, have one.

    A row is the index of a jet in the dataset.
    """

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self.cutflow = sum((shard.cutflow for shard in shards), Cutflow())
        self.shard_offsets = compute_offsets(np.array([shard.jet_count for shard in shards]))
        self._nonempty_shards = [shard for shard in shards if shard.jet_count]
        self._skipped_features: set[str] = set()
        self.digest = _combine_digests(shard.digest for shard in self._nonempty_shards)

    def __len__(self) -> int:
        return int(self.shard_offsets[-1])

    @cached_property
    def labels(self) -> np.ndarray:
        return self.read_array("labels")

    @property
    def counts(self) -> np.ndarray:
        """The number of constituents in each jet."""
        return np.diff(self._offsets[CONSTITUENTS])

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """The per-jet columns that `read` returns: all but the event number, which only splitting needs."""
        names = self._nonempty_shards[0].arrays
        expressions = [name.removeprefix(COLUMN_PREFIX) for name in names if name.startswith(COLUMN_PREFIX)]
        return {name: self.read_column(name) for name in expressions if name != EVENT_COLUMN}

    def read_array(self, name: str) -> np.ndarray:
        """Read `labels`, `weights`, `pt`, `mass`, `identity` (see `hash_all_momenta`) or `hashes`."""
        return np.concatenate([shard.read_array(name) for shard in self._nonempty_shards])

    def read_column(self, expression: str) -> np.ndarray:
        """Read the values of a per-jet expression in the read options' `keep`."""
        return self.read_array(COLUMN_PREFIX + expression)

    def include_column(self, expression: str) -> None:
        """Make `read` return the column `expression` too."""
        self.columns[expression] = self.read_column(expression)

    def restrict_features(self, features: Iterable[str]) -> None:
        """Make `read` return no constituent features other than `features`."""
        stored_features = self._nonempty_shards[0].collections[CONSTITUENTS]["features"]
        self._skipped_features = set(stored_features).difference(features)

    def list_chunks(self) -> list[np.ndarray]:
        """Return all rows in chunks. None spans two shards, so a file's chunks do not depend on others."""
        return [
            np.arange(start, min(start + CHUNK_SIZE, shard_stop))
            for shard_start, shard_stop in pairwise(self.shard_offsets)
            for start in range(shard_start, shard_stop, CHUNK_SIZE)
        ]

    def read(self, rows: np.ndarray) -> tuple[StoredJets, np.ndarray]:
        """Return a superset of the jets at `rows`, and the index of each row in it. `rows` is not empty."""
        sorted_rows = np.sort(rows)
        crosses_shard = np.diff(self._find_shards(sorted_rows)) > 0
        breaks = np.flatnonzero((np.diff(sorted_rows) > MAX_READ_GAP) | crosses_shard)
        starts = sorted_rows[np.r_[0, breaks + 1]]
        stops = sorted_rows[np.r_[breaks, -1]] + 1
        loaded = expand_ranges(starts, stops - starts)
        offsets = {
            name: compute_offsets(ends[loaded + 1] - ends[loaded]) for name, ends in self._offsets.items()
        }
        collections = {}
        for name in [name for name in offsets if name != CONSTITUENTS]:
            items, feature_columns = self._read_items(name, starts, stops)
            p4 = _copy_momenta(items) if self._nonempty_shards[0].collections[name]["momenta"] else None
            collections[name] = Collection(offsets[name], _copy_features(items, feature_columns), p4)
        items, feature_columns = self._read_items(CONSTITUENTS, starts, stops)
        columns = {name: values[loaded] for name, values in self.columns.items()}
        jets = Jets(
            items,
            offsets[CONSTITUENTS],
            self.labels[loaded],
            None,
            {},
            columns,
            collections,
            allow_empty=True,
        )
        return StoredJets(jets, feature_columns), np.searchsorted(loaded, rows)

    def take(self, rows: np.ndarray) -> Jets:
        """Return exactly the jets at `rows`, in that order."""
        jets, indices = self.read(rows)
        return jets.take(indices)

    def compute_fingerprint(self, *, exact: bool) -> dict[str, object]:
        """Return JSON values that identify the jets.

        With `exact`, every jet is read and hashed. Otherwise only the labels and counts are hashed, and all
        other values get checksums that tolerate rounding.
        """
        if not exact:
            shards = self._nonempty_shards
            sums = {name: sum(shard.checksums[name] for shard in shards) for name in shards[0].checksums}
            integer_digest = _combine_digests(shard.integer_digest for shard in shards)
            return {"jets": len(self), "sha256": integer_digest, "sums": sums}
        digest = hashlib.sha256()
        for jets in map(self.take, self.list_chunks()):
            digest.update(np.column_stack([jets.p4, *jets.features.values()]).data)
        for name in (COUNTS_PREFIX + CONSTITUENTS, "labels", "weights", "pt", "mass"):
            digest.update(self.read_array(name).data)
        return {"jets": len(self), "sha256": digest.hexdigest()}

    def compute_column_digests(self) -> dict[str, str]:
        """Return an exact hash of each stored column that was read, over all files that have it."""
        digests = [shard.column_digests for shard in self._nonempty_shards]
        names = dict.fromkeys(chain.from_iterable(digests))
        return {
            name: _combine_digests(item.get(name, "") for item in digests)[:DIGEST_LENGTH] for name in names
        }

    @cached_property
    def _offsets(self) -> dict[str, np.ndarray]:
        names = self._nonempty_shards[0].collections
        return {name: compute_offsets(self.read_array(COUNTS_PREFIX + name)) for name in names}

    def _find_shards(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.shard_offsets, rows, "right") - 1

    def _read_items(
        self, name: str, starts: np.ndarray, stops: np.ndarray
    ) -> tuple[np.ndarray, dict[str, int]]:
        """Read collection `name` of the jets `starts[i]:stops[i]`. Each range is in one shard.

        Return the matrix of its items, and the column of each feature in it.
        """
        offsets = self._offsets[name]
        layout = self._nonempty_shards[0].collections[name]
        momentum_width = 4 * layout["momenta"]
        item_starts = offsets[starts]
        item_stops = offsets[stops]
        output_offsets = compute_offsets(item_stops - item_starts)
        width = momentum_width + len(layout["features"])
        output = np.empty((output_offsets[-1], width), self._nonempty_shards[0].dtype)
        shard_indices, first_ranges = np.unique(self._find_shards(starts), return_index=True)
        for index, (low, high) in zip(shard_indices, pairwise([*first_ranges, len(starts)]), strict=True):
            base = offsets[self.shard_offsets[index]]
            ranges = item_starts[low:high] - base, item_stops[low:high] - base
            self.shards[index].read_rows(name, *ranges, output[output_offsets[low] : output_offsets[high]])
        skipped = self._skipped_features if name == CONSTITUENTS else ()
        columns = enumerate(layout["features"], momentum_width)
        return output, {feature: index for index, feature in columns if feature not in skipped}


def _copy_features(items: np.ndarray, feature_columns: Mapping[str, int]) -> dict[str, np.ndarray]:
    return {name: items[:, index].copy() for name, index in feature_columns.items()}


def _copy_momenta(items: np.ndarray) -> np.ndarray:
    # NumPy copies records several times as fast as the rows of a matrix.
    return np.ascontiguousarray(items[:, :4].view(f"V{4 * items.itemsize}")).view(items.dtype)


def _combine_digests(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()
