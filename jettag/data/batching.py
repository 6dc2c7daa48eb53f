"""Conversion of jets to the batches that `keys` describes. PyG is slow to import, so `graphs` is apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from jettag.data import keys
from jettag.data.jets import Collection, Jets
from jettag.data.pipeline import (
    DerivedVariables,
    InputPipeline,
    RawInputs,
    build_raw_inputs,
    get_pipeline,
    select_constituents,
)
from jettag.data.preprocessing import Preprocessing, list_expressions
from jettag.expressions.offsets import compute_offsets, expand_ranges
from jettag.expressions.primitives import to_constant
from jettag.expressions.program import PaddedLayout
from jettag.kernels.layout import BEAM_COUNT

BEAM_MOMENTA = np.array([[np.sqrt(2), 0, 0, 1], [np.sqrt(2), 0, 0, -1]])
BEAM_SCALAR = np.log(2)  # ln(1 + m) for a beam of mass 1
DEFAULT_PREPROCESSING = Preprocessing()


@dataclass(frozen=True)
class PaddedJets:
    """Raw jets, or one of their collections, as tensors of (jets, slots). Padding may have any value."""

    mask: Tensor  # false for padding
    p4: Tensor | None  # (jets, slots, 4) as (E, px, py, pz)
    features: Mapping[str, Tensor] = field(default_factory=dict)  # by column, as in `Jets`
    columns: Mapping[str, Tensor] = field(default_factory=dict)  # each (jets,)
    collections: Mapping[str, PaddedJets] = field(default_factory=dict)

    @cached_property
    def layout(self) -> PaddedLayout:
        return PaddedLayout(self.mask, torch)

    @cached_property
    def counts(self) -> Tensor:
        """The number of objects in each jet, (jets,) in float64."""
        return self.layout.sum(self.mask)

    @cached_property
    def totals(self) -> Tensor:
        """The four-momentum of each jet, (jets, 4) in float64."""
        assert self.p4 is not None
        return torch.stack([self.layout.sum(component) for component in self.p4.unbind(-1)], 1)

    def select(self, pipeline: InputPipeline) -> Self:
        """Return these jets with a mask that is false for the constituents that fail the cuts."""
        jets = self
        for cut in pipeline.cuts:
            raw = jets.build_raw_inputs(jets)
            jets = replace(jets, mask=jets.mask & cut.run(raw.get_input, raw.layout)[0])
        return jets

    def build_raw_inputs(self, jets: PaddedJets) -> RawInputs:
        """Return the inputs of expressions on these objects, which belong to `jets`."""
        return RawInputs(self.layout, self.p4, self.features, jets.columns, jets)

    def evaluate_columns(self, pipeline: InputPipeline, variables: DerivedVariables) -> dict[str, Tensor]:
        """Return the per-jet values of `variables` after the cuts of `pipeline`, by expression."""
        selected = self.select(pipeline)
        return variables.evaluate(selected.build_raw_inputs(selected))[1]

    def build_nodes(self, mask: Tensor, p4: Tensor, scalars: Tensor) -> dict[str, Tensor]:
        """Return the nodes of a batch: each jet's beams, and then the constituents that `mask` keeps."""
        beam_p4, beam_scalars = get_beam_inputs(scalars)
        return {
            keys.P4: _prepend_beams(beam_p4, p4),
            keys.SCALARS: _prepend_beams(beam_scalars, scalars),
            keys.MASK: _prepend_beams(mask.new_ones(BEAM_COUNT), mask),
        }


