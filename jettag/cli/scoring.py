"""The commands that score jets."""

from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import jettag
from jettag.cli import options
from jettag.runtime.job import is_main_process


def predict(
    model: options.Model,
    files: options.Files,
    *,
    out: Annotated[
        str,
        Option(help="A .root, .parquet, .h5 or .csv file, or a DIRECTORY/ for one output for each input."),
    ],
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN,...", help="Per-jet or per-event columns to copy.")
    ] = None,
    embedding: Annotated[bool, Option("--embedding", help="Also write each jet's embedding.")] = False,
    format: Annotated[
        str | None, Option(help="The format of the files in a directory: parquet (default), root, h5 or csv.")
    ] = None,
    shard: Annotated[
        str | None,
        Option(metavar="I/N", help="Score every Nth file, from index I. Automatic in a Slurm array."),
    ] = None,
    overwrite: options.Overwrite = False,
    scoring: options.ScoringOptions,
    chunk_size: options.ChunkSize = None,
    pairs: options.Pairs = "auto",
) -> None:
    """Write a score for each jet, in input order."""
    summary = jettag.predict(
        model,
        files,
        out=out,
        keep=options.split_list_option(keep),
        embedding=embedding,
        overwrite=overwrite,
        format=format,
        shard=shard,
        chunk_size=chunk_size,
        pairs=pairs,
        **scoring.to_kwargs(),
    )
    if is_main_process():
        print(f"{out}: {summary}")


def eval(
    model: Annotated[str | None, Argument(help=f"{options.MODEL_HELP} {options.COLUMN_MODEL_HELP}")] = None,
    files: Annotated[list[str] | None, Argument(help=options.FILES_HELP)] = None,
    *,
    scores: Annotated[
        str | None,
        Option(help="Instead of a model: a file with `label` and `score`, or a directory of them."),
    ] = None,
    samples: Annotated[
        str | None, Option(metavar="SAMPLES.yaml", help="Instead of FILES: a samples file of processes.")
    ] = None,
    discriminant: options.DiscriminantOptions,
    against: options.Against = None,
    json: options.Json = None,
    report: options.Report = None,
    plots: options.PlotOptions,
    scoring: options.ScoringOptions,
    chunk_size: options.ChunkSize = None,
    pairs: options.Pairs = "auto",
) -> None:
    """Print the loss, accuracy, AUC and background rejection."""
    outputs: dict[str, Any] = {"json": json, "report": report, "labels": plots.to_labels(scoring.cut)}
    selection: dict[str, Any] = discriminant.to_kwargs() | {"against": against or ()}
    if scores:
        if model or samples or scoring.has_read_options or scoring.network:
            raise BadParameter(
                "it takes no MODEL, no FILES and no option for reading jets.", param_hint="--scores"
            )
        from jettag.evaluation.options import MetricOptions
        from jettag.evaluation.output import evaluate_scores

        metrics = evaluate_scores(scores, MetricOptions.parse(**selection), **outputs)
    elif model and (files or samples):
        metrics = jettag.evaluate(
            model,
            files or None,
            samples=samples,
            chunk_size=chunk_size,
            pairs=pairs,
            **selection,
            **outputs,
            **scoring.to_kwargs(),
        )
    else:
        raise BadParameter("give a MODEL and FILES, or --scores FILE.")
    if is_main_process():
        print(metrics)
