import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from jettag import JettagError, lie
from jettag.lie.algebra import trace
from jettag.lie.reference import apply_reference
from tests.lie.groups import GROUPS, draw_features

CHANNELS = 5
parametrize_groups = pytest.mark.parametrize("group", GROUPS.values(), ids=GROUPS)


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


def build_trained_form(algebra):
    form = lie.LearnableForm(algebra)
    form.log_weights.data = torch.tensor([-0.7, 1.3])
    return form


def build_form_layers(form):
    return [
        lie.ReLU(form, CHANNELS),
        lie.LeakyReLU(form, CHANNELS),
        lie.Gate(form, CHANNELS),
        lie.MaxKillingPool(form, CHANNELS),
        lie.Invariant(form),
    ]


def build_all_layers(g):
    others = [lie.Linear(CHANNELS, 3), lie.Bracket(g, CHANNELS), lie.Product(g, CHANNELS, 3), lie.Trace(g)]
    return [*build_form_layers(g), *others]


def run_forward_backward(function, layer, x):
    x = x.clone().requires_grad_()
    y = function(x)
    upstream = torch.linspace(-1, 2, y.numel()).to(y).view(y.shape)
    leaves = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    return y, *torch.autograd.grad(y, leaves, upstream)


@parametrize_groups
def test_layers_with_any_form_are_equivariant(group):
    g = group.algebra
    x = draw_features(g, 3, 4, CHANNELS)
    for layer in [
        *build_all_layers(g),
        *build_form_layers(lie.KillingForm(g)),
        *build_form_layers(build_trained_form(g)),
    ]:
        if isinstance(layer, lie.Trace) and not trace(g.basis).any():
            layer = nn.Sequential(lie.Product(g, CHANNELS, 3), lie.Trace(g.ambient))
        outputs = {
            lie.Invariant: None,
            lie.Trace: None,
            nn.Sequential: None,
            lie.Product: group.act_on_matrices,
        }
        act_out = outputs.get(type(layer), group.act)
        assert lie.equivariance_error(layer.double(), x, group.elements, group.act, act_out) < 1e-9, layer


@parametrize_groups
def test_plain_torch_layers_are_not_equivariant(group):
    x = draw_features(group.algebra, 3, CHANNELS)
    for layer in (nn.ReLU(), nn.Linear(CHANNELS, CHANNELS).double()):
        assert lie.equivariance_error(layer, x, group.elements, group.act, group.act) > 1e-2


@parametrize_groups
def test_layers_match_reference_outputs_and_gradients(group):
    g = group.algebra
    x = draw_features(g, 3, 4, CHANNELS)
    for layer in build_all_layers(g):
        layer.double()
        expected = run_forward_backward(partial(apply_reference, layer, g), layer, x)
        assert_close(run_forward_backward(layer, layer, x), expected)


def test_bracket_with_large_input_on_two_threads_matches_reference():
    g = lie.sp(4)
    thread_count = torch.get_num_threads()
    layer = lie.Bracket(g, 128)
    x = draw_features(g, 7, 11, 128).float()
    expected = run_forward_backward(partial(apply_reference, layer, g), layer, x)
    torch.set_num_threads(2)
    try:
        assert_close(run_forward_backward(layer, layer, x), expected, rtol=1e-4, atol=1e-3)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)


BLOCKS = {
    "linear": lambda g: lie.Linear(CHANNELS, CHANNELS),
    "leaky": lambda g: lie.LeakyReLU(lie.KillingForm(g), CHANNELS),
    "gate": lambda g: lie.Gate(build_trained_form(g), CHANNELS),
    "bracket": lambda g: lie.Bracket(g, CHANNELS),
    "plain": lambda g: nn.Identity(),
}


@given(
    st.sampled_from(list(GROUPS)),
    st.integers(1, 4),
    st.lists(st.sampled_from(list(BLOCKS)), max_size=5),
    st.booleans(),
)
def test_stack_equals_sequential(name, inputs, blocks, invariant):
    torch.manual_seed(0)
    g = GROUPS[name].algebra
    layers = [
        lie.Linear(inputs, CHANNELS),
        *(BLOCKS[block](g) for block in blocks),
        *[lie.Invariant(g)] * invariant,
    ]
    stack = lie.Stack(*layers).double()
    x = 0.3 * draw_features(g, 2, 3, inputs)
    assert_close(
        run_forward_backward(stack, stack, x), run_forward_backward(nn.Sequential(*layers), stack, x)
    )


