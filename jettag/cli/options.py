"""The arguments and options that several commands share."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from jettag.config import DEFAULT_MODEL
from jettag.errors import JettagError

MODEL_HELP = f"A model file, a run directory, or the name of shipped weights such as {DEFAULT_MODEL}."
COLUMN_MODEL_HELP = "columns:CLASS=COLUMN,... or columns:PREFIX* uses probabilities that the files store."
FILES_HELP = "Files, globs or directories. FILE:TREE selects a tree or a split; CLASS=FILE labels a file."
COLUMNS_HELP = "A column mapping such as pt=clus_pt,eta=clus_eta,phi=clus_phi, or a YAML file that holds one."
NETWORK_HELP = "The file that defines the class `Network`, for a custom network."
SIGNAL_HELP = "The classes in the numerator of the discriminant. By default, all but the background."
VARIATION_HELP = (
    "A variation of the constituents, with any of the keys scale, resolution, lost_tracks, threshold, soft, "
    "soft_pt, radius, splits, ip_scale and ip_resolution. Repeatable."
)
AGAINST_HELP = "A per-jet variable to measure and plot against, optionally with its bin edges. Repeatable."
BACKGROUND_HELP = "The classes in the denominator of the discriminant, such as c=0.2,light=0.8."

Model = Annotated[str, Argument(help=MODEL_HELP)]
Files = Annotated[list[str], Argument(help=FILES_HELP)]
Columns = Annotated[list[str] | None, Option(metavar="KEY=COLUMN,...", help=COLUMNS_HELP)]
Units = Annotated[str | None, Option(metavar="GeV|MeV", help="The units of the momenta in the files.")]
Network = Annotated[list[Path] | None, Option(metavar="FILE.py", help=NETWORK_HELP)]
ChunkSize = Annotated[int | None, Option(min=1, help="The number of rows to read at a time.")]
Device = Annotated[Literal["auto", "cpu", "cuda"], Option(help="auto selects a GPU if available.")]
Pairs = Annotated[
    Literal["auto", "fused", "layerwise", "dense", "edges"],
    Option(help="The implementation of the pair operations."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Signal = Annotated[str | None, Option(metavar="CLASS,...", help=SIGNAL_HELP)]
Background = Annotated[str | None, Option(metavar="CLASS[=FRACTION],...", help=BACKGROUND_HELP)]
Efficiencies = Annotated[
    list[str] | None,
    Option("--efficiency", metavar="FRACTION,...", help="The signal efficiencies of the working points."),
]
MistagRates = Annotated[
    list[str] | None,
    Option("--mistag-rate", metavar="FRACTION,...", help="The mistag rates of the working points."),
]
Against = Annotated[list[str] | None, Option(metavar="EXPRESSION[:EDGE,...]", help=AGAINST_HELP)]
Variation = Annotated[list[str] | None, Option(metavar="KEY=VALUE,...", help=VARIATION_HELP)]
AllowOutOfDomain = Annotated[
    bool,
    Option("--allow-out-of-domain", help="Score jets that are plainly unlike the model's training jets."),
]
Json = Annotated[Path | None, Option(help="Also write the results to this JSON file.")]
Report = Annotated[Path | None, Option(help="Also write a page of plots to this directory.")]


_ColumnsError = partial(BadParameter, param_hint="--columns")


@dataclass
class LayoutOptions:
    """The options that describe how a file stores its jets."""

    columns: Columns = None
    units: Units = None
    cluster: Annotated[
        str | None, Option(metavar="ALGORITHM:R", help="Cluster whole events into jets, as in antikt:0.8.")
    ] = None
    min_pt: Annotated[float | None, Option(metavar="GEV", help="The minimum pT of a clustered jet.")] = None

    def to_kwargs(self) -> dict[str, Any]:
        """Return the corresponding keyword arguments of the Python API."""
        return {"columns": parse_column_mapping(self.columns, self.cluster, self.min_pt), "units": self.units}


@dataclass
class ScoringOptions(LayoutOptions):
    """The options of every command that applies a model to the jets in files."""

    cut: Annotated[
        list[str] | None,
        Option(
            metavar="EXPRESSION", help="A condition on the jets, such as '500 < jet_pt < 1000'. Repeatable."
        ),
    ] = None
    network: Network = None
    device: Device = "auto"
    allow_out_of_domain: AllowOutOfDomain = False

    @property
    def has_read_options(self) -> bool:
        """Whether any option is set that applies to jet files, and not to score files."""
        return bool(self.cut or self.columns or self.units or self.cluster)

    def to_kwargs(self) -> dict[str, Any]:
        kwargs = {"cuts": self.cut or (), "network": self.network, "device": self.device}
        return super().to_kwargs() | kwargs | {"allow_out_of_domain": self.allow_out_of_domain}


@dataclass
class DiscriminantOptions:
    """The discriminant and its working points."""

    signal: Signal = None
    background: Background = None
    efficiency: Efficiencies = None
    mistag_rate: MistagRates = None

    def to_kwargs(self) -> dict[str, Any]:
        """Return the corresponding keyword arguments of the Python API."""
        rates = {"efficiencies": self.efficiency, "mistag_rates": self.mistag_rate}
        classes = {"signal": self.signal, "background": self.background}
        return classes | {name: split_list_option(values) for name, values in rates.items()}


@dataclass
class PlotOptions:
    """The captions of plots."""

    experiment: Annotated[str, Option(help="The experiment label of plots, such as 'CMS Simulation'.")] = ""
    sample: Annotated[str, Option(help="The name of the sample in plots.")] = ""
    selection: Annotated[str, Option(help="The selection as shown in plots. By default, the cuts.")] = ""

    def to_labels(self, cuts: list[str] | None) -> dict[str, str]:
        """Return the `labels` argument of the Python API."""
        return vars(self) | {"selection": self.selection or ", ".join(cuts or ())}


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that Typer sees the fields of each dataclass parameter as separate options."""
    groups: dict[str, Any] = {}
    parameters: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field.name: arguments.pop(field.name) for field in fields(group)})
        command(**arguments)

    keyword_parameters = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    run_command.__signature__ = Signature(keyword_parameters)  # type: ignore[attr-defined]
    return run_command


