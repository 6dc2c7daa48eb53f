"""Random jets with every input that a model reads, for tracing, autotuning and export checks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from jettag.data import keys
from jettag.data.jets import Collection, Jets
from jettag.data.pipeline import InputPipeline
from jettag.data.preprocessing import PDG_SPECIES, Feature
from jettag.expressions.offsets import compute_offsets
from jettag.inference.model_card import ModelCard

PION_MASS = 0.13957  # GeV
MAX_COLLECTION_SIZE = 4  # items per jet
GENERIC_VALUES = (-1, 0, 0.0625, 0.25, 0.75, 1, 1, 2, 22)  # some pass, and some fail, the usual cuts
ANGULAR_WIDTH = 0.03  # of a constituent that carries the jet's whole pT; softer ones scatter more
CANDIDATE_COUNT, MAX_CANDIDATE_SIZE = 4000, 60  # the jets, and their constituents, of rejection sampling
DOMAIN_SAMPLE_SIZE = 8


def generate_dummy_jets(card: ModelCard, counts: np.ndarray, rng: np.random.Generator) -> Jets:
    """Generate narrow jets within `card.pt_range`, with `counts` (jets,) constituents.

    Half of the constituents are massless, and half have the pion mass.
    """
    jet_count = len(counts)
    axes = rng.uniform([card.pt_range[0], -2, -np.pi], [card.pt_range[1], 2, np.pi], (jet_count, 3))
    p4 = _generate_momenta(axes, counts, rng)
    preprocessing = card.preprocessing
    collections = {}
    for name, columns in card.collections.items():
        sizes = rng.integers(MAX_COLLECTION_SIZE + 1, size=jet_count)
        if jet_count > 2:  # tracing needs an axis longer than 1
            sizes[0] = MAX_COLLECTION_SIZE
        values = _generate_columns(columns, preprocessing.collections[name].features, int(sizes.sum()), rng)
        collections[name] = Collection(compute_offsets(sizes), values, _generate_momenta(axes, sizes, rng))
    features = _generate_columns(card.features, preprocessing.features, len(p4), rng)
    jet_columns = _generate_columns(card.jet_columns, preprocessing.jet_features, jet_count, rng)
    if card.folding:
        jet_columns[card.folding.event] = rng.integers(20, 300, jet_count)
    return Jets(p4, compute_offsets(counts), features=features, columns=jet_columns, collections=collections)


def generate_jets_in_domain(card: ModelCard, rng: np.random.Generator) -> Jets:
    """Return up to `DOMAIN_SAMPLE_SIZE` jets that pass the model's cuts and are in its calibrated range."""
    if not (card.calibration or card.pipeline.has_cuts):
        return generate_dummy_jets(card, rng.integers(1, MAX_CANDIDATE_SIZE, DOMAIN_SAMPLE_SIZE), rng)
    jets = _generate_candidates(card, rng)
    batch = card.build_batch(jets)
    is_inside = ~batch[keys.EMPTY] if keys.EMPTY in batch else torch.ones(len(jets), dtype=torch.bool)
    if card.calibration:
        logits = torch.zeros(len(jets), len(card.classes))
        is_inside &= card.calibration.compute_mistag_rates(logits, batch[keys.CALIBRATION_INPUTS]).isfinite()
    return jets.take(np.flatnonzero(is_inside)[:DOMAIN_SAMPLE_SIZE])