def build_small_network(g):
    layers = [lie.Linear(2, 3), lie.Gate(build_trained_form(g), 3), lie.Bracket(g, 3), lie.Product(g, 3, 2)]
    return lie.Stack(*layers, lie.Trace(g.ambient)).double()


def test_layers_under_torch_transforms_match_eager():
    g = lie.gl(2)
    network = build_small_network(g)
    x = draw_features(g, 3, 2)
    with torch.inference_mode():
        expected = network(x)
    assert torch.autograd.gradgradcheck(network, x.clone().requires_grad_())
    assert_close(torch.func.vmap(network)(x), expected)
    assert_close(torch.export.export(network, (x,)).module()(x), expected)
    assert_close(torch.compile(network, backend="eager", fullgraph=True)(x), expected)
    assert_close(copy.deepcopy(network)(x), expected)
    assert network(x[:0]).shape == (0, 2)
    assert_close(network.bfloat16()(x.bfloat16()).double(), expected, rtol=0.1, atol=0.1)


@pytest.mark.gpu
def test_layers_on_gpu_match_cpu():
    g = lie.sp(4)
    for layer, channels in [
        *((layer, CHANNELS) for layer in build_all_layers(g)),
        (build_small_network(g), 2),
    ]:
        x = draw_features(g, 3, 4, channels)
        expected = run_forward_backward(layer.double(), layer, x)
        assert_close(run_forward_backward(layer.cuda(), layer, x.cuda()), expected, check_device=False)


def test_stack_with_subclass_or_hook_calls_forward():
    class Halved(lie.ReLU):
        def forward(self, x):
            return super().forward(x) / 2

    g = lie.sp(4)
    x = draw_features(g, 3, 2)
    layers = [lie.Linear(2, 4).double(), Halved(g, 4).double()]
    assert_close(lie.Stack(*layers)(x), nn.Sequential(*layers)(x))
    hook_outputs = []
    gate = lie.Gate(g, 2).double()
    gate.direction.register_forward_hook(lambda layer, inputs, output: hook_outputs.append(output))
    lie.Stack(gate)(x)
    assert_close(hook_outputs, [x @ gate.direction.weight.T])


def test_stack_with_batch_pools_each_graph():
    g = lie.sl(3)
    batch = torch.tensor([1, 0, 1, 1, 0])
    stack = lie.Stack(lie.Linear(2, 4), lie.Gate(g, 4), lie.MaxKillingPool(g, 4), lie.Invariant(g)).double()
    x = draw_features(g, 5, 2)
    assert_close(stack(x, batch, 3), torch.stack([stack(x[batch == graph]) for graph in range(3)]))
    with pytest.raises(JettagError, match="no MaxKillingPool"):
        stack[:2](x, batch)


def test_layers_with_wrong_feature_shape_raise():
    g = lie.sp(4)
    for layer in [*build_all_layers(g), lie.Stack(lie.Gate(g, CHANNELS)), g.lift, g.matrices]:
        with pytest.raises(JettagError, match=rf"not \(2, {CHANNELS}, 10\)"):
            layer(torch.zeros(2, CHANNELS, 10))
        with pytest.raises(JettagError, match=r"\(10,\)"):
            layer(torch.zeros(10))
        if not isinstance(layer, lie.Linear):  # Linear accepts any dim
            with pytest.raises(JettagError, match=r"\(..., 10, channels\)"):
                layer(torch.zeros(2, 8, CHANNELS))
    with pytest.raises(JettagError, match="as_tensor"):
        g.hat(g.sample(2).numpy())


def test_layers_without_algebra_argument_raise():
    g = lie.sp(4)
    for build in (lambda: lie.ReLU(3, g), lambda: lie.Bracket(lie.KillingForm(g), 3), lambda: lie.Trace(4)):
        with pytest.raises(JettagError, match="must be an algebra"):
            build()


def test_equivariance_error_with_invalid_arguments_raises():
    g = lie.sp(4)
    x = draw_features(g, 3, 2)
    with pytest.raises(JettagError, match="no group element"):
        lie.equivariance_error(lie.Invariant(g), x, [], g.adjoint)
    with pytest.raises(JettagError, match="act_out"):
        lie.equivariance_error(lie.Invariant(g), x, g.sample_group(2), g.adjoint, lambda _, y: y[0])


