"""Read the PyTorch checkpoints of other programs, without running any code from them."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from jettag.errors import JettagError


def read_state_dict(checkpoint: Path) -> tuple[dict[str, Tensor], list[str]]:
    """Return the float32 tensors, and the names of all modules (even without weights), if recorded."""
    if not checkpoint.is_file():
        raise JettagError(f"{checkpoint}: no such file.")
    try:
        state = torch.load(checkpoint, map_location="cpu", weights_only=True)
        tensors = {name: value.float() for name, value in state.items() if "num_batches_tracked" not in name}
    except Exception:  # torch's loader raises many exception types on a bad file
        raise JettagError(
            f"{checkpoint}: is truncated, or is not a PyTorch state dictionary of plain tensors."
        ) from None
    return tensors, list(getattr(state, "_metadata", ()))


def describe_checkpoint(checkpoint: Path) -> dict[str, str]:
    """Return the name and hash of `checkpoint`, for the header of the imported model."""
    return {"file": checkpoint.name, "sha256": hashlib.sha256(checkpoint.read_bytes()).hexdigest()}
