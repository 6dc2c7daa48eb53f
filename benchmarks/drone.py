"""The tables and the plot of docs/results/drone.md. Finished runs are reused.

python benchmarks/drone.py faults|causal|backbones --out DIRECTORY [KEY=VALUE]...
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d

import jettag
from jettag import lie
from jettag.evaluation.table import Table
from jettag.experiments.drone.backbones import DroneModelConfig
from jettag.experiments.drone.flights import FlightConfig
from jettag.experiments.drone.kalman import KalmanSmoother, tune_smoother
from jettag.experiments.drone.local_fit import LocalFit
from jettag.experiments.drone.model import CAUSAL_WINDOW, DroneModel
from jettag.experiments.drone.smoother import Smoother
from jettag.experiments.drone.tracks import compute_track_errors, return_measurements

FAULTS = ("none", "gaps", "miscalibrated", "heavy_tails")
PARABOLA = "model.smoother=false data.train_faults=[]"
RESNET = "model.kind=resnet model.width=32 train.learning_rate=0.003"
BACKBONES = {
    "ResNet, v": f"{RESNET} model.covariance=none",
    "ResNet, v + C": f"{RESNET} model.covariance=plain",
    "ResNet, v + log C": RESNET,
    "Vector Neurons, v": "model.kind=vn model.covariance=none",
    "Vector Neurons, v + eigendecomposition": "model.kind=vn",
    "ReLN, v": "model.covariance=none",
    "ReLN, v + C": "model.covariance=plain",
    "ReLN, v + log C": "",
    "ReLN, v + log C, no fit": "model.fit=false model.width=16 train.epochs=2",
}


def train_model(options, config, settings=""):
    """Train `config` with the space-separated overrides `settings`, and return its metrics and model."""
    overrides = settings.split()
    run_directory = options.out / "-".join([config, *(override.partition("=")[2] for override in overrides)])
    metrics = jettag.train(config, [*overrides, *options.overrides], out=run_directory)
    return metrics, jettag.load_drone_model(run_directory)


@torch.no_grad()
def fit_weighted_parabola(velocities, covariances):
    v = torch.from_numpy(velocities)[None]
    C = torch.from_numpy(covariances)[None]
    return LocalFit(DroneModelConfig()).double().fit_parabola(v, -lie.log_covariance(C))[0].numpy()


def build_fault_table(options):
    metrics, model = train_model(options, "drone-anisotropic")
    model.plot(options.out / "tracks.png", Kalman=KalmanSmoother(**metrics["kalman"]))
    estimators = {
        "smoother with ReLN": model.estimate,
        "smoother, untrained": DroneModel(Smoother(DroneModelConfig(width=1, blocks=0)), model.data).estimate,
        "parabola with ReLN": train_model(options, "drone-anisotropic", PARABOLA)[1].estimate,
        "parabola weighted by C⁻¹, no network": fit_weighted_parabola,
        "plain integration": return_measurements,
    }
    columns = []
    for fault in FAULTS:
        data = FlightConfig(noise="anisotropic", fault=fault, test_flights=40)
        flights = data.simulate_split("test")
        kalman = tune_smoother(data.simulate_split("val"))
        results = (compute_track_errors(estimator, flights) for estimator in (kalman, *estimators.values()))
        columns.append([f"{errors['ate']:.3f} ({errors['rpe']:.3f})" for errors in results])
    return Table(["ATE (RPE)", *FAULTS], list(zip(["Kalman smoother", *estimators], *columns, strict=True)))


def build_causal_table(options):
    rows = []
    for label, settings in {"smoother": "", "skew readout": "model.fit=false"}.items():
        metrics, model = train_model(options, "drone-causal", settings)
        rows.append([label, *(metrics[name] for name in ("ate", "ate_rotated", "rpe"))])
    rows.append(
        [
            "plain integration",
            *(metrics[name] for name in ("ate_integration", "ate_integration_rotated", "rpe_integration")),
        ]
    )

    def compute_trailing_mean(velocities, _):
        return uniform_filter1d(velocities, CAUSAL_WINDOW, 0, mode="constant", origin=CAUSAL_WINDOW // 2 - 1)

    noiseless = [flight._replace(measured=flight.truth) for flight in model.data.simulate_split("test")]
    lag = compute_track_errors(compute_trailing_mean, noiseless)
    rows.append(["true displacements, summed as in the paper's code", lag["ate"], lag["ate"], lag["rpe"]])
    return Table(
        ["", "ATE", "ATE, rotated", "RPE"], [[name, *np.char.mod("%.3f", row)] for name, *row in rows]
    )


def build_backbone_table(options):
    rows = []
    for label, settings in BACKBONES.items():
        runs = [
            train_model(options, config, f"{PARABOLA} {settings}")[0]
            for config in ("drone-anisotropic", "drone")
        ]
        errors = [f"{metrics[name]:.3f}" for metrics in runs for name in ("ate", "ate_rotated")]
        rows.append([label, f"{runs[0]['training']['parameters']:,}", *errors])
    return Table(["model", "parameters", "anisotropic", "rotated", "isotropic", "rotated"], rows)


def main():
    tables = {"faults": build_fault_table, "causal": build_causal_table, "backbones": build_backbone_table}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=tables)
    parser.add_argument("overrides", nargs="*", help="key=value overrides for every run")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_intermixed_args()
    print(tables[options.table](options).to_markdown())


if __name__ == "__main__":
    main()
