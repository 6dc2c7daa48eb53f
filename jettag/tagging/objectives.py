"""The training objectives of a tagger. Each has its truth, its loss and its validation metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jettag.data import keys
from jettag.data.jets import Jets
from jettag.evaluation import Regressed, Scores
from jettag.evaluation.roc import compute_weighted_quantile
from jettag.evaluation.vertices import count_vertices
from jettag.inference.model_card import ModelCard
from jettag.inference.targets import ConstituentTarget, PairTarget, Target
from jettag.models.base import CONSTITUENT_PREFIX
from jettag.models.vertexing import PAIR_PREFIX, compute_pair_logits, find_packed_vertices, iter_padded_blocks
from jettag.tagging.custom_loss import CustomLoss, Tensors

IS_ORIGINAL = "(is original)"  # a feature that is 1, or NaN for a constituent that augmentation added
ONE_SIGMA_COVERAGE = 0.6827
MIN_SIGMA_JETS = 20  # below this, σ is not calibrated


class Objective(ABC):
    """`outputs` are those of `ModelCard.run_network`, and `truth` has the tensors of all objectives.

    Metrics whose names end in `accuracy` or `auc` are better when higher, and all others when lower.
    """

    @abstractmethod
    def build_truth(self, jets: Jets) -> dict[str, Tensor]:
        """Return the tensors that this objective adds to a batch."""

    @abstractmethod
    def compute_loss(self, outputs: Tensors, truth: Tensors) -> Tensor:
        """Return the unweighted loss of each jet, (jets,)."""

    @abstractmethod
    def collect_metric_inputs(self, outputs: Tensors, truth: Tensors) -> Tensor:
        """Return the values (jets, columns) that `compute_metrics` needs."""

    @abstractmethod
    def compute_metrics(self, metric_inputs: np.ndarray, weights: np.ndarray) -> dict[str, float]:
        """Return the metrics over all jets, whose `weights` are (jets,)."""


@dataclass(eq=False)
class Classification(Objective):
    """The cross-entropy of each jet's class. The metric inputs are the label, then the logits."""

    classes: Sequence[str]

    def build_truth(self, jets: Jets) -> dict[str, Tensor]:
        return {keys.LABELS: torch.tensor(jets.labels, dtype=torch.int64)}

    def compute_loss(self, outputs: Tensors, truth: Tensors) -> Tensor:
        return F.cross_entropy(outputs["logits"], truth[keys.LABELS], reduction="none")

    def collect_metric_inputs(self, outputs: Tensors, truth: Tensors) -> Tensor:
        return torch.column_stack([truth[keys.LABELS], outputs["logits"]])

    def compute_metrics(self, metric_inputs: np.ndarray, weights: np.ndarray) -> dict[str, float]:
        labels = metric_inputs[:, 0].astype(np.int16)
        logits = metric_inputs[:, 1:]
        accuracy = np.average(logits.argmax(1) == labels, weights=weights)
        scores = Scores(
            labels, logits, None if (weights == 1).all() else weights, tuple(self.classes), probabilistic=True
        )
        return {"accuracy": float(accuracy), "auc": float(scores.metrics().auc or 0)}


