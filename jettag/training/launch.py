"""Resolve a config, select its task, and start or resume its run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from jettag.config.loading import ConfigSource, UserConfig, read_shipped_config, read_user_config
from jettag.config.overrides import ConfigTree, Overrides
from jettag.config.schema import ComputeConfig, RunConfig, validate_config
from jettag.errors import JettagError
from jettag.runtime.distributed import DistributedContext, init_distributed
from jettag.runtime.signals import raise_on_signal
from jettag.storage.migrations import FORMAT_VERSION, list_configs_of_version, migrate_config, parse_version
from jettag.training.callbacks import CallbackSource, load_callback_class
from jettag.training.run_directory import RunDirectory
from jettag.training.state import ExistingRun
from jettag.training.task import LaunchContext, Task
from jettag.training.trainer import run_training

TASKS = {
    "tagging": "jettag.tagging.task:TaggingTask",
    "regression": "jettag.experiments.algebra.regression:RegressionTask",
    "platonic": "jettag.experiments.algebra.platonic:PlatonicTask",
    "drone": "jettag.experiments.drone.task:DroneTask",
    "digits": "jettag.experiments.images.digits:DigitsTask",
    "photos": "jettag.experiments.images.photos:PhotosTask",
}


def train(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: str | Path,
    network: Any = None,
    loss: Callable | None = None,
    callback: CallbackSource = None,
) -> dict[str, Any]:
    """Train or resume a run in the directory `out`, and return the content of its metrics.json.

    `config` is a YAML path, a shipped name or a dict. `overrides` are `key=value` strings or a dict with
    dotted keys. For a tagger, `data.train`, `data.val` and `data.test` may be jets in memory, `network` is a
    custom network class or the file that defines it, and `loss` is a custom loss function. `callback` is a
    class with the hooks of an experiment tracker, or a file that defines one as `Callback`.
    """
    user_config = read_user_config(config, overrides)
    return launch_run(user_config, Path(out), LaunchContext(network, loss, load_callback_class(callback)))


def launch_run(user_config: UserConfig, output_directory: Path, context: LaunchContext) -> dict[str, Any]:
    """Train or resume the run in `output_directory`, and return the content of its metrics.json."""
    with (
        start_job(user_config, output_directory) as ranks,
        RunDirectory(output_directory, ranks) as run_directory,
    ):
        context = context.with_existing_run(run_directory.existing_run)
        run_config = resolve_config(user_config, run_directory.existing_run, context)
        run_directory.check_same_config(run_config)
        task_class = get_task_class(run_config.task)
        train_single = partial(run_training, task_class, context=context)
        return task_class.train_runs(run_config, run_directory, train_single, context)


@contextmanager
def start_job(user_config: UserConfig, output_directory: Path) -> Iterator[DistributedContext]:
    """Connect the ranks on `compute.device`, and convert a scheduler's signals to RunStopped.

    The shipped base is not read here: it depends on the existing run, and never sets the device.
    """
    compute_tree = user_config.merge_into({}).get("compute", {})
    compute = validate_config(ComputeConfig, compute_tree, user_config.name, "compute")
    with raise_on_signal(output_directory), init_distributed(compute.device) as ranks:
        yield ranks


def check_config(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: Path | None = None,
    network: Any = None,
    loss: Callable | None = None,
    related_runs: Sequence[ExistingRun] = (),
) -> None:
    """Reject the arguments of `train` for an invalid key, a missing file or column, without loading data."""
    existing_run = RunDirectory(out, DistributedContext()).read_existing_run() if out else None
    context = LaunchContext(network, loss, related_runs=related_runs).with_existing_run(existing_run)
    run_config = resolve_config(read_user_config(config, overrides), existing_run, context)
    get_task_class(run_config.task).check_config(run_config, context)


def load_config(source: ConfigSource, overrides: Overrides = (), *, network: Any = None) -> RunConfig:
    """Read and validate the config of a new run. The parameters are those of `train`."""
    return resolve_config(read_user_config(source, overrides), None, LaunchContext(network))


def resolve_config(
    user_config: UserConfig, existing_run: ExistingRun | None, context: LaunchContext
) -> RunConfig:
    """Merge `user_config` into its shipped base, then migrate, complete and validate it.

    The command that resumes `existing_run` is interpreted in the format in which that run was started.
    """
    version = existing_run.format_version if existing_run else FORMAT_VERSION
    defaults = read_shipped_config(user_config.base, list_configs_of_version(version))
    _remove_inapplicable_defaults(defaults, user_config.merge_into({}), existing_run, context)
    tree = user_config.merge_into(defaults)
    tree = migrate_config(tree, parse_version(tree.get("format_version", version), user_config.name))
    if str(tree.get("task")) not in TASKS:
        raise JettagError(
            f"{user_config.name}: set `task` to one of {', '.join(TASKS)}, or build on a config with "
            "`base: top-reln`."
        )
    task_class = get_task_class(tree["task"])
    # A null empties a section of named entries, such as `targets`, so that it is not taken from `start_from`.
    sections = [key for key, field in task_class.schema.model_fields.items() if field.default == {}]
    tree |= {key: {} for key in user_config.null_keys if key in sections}
    tree = task_class.complete_config(tree, existing_run, context)
    return validate_config(task_class.schema, tree, user_config.name)


def get_task_class(name: str) -> type[Task]:
    """Import the class of the task `name`."""
    return resolve_name(TASKS[name])


def _remove_inapplicable_defaults(
    defaults: ConfigTree, user_tree: ConfigTree, existing_run: ExistingRun | None, context: LaunchContext
) -> None:
    """Delete the keys of the shipped config `defaults` that this run must not inherit."""
    if context.network is not None and context.has_custom_network():
        defaults.pop("model", None)
    if user_tree.get("targets"):  # a pure regression has no accuracy to select by
        defaults.get("train", {}).pop("select", None)

    record = {}
    if existing_run and existing_run.record["task"] == defaults.get("task"):
        record = existing_run.record
        saved_config = validate_config(get_task_class(record["task"]).schema, existing_run.config, "run.json")
        _remove_added_keys(defaults, saved_config.model_dump(mode="json"), record)

    # The shipped validation and test sets do not match the user's training set. Only a run that was started
    # with them keeps them.
    default_data = defaults.get("data", {})
    user_data = user_tree.get("data")
    sets_train = isinstance(user_data, dict) and "train" in user_data
    if sets_samples := isinstance(user_data, dict) and user_data.get("samples"):
        default_data.pop("train", None)
    if sets_samples or (
        sets_train and not _is_same_source(user_tree["data"]["train"], default_data.get("train"))
    ):
        for split in ("val", "test"):
            if not _is_same_source(record.get("data", {}).get(split), default_data.get(split)):
                default_data.pop(split, None)


def _remove_added_keys(defaults: ConfigTree, complete: ConfigTree, record: ConfigTree) -> None:
    """Delete the keys of `defaults` that the schema has gained: those in `complete` but not in `record`."""
    for key in complete.keys() & defaults.keys():
        if key not in record:
            del defaults[key]
        elif all(isinstance(tree[key], dict) for tree in (defaults, complete, record)):
            _remove_added_keys(defaults[key], complete[key], record[key])


def _is_same_source(files: Any, name: Any) -> bool:
    return isinstance(files, str | list) and files in (name, [name])
