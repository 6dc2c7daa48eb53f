"""Systematic variations: the same jets with their constituents varied, and alternative samples."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jettag.analysis.study import Study, load_classifier, resolve_discriminant
from jettag.analysis.variations import VariationSet, list_default_variations
from jettag.data.augmentation import CHARGE_FEATURES, CHARGED_FRACTION
from jettag.data.file_kinematics import FILE_PREFIX
from jettag.data.jets import Jets, concatenate_by_name
from jettag.errors import JettagError
from jettag.evaluation import Scores
from jettag.evaluation.discriminant import BackgroundSpec, RateSpec, SignalSpec
from jettag.evaluation.options import MetricOptions
from jettag.evaluation.output import OptionalPath, check_result_paths
from jettag.evaluation.page import PlotLabels
from jettag.evaluation.shifts import NOMINAL, SystematicShifts
from jettag.inference.tagger import Tagger
from jettag.reading.reader import open_files
from jettag.runtime.files import OutputMarker, write_json


def vary(
    model: str | Path | Tagger,
    files: Any,
    *,
    variations: Sequence[Mapping[str, Any]] = (),
    alternatives: Mapping[str, Any] | None = None,
    signal: SignalSpec = None,
    background: BackgroundSpec = None,
    efficiencies: RateSpec = (),
    mistag_rates: RateSpec = (),
    json: OptionalPath = None,
    report: OptionalPath = None,
    labels: PlotLabels = None,
    **options: Any,
) -> SystematicShifts:
    """Measure how the efficiency and mistag rate of `model` at fixed cuts change when `files` are varied.

    Each of `variations` has the keys of a config's `augment`, such as `{"soft": 60}`, and is applied at full
    strength. `alternatives` maps names to other files, such as another generator's, which get the same cuts.
    Without both, a default set of variations is applied. The result is also written to the file `json` and
    the directory `report`. The other parameters are those of `jettag.evaluate`.
    """
    selection = MetricOptions.parse(signal, background, efficiencies, mistag_rates)
    alternatives = alternatives or {}
    tagger = load_classifier(model, options)
    default_variations = () if alternatives else list_default_variations(tagger.card.features)
    variation_set = VariationSet(variations or default_variations)
    configs = variation_set.configs
    if reserved := [name for name in alternatives if name in (NOMINAL, *configs)]:
        raise JettagError(f"The alternative sample `{reserved[0]}` has the name of a variation. Rename it.")
    discriminant = resolve_discriminant(tagger, signal, background)
    read_options = replace(tagger.build_read_options(**options), labelled=True)
    notes = []
    try:  # `lost_tracks` uses the charge, even if the model does not
        features = list(dict.fromkeys([*read_options.features, CHARGE_FEATURES[0]]))
        study = Study(tagger, discriminant, open_files(files, replace(read_options, features=features)))
    except JettagError:
        study = Study(tagger, discriminant, open_files(files, read_options))
        if any(config.lost_tracks for config in configs.values()):
            tracks = f"a random {CHARGED_FRACTION:.0%} of the constituents count as tracks"
            notes.append(f"The jets have no charges, so {tracks}.")
    stored_columns = sorted(name for name in tagger.card.jet_columns if not name.startswith(FILE_PREFIX))
    if configs and (unvaried := [*stored_columns, *tagger.card.collections]):
        notes.append(f"Not varied, because they are stored in the file: {', '.join(unvaried)}.")
    page = Path(report, "variations.html") if report else None
    other_studies = {
        name: Study(tagger, discriminant, open_files(paths, read_options))
        for name, paths in alternatives.items()
    }
    input_paths = [path for item in (study, *other_studies.values()) for path in item.input_paths]
    check_result_paths(json, OutputMarker(json_keys=("variations",)), page, input_paths)

    varied = _select_jets(study, _score_variations(study, variation_set))
    others = {
        name: _select_jets(other, _score_variations(other, VariationSet()))[NOMINAL]
        for name, other in other_studies.items()
    }
    for name, scores in others.items():
        caveat = "Its errors are not paired, and its changes include any difference in the pT spectrum."
        notes.append(f"{name} is another sample, of {len(scores):,} jets. {caveat}")
    shifts = SystematicShifts.from_scores(
        varied.pop(NOMINAL), varied, others, selection.efficiencies, selection.mistag_rates
    )
    shifts = replace(shifts, notes=notes)
    if page:
        from jettag.evaluation.report import write_shifts

        write_shifts(shifts, page, labels)
    if json:
        write_json(json, shifts.to_dict())
    return shifts


def _select_jets(study: Study, results: Mapping[str, Scores]) -> dict[str, Scores]:
    """Apply the study's discriminant to `results`, and keep the jets that are usable in all of them."""
    discriminant = study.discriminant
    calibration = study.tagger.card.calibration
    is_calibrated = calibration and calibration.get_discriminant(discriminant.classes) == discriminant
    usable = np.all([scores.is_usable for scores in results.values()], axis=0)
    return {
        name: replace(scores, mistag=scores.mistag if is_calibrated else None)
        .select(usable)
        .apply_discriminant(*discriminant.to_names())
        for name, scores in results.items()
    }


def _score_variations(study: Study, variations: VariationSet) -> dict[str, Scores]:
    """Return the scores of the study's jets under NOMINAL and under each of `variations`."""

    def iter_variations() -> Iterator[tuple[Jets, np.ndarray, str]]:
        for jets in filter(len, study.iter_jets(study.files)):
            yield jets, jets.usable, NOMINAL
            yield from ((varied, jets.usable, name) for name, varied in variations.iter_varied(jets))

    truth = []
    chunks = defaultdict(list)
    for (jets, _, name), outputs in study.tagger.stream_outputs(iter_variations()):
        chunks[name].append({key: outputs[key] for key in ("logits", "mistag") if key in outputs})
        if name == NOMINAL:
            truth.append((jets.labels, jets.effective_weights))
    if not truth:
        raise study.make_error(f"has nothing to measure: {study.cutflow}.")
    study.warn_trained_on()
    labels, weights = map(np.concatenate, zip(*truth, strict=True))
    results = {}
    for name, parts in chunks.items():
        arrays = concatenate_by_name(parts)
        results[name] = Scores(
            labels,
            arrays["logits"],
            weights,
            study.tagger.classes,
            name=study.source_name,
            probabilistic=True,
            mistag=arrays.get("mistag"),
        )
    return results
