"""Accuracy against the number of training jets, for our network and two baselines of similar size.

python benchmarks/scaling.py --train PARQUET --val FILES --test FILES --out DIRECTORY [--jets N ...]

Every run trains from scratch on the labels of the first N jets of PARQUET, which must be shuffled. All have
the features and the optimiser of `general-tracks`, and the baselines also their standard features.
Finished runs are reused.
"""

import argparse
import json
from pathlib import Path

import pyarrow.parquet as pq
from matplotlib.figure import Figure

import jettag
from jettag.evaluation.table import Table

CONFIG = Path(__file__).parents[1] / "weights/general-tracks.yaml"
RECIPE = {"start_from": None, "distil": None, "augment": None}
RECIPE |= {"train.batch_size": 64, "train.learning_rate": 3e-3, "train.average": 0}
NETWORKS = {
    "top-reln-plus": {"model.name": "plus"},
    "Particle Transformer": {
        "model.name": "part",
        "model.standard_features": True,
        "model.embedding": [64, 64],
        "model.pair_embedding": [16, 16],
        "model.heads": 4,
        "model.blocks": 3,
        "model.class_blocks": 1,
        "model.expansion": 2,
    },
    "L-GATr-slim": {"model.name": "lgatr-slim", "model.standard_features": True, "model.blocks": 3},
}


def train_network(name: str, jet_count: int, options: argparse.Namespace) -> dict:
    """Return the metrics on the test jets."""
    run_directory = options.out / f"{name.replace(' ', '-')}-{jet_count}"
    if not (run_directory / "metrics.json").exists():
        train_path = options.out / f"train-{jet_count}.parquet"
        pq.write_table(pq.read_table(options.train).slice(0, jet_count), train_path)
        overrides = {"data.train": train_path, "data.val": options.val, "data.test": options.test}
        overrides |= RECIPE | NETWORKS[name] | {"train.epochs": options.epochs}
        jettag.train(CONFIG, overrides, out=run_directory)
    return json.loads((run_directory / "metrics.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for split in ("train", "val", "test"):
        parser.add_argument(f"--{split}", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--jets", type=int, nargs="+", default=[1000, 3000, 10_000, 30_000])
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    figure = Figure(figsize=(5.5, 3.8), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Training jets", ylabel="Ten-class test accuracy")
    rows = []
    for name, marker in zip(NETWORKS, "os^", strict=True):
        results = [train_network(name, jet_count, options) for jet_count in options.jets]
        accuracies = [result["accuracy"] for result in results]
        axes.plot(options.jets, accuracies, marker=marker, label=name)
        training = results[-1]["training"]
        rows.append([name, f"{training['parameters']:,}", *(f"{value:.3f}" for value in accuracies)])
    axes.legend(frameon=False)
    figure.savefig(options.out / "scaling.png", dpi=110)
    print(Table(["network", "parameters", *(f"{count:,}" for count in options.jets)], rows).to_markdown())


if __name__ == "__main__":
    main()
