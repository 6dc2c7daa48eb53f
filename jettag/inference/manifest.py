"""The manifest of a directory of score files: the model, inputs and options behind each.

Each score file stores that record itself. The manifest is derived from those, so the tasks of a Slurm array
need no lock to update it, and it spares them from opening every file.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jettag.io.writers import WRITERS, read_notes
from jettag.runtime.files import RUN_RECORD_FILE, write_json

MANIFEST_NAME = ".manifest.json"

Metadata = dict[str, Any]  # from `read_notes`


def scan_outputs(directory: Path) -> dict[Path, Metadata]:
    """Return the metadata of each score file that is in `directory` now."""
    entries = _list_entries(directory, _read_manifest(directory))
    return {directory / name: entry["metadata"] for name, entry in entries.items()}


def update_manifest(directory: Path) -> None:
    """Rewrite the manifest until it matches the files, which other tasks may change meanwhile."""
    recorded = _read_manifest(directory)
    while (entries := _list_entries(directory, recorded)) != recorded:
        write_json(directory / MANIFEST_NAME, recorded := entries)


def _read_manifest(directory: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # absent or damaged
        content = json.loads((directory / MANIFEST_NAME).read_bytes())
        return {
            name: {"stat": entry["stat"], "metadata": {**entry["metadata"]}}
            for name, entry in content.items()
        }
    return {}


def _list_entries(directory: Path, recorded: dict[str, Any]) -> dict[str, Any]:
    entries = {}
    for path in _iter_candidates(directory):
        name = str(path.relative_to(directory))
        with suppress(OSError):  # another task has just replaced it
            status = path.stat()
            stat = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            is_cached = recorded.get(name, {}).get("stat") == stat
            if metadata := recorded[name]["metadata"] if is_cached else read_notes(path):
                entries[name] = {"stat": stat, "metadata": metadata}
    return entries


def _iter_candidates(directory: Path) -> Iterator[Path]:
    """Yield the files of a writable format, except hidden ones and those of other commands' directories."""
    for parent, directory_names, file_names in directory.walk():
        if parent != directory and {MANIFEST_NAME, RUN_RECORD_FILE} & set(file_names):
            directory_names.clear()
            continue
        directory_names[:] = sorted(name for name in directory_names if not name.startswith("."))
        paths = (parent / name for name in sorted(file_names) if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in WRITERS)
