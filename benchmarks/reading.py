"""Benchmark reading: its rate per layout, its peak memory, and PyG batches compared with PyTables.

python -m benchmarks.reading layouts|memory|pytables [--jets N] [--only LAYOUT ...] [--file PATH jets=FatJet]
"""

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tables
import torch
from torch_geometric.data import Batch, Data

import jettag
from jettag.data.batching import BEAM_MOMENTA
from jettag.data.graphs import to_graphs
from jettag.evaluation.table import Table
from tests.reading import experiment_samples, samples

BATCH_SIZE = 128
PUBLISHED_WRITERS = {
    name: write
    for name, write in samples.LAYOUT_WRITERS.items()
    if not name.startswith(("pelican_", "pions", "upper"))
}
WRITERS = (
    PUBLISHED_WRITERS
    | experiment_samples.EXPERIMENT_WRITERS
    | {"lhc_olympics.h5": experiment_samples.write_lhc_olympics}
)


def resample_jets(count: int) -> jettag.Jets:
    """Draw `count` bundled jets, with random rotations in φ so that duplicates do not compress."""
    rng = np.random.default_rng(0)
    bundled = jettag.read_jets("demo:train", features=["pid", "charge"])
    jets = bundled.take(rng.integers(len(bundled), size=count))
    rotated = (jets.p4[:, 1] + 1j * jets.p4[:, 2]) * np.exp(1j * rng.uniform(0, 7, count)).repeat(jets.counts)
    jets.p4[:, 1] = rotated.real
    jets.p4[:, 2] = rotated.imag
    return jets


def write_top_tagging_table(path: Path, count: int, constituents: int = 200) -> Path:
    """Write `count` jets, a multiple of 20,000, truncated to their leading `constituents`."""
    jets = resample_jets(20_000)
    samples.write_top_table(
        path, jettag.read_jets({"p4": jets.padded()[:, :constituents], "label": jets.labels})
    )
    with tables.open_file(path, "a") as file:
        table = file.root.table.table
        table.cols.index.remove_index()
        rows = table[:]
        for _ in range(count // len(rows) - 1):
            table.append(rows)
    return path


def load_with_pytables(path: Path) -> int:
    """Load graph by graph, as the usual loader does, with large reads and no edge lists."""
    beams = torch.from_numpy(BEAM_MOMENTA)
    count = 0
    with tables.open_file(path) as file:
        table = file.root.table.table
        for start in range(0, table.nrows, 32 * BATCH_SIZE):
            rows = table[start : start + 32 * BATCH_SIZE]
            momenta = rows["values_block_0"][:, :800].reshape(-1, 200, 4)
            graphs = []
            for jet, label in zip(momenta, rows["values_block_1"][:, 1].tolist(), strict=True):
                p4 = torch.cat([beams, torch.from_numpy(jet[jet[:, 0] != 0]).double()])
                x = torch.zeros(len(p4), 2)
                x[:2, 1] = np.log(2)
                graphs.append(Data(x=x, p4=p4, y=label))
            count += sum(
                len(Batch.from_data_list(graphs[i : i + BATCH_SIZE])) for i in range(0, len(rows), BATCH_SIZE)
            )
    return count


def load_with_jettag(path: Path | str) -> int:
    chunks = jettag.iter_jets(path)
    return sum(
        to_graphs(jets[i : i + BATCH_SIZE]).num_graphs
        for jets in chunks
        for i in range(0, len(jets), BATCH_SIZE)
    )


def measure_cpu_time(function: Callable[..., object], *arguments: object, **options: object) -> float:
    """Return the minimum CPU time of three runs in seconds, summed over all threads."""
    times = []
    for _ in range(3):
        start = time.process_time()
        function(*arguments, **options)
        times.append(time.process_time() - start)
    return min(times)


def count_jets(path: Path | str, **options: Any) -> int:
    return sum(map(len, jettag.iter_jets(path, **options)))


def measure_peak_megabytes(path: Path | str, options: dict[str, Any]) -> float:
    """Return the peak of traced memory while the file is read."""
    tracemalloc.start()
    count_jets(path, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def compare_with_pytables(directory: Path, count: int) -> Table:
    path = write_top_tagging_table(directory / "official.h5", count)
    pytables_rate = count / measure_cpu_time(load_with_pytables, path)
    jettag_rate = count / measure_cpu_time(load_with_jettag, path)
    rows = [
        ["PyTables, graph by graph", f"{pytables_rate:,.0f}", "1.0"],
        ["jettag", f"{jettag_rate:,.0f}", f"{jettag_rate / pytables_rate:.1f}"],
    ]
    return Table([f"{count:,} jets to PyG batches", "jets/s", "ratio"], rows)


def write_layouts(
    directory: Path, count: int, names: list[str]
) -> Iterator[tuple[str, Path | str, dict[str, Any]]]:
    jets = resample_jets(count)
    for name in names:
        options = {"cluster": "antikt:1"} if "olympics" in name else {}
        yield name, WRITERS[name](directory / name, jets), options


def compare_with_scoring(files: Iterable[tuple[str, Path | str, dict[str, Any]]]) -> Table:
    """Compare the reading rate of each file with the scoring rate of its first chunk."""
    tagger = jettag.load("top-reln-plus", device="cpu")
    rows = []
    for name, path, options in files:
        jets = next(jettag.iter_jets(path, **options))
        count = count_jets(path, **options)
        scoring_rate = len(jets) / measure_cpu_time(tagger.score, jets)
        reading_rate = count / measure_cpu_time(count_jets, path, **options)
        rates = (f"{rate:,.0f}" for rate in (count, scoring_rate, reading_rate))
        rows.append([name, *rates, f"{reading_rate / scoring_rate:.1f}"])
    return Table(["", "jets", "scored a second", "read a second", "times scoring"], rows)


def measure_memory(directory: Path, count: int, names: list[str]) -> Table:
    small, large = (
        [measure_peak_megabytes(*file[1:]) for file in write_layouts(directory, size, names)]
        for size in (count, 10 * count)
    )
    rows = [
        [name, f"{small_peak:.0f}", f"{large_peak:.0f}"]
        for name, small_peak, large_peak in zip(names, small, large, strict=True)
    ]
    return Table(["peak MB", f"{count:,} jets", f"{10 * count:,} jets"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["layouts", "memory", "pytables"])
    parser.add_argument("--jets", type=int, default=10_000)
    parser.add_argument("--only", nargs="*", choices=WRITERS, default=list(WRITERS))
    parser.add_argument(
        "--file",
        nargs="+",
        action="append",
        default=[],
        help="an additional file, and KEY=VALUE of its mapping",
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        if arguments.benchmark == "layouts":
            user_files = [
                (Path(path).name, path, {"columns": dict(pair.split("=") for pair in pairs)})
                for path, *pairs in arguments.file
            ]
            generated_files = write_layouts(directory, arguments.jets, arguments.only)
            print(compare_with_scoring(chain(generated_files, user_files)))
        elif arguments.benchmark == "memory":
            print(measure_memory(directory, arguments.jets, arguments.only))
        else:
            print(compare_with_pytables(directory, arguments.jets))


if __name__ == "__main__":
    main()
