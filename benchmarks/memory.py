"""Peak memory of `train`, `eval` and `predict` against the number of jets, with a very small network.

python -m benchmarks.memory [--jets 200000 2000000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.reading import write_top_tagging_table
from jettag.evaluation.table import Table

# A process inherits its parent's peak RSS, so a small intermediate process launches the command.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "jettag", *sys.argv[1:]], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
SMALL_NETWORK_OVERRIDES = (
    "model.width=8",
    "model.blocks=1",
    "train.max_seconds=null",
    "train.epochs=1",
    "train.batch_size=512",
)


def measure_peak_megabytes(*arguments: object) -> float:
    output = subprocess.check_output([sys.executable, "-c", MEASUREMENT_SCRIPT, *map(str, arguments)])
    return int(output) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jets", type=int, nargs=2, default=[200_000, 2_000_000])
    parser.add_argument("--constituents", type=int, default=16, help="per jet; fewer run faster")
    arguments = parser.parse_args()
    jet_counts = arguments.jets
    peaks: dict[str, list[float]] = {"train": [], "eval": [], "predict": []}
    with tempfile.TemporaryDirectory() as directory:
        os.environ["JETTAG_CACHE"] = directory
        measure_peak_megabytes(
            "train", "demo", *SMALL_NETWORK_OVERRIDES, "--out", Path(directory, "compiling")
        )
        for jet_count in jet_counts:
            path = write_top_tagging_table(
                Path(directory, f"{jet_count}.h5"), jet_count, arguments.constituents
            )
            run_directory = Path(directory, str(jet_count))
            peaks["train"].append(
                measure_peak_megabytes(
                    "train", "demo", *SMALL_NETWORK_OVERRIDES, f"data.train={path}", "--out", run_directory
                )
            )
            peaks["eval"].append(measure_peak_megabytes("eval", run_directory, path))
            peaks["predict"].append(
                measure_peak_megabytes(
                    "predict", run_directory, path, "--out", run_directory / "scores.parquet"
                )
            )
    rows = [
        [
            command,
            f"{small:.0f}",
            f"{large:.0f}",
            f"{(large - small) * 1e6 / (jet_counts[1] - jet_counts[0]):.0f}",
        ]
        for command, (small, large) in peaks.items()
    ]
    print(
        Table(
            ["peak MB", *(f"{jet_count:,} jets" for jet_count in jet_counts), "bytes for each further jet"],
            rows,
        )
    )


if __name__ == "__main__":
    main()
