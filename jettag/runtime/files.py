"""Atomic output, file locks, and the guard against overwriting."""

import fcntl
import hashlib
import json
import os
import re
import socket
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jettag.errors import JettagError, format_option

PARTIAL_PREFIX = ".partial-"
ABANDONED_SECONDS = 24 * 3600
MAX_JSON_OUTPUT_BYTES = 1 << 24
RUN_RECORD_FILE = "run.json"
RUN_FILES = RUN_RECORD_FILE, "device.json", "model.safetensors", "metrics.json", "history.csv"

_PARTIAL_NAME = re.compile(r"\.partial-(?P<host>[0-9a-f]{8})(_(?P<pid>\d+)_\w+)?-(?P<name>.+)")


class WriteError(JettagError):
    """An output cannot be written. `__cause__` is the OSError."""


class OutputMarker(NamedTuple):
    """What identifies a file as an earlier output of a command. Set either `text` or `json_keys`."""

    text: str = ""  # occurs in the file
    json_keys: tuple[str, ...] = ()  # top-level keys of a JSON object, starting with its first key
    excluded_keys: tuple[str, ...] = ()  # top-level keys that the object must not have


def get_cache_directory() -> Path:
    """Return $JETTAG_CACHE, or else `jettag` in the user's cache directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jettag"
    return Path(os.environ.get("JETTAG_CACHE") or default)


def is_directory_output(out: str | Path) -> bool:
    """Whether the argument `out` names a directory: it exists as one, or ends in `/`."""
    return str(out).endswith("/") or Path(out).is_dir()


def is_earlier_output(path: Path, marker: OutputMarker) -> bool:
    """Whether the file `path` has the `marker`. An empty file, as `mktemp` creates, matches any JSON keys."""
    if marker.text:
        return marker.text.encode() in path.read_bytes()
    size = path.stat().st_size
    with suppress(ValueError, AttributeError):  # not a JSON object
        if 0 < size < MAX_JSON_OUTPUT_BYTES:
            keys = tuple(json.loads(path.read_bytes()).keys())
            has_keys = keys[:1] == marker.json_keys[:1] and set(marker.json_keys) <= set(keys)
            return has_keys and set(keys).isdisjoint(marker.excluded_keys)
    return size == 0


def check_output(
    path: str | Path,
    *,
    inputs: Iterable[str | Path] = (),
    overwrite: bool | None = False,
    marker: OutputMarker | None = None,
) -> None:
    """Raise JettagError if writing `path` would destroy a file without the user's consent.

    One of the `inputs`, or a file of a training run, is never replaced. Any other file is replaced if
    `overwrite` is true or if it has the `marker`. `overwrite=None` is for a command without that option.
    """
    path = Path(path)
    with _wrap_write_errors(path):
        if path.name in RUN_FILES and (path.parent / RUN_RECORD_FILE).exists():
            cause = "belongs to the training run in that directory"
        elif not path.exists():
            return
        elif any(Path(input_path).exists() and path.samefile(input_path) for input_path in inputs):
            cause = "is an input, and is never overwritten"
        elif not path.is_file():
            cause = "is a directory" if path.is_dir() else "is not a regular file"
        elif overwrite or (marker and is_earlier_output(path, marker)):
            return
        elif overwrite is None:
            cause = "exists already, and is not an earlier output of this command"
        else:
            option = format_option("overwrite")
            raise JettagError(f"{path}: exists already. Give {option} to replace it, or choose another name.")
    raise JettagError(f"{path}: {cause}. Choose another name for the output.")


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` only if the block succeeds."""
    path = Path(path)
    writer_id = f"{_get_host_id()}_{os.getpid()}_{uuid.uuid4().hex[:6]}"
    temporary_path = path.with_name(f"{PARTIAL_PREFIX}{writer_id}-{path.name}")
    with _wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_partial_files_once(path.parent.absolute())
        try:
            yield temporary_path
            with temporary_path.open("rb") as stream:
                os.fsync(stream.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_bytes(path: str | Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: str | Path, content: Any) -> None:
    """Write `content` to `path` atomically, as strict JSON (no NaN or infinity)."""
    write_bytes(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in the file at `path`, or {} if there is none."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    """Return the hexadecimal digest of the file at `path`. `algorithm` is as hashlib names it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


@contextmanager
def lock_file(path: Path) -> Iterator[bool]:
    """Lock `path` exclusively, or raise BlockingIOError. Yields False if the file system has no locks."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        except BlockingIOError:
            raise
        except OSError:  # as on Lustre with `noflock`
            is_locked = False
        try:
            yield is_locked
        finally:
            if is_locked:
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked child would otherwise keep the lock


def remove_partial_files(directory: Path, owned_names: Collection[str] | None = ()) -> None:
    """Delete the temporary files that killed writers left in `directory`.

    A writer on another host may still be running, so its file stays until ABANDONED_SECONDS after its last
    change. `owned_names` are the outputs that only the caller writes (None for all), whose temporary
    files are deleted at once.
    """
    for path in directory.glob(f"{PARTIAL_PREFIX}*"):
        with suppress(OSError):  # its writer has just finished, or it belongs to another user
            match = _PARTIAL_NAME.fullmatch(path.name)
            if match and (owned_names is None or match["name"] in owned_names or _is_abandoned(path, match)):
                path.unlink()


_remove_partial_files_once = cache(remove_partial_files)  # `predict` writes thousands of files per directory


def _is_abandoned(path: Path, writer: re.Match[str]) -> bool:
    if writer["host"] == _get_host_id() and writer["pid"]:
        try:
            os.kill(int(writer["pid"]), 0)
        except ProcessLookupError:
            return True
    return time.time() - path.stat().st_mtime > ABANDONED_SECONDS


def _get_host_id() -> str:
    """Hash the host name and the PID namespace. A container may have its host's name, but other PIDs."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return hashlib.sha256(repr((socket.gethostname(), namespace)).encode()).hexdigest()[:8]


@contextmanager
def _wrap_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"{path}: cannot be written: {error.strerror or error}.") from error
