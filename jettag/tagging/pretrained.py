"""The pretrained models that a run builds on: the model to fine-tune, frozen streams, and teachers."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

from jettag.config.schema import ComputeConfig
from jettag.errors import JettagError
from jettag.inference.column_model import is_column_model
from jettag.inference.model_card import LoadedModel, ModelCard, TaggerFile
from jettag.inference.tagger import Tagger, to_list
from jettag.models.base import JetNetwork
from jettag.models.custom import load_builders
from jettag.models.ensemble import MultiStreamConfig, MultiStreamNetwork
from jettag.reading.column_mapping import ColumnMapping
from jettag.runtime.devices import has_cpu_bfloat16
from jettag.runtime.distributed import DistributedContext
from jettag.runtime.user_code import NetworkFile
from jettag.storage.model_file import list_shipped_weights
from jettag.tagging.config import TaggingConfig
from jettag.tagging.ensemble import check_same_preprocessing
from jettag.tagging.finetuning import transfer_weights
from jettag.training.state import ExistingRun
from jettag.training.task import LaunchContext


class ModelLoader:
    """Reads model files and imports custom networks, each once per launch: they stay in `context.cache`."""

    def __init__(self, context: LaunchContext, existing_run: ExistingRun | None = None) -> None:
        self._cache = context.cache
        self._saved_digests: dict[str, str] = {}
        for run in reversed(context.with_existing_run(existing_run).related_runs):
            self._saved_digests |= _get_saved_digests(run)
        sources = context.import_network_sources()
        self.builders = load_builders(sources)
        self.network_files = [source for source in sources if isinstance(source, NetworkFile)]

    def read(self, name: str) -> TaggerFile:
        """Read the model `name`.

        A resumed run or grid gets the shipped weights that it began with, even if a release has renamed them
        to NAME-vN since.
        """
        shipped = list_shipped_weights()
        if (digest := self._saved_digests.get(name)) and name in shipped:
            versions = [other for other in shipped if re.fullmatch(rf"{re.escape(name)}(-v\d+)?", other)]
            name = next((other for other in versions if self._read_cached(other).digest == digest), name)
        return self._read_cached(name)

    def read_streams(self, names: Mapping[str, Any]) -> dict[str, TaggerFile]:
        """Read the models of the config's `streams`, by their keys in a run's fingerprint."""
        return {key: self.read(name) for key, name in _index_streams(names).items()}

    def _read_cached(self, name: str) -> TaggerFile:
        if ("model", name) not in self._cache:
            self._cache["model", name] = TaggerFile.read(name)
        return self._cache["model", name]


def _index_streams(names: Mapping[str, Any]) -> dict[str, str]:
    """Return the config's `streams` by their keys in a run's fingerprint."""
    return {f"streams.{key}": str(name) for key, name in names.items()}


def _index_teachers(names: Iterable[str]) -> dict[str, str]:
    """Return those of the teachers `names` that are models, by their keys in a run's fingerprint."""
    models = (name for name in names if not is_column_model(name))
    return {f"teacher{index or ''}": name for index, name in enumerate(models)}


def _get_saved_digests(run: ExistingRun) -> dict[str, str]:
    """Return the digest of each pretrained model that `run` began with, by its name in the config."""
    if (config := run.config)["task"] != "tagging":
        return {}
    streams = _index_streams(config.get("streams", {}))
    teachers = _index_teachers(to_list((config.get("distil") or {}).get("teacher", [])))
    names = {"start_from": config.get("start_from", "")} | streams | teachers
    return {name: run.fingerprint[key] for key, name in names.items() if key in run.fingerprint}


