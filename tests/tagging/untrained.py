"""Small taggers with random weights, for any inputs and outputs."""

import torch

from jettag.inference.model_card import ModelCard
from jettag.inference.tagger import Tagger
from jettag.models.invariant_transformer import InvariantTransformerConfig

SMALL_NETWORK = InvariantTransformerConfig(width=16, blocks=1, heads=1)


def build_untrained_tagger(network_config=SMALL_NETWORK, builders=(), **card_fields):
    card = ModelCard.model_validate(
        {"preprocessing": {}, "classes": ("qcd", "top"), "pt_range": (100, 2000)} | card_fields
    )
    torch.manual_seed(0)
    network = network_config.build_network(card.dimensions, builders).eval()
    with torch.no_grad():
        for weight in network.parameters():  # a weight that is initialised to zero could hide a bug
            weight += 0.05 * torch.randn_like(weight)
    tagger = Tagger(network, card, "untrained")
    tagger.set_compute_config(network.compute)
    return tagger
