"""The state of a run. The field names of `BestCheckpoint` and `TrainerState` are stored in files."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from jettag.storage.migrations import detect_run_version, migrate_config


@dataclass
class BestCheckpoint:
    """The weights with the best value of the validation metric so far."""

    metric: str
    value: float
    epoch: int
    step: int
    weights: dict[str, Tensor] = field(repr=False)
    stage: int = 0  # from `Task.after_step`

    def is_better_than(self, other: BestCheckpoint | None, maximised_suffixes: tuple[str, ...]) -> bool:
        """Compare the stages, then the values. Higher is better for metrics with `maximised_suffixes`."""
        if other is None:
            return True
        if self.stage != other.stage:
            return self.stage > other.stage
        if self.metric.endswith(maximised_suffixes):
            return self.value > other.value
        return self.value < other.value

    def to_json(self) -> dict[str, Any]:
        """Return all fields except the weights."""
        return {name: value for name, value in vars(self).items() if name != "weights"}


@dataclass
class TrainerState:
    """The counters and the history of the training loop."""

    step: int = 0  # the number of completed steps
    seconds: float = 0.0  # in the training loop, excluding warm-up steps
    loss_sum: float = 0.0  # over the steps since the last validation
    stage: int = 0  # from `Task.after_step`
    history: list[dict[str, float]] = field(default_factory=list)  # one row for each validation

    @property
    def steps_since_validation(self) -> int:
        return self.step - (int(self.history[-1]["step"]) if self.history else 0)


@dataclass
class Checkpoint:
    """Everything that a run needs to resume exactly."""

    state: TrainerState
    weights: dict[str, Tensor]
    optimiser_state: dict[str, Tensor]
    ema_weights: dict[str, Tensor]
    best: BestCheckpoint | None
    fingerprint: dict[str, Any]


class ExistingRun(NamedTuple):
    """The stopped or finished run that a run directory contains."""

    record: dict[str, Any]  # run.json as stored
    fingerprint: dict[str, Any]  # from `Task.compute_fingerprint`; empty if no file that stores it is intact
    metrics: dict[str, Any] | None = None  # metrics.json, if the run has finished

    @property
    def format_version(self) -> int:
        """The format in which the run was started."""
        return detect_run_version(self.record)

    @property
    def config(self) -> dict[str, Any]:
        """The run's config, migrated to the current format."""
        return migrate_config(self.record)
