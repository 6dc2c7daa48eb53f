import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def slurm():
    """A Slurm of one node on loopback, which `sbatch` and `scontrol` find through SLURM_CONF."""
    if not (shutil.which("slurmctld") and os.geteuid() == 0):
        assert not os.environ.get("JETTAG_REQUIRE_SLURM"), "Slurm is not installed"
        pytest.skip("needs root and Debian's slurmctld, slurmd, slurm-client and munge")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        host = socket.gethostname().split(".")[0]
        munge_socket = directory / "munge.sock"
        settings = {
            "ClusterName": "test",
            "SlurmUser": "root",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": find_free_port(),
            "SlurmdPort": find_free_port(),
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "AuthInfo": f"socket={munge_socket},cred_expire=5",  # a requeued job waits this long
            "SlurmdParameters": "config_overrides",
            "ProctrackType": "proctrack/linuxproc",
            "SelectType": "select/cons_tres",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
            "MpiDefault": "none",
            **{
                key: directory / key
                for key in ("StateSaveLocation", "SlurmdSpoolDir", "SlurmctldPidFile", "SlurmdPidFile")
            },
            "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000",
            "PartitionName": "test Nodes=ALL Default=YES",
        }
        (directory / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(directory / "slurm.conf"))

        def start_daemon(*command):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)

        subprocess.run(["mungekey", f"--keyfile={directory}/key"], check=True)
        file_options = [f"--{name}-file={directory}/{name}" for name in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", "--force", f"--socket={munge_socket}", *file_options)
        wait_until(munge_socket.exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D")
        wait_until(lambda: "idle" in subprocess.getoutput("sinfo"))
        yield
        subprocess.run(["scancel", "--partition=test"], check=False)
