"""The bytes of a file, whether it is local, remote or a temporary copy."""

import io
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from errno import EINVAL
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from jettag.errors import JettagError
from jettag.io.redaction import redact_urls

BUFFER_BYTES = 1 << 17
MAX_READ_BYTES = 1 << 23


class FileSignature(NamedTuple):
    """Changes whenever the file does."""

    location: str  # an absolute path or a URL
    size: int  # in bytes, or -1 if a server does not report it
    modified: str  # timestamps or an ETag, or empty if a server reports neither

    @staticmethod
    def from_path(path: Path) -> FileSignature:
        status = path.stat()  # `cp -p` restores mtime, but not ctime
        times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
        return FileSignature(str(path.resolve()), status.st_size, times)


@dataclass(eq=False)
class File:
    """A file, with the results of the expensive steps of opening it. It has one reader at a time."""

    name: str
    size: int  # in bytes
    open: Callable[[], IO[bytes]]  # returns a new seekable stream
    path: Path | None = None  # set if these exact bytes are a local file
    close: Callable[[], None] = lambda: None  # drops the connection to a server; the next read reconnects
    decompressed: File | None = None  # the temporary copy of a compressed file
    metadata: dict[bytes, Any] = field(default_factory=dict)  # what a format has parsed, by the file's header


def open_range_stream(read_range: Callable[[int, int], bytes], size: int) -> IO[bytes]:
    """Return a buffered, seekable stream of `size` bytes, which calls `read_range(start, byte_count)`."""
    return io.BufferedReader(_RangeReader(read_range, size), BUFFER_BYTES)


class _RangeReader(io.RawIOBase):
    """Not fsspec's AbstractBufferedFile, so that reading a local compressed file does not import fsspec."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self.read_range = read_range
        self.size = size
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self.position, self.size)[whence]) < 0:
            raise OSError(EINVAL, f"negative seek position {position}")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        byte_count = min(len(buffer), self.size - self.position, MAX_READ_BYTES)
        content = self.read_range(self.position, byte_count) if byte_count > 0 else b""
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)


def copy_to_temporary_file(stream: Any, name: str) -> File:
    """Copy a sequential `stream` to a seekable File. The copy has no path, so a killed job leaves nothing."""
    copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def read_range(start: int, byte_count: int) -> bytes:
        return os.pread(copy.fileno(), byte_count, start)

    weakref.finalize(read_range, copy.close)
    while chunk := memoryview(stream.read(MAX_READ_BYTES)):
        try:
            while chunk:
                chunk = chunk[copy.write(chunk) :]
        except OSError as error:
            raise JettagError(
                f"needs a temporary copy, which cannot be written to {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a directory with free space."
            ) from error
    return File(name, copy.tell(), partial(open_range_stream, read_range, copy.tell()))


@contextmanager
def wrap_read_errors() -> Iterator[None]:
    """Convert the errors of a format's library to JettagError. Each library has its own for a broken file."""
    try:
        yield
    except JettagError, ImportError, MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, EINVAL):
            raise JettagError(f"cannot be read: {os.strerror(error.errno)}.") from error
        cause = summarize_error(error)
        if isinstance(error, NotImplementedError):
            raise JettagError(f"is stored in a way that cannot be read ({cause}).") from error
        raise JettagError(f"is truncated or damaged. Copy or download it again ({cause}).") from error


def summarize_error(error: BaseException) -> str:
    """Return the message of `error` as one line of at most 200 characters."""
    return " ".join(redact_urls(str(error)).split())[:200] or type(error).__name__
