"""The steps before training: completing the config, opening its data, and fitting the model card to it."""

from typing import Any

import numpy as np

from jettag.data.pipeline import derive_inputs, get_pipeline
from jettag.data.preprocessing import Preprocessing
from jettag.datasets.shard import HASHES
from jettag.datasets.splits import Splits
from jettag.errors import JettagError, format_option
from jettag.inference.domain_check import get_clustering_radius
from jettag.inference.model_card import ModelCard, merge_training_records
from jettag.inference.targets import MAX_CONSTITUENT_CLASSES, ConstituentTarget, Target
from jettag.models.ensemble import MultiStreamConfig
from jettag.reading.samples import Samples
from jettag.tagging.baselines import complete_features
from jettag.tagging.domain import record_domain
from jettag.tagging.inputs import TrainingInputs
from jettag.tagging.loss_weights import fit_loss_weights
from jettag.tagging.pretrained import ModelLoader


def complete_config_tree(tree: dict[str, Any], loader: ModelLoader) -> dict[str, Any]:
    """Add to an unvalidated config what comes from a weaver data config, pretrained models or custom code."""
    tree = _inherit_from_parent(complete_features(tree), loader)
    if loader.builders and isinstance(model := tree.get("model", {}), dict):
        if model.get("name", "own") != "own" and not (tree.get("distil") or tree.get("streams")):
            option = format_option("network", "FILE")
            raise JettagError(f"The config's model is `{model['name']}`. Remove model.name, or {option}.")
        return tree | {"model": {"name": "own"} | model}
    return tree


def _inherit_from_parent(tree: dict[str, Any], loader: ModelLoader) -> dict[str, Any]:
    """Take the network and preprocessing that `tree` leaves unset from `start_from` or `streams`."""
    if not isinstance(preprocessing := tree.get("preprocessing", {}), dict):
        return tree
    if "model" in tree and {"masses", "features"} <= set(preprocessing):  # complete, as run.json is
        return tree
    if isinstance(tree.get("start_from"), str):
        parent = loader.read(tree["start_from"])
        targets = parent.card.model_dump(include={"targets", "constituent_targets", "pair_targets"})
        defaults = {"model": parent.config} | targets
    elif isinstance(tree.get("streams"), dict) and tree["streams"]:
        streams = list(loader.read_streams(tree["streams"]).values())
        if len(streams) < 2:
            raise JettagError("`streams` needs two or more models.")
        parent = streams[0]
        defaults = {"model": MultiStreamConfig(members=[stream.config for stream in streams])}
    else:
        return tree
    return defaults | tree | {"preprocessing": parent.card.preprocessing.dump_encoding() | preprocessing}


def fit_model_card(inputs: TrainingInputs, splits: Splits) -> ModelCard:
    """Return the card of the model to train, with the statistics of its inputs and targets."""
    config, pretrained = inputs.config, inputs.pretrained
    if not splits.classes and config.train.select in ("accuracy", "auc"):
        raise JettagError(f"The jets have no classes, so no {config.train.select}. Set train.select=loss.")
    preprocessing = inputs.preprocessing
    sample = splits.read_fit_sample()
    columns = splits.files["train"][0].build_saved_mapping()
    if isinstance(config.data.find_inputs("train"), Samples):  # a process's weight is not that of other files
        columns = columns.model_copy(update={"weight": config.data.columns.weight})
    card = ModelCard(
        preprocessing=preprocessing.fit_statistics(derive_inputs(sample, preprocessing)),
        classes=splits.classes,
        pt_range=splits.pt_range,
        columns=columns,
        **merge_training_records(splits.train.read_array(HASHES)[:, 0], pretrained.ancestor_cards),
        observers=config.data.observers,
        targets={name: _fit_target(name, target, splits) for name, target in config.targets.items()},
        constituent_targets={
            name: _count_classes(name, target, splits, preprocessing)
            for name, target in config.constituent_targets.items()
        },
        pair_targets=config.pair_targets,
    )
    card = fit_loss_weights(card, sample)
    radii = set(map(get_clustering_radius, splits.files["train"]))
    return record_domain(card, sample, radii.pop() if len(radii) == 1 else None)


def _fit_target(name: str, target: Target, splits: Splits) -> Target:
    for split in (splits.train, splits.val):
        if not np.isfinite(split.dataset.columns[target.value][split.rows]).any():
            raise JettagError(f"{split.name}: targets.{name}, `{target.value}`, is finite for no jet.")
    values = splits.train.dataset.columns[target.value][splits.fit_rows]
    return target.fit_scaling(values[np.isfinite(values)])


def _count_classes(
    name: str, target: ConstituentTarget, splits: Splits, preprocessing: Preprocessing
) -> ConstituentTarget:
    """Return `target` with its number of classes. Every jet is checked, so none fails in training."""
    pipeline = get_pipeline(preprocessing)
    max_label = -1.0
    for dataset in {splits.train.dataset, splits.val.dataset}:
        for jets in map(dataset.take, dataset.list_chunks()):
            labels = pipeline.evaluate(jets, pipeline.get_variables([target.value])).features[target.value]
            labels = labels[np.isfinite(labels) & (labels >= 0)]
            are_integers = (labels == np.floor(labels)).all()
            max_label = max(max_label, labels.max(initial=-1) if are_integers else np.inf)
    class_limit = target.classes or MAX_CONSTITUENT_CLASSES
    if not 1 <= max_label < class_limit:
        raise JettagError(
            f"constituent_targets.{name}: `{target.value}` must give two or more whole numbers from 0 to "
            f"{class_limit - 1}, or a negative one for no class. Use an expression like `abs(pid) == 11`."
        )
    return target.model_copy(update={"classes": target.classes or int(max_label) + 1})
