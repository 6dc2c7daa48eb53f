"""Read and write models and checkpoints: each is one safetensors file with a JSON header and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from jettag import __version__
from jettag.errors import JettagError
from jettag.runtime.files import write_bytes
from jettag.storage.migrations import FORMAT_VERSION, FileKind, migrate_header, parse_version

MODEL_FILE_NAME = "model.safetensors"  # the best model in a run directory


def list_shipped_weights() -> dict[str, Path]:
    """Return the path of each shipped model file by its name."""
    return {path.stem: path for path in sorted(Path(str(files("jettag.assets"))).glob("*.safetensors"))}


def write_model(path: str | Path, weights: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write a model file. `header` holds JSON values in the current format."""
    write_tensors(path, "model", weights, header)


def read_model(source: str | Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the weights and the migrated header of `source`: a file, a run directory or a shipped name."""
    path = Path(source)
    shipped = list_shipped_weights()
    if source in shipped:
        if path.is_file() or (path / MODEL_FILE_NAME).exists():
            raise JettagError(
                f"{source}: names both the shipped weights and a local model. Write ./{source} for the local "
                "model, or rename it to use the shipped weights."
            )
        path = shipped[str(source)]
    if not path.exists():
        raise JettagError(
            f"{source}: no such model file or run directory. jettag ships {', '.join(shipped)}."
        )
    if path.is_dir():
        path /= MODEL_FILE_NAME
        if not path.exists():
            raise JettagError(f"{source}: holds no {MODEL_FILE_NAME}. A run writes it after its first epoch.")
    return read_tensors(path, "model")


def load_weights[Network: torch.nn.Module](
    network: Network, weights: Mapping[str, Tensor], source: str | Path
) -> Network:
    """Load `weights` into `network` and return it. `source` names the file in the error message."""
    try:
        network.load_state_dict(weights)
    except RuntimeError:
        raise JettagError(
            f"{source}: its weights do not fit the network that its header describes."
        ) from None
    return network


def write_tensors(
    path: str | Path, kind: FileKind, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    """Write `tensors` and `header` atomically, with the format version, library versions and checksum."""
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    header_json = json.dumps({**header, "versions": {"jettag": __version__, "torch": torch.__version__}})
    metadata = {
        "format": f"jettag-{kind}",
        "format_version": str(FORMAT_VERSION),
        "header": header_json,
        "sha256": compute_checksum(tensors, header_json),
    }
    write_bytes(path, safetensors.torch.save(tensors, metadata))


def read_tensors(path: Path, kind: FileKind) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Verify the file at `path`, and return its tensors and its header, migrated to the current format."""
    if not path.is_file():
        raise JettagError(f"{path}: no such {kind} file.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise JettagError(f"{path}: {_describe_unreadable_file(path, kind, error)}") from None
    if metadata.get("format") != f"jettag-{kind}":
        raise JettagError(f"{path}: is not a jettag {kind}.")
    version = parse_version(metadata.get("format_version"), path)
    if metadata.get("sha256") != compute_checksum(tensors, metadata.get("header", "")):
        raise JettagError(f"{path}: is damaged: its content does not match its checksum.")
    return tensors, migrate_header(kind, json.loads(metadata["header"]), version)


def compute_checksum(tensors: Mapping[str, Tensor], header: str = "") -> str:
    """Return the SHA-256 of `header` and of the names, types, shapes and values of `tensors`."""
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _describe_unreadable_file(path: Path, kind: FileKind, error: Exception) -> str:
    try:
        with path.open("rb") as stream:
            magic = stream.read(32)
    except OSError as read_error:
        return f"cannot be read: {read_error.strerror}."
    if magic[8:10] == b'{"' or not magic:
        return f"is truncated or damaged ({error}). Copy it again."
    if magic.startswith((b"PK", b"\x80")) and path.suffix != ".npz":
        return (
            f"is a torch checkpoint, not a jettag {kind}. Convert it with `jettag import-weaver` or "
            "`jettag import-lorentznet`."
        )
    if path.suffix == ".onnx":
        return f"is an ONNX model, which onnxruntime runs. Give the jettag {kind} that it was exported from."
    if magic.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer. Fetch the file with `git lfs pull`."
    return (
        f"is not a jettag {kind}. Give a .safetensors file, a run directory or the name of shipped weights."
    )
