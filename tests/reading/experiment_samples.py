"""Writers for the experiments' formats, with jets linked within events or stored relative to their axes."""

import gzip
import shutil

import awkward as ak
import numpy as np
import pandas as pd

from tests.reading import samples
from tests.reading.samples import to_padded, to_polar, write_h5, write_parquet, write_rntuple, write_tree


class EventGrouping:
    """Groups jets into events of 0, 1 and 2 jets."""

    def __init__(self, jets):
        self.jets = jets
        self.jets_per_event = samples.make_event_sizes(len(jets))
        self.event_index = np.repeat(np.arange(len(self.jets_per_event)), self.jets_per_event).repeat(
            jets.counts
        )

    def group_jets(self, values):
        return ak.unflatten(values, self.jets_per_event)

    def group_particles(self, values, selection=slice(None)):
        """Store the particles in reverse order, so that a reader must follow the links."""
        sizes = np.bincount(self.event_index[selection], minlength=len(self.jets_per_event))
        return ak.to_packed(ak.unflatten(values[selection], sizes)[:, ::-1])

    def get_link_indices(self):
        """Return each particle's index within its event in the output of `group_particles`."""
        return ak.to_packed(ak.local_index(self.group_particles(self.event_index))[:, ::-1])


def build_nanoaod_columns(jets):
    """Version 15, whose candidates are weighted already."""
    pfnano = samples.build_pfnano_columns(jets)
    columns = {f"PFCand_{name}": pfnano[f"PFCands_{name}"] for name in ("eta", "phi", "pdgId")}
    columns |= {f"PFCand_{name}": pfnano[f"PFCands_{name}"] / 2 for name in ("pt", "mass")}
    links = {
        "FatJetPFCand_jetIdx": "FatJetPFCands_jetIdx",
        "FatJetPFCand_pfCandIdx": "FatJetPFCands_pFCandsIdx",
    }
    return (
        columns
        | {name_v15: pfnano[name] for name_v15, name in links.items()}
        | {"FatJet_pt": pfnano["FatJet_pt"]}
    )


def build_small_jet_columns(jets, puppi):
    """PFNano with R = 0.4 jets, whose candidates count in full or with their PUPPI weights."""
    columns = {
        name.replace("FatJet", "Jet"): values for name, values in samples.build_pfnano_columns(jets).items()
    }
    if not puppi:
        columns["PFCands_pt"] = columns["PFCands_pt"] / 2
    return columns | {
        "Jet_pt": 1.25 * columns["Jet_pt"],
        "Jet_rawFactor": ak.full_like(columns["Jet_pt"], 0.2),
    }


def build_delphes_columns(jets):
    """uproot writes no TRefArray, so a record with its field `refs` substitutes for one."""
    events = EventGrouping(jets)
    values = to_polar(jets)
    pid = jets.features["pid"]
    ids = (np.arange(len(jets.p4)) % 100_000 + 1).astype(np.uint32)
    is_charged = jets.features["charge"] != 0
    common_leaves = {"fUniqueID": ids, "Eta": values["eta"], "Phi": values["phi"]}
    tower = common_leaves | {"ET": values["pt"], "E": values["E"]}
    branches = {
        "EFlowTrack": (
            is_charged,
            common_leaves | {"PT": values["pt"], "PID": pid, "Charge": jets.features["charge"]},
        ),
        "EFlowPhoton": (~is_charged & (pid == 22), tower),
        "EFlowNeutralHadron": (~is_charged & (pid != 22), tower),
        "Tower": (is_charged, tower | {"fUniqueID": ids + 200_000}),
    }
    columns = {
        name: ak.zip({leaf: events.group_particles(column, selection) for leaf, column in leaves.items()})
        for name, (selection, leaves) in branches.items()
    }
    references = ak.zip({"refs": samples.to_jagged(jets, ids)}, depth_limit=1)
    leaves = {"PT": jets.kinematics()["jet_pt"], "Constituents": references}
    return columns | {"FatJet": events.group_jets(ak.zip(leaves, depth_limit=1))}


def build_edm4hep_columns(jets, links):
    events = EventGrouping(jets)
    names = ("energy", "momentum.x", "momentum.y", "momentum.z")
    columns = {
        f"ReconstructedParticles.{name}": events.group_particles(values)
        for name, values in zip(names, jets.p4.T, strict=True)
    }
    columns |= {
        f"Jet.{name}": events.group_jets(values) for name, values in zip(names, jets.totals.T, strict=True)
    }
    event_starts = np.searchsorted(
        events.event_index, np.repeat(np.arange(len(events.jets_per_event)), events.jets_per_event)
    )
    return columns | {
        "Jet.particles_begin": events.group_jets(jets.offsets[:-1] - event_starts),
        "Jet.particles_end": events.group_jets(jets.offsets[1:] - event_starts),
        f"{links}.index": events.get_link_indices(),
    }


def compute_relative_coordinates(jets):
    """Δη, Δφ and pT of the constituents, and the per-jet values."""
    values = to_polar(jets)
    axis = jets.kinematics()
    dphi = np.angle(np.exp(1j * (values["phi"] - axis["jet_phi"].repeat(jets.counts))))
    deta = values["eta"] - axis["jet_eta"].repeat(jets.counts)
    jet_values = np.stack([axis[f"jet_{name}"] for name in ("pt", "eta", "mass", "nparticles")], 1)
    return deta.astype(np.float32), dphi.astype(np.float32), values["pt"], jet_values.astype(np.float32)


