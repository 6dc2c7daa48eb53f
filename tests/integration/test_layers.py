import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from jettag import integration as ii
from jettag.integration import selection
from jettag.lie import equivariance_error

ROTATIONS = [lambda x, k=k: x.rot90(k, (2, 3)) for k in (1, 2, 3)]
FLIPS = [lambda x: x.flip(2), lambda x: x.flip(3), lambda x: x.mT]
LAYERS = {
    "mean": lambda group: ii.Pooling(3),
    "max": lambda group: ii.Pooling(3, maximum=True),
    "monomials": lambda group: ii.Monomials(3, group),
    "local_sum": lambda group: ii.WeightedSum(3, group, 3, local=True),
    "global_sum": lambda group: ii.WeightedSum(3, group, 8),
    "mlp": lambda group: ii.PatchMlp(3, group),
    "attention": lambda group: ii.SelfAttention(3, group, 8),
}
ALL_LAYERS = LAYERS | {"three heads": lambda group: ii.SelfAttention(3, group, 8, heads=3)}
SCALE_LAYERS = {"ratios": lambda: ii.MonomialRatios(3), "sum": lambda: ii.ScaleWeightedSum(3)}


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


def generate_noise(size=8, channels=3):
    return torch.rand(4, channels, size, size, dtype=torch.float64)


def compute_error(function, x, transforms, equivariant=False):
    def act(transform, x):
        return transform(x)

    return equivariance_error(function, x, transforms, act, act if equivariant else None)


def generate_blobs(scale=1.0, angle=0.0, size=64):
    """Generate smooth images (4, 3, size, size), evaluated analytically at `scale` and `angle`."""
    rng = np.random.default_rng(0)
    coordinates = (np.arange(size) - (size - 1) / 2) / size
    points = (coordinates[:, None] + 1j * coordinates) / scale * np.exp(-1j * angle)
    centres = rng.uniform(-0.15, 0.15, (4, 3, 3, 1, 1, 2)) @ [1, 1j]
    heights = rng.uniform(0.3, 2, centres.shape)
    widths = rng.uniform(0.06, 0.1, centres.shape)
    return torch.from_numpy((heights * np.exp(-0.5 * abs(points - centres) ** 2 / widths**2)).sum(2))


def compute_relative_change(layer, transformed, x):
    """Compute the output's change from `x` to `transformed`, relative to its spread over the batch."""
    output = layer(x)
    return float(((layer(transformed) - output).norm() / (output - output.mean(0)).norm()).detach())


@pytest.mark.parametrize("angles", [4, 8])
@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("name", ALL_LAYERS)
def test_layer_under_grid_symmetry_is_invariant_and_discriminative(name, flips, angles):
    layer = ALL_LAYERS[name](ii.PlaneGroup(angles, flips)).double()
    x = generate_noise()
    assert compute_error(layer, x, ROTATIONS + FLIPS * flips) < 1e-9
    assert layer(x).shape == (4, layer.outputs)
    assert torch.pdist(layer(x)).min() > 1e-4 * layer(x).norm()


@pytest.mark.parametrize("name", ["monomials", "local_sum", "global_sum", "mlp", "attention"])
def test_layer_under_pixel_shuffle_changes_unlike_pooling(name):
    layer = LAYERS[name](ii.PlaneGroup()).double()
    x = generate_noise()
    order = torch.randperm(64)
    shuffle = [lambda x: x.flatten(2)[..., order].view_as(x)]
    assert compute_error(ii.Pooling(3), x, shuffle) < 1e-9 < 1e-5 < compute_error(layer, x, shuffle)


def test_local_sum_with_zero_border_equals_pooling():
    layer = LAYERS["local_sum"](ii.PlaneGroup()).double()
    x = generate_noise(6)
    padded = [
        torch.nn.functional.pad(maps, [1] * 4) for maps in (x, x.mean((2, 3), keepdim=True).expand_as(x))
    ]
    torch.testing.assert_close(*map(layer, padded))


