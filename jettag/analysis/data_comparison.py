"""`jettag.data_mc`: collision data beside simulation, for the score, chosen variables and every input."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import hist
import numpy as np

from jettag.analysis.collision_study import SCORE, CollisionStudy, ScoredJets
from jettag.analysis.study import compute_relative_coordinates
from jettag.data.jets import Jets
from jettag.errors import JettagError
from jettag.evaluation.binning import Binning, BinningSpec, parse_binnings
from jettag.evaluation.discriminant import BackgroundSpec, SignalSpec
from jettag.evaluation.modelling import ClusteredHistogram, DataComparison, Distribution, InputModelling
from jettag.evaluation.output import OptionalPath, check_result_paths
from jettag.evaluation.page import PlotLabels
from jettag.inference.model_card import ModelCard
from jettag.inference.tagger import Tagger
from jettag.reading.samples import SamplesSource
from jettag.runtime.files import OutputMarker, write_json

DEFAULT_VARIABLES = ("jet_pt", "jet_mass", "jet_eta", "jet_nparticles")
JET_INPUTS = DEFAULT_VARIABLES  # every network can compute them from the constituents
BIN_COUNT = 20  # of a variable without edges
INPUT_BIN_COUNT = 10
PILOT_JET_COUNT = 1000  # of each sample, from which edges are chosen

# The values of each input, and their count in each jet.
type Inputs = dict[str, tuple[np.ndarray, np.ndarray]]


def data_mc(
    model: str | Path | Tagger,
    data: Any,
    samples: SamplesSource,
    *,
    against: BinningSpec = (),
    signal: SignalSpec = None,
    background: BackgroundSpec = None,
    json: OptionalPath = None,
    report: OptionalPath = None,
    labels: PlotLabels = None,
    **options: Any,
) -> DataComparison:
    """Compare the unlabelled jets of `data` with the simulated processes of the samples file `samples`.

    The score and each variable of `against`, written as EXPRESSION[:EDGE,EDGE,...], get a histogram and a
    goodness of fit. The model's inputs are ranked by how badly they are modelled. The result is also written
    to the file `json` and the directory `report`. The other parameters are those of `jettag.evaluate`.
    """
    binnings = {SCORE: Binning(SCORE)}
    binnings |= {item.expression: item for item in parse_binnings(against) or map(Binning, DEFAULT_VARIABLES)}
    study = CollisionStudy.open(model, data, samples, list(binnings), signal, background, options)
    page = Path(report, "data_mc.html") if report else None
    check_result_paths(json, OutputMarker(json_keys=("variables", "inputs")), page, study.input_paths)

    card = study.tagger.card
    pilots = _read_pilot(study.iter_data())
    for name, files in study.processes.items():
        pilots += _read_pilot(study.iter_scored(name, files))
    edges = {name: binning.edges or _choose_edges(name, pilots) for name, binning in binnings.items()}
    input_edges = _choose_input_edges([_extract_inputs(card, pilot.jets) for pilot in pilots])
    data_inputs, simulated_inputs = (
        {name: ClusteredHistogram(item) for name, item in input_edges.items()} for _ in range(2)
    )

    def fill_histograms(
        chunks: Iterable[ScoredJets], inputs: Mapping[str, ClusteredHistogram]
    ) -> dict[str, hist.Hist]:
        histograms = {name: hist.Hist.new.Variable(item, label=name).Weight() for name, item in edges.items()}
        for scored in chunks:
            weights = scored.jets.effective_weights
            for name, histogram in histograms.items():
                low, *_, high = edges[name]
                histogram.fill(scored.get_variable(name).clip(low, np.nextafter(high, low)), weight=weights)
            for name, (values, counts) in _extract_inputs(card, scored.jets).items():
                inputs[name].fill(values, counts, weights)
        return histograms

    observed = fill_histograms(study.iter_data(), data_inputs)
    simulated = {
        name: fill_histograms(study.iter_scored(name, files), simulated_inputs)
        for name, files in study.processes.items()
    }
    data_count = round(observed[SCORE].values().sum())
    yields = {name: float(histograms[SCORE].values().sum()) for name, histograms in simulated.items()}
    if not sum(yields.values()) > 0:
        raise JettagError(
            f"{study.samples.name}: no simulated weight passes the cuts. Check them, and each `weight`."
        )
    is_scaled = study.samples.luminosity is None
    scale = data_count / sum(yields.values()) if is_scaled else 1.0
    notes = [f"The samples have no luminosity, so they are scaled to the data, by {scale:.4g}."] * is_scaled
    raw_processes = {item.process: None for item in study.samples.entries if not item.config.cross_section}
    if raw_processes and (len(yields) > 1 or not is_scaled):
        notes.append(
            f"Without a cross_section, and so with their stored weights: {', '.join(raw_processes)}."
        )
    inputs = {
        name: InputModelling.from_histograms(data_inputs[name], simulated_inputs[name])
        for name in input_edges
    }
    result = DataComparison(
        {
            name: Distribution(
                histogram, {key: item[name] * scale for key, item in simulated.items()}, is_scaled
            )
            for name, histogram in observed.items()
        },
        dict(sorted(inputs.items(), key=lambda item: (-item[1].significance, -item[1].distance))),
        data_count,
        {name: value * scale for name, value in yields.items()},
        scale,
        str(study.discriminant),
        [*notes, *study.build_notes()],
    )
    if page:
        from jettag.evaluation.stack_plots import write_data_comparison

        write_data_comparison(result, page, labels, study.input_paths)
    if json:
        write_json(json, result.to_dict())
    return result


def _extract_inputs(card: ModelCard, jets: Jets) -> Inputs:
    """Return the kinematics of the jets and their constituents, and every raw column that the model reads."""
    kinematics = jets.kinematics()
    per_jet = {name: kinematics[name] for name in JET_INPUTS}
    per_jet |= {name: jets.columns[name] for name in card.pipeline.raw_columns}
    pt, deta, dphi = compute_relative_coordinates(jets)
    per_constituent = {"part_pt": pt, "part_deta": deta, "part_dphi": dphi}
    per_constituent |= {name: jets.features[name] for name in card.pipeline.raw_features}
    inputs: Inputs = {name: (values, jets.counts) for name, values in per_constituent.items()}
    for name, features in card.collections.items():
        collection = jets.collections[name]
        per_jet[f"{name}.count"] = collection.counts
        inputs |= {
            f"{name}.{feature}": (collection.features[feature], collection.counts) for feature in features
        }
        if collection.p4 is not None:
            inputs[f"{name}.pt"] = np.hypot(*collection.p4.T[1:3]), collection.counts
    return inputs | {name: (values, np.ones(len(jets), int)) for name, values in per_jet.items()}


def _read_pilot(chunks: Generator[ScoredJets]) -> list[ScoredJets]:
    """Return the first chunks, until they hold PILOT_JET_COUNT jets."""
    parts: list[ScoredJets] = []
    with closing(chunks):
        for scored in chunks:
            parts.append(scored)
            if sum(len(part.jets) for part in parts) >= PILOT_JET_COUNT:
                break
    return parts


def _pool_finite(arrays: Iterable[np.ndarray]) -> np.ndarray:
    values = np.concatenate(list(arrays), dtype=np.float64)
    return values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)


def _choose_edges(expression: str, pilots: Sequence[ScoredJets]) -> tuple[float, ...]:
    """Return uniform edges around the central 99% of the values. Integers get whole numbers in each bin."""
    if expression == SCORE:
        return tuple(np.linspace(0, 1, BIN_COUNT + 1))
    values = _pool_finite(pilot.get_variable(expression) for pilot in pilots)
    low, high = np.quantile(values, [0.005, 0.995], method="nearest")
    if low == high or ((values == values.round()).all() and abs(low) + abs(high) < 1e15):
        width = np.ceil((high - low + 1) / BIN_COUNT)
        return tuple(np.arange(low - 0.5, high + width, width))
    return tuple(np.linspace(low, high, BIN_COUNT + 1))


def _choose_input_edges(pilots: Sequence[Inputs]) -> dict[str, np.ndarray]:
    """Return the inner edges of equally filled bins, or of one bin for each value of a discrete input."""
    edges = {}
    for name in pilots[0]:
        values = _pool_finite(inputs[name][0] for inputs in pilots)
        distinct = np.unique(values)
        quantiles = np.quantile(values, np.arange(1, INPUT_BIN_COUNT) / INPUT_BIN_COUNT, method="nearest")
        edges[name] = distinct[1:] if len(distinct) <= 2 * INPUT_BIN_COUNT else np.unique(quantiles)
    return edges
