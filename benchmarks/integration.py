"""The tables of docs/results/integration.md. Finished runs are reused.

python benchmarks/integration.py layers|digits --digits mnist_5k.csv.gz --out DIRECTORY
python benchmarks/integration.py jets --jets TRAIN.parquet VAL.parquet TEST.parquet --out DIRECTORY
python benchmarks/integration.py rotations --model RUN --jets TEST.parquet
python benchmarks/integration.py cost
"""

import argparse
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

import jettag
from jettag.evaluation import classification_metrics
from jettag.evaluation.table import Table
from jettag.integration import Classifier
from jettag.runtime.distributed import DistributedContext
from jettag.tagging.task import TaggingTask
from jettag.training.launch import load_config
from jettag.training.task import Step
from jettag.training.train_step import TrainStep

SEEDS = range(3)
PLAIN = "symmetry=none integration=mean"
LAYERS = {
    "plain CNN": PLAIN,
    "mean pooling": "integration=mean",
    "max pooling": "integration=max",
    "local weighted sum": "integration=local_sum",
    "global weighted sum": "integration=global_sum",
    "MLP": "integration=mlp",
    "self-attention": "integration=attention",
    "monomials": "integration=monomials",
    "monomials, catalogue": "integration=monomials selection.catalogue=true",
    "monomials, connectivity": "integration=monomials selection.method=connectivity",
    "monomials, least squares": "integration=monomials selection.method=least_squares",
    "monomials, random": "integration=monomials selection.method=random",
}
DIGIT_OVERRIDES = ["data.val_size=1000", "data.test_size=2000", "data.epoch_samples=6400", "train.epochs=3"]
JET_EPOCHS = {1_000: 8, 5_000: 4, 25_000: 2}


def get_layer_overrides(layer):
    return [f"model.{key}" for key in LAYERS[layer].split()]


