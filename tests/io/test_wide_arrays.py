"""Compressed arrays with very wide rows are refused or read in small blocks, before memory is allocated."""

import h5py
import pytest

import jettag
from jettag.io.sources import find_sources
from jettag.io.table import MAX_BLOCK_BYTES


def write_empty_dataset(path, shape):
    with h5py.File(path, "w") as file:
        file.create_dataset("p4", shape, "f4", chunks=(1, 1 << 16, 4), compression="gzip")
    return path


def test_read_jets_row_above_limit_raises(tmp_path):
    with pytest.raises(jettag.JettagError, match=r"a\.h5.*one row takes 305 MiB"):
        jettag.read_jets(write_empty_dataset(tmp_path / "a.h5", (64, 20_000_000, 4)))


def test_iter_blocks_wide_rows_fit_block_limit(tmp_path):
    (source,) = find_sources(write_empty_dataset(tmp_path / "a.h5", (4096, 500_000, 4)))
    with source.open_tables() as tables:
        assert (
            MAX_BLOCK_BYTES / 2 < next(tables[""].iter_blocks(["p4"], 4096))["p4"].nbytes <= MAX_BLOCK_BYTES
        )
