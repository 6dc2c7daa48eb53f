"""Every task and option on a fake GPU, against the same steps on the CPU."""

import gc
import json
import pickle
import weakref
from contextlib import nullcontext
from unittest import mock

import cloudpickle
import numpy as np
import pytest
import torch

import jettag
from jettag.autotune import search as search
from jettag.autotune.tolerance import Measurement
from jettag.config.overrides import parse_overrides
from jettag.config.schema import ComputeConfig
from jettag.datasets.cache import open_dataset
from jettag.errors import JettagError, RunStopped
from jettag.inference.model_card import ModelCard
from jettag.kernels.attention import fused
from jettag.models.invariant_transformer import InvariantTransformer
from jettag.reading.options import ReadOptions
from jettag.reading.reader import open_files
from jettag.runtime import cuda_graphs, distributed
from jettag.runtime.devices import select_device
from jettag.runtime.distributed import DistributedContext
from jettag.runtime.segmented_graph import SegmentedGraph, _pause_gc
from jettag.tagging.distillation import DistillationConfig
from jettag.training import compute_selection
from jettag.training.launch import TASKS, get_task_class, load_config
from jettag.training.task import LaunchContext, Step
from jettag.training.train_step import TrainStep
from jettag.training.trials import TrainingTrial
from tests.experiments import test_digits, test_drone, test_photos
from tests.gpu.fake_cuda import CPU, GPU, fake_cuda_device
from tests.tagging.untrained import build_untrained_tagger

JETS = {"data.train": "demo:val", "data.cuts": ["jet_nparticles < 30"], "train.batch_size": 8}
RELN = JETS | {"model.width": 16, "model.blocks": 2}
PLUS = JETS | {"model.width": 32, "model.blocks": 1, "model.heads": 1}
PINNED = {"precision": "float32", "compile": False, "cuda_graphs": True}
EVERYTHING = {
    "preprocessing": {"features": {"pid": {"transform": "pdg_id"}}, "jet_features": {"jet_eta": {}}},
    "targets.mass": "jet_mass",
    "decorrelation": 1,
    "distil.teacher": "top-reln-plus",
    "augment.soft": 2,
}
NARROW = {"fields": [2, 2, 2, 2], "blocks": 1, "hidden": 4}
IMAGES = {"model": {"fields": [2, 2], "kernels": [4, 3], "hidden": 8, "integration": "monomials"}}
CASES = {
    "reln dense": ("top-reln", RELN | {"compute.pairs": "dense", "train.max_gradient_norm": 0.1}),
    "reln fused": ("top-reln", RELN | {"compute.pairs": "fused", "train.optimiser": "sgd"}),
    "reln edges": ("top-reln", RELN | {"compute.pairs": "edges"}),
    "plus dense": ("top-reln-plus", PLUS | {"compute.pairs": "dense"}),
    "plus fused": ("top-reln-plus", PLUS | {"compute.pairs": "fused"}),
    "safe plus": ("top-reln-plus", PLUS | {"compute.pairs": "dense", "model.irc_safe": True}),
    "plus with everything": ("top-reln-plus", PLUS | EVERYTHING | {"compute.pairs": "fused"}),
    "reln-transformer": ("reln-transformer", PLUS | {"compute.pairs": "fused"}),
    "constituent classes": ("top-reln", RELN | {"constituent_targets.hard": "part_pt > 10"}),
    "images": ("top-images", JETS | IMAGES),
    "regression": ("sp4", {"model.width": 8, "train.batch_size": 4}),
    "platonic": ("platonic", {"model.width": 8, "train.batch_size": 4}),
    "drone": ("drone", dict(parse_overrides(test_drone.SMALL_OVERRIDES))),
    "digits": (
        "rotated-mnist",
        dict(parse_overrides([*test_digits.SMALL_OVERRIDES, *test_digits.RUN_OVERRIDES[:3]])),
    ),
    "photos": ("cifar10", {"train.batch_size": 2, "data.val_size": 10, "model": NARROW}),
}


