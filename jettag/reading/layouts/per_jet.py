"""The published layouts with a row for each jet. To add one, write a proposer and list it at the end."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jettag.data.classes import FTAG_CLASSES, JETCLASS_CLASSES, TOP_CLASSES
from jettag.expressions.parser import quote_name
from jettag.io.table import Table
from jettag.reading.column_mapping import ColumnMapping, LabelValue
from jettag.reading.layouts.jetclass2 import JETCLASS2_CLASSES
from jettag.reading.layouts.layout import Layout, LayoutKind, LayoutProposer
from jettag.reading.layouts.vectors import CARTESIAN_ORDER, find_momentum_columns, map_components

QUARK_GLUON_CLASSES = ("gluon", "quark")
OMNILEARNED_FIRST_SAMPLE_ID = 200
MAX_LOG_PT = 16  # 9 TeV in MeV
MAX_LOG_FILL_VALUE = -50  # a lower ln pT, such as -999, is padding
# ATLAS's truth label columns, with the stored values of each class as in atlas-ftag-tools.
SALT_LABELS: dict[str, dict[str, LabelValue]] = {
    "R10TruthLabel_R22v1": {"qcd": 10, "top": [1, 6, 7], "Hbb": 11, "Hcc": 12, "Wqq": 2},
    "HadronConeExclTruthLabelID": {"light": 0, "c": 4, "b": 5, "tau": 15},
}


def get_row_shape(table: Table, name: str) -> tuple[int, ...]:
    """Return the shape of one row of the column `name`, or () if it is absent or ragged."""
    return tuple(getattr(table.read_first_row(name), "shape", ())[1:]) if table.has_columns(name) else ()


def _propose_top_tagging(table: Table) -> Iterator[Layout]:
    if table.has_columns("E_*", "PX_*", "PY_*", "PZ_*"):
        label = table.find_first("is_signal_new", "is_signal")
        columns = ColumnMapping(energy="E_*", px="PX_*", py="PY_*", pz="PZ_*", label=label)
        yield Layout("Top-Tagging", columns, TOP_CLASSES)


def _propose_lorentznet(table: Table) -> Iterator[Layout]:
    if not table.has_columns("Pmu"):
        return
    row = table.read_first_row("Pmu")
    tail = row[:, -2:] if isinstance(row, np.ndarray) and row.ndim == 3 else np.empty(0)
    has_beams = tail.shape == (1, 2, 4) and not tail[..., 1:3].any() and tail[0, 0, 3] == -tail[0, 1, 3] != 0
    columns = ColumnMapping(
        **map_components("Pmu"),
        count=table.find_first("Nobj"),
        beams=2 if has_beams else None,
        label=table.find_first("is_signal"),
    )
    mask = "label" if table.has_columns("label") and table.read_first_row("label").ndim == 2 else None
    yield Layout("LorentzNet/PELICAN", columns, TOP_CLASSES, classes_are_default=True, padding_mask=mask)


def _propose_lgatr(table: Table) -> Iterator[Layout]:
    if table.has_columns("kinematics"):
        columns = ColumnMapping(**map_components("kinematics"), label=table.find_first("labels"))
        yield Layout("L-GATr", columns, TOP_CLASSES, classes_are_default=True)


def _propose_weaver(table: Table) -> Iterator[Layout]:
    if not (momenta := find_momentum_columns(table, "part_")):
        return
    layout = Layout(
        "weaver",
        ColumnMapping(**momenta),
        stored_pt=table.find_first("jet_pt"),
        stored_count=table.find_first("jet_nparticles"),
        may_be_positions=momenta.get("px") == "part_x",
    )
    has_label = table.has_columns("label")
    one_hot_count = sum(name.lower().startswith("label_") for name in table.names)
    label = None if has_label else table.find_first("jet_label")
    if one_hot_count > 1 or (one_hot_count and not has_label):
        label = "label_*"
        classes = tuple(name for name in JETCLASS_CLASSES if table.has_columns(f"label_{name}"))
        if len(classes) == one_hot_count:
            layout = replace(layout, name="JetClass", classes=classes)
    elif label and table.has_columns("jet_sdmass"):
        layout = replace(layout, name="JetClass-II", classes=JETCLASS2_CLASSES)
    else:
        layout = replace(layout, classes=TOP_CLASSES, classes_are_default=True)
    yield replace(layout, columns=ColumnMapping(**momenta, label=label))


def _propose_energyflow(table: Table) -> Iterator[Layout]:
    """The name `X` is common, so check that it holds (pT, rapidity, φ, PDG id)."""
    if get_row_shape(table, "X")[1:] == (4,):
        _, rapidity, phi, pid = np.nan_to_num(np.asarray(table.read_first_row("X"))).reshape(-1, 4).T
        if (abs(rapidity) < 10).all() and (abs(phi) < 4 * np.pi).all() and (pid == pid.round()).all():
            momenta = map_components("X", ("pt", "rapidity", "phi"))
            columns = ColumnMapping(**momenta, label=table.find_first("y"))
            yield Layout("EnergyFlow", columns, QUARK_GLUON_CLASSES, standard_features={"pid": "X[3]"})


def _propose_atlas(table: Table) -> Iterator[Layout]:
    if momenta := find_momentum_columns(table, "fjet_clus_"):
        weight = table.find_first("training_weights", "weights")
        columns = ColumnMapping(**momenta, units="MeV", label=table.find_first("labels"), weight=weight)
        yield Layout("ATLAS open data", columns, TOP_CLASSES, stored_pt=table.find_first("fjet_pt"))


def _propose_jetnet(table: Table) -> Iterator[Layout]:
    """The jet's azimuth is not stored. The jetnet package prepends the jet type to the jet features."""
    particle_shape = get_row_shape(table, "particle_features")
    jet_shape = get_row_shape(table, "jet_features")
    if particle_shape[1:] in ((3,), (4,)) and jet_shape in ((4,), (5,)):
        pt_index = jet_shape[0] - 4
        columns = ColumnMapping(
            pt=f"particle_features[2] * jet_features[{pt_index}]",
            eta=f"particle_features[0] + jet_features[{pt_index + 1}]",
            phi="particle_features[1]",
        )
        mask = "particle_features[3]" if particle_shape[1] == 4 else None
        yield Layout("JetNet", columns, padding_mask=mask, stored_pt=f"jet_features[{pt_index}]", prefixes=())


