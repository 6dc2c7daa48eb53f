"""Momenta under their usual names: plain columns, records, TLorentzVector and ROOT::Math."""

import re
from collections.abc import Iterator
from typing import Any

from jettag.expressions.parser import quote_name
from jettag.io.table import Table
from jettag.reading.column_mapping import COORDINATE_SYSTEMS, ColumnMapping
from jettag.reading.layouts.layout import Layout, LayoutKind

CARTESIAN_ORDER = ("energy", "px", "py", "pz")
JET_INDEX_NAMES = ("jetIdx", "jet_index", "jet_idx", "jetIndex", "jet_id", "jet_number", "ijet")
# The names that `vector` and most ntuples use, after any prefix.
_SYNONYMS = {
    "pt": ("pt", "rho"),
    "rapidity": ("rapidity", "rap"),
    "energy": ("energy", "e"),
    "mass": ("mass", "m"),
}
_FIRST_COMPONENT_PATTERN = re.compile(r"(.*?)(?:px|pt|rho|x|p)", re.IGNORECASE)
_MEMBER_PATH_PATTERN = re.compile(r"(fP\.f|fCoordinates\.f|momentum\.)$")
_PARTICLE_PATTERN = re.compile("const|part|cand|pf|track|clus|tower|flow", re.IGNORECASE)
# Collections whose objects are not constituents, and members that are not momenta.
_OTHER_OBJECT_PATTERN = re.compile(
    r"(?!.*const).*(muon|electron|lepton|(?<!con)vert|vtx|position|(reference|end)point|hits).*|(el|ele|mu|lep|ph|pho|photon|tau|met|[sp]v)s?",
    re.IGNORECASE,
)


def find_momentum_columns(table: Table, prefix: str = "") -> dict[str, Any]:
    """Return a complete set of momentum columns under `prefix`, by mapping key, or else an empty dict."""
    outer_prefix = _MEMBER_PATH_PATTERN.sub("", prefix) + ("f" if prefix.endswith(".f") else "")
    prefixes = dict.fromkeys([prefix, outer_prefix])

    def find_component(*keys: str) -> str | None:
        names = [name for key in keys for name in _SYNONYMS.get(key, [key])]
        return table.find_first(*(start + name for start in prefixes for name in names))

    if not find_component("phi", "pz", "z"):
        return {}
    candidates = [{key: find_component(key) for key in keys} for keys in COORDINATE_SYSTEMS]
    if theta := find_component("theta"):
        candidates.append(candidates[1] | {"eta": f"-log(tan({quote_name(theta)} / 2))"})
    if magnitude := find_component("p"):
        if eta := candidates[1]["eta"]:
            candidates.append(candidates[1] | {"pt": f"{quote_name(magnitude)} / cosh({quote_name(eta)})"})
        elif theta:
            # The sine of a negative fill value would make the product positive.
            pt = f"maximum({quote_name(magnitude)}, 0) * sin({quote_name(theta)})"
            candidates.append(candidates[-1] | {"pt": pt})
    xyz = {f"p{axis}": find_component(axis) for axis in "xyz"}  # tried last, since it may be a position
    momenta = next((candidate for candidate in (*candidates, xyz) if all(candidate.values())), None)
    if not momenta:
        return {}
    fourth_components = [("energy", "energy"), ("mass", "mass")]
    if momenta is xyz or not xyz["px"]:  # beside a position, `t` is a time
        fourth_components += [("energy", "t"), ("mass", "tau")]
    for key, name in fourth_components:
        if column := find_component(name):
            return momenta | {key: column}
    return momenta


def map_components(name: str, order: tuple[str, ...] = CARTESIAN_ORDER, axis: int = -1) -> dict[str, Any]:
    """Map the keys in `order` to the components of the array `name` along `axis`, which is -1 or 1."""
    leading_axes = ":, " if axis == 1 else ""
    return {key: f"{quote_name(name)}[{leading_axes}{index}]" for index, key in enumerate(order)}