@pytest.fixture(scope="module", autouse=True)
def image_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pictures")
    test_digits.write_idx(directory, "train", *test_digits.generate_dot_images())
    test_photos.write_tinted_photos(directory, "cifar10", 30)
    CASES["digits"][1]["data.digits"] = CASES["photos"][1]["data.photos"] = str(directory)


def test_cases_cover_every_task():
    assert {load_config(*case).task for case in CASES.values()} == set(TASKS)


def build_train_step(name, overrides, ranks):
    config = load_config(name, {"compute": PINNED} | overrides)
    torch.manual_seed(0)
    task = get_task_class(config.task).from_config(config, ranks, None, LaunchContext())
    task.model.to(ranks.device).train()
    return TrainStep(task, config, ranks), config.train.batch_size


def run_steps(train_step, batch_size, steps):
    actual = []
    for index in steps:
        torch.manual_seed(index)
        train_step.run(
            Step(0, index, train_step.task.sample_count, batch_size, index / 10), 1e-3 * (1 + index)
        )
        actual.append(train_step.loss_sum.clone())
    return actual


def assert_losses_close(actual, expected):
    assert [item.item() for item in actual] == pytest.approx([item.item() for item in expected], rel=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_train_step_on_gpu_matches_cpu_without_synchronizing(case):
    expected = run_steps(*build_train_step(*CASES[case], DistributedContext(CPU)), range(6))
    with fake_cuda_device() as gpu:
        train_step, batch_size = build_train_step(*CASES[case], DistributedContext(GPU))
        actual = run_steps(train_step, batch_size, range(4))
        gpu.counts.clear()
        actual += run_steps(train_step, batch_size, range(4, 6))
        if train_step.uses_cuda_graphs:
            assert (gpu.counts["replays"], gpu.counts["waits"]) == (2, 0)
        assert train_step.uses_cuda_graphs == train_step.task.supports_cuda_graphs
        assert_losses_close(actual, expected)
        train_step.task.after_step(1.0)
        with torch.no_grad():
            train_step.task.model.eval()
            assert train_step.task.validate()


@pytest.mark.parametrize(("case", "graphs"), [("plus fused", 2), ("reln fused", 10)])
def test_train_step_with_two_ranks_replays_around_all_reduce(case, graphs, monkeypatch):
    def fake_all_reduce(values, operation, group):
        values *= 2  # as if the other rank held the same jets

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "all_reduce", fake_all_reduce)
    monkeypatch.setattr(DistributedContext, "all_gather", lambda self, value: [value] * self.world_size)
    expected = run_steps(*build_train_step(*CASES[case], DistributedContext(CPU, 0, 2)), range(6))
    with fake_cuda_device() as gpu:
        train_step, batch_size = build_train_step(*CASES[case], DistributedContext(GPU, 0, 2))
        actual = run_steps(train_step, batch_size, range(5))
        gpu.counts.clear()
        actual += run_steps(train_step, batch_size, [5])
        assert (gpu.counts["replays"], gpu.counts["waits"]) == (graphs, 0)
        assert_losses_close(actual, expected)


def test_compiled_all_reduce_runs_between_graph_segments(monkeypatch):
    monkeypatch.setattr(distributed, "call_outside_graph", (calls := []).append)
    compute_loss = torch.compile(
        lambda values: distributed.all_reduce_sum(values.exp()).square().sum(),
        backend="aot_eager",
        fullgraph=True,
    )
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        compute_loss(torch.ones(3, requires_grad=True)).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert len(calls) == 2


def test_train_step_out_of_memory_splits_batch(caplog):
    case = "top-reln-plus", PLUS | {"compute.pairs": "dense", "train.batch_size": 64}
    expected = run_steps(*build_train_step(*case, DistributedContext(CPU)), range(6))
    with fake_cuda_device() as gpu:
        train_step, batch_size = build_train_step(*case, DistributedContext(GPU))
        actual = run_steps(train_step, batch_size, range(2))
        gpu.capacity_bytes = gpu.peak_bytes // 3
        actual += run_steps(train_step, batch_size, range(2, 6))
        assert train_step.accumulation_steps > 1 and "Out of memory at step 2" in caplog.text
        assert_losses_close(actual, expected)
        gpu.capacity_bytes = 1000
        with pytest.raises(JettagError, match="cannot be split further"):
            run_steps(train_step, batch_size, [6])


