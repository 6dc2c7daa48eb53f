"""Upgrade the configs, model headers and checkpoint headers of earlier formats when they are read.

One version number covers run.json, model files and checkpoints:

1. jettag 0.1.0.
2. jettag 0.2.0. Its run.json has no version, and its tensor files still record 1.
3. Every file records its version as `format_version`.

To change a format, increment FORMAT_VERSION, append a step to MIGRATIONS, and store a run of the previous
format under tests/stored. To change a shipped config, first copy it to configs/vN, where N is the previous
version. A step returns a new dict, and holds the constants that it needs, so that it never changes.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jettag.config.loading import SHIPPED_CONFIG_DIRECTORY, list_shipped_configs
from jettag.errors import JettagError

FORMAT_VERSION = 3

JsonObject = dict[str, Any]
FileKind = Literal["model", "checkpoint"]


class UnsupportedVersionError(JettagError):
    """A file is intact, but has the format of a later release."""


class Migration(NamedTuple):
    """A step that upgrades one kind of content from every format before `version`.

    A config step also receives the unvalidated config of the command that resumes a run, so it must keep the
    values that are already set, and pass invalid ones through.
    """

    version: int
    kind: Literal["config"] | FileKind
    apply: Callable[[JsonObject], JsonObject]


def _set_v1_training_options(config: JsonObject) -> JsonObject:
    """Select the splits, class fractions and decorrelation ramp with which 0.1.0 trained a tagger."""
    if config.get("task") != "tagging" or not isinstance(config.get("data"), dict):
        return config
    data_defaults = {
        "split_by": "jet",
        "drop_duplicates": False,
        "class_shares": "weights",
        "fingerprint": "sha256",
        "prefer_stored": True,
        "inherit_truth": True,
    }
    defaults = {"decorrelation_ramp": "steps", "calibrate_mistag": False}
    return defaults | config | {"data": data_defaults | config["data"]}


def _map_v1_features_to_stored_columns(header: JsonObject) -> JsonObject:
    """Read a feature such as `part_deta` from the file, as 0.1.0 did, instead of computing it."""
    if header.get("config", {}).get("task") != "tagging":
        return header
    computed = {f"part_{name}" for name in ("energy", "px", "py", "pz", "pt", "eta", "phi", "deta", "dphi")}
    features = header["preprocessing"]["features"]
    stored = {name: f"stored.{name}" for name in features if name.lower() in computed}
    columns = header.get("columns", {})
    return header | {"columns": columns | {"features": stored | columns.get("features", {})}}


def _move_cuts_to_preprocessing(header: JsonObject) -> JsonObject:
    """Split `columns.mask`, into which 0.2.0 merged the constituent cuts as `((MASK) > 0) and (CUT) ...`."""
    config = header.get("config", {})
    mask = header.get("columns", {}).get("mask")
    own_mask = config.get("data", {}).get("columns", {}).get("mask")
    if config.get("task") != "tagging" or not isinstance(mask, str):
        return header
    cuts: list[str] = []
    while mask and mask != own_mask and (terms := _split_conjunction(mask)):
        # Fine-tuning wrapped the parent's mask again.
        wrapped = re.fullmatch(r"(\(.*\)) > 0", terms[0], re.DOTALL)
        inner_masks = _split_conjunction(wrapped[1]) if wrapped and len(terms) > 1 else []
        mask = inner_masks[0] if inner_masks else None
        cuts = terms[bool(mask) :] + cuts
    columns = header["columns"] | {"mask": mask}
    return header | {"columns": columns, "preprocessing": header["preprocessing"] | {"cuts": cuts}}


def _split_conjunction(text: str) -> list[str]:
    """Return the terms of `(A) and (B) ...`, or [] if `text` has another form."""
    terms = []
    start = depth = 0
    for token in re.finditer(r"""`[^`]*`|'[^']*'|"[^"]*"|[()]""", text):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if token[0] == ")" and depth == 0:
            terms.append(text[start + 1 : token.start()])
            start = token.end() + len(" and ")
    return terms if " and ".join(f"({term})" for term in terms) == text else []


def _declare_special_column_names(header: JsonObject) -> JsonObject:
    """Let the reader evaluate an expression with a name such as `tracks/d0`, which may not be a division."""
    if header.get("config", {}).get("task") != "tagging":
        return header

    def declare(inputs: JsonObject) -> JsonObject:
        features = inputs.get("features", {}) | inputs.get("jet_features", {})
        texts = [*inputs.get("cuts", ()), *(item.get("value") or name for name, item in features.items())]
        texts = [text for text in texts if not re.search(r"\b(part|jet)_|`", text)]
        return inputs | {
            "definitions": {text: f"`{text}`" for text in texts if re.search(r"\w/[^\W\d]", text)}
        }

    preprocessing = declare(header["preprocessing"])
    collections = {name: declare(inputs) for name, inputs in preprocessing.get("collections", {}).items()}
    return header | {"preprocessing": preprocessing | {"collections": collections}}


