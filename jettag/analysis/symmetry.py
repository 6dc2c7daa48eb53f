"""The symmetry scan: the same jets, scored in boosted and rotated frames."""

from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from jettag.analysis.study import load_classifier
from jettag.data import keys
from jettag.data.batching import BEAM_MOMENTA
from jettag.data.jets import Jets
from jettag.errors import JettagError
from jettag.evaluation.symmetry import SymmetryScan
from jettag.inference.domain_check import check_file_sample
from jettag.inference.tagger import ReadKwargs, Tagger
from jettag.models.custom import CustomNetworkSpec
from jettag.reading.reader import JetFile, iter_passing_jets

MAX_RAPIDITY = 10.0  # a boost amplifies float64 rounding errors by exp(2·rapidity)
STEP_COUNT = 6


@torch.no_grad()
def symmetry_scan(
    model: str | Path | Tagger,
    files: Any,
    *,
    jets: int = 200,
    rapidity: float = 3.0,
    out: str | Path | None = None,
    network: CustomNetworkSpec = None,
    **options: Unpack[ReadKwargs],
) -> SymmetryScan:
    """Measure how the logits of `model` change under rotations, and under boosts up to `rapidity`.

    It uses the first `jets` usable jets of `files`, and writes plots to the directory `out`. `network` is as
    in `jettag.load`, and `options` are those of `Tagger.score`.
    """
    if jets <= 0:
        raise JettagError(f"`jets` is {jets}, but a scan needs at least one jet.")
    if not 0 < rapidity <= MAX_RAPIDITY:
        raise JettagError(f"`rapidity` is {rapidity:g}, but must be above 0 and at most {MAX_RAPIDITY:g}.")
    tagger = load_classifier(model, {"device": "cpu", "network": network})
    jet_files = tagger.open(files, **options)
    sample = _read_first_jets(jet_files, jets)
    check_file_sample(tagger.card, jet_files[0], sample)
    batch = {key: tensor.to(tagger.ranks.device) for key, tensor in tagger.card.build_batch(sample).items()}

    def transform_momenta(key: str, matrix: np.ndarray, transform_beams: bool) -> torch.Tensor:
        p4 = batch[key]
        transformed = p4 @ torch.from_numpy(matrix.T).to(p4)
        if not transform_beams:
            starts = batch[key.removesuffix(keys.P4) + keys.PTR][:-1, None]
            beam_rows = (starts + torch.arange(len(BEAM_MOMENTA), device=p4.device)).flatten()
            transformed[beam_rows] = p4[beam_rows]
        return transformed

    def compute_logits(matrix: np.ndarray, transform_beams: bool) -> np.ndarray:
        p4_keys = [key for key in batch if key.rpartition(".")[2] == keys.P4]  # a member may have its own
        momenta = {key: transform_momenta(key, matrix, transform_beams) for key in p4_keys}
        outputs = tagger.card.run_network(tagger.network, batch | momenta)
        return outputs["logits"].double().cpu().numpy()

    scan = SymmetryScan.from_function(compute_logits, rapidity, STEP_COUNT)
    if out:
        from jettag.evaluation.report import write_symmetry

        write_symmetry(scan, out)
    return scan


def _read_first_jets(files: list[JetFile], jet_count: int) -> Jets:
    chunks = []
    for jets in iter_passing_jets(files):
        chunks.append(jets[jets.usable])
        if sum(map(len, chunks)) >= jet_count:
            break
    if not any(map(len, chunks)):
        raise JettagError(f"{files[0].source}: has no usable jet to transform.")
    return Jets.concatenate(chunks)[:jet_count]