@dataclass(eq=False)
class Regression(Objective):
    """An L1 loss, so the prediction learns the median, and a quantile loss, so σ covers 68% of the jets.

    Unlike a Gaussian likelihood, these hold for any tails. The metric inputs are truth, prediction and σ.
    """

    name: str
    target: Target

    def build_truth(self, jets: Jets) -> dict[str, Tensor]:
        values = jets.columns[self.target.value]
        return {keys.TRUTH_PREFIX + self.name: torch.tensor(values, dtype=torch.float32)}

    def compute_loss(self, outputs: Tensors, truth: Tensors) -> Tensor:
        true, predicted, sigma = self.collect_metric_inputs(outputs, truth).unbind(1)
        has_truth = true.isfinite()
        error = (predicted - torch.where(has_truth, true, 0)).abs()
        excess = error.detach() - sigma
        quantile_loss = torch.maximum(ONE_SIGMA_COVERAGE * excess, (ONE_SIGMA_COVERAGE - 1) * excess)
        return (error + quantile_loss) * has_truth * (self.target.weight / (self.target.scale or 1.0))

    def collect_metric_inputs(self, outputs: Tensors, truth: Tensors) -> Tensor:
        prediction = outputs[f"pred_{self.name}"], outputs[f"pred_{self.name}_sigma"]
        return torch.stack([truth[keys.TRUTH_PREFIX + self.name], *prediction], 1)

    def compute_metrics(self, metric_inputs: np.ndarray, weights: np.ndarray) -> dict[str, float]:
        metrics = Regressed(*metric_inputs.T).metrics(weights)
        return {f"{self.name}_{key}": getattr(metrics, key) for key in ("bias", "resolution", "coverage")}

    def fit_sigma_factor(self, metric_inputs: np.ndarray, weights: np.ndarray) -> float:
        """Return the factor that makes σ cover 68% of these jets. Dropout and overfitting bias σ."""
        valid = np.isfinite(metric_inputs[:, 0]) & (weights > 0)
        if valid.sum() < MIN_SIGMA_JETS:
            return 1.0
        true, predicted, sigma = metric_inputs[valid].T
        pulls = np.abs(predicted - true) / sigma
        return float(compute_weighted_quantile(pulls, weights[valid], ONE_SIGMA_COVERAGE))


@dataclass(eq=False)
class ConstituentClassification(Objective):
    """The mean cross-entropy over those constituents of a jet that have a class."""

    name: str
    target: ConstituentTarget

    def build_truth(self, jets: Jets) -> dict[str, Tensor]:
        values = jets.features[self.target.value]
        labels = torch.from_numpy(np.where(np.isfinite(values) & (values >= 0), values, -1).astype(np.int64))
        return {keys.TRUTH_PREFIX + self.name: labels, keys.COUNTS: torch.tensor(jets.counts)}

    def compute_loss(self, outputs: Tensors, truth: Tensors) -> Tensor:
        total, count = self._sum_per_jet(outputs, truth, partial(F.cross_entropy, reduction="none")).unbind(1)
        return float(self.target.weight) * total / count.clamp(min=1)

    def collect_metric_inputs(self, outputs: Tensors, truth: Tensors) -> Tensor:
        return self._sum_per_jet(outputs, truth, lambda logits, labels: logits.argmax(1) == labels)

    def compute_metrics(self, metric_inputs: np.ndarray, weights: np.ndarray) -> dict[str, float]:
        correct, total = weights @ metric_inputs
        return {f"{self.name}_accuracy": float(correct / total) if total else 0.0}

    def _sum_per_jet(self, outputs: Tensors, truth: Tensors, function: Callable[..., Tensor]) -> Tensor:
        """Return the sum of `function(logits, labels)` over labelled constituents, and their count."""
        logits = outputs[CONSTITUENT_PREFIX + self.name]
        labels = truth[keys.TRUTH_PREFIX + self.name]
        counts = truth[keys.COUNTS]
        valid = (labels >= 0) & ~logits[:, 0].isnan()
        values = function(logits.nan_to_num(), labels.clamp(min=0)) * valid
        terms = torch.stack([values, valid], 1).to(logits.dtype)
        return terms.new_zeros(len(counts), 2).index_add(0, torch.repeat_interleave(counts), terms)