def split_list_option(values: list[str] | None) -> list[str]:
    """Split each of `values` at the commas outside brackets and quotes, and drop empty items."""
    from jettag.config.overrides import split_outside_brackets

    items = (item.strip() for value in values or () for item in split_outside_brackets(value) or [value])
    return list(filter(None, items))


def parse_variation_option(values: list[str] | None) -> list[dict[str, str]]:
    """Convert each value of `--variation` to a dict."""
    from jettag.config.overrides import split_key_value

    expected = "key=value, such as soft=60"
    return [
        dict(split_key_value(item, expected) for item in split_list_option([text])) for text in values or ()
    ]


def parse_column_mapping(
    values: list[str] | None, cluster: str | None = None, min_pt: float | None = None
) -> dict[str, Any]:
    """Merge the values of `--columns`, `--cluster` and `--min-pt`. Explicit keys override those of a file."""
    from jettag.config.loading import read_config

    mapping: dict[str, Any] = {}
    clustering = {"cluster": cluster, "min_pt": min_pt}
    items = [f"{key}={value}" for key, value in clustering.items() if value is not None]
    for value in values or ():
        if os.path.isfile(value):  # noqa: PTH113 (Path.is_file fails on a name that is too long)
            tree = read_config(value)
            section = tree.get("data", tree)
            mapping |= section.get("columns", tree) if isinstance(section, dict) else tree
        else:
            items += split_list_option([value])
    expressions: dict[str, str] = {}
    for key, expression in map(_parse_column_item, items):
        if expressions.setdefault(key, expression) != expression:
            raise _ColumnsError(f"`{key}` is given twice, as `{expressions[key]}` and as `{expression}`.")
        # Unlike in an override, words such as `no` or `1` remain strings here.
        if expression.startswith("["):
            _set_column(mapping, key, split_list_option([expression[1:].removesuffix("]")]))
        else:
            _set_column(mapping, key, False if expression.lower() == "false" else expression)
    return mapping


def build_column_overrides(columns: list[str] | None, units: str | None) -> list[str]:
    """Convert `--columns` and `--units` to overrides of a training config."""
    mapping = parse_column_mapping(columns) | ({"units": units} if units else {})
    return [f"data.columns={json.dumps(mapping, ensure_ascii=False)}"] if mapping else []


def _parse_column_item(item: str) -> tuple[str, str]:
    from jettag.config.overrides import split_key_value

    with suppress(JettagError):
        key, expression = split_key_value(item)
        if expression and key not in ("features", "collections"):
            return key, expression
    raise _ColumnsError(
        f"`{item}` is neither a file nor KEY=COLUMN, such as pt=clus_pt or features.d0=trk_d0."
    )


def _set_column(mapping: dict[str, Any], key: str, column: Any) -> None:
    section_name, separator, inner_key = key.partition(".")
    if not separator:
        mapping[key] = column
    elif not isinstance(section := mapping.setdefault(section_name, {}), dict):
        raise _ColumnsError(f"`{section_name}` is given both as a column and as a section.")
    elif section_name == "features":  # the name of a feature may contain dots
        section[inner_key] = column
    else:
        _set_column(section, inner_key, column)