def _generate_candidates(card: ModelCard, rng: np.random.Generator) -> Jets:
    """Return dummy jets of many angular sizes, with raw values around the model's cuts and ranges."""
    calibration = card.calibration
    ranges = dict(zip(calibration.columns, calibration.ranges, strict=True)) if calibration else {}
    counts = rng.integers(1, MAX_CANDIDATE_SIZE, CANDIDATE_COUNT)
    jets = generate_dummy_jets(card, counts, rng)
    low, high = ranges.get("jet_pt", card.pt_range)
    axes = rng.uniform([max(low, 0), -2.5, -np.pi], [high, 2.5, np.pi], (CANDIDATE_COUNT, 3))
    widths = ANGULAR_WIDTH * 10 ** rng.uniform(-1, 0.7, CANDIDATE_COUNT)
    thresholds = np.array([1.0, *_list_cut_constants(card.pipeline), *np.ravel(list(ranges.values()))])
    pool = np.outer(thresholds[np.isfinite(thresholds)], [-1, 0.5, 0.9, 1, 1.1, 2]).ravel()

    def widen_column(name: str, values: np.ndarray) -> np.ndarray:
        if card.folding and name == card.folding.event:
            return values
        if name in ranges:
            return rng.uniform(*ranges[name], len(values)).astype(np.float32)
        replacements = rng.choice(pool, len(values)).astype(np.float32)
        return np.where(rng.random(len(values)) < 0.5, values, replacements)

    jets = replace(
        jets,
        p4=_generate_momenta(axes, counts, rng, widths.repeat(counts)),
        features={name: widen_column(name, values) for name, values in jets.features.items()},
        columns={name: widen_column(name, values) for name, values in jets.columns.items()},
    )
    selected_pt = card.pipeline.select(jets).total_pt  # the cuts have lowered it
    factors = np.where(selected_pt > 0, axes[:, 0] / np.maximum(selected_pt, 1e-9), 1)
    return replace(jets, p4=(jets.p4 * factors.repeat(counts)[:, None]).astype(np.float32))


def _list_cut_constants(pipeline: InputPipeline) -> list[float]:
    constants = [step.argument for cut in pipeline.cuts for step in cut.steps if step.opcode == "constant"]
    return constants + [value for member in pipeline.members for value in _list_cut_constants(member)]


def find_feature(features: Mapping[str, Feature], column: str) -> Feature | None:
    """Return the first of `features` whose value is the raw `column` itself."""
    return next((feature for name, feature in features.items() if (feature.value or name) == column), None)


def decode_feature(feature: Feature, standardised: np.ndarray) -> np.ndarray:
    """Return the raw values that the numerical `feature` encodes as `standardised`."""
    values = (feature.center or 0.0) + (feature.scale or 1.0) * standardised
    if feature.transform == "log":
        return np.sign(values) * np.expm1(np.abs(values))
    return np.arctanh(values.clip(-1 + 1e-15, 1 - 1e-15)) if feature.transform == "tanh" else values


def _generate_momenta(
    axes: np.ndarray, counts: np.ndarray, rng: np.random.Generator, widths: np.ndarray | float = ANGULAR_WIDTH
) -> np.ndarray:
    """Return four-momenta (particles, 4) scattered around the `axes` (jets, 3), which are (pT, η, φ)."""
    jet_pt, jet_eta, jet_phi = np.repeat(axes, counts, axis=0).T
    pt_fraction = np.concatenate([rng.dirichlet(np.full(count, 0.5)) for count in counts]) + 1e-3
    eta, phi = rng.normal([jet_eta, jet_phi], widths / pt_fraction**0.25)
    p3 = jet_pt * pt_fraction * np.array([np.cos(phi), np.sin(phi), np.sinh(eta)])
    energy = np.hypot(np.linalg.norm(p3, axis=0), PION_MASS * rng.integers(2, size=len(jet_pt)))
    return np.column_stack([energy, *p3]).astype(np.float32)


def _generate_columns(
    names: Sequence[str], features: Mapping[str, Feature], size: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return `size` values for each raw column, which suit the feature that reads it, if there is one."""
    columns = {}
    for name in names:
        if (feature := find_feature(features, name)) is None:
            values = rng.choice(GENERIC_VALUES, size)
        elif feature.transform == "pdg_id":
            values = rng.choice([*PDG_SPECIES, -211, 3122], size)
        else:
            values = decode_feature(feature, rng.normal(size=size))
        columns[name] = values.astype(np.float32)
    return columns
