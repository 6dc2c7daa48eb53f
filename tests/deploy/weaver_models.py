"""A weaver data config, jets in its layout, and weaver-core's own loader and networks."""

import awkward as ak
import numpy as np
import torch
import yaml

import jettag
from jettag.data import keys
from jettag.deploy.weaver import import_weaver

LENGTH = 40  # shorter than some jets
VARIABLES = [
    ["pt_log", 1.7, 0.7],
    ["log_pt_fraction", -4.7, -0.7, -1, 2],
    ["part_deta", None],
    ["part_dphi", None],
]
CONFIG = {
    "selection": None,
    "new_variables": {
        "part_mask": "ak.ones_like(part_energy)",
        "pt_log": "np.log(np.hypot(part_px, part_py))",
        "log_pt_fraction": "pt_log - np.log(jet_pt)",
        "jet_isTop": "label",
        "jet_isQCD": "1-label",
    },
    "inputs": {
        "pf_points": {"length": LENGTH, "pad_mode": "wrap", "vars": VARIABLES[2:]},
        "pf_features": {"length": LENGTH, "pad_mode": "wrap", "vars": VARIABLES},
        "pf_vectors": {
            "length": LENGTH,
            "pad_mode": "wrap",
            "vars": [[f"part_{name}", None] for name in ("px", "py", "pz", "energy")],
        },
        "pf_mask": {"length": LENGTH, "vars": [["part_mask", None]]},
    },
    "labels": {"type": "simple", "value": ["jet_isTop", "jet_isQCD"]},
    "observers": ["jet_pt"],
    "weights": None,
}
SMALL_TRANSFORMER = {"embed_dims": (16, 24, 16), "pair_embed_dims": (8, 8), "num_heads": 4, "num_layers": 2}


def write_jets(directory):
    """Write bundled jets in JetClass's layout, some with fewer constituents than a neighbourhood."""
    jets = jettag.read_jets("demo:test", features=["pid", "charge"])[:48]
    particles = ak.zip(dict(zip(("energy", "px", "py", "pz"), jets.p4.T, strict=True)) | dict(jets.features))
    constituents = ak.unflatten(particles, jets.counts)
    # Neutral hadrons share a tower with a photon, and rounding would break the ties.
    constituents = constituents[constituents.pid != 130]
    constituents = constituents[ak.local_index(constituents) < np.r_[1, 2, 5, 16, 17, np.full(43, 200)]]

    def compute_angles(momenta):
        return np.arcsinh(momenta["pz"] / np.hypot(momenta["px"], momenta["py"])), np.arctan2(
            momenta["py"], momenta["px"]
        )

    total = {
        name: ak.sum(ak.values_astype(constituents[name], float), axis=1)
        for name in ("energy", "px", "py", "pz")
    }
    (eta, phi) = compute_angles(constituents)
    (jet_eta, jet_phi) = compute_angles(total)
    code = abs(constituents.pid)
    charged = constituents.charge != 0
    columns = {f"part_{name}": constituents[name] for name in ("energy", "px", "py", "pz", "charge")}
    columns |= {
        "part_deta": (eta - jet_eta) * np.sign(jet_eta),
        "part_dphi": (phi - jet_phi + np.pi) % (2 * np.pi) - np.pi,
    }
    columns |= {"part_isChargedHadron": charged & (code > 13), "part_isNeutralHadron": ~charged & (eta > 0)}
    columns |= {
        f"part_is{name}": code == pid for name, pid in (("Photon", 22), ("Electron", 11), ("Muon", 13))
    }
    for name in ("d0", "dz"):
        columns[f"part_{name}val"] = charged * 0.1 * np.sin(50 * eta)
        columns[f"part_{name}err"] = charged * (0.02 + abs(phi) / 50)
    columns |= {"jet_pt": np.hypot(total["px"], total["py"]), "jet_energy": total["energy"]}
    # As in real files, the stored jet is not exactly the sum of its constituents.
    columns |= {name: 1.05 * columns[name] for name in ("jet_pt", "jet_energy")}
    columns["part_deta"] = columns["part_deta"] + 0.01
    columns = {name: ak.values_astype(values, np.float32) for name, values in columns.items()}
    path = directory / "jets.parquet"
    ak.to_parquet(ak.Array(columns | {"label": jets.labels}), path)
    return path


def build_weaver_inputs(config, file):
    from weaver.utils.data.config import DataConfig
    from weaver.utils.data.preprocess import _build_new_variables
    from weaver.utils.dataset import _finalize_inputs

    options = yaml.safe_load(config.read_text()) | {"observers": None}
    options["labels"] = {"type": "custom", "value": {"truth": "jet_energy"}}
    data = DataConfig(print_info=False, **options)
    arrays = _finalize_inputs(_build_new_variables(ak.from_parquet(file), data.var_funcs), data)
    inputs = {name.removeprefix("_pf_"): torch.tensor(arrays[name]) for name in arrays if "_pf_" in name}
    return inputs | {"mask": inputs["mask"].bool()}


def write_data_config(tmp_path, config=CONFIG):
    (tmp_path / "data.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return tmp_path / "data.yaml"


def perturb_weights(network):
    """Add noise, so that weights initialised to zero or one cannot hide a wrong mapping."""
    for values in network.state_dict().values():
        if values.is_floating_point():
            values += 0.1 * torch.randn_like(values)
    return network.eval()


def build_particlenet(features=4, classes=2, **options):
    from weaver.nn.model.ParticleNet import ParticleNet

    torch.manual_seed(0)
    return perturb_weights(ParticleNet(features, classes, **{"trim": False} | options))


def build_transformer(**options):
    from weaver.nn.model.ParticleTransformer import ParticleTransformer

    torch.manual_seed(0)
    return perturb_weights(ParticleTransformer(4, 2, **SMALL_TRANSFORMER | options))


def import_state(tmp_path, state, *options):
    torch.save(state, tmp_path / "net.pt")
    import_weaver(
        tmp_path / "net.pt", write_data_config(tmp_path), options, out=tmp_path / "model.safetensors"
    )
    return tmp_path / "model.safetensors"


def compute_weaver_logits(network, config, file):
    inputs = build_weaver_inputs(config, file)
    names = (
        ("points", "features", "mask") if hasattr(network, "edge_convs") else ("features", "vectors", "mask")
    )
    with torch.no_grad():
        return network(*map(inputs.get, names)).numpy()


def compute_features(tagger, jets):
    """Return the standardised features (constituents, features) that the network receives."""
    scalars = tagger.card.build_batch(jets)[keys.SCALARS].numpy()
    return scalars[scalars[:, 1] == 0, 2:]