@dataclass(frozen=True)
class PretrainedModels:
    """The models that a config names. Streams and teachers are keyed as in a run's fingerprint."""

    start: LoadedModel | None
    streams: dict[str, LoadedModel]
    teachers: dict[str, LoadedModel]

    @classmethod
    def load(cls, config: TaggingConfig, loader: ModelLoader) -> Self:
        """Build the networks of `start_from`, `streams` and `distil.teacher`, and check them."""
        builders = loader.builders
        start = loader.read(config.start_from).load(builders) if config.start_from else None
        streams = {key: file.load(builders) for key, file in loader.read_streams(config.streams).items()}
        teacher_names = _index_teachers(config.distil.teachers if config.distil else ())
        teachers = {key: loader.read(name).load(builders) for key, name in teacher_names.items()}
        models = cls(start, streams, teachers)
        models._check_against(config)
        return models

    @property
    def digests(self) -> dict[str, str]:
        """The hash of each model's weights, for the run's fingerprint."""
        models = {"start_from": self.start} | self.teachers | self.streams
        return {key: model.digest for key, model in models.items() if model}

    @property
    def parent_cards(self) -> list[ModelCard]:
        """The cards of the models whose weights become part of the new one."""
        return [model.card for model in (self.start, *self.streams.values()) if model]

    @property
    def ancestor_cards(self) -> list[ModelCard]:
        """The cards of the models whose training jets affect the new one: its parents and teachers."""
        return [*self.parent_cards, *(teacher.card for teacher in self.teachers.values())]

    @property
    def saved_mapping(self) -> ColumnMapping:
        """The column mapping of the first parent, extended by the teachers' features and collections."""
        mapping = next((card.columns for card in self.parent_cards), ColumnMapping())
        inherited = ColumnMapping()
        for columns in (*(teacher.card.columns for teacher in self.teachers.values()), mapping):
            inherited = inherited.merge(
                ColumnMapping(features=columns.features, collections=columns.collections)
            )
        return mapping.merge(inherited)

    def build_network(self, config: TaggingConfig, card: ModelCard, loader: ModelLoader) -> JetNetwork:
        """Return the network to train, with the weights of `start` or of the streams if there are any."""
        if self.start:
            network = self.start.network.rebuild(card.dimensions)
            transfer_weights(self.start, network, card)
            return network
        if isinstance(config.model, MultiStreamConfig):
            members = [stream.network.rebuild(card.dimensions) for stream in self.streams.values()]
            combined = cast(MultiStreamNetwork, config.model.combine_members(members, card.dimensions))
            combined.joined.load_streams([stream.network.state_dict() for stream in self.streams.values()])
            return combined
        return config.model.build_network(card.dimensions, loader.builders)

    def prepare_teachers(self, config: TaggingConfig, ranks: DistributedContext) -> list[Tagger]:
        """Return the teachers as taggers on `ranks.device`, in a precision that suits `config.compute`.

        On a GPU, the precision `auto` is left for `compute_teacher_logits` to resolve.
        """
        assert config.distil
        has_fast_bfloat16 = ranks.device.type == "cuda" or has_cpu_bfloat16()
        bfloat16_settings = ("bfloat16", "mixed") if has_fast_bfloat16 else ("bfloat16",)
        precision = "bfloat16" if config.compute.precision in bfloat16_settings else "float32"
        if config.compute.precision == "auto" and ranks.device.type == "cuda":
            precision = "auto"
        compute = ComputeConfig.model_validate({"pairs": config.compute.pairs, "precision": precision})
        taggers = []
        for name, teacher in zip(config.distil.teachers, self.teachers.values(), strict=True):
            taggers.append(Tagger(teacher.network.eval(), teacher.card, name, ranks))
            taggers[-1].set_compute_config(compute)
        return taggers

    def _check_against(self, config: TaggingConfig) -> None:
        if self.start and self.start.config != config.model:
            raise JettagError(
                f"{config.start_from}: is another network than the config's `model`. Train with the config "
                "`fine-tune`, or any other that has no `model`, or set start_from=null."
            )
        is_joined = self.start and self.start.card.preprocessing.members
        if self.start and (is_joined or self.start.config.name in ("multistream", "folds")):
            raise JettagError(f"{config.start_from}: joins finished models. Fine-tune one of them instead.")
        member_configs = config.model.members if isinstance(config.model, MultiStreamConfig) else []
        stream_configs = [stream.config for stream in self.streams.values()]
        if member_configs != stream_configs or (self.streams and self.start):
            raise JettagError("To combine models, give `streams`, with no `model` and no `start_from`.")
        for name, stream in zip(config.streams.values(), self.streams.values(), strict=True):
            reference_name = "the first stream or this config"
            check_same_preprocessing(stream.card.preprocessing, name, config.preprocessing, reference_name)
        if len({str(card.preprocessing.cuts) for card in self.parent_cards}) > 1:
            raise JettagError("The `streams` have different cuts on constituents. Use `jettag ensemble`.")
