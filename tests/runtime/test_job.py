import os

import pytest

from jettag.errors import JettagError
from jettag.runtime import job


def make_array_environment(task, first, last, count, step=1):
    values = {"ID": task, "MIN": first, "MAX": last, "COUNT": count, "STEP": step}
    return {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize("tasks", [range(3), range(1, 4), range(2, 11, 4), range(5, 6)])
def test_get_worker_index_in_array_is_unique_per_rank(monkeypatch, tasks):
    actual = []
    for task in tasks:
        for rank in "01":
            rank_environment = {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": "2"}
            monkeypatch.setattr(
                os,
                "environ",
                rank_environment | make_array_environment(task, tasks[0], tasks[-1], len(tasks), tasks.step),
            )
            actual.append(job.get_worker_index())
    expected = [(index, 2 * len(tasks)) for index in range(2 * len(tasks))]
    assert actual == expected


def test_get_worker_index_in_array_with_gaps_raises(monkeypatch):
    monkeypatch.setattr(os, "environ", make_array_environment(3, 3, 9, 3))
    with pytest.raises(JettagError, match="gaps"):
        job.get_worker_index()


@pytest.mark.parametrize(
    ("environment", "expected"), [({}, 8), ({"SLURM_CPUS_PER_TASK": "3"}, 3), ({"LOCAL_WORLD_SIZE": "4"}, 2)]
)
def test_get_cpu_count_respects_job_limits(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setattr(os, "environ", environment)
    assert job.get_cpu_count() == expected
