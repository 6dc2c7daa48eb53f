"""The peak memory and CPU time of `data-mc` and `scale-factors` at several sizes. It prints a Markdown table.

The network is a single linear layer, and the jets are the bundled ones cut to three constituents, so that
the time goes to reading and to histograms. Half of the files are data, and half are simulation.

    python benchmarks/collision_memory.py --jets 1000000 10000000
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import awkward as ak
import numpy as np

import jettag
from jettag.evaluation.table import Table

JETS_PER_FILE = 50_000
NETWORK = """
import torch
from torch_geometric.nn import global_add_pool


class Network(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = torch.nn.Linear(1, outputs)

    def forward(self, batch):
        px = global_add_pool(batch.p4, batch.batch, batch.num_graphs)[:, 1:2].float()
        return self.linear(torch.sin(px))
"""
COMMANDS = {
    "data-mc": [],
    "scale-factors": ["--fit", "mass:0,50,100,150,200,250", "--min-score", "MEDIAN"],
}


def write_jets(path: Path) -> None:
    jets = jettag.read_jets("demo:test")
    rows = np.arange(JETS_PER_FILE) % len(jets)
    constituents = jets.to_awkward().constituents[rows, :3]
    columns = {f"part_{name}": constituents[name] for name in ("energy", "px", "py", "pz")}
    columns |= {"label": jets.labels[rows], "mass": jets.kinematics()["jet_mass"][rows]}
    ak.to_parquet(ak.to_packed(ak.Array(columns)), path, row_group_size=10_000)


def measure_command(arguments: list[str], directory: Path) -> tuple[float, float]:
    """Run `jettag` with `arguments`, and return its peak resident memory in MB and its CPU seconds."""
    process = subprocess.Popen([sys.executable, "-m", "jettag", *arguments], cwd=directory, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"`jettag {arguments[0]}` failed.")
    return usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def prepare_model(directory: Path) -> None:
    """Write the jets, the model and its median score."""
    write_jets(directory / "jets.parquet")
    (network := directory / "network.py").write_text(NETWORK)
    ak.to_parquet(ak.from_parquet(directory / "jets.parquet")[:500], directory / "train.parquet")
    config = {"task": "tagging", "data": {"train": directory / "train.parquet"}, "train": {"epochs": 1}}
    jettag.train(config, out=directory / "run", network=network)
    scores = jettag.load(directory / "run", network=network).score(directory / "train.parquet")
    (directory / "median.txt").write_text(str(np.median(scores)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jets", type=int, nargs="+", default=[1_000_000, 10_000_000])
    jet_counts = parser.parse_args().jets
    rows = []
    with TemporaryDirectory() as name:
        directory = Path(name)
        # A child's peak memory includes that of its parent at the fork, so the parent must not train.
        with ProcessPoolExecutor(1) as executor:
            executor.submit(prepare_model, directory).result()
        median = (directory / "median.txt").read_text()
        for jet_count in jet_counts:
            file_count = jet_count // JETS_PER_FILE
            for index in range(file_count):
                kind = ("data", "simulation")[index % 2]
                (directory / f"{jet_count}_{kind}_{index}.parquet").hardlink_to(directory / "jets.parquet")
            processes = {
                process: {
                    "files": f"{jet_count}_simulation_*",
                    "cut": f"label == {label}",
                    "cross_section": 1,
                }
                for label, process in enumerate(("qcd", "top"))
            }
            (directory / "samples.yaml").write_text(json.dumps({"processes": processes}))
            inputs = [
                "run",
                "--network",
                "network.py",
                "--data",
                f"{jet_count}_data_*",
                "--samples",
                "samples.yaml",
            ]
            for command, options in COMMANDS.items():
                options = [option.replace("MEDIAN", median) for option in options]
                memory, seconds = measure_command([command, *inputs, *options], directory)
                rows.append([command, f"{jet_count:,}", str(file_count), f"{memory:.0f}", f"{seconds:.0f}"])
    print(Table(["command", "jets", "files", "peak memory, MB", "CPU time, s"], sorted(rows)).to_markdown())


if __name__ == "__main__":
    main()
