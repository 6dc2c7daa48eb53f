"""Train one run for each combination of several config values."""

import hashlib
import itertools
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jettag.config.loading import ConfigSource, read_user_config
from jettag.config.overrides import OverrideItems, Overrides, parse_overrides, split_key_value
from jettag.errors import JettagError, RunStopped
from jettag.io.redaction import redact_urls
from jettag.runtime.distributed import DistributedContext
from jettag.runtime.files import read_json_object
from jettag.storage.model_file import list_shipped_weights
from jettag.training.callbacks import CallbackSource, load_callback_class
from jettag.training.launch import check_config, launch_run, start_job
from jettag.training.run_directory import RunDirectory
from jettag.training.state import ExistingRun
from jettag.training.task import LaunchContext

log = logging.getLogger(__name__)

MAX_RUNS = 1000  # the default size limit of a Slurm array

Grid = Mapping[str, Sequence[Any]]


def train_grid(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    grid: Grid,
    out: str | Path,
    share: tuple[int, int] = (0, 1),
    network: Any = None,
    loss: Callable | None = None,
    callback: CallbackSource = None,
) -> dict[str, dict[str, Any]]:
    """Train each combination of `grid`, such as {"model.width": [32, 64]}, in a subdirectory of `out`.

    Returns the metrics of each run by the name of its subdirectory. A failed run is reported after the others
    have finished. With `share=(k, n)`, only every n-th run is trained, starting at index k. The other
    parameters are those of `jettag.train`.
    """
    all_runs = expand_grid(overrides, grid)
    runs = dict(list(all_runs.items())[share[0] :: share[1]])
    callback_class = load_callback_class(callback)
    metrics = {}
    failures = []
    with start_job(read_user_config(config, overrides), Path(out)) as ranks:
        related_runs = ranks.run_on_main_process(lambda: read_related_runs(Path(out), all_runs))
        ranks.run_on_main_process(lambda: check_runs(config, runs, Path(out), network, loss, related_runs))
        for name, run_overrides in runs.items():
            if ranks.is_main_process:
                log.info("Run %s:", Path(out, name))
            context = LaunchContext(network, loss, callback_class, related_runs)
            try:
                metrics[name] = launch_run(read_user_config(config, run_overrides), Path(out, name), context)
            except JettagError as error:
                # After an error on one rank, the ranks may no longer be synchronised.
                if isinstance(error, RunStopped) or ranks.world_size > 1:
                    raise
                failures.append(str(error))
    if failures:
        raise JettagError("\n".join([f"{len(failures)} of {len(runs)} runs failed.", *failures]))
    return metrics


def read_related_runs(out: Path, run_names: Iterable[str]) -> list[ExistingRun]:
    """Return a saved run of the grid for each set of shipped weights that the runs `run_names` use.

    The grid's other runs get the same weights, even if a release has replaced them since.
    """
    shipped_names = list_shipped_weights()
    runs: dict[frozenset[str], ExistingRun] = {}
    for run_name in run_names:
        directory = RunDirectory(out / run_name, DistributedContext())
        record_text = json.dumps(read_json_object(directory.record_path))
        names = frozenset(name for name in shipped_names if json.dumps(name) in record_text)
        if names and names not in runs and (run := directory.read_existing_run()):
            runs[names] = run
    return list(runs.values())


def check_runs(
    config: ConfigSource,
    runs: Mapping[str, OverrideItems],
    out: Path,
    network: Any,
    loss: Callable | None,
    related_runs: Sequence[ExistingRun],
) -> None:
    """Call `check_config` for each of `runs`, the result of `expand_grid`."""
    for name, overrides in runs.items():
        check_config(config, overrides, out=out / name, network=network, loss=loss, related_runs=related_runs)


def parse_grid(axes: Sequence[str], seeds: int | None = None) -> Grid:
    """Parse `axes` of the form `key=a,b` or `key=[a,b]`, and add an axis with the first `seeds` seeds."""
    pairs = [split_key_value(axis, "key=a,b for --grid, such as model.width=32,64") for axis in axes]
    seed_axis = [("train.seed", list(range(seeds)))] if seeds else []
    items = parse_overrides([*(f"{key}=[{values}]" for key, values in pairs), *seed_axis])
    return {
        key: values[0] if len(values) == 1 and isinstance(values[0], list) else values
        for key, values in items
    }


def expand_grid(overrides: Overrides, grid: Grid) -> dict[str, OverrideItems]:
    """Return all overrides of each run, by the name of its directory, such as width-32_seed-0."""
    for key, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise JettagError(f"The grid needs a list of values for `{key}`, not {values!r}.")
        if len(set(map(str, values))) < len(values):
            raise JettagError(f"The grid repeats a value of `{key}`: {values}.")
    if (run_count := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise JettagError(f"The grid has {run_count:,} runs. Give at most {MAX_RUNS:,}.")
    shared_items = parse_overrides(overrides)
    combinations = (list(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    return {_format_run_name(items): parse_overrides([*shared_items, *items]) for items in combinations}


def _format_run_name(items: OverrideItems) -> str:
    """Return a directory name. If characters had to be removed, a hash keeps it unique."""
    name = "_".join(f"{key.rpartition('.')[2]}-{redact_urls(str(value))}" for key, value in items)
    safe_name = re.sub(r"[^\w.+-]+", "-", name, flags=re.ASCII)[:100]
    return name if safe_name == name else f"{safe_name}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
