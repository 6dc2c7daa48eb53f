"""How users name files: `[class=]path[:table]`, with globs, directories, URLs and the bundled sample."""

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from jettag.errors import JettagError
from jettag.io.files import File, FileSignature, wrap_read_errors
from jettag.io.formats import DATA_FILE_PATTERN, HDF5_FILE_PATTERN, open_tables
from jettag.io.formats.memory import to_table
from jettag.io.redaction import redact_urls
from jettag.io.remote import URL_PATTERN, Url
from jettag.io.table import Table
from jettag.runtime.files import RUN_RECORD_FILE

BUNDLED_PREFIX = "demo"  # demo:train, demo:val and demo:test
MAX_DIRECTORY_DEPTH = 40

Location = Path | Url


class FileCache(dict[FileSignature, File]):
    """The File of one Source, while no reader has it. It is pickled empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return FileCache, ()


@dataclass(frozen=True)
class Source:
    """One input: a file or columns in memory. It holds nothing open."""

    data: Any  # a Path, a Url, or columns in memory
    table_name: str | None = None  # a tree, a group or a split
    label: str | None = None  # the class of every row
    is_from_directory: bool = field(default=False, compare=False)  # the user named only its directory
    file_cache: FileCache | None = field(default=None, compare=False, repr=False)

    @property
    def path(self) -> Path | None:
        """The path of a local file, and otherwise None."""
        return self.data if isinstance(self.data, Path) else None

    @property
    def in_memory(self) -> bool:
        return not isinstance(self.data, Location)

    @property
    def name(self) -> str:
        """The file's name without its directory."""
        return "" if self.in_memory else self.data.name

    @property
    def identity(self) -> tuple[object, str | None]:
        """Equal for two sources of the same rows, by whatever path."""
        return _get_identity(self.data), self.table_name

    def get_signature(self) -> FileSignature:
        """Return the file's absolute path or URL, its size, and its modification time."""
        with _prefix_errors(self), wrap_read_errors():
            return FileSignature.from_path(self.path) if self.path else self.data.get_signature()

    def with_file_cache(self) -> Source:
        """Return an equal source that keeps its File from one `open_tables` to the next, until it changes.

        The File holds parsed metadata and any temporary copy, so use this for few sources at a time.
        """
        return replace(self, file_cache=FileCache())

    @contextmanager
    def open_tables(self) -> Iterator[dict[str, Table]]:
        """Yield the tables by name. Every JettagError in the block is prefixed with the file's name."""
        with _prefix_errors(self), ExitStack() as resources:
            file = None if self.in_memory else self._open_file(resources)
            yield open_tables(file, resources) if file else {"": to_table(self.data)}

    def _open_file(self, resources: ExitStack) -> File:
        signature = self.get_signature()
        cache = FileCache() if self.file_cache is None else self.file_cache
        file = cache.pop(signature, None)  # so that a concurrent reader gets a File of its own
        cache.clear()
        if file is None and (path := self.path):
            file = File(self.name, signature.size, lambda: path.open("rb"), path)
        with wrap_read_errors():
            file = file or self.data.to_file(signature.size)
        resources.callback(cache.update, {signature: file})
        resources.callback(file.close)
        return file

    def __str__(self) -> str:
        if self.in_memory:
            return "The array of jets"
        return f"{self.data}:{self.table_name}" if self.table_name else str(self.data)


def find_sources(inputs: Any) -> list[Source]:
    """Resolve `inputs`: a name, a list of names, a mapping from classes to either, or columns in memory.

    A file that is named twice, by whatever path, is listed once.
    """
    sources: dict[object, Source] = {}
    for source in _expand_inputs(inputs):
        key = source.identity
        first = sources.setdefault(key, source)
        if None not in (first.label, source.label) and first.label != source.label:
            raise JettagError(
                f"{source}: is given both the classes `{first.label}` and `{source.label}`. "
                "Narrow the patterns, so that each file has one."
            )
        is_from_directory = first.is_from_directory and source.is_from_directory
        sources[key] = replace(first, label=first.label or source.label, is_from_directory=is_from_directory)
    _check_virtual_overlap([source.path for source in sources.values() if source.path])
    return list(sources.values())


def describe_sources(sources: Sequence[Source]) -> str:
    """Name `sources` in a message by the first of them."""
    return f"{sources[0]} and the rest" if len(sources) > 1 else str(sources[0])


def hash_signatures(sources: Iterable[Source]) -> str:
    """Hash the names, sizes and times of the local `sources`, which identifies them without reading them."""
    signatures = sorted({(source.name, *source.get_signature()[1:]) for source in sources if source.path})
    return hashlib.sha256(repr(signatures).encode()).hexdigest()[:16]


def _check_virtual_overlap(paths: list[Path]) -> None:
    """Refuse a virtual HDF5 file beside its source files. It may map only some of their rows."""
    hdf5_paths = {os.path.realpath(path): path for path in paths if HDF5_FILE_PATTERN.search(path.name)}
    if len(hdf5_paths) < 2:
        return
    from jettag.io.formats.hdf5_files import find_virtual_source_files

    for path in hdf5_paths.values():
        if overlap := find_virtual_source_files(path) & hdf5_paths.keys():
            raise JettagError(
                f"{path}: is a virtual file that maps the rows of {hdf5_paths[min(overlap)]}, so they would "
                "count twice. Name either it or its source files."
            )


