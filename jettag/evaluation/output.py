"""The JSON file and the report of an evaluation, and the evaluation of score files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jettag.evaluation.metrics import Metrics
from jettag.evaluation.options import MetricOptions
from jettag.evaluation.page import PlotLabels, check_page
from jettag.evaluation.score_origins import read_common_metadata
from jettag.evaluation.scorefile import read_scores
from jettag.evaluation.scores import Scores
from jettag.io.sources import find_sources
from jettag.runtime.files import OutputMarker, check_output, write_json

OptionalPath = str | Path | None

# A copy of a run's metrics.json has the key `training`, and is not replaced.
_METRICS_MARKER = OutputMarker(json_keys=("jets", "unusable"), excluded_keys=("training",))


def evaluate_scores(
    files: Any,
    options: MetricOptions | None = None,
    *,
    json: OptionalPath = None,
    report: OptionalPath = None,
    labels: PlotLabels = None,
) -> Metrics:
    """Compute the metrics of the score files `files` that `options` select.

    They are also written to the file `json` and the directory `report`, whose plots show `labels`.
    """
    sources = find_sources(files)
    check_evaluation_outputs(json, report, [source.path for source in sources if source.path])
    options = options or MetricOptions()
    scores, metrics = options.compute_metrics(read_scores(sources, keep=options.keep))
    if trained_on := read_common_metadata(sources).get("trained_on"):
        metrics = replace(metrics, notes={**metrics.notes, "trained_on": trained_on})
    write_evaluation_outputs(scores, metrics, json, report, labels, options)
    return metrics


def check_evaluation_outputs(json: OptionalPath, report: OptionalPath, inputs: Sequence[Path]) -> None:
    """Raise JettagError if `json` or `report` would replace anything but an earlier evaluation's output."""
    check_result_paths(json, _METRICS_MARKER, Path(report, "report.html") if report else None, inputs)


def check_result_paths(
    json: OptionalPath, marker: OutputMarker, page: Path | None, inputs: Sequence[Path]
) -> None:
    """Let `json` replace only a file with `marker` and `page` only an earlier page, but none of `inputs`."""
    if json:
        check_output(json, inputs=inputs, overwrite=None, marker=marker)
    if page:
        check_page(page, inputs)


def write_evaluation_outputs(
    scores: Scores,
    metrics: Metrics,
    json: OptionalPath,
    report: OptionalPath,
    plot_labels: PlotLabels,
    options: MetricOptions,
    run_directory: Path | None = None,
) -> None:
    """Write the file `json` and the directory `report`, each if it is given. See `write_report`."""
    if report:  # before the JSON file, because it can still refuse to replace a figure
        from jettag.evaluation.report import write_report

        write_report(scores, report, run_directory, metrics, plot_labels, options)
    if json:
        write_json(json, metrics.to_dict())
