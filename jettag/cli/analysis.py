"""The commands that study a model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

import jettag
from jettag.cli import options

TAGGERS_HELP = (
    "Models or score files, the baseline first. NAME=GLOB names a tagger and its seeds. "
    f"{options.COLUMN_MODEL_HELP} "
    "Without --data, runs or the directory of a grid are ranked on their validation jets."
)
SCULPTING_HELP = (
    "A variable that cuts must not sculpt, optionally with the bin edges of the closure test. Repeatable.  "
    "[default: jet_mass,jet_pt]"
)
ALTERNATIVE_HELP = (
    "An alternative sample, such as another generator's, instead of the default set. Repeatable."
)


def compare(
    taggers: Annotated[list[str], Argument(help=TAGGERS_HELP)],
    *,
    data: Annotated[list[str] | None, Option(help="The jets that the models score. Repeatable.")] = None,
    out: Annotated[Path | None, Option(help="A directory for the page, the plot and the tables.")] = None,
    discriminant: options.DiscriminantOptions,
    against: options.Against = None,
    plots: options.PlotOptions,
    scoring: options.ScoringOptions,
) -> None:
    """Compare taggers on the same jets, with the significance of each difference."""
    if scoring.has_read_options and not data:
        raise BadParameter("--cut, --columns, --units and --cluster apply to --data, not to score files.")
    kwargs = scoring.to_kwargs() if data else {"network": scoring.network, "device": scoring.device}
    labels = plots.to_labels(scoring.cut)
    kwargs |= discriminant.to_kwargs()
    print(
        jettag.compare(*taggers, data=data or None, against=against or (), out=out, labels=labels, **kwargs)
    )


def calibrate(
    model: options.Model,
    files: options.Files,
    *,
    out: Annotated[Path, Option(help="The model file to write, which has the additional output `mistag`.")],
    against: Annotated[list[str] | None, Option(metavar="EXPRESSION[:EDGE,...]", help=SCULPTING_HELP)] = None,
    signal: options.Signal = None,
    background: options.Background = None,
    working_point: Annotated[
        list[float] | None, Option(help="A mistag rate to check and to write, such as 0.01. Repeatable.")
    ] = None,
    correctionlib: Annotated[
        Path | None,
        Option(metavar="FILE.json", help="Also write the working points' thresholds to this file."),
    ] = None,
    json: options.Json = None,
    overwrite: options.Overwrite = False,
    scoring: options.ScoringOptions,
) -> None:
    """Fit the background's scores, so that a cut on `mistag` sculpts neither mass nor pT."""
    from jettag.inference.mistag import DEFAULT_COLUMNS

    closure = jettag.calibrate(
        model,
        files,
        out=out,
        against=against or DEFAULT_COLUMNS,
        signal=signal,
        background=background,
        working_points=working_point or (),
        correctionlib=correctionlib,
        json=json,
        overwrite=overwrite,
        **scoring.to_kwargs(),
    )
    print(closure)


def vary(
    model: options.Model,
    files: options.Files,
    *,
    variation: options.Variation = None,
    alternative: Annotated[list[str] | None, Option(metavar="NAME=FILES", help=ALTERNATIVE_HELP)] = None,
    discriminant: options.DiscriminantOptions,
    json: options.Json = None,
    report: options.Report = None,
    plots: options.PlotOptions,
    scoring: options.ScoringOptions,
) -> None:
    """Show how the efficiency and mistag rate at fixed cuts change when the constituents are varied."""
    from jettag.config.overrides import split_key_value

    variations = options.parse_variation_option(variation)
    alternatives: dict[str, list[str]] = {}
    for item in alternative or ():
        name, pattern = split_key_value(item, "NAME=FILES, such as herwig=herwig.h5")
        alternatives.setdefault(name, []).append(pattern)
    kwargs = scoring.to_kwargs() | discriminant.to_kwargs()
    kwargs["labels"] = plots.to_labels(scoring.cut)
    print(
        jettag.vary(
            model, files, variations=variations, alternatives=alternatives, json=json, report=report, **kwargs
        )
    )


def explain(
    model: options.Model,
    files: options.Files,
    *,
    jet: Annotated[int, Option(min=0, help="The index of the jet whose constituents are shown.")] = 0,
    jets: Annotated[int, Option(min=2, help="The number of jets on which importance is measured.")] = 2000,
    signal: options.Signal = None,
    background: options.Background = None,
    json: options.Json = None,
    report: options.Report = None,
    plots: options.PlotOptions,
    scoring: options.ScoringOptions,
) -> None:
    """Show the importance of each input, and each constituent's contribution to one jet's score."""
    kwargs = scoring.to_kwargs() | {"labels": plots.to_labels(scoring.cut)}
    print(
        jettag.explain(
            model,
            files,
            jet=jet,
            jets=jets,
            signal=signal,
            background=background,
            json=json,
            report=report,
            **kwargs,
        )
    )


def symmetry(
    model: options.Model,
    files: options.Files,
    out: options.Report = None,
    jets: Annotated[int, Option(min=1, max=10_000, help="The number of jets, from the start.")] = 200,
    rapidity: Annotated[float, Option(help="The rapidity of the largest boost.")] = 3.0,
    columns: options.Columns = None,
    units: options.Units = None,
    network: options.Network = None,
    allow_out_of_domain: options.AllowOutOfDomain = False,
) -> None:
    """Show how scores change under boosts and rotations, with the beams transformed and fixed."""
    kwargs = options.LayoutOptions(columns, units).to_kwargs()
    kwargs["allow_out_of_domain"] = allow_out_of_domain
    print(
        jettag.symmetry_scan(model, files, jets=jets, rapidity=rapidity, out=out, network=network, **kwargs)
    )
