"""The samples file: simulated processes with their files, cuts, weights and cross-sections."""

import glob
import math
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from jettag.config.schema import StrictConfig, validate_config
from jettag.config.yaml_parser import read_yaml
from jettag.data.classes import BACKGROUND_NAMES, match_classes, sort_background_first
from jettag.data.jets import NO_CLASS, Jets
from jettag.errors import JettagError
from jettag.expressions.parser import Expression
from jettag.io.sources import Source, find_sources
from jettag.io.table import Table
from jettag.reading.options import ReadOptions
from jettag.reading.reader import EmptyInputError, FileSet, JetFile, open_sources

SamplesSource = str | Path | Mapping[str, Any]  # a YAML file, or its content

GENERATOR_WEIGHTS = ("genWeight", "Generator_weight")  # NanoAOD's columns
RUNS_TABLE = "Runs"
BLOCK_SIZE = 1 << 16  # rows that are summed at a time

_wrap_in_list = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class SampleConfig(StrictConfig):
    """Files that were generated with one cross-section."""

    # Paths, globs or URLs. A relative path is looked up beside the samples file first.
    files: Annotated[list[Any], _wrap_in_list, Field(min_length=1)]
    # Conditions on the jets, such as truth matching.
    cut: Annotated[list[str], _wrap_in_list] = []
    # The whole weight of an event or jet. The default is genWeight or the files' own, and false gives 1.
    weight: str | Literal[False] | None = None
    # The cross-section in pb. Without it, the weights are not normalised.
    cross_section: PositiveFloat | None = None
    # The sum of the generator weights before any cut, for skimmed files without a `Runs` tree.
    sum_of_weights: PositiveFloat | None = None
    # The class of the jets in training and evaluation. The default is the name of the process.
    class_name: str | None = Field(default=None, alias="class")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.sum_of_weights and not self.cross_section:
            raise ValueError("`sum_of_weights` needs `cross_section`")
        return self


class SamplesConfig(StrictConfig):
    """The content of a samples file."""

    # Each process is one sample, or a list of samples such as HT slices.
    processes: dict[str, Annotated[list[SampleConfig], _wrap_in_list, Field(min_length=1)]] = Field(
        min_length=1
    )
    # The integrated luminosity in pb⁻¹.
    luminosity: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check_slices(self) -> Self:
        for process, slices in self.processes.items():
            if len({item.cross_section is None for item in slices}) > 1:
                raise ValueError(f"only some slices of `{process}` have a `cross_section`. Give one to each")
        return self


@dataclass(frozen=True)
class Sample:
    """One entry of a samples file, with its files resolved.

    `shared_files` has each earlier entry that reads any of these files, with the first such file.
    """

    process: str
    config: SampleConfig
    sources: list[Source]
    shared_files: list[tuple[Sample, Source]] = field(repr=False)

    @property
    def class_name(self) -> str:
        return self.config.class_name or self.process