def _find_omnilearn_truth(table: Table) -> dict[str, Any]:
    """`pid` is the label. From OMNILEARNED_FIRST_SAMPLE_ID on, it identifies a sample and not a class."""
    has_classes = table.has_columns("pid") and np.all(
        np.asarray(table.read_first_row("pid")) < OMNILEARNED_FIRST_SAMPLE_ID
    )
    return {"label": "pid" if has_classes else None, "weight": table.find_first("weights")}


def map_log_features(table: Table, name: str) -> dict[str, Any]:
    """Return the momentum keys if the array `name` begins with Δη, Δφ, ln pT and ln E, and otherwise {}."""
    shape = get_row_shape(table, name)
    if len(shape) != 2 or shape[1] < 4:
        return {}
    sample = np.asarray(next(table.iter_blocks([name], 16))[name])
    slots = np.nan_to_num(sample[..., :4]).reshape(-1, 4)
    deta, _, log_pt, log_energy = slots[slots[:, 2] > MAX_LOG_FILL_VALUE].T
    log_cosh_eta = log_energy - log_pt
    is_plausible = (abs(deta) < 4) & (log_cosh_eta > -0.01) & (log_cosh_eta < 8) & (log_pt < MAX_LOG_PT)
    if not (is_plausible.all() and (log_pt.max(initial=0) > 0 or not len(sample))):
        return {}
    columns = map_components(name, ("deta", "phi", "pt", "energy"))
    pt = "exp({pt}) * (({pt} != 0) | ({energy} != 0)) * ({pt} > {fill})".format(
        **columns, fill=MAX_LOG_FILL_VALUE
    )
    return columns | {"pt": pt, "energy": f"exp({columns['energy']})"}


def _propose_omnilearned(table: Table) -> Iterator[Layout]:
    if momenta := map_log_features(table, "data"):
        columns = ColumnMapping(**momenta, **_find_omnilearn_truth(table))
        yield Layout("OmniLearned", columns, TOP_CLASSES, classes_are_default=True, prefixes=())


def _propose_omnilearn(table: Table) -> Iterator[Layout]:
    """`data` begins with Δη, Δφ, ln(1 - pT / jet pT) and ln pT, and `jet` with pT and η."""
    shape = get_row_shape(table, "data")
    if len(shape) != 2 or shape[1] < 7 or len(get_row_shape(table, "jet")) != 1:
        return
    if (np.asarray(table.read_first_row("data[2]")) > 0).any():  # OmniLearned's ln pT
        return
    pt = "exp(data[3]) * ((data[2] != 0) | (data[3] != 0))"
    features = ("charge", "ischargedhadron", "isneutralhadron", "isphoton", "iselectron", "ismuon")
    is_jetclass = get_row_shape(table, "pid") == (len(JETCLASS_CLASSES),)
    yield Layout(
        "OmniLearn",
        ColumnMapping(pt=pt, eta="data[0] + jet[1]", phi="data[1]", **_find_omnilearn_truth(table)),
        JETCLASS_CLASSES if is_jetclass else TOP_CLASSES,
        classes_are_default=not is_jetclass,
        stored_pt="jet[0]",
        prefixes=(),
        standard_features={
            name: f"data[{index}]" for index, name in enumerate(features, 7) if shape[1] >= 13
        },
    )