@pytest.fixture
def trials(monkeypatch, tmp_path):
    """Candidates run on a copy, as in a subprocess. Compilation and bfloat16 need a real GPU."""
    configs = []

    def run_on_copy(call, timeout):
        configs.extend(call.args[1])
        return pickle.loads(cloudpickle.dumps(call))()

    monkeypatch.setenv("JETTAG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(search, "run_in_subprocess", run_on_copy)
    monkeypatch.setattr("jettag.autotune.tolerance.MIN_TIMING_SECONDS", 0)
    monkeypatch.setattr("jettag.training.trials.BATCH_COUNT", 1)
    return configs


SHORT = PLUS | {
    "compute": {"precision": "float32", "compile": False},
    "train.epochs": 1,
    "train.average": 0.9,
}


def test_train_on_gpu_validates_backend_once(trials, tmp_path):
    expected = jettag.train("top-reln-plus", SHORT, out=tmp_path / "cpu")
    with fake_cuda_device():
        actual = [jettag.train("top-reln-plus", SHORT, out=tmp_path / name) for name in ("first", "second")]
    assert [item["loss"] for item in actual] == pytest.approx([expected["loss"]] * 2, rel=1e-3)
    record = json.loads((tmp_path / "second" / "device.json").read_text())
    assert (record["device"], record["path"]) == ("fake GPU", "fused, float32, CUDA graphs")
    assert len(record["tried"]) == len([item for item in trials if item.cuda_graphs is not None]) == 2


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, False),
        ({"train.epochs": 10_000}, True),
        ({"train.max_seconds": 1}, True),
        ({"compute.compile": True}, True),
    ],
)
def test_select_training_backend_compiles_only_long_runs(trials, monkeypatch, overrides, expected):
    monkeypatch.setattr(search, "run_in_subprocess", lambda *_: [Measurement({}, 1.0)] * 2)
    config = load_config("top-reln", RELN | overrides)
    task = get_task_class(config.task).from_config(config, DistributedContext(CPU), None, LaunchContext())
    assert compute_selection.select_training_backend(task, config).backend["compile"] == expected


def test_training_trial_with_two_ranks_validates_graph_segments(trials):
    with fake_cuda_device() as gpu:
        config = load_config("top-reln", RELN | {"compute": PINNED | {"pairs": "fused"}})
        task = get_task_class(config.task).from_config(config, DistributedContext(GPU), None, LaunchContext())
        task.ranks = DistributedContext(GPU, 0, 2)
        with mock.patch.object(torch.distributed, "all_reduce") as all_reduce:
            try:
                TrainingTrial.from_task(task, config)(config.compute)
            finally:
                torch.distributed.destroy_process_group()
    assert all_reduce.called and gpu.counts["replays"] > 0


def test_train_after_backend_failure_resumes_on_reference(trials, tmp_path, monkeypatch):
    original_run = TrainStep.run

    def run_and_fail(train_step, step, learning_rate):
        if train_step.uses_cuda_graphs and step.index == 4:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return original_run(train_step, step, learning_rate)

    monkeypatch.setattr(TrainStep, "run", run_and_fail)
    with fake_cuda_device():
        with pytest.raises(RunStopped, match="reference backend"):
            jettag.train("top-reln-plus", SHORT, out=tmp_path / "run")
        jettag.train("top-reln-plus", SHORT, out=tmp_path / "run")
    record = json.loads((tmp_path / "run" / "device.json").read_text())
    assert record["path"] == "dense, float32" and "illegal memory" in record["failure"]