def _disable_drone_smoother(config: JsonObject) -> JsonObject:
    """Select the local fit, which was the meaning of `model.fit` without `model.smoother`."""
    model = config.get("model")
    if config.get("task") != "drone" or not (isinstance(model, dict) and "fit" in model):
        return config
    return config | {"model": {"smoother": False} | model}


def _match_duplicates_exactly(config: JsonObject) -> JsonObject:
    """Keep the training jets of 0.2.0, which recognised only bit-identical copies in other splits."""
    if config.get("task") != "tagging" or not isinstance(config.get("data"), dict):
        return config
    return config | {"data": {"duplicate_match": "exact"} | config["data"]}


def _is_weaver_network(model: JsonObject) -> bool:
    if "members" in model:
        return all(map(_is_weaver_network, model["members"]))
    return model.get("name") in ("particlenet", "part")


def _read_weaver_names_from_file(header: JsonObject) -> JsonObject:
    """Give a network that weaver trained the file's own kinematics, and weaver's clipping of infinities."""
    config = header.get("config", {})
    is_trained_by_jettag = "data" in config or header.get("trained_on")
    if config.get("task") != "tagging" or is_trained_by_jettag or not _is_weaver_network(config["model"]):
        return header
    columns = header.get("columns", {})
    momenta = "|energy|px|py|pz" if columns.get("px") else ""
    pattern = rf"(?<![\w.`])(jet_(pt|eta|phi|mass|energy|nparticles)|part_(pt|d?eta|d?phi{momenta}))(?![\w.])"

    def add_prefix(expression: str) -> str:
        return re.sub(pattern, r"file.\g<0>", expression)

    features = {}
    for name, feature in header["preprocessing"]["features"].items():
        value = add_prefix(feature["value"])
        is_clipped = isinstance(feature["clip"], list)
        features[name] = feature | {"value": f"clip({value}, -1e30, 1e30)" if is_clipped else value}
    return header | {
        "preprocessing": header["preprocessing"] | {"features": features},
        "columns": columns
        | {"mask": columns.get("mask") and add_prefix(columns["mask"]), "ntuple_puppi": False},
        "observers": list(map(add_prefix, header.get("observers", ()))),
    }


def _allow_out_of_domain(config: JsonObject) -> JsonObject:
    """Skip the domain checks of a run's teachers, validation jets and test jets, which 0.2.0 did not make."""
    return {"allow_out_of_domain": True} | config if config.get("task") == "tagging" else config


def _keep_v2_jets(config: JsonObject) -> JsonObject:
    """Keep the inputs of 0.2.0, and its jets: none without tracks, and ATLAS's tops of truth label 1."""
    if config.get("task") != "tagging" or not isinstance(data := config.get("data"), dict):
        return config
    defaults = dict.fromkeys(("ntuple_puppi", "correct_dz_error", "allow_empty", "all_top_labels"), False)
    return config | {"data": data | {"columns": defaults | (data.get("columns") or {})}}


def _keep_v2_inputs(header: JsonObject) -> JsonObject:
    """Give a model that jettag trained no `part_puppiWeight`, and CMS's `dzErr` without cosh η."""
    config = header.get("config", {})
    if config.get("task") != "tagging" or not ("data" in config or header.get("trained_on")):
        return header
    if header.get("domains"):  # only the shipped weights, whose simulated inputs equal the corrected ones
        return header
    columns = header.get("columns", {})
    uses_dz_error = "dzerr" in str([header["preprocessing"], columns]).lower()
    defaults = {"ntuple_puppi": False} | ({"correct_dz_error": False} if uses_dz_error else {})
    return header | {"columns": defaults | columns}


