"""The transformations that a model applies to its inputs in the lab frame. They are stored in the model file.

The parameter `xp` is the array module: numpy on the host, and torch on a GPU and for tracing to ONNX.
"""

from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, field_validator

from jettag.config.schema import StrictConfig
from jettag.data.jets import Collection, Jets
from jettag.data.kinematics import Array, compute_eta
from jettag.errors import JettagError
from jettag.expressions.primitives import cast_array, to_constant

# Electron, muon, photon, K-long, pion, kaon, neutron, proton. Detectors use 130 and 211 for all hadrons.
PDG_SPECIES = (11, 13, 22, 130, 211, 321, 2112, 2212)
MASSLESS_TOLERANCE = 1e-6  # the largest |m²| / |p|² that is attributed to float32 rounding
ITEM_KINEMATICS_WIDTH = 4  # pT, pT relative to the jet's, ΔR to the jet, and mass


def _validate_identifier(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("needs a name of letters, digits and underscores")
    return name


Identifier = Annotated[str, AfterValidator(_validate_identifier)]  # used in the names of outputs and weights


def expand_value_shorthand(raw_value: Any) -> Any:
    """Expand `NAME: EXPRESSION` in a config to `NAME: {value: EXPRESSION}`, and `NAME:` to `NAME: {}`."""
    if isinstance(raw_value, str):
        return {"value": raw_value}
    return {} if raw_value is None else raw_value


class Feature(StrictConfig):
    """An input of the network: `clip((transform(value) - center) / scale)`, or 0 if `value` is not finite."""

    # The expression to read. By default, it is the feature's name.
    value: str | None = None
    # The function applied before standardising. `log` is sign(x)·ln(1 + |x|). `pdg_id` is not standardised:
    # it gives a flag for each common species, a flag for all others, and the sign.
    transform: Literal["none", "log", "tanh", "pdg_id"] = "none"
    # The value that is subtracted. By default, it is the mean over the training jets.
    center: float | None = None
    # The divisor. By default, it is the standard deviation over the training jets.
    scale: float | None = Field(default=None, gt=0)
    # Default to the median, and to its larger distance to the 16th and 84th percentile, instead.
    robust: bool = False
    # The limit on the standardised value's magnitude, or [low, high].
    clip: PositiveFloat | tuple[float, float] = 5.0

    @field_validator("clip")
    @classmethod
    def _validate_clip(cls, clip: float | tuple[float, float]) -> float | tuple[float, float]:
        if isinstance(clip, tuple) and clip[0] >= clip[1]:
            raise ValueError("needs its lower limit first")
        return clip

    @property
    def width(self) -> int:
        """The number of scalars that the network gets for each value."""
        return len(PDG_SPECIES) + 2 if self.transform == "pdg_id" else 1

    @property
    def limits(self) -> tuple[float, float]:
        """The lower and upper limit of the standardised value."""
        return self.clip if isinstance(self.clip, tuple) else (-self.clip, self.clip)

    def encode(self, values: Array) -> Array:
        """Return the scalars of `values` (...), as (..., width) in float32."""
        return FeatureEncoder({"": self}).encode({self.value or "": values})[0]

    def fit_statistics(self, values: np.ndarray) -> Feature:
        """Return a copy in which a missing `center` or `scale` is computed from the finite `values`."""
        if self.transform == "pdg_id":
            return self
        sample = _apply_transform(self.transform, values[np.isfinite(values)].astype(np.float64), np)
        center, scale = (float(sample.mean()), float(sample.std())) if len(sample) else (0.0, 1.0)
        if self.robust and len(sample):
            low, center, high = np.percentile(sample, [16, 50, 84]).tolist()
            scale = max(high - center, center - low)
        center = center if self.center is None else self.center
        return self.model_copy(update={"center": center, "scale": self.scale or scale or 1.0})


def _apply_transform(transform: str, values: Array, xp: ModuleType) -> Array:
    """The result is finite only where `values` are."""
    if transform == "log":  # NumPy's log1p is not vectorised, and ONNX's does not correct the rounding
        magnitudes = abs(values)
        rounded = 1 + magnitudes
        return xp.sign(values) * (xp.log(rounded) + (magnitudes - (rounded - 1)) / rounded)
    return xp.where(abs(values) < np.inf, xp.tanh(values), np.nan) if transform == "tanh" else values


Features = dict[str, Annotated[Feature, BeforeValidator(expand_value_shorthand)]]


def list_expressions(features: Mapping[str, Feature]) -> list[str]:
    """Return each feature's expression, which is also its key in `Jets.features` or `Jets.columns`."""
    return [feature.value or name for name, feature in features.items()]


class _FeatureGroup(NamedTuple):
    transform: str
    expressions: tuple[str, ...]
    parameters: np.ndarray  # (4, scalars): center, scale, lower limit and upper limit
    columns: np.ndarray  # (scalars,): the index of each among the scalars of all features

    def apply_transform(self, arrays: list[Array], xp: ModuleType) -> list[Array]:
        """Return the result of `_transform_values` for the stack (expressions, ...) of `arrays`."""
        rows = np.array(arrays, np.float32) if xp is np else xp.stack([array.float() for array in arrays])
        return _transform_values(self.transform, rows, xp)


class FeatureEncoder:
    """Encodes `features`. Those with the same transform are encoded together, which needs few operations."""

    def __init__(self, features: Features) -> None:
        self.width = _count_scalars(features)
        groups: dict[str, list[tuple[str, Feature, int]]] = {}
        start = 0
        for expression, feature in zip(list_expressions(features), features.values(), strict=True):
            groups.setdefault(feature.transform, []).append((expression, feature, start))
            start += feature.width
        self._groups = []
        for transform, members in groups.items():
            expressions, items, starts = zip(*members, strict=True)
            width = items[0].width
            parameters = [(item.center or 0.0, item.scale or 1.0, *item.limits) for item in items]
            if transform == "pdg_id":
                parameters = [(0, 1, -1, 1)] * (width * len(items))
            columns = np.array([start + offset for offset in range(width) for start in starts])
            self._groups.append(
                _FeatureGroup(transform, expressions, np.array(parameters, np.float32).T.copy(), columns)
            )

    def encode(self, values: Mapping[str, Array], xp: ModuleType = np) -> list[Array]:
        """Return the float32 scalars (..., width) of `values` (...), keyed by expression, in a list.

        The list is empty if there are no features.
        """
        if not self._groups:
            return []
        order = np.concatenate([group.columns for group in self._groups]).argsort()
        parameters = np.concatenate([group.parameters for group in self._groups], 1)[:, order]
        with np.errstate(invalid="ignore", over="ignore"):
            blocks = [
                block
                for group in self._groups
                for block in group.apply_transform([values[key] for key in group.expressions], xp)
            ]
            rows = xp.concatenate(blocks)
            if (order != np.arange(self.width)).any():
                rows = rows[to_constant(order, xp, rows.device)]
            parameters = np.ascontiguousarray(parameters).reshape(4, -1, *[1] * (rows.ndim - 1))
            return [xp.moveaxis(_standardise(rows, to_constant(parameters, xp, rows.device), xp), 0, -1)]

    def encode_columns(self, values: Mapping[str, Array], xp: ModuleType) -> list[Array]:
        """Return each column of the result of `encode`, using only elementwise operations."""
        columns = {}
        for group in self._groups:
            blocks = [
                _transform_values(group.transform, cast_array(values[key], xp.float32), xp)
                for key in group.expressions
            ]
            rows = (row for block in zip(*blocks, strict=True) for row in block)
            for column, row, parameters in zip(group.columns, rows, group.parameters.T, strict=True):
                columns[column] = _standardise(row, parameters, xp)
        return [columns[column] for column in range(self.width)]


def _transform_values(transform: str, values: Array, xp: ModuleType) -> list[Array]:
    """Return the `Feature.width` scalars of float32 `values`, before standardising."""
    if transform != "pdg_id":
        return [_apply_transform(transform, values, xp)]
    ids = xp.where(abs(values) < np.inf, values, 0)
    flags = [cast_array(abs(ids) == species, xp.float32) for species in PDG_SPECIES]
    return [*flags, 1 - sum(flags), xp.sign(ids)]


def _standardise(values: Array, parameters: Array, xp: ModuleType) -> Array:
    center, scale, low, high = parameters
    clipped = xp.minimum(xp.maximum((values - center) / scale, low), high)
    return xp.where(abs(values) < np.inf, clipped, 0)


def _fit_features(features: Features, values: Mapping[str, np.ndarray]) -> Features:
    return {name: feature.fit_statistics(values[feature.value or name]) for name, feature in features.items()}


def _inherit_features(features: Features, pretrained: Features) -> Features:
    features = dict(features)
    for name, old in pretrained.items():
        if (new := features.get(name)) and new.transform == old.transform:
            features[name] = old.model_copy(update=new.model_dump(exclude_none=True, exclude_unset=True))
    return features


def _count_scalars(features: Features) -> int:
    return sum(feature.width for feature in features.values())


class CollectionInputs(StrictConfig):
    """The inputs from each item of an additional collection, such as a secondary vertex."""

    # The features of each item. By default, they are those of the collection's column mapping.
    features: Features = {}
    # Whether an item's pT, mass and ΔR to the jet are inputs. By default, they are if its momenta are mapped.
    momenta: bool | None = None
    # As `preprocessing.definitions`, for the features of this collection.
    definitions: dict[str, str] = {}

    @property
    def width(self) -> int:
        """The number of scalars for each item: a flag for presence, the features, and the kinematics."""
        return 1 + _count_scalars(self.features) + (ITEM_KINEMATICS_WIDTH if self.momenta else 0)

    def fit_statistics(self, name: str, sample: Collection) -> CollectionInputs:
        """Return a copy with its defaults filled in from `sample`, the training jets' collection `name`."""
        if self.momenta and sample.p4 is None:
            raise JettagError(f"The model needs momenta for `{name}`. Map them in data.columns.collections.")
        momenta = sample.p4 is not None if self.momenta is None else self.momenta
        return self.model_copy(
            update={"features": _fit_features(self.features, sample.features), "momenta": momenta}
        )

    def encode(
        self, mask: Array, features: Mapping[str, Array], p4: Array, jet_p4: Array, xp: ModuleType = np
    ) -> Array:
        """Return the scalars (jets, slots, width) of padded items, which are 0 where `mask` is false.

        `mask` and `features` are (jets, slots), `p4` is (jets, slots, 4), and `jet_p4` is (jets, 4).
        """
        scalars = [
            cast_array(mask, xp.float32)[..., None],
            *FeatureEncoder(self.features).encode(features, xp),
        ]
        if self.momenta:
            scalars.append(_encode_item_kinematics(p4, jet_p4, xp))
        return xp.where(mask[..., None], xp.concatenate(scalars, -1), 0)


def _encode_item_kinematics(p4: Array, jet_p4: Array, xp: ModuleType) -> Array:
    """Return the logarithms of pT, pT / jet pT, ΔR and mass, shifted and scaled to be of order 1."""
    energy, *momentum = (cast_array(cast_array(p4[..., axis], xp.float32), xp.float64) for axis in range(4))
    mass = xp.sqrt(abs(energy * energy - sum(component * component for component in momentum)))
    px, py, pz = (cast_array(component, xp.float32) for component in momentum)
    jet_px, jet_py, jet_pz = (cast_array(jet_p4[:, axis, None], xp.float32) for axis in (1, 2, 3))
    pt = xp.sqrt(px * px + py * py) + 1e-3
    jet_pt = xp.sqrt(jet_px * jet_px + jet_py * jet_py) + 1e-3
    delta_eta = compute_eta(pz, pt) - compute_eta(jet_pz, jet_pt)
    delta_phi = xp.arctan2(py * jet_px - px * jet_py, px * jet_px + py * jet_py + 1e-12)
    delta_r = xp.sqrt(delta_eta * delta_eta + delta_phi * delta_phi)
    arguments = pt / 20, 20 * pt / jet_pt, 5 * delta_r + 0.05, cast_array(mass, xp.float32) + 0.5
    logarithms = xp.stack([xp.log(argument) for argument in arguments], -1)
    return xp.where(abs(logarithms) < np.inf, 0.7 * logarithms, 0)


class Preprocessing(StrictConfig):
    """The inputs of a network, and how they are computed from raw jets."""

    # The treatment of the constituents' masses. `massless` sets E = |p|, and `keep` leaves E as stored.
    # `lorentznet` sets E = |p| rounded to float32, unless the stored E is that close already: LorentzNet's
    # released weights depend on the rounding noise in m².
    masses: Literal["massless", "keep", "lorentznet"] = "massless"
    # The pT in GeV below which constituents are dropped. A jet's hardest constituent is always kept.
    min_pt: float = Field(default=0.0, ge=0)
    # The inputs that have a value for each constituent, by name.
    features: Features = {}
    # The inputs that have one value for each jet, by name.
    jet_features: Features = {}
    # The inputs from additional collections, by name. By default, those of data.columns.collections are used.
    collections: dict[Identifier, CollectionInputs] = {}
    # Conditions on constituents, applied in order before any feature is computed. Training adds those of
    # data.cuts and data.train_cuts. By default, fine-tuning keeps those of the pretrained model.
    cuts: list[str] = []
    # The aliases of data.columns that depend on the momenta, and the columns that hold the momenta, in terms
    # of the kinematics. Training records them, so that variations and the ONNX graph compute them.
    definitions: dict[str, str] = {}
    # Whether a column has a value for each jet or each constituent. Training records it from the first file.
    column_levels: dict[str, Literal["jet", "constituent", "other"]] = {}
    # The preprocessing of each member of an ensemble, if they differ. `jettag ensemble` records it.
    members: list[Preprocessing] = []

    def __hash__(self) -> int:
        return hash((*self.features, *self.jet_features, *self.cuts))

    @property
    def scalar_count(self) -> int:
        """The number of scalars for each node: constituent mass, beam mass, `features` and `jet_features`."""
        return 2 + _count_scalars(self.features) + _count_scalars(self.jet_features)

    def dump_encoding(self) -> dict[str, Any]:
        """Return the fields that define a network's inputs, without the cuts and what training records."""
        recorded = dict.fromkeys(("cuts", "definitions", "column_levels", "members"), True)
        return self.model_dump(exclude=recorded | {"collections": {"__all__": {"definitions"}}})

    def add_collections(self, mapped_features: Mapping[str, Iterable[str]]) -> Preprocessing:
        """Return a copy with every mapped collection, and its mapped features unless some are listed here."""
        collections = dict(self.collections)
        for name, features in mapped_features.items():
            if not (inputs := collections.get(name, CollectionInputs())).features:
                collections[name] = inputs.model_copy(update={"features": dict.fromkeys(features, Feature())})
        return self.model_copy(update={"collections": collections})

    def fit_statistics(self, sample: Jets) -> Preprocessing:
        """Return a copy in which each missing `center` and `scale` is computed from `sample`."""
        collections = {
            name: inputs.fit_statistics(name, sample.collections[name])
            for name, inputs in self.collections.items()
        }
        features = _fit_features(self.features, sample.features)
        jet_features = _fit_features(self.jet_features, sample.columns)
        update = {"features": features, "jet_features": jet_features, "collections": collections}
        return self.model_copy(update=update)

    def inherit_statistics(self, pretrained: Preprocessing) -> Preprocessing:
        """Return a copy in which each feature that `pretrained` has too takes its unset keys from there."""
        collections = {}
        for name, inputs in self.collections.items():
            old = pretrained.collections.get(name, inputs)
            item_features = _inherit_features(inputs.features, old.features)
            collections[name] = inputs.model_copy(update={"features": item_features})
        features = _inherit_features(self.features, pretrained.features)
        jet_features = _inherit_features(self.jet_features, pretrained.jet_features)
        update = {"features": features, "jet_features": jet_features, "collections": collections}
        return self.model_copy(update=update)

    def transform_momenta(self, p4: Array, xp: ModuleType = np) -> tuple[Array, Array]:
        """Apply `masses` to `p4` (..., 4). Return the momenta in float64, and the scalars ln(1 + √|m²|)."""
        p4 = cast_array(cast_array(p4, xp.float32) if self.masses == "lorentznet" else p4, xp.float64)
        energy, px, py, pz = (p4[..., axis] for axis in range(4))
        p_squared = px * px + py * py + pz * pz
        if self.masses == "massless":
            return xp.stack([xp.sqrt(p_squared), px, py, pz], -1), xp.zeros_like(energy)
        if self.masses == "lorentznet":
            is_massive = abs(energy * energy - p_squared) > MASSLESS_TOLERANCE * p_squared
            energy = xp.where(is_massive, _round_to_float32(xp.sqrt(p_squared)), energy)
        return xp.stack([energy, px, py, pz], -1), xp.log1p(xp.sqrt(abs(energy * energy - p_squared)))

    def passes_min_pt(self, pt_squared: Array, max_pt_squared: Array) -> Array:
        """Return the mask of the constituents to keep. `max_pt_squared` is the maximum in each one's jet."""
        return (pt_squared >= self.min_pt**2) | ~(pt_squared < max_pt_squared)


def _round_to_float32(values: Array) -> Array:
    """Round by Veltkamp's splitting. ONNX runtimes may remove a cast to float32 and back as redundant."""
    scaled = values * 2.0**29 + values
    return scaled - (scaled - values)
