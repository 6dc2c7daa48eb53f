"""Interleaves measurements in separate processes, so that drift in machine speed affects all equally."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack


def run_interleaved(names, jobs, prepare, measure, repeats):
    """Print the median throughput of each of `names` on each of `jobs`, over `repeats` measurements.

    Each name has a worker process, and all run `prepare(name)` in parallel first. `measure(name, job)`
    returns the throughput in jets/s and the peak memory in MB.
    """
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        for name, future in {name: workers[name].submit(prepare, name) for name in names}.items():
            if error := future.exception():
                print(f"{name} failed: {error!r:.500}", flush=True)
                del workers[name]
        for job in jobs:
            results = {name: [] for name in workers}
            for _ in range(repeats):
                for name, worker in workers.items():
                    results[name].append(worker.submit(measure, name, job).result())
            medians = {name: statistics.median(rate for rate, _ in runs) for name, runs in results.items()}
            for name, runs in results.items():
                rate = medians[name]
                ratio = next(iter(medians.values())) / medians[name]
                spread = f"{min(runs)[0]:,.0f} to {max(runs)[0]:,.0f}"
                line = f"{rate:,.0f} jets/s ({spread}), peak {runs[-1][1]:,.0f} MB; the first is {ratio:.2f}x"
                print(f"{job}: {name}: {line}", flush=True)
