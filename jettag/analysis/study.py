"""The setup that `calibrate`, `vary` and `explain` have in common: a classifier and its input files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jettag.data.jets import Jets
from jettag.data.kinematics import wrap_phi
from jettag.errors import JettagError
from jettag.evaluation.discriminant import BackgroundSpec, Discriminant, SignalSpec
from jettag.inference.domain_check import DomainMonitor
from jettag.inference.job import list_input_paths
from jettag.inference.loading import load
from jettag.inference.tagger import Tagger
from jettag.io.sources import describe_sources
from jettag.reading.cutflow import Cutflow
from jettag.reading.reader import JetFile, count_rows
from jettag.runtime.background import show_progress

LOAD_OPTIONS = ("device", "pairs", "precision", "network")


def load_classifier(model: str | Path | Tagger, options: dict[str, Any]) -> Tagger:
    """Load `model`, which must have classes. The options of `jettag.load` are removed from `options`."""
    load_options = {name: options.pop(name) for name in LOAD_OPTIONS if name in options}
    tagger = model if isinstance(model, Tagger) else load(model, **load_options)
    if not tagger.classes:
        raise JettagError(f"{tagger.name}: has no classes, and so no score. Give a model that tags jets.")
    return tagger


def resolve_discriminant(tagger: Tagger, signal: SignalSpec, background: BackgroundSpec) -> Discriminant:
    """Look up `signal` and `background` in the tagger's classes. Without both, a calibration's are used."""
    if not (signal or background) and tagger.card.calibration:
        return tagger.card.calibration.get_discriminant(tagger.classes)
    return Discriminant.from_names(tagger.classes, signal, background, tagger.name)


@dataclass(frozen=True)
class Study:
    """A classifier, its discriminant, and the opened files that it is studied on."""

    tagger: Tagger
    discriminant: Discriminant
    files: Sequence[JetFile]
    cutflow: Cutflow = field(default_factory=Cutflow)  # of the jets that `iter_jets` has read

    @property
    def source_name(self) -> str:
        return describe_sources([file.source for file in self.files])

    @property
    def input_paths(self) -> list[Path]:
        return list_input_paths(self.tagger, [file.source for file in self.files])

    def make_error(self, message: str) -> JettagError:
        return JettagError(f"{self.source_name}: {message}")

    def iter_jets(self, files: Sequence[JetFile]) -> Iterator[Jets]:
        """Yield chunks of the usable jets that pass the cuts and, if `files` are labelled, have a class."""
        with show_progress("Scoring", count_rows(files)) as advance:
            for file in files:
                monitor = DomainMonitor(self.tagger.card, file)
                for chunk in file.iter_chunks():
                    mask = self.cutflow.record_chunk(file, chunk) & chunk.jets.usable
                    self.cutflow.record_overlap(self.tagger.card.estimate_overlap(chunk.jets, mask))
                    monitor.record_chunk(chunk.jets, mask)
                    yield chunk.jets[mask]
                    advance(chunk.row_count)
                monitor.flush()

    def warn_trained_on(self) -> None:
        """Warn if the tagger was trained on any of the jets that `iter_jets` has read."""
        self.tagger.warn_trained_on(self.cutflow.trained_on, self.source_name)


def compute_relative_coordinates(jets: Jets) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each constituent's pT in GeV, and its Δη and Δφ relative to the jet axis."""
    constituents = Jets(jets.p4, np.arange(len(jets.p4) + 1)).kinematics()  # each as a one-particle jet
    axes = jets.kinematics()
    deta, dphi = (constituents[name] - axes[name].repeat(jets.counts) for name in ("jet_eta", "jet_phi"))
    return constituents["jet_pt"], deta, wrap_phi(dphi)
