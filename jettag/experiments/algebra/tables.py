"""Rerun the published tables of the algebra benchmarks, and tabulate the measured and published values."""

import logging
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from jettag.config.overrides import parse_overrides
from jettag.errors import JettagError
from jettag.evaluation.table import Table
from jettag.experiments.task import ExperimentConfig
from jettag.training.launch import load_config, train

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    label: str
    arguments: str  # of `jettag train`: a config name, then overrides
    published: tuple[float | None, ...] = (None, None, None)  # one value for each metric of the benchmark

    def build_arguments(self, overrides: Sequence[str], seed: int) -> tuple[str, dict[str, Any]]:
        """Return the config name and overrides for `train`. `overrides` take precedence over the row's."""
        config, *row_overrides = self.arguments.split()
        items = parse_overrides(row_overrides) + parse_overrides(overrides)
        return config, dict(items) | {"train.seed": seed}

    def get_run_directory(self, seed: int) -> Path:
        """Return a relative path such as `sp4-mlp-512/seed-0`: the config name and the override values."""
        return Path(re.sub(r" \S+?=", "-", self.arguments), f"seed-{seed}")


@dataclass(frozen=True)
class Benchmark:
    title: str
    rows: list[Row]
    metrics: tuple[str, ...] = ("mse", "mse_conjugated", "invariance_error")


BENCHMARKS = {
    "platonic": Benchmark(
        "Platonic solids (the paper's Table 2). B̃ is the Killing form here, so the last two rows share runs.",
        [
            Row("MLP", "platonic-mlp", (0.9576, 0.3654)),
            Row("MLP + aug", "platonic-mlp-aug", (0.8147, 0.8120)),
            Row("MLP wider", "platonic-mlp model.width=386", (0.9682, 0.3655)),
            Row("MLP wider + aug", "platonic-mlp-aug model.width=386", (0.8522, 0.8343)),
            Row("MLP + aug, tuned", "platonic-mlp-aug train.schedule=cosine train.learning_rate=0.003"),
            Row("Lie Neurons", "platonic", (0.9962, 0.9961)),
            Row("ReLN", "platonic", (0.9978, 0.9978)),
        ],
        ("accuracy", "accuracy_rotated"),
    ),
    "sp4": Benchmark(
        "Invariant regression on sp(4) (the paper's Table 3).",
        [
            Row("MLP 256", "sp4-mlp", (0.126, 1.360, 0.722)),
            Row("MLP 256 + aug", "sp4-mlp-aug", (0.192, 0.587, 0.476)),
            Row("MLP 512", "sp4-mlp model.width=512", (0.107, 0.906, 0.585)),
            Row("MLP 512 + aug", "sp4-mlp-aug model.width=512", (0.123, 0.446, 0.374)),
            Row("Lie Neurons", "sp4-killing", (5.83e-4, 5.84e-4, 3.84e-7)),
            Row("ReLN", "sp4", (5.14e-4, 5.14e-4, 4.73e-7)),
            Row("sp4-plus", "sp4-plus"),
        ],
    ),
    "sl3": Benchmark(
        "Regression on sl(3). Published: Lie Neurons (Lin et al., 2024), quoted at second hand.",
        [
            Row("invariant, MLP 256", "sl3-invariant model.kind=mlp", (0.148, 6.493, None)),
            Row("invariant, ReLN", "sl3-invariant", (8.84e-4, 8.84e-4, None)),
            Row("equivariant, MLP 512", "sl3-equivariant-mlp", (0.011, 1.318, None)),
            Row("equivariant, ReLN", "sl3-equivariant", (9.83e-10, None, None)),
        ],
    ),
    "gl3": Benchmark(
        "tr X · tr Y on gl(3). A constant scores 0.0625.",
        [
            Row("Killing form, with I", "gl3-traces model.form=killing"),
            Row("B̃, with I", "gl3-traces"),
            Row("B̃", "gl3-traces model.identity=false"),
            Row("learnable form", "gl3-traces model.identity=false model.form=learnable"),
        ],
    ),
}


def rerun_tables(
    names: Sequence[str], output_directory: str | Path, seed_count: int = 3, overrides: Sequence[str] = ()
) -> dict[str, Table]:
    """Train each row of the benchmarks `names` with `seed_count` seeds, and return the tables by title.

    `overrides` are `key=value` strings for every run. Finished runs in `output_directory` are reused.
    """
    if unknown := [name for name in names if name not in BENCHMARKS]:
        raise JettagError(f"Unknown table `{unknown[0]}`. Choose from {', '.join(BENCHMARKS)}.")
    if "train.seed" in dict(parse_overrides(overrides)):
        raise JettagError("train.seed cannot be overridden: the runs use the seeds 0, 1, 2 and so on.")
    benchmarks = [BENCHMARKS[name] for name in names]
    for benchmark in benchmarks:
        for row in benchmark.rows:  # validate every config before the first run
            cast(ExperimentConfig, load_config(*row.build_arguments(overrides, 0))).build_network()

    def train_row(row: Row, seed: int) -> dict[str, Any]:
        run_directory = output_directory / row.get_run_directory(seed)
        log.info("%s, seed %d: %s", row.label, seed, run_directory)
        return train(*row.build_arguments(overrides, seed), out=run_directory)

    tables = {}
    for benchmark in benchmarks:
        rows = []
        for row in benchmark.rows:
            runs = [train_row(row, seed) for seed in range(seed_count)]
            cells = [row.label, f"{runs[0]['training']['parameters']:,}"]
            for metric, published in zip(benchmark.metrics, row.published, strict=False):
                cells.append(_format_mean(metric, [run[metric] for run in runs]))
                cells.append("–" if published is None else _format_value(metric, published))
            rows.append(cells)
        header = [name for metric in benchmark.metrics for name in (metric, "published")]
        tables[benchmark.title] = Table(["model", "parameters", *header], rows)
    return tables


def _format_mean(metric: str, values: list[float]) -> str:
    deviation = f" ± {_format_value(metric, statistics.stdev(values), digits=1)}" if len(values) > 1 else ""
    return _format_value(metric, statistics.mean(values)) + deviation


def _format_value(metric: str, value: float, digits: int = 3) -> str:
    if metric.startswith("accuracy"):
        return f"{value:.2%}"
    return f"{value:.3f}" if value >= 10.0 ** (digits // 2 - 3) else f"{value:.{digits - 1}e}"
