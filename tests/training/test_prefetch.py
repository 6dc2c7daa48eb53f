import torch

from jettag.runtime.distributed import DistributedContext
from jettag.tagging.task import TaggingTask
from jettag.training.launch import load_config
from jettag.training.prefetch import BatchPrefetcher
from jettag.training.task import Step

OVERRIDES = {"data.train": "demo:val", "train.batch_size": 16, "augment.soft": 5, "decorrelation": 1}


def test_batch_prefetcher_any_step_order_matches_build_batch(monkeypatch):
    monkeypatch.setattr("jettag.training.prefetch.get_cpu_count", lambda: 8)
    monkeypatch.setattr("jettag.datasets.sampler.WINDOW_SIZE", 64)
    config = load_config("top-reln-plus", OVERRIDES)
    task = TaggingTask(config, DistributedContext())
    prefetcher = BatchPrefetcher(TaggingTask(config, DistributedContext()))
    for index in [*range(70), 69, 12, 13]:  # several epochs, a repeated step, and a jump back
        step = Step(0, index, task.sample_count, 16, index / 100)
        torch.testing.assert_close(prefetcher(step), task.build_batch(step))
