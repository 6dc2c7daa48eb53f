"""The decoded jets of one input file, in a format with fast random access.

A shard consists of:
1. the rows of the constituents, and then of each collection, as (E, px, py, pz, features...);
2. the per-jet arrays;
3. a JSON footer with their positions and checksums, and then the footer's position as 8 bytes.

It is read rather than memory-mapped, so that resident memory does not grow with the dataset.
"""

import hashlib
import io
import json
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np

from jettag.data.identity import hash_all_momenta, hash_leading_momenta
from jettag.data.jets import EVENT_COLUMN, Collection, Jets
from jettag.data.pipeline import InputPipeline
from jettag.errors import JettagError
from jettag.io.column_digests import ColumnDigests
from jettag.reading.cutflow import Cutflow

CONSTITUENTS = ""  # the name of the constituents among the collections
COUNTS_PREFIX = "counts:"  # + a collection's name: the per-jet array of its lengths
COLUMN_PREFIX = "column:"  # + an expression: the per-jet array of its values
MAX_SPOOL_BYTES = 32 << 20  # of a collection, before it is spooled to disk
CHECKSUM_CLIP = 1e6  # keeps a placeholder such as 1e30 from masking all other values in a checksum
HASHES = "hashes"  # the (jets, 2) array of `hash_leading_momenta`


class Shard:
    """Reads a shard from `source`: a path or the shard's bytes. A file is open only during a read."""

    def __init__(self, source: Path | bytes) -> None:
        self.source = source
        with self._open() as stream:
            footer_end = stream.seek(-8, os.SEEK_END)
            footer_start = stream.seek(int.from_bytes(stream.read(8)))
            footer = json.loads(stream.read(max(footer_end - footer_start, 0)))
        self.jet_count = footer["jets"]
        self.cutflow = Cutflow(**footer["tally"])
        self.dtype = np.dtype(footer["dtype"])
        self.collections = footer["lists"]  # name: {at: position, features: expressions, momenta: bool}
        self.arrays = footer["arrays"]  # name: (position, dtype)
        self.digest = footer["digest"]  # SHA-256 of the per-jet arrays
        self.integer_digest = footer["outline"]  # SHA-256 of the labels and counts alone
        self.checksums = footer["sums"]
        self.column_digests = footer["columns"]  # of the file's stored columns, by name

    def read_array(self, name: str) -> np.ndarray:
        """Read the per-jet array `name`."""
        position, dtype = self.arrays[name]
        values = np.empty((self.jet_count, 2) if name == HASHES else self.jet_count, dtype)
        with self._open() as stream:
            _read_into(stream, position, values)
        return values

    def read_rows(self, name: str, starts: np.ndarray, stops: np.ndarray, output: np.ndarray) -> None:
        """Read the rows `starts[i]:stops[i]` of the collection `name` into consecutive rows of `output`."""
        position = self.collections[name]["at"]
        row_bytes = output.shape[1] * output.itemsize
        with self._open() as stream:
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                _read_into(stream, position + start * row_bytes, output[: stop - start])
                output = output[stop - start :]

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        source = self.source
        try:
            with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb", 0) as stream:
                yield stream
        except OSError as error:
            raise JettagError(f"{source!s}: this cache file is missing or corrupt. Run again.") from error


def _read_into(stream: Any, position: int, output: np.ndarray) -> None:
    stream.seek(position)
    remaining = output.reshape(-1).view(np.uint8).data
    while remaining:
        if not (byte_count := stream.readinto(remaining)):
            raise OSError("unexpected end of file")
        remaining = remaining[byte_count:]


