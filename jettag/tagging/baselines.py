"""The constituent features of the baseline networks: from a weaver data config, or the standard ones."""

from typing import Any

from jettag.config.overrides import apply_overrides
from jettag.reading.column_mapping import MOMENTUM_KEYS
from jettag.tagging.weaver_config import read_weaver_config, translate_weaver_config

BASELINES = ("part", "particlenet", "lgatr-slim")
# The kinematic features of the Particle Transformer paper. The first two are ParticleNet's coordinates.
STANDARD_FEATURES = {
    "deta": {"value": "part_deta", "center": 0, "scale": 1},
    "dphi": {"value": "part_dphi", "center": 0, "scale": 1},
    "delta_r": "hypot(part_deta, part_dphi)",
    "log_pt": "log(part_pt)",
    "log_energy": "log(part_energy)",
    "log_pt_fraction": "log(part_pt / jet_pt)",
    "log_energy_fraction": "log(part_energy / jet_energy)",
}


def complete_features(tree: dict[str, Any]) -> dict[str, Any]:
    """Add to an unvalidated config the keys of `data.weaver`, or else a baseline's standard features."""
    data, model, preprocessing = (_get_section(tree, key) for key in ("data", "model", "preprocessing"))
    features = preprocessing.get("features")
    adds_standard_features = False
    if model.get("name") in BASELINES:
        model = dict(model)
        adds_standard_features = model.pop("standard_features", not features)
        tree = tree | {"model": model}
    point_indices = None
    if path := data.get("weaver"):
        has_momenta = any(map(_get_section(data, "columns").get, MOMENTUM_KEYS))
        config = read_weaver_config(str(path))
        tree = apply_overrides(translate_weaver_config(config, path, has_momenta=has_momenta), tree)
        point_indices = None if features else config.point_indices
    elif adds_standard_features and not tree.get("start_from") and isinstance(features or {}, dict):
        tree = tree | {"preprocessing": preprocessing | {"features": STANDARD_FEATURES | (features or {})}}
        point_indices = [0, 1]
    if point_indices and model.get("name") == "particlenet":
        return tree | {"model": {"points": point_indices} | model}
    return tree


def _get_section(tree: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the section `key`, or {} if it is absent or invalid, which validation reports later."""
    return section if isinstance(section := tree.get(key), dict) else {}
