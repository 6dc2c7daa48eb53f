"""Readers for the published files of MNIST, SVHN, CIFAR-10 and STL-10."""

import gzip
import re
import zlib
from io import BytesIO
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from jettag.errors import JettagError

DatasetName = Literal["svhn", "cifar10", "stl10"]
LabelledImages = tuple[np.ndarray, np.ndarray]

MNIST_SIDE = 28
PHOTO_SIDES = {"svhn": 32, "cifar10": 32, "stl10": 96}
MAX_FILE_BYTES = 1 << 29  # after decompression; the largest published file has 221 MB
LOADMAT_ERRORS = (MatReadError, OSError, ValueError, TypeError, IndexError, NotImplementedError, zlib.error)
DOWNLOAD_HINTS = {
    "svhn": "Download train_32x32.mat and test_32x32.mat from ufldl.stanford.edu/housenumbers.",
    "cifar10": "Unpack cifar-10-binary.tar.gz from www.cs.toronto.edu/~kriz/cifar.html. The Python version "
    "is a pickle, which jettag does not open.",
    "stl10": "Unpack stl10_binary.tar.gz from cs.stanford.edu/~acoates/stl10.",
}


def read_mnist(source: str | Path) -> LabelledImages:
    """Read uint8 images (count, 28, 28) and labels (count,) from a CSV file or a directory of IDX files.

    The training and test files in a directory are concatenated.
    """
    path = Path(source)
    pixels, labels = _read_mnist_directory(path) if path.is_dir() else _read_mnist_csv(path)
    if np.unique(labels).tolist() != list(range(10)):
        raise JettagError(f"{path}: its labels are not the digits 0 to 9.")
    return pixels.reshape(-1, MNIST_SIDE, MNIST_SIDE), labels


def _read_mnist_directory(directory: Path) -> LabelledImages:
    def find_file(split: str, kind: str) -> Path | None:
        return min(filter(Path.is_file, directory.glob(f"{split}-{kind}?idx*")), default=None)

    pixels, labels = [], []
    for split in ("train", "t10k"):
        image_path, label_path = find_file(split, "images"), find_file(split, "labels")
        if image_path and label_path:
            labels.append(_read_idx(label_path, ()))
            pixels.append(_read_idx(image_path, (MNIST_SIDE, MNIST_SIDE)))
            if len(labels[-1]) != len(pixels[-1]):
                raise JettagError(f"{label_path}: must have one label for each image of {image_path.name}.")
        elif image_path or label_path or split == "train":
            raise JettagError(
                f"{directory}: needs both {split}-images-idx3-ubyte and {split}-labels-idx1-ubyte, with or "
                "without .gz. `jettag fetch mnist` downloads them."
            )
    return np.concatenate(pixels), np.concatenate(labels)


