"""The column mapping: which columns of a table hold which quantity. Any column may be an expression."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator

from jettag.config.schema import StrictConfig, validate_config
from jettag.errors import JettagError

MOMENTUM_KEYS = ("px", "py", "pz", "pt", "eta", "rapidity", "deta", "phi", "energy", "mass")
COORDINATE_SYSTEMS = (("px", "py", "pz"), ("pt", "eta", "phi"), ("pt", "rapidity", "phi"))
STRUCTURE_KEYS = ("count", "start", "jet_index", "particle_index", "particle_id")
TRUTH_KEYS = ("label", "label_values", "label_names", "weight")
GEV_PER_UNIT = {"GeV": 1.0, "MeV": 1e-3, "TeV": 1e3}

FASTJET_ALGORITHMS = {"antikt": "antikt", "kt": "kt", "ca": "cambridge", "cambridge": "cambridge"}
MAX_JET_RADIUS = 2.0

type LabelValue = int | str | list[int]


class CollectionMapping(StrictConfig):
    """The columns of one kind of object in each jet: its constituents, tracks or vertices."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    px: str | None = None  # The x component of the momentum. Give px, py and pz, or pt, eta and phi.
    py: str | None = None  # The y component of the momentum.
    pz: str | None = None  # The z component of the momentum, along the beam.
    pt: str | None = None  # The transverse momentum. It needs phi, and eta or rapidity.
    eta: str | None = None  # The pseudorapidity.
    rapidity: str | None = None  # The rapidity, as an alternative to eta.
    # Δη from a jet axis that is not stored, as an alternative to eta. The axis is fitted to energy, or is 0.
    deta: str | None = None
    phi: str | None = None  # The azimuth, in radians.
    energy: str | None = None  # The energy. Without energy or mass, the objects are massless.
    mass: str | None = None  # The mass, as an alternative to energy.
    # The units of the momenta. The default is the layout's, or else GeV.
    units: Literal["GeV", "MeV", "TeV"] | None = None
    # A factor for each four-momentum, such as a PUPPI weight. false disables the layout's.
    scale: str | Literal[False] | None = None
    features: dict[str, str] = Field(default_factory=dict)  # Aliases for columns or expressions, by name.
    correct_dz_error: bool | None = None  # false omits the factor cosh η from CMS's `dzErr`.

    # Keeps the objects for which it is true or above 0. false disables the detection of a padding mask.
    mask: str | Literal[False] | None = None
    # The number of objects in each jet: of a padded row, or of an event's list. false disables its detection.
    count: str | Literal[False] | None = None
    start: str | None = None  # Each jet's first index in the event's list, if the jets are not contiguous.
    jet_index: str | None = None  # The index of the jet of each object or link. Negative means no jet.
    particle_index: str | None = None  # The index of the object that each link refers to.
    particle_id: str | None = None  # The id of each object, if particle_index holds ids and not indices.

    @field_validator("units", mode="before")
    @classmethod
    def _normalize_units(cls, units: object) -> object:
        return {name.lower(): name for name in GEV_PER_UNIT}.get(str(units).lower(), units)

    def get_expressions(self, *keys: str) -> dict[str, str]:
        """Return the expression of each of `keys` that has one."""
        return {key: value for key in keys if isinstance(value := getattr(self, key), str)}

    def merge(self, other: CollectionMapping) -> Self:
        """Return a copy with every key that `other` sets. Dictionaries are merged."""
        overrides = {key: value for key, value in other if value is not None}
        dictionaries = {key: getattr(self, key) | value for key, value in other if isinstance(value, dict)}
        return self.model_copy(update=overrides | dictionaries)

    def unset(self, *keys: str) -> Self:
        """Return a copy in which `keys` are None."""
        return self.model_copy(update=dict.fromkeys(keys))

    def check_momenta(self) -> None:
        """Raise JettagError unless the momentum keys form exactly one coordinate system."""
        keys = self.get_expressions(*MOMENTUM_KEYS)
        system = tuple("eta" if key == "deta" else key for key in keys if key not in ("energy", "mass"))
        if system not in COORDINATE_SYSTEMS:
            raise JettagError(
                f"the mapping gives {', '.join(keys)}, but needs px, py and pz, or pt, eta and phi."
            )


class ColumnMapping(CollectionMapping):
    """The columns of a file. With momentum keys it replaces the detected layout, and otherwise adjusts it."""

    jets: str | None = None  # A jet collection such as FatJet, or any column with an entry for each jet.
    particles: str | None = None  # The particle collection, such as reco or tracks, if there are several.
    beams: int | None = None  # The number of beam particles at the end of each row. `count` includes them.
    cluster: str | None = None  # Clusters whole events: antikt, kt or ca, and a radius, as in antikt:0.8.
    # The minimum pT of the jets that `cluster` finds, in GeV. The default is 200.
    min_pt: float | None = Field(default=None, ge=0)
    # false ignores `part_puppiWeight`, as weaver does. Records and whole events keep their PUPPI weights.
    ntuple_puppi: bool | None = None
    check: bool | None = None  # false disables the check that the rows are jets.
    # Whether a jet without constituents gets a score and is trained on. By default, only for salt's tracks.
    allow_empty: bool | None = None
    # A factor for each jet, such as a jet energy variation, that multiplies its constituents' momenta.
    jet_scale: str | None = None
    # The mapping of each additional collection, such as tracks or vertices, by name.
    collections: dict[str, CollectionMapping] = Field(default_factory=dict)

    # The label column. A list or a pattern such as `label_*` names one-hot columns. false ignores labels.
    label: str | list[str] | Literal[False] | None = None
    # The stored label, or list of labels, of each class, in class order. Jets with others are excluded.
    label_values: list[LabelValue] | None = None
    label_names: list[str] | None = None  # The class name of each label, for matching classes by name.
    all_top_labels: bool | None = None  # false restricts ATLAS's `top` to the truth label 1, without 6 and 7.
    weight: str | Literal[False] | None = None  # The weight of each jet or event. false ignores the file's.

    def unset_file_specific_keys(self) -> Self:
        """Return a copy without the keys that suit only one data set, such as `weight=false`."""
        disabled = (key for key in ("label", "weight") if getattr(self, key) is False)
        return self.unset("label_names", "jet_scale", *disabled)

    @field_validator("cluster")
    @classmethod
    def _validate_cluster(cls, definition: str | None) -> str | None:
        if definition is not None:
            parse_jet_definition(definition)
        return definition


def parse_column_mapping(
    columns: ColumnMapping | Mapping[str, Any] | None, units: str | None = None
) -> ColumnMapping:
    """Validate the user's `columns`. `units`, if given, overrides the key of that name."""
    mapping = validate_config(ColumnMapping, columns or {}, "The column mapping")
    return mapping.merge(parse_column_mapping({"units": units})) if units else mapping


def parse_jet_definition(definition: str) -> tuple[str, float]:
    """Return FastJet's algorithm name and the radius for a `definition` such as `antikt:0.8`."""
    name, _, radius = definition.partition(":")
    algorithm = FASTJET_ALGORITHMS.get(name.strip().lower().replace("-", "").replace("_", ""))
    is_number = radius.strip().replace(".", "", 1).isdecimal()
    if not (algorithm and is_number and 0 < float(radius) <= MAX_JET_RADIUS):
        raise ValueError(f"needs antikt, kt or ca, and a radius up to {MAX_JET_RADIUS:g}, as in antikt:0.8")
    return algorithm, float(radius)
