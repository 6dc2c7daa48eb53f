from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from jettag.config.schema import ComputeConfig
from jettag.data import keys
from jettag.data.graphs import JetGraphs, to_graphs
from jettag.data.jets import Jets
from jettag.kernels.linear import MIN_ONEDNN_ROWS, round_up_row_count
from jettag.kernels.simd.rows import HAS_BFLOAT16
from jettag.models.batch_layout import to_padded
from jettag.models.invariant_transformer import InvariantTransformerConfig
from tests.models.test_lorentznet import (
    JETS,
    compute_symmetry_error,
    make_batch,
    sample_lorentz_transformation,
)


def build_model(pairs="fused", dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = InvariantTransformerConfig(**{"width": 32, "blocks": 2, "heads": 3} | options).build(2, 2)
    model.compute = ComputeConfig(pairs=pairs)
    return model.to(dtype).eval()


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-8), (torch.float32, 1e-5)])
def test_forward_lorentz_transformation_is_invariant(dtype, bound):
    model = build_model(dtype=dtype)
    assert compute_symmetry_error(model, map(sample_lorentz_transformation, range(4))) < bound
    assert compute_symmetry_error(model, [torch.diag(torch.tensor([1, 1.01, 1, 1])).double()]) > 1e-3


def test_forward_beams_are_symmetric_but_affect_logits():
    model = build_model(dtype=torch.float64)
    single_jet = make_batch(0)
    swapped = single_jet.p4[[1, 0, *range(2, len(single_jet.p4))]]
    boosted = single_jet.p4 @ sample_lorentz_transformation(0).T
    boosted[:2] = single_jet.p4[:2]
    torch.testing.assert_close(model(Data(p4=swapped, x=single_jet.x)), model(single_jet))
    assert (model(Data(p4=boosted, x=single_jet.x)) - model(single_jet)).abs().max() > 1e-3


@given(st.lists(st.integers(0, 99), min_size=1, max_size=20), st.integers(0, 99))
def test_forward_permuted_or_batched_jet_gives_same_logits(indices, seed):
    model = build_model()
    single_jet = make_batch(indices[0])
    order = [0, 1, *2 + np.random.default_rng(seed).permutation(len(single_jet.p4) - 2)]
    torch.testing.assert_close(
        model(Data(p4=single_jet.p4[order], x=single_jet.x[order]))[0], model(make_batch(*indices))[0]
    )


def test_forward_pyg_loader_batch_gives_same_logits():
    model = build_model()
    batch = next(iter(DataLoader(JetGraphs(JETS), batch_size=4)))
    torch.testing.assert_close(model(batch), model(make_batch()))


def compute_outputs_and_gradients(model, batch):
    batch = dict(batch.items()) | {"x": batch["x"].clone().requires_grad_()}
    logits, states = model.train().forward(batch, return_states=True)
    (F.cross_entropy(logits, batch["y"]) + states[:, 0].mean()).backward()
    results = {"logits": logits.detach(), "states": states.detach(), "x": batch["x"].grad[: batch["ptr"][-1]]}
    return results | {name: p.grad for name, p in model.named_parameters()}


def compute_max_error(model, jet_count=30, static=False, **options):
    batch = make_batch(*range(jet_count))
    actual = compute_outputs_and_gradients(model, model.pad_to_static_shapes(batch) if static else batch)
    expected = compute_outputs_and_gradients(build_model("dense", torch.float64, **options), batch)
    return torch.stack(
        [(actual[name] - value).norm() / value.norm() for name, value in expected.items()]
    ).max()


