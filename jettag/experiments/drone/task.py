"""Training and evaluation of drone state estimation (the ReLN paper's §5.3)."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from jettag.experiments.drone.backbones import DroneModelConfig
from jettag.experiments.drone.flights import SAMPLE_RATE, FlightConfig
from jettag.experiments.drone.kalman import tune_smoother
from jettag.experiments.drone.local_fit import WINDOW_RADIUS, LocalFit
from jettag.experiments.drone.model import CAUSAL_WINDOW, DroneModel, DroneNetwork
from jettag.experiments.drone.smoother import Smoother
from jettag.experiments.drone.tracks import Estimator, compute_track_errors, return_measurements
from jettag.experiments.task import ExperimentConfig, ExperimentTask, load_experiment
from jettag.runtime.distributed import DistributedContext
from jettag.training.task import Batch, Step

TRAINING_WINDOW = 240  # the number of time steps in a training sample, unless the model is causal


class DroneConfig(ExperimentConfig):
    data: FlightConfig = FlightConfig()  # The simulated flights.
    model: DroneModelConfig = DroneModelConfig()  # The backbone, and the estimator that uses its output.

    def build_network(self) -> DroneNetwork:
        return Smoother(self.model) if self.model.fit and self.model.smoother else LocalFit(self.model)


def load_drone_model(source: str | Path) -> DroneModel:
    """Load a drone model from the model file or run directory `source`.

    Its `estimate(velocities, covariances)` maps arrays (samples, 3) and (samples, 3, 3) to (samples, 3).
    """
    network, config, _ = load_experiment(source, "drone")
    return DroneModel(network, config.data, config.model.causal)


class DroneTask(ExperimentTask):
    schema = DroneConfig
    model: DroneNetwork

    def __init__(self, config: DroneConfig, ranks: DistributedContext) -> None:
        super().__init__(config, ranks)
        self.model = config.build_network()
        self.causal = config.model.causal
        self.window_length = CAUSAL_WINDOW if self.causal else TRAINING_WINDOW
        self.flights = [
            [torch.from_numpy(array).float() for array in self.data.simulate_flight("train", index)]
            for index in range(self.data.train_flights)
        ]
        self.windows = [
            (flight_index, start)
            for flight_index, (truth, *_) in enumerate(self.flights)
            for start in range(0, len(truth) - self.window_length, self.window_length)
        ]
        self.sample_count = len(self.windows)
        self.validation_flights = self.data.simulate_split("val")

    def build_batch(self, step: Step) -> Batch:
        shifts = step.create_rng().integers(self.window_length, size=step.batch_size)
        samples = []
        for index, shift in zip(step.get_sample_indices(), shifts, strict=True):
            flight_index, start = self.windows[index]
            window = slice(start + shift, start + shift + self.window_length)
            samples.append([tensor[window] for tensor in self.flights[flight_index]])
        truth, measured, covariances = map(torch.stack, zip(*samples, strict=True))
        return self.select_local_samples(truth=truth, measured=measured, covariances=covariances)

    def sum_losses(self, batch: Batch) -> Tensor:
        errors = self.model(batch["measured"], batch["covariances"]) - batch["truth"]
        if self.causal:  # the squared error of the displacement (Appendix G.4)
            return (errors.sum(1) / SAMPLE_RATE).square().sum()
        # The ATE of each window without its ends. Unlike a velocity error, it strongly penalises a bias.
        drift = errors[:, WINDOW_RADIUS:-WINDOW_RADIUS].cumsum(1) / SAMPLE_RATE
        return drift.square().sum(-1).mean(-1).sqrt().sum()

    def validate(self) -> dict[str, float]:
        model = DroneModel(self.model, self.data, self.causal)
        return compute_track_errors(model.estimate, self.validation_flights)

    def build_report(self) -> dict[str, Any]:
        flights = self.data.simulate_split("test")
        rng = np.random.default_rng([self.data.seed, 3])
        rotated = [flight.rotate(Rotation.random(None, rng).as_matrix()) for flight in flights]
        kalman = tune_smoother(self.validation_flights)
        estimators: dict[str, Estimator] = {
            "": DroneModel(self.model, self.data, self.causal).estimate,
            "_integration": return_measurements,
            "_kalman": kalman,
        }
        return {
            f"{metric}{estimator_suffix}{frame_suffix}": value
            for estimator_suffix, estimator in estimators.items()
            for frame_suffix, test_flights in (("", flights), ("_rotated", rotated))
            for metric, value in compute_track_errors(estimator, test_flights).items()
        } | {"kalman": asdict(kalman)}
