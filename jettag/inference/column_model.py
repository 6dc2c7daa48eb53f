"""Probability columns of a data file that stand in for a model: `columns:CLASS=EXPRESSION,...`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jettag.config.overrides import split_key_value, split_outside_brackets
from jettag.data.classes import find_class, get_background_index, sort_background_first
from jettag.data.jets import concatenate_by_name
from jettag.errors import JettagError, format_option
from jettag.evaluation import Scores
from jettag.evaluation.scores import KINEMATIC_KEYS
from jettag.expressions.parser import quote_name
from jettag.io.sources import describe_sources
from jettag.reading.column_mapping import parse_column_mapping
from jettag.reading.cutflow import Cutflow
from jettag.reading.detection.labels import find_one_hot_columns
from jettag.reading.options import CHUNK_SIZE, ReadOptions
from jettag.reading.reader import JetFile, open_files
from jettag.reading.samples import list_sources

PREFIX = "columns:"
ROUNDING_TOLERANCE = 2e-3  # by which a probability in half precision may exceed 1
_CLASS_BY_SUFFIX = {"u": "light"}  # as in ATLAS's `GN2v01_pu`


def is_column_model(model: object) -> bool:
    """Test whether `model` names probability columns, and not a model file."""
    return isinstance(model, str) and model.startswith(PREFIX)


def read_column_scores(
    model: str, files: Any, keep: Sequence[str], kwargs: Mapping[str, Any]
) -> tuple[Scores, Cutflow]:
    """Return the probability columns `model` of the labelled jets of `files` as scores, and the cutflow.

    The scores have the jets' kinematics and the expressions `keep`. Of `kwargs`, the reading options of
    `Tagger.score` are used.
    """
    mapping = parse_column_mapping(kwargs.get("columns"), kwargs.get("units"))
    options = ReadOptions(
        mapping, cuts=kwargs.get("cuts", ()), chunk_size=kwargs.get("chunk_size") or CHUNK_SIZE
    )
    sources = list_sources(files)
    first_file = open_files([replace(sources[0], label=None)], options)[0]
    expressions = resolve_probability_columns(model, first_file, has_file_labels=bool(sources[0].label))
    classes = list(expressions)
    options = replace(options, classes=classes, keep=list(dict.fromkeys([*expressions.values(), *keep])))
    jet_files = open_files(files, replace(options, labelled=True, classes_from_model=True))
    remedy = f"Exclude default values with {format_option('cuts', 'CONDITION', flag='--cut')}"
    cutflow = Cutflow()
    chunks = []
    for file in jet_files:
        for chunk in file.iter_chunks():
            jets = chunk.jets[cutflow.record_chunk(file, chunk)]
            probabilities = [
                check_probabilities(jets.columns[text], text, str(file.source), remedy)
                for text in expressions.values()
            ]
            kinematics = jets.kinematics()
            chunks.append(
                {("column", key): kinematics[name] for key, name in KINEMATIC_KEYS.items()}
                | {("column", text): jets.columns[text] for text in keep}
                | {("jet", "labels"): np.asarray(jets.labels), ("jet", "weights"): jets.effective_weights}
                | {("jet", "probabilities"): np.column_stack(probabilities)}
            )
    arrays = concatenate_by_name(chunks)
    source = describe_sources(sources)
    if not len(labels := arrays["jet", "labels"]):
        raise JettagError(f"{source}: has nothing to measure: {cutflow}.")
    with np.errstate(divide="ignore"):
        logits = np.log(arrays["jet", "probabilities"])
    logits[np.isneginf(logits).all(1)] = np.nan  # the stored tagger did not score this jet
    weights = arrays["jet", "weights"] if jet_files[0].columns.weight else None
    jet_columns = {name: values for (kind, name), values in arrays.items() if kind == "column"}
    return Scores(labels, logits, weights, classes, jet_columns, source).narrowed(), cutflow


def resolve_probability_columns(model: str, file: JetFile, has_file_labels: bool) -> dict[str, str]:
    """Return the expression of each class's probability, in the order of the labels of `file`."""
    text = model.removeprefix(PREFIX).strip()
    usage = f"{PREFIX}CLASS=COLUMN,..., such as {PREFIX}b=GN2_pb,c=GN2_pc,light=GN2_pu"
    is_pattern = text.endswith("*") and "=" not in text
    if is_pattern:
        with file.source.open_tables() as tables:
            find_matches = partial(find_one_hot_columns, tables[file.table_name])
            matches = find_matches(text) or find_matches(file.layout.proposal.jet_prefix + text)
        items = [(_CLASS_BY_SUFFIX.get(suffix, suffix), quote_name(name)) for suffix, name in matches.items()]
        if len(items) < 2:
            raise JettagError(f"{file.source}: fewer than two columns match `{text}`. Write {usage}.")
    else:
        items = [split_key_value(item, usage) for item in split_outside_brackets(text) or [text]]
    expressions = dict(items)
    if len(expressions) < len(items):
        raise JettagError(f"{model}: names a class twice. Write {usage}.")
    if len(items) == 1:
        background = file.classes[get_background_index(file.classes)] if file.classes else "background"
        if find_class(items[0][0], [background]) is not None:
            raise JettagError(f"{model}: a single column must be the signal's probability. Write {usage}.")
        return {background: f"1 - ({items[0][1]})"} | expressions
    indices = {name: find_class(name, file.classes) for name in expressions}
    if None not in indices.values():
        names = sorted(expressions, key=lambda name: indices[name] or 0)
    elif len(items) == 2 or has_file_labels:
        names = list(sort_background_first(list(expressions)))
    elif is_pattern and (not file.classes or file.classes_are_default):
        raise JettagError(
            f"{file.source}: does not say which of {', '.join(expressions)} each label is. "
            "Name the classes in the mapping, as in label_names=[light,c,b]."
        )
    else:
        names = list(expressions)
    return {name: expressions[name] for name in names}


def check_probabilities(values: np.ndarray, expression: str, source: str, remedy: str) -> np.ndarray:
    """Return `values` as floats in [0, 1], or NaN. Raise JettagError if they are not probabilities."""
    if values.size and values.dtype.kind not in "biuf":
        raise JettagError(f"{source}: `{expression}` is not numeric. Name a column of probabilities.")
    values = values.astype(float)
    if (is_outside := np.abs(values - 0.5) > 0.5 + ROUNDING_TOLERANCE).any():
        raise JettagError(
            f"{source}: `{expression}` is {values[is_outside][0]:g} for a jet, so it is no probability. "
            f"{remedy}, or convert a logit with 1 / (1 + exp(-COLUMN))."
        )
    return values.clip(0, 1)
