"""Events for `simulate(fast=True)`, which spends the generators' time on the jets alone.

Pythia makes the hard process with final-state radiation and hadronisation. Initial-state radiation and the
underlying event, which take most of its time, come from a library of events that are rotated at random about
the beam. Delphes receives only the particles near the two outgoing particles of the hard process.
"""

from functools import cache

import awkward as ak
import numpy as np

from jettag.data.kinematics import compute_eta, wrap_phi
from jettag.simulation import delphes
from jettag.simulation.clustering import MAX_ETA, Events
from jettag.simulation.config import MAX_SEED, SHOWERS, GeneratorRun, SimulationConfig
from jettag.simulation.processes import INVISIBLE_Z_PAIRS
from jettag.simulation.pythia import EventGenerator

LIBRARY_SIZE = 500  # events
CONE_MARGIN = 0.3  # in ΔR beyond the jet radius, since a jet's axis is not exactly its parton's
MIN_PT_FRACTION = 0.9  # of the lowest jet pT; a softer cone would need the detector to add over 10%


def generate_events(run: GeneratorRun, seed: int, event_count: int) -> Events:
    events = generate_particles(run, seed, event_count)
    if run.config.detector:
        return events._replace(particles=delphes.simulate_detector(events.particles, run.config, seed))
    return events


def generate_particles(run: GeneratorRun, seed: int, event_count: int) -> Events:
    """Return the events before the detector."""
    config = run.config
    generator = EventGenerator(run.build_settings(seed), with_origins=config.is_flavour)
    events, axes = generator.generate(event_count)
    rng = np.random.default_rng(seed)
    library = _generate_library(config)
    overlay = _rotate(
        library[rng.integers(len(library), size=len(axes))], rng.uniform(0, 2 * np.pi, len(axes))
    )
    particles = _select_cones(ak.concatenate([events.particles, overlay], axis=1), axes, run)
    has_cone = ak.num(particles) > 0
    return Events(particles[has_cone], events.products[has_cone], events.parents[has_cone])


@cache
def _generate_library(config: SimulationConfig) -> ak.Array:
    """Return the central particles of events whose hard process is invisible."""
    settings = [
        *config.build_beam_settings(config.seed % MAX_SEED + 1),
        *INVISIBLE_Z_PAIRS,
        *SHOWERS[config.shower],
        f"PartonLevel:MPI = {config.has_underlying_event}",
        f"PhaseSpace:pTHatMin = {config.pt_range[0]}",
    ]
    particles = EventGenerator(settings, with_origins=config.is_flavour).generate(LIBRARY_SIZE)[0].particles
    _, eta, _ = _to_polar(particles)
    return ak.to_packed(particles[abs(eta) < MAX_ETA + config.radius + CONE_MARGIN])


def _rotate(particles: ak.Array, angles: np.ndarray) -> ak.Array:
    """Rotate the momenta and vertices of each event about the beam by its angle."""
    cos, sin = np.cos(angles), np.sin(angles)
    for x_name, y_name in (("px", "py"), ("vertex_x", "vertex_y")):
        x, y = particles[x_name], particles[y_name]
        particles[x_name] = cos * x - sin * y
        particles[y_name] = sin * x + cos * y
    return particles


def _select_cones(particles: ak.Array, axes: ak.Array, run: GeneratorRun) -> ak.Array:
    """Keep the particles in a cone around each of two `axes`, if that cone could hold a jet of the run."""
    pt, eta, phi = _to_polar(particles)
    mask = False
    for _, axis_eta, axis_phi in (_to_polar(axes[:, index]) for index in range(2)):
        in_cone = np.hypot(eta - axis_eta, wrap_phi(phi - axis_phi)) < run.config.radius + CONE_MARGIN
        is_hard = ak.sum(pt * in_cone, axis=1) > MIN_PT_FRACTION * run.pt_range[0]
        mask = mask | (in_cone & (is_hard & (abs(axis_eta) < MAX_ETA + CONE_MARGIN)))
    return particles[mask]


@np.errstate(divide="ignore", invalid="ignore")  # a particle without pT is in no cone
def _to_polar(particles: ak.Array) -> tuple[ak.Array, ak.Array, ak.Array]:
    """Return pT, η and φ."""
    pt = np.hypot(particles.px, particles.py)
    return pt, compute_eta(particles.pz, pt), np.arctan2(particles.py, particles.px)
