"""Add a teacher's probabilities to simulated jets, as the columns p_CLASS that `distil.teacher` reads.

usage: python weights/teach.py SAMPLE OUT --student MODEL [--teacher MODEL]    It resumes if it is stopped.

A teacher costs as much as five epochs, so it scores mainly the jets that the student is uncertain about.
The others are dropped. That choice does not depend on the labels, so it does not bias the probabilities.
Without a teacher, every jet is kept, and the probabilities are a mixture of the student's and the label.
"""

import argparse
from pathlib import Path

import awkward as ak
import numpy as np

import jettag
from jettag.runtime.files import write_atomically

# A jet is kept with a probability that is proportional to its uncertainty: 1 minus its highest probability.
FULL_UNCERTAINTY = 0.25
MIN_KEEP_PROBABILITY = 0.08
LABEL_SHARE = 0.3


def add_probabilities(path: Path, student: jettag.Tagger, teacher: jettag.Tagger | None) -> ak.Array:
    jets = ak.from_parquet(path)
    for name in student.classes:  # a sample may lack some classes
        if f"label_{name}" not in jets.fields:
            jets[f"label_{name}"] = np.zeros(len(jets), bool)
    probabilities = student.score(path)
    if teacher is None:
        labels = np.column_stack([jets[f"label_{name}"].to_numpy() for name in student.classes])
        probabilities = (1 - LABEL_SHARE) * probabilities + LABEL_SHARE * labels
    else:
        keep_probability = ((1 - probabilities.max(1)) / FULL_UNCERTAINTY).clip(MIN_KEEP_PROBABILITY)
        mask = np.random.default_rng(jets.event[0]).random(len(jets)) < keep_probability
        jets = ak.to_packed(jets[mask])
        probabilities = teacher.score(jets)
    for name, values in zip(student.classes, probabilities.T, strict=True):
        jets[f"p_{name}"] = values.astype(np.float32)
    return jets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sample", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--student", type=jettag.load, required=True)
    parser.add_argument("--teacher", type=jettag.load, help="with the student's classes, in their order")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for part_path in sorted(options.sample.glob("*.parquet")):
        if not (path := options.out / part_path.name).exists():
            jets = add_probabilities(part_path, options.student, options.teacher)
            with write_atomically(path) as temporary_path:
                ak.to_parquet(jets, temporary_path, extensionarray=False)


if __name__ == "__main__":
    main()
