"""The commands that train models, and that check a machine for training."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import jettag
from jettag.cli import options
from jettag.config import DEFAULT_MODEL
from jettag.runtime.job import get_array_task, is_main_process

OVERRIDES_HELP = "Config overrides, such as train.batch_size=512 or data.train='jets/*.root'."
TABLES_HELP = "platonic and sp4 (the default), sl3 or gl3, and config overrides for every run."

Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help=OVERRIDES_HELP)]
Callback = Annotated[
    Path | None, Option(metavar="FILE.py", help="The file that defines the class `Callback`, for a tracker.")
]


def train(
    config: Annotated[str, Argument(help="A YAML file, or a shipped name such as top-reln or demo.")],
    out: Annotated[Path, Option(help="The run directory.")],
    overrides: Overrides = None,
    network: options.Network = None,
    callback: Callback = None,
    columns: options.Columns = None,
    units: options.Units = None,
    allow_out_of_domain: options.AllowOutOfDomain = False,
    grid: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="Train with each value, in a subdirectory of OUT. Repeatable."),
    ] = None,
    seeds: Annotated[int | None, Option(min=1, max=1000, help="Add the seeds 0 to N-1 to the grid.")] = None,
    in_array: Annotated[
        bool, Option("--in-array", help="Train only this Slurm array task's part of the grid.")
    ] = False,
) -> None:
    """Train a model. Run the same command again to resume."""
    from jettag.training.grid import parse_grid, train_grid

    overrides = [*(overrides or ()), *options.build_column_overrides(columns, units)]
    overrides += ["allow_out_of_domain=true"] * allow_out_of_domain
    arguments: dict[str, Any] = {"out": out, "network": network, "callback": callback}
    if grid or seeds:
        shard = get_array_task() if in_array else (0, 1)
        axes = parse_grid(grid or (), seeds)
        summary = _format_grid(train_grid(config, overrides, grid=axes, share=shard, **arguments))
        summary += f"\n\nThe runs are in {out}. To rank them: jettag compare {shlex.quote(str(out))}"
    else:
        summary = _format_metrics(jettag.train(config, overrides, **arguments))
        summary += f"\n\nThe best model and metrics.json are in {out}."
    if is_main_process():
        print(summary)


def tables(
    out: Annotated[Path, Option(help="The directory of the runs. Finished runs are reused.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[TABLE]... [KEY=VALUE]...", help=TABLES_HELP)
    ] = None,
    seeds: Annotated[int, Option(min=1, help="The number of runs for each row.")] = 3,
) -> None:
    """Reproduce Tables 2 and 3 of the ReLN paper, and print the results beside the published values."""
    from jettag.experiments.algebra.tables import rerun_tables

    names = [argument for argument in arguments or () if "=" not in argument]
    overrides = [argument for argument in arguments or () if "=" in argument]
    results = rerun_tables(names or ["platonic", "sp4"], out, seeds, overrides)
    if is_main_process():
        for title, table in results.items():
            print(f"{title}\n\n{table}\n")
        print(f"Measured values are on test data, as mean ± standard deviation over seeds (here {seeds}).")


def doctor(
    config: Annotated[str, Argument(help="The config of the tagger to test.")] = DEFAULT_MODEL,
    overrides: Overrides = None,
    network: options.Network = None,
) -> None:
    """Describe this machine, and check and time each backend on it. Include the output in a bug report."""
    from jettag.analysis.diagnostics import run_diagnostics

    for line in run_diagnostics(config, overrides or (), network):
        print(line, flush=True)


def _format_grid(metrics_by_run: dict[str, dict[str, Any]]) -> str:
    from jettag.evaluation.table import Table

    rows = []
    for name, metrics in metrics_by_run.items():
        best = metrics.get("training", {}).get("best")
        rows.append([name, f"{best['metric']} {best['value']:.6g}" if best else ""])
    return str(Table(["run", "on validation data"], rows))


def _format_metrics(metrics: dict[str, Any]) -> str:
    from jettag.config.overrides import iter_dotted_items
    from jettag.evaluation import Metrics
    from jettag.evaluation.table import Table

    if "rejection" in metrics:
        split = "test" if metrics["split"] == "test" else "validation"
        return f"On the {split} jets:\n\n{Metrics.from_dict(metrics)}"
    items = iter_dotted_items({key: value for key, value in metrics.items() if key != "training"})
    rows = [[key, f"{value:.6g}" if isinstance(value, float) else str(value)] for key, value in items]
    return str(Table(["metric", "value"], rows))
