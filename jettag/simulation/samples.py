"""Simulated samples, written in parts that can be distributed among jobs and survive an interruption."""

import glob
import hashlib
import importlib.util
import json
import logging
import math
import multiprocessing
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np

from jettag.config.schema import validate_config
from jettag.errors import JettagError
from jettag.io.formats.memory import from_awkward
from jettag.io.sources import Source
from jettag.io.table import Block
from jettag.io.writers import open_writer
from jettag.runtime.background import show_progress
from jettag.runtime.files import check_output, is_directory_output, write_json
from jettag.runtime.job import get_cpu_count, get_worker_index
from jettag.simulation import delphes, fast, flavour, pythia
from jettag.simulation.clustering import cluster_and_match
from jettag.simulation.config import MAX_SEED, GeneratorRun, SimulationConfig

log = logging.getLogger(__name__)

RECORD_NAME = "recipe.json"
MAX_BATCH_SIZE, MAX_FAST_BATCH_SIZE = 5000, 12_000  # events in memory
MAX_CRASHES = 8  # in a row; each halves the batch size
MAX_EVENTS_PER_JET = 500


def simulate(out: str | Path, *, workers: int | None = None, overwrite: bool = False, **options: Any) -> None:
    """Write shuffled jets to `out`: a Parquet or ROOT file, or a directory of parts if it ends in `/`.

    `options` are those of `jettag simulate`: `jets`, `classes`, `pt_range` (GeV), `spectrum`, `radius`,
    `energy` (GeV), `detector`, `underlying_event`, `pileup`, `shower`, `leading_only`, `background`, `fast`
    and `seed`. `workers` is the number of processes, by default one for each core.

    The same call resumes. The tasks of a Slurm array divide the parts of a directory among them. A script
    must call this under `if __name__ == "__main__"`, because it starts processes.
    """
    output_path = Path(out)
    config = validate_config(SimulationConfig, options, "The simulation")
    packages = (
        ["fastjet", "pythia8mc"] if config.fast or config.is_flavour or not config.detector else ["fastjet"]
    )
    if not all(map(importlib.util.find_spec, packages)):
        raise JettagError('Simulation needs an extra: pip install "jettag[simulate]"')
    record = config.model_dump(mode="json")
    if config.detector:
        record["card"] = hashlib.sha256(delphes.build_card(config).encode()).hexdigest()
    part_indices = range(config.part_count)
    if is_directory_output(out):
        task_index, task_count = get_worker_index()
        _write_parts(output_path, config, record, part_indices[task_index::task_count], workers)
        return
    if output_path.suffix.lower() not in (".parquet", ".root"):
        raise JettagError(f"{out}: the output must end in .parquet or .root, or in / for a directory.")
    check_output(output_path, overwrite=overwrite)
    directory = _find_parts_directory(output_path, record)
    _write_parts(directory, config, record, part_indices, workers)
    _write_blocks(output_path, (_read_part(_get_part_path(directory, index)) for index in part_indices))
    shutil.rmtree(directory)


def _get_part_path(directory: Path, part_index: int) -> Path:
    return directory / f"part_{part_index:05}.parquet"


def _find_parts_directory(output_path: Path, record: dict[str, Any]) -> Path:
    """Return the hidden directory for the parts of one file: that of an interrupted run, or else a new one.

    Records are compared, because a directory's digest changes when a release adds an option.
    """
    for path in sorted(output_path.parent.glob(f".{glob.escape(output_path.name)}.{'?' * 8}/{RECORD_NAME}")):
        if not _list_changed_options(path, record):
            return path.parent
    digest = hashlib.sha256(repr(record).encode()).hexdigest()[:8]
    return output_path.with_name(f".{output_path.name}.{digest}")


def _list_changed_options(record_path: Path, record: dict[str, Any]) -> list[str]:
    """Compare `record` with a stored one, in which a missing option has its default."""
    stored = SimulationConfig().model_dump(mode="json") | json.loads(record_path.read_text())
    return [key for key in record if stored.get(key) != record[key]]


def _claim_directory(directory: Path, record: dict[str, Any]) -> None:
    """Write the sample's record, unless `directory` holds another sample or other files."""
    if (directory / RECORD_NAME).exists():
        if changed := _list_changed_options(directory / RECORD_NAME, record):
            raise JettagError(
                f"{directory}: holds a sample with another `{changed[0]}`. Choose another directory."
            )
    elif any(directory.glob("[!.]*")):
        raise JettagError(f"{directory}: holds other files. Choose an empty directory.")
    write_json(directory / RECORD_NAME, record)