MIGRATIONS = (
    Migration(2, "config", _set_v1_training_options),
    Migration(2, "model", _map_v1_features_to_stored_columns),
    Migration(3, "config", _disable_drone_smoother),
    Migration(3, "model", _read_weaver_names_from_file),
    Migration(3, "model", _move_cuts_to_preprocessing),
    Migration(3, "model", _declare_special_column_names),
    Migration(3, "config", _match_duplicates_exactly),
    Migration(3, "config", _allow_out_of_domain),
    Migration(3, "config", _keep_v2_jets),
    Migration(3, "model", _keep_v2_inputs),
)


def parse_version(value: object, source: str | Path) -> int:
    """Return the `format_version` of the file `source` as an integer, if this release supports it."""
    if str(value) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise UnsupportedVersionError(
            f"{source}: has format_version {value}, and this jettag reads 1 to {FORMAT_VERSION}. Upgrade it."
        )
    return int(str(value))


def detect_run_version(record: JsonObject, source: str | Path = "run.json") -> int:
    """Return the format version of `record`, the content of a run.json."""
    if "format_version" in record:
        return parse_version(record["format_version"], source)
    return 2 if "average" in record["train"] else 1


def infer_folds_record(fold_record: JsonObject) -> JsonObject:
    """Return the run.json of a run with folds from that of one fold. 0.2.0 wrote it only at the end."""
    return fold_record | {"data": fold_record.get("data", {}) | {"fold": None}}


def migrate_config(config: JsonObject, version: int | None = None) -> JsonObject:
    """Upgrade `config` from `version`, and remove `format_version`. Omit `version` for a run.json."""
    migrated = _apply_migrations("config", config, version or detect_run_version(config))
    return {key: value for key, value in migrated.items() if key != "format_version"}


def migrate_header(kind: FileKind, header: JsonObject, recorded_version: int) -> JsonObject:
    """Upgrade the `header` of a model file or checkpoint whose metadata has `recorded_version`."""
    version = _detect_header_version(header) if recorded_version == 1 else recorded_version
    if "config" in header:
        header = header | {"config": migrate_config(header["config"], version)}
    return _apply_migrations(kind, header, version)


def restore_weaver_translation(config: JsonObject, saved_config: JsonObject, version: int) -> JsonObject:
    """Return the completed `config` that resumes a run of `version`, with the inputs that it started with.

    Before version 3, a weaver data config or an imported `start_from` model gave computed kinematics.
    """
    data = config.get("data")
    if version >= 3 or not isinstance(data, dict) or not (data.get("weaver") or config.get("start_from")):
        return config

    def restore_expressions(value: Any) -> Any:
        if isinstance(value, dict):
            return {restore_expressions(key): restore_expressions(child) for key, child in value.items()}
        if isinstance(value, list):
            return list(map(restore_expressions, value))
        if not isinstance(value, str):
            return value
        unclipped = re.sub(r"clip\((.*), -1e30, 1e30\)", r"\1", value, flags=re.DOTALL)
        return re.sub(r"(?<![\w.])file\.(?=(jet|part)_)", "", unclipped)

    restored = restore_expressions(config)
    if data.get("weaver"):  # the data config did not set these keys
        restored["data"]["columns"]["ntuple_puppi"] = saved_config["data"]["columns"].get("ntuple_puppi")
        if isinstance(model := restored.get("model"), dict) and "points" in model:
            model["points"] = saved_config["model"].get("points")
    return restored


def list_configs_of_version(version: int) -> dict[str, Path]:
    """Return the path of each shipped config, by name, as it was in format `version`."""
    paths = list_shipped_configs()
    for archived_version in reversed(range(version, FORMAT_VERSION)):
        paths |= {path.stem: path for path in SHIPPED_CONFIG_DIRECTORY.glob(f"v{archived_version}/*.yaml")}
    return paths


def _detect_header_version(header: JsonObject) -> int:
    """Distinguish versions 1 and 2, whose tensor files both record 1."""
    # `calibrate` of 0.2.0 wrote its own release number into an unmigrated copy of a 0.1.0 header. Such a
    # header lacks `trained_on`, which 0.2.0 wrote for every tagger.
    is_calibrated_v1 = "calibration" in header and "trained_on" not in header
    return 1 if header["versions"]["jettag"] == "0.1.0" or is_calibrated_v1 else 2


def _apply_migrations(kind: str, content: JsonObject, version: int) -> JsonObject:
    for migration in MIGRATIONS:
        if migration.kind == kind and version < migration.version:
            content = migration.apply(content)
    return content
