"""The comparison of models, score files and runs, given their paths. Only models need torch."""

import glob
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from jettag import evaluation
from jettag.analysis.ranking import find_runs, rank_runs, write_ranking
from jettag.datasets.fetch import DATASETS
from jettag.errors import JettagError, format_option
from jettag.evaluation import Scores, read_scores
from jettag.evaluation.binning import BinningSpec
from jettag.evaluation.comparison import check_same_jets
from jettag.evaluation.discriminant import BackgroundSpec, Discriminant, RateSpec, SignalSpec
from jettag.evaluation.options import MetricOptions
from jettag.evaluation.page import PlotLabels, check_page
from jettag.inference.column_model import is_column_model, read_column_scores
from jettag.io.formats import DATA_FILE_PATTERN, TEXT_FILE_PATTERN
from jettag.io.sources import find_sources
from jettag.runtime.files import hash_file

# The Top-Tagging test set, on which published results are comparable.
OFFICIAL_JET_COUNT = 404_000
OFFICIAL_MD5 = DATASETS["top-tagging"].checksums["test.h5"]


def compare(
    *taggers: str | Path,
    data: Any = None,
    signal: SignalSpec = None,
    background: BackgroundSpec = None,
    efficiencies: RateSpec = (),
    mistag_rates: RateSpec = (),
    against: BinningSpec = (),
    out: str | Path | None = None,
    labels: PlotLabels = None,
    device: str = "auto",
    network: Any = None,
    allow_out_of_domain: bool = False,
    **options: Any,
) -> Any:
    """Compare each of `taggers` with the first, and write a page, a plot and tables to the directory `out`.

    A tagger is a model, a score file, `columns:CLASS=COLUMN,...`, or `NAME=` and a glob of its seeds. Unnamed
    models that differ only in `train.seed` count as seeds of one tagger. Models are loaded with `device` and
    `network`, and score the jets `data` with the `options` of `Tagger.score`. The other parameters are as in
    `jettag.evaluate`. The result is a `Comparison`. Without `data`, runs or a grid give a `Ranking` by their
    validation metrics.
    """
    selection = MetricOptions.parse(signal, background, efficiencies, mistag_rates, against)
    if selection.against and not out:
        raise JettagError(
            f"{format_option('against', selection.keep[0])} adds plots. Give {format_option('out', 'DIR')}."
        )
    runs = list(map(find_runs, taggers))
    advice = f"Give {format_option('data', 'FILE')}."
    if data is None and runs and all(runs):
        if signal:
            raise JettagError(f"{runs[0][0]}: {format_option('signal', signal)} needs jets. {advice}")
        if selection != MetricOptions.parse():
            raise JettagError(f"{runs[0][0]}: backgrounds, working points and bins need jets. {advice}")
        ranking = rank_runs([run for matches in runs for run in matches])
        if out:
            write_ranking(ranking, out)
        return ranking

    arguments = [list(map(str, find_runs(tagger))) or [str(tagger)] for tagger in taggers]
    groups = _group_seeds(list(chain.from_iterable(arguments)))
    paths = [path for seeds in groups.values() for path in seeds]
    model_paths = [path for path in paths if not _is_score_file(path)]
    if model_paths and data is None:
        raise JettagError(f"{model_paths[0]}: is a model, so it needs jets to score. {advice}")
    if len(paths) < 2:
        raise JettagError("A comparison needs at least two models, seeds or score files.")
    if out:
        check_page(Path(out, "comparison.html"))
    keep = selection.keep
    # The binned variables come from `data` if a model reads it, so that score files need not have them.
    scores = {
        path: read_scores(path, keep=() if model_paths else keep) for path in paths if path not in model_paths
    }
    if model_paths:
        from jettag.inference.loading import load

        models = {
            path: load(path, device=device, network=network, allow_out_of_domain=allow_out_of_domain)
            for path in model_paths
            if not is_column_model(path)
        }
        for path, model in models.items() if selection.has_discriminant else ():
            Discriminant.from_names(model.classes, signal, background, path)  # raises for an unknown class
        for path in model_paths:
            if is_column_model(path):
                scores[path] = replace(read_column_scores(path, data, keep, options)[0], name=path)
            else:
                scores[path] = replace(models[path].scores(data, keep=keep, **options), name=path)
    elif data is not None:
        check_same_jets(_read_labels(data, options), scores[paths[0]])

    grouped_scores = {name: [scores[path] for path in seeds] for name, seeds in groups.items()}
    comparison = evaluation.compare(
        grouped_scores, signal, background=background, efficiencies=efficiencies, mistag_rates=mistag_rates
    )
    if data is not None and len(scores[paths[0]]) == OFFICIAL_JET_COUNT:
        comparison = replace(comparison, official=_is_official_test_set(data))
    if out:
        from jettag.evaluation.report import write_comparison

        write_comparison(comparison, out, paths, labels, selection.against)
    return comparison