def write_shard(
    stream: IO[bytes],
    chunks: Iterable[Jets],
    cutflow: Cutflow,
    column_digests: ColumnDigests,
    dtype: type | None,
    pipeline: InputPipeline | None = None,
) -> None:
    """Write `chunks` to `stream` as a shard. `cutflow` and `column_digests` are read after the last chunk.

    `dtype` is that of the momenta and features. If it is None, only the per-jet arrays are written.
    The per-jet pT and mass are those after the cuts of `pipeline`.
    """
    array_chunks: dict[str, list[np.ndarray]] = defaultdict(list)
    collections: dict[str, dict[str, Any]] = {}
    # The constituents go straight to `stream`. The other collections are spooled, and appended after them.
    spools: dict[str, IO[bytes]] = defaultdict(lambda: SpooledTemporaryFile(MAX_SPOOL_BYTES))  # noqa: SIM115
    spools[CONSTITUENTS] = stream
    checksums = _ColumnChecksums()
    for jets in chunks:
        for name, values in _compute_jet_arrays(jets, pipeline.select(jets) if pipeline else jets).items():
            array_chunks[name].append(values)
            if name == "weights" or (name.startswith(COLUMN_PREFIX) and name != COLUMN_PREFIX + EVENT_COLUMN):
                checksums.update([name], values[:, None])
        for name, items in _get_collections(jets).items() if dtype else ():
            collections[name] = {"at": 0, "features": list(items.features), "momenta": items.p4 is not None}
            momenta = np.empty((items.offsets[-1], 0)) if items.p4 is None else items.p4
            rows = np.column_stack([momenta, *items.features.values()]).astype(dtype)
            spools[name].write(rows.tobytes())
            column_names = *("E", "px", "py", "pz")[: momenta.shape[1]], *items.features
            checksums.update([f"{name}:{column}".removeprefix(":") for column in column_names], rows)

    for name in collections.keys() - {CONSTITUENTS}:
        collections[name]["at"] = stream.tell()
        with spools[name] as spool:
            spool.seek(0)
            shutil.copyfileobj(spool, stream)

    arrays = {}
    digests = {}
    for name, parts in array_chunks.items():
        arrays[name] = stream.tell(), parts[0].dtype.name
        content = b"".join(part.tobytes() for part in parts)
        stream.write(content)
        digests[name] = hashlib.sha256(content).digest()
    digests.pop(COLUMN_PREFIX + EVENT_COLUMN, None)  # it affects a run only through the split
    digests.pop(HASHES, None)  # it depends on the rounding of the processor
    integer_names = [name for name in digests if name.startswith((COUNTS_PREFIX, "labels"))]
    footer = {
        "jets": sum(map(len, array_chunks["labels"])),
        "tally": asdict(cutflow),
        "dtype": np.dtype(dtype).name,
        "lists": collections,
        "arrays": arrays,
        "digest": hashlib.sha256(b"".join(digests[name] for name in sorted(digests))).hexdigest(),
        "outline": hashlib.sha256(b"".join(digests[name] for name in sorted(integer_names))).hexdigest(),
        "sums": checksums.sums,
        "columns": column_digests.to_dict(),
    }
    stream.write(json.dumps(footer).encode() + stream.tell().to_bytes(8))


class _ColumnChecksums:
    """A weighted sum of each column, which depends on its values, signs and order, but little on rounding.

    A hash would not do: processors round NumPy's functions differently, and a job may resume on another one.
    """

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self._row_counts: Counter[tuple[str, ...]] = Counter()

    def update(self, names: Sequence[str], rows: np.ndarray) -> None:
        """Add the next `rows` (rows, columns) of the columns `names`."""
        first_row = self._row_counts[tuple(names)]
        self._row_counts[tuple(names)] += len(rows)
        values = np.nan_to_num(rows.clip(-CHECKSUM_CLIP, CHECKSUM_CLIP), copy=False)
        row_weights = 1.0 + (np.arange(first_row, first_row + len(rows)) * 40503 & 0xFFFF)
        # Negative values count half their magnitude, so that terms never cancel and signs still matter.
        sums = np.einsum("i,ij->j", row_weights, np.maximum(values, -0.5 * values))
        for name, value in zip(names, sums.tolist(), strict=True):
            self.sums[name] += value


def _get_collections(jets: Jets) -> dict[str, Collection]:
    return {CONSTITUENTS: Collection(jets.offsets, jets.features, jets.p4), **jets.collections}


def _compute_jet_arrays(jets: Jets, selected: Jets) -> dict[str, np.ndarray]:
    kinematics = selected.kinematics()
    arrays: dict[str, np.ndarray] = {
        "labels": np.zeros(len(jets), np.int16) if jets.labels is None else jets.labels.astype(np.int16),
        "weights": jets.effective_weights.astype(np.float64),
        "pt": kinematics["jet_pt"].astype(np.float32),
        "mass": kinematics["jet_mass"].astype(np.float32),
        "identity": hash_all_momenta(selected),
        HASHES: hash_leading_momenta(jets),
    }
    for name, items in _get_collections(jets).items():
        arrays[COUNTS_PREFIX + name] = items.counts.astype(np.int16 if name == CONSTITUENTS else np.int32)
    for name, values in jets.columns.items():
        if values.dtype.kind not in "biuf":
            raise JettagError(f"`{name}` holds text, and training needs a number.")
        arrays[COLUMN_PREFIX + name] = values.astype(np.int64 if values.dtype.kind in "iu" else np.float64)
    return arrays
