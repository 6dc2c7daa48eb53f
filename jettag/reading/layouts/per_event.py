"""The layouts with a row for each event: jets that link to their particles, and unclustered particles."""

import re
from collections.abc import Iterator
from dataclasses import replace

from jettag.expressions.parser import quote_name
from jettag.io.table import Table
from jettag.reading.column_mapping import ColumnMapping
from jettag.reading.layouts.layout import Layout, LayoutProposer
from jettag.reading.layouts.vectors import find_momentum_columns, names_other_objects, propose_generic_layouts

_CMS_LINK_PATTERN = re.compile(r"(\w*Jet\w*)(PFCands?)([_.])jetIdx", re.IGNORECASE)
_TREEMAKER_LINK_PATTERN = re.compile(r"(\w+)_constituentsIndex")
_EDM4HEP_PARTICLE_COLLECTIONS = ("ReconstructedParticles", "PandoraPFOs")
# The PDG id and the mass in GeV of each charged lepton, by the name of its EDM4hep collection.
_EDM4HEP_LEPTONS = {"Electron": (11, 0.000511), "Muon": (13, 0.105658)}
_DELPHES_FEATURE_LEAVES = {
    "pid": "PID",
    "charge": "Charge",
    "d0val": "D0",
    "d0err": "ErrorD0",
    "dzval": "DZ",
    "dzerr": "ErrorDZ",
}


def _find_branches(table: Table, leaf: str) -> list[str]:
    """Return each NAME for which the column `NAME.leaf` exists."""
    return [name.removesuffix(f".{leaf}") for name in table.names if name.endswith(f".{leaf}")]


def propose_cms_particles(table: Table) -> Iterator[Layout]:
    for prefix in ("PFCands_", "PFCand_", "PFCands.", "PFCand."):
        if momenta := find_momentum_columns(table, prefix):
            name = "CMS PFNano" if prefix.startswith("PFCands") else "CMS NanoAOD"
            yield Layout(name, ColumnMapping(**momenta), particle_collection=prefix[:-1], prefixes=(prefix,))


def _propose_cms_jets(table: Table) -> Iterator[Layout]:
    """Each link table indexes the candidates that it is named after: `FatJetPFCand` indexes `PFCand`."""
    candidate_tables = {
        layout.get_prefixes(table)[0].lower(): layout for layout in propose_cms_particles(table)
    }
    link_tables = [match.groups() for name in table.names if (match := _CMS_LINK_PATTERN.fullmatch(name))]
    has_fat_jets = any(name.lower() == "fatjet" for name, _, _ in link_tables)
    for name, candidates, separator in link_tables:
        jet_prefix = name + separator
        link_prefix = name + candidates + separator
        index = table.find_first(*(link_prefix + leaf for leaf in ("pFCandsIdx", "pfCandIdx", "candIdx")))
        particles = candidate_tables.get((candidates + separator).lower())
        if not (index and particles):
            continue
        pt = table.find_first(f"{jet_prefix}pt")
        is_fat_jet = name.lower() == "fatjet"
        prefixes = particles.get_prefixes(table)
        scale = table.find_first(f"{prefixes[0]}puppiWeight") if is_fat_jet else None  # they always use PUPPI
        links = ColumnMapping(jet_index=f"{link_prefix}jetIdx", particle_index=index, jets=pt, scale=scale)
        yield replace(
            particles,
            columns=particles.columns.merge(links),
            jet_collection=name,
            needs_selection=has_fat_jets and not is_fat_jet,
            stored_pt=table.find_first(f"{jet_prefix}pt * (1 - {jet_prefix}rawFactor)") or pt,
            is_ranked_by_pt=True,
            prefixes=(*prefixes, link_prefix),
            jet_prefix=jet_prefix,
        )


