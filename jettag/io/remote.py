"""Remote files, read through fsspec. Failed requests are retried."""

import re
from collections.abc import Callable
from contextlib import suppress
from errno import ENOENT
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from jettag.errors import JettagError
from jettag.io.files import File, FileSignature, copy_to_temporary_file, open_range_stream, summarize_error
from jettag.io.redaction import redact_urls
from jettag.runtime.retry import TransientError, call_with_retries

RETRY_DELAYS = (0.1, 0.5, 2, 5, 10)  # seconds
TIMEOUT_SECONDS = 60
URL_PATTERN = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_MODIFIED_KEYS = ("mtime", "LastModified", "Last-Modified", "ETag", "updated")  # in fsspec's `info`
# xrootd and botocore have no exception types for these.
_NOT_FOUND = re.compile("no such file|not a directory", re.IGNORECASE)
_DENIED = re.compile("permission denied|auth failed|unable to locate credentials|certificate", re.IGNORECASE)


class Url(str):
    """The address of a remote file or directory, with methods like those of `Path`.

    It is formatted without its credentials, so that they reach no message and no output.
    """

    __slots__ = ()

    def __str__(self) -> str:
        return redact_urls(self[:])

    def __repr__(self) -> str:
        return repr(str(self))

    @property
    def name(self) -> str:
        return unquote(urlsplit(self).path.rstrip("/").rpartition("/")[2])

    def get_type(self) -> str | None:
        """Return `file`, `directory`, or None if nothing exists at this URL."""
        filesystem, path = self._get_filesystem()
        try:
            info = _send_request(partial(filesystem.info, path), is_first_contact=True)
        except FileNotFoundError:
            return None
        return "directory" if self.endswith("/") else info["type"]  # an HTTP listing is itself a file

    def glob(self) -> list[Url]:
        """Return the URLs that match this one as a pattern."""
        filesystem, path = self._get_filesystem()
        with suppress(FileNotFoundError):
            matches = _send_request(partial(filesystem.glob, path))
            return [Url(filesystem.unstrip_protocol(match)) for match in matches]
        return []

    def list_directory(self) -> dict[Url, bool]:
        """Map each entry of this directory to whether it is a directory."""
        filesystem, path = self._get_filesystem()
        return {
            Url(filesystem.unstrip_protocol(entry["name"])): entry["type"] == "directory"
            for entry in _send_request(partial(filesystem.ls, path, detail=True))
            if entry["name"].rstrip("/") != path.rstrip("/") and "?" not in entry["name"]
        }

    def get_signature(self) -> FileSignature:
        filesystem, path = self._get_filesystem()
        info = _send_request(partial(filesystem.info, path))
        modified = " ".join(str(info[key]) for key in _MODIFIED_KEYS if key in info)
        return FileSignature(str(self), -1 if info["size"] is None else info["size"], modified)

    def to_file(self, size: int) -> File:
        """Return a File that reads byte ranges, or a downloaded copy if the server cannot send them."""
        if size >= 0:
            connection = _Connection(self, size)
            with suppress(_RangeUnsupportedError):
                connection.read_range(max(size - 1, 0), min(size, 1))
                open_stream = partial(open_range_stream, connection.read_range, size)
                return File(self.name, size, open_stream, close=connection.close)
        return _send_request(self._download)

    def open(self, **options: Any) -> Any:
        """Return fsspec's binary stream, which does not retry. The `options` are fsspec's."""
        filesystem, path = self._get_filesystem()
        return filesystem.open(path, "rb", **options)

    def _download(self) -> File:
        with self.open(block_size=0) as stream:
            return copy_to_temporary_file(stream, self.name)

    def _get_filesystem(self) -> tuple[Any, str]:
        import fsspec

        scheme = self.partition(":")[0].lower()
        try:
            filesystem, path = fsspec.url_to_fs(self[:], use_listings_cache=False, **_get_options(scheme))
        except ImportError as error:
            raise JettagError(
                f"needs a package to read {scheme}:// ({summarize_error(error)}). "
                '`pip install "jettag[remote]"` adds root://, https:// and s3://.'
            ) from error
        except ValueError as error:
            raise JettagError(f"is not an address that can be read ({summarize_error(error)}).") from error
        if "s3" in filesystem.protocol:
            filesystem.retries = 1  # s3fs counts attempts, and its constructor has no such option
        return filesystem, path


def _get_options(scheme: str) -> dict[str, Any]:
    """Return fsspec options that time out on a silent server, and disable the library's own retries."""
    if scheme in ("http", "https"):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)  # no total limit
        return {"retries": 0, "client_kwargs": {"timeout": timeout, "trust_env": True}}
    if scheme in ("s3", "s3a"):
        from fsspec.config import conf

        user_config = conf.get("s3", {}).get("config_kwargs", {})
        return {"config_kwargs": user_config | {"retries": {"total_max_attempts": 1}}}
    return {"timeout": TIMEOUT_SECONDS} if scheme == "root" else {}


class _RangeUnsupportedError(JettagError):
    """The server sends only whole files."""


class _Connection:
    """An fsspec stream that is reopened after a failure or `close`."""

    def __init__(self, url: Url, size: int) -> None:
        self.url = url
        self.size = size
        self.stream: Any = None

    def read_range(self, start: int, byte_count: int) -> bytes:
        return _send_request(partial(self._read_range_once, start, byte_count))

    def close(self) -> None:
        if self.stream is not None:
            with suppress(OSError):  # nothing was written, and the server may be gone
                self.stream.close()
        self.stream = None

    def _read_range_once(self, start: int, byte_count: int) -> bytes:
        try:
            if self.stream is None:
                self.stream = self.url.open(cache_type="none")
            if self.stream.size != self.size:
                raise JettagError("changed on the server while it was read. Try again.")
            self.stream.seek(start)
            content = self.stream.read(byte_count)
            if len(content) != byte_count:
                raise ConnectionError(f"received {len(content):,} of {byte_count:,} bytes")
        except Exception as error:
            self.close()
            if isinstance(error, ValueError) and "range requests" in str(error):  # fsspec has no type for it
                raise _RangeUnsupportedError("is on a server that no longer sends byte ranges.") from error
            raise
        return content


def _send_request[T](request: Callable[[], T], *, is_first_contact: bool = False) -> T:
    """Call `request` with retries: fewer on first contact, where a mistyped address is the likely cause."""

    def send_once() -> T:
        try:
            return request()
        except JettagError:
            raise
        except Exception as error:  # each protocol's library has its own types
            raise _classify_error(error) from error

    if is_first_contact:
        return call_with_retries(send_once, RETRY_DELAYS[:2], timeout=TIMEOUT_SECONDS / 2)
    return call_with_retries(send_once, RETRY_DELAYS)


def _classify_error(error: Exception) -> Exception:
    cause = error.__cause__ or error  # over HTTP, fsspec wraps every failure in FileNotFoundError
    status = getattr(cause, "status", None)
    summary = summarize_error(cause)
    if isinstance(error, PermissionError) or status in (401, 403) or _DENIED.search(str(cause)):
        return JettagError(f"cannot be read: access fails ({summary}). Check your credentials.")
    is_http = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
    is_missing = isinstance(error, FileNotFoundError) and not is_http
    if is_missing or status in (404, 410) or _NOT_FOUND.search(str(cause)):
        return FileNotFoundError(ENOENT, "no such file")
    return TransientError(
        f"cannot be read: the connection to the server failed ({summary}). "
        "Check the address, or try again later."
    )
