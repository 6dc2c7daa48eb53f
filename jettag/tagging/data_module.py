"""The training batches of a tagger."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from jettag.data import keys
from jettag.data.augmentation import count_rows, find_changed_jets, select_neutral_features
from jettag.data.batching import count_pairs
from jettag.data.jets import Jets
from jettag.datasets.sampler import BlockShuffleSampler, SampledJets
from jettag.datasets.splits import Split
from jettag.inference.model_card import ModelCard
from jettag.inference.tagger import Tagger
from jettag.runtime.distributed import DistributedContext
from jettag.tagging.column_teacher import read_column_logits
from jettag.tagging.config import TaggingConfig
from jettag.tagging.decorrelation import compute_strength, read_decorrelation_variable
from jettag.tagging.objectives import IS_ORIGINAL, Objectives
from jettag.training.task import Batch, Step

SAMPLE_JET_COUNT = 512


class LocalSelection(NamedTuple):
    """The jets of a global batch that belong to one rank."""

    positions: np.ndarray  # in the global batch
    row_counts: np.ndarray  # the constituents of each, with those that augmentation adds or drops
    draws: np.ndarray | None  # from `AugmentationConfig.draw`
    changed_count: int  # of the jets that `draws` change, which come first
    loss_inputs: Batch  # those that do not depend on the constituents


class TaggingDataModule:
    """Samples jets from `train`, augments them, and adds the network's inputs and the inputs of the loss."""

    def __init__(
        self,
        config: TaggingConfig,
        train: Split,
        card: ModelCard,
        objectives: Objectives,
        teachers: Sequence[Tagger],
        column_teachers: Sequence[Mapping[str, str]] = (),
    ) -> None:
        self.config = config
        self.train = train
        self.card = card
        self.objectives = objectives
        batch_size = config.train.batch_size
        self.sampler = BlockShuffleSampler(train.dataset, train.rows, config.train.seed, batch_size)
        # Weights that add up to 1 over an average global batch make the loss independent of the rank count.
        weights = train.dataset_weights / (train.weights.mean() * batch_size)
        self.jet_arrays = {keys.WEIGHT: weights.astype(np.float32)}  # by batch key, with a row for each jet
        if config.decorrelation:
            self.jet_arrays[keys.JET_MASS] = read_decorrelation_variable(train, config.decorrelation_against)
        if config.distil:
            where = config.distil.where
            column_logits = [read_column_logits(item, train, card.classes, where) for item in column_teachers]
            self.jet_arrays[keys.TEACHER_LOGITS] = config.distil.compute_teacher_logits(
                teachers, train.dataset, card.classes, column_logits
            )
            train.dataset.restrict_features([*card.features, *card.truth_variables.raw_features])

    @cached_property
    def sample_jets(self) -> Jets:
        """Some training jets, evenly spaced over the files."""
        return self.train.dataset.take(self.train.rows[:: 1 + len(self.train.rows) // SAMPLE_JET_COUNT])

    @cached_property
    def neutral_features(self) -> Mapping[str, np.ndarray]:
        """The features that the soft particles of augmentation copy."""
        return select_neutral_features(self.sample_jets) if self.config.augment.soft else {}

    def build_batch(self, step: Step, ranks: DistributedContext) -> Batch:
        """Return the part of the global batch of `step` that belongs to `ranks`."""
        return self._build_local_batch(self.sampler.sample_batch(step.index), step, ranks)

    def build_largest_batch(self, step: Step, ranks: DistributedContext) -> Batch:
        """As `build_batch`, with the first jet replaced by the training jet with the most constituents."""
        dataset = self.train.dataset
        rows = self.sampler.sample_batch(step.index).rows.copy()
        rows[0] = self.train.rows[dataset.counts[self.train.rows].argmax()]
        return self._build_local_batch(SampledJets(*dataset.read(rows), rows), step, ranks)

    def select_local_jets(
        self, rows: np.ndarray, counts: np.ndarray, step: Step, ranks: DistributedContext
    ) -> LocalSelection:
        """Select the part for `ranks` of a global batch: the jets at `rows`, with `counts` constituents."""
        config = self.config
        # Random numbers are drawn for the global batch, so that they do not depend on the rank count.
        rng = step.create_rng()
        random_keys = rng.integers(2**31, size=len(rows))
        draws = config.augment.draw(counts, rng) if config.augment else None
        row_counts = counts if draws is None else count_rows(draws)
        local = ranks.get_local_indices(count_pairs(row_counts))
        is_changed = np.zeros(len(local), bool) if draws is None else find_changed_jets(draws[local])
        local = np.concatenate([local[is_changed], local[~is_changed]])
        loss_inputs = {key: torch.from_numpy(array[rows[local]]) for key, array in self.jet_arrays.items()}
        loss_inputs[keys.RANDOM_KEY] = torch.from_numpy(random_keys[local])
        if config.decorrelation:
            strength = compute_strength(step, config.decorrelation, config.decorrelation_ramp)
            loss_inputs[keys.DECORRELATION_STRENGTH] = torch.tensor(strength)
        local_draws = None if draws is None else draws[local]
        return LocalSelection(local, row_counts[local], local_draws, int(is_changed.sum()), loss_inputs)

    def _build_local_batch(self, global_batch: SampledJets, step: Step, ranks: DistributedContext) -> Batch:
        stored, indices, rows = global_batch
        selection = self.select_local_jets(rows, stored.counts[indices], step, ranks)
        indices = indices[selection.positions]
        changed_count = selection.changed_count
        jets = self._flag_originals(stored.take(indices[changed_count:]))
        if changed_count and selection.draws is not None:
            originals = self._flag_originals(stored.take(indices[:changed_count]))
            flags = list(originals.features.keys() & {IS_ORIGINAL})
            varied = self.config.augment.apply_draws(
                originals, selection.draws[:changed_count], self.neutral_features, flags
            )
            jets = Jets.concatenate([varied, jets]) if len(jets) else varied
        return self.card.build_batch(jets) | self.objectives.build_truth(jets) | selection.loss_inputs

    def _flag_originals(self, jets: Jets) -> Jets:
        """Add the feature IS_ORIGINAL, if augmentation may add constituents that lack the model's truth."""
        if not (self.config.augment and self.card.truth_features):
            return jets
        return replace(jets, features={**jets.features, IS_ORIGINAL: np.ones(len(jets.p4), np.float32)})
