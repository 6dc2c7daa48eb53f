import warnings
from contextlib import suppress
from unittest import mock

import pytest
import torch

from jettag.errors import JettagError
from jettag.runtime import devices, distributed


def warn_of_old_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
    return False


@pytest.mark.parametrize(
    ("is_available", "cause"),
    [(warn_of_old_driver, "driver on your system is too old"), (lambda: True, "no kernel image")],
)
def test_select_device_with_unusable_allocated_gpu_raises(monkeypatch, is_available, cause):
    raise_no_kernel = mock.Mock(side_effect=RuntimeError("CUDA error: no kernel image is available\nMore."))
    monkeypatch.setattr(torch, "ones", raise_no_kernel)
    with mock.patch.multiple(torch.cuda, is_available=is_available, device_count=lambda: 1, set_device=id):
        assert devices.select_device().type == "cpu"
        monkeypatch.setenv("SLURM_JOB_GPUS", "0")
        with pytest.raises(JettagError, match=f"given a GPU, but .*{cause}.*cu126"):
            devices.select_device()
        assert devices.select_device("cpu").type == "cpu"


@pytest.mark.parametrize("fails", [True, False])
def test_init_distributed_on_error_skips_nccl_shutdown(monkeypatch, fails):
    dist = mock.Mock(is_initialized=lambda: False)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(distributed.CollectiveState, "gpu_group", None)
    with (
        mock.patch.multiple(
            distributed,
            dist=dist,
            _rendezvous_ranks=mock.Mock(),
            select_device=lambda *_: torch.device("cuda"),
        ),
        suppress(JettagError),
        distributed.init_distributed(),
    ):
        if fails:
            raise JettagError
    assert dist.destroy_process_group.called != fails
