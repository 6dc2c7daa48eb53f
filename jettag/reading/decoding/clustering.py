"""Cluster whole events into jets with FastJet."""

import numpy as np

from jettag.data.jets import Jets
from jettag.errors import JettagError
from jettag.expressions.offsets import compute_offsets, expand_ranges
from jettag.reading.column_mapping import parse_jet_definition

DEFAULT_MIN_PT = 200.0  # GeV


def cluster_events(events: Jets, definition: str, min_pt: float | None) -> tuple[np.ndarray, ...]:
    """Cluster each row of `events` with a `definition` such as `antikt:0.8`, keeping jets above `min_pt` GeV.

    Return the constituents' indices into `events.p4`, the constituent count of each jet, and the jet count
    of each event. The jets of an event are ordered by decreasing pT.
    """
    if not np.isfinite(events.p4).all():
        raise JettagError("an event has a momentum that is not finite. Exclude it with a `mask`.")
    if not len(events.p4):
        return np.empty(0, np.int64), np.empty(0, np.int64), np.zeros(len(events), np.int64)
    try:
        import fastjet
    except ImportError:
        raise JettagError("clustering needs the fastjet package. Run `pip install fastjet`.") from None
    import awkward as ak

    fastjet._swig.ClusterSequence.set_fastjet_banner_stream(None)  # it would print to the command's output
    algorithm, radius = parse_jet_definition(definition)
    energy, px, py, pz = np.ascontiguousarray(events.p4.T, np.float64)
    sequence = fastjet.ClusterSequence(
        ak.unflatten(ak.zip({"E": energy, "px": px, "py": py, "pz": pz}), events.counts),
        fastjet.JetDefinition(getattr(fastjet, f"{algorithm}_algorithm"), radius),
    )
    constituents = sequence.constituent_index(DEFAULT_MIN_PT if min_pt is None else min_pt)
    jets_per_event = ak.to_numpy(ak.num(constituents))
    counts = ak.to_numpy(ak.flatten(ak.num(constituents, axis=2)))
    event_index = np.repeat(np.arange(len(events)), jets_per_event)
    indices = ak.to_numpy(ak.ravel(constituents)).astype(np.int64)
    indices += events.offsets[event_index].repeat(counts)
    jets = Jets(events.p4[indices], compute_offsets(counts))
    order = np.lexsort((-jets.total_pt, event_index))
    return indices[expand_ranges(jets.offsets[order], counts[order])], counts[order], jets_per_event