@given(st.lists(st.integers(0, 4), max_size=12), st.integers(0, 100))
def test_max_killing_pool_with_batch_equals_per_graph_pooling(graphs, seed):
    torch.manual_seed(0)
    pool = lie.MaxKillingPool(lie.gl(3), CHANNELS).double()
    batch = torch.tensor(graphs, dtype=torch.long)
    x = draw_features(lie.gl(3), len(batch), CHANNELS, seed=seed)
    assert_close(pool(x, batch, size=5), torch.stack([pool(x[batch == graph].flip(0)) for graph in range(5)]))


def test_max_killing_pool_resolves_ties_and_propagates_nan():
    pool = lie.MaxKillingPool(lie.so(3), 2).double()
    batch = torch.tensor([0, 0, 1, 1])
    x = draw_features(lie.so(3), 1, 2).repeat(4, 1, 1)
    x[3] = torch.nan
    for pooled in (pool(x, batch), pool(x.view(2, 2, 3, 2))):
        assert torch.equal(pooled[0], x[0])
        assert pooled[1].isnan().all()


def test_learnable_form_starts_as_default_form_and_learns_weights():
    g = lie.gl(3)
    form = lie.LearnableForm(g).double()
    x, y = draw_features(g, 2, 64)
    assert_close(form(x, y), lie.Form(g)(x, y))
    expected = 0.5 * lie.KillingForm(g)(x, y) + 3 * lie.Trace(g)(x) * lie.Trace(g)(y)
    optimiser = torch.optim.Adam(form.parameters(), 0.1)
    for _ in range(300):
        optimiser.zero_grad()
        (form(x, y) - expected).square().mean().backward()
        optimiser.step()
    assert form.weights.tolist() == pytest.approx([0.5, 3], rel=1e-3)


@pytest.mark.parametrize("values", [(1e30, -1e30), (-1e30, 1e30), (-1e30, -1e30)])
def test_learnable_form_with_extreme_weights_stays_non_degenerate(values):
    form = lie.LearnableForm(lie.gl(3)).double()
    form.log_weights.data = torch.tensor(values).double()
    assert torch.linalg.eigvalsh(form.compute_pairwise(torch.eye(9).double())).abs().min() > 0.01


def test_product_expresses_odd_invariant_unlike_published_layers():
    g = lie.sl(3)
    x = draw_features(g, 6, 2)
    mirrored = g.features(-g.matrices(x).mT)  # negates tr X³
    published_network = lie.Stack(
        lie.Linear(2, 8), lie.ReLU(g, 8), lie.Bracket(g, 8), lie.Invariant(g)
    ).double()
    assert_close(published_network(x), published_network(mirrored))

    first, second = lie.Product(g, 2, 2), lie.Product(lie.gl(3), 2, 1)  # (X², X), then X²·X
    for layer, left, right, shifts in [
        (first, [[1, 0], [1, 0]], [[1, 0], [0, 0]], [[0, 0], [0, 1]]),
        (second, [[1, 0]], [[0, 1]], [[0], [0]]),
    ]:
        weights = {"left.weight": left, "right.weight": right, "shifts": shifts}
        layer.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    cubes = nn.Sequential(first, second, lie.Trace(lie.gl(3))).double()(x)
    assert_close(cubes[:, 0] / 3, g.matrices(x)[:, 0].det())


def test_deep_gate_stack_trains_where_relu_stack_overflows():
    g = lie.gl(3)
    x = draw_features(g, 128, 2).float()
    target = g.form(*g.matrices(x).unbind(1))[:, None] / 20

    def build_stack(layer):
        hidden = [layer(g, 16) for _ in range(12)]
        return lie.Stack(lie.Linear(2, 16), *hidden, lie.Invariant(g), nn.Linear(16, 1))

    assert not build_stack(lie.ReLU)(x).isfinite().all()
    network = build_stack(lie.Gate)
    assert network(1e6 * x).isfinite().all()
    optimiser = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(400):
        optimiser.zero_grad()
        loss = (network(x) - target).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0, error_if_nonfinite=True)
        optimiser.step()
    assert loss < 0.1 * target.var()
