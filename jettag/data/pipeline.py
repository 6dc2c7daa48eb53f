"""The first half of a model's input pipeline: from raw columns to selected jets with derived variables.

`batching` is the second half, and calls this one. Variations and augmentation act on the raw columns.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from jettag.data.jets import Jets
from jettag.data.kinematics import Array
from jettag.data.preprocessing import CollectionInputs, FeatureEncoder, Preprocessing, list_expressions
from jettag.errors import JettagError
from jettag.expressions.lowering import Namespace, ProgramCompiler
from jettag.expressions.offsets import compute_offsets
from jettag.expressions.primitives import ROW_LENGTH
from jettag.expressions.program import Level, ObjectLayout, PackedLayout, Program

ALLOCATOR_WARMUP_BYTES = 16 << 20

_COMPONENTS = ("energy", "px", "py", "pz")
# The inputs that are not columns: the components of each object's and each jet's momentum, and the counts.
_OBJECT_COMPONENTS = {f"object.{name}": axis for axis, name in enumerate(_COMPONENTS)}
_JET_COMPONENTS = {f"total.{name}": axis for axis, name in enumerate(_COMPONENTS)}
_CONSTITUENT_COUNT = "total.count"
_BUILTIN_LEVELS = {
    **dict.fromkeys(_OBJECT_COMPONENTS, Level.OBJECT),
    **dict.fromkeys((*_JET_COMPONENTS, _CONSTITUENT_COUNT, ROW_LENGTH), Level.ROW),
}
_JET_FORMULAS = {
    "jet_energy": "total.energy",
    "jet_pt": "hypot(total.px, total.py)",
    "jet_eta": "arcsinh(total.pz / jet_pt)",
    "jet_phi": "arctan2(total.py, total.px)",
    "jet_mass": "sqrt(maximum(total.energy**2 - jet_pt**2 - total.pz**2, 0))",
    "jet_nparticles": _CONSTITUENT_COUNT,
}
# The differences of angles come from sinh(a − b) and tan(a − b), so that float32 functions lose no precision.
_FORMULAS = _JET_FORMULAS | {
    **{f"part_{name}": f"object.{name}" for name in _COMPONENTS},
    "part_pt": "hypot(part_px, part_py)",
    "part_eta": "arcsinh(part_pz / part_pt)",
    "part_phi": "arctan2(part_py, part_px)",
    "part_deta": "arcsinh((part_pz * hypot(jet_pt, total.pz) - hypot(part_pt, part_pz) * total.pz)"
    " / (part_pt * where(total.pz < 0, -jet_pt, jet_pt)))",
    "part_dphi": "arctan2(part_py * total.px - part_px * total.py, part_px * total.px + part_py * total.py)",
}
_LEVELS = {"jet": Level.ROW, "constituent": Level.OBJECT, "other": None}


@dataclass(frozen=True)
class RawInputs:
    """The arrays that a program reads, in NumPy or torch. `features` and `p4` have the shape of `layout`."""

    layout: ObjectLayout
    p4: Array  # (..., 4) of the constituents, or of a collection's items
    features: Mapping[str, Array]
    columns: Mapping[str, Array]
    jets: Any  # has the `totals` (jets, 4) and `counts` (jets,) of the constituents

    def get_input(self, name: str, level: Level) -> Array:
        if name in _OBJECT_COMPONENTS:
            return self.p4[..., _OBJECT_COMPONENTS[name]]
        if name in _JET_COMPONENTS:
            return self.jets.totals[:, _JET_COMPONENTS[name]]
        if name in _BUILTIN_LEVELS:
            return self.jets.counts
        arrays, option = (self.features, "features") if level == Level.OBJECT else (self.columns, "keep")
        if name not in arrays:
            raise JettagError(f"The jets lack the model's input `{name}`. Read them with {option}=.")
        return arrays[name]


def build_namespace(inputs: Preprocessing | CollectionInputs) -> Namespace:
    """Return the meaning of the names in the expressions of `inputs`."""
    formulas = _JET_FORMULAS if isinstance(inputs, CollectionInputs) and not inputs.momenta else _FORMULAS

    def find_formula(name: str) -> str | None:
        return None if name.startswith("Jet_") else formulas.get(name.lower())  # NanoAOD stores `Jet_pt`

    def get_level(name: str) -> Level | None:
        if name in _BUILTIN_LEVELS:
            return _BUILTIN_LEVELS[name]
        if isinstance(inputs, CollectionInputs):  # the reader repeats a per-jet column for each item
            raise KeyError(name)
        return _LEVELS[inputs.column_levels.get(name) or get_conventional_level(name)]

    return Namespace(find_formula, get_level, inputs.definitions)


def get_conventional_level(name: str) -> str:
    """Return `constituent` or `jet` if the prefix of the column `name` implies it, and otherwise ""."""
    stem = name.removeprefix("stored.").removeprefix("file.")
    return (
        {"part": "constituent", "jet": "jet"}.get(stem.partition("_")[0], "") if stem.isidentifier() else ""
    )


class DerivedVariables:
    """Computes the per-object `features` and per-jet `columns`, which are expressions, from raw columns."""

    def __init__(
        self, inputs: Preprocessing | CollectionInputs, features: Sequence[str], columns: Sequence[str] = ()
    ) -> None:
        self.features = list(dict.fromkeys(features))
        self.columns = list(dict.fromkeys(columns))
        compiler = ProgramCompiler(build_namespace(inputs))
        for expressions, level in ((self.features, Level.OBJECT), (self.columns, Level.ROW)):
            for expression in expressions:
                compiler.add_output(expression, level)
        self.program = compiler.build_program()
        self.raw_features = _list_inputs([self.program], Level.OBJECT)
        self.raw_columns = _list_inputs([self.program], Level.ROW)

    def has_inputs(self, jets: Jets) -> bool:
        """Whether `jets` have all the raw columns that the expressions need."""
        return jets.features.keys() >= set(self.raw_features) and jets.columns.keys() >= set(self.raw_columns)

    @cached_property
    def without_features(self) -> DerivedVariables:
        """A copy that computes only the `columns`."""
        variables = copy(self)
        variables.features = []
        variables.program = Program.build_pruned(
            self.program.steps, self.program.outputs[len(self.features) :]
        )
        return variables

    def evaluate(self, raw: RawInputs) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return the values of `features` and of `columns`, by expression."""
        if not self.program.outputs:
            return {}, {}
        values = self.program.run(raw.get_input, raw.layout)
        feature_values = dict(zip(self.features, values, strict=False))
        return feature_values, dict(zip(self.columns, values[len(self.features) :], strict=True))