def _propose_treemaker_jets(table: Table) -> Iterator[Layout]:
    """The indices into `JetsConstituents` are nested by jet, or else flat with a count for each jet."""
    names = [match[1] for name in table.names if (match := _TREEMAKER_LINK_PATTERN.fullmatch(name))]
    if not names:
        return
    collections = {layout.particle_collection: layout for layout in propose_generic_layouts(table)}
    for name in names if "JetsConstituents" in collections else ():
        particles = collections["JetsConstituents"].columns
        pt = collections[name].columns.pt if name in collections else None
        index = f"{name}_constituentsIndex"
        links = ColumnMapping(particle_index=index, count=table.find_first(f"{index}Counts"), jets=pt)
        yield Layout(
            "TreeMaker",
            particles.merge(links),
            jet_collection=name,
            needs_selection="JetsAK8" in names and name != "JetsAK8",
            stored_pt=table.find_first(f"{pt} / {name}_jecFactor") or pt,
            prefixes=("JetsConstituents_", "JetsConstituents."),
            jet_prefix=f"{name}_",
        )


def _list_delphes_groups(table: Table) -> list[tuple[str, ...]]:
    """Return the groups of branches that jets may consist of, the most likely first."""

    def is_particle_flow(branch: str) -> bool:
        return table.has_columns(f"{branch}.Eem", f"{branch}.PID")

    branches = [
        name
        for name in _find_branches(table, "fUniqueID")
        if table.has_columns(f"{name}.Eta", f"{name}.Phi")
        and table.find_first(f"{name}.PT", f"{name}.ET")
        and not table.has_columns(f"{name}.Constituents.refs")
    ]
    eflow = tuple(name for name in branches if name.startswith("EFlow"))
    standalone = [name for name in branches if name not in (*eflow, "Electron", "Muon", "Photon")]
    standalone.sort(key=lambda name: 0 if is_particle_flow(name) else {"Tower": 1, "Track": 3}.get(name, 2))
    preferred = tuple(filter(is_particle_flow, standalone[:1]))
    combined = tuple(sorted(branches, key=lambda name: name not in eflow))
    groups = [preferred, eflow, *((name,) for name in standalone), combined]
    return [group for group in dict.fromkeys(groups) if group]


def _build_delphes_layout(table: Table, branches: tuple[str, ...]) -> Layout:
    """Concatenate the objects of `branches`. Towers have ET instead of PT, and no mass, charge or track."""

    def concatenate_leaves(*leaves: str) -> str:
        columns = []
        for branch in branches:
            default = 22 if leaves == ("PID",) and "Photon" in branch else 0
            stored = table.find_first(*(f"{branch}.{leaf}" for leaf in leaves))
            columns.append(stored or f"full_like({branch}.fUniqueID, {default})")
        return columns[0] if len(columns) == 1 else f"concatenate([{', '.join(columns)}], axis=1)"

    features = {
        name: concatenate_leaves(leaf)
        for name, leaf in _DELPHES_FEATURE_LEAVES.items()
        if table.find_first(*(f"{branch}.{leaf}" for branch in branches))
    }
    # With pile-up, the primary vertex is not at the origin.
    if (dz := features.get("dzval")) and table.has_columns("Vertex.Z"):
        features["dzval"] = f"where({dz} != 0, {dz} - nan_to_num(firsts(Vertex.Z)), 0)"
    columns = ColumnMapping(
        pt=concatenate_leaves("PT", "ET"),
        eta=concatenate_leaves("Eta"),
        phi=concatenate_leaves("Phi"),
        mass=concatenate_leaves("Mass"),
        particle_id=concatenate_leaves("fUniqueID"),
        weight=False,
    )
    layout = Layout("Delphes", columns, standard_features=features)
    if len(branches) == 1:
        return replace(layout, particle_collection=branches[0], prefixes=(f"{branches[0]}.",))
    collection = "EFlow" if branches[-1].startswith("EFlow") else "all"
    return replace(layout, particle_collection=collection, prefixes=())


def _propose_delphes_jets(table: Table) -> Iterator[Layout]:
    names = [name for name in _find_branches(table, "Constituents.refs") if table.has_columns(f"{name}.PT")]
    layouts = [_build_delphes_layout(table, group) for group in _list_delphes_groups(table)] if names else []
    for name in names:
        links = ColumnMapping(particle_index=f"{name}.Constituents.refs", jets=f"{name}.PT")
        for layout in layouts:
            columns = layout.columns.merge(links)
            yield replace(
                layout, columns=columns, jet_collection=name, stored_pt=links.jets, jet_prefix=f"{name}."
            )


