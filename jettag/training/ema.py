"""An exponential moving average (EMA) of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class WeightEma:
    """The average of the floating-point state of `model`. With a `decay` of 0, every method is a no-op."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = model
        self.decay = decay
        self.reset()

    def reset(self, saved_weights: Mapping[str, Tensor] | None = None) -> None:
        """Restart the average at `saved_weights`, or at the model's current weights."""
        state = self.model.state_dict() if self.decay else {}
        self._model_weights = {name: value for name, value in state.items() if value.is_floating_point()}
        initial = saved_weights or state
        self.weights = {
            name: initial[name].to(value, copy=True) for name, value in self._model_weights.items()
        }

    def update(self, step: int) -> None:
        """Add the model's weights after `step` steps to the average."""
        if self.weights:
            # A lower decay at the start removes the random initial weights quickly.
            decay = min(self.decay, step / (step + 9))
            torch._foreach_lerp_(list(self.weights.values()), list(self._model_weights.values()), 1 - decay)

    @contextmanager
    def swap_weights(self) -> Iterator[None]:
        """Load the average into the model for the duration of the block."""
        original_weights = {name: value.clone() for name, value in self._model_weights.items()}
        self._load_weights(self.weights)
        yield
        self._load_weights(original_weights)

    def _load_weights(self, weights: dict[str, Tensor]) -> None:
        if weights:
            self.model.load_state_dict(self.model.state_dict() | weights)
