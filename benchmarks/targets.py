"""Regress the generated mass of simulated resonances, and compare the result with the plain jet mass.

python -m benchmarks.targets 'resonances/*.parquet' runs/mass
"""

import sys
from glob import glob

import jettag
from jettag.evaluation import Regressed
from jettag.evaluation.table import Table

EPOCHS = 8


def main(pattern: str, run_directory: str) -> None:
    paths = sorted(glob(pattern))  # noqa: PTH207
    test_paths = paths[-2:]
    overrides = {
        "data.train": paths[:-2],
        "data.test": test_paths,
        "targets.mass": "truth_mass",
        "train.epochs": EPOCHS,
    }
    jettag.train("top-reln-plus", overrides, out=run_directory)
    jets = jettag.read_jets(test_paths, keep=["truth_mass", "jet_mass"])
    outputs = jettag.load(run_directory).outputs(test_paths)
    estimates = {"jet mass": jets.columns["jet_mass"], "pred_mass": outputs["pred_mass"]}
    rows = []
    for name, estimate in estimates.items():
        metrics = Regressed(jets.columns["truth_mass"], estimate, outputs["pred_mass_sigma"]).metrics(None)
        coverage = f"{metrics.coverage:.1%}" if name == "pred_mass" else ""
        rows.append([name, f"{metrics.bias:.2f}", f"{metrics.resolution:.2f}", coverage])
    print(Table([f"{len(jets):,} test jets", "bias, GeV", "resolution, GeV", "within 1σ"], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
