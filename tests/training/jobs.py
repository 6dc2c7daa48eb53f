"""Small training jobs in subprocesses, with faults injected at a given step."""

import multiprocessing
import os
import resource
import signal
import socket
import sys

import torch

from jettag.storage.model_file import read_tensors

SMALL_RUN_OVERRIDES = [
    "data.train=demo:val",
    "data.val=null",
    "data.test=null",
    "data.cuts=[jet_nparticles < 30]",
    "train.max_seconds=null",
    "train.epochs=3",
    "train.batch_size=16",
    "compute.device=cpu",
]
SMALL_MODEL_OVERRIDES = ("model.width=16", "model.blocks=2")
TINY_OVERRIDES = [*SMALL_RUN_OVERRIDES, *SMALL_MODEL_OVERRIDES]

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["jettag.tagging.task", "jettag.cli", "torch._dynamo", "numba"])


def deduplicate_overrides(*overrides):
    """Keep only the last override of each key."""
    return list({text.partition("=")[0]: text for text in overrides}.values())


def fill_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


FAULTS = {
    "SIGUSR1": lambda: os.killpg(0, signal.SIGUSR1),
    "SIGTERM": lambda: os.killpg(0, signal.SIGTERM),
    "SIGINT": lambda: os.killpg(0, signal.SIGINT),
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "full disk": fill_disk,
    "killed while saving": lambda: setattr(os, "fsync", lambda descriptor: FAULTS["SIGKILL"]()),
}


def _run_rank(arguments, environment, fault, step):
    from jettag.cli import main
    from jettag.training.trainer import Trainer

    os.setpgid(0, 0)
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = open(os.devnull, "w") if fault == "full disk" else sys.stderr  # noqa: PTH123, SIM115
    original_run_step = Trainer._run_step

    def run_step_with_fault(trainer):
        if trainer.state.step == step:
            FAULTS[fault]()
        return original_run_step(trainer)

    Trainer._run_step = run_step_with_fault
    main([str(argument) for argument in arguments])


def run_job(*arguments, ranks=1, fault=None, step=None):
    """Run a jettag command and return each rank's exit status. `fault` affects the last rank."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        environment = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(server.getsockname()[1]),
            "WORLD_SIZE": str(ranks),
        }
    faults = [(None, None)] * (ranks - 1) + [(fault, step)]
    processes = [
        CONTEXT.Process(
            target=_run_rank, args=(arguments, environment | {"RANK": str(rank)}, *faults[rank]), daemon=True
        )
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
    return [process.exitcode for process in processes]


def run_training_job(out, *overrides, config="demo", size=SMALL_MODEL_OVERRIDES, **options):
    return run_job(
        "train",
        config,
        "--out",
        out,
        *deduplicate_overrides(*SMALL_RUN_OVERRIDES, *size, *overrides),
        **options,
    )


def list_checkpoints(run):
    return sorted(run.glob("checkpoints/step-*"))


def read_final_state(run):
    """Return the last weights, the optimiser state and the best weights."""
    return read_tensors(list_checkpoints(run)[-1], "checkpoint")[0]


def assert_runs_identical(actual_run, expected_run):
    torch.testing.assert_close(read_final_state(actual_run), read_final_state(expected_run), rtol=0, atol=0)
    models = [read_tensors(run / "model.safetensors", "model")[0] for run in (actual_run, expected_run)]
    torch.testing.assert_close(*models, rtol=0, atol=0)
