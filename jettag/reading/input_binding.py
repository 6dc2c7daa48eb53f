"""Record in a model's preprocessing what its expressions mean in the file that it is trained on.

An alias, or a column that holds the momenta, would go stale when a variation changes the momenta. So each
becomes a definition in terms of the kinematics, which the input pipeline computes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from jettag.data.pipeline import build_namespace, get_conventional_level
from jettag.data.preprocessing import CollectionInputs, Preprocessing, list_expressions
from jettag.errors import JettagError
from jettag.expressions.parser import quote_name
from jettag.expressions.ragged import Column, Ragged
from jettag.reading.column_mapping import GEV_PER_UNIT, ColumnMapping
from jettag.reading.decoding.context import EvaluationContext
from jettag.reading.decoding.names import Binding, ResolvedExpression
from jettag.reading.reader import JetFile

# By the center of the range of a stored φ.
PHI_FORMULAS = {0: "part_phi", np.pi: f"where(part_phi < 0, part_phi + {2 * np.pi}, part_phi)"}
PHI_TOLERANCE = 0.01  # for values that were stored with few bits


def bind_to_mapping(
    preprocessing: Preprocessing, mapping: ColumnMapping, expressions: Sequence[str] = ()
) -> tuple[Preprocessing, ColumnMapping]:
    """Add the definitions that `mapping` gives to the names in `preprocessing` and in `expressions`.

    A `mask` on the kinematics moves from the mapping to the cuts, unless it precedes clustering.
    """
    if mapping.mask and not mapping.cluster:
        namespace = replace(build_namespace(preprocessing), definitions=mapping.features)
        if any(map(namespace.find_formula, namespace.list_names(mapping.mask))):
            preprocessing, mapping = prepend_mask_cut(preprocessing, mapping.mask), mapping.unset("mask")
    aliases = {name: collection.features for name, collection in mapping.collections.items()}
    candidates = _define_momentum_columns(mapping) | mapping.features
    return _add_definitions(preprocessing, candidates, aliases, expressions), mapping


def check_aliases(mapping: ColumnMapping, preprocessing: Preprocessing, saved: ColumnMapping) -> None:
    """Raise JettagError if the user's `mapping` redefines a name that the input pipeline computes."""
    for name, text in mapping.features.items():
        namespace = build_namespace(preprocessing)
        is_used = any(name in namespace.list_names(item) for item in _list_texts(preprocessing, ()))
        is_computed = namespace.is_computed(name) or namespace.find_formula(name)
        if is_used and is_computed and text not in (name, saved.features.get(name)):
            raise JettagError(
                f"The mapping has features.{name}={text}, but the model computes `{name}` from the momenta. "
                "Remove that key."
            )


def prepend_mask_cut(preprocessing: Preprocessing, mask: str) -> Preprocessing:
    """Return a copy of `preprocessing` whose first cut is the `mask` of a column mapping."""
    members = [prepend_mask_cut(member, mask) for member in preprocessing.members]
    cuts = list(dict.fromkeys([f"({mask}) > 0", *preprocessing.cuts]))
    return preprocessing.model_copy(update={"members": members} if members else {"cuts": cuts})


def bind_to_file(
    preprocessing: Preprocessing, file: JetFile, expressions: Sequence[str] = ()
) -> Preprocessing:
    """Add the constituent cuts, definitions and column levels of `file`.

    `file` was opened with every expression of `preprocessing`, and with `expressions`.
    """
    plan = file.plan
    if (context := file.read_first_block()) is None:
        return preprocessing
    cuts = list(dict.fromkeys([*preprocessing.cuts, *plan.list_constituent_cuts(context)]))
    bindings = dict(_iter_bindings([*plan.cuts, *plan.jet_columns.values(), *plan.features.values()]))
    collections = {}
    collection_aliases = {}
    for name, inputs in preprocessing.collections.items():
        reader = plan.collections[name]
        momenta = bool(reader.decoder.momenta) if inputs.momenta is None else inputs.momenta
        collections[name] = inputs.model_copy(update={"momenta": momenta, "definitions": {}})
        collection_aliases[name] = _list_aliases(dict(_iter_bindings(reader.features)))
    special_names = {name: quote_name(name) for name in bindings if quote_name(name) != name}
    update = {"cuts": cuts, "collections": collections, "definitions": {}}
    candidates = special_names | _list_aliases(bindings) | _define_momentum_columns(file.columns)
    candidates |= _define_phi_column(file.columns, bindings, context)
    bound = _add_definitions(
        preprocessing.model_copy(update=update), candidates, collection_aliases, expressions
    )

    namespace = build_namespace(bound)
    levels = {}
    for name in (name for text in _list_texts(bound, expressions) for name in namespace.list_names(text)):
        if name in bindings and not namespace.is_computed(name):
            column = context.evaluate_name(name, bindings[name])
            levels[name] = _classify_column(column, context.association.counts)
    levels = {name: level for name, level in levels.items() if level != get_conventional_level(name)}
    return bound.model_copy(update={"column_levels": levels})


