"""Convert a weaver checkpoint of ParticleNet or Particle Transformer into a jettag model file."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jettag.config.overrides import Overrides, apply_overrides
from jettag.config.schema import validate_config
from jettag.data.classes import JETCLASS_CLASSES, sort_background_first
from jettag.deploy.checkpoint import describe_checkpoint, read_state_dict
from jettag.errors import JettagError
from jettag.inference.model_card import ModelCard, TaggerFile, write_tagger
from jettag.models.base import JetNetwork, NetworkConfig
from jettag.models.particle_transformer import ParticleTransformerConfig
from jettag.models.particlenet import ParticleNetConfig
from jettag.reading.column_mapping import TRUTH_KEYS
from jettag.runtime.files import check_output
from jettag.storage.model_file import list_shipped_weights
from jettag.tagging.weaver_config import VECTOR_KEYS, WeaverConfig, read_weaver_config

Weights = dict[str, Tensor]
Fields = dict[str, Any]  # of a network config

JETCLASS_PT_RANGE = (500.0, 1000.0)
WRAPPER_PREFIX = re.compile(r"^(?:(?:module|mod|model|_orig_mod)\.)*")
# A checkpoint does not store the number of neighbours, but the layer widths identify a published network.
PUBLISHED_NEIGHBOURS: dict[object, int] = {((64,) * 3, (128,) * 3, (256,) * 3): 16, ((32,) * 3, (64,) * 3): 7}
# Substitutions from weaver's parameter names to jettag's, applied in order.
NAME_PATTERNS = {
    r"^(bn_fts|embed\.input_bn)\.": "input_norm.",
    r"^edge_convs\.": "blocks.",
    r"\.convs\.": ".layers.",
    r"\.bns\.(\d+)\.": r".layers.\1.norm.",
    r"\.sc\.": ".shortcut.",
    r"\.sc_bn\.": ".shortcut.norm.",
    r"^fusion_block\.0\.": "fusion.",
    r"^fusion_block\.1\.": "fusion.norm.",
    r"^fc\.(\d+)\.0\.": r"dense.\1.",
    r"^fc\.\d+\.": "output.",
    r"^embed\.embed\.": "embedding.",
    r"^pair_embed\.embed\.0\.": "pairs.norm.",
    r"^cls_blocks\.": "class_blocks.",
    r"^cls_token": "token",
    r"\.attn\.in_proj[._]": ".to_heads.",
    r"\.attn\.out_proj\.": ".from_heads.",
    r"\.pre_attn_norm\.": ".attention_norm.",
    r"\.post_attn_norm\.": ".attended_norm.",
    r"\.pre_fc_norm\.": ".mlp_norm.",
    r"\.post_fc_norm\.": ".hidden_norm.",
    r"\.fc1\.": ".widen.",
    r"\.fc1_g\.": ".gate.",
    r"\.fc2\.": ".narrow.",
    r"\.w_resid": ".keep",
}


def import_weaver(
    checkpoint: str | Path,
    data_config: str | Path,
    options: Overrides = (),
    *,
    out: str | Path,
    pt_range: tuple[float, float] = JETCLASS_PT_RANGE,
    overwrite: bool = False,
) -> None:
    """Convert weaver's `checkpoint` and its YAML `data_config` into the model file `out`.

    `options`, such as `neighbours=8`, set model keys that the checkpoint does not determine. `pt_range` is
    the pT range of the training jets, in GeV.
    """
    checkpoint = Path(checkpoint)
    check_output(out, inputs=[checkpoint, data_config], overwrite=overwrite)
    weaver_config = read_weaver_config(data_config)
    card = _build_card(weaver_config, data_config, pt_range)
    state, module_names = read_state_dict(checkpoint)
    weights = {
        _translate_name(name): value.squeeze((-1, -2)) if value.ndim > 2 else value
        for name, value in state.items()
    }
    overrides = apply_overrides({}, options)
    fields = {
        "length": weaver_config.constituents["features"].length,
        "dense": _list_widths(weights, r"dense\.\d+"),
        "frozen_norms": True,
    }
    config: NetworkConfig
    try:
        if "blocks.0.layers.0.weight" in weights:
            fields |= _infer_particlenet_fields(weights, weaver_config, overrides)
            config = validate_config(ParticleNetConfig, fields | overrides, checkpoint)
        else:
            fields |= _infer_transformer_fields(weights, module_names, overrides)
            config = validate_config(ParticleTransformerConfig, fields | overrides, checkpoint)
            if config.pair_embedding is not None:
                _check_pair_vectors(weaver_config, data_config)
            # The attention modules of weaver before 0.5 have this parameter, and interleave their heads.
            _fold_transformer_weights(weights, any(name.endswith("in_proj_weight") for name in state))
        feature_count = len(weights["input_norm.weight"])
        class_count = len(weights["output.bias"])
    except KeyError, IndexError:
        raise JettagError(f"{checkpoint}: holds neither a ParticleNet nor a Particle Transformer.") from None
    except ValueError as error:
        raise JettagError(f"{checkpoint}: {error}") from None
    if (feature_count, class_count) != (len(card.preprocessing.features), len(card.classes)):
        raise JettagError(
            f"{checkpoint}: has {feature_count} features and {class_count} classes, but {data_config} has "
            f"{len(card.preprocessing.features)} and {len(card.classes)}. Give its training config."
        )
    class_order = [weaver_config.classes.index(name) for name in card.classes]
    weights |= {name: weights[name][class_order] for name in ("output.weight", "output.bias")}
    network = config.build_network(card.dimensions)
    _load_imported_weights(network, weights, checkpoint)
    write_tagger(out, network, card, source=describe_checkpoint(checkpoint))


def _build_card(weaver_config: WeaverConfig, path: str | Path, pt_range: tuple[float, float]) -> ModelCard:
    try:
        translated = weaver_config.translate()
    except JettagError as error:
        raise JettagError(f"{path}: {error}") from None
    has_one_input = len(weaver_config.collections) == 1 and "jet_features" not in translated["preprocessing"]
    has_only_classes = weaver_config.classes and "targets" not in translated
    if not (has_one_input and "features" in weaver_config.constituents and has_only_classes):
        raise JettagError(f"{path}: only one collection of inputs, and `simple` labels, can be imported.")
    if any(feature.get("robust") for feature in translated["preprocessing"]["features"].values()):
        raise JettagError(f"{path}: lacks its standardisation. Give the .auto.yaml that weaver wrote.")
    columns = translated["data"]["columns"]
    fields = {
        "preprocessing": translated["preprocessing"] | {"masses": "keep"},
        "classes": sort_background_first(weaver_config.classes),
        "pt_range": pt_range,
        "columns": {key: value for key, value in columns.items() if key not in TRUTH_KEYS},
        "observers": translated["data"].get("observers", ()),
    }
    if set(weaver_config.classes) == set(
        JETCLASS_CLASSES
    ):  # the shipped model's jets follow JetClass's recipe
        fields["domains"] = TaggerFile.read(list_shipped_weights()["general-tracks"]).card.domains
    return validate_config(ModelCard, fields, path)


def _translate_name(name: str) -> str:
    name = WRAPPER_PREFIX.sub("", name)
    for pattern, replacement in NAME_PATTERNS.items():
        name = re.sub(pattern, replacement, name)
    if match := re.fullmatch(r"pair_embed\.embed\.(\d+)\.(\w+)", name):
        layer, position = divmod(int(match[1]) - 1, 3)  # each layer is (convolution, norm, activation)
        return f"pairs.layers.{layer}.{'norm.' * position}{match[2]}"
    return name


def _list_widths(weights: Weights, layer_pattern: str) -> tuple[int, ...]:
    """Return the output width of each linear layer whose name matches the regex `layer_pattern`."""
    matches = (value for name, value in weights.items() if re.fullmatch(rf"{layer_pattern}\.weight", name))
    return tuple(len(matrix) for matrix in matches if matrix.ndim == 2)


def _infer_particlenet_fields(weights: Weights, config: WeaverConfig, overrides: Fields) -> Fields:
    blocks = range(len(_list_widths(weights, r"blocks\.\d+\.layers\.0")))
    convolutions = tuple(_list_widths(weights, rf"blocks\.{index}\.layers\.\d+") for index in blocks)
    if convolutions not in PUBLISHED_NEIGHBOURS and "neighbours" not in overrides:
        raise ValueError("does not store its number of neighbours. Add that option, as in neighbours=16.")
    if not config.point_indices:
        raise ValueError("needs `points` in its data config, all of which are among the `features`.")
    return {
        "convolutions": convolutions,
        "neighbours": PUBLISHED_NEIGHBOURS.get(convolutions),
        "points": config.point_indices,
        "fusion": next(iter(_list_widths(weights, "fusion")), None),
    }


def _infer_transformer_fields(weights: Weights, modules: Sequence[str], overrides: Fields) -> Fields:
    embedding = _list_widths(weights, r"embedding\.\d+")
    expansion = len(weights["blocks.0.widen.weight"]) // embedding[-1]
    pair_widths = _list_widths(weights, r"pairs\.layers\.\d+")
    if not (pair_widths or "blocks.0.c_attn" in weights or "heads" in overrides):
        raise ValueError("does not store its number of heads. Add that option, as in heads=8.")
    if pair_widths and not (modules or "pair_activation" in overrides):
        raise ValueError("needs pair_activation=true if use_pre_activation_pair was False, or else =false.")
    return {
        "embedding": embedding,
        "pair_embedding": pair_widths[:-1] if pair_widths else None,
        "blocks": len(_list_widths(weights, r"blocks\.\d+\.widen")),
        "class_blocks": len(_list_widths(weights, r"class_blocks\.\d+\.widen")),
        "expansion": expansion,
        "version": 1 if "blocks.0.gate.weight" not in weights else 2 if "norm.bias" in weights else 3,
        "heads": pair_widths[-1] if pair_widths else len(weights.get("blocks.0.c_attn", ())),
        "pair_activation": any(name.endswith(f"pair_embed.embed.{3 * len(pair_widths)}") for name in modules),
    }


def _check_pair_vectors(config: WeaverConfig, path: str | Path) -> None:
    """Raise JettagError unless weaver computed the pair features from the momenta that jettag reads."""
    vectors = config.constituents.get("vectors")
    if not vectors or tuple(vectors.map_momenta()) != VECTOR_KEYS or config.is_standardised(vectors):
        raise JettagError(
            f"{path}: its vectors are not px, py, pz and energy without standardisation, so the pair "
            "features cannot be reproduced. Train again with data.weaver and a mapping of the momenta."
        )


def _fold_transformer_weights(weights: Weights, interleaved_heads: bool) -> None:
    """Fold the parameters that jettag's transformer lacks into the adjacent layers, in place."""
    for name in list(weights):
        if re.fullmatch(r"pairs\.layers\.\d+\.bias", name):
            weights[name.replace("bias", "norm.running_mean")] -= weights.pop(name)
        elif name.endswith(".c_attn"):
            head_scales = weights.pop(name)
            for key in (name.replace("c_attn", f"from_heads.{kind}") for kind in ("weight", "bias")):
                scaled = weights[key].unflatten(0, (len(head_scales), -1)).movedim(0, -1) * head_scales
                weights[key] = scaled.movedim(-1, 1 if interleaved_heads else 0).flatten(0, 1)
        elif name == "token":
            weights[name] = weights[name].flatten()


def _load_imported_weights(network: JetNetwork, weights: Weights, checkpoint: Path) -> None:
    """Load `weights`, with zeros for the biases that version 3 lacks. Raise if any name or shape differs."""
    expected = network.state_dict()
    biases = [name for name in expected if re.search(r"(?<!norm)\.bias$", name)]
    weights = {name: torch.zeros_like(expected[name]) for name in biases} | weights
    for name in sorted({*expected, *weights}):
        if name not in expected or name not in weights or expected[name].shape != weights[name].shape:
            raise JettagError(f"{checkpoint}: is a variant that cannot be imported. It differs in `{name}`.")
    network.load_state_dict(weights)
