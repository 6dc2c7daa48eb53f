"""The reader of score files, from `jettag predict` or from any other tagger."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jettag.data.classes import BACKGROUND_NAMES, find_class, get_background_index, sort_background_first
from jettag.data.jets import NO_CLASS
from jettag.errors import JettagError
from jettag.evaluation.regression import Regressed
from jettag.evaluation.score_origins import read_common_metadata
from jettag.evaluation.scores import KINEMATIC_KEYS, Scores
from jettag.expressions.ragged import Column, Ragged, concatenate_columns
from jettag.io.formats import TEXT_FILE_PATTERN
from jettag.io.sources import Source, describe_sources, find_sources
from jettag.io.table import Table

# The column names that may hold each key of `Scores.columns`, in order of preference.
KINEMATIC_ALIASES = {
    "pt": ("pt", "jet_pt", "fjet_pt", "fatjet_pt"),
    "eta": ("eta", "jet_eta", "fjet_eta", "fatjet_eta"),
    "mass": ("mass", "jet_mass", "fjet_m", "fatjet_mass", "jet_sdmass"),
    "multiplicity": ("multiplicity", "jet_nparticles", "nobj"),
}
BLOCK_ROW_COUNT = 1 << 20
_KEPT_PREFIX = "kept:"
_MEV_COLUMNS = {"fjet_pt", "fjet_m"}  # as ATLAS stores them
_KINEMATIC_COLUMNS = set().union(*KINEMATIC_ALIASES.values())
_OUTPUT_KEY = re.compile(r"logit|score|(score|pred)_.*")
_TEXT_VALUES = {"true": "1", "false": "0", "": "nan", "none": "nan"}
_NO_SCORES = "has no column `score` or `logit`, nor a `score_<class>` for each class"


def read_scores(source: Any, *, keep: Sequence[str] = ()) -> Scores:
    """Read score files: `label` with `logit`, `score` or a `score_<class>` for each class, and any `weight`.

    `source` is a path, a glob, a list of these, or a DataFrame. Classes without jets are dropped. The
    expressions `keep` are evaluated on the files' columns, and added to the result's `columns`.
    """
    sources = find_sources(source)
    metadata = read_common_metadata(sources)
    files = [_read_columns(file, [keep] if isinstance(keep, str) else keep) for file in sources]
    for other, columns in zip(sources, files, strict=True):
        if set(columns) - _KINEMATIC_COLUMNS != set(files[0]) - _KINEMATIC_COLUMNS:
            raise JettagError(f"{other}: has other columns than {sources[0]}. Evaluate them separately.")
    common_keys = [key for key in files[0] if all(key in columns for columns in files)]
    merged = {key: concatenate_columns([columns[key] for columns in files]) for key in common_keys}
    name = describe_sources(sources)
    return _ScoreParser(merged, name).parse_scores(metadata.get("classes", [])).narrowed()


def _normalize_name(name: str) -> str:
    return name.strip().lower()


def _find_output_columns(table: Table) -> list[str]:
    return [name for name in table.names if _OUTPUT_KEY.fullmatch(_normalize_name(name))]


def _find_score_table(source: Source, tables: dict[str, Table]) -> Table:
    candidates = [table for name, table in tables.items() if source.table_name in (None, name)]
    candidates = list(filter(_find_output_columns, candidates))
    if len(candidates) > 1:
        raise JettagError(f"has scores in several of {', '.join(tables)}. Choose one, as in FILE:NAME.")
    if not candidates:
        names = [f"`{name}`" for table in tables.values() for name in table.names]
        message = f"{_NO_SCORES}. It has {', '.join(names[:8]) or 'none'}{', ...' if names[8:] else ''}."
        if TEXT_FILE_PATTERN.search(source.name):
            message += " The header must be the line directly above the numbers."
        raise JettagError(message)
    return candidates[0]


def _read_columns(source: Source, keep: Sequence[str]) -> dict[str, np.ndarray]:
    """Read the known columns, in file order. Keys are lower-case, except for class and target names."""
    with source.open_tables() as tables:
        table = _find_score_table(source, tables)
        outputs = _find_output_columns(table)
        suffixes = {_normalize_name(name).partition("_")[2] for name in outputs}  # classes and targets
        known_keys = {"label", "weight", "mistag", *_KINEMATIC_COLUMNS, *suffixes}
        known_keys |= {f"true_{suffix}" for suffix in suffixes}
        names = [name for name in table.names if name in outputs or _normalize_name(name) in known_keys]
        keys = list(map(_normalize_name, names))
        if duplicates := [key for key in keys if keys.count(key) > 1]:
            raise JettagError(f"has two columns named `{duplicates[0]}`. Rename or remove one.")
        blocks = list(table.iter_blocks(names, BLOCK_ROW_COUNT))
        reference_column = concatenate_columns([block[outputs[0]] for block in blocks])
        columns = {}
        for name, key in zip(names, keys, strict=True):
            values = _to_per_jet(concatenate_columns([block[name] for block in blocks]), reference_column)
            if values is not None and (key not in _KINEMATIC_COLUMNS or values.dtype.kind in "iuf"):
                prefix, separator, suffix = name.strip().partition("_")
                columns[prefix.lower() + separator + suffix if name in outputs else key] = values
            elif key not in _KINEMATIC_COLUMNS:
                raise JettagError(f"column `{name}` needs one value for each jet.")
        for text in keep:
            if text in (*KINEMATIC_KEYS, *KINEMATIC_KEYS.values()) and not table.has_columns(text):
                continue  # `Scores.get_column` finds it under one of KINEMATIC_ALIASES
            table.require_columns(text)
            parts = [block[text] for block in table.iter_blocks([text], BLOCK_ROW_COUNT)]
            if (values := _to_per_jet(concatenate_columns(parts), reference_column)) is None:
                raise JettagError(f"`{text}` needs one value for each jet.")
            columns[_KEPT_PREFIX + text] = values
        if source.label is not None:
            columns["label"] = np.full(len(next(iter(columns.values()))), source.label, object)
        return columns


def _to_per_jet(column: Column, reference: Column) -> np.ndarray | None:
    """Return a value for each jet of `reference`, repeating per-event values, or None if per-particle."""
    if isinstance(column, Ragged):
        is_aligned = isinstance(reference, Ragged) and np.array_equal(column.counts, reference.counts)
        return np.asarray(column.values) if is_aligned and column.ndim == 2 else None
    if column.size != len(column):
        return None
    return column.ravel().repeat(reference.counts) if isinstance(reference, Ragged) else column.ravel()


class _ScoreParser:
    """Converts the `columns` of score files to `Scores`. `name` identifies the files in messages."""

    def __init__(self, columns: dict[str, Any], name: str) -> None:
        self.columns = columns
        self.name = name
        self.binary_key = self.find_key("logit", "score")  # None if each class has a score column

    def find_key(self, *candidates: str) -> str | None:
        return next((key for key in candidates if key in self.columns), None)

    def parse_scores(self, saved_classes: list[str]) -> Scores:
        targets = self.parse_targets()
        classes = [key.removeprefix("score_") for key in self.columns if key.startswith("score_")]
        if self.binary_key:
            logits = self.parse_numbers(self.binary_key)
            classes = saved_classes if len(saved_classes) == 2 else []
        elif len(classes) > 1:
            logits = np.stack([self.parse_numbers(f"score_{name}") for name in classes], 1)
        elif targets:
            logits = np.empty((len(next(iter(self.columns.values()))), 0))
            classes = []
        else:
            raise JettagError(f"{self.name}: {_NO_SCORES}, nor a `true_NAME` beside a `pred_NAME`.")
        probabilistic = self.binary_key == "logit" or not ((logits < 0) | (logits > 1)).any()
        if probabilistic and self.binary_key != "logit":
            with np.errstate(divide="ignore"):
                logits = np.log(logits) - (np.log1p(-logits) if self.binary_key else 0)

        labels = np.zeros(len(logits))
        if self.binary_key or classes:
            labels, classes = self.parse_labels(classes)
        # `predict` gives the label −1 to a jet in no class. In a file without 0, −1 may be the background.
        in_a_class = (labels != NO_CLASS) | ((labels != 0).all() and len(classes) <= 2)
        labels = np.where(in_a_class, labels, 0)
        kept = {
            key.removeprefix(_KEPT_PREFIX): self.parse_numbers(key)
            for key in self.columns
            if key.startswith(_KEPT_PREFIX)
        }
        weights = self.parse_numbers("weight") if "weight" in self.columns else None
        mistag = self.parse_numbers("mistag") if "mistag" in self.columns else None
        scores = Scores(
            labels, logits, weights, classes, self.parse_kinematics() | kept, self.name, probabilistic
        )
        scores = replace(scores, mistag=mistag, targets=targets)
        if not in_a_class.all():
            scores = replace(scores.select(in_a_class), in_a_class=in_a_class)
        has_numeric_labels = "label" in self.columns and self.columns["label"].dtype.kind in "biuf"
        if classes and not self.binary_key and has_numeric_labels:
            _check_label_order(scores, classes)
        return scores

    def parse_targets(self) -> dict[str, Regressed]:
        targets = {}
        for name in (key.removeprefix("pred_") for key in self.columns if key.startswith("pred_")):
            if truth_key := self.find_key(f"true_{name.lower()}", name.lower()):
                predicted = self.parse_numbers(f"pred_{name}")
                sigma_key = self.find_key(f"pred_{name}_sigma")
                sigma = self.parse_numbers(sigma_key) if sigma_key else predicted * np.nan
                targets[name] = Regressed(self.parse_numbers(truth_key), predicted, sigma)
        return targets

    def parse_kinematics(self) -> dict[str, np.ndarray]:
        return {
            name: self.parse_numbers(key) / (1e3 if key in _MEV_COLUMNS else 1)
            for name, aliases in KINEMATIC_ALIASES.items()
            if (key := self.find_key(*aliases))
        }

    def parse_labels(self, classes: list[str]) -> tuple[np.ndarray, list[str]]:
        """Return the class indices and the classes, from a `label` of numbers or names or one-hot columns.

        If `classes` is empty, two distinct names define the classes, provided that one names a background.
        """
        if "label" not in self.columns:
            if not classes or any(name.lower() not in self.columns for name in classes):
                advice = "Add one, with 1 for signal and 0 for background."
                raise JettagError(f"{self.name}: has no column `label`. {advice}")
            one_hot = np.stack([self.parse_numbers(name.lower()) for name in classes], 1)  # as weaver writes
            fallback = np.where(one_hot.any(1), np.nan, NO_CLASS)
            return np.where(one_hot.sum(1) == 1, one_hot.argmax(1), fallback), classes
        if self.columns["label"].dtype.kind in "biuf":
            return self.parse_numbers("label"), classes
        names = sort_background_first(list(map(_decode_text, self.columns["label"])))
        if not classes and len(names) == 2 and names[0].lower() in BACKGROUND_NAMES:
            classes = list(names)
        return self.parse_numbers("label", classes or ["background", "signal"]), classes

    def parse_numbers(self, key: str, classes: Sequence[str] = ()) -> np.ndarray:
        """Return the column `key` as floats. Text may hold numbers, booleans, or the names of `classes`."""
        values = self.columns[key]
        if values.dtype.kind in "biuf":
            return np.asarray(values, float)
        texts = list(map(_decode_text, values))
        numbers = {}
        for text in dict.fromkeys(texts):
            index = find_class(text, classes) if classes else None
            try:
                numbers[text] = float(_TEXT_VALUES.get(text.lower(), text)) if index is None else index
            except ValueError:
                cause = f"holds {text[:40]!r} at index {texts.index(text)}, which is not a number"
                raise JettagError(f"{self.name}: column `{key}` {cause}.") from None
        return np.array([numbers[text] for text in texts], float)


def _check_label_order(scores: Scores, column_classes: Sequence[str]) -> None:
    """Check that numeric labels index the score columns in file order, which a writer may have sorted."""
    if len(column_classes) == 2 and get_background_index(column_classes) == 1:
        signal, background = column_classes
        raise scores.make_error(
            f"its score columns are {signal}, {background}, so the label 1 could mean either class. Use "
            f"class names as labels, or store score_{background} first, with the label 1 for {signal}."
        )
    confusion = scores.confusion()
    best_columns = confusion.argmax(1)
    total = confusion.sum()
    accuracy_gain = (confusion.max(1).sum() - confusion.trace()) / total if total > 0 else 0
    if len(scores) >= 50 and len(set(best_columns)) == len(best_columns) and accuracy_gain > 0.25:
        label_order = ", ".join(scores.classes[index] for index in best_columns)
        raise scores.make_error(
            f"its score columns are {', '.join(scores.classes)}, but the labels seem to index {label_order}. "
            "Store the columns in the order of the labels, or use class names as labels."
        )


def _decode_text(value: object) -> str:
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
