"""Benchmark top-reln-plus against Particle Transformer, ParticleNet and L-GATr-slim, on one core.

    python benchmarks/race.py --train FILES --val FILES --test FILES --out DIRECTORY [key=value ...]

It needs the extra `peers`. Each model uses its fastest backend. A local search then finds a batch size and
learning rate with a lower validation loss than their four neighbours. Each data point is a separate run,
with the schedule fitted to its CPU time, and is evaluated on the test jets. Finished runs are reused.
"""

import argparse
import csv
import json
import logging
import statistics
import time
from pathlib import Path
from unittest import mock

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from peers import Network

import jettag
from jettag.evaluation.table import Table

JETTAG_MODELS = {
    "top-reln-plus": ("top-reln-plus", "fused"),
    "top-reln-plus-tiny": ("top-reln-plus-tiny", "fused"),
    "top-reln-plus, plain torch": ("top-reln-plus", "dense"),
}
PEERS = {
    f"{name}{', small' * small}": (peer, small)
    for name, peer in {"ParT": "part", "ParticleNet": "particlenet", "L-GATr-slim": "slim"}.items()
    for small in (False, True)
}
INITIAL_HYPERPARAMETERS = 32, 3e-3  # batch size and learning rate
PROBE_JET_COUNT = 512  # for timing a backend


class CpuClock:
    """Measures the CPU time of this process, excluding time in torch.compile."""

    def __init__(self):
        self.compile_seconds = 0.0
        torch._dynamo.on_compile_start(
            lambda _: setattr(self, "compile_seconds", self.compile_seconds - time.process_time())
        )
        torch._dynamo.on_compile_end(
            lambda _: setattr(self, "compile_seconds", self.compile_seconds + time.process_time())
        )

    def monotonic(self):
        return time.process_time() - self.compile_seconds


def list_backends(name, options):
    """Return the config overrides of each backend of the model `name`."""
    if name in JETTAG_MODELS:
        pairs = JETTAG_MODELS[name][1]
        precisions = ["mixed"] if pairs == "fused" else ["float32", "bfloat16"]
        return {
            f"{pairs} {precision}": {"compute.pairs": pairs, "compute.precision": precision}
            for precision in precisions
        }
    peer, small = PEERS[name]
    variants = [("packed", False)]
    if options.compile is None or name in options.compile:
        variants += [("packed", True)] + [("weaver", True)] * (peer != "slim" and not options.packed_only)
    return {
        f"{backend}{' compiled' * compiled} {'bfloat16' if bfloat16 else 'float32'}": {
            "model": {
                "peer": peer,
                "small": small,
                "form": backend,
                "compiled": compiled,
                "bfloat16": bfloat16,
            }
        }
        for backend, compiled in variants
        for bfloat16 in (False, True)
    }


