"""From generated events to labelled jets, in JetClass's layout."""

from collections.abc import Mapping
from typing import NamedTuple

import awkward as ak
import numpy as np

from jettag.simulation.config import GeneratorRun

MAX_ETA = 2.0
MOMENTUM = ["px", "py", "pz", "E"]
IMPACT_PARAMETERS = ("d0val", "d0err", "dzval", "dzerr")


class Events(NamedTuple):
    """Three arrays of events × particles, each with the fields MOMENTUM (in GeV) and `pid`."""

    particles: ak.Array  # the input of clustering, with `charge`, and IMPACT_PARAMETERS after a detector
    products: ak.Array  # of the hard process and of its resonances' decays
    parents: ak.Array  # those resonances


def to_vectors(array: ak.Array) -> ak.Array:
    import vector

    return ak.with_name(array, "Momentum4D", behavior=vector.backends.awkward.behavior)


def find_leading_jets(
    particles: ak.Array, run: GeneratorRun
) -> tuple[ak.Array, ak.Array, np.ndarray, ak.Array]:
    """Return each event's hardest jets above the lowest pT, and their constituents, events and ranks."""
    import fastjet

    min_pt, radius = run.pt_range[0], run.config.radius
    particles = particles[abs(particles.eta) < MAX_ETA + 2 * radius]
    definition = fastjet.JetDefinition(fastjet.antikt_algorithm, radius)
    sequence = fastjet.ClusterSequence(particles[MOMENTUM], definition)
    jets = to_vectors(sequence.inclusive_jets(min_pt))
    leading = ak.argsort(jets.pt, ascending=False)[:, : 1 if run.config.leading_only else 2]
    event_index = np.repeat(np.arange(len(jets)), ak.num(leading))
    indices = sequence.constituent_index(min_pt)[leading]
    constituents = particles[ak.flatten(indices, axis=2)]
    constituents = ak.unflatten(ak.flatten(constituents), ak.flatten(ak.num(indices, axis=2)))
    return ak.flatten(jets[leading]), constituents, event_index, ak.flatten(ak.local_index(leading))


def cluster_and_match(events: Events, run: GeneratorRun) -> ak.Array:
    """Return the jets that have the run's class and pT. Their `event` is an index into `events`."""
    max_pt, radius = run.pt_range[1], run.config.radius
    particles, products, parents = map(to_vectors, events)
    jets, constituents, event_index, jet_rank = find_leading_jets(particles, run)
    products = products[event_index]
    contained_codes = abs(products.pid[products.deltaR(jets) < radius])
    mask = (jets.pt < max_pt) & (abs(jets.eta) < MAX_ETA)
    for codes, count in run.process.required_products:
        mask = mask & (sum(ak.sum(contained_codes == code, axis=1) for code in codes) == count)
    candidates = products
    if run.process.parents:
        parents = parents[event_index]
        candidates = parents[sum(abs(parents.pid) == code for code in run.process.parents) > 0]
    mask = ak.to_numpy(mask & (ak.num(candidates) > 0))
    jets, candidates, event_index = (array[mask] for array in (jets, candidates, event_index))
    truth = ak.drop_none(candidates[ak.argmin(candidates.deltaR(jets), axis=1, keepdims=True)])[:, 0]
    constituents = constituents[mask]
    constituents = constituents[ak.argsort(constituents.pt, ascending=False)]
    return _build_columns(jets, constituents, truth, event=event_index, jet_rank=jet_rank[mask])


def _build_columns(jets: ak.Array, constituents: ak.Array, truth: ak.Array, **indices: ak.Array) -> ak.Array:
    impact_parameters = [name for name in IMPACT_PARAMETERS if name in constituents.fields]
    stored = ["px", "py", "pz", "energy", *impact_parameters]
    floats = {f"part_{name}": getattr(constituents, name) for name in stored}
    floats["part_deta"] = (constituents.eta - jets.eta) * np.sign(jets.eta)
    floats["part_dphi"] = constituents.deltaphi(jets)
    floats |= {f"jet_{name}": getattr(jets, name) for name in ("pt", "eta", "phi", "energy")}
    floats["jet_mass"] = np.maximum(jets.mass, 0)
    floats |= {"truth_pt": truth.pt, "truth_mass": np.maximum(truth.mass, 0)}
    code = abs(constituents.pid)
    is_charged = constituents.charge != 0
    flags = {
        "part_charge": constituents.charge,
        "part_isChargedHadron": is_charged & (code != 11) & (code != 13),
        "part_isNeutralHadron": ~is_charged & (code != 22),
        "part_isPhoton": code == 22,
        "part_isElectron": code == 11,
        "part_isMuon": code == 13,
    }
    integers = {"part_pid": constituents.pid, "truth_pid": truth.pid, "jet_nparticles": ak.num(constituents)}
    return cast_columns((floats, np.float32), (flags, np.int8), (integers | indices, np.int32))


def cast_columns(*groups: tuple[Mapping[str, ak.Array], type]) -> ak.Array:
    """Return one array with the columns of all `groups`, which are pairs of columns and their dtype."""
    columns = {
        name: ak.values_astype(array, dtype) for group, dtype in groups for name, array in group.items()
    }
    return ak.Array(ak.Array(columns).layout)  # without `vector`'s behaviours, which cannot be pickled
