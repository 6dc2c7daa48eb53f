"""`Tagger`, which scores jets from any supported source."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby
from operator import itemgetter, length_hint
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import numpy as np
import torch

from jettag.data.jets import Jets, concatenate_by_name
from jettag.errors import JettagError
from jettag.evaluation import Metrics, Scores
from jettag.evaluation.options import MetricOptions
from jettag.inference.domain_check import (
    MOMENTUM_ONLY_ADVICE,
    CallMonitor,
    DomainMonitor,
    mask_outside_jets,
    warn_outside_jets,
)
from jettag.inference.engine import InferenceEngine, Outputs
from jettag.inference.metric_inputs import compute_metrics, extract_metric_inputs
from jettag.inference.model_card import EMPTY_MAPPING, ModelCard, write_tagger
from jettag.inference.outputs import check_finite_outputs, to_arrays, to_relative_logits, to_scores
from jettag.inference.parallel import ProgressCallback, map_over_ranks
from jettag.io.formats.memory import is_awkward
from jettag.io.sources import Source, describe_sources
from jettag.reading.column_mapping import ColumnMapping, parse_column_mapping
from jettag.reading.cutflow import Cutflow
from jettag.reading.input_binding import check_aliases
from jettag.reading.memory import try_read_in_memory
from jettag.reading.options import CHUNK_SIZE, Chunk, ReadOptions
from jettag.reading.parallel import ParallelReader, open_parallel_reader
from jettag.reading.reader import JetFile, count_rows, iter_passing_jets, open_files
from jettag.runtime.background import show_progress
from jettag.runtime.files import check_output
from jettag.runtime.job import get_cpu_count
from jettag.storage.model_file import compute_checksum

log = logging.getLogger(__name__)

GPU_CHUNK_SIZE = 16_384

# Converts the outputs and the constituent count of each jet into a method's return value.
Converter = Callable[[Outputs, np.ndarray], Any]


class ReadKwargs(TypedDict, total=False):
    """The reading options of `Tagger`'s methods, as in `jettag.iter_jets`."""

    columns: ColumnMapping | Mapping[str, Any] | None
    units: str | None
    cuts: Sequence[str]
    chunk_size: int | None
    allow_out_of_domain: bool


