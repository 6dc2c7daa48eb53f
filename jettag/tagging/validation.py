"""The validation metrics of each epoch, and the calibration and metrics of a finished run."""

import hashlib
import logging
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from jettag.data.classes import get_background_index
from jettag.datasets.splits import Split, Splits
from jettag.errors import JettagError
from jettag.evaluation import Regressed, Scores
from jettag.evaluation.roc import restrict_metric
from jettag.inference.mistag import fit_calibration
from jettag.inference.tagger import Tagger
from jettag.tagging.config import TaggingConfig
from jettag.tagging.decorrelation import estimate_mass_correlation, read_decorrelation_variable
from jettag.tagging.leakage import estimate_overlap
from jettag.tagging.objectives import Classification, Objective, Objectives, Regression

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Predictions:
    """The results of scoring a split. Each array has a row for each of its jets."""

    losses: np.ndarray
    metric_inputs: dict[Objective, np.ndarray]

    @property
    def logits(self) -> np.ndarray:
        """(jets, classes), with no columns if the tagger has no classes."""
        for objective, inputs in self.metric_inputs.items():
            if isinstance(objective, Classification):
                return inputs[:, 1:]
        return np.zeros((len(self.losses), 0))


def compute_validation_metrics(
    tagger: Tagger, config: TaggingConfig, val: Split, objectives: Objectives
) -> dict[str, float]:
    """Return the loss and the metrics of every objective on `val`, with the weights that training uses."""
    predictions = _predict(tagger, val, objectives)
    if not np.isfinite(predictions.losses).all():  # the jets are finite, so the network has diverged
        return {config.train.select: math.nan}
    metrics = {"loss": float(np.average(predictions.losses, weights=val.weights))}
    if not objectives.custom_loss:
        metrics["loss"] = restrict_metric("loss", metrics["loss"], val.weights, val.name, math.inf)
    for objective, inputs in predictions.metric_inputs.items():
        metrics |= objective.compute_metrics(inputs, val.weights)
    if config.decorrelation:
        background = get_background_index(tagger.classes)
        mask = val.labels == background
        metrics["mass_correlation"] = estimate_mass_correlation(
            predictions.logits[mask],
            read_decorrelation_variable(val, config.decorrelation_against)[val.rows[mask]],
            val.weights[mask],
            background,
            tagger.ranks.device,
        )
        metrics["loss"] += config.decorrelation * metrics["mass_correlation"]
    return metrics


def finalise_tagger(
    tagger: Tagger, config: TaggingConfig, splits: Splits, objectives: Objectives
) -> dict[str, Any]:
    """Calibrate `mistag` and σ in `tagger.card` on the validation jets. Return metrics.json's content."""
    predictions = _predict(tagger, splits.val, objectives)
    if config.decorrelation and config.calibrate_mistag:
        _calibrate_mistag(tagger, splits.val, predictions.logits, config.decorrelation_against)
    sigma_factors = dict(tagger.card.sigma_factors)
    targets = {}
    for objective, inputs in predictions.metric_inputs.items():
        if isinstance(objective, Regression):
            factor = objective.fit_sigma_factor(inputs, splits.val.weights)
            sigma_factors[objective.name] = factor * sigma_factors.get(objective.name, 1.0)
            true, predicted, sigma = inputs.T
            targets[objective.name] = Regressed(true, predicted, factor * sigma)
    tagger.card = tagger.card.model_copy(update={"sigma_factors": sigma_factors})
    return _build_report(tagger, splits, predictions.logits, targets)


def _predict(tagger: Tagger, split: Split, objectives: Objectives) -> _Predictions:
    chunk_rows = np.array_split(split.rows, math.ceil(len(split.rows) / tagger.chunk_size))
    chunks = ((split.dataset.take(rows), np.ones(len(rows), bool)) for rows in chunk_rows)
    losses = []
    metric_inputs = {objective: list[np.ndarray]() for objective in objectives.members}
    for (jets, _), arrays in tagger.stream_outputs(chunks, embedding=objectives.needs_embedding):
        outputs = {name: torch.from_numpy(values).float() for name, values in arrays.items()}
        truth = objectives.build_truth(jets)
        losses.append(objectives.compute_loss(outputs, truth).numpy())
        for objective, inputs in metric_inputs.items():
            inputs.append(objective.collect_metric_inputs(outputs, truth).numpy())
    return _Predictions(
        np.concatenate(losses, dtype=np.float64),
        {objective: np.concatenate(inputs, dtype=np.float64) for objective, inputs in metric_inputs.items()},
    )


def _calibrate_mistag(tagger: Tagger, val: Split, logits: np.ndarray, against: str | None) -> None:
    """Add a calibration to `tagger.card`. With the loss term alone, tight cuts still sculpt the mass."""
    background = get_background_index(tagger.classes)
    mask = val.labels == background
    pt, weights = (val.read_array(name)[mask] for name in ("pt", "weights"))
    columns = {against or "jet_mass": read_decorrelation_variable(val, against)[val.rows[mask]], "jet_pt": pt}
    variables = np.column_stack(list(columns.values())).astype(np.float64)
    try:
        calibration = fit_calibration(logits[mask], variables, weights, list(columns), background)
    except JettagError as error:
        if tagger.ranks.is_main_process:
            log.warning("The model has no `mistag`; run `jettag calibrate` on more jets. %s", error)
    else:
        tagger.card = tagger.card.model_copy(update={"calibration": calibration})


def _build_report(
    tagger: Tagger, splits: Splits, val_logits: np.ndarray, val_targets: dict[str, Regressed]
) -> dict[str, Any]:
    """Report on the test jets, or else on the validation jets, with the weights that the files store."""
    val = splits.val
    stored_weights = val.read_array("weights")
    weights = None if (stored_weights == 1).all() else stored_weights
    labels = val.labels if tagger.classes else np.zeros_like(val.labels)
    val_scores = Scores(
        labels, val_logits, weights, tagger.classes, name=val.name, probabilistic=True, targets=val_targets
    )
    val_metrics = val_scores.metrics()
    if "val" in splits.datasets:
        cutflow = val.dataset.cutflow
        jet_count = val_metrics.jets + cutflow.unusable
        val_metrics = replace(
            val_metrics, jets=jet_count, unusable=cutflow.unusable, first_unusable=cutflow.first_unusable
        )
    overlap_count = min(round(estimate_overlap(tagger.card, splits, "val").sum()), len(val.rows))
    val_metrics = replace(val_metrics, notes={**val_metrics.notes, "trained_on": overlap_count})
    keep = tagger.build_read_options(labelled=True).keep  # a calibration needs columns that training did not
    test_files = splits.open_test_files(keep) if splits.config.test else []
    metrics = val_metrics
    if test_files:
        excludes = splits.config.excludes_training_jets
        _, metrics = tagger.measure(test_files, kinematics=False, exclude_training_jets=excludes)
    return metrics.to_dict() | {
        "split": "test" if test_files else "val",
        "validation": val_metrics.to_dict(),
        "validation_sha256": hashlib.sha256(
            labels.tobytes() + stored_weights.astype(np.float32).tobytes()
        ).hexdigest(),
        "classes": list(tagger.classes),
        "data": {split: asdict(dataset.cutflow) for split, dataset in splits.datasets.items()},
        "file_signatures": splits.file_signatures,
        "shared_files": splits.find_shared_files(),
        "shared_jets": splits.duplicate_counts,
    }