def _write_parts(
    directory: Path,
    config: SimulationConfig,
    record: dict[str, Any],
    part_indices: range,
    workers: int | None,
) -> None:
    """Simulate those of the parts that `directory` lacks."""
    _claim_directory(directory, record)
    log.info("Simulating with Pythia 8%s and FastJet. Please cite them.", ", Delphes" * bool(config.detector))
    missing = [index for index in part_indices if not _get_part_path(directory, index).exists()]
    runs_by_part = {index: config.plan_runs(index) for index in missing}
    runs = [run for part_runs in runs_by_part.values() for run in part_runs]
    pool = ProcessPoolExecutor(workers or get_cpu_count(), multiprocessing.get_context("spawn"), _mute_stdout)
    try:
        with show_progress("Simulating", sum(run.jet_count for run in runs)) as advance:
            results = pool.map(_simulate_run, runs)
            for part_index, part_runs in runs_by_part.items():
                arrays = []
                for array in islice(results, len(part_runs)):
                    advance(len(array))
                    arrays.append(array)
                jets = ak.concatenate(arrays)
                order = np.random.default_rng([config.seed, part_index]).permutation(len(jets))
                block = {name: from_awkward(jets[name][order]) for name in jets.fields}
                _write_blocks(_get_part_path(directory, part_index), [block])
    finally:
        pool.shutdown(cancel_futures=True)


def _read_part(path: Path) -> Block:
    with Source(path).open_tables() as tables:
        (table,) = tables.values()
        return next(table.iter_blocks(table.names, table.row_count or 1))


def _write_blocks(path: Path, blocks: Iterable[Block]) -> None:
    with open_writer(path, tree_name="tree") as write:
        for block in blocks:
            write(block)


def _mute_stdout() -> None:
    """Hide the banners that the C++ libraries print in every process."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _generate_jets(run: GeneratorRun, seed: int, event_count: int) -> ak.Array:
    if run.config.is_flavour:
        return flavour.generate_jets(run, seed, event_count)
    generator = fast if run.config.fast else delphes if run.config.detector else pythia
    return cluster_and_match(generator.generate_events(run, seed, event_count), run)


def _simulate_run(run: GeneratorRun) -> ak.Array:
    """Generate batches of events until the run has its jets."""
    rng = np.random.default_rng((*run.seed_key, 1) if run.config.fast else run.seed_key)
    batches = []
    event_count = jet_count = crash_count = 0
    event_id_stride = max_batch_size = MAX_FAST_BATCH_SIZE if run.config.fast else MAX_BATCH_SIZE
    while (remaining := run.jet_count - jet_count) > 0:
        if event_count > MAX_EVENTS_PER_JET * (jet_count + 4):
            low, high = run.pt_range
            raise JettagError(
                f"Hardly any {run.class_name} jet of {low:g} to {high:g} GeV passes. "
                "Raise the pT or the radius."
            )
        # The first batch is deliberately too small, and measures the acceptance for the second.
        events_per_jet = (event_count + 1) / (jet_count + 1) if event_count else 0.6
        batch_size = math.ceil(events_per_jet * (remaining + 2.5 * math.sqrt(remaining) + 3))
        batch_size = min(batch_size, max_batch_size)
        seed = int(rng.integers(1, MAX_SEED))
        try:
            jets = _generate_jets(run, seed, batch_size)
        except delphes.DelphesCrashError:
            crash_count += 1
            if crash_count > MAX_CRASHES:
                raise
            max_batch_size = max(batch_size // 2, 50)
            continue
        jets["event"] = seed * event_id_stride + ak.values_astype(jets.event, np.int64)
        batches.append(jets)
        event_count += batch_size
        jet_count += len(jets)
        crash_count = 0
    jets = ak.concatenate(batches)[: run.jet_count]
    jets["label"] = np.full(run.jet_count, run.process.label, np.int32)
    jets["seed"] = np.full(run.jet_count, run.config.seed)
    for name in run.config.classes:
        jets[f"label_{name}"] = np.full(run.jet_count, name == run.class_name)
    return jets
