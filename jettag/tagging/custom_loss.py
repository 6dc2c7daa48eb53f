"""A loss function that the user supplies, in Python or in the file that `--network` names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from jettag.data import keys
from jettag.data.jets import KINEMATIC_COLUMNS, Jets
from jettag.errors import JettagError, format_option
from jettag.models.base import JetNetwork
from jettag.models.custom import CustomNetwork
from jettag.runtime.user_code import NetworkFile, SourceCode
from jettag.tagging.config import TaggingConfig

Tensors = Mapping[str, Tensor]
LossFunction = Callable[[Tensors, Tensors], Tensor]  # from outputs and truth to (jets,)

COLUMN_PREFIX = "column_"  # + an expression: its key in a batch


class _LossInputs(dict[str, Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        advice = "To read a per-jet column, add it to `loss_columns` in the config."
        if name == "embedding":
            advice = "A network has an embedding only if it ends in a linear layer."
        raise JettagError(f"The custom loss reads `{name}`, but it receives only {', '.join(self)}. {advice}")


@dataclass(frozen=True)
class CustomLoss:
    """`function` with the per-jet expressions `columns` that it reads, and the identity of its `code`."""

    function: LossFunction
    code: SourceCode
    columns: Sequence[str]
    has_embedding: bool  # whether its `outputs` include the network's embedding

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def build_truth(self, jets: Jets) -> dict[str, Tensor]:
        """Return the kinematics and `columns` of `jets`. Integer columns are int64, and others float32."""
        arrays = jets.kinematics()
        truth = {name: torch.tensor(values, dtype=torch.float32) for name, values in arrays.items()}
        for name in self.columns:
            dtype = torch.int64 if jets.columns[name].dtype.kind in "iu" else torch.float32
            truth[COLUMN_PREFIX + name] = torch.tensor(jets.columns[name], dtype=dtype)
        return truth

    def compute_loss(self, outputs: Tensors, batch: Tensors) -> Tensor:
        """Return the loss of each jet, (jets,). `function` gets the same keys in training and validation."""
        names = keys.LABELS, keys.COUNTS, *KINEMATIC_COLUMNS
        truth = {key: batch[key] for key in batch if key in names or key.startswith(keys.TRUTH_PREFIX)}
        truth |= {name: batch[COLUMN_PREFIX + name] for name in self.columns}
        losses = self.function(_LossInputs(outputs), _LossInputs(truth))
        if getattr(losses, "shape", None) != batch["jet_pt"].shape:
            raise JettagError(
                'The custom loss must return one number for each jet, as with reduction="none". '
                "jettag applies the weights and sums them."
            )
        return losses


def select_custom_loss(
    config: TaggingConfig, function: LossFunction | None, files: Sequence[NetworkFile], network: JetNetwork
) -> CustomLoss | None:
    """Return `function`, or else the loss in one of `files`, for training `network`."""
    builder = network.builder if isinstance(network, CustomNetwork) else None
    file = find_loss_file(config, function, files, builder)
    options = config.loss_columns, _has_embedding(network)
    if function:
        return CustomLoss(function, SourceCode.from_object(function, "loss"), *options)
    return CustomLoss(file.compute_loss, file.loss_code, *options) if file and file.loss_code else None


def find_loss_file(
    config: TaggingConfig, function: LossFunction | None, files: Sequence[NetworkFile], builder: object
) -> NetworkFile | None:
    """Return the one of `files` whose loss applies in place of `function`, and check `config` against both.

    The loss of a file whose `Network` is not the `builder` in training, as for a teacher, does not apply.
    """
    loss_files = [
        file
        for file in files
        if not function and file.loss_code and (file is builder or not file.network_code)
    ]
    option = format_option("network", "FILE.py")
    if len(loss_files) > 1:
        raise JettagError(f"Several files of {option} define `compute_loss`. Keep it in only one.")
    if config.loss_columns and not (function or loss_files):
        raise JettagError(f"`loss_columns` needs a custom loss. Define `compute_loss` in {option}.")
    if config.distil and (function or loss_files):
        raise JettagError("`distil` adds to the cross-entropy, so it excludes a custom loss.")
    return loss_files[0] if loss_files else None


def _has_embedding(network: JetNetwork) -> bool:
    members = getattr(network, "member_networks", ())
    return bool(network.last_layer or (members and all(map(_has_embedding, members))))


def collect_code(network: JetNetwork, loss: CustomLoss | None) -> dict[str, SourceCode]:
    """Return the code of each custom network within `network`, and that of `loss`, by a unique name."""
    modules = [module for module in network.modules() if isinstance(module, CustomNetwork)]
    code = {f"network{index or ''}": module.code for index, module in enumerate(modules)}
    return code | ({"loss": loss.code} if loss else {})
