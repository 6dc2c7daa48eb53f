"""Truth matching: the distances from each jet to the top quarks and W, Z and Higgs bosons of its event."""

import re
from typing import NamedTuple

import numpy as np

from jettag.data.kinematics import wrap_phi
from jettag.errors import JettagError
from jettag.expressions.offsets import compute_offsets, expand_ranges
from jettag.expressions.ragged import Block, to_ragged

TRUTH_PREFIX = "truth."
RADIUS_NAME = "truth.radius"
TOP_ID = 6
HIGGS_ID = 25
RESONANCE_IDS = {"top": TOP_ID, "higgs": HIGGS_ID, "z": 23, "w": 24}  # PDG ids, in order of precedence
MAX_CHAIN_LENGTH = 200  # of the copies of a resonance and of its ancestors, which bounds a cyclic record


class GeneratorColumns(NamedTuple):
    """The columns of a generator record, each with a list for each event."""

    pid: str
    mother: str  # the index of the first mother within the event, or −1
    status: str
    eta: str
    phi: str


GENERATOR_RECORDS = (
    GeneratorColumns(*(f"GenPart_{name}" for name in ("pdgId", "genPartIdxMother", "status", "eta", "phi"))),
    GeneratorColumns(*(f"Particle.{name}" for name in ("PID", "M1", "Status", "Eta", "Phi"))),
)
DISTANCE_NAMES = tuple(f"truth.{name}_{kind}" for name in RESONANCE_IDS for kind in ("dr", "decay_dr"))


def _build_definitions() -> dict[str, str]:
    """Return the expression of each category. The fully merged ones exclude each other."""
    definitions = {}
    exclusions = ""
    for name in RESONANCE_IDS:
        distance, decay_distance = f"truth.{name}_dr", f"truth.{name}_decay_dr"
        definitions[f"truth.{name}_merged"] = f"{decay_distance} < {RADIUS_NAME}{exclusions}"
        definitions[f"truth.{name}_partial"] = f"{distance} < {RADIUS_NAME} <= {decay_distance}"
        definitions[f"truth.{name}_unmatched"] = f"{distance} >= {RADIUS_NAME}"
        exclusions += f" and {decay_distance} >= {RADIUS_NAME}"
    return definitions | {
        "truth.unmatched": " and ".join(f"truth.{name}_unmatched" for name in RESONANCE_IDS)
    }


TRUTH_DEFINITIONS = _build_definitions()


def find_jet_radius(jet_prefix: str, cluster: str | None) -> float | None:
    """Return the radius that `cluster` (ALGORITHM:R) or the jet collection's name fixes, or None."""
    if cluster:
        return float(cluster.rpartition(":")[2])
    if match := re.search(r"AK(\d+)", jet_prefix):
        return int(match[1]) / 10
    return {"FatJet_": 0.8, "Jet_": 0.4}.get(jet_prefix)  # NanoAOD's; in Delphes, the card sets the radius