def match_parameter_count(config, layer, data_overrides):
    """Return the overrides for `layer` whose parameter count is closest to that of `config`, and that count.

    The search varies all widths of the plain CNN, and the last convolution's width of the other networks.
    """

    def count_parameters(overrides):
        model = load_config(config, [*data_overrides, *overrides]).model
        network = model.build(2, 2).classifier if config == "top-images" else Classifier(model, 1, 28, 10)
        return network.count_active_parameters()

    target = count_parameters([])
    fields = load_config(config, data_overrides).model.fields
    if layer == "plain CNN":
        field_options = [[round(count * step / 16) for count in fields] for step in range(8, 64)]
    else:
        field_options = [[*fields[:-1], last] for last in range(fields[-1] // 2, 3 * fields[-1])]
    candidates = [[*get_layer_overrides(layer), f"model.fields={widths}"] for widths in field_options]
    best = min(candidates, key=lambda overrides: abs(count_parameters(overrides) - target))
    return best, count_parameters(best)


def format_mean_std(values):
    values = [100 * value for value in values]
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}"


def train_seeds(config, layer, size, data_overrides, output_directory):
    overrides, parameter_count = match_parameter_count(config, layer, data_overrides)
    directory = output_directory / config / f"{layer.replace(',', '').replace(' ', '-')}-{size}"
    runs = [
        jettag.train(
            config, [*data_overrides, *overrides, f"train.seed={seed}"], out=directory / f"seed-{seed}"
        )
        for seed in SEEDS
    ]
    return runs, f"{parameter_count:,}"


def train_on_digits(config, options, layer, size):
    data_overrides = [f"data.digits={options.digits}", f"data.train_size={size}", *DIGIT_OVERRIDES]
    return train_seeds(config, layer, size, data_overrides, options.out)


def train_on_jets(options, layer, size):
    files = {"train": (options.jets[0], size), "val": (options.jets[1], 2_000)}
    data_overrides = [f"data.test={options.jets[2]}", f"train.epochs={JET_EPOCHS[size]}"]
    options.out.mkdir(parents=True, exist_ok=True)
    for split, (path, count) in files.items():
        pq.write_table(pq.read_table(path)[:count], options.out / f"{split}-{count}.parquet")
        data_overrides.append(f"data.{split}={options.out}/{split}-{count}.parquet")
    return train_seeds("top-images", layer, size, data_overrides, options.out)


def build_layer_table(train_layer, layers):
    rows = []
    for layer in layers:
        runs, parameter_count = train_layer(layer, 500)
        errors = [metrics["validation"]["error"] for metrics in runs], [metrics["error"] for metrics in runs]
        delta = statistics.mean(metrics["invariance_error"] for metrics in runs)
        rows.append([layer, parameter_count, *map(format_mean_std, errors), f"{delta:.4f}"])
    return Table(["layer", "parameters", "validation error, %", "test error, %", "Δ"], rows)


def build_size_table(train_layer, layers, sizes):
    rows = []
    for layer in layers:
        results = [train_layer(layer, size) for size in sizes]
        rows.append(
            [
                layer,
                results[0][1],
                *(format_mean_std(1 - metrics["accuracy"] for metrics in runs) for runs, _ in results),
            ]
        )
    return Table(["model", "parameters", *(f"{size:,}" for size in sizes)], rows)


def build_rotation_table(tagger, jets):
    """Tabulate the change of the logits when each jet is rotated about its centre in (η, φ)."""
    _, px, py, pz = jets.p4.astype(float).T
    pt = np.hypot(px, py)
    jet_indices = np.repeat(np.arange(len(jets)), jets.counts)
    coordinates = np.arcsinh(pz / pt) + 1j * np.angle(
        (px + 1j * py) / (jets.totals[:, 1:3] @ [1, 1j])[jet_indices]
    )
    coordinates -= (np.add.reduceat(pt * coordinates, jets.offsets[:-1]) / np.bincount(jet_indices, pt))[
        jet_indices
    ]
    rows = []
    original = tagger.logits(jets)
    for degrees in (0, 15, 45, 90):
        z = coordinates * np.exp(1j * np.radians(degrees))
        p4 = pt * np.array([np.cosh(z.real), np.cos(z.imag), np.sin(z.imag), np.sinh(z.real)])
        logits = tagger.logits(replace(jets, p4=p4.T.copy()))
        shifts = np.abs(logits - original)
        auc = classification_metrics(jets.labels, logits).auc
        rows.append([f"{degrees}°", f"{np.median(shifts):.2g}", f"{shifts.max():.2g}", f"{auc:.4f}"])
    return Table(["angle", "median change of the logit", "largest", "AUC"], rows)


def build_cost_table():
    """Time training steps of top-images, interleaving the layers. Random monomials cost as much as pruned."""
    layers = ["mean pooling", "local weighted sum", "global weighted sum", "monomials, random", "monomials"]
    seconds = {layer: [] for layer in [*layers, "MLP", "self-attention"]}
    configs = {
        layer: load_config("top-images", ["data.train=demo:train", *get_layer_overrides(layer)])
        for layer in seconds
    }
    train_steps = {
        layer: TrainStep(TaggingTask(config, DistributedContext()), config, DistributedContext())
        for layer, config in configs.items()
    }
    for index in range(100):
        for layer, train_step in train_steps.items():
            started = time.perf_counter()
            train_step.run_on_batch(
                train_step.task.build_batch(Step(0, index, train_step.task.sample_count, 32)), 1e-3
            )
            seconds[layer].append(time.perf_counter() - started)
    medians = {layer: statistics.median(values) for layer, values in seconds.items()}
    rows = [
        [name, f"{1e3 * median:.1f}", f"{median / medians[layers[0]] - 1:+.0%}"]
        for name, median in medians.items()
    ]
    return Table([f"layer ({torch.get_num_threads()} threads)", "ms a step", "over pooling"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["layers", "digits", "jets", "rotations", "cost"])
    parser.add_argument("--digits")
    parser.add_argument("--jets", nargs="+")
    parser.add_argument("--model")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    train_rotated = partial(train_on_digits, "rotated-mnist", options)
    baselines = ["plain CNN", "mean pooling"]
    match options.table:
        case "layers":
            table = build_layer_table(train_rotated, LAYERS)
        case "digits":
            table = build_size_table(train_rotated, [*baselines, "global weighted sum"], (500, 1_000, 2_000))
        case "jets":
            table = build_size_table(
                partial(train_on_jets, options), [*baselines, "global weighted sum"], JET_EPOCHS
            )
        case "rotations":
            table = build_rotation_table(jettag.load(options.model), jettag.read_jets(options.jets)[:10_000])
        case "cost":
            table = build_cost_table()
    print(table.to_markdown())


if __name__ == "__main__":
    main()
