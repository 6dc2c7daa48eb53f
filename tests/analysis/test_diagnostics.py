import re

import pytest

from jettag.analysis.diagnostics import run_diagnostics
from jettag.autotune import search
from jettag.errors import JettagError

SMALL_OVERRIDES = [
    "data.train=demo:val",
    "train.batch_size=4",
    "model.width=32",
    "model.blocks=1",
    "model.heads=1",
]


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("jettag.analysis.diagnostics.get_driver_version", lambda: None)


def test_diagnostics_validate_fused_kernels_in_subprocesses():
    report = "\n".join(run_diagnostics("top-reln-plus", SMALL_OVERRIDES))
    assert re.search(r"file locking +works", report) and re.search("GPU +torch .* cannot use a GPU", report)
    assert len(re.findall(r"fused, float32: [\d.]+ ms a batch, error \de-0[4-9]", report)) == 2, report


def test_diagnostics_unusable_gpu_and_failing_reference_raise(monkeypatch):
    def crash(function, timeout):
        raise search.SubprocessError("crashed")

    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    monkeypatch.setattr(search, "run_in_subprocess", crash)
    with pytest.raises(JettagError, match=r"(?s)cu126.*Training .* fails"):
        list(run_diagnostics("top-reln-plus", SMALL_OVERRIDES))