@pytest.mark.parametrize("integration", LAYERS)
@pytest.mark.parametrize("training", [False, True])
def test_classifier_is_invariant_only_under_configured_symmetry(integration, training):
    def build_invariants(symmetry):
        config = ii.ClassifierConfig(symmetry=symmetry, integration=integration, fields=[3, 3, 3, 4])
        return ii.Classifier(config, 2, 12, 5).double().train(training).compute_invariants

    x = generate_noise(12, 2)
    assert compute_error(build_invariants("rotations_and_flips"), x, ROTATIONS + FLIPS) < 1e-9
    assert compute_error(build_invariants("rotations"), x, ROTATIONS) < 1e-9
    assert compute_error(build_invariants("rotations"), x, FLIPS) > 1e-5
    assert compute_error(build_invariants("none"), x, ROTATIONS) > 1e-5


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.sampled_from([4, 8, 16]))
def test_backbone_with_any_kernels_is_equivariant(kernels, angles):
    backbone = ii.Backbone(3, [2] * len(kernels), kernels, ii.PlaneGroup(angles, flips=True)).double()
    assert compute_error(backbone, generate_noise(16), ROTATIONS + FLIPS, equivariant=True) < 1e-9


@pytest.mark.parametrize("name", ["monomials", "global_sum", "mlp"])
def test_layer_under_arbitrary_rotation_is_nearly_invariant(name):
    layer = ii.WeightedSum(3, ii.PlaneGroup(), 32) if name == "global_sum" else LAYERS[name](ii.PlaneGroup())
    assert (
        compute_relative_change(layer.double(), generate_blobs(angle=0.4, size=32), generate_blobs(size=32))
        < 0.02
    )


def test_backbone_with_more_angles_has_lower_error_at_45_degrees():
    def compute_change_at_45_degrees(angles):
        backbone = ii.Backbone(3, [8, 8], [5, 5], ii.PlaneGroup(angles)).double()
        return compute_relative_change(
            lambda x: backbone(x).mean((2, 3)),
            generate_blobs(angle=math.pi / 4, size=24),
            generate_blobs(size=24),
        )

    assert compute_change_at_45_degrees(8) < compute_change_at_45_degrees(4) / 2


@pytest.mark.parametrize("name", SCALE_LAYERS)
def test_scale_layer_under_rescaling_is_nearly_invariant(name):
    layer = SCALE_LAYERS[name]().double()
    assert compute_relative_change(layer, generate_blobs(0.7, size=128), generate_blobs(size=128)) < 0.15
    assert compute_relative_change(ii.Pooling(3), generate_blobs(0.7), generate_blobs()) > 1


def test_group_conv_with_scaled_image_and_filter_matches_original():
    convolution = ii.GroupConv(3, 4, 5, (1, 2), lifts=True).double()
    small, large = (
        convolution(generate_blobs(scale, size=65))[..., 32, 32].unflatten(1, (2, 4)) for scale in (0.2, 0.4)
    )
    assert (large[:, 1] - small[:, 0]).norm() < 0.2 * (large[:, 0] - small[:, 0]).norm()


def test_monomials_match_equation_3_2():
    layer = ii.Monomials(3, ii.PlaneGroup(8), distances=(1.5, 2)).double()
    x = generate_noise(6) - 0.4
    actual = layer(x).unflatten(1, (5, 3))[0, :, 1]
    shifted = (x[0, 1] - x[:, 1].min() + 1).numpy()
    for value, positions, exponents in zip(
        actual, layer.places[:, 0], layer.exponents[:, 0].tolist(), strict=True
    ):
        products = np.ones((8, 6, 6))
        for angle_index, product in enumerate(products):
            ray = np.array([math.cos(angle_index * math.pi / 4), math.sin(angle_index * math.pi / 4)])
            for position, exponent in zip(positions, exponents, strict=True):
                offset = (0, 1.5, 2)[position] * ray
                product *= ndimage.shift(shifted, offset, order=1, mode="grid-constant", cval=1) ** exponent
        assert value.item() == pytest.approx(products.mean(), rel=1e-6)


def test_monomials_after_reload_keep_minimum_and_stay_finite():
    trained, loaded = (ii.Monomials(3, ii.PlaneGroup()).double() for _ in range(2))
    trained(generate_noise() - 2)
    loaded.load_state_dict(trained.state_dict())
    x = generate_noise() - 5
    assert loaded.eval()(x).isfinite().all() and torch.equal(loaded(x), trained.eval()(x))
    assert (loaded.least + 2).abs().max() < 0.1


def test_monomials_with_catalogue_enumerate_distances():
    positions = ii.Monomials(3, ii.PlaneGroup(), pool=6, catalogue=True).places[:, 0].tolist()
    assert positions == [[0, a, b] for a in range(3) for b in range(a, 3)]


def test_transformed_and_invariance_error_match_known_values():
    x = generate_noise()
    rotation = ii.rotations(torch.tensor([math.pi / 2], dtype=torch.float64))
    torch.testing.assert_close(ii.transformed(x, rotation), x.rot90(1, (2, 3)))
    halving = ii.scalings(torch.tensor([0.5, 1.0]))
    assert ii.invariance_error(ii.Pooling(3), generate_blobs(), halving) == pytest.approx(
        0.75**2 / 2, rel=0.01
    )