def _propose_delphes_particles(table: Table) -> Iterator[Layout]:
    """Generator particles are restricted to the visible final state."""
    layouts = (_build_delphes_layout(table, group) for group in _list_delphes_groups(table))
    for index, layout in enumerate(layout for layout in layouts if layout.particle_collection != "all"):
        name = layout.particle_collection
        is_visible = table.find_first(f"({name}.Status == 1) & (abs({name}.PID) not in (12, 14, 16))")
        columns = layout.columns.unset("particle_id")
        yield replace(layout, columns=columns, padding_mask=is_visible, needs_selection=index > 0)


def _find_edm4hep_pid(table: Table, name: str) -> str | None:
    """FCC's charged particles all have the id 0. Their masses and the lepton lists tell their species."""
    stored = table.find_first(f"{name}.PDG", f"{name}.type")
    if not (stored and table.has_columns(f"{name}.charge")):
        return stored
    species = "211"
    for lepton, (pid, mass) in _EDM4HEP_LEPTONS.items():
        lists = (f"{lepton}_objIdx.index", f"`{lepton}#0.index`") if name == "ReconstructedParticles" else ()
        tests = [f"isin(local_index({stored}), {index})" for index in lists]
        tests.append(f"(abs({name}.mass / {mass} - 1) < 0.02)")
        if is_lepton := " | ".join(filter(table.has_columns, tests)):
            species = f"where({is_lepton}, {-pid}, {species})"
    return f"where(({stored} == 0) & ({name}.charge != 0), sign({name}.charge) * {species}, {stored})"


def _propose_edm4hep_particles(table: Table) -> Iterator[Layout]:
    """Other collections hold subsets or vertices, so a standard one is the default."""
    names = _find_branches(table, "momentum.x")
    names = [name for name in names if table.has_columns(f"{name}.energy") and "jet" not in name.lower()]
    default = next((name for name in _EDM4HEP_PARTICLE_COLLECTIONS if name in names), None)
    for name in sorted(names, key=lambda name: name != default):
        px, py, pz = (f"{name}.momentum.{axis}" for axis in "xyz")
        pid = _find_edm4hep_pid(table, name)
        yield Layout(
            "EDM4hep",
            ColumnMapping(px=px, py=py, pz=pz, energy=f"{name}.energy", weight=False),
            particle_collection=name,
            needs_selection=name != default if default else names_other_objects(name),
            prefixes=(f"{name}.",),
            standard_features={"pid": pid} if pid else {},
        )


def _propose_edm4hep_jets(table: Table) -> Iterator[Layout]:
    for name in _find_branches(table, "particles_begin"):
        index = table.find_first(f"_{name}_particles.index", f"{name}#2.index")
        if not index or "jet" not in name.lower():
            continue
        start = f"{name}.particles_begin"
        links = ColumnMapping(
            particle_index=index, start=start, count=f"{name}.particles_end - {start}", jets=start
        )
        for particles in _propose_edm4hep_particles(table):
            yield replace(
                particles,
                columns=particles.columns.merge(links),
                jet_collection=name,
                needs_selection=False,
                stored_pt=table.find_first(f"hypot({name}.momentum.x, {name}.momentum.y)"),
                is_ranked_by_pt=True,
                jet_prefix=f"{name}.",
            )


def _propose_lhc_olympics(table: Table) -> Iterator[Layout]:
    """The columns are numbered: (pT, η, φ) for each particle, and an optional label at the end."""
    names = table.numbered_columns.get("*", [])
    slot_count, label_count = divmod(len(names), 3)
    if slot_count > 1 and label_count < 2:
        pt, eta, phi = (f"`*`[{offset}:{3 * slot_count}:3]" for offset in range(3))
        columns = ColumnMapping(pt=pt, eta=eta, phi=phi, label=quote_name(names[-1]) if label_count else None)
        yield Layout("LHC Olympics", columns, ("background", "signal"), prefixes=())


LINKED_JET_PROPOSERS: list[LayoutProposer] = [
    _propose_cms_jets,
    _propose_treemaker_jets,
    _propose_delphes_jets,
    _propose_edm4hep_jets,
]
UNCLUSTERED_PROPOSERS: list[LayoutProposer] = [
    propose_cms_particles,
    _propose_delphes_particles,
    _propose_edm4hep_particles,
    _propose_lhc_olympics,
]
