"""The discriminant ln(Σ p_signal / Σ f_k p_k), and the rates that define its working points."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jettag.data.classes import find_class, get_background_index
from jettag.errors import JettagError, format_option

type SignalSpec = str | Sequence[str] | None  # "Hbb,Hcc", or a list of classes
type BackgroundSpec = str | Sequence[str] | Mapping[str, float] | None  # "c=0.2,light=0.8", or a dict
type RateSpec = float | Sequence[float | str]

MAX_WORKING_POINT_COUNT = 20


@dataclass(frozen=True)
class Discriminant:
    """`signal` and `background` are increasing indices into `classes`. Each background has a fraction f_k."""

    classes: tuple[str, ...]
    signal: tuple[int, ...]
    background: tuple[int, ...]
    fractions: tuple[float, ...]

    @classmethod
    def from_names(
        cls,
        classes: Sequence[str],
        signal: SignalSpec = None,
        background: BackgroundSpec = None,
        source: str = "Cannot evaluate",
    ) -> Discriminant:
        """Look up `signal` and `background` in `classes`. `source` names the model or file in messages.

        By default, the background is the class named QCD or the like, all other classes are signal, and
        each fraction is 1.
        """

        def find_indices(names: Sequence[str], role: str) -> list[int]:
            indices = []
            for name in names:
                if (index := find_class(name, classes)) is None:
                    known = ", ".join(classes) or "none"
                    raise JettagError(f"{source}: has no {role} class {name!r}. Its classes are {known}.")
                if index in indices:
                    raise JettagError(f"{source}: the {role} class {name!r} is given twice. Remove one.")
                indices.append(index)
            return indices

        terms = _parse_fractions(background)
        signals = find_indices(_split_names(signal), "signal")
        backgrounds = find_indices([name for name, _ in terms], "background")
        fractions = dict(zip(backgrounds, (fraction for _, fraction in terms), strict=True))
        fractions = fractions or {get_background_index(classes): 1.0}
        signals = signals or [index for index in range(len(classes)) if index not in fractions]
        if not signals:
            raise JettagError(f"{source}: has no signal class left among {', '.join(classes) or 'none'}.")
        if shared := [classes[index] for index in signals if index in fractions]:
            raise JettagError(
                f"{source}: {shared[0]!r} is both signal and background. Its classes are "
                f"{', '.join(classes)}. Name other ones with {format_option('background', 'CLASS')}."
            )
        indices, values = zip(*sorted(fractions.items()), strict=True)
        return cls(tuple(classes), tuple(sorted(signals)), indices, values)

    @property
    def background_fractions(self) -> dict[int, float]:
        return dict(zip(self.background, self.fractions, strict=True))

    @property
    def signal_name(self) -> str:
        if 1 < len(self.signal) == len(self.classes) - 1:
            return "all signals"
        return " + ".join(self.classes[index] for index in self.signal)

    @property
    def background_name(self) -> str:
        terms = zip(self.fractions, (self.classes[index] for index in self.background), strict=True)
        return " + ".join(name if fraction == 1 else f"{fraction:g} {name}" for fraction, name in terms)

    def to_names(self) -> tuple[list[str], dict[str, float]]:
        """Return the `signal` and `background` from which `from_names` builds this discriminant."""
        fractions = {self.classes[index]: fraction for index, fraction in self.background_fractions.items()}
        return [self.classes[index] for index in self.signal], fractions

    def __str__(self) -> str:
        return f"{self.signal_name} against {self.background_name}"

    def compute_logits(self, logits: np.ndarray) -> np.ndarray:
        """Return the discriminant (jets,) from `logits` (jets, classes). It is NaN where they are."""
        logits = np.asarray(logits, float)
        with np.errstate(divide="ignore", invalid="ignore"):
            numerator = np.logaddexp.reduce(logits[:, self.signal], axis=1)
            denominator = np.logaddexp.reduce(logits[:, self.background] + np.log(self.fractions), axis=1)
            return np.asarray(numerator - denominator)

    def select_jets(self, labels: np.ndarray) -> np.ndarray:
        """Return the mask of the `labels` that are signal or background."""
        return np.isin(labels, self.signal + self.background)


def parse_rates(rates: RateSpec, quantity: str) -> tuple[float, ...]:
    """Return the distinct `rates`, each between 0 and 1. `quantity` names them in messages."""
    values = []
    for rate in [rates] if isinstance(rates, float | int | str) else rates:
        try:
            values.append(float(rate))
        except ValueError:
            values.append(math.nan)
        if not 0 < values[-1] < 1:
            raise JettagError(f"The {quantity} {rate} is not a number between 0 and 1. For 1%, give 0.01.")
    if len(values) > MAX_WORKING_POINT_COUNT:
        raise JettagError(
            f"Got {len(values)} values of the {quantity}. Give at most {MAX_WORKING_POINT_COUNT}."
        )
    return tuple(dict.fromkeys(values))


def _split_names(names: SignalSpec) -> list[str]:
    entries = names.split(",") if isinstance(names, str) else names or ()
    return [name.strip() for name in entries if name.strip()]


def _parse_fractions(background: BackgroundSpec) -> list[tuple[str, float]]:
    """Return the name and the fraction of each background class."""
    if isinstance(background, Mapping):
        background = [f"{name}={fraction}" for name, fraction in background.items()]
    terms = []
    for item in _split_names(background):
        name, separator, text = item.rpartition("=") if "=" in item else (item, "", "")
        try:
            fraction = float(text) if separator else 1.0
        except ValueError:
            fraction = math.nan
        if not 0 <= fraction < math.inf:
            raise JettagError(
                f"{format_option('background', item)}: the fraction must be a finite number of at least 0, "
                "as in c=0.2,light=0.8."
            )
        terms.append((name.strip(), fraction))
    if terms and not any(fraction for _, fraction in terms):
        raise JettagError(f"{format_option('background', item)}: all fractions are 0. One must be positive.")
    return terms
