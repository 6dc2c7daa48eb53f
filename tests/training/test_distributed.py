import json
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jettag
from jettag.io.sources import find_sources
from jettag.runtime.distributed import partition_by_cost
from tests.training.jobs import (
    TINY_OVERRIDES,
    assert_runs_identical,
    list_checkpoints,
    read_final_state,
    run_job,
    run_training_job,
)


@pytest.fixture(scope="module")
def single_rank_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("one")
    assert run_training_job(out) == [0]
    return out


def assert_runs_close(actual_run, expected_run):
    actual, expected = read_final_state(actual_run), read_final_state(expected_run)
    for name, value in expected.items():
        # Adam amplifies the rounding noise in the gradient of a bias that precedes a normalisation.
        if name.startswith("model/") and not name.endswith(("node_input.bias", "node_norm.running_mean")):
            assert (actual[name] - value).norm() < 1e-3 * value.norm(), name
    losses = [pd.read_csv(run / "history.csv").train_loss for run in (actual_run, expected_run)]
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_train_two_ranks_under_torchrun_matches_single_rank(single_rank_run, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = ["train", "demo", "--out", tmp_path, *TINY_OVERRIDES]
    command = [*torchrun, "--nproc-per-node=2", "-m", "jettag", *arguments]
    assert subprocess.check_output(command, text=True, timeout=300).count("AUC") == 1
    assert_runs_close(tmp_path, single_rank_run)


def test_train_rank_with_empty_batch_matches_single_rank(tmp_path):
    overrides = "train.batch_size=2", "train.epochs=1", "data.cuts=[jet_nparticles < 30, jet_pt < 570]"
    assert run_training_job(tmp_path / "one", *overrides) == [0]
    assert run_training_job(tmp_path / "three", *overrides, ranks=3) == [0, 0, 0]
    assert_runs_close(tmp_path / "three", tmp_path / "one")


def test_train_ranks_after_signal_or_kill_resume_identically(tmp_path):
    interrupted, uninterrupted = tmp_path / "interrupted", tmp_path / "uninterrupted"
    assert run_training_job(uninterrupted, ranks=2) == [0, 0]
    assert run_training_job(interrupted, ranks=2, fault="SIGUSR1", step=2) == [75, 75]
    assert list_checkpoints(interrupted)[-1].stem.endswith("0003")
    assert run_training_job(interrupted, ranks=2, fault="SIGKILL", step=5) == [1, -signal.SIGKILL]
    assert run_training_job(interrupted, ranks=2) == [0, 0]
    assert_runs_identical(interrupted, uninterrupted)


@pytest.mark.parametrize(("ranks", "jet_count"), [(2, 101), (3, 101), (3, 2)])
def test_predict_several_ranks_scores_each_jet_once_in_order(single_rank_run, tmp_path, ranks, jet_count):
    table = pq.read_table(find_sources("demo:test")[0].data)
    path = tmp_path / "jets.parquet"
    start = int(np.flatnonzero(np.diff(table["label"]))[0])  # so that two jets hold both classes
    pq.write_table(table.slice(start, jet_count), path)
    assert (
        run_job("predict", single_rank_run, path, "--out", tmp_path / "scores.csv", ranks=ranks)
        == [0] * ranks
    )
    expected = jettag.load(single_rank_run).logits(path)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "scores.csv").logit, expected, atol=1e-5)
    assert (
        run_job("eval", single_rank_run, path, "--json", tmp_path / "metrics.json", ranks=ranks)
        == [0] * ranks
    )
    assert json.loads((tmp_path / "metrics.json").read_text())["jets"] == len(expected) == jet_count


@given(st.lists(st.integers(0, 10_000), max_size=60), st.integers(1, 9))
def test_partition_by_cost_covers_all_items_with_balanced_costs(costs, partition_count):
    costs = np.array(costs, dtype=int)
    partitions = partition_by_cost(costs, partition_count)
    assert sorted(np.concatenate(partitions)) == list(range(len(costs)))
    assert np.ptp([costs[partition].sum() for partition in partitions]) <= costs.max(initial=0)
