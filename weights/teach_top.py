"""Add the columns p_qcd and p_top to jets, from the mean logit of some teachers.

usage: python weights/teach_top.py FILE OUT.parquet TEACHER ...
"""

import sys

import awkward as ak
import numpy as np
from scipy.special import expit

import jettag
from jettag.data.classes import find_class
from jettag.runtime.files import write_atomically


def compute_top_logits(model: str, path: str) -> np.ndarray:
    tagger = jettag.load(model)
    logits = tagger.compute_outputs(tagger.read(path))["logits"]
    return logits[:, find_class("top", tagger.classes)] - logits[:, find_class("qcd", tagger.classes)]


def main() -> None:
    path, output_path, *teachers = sys.argv[1:]
    logits = np.mean([compute_top_logits(teacher, path) for teacher in teachers], 0)
    jets = ak.from_parquet(path)
    jets["p_qcd"], jets["p_top"] = expit(-logits), expit(logits)
    with write_atomically(output_path) as temporary_path:
        ak.to_parquet(jets, temporary_path, extensionarray=False)


if __name__ == "__main__":
    main()
