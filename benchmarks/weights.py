"""The performance of the shipped weights on held-out samples.

usage: python -m benchmarks.weights DIRECTORY [TABLE ...] [--also MODEL] [--top NAME=FILES]
DIRECTORY is the output directory of weights/remake.sh, with the samples test/* of weights/simulate.sh.
"""

import argparse
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import jettag
from jettag.data.augmentation import AugmentationConfig
from jettag.data.classes import find_class

TOP_TAGGERS = (
    "top-reln-plus",
    "top-reln-plus-tiny",
    "top-reln",
    "general",
    "top-reln-plus-v1",
)
PT_EDGES = (300, 500, 750, 1000, 1250, 1500, 1750, 2000)

load_cached = cache(partial(jettag.load, allow_out_of_domain=True))


def print_row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


def compute_top_logits(model: str, jets: object) -> np.ndarray:
    logits = load_cached(model).logits(jets)
    classes = load_cached(model).card.classes
    return (
        logits
        if logits.ndim == 1
        else logits[:, find_class("top", classes)] - logits[:, find_class("qcd", classes)]
    )


def report_ten_classes(arguments: argparse.Namespace) -> None:
    print_row("model", "jets", "accuracy")
    for model in (
        "general",
        "general-tracks",
        *map(str, sorted(arguments.directory.glob("Par*.safetensors"))),
    ):
        metrics = jettag.evaluate(model, arguments.directory / "test/jetclass")
        print_row(Path(model).stem, metrics.jets, metrics.accuracy)


def report_other_samples(arguments: argparse.Namespace) -> None:
    """Print the AUC of top against QCD."""
    samples = {name: arguments.directory / f"test/{name}" for name in ("wide", "atlas", "pileup", "hard")}
    print_row("model", *(f"CMS from {low} GeV" for low in PT_EDGES[:-1]), *list(samples)[1:])
    for model in (*TOP_TAGGERS, "general-tracks"):
        aucs = []
        for name, files in samples.items():
            if model == "general-tracks" and name == "hard":  # that detector measures no impact parameters
                continue
            jets = jettag.read_jets(files)
            logits = compute_top_logits(model, files)
            bins = np.digitize(jets.kinematics()["jet_pt"], PT_EDGES[1:-1]) * (name == "wide")
            aucs += [
                roc_auc_score(jets.labels[bins == index], logits[bins == index]) for index in np.unique(bins)
            ]
        print_row(model, *aucs)


def report_soft_particles(arguments: argparse.Namespace) -> None:
    """Print the top efficiency at the cut that keeps half of the unchanged jets."""
    augmentations = {"20 of 1 MeV": AugmentationConfig(soft=20, soft_pt=1e-3)}
    augmentations |= {f"{count} of 0.7 GeV": AugmentationConfig(soft=count) for count in (20, 60)}
    jets = jettag.read_jets(arguments.directory / "test/jetclass", classes=["QCD", "Tbqq"])
    tops = jets[jets.labels == 1]
    print_row("model", *augmentations)
    for model in TOP_TAGGERS:
        threshold = np.median(compute_top_logits(model, tops))
        augmented = (
            augmentation.apply(tops, np.random.default_rng(0), full=True)
            for augmentation in augmentations.values()
        )
        print_row(model, *(np.mean(compute_top_logits(model, variant) > threshold) for variant in augmented))


def report_top_benchmark(arguments: argparse.Namespace) -> None:
    print_row("jets", "model", "loss", "accuracy", "AUC", "rejection at 30%", "at 50%")
    for name, files in (argument.split("=", 1) for argument in arguments.top):
        for model in (*TOP_TAGGERS, *arguments.also):
            metrics = jettag.evaluate(model, files, allow_out_of_domain=True).to_dict()
            print_row(
                name,
                Path(model).stem,
                metrics["loss"],
                metrics["accuracy"],
                f"{metrics['auc']:.5f}",
                *(f"{point['value'] or float('inf'):.0f}" for point in metrics["rejection"].values()),
            )


def report_transfer(arguments: argparse.Namespace) -> None:
    """Compare fine-tuning with training from scratch, on classes that `general` was not trained on."""
    print_row("sample", "config", "training jets", "loss", "AUC")
    for sample, classes in (("gluons", ["gluon", "quark"]), ("resonances", ["qcd", "resonance"])):
        jets = jettag.read_jets(arguments.directory / "test" / sample, classes=classes)
        data = {"data.val": jets[20_000:21_000], "data.test": jets[21_000:], "data.classes": classes}
        for config, count in (("fine-tune", 2000), ("top-reln-plus", 2000), ("top-reln-plus", 20_000)):
            with tempfile.TemporaryDirectory() as run_directory:
                metrics = jettag.train(config, data | {"data.train": jets[:count]}, out=run_directory)
            print_row(sample, config, count, metrics["loss"], metrics["auc"])


def main() -> None:
    tables = {
        "ten_classes": report_ten_classes,
        "elsewhere": report_other_samples,
        "soft_particles": report_soft_particles,
        "benchmark": report_top_benchmark,
        "transfer": report_transfer,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("tables", nargs="*", default=list(tables), help=", ".join(tables))
    parser.add_argument("--top", action="append", default=[], help="top and QCD jets like the benchmark's")
    parser.add_argument("--also", action="append", default=[], help="another model to try on them")
    arguments = parser.parse_args()
    for name in arguments.tables:
        print(f"\n{name}")
        tables[name](arguments)


if __name__ == "__main__":
    main()
