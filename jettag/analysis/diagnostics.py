"""The report of `jettag doctor`: this machine's hardware and software, and a trial of each backend."""

import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from jettag import __version__
from jettag.autotune.search import AutotuneResult, describe_backend, search_backends
from jettag.config.loading import read_config
from jettag.config.overrides import parse_overrides
from jettag.config.schema import ComputeConfig
from jettag.errors import JettagError
from jettag.inference.backend_selection import SCORING_OPTIONS, ScoringTrial
from jettag.runtime.devices import (
    GPU_ADVICE,
    get_device_name,
    get_driver_version,
    get_software_versions,
    get_usable_gpu,
)
from jettag.runtime.distributed import DistributedContext
from jettag.runtime.files import get_cache_directory, lock_file
from jettag.runtime.job import get_cpu_count, has_allocated_gpu
from jettag.tagging.config import TaggingConfig
from jettag.tagging.task import TaggingTask
from jettag.training.compute_selection import get_training_options
from jettag.training.launch import load_config
from jettag.training.task import LaunchContext
from jettag.training.trials import TrainingTrial

CPU_BATCH_SIZE = 16  # the reference implementation is slow on a CPU
# Mount options of Lustre and NFS under which a lock holds on one node only.
LOCAL_LOCK_OPTIONS = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}


def run_diagnostics(source: str, overrides: Sequence[str] = (), network: Any = None) -> Iterator[str]:
    """Yield the report's lines for the config `source`, and then raise a JettagError if a check failed."""
    failures = []
    device = torch.device("cpu")
    try:
        device = get_usable_gpu()
        gpu = torch.cuda.get_device_properties(device)
        gpu_type = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 30} GB"
        gpu_status = f"{torch.cuda.device_count()} × {gpu_type}"
    except JettagError as error:
        gpu_status = str(error)
        if get_driver_version() or has_allocated_gpu():
            failures.append(f"{error} {GPU_ADVICE}")
    system = {
        "jettag": __version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "CPUs": f"{get_cpu_count()} granted, {torch.backends.cpu.get_cpu_capability()}",
        "GPU": gpu_status,
        **get_software_versions(),
        **{name: metadata.version(name) for name in ("numba", "numpy", "torch-geometric", "uproot")},
        "Slurm": _describe_slurm(),
        "file locking": _describe_file_locking(Path.cwd()),
        "cache": get_cache_directory(),
    }
    yield from (f"{name:16} {value or 'none'}" for name, value in system.items())
    for title, result in _run_trials(source, overrides, LaunchContext(network), device):
        yield f"\n{title}:"
        for trial in result.trials:
            yield f"{'*' if trial.backend == result.backend and not trial.failure else ' '} {trial}"
        if result.trials[0].failure:
            failures.append(f"{title} fails even as `{describe_backend(result.backend)}`.")
    yield "\n* is the selected backend. Errors are relative to the first, the reference implementation."
    if failures:
        raise JettagError("\n".join(failures))


def _run_trials(
    source: str, overrides: Sequence[str], context: LaunchContext, device: torch.device
) -> Iterator[tuple[str, AutotuneResult]]:
    is_cuda = device.type == "cuda"
    items = parse_overrides(overrides)
    if "train" not in read_config(source, items).get("data", {}):
        items.append(("data.train", "demo:train"))
    if not is_cuda and "batch_size" not in read_config({}, items).get("train", {}):
        items.append(("train.batch_size", CPU_BATCH_SIZE))
    config = load_config(source, items, network=context.network)
    if not isinstance(config, TaggingConfig):
        raise JettagError(f"{source}: is not a tagger's config. Give one such as top-reln.")
    task = TaggingTask.from_config(config, DistributedContext(device), None, context)
    scoring_options = set(SCORING_OPTIONS).intersection(task.compute_options)
    training_options = get_training_options(task) if is_cuda else scoring_options
    title = f"{source} on {get_device_name(device)}, {config.train.batch_size} jets a batch"
    training = TrainingTrial.from_task(task, config)
    yield f"Training {title}", search_backends(training, config.compute, training_options, exhaustive=True)
    scoring = ScoringTrial(task.model.eval(), training.batches, device)
    yield f"Scoring {title}", search_backends(scoring, ComputeConfig(), scoring_options, exhaustive=True)


def _describe_slurm() -> str | None:
    if not shutil.which("sbatch"):
        return None
    version = "installed, but sbatch does not respond"
    with suppress(subprocess.SubprocessError):
        version = subprocess.check_output(
            ["sbatch", "--version"], stderr=subprocess.DEVNULL, text=True, timeout=5
        )
    return version.strip() + (", within a job" if "SLURM_JOB_ID" in os.environ else "")


def _describe_file_locking(directory: Path) -> str:
    try:
        with (
            tempfile.NamedTemporaryFile(dir=directory, prefix=".lock-") as file,
            lock_file(Path(file.name)) as is_locked,
        ):
            if not is_locked:
                return "unsupported in this directory, so two jobs could write to one run directory"
    except OSError as error:
        return f"cannot be tested in this directory: {error.strerror}"
    with suppress(OSError, ValueError):
        mounts = [line.split()[1:4] for line in Path("/proc/mounts").read_text().splitlines()]
        _, file_system, options = max(mount for mount in mounts if directory.is_relative_to(mount[0]))
        if LOCAL_LOCK_OPTIONS.intersection(options.split(",")):
            return f"within one node only, on this directory's {file_system}"
    return "works in this directory"
