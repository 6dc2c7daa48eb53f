"""Opening HDF5 files, and checking what they depend on: links, filters and virtual datasets."""

import os
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from jettag.errors import JettagError

CHUNK_CACHE_BYTES = 32 << 20  # so that a large chunk is not decompressed again for each block of rows
MAX_VIRTUAL_DEPTH = 8
_LOCAL_ONLY = "which can be followed only from a local file that is not compressed"


class BrokenLink(NamedTuple):
    """Stands in for a link that cannot be followed. It is an error only if it is read."""

    error_message: str

    def __len__(self) -> int:
        return 0


def open_local_file(path: Path) -> h5py.File:
    """Open `path` to read. HDF5 reopens a file only with the same flags, and some disks have no locks."""
    open_file = partial(h5py.File, path, rdcc_nbytes=CHUNK_CACHE_BYTES)
    try:
        return open_file()
    except OSError as error:
        is_locked = isinstance(error, BlockingIOError)
    try:
        return open_file(locking=False)
    except OSError as error:
        if "already open" in str(error):  # h5py has no type for it
            with suppress(OSError):
                return open_file(locking=False, swmr=True)  # a last resort: SWMR does not detect truncation
        elif not is_locked:
            raise
        raise JettagError(
            "is open for writing. Close it first, or run `h5clear -s` on it if its writer has died."
        ) from error


def resolve_member(group: h5py.Group, key: str, full_name: str) -> Any:
    """Return `group[key]`, or a BrokenLink whose message calls it `full_name`."""
    link = group.get(key, getlink=True)
    if isinstance(link, h5py.HardLink):
        return group[key]
    is_external = isinstance(link, h5py.ExternalLink)
    target = f"{link.filename}:{link.path}" if is_external else link.path
    if is_external and group.file.driver == "fileobj":
        return BrokenLink(f"`{full_name}` is a link to {target}, {_LOCAL_ONLY}.")
    with suppress(KeyError, OSError, RuntimeError):
        return group[key]
    return BrokenLink(f"`{full_name}` is a link to {target}, which is missing or in use. Restore it.")


def check_readable(dataset: Any, depth: int = 0) -> None:
    """Load the filters of `dataset` and check its virtual sources: HDF5 reads a missing one as zeros."""
    if isinstance(dataset, BrokenLink):
        raise JettagError(dataset.error_message)
    if not isinstance(dataset, h5py.Dataset):
        return
    properties = dataset.id.get_create_plist()
    for code, flags, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            import hdf5plugin  # noqa: F401
        if not (h5py.h5z.filter_avail(code) or flags & h5py.h5z.FLAG_OPTIONAL):
            raise JettagError(f"is compressed with the unknown filter {code} {name!r}. Repack it with gzip.")
    for mapping in dataset.virtual_sources() if dataset.is_virtual else ():
        subject = f"`{dataset.name[1:]}` has the virtual source {mapping.file_name}:{mapping.dset_name}"
        if mapping.file_name != "." and dataset.file.driver == "fileobj":
            raise JettagError(f"{subject}, {_LOCAL_ONLY}.")
        with ExitStack() as resources:
            source = _open_virtual_source(dataset, mapping, resources) if depth < MAX_VIRTUAL_DEPTH else None
            if not isinstance(source, h5py.Dataset):
                raise JettagError(f"{subject}, which is missing or in use. Restore it beside this file.")
            if not _has_mapped_extent(source, mapping):
                raise JettagError(f"{subject}, which is shorter than it was. Recreate the virtual dataset.")
            check_readable(source, depth + 1)


def find_virtual_source_files(path: Path) -> set[str]:
    """Return the resolved paths of the other files that `path` maps. Errors are ignored until it is read."""
    source_paths = set()

    def visit_node(_: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.is_virtual:
            for mapping in {mapping.file_name: mapping for mapping in node.virtual_sources()}.values():
                with ExitStack() as resources:
                    if (source := _open_virtual_source(node, mapping, resources)) is not None:
                        source_paths.add(os.path.realpath(source.file.filename))

    with suppress(OSError, RuntimeError, KeyError, ValueError, JettagError), open_local_file(path) as file:
        file.visititems(visit_node)
    return source_paths - {os.path.realpath(path)}


def _open_virtual_source(dataset: h5py.Dataset, mapping: Any, resources: ExitStack) -> Any:
    """Follow HDF5's search order, and use the locking mode of the referring file as HDF5 does."""
    if mapping.file_name == ".":
        return dataset.file.get(mapping.dset_name)
    stored_path = Path(mapping.file_name)
    referrer = Path(dataset.file.filename)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(referrer.parent)).split(":")
    directories: list[Any] = [*filter(None, prefixes), referrer.parent, ".", referrer.resolve().parent]
    if stored_path.is_absolute():
        candidates = [stored_path, *(Path(directory, stored_path.name) for directory in directories)]
    else:
        candidates = [directory / stored_path for directory in directories]
    locking = None if dataset.file.id.get_access_plist().get_file_locking()[0] else False
    for path in candidates:
        with suppress(OSError):
            return resources.enter_context(h5py.File(path, locking=locking)).get(mapping.dset_name)
    return None


def _has_mapped_extent(source: h5py.Dataset, mapping: Any) -> bool:
    if mapping.src_space.get_select_type() == h5py.h5s.SEL_ALL:
        return source.size >= mapping.vspace.get_select_npoints()
    with suppress(RuntimeError, ValueError):  # an unlimited selection has no bounds
        _, last_indices = mapping.src_space.get_select_bounds()
        return all(index < size for index, size in zip(last_indices, source.shape, strict=False))
    return True
