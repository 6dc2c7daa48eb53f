"""Write columns to a file, block by block. A row may hold a number, a string, a fixed array or a list."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jettag.errors import JettagError
from jettag.expressions.ragged import Block, Column, Ragged, to_ragged
from jettag.runtime.files import hash_file, write_atomically, write_json

AppendBlock = Callable[[Block], None]

METADATA_KEY = "jettag"
FINAL_METADATA_KEY = "jettag_final"  # in formats that need METADATA_KEY before the first row
HDF5_CHUNK_VALUES = 8192


class _Metadata:
    """A mapping as JSON: `initial` from when the file was opened, and `dump` from now."""

    def __init__(self, content: Mapping[str, Any] | None) -> None:
        self.content = content
        self.initial = self.dump()

    def dump(self) -> str:
        return "" if self.content is None else json.dumps(self.content)


@contextmanager
def open_writer(
    path: Path, metadata: Mapping[str, Any] | None = None, *, tree_name: str = "scores"
) -> Iterator[AppendBlock]:
    """Yield a function that appends a block of rows to `path`. It must be called at least once.

    The suffix of `path` selects the format, and the file appears only if the block succeeds. `metadata` is
    stored as JSON, for `read_notes`, with any changes that the block makes to it.
    `tree_name` applies to ROOT files.
    """
    suffix = path.suffix.lower()
    stored_metadata = _Metadata(metadata)
    open_format = partial(_open_root, tree_name=tree_name) if suffix == ".root" else WRITERS[suffix]
    with write_atomically(path) as temporary_path:
        with _DeferredErrorFile(temporary_path, "w+") as output, ExitStack() as stack:
            dtypes: dict[str, np.dtype] = {}
            append: AppendBlock | None = None

            def write_block(block: Block) -> None:
                nonlocal append
                block = {name: _cast_to_first_dtype(name, column, dtypes) for name, column in block.items()}
                append = append or stack.enter_context(open_format(output, block, stored_metadata))
                append(block)
                output.raise_deferred_error()

            yield write_block
        output.raise_deferred_error()
        if suffix == ".csv" and metadata is not None:
            sidecar = {"sha256": hash_file(temporary_path), METADATA_KEY: stored_metadata.dump()}
            write_json(_get_sidecar_path(path), sidecar)


def read_notes(path: Path) -> dict[str, Any] | None:
    """Return the metadata that jettag stored in `path`, or None for a missing, foreign or truncated file."""
    with suppress(Exception):  # each library has its own types
        return dict(json.loads(_read_metadata_json(path)))
    return None


def remove_output(path: Path) -> None:
    """Delete the file `path` that `open_writer` wrote, with its metadata."""
    path.unlink(missing_ok=True)
    _get_sidecar_path(path).unlink(missing_ok=True)


def _read_metadata_json(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".csv":
        sidecar = json.loads(_get_sidecar_path(path).read_bytes())
        return sidecar[METADATA_KEY] if sidecar["sha256"] == hash_file(path) else None
    if suffix == ".parquet":
        import pyarrow.parquet

        stored = pyarrow.parquet.read_metadata(path).metadata
        return stored.get(FINAL_METADATA_KEY.encode()) or stored[METADATA_KEY.encode()]
    with path.open("rb") as stream:
        if suffix == ".root":
            import uproot

            with uproot.open(stream) as file:
                if path.stat().st_size < file.file.fEND:
                    return None
                return str(file[FINAL_METADATA_KEY]) if FINAL_METADATA_KEY in file else file.values()[0].title
        import h5py

        with h5py.File(stream) as file:
            return file.attrs[METADATA_KEY]


def _get_sidecar_path(path: Path) -> Path:
    """Return the hidden file that holds the metadata of the CSV file `path`."""
    return path.with_name(f".{path.name}.json")


class _DeferredErrorFile(io.FileIO):
    """Hides write errors until `raise_deferred_error`, since HDF5 crashes on a full disk."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        remaining = memoryview(bytes(content))
        byte_count = len(remaining)
        try:
            while remaining:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = self.error or error
            self.seek(len(remaining), io.SEEK_CUR)
        return byte_count

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0

    def close(self) -> None:
        try:
            super().close()
        except OSError as error:  # a network file system may report a failed write only now
            self.error = self.error or error

    def raise_deferred_error(self) -> None:
        if self.error:
            raise self.error