def test_scoring_validates_fused_backend_only_for_large_jobs(trials, monkeypatch):
    monkeypatch.setattr("jettag.inference.backend_selection.MIN_JETS_FOR_VALIDATION", 12)
    monkeypatch.setattr("jettag.inference.backend_selection.MIN_JETS_FOR_CACHED_BACKEND", 4)
    jets = jettag.read_jets("demo:test")[:8]
    expected = jettag.load("top-reln-plus").logits(jets)
    with fake_cuda_device():
        tagger = jettag.load("top-reln-plus")
        for pairs, trial_count in (("dense", 0), ("fused", 2), ("fused", 2)):
            assert tagger.logits(jets) == pytest.approx(expected, abs=1e-3)
            assert (tagger.network.compute.pairs, len(trials)) == (pairs, trial_count)
        tagger = jettag.load("top-reln-plus")
        for jet_count, pairs in ((2, "dense"), (2, "fused")):  # from the cache
            tagger.logits(jets[:jet_count])
            assert tagger.network.compute.pairs == pairs
    assert [(item.pairs, item.precision) for item in trials] == [("dense", "float32"), ("fused", "float32")]
    assert not torch.backends.cudnn.allow_tf32


@pytest.fixture
def wrong_encoder(monkeypatch):
    """Make the fused encoder wrong by 20%, and `compile` a no-op."""
    encode = fused.encode
    monkeypatch.setattr(fused, "encode", lambda *args: [1.2 * output for output in encode(*args)])
    monkeypatch.setattr("jettag.models.base._compile_cached", lambda function: function)


@pytest.mark.parametrize(
    ("max_seconds", "expected"), [(1, "fused, float32, compiled"), (None, "layerwise, float32")]
)
def test_select_training_backend_wrong_encoder_keeps_fused_attention(
    trials, wrong_encoder, max_seconds, expected
):
    overrides = {"compute": {"precision": "float32", "cuda_graphs": False}, "train.max_seconds": max_seconds}
    config = load_config("top-reln-plus", PLUS | overrides)
    with fake_cuda_device():
        task = get_task_class(config.task).from_config(config, DistributedContext(GPU), None, LaunchContext())
        result = compute_selection.select_training_backend(task, config)
    assert search.describe_backend(result.backend) == expected
    assert str(result.trials[1]).startswith("fused, float32: wrong")


def test_scoring_wrong_encoder_keeps_fused_attention(trials, wrong_encoder, monkeypatch, caplog):
    caplog.set_level("INFO", "jettag")
    monkeypatch.setattr("jettag.inference.backend_selection.MIN_JETS_FOR_VALIDATION", 1)
    monkeypatch.setattr("jettag.inference.backend_selection.TRIAL_JET_COUNT", 2)
    monkeypatch.setattr("jettag.inference.backend_selection.TRIAL_MAX_SIZE", 20)
    jets = jettag.read_jets("demo:test")[:4]
    tagger = build_untrained_tagger()
    tagger.set_compute_config(ComputeConfig(pairs="dense"))
    expected = tagger.logits(jets)
    with fake_cuda_device():
        tagger.ranks = DistributedContext(GPU)
        tagger.set_compute_config(ComputeConfig())
        np.testing.assert_allclose(tagger.logits(jets), expected, atol=1e-5)
        assert tagger.network._can_use_fused_kernels(torch.float32, GPU)
    assert "Scoring on fake GPU: layerwise, float32." in caplog.text and "compiled" not in caplog.text


def test_train_on_gpu_destroys_its_graphs_without_garbage_collection(tmp_path, monkeypatch):
    def capture_graph(*arguments):
        graphs.append(weakref.ref(graph := SegmentedGraph(*arguments)))
        return graph

    graphs = []
    monkeypatch.setattr(cuda_graphs, "SegmentedGraph", capture_graph)
    with fake_cuda_device(), _pause_gc():
        jettag.train("top-reln-plus", SHORT | {"compute": PINNED | {"pairs": "fused"}}, out=tmp_path)
        assert len(graphs) >= 2 and not any(graph() for graph in graphs)


def test_select_device_with_tf32_enabled_restores_float32():
    torch.backends.cuda.matmul.allow_tf32 = True
    with fake_cuda_device():
        select_device("cuda")
    assert not torch.backends.cuda.matmul.allow_tf32


