import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import jettag
from jettag import JettagError, lie
from jettag.cli import main
from jettag.experiments.algebra.platonic import PlatonicTask, compute_edge_features, draw_samples
from jettag.experiments.algebra.regression import RegressionDataConfig, RegressionTask
from jettag.experiments.algebra.tables import BENCHMARKS
from jettag.experiments.algebra.task import SL3
from jettag.runtime.distributed import DistributedContext
from jettag.storage.model_file import write_model
from jettag.training.launch import load_config
from jettag.training.task import Step

REGRESSION_OVERRIDES = ["data.val_pairs=200", "data.test_pairs=500", "data.conjugations=2"]
PLATONIC_OVERRIDES = ["data.val_samples=100", "data.test_samples=300", "data.rotations=5"]


@pytest.mark.parametrize(
    ("arguments", "expected_count"),
    [
        ("sp4", 262_913),
        ("sp4-killing", 262_913),
        ("sp4-mlp", 137_217),
        ("sp4-mlp-aug model.width=512", 536_577),
        ("platonic", 329_216),
        ("platonic-mlp", 206_339),
        ("platonic-mlp-aug model.width=386", 411_479),
        ("sl3-invariant", 262_913),
        ("sl3-invariant model.kind=mlp", 136_193),
        ("sl3-equivariant", 328_448),
        ("sl3-equivariant model.blocks=[leaky,leaky]", 197_376),
        ("sl3-equivariant-mlp", 538_120),
    ],
)
def test_published_config_has_published_parameter_count(arguments, expected_count):
    config, *overrides = arguments.split()
    assert (
        sum(parameter.numel() for parameter in load_config(config, overrides).build_network().parameters())
        == expected_count
    )


@pytest.mark.parametrize(
    ("data_config", "mean", "mean_square"),
    [
        (RegressionDataConfig(), 2.54, 2.56 + 2.54**2),
        (RegressionDataConfig(target="equation-6"), 2.27, 1.72 + 2.27**2),
        (RegressionDataConfig(algebra="sl3", target="brackets"), 0, 0.277),
        (RegressionDataConfig(algebra="gl3", target="traces"), 0, 1 / 16),
    ],
)
def test_draw_pairs_targets_have_known_moments(data_config, mean, mean_square):
    _, y = data_config.draw_pairs(0, 100_000)
    assert y.mean() == pytest.approx(mean, abs=0.02)
    assert y.square().mean() == pytest.approx(mean_square, rel=0.02)


def test_draw_pairs_splits_differ_and_augmentation_adds_conjugates():
    assert len({float(RegressionDataConfig().draw_pairs(split, 2)[0].sum()) for split in range(3)}) == 3
    x, y = RegressionDataConfig().draw_pairs(0, 10, augment=True)
    assert_close(y[:5], y[5:])
    assert (x[:5] - x[5:]).abs().mean() > 0.05


def test_platonic_edges_have_known_invariants_and_samples_stay_in_one_solid():
    x, edge_counts = compute_edge_features()
    assert edge_counts.tolist() == [24, 60, 12]
    means = torch.stack([lie.Invariant(SL3)(edges).mean(0) for edges in x.split(edge_counts.tolist())])
    assert means[:, 0].tolist() == pytest.approx([-4.869, -5.854, 11.197], abs=1e-3)
    assert means[:, 1].tolist() == pytest.approx([8.892, 4.979, 13.364], abs=1e-3)
    sets, labels = draw_samples(500, np.random.default_rng(0))
    assert (np.repeat(range(3), edge_counts)[sets] == labels[:, None].numpy()).all()
    assert len(sets.unique()) == 96


@pytest.mark.parametrize("name", ["platonic", "platonic-mlp"])
def test_network_with_set_indices_equals_gathered_input(name):
    network = load_config(name, ["model.width=8"]).build_network().double()
    x = compute_edge_features()[0]
    sets, _ = draw_samples(20, np.random.default_rng(0))
    assert_close(network(x, sets), network(x[sets]))


@pytest.mark.parametrize(
    ("task_class", "name"),
    [(RegressionTask, "sp4-plus"), (RegressionTask, "sl3-equivariant"), (PlatonicTask, "platonic-mlp-aug")],
)
def test_compute_loss_with_empty_ranks_sums_to_global_loss(task_class, name):
    config = load_config(name, ["train.batch_size=3", "model.width=8"])

    def compute_local_loss(rank, world_size):
        torch.manual_seed(0)
        task = task_class(config, DistributedContext(rank=rank, world_size=world_size))
        return task.compute_loss(task.build_batch(Step(0, 7, task.sample_count, 3)))

    for world_size in (2, 4):
        assert_close(
            sum(compute_local_loss(rank, world_size) for rank in range(world_size)), compute_local_loss(0, 1)
        )