def _is_score_file(path: str) -> bool:
    if is_column_model(path):
        return False
    return bool(DATA_FILE_PATTERN.search(path) or TEXT_FILE_PATTERN.search(path)) and not Path(path).is_dir()


def _group_seeds(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Return the paths of each tagger's seeds, by the tagger's name."""
    groups: dict[str | tuple[Any, ...], list[str]] = {}  # by the given name, or by a tuple if there is none
    seen_runs = set()
    for index, argument in enumerate(arguments):
        is_named = "=" in argument and not is_column_model(argument) and not os.path.exists(argument)  # noqa: PTH110
        name, pattern = argument.split("=", 1) if is_named else ("", argument)
        if is_column_model(pattern):
            groups.setdefault(name or (index, pattern), []).append(pattern)
            continue
        pattern = os.path.expanduser(pattern)  # noqa: PTH111
        matches = [] if Path(pattern).exists() else sorted(glob.glob(pattern))  # noqa: PTH207
        for path in matches or [pattern]:
            key: str | tuple[Any, ...] = name or (index, path)
            if not name and not _is_score_file(path) and (run := _read_setup_and_seed(path)) not in seen_runs:
                seen_runs.add(run)
                key = run[:1]
            groups.setdefault(key, []).append(path)
    named_groups: dict[str, list[str]] = {}
    for key, paths in groups.items():
        wildcard = "*" if len(paths) > 1 else ""
        name = key if isinstance(key, str) else os.path.commonprefix(paths) + wildcard  # noqa: RUF071
        named_groups[f"{name} ({len(named_groups) + 1})" if name in named_groups else name] = paths
    return named_groups


def _read_setup_and_seed(model_path: str) -> tuple[str, int | None]:
    """Return a fingerprint of a model's config and data without `compute` and `train.seed`, and the seed."""
    from jettag.storage.model_file import read_model

    _, header = read_model(model_path)
    config = header.get("config", {}) | {"compute": None}
    seed = config.get("train", {}).pop("seed", None)
    return repr([config, header.get("data")]), seed


def _read_labels(data: Any, options: dict[str, Any]) -> Scores:
    """Return the labels of the jets `data` as scores with zero logits, for `check_same_jets`."""
    from jettag.reading.reader import iter_jets

    name = format_option("data", find_sources(data)[0].name)
    chunks = []
    for jets in iter_jets(data, **options):
        if jets.labels is None:
            raise JettagError(f"{name}: has no labels to check the score files against. Omit it.")
        chunks.append(jets.labels[jets.labels >= 0])
    classes, labels = np.unique(np.concatenate(chunks), return_inverse=True)
    return Scores(labels, np.zeros((len(labels), max(2, len(classes)))), name=name)


def _is_official_test_set(data: Any) -> bool:
    source, *others = find_sources(data)
    return not others and source.path is not None and hash_file(source.path, "md5") == OFFICIAL_MD5
