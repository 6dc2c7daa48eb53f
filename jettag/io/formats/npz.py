"""NumPy's .npy and .npz files, streamed. Arrays named `*_train`, `*_val` or `*_test` form separate tables."""

import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO

import numpy as np
from numpy.lib import format as npy

from jettag.errors import JettagError
from jettag.io.files import File
from jettag.io.formats.memory import PADDED_COLUMN, check_padded_shape
from jettag.io.table import Block, Table, iter_row_slices, limit_block_size

_MEMBER_NAME = re.compile(r"(?P<name>.*?)(?:_(?P<split>train|val|valid|test))?\.npy", re.IGNORECASE)


def open_tables(file: File, resources: ExitStack) -> dict[str, Table]:
    """Return a table for each split. Arrays without a split form the table named ""."""
    stream = resources.enter_context(file.open())
    if stream.read(2) != b"PK":
        array = ArrayReader(file.open, PADDED_COLUMN)
        if not array.dtype.names:
            check_padded_shape(array.shape)
        return {"": NpzTable({"" if array.dtype.names else PADDED_COLUMN: array})}
    archive = resources.enter_context(zipfile.ZipFile(stream))
    splits: dict[str, dict[str, ArrayReader]] = defaultdict(dict)
    for match in filter(None, map(_MEMBER_NAME.fullmatch, archive.namelist())):
        name, split = match.groups("")
        splits[split][name] = ArrayReader(partial(archive.open, match[0]), name)
    if not splits:
        raise JettagError("is a zip archive without NumPy arrays. Unpack it, or give a file of jets.")
    return {split: NpzTable(arrays) for split, arrays in splits.items()}


class ArrayReader:
    """Reads one .npy stream in blocks of rows. Only a Fortran-ordered array is loaded whole."""

    def __init__(self, open_stream: Callable[[], IO[bytes]], name: str) -> None:
        self.open_stream = open_stream
        self.name = name
        with open_stream() as stream:
            major_version, _ = npy.read_magic(stream)
            read_header = npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0
            self.shape, self.is_fortran_order, self.dtype = read_header(stream)
            self.header_bytes = stream.tell()

    def iter_blocks(self, block_size: int) -> Iterator[np.ndarray]:
        if self.dtype.hasobject or not self.shape:
            raise JettagError(f"`{self.name}` is pickled or has no rows. Save it as a padded numeric array.")
        with self.open_stream() as stream:
            stream.read(self.header_bytes)
            loaded = self._read_array(stream, self.shape[::-1]).T if self.is_fortran_order else None
            for window in iter_row_slices(self.shape[0], block_size):
                shape = (window.stop - window.start, *self.shape[1:])
                yield self._read_array(stream, shape) if loaded is None else loaded[window]

    def _read_array(self, stream: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(stream.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


class NpzTable(Table):
    def __init__(self, arrays: dict[str, ArrayReader]) -> None:
        self.locations = {
            ".".join(filter(None, (name, field))): (array, field)
            for name, array in arrays.items()
            for field in array.dtype.names or [None]
        }
        self.names = list(self.locations)
        lengths = {array.shape[0] for array in arrays.values() if array.shape}
        self.row_count = lengths.pop() if len(lengths) == 1 else None

    def read_columns(self, names: list[str], block_size: int) -> Iterator[Block]:
        locations = {name: self.locations[name] for name in names}
        arrays = list(dict.fromkeys(array for array, _ in locations.values()))
        if len({array.shape[0] for array in arrays if array.shape}) > 1:
            raise JettagError(f"the columns {', '.join(names)} do not have the same number of rows.")
        block_size = limit_block_size({array.name: array for array in arrays}, block_size)
        for blocks in zip(*(array.iter_blocks(block_size) for array in arrays), strict=True):
            rows = dict(zip(arrays, blocks, strict=True))
            yield {name: rows[array][field or ...] for name, (array, field) in locations.items()}
