import signal

import pandas as pd
import pytest

from tests.training.jobs import assert_runs_identical, list_checkpoints, read_final_state, run_training_job

CHECKPOINT_EVERY_STEP = "compute.checkpoint_seconds=0"


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    assert run_training_job(out) == [0]
    return out


@pytest.fixture(scope="module")
def mid_epoch_step(uninterrupted):
    return int(pd.read_csv(uninterrupted / "history.csv").step[0]) + 2


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("SIGUSR1", 75),
        ("SIGTERM", 75),
        ("SIGINT", 75),
        ("SIGKILL", -signal.SIGKILL),
        ("killed while saving", -signal.SIGKILL),
        ("full disk", 1),
    ],
)
def test_train_resumed_after_fault_is_bit_identical(
    uninterrupted, mid_epoch_step, tmp_path, capfd, fault, status
):
    assert run_training_job(tmp_path, CHECKPOINT_EVERY_STEP, fault=fault, step=mid_epoch_step) == [status]
    assert list_checkpoints(tmp_path)[-1].stem == f"step-{mid_epoch_step + (status == 75):010d}"
    assert not (tmp_path / "metrics.json").exists()
    assert run_training_job(tmp_path) == [0]
    assert_runs_identical(tmp_path, uninterrupted)
    assert not list(tmp_path.rglob(".partial*"))
    histories = [
        pd.read_csv(out / "history.csv").drop(columns="seconds") for out in (tmp_path, uninterrupted)
    ]
    pd.testing.assert_frame_equal(*histories, check_exact=True)


def test_train_other_seed_gives_other_weights(uninterrupted, tmp_path):
    assert run_training_job(tmp_path, "train.seed=1") == [0]
    with pytest.raises(AssertionError):
        assert_runs_identical(tmp_path, uninterrupted)


def test_train_damaged_checkpoint_resumes_from_previous_one(uninterrupted, mid_epoch_step, tmp_path):
    assert run_training_job(tmp_path, fault="SIGTERM", step=mid_epoch_step) == [75]
    for path in (list_checkpoints(tmp_path)[-1], tmp_path / "model.safetensors"):
        path.write_bytes(path.read_bytes()[:-4] + b"rot!")
    assert run_training_job(tmp_path) == [0]
    assert_runs_identical(tmp_path, uninterrupted)


def test_train_muon_with_ema_resumes_identically(mid_epoch_step, tmp_path):
    config = "top-reln-plus"
    overrides = CHECKPOINT_EVERY_STEP, "model.width=32", "train.average=0.9"
    assert run_training_job(tmp_path / "uninterrupted", *overrides, config=config) == [0]
    assert run_training_job(
        tmp_path / "interrupted", *overrides, config=config, fault="SIGKILL", step=mid_epoch_step
    ) == [-9]
    assert run_training_job(tmp_path / "interrupted", *overrides, config=config) == [0]
    assert any(name.endswith("/momentum") for name in read_final_state(tmp_path / "interrupted"))
    assert_runs_identical(tmp_path / "interrupted", tmp_path / "uninterrupted")
