"""Regression of an invariant or equivariant function of two elements X and Y of a Lie algebra."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from jettag import lie
from jettag.config.schema import StrictConfig
from jettag.experiments.algebra.networks import AlgebraModelConfig, ReLNConfig, Signature, build_network
from jettag.experiments.algebra.task import SL3
from jettag.experiments.task import ExperimentConfig, ExperimentTask
from jettag.lie.algebra import trace
from jettag.runtime.distributed import DistributedContext
from jettag.training.task import Batch, Step

ALGEBRAS = {"sp4": lie.sp(4), "sl3": SL3, "gl3": lie.gl(3)}
EVALUATION_BATCH_SIZE = 500  # keeps the activations in the CPU cache

PairCount = Annotated[int, Field(gt=1, le=10_000_000)]


def _compute_invariant_target(X: Tensor, Y: Tensor, angle: Tensor) -> Tensor:
    trace_yy = trace(Y @ Y)
    return angle.sin() + trace_yy.cos() - trace_yy**3 / 2 + torch.linalg.det(X @ Y) + trace(X @ X).exp()


def _compute_bracket_target(X: Tensor, Y: Tensor) -> Tensor:
    """Compute [[X, Y], Y] + [Y, X]."""
    bracket = X @ Y - Y @ X
    return bracket @ Y - Y @ bracket - bracket


TARGETS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "released": lambda X, Y: _compute_invariant_target(X, Y, trace(X @ X)),
    "equation-6": lambda X, Y: _compute_invariant_target(X, Y, trace(X @ Y)),
    "traces": lambda X, Y: trace(X) * trace(Y),
    "brackets": _compute_bracket_target,
}


class RegressionDataConfig(StrictConfig):
    # The algebra of the inputs X and Y, whose coordinates are uniform in ±0.5.
    algebra: Literal["sp4", "sl3", "gl3"] = "sp4"
    # The function to learn: the invariant in the paper's released code, the one in its Eq. 6, tr X · tr Y,
    # or the equivariant [[X, Y], Y] + [Y, X].
    target: Literal["released", "equation-6", "traces", "brackets"] = "released"
    # The random seed of all pairs.
    seed: int = Field(default=0, ge=0)
    # The number of training pairs, which are drawn once.
    train_pairs: PairCount = 10_000
    # The number of validation pairs, which select the best epoch.
    val_pairs: PairCount = 5_000
    # The number of test pairs, on which metrics.json is computed.
    test_pairs: PairCount = 10_000
    # Replace half of the training and validation pairs with random conjugates of the other half.
    augment: bool = False
    # The number of random conjugations of each test pair, for `mse_conjugated` and `invariance_error`.
    conjugations: int = Field(default=20, gt=0)

    @property
    def is_equivariant(self) -> bool:
        return self.target == "brackets"

    def draw_pairs(self, split_index: int, count: int, augment: bool = False) -> tuple[Tensor, Tensor]:
        """Draw float64 inputs (count, dim, 2), and targets (count, 1) or, if equivariant, (count, dim, 1).

        `split_index` selects the random stream: 0 for training, 1 for validation and 2 for testing.
        """
        algebra = ALGEBRAS[self.algebra]
        rng = np.random.default_rng([self.seed, split_index])
        x = algebra.sample(count, 2, rng=rng).mT.contiguous()
        if augment:
            half = count // 2
            x[-half:] = algebra.adjoint(algebra.sample_group(half, rng=rng), x[:half])
        y = TARGETS[self.target](*algebra.matrices(x).unbind(1))
        return x, (algebra.vee(y) if self.is_equivariant else y)[..., None]


class RegressionConfig(ExperimentConfig):
    data: RegressionDataConfig = RegressionDataConfig()  # The input pairs and the target function.
    model: AlgebraModelConfig = ReLNConfig()  # The network's architecture.

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.data.algebra != "gl3" and self.data.target == "traces":
            raise ValueError(f"data.target=traces is zero on {self.data.algebra}. Set data.algebra=gl3")
        return self

    def build_network(self) -> nn.Module:
        invariant_count = None if self.data.is_equivariant else 1
        return build_network(self.model, Signature(ALGEBRAS[self.data.algebra], 2, invariant_count))


class RegressionTask(ExperimentTask):
    schema = RegressionConfig
    supports_cuda_graphs = True

    def __init__(self, config: RegressionConfig, ranks: DistributedContext) -> None:
        super().__init__(config, ranks)
        self.model = config.build_network()
        self.algebra = ALGEBRAS[self.data.algebra]
        self.sample_count = self.data.train_pairs
        self.x, self.y = map(Tensor.float, self.data.draw_pairs(0, self.sample_count, self.data.augment))
        self.validation_pairs = self.data.draw_pairs(1, self.data.val_pairs, self.data.augment)

    def build_batch(self, step: Step) -> Batch:
        indices = step.get_sample_indices()
        return self.select_local_samples(x=self.x[indices], y=self.y[indices])

    def sum_losses(self, batch: Batch) -> Tensor:
        return (self.model(batch["x"]) - batch["y"]).square().flatten(1).mean(1).sum()

    def validate(self) -> dict[str, float]:
        x, y = self.validation_pairs
        return {"loss": float((self._predict(x) - y).square().mean())}

    def build_report(self) -> dict[str, Any]:
        x, y = self.data.draw_pairs(2, self.data.test_pairs)
        prediction = self._predict(x)
        rng = np.random.default_rng([self.data.seed, 3])
        squared_errors, invariance_errors = [], []
        for _ in range(self.data.conjugations):
            g = self.algebra.sample_group(len(x), rng=rng)
            conjugated = self._predict(self.algebra.adjoint(g, x))
            invariance_errors.append((conjugated - self._transform_output(g, prediction)).abs().mean())
            squared_errors.append((self._transform_output(g.inverse(), conjugated) - y).square().mean())
        return {
            "mse": float((prediction - y).square().mean()),
            "mse_conjugated": float(np.mean(squared_errors)),
            "invariance_error": float(np.mean(invariance_errors)),
            "target_variance": float(y.var(0).mean()),
        }

    def _transform_output(self, g: Tensor, y: Tensor) -> Tensor:
        return self.algebra.adjoint(g, y) if self.data.is_equivariant else y

    def _predict(self, x: Tensor) -> Tensor:
        chunks = x.to(self.ranks.device, torch.float32).split(EVALUATION_BATCH_SIZE)
        return torch.cat([self.model(chunk) for chunk in chunks]).to(x)
