"""Calibration of a tagger's output `mistag`, whose cuts have the same mistag rate at every mass and pT."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jettag.analysis.corrections import build_correction_set, write_correction_set
from jettag.analysis.study import Study, load_classifier, resolve_discriminant
from jettag.data.jets import Jets
from jettag.errors import JettagError
from jettag.evaluation.binned import resolve_edges
from jettag.evaluation.binning import BinningSpec, parse_binnings
from jettag.evaluation.closure import Closure
from jettag.evaluation.discriminant import BackgroundSpec, SignalSpec, parse_rates
from jettag.evaluation.formatting import format_rate
from jettag.evaluation.metrics import MISTAG_RATES
from jettag.evaluation.output import OptionalPath
from jettag.evaluation.roc import count_effective_jets
from jettag.inference import mistag
from jettag.inference.model_card import write_tagger
from jettag.inference.tagger import Tagger
from jettag.reading.reader import open_files
from jettag.runtime.files import check_output, write_json
from jettag.storage.model_file import read_model, write_model

HOLDOUT_FRACTION = 0.25  # of the jets, which are used for the closure test and not fitted
WINDOW_FRACTION = 0.2  # of the jets, in a typical mass window


def calibrate(
    model: str | Path | Tagger,
    files: Any,
    *,
    out: str | Path,
    against: BinningSpec = mistag.DEFAULT_COLUMNS,
    signal: SignalSpec = None,
    background: BackgroundSpec = None,
    working_points: Sequence[float] = (),
    correctionlib: OptionalPath = None,
    json: OptionalPath = None,
    overwrite: bool = False,
    **options: Any,
) -> Closure:
    """Write `model` with the calibrated output `mistag` to `out`, and return a closure test on held-out jets.

    The background's scores in `files` are fitted as a function of the per-jet expressions `against`, whose
    optional edges are the bins of the closure test. Without labels, all jets are background. `signal` and
    `background` are as in `jettag.evaluate`. `working_points` are mistag rates, by default those of 10%, 1%
    and 0.1% for which there are enough jets. Their thresholds are written to the file `correctionlib`, and
    the closure test to `json`. `overwrite` allows existing outputs to be replaced. `options` are those of
    `jettag.load` and `Tagger.score`.
    """
    binnings = parse_binnings(against)
    against = [binning.expression for binning in binnings]
    if not 1 <= len(against) <= mistag.MAX_COLUMNS:
        raise JettagError(f"`against` has {len(against)} columns, but needs 1 to {mistag.MAX_COLUMNS}.")
    rates = sorted(parse_rates(working_points, "working point"), reverse=True)
    tagger = load_classifier(model, options)
    discriminant = resolve_discriminant(tagger, signal, background)
    tagger = replace(tagger, card=tagger.card.model_copy(update={"calibration": None}))
    read_options = tagger.build_read_options(keep=against, **options)
    study = Study(tagger, discriminant, open_files(files, read_options))
    if labelled := any(file.has_labels for file in study.files):
        study = Study(tagger, discriminant, open_files(files, replace(read_options, labelled=True)))
    output_paths = [Path(path) for path in (out, correctionlib, json) if path]
    if len({path.resolve() for path in output_paths}) < len(output_paths):
        raise JettagError(f"{out}: `out`, `correctionlib` and `json` need different names.")
    for path in output_paths:
        check_output(path, inputs=study.input_paths, overwrite=overwrite)

    logits, values, weights, pt = _score_background(study, against, labelled)
    holdout = np.random.default_rng(0).random(len(weights)) < HOLDOUT_FRACTION
    fitted_count = count_effective_jets(weights[~holdout])
    rates = _resolve_rates(study, rates, fitted_count)
    sample = (logits[~holdout], values[~holdout], weights[~holdout])
    try:
        calibration = mistag.fit_calibration(
            *sample, against, discriminant.background_fractions, discriminant.signal
        )
    except JettagError as error:
        raise study.make_error(str(error)) from None
    calibration = calibration.model_copy(update={"pt_range": (float(pt.min()), float(pt.max()))})
    predicted = calibration.compute_mistag_rates(*map(torch.from_numpy, (logits[holdout], values[holdout])))
    columns = dict(zip(against, values[holdout].T, strict=True))
    edges = {
        binning.expression: resolve_edges(binning, columns[binning.expression], study.source_name)
        for binning in binnings
        if binning.edges
    }
    closure = Closure.from_mistag(predicted.numpy(), columns, weights[holdout], rates, edges)

    if isinstance(model, Tagger):
        write_tagger(out, tagger.network, tagger.card.model_copy(update={"calibration": calibration}))
    else:  # keep the training record in the file's header
        tensors, header = read_model(model)
        write_model(out, tensors, header | {"calibration": calibration.model_dump(mode="json")})
    if correctionlib:
        write_correction_set(correctionlib, build_correction_set(calibration, rates, str(discriminant)))
    if json:
        write_json(json, closure.to_dict())
    notes = [f"Calibrated {discriminant} on {(~holdout).sum():,} jets, with {holdout.sum():,} held out."]
    notes += [_describe_uncertainty(rate, fitted_count) for rate in rates]
    if not labelled:
        notes.append("The jets have no labels, so all count as background.")
    if not (tagger.card.training_jets or tagger.card.trained_on or tagger.card.folding):
        notes.append("This model does not record its training jets. Exclude them, or they will bias the fit.")
    return replace(closure, notes=notes)


def _describe_uncertainty(rate: float, fitted_count: float) -> str:
    """State the relative statistical error of the true mistag rate, which comes from the size of the fit."""
    inclusive, window = (
        ((1 - rate) / (rate * fraction * fitted_count)) ** 0.5 for fraction in (1, WINDOW_FRACTION)
    )
    return (
        f"The true rate of mistag < {rate:g} has a relative error of {inclusive:.0%}, and of {window:.0%} in "
        f"a window with {WINDOW_FRACTION:.0%} of the jets. Add it to the error of an expected background."
    )


def _score_background(study: Study, against: Sequence[str], labelled: bool) -> list[np.ndarray]:
    """Return the logits, values of `against`, weights and pT of the background jets with finite ones."""
    tagger = study.tagger

    def select_background(jets: Jets) -> tuple[Jets, np.ndarray]:
        jets = jets[np.isin(np.asarray(jets.labels), study.discriminant.background)] if labelled else jets
        if tagger.card.estimate_overlap(jets, jets.usable).any():
            raise study.make_error(
                f"holds jets that {tagger.name or 'the model'} was trained on, whose scores are biased low, "
                "so the cuts would be too loose. Give other jets, such as its validation or test files."
            )
        if invalid := [name for name in against if jets.columns[name].dtype.kind not in "biuf"]:
            raise study.make_error(f"`{invalid[0]}` is not numeric. Calibrate against another column.")
        return jets, jets.usable

    chunks = []
    for (jets, _), outputs in tagger.stream_outputs(map(select_background, study.iter_jets(study.files))):
        values = np.column_stack([jets.columns[name] for name in against]).astype(float)
        finite = np.isfinite(values).all(1) & np.isfinite(outputs["logits"]).all(1)
        pt = tagger.card.pipeline.select(jets).total_pt
        chunks.append([array[finite] for array in (outputs["logits"], values, jets.effective_weights, pt)])
    arrays = list(map(np.concatenate, zip(*chunks, strict=True)))
    if not len(arrays[0]):
        names = ", ".join(against)
        raise study.make_error(f"has no background jet with a finite {names} among its {study.cutflow}.")
    return arrays


def _resolve_rates(study: Study, rates: list[float], jet_count: float) -> list[float]:
    """Check that `jet_count` effective jets suffice for `rates`, or choose the default working points."""
    min_count = max(mistag.MIN_PASSING_JETS / min(rates or MISTAG_RATES[:1]), mistag.MIN_JETS)
    if jet_count < min_count:
        subject = f"A working point of {format_rate(min(rates))}" if rates else "A calibration"
        required, actual = (count / (1 - HOLDOUT_FRACTION) for count in (min_count, jet_count))
        raise study.make_error(
            f"too few background jets. {subject} needs about {required:,.0f}, and the effective count is "
            f"{actual:,.0f}. Give more jets{', or choose a looser working point' if rates else ''}."
        )
    return rates or [rate for rate in MISTAG_RATES if rate * jet_count >= mistag.MIN_PASSING_JETS]