@pytest.mark.parametrize("jet_count", [3, 30])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"width": 24}, {"width": 80, "heads": 1}, {"irc_safe": True}], ids=str
)
def test_training_step_fused_backend_matches_float64_dense(jet_count, static, options):
    uses_onednn = len(make_batch(*range(jet_count)).p4) > 2 * MIN_ONEDNN_ROWS  # at a width of 24
    assert uses_onednn == (jet_count == 30)
    assert compute_max_error(build_model(**options), jet_count, static, **options) < 1e-4


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("irc_safe", [False, True])
def test_forward_tiled_backend_matches_padded_reference(static, irc_safe):
    model = build_model("dense", torch.float64, irc_safe=irc_safe)
    batch = make_batch(*range(7))
    p4, scalars, mask = to_padded(batch)
    logits, states = model({keys.P4: p4, keys.SCALARS: scalars, keys.MASK: mask}, return_states=True)
    actual = model.forward(model.pad_to_static_shapes(batch) if static else batch, return_states=True)
    torch.testing.assert_close(actual, (logits, states[mask[:, 2:]]))
    gradients = [
        torch.autograd.grad(outputs[:, 0].sum(), model.parameters()) for outputs in (actual[0], logits)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("pairs", ["fused", "dense"])
def test_training_step_compiled_fullgraph_matches_reference(pairs, monkeypatch):
    compiled = []
    compiler = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(
        "jettag.models.base._compile_cached", cache(lambda f: compiled.append(f) or compiler(f))
    )
    model = build_model(width=24)
    model.compute = ComputeConfig(pairs=pairs, compile=True)
    assert compute_max_error(model, 3, static=True, width=24) < 1e-4 and len(compiled) == 2


@pytest.mark.skipif(not HAS_BFLOAT16, reason="this processor has no bfloat16 products")
def test_forward_mixed_precision_rounds_only_in_training():
    model = build_model()
    reference = model(make_batch())
    model.compute = ComputeConfig(precision="mixed")
    assert torch.equal(model(make_batch()), reference)
    autocast = build_model()
    autocast.compute = ComputeConfig(pairs="dense", precision="bfloat16")
    assert 1e-4 < compute_max_error(model) < min(2 * compute_max_error(autocast), 0.2)


def test_training_step_multiple_threads_is_deterministic():
    original_thread_count = torch.get_num_threads()
    results = []
    for thread_count in (1, 3, 3):
        torch.set_num_threads(thread_count)
        results.append(compute_outputs_and_gradients(build_model(), make_batch(*range(9))))
    torch.set_num_threads(original_thread_count)
    torch.testing.assert_close(results[0], results[1])
    torch.testing.assert_close(results[1], results[2], rtol=0, atol=0)


def test_forward_nan_momentum_affects_only_its_jet():
    batch = make_batch(0, 1, 2)
    batch.p4[batch.ptr[1] + 3, 1] = torch.nan
    assert build_model()(batch).isnan().any(1).tolist() == [False, True, False]


def test_momentum_gradient_matches_finite_difference():
    single_jet = make_batch(0)
    reference = build_model(dtype=torch.float64)
    p4 = single_jet.p4.clone().requires_grad_()
    step = 1e-7 * p4.detach() * torch.randn(p4.shape, generator=torch.Generator().manual_seed(0))
    build_model()(Data(p4=p4, x=single_jet.x))[0, 0].backward()
    above, below = (
        reference(Data(p4=single_jet.p4 + sign * step, x=single_jet.x))[0, 0].item() for sign in (1, -1)
    )
    assert (p4.grad * step).sum().item() == pytest.approx((above - below) / 2, rel=1e-2)


def compute_irc_changes(model, seed):
    """Return the largest logit change under a collinear split, and with an added particle of 1e-9 GeV."""
    rng = np.random.default_rng(seed)
    p4 = JETS[seed : seed + 1].p4.astype(float)
    index = rng.integers(3)
    fraction = rng.uniform(0.05, 0.95)
    direction = rng.normal(size=3)
    split = np.vstack([np.delete(p4, index, 0), p4[index] * fraction, p4[index] * (1 - fraction)])
    soft = np.vstack([p4, 1e-9 * np.append(np.linalg.norm(direction), direction)])
    logits = [model(to_graphs(Jets(momenta, np.array([0, len(momenta)])))) for momenta in (p4, split, soft)]
    return [(changed - logits[0]).abs().max() for changed in logits[1:]]


@pytest.mark.parametrize("seed", range(4))
def test_forward_irc_safe_ignores_soft_or_collinear_emission(seed):
    assert max(compute_irc_changes(build_model(dtype=torch.float64, irc_safe=True), seed)) < 1e-8
    assert max(compute_irc_changes(build_model(irc_safe=True), seed)) < 1e-5
    assert min(compute_irc_changes(build_model(dtype=torch.float64), seed)) > 1e-4


@pytest.mark.parametrize(
    "p4",
    [
        [[600, 600, 0, 0]],
        [[300, 300, 0, 0], [300, 300, 0, 0]],
        [[600, 600, 0, 0], [50, 0, 0, 50]],
        [[300, 300, 0, 0], [300, -300, 0, 0]],
        [[6000, 100, 0, 5999], [1e-9, 0, 1e-9, 0]],
    ],
    ids=["alone", "collinear", "along the beam", "back to back", "forward and soft"],
)
def test_forward_degenerate_jet_matches_reference(p4):
    batch = to_graphs(Jets(np.array(p4, float), np.array([0, len(p4)])))
    expected = build_model("dense", torch.float64)(batch)
    torch.testing.assert_close(build_model()(batch).double(), expected, atol=1e-4, rtol=0)


@given(st.integers(0, 10**7))
def test_round_up_row_count_any_count_adds_at_most_a_sixteenth(indices):
    assert indices <= round_up_row_count(indices) <= indices * 17 / 16
    assert round_up_row_count(round_up_row_count(indices)) == round_up_row_count(indices)


@pytest.mark.parametrize(("device", "expected"), [("cpu", "fused"), ("cuda", "dense")])
def test_set_compute_config_auto_selects_backend_for_device(device, expected):
    model = build_model()
    model.set_compute_config(ComputeConfig(), torch.device(device), training=True)
    assert model.compute.pairs == expected


@pytest.mark.parametrize("pairs", ["fused", "dense"])
def test_forward_empty_batch_returns_no_rows(pairs):
    assert build_model(pairs).train()(to_graphs(JETS[:0])).shape == (0, 2)