def _read_idx(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    content = _read_bytes(path)
    header_size = 8 + 4 * len(shape)
    count, remainder = divmod(len(content) - header_size, int(np.prod(shape)))
    expected_header = np.array([0x801 + len(shape), count, *shape], ">i4").tobytes()
    if remainder or content[:header_size] != expected_header:
        raise JettagError(f"{path}: is truncated, or is not one of MNIST's files. Fetch it again.")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(count, *shape)


def _read_mnist_csv(path: Path) -> LabelledImages:
    hint = "Each row needs a label and 784 integers from 0 to 255, separated by commas."
    try:
        lines = [line for line in _read_bytes(path).decode("utf-8-sig").splitlines() if line.strip(" ,")]
        header = lines.pop(0) if lines and re.search("label|class|pixel", lines[0], re.IGNORECASE) else ""
        numbers = np.loadtxt(lines or ["0"], np.float32, None, ",", quotechar='"', ndmin=2)
    except ValueError as error:
        cause = str(error)[:100].rstrip(".")
        raise JettagError(f"{path}: is not a table of digits ({cause}). {hint}") from None
    table = np.nan_to_num(numbers).clip(0, 255).astype(np.uint8)
    if not np.array_equal(table, numbers):
        raise JettagError(f"{path}: is not a table of digits. {hint}")
    if table.shape[1] != MNIST_SIDE * MNIST_SIDE + 1:
        raise JettagError(f"{path}: has {table.shape[1]} columns. {hint}")
    column_indices = (list(map(int, re.findall(r"\d+", name))) for name in header.split(","))
    pixel_indices = list(filter(None, column_indices))
    if pixel_indices != sorted(pixel_indices):
        raise JettagError(f"{path}: its header has the pixels out of order. Use row-major order.")
    # The corners of MNIST's images are blank, so a first column with non-zero values is the label.
    return (table[:, 1:], table[:, 0]) if table[:, 0].any() else (table[:, :-1], table[:, -1])


def read_photos(directory: str | Path, dataset: DatasetName, split: str) -> LabelledImages:
    """Read uint8 images (count, 3, rows, columns) and labels from 0 to 9. `split` is `train` or `test`."""
    read_split = {"svhn": _read_svhn, "cifar10": _read_cifar10, "stl10": _read_stl10}[dataset]
    try:
        pixels, labels = read_split(Path(directory), split)
    except JettagError as error:
        raise JettagError(f"{error} {DOWNLOAD_HINTS[dataset]}") from None
    return np.ascontiguousarray(pixels), labels


def _read_svhn(directory: Path, split: str) -> LabelledImages:
    path = _find_file(directory, f"{split}_32x32.mat")
    try:
        content = loadmat(BytesIO(_read_bytes(path)), variable_names=["X", "y"])
    except LOADMAT_ERRORS as error:
        raise JettagError(f"{path}: is damaged, or is not a MATLAB file of version 5 ({error}).") from None
    pixels = content.get("X", np.empty(0))
    if pixels.dtype != np.uint8 or pixels.shape[:-1] != (32, 32, 3) or "y" not in content:
        raise JettagError(f"{path}: lacks the bytes `X`, of shape (32, 32, 3, photos), or the labels `y`.")
    labels = _validate_labels(path, content["y"], pixels.shape[-1], 1)
    return pixels.transpose(3, 2, 0, 1), labels % 10  # the digit 0 is stored as 10


def _read_cifar10(directory: Path, split: str) -> LabelledImages:
    names = [f"data_batch_{index}.bin" for index in range(1, 6)] if split == "train" else ["test_batch.bin"]
    pixels, labels = [], []
    for path in [_find_file(directory, name) for name in names]:
        records = _read_records(path, 1 + 3 * 32 * 32)
        pixels.append(records[:, 1:])
        labels.append(_validate_labels(path, records[:, 0], len(records), 0))
    return np.concatenate(pixels).reshape(-1, 3, 32, 32), np.concatenate(labels)


def _read_stl10(directory: Path, split: str) -> LabelledImages:
    column_major = _read_records(_find_file(directory, f"{split}_X.bin"), 3 * 96 * 96).reshape(-1, 3, 96, 96)
    path = _find_file(directory, f"{split}_y.bin")
    return column_major.mT, _validate_labels(path, _read_records(path, 1), len(column_major), 1) - 1


def _find_file(directory: Path, name: str) -> Path:
    """Find the file `name` in `directory`, or in a subdirectory such as the unpacked archive."""
    path = next(filter(Path.is_file, [directory / name, *sorted(directory.glob(f"*/{name}"))]), None)
    if path is None:
        raise JettagError(f"{directory}: is not a directory that contains {name}.")
    return path


def _read_records(path: Path, record_size: int) -> np.ndarray:
    content = np.frombuffer(_read_bytes(path), np.uint8)
    if not len(content) or len(content) % record_size:
        raise JettagError(f"{path}: is truncated, or does not hold records of {record_size:,} bytes.")
    return content.reshape(-1, record_size)


def _validate_labels(path: Path, labels: np.ndarray, count: int, lowest: int) -> np.ndarray:
    if not count or labels.size != count or not np.isin(labels, range(lowest, lowest + 10)).all():
        raise JettagError(f"{path}: must hold one label from {lowest} to {lowest + 9} for each photo.")
    return labels.ravel().astype(np.int64)


def _read_bytes(path: Path) -> bytes:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise JettagError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise JettagError(f"{path}: exceeds {MAX_FILE_BYTES >> 20} MB, far more than any published file.")
    return content
