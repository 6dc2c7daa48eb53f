"""Device selection, and the versions of the GPU software."""

import logging
import os
import re
import shutil
import warnings
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from jettag.errors import JettagError, format_option
from jettag.runtime.job import has_allocated_gpu

log = logging.getLogger(__name__)

DRIVER_FILE = Path("/proc/driver/nvidia/version")
GPU_ADVICE = (
    "PyPI's torch needs driver 580 and a GPU newer than the V100. For older ones, run: pip install "
    "--force-reinstall 'torch<2.16' --index-url https://download.pytorch.org/whl/cu126."
)


def select_device(name: str = "auto", local_rank: int = 0) -> torch.device:
    """Resolve `name`: auto, cpu or cuda. A job with an allocated GPU never falls back to the CPU."""
    if name not in ("auto", "cpu", "cuda"):
        raise JettagError(f"Unknown device `{name}`. Choose auto, cpu or cuda.")
    if name == "cpu":
        return torch.device("cpu")
    try:
        return get_usable_gpu(local_rank)
    except JettagError as error:
        if name == "cuda" or has_allocated_gpu():
            reason = "The device is set to cuda" if name == "cuda" else "This job was given a GPU"
            cpu_advice = f"To use the CPU, give {format_option('device', 'cpu')} or compute.device=cpu."
            raise JettagError(f"{reason}, but {error} {GPU_ADVICE} {cpu_advice}") from None
        if get_driver_version() and os.environ.get("CUDA_VISIBLE_DEVICES") is None:
            log.warning("Computing on the CPU, since %s `jettag doctor` says more.", error)
        return torch.device("cpu")


def get_usable_gpu(local_rank: int = 0) -> torch.device:
    """Return the GPU of `local_rank` after running a kernel on it: torch also lists unsupported GPUs."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                # Slurm may show each task only its own GPU.
                device = torch.device("cuda", local_rank % torch.cuda.device_count())
                torch.cuda.set_device(device)
                (torch.ones(1, device=device) + 1).item()
                torch.backends.cudnn.allow_tf32 = False  # it moves a convolution's scores by 6e-3
                torch.set_float32_matmul_precision("highest")  # TF32, which some containers enable, by 2e-3
                return device
            cause = "it sees none" if torch.version.cuda else "it has no CUDA"
            cause = str(caught[0].message) if caught else cause
        except RuntimeError as error:
            cause = str(error)
    raise JettagError(f"torch {torch.__version__} cannot use a GPU: {get_first_line(cause).rstrip('.')}.")


def has_cpu_bfloat16() -> bool:
    """Whether this CPU has bfloat16 instructions. Other CPUs emulate them, far more slowly than float32."""
    return torch.cpu._is_avx512_bf16_supported()


def get_first_line(error: object) -> str:
    """Return the first line of an error's message."""
    return str(error).strip().partition("\n")[0]


def get_device_name(device: torch.device) -> str:
    """Return the GPU's model name, or `CPU`."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def get_driver_version() -> str | None:
    """Return the version of the NVIDIA driver, or None if there is no driver."""
    with suppress(OSError):
        match = re.search(r"\b\d{3}\.\d+(\.\d+)?\b", DRIVER_FILE.read_text())
        return match[0] if match else "unknown"
    return None


def get_software_versions() -> dict[str, str | None]:
    """Return the software that decides which GPU kernels can run, by display name."""
    triton = None
    with suppress(metadata.PackageNotFoundError):
        triton = metadata.version("triton")
    return {
        "driver": get_driver_version(),
        "torch": str(torch.__version__),
        "torch's CUDA": torch.version.cuda,
        "Triton": triton,
        "C compiler": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),  # as Triton looks
    }
