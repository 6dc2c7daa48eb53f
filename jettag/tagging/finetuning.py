"""Initialising a network from a pretrained one: weight transfer, and a linear probe for new classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jettag.data.classes import find_class
from jettag.data.preprocessing import Features
from jettag.datasets.splits import Split
from jettag.errors import JettagError
from jettag.inference.engine import InferenceEngine
from jettag.inference.model_card import LoadedModel, ModelCard
from jettag.models.base import JetNetwork
from jettag.models.collection_encoder import SUMMARY_WIDTH
from jettag.runtime.distributed import DistributedContext

MAX_PROBE_JETS = 5000
L2_PENALTIES = (1000, 300, 100, 30, 10, 3, 1)  # candidates, for embeddings whose variances average 1
PROBE_FOLDS = 3  # of the cross-validation that selects the penalty


def transfer_weights(pretrained: LoadedModel, network: JetNetwork, card: ModelCard) -> None:
    """Copy the weights of `pretrained` into `network`, which has the same architecture but the card `card`.

    Inputs and outputs are matched by name. A new input starts with zero weights. A new class keeps its random
    weights, unless it has the index of a class that was removed.
    """
    old_weights = pretrained.network.state_dict()
    dimensions = pretrained.card.dimensions
    new_inputs = _list_inputs(card)
    old_inputs = _list_inputs(pretrained.card)
    input_map = _match_indices(new_inputs, old_inputs)
    output_map = _match_outputs(card, pretrained.card)
    # A weight belongs to an input or output layer if its shape changes with one more input or output.
    with_extra_input = old_weights
    if new_inputs != old_inputs:
        if any(getattr(module, "has_fixed_inputs", False) for module in network.modules()):
            raise JettagError(
                f"The network `{pretrained.config.name}` cannot be fine-tuned with other inputs than it has. "
                "Leave `preprocessing` unchanged, or train a new network with this model as distil.teacher."
            )
        wider = replace(dimensions, scalar_count=dimensions.scalar_count + 1)
        with_extra_input = pretrained.network.rebuild(wider).state_dict()
    longer = replace(dimensions, output_count=dimensions.output_count + 1)
    with_extra_output = pretrained.network.rebuild(longer).state_dict()

    weights = network.state_dict()
    for name, weight in weights.items():
        if name not in old_weights or name.endswith("signature"):
            continue
        old = old_weights[name]
        if with_extra_output[name].shape != old.shape:
            if weight.shape[1:] == old.shape[1:]:
                weight[list(output_map)] = old[list(output_map.values())]
        elif with_extra_input[name].shape != old.shape:
            start = old.shape[1] - len(old_inputs)  # the node scalars are the last columns
            weight[:, :start] = old[:, :start]
            weight[:, start:] = 0
            weight[:, start:][:, list(input_map)] = old[:, start:][:, list(input_map.values())]
        elif weight.shape == old.shape:
            weight.copy_(old)
    network.load_state_dict(weights)  # runs the modules' load hooks


def has_new_classes(card: ModelCard, pretrained: ModelCard) -> bool:
    """Whether `card` has a class that cannot be matched by name to one of `pretrained`."""
    matches = [_find_named_class(name, pretrained) for name in card.classes]
    return card.classes != pretrained.classes and None in matches


def _find_named_class(name: str, card: ModelCard) -> int | None:
    # A class that is named by a number never matches: the number may mean something else in another file.
    return None if name.isdecimal() else find_class(name, card.classes)


def _list_inputs(card: ModelCard) -> list[object]:
    """Return an identifier for each node scalar, in order."""

    def list_scalars(kind: str, features: Features) -> list[object]:
        return [
            (kind, name, feature.transform, index)
            for name, feature in features.items()
            for index in range(feature.width)
        ]

    preprocessing = card.preprocessing
    scalars = ["mass", "beam", *list_scalars("constituent", preprocessing.features)]
    scalars += list_scalars("jet", preprocessing.jet_features)
    for name, inputs in preprocessing.collections.items():
        item_scalars = list_scalars("item", inputs.features)
        scalars += [(name, inputs.momenta, item_scalars, index) for index in range(SUMMARY_WIDTH)]
    return scalars


def _match_indices(new: Sequence[object], old: Sequence[object]) -> dict[int, int]:
    return {index: old.index(name) for index, name in enumerate(new) if name in old}


def _match_outputs(new: ModelCard, old: ModelCard) -> dict[int, int]:
    """Map new output indices to old ones: classes by name or else by index, then two for each target."""
    candidates = enumerate(_find_named_class(name, old) for name in new.classes)
    by_name = {new_index: old_index for new_index, old_index in candidates if old_index is not None}
    common_indices = range(min(len(new.classes), len(old.classes)))
    matches = {index: index for index in common_indices if index not in by_name.values()} | by_name
    for new_index, old_index in _match_indices(list(new.targets), list(old.targets)).items():
        for offset in range(2):
            matches[len(new.classes) + 2 * new_index + offset] = len(old.classes) + 2 * old_index + offset
    return matches


class _ProbeData(NamedTuple):
    embeddings: Tensor  # (jets, width), standardised
    logits: Tensor  # (jets, classes), of the network before the probe
    labels: Tensor  # (jets,)
    weights: Tensor  # (jets,)

    def select(self, mask: Tensor) -> _ProbeData:
        return _ProbeData(*(tensor[mask] for tensor in self))

    def compute_loss(self, weight: Tensor, bias: Tensor, logit_scale: Tensor) -> Tensor:
        logits = F.linear(self.embeddings, weight, bias) + logit_scale * self.logits
        return F.cross_entropy(logits, self.labels, reduction="none") @ self.weights


def fit_linear_probe(network: JetNetwork, card: ModelCard, train: Split, ranks: DistributedContext) -> None:
    """Fit the class outputs of the last layer by logistic regression on the embeddings of `train`.

    Otherwise the first steps of fine-tuning would distort the whole network to suit random outputs. The
    regression also has the present logits as an input, so it keeps as much of them as helps.
    """
    layer = network.get_submodule(network.last_layer) if network.last_layer else None
    if not isinstance(layer, nn.Linear) or layer.bias is None:
        return
    rows = np.random.default_rng(0).permutation(train.rows[train.weights > 0])[:MAX_PROBE_JETS]

    def fit_probe() -> tuple[Tensor, Tensor, Tensor]:
        jets = train.dataset.take(rows)
        outputs = InferenceEngine(network, card).compute_outputs(jets, embedding=True)
        jet_weights = train.dataset_weights[rows]
        arrays = outputs["embedding"], outputs["logits"], jet_weights / jet_weights.mean()
        embeddings, logits, weights = (torch.from_numpy(array).double().nan_to_num() for array in arrays)
        mean = embeddings.mean(0)
        scale = embeddings.var(0, correction=0).mean().sqrt() + 1e-12
        data = _ProbeData((embeddings - mean) / scale, logits, torch.tensor(jets.labels).long(), weights)
        weight, bias, logit_scale = _fit_logistic_regression(data, _select_penalty(data))
        return weight / scale, bias - weight @ mean / scale, logit_scale

    *updates, logit_scale = ranks.run_on_main_process(fit_probe)
    with torch.no_grad():
        for parameter, update in zip((layer.weight, layer.bias), updates, strict=True):
            parameter[: len(update)] = logit_scale * parameter[: len(update)] + update


def _select_penalty(data: _ProbeData) -> float:
    """Lower the penalty for as long as the cross-validated loss improves."""
    folds = torch.arange(len(data.labels)) % PROBE_FOLDS
    best_penalty = L2_PENALTIES[0]
    best_loss = np.inf
    for penalty in L2_PENALTIES:
        loss = 0.0
        for fold in range(PROBE_FOLDS):
            parameters = _fit_logistic_regression(data.select(folds != fold), penalty)
            loss += data.select(folds == fold).compute_loss(*parameters).item()
        if not loss < best_loss:
            break
        best_penalty, best_loss = penalty, loss
    return best_penalty


def _fit_logistic_regression(data: _ProbeData, penalty: float) -> list[Tensor]:
    """Return the `weight`, `bias` and `logit_scale` that minimise the penalised loss."""
    jet_count, class_count = data.logits.shape
    shapes = (class_count, data.embeddings.shape[1]), (class_count,), ()
    parameters = [data.embeddings.new_zeros(shape, requires_grad=True) for shape in shapes]
    optimiser = torch.optim.LBFGS(
        parameters, max_iter=100, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def compute_gradients() -> Tensor:
        optimiser.zero_grad()
        weight, bias, logit_scale = parameters
        loss = data.compute_loss(*parameters) + penalty * weight.square().sum()
        # The weak penalties on `bias` and `logit_scale` keep them finite if a class is rare.
        loss = (loss + 0.01 * bias.square().sum() + logit_scale**2) / max(jet_count, 1)
        loss.backward()
        return loss

    optimiser.step(compute_gradients)
    return [parameter.detach() for parameter in parameters]
