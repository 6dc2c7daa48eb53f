"""Model-agnostic explanations: permutation importance of inputs, and leave-one-out attribution."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jettag.analysis.study import Study, compute_relative_coordinates, load_classifier, resolve_discriminant
from jettag.data.jets import NO_CLASS, Jets
from jettag.errors import JettagError, format_option
from jettag.evaluation import Roc
from jettag.evaluation.discriminant import BackgroundSpec, SignalSpec
from jettag.evaluation.explanation import ExplainedJet, Explanation, Importance
from jettag.evaluation.output import OptionalPath, check_result_paths
from jettag.evaluation.page import PlotLabels
from jettag.expressions.offsets import compute_offsets
from jettag.inference.domain import take_evenly
from jettag.inference.domain_check import JETS_PER_CHUNK, check_file_sample
from jettag.inference.model_card import ModelCard
from jettag.inference.tagger import Tagger
from jettag.runtime.files import OutputMarker, write_json

MAX_REMOVALS = 128  # a forward pass is quadratic in the constituents, so one for each would be cubic


def explain(
    model: str | Path | Tagger,
    files: Any,
    *,
    jet: int = 0,
    jets: int = 2000,
    signal: SignalSpec = None,
    background: BackgroundSpec = None,
    json: OptionalPath = None,
    report: OptionalPath = None,
    labels: PlotLabels = None,
    **options: Any,
) -> Explanation:
    """Measure the permutation importance of each input of `model`, on `jets` jets of `files`.

    The result also has the leave-one-out attribution of each constituent of the jet at index `jet`. It is
    written to the file `json` and the directory `report`. The other parameters
    are those of `jettag.evaluate`.
    """
    if jet < 0 or jets < 2:
        raise JettagError(f"`jet` is {jet} and `jets` is {jets}, but they must be at least 0 and 2.")
    tagger = load_classifier(model, options)
    study = Study(tagger, resolve_discriminant(tagger, signal, background), tagger.open(files, **options))
    page = Path(report, "explanation.html") if report else None
    check_result_paths(json, OutputMarker(json_keys=("importances",)), page, study.input_paths)

    single_jet = _read_jet(study, jet)
    sample = _read_sample(study, jets)
    logit = float(_compute_logits(study, single_jet)[0])
    attributions = _compute_attributions(study, single_jet, logit)
    explained_jet = ExplainedJet(jet, logit, *compute_relative_coordinates(single_jet), attributions)
    nominal = _compute_logits(study, sample)
    importances = {}
    for name, permuted in _iter_permutations(sample, tagger.card, np.random.default_rng(0)):
        logits = _compute_logits(study, permuted)
        changes = np.abs(logits - nominal)
        error = float(np.nanstd(changes) / len(changes) ** 0.5)
        importances[name] = Importance(float(np.nanmean(changes)), error, _compute_auc(study, sample, logits))
    importances = dict(sorted(importances.items(), key=lambda item: -item[1].shift))
    auc = _compute_auc(study, sample, nominal)
    explanation = Explanation(importances, explained_jet, str(study.discriminant), len(sample), auc)
    if page:
        from jettag.evaluation.report import write_explanation

        write_explanation(explanation, page, labels)
    if json:
        write_json(json, explanation.to_dict())
    return explanation


def _compute_logits(study: Study, jets: Jets) -> np.ndarray:
    """Return the logit of the study's signal against the background, (jets,)."""
    return study.discriminant.compute_logits(study.tagger.compute_outputs(jets)["logits"])


def _compute_auc(study: Study, jets: Jets, logits: np.ndarray) -> float | None:
    labels = np.full(len(jets), NO_CLASS) if jets.labels is None else jets.labels
    rows = study.discriminant.select_jets(labels) & np.isfinite(logits)
    is_signal = np.isin(labels[rows], study.discriminant.signal)
    weights = jets.effective_weights[rows]
    if min(weights[is_signal].sum(), weights[~is_signal].sum()) <= 0:
        return None
    return Roc(is_signal, logits[rows], weights, study.source_name).auc