def test_segmented_graph_capture_pauses_garbage_collection():
    states = []
    with fake_cuda_device():
        SegmentedGraph(lambda: states.append(gc.isenabled()), None, torch.cuda.Stream())
    assert states == [False] and gc.isenabled()


def test_fake_cuda_device_rejects_invalid_operations():
    with fake_cuda_device() as gpu:
        gpu_tensor = torch.ones(3, device=GPU)
        for invalid_call in (lambda: gpu_tensor + torch.ones(3), gpu_tensor.numpy):
            with pytest.raises(AssertionError):
                invalid_call()
        for synchronizing_call in (
            gpu_tensor.sum().item,
            gpu_tensor.tolist,
            gpu_tensor.cpu,
            lambda: gpu_tensor[gpu_tensor > 0],
        ):
            with pytest.raises(AssertionError), gpu.capture_graph(torch.cuda.CUDAGraph()):
                synchronizing_call()


def test_scoring_builds_batches_on_gpu_and_waits_once_per_chunk(monkeypatch):
    monkeypatch.setattr("jettag.inference.device_inputs.MIN_CONSTITUENTS", 1)
    jets = jettag.read_jets("demo:test", features=["pid"])[:12]
    preprocessing = EVERYTHING["preprocessing"] | {"cuts": ["part_pt > 100"]}
    tagger = build_untrained_tagger(preprocessing=preprocessing)
    expected = tagger.compute_outputs(jets)["logits"]
    assert 0 < np.isnan(expected[:, 0]).sum() < len(jets)  # the cut empties some jets
    with fake_cuda_device() as gpu:
        tagger.ranks = DistributedContext(GPU)
        tagger.set_compute_config(ComputeConfig(pairs="fused"))
        tagger.compute_outputs(jets)  # validates the pipeline
        monkeypatch.setattr(ModelCard, "build_batch", None)
        gpu.counts.clear()
        np.testing.assert_allclose(tagger.compute_outputs(jets)["logits"], expected, atol=1e-4)
        assert gpu.counts["waits"] == 1


def test_scoring_with_wrong_gpu_inputs_builds_them_on_host(monkeypatch, caplog):
    def build_wrong_batch(card, jets):
        batch = original_build(card, jets)
        return batch | {"p4": 1.01 * batch["p4"]}

    original_build = ModelCard.build_padded_batch
    monkeypatch.setattr(ModelCard, "build_padded_batch", build_wrong_batch)
    monkeypatch.setattr("jettag.inference.device_inputs.MIN_CONSTITUENTS", 1)
    monkeypatch.setattr("jettag.inference.device_inputs._is_valid", {})
    jets = jettag.read_jets("demo:test")[:4]
    tagger = build_untrained_tagger()
    expected = tagger.logits(jets)
    with fake_cuda_device():
        tagger.ranks = DistributedContext(GPU)
        tagger.set_compute_config(ComputeConfig(pairs="dense"))
        for _ in range(2):
            np.testing.assert_allclose(tagger.logits(jets), expected, atol=1e-5)
    assert caplog.text.count("differ from those of the host, in `p4`") == 1


@pytest.mark.parametrize(("error", "precision"), [(0.01, "bfloat16"), (0.2, "float32"), (None, "float32")])
def test_teacher_on_gpu_uses_bfloat16_only_if_it_agrees(monkeypatch, error, precision):
    def forward(network, batch):
        if network.compute.precision != "bfloat16":
            return original_forward(network, batch)
        if error is None:
            raise TypeError("Got unsupported ScalarType BFloat16")
        return original_forward(network, batch) * (1 + error)

    original_forward = InvariantTransformer.forward
    monkeypatch.setattr(InvariantTransformer, "forward", forward)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    files = open_files(jettag.read_jets("demo:test")[:8], ReadOptions())
    dataset = open_dataset(files, np.float32, DistributedContext())
    teacher = build_untrained_tagger()
    with fake_cuda_device():
        teacher.ranks = DistributedContext(GPU)
        teacher.set_compute_config(ComputeConfig(pairs="dense"))
        DistillationConfig(teacher="untrained").compute_teacher_logits([teacher], dataset, teacher.classes)
    assert teacher.network.compute.precision == precision