def build_batch(
    jets: Jets,
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING,
    *,
    with_kept: bool = False,
    allow_empty: bool = False,
) -> dict[str, Tensor]:
    """Run the input pipeline on raw `jets`, and return `P4`, `SCALARS`, `PTR` and each collection's tensor.

    The batch has `LABELS` and `WEIGHT` if the jets have labels and weights, and `EMPTY` if there are cuts.
    `with_kept` adds `KEPT`. With `allow_empty`, a jet that the cuts empty is ordinary, with no `EMPTY`.
    """
    if preprocessing.members:
        return _merge_members(
            [
                build_batch(jets, item, with_kept=with_kept, allow_empty=allow_empty)
                for item in preprocessing.members
            ]
        )
    pipeline = get_pipeline(preprocessing)
    arrays = {}
    kept = None
    if pipeline.cuts:
        kept = pipeline.compute_mask(jets)
        if not allow_empty:
            arrays[keys.EMPTY] = pipeline.find_empty_jets(jets, kept)
            kept |= arrays[keys.EMPTY].repeat(jets.counts)
        jets = select_constituents(jets, kept)
    raw = build_raw_inputs(jets)
    jets = pipeline.derive(jets, with_features=False)
    for name in preprocessing.collections:
        arrays[keys.COLLECTION_PREFIX + name] = _encode_collection(jets, name, preprocessing)
    passes_min_pt: np.ndarray | slice = slice(None)
    if preprocessing.min_pt:
        passes_min_pt = _compute_min_pt_mask(jets, preprocessing)
        jets = select_constituents(jets, passes_min_pt)
        if kept is None:
            kept = passes_min_pt
        else:
            kept[kept.copy()] = passes_min_pt
    if with_kept and kept is not None:
        arrays[keys.KEPT] = kept
    ptr = compute_offsets(jets.counts + BEAM_COUNT)
    constituent_rows = expand_ranges(ptr[:-1] + BEAM_COUNT, jets.counts)
    momenta, log_mass = preprocessing.transform_momenta(jets.p4)
    p4 = np.empty((ptr[-1], 4))
    _view_as_records(p4)[constituent_rows] = _view_as_records(momenta)
    # The features of the constituents below `min_pt` are written to an additional node.
    shape = ptr[-1] + 1, preprocessing.scalar_count
    scalars = (np.empty if preprocessing.features else np.zeros)(shape, np.float32)
    if preprocessing.features:
        from jettag.data.feature_kernel import write_feature_scalars  # LLVM is slow to import

        feature_rows = np.full(len(raw.p4), ptr[-1])
        feature_rows[passes_min_pt] = constituent_rows
        write_feature_scalars(pipeline, raw, scalars, feature_rows)
    if preprocessing.masses != "massless":
        scalars[constituent_rows, 0] = log_mass
    for beam_index, beam_p4 in enumerate(BEAM_MOMENTA):
        p4[ptr[:-1] + beam_index] = beam_p4
        scalars[ptr[:-1] + beam_index] = BEAM_SCALAR * (np.arange(shape[1]) == 1)
    jet_start = 2 + pipeline.encoder.width
    for encoded in pipeline.jet_encoder.encode(jets.columns):
        scalars[constituent_rows, jet_start:] = encoded.repeat(jets.counts, 0)
    arrays |= {keys.P4: p4, keys.SCALARS: scalars[:-1], keys.PTR: ptr}
    if jets.labels is not None:
        arrays[keys.LABELS] = jets.labels.astype(np.int64)
    if jets.weights is not None:
        arrays[keys.WEIGHT] = jets.weights.astype(np.float32)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def build_padded_batch(
    jets: PaddedJets, preprocessing: Preprocessing, *, allow_empty: bool = False
) -> dict[str, Tensor]:
    """Compute `build_batch` in the layout of `jets`, with torch operators of static shapes."""
    if preprocessing.members:
        return _merge_members(
            [build_padded_batch(jets, member, allow_empty=allow_empty) for member in preprocessing.members]
        )
    pipeline = get_pipeline(preprocessing)
    batch = {}
    if allow_empty:
        jets = jets.select(pipeline)
    elif pipeline.cuts:
        selected = jets.select(pipeline)
        batch[keys.EMPTY] = (selected.counts == 0) & (jets.counts > 0)
        jets = replace(jets, mask=selected.mask | (jets.mask & jets.layout.broadcast(batch[keys.EMPTY])))
    features, columns = pipeline.variables.evaluate(jets.build_raw_inputs(jets))
    assert jets.p4 is not None
    mask = jets.mask
    raw_p4 = torch.where(mask[..., None], jets.p4, 0).double()
    for name, inputs in preprocessing.collections.items():
        items = jets.collections[name]
        item_features = pipeline.collections[name].evaluate(items.build_raw_inputs(jets))[0]
        batch[keys.COLLECTION_PREFIX + name] = inputs.encode(
            items.mask, item_features, items.p4, jets.totals, torch
        )
    if preprocessing.min_pt:
        pt_squared = raw_p4[..., 1] * raw_p4[..., 1] + raw_p4[..., 2] * raw_p4[..., 2]
        max_pt_squared = jets.layout.broadcast(jets.layout.max(pt_squared))
        mask = mask & preprocessing.passes_min_pt(pt_squared, max_pt_squared)
        raw_p4 = torch.where(mask[..., None], raw_p4, 0)
    momenta, log_mass = preprocessing.transform_momenta(raw_p4, torch)
    log_mass = log_mass.float()[..., None]
    scalars = [log_mass, torch.zeros_like(log_mass)]
    scalars += pipeline.encoder.encode(features, torch)
    for jet_scalars in pipeline.jet_encoder.encode(columns, torch):
        scalars.append(torch.stack(list(map(jets.layout.broadcast, jet_scalars.unbind(1))), -1))
    return batch | jets.build_nodes(mask, momenta, torch.cat(scalars, -1))