def compute_truth_distances(
    block: Block,
    columns: GeneratorColumns,
    jets_per_event: np.ndarray,
    jet_eta: np.ndarray,
    jet_phi: np.ndarray,
) -> dict[str, np.ndarray]:
    """Return each of DISTANCE_NAMES for the jets with the axes `jet_eta` and `jet_phi`, as (jets,).

    `NAME_dr` is the ΔR to the nearest such resonance. `NAME_decay_dr` is the smallest radius that contains
    one with all the partons of its fully hadronic decay. Each is inf if there is none.
    """
    counts = to_ragged(block[columns.pid]).counts
    pid, mother, status, eta, phi = (np.asarray(to_ragged(block[name]).values) for name in columns)
    event_indices = np.arange(len(counts)).repeat(counts)
    if (mother >= counts[event_indices]).any() or (len(status) and (status == 1).all()):
        raise JettagError(
            f"`{columns.mother}` does not link a complete generator record, so the jets cannot be matched "
            "to decays. Store all generator particles, or match with delta_r(...)."
        )
    mother = np.where(mother < 0, -1, mother + compute_offsets(counts)[event_indices])
    resonances, owners, partons = _find_decays(pid, mother)
    parton_counts = np.bincount(owners, minlength=len(resonances))

    # One pair for each resonance and each jet of its event.
    resonance_events = event_indices[resonances]
    jet_counts = jets_per_event[resonance_events]
    pair_jets = expand_ranges(compute_offsets(jets_per_event)[resonance_events], jet_counts)
    pair_resonances = np.arange(len(resonances)).repeat(jet_counts)

    def compute_distances(jets: np.ndarray, particles: np.ndarray) -> np.ndarray:
        delta_eta = jet_eta[jets].astype(float) - eta[particles]
        return np.hypot(delta_eta, wrap_phi(jet_phi[jets].astype(float) - phi[particles]))

    distances = compute_distances(pair_jets, resonances[pair_resonances])
    pair_sizes = parton_counts[pair_resonances]
    pairs = np.arange(len(pair_jets)).repeat(pair_sizes)
    pair_partons = partons[expand_ranges(compute_offsets(parton_counts)[pair_resonances], pair_sizes)]
    decay_distances = np.where(pair_sizes > 0, distances, np.inf)
    results = {}
    with np.errstate(invalid="ignore"):  # a jet without an axis gets NaN
        np.maximum.at(decay_distances, pairs, compute_distances(pair_jets[pairs], pair_partons))
        for name, resonance_id in RESONANCE_IDS.items():
            mask = np.abs(pid[resonances[pair_resonances]]) == resonance_id
            for kind, values in ("dr", distances), ("decay_dr", decay_distances):
                nearest = results[f"truth.{name}_{kind}"] = np.where(np.isfinite(jet_eta), np.inf, np.nan)
                np.minimum.at(nearest, pair_jets[mask], values[mask])
    return results


def _find_decays(pid: np.ndarray, mother: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the last copy of each resonance, and the partons of the fully hadronic decays.

    `mother` has flat indices. The results are the flat indices of the resonances, the sorted index among
    those of each parton's owner, and the flat index of each parton. A top owns the quarks of its W too.
    """
    # A sentinel particle at index −1 is the mother of those that have none.
    pid = np.append(pid, 0)
    mother = np.append(mother, -1)
    species = np.abs(pid)
    is_resonance = np.isin(species, list(RESONANCE_IDS.values()))
    is_last_copy = is_resonance.copy()
    is_last_copy[mother[is_resonance & (pid == pid[mother])]] = False
    # Gluons and photons are decay products of a Higgs boson, and radiation otherwise.
    is_radiation = np.isin(species, (21, 22)) & (species[mother] != HIGGS_ID)
    is_fundamental = species <= 22  # a pruned record can link a hadron to a resonance
    products = np.flatnonzero(is_last_copy[mother] & ~is_resonance & is_fundamental & ~is_radiation)

    links = [np.empty((2, 0), np.int64)]
    ancestors = mother[products]
    for _ in range(MAX_CHAIN_LENGTH):
        links.append(np.stack([ancestors, products])[:, is_last_copy[ancestors]])
        mask = is_resonance[mother[ancestors]]
        ancestors, products = mother[ancestors[mask]], products[mask]
    ancestors, products = np.unique(np.concatenate(links, axis=1), axis=1)
    resonances = np.flatnonzero(is_last_copy)
    owners = np.searchsorted(resonances, ancestors)
    is_parton = (species[products] <= 5) | (species[products] == 21)
    parton_counts, other_counts = (
        np.bincount(owners[mask], minlength=len(resonances)) for mask in (is_parton, ~is_parton)
    )
    is_hadronic = (other_counts == 0) & (parton_counts >= np.where(species[resonances] == TOP_ID, 3, 2))
    return resonances, owners[is_hadronic[owners]], products[is_hadronic[owners]]