def _stack_padded(jets, *columns):
    return np.stack([to_padded(jets, values.astype(np.float32), 150) for values in columns], -1)


def write_jetnet(path, jets):
    deta, dphi, pt, jet_values = compute_relative_coordinates(jets)
    features = _stack_padded(jets, deta, dphi, pt / jet_values[:, 0].repeat(jets.counts), np.ones_like(pt))
    return write_h5(path, particle_features=features, jet_features=jet_values)


def write_omnilearn(path, jets):
    deta, dphi, pt, jet_values = compute_relative_coordinates(jets)
    energy = jets.p4[:, 0]
    fractions = (
        pt / jet_values[:, 0].repeat(jets.counts),
        jets.p4[:, 0] / jets.totals[:, 0].repeat(jets.counts),
    )
    logs = np.log1p(-fractions[0]), np.log(pt), np.log1p(-fractions[1]), np.log(energy)
    return write_h5(
        path,
        data=_stack_padded(jets, deta, dphi, *logs, np.hypot(deta, dphi)),
        jet=jet_values,
        pid=jets.labels,
    )


def write_omnilearned(path, jets, **columns):
    deta, dphi, pt, _ = compute_relative_coordinates(jets)
    data = _stack_padded(jets, deta, dphi, np.log(pt), np.log(jets.p4[:, 0]))
    return write_h5(path, **{"data": data, "pid": jets.labels} | columns)


def write_salt(path, jets, kinds=("flow", "tracks")):
    deta, dphi, pt, jet_values = compute_relative_coordinates(jets)
    angles = {"deta": deta, "dphi": dphi}
    fields = {
        "flow": angles | {"pt": 1000 * pt, "energy": 1000 * jets.p4[:, 0]},
        "tracks": angles | {"qOverP": -1e-3 / np.linalg.norm(jets.p4[:, 1:], axis=1), "d0": dphi},
    }
    valid = to_padded(jets, np.ones(len(pt), bool), 150)
    datasets = {
        kind: np.rec.fromarrays(
            [*(to_padded(jets, values, 150, np.nan) for values in fields[kind].values()), valid],
            names=[*fields[kind], "valid"],
        )
        for kind in kinds
    }
    values = (
        1000 * jet_values[:, 0],
        jet_values[:, 1],
        np.where(jets.labels, 1, 10),
        np.arange(len(jets)) // 2,
    )
    return write_h5(
        path, **datasets, jets=np.rec.fromarrays(values, names="pt,eta,R10TruthLabel_R22v1,eventNumber")
    )


def write_atlas_gz(path, jets):
    with (
        samples.write_atlas(path.with_suffix(""), jets).open("rb") as source,
        gzip.open(path, "wb", 1) as target,
    ):
        shutil.copyfileobj(source, target)
    path.with_suffix("").unlink()
    return path


def write_jetclass2(path, jets):
    columns = samples.build_weaver_columns(jets)
    truth = {
        name.replace("part_", "genpart_"): values[:, :3]
        for name, values in columns.items()
        if name != "label"
    }
    jet_values = {
        "jet_label": np.where(columns.pop("label"), 0, 161 + np.arange(len(jets)) % 27),
        "jet_sdmass": jets.counts,
    }
    return write_parquet(path, truth | columns | jet_values)


def write_lhc_olympics(path, jets):
    """Each event is a jet and its mirror image, at half the momentum."""
    values = to_polar(jets)
    leading = np.stack([to_padded(jets, values[name], 150) for name in ("pt", "eta", "phi")], -1).astype(
        float
    )
    mirrored = leading * [0.5, -1, 1] + [0, 0, np.pi] * (leading[..., :1] > 0)
    rows = np.c_[np.concatenate([mirrored, leading], 1).reshape(len(jets), -1), jets.labels]
    pd.DataFrame(rows).to_hdf(path, key="df")
    return path


EXPERIMENT_WRITERS = {
    "nanoaod.root": lambda path, jets: write_tree(path, build_nanoaod_columns(jets), "Events"),
    "pfnano_chs.root": lambda path, jets: write_tree(path, build_small_jet_columns(jets, False), "Events"),
    "pfnano_puppi.root": lambda path, jets: write_tree(path, build_small_jet_columns(jets, True), "Events"),
    "delphes.root": lambda path, jets: write_rntuple(path, build_delphes_columns(jets), "Delphes"),
    "edm4hep.root": lambda path, jets: write_tree(
        path, build_edm4hep_columns(jets, "_Jet_particles"), "events"
    ),
    "edm4hep_old.root": lambda path, jets: write_tree(path, build_edm4hep_columns(jets, "Jet#2"), "events"),
    "jetnet.hdf5": write_jetnet,
    "omnilearn.h5": write_omnilearn,
    "salt_flow.h5": write_salt,
    "salt_tracks.h5": lambda path, jets: write_salt(path, jets, ["tracks"]),
    "atlas.h5.gz": write_atlas_gz,
    "jetclass2.parquet": write_jetclass2,
}
