"""Variations of the constituents at full strength, for `vary` and for the shape uncertainties of fits."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jettag.analysis.study import compute_relative_coordinates
from jettag.config.schema import validate_config
from jettag.data.augmentation import AugmentationConfig
from jettag.data.impact_parameters import find_impact_parameters
from jettag.data.jets import Jets

MOMENTUM_VARIATIONS = (
    {"scale": 0.03},
    {"scale": -0.03},
    {"resolution": 0.1},
    {"lost_tracks": 0.05},
    {"threshold": 1.0},
    {"soft": 30},
    {"splits": 0.1},
)


def list_default_variations(features: Sequence[str]) -> list[Mapping[str, Any]]:
    """Return the default variations for a model that reads the per-constituent columns `features`."""
    variations: list[Mapping[str, Any]] = list(MOMENTUM_VARIATIONS)
    if parameters := find_impact_parameters(features):
        variations += [{"ip_scale": 0.05}, {"ip_scale": -0.05}]
        if all(parameter.can_smear for parameter in parameters):
            variations.append({"ip_resolution": 0.5})
    return variations


class VariationSet:
    """Applies each of `settings`, which have the keys of a config's `augment`, to chunks of jets.

    Attributes:
        configs: The validated settings, by the variation's name.
    """

    def __init__(self, settings: Sequence[Mapping[str, Any]] = ()) -> None:
        self.configs: dict[str, AugmentationConfig] = {}
        for values in settings:
            name = ", ".join(f"{key}={value}" for key, value in values.items())
            self.configs[name] = validate_config(AugmentationConfig, values, f"The variation {name}")
        self._rng = np.random.default_rng(0)
        self._radius: float | None = None

    def iter_varied(self, jets: Jets) -> Iterator[tuple[str, Jets]]:
        """Yield the name of each variation, and `jets` under it. The first chunk sets the default radius."""
        for name, config in self.configs.items():
            if config.soft and "radius" not in config.model_fields_set and len(jets.p4):
                self._radius = self._radius or _estimate_radius(jets)
                config = config.model_copy(update={"radius": self._radius})
            yield name, config.apply(jets, self._rng, full=True)


def _estimate_radius(jets: Jets) -> float:
    """Return the ΔR that contains 99% of the constituents, rounded to 0.1."""
    _, deta, dphi = compute_relative_coordinates(jets)
    return float(np.clip(np.nanquantile(np.hypot(deta, dphi), 0.99).round(1), 0.1, 3))
