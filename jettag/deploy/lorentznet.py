"""Convert a checkpoint of the LorentzNet release into a jettag model file."""

import re
from pathlib import Path

from jettag.data.preprocessing import Preprocessing
from jettag.deploy.checkpoint import describe_checkpoint, read_state_dict
from jettag.errors import JettagError
from jettag.inference.domain import Domain
from jettag.inference.model_card import ModelCard, write_tagger
from jettag.models.lorentznet import LorentzNetConfig
from jettag.runtime.files import check_output

# From the module names of the release to jettag's.
MODULE_NAMES = {
    "LGEBs": "blocks",
    "phi_e.0": "edge_input",
    "phi_e.1": "edge_norm",
    "phi_e.3": "message",
    "phi_m.0": "gate",
    "phi_h.0": "node_input",
    "phi_h.1": "node_norm",
    "phi_h.3": "node_output",
    "phi_x.0": "move",
    "phi_x.2": "coefficient",
    "graph_dec.0": "decoder",
    "graph_dec.3": "output",
}
CARD = ModelCard(
    preprocessing=Preprocessing(masses="lorentznet"),
    classes=("qcd", "top"),
    pt_range=(550, 650),
    domains=(Domain(radius=0.8),),
)


def import_lorentznet(checkpoint: str | Path, out: str | Path, *, overwrite: bool = False) -> None:
    """Convert the top-tagging `checkpoint`, of any width and depth, into the model file `out`."""
    checkpoint = Path(checkpoint)
    check_output(out, inputs=[checkpoint], overwrite=overwrite)
    state, _ = read_state_dict(checkpoint)
    weights = {_translate_name(name): values for name, values in state.items()}
    try:
        config = LorentzNetConfig(
            invariants="minkowski",
            width=len(weights["embedding.weight"]),
            blocks=sum(name.endswith("gate.weight") for name in weights),
            clip_components=True,
        )
        network = config.build_network(CARD.dimensions)
        network.load_state_dict(weights)
    except KeyError, TypeError, ValueError, RuntimeError:
        raise JettagError(
            f"{checkpoint}: does not hold the layers of LorentzNet's top tagger (2 node scalars, 2 classes)."
        ) from None
    write_tagger(out, network, CARD, source=describe_checkpoint(checkpoint))


def _translate_name(name: str) -> str:
    pattern = "|".join(map(re.escape, MODULE_NAMES))
    return re.sub(pattern, lambda match: MODULE_NAMES[match[0]], name.removeprefix("module."))
