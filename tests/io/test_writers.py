import json
import resource
import subprocess
import sys

import numpy as np
import pytest
import uproot

from jettag.errors import JettagError
from jettag.expressions.ragged import Ragged
from jettag.io.writers import open_writer, read_notes
from tests.io.helpers import read_values, to_lists

SUFFIXES = [".parquet", ".h5", ".root", ".csv"]
COUNTS = np.array([2, 0, 1])
BLOCK = {
    "score": np.array([0.25, 0.5, 1], np.float32),
    "embedding": np.arange(6.0).reshape(3, 2),
    "origin": Ragged(np.array([4, 5, 6]), COUNTS),
    "classes": Ragged(np.arange(6.0).reshape(3, 2), COUNTS),
    "pairs": Ragged(np.arange(6), np.array([2, 2, 2])),
    "nested": Ragged(Ragged(np.array([7, 8, 9]), np.array([1, 0, 2])), COUNTS),
}


def write_example(path, metadata=None):
    with open_writer(path, metadata) as append:
        for rows in (slice(0, 3), slice(0, 0), slice(0, 3)):
            append({name: column[rows] for name, column in BLOCK.items()})
    return path


@pytest.mark.parametrize("suffix", SUFFIXES[:3])
def test_writer_with_arrays_and_lists_round_trips(tmp_path, suffix):
    path = write_example(tmp_path / f"a{suffix}")
    for name in ("score", "embedding", "origin", "pairs"):
        assert read_values(path, name) == to_lists(BLOCK[name]) * 2
    assert read_values(path, "classes_*" if suffix == ".h5" else "classes") == to_lists(BLOCK["classes"]) * 2
    if suffix == ".parquet":
        assert read_values(path, "nested") == to_lists(BLOCK["nested"]) * 2
    else:
        assert read_values(path, "nested") == [[7], [], [8, 9]] * 2
        assert read_values(path, "nested_count") == [[1, 0], [], [2]] * 2


def test_csv_writer_with_arrays_and_lists_splits_and_brackets(tmp_path):
    path = write_example(tmp_path / "a.csv")
    assert read_values(path, "embedding_*") == to_lists(BLOCK["embedding"]) * 2
    assert list(map(json.loads, read_values(path, "nested"))) == to_lists(BLOCK["nested"]) * 2


def test_root_writer_with_equal_lists_shares_counter(tmp_path):
    with open_writer(tmp_path / "a.root") as append:
        append({"score": BLOCK["origin"], "pt/1e3": BLOCK["origin"], "other": BLOCK["pairs"]})
    with uproot.open(tmp_path / "a.root") as file:
        assert set(file["scores"].keys()) == {"nscore", "score", "pt_1e3", "nother", "other"}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_notes_returns_metadata_of_complete_file_only(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    metadata = {"model": "é" * 300, "inputs": [1, 2]}
    assert read_notes(path) is None
    assert read_notes(write_example(path)) is None
    assert read_notes(write_example(path, metadata)) == metadata
    path.write_bytes(path.read_bytes()[:-30])
    assert read_notes(path) is None
    with pytest.raises(JettagError, match=r"is truncated|cut short"):
        read_values(path, "score")


def write_past_size_limit(directory):
    """RLIMIT_FSIZE fails a write as a full disk does."""
    rng = np.random.default_rng(0)
    for limit in (0, 300, 5_000, 70_000, 400_000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        for suffix in SUFFIXES:
            with (
                pytest.raises(JettagError, match=f"a{suffix}: cannot be written: File too large"),
                open_writer(directory / f"a{suffix}", {"a": 1}) as append,
            ):
                for _ in range(20):
                    append({"x": rng.random(4000), "y": Ragged(rng.random(4000), np.ones(4000, int))})


def test_writer_on_full_disk_raises_and_leaves_no_file(tmp_path):
    program = (
        f"import pathlib, {__name__} as test; test.write_past_size_limit(pathlib.Path({str(tmp_path)!r}))"
    )
    result = subprocess.run(
        [sys.executable, "-B", "-c", program], capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert not list(tmp_path.iterdir())
