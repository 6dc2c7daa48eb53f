"""Small runs of the thesis's backbones and heads, for docs/results/integration.md. Finished runs are reused.

python -m benchmarks.thesis scales|untrained|parts|photos --digits mnist_5k.csv.gz --out DIRECTORY
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import jettag
from jettag.evaluation.table import Table
from jettag.experiments.images.readers import PHOTO_SIDES, read_mnist
from jettag.integration import invariance_error
from jettag.training.launch import load_config
from tests.experiments.test_photos import write_photos

DIGIT_OVERRIDES = {
    "data.train_size": 500,
    "data.val_size": 1000,
    "data.test_size": 2000,
    "data.epoch_samples": 6400,
    "train.epochs": 3,
}
SHORT_OVERRIDES = {"data.epoch_samples": 9600, "train.epochs": 1}
STRIDED = {"backbone": "strided", "upsample": 1, "fields": [12, 16, 32], "kernels": [6, 4, 3]}
SCALES = {  # the width of the dense layer equalises the parameter counts
    "plain CNN": {"symmetry": "none", "integration": "mean", "hidden": 256},
    "mean pooling": {"integration": "mean", "hidden": 256},
    "weighted sum": {"integration": "local_sum"},
    "monomials": {},
    "monomials, strided": STRIDED,
}


def train_run(options, config, name, overrides):
    run_directory = options.out / name.replace(",", "").replace(" ", "-")
    return jettag.train(config, overrides, out=run_directory), run_directory


def train_on_digits(options, config, name, overrides):
    return train_run(options, config, name, {"data.digits": options.digits} | DIGIT_OVERRIDES | overrides)


def load_scaled_config(options, model):
    return load_config("scaled-mnist", {"data.digits": options.digits, "model": model} | DIGIT_OVERRIDES)


@torch.no_grad()
def compute_shift_error(network, images):
    """Compute the invariance error (Eq. 5.7) for a shift of one pixel."""
    output = network(images)
    return float(((network(images.roll(1, -1)) - output).square().sum(1) / output.square().sum(1)).mean())


def build_scale_table(options):
    rows = []
    images = load_scaled_config(options, {}).data.load_dataset().splits["test"][0][:100]
    for name, model in SCALES.items():
        runs = [
            train_on_digits(options, "scaled-mnist", f"{name} {seed}", {"model": model, "train.seed": seed})
            for seed in range(options.seeds)
        ]
        errors = [
            ", ".join(f"{100 * metrics['validation']['error']:.1f}" for metrics, _ in runs),
            ", ".join(f"{100 * metrics['error']:.1f}" for metrics, _ in runs),
        ]
        scale = np.mean([metrics["invariance_error"] for metrics, _ in runs])
        shift = np.mean(
            [compute_shift_error(jettag.load_digit_model(run_directory), images) for _, run_directory in runs]
        )
        rows.append([name, f"{runs[0][0]['live_parameters']:,}", *errors, f"{scale:.3f}", f"{shift:.3f}"])
    return Table(
        ["model", "parameters", "validation error, %", "test error, %", "Δ, scale", "Δ, shift"], rows
    )


def build_untrained_table(options):
    rows = []
    data = load_scaled_config(options, {}).data
    images = data.load_dataset().splits["test"][0][:100]
    for name in ("mean pooling", "weighted sum", "monomials"):
        torch.manual_seed(0)
        network = load_scaled_config(options, SCALES[name]).build_network().eval()
        rows.append(
            [name, f"{invariance_error(network.compute_invariants, images, data.test_transforms):.2g}"]
        )
    return Table(["layer", "Δ"], rows)


def build_summary_table(results):
    rows = [
        [
            name,
            f"{metrics.get('live_parameters', metrics['training']['parameters']):,}",
            f"{100 * metrics['error']:.1f}",
            f"{metrics['invariance_error']:.2g}",
        ]
        for name, metrics in results.items()
    ]
    return Table(["model", "parameters", "test error, %", "Δ"], rows)


def build_component_table(options):
    results = {}
    run_directories = {}

    def train_variant(name, overrides, config="rotated-mnist"):
        results[name], run_directories[name] = train_on_digits(
            options, config, name, SHORT_OVERRIDES | overrides
        )

    narrow = {"fields": [4, 8, 8, 16], "kernels": [4, 5, 4, 5]}
    for layer in ("mean", "monomials"):
        train_variant(
            f"harmonic, {layer}", {"model": narrow | {"integration": layer}}, "rotated-mnist-harmonic"
        )
    train_variant("attention, 4 heads", {"model": {"integration": "attention", "heads": 4}})
    streams = {
        "steerable": {"integration": "global_sum"},
        "plain": {"symmetry": "none", "integration": "mean"},
    }
    for name, model in streams.items():
        train_variant(f"{name} stream", {"model": model})
    for head in ("map", "map_all", "concatenate"):
        trained = [str(run_directories[f"{name} stream"]) for name in streams]
        train_variant(f"both, {head}", {"streams": trained, "head": head, "data.epoch_samples": 4800})
    train_variant("both, end to end", {"streams": list(streams.values())})
    return build_summary_table(results)


def build_photo_table(options):
    """Train narrow versions of the photo configs on randomly coloured digits, in each data set's format."""
    pixels, labels = read_mnist(options.digits)
    rng = np.random.default_rng(0)
    results = {}
    order = rng.permutation(len(labels))[:2500]
    foreground, background = rng.uniform(0, 40, (2, 2500, 1, 1, 3))
    padded = np.pad(pixels[order], ((0, 0), (2, 2), (2, 2)))[..., None] / 255
    images = (background + padded * (170 + foreground)).astype(np.uint8)
    for config, fields in {
        "svhn": [8, 16, 32],
        "svhn-e2": [1, 2, 8],
        "svhn-scale": [4, 8, 32],
        "cifar10-e2": [1, 2, 12],
        "stl10-e2": [1, 2, 24],
    }.items():
        dataset = config.partition("-")[0]
        directory = options.out / "files" / dataset
        factor = PHOTO_SIDES[dataset] // 32
        enlarged = images.repeat(factor, 1).repeat(factor, 2)
        for split, rows in (("train", slice(2000)), ("test", slice(2000, None))):
            write_photos(directory, dataset, split, enlarged[rows], labels[order][rows])
        model = {
            "fields": [2 * fields[0], *fields],
            "kernels": [2, 3, 2, 2] if factor == 1 else [2] * 4,
            "blocks": 1,
        }
        overrides = {
            "data.photos": str(directory),
            "data.val_size": 100,
            "data.epoch_samples": 4800,
            "data.cutout": 0,
        }
        overrides |= {"model": model | {"hidden": 64, "block_dropout": 0.0}}
        overrides |= {
            "train": {
                "epochs": 1,
                "batch_size": 16,
                "optimiser": "adamw",
                "learning_rate": 0.01,
                "decay_at": [0.8],
            }
        }
        results[config], _ = train_run(options, config, config, overrides)
    return build_summary_table(results)


def main():
    tables = {
        "scales": build_scale_table,
        "untrained": build_untrained_table,
        "parts": build_component_table,
        "photos": build_photo_table,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--digits", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=2, help="the number of seeds for the table `scales`")
    options = parser.parse_args()
    for name in options.tables:
        print(tables[name](options).to_markdown(), flush=True)


if __name__ == "__main__":
    main()
