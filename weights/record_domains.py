"""Replace the domain of newly trained weights. Weights and scores are unchanged.

usage: python weights/record_domains.py SAMPLES MODEL_DIRECTORY

SAMPLES is the directory of weights/simulate.sh, with general/{val,atlas,coarse,pileup} and top/val. They have
the detectors, classes and pT ranges of the training jets, in more even shares. Each model file is rewritten.
"""

import argparse
import json
from pathlib import Path

import safetensors
import safetensors.torch

import jettag
from jettag.data.jets import Jets
from jettag.runtime.files import write_bytes
from jettag.storage.model_file import compute_checksum
from jettag.tagging.domain import record_domain

RADIUS = 0.8
TRACK_SAMPLES = ("general/val", "general/atlas", "general/pileup")
TOP_SAMPLES = ("top/val", "general/coarse", "general/atlas")
SAMPLES_BY_MODEL = {
    "general-tracks": TRACK_SAMPLES,
    "top-reln-plus": TOP_SAMPLES,
    "top-reln-plus-tiny": TOP_SAMPLES,
}


def update_header(path: Path, fields: dict) -> None:
    """Set `fields` in the header as it is stored, so that the file keeps its format version."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    metadata["header"] = json.dumps(json.loads(metadata["header"]) | fields)
    metadata["sha256"] = compute_checksum(tensors, metadata["header"])
    write_bytes(path, safetensors.torch.save(tensors, metadata))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("samples", type=Path)
    parser.add_argument("model_directory", type=Path)
    options = parser.parse_args()
    for name, sample_names in SAMPLES_BY_MODEL.items():
        path = options.model_directory / f"{name}.safetensors"
        tagger = jettag.load(path)
        jets = Jets.concatenate([tagger.read(options.samples / sample) for sample in sample_names])
        card = record_domain(tagger.card, jets[jets.usable & (jets.labels >= 0)], RADIUS)
        update_header(path, card.model_dump(mode="json", include={"domains"}))


if __name__ == "__main__":
    main()
