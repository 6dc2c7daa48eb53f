"""Write official Top-Tagging jets in the layout of the simulated samples, as DIRECTORY/top-SPLIT.parquet.

usage: python weights/convert_top.py FILE.npz DIRECTORY

FILE.npz is data/toptagging_mini.npz of heidelberg-hepml/tagging-guide. For the splits train and val, it has
kinematics_SPLIT (jets, slots, 4) as (E, px, py, pz), and labels_SPLIT.
"""

import sys
from pathlib import Path

import awkward as ak
import numpy as np

from jettag.runtime.files import write_atomically


def convert_split(p4: np.ndarray, labels: np.ndarray) -> ak.Array:
    mask = p4[..., 0] > 0
    columns = {
        f"part_{name}": ak.unflatten(values, mask.sum(1))
        for name, values in zip(("energy", "px", "py", "pz"), p4[mask].T.copy(), strict=True)
    }
    return ak.Array(columns | {"label_qcd": labels == 0, "label_top": labels == 1})


def main() -> None:
    arrays = np.load(sys.argv[1])
    for split in ("train", "val"):
        jets = convert_split(arrays[f"kinematics_{split}"], arrays[f"labels_{split}"])
        with write_atomically(Path(sys.argv[2], f"top-{split}.parquet")) as temporary_path:
            ak.to_parquet(jets, temporary_path, extensionarray=False)


if __name__ == "__main__":
    main()
