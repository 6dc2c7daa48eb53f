"""Scoring of awkward arrays, dask-awkward arrays, and the jet collections of coffea's NanoEvents."""

from collections.abc import Callable, Sequence
from typing import Any

import awkward as ak
import numpy as np
from awkward.typetracer import length_zero_if_typetracer

from jettag.errors import JettagError
from jettag.expressions.parser import Expression
from jettag.reading.column_mapping import parse_column_mapping
from jettag.reading.nanoevents import SELECTION_BRANCH, BranchTable, is_jet_collection

# From (data, reading options) to the outputs (an array or a dict of arrays, with a row per jet), and the
# number of jets in each event if the rows of the data are events.
PredictFunction = Callable[[Any, Any], tuple[Any, np.ndarray | None]]


def predict_awkward(jets: Any, predict: PredictFunction, options: Any, jet_columns: Sequence[str]) -> Any:
    """Apply `predict` to an awkward or dask-awkward array, and keep its nesting in events.

    `options` are the reading options, and `jet_columns` the per-jet expressions that the model reads.
    """
    if type(jets).__module__.startswith("dask_awkward"):
        return _predict_partitions(jets, predict, options, jet_columns)
    if is_jet_collection(jets):
        return _predict_collection(jets, jets._events(), predict, options, jet_columns)
    values, jets_per_event = predict(jets, options)
    return values if jets_per_event is None else ak.unflatten(ak.Array(values), jets_per_event)


def _predict_partitions(jets: Any, predict: PredictFunction, options: Any, jet_columns: Sequence[str]) -> Any:
    """Return a lazy dask array. dask first runs a partition on typetracers, to find the branches it reads."""

    def predict_partition(jets: Any, events: Any = None) -> Any:
        if events is None:
            result = ak.Array(predict_awkward(length_zero_if_typetracer(jets), predict, options, jet_columns))
        else:
            result = _predict_collection(jets, events, predict, options, jet_columns)
        is_typetracer = not jets.layout.backend.nplike.known_data
        return ak.Array(result.layout.to_typetracer(forget_length=True)) if is_typetracer else result

    events = [jets._events()] if is_jet_collection(jets._meta) else []
    if events and events[0].npartitions != jets.npartitions:
        raise JettagError(
            f"The jets have {jets.npartitions} partitions, but their events have {events[0].npartitions}. "
            "Score the jets before repartitioning them."
        )
    meta = predict_partition(*(array._meta for array in (jets, *events)))
    return jets.map_partitions(predict_partition, *events, label="jettag", meta=meta)


def _predict_collection(
    jets: Any, events: Any, predict: PredictFunction, options: Any, jet_columns: Sequence[str]
) -> Any:
    """Return the outputs for `jets`, which are any selection of a collection of `events`, in their shape."""
    mapping = parse_column_mapping(options.get("columns"))
    expressions = [*jet_columns, *mapping.get_expressions("jet_scale").values()]
    branches = {branch for expression in expressions for branch in Expression.parse(expression).names}
    fields = {branch.partition("_")[2] for branch in branches}.union(branches).intersection(jets.fields)
    table = BranchTable(jets, events, fields)
    cuts = options.get("cuts") or ()
    options = options | {
        "columns": parse_column_mapping({"jets": table.collection}).merge(mapping),
        "cuts": [*([cuts] if isinstance(cuts, str) else cuts), SELECTION_BRANCH],
    }
    values, _ = predict(table, options)
    return _unflatten_like(ak.Array(values)[table.indices], length_zero_if_typetracer(jets.eta))


def _unflatten_like(values: Any, template: Any) -> Any:
    """Replace the numbers of `template` by the flat `values`, keeping its lists and its missing entries."""

    def replace_leaf(layout: Any, **_: Any) -> Any:
        return values.layout if layout.is_numpy else None

    template = ak.without_parameters(ak.to_packed(template))
    return ak.Array(ak.transform(replace_leaf, template, highlevel=False))
