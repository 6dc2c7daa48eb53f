"""Time each command and Python call on few and many jets, and scoring on small and large ones.

    python benchmarks/commands.py commands --jets FILE.parquet [--counts 1 1000 ...]
    python benchmarks/commands.py ratios --jets FILE.parquet
    python benchmarks/commands.py ranks --jets FILE.parquet [--counts JETS]
    python benchmarks/commands.py sizes

`ratios` and `ranks` need two cores. --peers adds weaver and other networks, and needs the extra peers.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import torch

import jettag
from jettag.config.schema import ComputeConfig
from jettag.evaluation.table import Table
from jettag.inference.dummy_inputs import generate_dummy_jets
from jettag.inference.tagger import Tagger
from jettag.models.custom import CustomNetworkConfig, load_builders
from jettag.training.launch import load_config

MODEL = "top-reln-plus"
MAX_WEAVER_JETS = 40_000  # weaver is not timed on more
REPEAT_TIMEOUT = float(os.environ.get("REPEAT_TIMEOUT", 10))  # seconds, after which a call is not repeated
FILE_COUNT = 20  # inputs of the `ranks` table
COMMANDS = {
    "inspect": "inspect {jets}",
    "predict to Parquet": "predict {model} {jets} --out {out}.parquet --overwrite",
    "predict to ROOT": "predict {model} {jets} --out {out}.root --overwrite",
    "predict --embedding": "predict {model} {jets} --out {out}-wide.parquet --embedding --overwrite",
    "eval": "eval {model} {jets}",
    "eval --scores": "eval --scores {out}.parquet",
    "eval --scores --report": "eval --scores {out}.parquet --report {out}",
    "compare, two score files": "compare {out}.parquet {out}.root",
    "symmetry": "symmetry {model} {jets}",
    "vary": "vary {model} {jets}",
    "calibrate": "calibrate {model} {jets} --out {out}.safetensors --overwrite",
    "explain": "explain {model} {jets}",
    "train, one epoch": "train {model} data.train={jets} train.epochs=1 --out {new}",
    "export": "export {model} --out {new}/model.onnx",
}
# The minimum and maximum jet counts at which a command is timed. The default minimum is 2, one per class.
JET_COUNT_RANGES = {
    name: (1, math.inf) for name in COMMANDS if name.startswith(("inspect", "predict", "symmetry"))
}
JET_COUNT_RANGES |= {"calibrate": (10_000, math.inf), "train, one epoch": (1000, math.inf), "export": (1, 1)}


def time_call(function, *arguments, **options):
    """Return the minimum seconds of up to three calls. Repetition stops after REPEAT_TIMEOUT."""
    times = []
    while len(times) < 3 and sum(times) < REPEAT_TIMEOUT:
        start_time = time.perf_counter()
        function(*arguments, **options)
        times.append(time.perf_counter() - start_time)
    return min(times)


def time_python(*arguments):
    return time_call(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def run_command(command, jets, directory):
    names = {
        "model": MODEL,
        "jets": jets,
        "out": directory / "scores",
        "new": tempfile.mkdtemp(dir=directory),
    }
    arguments = [word.format(**names) for word in command.split()]
    subprocess.run([sys.executable, "-m", "jettag", *arguments], check=True, capture_output=True)


def time_weaver(jets, directory):
    import weaver_network

    (directory / "data.yaml").write_text(weaver_network.DATA_CONFIG)
    torch.save(weaver_network.get_model()[0].state_dict(), directory / "part.pt")
    files = [
        "-c",
        directory / "data.yaml",
        "-n",
        weaver_network.__file__,
        "-m",
        directory / "part.pt",
        "-t",
        jets,
    ]
    options = ["--predict", "--gpus=", "--num-workers=0", "--batch-size=32"]
    command = [
        Path(sys.executable).with_name("weaver"),
        *files,
        *options,
        "--predict-output",
        directory / "weaver.root",
    ]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    return time_call(subprocess.run, command, check=True, capture_output=True, env=environment)


def write_repeated_rows(table, count, path):
    pq.write_table(table.take(np.arange(count) % len(table)), path)
    return path


def measure_ratios(options, directory):
    """Compare single-jet latency, two-thread throughput and start-up time with their baselines."""
    tagger = jettag.load(MODEL, device="cpu")
    padded = jettag.read_jets(options.jets)[:16_000].padded()
    path = write_repeated_rows(pq.read_table(options.jets), 1000, directory / "jets.parquet")
    single_jets = [padded[index : index + 1] for index in range(1000)]
    tagger.score(single_jets[0])

    def time_per_jet(threads):
        torch.set_num_threads(threads)
        return time_call(tagger.score, padded) / len(padded)

    two_thread_time = time_per_jet(2)
    one_thread_time = time_per_jet(1)
    single_jet_time = time_call(lambda: [tagger.score(jet) for jet in single_jets]) / len(single_jets)
    import_time = time_python("-c", "import torch")
    eval_time = time_python("-m", "jettag", "eval", MODEL, path)
    rows = [
        [
            "one jet a call, over a jet in a batch",
            f"{single_jet_time * 1e6:.0f} µs",
            f"{one_thread_time * 1e6:.0f} µs",
            single_jet_time / one_thread_time,
        ],
        [
            "two cores over one",
            f"{1 / two_thread_time:,.0f} jets/s",
            f"{1 / one_thread_time:,.0f} jets/s",
            one_thread_time / two_thread_time,
        ],
        [
            "`eval` of 1,000 jets over `import torch`",
            f"{eval_time:.2f} s",
            f"{import_time:.2f} s",
            eval_time / import_time,
        ],
    ]
    return Table(["", "measured", "baseline", "ratio"], [[*row[:3], f"{row[3]:.2f}"] for row in rows])


def measure_ranks(options, directory):
    """Time `predict` into a directory on one rank and on two, each pinned to a core, including start-up."""
    table = pq.read_table(options.jets)
    cores = sorted(os.sched_getaffinity(0))
    rows = []
    files = [
        write_repeated_rows(table, options.counts[-1] // FILE_COUNT, directory / f"{index}.parquet")
        for index in range(FILE_COUNT)
    ]
    for world_size in (1, 2):
        environment = {
            "WORLD_SIZE": str(world_size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "29517",
            "OMP_NUM_THREADS": "1",
        }
        command = [
            sys.executable,
            "-m",
            "jettag",
            "predict",
            MODEL,
            *files,
            "--out",
            f"{directory}/{world_size}/",
        ]
        start_time = time.perf_counter()
        processes = [
            subprocess.Popen(
                ["taskset", "-c", str(cores[rank]), *command],
                env=os.environ | environment | {"RANK": str(rank)},
            )
            for rank in range(world_size)
        ]
        assert not any([process.wait() for process in processes])  # noqa: C419, to wait for all
        rows.append((world_size, time.perf_counter() - start_time))
    cells = [
        [str(world_size), f"{elapsed:.1f}", f"{rows[0][1] / elapsed:.2f}"] for world_size, elapsed in rows
    ]
    return Table(["ranks", "seconds", "speed"], cells)


def measure_commands(options, directory):
    import_time = time_python("-c", "import torch")
    help_time = time_python("-m", "jettag", "--help")
    print(f"import torch {import_time:.2f} s, jettag --help {help_time:.2f} s")
    table = pq.read_table(options.jets)
    tagger = jettag.load(MODEL)
    rows = {}
    for count in options.counts:
        path = write_repeated_rows(table, count, directory / f"jets-{count}.parquet")
        for name, command in COMMANDS.items():
            if options.only and not any(word in name for word in options.only):
                continue
            low, high = JET_COUNT_RANGES.get(name, (2, math.inf))
            cell = f"{time_call(run_command, command, path, directory):.2f}" if low <= count <= high else ""
            rows.setdefault(name, []).append(cell)
        if options.peers:
            peer = f"{time_weaver(path, directory):.2f}" if count <= MAX_WEAVER_JETS else ""
            rows.setdefault("weaver --predict, to ROOT", []).append(peer)
        jets = jettag.read_jets(path)
        records = ak.from_parquet(path, columns=["part_px", "part_py", "part_pz", "part_energy"])
        for name, call in {
            "read_jets(path)": (jettag.read_jets, path),
            "score(awkward)": (tagger.score, records),
            "score(padded)": (tagger.score, jets.padded()),
            "outputs(Jets, embedding=True)": (partial(tagger.outputs, embedding=True), jets),
        }.items():
            rows.setdefault(name, []).append(f"{time_call(*call):.4f}")
    header = ["seconds", *(f"{count:,}" for count in options.counts)]
    return Table(header, [[name, *cells] for name, cells in rows.items()])


def measure_sizes(options, directory):
    """Measure throughput against the constituent count. All networks except MODEL are untrained."""
    shipped = jettag.load(MODEL, device="cpu", allow_out_of_domain=True)
    configs = {name: load_config(name, ["data.train=demo:val"]).model for name in ("top-reln", "top-images")}
    if options.peers:
        peers = {"L-GATr-slim": "slim", "Particle Transformer": "part"}
        configs |= {name: CustomNetworkConfig(peer=peer, compiled=True) for name, peer in peers.items()}
    builders = load_builders(Path(__file__).with_name("peers.py") if options.peers else None)
    taggers = {MODEL: shipped}
    for name, config in configs.items():
        taggers[name] = Tagger(config.build_network(shipped.card.dimensions, builders).eval(), shipped.card)
        taggers[name].set_compute_config(ComputeConfig())
    rows = [[name] for name in taggers]
    for constituents, count in ((5, 4096), (50, 1024), (500, 32)):
        jets = generate_dummy_jets(shipped.card, np.full(count, constituents), np.random.default_rng(0))
        for row, tagger in zip(rows, taggers.values(), strict=True):
            tagger.logits(jets)
            row.append(f"{count / time_call(tagger.logits, jets):,.0f}")
    return Table(["jets a second", "5 constituents", "50", "500"], rows)


TABLES = {
    "commands": measure_commands,
    "ratios": measure_ratios,
    "ranks": measure_ranks,
    "sizes": measure_sizes,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--only", nargs="+", help="words in the names of the commands to time")
    parser.add_argument("--jets")
    parser.add_argument("--counts", nargs="+", type=int, default=[1, 1000, MAX_WEAVER_JETS, 400_000])
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*pT range")
    with tempfile.TemporaryDirectory() as directory:
        print(TABLES[options.table](options, Path(directory)).to_markdown())


if __name__ == "__main__":
    main()