# The Python reference lists every method that has a docstring, so internal methods have comments instead.
@dataclass(repr=False, eq=False)
class Tagger(InferenceEngine):
    """A trained model, as returned by `jettag.load`.

    In every method, `jets` is a path, a glob, a list of those, `Jets`, an awkward array or a padded NumPy
    array. The `options` are `columns`, `units`, `cuts` and `chunk_size`, as in `jettag.iter_jets`, and
    `allow_out_of_domain`, which scores a sample that is plainly unlike the training jets.
    """

    loaded_digest: str | None = None  # the SHA-256 of the weights when they were loaded
    allow_out_of_domain: bool = False  # applies to every call
    _call_monitor: CallMonitor = field(default_factory=CallMonitor, init=False)
    _reader: ParallelReader | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        low, high = self.card.pt_range
        output_names = ", ".join([*self.classes, *self.card.targets])
        return f"<Tagger {self.name!r}: {output_names}; pT {low:g} to {high:g} GeV>"

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the scores."""
        return self.card.classes

    @property
    def checksum(self) -> str:
        """The SHA-256 of the weights and of the model card without its domains. Score files record it."""
        # Migration adds these mapping keys to a model, whose earlier score files must still match it.
        excluded: dict[str, Any] = {"domains": True, "columns": {"ntuple_puppi", "correct_dz_error"}}
        card = self.card.model_dump(mode="json", exclude_defaults=True, exclude=excluded)
        card_json = json.dumps({key: value for key, value in card.items() if key != "columns" or value})
        return compute_checksum(self.network.state_dict(), card_json)

    @property
    def chunk_size(self) -> int:
        return GPU_CHUNK_SIZE if self.ranks.device.type == "cuda" else CHUNK_SIZE

    def score(self, jets: Any, **options: Unpack[ReadKwargs]) -> Any:
        """Return the signal probability (jets,), or all probabilities (jets, classes) for over two classes.

        It is NaN for a jet that is unusable or fails the cuts. The result is a NumPy array, except that an
        awkward array of events, such as coffea's `events.FatJet`, keeps its events-by-jets nesting.
        """
        self._check_has_classes()
        return self._predict(jets, options, lambda outputs, _: to_scores(outputs["logits"]))

    def logits(self, jets: Any, **options: Unpack[ReadKwargs]) -> Any:
        """As `score`, but return the signal's logit minus the background's, or all logits (jets, classes)."""
        self._check_has_classes()
        return self._predict(jets, options, lambda outputs, _: to_relative_logits(outputs["logits"]))

    def outputs(self, jets: Any, *, embedding: bool = False, **options: Unpack[ReadKwargs]) -> Any:
        """Return all outputs under the column names that `predict` writes, with `embedding` if requested.

        The result is a dict of arrays, or awkward records where `score` returns an awkward array.
        """
        return self._predict(jets, options, partial(to_arrays, self.classes), embedding)

    def scores(self, jets: Any, *, keep: Sequence[str] = (), **options: Unpack[ReadKwargs]) -> Scores:
        """Return the logits of labelled `jets` with labels, weights and kinematics, for metrics and plots.

        The per-jet expressions `keep` are added to the result's `columns`, so that plots can use them.
        """
        files = self.open(jets, keep=keep, labelled=True, **options)
        scores, metrics = self.measure(files, options=MetricOptions(columns=to_list(keep)))
        self.warn_trained_on(metrics.notes["trained_on"], scores.name)
        return scores

    def read(self, jets: Any, **options: Unpack[ReadKwargs]) -> Jets:
        """Read `jets` into memory with every input of this model, for a custom loop or for `onnx_inputs`."""
        return Jets.concatenate(list(iter_passing_jets(self.open(jets, **options))))

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the current weights to the model file `path`. Modified weights lose their calibration."""
        check_output(path, overwrite=overwrite)
        write_tagger(path, self.network, self.get_valid_card())

    def measure(
        self,
        files: Sequence[JetFile],
        *,
        kinematics: bool = True,
        exclude_training_jets: bool = False,
        options: MetricOptions | None = None,
    ) -> tuple[Scores, Metrics]:
        """Score `files` from `open(labelled=True)`, and return the scores and their metrics.

        With `kinematics`, the scores include each jet's pT, η, mass and multiplicity. Jets that the model or
        an ancestor was trained on are counted in the metrics' `trained_on`, or with `exclude_training_jets`
        are excluded and counted in `excluded_as_trained_on`. `options` selects the metrics.
        """
        options = options or MetricOptions()
        weighted = any(file.columns.weight for file in files)
        extract_inputs = partial(
            extract_metric_inputs, self.card, weighted=weighted, kinematics=kinematics, keep=options.keep
        )

        def scan_file(tagger: Tagger, file: JetFile, advance: ProgressCallback) -> tuple[list, Cutflow]:
            cutflow = Cutflow()
            inputs = []
            for chunk, mask, outputs in tagger.scan([file], cutflow, advance=advance):
                overlap = self.card.estimate_overlap(chunk.jets, mask)
                if exclude_training_jets:
                    overlap = overlap > 0
                    mask = mask & ~overlap
                cutflow.record_overlap(overlap)
                inputs.append(extract_inputs(chunk.jets, mask, outputs))
            return inputs, cutflow

        with self.share_reader([file.source for file in files]) as tagger:
            inputs, cutflows = zip(*map_over_ranks(tagger, scan_file, files), strict=True)
        source = describe_sources([file.source for file in files])
        cutflow = sum(cutflows, Cutflow())
        scores, metrics = compute_metrics(self.card, list(chain(*inputs)), cutflow, source, options)
        if exclude_training_jets:
            counts = {"trained_on": 0, "excluded_as_trained_on": cutflow.trained_on}
            metrics = replace(metrics, notes={**metrics.notes, **counts})
        return scores, metrics

    def open(
        self, jets: Any, *, keep: Sequence[str] = (), labelled: bool = False, **options: Unpack[ReadKwargs]
    ) -> list[JetFile]:
        """Open `jets` for `scan` or `measure`, and check that they have this model's inputs.

        `keep` lists additional per-jet expressions to read. If `labelled`, the jets must also have the truth
        of every per-jet output. Without that of the constituents, those outputs get no metrics.
        """
        read_options = self.build_read_options(keep=keep, labelled=labelled, **options)
        try:
            files = open_files(jets, read_options)
        except JettagError as error:
            without_truth = replace(read_options, features=self.card.features)
            if without_truth != read_options and _can_open(jets, without_truth):
                if self.ranks.is_main_process:
                    log.warning("Constituent and pair targets get no metrics. %s", error)
                files = open_files(jets, without_truth)
            elif self.card.features and _can_open(jets, replace(read_options, features=())):
                raise JettagError(f"{error} If the file lacks that input, {MOMENTUM_ONLY_ADVICE}.") from None
            else:
                raise
        self.check_same_inputs([file.source for file in files])
        return files

    def scan(
        self,
        files: Sequence[JetFile],
        tally: Cutflow,
        *,
        embedding: bool = False,
        advance: ProgressCallback | None = None,
    ) -> Iterator[tuple[Chunk, np.ndarray, Outputs]]:
        """Yield each chunk of `files`, the mask (jets,) of its jets that pass the cuts, and their outputs.

        The jets are counted in `tally`. `advance` is called with the row count of each finished chunk; by
        default, a progress bar is shown.
        """
        if advance is None:
            with show_progress("Scoring", count_rows(files), visible=self.ranks.is_main_process) as advance:
                yield from self.scan(files, tally, embedding=embedding, advance=advance)
            return

        if not (reader := self._reader):
            with self.share_reader([file.source for file in files]) as tagger:
                yield from tagger.scan(files, tally, embedding=embedding, advance=advance)
            return

        def read_chunks() -> Iterator[tuple[Jets, np.ndarray, Chunk, np.ndarray, Source, int]]:
            for file, items in groupby(reader.iter_chunks(files), itemgetter(0)):
                first_index = 0
                monitor = DomainMonitor(self.card, file)
                for _, chunk in items:
                    selected = tally.record_chunk(file, chunk)
                    mask = selected & chunk.jets.usable
                    monitor.record_chunk(chunk.jets, mask)
                    yield chunk.jets, mask, chunk, selected, file.source, first_index
                    first_index += len(chunk.jets)
                monitor.flush()

        stream = self.stream_outputs(read_chunks(), embedding=embedding)
        for (jets, mask, chunk, selected, source, first_index), outputs in stream:
            check_finite_outputs(jets, mask, outputs, source, first_index)
            outside_count, without_mistag_count = mask_outside_jets(self.card, jets, mask, outputs)
            tally.outside_pt_range += outside_count
            tally.without_mistag += without_mistag_count
            advance(chunk.row_count)
            yield chunk, selected, outputs

    @contextmanager
    def share_reader(self, sources: Sequence[Source]) -> Iterator[Self]:
        # Yields a copy whose scans of `sources`, on any thread, share one set of worker processes.
        worker_count = min(get_cpu_count(), torch.get_num_threads())
        with open_parallel_reader(sources, worker_count, self.ranks.device.type) as reader:
            yield replace(self, _reader=reader)

    def build_read_options(
        self,
        *,
        columns: ColumnMapping | Mapping[str, Any] | None = None,
        units: str | None = None,
        cuts: Sequence[str] = (),
        chunk_size: int | None = None,
        keep: Sequence[str] = (),
        labelled: bool = False,
        allow_out_of_domain: bool = False,
    ) -> ReadOptions:
        # Combines the caller's options with the model's inputs and, if `labelled`, the truth of its targets.
        card = self.card
        jet_truth = card.truth_variables.raw_columns if labelled else []
        constituent_truth = card.truth_variables.raw_features if labelled else []
        mapping = parse_column_mapping(columns, units) if columns or units else EMPTY_MAPPING
        check_aliases(mapping, card.preprocessing, card.columns)
        return ReadOptions(
            columns=mapping,
            saved_mapping=card.columns,
            features=list(dict.fromkeys([*card.features, *constituent_truth])),
            classes=card.classes,
            keep=list(dict.fromkeys([*to_list(keep), *card.jet_columns, *jet_truth])),
            cuts=cuts,
            labelled=labelled and bool(card.classes),
            pt_range=card.pt_range,
            chunk_size=self.chunk_size if chunk_size is None else chunk_size,
            collections=card.collections,
            classes_from_model=True,
            check_domain=not (allow_out_of_domain or self.allow_out_of_domain),
            selection=card.pipeline.selection,
            event_numbers=[card.folding.event] if card.folding else (),
        )

    def get_valid_card(self) -> ModelCard:
        # A calibration is valid only for the weights that it was fitted to.
        is_modified = self.loaded_digest not in (None, compute_checksum(self.network.state_dict()))
        return self.card.model_copy(update={"calibration": None}) if is_modified else self.card

    def warn_trained_on(self, jet_count: int, source: str) -> None:
        if jet_count and self.ranks.is_main_process:
            message = "%s: %s was trained on %s of these jets, so its metrics on them are biased."
            log.warning(message, source, self.name or "the model", f"{jet_count:,}")

    def check_same_inputs(self, sources: Sequence[Source]) -> None:
        if self.ranks.world_size > 1 and len(set(self.ranks.all_gather(tuple(map(str, sources))))) > 1:
            raise JettagError("The ranks of one job were given different files. Start them as separate jobs.")

    def _check_has_classes(self) -> None:
        if not self.classes:
            raise JettagError(f"{self.name}: has no classes, so no score. Call `outputs` for its targets.")

    def _predict(self, data: Any, options: ReadKwargs, convert: Converter, embedding: bool = False) -> Any:
        """Return the converted outputs for `data`, in its array type and nesting."""
        predict_flat = partial(self._predict_flat, convert=convert, embedding=embedding)
        if is_awkward(data):  # includes dask-awkward
            from jettag.inference.nanoevents import predict_awkward  # imports awkward, which is slow

            return predict_awkward(data, predict_flat, options, self.card.jet_columns)
        return predict_flat(data, options)[0]

    def _predict_flat(
        self, data: Any, options: ReadKwargs, convert: Converter, embedding: bool
    ) -> tuple[Any, np.ndarray | None]:
        """Return the converted outputs, and the jets per event if `data` has events."""
        # For the few jets of an event loop, opening a source and starting threads would dominate the time.
        is_one_chunk = isinstance(data, Jets | np.ndarray) and length_hint(data) <= self.chunk_size
        read_options = self.build_read_options(**options)
        jets = try_read_in_memory(data, read_options) if is_one_chunk else None
        if jets is not None:
            if read_options.check_domain:
                self._call_monitor.check_call(self.card, jets)
            outputs = self.compute_outputs(jets, embedding=embedding)
            check_finite_outputs(jets, jets.usable, outputs, "The array of jets", 0)
            warn_outside_jets(self.card, *mask_outside_jets(self.card, jets, jets.usable, outputs), len(jets))
            return convert(outputs, jets.counts), None
        cutflow = Cutflow()
        blocks = []
        event_sizes = []
        for chunk, _, outputs in self.scan(self.open(data, **options), cutflow, embedding=embedding):
            blocks.append(outputs | {"counts": chunk.jets.counts})
            if chunk.jets_per_event is not None:
                event_sizes.append(chunk.jets_per_event)
        outputs = concatenate_by_name(blocks)
        counts = outputs.pop("counts")
        warn_outside_jets(
            self.card, cutflow.outside_pt_range, cutflow.without_mistag, cutflow.jets - cutflow.cut
        )
        return convert(outputs, counts), np.concatenate(event_sizes) if event_sizes else None


def to_list(names: Sequence[str]) -> list[str]:
    """Return `names` as a list, treating a string as a single name."""
    return [names] if isinstance(names, str) else list(names)


def _can_open(jets: Any, options: ReadOptions) -> bool:
    try:
        return bool(open_files(jets, options))
    except JettagError:
        return False