def _read_jet(study: Study, index: int) -> Jets:
    """Return the jet that `predict` writes to row `index`."""
    option = format_option("jet", index)
    offset = 0
    for file in study.files:
        for chunk in file.iter_chunks():
            if index < offset + len(chunk.jets):
                jet = chunk.jets[index - offset]
                if not jet.usable[0] or jet.counts[0] < 2:
                    cause = f"jet {index} is unusable or a single particle"
                    raise JettagError(f"{file.source}: {cause}. Change {option}.")
                return jet
            offset += len(chunk.jets)
    raise study.make_error(f"has {offset:,} jets, so none has the index {index}. Reduce {option}.")


def _read_sample(study: Study, jet_count: int) -> Jets:
    """Return about `jet_count` jets, taken from the start of each file, because a file may hold one class."""
    chunks = []
    for file in study.files[:: math.ceil(len(study.files) / jet_count)]:
        remaining = max(1, jet_count // len(study.files))
        for jets in study.iter_jets([file]):
            chunks.append(jets[:remaining])
            if not (remaining := remaining - len(chunks[-1])):
                check_file_sample(study.tagger.card, file, take_evenly(jets, JETS_PER_CHUNK))
                break
    sample = Jets.concatenate(chunks)
    if len(sample) < 2:
        raise study.make_error(f"a permutation needs at least two usable jets, but it has {study.cutflow}.")
    study.warn_trained_on()
    return sample


def _compute_attributions(study: Study, jet: Jets, logit: float) -> np.ndarray:
    """Return how much removing each constituent of `jet` lowers its `logit`, in at most MAX_REMOVALS passes.

    In a larger jet, the softer constituents are removed in groups, whose members share the change by pT.
    """
    pt = np.hypot(jet.p4[:, 1], jet.p4[:, 2], dtype=float)
    groups = np.argsort(np.argsort(-pt))  # the index of each constituent's group
    if len(pt) > MAX_REMOVALS:
        half = MAX_REMOVALS // 2
        groups = np.minimum(groups, half + (groups - half).clip(0) * half // (len(pt) - half))
    keep = groups != np.arange(groups.max() + 1)[:, None]
    copies = jet.take(np.zeros(len(keep), np.int64))
    features = {name: values[keep.ravel()] for name, values in copies.features.items()}
    copies = replace(
        copies, p4=copies.p4[keep.ravel()], offsets=compute_offsets(keep.sum(1)), features=features
    )
    changes = logit - _compute_logits(study, copies)
    shares = pt + np.finfo(float).tiny
    return np.asarray(changes[groups] * (shares / np.bincount(groups, shares)[groups]))


def _iter_permutations(jets: Jets, card: ModelCard, rng: np.random.Generator) -> Iterator[tuple[str, Jets]]:
    """Yield the name of each input of the model `card`, and `jets` with that input randomized."""
    pt, deta, dphi = compute_relative_coordinates(jets)
    positions = deta + 1j * dphi
    axes = {name: values.repeat(jets.counts) for name, values in jets.kinematics().items()}

    def replace_momenta(pt: np.ndarray, positions: np.ndarray) -> Jets:
        eta = axes["jet_eta"] + positions.real
        phi = axes["jet_phi"] + positions.imag
        p4 = pt[:, None] * np.stack([np.cosh(eta), np.cos(phi), np.sin(phi), np.sinh(eta)], 1)
        return replace(jets, p4=np.where(np.isfinite(p4), p4, jets.p4))

    def permute(arrays: Mapping[str, np.ndarray], key: str) -> dict[str, np.ndarray]:
        return {**arrays, key: rng.permutation(arrays[key])}

    order_within_jets = np.lexsort([rng.random(len(pt)), np.arange(len(jets)).repeat(jets.counts)])
    yield "pT among a jet's constituents", replace_momenta(pt[order_within_jets], positions)
    rotations = np.exp(2j * np.pi * rng.random(len(pt)))
    yield "angle around the jet's axis", replace_momenta(pt, positions * rotations)
    for expression in card.features:
        yield expression, replace(jets, features=permute(jets.features, expression))
    for expression in card.pipeline.raw_columns:
        yield expression, replace(jets, columns=permute(jets.columns, expression))
    for name, expressions in card.collections.items():
        collection = jets.collections[name]
        permuted = collection.take(rng.permutation(len(jets)))
        yield f"{name}, whole", replace(jets, collections={**jets.collections, name: permuted})
        for expression in dict.fromkeys(expressions):
            permuted = replace(collection, features=permute(collection.features, expression))
            yield f"{name}: {expression}", replace(jets, collections={**jets.collections, name: permuted})