class InputPipeline:
    """The compiled cuts and expressions of `preprocessing`."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        # Once glibc has freed a block of this size, it reuses smaller ones instead of returning them to the
        # system. Otherwise page faults take longer than the arithmetic of a batch.
        np.empty(ALLOCATOR_WARMUP_BYTES if preprocessing.features else 0, np.uint8)
        self._extra_variables: dict[object, DerivedVariables] = {}
        self.members = [get_pipeline(member) for member in preprocessing.members]
        self.cuts: list[Program] = []
        for cut in preprocessing.cuts:
            compiler = ProgramCompiler(build_namespace(preprocessing))
            compiler.add_output(cut, Level.OBJECT, boolean=True)
            self.cuts.append(compiler.build_program())
        self.variables = DerivedVariables(
            preprocessing,
            list_expressions(preprocessing.features),
            list_expressions(preprocessing.jet_features),
        )
        self.encoder = FeatureEncoder(preprocessing.features)
        self.jet_encoder = FeatureEncoder(preprocessing.jet_features)
        self.collections = {
            name: DerivedVariables(inputs, list_expressions(inputs.features))
            for name, inputs in preprocessing.collections.items()
        }

    @cached_property
    def raw_features(self) -> list[str]:
        """The per-constituent columns that the pipeline reads, besides the momenta."""
        return self._list_raw_columns(Level.OBJECT)

    @cached_property
    def raw_columns(self) -> list[str]:
        """The per-jet columns that the pipeline reads."""
        return self._list_raw_columns(Level.ROW)

    @cached_property
    def raw_collections(self) -> dict[str, list[str]]:
        """The per-item columns that the pipeline reads, besides the momenta, by collection."""
        pipelines = self, *self.members
        return {
            name: _list_inputs([pipeline.collections[name].program for pipeline in pipelines], Level.OBJECT)
            for name in self.collections
        }

    @cached_property
    def reader_expressions(self) -> list[str]:
        """The raw columns that depend on the momenta, such as `sum(sv_pt > 0.1 * jet_pt)`.

        They involve another list, so only the reader can evaluate them, after the cuts of `selection`.
        """
        namespace = build_namespace(self.preprocessing)
        texts = *self.raw_features, *self.raw_columns
        return [text for text in texts if any(map(namespace.is_computed, namespace.list_names(text)))]

    def check_recomputable(self, cause: str) -> None:
        """Raise if `cause`, such as "`augment`", changes the momenta that `reader_expressions` depend on."""
        for text in self.reader_expressions:
            raise JettagError(
                f"The input `{text}` combines another list with the constituents' momenta, so it cannot be "
                f"recomputed for {cause}. Use the file's own kinematics in it, such as `stored.jet_pt`, or "
                "train with that list as a collection."
            )

    @cached_property
    def has_cuts(self) -> bool:
        """Whether the model, or a member of it, has cuts on constituents."""
        return bool(self.cuts) or any(member.has_cuts for member in self.members)

    @property
    def runs_on_device(self) -> bool:
        """Whether `device_batching` can replace `build_batch`."""
        programs = self.variables.program, *self.cuts
        return not (self.members or self.collections or any(program.needs_numpy for program in programs))

    @cached_property
    def selection(self) -> Preprocessing | None:
        """The part of the preprocessing that the cuts depend on, or None if there are no cuts."""
        if not self.has_cuts:
            return None
        fields = self.preprocessing.model_dump(include={"cuts", "definitions", "column_levels"})
        return Preprocessing(
            **fields, members=[member.selection for member in self.members if member.selection]
        )

    def get_variables(self, features: Sequence[str] = (), columns: Sequence[str] = ()) -> DerivedVariables:
        """Return the compiled expressions `features` and `columns`, such as targets, of the same model."""
        if (key := (tuple(features), tuple(columns))) not in self._extra_variables:
            self._extra_variables[key] = DerivedVariables(self.preprocessing, features, columns)
        return self._extra_variables[key]

    def evaluate(self, jets: Jets, variables: DerivedVariables) -> Jets:
        """Return raw `jets` with the values of `variables` after the cuts, keyed by expression.

        The jets keep all their constituents. Features are NaN for those that fail the cuts.
        """
        if not variables.program.outputs:
            return jets
        mask = self.compute_mask(jets)
        raw = build_raw_inputs(select_constituents(jets, mask))
        feature_values, column_values = variables.evaluate(raw)
        for name, values in feature_values.items() if self.cuts else ():
            feature_values[name] = np.full(len(mask), np.nan)
            feature_values[name][mask] = values
        return replace(jets, features=feature_values, columns=column_values)

    def recompute_columns(self, jets: Jets, expressions: Sequence[str]) -> Jets:
        """Apply the cuts, and update those `expressions` among `jets.columns` that depend on the momenta.

        One that also needs a raw column which `jets` lack keeps its values.
        """
        namespace = build_namespace(self.preprocessing)
        computed = [
            text for text in expressions if any(map(namespace.is_computed, namespace.list_names(text)))
        ]
        computed = [text for text in computed if self.get_variables(columns=[text]).has_inputs(jets)]
        selected = self.select(jets)
        columns = self.get_variables(columns=computed).evaluate(build_raw_inputs(selected))[1]
        return replace(selected, columns={**jets.columns, **columns})

    def compute_mask(self, jets: Jets) -> np.ndarray:
        """Return the mask (constituents,) of those that pass the cuts.

        Each cut sees the jet's kinematics after the earlier cuts.
        """
        mask = np.ones(len(jets.p4), bool)
        for index, cut in enumerate(self.cuts):
            raw = build_raw_inputs(select_constituents(jets, mask) if index else jets)
            mask[mask.copy()] = cut.run(raw.get_input, raw.layout)[0]
        return mask

    def find_empty_jets(self, jets: Jets, mask: np.ndarray) -> np.ndarray:
        """Return the mask (jets,) of those whose constituents all fail the cuts, given `compute_mask`."""
        is_empty = (np.diff(compute_offsets(mask)[jets.offsets]) == 0) & (jets.counts > 0)
        for member in self.members:
            is_empty |= member.find_empty_jets(jets, member.compute_mask(jets))
        return is_empty

    def select(self, jets: Jets) -> Jets:
        """Return `jets` without the constituents that fail the cuts."""
        return select_constituents(jets, self.compute_mask(jets)) if self.cuts else jets

    def derive(self, selected: Jets, *, with_features: bool = True) -> Jets:
        """Return the jets from `select` with the values of all expressions in place of the raw columns."""
        if not (self.variables.program.outputs or self.collections):
            return selected
        own_variables = self.variables if with_features else self.variables.without_features
        features, columns = own_variables.evaluate(build_raw_inputs(selected))
        collections = {}
        for name, variables in self.collections.items():
            if (items := selected.collections.get(name)) is None:
                raise JettagError(f"The jets lack the model's input `{name}`. Read them with collections=.")
            layout = PackedLayout(items.offsets, items.counts)
            raw = RawInputs(layout, items.p4, items.features, selected.columns, selected)
            collections[name] = replace(items, features=variables.evaluate(raw)[0])
        return replace(selected, features=features, columns=columns, collections=collections)

    def _list_raw_columns(self, level: Level) -> list[str]:
        names = _list_inputs([self.variables.program, *self.cuts], level)
        for member in self.members:
            names += member._list_raw_columns(level)
        return list(dict.fromkeys(names))


def _list_inputs(programs: Sequence[Program], level: Level) -> list[str]:
    names = (name for program in programs for name in program.list_inputs(level))
    return [name for name in dict.fromkeys(names) if name not in _BUILTIN_LEVELS]


def build_raw_inputs(jets: Jets) -> RawInputs:
    """Return the inputs of expressions on the constituents of `jets`."""
    return RawInputs(PackedLayout(jets.offsets, jets.counts), jets.p4, jets.features, jets.columns, jets)


def get_pipeline(preprocessing: Preprocessing) -> InputPipeline:
    """Return the pipeline of `preprocessing`, which is compiled on the first call."""
    return _get_pipeline_by_id(id(preprocessing), preprocessing)


@lru_cache(maxsize=256)
def _get_pipeline_by_value(preprocessing: Preprocessing) -> InputPipeline:
    return InputPipeline(preprocessing)


@lru_cache(maxsize=256)
def _get_pipeline_by_id(_object_id: int, preprocessing: Preprocessing) -> InputPipeline:
    """A hit in this cache has the same object as its key, so it compares no features."""
    return _get_pipeline_by_value(preprocessing)


def derive_inputs(jets: Jets, preprocessing: Preprocessing) -> Jets:
    """Apply the cuts of `preprocessing` to raw `jets`, and compute its features, keyed by expression."""
    pipeline = get_pipeline(preprocessing)
    return pipeline.derive(pipeline.select(jets))


def select_constituents(jets: Jets, mask: np.ndarray) -> Jets:
    """Return `jets` with only the constituents for which `mask` (constituents,) is true."""
    if mask.all():
        return jets
    rows = np.flatnonzero(mask)
    features = {name: values.take(rows) for name, values in jets.features.items()}
    return replace(
        jets, p4=jets.p4.take(rows, axis=0), offsets=rows.searchsorted(jets.offsets), features=features
    )
