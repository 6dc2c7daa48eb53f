import errno
import json
import logging
import os
import signal
from unittest import mock

import pandas as pd
import pytest
import torch
from torch import nn

import jettag
from jettag.config.schema import RunConfig, TrainConfig
from jettag.errors import JettagError, RunStopped
from jettag.runtime.files import lock_file
from jettag.storage.migrations import FORMAT_VERSION
from jettag.storage.model_file import read_model, read_tensors
from jettag.training.schedules import compute_learning_rate
from jettag.training.task import Step, Task
from tests.training.jobs import assert_runs_identical, list_checkpoints, read_final_state


class ConstantTask(Task):
    """Fits a constant. Validation prefers 0.25, which training passes on its way to 1."""

    schema = RunConfig
    sample_count = 40
    stop_at = None  # the step at which a signal arrives
    diverge_at = None  # the step with a NaN target

    def __init__(self, config, ranks):
        self.ranks = ranks
        self.model = nn.ParameterDict({"w": nn.Parameter(torch.zeros(()))})

    def build_batch(self, step):
        if step.index == self.stop_at:
            os.kill(os.getpid(), signal.SIGUSR1)
        return {"y": torch.tensor(torch.nan if step.index == self.diverge_at else 1.0)}

    def compute_loss(self, batch):
        return (self.model["w"] - batch["y"]) ** 2

    def validate(self):
        distance = abs(self.model["w"].item() - 0.25)
        return {"loss": distance, "accuracy": 1 - distance}

    def build_report(self):
        return {"w": self.model["w"].item()}


def train_constant(out, train=(), compute=(), **attributes):
    train_config = {
        "epochs": 5,
        "batch_size": 10,
        "learning_rate": 0.03,
        "schedule": "constant",
        **dict(train),
    }
    # The task name only has to be registered, since its class is patched.
    config = {"task": "regression", "train": train_config, "compute": {"device": "cpu", **dict(compute)}}
    task_class = type("ConstantTask", (ConstantTask,), attributes)
    with mock.patch("jettag.training.launch.get_task_class", return_value=task_class):
        return jettag.train(config, out=out)


def snapshot_files(directory):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns)
        for path in directory.rglob("*.*")
        if path.name != ".lock"
    }


def test_trainer_several_stages_selects_best_in_last_stage(tmp_path):
    best = train_constant(tmp_path, after_step=lambda task, progress: int(progress > 0.7))["training"]["best"]
    assert (best["epoch"], best["stage"]) == (4, 1)


@pytest.mark.parametrize("select", ["loss", "accuracy"])
def test_trainer_selected_metric_determines_best_model(tmp_path, caplog, select):
    with caplog.at_level(logging.INFO, "jettag"):
        metrics = train_constant(tmp_path, {"select": select})
    assert metrics == json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["training"]["best"]["epoch"] == 2 and metrics["w"] == pytest.approx(0.24, abs=0.01)
    assert read_model(tmp_path)[0]["w"] == metrics["w"]
    assert list(pd.read_csv(tmp_path / "history.csv").step) == [4, 8, 12, 16, 20]
    assert len(list_checkpoints(tmp_path)) == 2
    assert sum(line.startswith("epoch") for line in caplog.messages) == 5


def test_trainer_maximised_suffixes_reverse_selection(tmp_path):
    assert train_constant(tmp_path, maximised_suffixes=("loss",))["training"]["best"]["epoch"] == 5


