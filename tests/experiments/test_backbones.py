import math
import subprocess
from pathlib import Path

import pytest
import torch

from jettag import JettagError
from jettag import integration as ii
from jettag.experiments.images.convolutions import ScaleConv
from jettag.experiments.images.networks import ImageModelConfig
from jettag.training.launch import load_config
from tests.integration.test_layers import (
    FLIPS,
    ROTATIONS,
    compute_error,
    compute_relative_change,
    generate_blobs,
    generate_noise,
)

RESNET = {"backbone": "wide_resnet", "fields": [2, 3, 3, 4], "kernels": [3, 3, 2, 2], "blocks": 1}


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


def build_invariants(size=16, **options):
    config = ImageModelConfig(
        **{"fields": [3, 3, 4], "kernels": [4, 2, 3], "integration": "local_sum"} | options
    )
    return ii.Classifier(config, 3, size, 10).double().compute_invariants


@pytest.mark.parametrize(
    ("options", "symmetries", "broken_symmetries"),
    [
        ({"backbone": "harmonic", "integration": "monomials"}, ROTATIONS, FLIPS),
        ({"backbone": "pooled", "upsample": 2}, ROTATIONS, FLIPS),
        (RESNET, ROTATIONS, FLIPS),
        (
            RESNET | {"symmetry": "rotations_and_flips", "stage_angles": [8, 8, 4, 4]},
            ROTATIONS + FLIPS,
            [torch.sin],
        ),
        (RESNET | {"symmetry": "rotations_and_flips", "stage_angles": [8, 8, 4, 1]}, FLIPS[1:2], ROTATIONS),
    ],
)
def test_backbone_has_symmetry_of_last_stage(options, symmetries, broken_symmetries):
    network = build_invariants(**options)
    x = generate_noise(16)
    assert compute_error(network, x, symmetries) < 1e-9 < 1e-5 < compute_error(network, x, broken_symmetries)


def test_wide_resnet_without_symmetry_is_not_invariant():
    assert compute_error(build_invariants(**RESNET, symmetry="none"), generate_noise(16), ROTATIONS) > 1e-5


def test_harmonic_backbone_at_45_degrees_has_lower_error_than_four_angles():
    def compute_change_at_45_degrees(**options):
        network = build_invariants(32, kernels=[5, 5, 5], integration="mean", **options)
        return compute_relative_change(
            network, generate_blobs(0.6, math.pi / 4, 32), generate_blobs(0.6, size=32)
        )

    assert (
        compute_change_at_45_degrees(backbone="harmonic")
        < compute_change_at_45_degrees(backbone="pooled", angles=4) / 2
    )


@pytest.mark.parametrize("scale", [1.26, 1.59, 2])
def test_scale_conv_with_scaled_image_and_filter_matches_original(scale):
    convolution = ScaleConv(3, 4, 7, (1, scale), lifts=True).double()
    small, large = (
        convolution(generate_blobs(0.3 * factor, size=65))[..., 32, 32].chunk(2, 1) for factor in (1, scale)
    )
    assert (large[1] - small[0]).norm() < 0.15 * (large[0] - small[0]).norm()


def test_wide_resnet_over_scales_does_not_mix_scales():
    """With filters dilated by 2, an image of doubled pixels gives what the original gives at scale 1."""
    config = ImageModelConfig(**RESNET | {"kernels": [3] * 4, "symmetry": "scales", "scales": [1, 2]})
    backbone = config.build_backbone(3)[:-1].double().eval()
    x = generate_noise()
    original, doubled = (
        backbone(images).chunk(2, 1) for images in (x, torch.kron(x, torch.ones(2, 2).double()))
    )
    torch.testing.assert_close(doubled[1][..., ::2, ::2], original[0])
    assert not torch.allclose(doubled[0][..., ::2, ::2], original[0], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "millions"),
    [("svhn", 2.75), ("svhn-scale", 2.75), ("cifar10", 36.5), ("stl10", 10.97)],
)
def test_wide_resnet_config_has_published_parameter_count(name, millions):
    with torch.device("meta"):
        backbone = load_config(name, ["data.photos=."]).model.build_backbone(3)
    assert sum(parameter.numel() for parameter in backbone.parameters()) == pytest.approx(
        1e6 * millions, rel=0.01
    )


def test_thesis_tables_script_submits_valid_configs():
    script = Path(__file__).parents[2] / "benchmarks/thesis_tables.sh"
    shell_command = 'jettag() { echo "$@"; }; source "$0" "$1" --dry-run'
    jobs = [
        line.partition(" --")[0].split()[1:]
        for job_group in ("digits", "photos", "heads")
        for line in subprocess.check_output(
            ["bash", "-c", shell_command, script, job_group], text=True
        ).splitlines()
    ]
    for config, *overrides in jobs:
        load_config(config, overrides)
    assert {config for config, *_ in jobs} >= {"rotated-mnist-harmonic", "cifar10-scale", "stl10-end-to-end"}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.backbone=harmonic"], "needs the symmetry `rotations`"),
        (["model.stage_angles=[8,4]"], "one entry for each"),
        (["model.stage_angles=[8,4,8,8]"], "cannot increase"),
        (["model.fields=[512,512,512,512]", "model.symmetry=rotations_and_flips"], "too much memory"),
        (["streams=[{}, {}]"], "cannot prune"),
    ],
)
def test_load_config_with_invalid_backbone_raises(overrides, cause):
    with pytest.raises(JettagError, match=cause):
        load_config("svhn", ["data.photos=.", *overrides])
