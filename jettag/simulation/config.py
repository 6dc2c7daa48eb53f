"""The options of a simulated sample, and the generator runs that make it up."""

import math
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from jettag.config.schema import StrictConfig
from jettag.data.classes import JETCLASS_CLASSES
from jettag.errors import format_option
from jettag.simulation.processes import FLAVOUR_PROCESSES, PROCESSES, Z_JETS, Process

# Starting the generators costs as much as 300 jets, or 2,000 with `fast`.
JETS_PER_RUN, FAST_JETS_PER_RUN = 2500, 25_000
MAX_SLICE_RATIO = 2.0  # the pT ratio over which one power of pT flattens the spectrum
MAX_SEED = 900_000_000  # Pythia's limit
SHOWERS = {"simple": (), "vincia": ("PartonShowers:model = 2", "Vincia:interleaveResDec = off")}
CLASS_GROUPS = {"jetclass": JETCLASS_CLASSES, "flavour": tuple(FLAVOUR_PROCESSES)}
FLAVOUR_DEFAULTS = {"pt_range": (20.0, 250.0), "spectrum": "flat", "radius": 0.4, "detector": "atlas"}


class SimulationConfig(StrictConfig):
    """The options of `simulate`. A sample's recipe.json stores them."""

    jets: int = Field(default=1000, gt=0, le=10**9)  # The total jet count, divided evenly among the classes.
    classes: tuple[str, ...] = ("qcd", "top")  # Keys of PROCESSES, or of CLASS_GROUPS.
    pt_range: tuple[float, float] = (550.0, 650.0)  # The lowest and highest jet pT, in GeV.
    spectrum: Literal["falling", "flat"] = "falling"  # The shape of the pT spectrum.
    radius: float = Field(default=0.8, ge=0.1, le=1.5)  # The anti-kT radius.
    energy: float = Field(default=14_000.0, ge=2000, le=100_000)  # The collision energy, in GeV.
    detector: str | None = None  # `cms`, `atlas`, `top-tagging` or the path of a Delphes card.
    underlying_event: bool | None = None  # Whether to add it. By default, only with a detector.
    pileup: float = Field(default=0.0, ge=0, le=200)  # The mean number of additional collisions.
    shower: Literal["simple", "vincia"] = "simple"  # Pythia's parton shower.
    leading_only: bool = False  # Keep only the hardest jet of each event, and not the two hardest.
    background: Literal["dijets", "z-jets"] = "dijets"  # The process of QCD jets. JetClass has Z(νν) + jets.
    fast: bool = False  # Overlay initial-state radiation and the underlying event from a library.
    seed: int = Field(default=0, ge=0)  # The random seed.

    @model_validator(mode="before")
    @classmethod
    def _apply_flavour_defaults(cls, options: Any) -> dict[str, Any]:
        """Treat None as the default, which is in `FLAVOUR_DEFAULTS` for flavour jets."""
        options = {key: value for key, value in dict(options).items() if value is not None}
        classes = options.get("classes", ())
        names = classes.split(",") if isinstance(classes, str) else classes
        is_flavour = any(name.strip().casefold() in (*FLAVOUR_PROCESSES, "flavour") for name in names)
        return FLAVOUR_DEFAULTS | options if is_flavour else options

    @field_validator("classes", mode="before")
    @classmethod
    def _resolve_classes(cls, value: Any) -> tuple[str, ...]:
        aliases = {name.casefold(): (name,) for name in PROCESSES} | CLASS_GROUPS
        items = value.split(",") if isinstance(value, str) else value
        requested = [name.strip().casefold() for name in items]
        if not requested or set(requested) - set(aliases):
            raise ValueError(f"cannot simulate {', '.join(requested)}. Choose among {', '.join(aliases)}")
        names = [name for alias in requested for name in aliases[alias]]
        if 0 < sum(name in FLAVOUR_PROCESSES for name in names) < len(names):
            raise ValueError(f"cannot mix {', '.join(FLAVOUR_PROCESSES)} with other classes")
        if set(names) & set(JETCLASS_CLASSES):  # use JetClass's spelling for all classes
            names = ["QCD" if name == "qcd" else name for name in names]
        by_label = {PROCESSES[name].label: name for name in names}
        return tuple(by_label[label] for label in sorted(by_label))

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        low, high = self.pt_range
        if not 20 <= low < high <= self.energy / 2.8:
            raise ValueError(f"needs a rising pT range within 20 to {self.energy / 2.8:.0f} GeV")
        if self.pileup and not self.detector:
            raise ValueError(f"pile-up needs a detector, such as {format_option('detector', 'cms')}")
        if self.is_flavour and self.detector == "top-tagging":
            raise ValueError("the detector top-tagging has no impact parameters. Use atlas or cms")
        return self

    @property
    def is_flavour(self) -> bool:
        """Whether the jets are labelled by their hadrons, and consist of tracks."""
        return self.classes[0] in FLAVOUR_PROCESSES

    @property
    def pt_slices(self) -> list[tuple[float, float]]:
        low, high = self.pt_range
        slice_count = math.ceil(math.log(high / low, MAX_SLICE_RATIO)) if self.spectrum == "flat" else 1
        return list(pairwise(np.geomspace(low, high, slice_count + 1).tolist()))

    @property
    def has_underlying_event(self) -> bool:
        return bool(self.detector) if self.underlying_event is None else self.underlying_event

    @property
    def part_size(self) -> int:
        return (FAST_JETS_PER_RUN if self.fast else JETS_PER_RUN) * len(self.classes)

    @property
    def part_count(self) -> int:
        return math.ceil(self.jets / self.part_size)

    def build_beam_settings(self, seed: int) -> list[str]:
        """Return the Pythia settings that do not depend on the process."""
        return [
            f"Beams:eCM = {self.energy}",
            *("Print:quiet = on", "Check:event = off"),
            *("Random:setSeed = on", f"Random:seed = {seed}"),
        ]

    def plan_runs(self, part_index: int) -> list[GeneratorRun]:
        """List the runs of a part. Each has its own seed, so that any worker gives the same jets for it."""
        part_size = min(self.part_size, self.jets - part_index * self.part_size)
        runs = []
        for class_index, name in enumerate(self.classes):
            class_size = len(range(class_index, part_size, len(self.classes)))
            strata = list(product(self.pt_slices, PROCESSES[name].variants))
            widths = np.cumsum([0, *(high - low for (low, high), _ in strata)])
            jet_counts = np.diff(np.round(class_size * widths / widths[-1]))
            for index, (jet_count, stratum) in enumerate(zip(jet_counts, strata, strict=True)):
                if jet_count:
                    seed_key = self.seed, part_index, PROCESSES[name].label, index
                    runs.append(GeneratorRun(self, name, int(jet_count), *stratum, seed_key))
        return runs


