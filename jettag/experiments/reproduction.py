"""Train models on a public benchmark, here or through Slurm. A repeated call starts only unfinished runs."""

import hashlib
import json
import logging
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from operator import getitem
from pathlib import Path
from typing import Any, cast

from jettag.config import DEFAULT_MODEL
from jettag.config.loading import read_config, read_user_config
from jettag.config.overrides import iter_dotted_items, merge_items, parse_overrides
from jettag.datasets import fetch
from jettag.errors import JettagError, RunStopped, format_option
from jettag.experiments.reproduction_table import ModelResult, ReproductionTable
from jettag.experiments.tagging_benchmarks import BENCHMARKS
from jettag.io.sources import find_sources, hash_signatures
from jettag.runtime.distributed import DistributedContext
from jettag.runtime.files import read_json_object, write_json
from jettag.runtime.slurm import SlurmJob, list_queued_jobs, submit_job
from jettag.runtime.user_code import LOSS_NAME, NetworkFile
from jettag.training.callbacks import load_callback_class
from jettag.training.launch import check_config, load_config, resolve_config, train
from jettag.training.run_directory import RunDirectory
from jettag.training.task import LaunchContext

log = logging.getLogger(__name__)

VERIFIED_FILE = "verified_files.json"  # in the output directory


@dataclass(frozen=True)
class Model:
    """A row of the table. Its overrides are `key=value` strings."""

    name: str
    config: str
    network: Path | None
    overrides: Sequence[str]  # the benchmark's and the user's
    default_overrides: Sequence[str]  # the benchmark's alone

    def get_overrides(self, seed: int) -> list[str]:
        return [*self.overrides, f"train.seed={seed}"]

    def resolve_settings(self, overrides: Sequence[str]) -> dict[str, Any]:
        """Return the config with `overrides` by dotted key, without `compute`."""
        config = load_config(self.config, overrides, network=self.network)
        return dict(iter_dotted_items(config.model_dump(mode="json", exclude={"compute"})))


