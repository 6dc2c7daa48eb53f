"""Decide which keys of the mapping that a model was trained with apply to another file."""

from dataclasses import replace

from jettag.io.table import Table
from jettag.reading.column_mapping import MOMENTUM_KEYS, STRUCTURE_KEYS, ColumnMapping
from jettag.reading.decoding.names import NameResolver
from jettag.reading.decoding.truth import find_jet_radius
from jettag.reading.detection.labels import find_one_hot_columns
from jettag.reading.detection.proposals import has_unclustered_events, propose_layouts
from jettag.reading.layouts.layout import Layout, is_same_collection


def resolve_mapping(table: Table, user_mapping: ColumnMapping, saved_mapping: ColumnMapping) -> ColumnMapping:
    """Return `user_mapping` merged over those keys of a model's `saved_mapping` that apply to `table`."""
    if user_mapping.get_expressions(*MOMENTUM_KEYS):
        return ColumnMapping(correct_dz_error=saved_mapping.correct_dz_error).merge(user_mapping)
    if user_mapping.label is not None:
        saved_mapping = saved_mapping.unset("label_values")
    return _filter_saved_mapping(table, saved_mapping).merge(user_mapping)


def _filter_saved_mapping(table: Table, saved: ColumnMapping) -> ColumnMapping:
    required = saved.get_expressions(*MOMENTUM_KEYS, *STRUCTURE_KEYS, "scale").values()
    if saved == ColumnMapping() or not table.has_columns(*required):
        return ColumnMapping()
    saved = saved.unset_file_specific_keys()
    dropped = []
    layouts = [Layout("", saved)]
    if not saved.get_expressions(*MOMENTUM_KEYS):
        needs_clustering = bool(saved.cluster) and has_unclustered_events(table)
        layouts = propose_layouts(table, for_clustering=needs_clustering)
        dropped += ["units", "beams", "check", *_list_unmatched_selectors(table, saved, layouts)]
        if not needs_clustering:
            dropped += ["cluster", "min_pt"]

    layouts = [
        item for item in layouts if is_same_collection(saved.jets or "", item.jet_collection)
    ] or layouts
    resolver = NameResolver.from_layout(table, layouts[0] if layouts else Layout("", ColumnMapping()))
    radius = resolver.jet_radius or find_jet_radius("", saved.cluster)
    resolver = replace(resolver, aliases=saved.features, jet_radius=radius)
    features = {name: text for name, text in saved.features.items() if resolver.try_resolve(text)}
    resolver = replace(resolver, aliases=features)
    if saved.mask and not resolver.try_resolve(saved.mask, per_object=True):
        dropped.append("mask")
    if saved.weight and not resolver.try_resolve(saved.weight):
        dropped.append("weight")
    label_columns = [saved.label] if isinstance(saved.label, str) else saved.label or []
    if not (find_one_hot_columns(table, saved.label) or all(map(resolver.try_resolve, label_columns))):
        dropped += ["label", "label_values"]
    collections = {
        name: mapping
        for name, mapping in saved.collections.items()
        if table.has_columns(*mapping.get_expressions(*MOMENTUM_KEYS, *STRUCTURE_KEYS).values())
    }
    return saved.unset(*dropped).model_copy(update={"features": features, "collections": collections})


def _list_unmatched_selectors(table: Table, saved: ColumnMapping, layouts: list[Layout]) -> list[str]:
    """Return which of the keys `jets` and `particles` name nothing in `table`."""
    keys = []
    if saved.jets and not table.has_columns(saved.jets):
        collections = [layout.jet_collection or layout.particle_collection for layout in layouts]
        if not any(is_same_collection(saved.jets, name) for name in collections):
            keys.append("jets")
    if not any(is_same_collection(saved.particles or "", layout.particle_collection) for layout in layouts):
        keys.append("particles")
    return keys