@dataclass(eq=False)
class Vertexing(Objective):
    """The mean binary cross-entropy, over the pairs of a jet's constituents, of sharing a vertex.

    The metric inputs are the numbers of true, found and matched vertices.
    """

    name: str
    target: PairTarget

    def build_truth(self, jets: Jets) -> dict[str, Tensor]:
        vertices = torch.tensor(jets.features[self.target.value], dtype=torch.float64)
        return {keys.TRUTH_PREFIX + self.name: vertices, keys.COUNTS: torch.tensor(jets.counts)}

    def compute_loss(self, outputs: Tensors, truth: Tensors) -> Tensor:
        embeddings = outputs[PAIR_PREFIX + self.name]
        vertices = truth[keys.TRUTH_PREFIX + self.name]
        is_known = vertices.isfinite() & ~embeddings[:, 0].isnan()
        embeddings = embeddings.nan_to_num()
        # The empty sum gives the head a gradient even if no jet has a pair.
        losses = embeddings[:0].sum().repeat(len(truth[keys.COUNTS]))
        for jet_indices, rows, mask in iter_padded_blocks(truth[keys.COUNTS]):
            logits = compute_pair_logits(F.embedding(rows, embeddings))
            padded = vertices[rows]
            labels = (padded[:, None] == padded[..., None]) & (padded[:, None] >= 0)
            mask = mask & is_known[rows]
            pair_mask = (mask[:, None] & mask[..., None]).triu(1)
            terms = F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), reduction="none")
            means = (terms * pair_mask).sum((1, 2)) / pair_mask.sum((1, 2)).clamp(min=1)
            losses = losses.index_add(0, jet_indices, means)
        return float(self.target.weight) * losses

    def collect_metric_inputs(self, outputs: Tensors, truth: Tensors) -> Tensor:
        embeddings = outputs[PAIR_PREFIX + self.name].numpy()
        counts = truth[keys.COUNTS].numpy()
        found = find_packed_vertices(embeddings, counts)
        return torch.from_numpy(count_vertices(truth[keys.TRUTH_PREFIX + self.name].numpy(), found, counts))

    def compute_metrics(self, metric_inputs: np.ndarray, weights: np.ndarray) -> dict[str, float]:
        true, found, matched = weights @ metric_inputs
        totals = {f"{self.name}_efficiency": true, f"{self.name}_purity": found}
        return {key: float(matched / total) if total else 0.0 for key, total in totals.items()}


class Objectives:
    """All objectives of the tagger with `card`. `custom_loss` replaces the sum of their losses."""

    def __init__(self, card: ModelCard, custom_loss: CustomLoss | None = None) -> None:
        self.members: list[Objective] = [Classification(card.classes)] if card.classes else []
        self.members += [Regression(*item) for item in card.targets.items()]
        self.members += [ConstituentClassification(*item) for item in card.constituent_targets.items()]
        self.members += [Vertexing(*item) for item in card.pair_targets.items()]
        self.custom_loss = custom_loss
        self.needs_embedding = bool(custom_loss and custom_loss.has_embedding)
        self.card = card

    def build_truth(self, jets: Jets) -> dict[str, Tensor]:
        """Return the truth of every objective, and the columns of a custom loss.

        `jets` have raw columns. A constituent whose feature `IS_ORIGINAL` is NaN has no truth.
        """
        pipeline = self.card.pipeline
        derived = pipeline.evaluate(jets, self.card.truth_variables)
        if (flags := jets.features.get(IS_ORIGINAL)) is not None:
            features = {name: values * flags for name, values in derived.features.items()}
            derived = replace(derived, features=features)
        truth: dict[str, Tensor] = {}
        for objective in self.members:
            truth |= objective.build_truth(derived)
        if self.custom_loss:
            truth |= self.custom_loss.build_truth(pipeline.recompute_columns(jets, self.custom_loss.columns))
        return truth

    def compute_loss(self, outputs: Tensors, truth: Tensors) -> Tensor:
        """Return the unweighted loss of each jet, (jets,)."""
        if not self.custom_loss:
            first, *others = (objective.compute_loss(outputs, truth) for objective in self.members)
            return sum(others, first)
        return self.custom_loss.compute_loss(outputs, truth)