def _find_salt_labels(table: Table, jet_prefix: str) -> tuple[str | None, dict[str, LabelValue]]:
    """Return the label column and the stored values of each class, with the flavours in our order."""
    indices = [
        column for name in ("flavour_label", "class_label") if (column := table.find_first(jet_prefix + name))
    ]
    for column in indices:
        values: dict[str, LabelValue] = {
            name: value for value, name in enumerate(table.get_value_names(column))
        }
        flavours = {ours: values.pop(name) for name, ours in FTAG_CLASSES.items() if name in values}
        if flavours or values:
            return column, flavours | values
    truth = next((name for name in SALT_LABELS if table.has_columns(jet_prefix + name)), None)
    return (jet_prefix + truth, SALT_LABELS[truth]) if truth else (next(iter(indices), None), {})


def _propose_salt(table: Table) -> Iterator[Layout]:
    """Propose each dataset with angles from the jet axis. Tracks omit neutrals, so `flow` comes first.

    Copies in flat formats have `_` instead of `.`, and are told from other ntuples by ATLAS's field names.
    """
    is_flat_copy = table.find_first("jets_pt_btagJes", *(f"jets_{name}" for name in SALT_LABELS))
    separator = "_" if is_flat_copy else "."
    jets = f"jets{separator}"
    if not (jet_eta := table.find_first(f"{jets}eta", f"{jets}eta_btagJes")):
        return
    jet_phi = table.find_first(f"{jets}phi") or "0"
    jet_pt = table.find_first(f"{jets}pt", f"{jets}pt_btagJes")
    reference_pt = table.find_first(f"{jets}pt_btagJes") or jet_pt  # the denominator of `ptfrac`
    label, class_values = _find_salt_labels(table, jets)
    prefixes = [
        name.removesuffix("deta") for name in table.names if name.endswith("deta") and separator in name
    ]
    prefixes.sort(key=lambda prefix: ("truth" in prefix, "flow" not in prefix, len(prefix)))
    for index, prefix in enumerate(prefixes):
        dataset = prefix.rstrip("_") if is_flat_copy else prefix.partition(".")[0]
        fields = ("pt", "ptfrac", "qOverP", "deta", "dphi", "energy")
        stored = {name: quote_name(prefix + name) for name in fields}
        eta = f"{stored['deta']} + {jet_eta}"
        track_pt = f"1 / abs({stored['qOverP']}) / cosh({eta})"
        pt = table.find_first(stored["pt"], f"{stored['ptfrac']} * {reference_pt}", track_pt)
        if not (pt and table.has_columns(stored["dphi"])):
            continue
        columns = ColumnMapping(
            pt=pt,
            eta=eta,
            phi=f"{stored['dphi']} + {jet_phi}",
            energy=table.find_first(stored["energy"]),
            units="MeV",
            label=label,
            allow_empty=None if "flow" in dataset else True,
            label_values=[*class_values.values()] or None,
        )
        charge = table.find_first(f"sign({stored['qOverP']})")
        yield Layout(
            "salt",
            columns,
            tuple(class_values),
            kind=LayoutKind.SALT,
            particle_collection=dataset,
            needs_selection=index > 0,
            stored_pt=jet_pt if "flow" in dataset else None,
            padding_mask=table.find_first(f"{dataset}{separator}valid"),
            prefixes=(prefix, dataset + separator),
            jet_prefix=jets,
            standard_features={"charge": charge} if charge else {},
        )


def _propose_p4_array(table: Table) -> Iterator[Layout]:
    """An array of (jets, 4, slots) is tried with the energy first, and last as in weaver."""
    if not table.has_columns("p4"):
        return
    shape = get_row_shape(table, "p4")
    readings = [map_components("p4")]
    if len(shape) == 2 and shape[0] == 4 != shape[1]:
        readings = [
            map_components("p4", order, 1) for order in (CARTESIAN_ORDER, ("px", "py", "pz", "energy"))
        ]
    for momenta in readings:
        yield Layout("four-vectors", ColumnMapping(**momenta), stored_pt=table.find_first("jet_pt"))


PER_JET_PROPOSERS: list[LayoutProposer] = [
    _propose_top_tagging,
    _propose_lorentznet,
    _propose_lgatr,
    _propose_weaver,
    _propose_atlas,
    _propose_energyflow,
    _propose_jetnet,
    _propose_omnilearn,
    _propose_omnilearned,
    _propose_salt,
    _propose_p4_array,
]