def test_trainer_with_ema_validates_and_saves_average(tmp_path):
    trajectory = []
    train_constant(
        tmp_path / "plain", after_step=lambda task, progress: trajectory.append(task.model["w"].item()) or 0
    )
    expected = [0.0]
    for step, w in enumerate(trajectory, 1):
        expected.append(w + min(0.6, step / (step + 9)) * (expected[-1] - w))
    metrics = train_constant(tmp_path / "averaged", {"average": 0.6})
    losses = pd.read_csv(tmp_path / "averaged" / "history.csv").val_loss
    assert list(losses) == pytest.approx([abs(w - 0.25) for w in expected[4::4]], abs=1e-6)
    assert metrics["w"] == read_model(tmp_path / "averaged")[0]["w"] == pytest.approx(expected[8])
    assert read_final_state(tmp_path / "averaged")["model/w"] == trajectory[-1]

    with pytest.raises(RunStopped):
        train_constant(tmp_path / "interrupted", {"average": 0.6}, stop_at=5)
    train_constant(tmp_path / "interrupted", {"average": 0.6})
    assert_runs_identical(tmp_path / "interrupted", tmp_path / "averaged")


def test_train_finished_run_changes_no_file(tmp_path):
    metrics = train_constant(tmp_path)
    before = snapshot_files(tmp_path)
    assert train_constant(tmp_path, compute={"checkpoint_seconds": 1}) == metrics
    assert snapshot_files(tmp_path) == before


def test_train_record_has_format_version_and_resumes_run(tmp_path):
    with pytest.raises(RunStopped):
        train_constant(tmp_path, stop_at=5)
    assert json.loads((tmp_path / "run.json").read_text())["format_version"] == FORMAT_VERSION
    with mock.patch("jettag.training.launch.get_task_class", return_value=ConstantTask):
        assert jettag.train(tmp_path / "run.json", out=tmp_path)["training"]["steps"] == 20


def test_train_changed_config_or_data_is_rejected_with_differences(tmp_path):
    with pytest.raises(RunStopped):
        train_constant(tmp_path, stop_at=5)
    before = snapshot_files(tmp_path)
    with pytest.raises(JettagError, match=r"train\.epochs: 5 -> 6"):
        train_constant(tmp_path, {"epochs": 6})
    with pytest.raises(JettagError, match=r"different data:\n  samples: 40 -> 50"):
        train_constant(tmp_path, sample_count=50)
    assert snapshot_files(tmp_path) == before


def test_train_damaged_checkpoint_keeps_best_model(tmp_path):
    with pytest.raises(RunStopped):
        train_constant(tmp_path, stop_at=7)
    list_checkpoints(tmp_path)[-1].write_bytes(b"")
    with pytest.raises(RunStopped, match="step 5"):
        train_constant(tmp_path, stop_at=4)
    assert read_model(tmp_path)[1]["training"]["epoch"] == 2
    for path in list_checkpoints(tmp_path):
        path.write_bytes(b"")
    with pytest.raises(JettagError, match="every checkpoint is damaged"):
        train_constant(tmp_path)


def test_train_divergence_keeps_last_finite_checkpoint(tmp_path):
    with pytest.raises(JettagError, match="loss turned non-finite by step 7"):
        train_constant(tmp_path, compute={"checkpoint_seconds": 0}, diverge_at=6)
    tensors, header = read_tensors(list_checkpoints(tmp_path)[-1], "checkpoint")
    assert header["progress"]["step"] == 6 and all(value.isfinite() for value in tensors.values())


def test_run_directory_locked_by_another_job_is_rejected(tmp_path):
    with lock_file(tmp_path / ".lock"), pytest.raises(JettagError, match="another job"):
        train_constant(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "run.json", "metrics.json", "history.csv"])
def test_run_directory_with_foreign_file_is_rejected(tmp_path, name):
    (tmp_path / name).write_text('{"user_data": 1}')
    with pytest.raises(JettagError, match=f"holds {name}, which training would overwrite"):
        train_constant(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"user_data": 1}']


def test_train_finished_run_detects_changed_data(tmp_path):
    train_constant(tmp_path)
    with pytest.raises(JettagError, match="different data"):
        train_constant(tmp_path, sample_count=50)
    changed_test_data = {"compute_report_fingerprint": lambda task: {"test": (1, 2)}}
    assert train_constant(tmp_path, **changed_test_data, build_report=lambda task: {"w": 7})["w"] == 7
    assert train_constant(tmp_path, **changed_test_data)["w"] == 7


