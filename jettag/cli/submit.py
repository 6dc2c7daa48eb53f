"""The command that submits another command to Slurm."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from jettag.cli.options import build_column_overrides
from jettag.errors import JettagError
from jettag.runtime.files import is_directory_output
from jettag.runtime.slurm import SlurmJob, submit_job

DEFAULT_ARRAY_SIZE = 10
CONTEXT_SETTINGS = {"ignore_unknown_options": True}  # they belong to the submitted command

COMMAND_HELP = "The command, with all its arguments and options. The default command is train."
GPUS_HELP = "The GPUs per node, with one task for each. [default: 1 for train, else 0]"
ARRAY_HELP = f"The number of array tasks. [default: {DEFAULT_ARRAY_SIZE}, or one for each run]"


@dataclass
class SlurmOptions:
    """The resources of a Slurm job."""

    partition: Annotated[str | None, Option(help="The Slurm partition.")] = None
    account: Annotated[str | None, Option(help="The Slurm account.")] = None
    gpus: Annotated[int | None, Option(min=0, help=GPUS_HELP)] = None
    nodes: Annotated[int, Option(min=1, help="The nodes of the job, or of each task of an array.")] = 1
    time: Annotated[str, Option(help="The time limit. The job requeues itself until done.")] = "04:00:00"
    sbatch: Annotated[list[str] | None, Option(help="An sbatch option, as in --sbatch=--qos=long.")] = None

    def build_job(self, command_name: str, array_size: int = 0) -> SlurmJob:
        """Return the job for the jettag command `command_name`."""
        gpus = int(command_name == "train") if self.gpus is None else self.gpus
        options = self.sbatch or ()
        return SlurmJob(self.partition, self.account, self.time, self.nodes, gpus, array_size, options)


def submit(
    context: Context,
    words: Annotated[list[str], Argument(metavar="[train|predict|simulate] ARGUMENT...", help=COMMAND_HELP)],
    resources: SlurmOptions,
    array: Annotated[int | None, Option(min=1, help=ARRAY_HELP)] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the command and submit nothing.")] = False,
) -> None:
    """Train, predict or simulate as a Slurm job.

    For example: jettag submit predict top-reln-plus 'ntuples/*.root' --out scores/ --array 50
    """
    name, *arguments = words if words[0] in WORK_COUNTERS else ["train", *words]
    root: Any = context.find_root()
    # Invalid arguments are reported now, and not after the job has waited in the queue.
    parameters = root.command.get_command(root, name).make_context(name, list(arguments), root).params
    work_count = WORK_COUNTERS[name](parameters)
    if array and not work_count:
        raise JettagError(
            "--array needs work to distribute: --grid or --seeds, or a directory as --out DIR/."
        )
    if name == "train" and work_count:
        arguments = ["--in-array", *arguments]
    array_size = min(work_count, array or (work_count if name == "train" else DEFAULT_ARRAY_SIZE))
    print(submit_job(resources.build_job(name, array_size), [name, *arguments], dry_run=dry_run))


def _count_runs(parameters: dict[str, Any]) -> int:
    from jettag.training.callbacks import load_callback_class
    from jettag.training.grid import check_runs, expand_grid, parse_grid, read_related_runs

    load_callback_class(parameters["callback"])
    column_overrides = build_column_overrides(parameters["columns"], parameters["units"])
    grid = parse_grid(parameters["grid"] or (), parameters["seeds"])
    runs = expand_grid([*(parameters["overrides"] or ()), *column_overrides], grid)
    network = list(map(Path, parameters["network"] or ())) or None
    out = Path(parameters["out"])
    check_runs(parameters["config"], runs, out, network, loss=None, related_runs=read_related_runs(out, runs))
    return len(runs) if grid else 0


def _count_input_files(parameters: dict[str, Any]) -> int:
    from jettag.io.sources import find_sources
    from jettag.storage.model_file import read_model

    read_model(parameters["model"])
    if parameters["shard"]:
        raise JettagError("--shard would give every task the same files. Leave it out, and set --array.")
    sources = find_sources(list(parameters["files"]))
    return len(sources) if is_directory_output(parameters["out"]) else 0


def _count_simulation_parts(parameters: dict[str, Any]) -> int:
    from jettag.config.schema import validate_config
    from jettag.simulation.config import SimulationConfig

    tree = {name: parameters[name] for name in SimulationConfig.model_fields}
    config = validate_config(SimulationConfig, tree, "The simulation")
    return config.part_count if is_directory_output(parameters["out"]) else 0


# Each validates a command's parameters, and counts its independent units of work: 0 if it is indivisible.
WORK_COUNTERS = {"train": _count_runs, "predict": _count_input_files, "simulate": _count_simulation_parts}