@dataclass(frozen=True)
class Samples(FileSet):
    """A validated samples file. `name` is for messages."""

    name: str
    entries: list[Sample]
    luminosity: float | None

    @property
    def sources(self) -> list[Source]:
        """The files of all entries, labelled with their classes. A file may occur in several."""
        return [replace(source, label=entry.class_name) for entry in self.entries for source in entry.sources]

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, background first. Processes such as `qcd_ht500` form the class `qcd`."""
        names = []
        for sample in self.entries:
            prefix = sample.process.partition("_")[0]
            is_slice = not sample.config.class_name and prefix.casefold() in BACKGROUND_NAMES
            names.append(prefix if is_slice else sample.class_name)
        return sort_background_first(names)

    @property
    def processes(self) -> list[str]:
        return list(dict.fromkeys(sample.process for sample in self.entries))

    def select(self, process: str) -> Samples:
        """Return the entries of `process`."""
        return replace(self, entries=[sample for sample in self.entries if sample.process == process])

    def open_files(self, options: ReadOptions) -> list[JetFile]:
        """Open the files of each entry, with its class, its cuts and its normalised weights."""
        # The weight that a model has saved belongs to its training files.
        options = replace(options, saved_mapping=options.saved_mapping.unset("weight"))
        files = []
        for sample in self.entries:
            try:
                files += _open_sample(sample, options, self.luminosity or 1)
            except JettagError as error:
                raise JettagError(f"{self.name}, process `{sample.process}`: {error}") from None
        return files


def read_samples(source: SamplesSource) -> Samples:
    """Read the samples file `source`, or a dict of its content, and find the files that it names."""
    if isinstance(source, Mapping):
        name, tree, directory = "The samples", source, Path()
    else:
        name, tree, directory = str(source), read_yaml(Path(source)), Path(source).parent
    config = validate_config(SamplesConfig, tree, name)
    entries: list[Sample] = []
    for process, sample_configs in config.processes.items():
        for sample_config in sample_configs:
            try:
                sources = find_sources([s for f in sample_config.files for s in _find_files(f, directory)])
            except JettagError as error:
                raise JettagError(f"{name}, process `{process}`: {error}") from None
            identities = {file.identity for file in sources}
            shared_files = [
                (other, file)
                for other in entries
                if (file := next((file for file in other.sources if file.identity in identities), None))
            ]
            for other, file in shared_files:
                if set(other.config.cut) == set(sample_config.cut):
                    raise JettagError(f"{name}, process `{process}`: {_describe_overlap(other, file)}")
            entries.append(Sample(process, sample_config, sources, shared_files))
    return Samples(name, entries, config.luminosity)


def list_sources(inputs: Any) -> list[Source]:
    """As `find_sources`, but `inputs` may also be `Samples`."""
    return inputs.sources if isinstance(inputs, Samples) else find_sources(inputs)


def _find_files(pattern: Any, directory: Path) -> list[Source]:
    if isinstance(pattern, str | Path) and directory != Path():
        with suppress(JettagError):
            return find_sources(Path(glob.escape(str(directory)), pattern))
    return find_sources(pattern)


def _open_sample(sample: Sample, options: ReadOptions, luminosity: float) -> list[JetFile]:
    config = sample.config
    label = sample.class_name if options.labelled else None
    if label and match_classes([label], options.classes) == [NO_CLASS]:
        raise JettagError(
            f"`{label}` is none of the classes {', '.join(options.classes)}. Give one of them as its `class`."
        )
    weight = options.columns.weight if config.weight is None else config.weight
    if weight is None and not isinstance(sample.sources[0].data, Jets):
        with sample.sources[0].open_tables() as tables:
            weight = next(filter(None, (t.find_first(*GENERATOR_WEIGHTS) for t in tables.values())), None)
    columns = options.columns.model_copy(update={"weight": weight})
    options = replace(options, columns=columns, cuts=[*options.cuts, *config.cut])
    files = open_sources([replace(source, label=label) for source in sample.sources], options)
    _check_exclusive(sample, replace(options, labelled=False))
    if len({bool(file.columns.weight) for file in files}) > 1:
        raise JettagError("only some of its files have weights. Give its `weight`, or `weight: false`.")
    scale = 1.0
    if config.cross_section:
        weight_sum = config.sum_of_weights or _sum_generator_weights(sample.sources, files)
        if not 0 < weight_sum < math.inf:
            raise JettagError(f"its generator weights add up to {weight_sum:g}. Correct its `weight`.")
        scale = config.cross_section * luminosity / weight_sum
    for file in files:
        file.scale_weights(scale)
    return files


def _check_exclusive(sample: Sample, options: ReadOptions) -> None:
    """Refuse `sample` if a jet in the first chunk of a shared file also passes the other entry's cuts."""
    for other, source in sample.shared_files:
        with suppress(EmptyInputError):
            file = JetFile(source, replace(options, cuts=[*options.cuts, *other.config.cut]))
            with closing(file.iter_chunks()) as chunks:
                if next(chunks).passes_cuts.any():
                    raise JettagError(_describe_overlap(other, source))