def test_product_network_after_training_is_accurate_and_reloads(tmp_path):
    metrics = jettag.train("sp4-plus", [*REGRESSION_OVERRIDES, "train.epochs=8"], out=tmp_path)
    assert metrics["mse_conjugated"] < 0.01
    assert metrics["invariance_error"] < 1e-4
    x, y = RegressionDataConfig().draw_pairs(2, 500)
    network = jettag.load_algebra_model(tmp_path)
    assert network.algebra is lie.sp(4)
    assert (network(x.float()) - y).square().mean().item() == pytest.approx(metrics["mse"], rel=1e-3)


def test_mlp_under_conjugation_loses_accuracy(tmp_path):
    metrics = jettag.train(
        "sp4-mlp", [*REGRESSION_OVERRIDES, "train.epochs=5", "model.width=64"], out=tmp_path
    )
    assert metrics["mse_conjugated"] > 3 * metrics["mse"]
    assert metrics["invariance_error"] > 0.3


def test_bracket_network_on_equivariant_target_converges(tmp_path):
    metrics = jettag.train(
        "sl3-equivariant", [*REGRESSION_OVERRIDES, "train.epochs=4", "model.width=64"], out=tmp_path
    )
    assert metrics["mse_conjugated"] < 1e-6
    assert metrics["invariance_error"] < 1e-5


def test_trace_target_with_killing_form_is_not_learned(tmp_path):
    def compute_unexplained_variance(form):
        overrides = [*REGRESSION_OVERRIDES, "train.epochs=5", "model.width=32", f"model.form={form}"]
        metrics = jettag.train("gl3-traces", overrides, out=tmp_path / form)
        return metrics["mse"] / metrics["target_variance"]

    assert compute_unexplained_variance("reln") < 0.01
    assert compute_unexplained_variance("killing") > 0.95


def test_platonic_under_camera_rotation_only_mlp_loses_accuracy(tmp_path):
    overrides = [*PLATONIC_OVERRIDES, "train.epochs=4", "model.width=64", "train.learning_rate=0.003"]
    reln, mlp = (jettag.train(name, overrides, out=tmp_path / name) for name in ("platonic", "platonic-mlp"))
    assert min(reln["accuracy"], reln["accuracy_rotated"], mlp["accuracy"]) > 0.95
    assert mlp["accuracy_rotated"] < 0.6


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sp4", "sp4-plus", "platonic"])
def test_training_on_gpu_matches_cpu(name, tmp_path):
    data_overrides = PLATONIC_OVERRIDES if name == "platonic" else REGRESSION_OVERRIDES
    overrides = [*data_overrides, "train.epochs=1", "model.width=16", "train.learning_rate=1.0e-4"]
    cpu, gpu = (
        jettag.train(name, [*overrides, f"compute.device={device}"], out=tmp_path / device)["training"][
            "best"
        ]["value"]
        for device in ("cpu", "cuda")
    )
    assert gpu == pytest.approx(cpu, rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sp4-plus data.target=brackets", "another model.kind"),
        ("sp4 data.target=traces", "data.algebra=gl3"),
        ("sp4 model.identity=true", "identity is not in sp"),
        ("sp4 model.widht=3", "Did you mean `model.width`"),
        ("platonic model.kind=product", "another model.kind"),
        ("platonic model.kind=cnn", "reln, product or mlp"),
    ],
)
def test_build_network_with_invalid_config_raises(arguments, cause):
    config, *overrides = arguments.split()
    with pytest.raises(JettagError, match=cause):
        load_config(config, overrides).build_network()


def test_load_algebra_model_with_tagger_raises(tmp_path):
    write_model(tmp_path / "model.safetensors", {}, {"config": {"task": "tagging"}})
    with pytest.raises(JettagError, match="not for regression or platonic"):
        jettag.load_algebra_model(tmp_path)


def test_table_rows_with_distinct_configs_have_distinct_directories():
    rows = [row for benchmark in BENCHMARKS.values() for row in benchmark.rows]
    assert len({load_config(*row.build_arguments([], 0)) for row in rows}) == len(
        {row.get_run_directory(0) for row in rows}
    )


def run_tables(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["tables", *map(str, arguments)])
    return exit_info.value.code


def test_tables_command_with_finished_runs_reuses_metrics(tmp_path, capsys):
    arguments = [
        "sp4",
        *REGRESSION_OVERRIDES,
        "data.train_pairs=100",
        "train.epochs=1",
        "model.width=4",
        "--seeds",
        2,
    ]
    assert run_tables(*arguments, "--out", tmp_path) == 0
    for seed, mse in enumerate([0.25, 0.75]):
        path = tmp_path / "sp4" / f"seed-{seed}" / "metrics.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"mse": mse}))
    capsys.readouterr()
    assert run_tables(*arguments, "--out", tmp_path) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("ReLN"))
    assert line.split()[2:6] == ["0.500", "±", "0.354", "5.14e-04"]


@pytest.mark.parametrize("argument", ["sp5", "train.seed=1", "data.conjugations=2"])
def test_tables_command_with_invalid_argument_fails_before_training(argument, tmp_path, capsys):
    assert run_tables(argument, "--out", tmp_path / "runs") == 1
    assert argument.partition("=")[0] in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
