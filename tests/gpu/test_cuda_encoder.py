"""The fused encoder of `InvariantTransformer`, and its optimiser, on a real GPU: pytest tests/gpu"""

import pytest
import torch

from jettag.runtime.cuda_graphs import CALLS_BEFORE_CAPTURE, CudaGraphRunner
from jettag.training.muon import Muon
from tests.kernels.attention_agreement import compute_network_errors

pytestmark = pytest.mark.gpu

SIZES = [131, 70, 64, 19, 3, 1, 47]


@pytest.mark.parametrize(
    "options", [{}, {"width": 48, "heads": 3, "irc_safe": True}, {"width": 128, "heads": 1}], ids=str
)
@pytest.mark.parametrize(
    ("precision", "output_bound", "gradient_bound"), [("float32", 1e-5, 3e-3), ("mixed", 2e-2, 0.15)]
)
def test_fused_encoder_on_gpu_matches_float64_reference(options, precision, output_bound, gradient_bound):
    errors = compute_network_errors(SIZES, padding=70, device="cuda", precision=precision, **options)
    for name, error in errors.items():  # rounding flips an occasional ReLU, which changes its gradient
        assert error < (gradient_bound if name.startswith("d_") else output_bound), name


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_fused_encoder_on_other_than_current_gpu_matches_float64_reference():
    with torch.cuda.device(0):
        assert compute_network_errors(SIZES, device="cuda:1")["logits"] < 1e-5


def test_muon_on_parallel_graph_branches_matches_one_stream():
    device = torch.device("cuda")

    def compute_updated_matrices(use_graph):
        torch.manual_seed(0)
        matrices = [torch.randn(32 * count, 64, device=device) for count in (1, 2, 2, 3, 4, 5)]
        for matrix in matrices:
            matrix.grad = torch.randn_like(matrix)
        optimiser = Muon(matrices, torch.tensor(0.1, device=device), weight_decay=0.05)
        runner = CudaGraphRunner(lambda _: optimiser.step(), device)
        for _ in range(CALLS_BEFORE_CAPTURE + 3):
            runner({}) if use_graph else optimiser.step()
        return matrices

    torch.testing.assert_close(compute_updated_matrices(True), compute_updated_matrices(False))