@contextmanager
def _prefix_errors(name: object) -> Iterator[None]:
    try:
        yield
    except JettagError as error:
        error.args = (redact_urls(f"{name}: " + str(error).removeprefix(f"{name}: ")),)
        raise


def _get_identity(data: Any) -> object:
    if not isinstance(data, Location):
        return id(data)
    return os.path.realpath(data) if isinstance(data, Path) else data


def _expand_inputs(inputs: Any) -> list[Source]:
    if isinstance(inputs, Source):
        return [inputs]
    if not _is_file_names(inputs):
        return [Source(inputs)]
    if isinstance(inputs, str | os.PathLike):
        with _prefix_errors(os.fspath(inputs)), wrap_read_errors():
            return _expand_name(os.fspath(inputs))
    if isinstance(inputs, Mapping):
        return [replace(source, label=str(key)) for key in inputs for source in _expand_inputs(inputs[key])]
    if not inputs:
        raise JettagError("No file was given.")
    return [source for name in inputs for source in _expand_inputs(name)]


def _is_file_names(inputs: Any) -> bool:
    if isinstance(inputs, Mapping):
        return bool(inputs) and all(map(_is_file_names, inputs.values()))
    if isinstance(inputs, list | tuple):
        return all(isinstance(name, str | os.PathLike | Source) for name in inputs)
    return isinstance(inputs, str | os.PathLike)


def _expand_name(name: str) -> list[Source]:
    """Parse `[class=]path[:table]`. A path may contain `=` or `:`, so the longest that exists is taken."""
    candidates: list[tuple[str | None, str]] = [(None, name)]
    prefix, equals_sign, remainder = name.partition("=")
    if equals_sign and "/" not in prefix:
        candidates.append((prefix, remainder))
    for label, pattern in candidates:
        if sources := _match_files(pattern):
            return [replace(source, label=label) for source in sources]
        pattern, _, table_name = pattern.rpartition(":")
        if pattern == BUNDLED_PREFIX and (path := _get_bundled_path(table_name)).is_file():
            return [Source(path, label=label)]
        is_port = URL_PATTERN.match(pattern) and pattern.count("/") == 2
        if not is_port and (sources := _match_files(pattern)):
            return [replace(source, table_name=table_name, label=label) for source in sources]
    if name.startswith(BUNDLED_PREFIX):
        raise JettagError("no such file. The bundled jets are demo:train, demo:val and demo:test.")
    raise JettagError(f"no such file{', and none matches' if '*' in name else ''}.")


def _get_bundled_path(split: str) -> Path:
    return Path(str(files("jettag.assets")), f"{split}.parquet")


def _match_files(pattern: str) -> list[Source]:
    """Return the files that a path, a URL, a directory or a glob stands for."""
    is_directory: dict[Location, bool]
    if URL_PATTERN.match(pattern):
        url = Url(pattern)
        types = {url: url.get_type()} if "*" not in pattern else {}
        if not any(types.values()) and glob.escape(pattern) != pattern:
            types = {match: match.get_type() for match in url.glob() if not match.name.startswith(".")}
        is_directory = {match: types[match] == "directory" for match in types if types[match]}
    else:
        pattern = os.path.expanduser(pattern)  # noqa: PTH111
        paths = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH207
        is_directory = {Path(path): Path(path).is_dir() for path in paths}
    sources = []
    visited: set[object] = set()
    for match in sorted(is_directory, key=_get_natural_sort_key):
        locations = _walk_data_files(match, visited, 0) if is_directory[match] else [match]
        sources += [Source(location, is_from_directory=is_directory[match]) for location in locations]
    if is_directory and not sources:
        raise JettagError("is a directory without data files.")
    return sources


def _walk_data_files(directory: Location, visited: set[object], depth: int) -> Iterator[Location]:
    """Yield the data files below `directory`, skipping hidden files, training runs and cycles of links."""
    if _get_identity(directory) in visited:
        return
    if depth > MAX_DIRECTORY_DEPTH:
        raise JettagError(f"has directories more than {MAX_DIRECTORY_DEPTH} deep. Use a glob instead.")
    visited.add(_get_identity(directory))
    is_directory: Mapping[Any, bool]
    if isinstance(directory, Url):
        is_directory = directory.list_directory()
    else:
        is_directory = {entry: entry.is_dir() for entry in directory.iterdir()}
    names = {entry.name for entry in is_directory}
    if depth and RUN_RECORD_FILE in names:
        return
    for entry in sorted(is_directory, key=_get_natural_sort_key):
        is_compressed_duplicate = entry.name.endswith(".gz") and entry.name[:-3] in names
        if entry.name.startswith(".") or is_compressed_duplicate:
            continue
        if is_directory[entry]:
            yield from _walk_data_files(entry, visited, depth + 1)
        elif DATA_FILE_PATTERN.search(entry.name):
            yield entry


def _get_natural_sort_key(location: Location) -> tuple[list[Any], str]:
    """With this key, `part_2` sorts before `part_10`."""
    tokens = re.split(r"([0-9]+)", str(location))
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], str(location)
