"""Compare four methods of mass decorrelation by their signal efficiency after calibration.

python benchmarks/decorrelation.py --qcd TRAIN CALIBRATE MEASURE --signal TRAIN MEASURE --varied TRAIN --out X

Each is a file or a glob. Of the QCD files, the jets with label 0 are used.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

import jettag
from jettag import Jets
from jettag.evaluation import mass_sculpting
from jettag.evaluation.closure import Closure
from jettag.evaluation.table import Table

MISTAG_RATES = (0.01, 0.001)
BASE_OVERRIDES = {
    "train.epochs": 4,
    "train.batch_size": 256,
    "train.learning_rate": 6e-3,
    "data.classes": ["qcd", "signal"],
}
FLAT_MASS_OVERRIDES = {"data.flatten.mass": list(range(0, 261, 20))}


def read_labelled_jets(files: str, label: int) -> Jets:
    jets = jettag.read_jets(files)
    jets = jets if label else jets[jets.labels == 0]
    return Jets(jets.p4, jets.offsets, np.full(len(jets), label))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, count in ("qcd", 3), ("signal", 2), ("varied", 1):
        parser.add_argument(f"--{name}", nargs=count, required=True)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    qcd, calibration_qcd, test_qcd = (read_labelled_jets(files, 0) for files in arguments.qcd)
    signal, test_signal, varied_mass_signal = (
        read_labelled_jets(files, 1) for files in (*arguments.signal, *arguments.varied)
    )
    signal_count = min(len(signal), len(varied_mass_signal))
    methods = {
        "calibration alone": (signal, {}),
        "varied masses": (varied_mass_signal, FLAT_MASS_OVERRIDES),
        "DisCo": (signal, {"decorrelation": 20}),
        "flatten": (signal, FLAT_MASS_OVERRIDES),
    }

    rows = []
    for name, (training_signal, overrides) in methods.items():
        run_directory = arguments.out / name
        model_path = arguments.out / f"{name}.safetensors"
        train = Jets.concatenate([qcd[: 2 * signal_count], training_signal[:signal_count]])
        jettag.train(
            "top-reln-plus-tiny", BASE_OVERRIDES | overrides | {"data.train": train}, out=run_directory
        )
        jettag.calibrate(
            run_directory, calibration_qcd, working_points=MISTAG_RATES, out=model_path, overwrite=True
        )
        scores = jettag.load(model_path).scores(Jets.concatenate([test_qcd, test_signal]))
        efficiencies = scores.metrics().mistag
        background = scores.select(scores.labels == 0)
        columns = {key: background.columns[key] for key in ("mass", "pt")}
        closure = Closure.from_mistag(np.asarray(background.mistag), columns)
        sculptings = (
            mass_sculpting(replace(scores, mistag=None), rate=0.01),
            mass_sculpting(scores, rate=0.01),
        )
        row = [name]
        for rate in MISTAG_RATES:
            row += [str(efficiencies[str(rate)][class_name]) for class_name in ("signal", "qcd")]
        row.append(f"{closure.find_max_pull(0.01):.1f}")
        row += [f"{sculpting.distance:.2f} ({sculpting.baseline_distance:.2f})" for sculpting in sculptings]
        rows.append(row)
        print(row, flush=True)
    header = [f"{class_name} at {rate:.1%}" for rate in MISTAG_RATES for class_name in ("signal", "QCD")]
    print(Table(["method", *header, "largest pull at 1%", "JS of a plain 1% cut", "of mistag < 0.01"], rows))


if __name__ == "__main__":
    main()
