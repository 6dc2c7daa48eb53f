import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from torch import nn
from torch_geometric.data import Data

import jettag
from jettag.config.loading import read_config
from jettag.config.schema import ComputeConfig
from jettag.data import keys
from jettag.data.graphs import to_graphs
from jettag.kernels.pairs.reference import compute_edge_invariants, psi
from jettag.lie import embed_vector, equivariance_error, gl
from jettag.models.ensemble import MultiStreamConfig
from jettag.models.lorentznet import LorentzNetConfig
from jettag.runtime.norm import MomentNorm, apply_keyed_dropout

JETS = jettag.read_jets("demo:val")


def make_batch(*indices):
    return to_graphs(JETS.take(np.array(indices or range(4))))


def build_model(pairs="fused", dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = LorentzNetConfig(**{"width": 16, "blocks": 3, "dropout": 0} | options).build(2, 2)
    for block in model.blocks[:-1]:  # the default initialisation gives negligible coordinate shifts
        nn.init.normal_(block.coefficient.weight, std=5)
    model.compute = ComputeConfig(pairs=pairs)
    return model.to(dtype).eval()


def sample_lorentz_transformation(seed):
    """Return a random rotation and boost of rapidity up to 1, from the textbook formula."""
    rng = np.random.default_rng(seed)
    rotation = np.eye(4)
    boost = np.eye(4)
    rapidity = rng.uniform(0.5, 1)
    rotation[1:, 1:] = Rotation.random(rng=rng).as_matrix()
    axis = Rotation.random(rng=rng).apply([0, 0, 1])
    boost[0, 0], boost[0, 1:], boost[1:, 0] = np.cosh(rapidity), *[np.sinh(rapidity) * axis] * 2
    boost[1:, 1:] += (np.cosh(rapidity) - 1) * np.outer(axis, axis)
    return torch.from_numpy(boost @ rotation)


def compute_symmetry_error(model, elements):
    batch = make_batch()
    with torch.no_grad():
        return equivariance_error(
            lambda p4: model(Data(p4=p4, x=batch.x, ptr=batch.ptr)),
            batch.p4,
            elements,
            lambda g, p4: p4 @ g.T,
        )


@pytest.mark.parametrize(
    ("name", "count"), [("top-reln", 84_199), ("top-lorentznet-matched", 84_199), ("top-lorentznet", 224_072)]
)
def test_build_shipped_configs_has_published_parameter_count(name, count):
    model = LorentzNetConfig(**read_config(name)["model"]).build(2, 2)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_edge_invariants_reln_geometry_equal_equation_38():
    p, q = torch.randn(2, 9, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, right = embed_vector(p), embed_vector(q)
    expected = psi(torch.stack([gl(5).form(left, left), gl(5).form(left, right)], -1))
    torch.testing.assert_close(compute_edge_invariants(p, q, LorentzNetConfig().geometry), expected)


@pytest.mark.parametrize("pairs", ["edges", "dense"])
@pytest.mark.parametrize("invariants", ["reln", "minkowski"])
def test_forward_lorentz_transformation_is_invariant(pairs, invariants):
    model = build_model(pairs, torch.float64, invariants=invariants)
    assert compute_symmetry_error(model, map(sample_lorentz_transformation, range(4))) < 1e-8
    assert compute_symmetry_error(model, [torch.diag(torch.tensor([1, 1.01, 1, 1])).double()]) > 1e-4


def test_forward_fused_backend_is_invariant_within_float32_rounding():
    assert compute_symmetry_error(build_model(), map(sample_lorentz_transformation, range(4))) < 1e-5


def test_forward_clip_components_breaks_invariance():
    model = build_model("dense", torch.float64, clip_components=True)
    assert compute_symmetry_error(model, map(sample_lorentz_transformation, range(4))) > 1e-6


@given(st.lists(st.integers(0, 99), min_size=1, max_size=4), st.integers(0, 99))
def test_forward_permuted_or_batched_jet_gives_same_logits(indices, seed):
    model = build_model()
    single_jet = make_batch(indices[0])
    order = np.random.default_rng(seed).permutation(len(single_jet.p4))
    torch.testing.assert_close(
        model(Data(p4=single_jet.p4[order], x=single_jet.x[order]))[0], model(make_batch(*indices))[0]
    )


def run_training_step(model, batch):
    logits = model.train()(batch)
    F.cross_entropy(logits, batch["y"]).backward()
    # The gradient of a bias before a normalisation is only rounding error.
    gradients = {name: p.grad for name, p in model.named_parameters() if "node_input.bias" not in name}
    return {"logits": logits.detach(), **gradients, **dict(model.named_buffers())}


@pytest.mark.parametrize("options", [{}, {"invariants": "minkowski", "clip_components": True}])
@pytest.mark.parametrize(
    ("pairs", "dtype", "bound"), [("dense", torch.float64, 1e-9), ("fused", torch.float32, 1e-3)]
)
@pytest.mark.parametrize("padded", [False, True])
def test_training_step_any_backend_matches_edge_list(pairs, dtype, bound, options, padded):
    expected = run_training_step(build_model("edges", torch.float64, **options), make_batch())
    model = build_model(pairs, dtype, **options)
    actual = run_training_step(model, model.pad_to_static_shapes(make_batch()) if padded else make_batch())
    for name, value in expected.items():
        assert (actual[name] - value).norm() < bound * value.norm(), name


def test_forward_padded_batch_matches_packed():
    from torch_geometric.utils import to_dense_batch

    model = build_model()
    batch = make_batch()
    (p4, mask), (scalars, _) = (to_dense_batch(values, batch.batch, 3.0) for values in (batch.p4, batch.x))
    torch.testing.assert_close(model({keys.P4: p4, keys.SCALARS: scalars, keys.MASK: mask}), model(batch))


@pytest.mark.parametrize("pairs", ["fused", "dense"])
def test_training_step_compiled_fullgraph_matches_eager(monkeypatch, pairs):
    torch.compiler.reset()
    monkeypatch.setattr(
        "jettag.models.base._compile_cached", lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)
    )
    eager = build_model(pairs, blocks=2)
    compiled = copy.deepcopy(eager)
    compiled.compute = ComputeConfig(pairs=pairs, compile=True)
    batch = eager.pad_to_static_shapes(make_batch())
    torch.testing.assert_close(run_training_step(compiled, batch), run_training_step(eager, batch))


@pytest.mark.parametrize(
    "member", [{"name": "lorentznet", "blocks": 1}, {"name": "particlenet", "convolutions": [[8]]}], ids=str
)
def test_multistream_member_without_last_layer_gives_logits(member):
    batch = make_batch()
    batch.x = torch.cat([batch.x, batch.p4[:, 1:3].float()], 1)
    model = MultiStreamConfig(members=[member, member]).build(4, 2).eval()
    assert model(batch).shape == (4, 2)


def test_moment_norm_masked_rows_matches_batch_norm():
    values = torch.randn(12, 5, generator=torch.Generator().manual_seed(0)) * 3 + 1
    moment_norm = MomentNorm(5)
    batch_norm = nn.BatchNorm1d(5)
    mask = torch.arange(12)[:, None] < 9
    for training in (True, False):
        torch.testing.assert_close(
            moment_norm.train(training)(values, mask)[:9], batch_norm.train(training)(values[:9])
        )


def test_keyed_dropout_distinct_keys_drops_independently_at_rate():
    outputs = apply_keyed_dropout(torch.ones(4000, 48), 0.2, torch.arange(4000))
    assert torch.equal(outputs[7:9], apply_keyed_dropout(torch.ones(2, 48), 0.2, torch.tensor([7, 8])))
    assert (outputs == 0).float().mean() == pytest.approx(0.2, abs=0.005)
    assert outputs.mean() == pytest.approx(1, abs=0.005)
    assert (outputs.T.corrcoef() - torch.eye(48)).abs().max() < 0.08