@dataclass(frozen=True)
class GeneratorRun:
    """The jets of one class in one slice of pT."""

    config: SimulationConfig
    class_name: str
    jet_count: int
    pt_range: tuple[float, float]
    variant: tuple[str, ...]
    seed_key: tuple[int, ...]

    @property
    def process(self) -> Process:
        process = PROCESSES[self.class_name]
        return Z_JETS if process is PROCESSES["QCD"] and self.config.background == "z-jets" else process

    def build_settings(self, seed: int) -> list[str]:
        """Return all Pythia settings of this run."""
        config = self.config
        low, high = self.pt_range
        # The leading jet is the one that radiation has made harder.
        min_scale = self.process.scale_range[0] * low * (0.97 if config.leading_only else 1)
        settings = [
            *config.build_beam_settings(seed),
            *self.process.settings,
            *self.variant,
            f"PartonLevel:MPI = {config.has_underlying_event and not config.fast}",
            f"PartonLevel:ISR = {not config.fast}",
            *SHOWERS[config.shower],
            f"PhaseSpace:pTHatMin = {min_scale}",
            f"PhaseSpace:pTHatMax = {self.process.scale_range[1] * high}",
        ]
        if config.spectrum == "flat":
            x = 2 * math.sqrt(low * high) / config.energy  # parton densities fall as a power of 1 - x
            power = min(self.process.spectral_index + 11 * x / (1 - x), 10)
            settings += ["PhaseSpace:bias2Selection = on", f"PhaseSpace:bias2SelectionPow = {power}"]
        return settings
