"""A run directory: its lock, run.json, checkpoints, best model, history and metrics."""

import csv
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from math import isclose
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from jettag.config.overrides import iter_dotted_items
from jettag.config.schema import RunConfig, validate_config
from jettag.errors import JettagError
from jettag.runtime.distributed import DistributedContext
from jettag.runtime.files import (
    RUN_FILES,
    lock_file,
    read_json_object,
    remove_partial_files,
    write_atomically,
    write_bytes,
    write_json,
)
from jettag.storage.migrations import (
    FORMAT_VERSION,
    UnsupportedVersionError,
    detect_run_version,
    infer_folds_record,
)
from jettag.storage.model_file import read_tensors, write_model, write_tensors
from jettag.training.state import BestCheckpoint, Checkpoint, ExistingRun, TrainerState

log = logging.getLogger(__name__)

FINGERPRINT_TOLERANCE = 1e-5  # relative, for floats
CODE_PREFIX = "code-"  # + a digest: a directory with a copy of the user's code
# The sections of a fingerprint whose keys depend on the release. Only keys that both sides have are compared.
OPTIONAL_SECTIONS = ("columns.", "code.")


class RunDirectory:
    """A context manager that locks the directory at `path`, and reads the run in it as `existing_run`.

    Every rank enters it, but only the main process accesses the files, so other nodes need not mount them.
    """

    def __init__(self, path: Path, ranks: DistributedContext) -> None:
        self.path = path
        self.ranks = ranks
        self.record_path, self.device_path, self.model_path, self.metrics_path, self.history_path = (
            path / name for name in RUN_FILES
        )
        self.existing_run: ExistingRun | None = None
        self._checkpoint: Checkpoint | None = None  # the newest intact checkpoint, until the run resumes
        self._checkpoint_path: Path | None = None  # of the newest intact checkpoint
        self._checkpoint_errors: list[JettagError] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.existing_run = self.ranks.run_on_main_process(lambda: self._lock_and_read(stack))
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit_stack.close()

    def read_existing_run(self) -> ExistingRun | None:
        """Read the run and its newest intact checkpoint. Return None if no run has saved any results."""
        record = self._read_record()
        if record is None:
            return None
        for path in reversed(self._list_checkpoints()):
            try:
                self._checkpoint = _read_checkpoint(path)
            except UnsupportedVersionError:
                raise
            except JettagError as error:
                self._checkpoint_errors.append(error)
            else:
                self._checkpoint_path = path
                return ExistingRun(record, self._checkpoint.fingerprint, self._read_final_metrics())
        fingerprint = {}
        with suppress(JettagError):
            fingerprint = read_tensors(self.model_path, "model")[1].get("data", {})
        fold_runs = filter(None, (fold.read_existing_run() for fold in self._list_folds()))
        if not fingerprint and (fold_run := next(fold_runs, None)):
            fingerprint = fold_run.fingerprint
        return ExistingRun(record, fingerprint, self._read_final_metrics())

    def check_same_config(self, config: RunConfig) -> None:
        """Reject `config` if it differs from that of the existing run in any key outside `compute`."""
        if not self.existing_run:
            return
        saved_config = validate_config(type(config), self.existing_run.config, self.record_path)
        saved, current = (
            item.model_dump(mode="json", exclude={"compute"}) for item in (saved_config, config)
        )
        if changes := describe_changes(saved, current, tolerance=0):
            raise JettagError(
                f"{self.path}: holds a run with different config:\n{changes}\nResume it with "
                f"`jettag train {self.record_path} --out {self.path}`, or choose another output directory."
            )

    def check_same_data(self, fingerprint: Mapping[str, Any]) -> None:
        """Reject `fingerprint` if the existing run was trained on other data, or with other code."""
        saved = self.existing_run and self.existing_run.fingerprint
        if saved and (changes := describe_changes(saved, fingerprint, FINGERPRINT_TOLERANCE)):
            subject = "data"
            if "  code." in changes:
                subject = f"code, of which {self.path / CODE_PREFIX}* has a copy"
            raise JettagError(
                f"{self.path}: holds a run with different {subject}:\n{changes}\n"
                "Undo the change to resume it, or choose another output directory."
            )

    def write_record(self, config: RunConfig) -> None:
        """Write run.json. That of a resumed run keeps its original format, and only `compute` is updated."""
        record = {"format_version": FORMAT_VERSION} | config.model_dump(mode="json")
        if self.existing_run:
            record = self.existing_run.record | {"compute": record["compute"]}
        write_json(self.record_path, record)

    @contextmanager
    def record_folds(self, config: RunConfig) -> Iterator[None]:
        """Write run.json for a run whose folds the block trains. It is removed if none saves any results."""
        self.ranks.run_on_main_process(lambda: self.write_record(config))
        try:
            yield
        except JettagError:
            if self.ranks.is_main_process and not self._read_record():
                self.record_path.unlink()
            raise

    def write_code(self, files_by_digest: Mapping[str, Mapping[str, bytes]]) -> None:
        """Write each group of source files, which are keyed by relative path, to its own directory."""
        for digest, files in files_by_digest.items():
            for name, content in files.items():
                write_bytes(self.path / f"{CODE_PREFIX}{digest}" / name, content)

    def read_device_record(self) -> dict[str, Any]:
        """Return the content of device.json, or {} if it is missing or damaged."""
        return read_json_object(self.device_path)

    def write_history(self, rows: list[dict[str, float]]) -> None:
        """Write history.csv."""
        with write_atomically(self.history_path) as path, path.open("w", newline="") as stream:
            writer = csv.DictWriter(stream, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)

    def write_best_model(self, best: BestCheckpoint, config: RunConfig, header: dict[str, Any]) -> None:
        """Write the model file, with `config` and the summary of `best` added to `header`."""
        header = header | {"config": config.model_dump(mode="json"), "training": best.to_json()}
        write_model(self.model_path, best.weights, header)

    def read_best_model(self) -> BestCheckpoint:
        """Read the model file, which may be newer than the last intact checkpoint."""
        weights, header = read_tensors(self.model_path, "model")
        return BestCheckpoint(**header["training"], weights=weights)

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Write `checkpoint`, and delete all others except the previous intact one."""
        path = self.path / "checkpoints" / f"step-{checkpoint.state.step:010d}.safetensors"
        _write_checkpoint(path, checkpoint)
        if path != self._checkpoint_path:
            for stale_path in set(self._list_checkpoints()) - {path, self._checkpoint_path}:
                stale_path.unlink()
            self._checkpoint_path = path

    def pop_checkpoint(self) -> Checkpoint | None:
        """Return and release the checkpoint that was read on entry, or None if the run has none."""
        for error in self._checkpoint_errors:
            log.warning("%s Trying the checkpoint before it.", error)
        if self._checkpoint_errors and not self._checkpoint:
            raise JettagError(
                f"{self.path / 'checkpoints'}: every checkpoint is damaged. "
                "Delete them to train from the start."
            )
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    def _list_checkpoints(self) -> list[Path]:
        return sorted(self.path.glob("checkpoints/step-*.safetensors"))

    def _list_folds(self) -> list[RunDirectory]:
        return [RunDirectory(path, self.ranks) for path in sorted(self.path.glob("fold-[0-9]*/"))]

    def _read_record(self) -> dict[str, Any] | None:
        """Return run.json if the run has saved results. Reject a directory with another program's files."""
        paths = [*(self.path / name for name in RUN_FILES), *self._list_checkpoints()]
        paths = list(filter(os.path.lexists, paths))
        record = read_json_object(self.record_path)
        if paths and not {"task", "train", "compute"} <= record.keys():
            raise JettagError(
                f"{self.path}: holds {paths[0].name}, which training would overwrite, and is not a jettag "
                "run directory. Choose another output directory."
            )
        if set(paths) <= {self.record_path, self.device_path}:
            fold_records = filter(None, (fold._read_record() for fold in self._list_folds()))
            if not (fold_record := next(fold_records, None)):
                return None
            record = record or infer_folds_record(fold_record)
        detect_run_version(record, self.record_path)  # rejects a later format
        return record

    def _read_final_metrics(self) -> dict[str, Any] | None:
        """Return metrics.json if the trainer wrote it. The output of `jettag eval` does not finish a run."""
        metrics = read_json_object(self.metrics_path)
        return metrics if "training" in metrics else None

    def _lock_and_read(self, stack: ExitStack) -> ExistingRun | None:
        # Neither another program's directory nor a finished run, which may be read-only, gets a lock file.
        if not (self._read_record() and self._read_final_metrics()):
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                if not stack.enter_context(lock_file(self.path / ".lock")):
                    log.warning("%s: its file system has no locks. Start only one job in it.", self.path)
            except BlockingIOError:
                raise JettagError(
                    f"{self.path}: another job is training here. Choose another output directory."
                ) from None
            except OSError as error:
                raise JettagError(f"{self.path}: cannot be a run directory: {error.strerror}.") from None
            stack.callback(self._remove_if_unused)
            remove_partial_files(self.path, RUN_FILES)
            remove_partial_files(self.path / "checkpoints", None)
        return self.read_existing_run()

    def _remove_if_unused(self) -> None:
        with suppress(OSError):
            if [path.name for path in self.path.iterdir()] == [".lock"]:
                (self.path / ".lock").unlink()
                self.path.rmdir()