class Reproduction:
    """The runs of the benchmark `name`, in `output_directory`/MODEL/seed-N.

    Each of `models` is a config, a Python file as for `--network`, or both as `CONFIG+FILE.py`. `overrides`
    apply to all of them. `data_directory` holds the benchmark's files; by default, they are downloaded.
    """

    def __init__(
        self,
        name: str,
        output_directory: Path,
        *,
        models: Sequence[str] = (),
        seed_count: int | None = None,
        overrides: Sequence[str] = (),
        data_directory: Path | None = None,
        callback: Path | None = None,
    ) -> None:
        if name not in BENCHMARKS:
            raise JettagError(f"Unknown benchmark `{name}`. Choose among {', '.join(BENCHMARKS)}.")
        self.name = name
        self.benchmark = BENCHMARKS[name]
        self.dataset = fetch.DATASETS[name]
        self.output_directory = output_directory.resolve()
        self.seeds = range(seed_count or self.benchmark.seed_count)
        self.downloads_data = data_directory is None
        self.data_directory = (data_directory or output_directory / "data").resolve()
        self.callback = callback
        load_callback_class(callback)
        user_tree = merge_items({}, parse_overrides(overrides))
        if _has_key(user_tree, "train.seed"):
            raise JettagError(f"Each run sets train.seed. Give {format_option('seeds', 'N')} instead.")
        # The files of each split that the user does not replace.
        self.files = {
            split: names
            for split, names in self.benchmark.files.items()
            if not _has_key(user_tree, f"data.{split}")
        }
        self.models = [self._build_model(source, overrides) for source in models or self.benchmark.models]
        if len({model.name for model in self.models}) < len(self.models):
            raise JettagError(f"Two of the models {', '.join(models)} have the same name. Rename one.")

    def train_locally(self, mirror: str | None = None, *, dry_run: bool = False) -> list[str]:
        """Train the unfinished runs in turn, and return the name of each that failed."""
        runs = self._list_unfinished_runs()
        if not dry_run:
            self._prepare_data(runs, mirror)
        failures = []
        for model, seed in runs:
            path = self._get_run_path(model, seed)
            if dry_run:
                log.info("%s", shlex.join(["jettag", *self._build_arguments(model, seed)]))
                continue
            log.info("Run %s:", path)
            try:
                overrides = model.get_overrides(seed)
                train(model.config, overrides, out=path, network=model.network, callback=self.callback)
            except RunStopped:
                raise
            except JettagError as error:
                log.error("%s failed: %s", path, error)
                failures.append(f"{model.name}/{path.name}")
        return failures

    def submit_jobs(self, job: SlurmJob, mirror: str | None = None, *, dry_run: bool = False) -> None:
        """Submit a copy of `job` for each unfinished run that is not already in the queue."""
        # The queue is read first, so that a job that ends in between is seen as finished.
        try:
            queued_names = set() if dry_run else list_queued_jobs()
        except JettagError as error:
            raise JettagError(f"{error}\nTo train without Slurm, give {format_option('local')}.") from None
        runs = self._list_unfinished_runs()
        if not dry_run:
            self._prepare_data([run for run in runs if self._get_job_name(*run) not in queued_names], mirror)
        for model, seed in runs:
            status = "is already in the queue."
            if (job_name := self._get_job_name(model, seed)) not in queued_names:
                named_job = replace(job, sbatch_options=[*job.sbatch_options, f"--job-name={job_name}"])
                status = submit_job(named_job, self._build_arguments(model, seed), dry_run=dry_run)
            log.info("%s/seed-%d: %s", model.name, seed, status)

    def build_table(self) -> ReproductionTable:
        """Return the results of the finished runs, with each reason why they differ from the benchmark."""
        metrics = [list(filter(None, self._read_metrics(model))) for model in self.models]
        is_published = self._verify_files() if any(metrics) else {}
        results = []
        notes = []
        for model, runs in zip(self.models, metrics, strict=True):
            deviations, file_notes = self._describe_files(runs, is_published)
            deviations += self._list_changes(model)
            results.append(ModelResult(model.name, model.config == model.name, runs, deviations))
            notes += file_notes
        return ReproductionTable(self.benchmark, results, len(self.seeds), list(dict.fromkeys(notes)))

    def _build_model(self, source: str, overrides: Sequence[str]) -> Model:
        config, network, name = source, None, Path(source).stem
        if source.endswith(".py"):
            config, network = DEFAULT_MODEL, Path(source).resolve()  # the config gives the training settings
            if "+" in source and not network.exists():
                config, file = source.split("+", 1)
                network, name = Path(file).resolve(), f"{Path(config).stem}+{Path(file).stem}"
        merged = [*self._build_overrides(config, overrides), *overrides]
        return Model(name, config, network, merged, self._build_overrides(config, ()))

    def _build_overrides(self, config: str, user_overrides: Sequence[str]) -> list[str]:
        """Return the benchmark's settings. The user's file may replace any of them but the data files."""
        user_tree = read_user_config(config, user_overrides).merge_into({})
        settings: dict[str, Any] = {
            key: reduce(getitem, key.split("."), read_config(self.name))
            for key in self.benchmark.shared_keys
            if not _has_key(user_tree, key)
        }
        for split, names in (self.files if user_overrides else self.benchmark.files).items():
            settings[f"data.{split}"] = self._list_local_paths(names)
        return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]

    def _list_local_paths(self, names: Sequence[str]) -> list[str]:
        """Return the path of each of the data set's files `names`, or of the directory of an archive."""
        local_names = dict.fromkeys(self.dataset.archives.get(name, name) for name in names)
        return [str(self.data_directory / name) for name in local_names]

    def _get_run_path(self, model: Model, seed: int) -> Path:
        return self.output_directory / model.name / f"seed-{seed}"

    def _get_job_name(self, model: Model, seed: int) -> str:
        digest = hashlib.sha256(bytes(self._get_run_path(model, seed))).hexdigest()
        return f"jettag-{model.name}-{seed}-{digest[:8]}"

    def _build_arguments(self, model: Model, seed: int) -> list[str]:
        options = {
            "out": self._get_run_path(model, seed),
            "network": model.network,
            "callback": self.callback,
        }
        flags = [f"--{name}={value}" for name, value in options.items() if value]
        return ["train", model.config, *model.get_overrides(seed), *flags]

    def _read_metrics(self, model: Model) -> list[dict[str, Any] | None]:
        """Return each seed's metrics.json, or None if it is unfinished. Reject a run of another model."""
        context = LaunchContext(model.network)
        metrics = []
        for seed in self.seeds:
            directory = _read_run_directory(self._get_run_path(model, seed))
            run = directory.existing_run
            user_config = read_user_config(model.config, model.get_overrides(seed))
            config = resolve_config(user_config, run, context)
            try:
                directory.check_same_config(config)
                for file in context.import_network_sources():
                    _check_same_code(directory, cast(NetworkFile, file))
            except JettagError as error:
                raise JettagError(
                    f"{error}\nFor a new row in this table, give the changed model's file another name. To "
                    f"replace the row, delete {directory.path.parent}."
                ) from None
            metrics.append(run.metrics if run else None)
        return metrics

    def _list_unfinished_runs(self) -> list[tuple[Model, int]]:
        """Return the model and seed of each, by seed, so that every model gets a first result early."""
        metrics = {model.name: self._read_metrics(model) for model in self.models}
        return [
            (model, seed) for seed in self.seeds for model in self.models if not metrics[model.name][seed]
        ]

    def _prepare_data(self, runs: Sequence[tuple[Model, int]], mirror: str | None) -> None:
        """Download the files that `runs` need, check each model's columns, and record their checksums."""
        names = [name for names in self.files.values() for name in names]
        if runs and names and self.downloads_data:
            fetch.fetch_dataset(self.name, self.data_directory, only=names, mirror=mirror)
        for model, seed in {model.name: (model, seed) for model, seed in runs}.values():
            path = self._get_run_path(model, seed)
            check_config(model.config, model.get_overrides(seed), out=path, network=model.network)
        if runs:
            self._verify_files()

    def _verify_files(self) -> dict[str, bool]:
        """Return whether the files of a split were the published ones, by their `hash_signatures`.

        The result covers the present files, and those of earlier calls, which VERIFIED_FILE records.
        """
        path = self.output_directory / VERIFIED_FILE
        is_published = read_json_object(path)
        for names in self.files.values():
            with suppress(JettagError):  # the files have been deleted, or `output_directory` is read-only
                signature = hash_signatures(find_sources(self._list_local_paths(names)))
                if signature not in is_published:
                    is_published[signature] = all(map(self._is_published, names))
                    write_json(path, is_published)
        return is_published

    def _is_published(self, name: str) -> bool:
        if subdirectory := self.dataset.archives.get(name):
            return fetch.is_unpacked(self.data_directory / name, subdirectory)
        return fetch.has_published_checksum(self.dataset, self.data_directory / name, name)

    def _describe_files(
        self, runs: Sequence[dict[str, Any]], is_published: dict[str, bool]
    ) -> tuple[list[str], list[str]]:
        """Return how the files that `runs` read deviate from the published ones, and notes on archives."""
        deviations = []
        notes = []
        for run, (split, names) in product(runs, self.benchmark.files.items()):
            verdict = is_published.get(run.get("file_signatures", {}).get(split))
            if split not in self.files:
                deviations.append(f"data.{split} is overridden")
            elif verdict is None:
                deviations.append(f"the files of data.{split} changed before they were verified")
            elif not verdict and self.dataset.archives:
                directory = self._list_local_paths(names)[0]
                notes.append(f"{directory} is checked only by its jet count: jettag did not unpack it.")
            elif not verdict:
                deviations.append(f"the files of data.{split} lack the published checksums")
        return deviations, notes

    def _list_changes(self, model: Model) -> list[str]:
        """Describe each setting that the user's overrides change, and any pretraining."""
        default, actual = map(model.resolve_settings, (model.default_overrides, model.overrides))
        ignored_keys = [f"data.{split}" for split in self.benchmark.files]
        changes = [
            f"{key} is {actual.get(key)} instead of {default.get(key)}"
            for key in default | actual
            if actual.get(key) != default.get(key) and key not in ignored_keys
        ]
        is_pretrained = any(
            key.startswith(("start_from", "streams", "distil")) and actual[key] for key in actual
        )
        return changes + ["it builds on a pretrained model"] * is_pretrained


def _read_run_directory(path: Path) -> RunDirectory:
    """Read the run at `path` without locking it, since its job may be running."""
    directory = RunDirectory(path, DistributedContext())
    directory.existing_run = directory.read_existing_run()
    return directory


def _check_same_code(directory: RunDirectory, file: NetworkFile) -> None:
    """Reject `file` if the run in `directory`, or one of its folds, was trained with other code."""
    sources = {"network": file.network_code, "loss": file.loss_code}
    digests = {name: code.short_digest for name, code in sources.items() if code}
    current = {"code": digests, "loss": LOSS_NAME if file.loss_code else None}
    for run_directory in (directory, *map(_read_run_directory, directory.path.glob("fold-[0-9]*/"))):
        if run := run_directory.existing_run:
            run_directory.check_same_data(run.fingerprint | current)


def _has_key(tree: dict[str, Any], key: str) -> bool:
    section_name, name = key.split(".")
    return isinstance(section := tree.get(section_name), dict) and name in section
