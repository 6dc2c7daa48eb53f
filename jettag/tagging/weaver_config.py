"""Translation of a weaver data config into the `data` and `preprocessing` sections of a tagging config."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from jettag.config.schema import StrictConfig, validate_config
from jettag.config.yaml_parser import parse_yaml
from jettag.data.classes import sort_background_first
from jettag.errors import JettagError
from jettag.reading.column_mapping import COORDINATE_SYSTEMS
from jettag.tagging.weaver_expressions import WeaverNamespace

NO_CLIP = 1e30
MAX_FILE_BYTES = 100_000_000
MAX_PARSED_BYTES = 5_000_000  # without `reweight_hists`
INPUT_KINDS = ("points", "features", "vectors", "mask")  # the usual suffixes of the names of input groups
VECTOR_KEYS = ("px", "py", "pz", "energy")  # in the order that weaver's networks take
# The quantity that a word in the name of a variable denotes. `p` and `theta` are not keys of a mapping.
_VECTOR_WORDS = {key: key for key in (*VECTOR_KEYS, "pt", "eta", "rapidity", "phi", "mass", "p", "theta")}
_VECTOR_WORDS |= {"e": "energy", "m": "mass"}
# weaver's cache of the reweighting factors, which jettag fits again. It is most of a large config.
_REWEIGHT_HISTS = re.compile(rb"^( +)reweight_hists:.*\n(?:\1 .*(?:\n|\Z)| *(?:#.*)?\r?\n)*+", re.MULTILINE)
_TRANSFORMED_NAME = re.compile(r"(log|(eta|phi|pt|_e?)rel)(_|$)|(^|_)log")  # not a component of a momentum
_CLASS_PREFIX = re.compile(r"^(?:label_|\w+_is_?(?=[A-Z])|is_)")
_ALL_ONES_MASK = re.compile(r"\(?\w+\.ones_like\(.*")


class _WeaverSection(StrictConfig):
    @model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, section: Any) -> Any:
        if isinstance(section, dict):
            return {key: value for key, value in section.items() if value is not None}
        return section


class _InputGroup(_WeaverSection):
    length: int | None = None
    pad_mode: str = "constant"
    vars: list[Any] = Field(min_length=1)  # each a name, or [name, center, factor, min, max]

    @property
    def names(self) -> list[str]:
        return [str(entry[0] if isinstance(entry, list) and entry else entry) for entry in self.vars]

    def describes_same_objects(self, other: _InputGroup) -> bool:
        """Whether the lengths are equal, and variables of both have the same prefix, such as `pfcand`."""
        prefixes = [{name.partition("_")[0] for name in group.names} for group in (self, other)]
        return self.length == other.length and not prefixes[0].isdisjoint(prefixes[1])

    def map_momenta(self) -> dict[str, str]:
        """Return the variable for each momentum key of a mapping, or {} unless they form a four-vector."""
        if (
            len(self.names) != 4
            or len(set(self.names)) != 4
            or any(map(_TRANSFORMED_NAME.search, self.names))
        ):
            return {}
        keys = [
            next(filter(None, map(_VECTOR_WORDS.get, reversed(name.lower().split("_")))), "")
            for name in self.names
        ]
        if all(key in ("", expected) for key, expected in zip(keys, VECTOR_KEYS, strict=True)):
            return dict(zip(VECTOR_KEYS, self.names, strict=True))
        systems = [{*system, last} for system in COORDINATE_SYSTEMS for last in ("energy", "mass")]
        return dict(zip(keys, self.names, strict=True)) if set(keys) in systems else {}


class _Labels(_WeaverSection):
    type: Literal["simple", "custom", "hybrid"]
    value: list[str] | dict[str, str] = []
    # The keys of `hybrid` labels, from the fork weaver-core-dev
    value_cls_index: str | None = None
    value_cls_names: list[str] = []
    value_custom: dict[str, str] = {}  # regression targets

    @model_validator(mode="before")
    @classmethod
    def _separate_targets(cls, labels: Any) -> Any:
        """Move the custom labels named `target…`, as regression configs name them, to `value_custom`."""
        if not isinstance(labels, dict) or not isinstance(value := labels.get("value"), dict):
            return labels
        targets = {name: text for name, text in value.items() if str(name).startswith("target")}
        others = {name: text for name, text in value.items() if name not in targets}
        return labels | {"value": others or [], "value_custom": targets} if targets else labels


class _Preprocess(_WeaverSection):
    method: str = "manual"
    data_fraction: float = 0.1
    params: dict[str, dict[str, Any]] = {}


class _Weights(_WeaverSection):
    use_precomputed_weights: bool = False
    weight_branches: list[str] = []
    reweight_method: Literal["flat", "ref"] = "flat"
    reweight_basewgt: str | None = None
    reweight_vars: dict[str, list[float]] = {}
    reweight_classes: list[str] = []
    class_weights: list[float] | None = None
    reweight_threshold: float = 10
    reweight_discard_under_overflow: bool = True
    reweight_hists: Any = None  # ignored: weaver's cache of the factors, which jettag fits again


class WeaverConfig(_WeaverSection):
    """A weaver data config, with weaver's keys."""

    selection: str | None = None
    test_time_selection: str | None = None
    new_variables: dict[str, Any] = {}
    preprocess: _Preprocess = _Preprocess()
    inputs: dict[str, _InputGroup] = Field(min_length=1)
    labels: _Labels
    observers: list[str] = []
    monitor_variables: list[str] = []
    weights: _Weights | None = None
    treename: str | None = None  # ignored: jettag finds the tree that has the columns, or asks
    bucketing: Any = None  # ignored: it only reduces padding
    branch_magic: Any = None
    file_magic: Any = None

    @model_validator(mode="after")
    def _check_supported(self) -> WeaverConfig:
        for key in ("branch_magic", "file_magic"):
            if getattr(self, key):
                raise ValueError(f"`{key}` is not supported. Name the columns and classes directly")
        if isinstance(self.labels.value, dict) and len(self.labels.value) > 1:
            raise ValueError("several custom `labels` give a class. Name regression targets `target_NAME`")
        return self

    @cached_property
    def collections(self) -> dict[str, dict[str, _InputGroup]]:
        """The input groups of objects, by collection and then by kind. The constituents come first."""
        collections: dict[str, dict[str, _InputGroup]] = {}
        for group_name, group in self.inputs.items():
            if self._is_per_jet(group_name):
                continue
            prefix, _, kind = group_name.rpartition("_")
            is_conventional = kind in INPUT_KINDS
            if not is_conventional:
                prefix, kind = group_name, self._infer_kind(group_name)
            matches = (
                name
                for name, groups in collections.items()
                if not (is_conventional and kind in groups)
                and any(map(group.describes_same_objects, groups.values()))
            )
            name = re.sub(r"\W", "_", prefix) or "particles"
            groups = collections.setdefault(name if name in collections else next(matches, name), {})
            if kind in groups:
                groups["features"] = group.model_copy(
                    update={"vars": [*getattr(groups.get("features"), "vars", ()), *group.vars]}
                )
            else:
                groups[kind] = group
        # Where the first objects have no vectors, a longer collection with vectors gives the constituents.
        lengths = [group.length or 0 for groups in collections.values() for group in groups.values()]
        for name, groups in collections.items():
            if "vectors" in groups:
                is_longer = (groups["vectors"].length or 0) > lengths[0]
                return {name: groups} | collections if is_longer else collections
        return collections

    @property
    def constituents(self) -> dict[str, _InputGroup]:
        """The input groups of the constituents, by kind. It is empty if all inputs are per-jet."""
        return next(iter(self.collections.values()), {})

    @property
    def classes(self) -> list[str]:
        """The class names in weaver's order. It is empty for a custom label, which does not name them."""
        flags = self.labels.value if isinstance(self.labels.value, list) else []
        flags = flags or self.labels.value_cls_names
        names = [_CLASS_PREFIX.sub("", flag) for flag in flags]
        return names if len({name.casefold() for name in names}) == len(names) else flags

    @property
    def point_indices(self) -> list[int] | None:
        """The index of each of the constituents' `points` among their `features`, if all are among them."""
        if not {"points", "features"} <= self.constituents.keys():
            return None
        points, features = (self.constituents[kind].names for kind in ("points", "features"))
        return list(map(features.index, points)) if set(points) <= set(features) else None

    @cached_property
    def _namespace(self) -> WeaverNamespace:
        namespace = WeaverNamespace(self.new_variables)
        if self._expand_momenta(self.constituents, namespace):
            return namespace
        return WeaverNamespace(self.new_variables, [f"part_{key}" for key in VECTOR_KEYS])

    def is_standardised(self, group: _InputGroup) -> bool:
        """Whether weaver shifts, scales or clips any variable of `group`."""
        features = self._translate_features(group, per_object=True).values()
        return any(feature["clip"] != NO_CLIP for feature in features)

    def check_vectors(self) -> None:
        """Raise JettagError if the constituents have `vectors` that are not four-vectors."""
        if (vectors := self.constituents.get("vectors")) and not vectors.map_momenta():
            raise JettagError(
                f"its vectors, {', '.join(vectors.names)}, are not a four-vector. Map the momenta with "
                "data.columns.px=EXPRESSION, and likewise py, pz and energy; or with pt, eta and phi."
            )

    def translate(self, *, with_momenta: bool = True) -> dict[str, Any]:
        """Return the unvalidated sections of the equivalent tagging config.

        Without `with_momenta`, the mapping leaves out the momenta of the constituents.
        """
        translate = self._namespace.translate
        columns: dict[str, Any] = self._translate_mapping(self.constituents)
        if not with_momenta:
            columns = {key: value for key, value in columns.items() if key == "mask"}
        columns["ntuple_puppi"] = False
        preprocessing: dict[str, Any] = {"features": self._translate_objects(self.constituents)}
        for name in filter(self._is_per_jet, self.inputs):
            features = self._translate_features(self.inputs[name], per_object=False)
            preprocessing["jet_features"] = preprocessing.get("jet_features", {}) | features
        data: dict[str, Any] = {"columns": columns}
        if observers := self.observers or self.monitor_variables:
            data["observers"] = list(map(translate, observers))
        for name, groups in list(self.collections.items())[1:]:
            features = self._translate_objects(groups)
            preprocessing.setdefault("collections", {})[name] = {"features": features}
            expressions = {feature["value"]: feature["value"] for feature in features.values()}
            mapping = self._translate_mapping(groups) | {"features": expressions}
            columns.setdefault("collections", {})[name] = mapping
        if isinstance(self.labels.value, dict):
            columns["label"] = translate(*self.labels.value.values())
        else:
            data["classes"] = list(sort_background_first(self.classes))
            indices = list(map(self.classes.index, data["classes"]))
            if self.labels.value:
                columns["label"] = [translate(self.labels.value[index]) for index in indices]
            elif self.labels.value_cls_index:
                columns |= {"label": translate(self.labels.value_cls_index), "label_values": indices or None}
                data["classes"] = data["classes"] or None
        test_selection = self.test_time_selection or self.selection
        cuts = {"train_cuts": self.selection, "val_cuts": self.selection, "test_cuts": test_selection}
        data |= {key: [translate(cut)] for key, cut in cuts.items() if cut}
        weight = None
        if self.weights and self.weights.use_precomputed_weights:
            weight = "*".join(self.weights.weight_branches)
        elif self.weights:
            weight = self.weights.reweight_basewgt
            data["flatten"] = self._translate_reweighting(self.weights)
        columns["weight"] = translate(weight) if weight else False
        sections = {"data": data, "preprocessing": preprocessing}
        if self.labels.value_custom:
            sections["targets"] = {name: translate(text) for name, text in self.labels.value_custom.items()}
        return sections

    def _is_per_jet(self, group_name: str) -> bool:
        """Whether weaver gives the group one value for each jet. Objects are padded to a `length`."""
        group = self.inputs[group_name]
        prefix = group_name.rpartition("_")[0]
        has_objects = any(f"{prefix}_{kind}" in self.inputs for kind in ("points", "vectors", "mask"))
        return (group.length or 1) == 1 and not has_objects

    def _infer_kind(self, group_name: str) -> str:
        """Return the kind of a group whose name does not end in one of INPUT_KINDS."""
        group = self.inputs[group_name]
        words = [word.removesuffix("s") for word in re.split(r"[\W_]", group_name.lower())]
        if len(group.names) == 1 and ("mask" in words or group.names[0].endswith("_mask")):
            return "mask"
        if {"v", "vector", "p4"} & set(words) or "px" in [
            name[-2:] for name in group.names if group.map_momenta()
        ]:
            return "vectors"
        return "points" if {"point", "coordinate"} & set(words) else "features"

    def _translate_objects(self, groups: dict[str, _InputGroup]) -> dict[str, dict[str, Any]]:
        """Return the features of one collection. Its `points` serve as features if it has no others."""
        group = groups.get("features") or groups.get("points")
        return self._translate_features(group, per_object=True) if group else {}

    def _translate_features(self, group: _InputGroup, *, per_object: bool) -> dict[str, dict[str, Any]]:
        """Return the variables of `group` as unvalidated `Feature` configs, by name."""
        features = {}
        defaults = ["auto" if self.preprocess.method.lower().startswith("auto") else None, 1, -5, 5]
        for name, entry in zip(group.names, group.vars, strict=True):
            settings = entry[1:] if isinstance(entry, list) else []
            center, factor, low, high = (settings + defaults[len(settings) :])[:4]
            if fitted := self.preprocess.params.get(name):
                center, factor, low, high = (fitted.get(key) for key in ("center", "scale", "min", "max"))
            feature: dict[str, Any] = {"center": 0, "scale": 1, "clip": NO_CLIP}
            expression = self._namespace.translate(name, per_object=per_object)
            if center == "auto":
                feature = {"robust": True, "clip": [low, high]}
            elif center is not None:
                try:
                    feature = {"center": float(center), "scale": 1 / abs(float(factor)), "clip": [low, high]}
                except TypeError, ValueError, ZeroDivisionError:
                    raise JettagError(
                        f"`{name}` needs numbers to subtract and multiply by, not {center!r} and {factor!r}."
                    ) from None
                if float(factor) < 0:  # `scale` must be positive
                    expression = f"-({expression})"
                    feature["center"] *= -1
            if center is not None:  # weaver clips an infinity to the limit, whereas `Feature` would give 0
                expression = f"clip({expression}, -1e30, 1e30)"
            features[name] = feature | {"value": expression}
        return features

    @staticmethod
    def _expand_momenta(groups: dict[str, _InputGroup], namespace: WeaverNamespace) -> dict[str, str]:
        """Return the momentum keys of the mapping, or {} if the layout gives the momenta."""
        names = groups["vectors"].map_momenta() if "vectors" in groups else {}
        mapping = {key: namespace.expand(name, per_object=True) for key, name in names.items()}
        return {} if mapping == {key: f"part_{key}" for key in VECTOR_KEYS} else mapping

    def _translate_mapping(self, groups: dict[str, _InputGroup]) -> dict[str, str]:
        """Return the mapping of the momenta and the mask of one collection."""
        mapping = self._expand_momenta(groups, self._namespace)
        if "mask" in groups:
            mask = self._namespace.translate(groups["mask"].names[0], per_object=True)
            mapping |= {} if _ALL_ONES_MASK.fullmatch(mask) else {"mask": mask}
        return mapping

    def _translate_reweighting(self, weights: _Weights) -> dict[str, Any]:
        translate = self._namespace.translate
        return {
            "over": {translate(name): edges for name, edges in weights.reweight_vars.items()},
            "like": "flat" if weights.reweight_method == "flat" else "first",
            "groups": [f"({translate(name)}) == 1" for name in weights.reweight_classes],
            "shares": weights.class_weights or [],
            "percentile": weights.reweight_threshold,
            "outside": "drop" if weights.reweight_discard_under_overflow else "edge",
        }


def read_weaver_config(path: str | Path) -> WeaverConfig:
    """Read and validate the weaver data config at `path`."""
    try:
        with Path(path).open("rb") as stream:
            text = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise JettagError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(text) > MAX_FILE_BYTES or len(text := _REWEIGHT_HISTS.sub(b"", text)) > MAX_PARSED_BYTES:
        raise JettagError(
            f"{path}: is over {MAX_FILE_BYTES:,} bytes, or over {MAX_PARSED_BYTES:,} without its "
            "`reweight_hists`. Give weaver's YAML data config."
        )
    return validate_config(WeaverConfig, parse_yaml(text, path, allow_equal_duplicates=True), path)


def translate_weaver_config(
    config: WeaverConfig, path: str | Path, *, has_momenta: bool = False
) -> dict[str, Any]:
    """Return the sections of a tagging config for `config`. `path` names it in error messages.

    `has_momenta` states that the user maps the momenta, which replace the config's vectors.
    """
    try:
        if not has_momenta:
            config.check_vectors()
        return config.translate(with_momenta=not has_momenta)
    except JettagError as error:
        raise JettagError(f"{path}: {error}") from None