def _describe_overlap(other: Sample, source: Source) -> str:
    return (
        f"shares jets of {source} with `{other.process}`, so they would count twice. "
        "Narrow the patterns, or give each a `cut` that excludes the other."
    )


def _sum_generator_weights(sources: Sequence[Source], files: Sequence[JetFile]) -> float:
    """Sum over all `sources`, because a skimmed file without events is not among `files` but has `Runs`."""
    file_by_identity = {file.source.identity: file for file in files}
    total = 0.0
    for source in sources:
        file = file_by_identity.get(source.identity)
        weight = (file or files[0]).columns.weight or None
        with file.open_tables() if file else source.open_tables() as tables:
            events = tables[file.table_name] if file else None
            runs = tables.get(RUNS_TABLE)
            if runs and runs.find_first("genEventSumw", "genEventSumw_"):
                total += _sum_runs(runs, events, weight)
            elif events:
                total += _sum_rows(events, weight)
    return total


def _sum_runs(runs: Table, events: Table | None, weight: str | None) -> float:
    """Return the total of NanoAOD's `Runs` tree, which includes the events that a skim has removed."""
    weight_sum = _sum_column(runs, str(runs.find_first("genEventSumw", "genEventSumw_")))
    count_column = runs.find_first("genEventCount", "genEventCount_")
    if not count_column:
        return weight_sum
    event_count = _sum_column(runs, count_column)
    if not weight:
        return event_count
    omits_weight = (
        events and events.find_first(*GENERATOR_WEIGHTS) and not _find_generator_weight(events, weight)
    )
    if omits_weight and not math.isclose(weight_sum, event_count, rel_tol=1e-3):
        raise JettagError(
            f"is normalised by the sum of genWeight, which the weight `{weight}` omits. "
            f"Give `weight: genWeight * ({weight})`, or `sum_of_weights`."
        )
    return weight_sum


def _sum_rows(events: Table, weight: str | None) -> float:
    """Sum the generator's factor of `weight`, or all of `weight` if it has none, over the rows."""
    if not weight:
        return events.row_count or _sum_column(events, "1")
    expression = _find_generator_weight(events, weight) or weight
    if not events.has_columns(*events.parse(expression).names) or events.read_first_row(expression).ndim > 1:
        raise JettagError(f"the weight `{weight}` is not one stored number per row. Give `sum_of_weights`.")
    return _sum_column(events, expression)


def _find_generator_weight(events: Table, weight: str) -> str | None:
    """Return the generator's column in `weight`, if any. It must be a factor, since its sum normalises."""
    expression = events.parse(weight)
    names = [name for name in expression.names if events.find_column(name) in GENERATOR_WEIGHTS]
    if names and _compute_degree(expression, names) != 1:
        raise JettagError(
            f"is normalised by the sum of {names[0]}, to which the weight `{weight}` is not proportional. "
            f"Write it as `{names[0]} * (...)`, or give `sum_of_weights`."
        )
    return events.find_column(names[0]) if names else None


def _compute_degree(expression: Expression, names: Sequence[str]) -> float:
    """Return the power of the columns `names` in the product `expression`. NaN if they are not factors."""
    degrees: list[float] = []
    for opcode, argument, operand_count, _ in expression.instructions:
        operands = [degrees.pop() for _ in range(operand_count)]  # in reverse order
        if opcode == "column":
            degrees.append(argument in names)
        elif opcode in ("multiply", "divide"):
            degrees.append(operands[1] + (operands[0] if opcode == "multiply" else -operands[0]))
        else:
            degrees.append(math.nan if any(operands) else 0)
    return degrees[0]


def _sum_column(table: Table, expression: str) -> float:
    blocks = table.iter_blocks([expression], BLOCK_SIZE)
    return float(sum(np.asarray(block[expression]).sum(dtype=np.float64) for block in blocks))
