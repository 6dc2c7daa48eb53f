"""The pulls of `jettag scale-factors` in seeded pseudo-experiments. It prints a Markdown table.

The true templates are the smoothed mass spectra of the scored jets of FILES. Each pseudo-experiment draws
new data and new simulated templates from them, and passes these to the command's fit.

    python benchmarks/pulls.py top-reln-plus demo:test demo:val --figure pulls.png
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import special, stats

import jettag
from jettag.evaluation import figures
from jettag.evaluation.table import Table
from jettag.evaluation.template_fit import PASS, Templates, fit_templates

PROCESSES = ("qcd", "top")
MASS_EDGES = np.linspace(50, 250, 21)
SCALE_FACTORS = np.array([1.2, 0.9])
NORMALISATIONS = np.array([0.8, 1.1])
MASS_SHIFT = 0.02  # the 1σ variation of the mass scale
FINE_EDGES = np.arange(401.0)
SMOOTHING_WIDTH = 5.0  # GeV, of the Gaussian kernel that turns the jets into true distributions

type TrueJets = np.ndarray  # counts, (processes, regions, bins of FINE_EDGES)


@dataclass(frozen=True)
class Scenario:
    """The expected numbers of jets, in data and for each simulated process."""

    name: str
    data_count: int
    simulated_count: int
    weights: tuple[float, ...] = (1.0,)  # each jet has one of these at random
    has_mass_shift: bool = False


SCENARIOS = (
    Scenario("Large simulation", 20_000, 200_000),
    Scenario("Small simulation", 100_000, 10_000),
    Scenario("Few jets", 2_000, 5_000),
    Scenario("Very small simulation", 4_000, 1_500),
    Scenario("Weights of 3, 1, 1, 0.3 and −0.5", 20_000, 30_000, (3, 1, 1, 0.3, -0.5)),
    Scenario("Mass scale drawn from ±2%", 20_000, 200_000, has_mass_shift=True),
)


def build_shapes(jets: TrueJets, shift: float) -> np.ndarray:
    """Return the true fractions (processes, regions, bins) at a mass scale of `shift` σ."""
    centers = (FINE_EDGES[1:] + FINE_EDGES[:-1]) / 2 * (1 + shift * MASS_SHIFT)
    counts = jets @ np.diff(special.ndtr((MASS_EDGES - centers[:, None]) / SMOOTHING_WIDTH))
    return counts / counts.sum((1, 2), keepdims=True)


def run_experiment(scenario: Scenario, jets: TrueJets, seed: int) -> np.ndarray:
    """Return the pull and the error of each process, (2, processes)."""
    rng = np.random.default_rng(seed)
    nominal, up, down = (build_shapes(jets, shift) for shift in (0, 1, -1))
    true_shapes = build_shapes(jets, rng.normal()) if scenario.has_mass_shift else nominal
    efficiencies = SCALE_FACTORS * nominal[:, PASS].sum(1)
    yields = (
        scenario.data_count
        * NORMALISATIONS
        / NORMALISATIONS.sum()
        * np.array([1 - efficiencies, efficiencies])
    )
    data = rng.poisson((true_shapes * (yields.T / true_shapes.sum(2))[..., None]).sum(0))

    weights = np.array(scenario.weights, float)
    counts = rng.poisson(nominal[..., None] * scenario.simulated_count / len(weights) * np.ones(len(weights)))
    values = counts @ weights
    with np.errstate(all="ignore"):
        varied_up, varied_down = (values * np.where(nominal > 0, shape / nominal, 1) for shape in (up, down))
    variations = {"mass": (varied_up, varied_down)} if scenario.has_mass_shift else {}
    fit = fit_templates(data, Templates(PROCESSES, values, counts @ weights**2, variations))
    value, error = np.transpose([(estimate.value, estimate.error) for estimate in fit.scale_factors.values()])
    return np.array([(value - SCALE_FACTORS) / error, error])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--min-score", type=float, default=0.5)
    parser.add_argument("--experiments", type=int, default=400)
    parser.add_argument("--figure", type=Path)
    arguments = parser.parse_args()

    scores = jettag.load(arguments.model).scores(arguments.files).binary()
    passes = scores.logits >= special.logit(arguments.min_score)
    binary_edges = [-0.5, 0.5, 1.5]
    jets = np.histogramdd(
        (scores.labels, passes, scores.columns["mass"]), (binary_edges, binary_edges, FINE_EDGES)
    )[0]
    rows, top_pulls = [], {}
    for scenario in SCENARIOS:
        results = []
        for seed in range(arguments.experiments):
            try:
                results.append(run_experiment(scenario, jets, seed))
            except jettag.JettagError:
                continue
        pulls, errors = np.transpose(results, (1, 2, 0))
        top_pulls[scenario.name] = pulls[1]
        cells = [scenario.name, f"{scenario.data_count:,}", f"{scenario.simulated_count:,}"]
        cells.append(str(arguments.experiments - len(results)))
        for index in (1, 0):
            cells += [
                f"{np.median(errors[index]):.3f}",
                f"{pulls[index].mean():+.2f}",
                f"{pulls[index].std():.2f}",
            ]
        rows.append(cells)
    statistics = [
        f"{name}: {key}" for name in PROCESSES[::-1] for key in ("error", "pull mean", "pull width")
    ]
    print(Table(["scenario", "data", "simulated", "refused", *statistics], rows).to_markdown())

    def draw_pulls(ax) -> None:
        for name, pulls in top_pulls.items():
            ax.hist(pulls, 20, range=(-4, 4), density=True, histtype="step", linewidth=1.5, label=name)
        grid = np.linspace(-4, 4, 200)
        ax.plot(grid, stats.norm.pdf(grid), "k--", label="Standard normal")
        ax.set(xlabel="(Fitted − true top scale factor) / error", ylabel="Density", ylim=(0, 0.65))
        figures.add_legend(ax, ncols=2, loc="upper center")

    if arguments.figure:
        arguments.figure.write_bytes(figures.render_figure(draw_pulls)["png"])


if __name__ == "__main__":
    main()
