"""The training loop of every task."""

import json
import logging
import math
import threading
import time
from contextlib import suppress
from typing import Any

import torch

from jettag.config.schema import RunConfig
from jettag.errors import JettagError, RunStopped
from jettag.runtime.files import write_json
from jettag.runtime.signals import defer_signals
from jettag.training.callbacks import CallbackRunner
from jettag.training.compute_selection import ComputeSelection
from jettag.training.ema import WeightEma
from jettag.training.monitor import Monitor
from jettag.training.run_directory import RunDirectory, describe_changes
from jettag.training.schedules import compute_learning_rate
from jettag.training.state import BestCheckpoint, Checkpoint, TrainerState
from jettag.training.task import LaunchContext, Step, Task
from jettag.training.train_step import TrainStep

log = logging.getLogger(__name__)

GPU_LOSS_CHECK_INTERVAL = 50  # in steps, since reading the loss synchronises with the GPU


def run_training(
    task_class: type[Task], config: RunConfig, directory: RunDirectory, context: LaunchContext
) -> dict[str, Any]:
    """Train or resume one run in the open `directory`, and return the content of its metrics.json."""
    ranks, existing_run = directory.ranks, directory.existing_run
    directory.check_same_config(config)
    torch.manual_seed(config.train.seed)
    task = task_class.from_config(config, ranks, existing_run, context)
    task.ranks = ranks
    if existing_run:
        directory.check_same_data(task.compute_fingerprint())
    if existing_run and existing_run.metrics:
        if _is_report_current(task, existing_run.metrics, directory):
            return existing_run.metrics
        best = ranks.run_on_main_process(directory.read_best_model)
        return _write_report(task, config, best, existing_run.metrics["training"], directory)
    trainer = Trainer(task, config, directory)
    ranks.run_on_main_process(lambda: trainer.callback.start(context.callback, directory.path, config))
    try:
        with defer_signals() as stop_requested, trainer.compute_selection.handle_backend_failure():
            trainer.fit(stop_requested)
        assert trainer.best
        summary = trainer.summarise_training(trainer.best)
        metrics = _write_report(task, config, trainer.best, summary, directory)
    except BaseException as error:
        trainer.callback.call_hook("on_stop", error)
        raise
    trainer.callback.report_metrics("on_finish", metrics)
    return metrics


def _is_report_current(task: Task, metrics: dict[str, Any], directory: RunDirectory) -> bool:
    """Return and log whether the `metrics` of a finished run were computed on the current test data."""
    fingerprint = task.ranks.run_on_main_process(lambda: _to_json(task.compute_report_fingerprint()))
    is_current = not describe_changes(metrics["training"].get("reported_on", fingerprint), fingerprint, 0)
    if task.ranks.is_main_process:
        advice = "To train again, choose another output directory."
        detail = advice if is_current else "Its test data has changed: testing again."
        log.info("%s has already finished. %s", directory.path, detail)
    return is_current


def _write_report(
    task: Task, config: RunConfig, best: BestCheckpoint, summary: dict[str, Any], directory: RunDirectory
) -> dict[str, Any]:
    """Evaluate the `best` weights, write the model file and metrics.json, and return the metrics."""
    task.model.to(task.ranks.device).eval().load_state_dict(best.weights)
    with torch.no_grad():
        metrics = task.build_report()
    metrics = metrics | {"training": summary | {"reported_on": task.compute_report_fingerprint()}}
    # `build_report` may have added to the header, for example a calibration.
    task.ranks.run_on_main_process(lambda: directory.write_best_model(best, config, task.build_header()))
    task.ranks.run_on_main_process(lambda: write_json(directory.metrics_path, metrics))
    return _to_json(metrics)


def _to_json(content: dict[str, Any]) -> dict[str, Any]:
    """Return `content` as it would be read back from a JSON file."""
    return json.loads(json.dumps(content))


