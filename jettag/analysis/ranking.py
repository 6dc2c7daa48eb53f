"""The ranking of finished runs, such as those of a grid, by their stored validation metrics."""

import glob
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jettag.config.overrides import iter_dotted_items
from jettag.errors import JettagError, format_option
from jettag.evaluation.formatting import format_metric
from jettag.evaluation.metrics import SCALAR_TITLES, is_maximized
from jettag.evaluation.page import write_page
from jettag.evaluation.table import Table, TabularResult
from jettag.reading.column_mapping import TRUTH_KEYS
from jettag.runtime.files import RUN_RECORD_FILE
from jettag.storage.migrations import migrate_config

# The keys under `data` that determine the validation jets if `data.val` is not set.
SPLIT_KEYS = ("train", "val_fraction", "split_seed", "train_cuts", "event")


class _RunRecord(NamedTuple):
    path: Path
    config: dict[str, Any]  # by dotted key
    metrics: dict[str, float]  # on the validation jets, by the keys that `train.select` accepts
    validation_set: dict[str, Any]  # equal for runs that were validated on the same jets
    definitions: dict[str, Any]  # what else determines a metric, by its key
    truth_digest: str | None  # of the validation labels and weights, if the run recorded it
    trained_on: int  # validation jets that an ancestor of the model was trained on


class RankingRow(NamedTuple):
    """A group of runs that differ only in `train.seed`."""

    settings: Mapping[str, Any]  # the config values that differ between the rows, by dotted key
    runs: Sequence[Path]
    metrics: Mapping[str, np.ndarray]  # each with a value for each run


@dataclass(frozen=True, repr=False, eq=False)
class Ranking(TabularResult):
    """The result of `jettag.compare` for runs without `data`."""

    rows: Sequence[RankingRow]  # best first
    metric: str  # the key by which `rows` are sorted
    jet_count: int
    unfinished: Sequence[Path]
    biased: Sequence[Path] = ()  # runs with an ancestor that was trained on some of the validation jets

    def build_tables(self) -> list[Table]:
        rows = []
        for row in self.rows:
            settings = ["" if value is None else str(value) for value in row.settings.values()]
            metrics = [format_metric(key, values, self.jet_count) for key, values in row.metrics.items()]
            rows.append([row.runs[0].name, *settings, str(len(row.runs)), *metrics])
        return [Table(["run", *self.rows[0].settings, "seeds", *self.rows[0].metrics], rows)]

    def build_footnotes(self) -> list[str]:
        lines = [f"Ranked by {self.metric} on the same {self.jet_count:,} validation jets."]
        lines.append(f"The best is {self.rows[0].runs[0]}.")
        if self.unfinished:
            lines.append(f"Excluded, because they have not finished: {', '.join(map(str, self.unfinished))}.")
        if self.biased:
            names = ", ".join(map(str, self.biased))
            lines.append(
                f"Biased, because a teacher or start model was trained on some of the jets: {names}."
            )
        option = format_option("data", "FILE")
        return [*lines, f"Give {option} to test for significance, and reserve the test jets for the end."]


def find_runs(pattern: str | Path) -> list[Path]:
    """Return the run directories at, or directly inside, the directory or glob `pattern`.

    The result is empty if any match of `pattern` has no run.
    """
    runs = []
    for path in map(Path, [pattern] if Path(pattern).exists() else sorted(glob.glob(str(pattern)))):  # noqa: PTH207
        records = list(path.glob(RUN_RECORD_FILE)) or sorted(path.glob(f"*/{RUN_RECORD_FILE}"))
        if not records:
            return []
        runs += [record.parent for record in records]
    return runs