def _list_texts(preprocessing: Preprocessing, expressions: Sequence[str]) -> list[str]:
    features = map(list_expressions, (preprocessing.features, preprocessing.jet_features))
    return [*preprocessing.cuts, *(text for texts in features for text in texts), *expressions]


def _add_definitions(
    preprocessing: Preprocessing,
    candidates: Mapping[str, str],
    collection_aliases: Mapping[str, Mapping[str, str]],
    expressions: Sequence[str],
) -> Preprocessing:
    collections = {
        name: _select_definitions(inputs, collection_aliases.get(name, {}), list_expressions(inputs.features))
        for name, inputs in preprocessing.collections.items()
    }
    bound = _select_definitions(preprocessing, candidates, _list_texts(preprocessing, expressions))
    return bound.model_copy(update={"collections": collections})


def _select_definitions[Inputs: (Preprocessing, CollectionInputs)](
    inputs: Inputs, candidates: Mapping[str, str], texts: Sequence[str]
) -> Inputs:
    """Add to `inputs.definitions` those `candidates` that `texts` use, and that the reader cannot supply."""
    namespace = replace(build_namespace(inputs), definitions={**candidates, **inputs.definitions})
    definitions = dict(inputs.definitions)
    for name in (name for text in texts for name in namespace.list_names(text)):
        if name not in candidates or name in definitions:
            continue
        if namespace.is_computed(name) or namespace.find_formula(name):
            definitions[name] = candidates[name]
        elif quote_name(name) != name:  # the parser must know a name such as `jets/pt`
            definitions[name] = quote_name(name)
    return inputs.model_copy(update={"definitions": definitions})


def _define_momentum_columns(mapping: ColumnMapping) -> dict[str, str]:
    """Return each stored momentum component except φ in terms of the kinematics."""
    divisors = [] if mapping.units in (None, "GeV") else [str(GEV_PER_UNIT[str(mapping.units)])]
    divisors += [f"({mapping.scale})"] if mapping.scale else []
    definitions = {}
    for key, column in mapping.get_expressions("px", "py", "pz", "pt", "eta", "energy").items():
        if not column.startswith("file."):
            formula = " / ".join([f"part_{key}", *(() if key == "eta" else divisors)])
            definitions[_get_stored_name(key, column)] = formula
    return definitions


def _define_phi_column(
    mapping: ColumnMapping, bindings: Mapping[str, Binding], context: EvaluationContext
) -> dict[str, str]:
    """Return the stored φ in terms of the kinematics, if its values in `context` have a standard range."""
    name = _get_stored_name("phi", mapping.phi or "")
    if name not in bindings or name.startswith("file."):
        return {}
    column = context.evaluate_name(name, bindings[name])
    if isinstance(column, Ragged) and isinstance(column.values, np.ndarray):
        for center, formula in PHI_FORMULAS.items():
            if (abs(column.values - center) < np.pi + PHI_TOLERANCE).all():
                return {name: formula}
    return {}


def _get_stored_name(key: str, column: str) -> str:
    return f"stored.{column}" if column.lower() == f"part_{key}" else column


def _iter_bindings(expressions: Iterable[ResolvedExpression]) -> Iterator[tuple[str, Binding]]:
    """Yield the bindings of `expressions`, each after those that it refers to."""
    for expression in expressions:
        for name, binding in expression.bindings.items():
            if isinstance(binding, ResolvedExpression):
                yield from _iter_bindings([binding])
            yield name, binding


def _list_aliases(bindings: Mapping[str, Binding]) -> dict[str, str]:
    texts = {name: item for name, item in bindings.items() if isinstance(item, str)}
    texts |= {
        name: item.expression.text for name, item in bindings.items() if isinstance(item, ResolvedExpression)
    }
    return {name: text for name, text in texts.items() if text not in (name, name.removeprefix("stored."))}


def _classify_column(column: Column, constituent_counts: np.ndarray) -> str:
    if isinstance(column, np.ndarray) and column.shape[1:] in ((), (1,)):
        return "jet"
    if isinstance(column, Ragged) and column.ndim == 2 and np.array_equal(column.counts, constituent_counts):
        return "constituent"
    return "other"