def _cast_to_first_dtype(name: str, column: Any, dtypes: dict[str, np.dtype]) -> Any:
    """Cast `column` without loss to its dtype in the first block, which `dtypes` records."""
    if isinstance(column, Ragged):
        return Ragged(_cast_to_first_dtype(name, column.values, dtypes), column.counts)
    if column.dtype.kind in "OSU":
        cells = (cell.decode() if isinstance(cell, bytes) else cell for cell in column.flat)
        column = np.array(["" if cell is None else str(cell) for cell in cells], object).reshape(column.shape)
    dtype = dtypes.setdefault(name, column.dtype.newbyteorder("="))
    if column.dtype == dtype:
        return column
    with np.errstate(all="ignore"):
        is_numeric = object not in (dtype, column.dtype)
        if is_numeric and np.array_equal(column.astype(dtype), column, equal_nan=True):
            return column.astype(dtype)
    raise JettagError(f"`{name}` is {dtype} at first and {column.dtype} later. Score those files one by one.")


def _split_arrays(name: str, column: Any, keep_arrays: bool = False) -> Iterator[tuple[str, Column]]:
    """Split a fixed array `x` into `x_0, x_1, ...`. With `keep_arrays`, split only arrays within lists."""
    if isinstance(column, Ragged):
        for split_name, values in _split_arrays(name, column.values):
            yield split_name, Ragged(values, column.counts)
    elif keep_arrays or column.ndim == 1:
        yield name, column
    else:
        for index in range(column.shape[-1]):
            yield from _split_arrays(f"{name}_{index}", column[..., index])


def _flatten_nested_lists(name: str, column: Column) -> Iterator[tuple[str, Column]]:
    """Concatenate each row's inner lists in `x`, and put their lengths in `x_count`."""
    if isinstance(column, Ragged) and isinstance(inner := column.values, Ragged):
        yield from _flatten_nested_lists(name, Ragged(inner.values, np.diff(inner.offsets[column.offsets])))
        yield f"{name}_count", Ragged(inner.counts.astype(np.int32), column.counts)
    else:
        yield name, column


def _transform_columns(block: Block, *transforms: Callable[..., Iterable[tuple[str, Column]]]) -> Block:
    """Apply in turn the `transforms`, each of which maps a name and a column to several such pairs."""
    for transform in transforms:
        pairs = [pair for name, column in block.items() for pair in transform(name, column)]
        block = {}
        for name, column in pairs:
            if block.setdefault(name, column) is not column:
                raise JettagError(f"Two columns would be named `{name}` in this format. Write Parquet.")
    return block


def _get_numeric_values(name: str, lists: Ragged) -> np.ndarray:
    if (values := np.asarray(lists.values)).dtype == object:
        raise JettagError(f"`{name}` holds lists of text, which this format cannot store. Write Parquet.")
    return values


def _to_arrow_table(block: Block) -> Any:
    import pyarrow as pa

    def to_array(column: Column) -> pa.Array:
        if isinstance(column, Ragged):
            return pa.ListArray.from_arrays(column.offsets, to_array(column.values))
        if column.ndim > 1:
            return pa.FixedSizeListArray.from_arrays(to_array(to_ragged(column).values), column.shape[1])
        return pa.array(column, pa.string() if column.dtype == object else None)

    return pa.table({name: to_array(column) for name, column in block.items()})


@contextmanager
def _open_parquet(output: io.FileIO, first_block: Block, metadata: _Metadata) -> Iterator[AppendBlock]:
    import pyarrow.parquet

    initial = {METADATA_KEY: metadata.initial} if metadata.initial else {}
    schema = _to_arrow_table(first_block).schema.with_metadata(initial)
    with pyarrow.parquet.ParquetWriter(output, schema, write_page_checksum=True) as writer:
        yield lambda block: writer.write_table(_to_arrow_table(block))
        if (final := metadata.dump()) != metadata.initial:
            writer.add_key_value_metadata({FINAL_METADATA_KEY: final})