def names_other_objects(prefix: str) -> bool:
    """Test whether the columns under `prefix` are named as leptons, vertices or positions."""
    *path, stem = _MEMBER_PATH_PATTERN.sub("", prefix).rstrip("_").split(".")
    # `Muon.pf` qualifies members of the objects, whereas `tau_track_` names other objects.
    names = [*path[-1:], stem] if path else stem.split("_")[-1:]
    return any(map(_OTHER_OBJECT_PATTERN.fullmatch, names))


def propose_generic_layouts(table: Table) -> Iterator[Layout]:
    """Yield a layout for each prefix under which `table` has momentum columns."""
    matches = (_FIRST_COMPONENT_PATTERN.fullmatch(name.strip()) for name in table.names)
    prefixes = dict.fromkeys(match[1] for match in matches if match)
    collections = {
        prefix: momenta for prefix in prefixes if (momenta := find_momentum_columns(table, prefix))
    }
    seen = set()
    for prefix, momenta in collections.items():
        first_column = next(iter(momenta.values()))
        if (first_column := table.find_column(first_column) or first_column) in seen:
            continue
        seen.add(first_column)
        # The prefix `jets.parts.fP.f` has the object prefix `jets.parts.` and the parent prefix `jets.`.
        object_prefix = _MEMBER_PATH_PATTERN.sub("", prefix)
        is_nested = object_prefix.endswith(".")
        parent_prefix = re.sub(r"[^.]*\.$", "", object_prefix) if is_nested else ""
        parent_momenta = find_momentum_columns(table, parent_prefix) if is_nested else {}
        contains_particles = any(
            "." in other[len(prefix) :] and _PARTICLE_PATTERN.search(other[len(object_prefix) :])
            for other in collections
            if other.startswith(object_prefix)
        )
        yield Layout(
            "four-vectors",
            ColumnMapping(**momenta),
            kind=LayoutKind.GENERIC,
            particle_collection=object_prefix.rstrip("._"),
            needs_selection=contains_particles
            or (bool(prefix) and not is_nested)
            or names_other_objects(prefix),
            is_tentative=bool(prefix) and not (is_nested and _PARTICLE_PATTERN.search(object_prefix)),
            stored_pt=parent_momenta.get("pt") if parent_momenta else table.find_first("jet_pt"),
            may_be_positions=object_prefix == prefix
            and momenta.get("px", "").lower() == f"{prefix}x".lower(),
            prefixes=None if object_prefix == prefix else (object_prefix,),
            jet_prefix=parent_prefix,
        )


def find_cms_impact_parameters(table: Table, prefix: str, *, correct_dz_error: bool) -> dict[str, str]:
    """Return expressions that convert CMS's impact parameters under `prefix` to JetClass's convention.

    CMS stores them in cm, with the opposite sign of d0, and stores -1 for a particle without a track. Its
    `dzErr` is the error of dz·sin θ (github.com/cms-sw/cmssw/issues/45598).
    """
    if not table.has_columns(*(prefix + name for name in ("d0", "d0Err", "dz", "dzErr", "pdgId"))):
        return {}
    eta, px, py, pz = (quote_name(prefix + name) for name in ("eta", "px", "py", "pz"))
    cosh_eta = table.find_first(f"cosh({eta})", f"hypot(1, {pz} / hypot({px}, {py}))")
    dz_error_factor = f"10 * {cosh_eta}" if cosh_eta and correct_dz_error else "10"
    features = {}
    for name, factor, error_factor in (("d0", -10, "10"), ("dz", 10, dz_error_factor)):
        error = quote_name(f"{prefix}{name}Err")
        features[f"{name}val"] = f"where({error} > 0, {factor} * {quote_name(prefix + name)}, 0)"
        features[f"{name}err"] = f"where({error} > 0, {error_factor} * {error}, 0)"
    return features