class Trainer:
    """Runs the steps of `task`, validates after each epoch, and writes checkpoints to `directory`."""

    def __init__(self, task: Task, config: RunConfig, directory: RunDirectory) -> None:
        if task.sample_count < config.train.batch_size:
            raise JettagError(
                f"The training data has {task.sample_count} samples, fewer than one batch. "
                f"Lower train.batch_size from {config.train.batch_size}."
            )
        self.task = task
        self.config = config
        self.directory = directory
        self.ranks = directory.ranks
        self.steps_per_epoch = task.sample_count // config.train.batch_size
        self.compute_selection = ComputeSelection(task, config, directory)
        self.model = task.model.to(self.ranks.device)
        step_config = config.model_copy(update={"compute": self.compute_selection.compute})
        self.train_step = TrainStep(task, step_config, self.ranks)
        self.ema = WeightEma(self.model, config.train.average)
        tensorboard_directory = directory.path / "tensorboard" if config.compute.tensorboard else None
        self.monitor = Monitor(self.ranks.is_main_process, tensorboard_directory)
        self.callback = CallbackRunner()
        self.state = TrainerState()
        self.best: BestCheckpoint | None = None

    @property
    def progress(self) -> float:
        """The completed fraction of the run."""
        if self.config.train.max_seconds:
            return self.state.seconds / self.config.train.max_seconds
        return self.state.step / (self.config.train.epochs * self.steps_per_epoch)

    @property
    def epoch(self) -> int:
        """The epoch of the last step, counted from 1."""
        return math.ceil(self.state.step / self.steps_per_epoch)

    def fit(self, stop_requested: threading.Event) -> None:
        """Resume and train to the end. If `stop_requested` is set, save a checkpoint and raise RunStopped."""
        check_interval = GPU_LOSS_CHECK_INTERVAL if self.train_step.is_cuda else 1
        save_time = time.monotonic()
        with self.monitor:
            self._load_checkpoint()
            self.ranks.run_on_main_process(self._write_initial_files)
            self.model.train()
            state = self.state
            while self.progress < 1:
                start_time = time.monotonic()
                is_warm_up = self._run_step()
                end_time = time.monotonic()
                step_seconds = 0 if is_warm_up else end_time - start_time
                # Signals and clocks differ between ranks, which must all take the same branches.
                should_stop, unsaved_seconds, state.seconds = self.ranks.all_reduce_max(
                    stop_requested.is_set(), end_time - save_time, state.seconds + step_seconds
                )
                self.ema.update(state.step)
                self._update_stage()
                is_epoch_end = state.step % self.steps_per_epoch == 0 or self.progress >= 1
                is_overdue = unsaved_seconds >= self.config.compute.checkpoint_seconds
                should_save = is_epoch_end or should_stop or is_overdue
                if should_save or state.step % check_interval == 0:
                    self._check_loss()
                    if is_epoch_end:
                        self._validate_model()
                    (state.seconds,) = self.ranks.all_reduce_max(state.seconds + time.monotonic() - end_time)
                if should_save:
                    self.ranks.run_on_main_process(self._save_checkpoint)
                    save_time = time.monotonic()
                if should_stop and self.progress < 1:
                    raise RunStopped(
                        f"{self.directory.path}: stopped and saved at step {state.step}. "
                        "Run it again to resume."
                    )
            if state.steps_since_validation:  # `max_seconds` was reached during a loss check
                self._check_loss()
                self._validate_model()
                self.ranks.run_on_main_process(self._save_checkpoint)
        # Destroying a graph frees its stream's cuBLAS workspace, and torch reuses streams. If the garbage
        # collector did that during a later run, the graphs of that run could write to freed memory.
        self.train_step.reset_cuda_graphs()

    def summarise_training(self, best: BestCheckpoint) -> dict[str, Any]:
        """Return the `training` section of metrics.json."""
        return {
            "steps": self.state.step,
            "epochs": self.state.step / self.steps_per_epoch,
            "seconds": self.state.seconds,
            "parameters": sum(parameter.numel() for parameter in self.model.parameters()),
            "best": best.to_json(),
            "device": self.compute_selection.record["device"],
        }

    def _run_step(self) -> bool:
        """Run the next step, and return whether it was a warm-up step, which is not timed."""
        config = self.config.train
        step = Step(config.seed, self.state.step, self.task.sample_count, config.batch_size, self.progress)
        seed = hash((step.seed, step.index, self.ranks.rank))
        torch.default_generator.manual_seed(seed)
        if self.train_step.is_cuda:
            torch.cuda.manual_seed(seed)
        is_warm_up = self.train_step.run(step, compute_learning_rate(config, step.progress))
        self.state.step += 1
        return is_warm_up

    def _update_stage(self) -> None:
        if (stage := self.task.after_step(self.progress)) != self.state.stage:
            self.state.stage = stage
            self.ema.reset()
            self.train_step.reset_cuda_graphs()

    def _check_loss(self) -> None:
        self.state.loss_sum = self.train_step.loss_sum.item()
        self._check_finite(math.isfinite(self.state.loss_sum), "the loss")
        mean_loss = self.state.loss_sum / self.state.steps_since_validation
        self.monitor.log_step(self.progress, self.epoch, self.state.step, mean_loss)

    def _check_finite(self, is_finite: bool, quantity: str) -> None:
        if not is_finite:
            raise JettagError(
                f"{self.directory.path}: {quantity} turned non-finite by step {self.state.step}. Any earlier "
                "checkpoint and best model are kept. Try a lower train.learning_rate in a new directory."
            )

    def _validate_model(self) -> None:
        state = self.state
        metric_name = self.config.train.select
        self.model.eval()
        with torch.no_grad(), self.ema.swap_weights():
            metrics = self.ranks.all_gather(self.task.validate())[0]
            weights = {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}
        self.model.train()
        if metric_name not in metrics:
            raise JettagError(f"train.select is `{metric_name}`, but this task reports {', '.join(metrics)}.")
        metric_value = float(metrics[metric_name])
        self._check_finite(math.isfinite(metric_value), f"the validation {metric_name}")
        row = {
            "epoch": self.epoch,
            "step": state.step,
            "seconds": round(state.seconds, 3),
            "learning_rate": self.train_step.learning_rate.item(),
            "train_loss": state.loss_sum / state.steps_since_validation,
            **{f"val_{name}": float(value) for name, value in metrics.items()},
        }
        state.history.append(row)
        state.loss_sum = self.train_step.loss_sum.zero_().item()
        candidate = BestCheckpoint(metric_name, metric_value, self.epoch, state.step, weights, state.stage)
        self._update_best(candidate)
        self.monitor.log_validation(row, self.best is candidate)
        self.callback.report_metrics("on_validation", row)

    def _update_best(self, candidate: BestCheckpoint) -> None:
        if candidate.is_better_than(self.best, self.task.maximised_suffixes):
            self.best = candidate

    def _save_checkpoint(self) -> None:
        weights = self.model.state_dict()
        self._check_finite(all(value.isfinite().all() for value in weights.values()), "a weight")
        self._write_results(include_model=self.best is not None and self.best.step == self.state.step)
        optimiser_state = self.train_step.state_dict()
        fingerprint = self.task.compute_fingerprint()
        checkpoint = Checkpoint(
            self.state, weights, optimiser_state, self.ema.weights, self.best, fingerprint
        )
        self.directory.write_checkpoint(checkpoint)

    def _load_checkpoint(self) -> None:
        if not (checkpoint := self.ranks.run_on_main_process(self.directory.pop_checkpoint)):
            return
        self.model.load_state_dict(checkpoint.weights)
        self.ema.reset(checkpoint.ema_weights)
        self.train_step.load_state_dict(checkpoint.optimiser_state)
        self.train_step.loss_sum.fill_(checkpoint.state.loss_sum)
        self.state = checkpoint.state
        self.best = checkpoint.best
        with suppress(JettagError):  # a missing or damaged model file is rewritten from the checkpoint
            self._update_best(self.ranks.run_on_main_process(self.directory.read_best_model))
        self.monitor.bar.print_line(f"Resuming {self.directory.path} after step {self.state.step}.")

    def _write_initial_files(self) -> None:
        self.directory.write_record(self.config)
        self.directory.write_code(self.task.get_source_files())
        self.compute_selection.announce()
        self._write_results(include_model=True)

    def _write_results(self, include_model: bool) -> None:
        if self.best and include_model:
            self.directory.write_best_model(self.best, self.config, self.task.build_header())
        if self.state.history:
            self.directory.write_history(self.state.history)