def rank_runs(runs: Sequence[Path]) -> Ranking:
    """Rank the directories `runs` by their common `train.select`, or else by their first common metric."""
    finished = [run for run in dict.fromkeys(runs) if (run / "metrics.json").is_file()]
    if not finished:
        raise JettagError(f"{runs[0]}: none of the runs has finished. Repeat their command to resume them.")
    records = list(map(_read_record, finished))
    first = records[0]
    for record in records:
        if record.validation_set != first.validation_set:
            cause = f"was validated on other jets or classes than {first.path}"
            raise JettagError(f"{record.path}: {cause}. Give {format_option('data', 'FILE')}.")
    truths = [record.truth_digest for record in records]
    if None in truths:
        truths = [repr([run.config.get(f"data.columns.{key}") for key in TRUTH_KEYS]) for run in records]
    if len(set(truths)) > 1:
        raise JettagError(
            f"{first.path}: the runs' validation jets have different labels or weights. "
            f"Give {format_option('data', 'FILE')}."
        )
    metric_keys = [key for key in first.metrics if all(_has_same_metric(run, first, key) for run in records)]
    if not metric_keys:
        raise JettagError(
            f"{first.path}: the runs have no metric in common, since their targets differ. Rank only runs "
            "with the same targets."
        )
    selected = {record.config.get("train.select") for record in records}
    metric = next((key for key in metric_keys if selected == {key}), metric_keys[0])

    all_keys = dict.fromkeys(key for record in records for key in record.config)
    keys = [key for key in all_keys if key != "train.seed" and not key.startswith("compute.")]
    varied = [key for key in keys if any(run.config.get(key) != first.config.get(key) for run in records)]
    groups: dict[str, list[_RunRecord]] = {}
    for record in records:
        groups.setdefault(repr([record.config.get(key) for key in varied]), []).append(record)
    rows = []
    for seeds in groups.values():
        settings = {key: seeds[0].config.get(key) for key in varied}
        metrics = {key: np.array([seed.metrics[key] for seed in seeds]) for key in metric_keys}
        rows.append(RankingRow(settings, [seed.path for seed in seeds], metrics))
    rows.sort(key=lambda row: row.metrics[metric].mean(), reverse=is_maximized(metric))
    unfinished = [run for run in runs if run not in finished]
    biased = [record.path for record in records if record.trained_on]
    return Ranking(rows, metric, first.validation_set["jets"], unfinished, biased)


def write_ranking(ranking: Ranking, directory: str | Path) -> None:
    """Write `ranking.html` and the table in Markdown, LaTeX and CSV to `directory`."""
    (table,) = ranking.build_tables()
    texts = {"md": table.to_markdown(), "tex": table.to_latex(), "csv": table.to_csv()}
    files = {f"ranking.{suffix}": text for suffix, text in texts.items()}
    write_page(Path(directory, "ranking.html"), "Ranking of runs", ranking._repr_html_(), [], None, files)


def _has_same_metric(run: _RunRecord, other: _RunRecord, key: str) -> bool:
    return key in run.metrics and run.definitions.get(key) == other.definitions.get(key)


def _read_record(run: Path) -> _RunRecord:
    from jettag.datasets.config import IN_MEMORY_PLACEHOLDER
    from jettag.storage.model_file import compute_checksum, read_model

    try:
        config = migrate_config(json.loads((run / RUN_RECORD_FILE).read_bytes()))
        results = json.loads((run / "metrics.json").read_bytes())
        validation = results["validation"]
        metrics = {key: validation[key] for key in SCALAR_TITLES}
        data = config["data"]
        definitions = {}
        for name, target in validation.get("targets", {}).items():
            metrics[f"{name}_resolution"] = target["resolution"]
            definitions[f"{name}_resolution"] = config.get("targets", {}).get(name, {}).get("value")
        if (best := results.get("training", {}).get("best")) and best["metric"] not in metrics:
            metrics[best["metric"]] = best["value"]  # a constituent target's accuracy, with training weights
            target = config.get("constituent_targets", {}).get(best["metric"].removesuffix("_accuracy"), {})
            definitions[best["metric"]] = target.get("value"), data.get("flatten"), data.get("class_shares")
        split_keys = ("val", "val_cuts") if data.get("val") else SPLIT_KEYS
        validation_set = {key: data.get(key) or None for key in ("cuts", *split_keys)}
        validation_set |= {"jets": validation["jets"], "classes": results["classes"]}
        truth_digest = results.get("validation_sha256")
        if IN_MEMORY_PLACEHOLDER in repr(data):  # such jets have no path, so compare their contents
            splits = read_model(run)[1]["data"]
            digests = {name: compute_checksum({}, json.dumps(split)) for name, split in splits.items()}
            validation_set["sha256"] = digests.get("val", digests["train"])
            data["sha256"] = digests["train"][:8]
    except OSError, ValueError, KeyError, TypeError:
        advice = f"Give {format_option('data', 'FILE')}."
        raise JettagError(f"{run}: is not a tagging run with validation metrics. {advice}") from None
    metrics = {key: value for key, value in metrics.items() if value is not None}
    items = dict(iter_dotted_items(config))
    trained_on = validation.get("trained_on", 0)
    return _RunRecord(run, items, metrics, validation_set, definitions, truth_digest, trained_on)
