import pytest
import torch

from jettag.kernels.linear import MIN_ONEDNN_ROWS, linear


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("variant", ["relu", "residual", "no bias"])
@pytest.mark.parametrize("out_features", [8, 40])
def test_linear_onednn_shapes_matches_float64(dtype, bound, variant, out_features):
    generator = torch.Generator().manual_seed(0)
    shapes = (
        (MIN_ONEDNN_ROWS, 24),
        (out_features, 24),
        (out_features,),
        (MIN_ONEDNN_ROWS, out_features),
        (MIN_ONEDNN_ROWS, out_features),
    )
    *inputs, upstream = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)

    def compute_results(dtype):
        x, weight, bias, residual = leaves = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        bias = None if variant == "no bias" else bias
        residual = residual if variant == "residual" else None
        y = linear(x, weight, bias, relu=variant == "relu", residual=residual)
        return y, *torch.autograd.grad(y, leaves, upstream.to(dtype), materialize_grads=True)

    for expected, actual in zip(compute_results(torch.float64), compute_results(dtype), strict=True):
        assert (actual - expected).norm() <= bound * expected.norm()
