"""The config sections that every task shares, and validation with readable error messages."""

import difflib
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import ErrorDetails

from jettag.errors import JettagError


class StrictConfig(BaseModel):
    """An immutable config that rejects unknown keys, non-finite numbers, and booleans given as numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and {annotation, *typing.get_args(annotation)} & {int, float}:
            raise ValueError("expected a number")
        return value


class TrainConfig(StrictConfig):
    """The optimiser, the learning-rate schedule, the length of a run, and the selection of its best model."""

    # The random seed for weight initialisation, the order of batches and dropout.
    seed: int = Field(default=0, ge=0, lt=2**63)
    # The number of passes over the training data. The schedule is scaled to this length.
    epochs: int = Field(default=35, gt=0)
    # A time budget for the training loop in seconds, which replaces `epochs`. Such a run is not reproducible.
    max_seconds: float | None = Field(default=None, gt=0)
    # The number of samples in a step, over all ranks. The last incomplete batch of an epoch is dropped.
    batch_size: int = Field(default=128, gt=0)
    # The optimiser. Muon updates matrices of at least 32 × 32, and AdamW the other parameters. SGD uses
    # Nesterov momentum of 0.9.
    optimiser: Literal["adamw", "muon", "sgd"] = "adamw"
    # The peak learning rate. Muon is scaled to use the same values as AdamW.
    learning_rate: float = Field(default=1e-3, gt=0)
    # The weight decay coefficient, which applies to all parameters.
    weight_decay: float = Field(default=0.0, ge=0)
    # The learning-rate schedule. `cosine` warms up for 5% of the run, `lorentznet` has that paper's warm
    # restarts, and `steps` follows `decay_at`.
    schedule: Literal["lorentznet", "cosine", "constant", "steps"] = "cosine"
    # The fractions of the run at which the `steps` schedule lowers the learning rate.
    decay_at: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = ()
    # The factor that multiplies the learning rate at each point of `decay_at`.
    decay: float = Field(default=0.1, gt=0, le=1)
    # The L2 norm to which the gradient is clipped. By default it is not clipped.
    max_gradient_norm: float | None = Field(default=None, gt=0)
    # The validation metric that selects the best epoch.
    select: str = "loss"
    # The decay per step, such as 0.999, of an exponential moving average of the weights, which is validated
    # and saved instead of them. 0 disables it.
    average: float = Field(default=0.0, ge=0, lt=1)


_AutoBool = Annotated[bool | None, BeforeValidator(lambda value: None if value == "auto" else value)]


class ComputeConfig(StrictConfig):
    """The device and backend of a run. Only these keys may change when it resumes.

    On a GPU, a key that is auto or null gets the fastest value that passes a numerical check there.
    """

    # The device type. `auto` selects a GPU if one is available.
    device: Literal["auto", "cpu", "cuda"] = "auto"
    # The implementation of the operations on pairs of constituents. `auto` is `fused` on the CPU. `layerwise`
    # is `fused` with separate layers in place of a fused encoder.
    pairs: Literal["auto", "fused", "layerwise", "dense", "edges"] = "auto"
    # The precision of matrix products. `mixed` uses bfloat16 in training steps if the device supports it, and
    # `bfloat16` also uses it in validation.
    precision: Literal["auto", "float32", "mixed", "bfloat16"] = "auto"
    # Whether training steps on a GPU use torch.compile. By default, runs of under 20,000 steps do not.
    compile: _AutoBool = None
    # Whether training steps on a GPU are replayed as CUDA graphs.
    cuda_graphs: _AutoBool = None
    # The interval between checkpoints in seconds. A checkpoint is also written after each epoch.
    checkpoint_seconds: float = Field(default=300.0, ge=0)
    # Whether to log metrics to RUN/tensorboard. This requires the `tensorboard` extra.
    tensorboard: bool = False

    @property
    def has_fused_pairs(self) -> bool:
        return self.pairs in ("fused", "layerwise")


class RunConfig(StrictConfig):
    """The base of every task's config, which adds `data` and `model`."""

    task: str  # The name of the task, such as tagging.
    train: TrainConfig = TrainConfig()  # The optimiser, the schedule and the length of the run.
    compute: ComputeConfig = ComputeConfig()  # The device and backend.


def validate_config[S: BaseModel](schema: type[S], tree: Any, source: str | Path, *parent_keys: str) -> S:
    """Validate `tree` against `schema`. Errors name `source` and each invalid key, below `parent_keys`."""
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        prefix = "".join(f"{key}." for key in parent_keys)
        messages = (_format_error(schema, details, prefix) for details in error.errors())
        raise JettagError(f"{source}: {' '.join(messages)}") from None


def _iter_keys(annotation: Any, prefix: str = "", ancestors: tuple[Any, ...] = ()) -> Iterator[str]:
    """Yield the dotted keys of all config classes in `annotation`. `ancestors` ends recursive schemas."""
    for argument in typing.get_args(annotation):
        yield from _iter_keys(argument, prefix, ancestors)
    if annotation not in ancestors:
        for name, field in getattr(annotation, "model_fields", {}).items():
            yield prefix + name
            yield from _iter_keys(field.annotation, f"{prefix}{name}.", (*ancestors, annotation))


def _list_item_fields(known_keys: list[str], prefix: str, location: tuple[int | str, ...]) -> list[str]:
    """Return the field names at `location` if it is within a dict or list, whose keys `known_keys` omit."""
    parent = prefix
    is_item = False
    for part in location:
        if f"{parent}{part}" in known_keys:
            parent += f"{part}."
        elif f"{parent}kind" not in known_keys:  # otherwise `part` is the tag of a discriminated union
            is_item = True
    names = (key.removeprefix(parent).partition(".")[0] for key in known_keys if key.startswith(parent))
    return list(dict.fromkeys(names)) if is_item else []


def _format_error(schema: type[BaseModel], error: ErrorDetails, prefix: str) -> str:
    key = prefix + ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        known_keys = list(_iter_keys(schema, prefix))
        if names := _list_item_fields(known_keys, prefix, error["loc"][:-1]):
            return f"Unknown key `{key}`. The keys there are {', '.join(names)}."
        matches = difflib.get_close_matches(key, known_keys, n=1)
        if matches == [key]:
            return f"`{key}` belongs to another kind of {key.partition('.')[0]}."
        return f"Unknown key `{key}`." + (f" Did you mean `{matches[0]}`?" if matches else "")
    if error["type"] == "missing":
        key = next((child for child in _iter_keys(schema, prefix) if child.startswith(f"{key}.")), key)
        return f"`{key}` is not set. Add it to the config, or give the override {key}=..."
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    value_text = f" is {error['input']!r}" if isinstance(error["input"], str | int | float | None) else ""
    return f"`{key}`{value_text}: {message}." if key else f"{message}."
