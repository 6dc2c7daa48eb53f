"""`jettag.predict`: write a model's outputs to a score file, or to a directory of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from jettag.errors import JettagError, format_option
from jettag.inference.job import JobKwargs, list_input_paths, start_job
from jettag.inference.predict_directory import PredictionSummary, predict_to_directory
from jettag.inference.score_writer import ScoreFileWriter
from jettag.inference.tagger import Tagger, to_list
from jettag.io.sources import find_sources
from jettag.io.writers import WRITERS
from jettag.reading.cutflow import Cutflow
from jettag.runtime.files import check_output, is_directory_output


def predict(
    model: str | Path | Tagger,
    files: Any,
    *,
    out: str | Path,
    keep: Sequence[str] = (),
    embedding: bool = False,
    overwrite: bool = False,
    format: str | None = None,
    shard: str | None = None,
    **options: Unpack[JobKwargs],
) -> Cutflow | PredictionSummary:
    """Score `files` with `model`, and write a row for each jet to `out` (.root, .parquet, .h5 or .csv).

    `keep` names input columns to copy, and `embedding` adds each jet's embedding. If `out` is a directory,
    each input file gets its own output in `format`, and up-to-date outputs are skipped. `shard`, such as
    "3/10", selects every tenth file from index 3. `options` are those of `jettag.load` and `Tagger.score`.
    """
    path = Path(out)
    is_directory = is_directory_output(out)
    if format or shard:
        if not is_directory and path.suffix.lower() in WRITERS:
            option = format_option("format", format) if format else format_option("shard", shard)
            example = format_option("out", "scores/")
            raise JettagError(f"{path}: {option} needs an output directory, as in {example}.")
        is_directory = True
    suffix = (f".{(format or 'parquet').lstrip('.')}" if is_directory else path.suffix).lower()
    if suffix not in WRITERS:
        raise JettagError(
            f"{path}: the output must be a directory/ or a file, in one of {', '.join(WRITERS)}."
        )
    if is_directory and path.is_file():
        raise JettagError(f"{path}: is a file. Choose another name for the output directory.")
    with start_job(model, options) as (tagger, read_kwargs):
        writer = ScoreFileWriter(tagger, to_list(keep), embedding, read_kwargs)
        if is_directory:
            return predict_to_directory(writer, files, path, suffix, overwrite=overwrite, shard=shard)
        sources = find_sources(files)
        inputs = list_input_paths(tagger, sources)
        tagger.ranks.run_on_main_process(lambda: check_output(path, inputs=inputs, overwrite=overwrite))
        return writer.write(sources, path)
