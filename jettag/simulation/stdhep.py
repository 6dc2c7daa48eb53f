"""Events in the STDHEP format, the binary input of Delphes. All numbers are big-endian (XDR)."""

import struct
from itertools import pairwise
from pathlib import Path

import awkward as ak
import numpy as np

from jettag.expressions.offsets import compute_offsets

FILE_HEADER_BLOCK, EVENT_BLOCK = 1, 101
BLOCK_START = struct.Struct(">3i4s")  # the block's type, its length (not read), and a version of 4 characters


def write_stdhep(path: Path, particles: ak.Array) -> None:
    """Write final-state `particles`, events × particles as `pythia.EventGenerator` gives them."""
    flat = ak.flatten(particles)

    def stack_fields(*names: str) -> np.ndarray:
        return np.stack([ak.to_numpy(flat[name]) for name in names], axis=1).astype(">f8")

    no_relatives = np.zeros((len(flat), 2), ">i4")
    arrays = [
        np.ones(len(flat), ">i4"),  # the status
        ak.to_numpy(flat.pid).astype(">i4"),
        no_relatives,  # mothers
        no_relatives,  # daughters
        stack_fields("px", "py", "pz", "E", "rest_mass"),
        stack_fields("vertex_x", "vertex_y", "vertex_z", "vertex_t"),
    ]
    with path.open("wb") as file:
        # Three empty strings, the expected and actual event counts, and three unused integers follow.
        file.write(BLOCK_START.pack(FILE_HEADER_BLOCK, 0, 4, b"1.00"))
        file.write(struct.pack(">8i", 0, 0, 0, len(particles), len(particles), 0, 0, 0))
        for index, (start, stop) in enumerate(
            pairwise(compute_offsets(ak.to_numpy(ak.num(particles))).tolist())
        ):
            file.write(BLOCK_START.pack(EVENT_BLOCK, 0, 4, b"1.00") + struct.pack(">2i", index, stop - start))
            for array in arrays:
                values = array[start:stop]
                file.write(struct.pack(">i", values.size) + values.tobytes())