def test_least_squares_with_duplicate_feature_selects_informative_monomials():
    labels = torch.randint(4, (500,))
    features = torch.randn(500, 6, 2)
    features[:, 4, 0] += 6 * (labels % 2 - 0.5)
    features[:, 1, 1] += 3 * (labels // 2 - 0.5)
    features[:, 5] = features[:, 4]
    assert selection.select_by_least_squares([(features, labels)], 4, 2) in ([4, 1], [5, 1])


def build_prunable_classifier(method):
    config = ii.ClassifierConfig(fields=[2], kernels=[4], selection={"method": method, "pool": 8, "keep": 3})
    return ii.Classifier(config, 3, 8, 2).double(), [(generate_noise(), torch.tensor([0, 1, 0, 1]))]


@pytest.mark.parametrize("method", ["least_squares", "magnitude", "connectivity"])
def test_prune_follows_schedule_and_preserves_active_outputs(method):
    network, batches = build_prunable_classifier(method)
    before = network.compute_invariants(batches[0][0]).unflatten(1, (8, 2))
    assert [network.prune(progress, lambda: batches) for progress in (0, 0.1, 0.15, 0.2, 1)] == [
        0,
        4,
        4,
        5,
        5,
    ]
    after = network.compute_invariants(batches[0][0]).unflatten(1, (8, 2))
    torch.testing.assert_close(after, before * network.integration.kept[:, None])


def test_prune_by_magnitude_keeps_largest_weights():
    network, _ = build_prunable_classifier("magnitude")
    network.hidden.weight.data.unflatten(1, (8, 2))[:, [1, 2, 6]] *= 5
    network.prune(1, list)
    assert network.integration.active_indices == [1, 2, 6]


def test_prune_by_connectivity_keeps_largest_mask_gradients():
    network, [(x, labels)] = build_prunable_classifier("connectivity")
    mask = torch.ones(8, 1, requires_grad=True)
    masked = (network.norm(network.compute_invariants(x)).unflatten(1, (8, 2)) * mask).flatten(1)
    torch.nn.functional.cross_entropy(network.output(network.hidden(masked).relu()), labels).backward()
    network.prune(1, lambda: [(x, labels)])
    assert network.integration.active_indices == sorted(mask.grad[:, 0].abs().topk(3).indices.tolist())


def test_self_attention_with_two_heads_equals_separate_heads():
    multi_head = ii.SelfAttention(3, ii.PlaneGroup(), 8, heads=2).double()
    x = generate_noise()
    single_head = ii.SelfAttention(3, ii.PlaneGroup(), 8).double()
    outputs = []
    for head in range(2):
        weights = {
            f"{name}.weight": getattr(multi_head, name).weight.chunk(2)[head]
            for name in ("query", "key", "value")
        }
        outputs.append(
            torch.func.functional_call(single_head, weights | {"positions": multi_head.positions}, x)
        )
    torch.testing.assert_close(multi_head(x), multi_head.join(torch.cat(outputs, 1)))


@pytest.mark.parametrize(("head", "expected_count"), [("map", 80), ("map_all", 116), ("concatenate", 32)])
def test_multi_stream_with_any_head_keeps_common_symmetry(head, expected_count):
    configs = ii.ClassifierConfig(hidden=6, symmetry="rotations_and_flips"), ii.ClassifierConfig(hidden=9)
    streams = [ii.Classifier(config, 3, 8, 2) for config in configs]
    network = ii.MultiStream(streams, ["output"] * 2, 2, head).double()
    assert (
        sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
        == expected_count
    )
    assert (
        compute_error(network, generate_noise(), ROTATIONS)
        < 1e-9
        < 1e-6
        < compute_error(network, generate_noise(), FLIPS)
    )


def test_multi_stream_at_initialisation_averages_frozen_streams():
    streams = [ii.Classifier(ii.ClassifierConfig(hidden=width), 3, 8, 2).double() for width in (6, 9)]
    network = ii.MultiStream(streams, ["output"] * 2, 2).double().train()
    x = generate_noise()
    first, second = (stream(x) for stream in streams)
    torch.testing.assert_close(network(x), network.output((first + network.maps[1](second)) / 2))
    network(x).sum().backward()
    trained = {
        name.split(".")[0] for name, parameter in network.named_parameters() if parameter.grad is not None
    }
    assert trained == {"maps", "log_weights", "output"}
    assert not any(module.training for stream in network.streams for module in stream.modules())
