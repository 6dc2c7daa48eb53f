"""`jettag.evaluate`: the metrics of a model on labelled jets."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from jettag.errors import JettagError, format_option
from jettag.evaluation import Metrics
from jettag.evaluation.binning import BinningSpec
from jettag.evaluation.discriminant import BackgroundSpec, Discriminant, RateSpec, SignalSpec
from jettag.evaluation.options import MetricOptions
from jettag.evaluation.output import OptionalPath, check_evaluation_outputs, write_evaluation_outputs
from jettag.inference.column_model import is_column_model, read_column_scores
from jettag.inference.job import JobKwargs, list_input_paths, start_job
from jettag.inference.metric_inputs import compute_counted_metrics
from jettag.inference.tagger import Tagger, to_list
from jettag.io.sources import find_sources
from jettag.reading.samples import SamplesSource, read_samples
from jettag.runtime.job import is_main_process


def evaluate(
    model: str | Path | Tagger,
    files: Any = None,
    *,
    samples: SamplesSource | None = None,
    signal: SignalSpec = None,
    background: BackgroundSpec = None,
    efficiencies: RateSpec = (),
    mistag_rates: RateSpec = (),
    against: BinningSpec = (),
    json: OptionalPath = None,
    report: OptionalPath = None,
    labels: Mapping[str, str] | None = None,
    **options: Unpack[JobKwargs],
) -> Metrics:
    """Return the metrics of `model` on the labelled jets of `files`, or of the samples file `samples`.

    `model` may be probability columns of `files`, as in "columns:b=GN2_pb,c=GN2_pc,light=GN2_pu". `signal`
    and `background` select the discriminant ln(Σ p_signal / Σ f_k p_k), as in `signal="b"` and
    `background={"c": 0.2, "light": 0.8}`. The signal `efficiencies` and the `mistag_rates` replace the
    default working points. `against` lists binned variables, as "EXPRESSION:EDGE,..." or as a dict of edges.

    The metrics are also written to the file `json`, and with plots to the directory `report`. `labels` gives
    the captions `experiment`, `sample` and `selection`. `options` are as in `jettag.load` and `Tagger.score`.
    """
    if (files is None) == (samples is None):
        raise JettagError(f"Give either files of jets or {format_option('samples', 'SAMPLES.yaml')}.")
    processes = None if samples is None else read_samples(samples)
    sources = processes.sources if processes else find_sources(files)
    metric_options = MetricOptions.parse(signal, background, efficiencies, mistag_rates, against)
    plot_labels = {"selection": ", ".join(to_list(options.get("cuts", ())))}
    plot_labels |= {key: caption for key, caption in (labels or {}).items() if caption}
    write_outputs = partial(
        write_evaluation_outputs, json=json, report=report, plot_labels=plot_labels, options=metric_options
    )
    if is_column_model(model):
        check_evaluation_outputs(json, report, [source.path for source in sources if source.path])
        scores, cutflow = read_column_scores(str(model), processes or sources, metric_options.keep, options)
        scores, metrics = compute_counted_metrics(scores, cutflow, metric_options)
        if is_main_process():
            write_outputs(scores, metrics)
        return metrics
    with start_job(model, options) as (tagger, read_kwargs):
        if metric_options.has_discriminant:  # an unknown class is reported before any jet is scored
            Discriminant.from_names(tagger.classes, signal, background, tagger.name)
        input_paths = list_input_paths(tagger, sources)
        tagger.ranks.run_on_main_process(lambda: check_evaluation_outputs(json, report, input_paths))
        jet_files = tagger.open(processes or sources, keep=metric_options.keep, labelled=True, **read_kwargs)
        scores, metrics = tagger.measure(jet_files, kinematics=bool(report), options=metric_options)
        run_directory = Path(tagger.name) if tagger.name and Path(tagger.name).is_dir() else None
        tagger.ranks.run_on_main_process(lambda: write_outputs(scores, metrics, run_directory=run_directory))
        return metrics