def describe_changes(saved: Mapping[str, Any], current: Mapping[str, Any], tolerance: float) -> str:
    """Return a line for each dotted key whose value differs. Floats have a relative `tolerance`."""
    saved_items = dict(iter_dotted_items(saved))
    current_items = dict(iter_dotted_items(json.loads(json.dumps(current, default=str))))
    lines = []
    for key in saved_items | current_items:
        old, new = saved_items.get(key), current_items.get(key)
        if key.startswith(OPTIONAL_SECTIONS) and None in (old, new):
            continue
        is_close = isinstance(old, float) and isinstance(new, float) and isclose(old, new, rel_tol=tolerance)
        if old != new and not is_close:
            lines.append(f"  {key}: {old} -> {new}")
    return "\n".join(lines)


def _write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    best = checkpoint.best
    groups = {
        "model": checkpoint.weights,
        "optimiser": checkpoint.optimiser_state,
        "average": checkpoint.ema_weights,
        "best": best.weights if best else {},
    }
    tensors = {f"{prefix}/{name}": value for prefix, group in groups.items() for name, value in group.items()}
    header = {
        "progress": asdict(checkpoint.state),
        "best": best and best.to_json(),
        "fingerprint": checkpoint.fingerprint,
    }
    write_tensors(path, "checkpoint", tensors, header)


def _read_checkpoint(path: Path) -> Checkpoint:
    tensors, header = read_tensors(path, "checkpoint")

    def select_group(prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}

    return Checkpoint(
        state=TrainerState(**header["progress"]),
        weights=select_group("model/"),
        optimiser_state=select_group("optimiser/"),
        ema_weights=select_group("average/"),
        best=header["best"] and BestCheckpoint(**header["best"], weights=select_group("best/")),
        fingerprint=header["fingerprint"],
    )