@contextmanager
def _open_csv(output: io.FileIO, first_block: Block, metadata: _Metadata) -> Iterator[AppendBlock]:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    def format_lists(cells: Any) -> Any:
        if not pa.types.is_list(cells.type):
            return cells.cast(pa.string())
        lists = pa.ListArray.from_arrays(cells.offsets, format_lists(cells.values))
        return pc.binary_join_element_wise("[", pc.binary_join(lists, ", "), "]", "")

    def format_cells(cells: Any) -> Any:
        if cells.type == pa.string():  # the apostrophe stops a spreadsheet from running text as a formula
            return pc.replace_substring_regex(cells, r"^(\s*[=+\-@])", r"'\1")
        return format_lists(cells.combine_chunks()) if pa.types.is_list(cells.type) else cells

    def to_table(block: Block) -> Any:
        table = _to_arrow_table(_transform_columns(block, _split_arrays))
        header = format_cells(pa.array(table.column_names)).to_pylist()
        return pa.table(list(map(format_cells, table.columns)), header)

    with pyarrow.csv.CSVWriter(output, to_table(first_block).schema) as writer:
        yield lambda block: writer.write_table(to_table(block))


@contextmanager
def _open_hdf5(output: io.FileIO, first_block: Block, metadata: _Metadata) -> Iterator[AppendBlock]:
    import h5py

    transforms = partial(_split_arrays, keep_arrays=True), _flatten_nested_lists

    def create_dataset(name: str, column: Any) -> Any:
        shape = () if isinstance(column, Ragged) else column.shape[1:]
        if isinstance(column, Ragged):
            dtype = h5py.vlen_dtype(_get_numeric_values(name, column).dtype)
        else:
            dtype = h5py.string_dtype() if column.dtype == object else column.dtype
        chunks = (max(HDF5_CHUNK_VALUES // int(np.prod(shape)), 1), *shape)
        return file.create_dataset(
            name, (0, *shape), dtype, maxshape=(None, *shape), chunks=chunks, fletcher32=dtype.kind != "O"
        )

    def append_block(block: Block) -> None:
        for dataset, column in zip(datasets, _transform_columns(block, *transforms).values(), strict=True):
            start = len(dataset)
            dataset.resize(start + len(column), axis=0)
            if not isinstance(column, Ragged):
                dataset[start:] = column
            elif len(column):  # plain assignment would convert lists of equal length to a matrix
                lists = np.split(np.ascontiguousarray(column.values), column.offsets[1:-1])
                dataset.write_direct(np.fromiter(lists, object).view(dataset.dtype), dest_sel=np.s_[start:])

    # From format 1.10 on, HDF5 checksums its own structure. Strings and lists cannot have a checksum.
    with h5py.File(output, "w", track_order=True, libver=("v110", "v110")) as file:
        datasets = [create_dataset(*item) for item in _transform_columns(first_block, *transforms).items()]
        yield append_block
        file.attrs.update({METADATA_KEY: np.bytes_(metadata.dump())} if metadata.initial else {})


@contextmanager
def _open_root(
    output: io.FileIO, first_block: Block, metadata: _Metadata, tree_name: str
) -> Iterator[AppendBlock]:
    """Write a TTree, which any ROOT can add as a friend. Lists as long as the first share its counter."""
    import awkward as ak
    import uproot

    # ROOT would parse these characters as a branch's type or shape.
    transforms = _flatten_nested_lists, lambda name, column: [(re.sub(r"[/:\[\]]", "_", name), column)]

    def to_branch(name: str, column: Any) -> Any:
        if isinstance(column, Ragged):
            return ak.unflatten(_get_numeric_values(name, column), column.counts)
        if column.dtype == object:
            return ak.enforce_type(ak.Array(column.tolist()), "string")
        return ak.from_numpy(column, regulararray=True)

    def append_block(block: Block) -> None:
        if len(next(iter(block.values()))):
            columns = _transform_columns(block, *transforms)
            tree.extend({name: to_branch(name, column) for name, column in columns.items()})

    def get_counter_name(name: str) -> str:
        first_counts = next(iter(counts.values()))
        is_shared = np.array_equal(counts[name], first_counts) and f"{name}_count" not in counts
        return f"n{next(iter(columns)) if is_shared else name}"

    columns = _transform_columns(first_block, *transforms)
    counts = {name: column.counts for name, column in columns.items() if isinstance(column, Ragged)}
    with uproot.recreate(output) as file:
        types = {name: to_branch(name, column).type.content for name, column in columns.items()}
        tree = file.mktree(tree_name, types, metadata.initial, counter_name=get_counter_name)
        yield append_block
        if (final := metadata.dump()) != metadata.initial:
            file[FINAL_METADATA_KEY] = final


WRITERS: dict[str, Callable[..., AbstractContextManager[AppendBlock]]] = {
    ".root": _open_root,
    ".parquet": _open_parquet,
    ".h5": _open_hdf5,
    ".hdf5": _open_hdf5,
    ".csv": _open_csv,
}
