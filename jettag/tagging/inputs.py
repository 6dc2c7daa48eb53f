"""The input pipeline of a run: binding it to the training file, and reading the raw columns that it needs."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from jettag.data.pipeline import get_pipeline
from jettag.data.preprocessing import Preprocessing, list_expressions
from jettag.datasets.splits import Splits
from jettag.errors import JettagError
from jettag.inference.column_model import resolve_probability_columns
from jettag.inference.model_card import LoadedModel, ModelCard
from jettag.reading.input_binding import bind_to_file, bind_to_mapping, prepend_mask_cut
from jettag.reading.options import ReadOptions
from jettag.reading.reader import EmptyInputError, JetFile
from jettag.reading.samples import list_sources
from jettag.runtime.distributed import DistributedContext
from jettag.tagging.config import TaggingConfig
from jettag.tagging.pretrained import PretrainedModels


class TrainingInputs:
    """What a run reads from its files.

    Attributes:
        preprocessing: The student's, with its cuts and definitions, but without fitted statistics.
        data: `config.data`, without a `mask` that has become a cut.
        pretrained: The pretrained models, in which a teacher's `mask` has become a cut of that teacher.
        column_teachers: For each teacher that is columns of the file, the expression of each class.
    """

    def __init__(self, config: TaggingConfig, pretrained: PretrainedModels) -> None:
        self.config = config
        self.pretrained = pretrained
        self._truth_features = [target.value for target in config.constituent_targets.values()]
        self._truth_features += [target.value for target in config.pair_targets.values()]
        self._truth_columns = [target.value for target in config.targets.values()] + config.loss_columns
        self._truth_columns += [config.decorrelation_against] if config.decorrelation_against else []
        self._original_data = config.data.resolve_columns(
            pretrained.saved_mapping, config.preprocessing.features
        )
        self._unbound = _inherit_preprocessing(config, pretrained)
        truth = [*self._truth_features, *self._truth_columns]
        preprocessing, columns = bind_to_mapping(self._unbound, self._original_data.columns)
        self.data = self._original_data.model_copy(update={"columns": columns})
        self.column_teachers = [
            resolve_probability_columns(
                text,
                self._open_first_file(ReadOptions(saved_mapping=pretrained.saved_mapping)),
                has_file_labels=True,
            )
            for text in (config.distil.column_teachers if config.distil else ())
        ]
        self._teacher_columns = [text for teacher in self.column_teachers for text in teacher.values()]
        options = self.data.add_cuts("train", self._build_expression_options(preprocessing, []))
        keep = [*options.keep, *self._teacher_columns]
        options = replace(options, features=[*options.features, *preprocessing.cuts], keep=keep)
        if options.features or options.keep or options.cuts or options.collections:
            try:
                first_file = self._open_first_file(options)
            except JettagError as error:
                raise JettagError(f"{error}{self._describe_unreadable_sections(preprocessing)}") from None
            preprocessing = bind_to_file(preprocessing, first_file, truth)
        self.preprocessing = preprocessing
        teachers = {key: self._keep_mask(teacher) for key, teacher in pretrained.teachers.items()}
        self.pretrained = replace(pretrained, teachers=teachers)

    def build_read_options(self) -> ReadOptions:
        """Return the raw columns of the student, its teachers and the truth, and the nominal targets."""
        pipeline = get_pipeline(self.preprocessing)
        truth = pipeline.get_variables(self._truth_features, self._truth_columns)
        cards = self._get_teacher_cards()
        options = self._build_options(
            [pipeline.raw_features, *(card.features for card in cards), truth.raw_features],
            [pipeline.raw_columns, *(card.jet_columns for card in cards), truth.raw_columns],
            [pipeline.raw_collections, *(card.collections for card in cards)],
        )
        return replace(options, selection=pipeline.selection)

    def open_splits(self, ranks: DistributedContext) -> Splits:
        """Decode and split the jets. With cuts they are stored in float64, as rounding could flip a cut."""
        is_exact = self.preprocessing.masses == "keep" or self.preprocessing.cuts
        dtype = np.float64 if is_exact else np.float32
        return Splits(self.data, self.build_read_options(), dtype, ranks, self._teacher_columns)

    def compute_fingerprint(self, splits: Splits, *, derived: bool) -> dict[str, Any]:
        """Return the fingerprint of `splits`, with an exact hash of each stored column that training reads.

        With `derived`, its checksums cover the derived values after the cuts, as before format version 3.
        """
        names = [name for name in splits.datasets if name != "test"]
        columns = {name: splits.datasets[name].compute_column_digests() for name in names}
        options = self._build_expression_options(self._unbound, self._get_teacher_cards())
        if derived and options != self.build_read_options():
            cuts = list(dict.fromkeys([*self._unbound.cuts, *self._original_data.cuts]))
            dtype = np.float64 if self.preprocessing.masses == "keep" else np.float32
            splits = Splits(
                self._original_data.model_copy(update={"cuts": cuts}), options, dtype, splits.ranks
            )
        return splits.compute_fingerprint() | {"columns": columns}

    def _get_teacher_cards(self) -> list[ModelCard]:
        return [teacher.card for teacher in self.pretrained.teachers.values()]

    def _build_expression_options(self, student: Preprocessing, teachers: Sequence[ModelCard]) -> ReadOptions:
        """Return options with which the reader evaluates the models' expressions, instead of the pipeline."""
        models = [student, *(card.preprocessing for card in teachers)]
        calibrations = [card.calibration.columns for card in teachers if card.calibration]
        return self._build_options(
            [*(list_expressions(model.features) for model in models), self._truth_features],
            [*(list_expressions(model.jet_features) for model in models), *calibrations],
            [
                {name: list_expressions(inputs.features) for name, inputs in model.collections.items()}
                for model in models
            ],
        )

    def _build_options(
        self,
        features: Iterable[Iterable[str]],
        columns: Iterable[Iterable[str]],
        collections: Iterable[Mapping[str, Sequence[str]]],
    ) -> ReadOptions:
        config = self.config
        where = [config.distil.where] if config.distil and config.distil.where else []
        events = [card.folding.event for card in self._get_teacher_cards() if card.folding]
        merged_collections: dict[str, list[str]] = {}
        for name, item_features in chain.from_iterable(mapping.items() for mapping in collections):
            merged_collections[name] = _merge_lists(merged_collections.get(name, ()), item_features)
        return ReadOptions(
            saved_mapping=self.pretrained.saved_mapping,
            features=_merge_lists(*features),
            keep=_merge_lists(*columns, events, where, self._truth_columns),
            collections=merged_collections,
            event_numbers=events,
            labelled=bool(not config.targets or config.distil or config.decorrelation),
        )

    def _open_first_file(self, options: ReadOptions) -> JetFile:
        options = replace(options, columns=self.data.columns, labelled=False)
        sources = list_sources(self.data.find_inputs("train"))
        *earlier, last = (replace(source, label=None) for source in sources)  # `options` has no classes yet
        for source in earlier:
            with suppress(EmptyInputError):
                return JetFile(source, options)
        return JetFile(last, options)

    def _can_read(self, **expressions: Any) -> bool:
        try:
            self._open_first_file(ReadOptions(saved_mapping=self.pretrained.saved_mapping, **expressions))
        except JettagError:
            return False
        return True

    def _describe_unreadable_sections(self, preprocessing: Preprocessing) -> str:
        """Return advice on the optional config sections whose columns the first file lacks, or else "".

        There is none if the file also lacks an input of `preprocessing`, since no override would suffice.
        """
        features, columns = map(list_expressions, (preprocessing.features, preprocessing.jet_features))
        if not self._can_read(features=features, keep=columns):
            return ""
        is_readable = {"distil": self._can_read(keep=self._teacher_columns)}
        for key in ("constituent_targets", "pair_targets"):
            is_readable[key] = self._can_read(
                features=[item.value for item in getattr(self.config, key).values()]
            )
        overrides = " ".join(f"{key}=null" for key, readable in is_readable.items() if not readable)
        return f" To train without these columns, set {overrides}" if overrides else ""

    def _keep_mask(self, teacher: LoadedModel) -> LoadedModel:
        """The jets are read with the student's mapping, so the teacher must apply its own `mask`."""
        if not (mask := teacher.card.columns.mask) or teacher.card.columns.cluster:
            return teacher
        if not self._can_read(features=[mask]):  # as in scoring, it applies only to files with its columns
            return teacher
        preprocessing = prepend_mask_cut(teacher.card.preprocessing, mask)
        return teacher._replace(card=teacher.card.model_copy(update={"preprocessing": preprocessing}))


def _merge_lists(*lists: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(chain(*lists)))


def _inherit_preprocessing(config: TaggingConfig, pretrained: PretrainedModels) -> Preprocessing:
    """Add the mapped collections, the parent's cuts, and the statistics of the start model."""
    mapped_features = {name: mapping.features for name, mapping in config.data.columns.collections.items()}
    preprocessing = config.preprocessing.add_collections(mapped_features)
    if pretrained.parent_cards and not preprocessing.cuts and config.data.columns.mask is not False:
        cuts = pretrained.parent_cards[0].preprocessing.cuts
        preprocessing = preprocessing.model_copy(update={"cuts": cuts})
    start = pretrained.start
    return preprocessing.inherit_statistics(start.card.preprocessing) if start else preprocessing