class Candidate:
    """A model in the comparison, with its selected backend and hyperparameters, and its results."""

    def __init__(self, name, options, jets, clock):
        self.name = name
        self.options = options
        self.jets = jets
        self.clock = clock
        self.network = Network if name in PEERS else None
        self.hyperparameters = INITIAL_HYPERPARAMETERS
        self.test_results = {}
        self.tuned_limits = []
        probe = {
            "data.train": jets["train"][:PROBE_JET_COUNT],
            "data.val": jets["val"][:100],
            "train.epochs": 1,
        }
        self.backends = list_backends(name, options)
        times = {
            backend: read_training_seconds(self.train("probe", probe, backend=backend))
            for backend in self.backends
        }
        self.backend = min(times, key=times.get)

    def train(self, label, overrides, hyperparameters=None, seed=0, backend=None):
        """Train unless the run is already finished, and return its directory."""
        batch_size, learning_rate = hyperparameters or self.hyperparameters
        backend = backend or self.backend
        run_directory = (
            self.options.out / self.name / f"{backend} {label} {batch_size} {learning_rate:g} {seed}"
        )
        if not (run_directory / "metrics.json").exists():
            config_overrides = dict(override.split("=", 1) for override in self.options.overrides)
            config_overrides |= {
                "data.train": self.options.train,
                "data.val": self.options.val,
                "compute.device": "cpu",
            }
            config_overrides |= {
                "train.batch_size": batch_size,
                "train.learning_rate": learning_rate,
                "train.seed": seed,
            }
            config = JETTAG_MODELS[self.name][0] if self.name in JETTAG_MODELS else "top-reln-plus"
            with mock.patch("jettag.training.trainer.time", self.clock):
                jettag.train(
                    config,
                    config_overrides | self.backends[backend] | overrides,
                    out=run_directory,
                    network=self.network,
                )
        return run_directory

    def train_for(self, time_limit, hyperparameters=None, seed=0):
        return self.train(f"{time_limit:g}s", {"train.max_seconds": time_limit}, hyperparameters, seed)

    def compute_validation_loss(self, time_limit, hyperparameters=None):
        return read_metrics(self.train_for(time_limit, hyperparameters))["loss"]

    def tune(self, time_limit):
        while True:
            batch_size, learning_rate = self.hyperparameters
            rates = [(batch_size, float(f"{learning_rate * factor:.0e}")) for factor in (10**-0.5, 10**0.5)]
            candidates = [
                self.hyperparameters,
                *rates,
                (max(batch_size // 2, 4), learning_rate),
                (batch_size * 2, learning_rate),
            ]
            best = min(
                candidates,
                key=lambda hyperparameters: self.compute_validation_loss(time_limit, hyperparameters),
            )
            if best == self.hyperparameters:
                self.tuned_limits.append(time_limit)
                return
            self.hyperparameters = best

    def test_at_time_limit(self, time_limit, seed_count):
        self.test_results[time_limit] = [
            self.evaluate_run(self.train_for(time_limit, seed=seed)) for seed in range(seed_count)
        ]

    def test_at_equal_epochs(self):
        overrides = {
            "data.train": self.jets["train"][: self.options.epoch_jets],
            "train.epochs": self.options.epochs,
        }
        return self.evaluate_run(self.train("epochs", overrides))

    def evaluate_run(self, run_directory):
        if not (path := run_directory / "test.json").exists():
            pairs = JETTAG_MODELS[self.name][1] if self.name in JETTAG_MODELS else "auto"
            tagger = jettag.load(run_directory, device="cpu", pairs=pairs, network=self.network)
            start_time = self.clock.monotonic()
            scores = tagger.scores(self.jets["test"])
            throughput = len(self.jets["test"]) / (self.clock.monotonic() - start_time)
            test_metrics = scores.metrics().to_dict()
            run = read_metrics(run_directory)["training"]
            result = {
                "loss": test_metrics["loss"],
                "accuracy": test_metrics["accuracy"],
                "rate": throughput,
                "recipe": self.hyperparameters,
            }
            result |= {"seconds": read_training_seconds(run_directory), "parameters": run["parameters"]}
            path.write_text(json.dumps(result))
        return json.loads(path.read_text())


def read_metrics(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())


def read_training_seconds(run_directory):
    """Return the training time before the last validation."""
    with (run_directory / "history.csv").open() as history:
        return float(list(csv.DictReader(history))[-1]["seconds"])


def plot_results(candidates, at_equal_epochs, path):
    figure = Figure(figsize=(11, 4), layout="constrained")
    by_time, by_rate = figure.subplots(1, 2)
    for candidate, epochs in zip(candidates, at_equal_epochs, strict=True):
        style = {"marker": "o" if candidate.name in JETTAG_MODELS else "s", "markersize": 5}
        losses = [
            statistics.mean(test["loss"] for test in results) for results in candidate.test_results.values()
        ]
        by_time.plot(list(candidate.test_results), losses, label=candidate.name, **style)
        by_rate.plot(epochs["rate"], epochs["accuracy"], **style)
    times = sorted({time_limit for candidate in candidates for time_limit in candidate.test_results})
    by_time.set(xscale="log", xlabel="CPU time of training [s]", ylabel="Test loss")
    by_time.set_xticks(times, [f"{time_limit:g}" for time_limit in times])
    by_time.xaxis.set_minor_formatter(NullFormatter())
    by_rate.set(xscale="log", xlabel="Jets scored per second", ylabel="Test accuracy at equal epochs")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)


def build_table(candidates, at_equal_epochs, times):
    def format_cell(results):
        losses = ", ".join(f"{test['loss']:.4f}" for test in results)
        return losses and "{} ({}, {:g})".format(losses, *results[0]["recipe"])

    header = ["model", "parameters", "backend", *(f"{time_limit:g} s" for time_limit in times), "tuned at"]
    rows = [
        [
            candidate.name,
            f"{epochs['parameters']:,}",
            candidate.backend,
            *(format_cell(candidate.test_results.get(time_limit, [])) for time_limit in times),
            ", ".join(f"{time_limit:g} s" for time_limit in candidate.tuned_limits),
            f"{format_cell([epochs])} in {epochs['seconds']:.1f} s",
            f"{epochs['accuracy']:.4f}",
            f"{epochs['rate']:,.0f}",
        ]
        for candidate, epochs in zip(candidates, at_equal_epochs, strict=True)
    ]
    return Table([*header, "equal epochs", "accuracy", "jets scored/s"], rows)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="config keys for every run")
    for split in ("train", "val", "test"):
        parser.add_argument(f"--{split}", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--seconds", type=float, nargs="+", default=[30, 300, 3000], help="CPU time limits, ascending"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3, help="epochs in the comparison at equal epochs")
    parser.add_argument(
        "--epoch-jets", type=int, default=100_000, help="training jets per epoch in that comparison"
    )
    shortcuts = parser.add_argument_group("options that shorten the benchmark")
    shortcuts.add_argument(
        "--finalists", type=int, help="tune and continue only this many peers, and the best jettag model"
    )
    shortcuts.add_argument("--tune-once", action="store_true", help="tune only at the shortest time limit")
    shortcuts.add_argument(
        "--compile", nargs="*", choices=PEERS, help="try torch.compile on these peers only"
    )
    shortcuts.add_argument("--packed-only", action="store_true", help="skip weaver's original forward pass")
    return parser.parse_args()


def main():
    options = parse_arguments()
    clock = CpuClock()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    jets = {split: jettag.read_jets(getattr(options, split)) for split in ("train", "val", "test")}
    candidates = finalists = [Candidate(name, options, jets, clock) for name in JETTAG_MODELS | PEERS]
    shortest, *longer = options.seconds
    if options.finalists:
        ranked = sorted(candidates, key=lambda candidate: candidate.compute_validation_loss(shortest))
        jettag_models, peers = (
            [candidate for candidate in ranked if candidate.name in group] for group in (JETTAG_MODELS, PEERS)
        )
        finalists = jettag_models[:1] + peers[: options.finalists]
    for candidate in candidates:
        if candidate in finalists:
            candidate.tune(shortest)
        candidate.test_at_time_limit(shortest, options.seeds if candidate in finalists else 1)
    at_equal_epochs = [candidate.test_at_equal_epochs() for candidate in candidates]
    for time_limit in longer:
        for candidate in finalists:
            if not options.tune_once:
                candidate.tune(time_limit)
            candidate.test_at_time_limit(time_limit, 1 if options.finalists else options.seeds)
    plot_results(candidates, at_equal_epochs, options.out / "race.png")
    print("Test loss (batch size, learning rate)")
    print(build_table(candidates, at_equal_epochs, options.seconds))


if __name__ == "__main__":
    main()
