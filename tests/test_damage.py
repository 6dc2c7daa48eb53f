"""Seeded truncations and corruptions, read under a cap on memory and time. More: JETTAG_DAMAGE_CASES=1000."""

import os
import resource
import signal
from pathlib import Path

import awkward as ak
import numpy as np
import psutil
import pytest

import jettag
from jettag.evaluation import read_scores
from jettag.io.formats.memory import from_awkward
from jettag.io.writers import open_writer
from tests.reading.samples import build_weaver_columns, load_sample_jets, write_layout
from tests.training.jobs import CONTEXT

CASE_COUNT = int(os.environ.get("JETTAG_DAMAGE_CASES", 30))
EXTRA_MEMORY_BYTES = 2 << 30
TIMEOUT_SECONDS = 30
MODEL = Path(__file__).parent / "stored/v1/top-reln/model.safetensors"
LAYOUTS = [
    "table.h5",
    "fixed.h5",
    "top.csv",
    "pelican.h5",
    "atlas.h5",
    "energyflow.npz",
    "weaver.parquet",
    "jetclass.root",
    "jetclass_rntuple.root",
    "pfnano.root",
]


def read_jet_arrays(path):
    jets = jettag.read_jets(path)
    return jets.p4, jets.offsets


def read_score_arrays(path):
    scores = read_scores(path)
    return scores.labels, scores.logits


def read_weights(path):
    return [weight.numpy() for weight in jettag.load(path, device="cpu").network.state_dict().values()]


def corrupt_bytes(content, seed):
    """Truncate or corrupt `content`. Half of the cases are near its ends, where formats keep metadata."""
    rng = np.random.default_rng(seed)
    content = bytearray(content)
    offset = int(rng.integers(len(content)) if seed % 2 else rng.integers(-3000, 3000) % len(content))
    if seed % 3 == 0:
        return content[:offset]
    if seed % 3 == 1:
        content[offset] ^= 1 << int(rng.integers(8))
    else:
        content[offset : offset + 16] = rng.bytes(len(content[offset : offset + 16]))
    return content


def _read_every_case(read, path, exact):
    content = path.read_bytes()
    expected = read(path)
    limit = psutil.Process().memory_info().vms + EXTRA_MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    rejected_count = 0
    for seed in range(CASE_COUNT):
        path.write_bytes(corrupt_bytes(content, seed))
        signal.alarm(TIMEOUT_SECONDS)
        try:
            actual = read(path)
        except jettag.JettagError as error:
            assert path.name in str(error) and len(str(error)) < 2000, (seed, error)
            rejected_count += 1
        else:
            if exact or (seed % 3 == 0 and path.suffix != ".csv"):
                np.testing.assert_equal(actual, expected, f"seed {seed}")
    assert rejected_count


def assert_damage_detected(read, path, exact):
    """Without `exact`, the format has no checksum, so a changed byte may pass as another number."""
    process = CONTEXT.Process(target=_read_every_case, args=(read, path, exact))
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("name", LAYOUTS)
def test_read_jets_damaged_third_party_file_is_rejected_or_read(tmp_path, name):
    write_layout(tmp_path, name, load_sample_jets())
    assert_damage_detected(read_jet_arrays, tmp_path / name, exact=name.endswith(".npz"))


@pytest.mark.parametrize("suffix", ["parquet", "root"])
def test_read_jets_damaged_jettag_file_is_rejected_or_unchanged(tmp_path, suffix):
    with open_writer(tmp_path / f"jets.{suffix}") as write:
        write(
            {
                name: from_awkward(ak.Array(column))
                for name, column in build_weaver_columns(load_sample_jets()).items()
            }
        )
    assert_damage_detected(read_jet_arrays, tmp_path / f"jets.{suffix}", exact=True)


@pytest.mark.parametrize("suffix", ["parquet", "root", "h5", "csv"])
def test_read_scores_damaged_file_is_rejected_or_unchanged(tmp_path, suffix):
    jettag.predict("top-reln-plus", "demo:val", out=tmp_path / f"scores.{suffix}")
    assert_damage_detected(read_score_arrays, tmp_path / f"scores.{suffix}", exact=suffix != "csv")


def test_load_damaged_model_is_rejected_or_unchanged(tmp_path):
    (tmp_path / MODEL.name).write_bytes(MODEL.read_bytes())
    assert_damage_detected(read_weights, tmp_path / MODEL.name, exact=True)
