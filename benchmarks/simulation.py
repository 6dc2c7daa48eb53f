"""Compare `simulate --fast` with the full simulation, in speed and in fidelity. It needs Delphes.

    python benchmarks/simulation.py speed DIRECTORY [--classes Hbb]
    python benchmarks/simulation.py fidelity MODEL SAMPLE [SAMPLE ...]

`speed` gives jets per second of wall time with one worker, including its start. `fidelity` gives the recall
of each class for a network that was trained on the official JetClass sample, such as an imported ParticleNet.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import jettag

JETCLASS_OPTIONS = {"detector": "cms", "energy": 13_000, "pt_range": (500, 1000)}


def compare_speed(directory: Path, classes: str) -> None:
    rates = {}
    for name, jets_per_class in (("full", 2500), ("fast", 25_000)):
        jet_count = jets_per_class * (10 if classes == "jetclass" else len(classes.split(",")))
        options = JETCLASS_OPTIONS | {"jets": jet_count, "classes": classes, "fast": name == "fast"}
        start_time = time.perf_counter()
        jettag.simulate(directory / f"{name}.parquet", workers=1, overwrite=True, **options)
        rates[name] = jet_count / (time.perf_counter() - start_time)
        print(f"{name}: {rates[name]:.0f} jets/s")
    print(f"ratio: {rates['fast'] / rates['full']:.1f}")


def compare_fidelity(model: str, samples: list[str]) -> None:
    tagger = jettag.load(model)
    print("| sample | all |", " | ".join(tagger.card.classes), "|")
    for sample in samples:
        scores = tagger.scores(sample)
        is_correct = scores.logits.argmax(1) == scores.labels
        recalls = np.bincount(scores.labels, is_correct) / np.bincount(scores.labels)
        print(f"| {sample} | {recalls.mean():.3f} |", " | ".join(f"{recall:.2f}" for recall in recalls), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    speed = commands.add_parser("speed")
    speed.add_argument("directory", type=Path)
    speed.add_argument("--classes", default="Hbb")
    speed.set_defaults(function=compare_speed)
    fidelity = commands.add_parser("fidelity")
    fidelity.add_argument("model")
    fidelity.add_argument("samples", nargs="+")
    fidelity.set_defaults(function=compare_fidelity)
    arguments = vars(parser.parse_args())
    arguments.pop("function")(**arguments)


if __name__ == "__main__":
    main()