def get_beam_inputs(scalars: Tensor) -> tuple[Tensor, Tensor]:
    """Return the momenta and the scalars of the two beams, with the device and the width of `scalars`."""
    beam_scalars = np.zeros((BEAM_COUNT, scalars.shape[-1]), np.float32)
    beam_scalars[:, 1] = BEAM_SCALAR
    return to_constant(BEAM_MOMENTA, torch, scalars.device), to_constant(beam_scalars, torch, scalars.device)


def select_member_inputs(batch: Mapping[str, Tensor], index: int) -> Mapping[str, Tensor]:
    """Return the inputs in `batch` of an ensemble's member `index`, which may be common to all members."""
    prefix = keys.MEMBER_PREFIX.format(index)
    if keys.P4 in batch:
        return batch
    own = {key.removeprefix(prefix): values for key, values in batch.items() if key.startswith(prefix)}
    return own | {key: batch[key] for key in (keys.FOLD,) if key in batch}


def fill_dropped_constituents(logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    """Return per-constituent `logits` with NaN for padding and for constituents that the pipeline drops."""
    if keys.MASK in batch:
        return torch.where(batch[keys.MASK][:, BEAM_COUNT:, None], logits, torch.nan)
    if keys.KEPT not in batch:
        return logits
    if keys.EMPTY in batch:  # the network saw all constituents of these jets, but each fails the cuts
        is_empty = batch[keys.EMPTY].repeat_interleave(
            batch[keys.PTR].diff() - BEAM_COUNT, output_size=len(logits)
        )
        logits = logits.masked_fill(is_empty[:, None], torch.nan)
    is_kept = batch[keys.KEPT]
    return logits.new_full((len(is_kept), logits.shape[1]), torch.nan).index_put((is_kept,), logits)


def count_pairs(constituent_counts: np.ndarray) -> np.ndarray:
    """Return each jet's number of ordered pairs of nodes, beams included, which estimates its cost."""
    node_counts = constituent_counts.astype(np.int64) + BEAM_COUNT
    return node_counts * (node_counts - 1)


def count_slots(collection: Collection) -> int:
    """Return the padded length of `collection`: a power of two, so that batches have few distinct shapes."""
    return 1 << max(3, (int(collection.counts.max(initial=1)) - 1).bit_length())


def _compute_min_pt_mask(jets: Jets, preprocessing: Preprocessing) -> np.ndarray:
    """Return the mask (constituents,) of those that pass `preprocessing.min_pt`."""
    px, py = jets.p4[:, 1:3].astype(np.float64).T
    pt_squared = px * px + py * py
    if (kept := preprocessing.passes_min_pt(pt_squared, np.array(np.inf))).all():
        return kept
    nonempty = jets.counts > 0
    max_pt_squared = np.maximum.reduceat(pt_squared, jets.offsets[:-1][nonempty])
    return preprocessing.passes_min_pt(pt_squared, np.repeat(max_pt_squared, jets.counts[nonempty]))


def _merge_members(batches: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    merged = {
        keys.MEMBER_PREFIX.format(index) + key: values
        for index, batch in enumerate(batches)
        for key, values in batch.items()
    }
    if masks := [batch[keys.EMPTY] for batch in batches if keys.EMPTY in batch]:
        merged[keys.EMPTY] = reduce(torch.logical_or, masks)
    return merged


def _encode_collection(jets: Jets, name: str, preprocessing: Preprocessing) -> np.ndarray:
    collection = jets.collections[name]
    inputs = preprocessing.collections[name]
    mask = np.arange(count_slots(collection)) < collection.counts[:, None]

    def pad(values: Any) -> np.ndarray:
        padded = np.zeros((*mask.shape, *values.shape[1:]), np.float32)
        padded[mask] = values
        return padded

    features = {key: pad(collection.features[key]) for key in list_expressions(inputs.features)}
    with np.errstate(invalid="ignore", over="ignore"):
        return inputs.encode(mask, features, pad(collection.p4) if inputs.momenta else None, jets.totals)


def _prepend_beams(beams: Tensor, constituent_values: Tensor) -> Tensor:
    return torch.cat([beams.expand(constituent_values.shape[0], *beams.shape), constituent_values], 1)


def _view_as_records(p4: np.ndarray) -> np.ndarray:
    # NumPy scatters 32-byte records several times as fast as the rows of a matrix.
    return np.ascontiguousarray(p4).view("V32")[:, 0]