def test_train_foreign_metrics_file_does_not_finish_run(tmp_path):
    with pytest.raises(RunStopped):
        train_constant(tmp_path, stop_at=5)
    (tmp_path / "metrics.json").write_text('{"auc": 0.9}')
    assert train_constant(tmp_path)["training"]["steps"] == 20


def test_train_sgd_with_steps_schedule_resumes_identically(tmp_path):
    train_config = {"optimiser": "sgd", "schedule": "steps", "decay_at": [0.3, 0.7], "decay": 0.5}
    train_constant(tmp_path / "uninterrupted", train_config)
    with pytest.raises(RunStopped):
        train_constant(tmp_path / "interrupted", train_config, stop_at=5)
    train_constant(tmp_path / "interrupted", train_config)
    assert_runs_identical(tmp_path / "interrupted", tmp_path / "uninterrupted")
    rates = pd.read_csv(tmp_path / "interrupted" / "history.csv").learning_rate
    assert list(rates) == pytest.approx([0.03, 0.015, 0.015, 0.0075, 0.0075])


def test_train_failure_before_first_step_leaves_no_directory(tmp_path):
    with pytest.raises(JettagError, match="fewer than one batch"):
        train_constant(tmp_path / "run", sample_count=3)
    assert not list(tmp_path.iterdir())


def test_train_max_seconds_overrides_epochs(tmp_path, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr("jettag.training.trainer.time", type("Time", (), {"monotonic": lambda: next(clock)}))
    training = train_constant(tmp_path, {"max_seconds": 100, "epochs": 1, "schedule": "cosine"})["training"]
    assert training["epochs"] > 5 and 100 <= training["seconds"] <= 102
    assert pd.read_csv(tmp_path / "history.csv").learning_rate.iloc[-1] < 0.001


def test_train_tensorboard_scalars_match_history(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_constant(tmp_path, compute={"tensorboard": True})
    curve = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("val_loss")
    assert [point.value for point in curve] == pytest.approx(
        list(pd.read_csv(tmp_path / "history.csv").val_loss)
    )


def test_compute_learning_rate_lorentznet_matches_paper():
    rates = [compute_learning_rate(TrainConfig(schedule="lorentznet"), epoch / 35) for epoch in range(35)]
    assert rates[:4] == pytest.approx([2e-4, 4e-4, 6e-4, 8e-4])
    assert [rates[epoch] for epoch in (4, 6, 8, 12, 16, 24)] == pytest.approx([1e-3, 5e-4] * 3)
    assert rates[32:] == pytest.approx([4.80e-6, 2.40e-6, 1.20e-6], rel=2e-3)


def test_step_sample_indices_are_unique_and_reshuffled_each_epoch():
    first, second = (
        [i for k in steps for i in Step(0, k, 23, 5).get_sample_indices()]
        for steps in (range(4), range(4, 8))
    )
    assert len(set(first)) == len(set(second)) == 20 and first != second


@pytest.mark.parametrize("method", ["__init__", "build_report"])
def test_train_signal_outside_loop_stops_immediately(tmp_path, method):
    with pytest.raises(RunStopped):
        train_constant(tmp_path, **{method: lambda *_: signal.raise_signal(signal.SIGTERM)})
    assert train_constant(tmp_path)["training"]["steps"] == 20


def test_train_rank_without_peers_reports_rendezvous_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "0", "WORLD_SIZE": "2"})
    with pytest.raises(JettagError, match=r"Rank 0 of 2 .*MASTER_ADDR"):
        train_constant(tmp_path)


def test_train_file_system_without_locks_warns_and_continues(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "not implemented")))
    with pytest.raises(RunStopped):
        train_constant(tmp_path, stop_at=5)
    assert train_constant(tmp_path)["training"]["steps"] == 20 and "has no locks" in caplog.text
