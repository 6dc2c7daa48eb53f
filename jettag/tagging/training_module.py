"""A tagger's network and its loss, without any data."""

import math

import torch
from torch import Tensor

from jettag.config.schema import ComputeConfig
from jettag.data import keys
from jettag.data.classes import get_background_index
from jettag.inference.model_card import ModelCard
from jettag.models.base import JetNetwork
from jettag.runtime.distributed import DistributedContext
from jettag.tagging.config import TaggingConfig
from jettag.tagging.decorrelation import compute_mass_correlation
from jettag.tagging.objectives import Objectives
from jettag.training.task import Batch, TrainingModule

MAX_NEGATIVE_JET_LOSS = 4.0  # above the cross-entropy of a uniform prediction


class TaggingModule(TrainingModule):
    """Computes the loss of a batch. It does not keep `config`, which may hold jets, so it pickles cheaply."""

    model: JetNetwork

    def __init__(
        self,
        config: TaggingConfig,
        model: JetNetwork,
        card: ModelCard,
        objectives: Objectives,
        ranks: DistributedContext,
    ) -> None:
        self.model = model
        self.card = card
        self.objectives = objectives
        self.ranks = ranks
        self.distillation = config.distil
        self.batch_size = config.train.batch_size
        self.set_compute_config(config.compute)
        self.compute_options = model.compute_options
        self.supports_cuda_graphs = (
            model.supports_cuda_graphs and config.compute.pairs != "edges" and not objectives.custom_loss
        )

    def compute_loss(self, batch: Batch) -> Tensor:
        outputs = self.card.run_network(self.model, batch, embedding=self.objectives.needs_embedding)
        outputs = {name: values.float() for name, values in outputs.items()}
        jet_losses = self.objectives.compute_loss(outputs, batch)
        if self.distillation:
            jet_losses = jet_losses + self.distillation.compute_loss_correction(outputs["logits"], batch)
        # Otherwise a network that identifies the jets with negative weights lowers the sum without bound.
        max_loss = MAX_NEGATIVE_JET_LOSS + math.log(len(self.card.classes) or 1)
        jet_losses = torch.where(batch[keys.WEIGHT] < 0, jet_losses.clamp(max=max_loss), jet_losses)
        loss = (jet_losses * batch[keys.WEIGHT]).sum()
        if keys.DECORRELATION_STRENGTH in batch:
            jet_values = outputs["logits"], batch[keys.LABELS], batch[keys.JET_MASS], batch[keys.WEIGHT]
            background = get_background_index(self.card.classes)
            correlation = compute_mass_correlation(*jet_values, self.ranks, self.batch_size, background)
            loss = loss + batch[keys.DECORRELATION_STRENGTH] * correlation
        return loss

    def set_compute_config(self, compute: ComputeConfig) -> None:
        self.model.set_compute_config(compute, self.ranks.device, training=True)

    def pad_batch(self, batch: Batch) -> Batch:
        return self.model.pad_to_static_shapes(batch)
