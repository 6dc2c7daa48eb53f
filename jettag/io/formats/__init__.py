"""File formats. Each module's `open_tables` returns a file's tables by name, and is imported on demand."""

import re
from contextlib import ExitStack
from importlib import import_module

from jettag.errors import JettagError
from jettag.io.files import File, copy_to_temporary_file, wrap_read_errors
from jettag.io.table import Table

HEADER_BYTES = 4096
# By the magic bytes at the start of a file: the module that reads it, or the codec that decompresses it.
FORMATS = {b"PAR1": "parquet", b"\x89HDF": "hdf5", b"root\0": "root", b"PK\3\4": "npz", b"\x93NUMPY": "npz"}
CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
TEXT_FILE_PATTERN = re.compile(r"\.(csv|tsv|txt)(\.|$)", re.IGNORECASE)
HDF5_FILE_PATTERN = re.compile(r"\.(h5|hdf5?)$", re.IGNORECASE)
# The files that are read from a directory. Grid jobs append a number to the name.
DATA_FILE_PATTERN = re.compile(
    r"\.(parquet|parq|pq|h5|hdf5?|root|np[yz]|[ct]sv)(\.\d+)?(\.(gz|bz2|zst|lz4))?$", re.IGNORECASE
)


def open_tables(file: File, resources: ExitStack) -> dict[str, Table]:
    """Return the tables of a `file` of any format, by name. They can be read until `resources` closes."""
    with wrap_read_errors():
        header = _read_header(file.decompressed or file)
        if not file.decompressed and (codec := _match_magic_bytes(header, CODECS)):
            file.decompressed = _decompress_file(file, codec)
            header = _read_header(file.decompressed)
        module = import_module(f"{__name__}.{_detect_format(header, file.name)}")
        return module.open_tables(file.decompressed or file, resources)


def _read_header(file: File) -> bytes:
    with file.open() as stream:
        return stream.read(HEADER_BYTES)


def _match_magic_bytes(header: bytes, names: dict[bytes, str]) -> str | None:
    return next((name for magic, name in names.items() if header.startswith(magic)), None)


def _detect_format(header: bytes, file_name: str) -> str:
    if not header:
        raise JettagError("is empty. Copy or download it again.")
    if format_name := _match_magic_bytes(header, FORMATS):
        return format_name
    if any(header.startswith(b"\x89HDF", offset) for offset in (512, 1024, 2048)):  # after a user block
        return "hdf5"
    if header.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        raise JettagError("is a web page (HTML), not data. The download failed; fetch the file itself.")
    if header.startswith(b"version https://git-lfs"):
        raise JettagError("is a Git LFS pointer, not data. Run `git lfs pull`.")
    if not TEXT_FILE_PATTERN.search(file_name) or header.startswith(b"ustar", 257):
        raise JettagError("is not an HDF5, Parquet, ROOT, npz or CSV file. If it is an archive, unpack it.")
    return "csv"


def _decompress_file(file: File, codec: str) -> File:
    """Return a decompressed temporary copy, since most formats need random access."""
    import pyarrow as pa

    with file.open() as stream:  # refuse an unknown format before copying all of it
        _detect_format(pa.CompressedInputStream(stream, codec).read(HEADER_BYTES), file.name)
    with file.open() as stream:
        return copy_to_temporary_file(pa.CompressedInputStream(stream, codec), file.name)
