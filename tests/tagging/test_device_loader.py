"""Training batches are the same on a GPU as on the host, however the jets are stored and divided."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from jettag.data import keys
from jettag.runtime.cuda_graphs import to_device
from jettag.runtime.distributed import DistributedContext
from jettag.tagging.device_loader import DeviceLoader
from jettag.tagging.task import TaggingTask
from jettag.training.launch import load_config
from jettag.training.task import Step
from tests.data.test_augmentation import ALL_AUGMENTATIONS, generate_jets
from tests.data.test_device_batching import assert_same_batch
from tests.gpu.fake_cuda import GPU, fake_cuda_device

JETS = generate_jets(np.random.default_rng(0).integers(3, 30, 200))
JETS = replace(
    JETS,
    labels=np.arange(200) % 2,
    features={**JETS.features, "part_d0err": 0.1 * abs(JETS.features["part_charge"])},
    columns={"jet_truth_pt": np.linspace(50, 300, 200)},
)
OVERRIDES = {
    "data.train": JETS,
    "data.classes": ["qcd", "top"],
    "data.cuts": ["part_pt > 0.5"],
    "preprocessing.features": {"charge": "part_charge", "significance": "part_d0val / part_d0err"},
    "targets.response": "log(jet_truth_pt / jet_pt)",
    "augment": ALL_AUGMENTATIONS.model_dump() | {"ip_scale": 0.1, "ip_resolution": 0.5, "clean": 0.2},
    "decorrelation": 1,
    "train.batch_size": 12,
    "compute.cuda_graphs": True,
}
STEP = Step(0, 17, 180, 12, 0.5)


def build_task(overrides=None):
    return TaggingTask(load_config("top-reln-plus", OVERRIDES | (overrides or {})), DistributedContext())


@cache
def get_task(batch_size=12):
    return build_task({"train.batch_size": batch_size})


@pytest.mark.parametrize("resident_fraction", [0.5, 0])
@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (1, 2)])
def test_device_loader_matches_host_batch(resident_fraction, rank, world_size, monkeypatch):
    monkeypatch.setattr("jettag.tagging.device_loader.MAX_RESIDENT_FRACTION", resident_fraction)
    monkeypatch.setattr("jettag.datasets.dataset.CHUNK_SIZE", 64)
    task = get_task()
    ranks = DistributedContext(GPU, rank, world_size)
    expected = task.data.build_batch(STEP, ranks)
    with fake_cuda_device():
        loader = DeviceLoader(task.data, ranks)
        assert bool(loader.resident) == bool(resident_fraction)
        plan = to_device(task.pad_batch(loader.plan_step(STEP)), GPU)
        assert_same_batch(loader.complete_batch(plan), expected, tolerance=1e-3)


def test_device_loader_with_cached_memory_releases_it_and_uploads(monkeypatch):
    data = get_task().data
    memory = [0, 1 << 32]  # free and total bytes
    with fake_cuda_device(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device: memory)
        patch.setattr(torch.cuda, "empty_cache", memory.reverse)
        assert DeviceLoader(data, DistributedContext(GPU)).resident


def test_build_batch_augments_each_jet_independently_of_rank_count():
    def compute_energies(ranks):
        batch = get_task().data.build_batch(STEP, ranks)
        energies = torch.segment_reduce(batch[keys.P4][:, 0], "sum", offsets=batch[keys.PTR])
        return dict(zip(batch[keys.RANDOM_KEY].tolist(), energies.tolist(), strict=True))

    first, second = (compute_energies(DistributedContext(rank=rank, world_size=2)) for rank in range(2))
    assert first | second == compute_energies(DistributedContext())


def open_on_gpu(task, monkeypatch):
    """Return whether `task` builds its batches on the GPU."""
    monkeypatch.setattr(task, "ranks", DistributedContext(GPU))
    with fake_cuda_device():
        return task.open_gpu_batches() != task.build_batch


@pytest.mark.parametrize(
    "overrides",
    [
        {"compute.cuda_graphs": False},
        {"preprocessing.masses": "keep"},
        {"constituent_targets.hard": "part_pt > 10"},
        {"preprocessing.jet_features": {"leading": "part_pt[0]"}},
    ],
)
def test_open_gpu_batches_unsupported_config_builds_on_host(overrides, monkeypatch, caplog):
    assert not open_on_gpu(build_task(overrides), monkeypatch)
    assert "failed" not in caplog.text


def scale_momenta(batch, state):
    batch[keys.P4] *= 1.01


def fill_padding(batch, state):
    batch[keys.SCALARS][-1:].fill_(torch.nan)


def reuse_first_momenta(batch, state):
    batch[keys.P4] = state.setdefault("p4", batch[keys.P4])


def read_on_host(batch, state):
    int(batch[keys.PTR][-1])


def index_out_of_range(batch, state):
    batch[keys.PTR][1000]


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (scale_momenta, "100% of the jets differ"),
        (fill_padding, "padding after the last jet"),
        (reuse_first_momenta, "100% of the jets differ"),
        (read_on_host, "synchronizing CUDA operation"),
        (index_out_of_range, "out of bounds"),
    ],
)
def test_open_gpu_batches_device_fault_builds_on_host(inject_fault, message, monkeypatch, caplog):
    def complete_with_fault(loader, plan):
        batch = complete_batch(loader, plan)
        inject_fault(batch, state)
        return batch

    state = {}
    complete_batch = DeviceLoader.complete_batch
    monkeypatch.setattr(DeviceLoader, "complete_batch", complete_with_fault)
    assert not open_on_gpu(get_task(batch_size=64), monkeypatch)
    assert message in caplog.text


@pytest.mark.parametrize("resident_fraction", [0.5, 0])
def test_open_gpu_batches_correct_device_builds_on_gpu(resident_fraction, monkeypatch):
    monkeypatch.setattr("jettag.tagging.device_loader.MAX_RESIDENT_FRACTION", resident_fraction)
    assert open_on_gpu(get_task(batch_size=64), monkeypatch)
