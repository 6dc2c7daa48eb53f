"""k-fold cross-validation: one model per fold, combined so that each jet's scorer never trained on it."""

from collections.abc import Sequence
from typing import Any

import torch

from jettag.inference.model_card import FoldAssignment, LoadedModel, read_tagger, write_tagger
from jettag.inference.provenance import JetSketch
from jettag.inference.tagger import Tagger
from jettag.models.ensemble import FoldsConfig
from jettag.runtime.files import write_json
from jettag.tagging.config import TaggingConfig
from jettag.tagging.ensemble import combine_models
from jettag.tagging.inputs import TrainingInputs
from jettag.tagging.objectives import Objectives
from jettag.tagging.pretrained import ModelLoader, PretrainedModels
from jettag.tagging.validation import finalise_tagger
from jettag.training.run_directory import RunDirectory
from jettag.training.task import TrainFunction


def train_folds(
    config: TaggingConfig, run_directory: RunDirectory, train_single: TrainFunction, loader: ModelLoader
) -> dict[str, Any]:
    """Train each fold as a resumable run in `fold-K`, write the combined model, and return its metrics."""
    assert config.data.folds
    ranks = run_directory.ranks
    fold_paths = [run_directory.path / f"fold-{fold}" for fold in range(config.data.folds)]
    summaries = []
    with run_directory.record_folds(config):
        for fold, path in enumerate(fold_paths):
            fold_config = config.model_copy(update={"data": config.data.model_copy(update={"fold": fold})})
            with RunDirectory(path, ranks) as fold_directory:
                summaries.append(train_single(fold_config, fold_directory)["training"])

    members = [read_tagger(path, loader.builders) for path in fold_paths]
    folding = FoldAssignment(event=config.data.event, folds=config.data.folds)
    network, card = combine_models(FoldsConfig, members, folding=folding, **_join_training_records(members))
    tagger = Tagger(network, card, ranks=ranks)
    network.set_compute_config(config.compute, ranks.device, training=False)
    network.to(ranks.device).eval()
    splits = TrainingInputs(config, PretrainedModels.load(config, loader)).open_splits(ranks)
    splits.val.dataset.include_column(config.data.event)
    with torch.no_grad():
        metrics = finalise_tagger(tagger, config, splits, Objectives(card))
    metrics["training"] = {"folds": summaries}

    def write_results() -> None:
        digests = [member.digest for member in members]
        write_tagger(run_directory.model_path, network, tagger.card, members=digests)
        write_json(run_directory.metrics_path, metrics)

    ranks.run_on_main_process(write_results)
    return metrics


def _join_training_records(members: Sequence[LoadedModel]) -> dict[str, Any]:
    """Return the card fields that record the training jets of each of `members`, if all of them have one."""
    cards = [member.card for member in members]
    if not all(card.training_jets for card in cards):
        return {"training_jets": (), "trained_on": ()}
    return {"training_jets": tuple(JetSketch.merge(card.training_jets, len(cards)) for card in cards)}
