"""Inference with a trained drone network on complete flights."""

import copy
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from jettag import lie
from jettag.errors import JettagError
from jettag.experiments.drone.flights import SAMPLE_RATE, FlightConfig
from jettag.experiments.drone.local_fit import LocalFit
from jettag.experiments.drone.smoother import Smoother
from jettag.experiments.drone.tracks import Estimator, plot_tracks, return_measurements

CHUNK_SAMPLES = 20_480  # bounds the memory for a long flight
CAUSAL_WINDOW = SAMPLE_RATE  # the number of samples from which a causal model predicts
CAUSAL_STRIDE = SAMPLE_RATE // 5  # the number of samples between its predictions

DroneNetwork = Smoother | LocalFit  # maps velocities and covariances (batch, time, ...) to velocity estimates


class DroneModel:
    """A float64 CPU copy of `network`, for complete flights. `plot` draws a test flight of `data`."""

    def __init__(self, network: DroneNetwork, data: FlightConfig, causal: bool = False) -> None:
        self.data = data
        self.causal = causal
        self.network = copy.deepcopy(network).to("cpu", torch.float64).eval()

    @torch.no_grad()
    def estimate(self, velocities: ArrayLike, covariances: ArrayLike | None = None) -> np.ndarray:
        """Estimate the true velocities (samples, 3) of one evenly sampled flight.

        `velocities` (samples, 3) are measurements in any unit, and `covariances` (samples, 3, 3) are in its
        square. `covariances` may be omitted for a model trained with `model.covariance=none`.
        """
        v, C = self._validate_inputs(velocities, covariances)
        estimate = v + self._compute_causal_corrections(v, C) if self.causal else self._smooth_in_chunks(v, C)
        _check_finite(estimate, "The inputs near index {} are too large or too small to compute with.")
        return estimate.numpy()

    def plot(self, path: str | Path, **others: Estimator) -> None:
        """Write a PNG of the first test flight to `path`, for this model, plain integration and `others`."""
        estimators = {"model": self.estimate, "integration": return_measurements, **others}
        plot_tracks(self.data.simulate_flight("test", 0), estimators, path)

    def _smooth_in_chunks(self, v: Tensor, C: Tensor) -> Tensor:
        chunks = []
        for start in range(0, len(v), CHUNK_SAMPLES):
            margin = min(start, self.network.receptive_radius)
            window = slice(start - margin, start + CHUNK_SAMPLES + self.network.receptive_radius)
            chunks.append(self.network(v[None, window], C[None, window])[0, margin : margin + CHUNK_SAMPLES])
        return torch.cat(chunks)

    def _compute_causal_corrections(self, v: Tensor, C: Tensor) -> Tensor:
        """Compute, for each sample, the predicted minus the measured mean velocity of the latest full window.

        The predicted mean itself lags by half a window, an error of metres at speed. The difference does not.
        """
        corrections = torch.zeros_like(v)
        if len(v) >= CAUSAL_WINDOW:
            windows = (x.unfold(0, CAUSAL_WINDOW, CAUSAL_STRIDE).movedim(-1, 1) for x in (v, C))
            chunks = zip(*(x.split(CHUNK_SAMPLES // CAUSAL_WINDOW) for x in windows), strict=True)
            means = torch.cat([(self.network(*chunk) - chunk[0]).mean(1) for chunk in chunks])
            per_sample = means.repeat_interleave(CAUSAL_STRIDE, 0)
            corrections[CAUSAL_WINDOW - 1 :] = per_sample[: len(v) - CAUSAL_WINDOW + 1]
        return corrections

    def _validate_inputs(self, velocities: ArrayLike, covariances: ArrayLike | None) -> tuple[Tensor, Tensor]:
        v = _to_tensor(velocities, "velocities")
        if v.shape[1:] != (3,) or not len(v):
            raise JettagError(f"`velocities` has shape {tuple(v.shape)}, but must have (samples, 3).")
        _check_finite(v, "The velocity at index {} is not finite. Fill the gap, with a large covariance.")
        if covariances is None:
            if self.network.covariance != "none":
                raise JettagError("This model needs `covariances`. Pass them, or use model.covariance=none.")
            return v, torch.eye(3).to(v).expand(len(v), 3, 3)
        C = _to_tensor(covariances, "covariances")
        if C.shape != (len(v), 3, 3):
            raise JettagError(f"`covariances` has shape {tuple(C.shape)}, but must have {(len(v), 3, 3)}.")
        lie.log_covariance(C)  # raises for the first matrix that is not positive definite
        return v, (C + C.mT) / 2


def _to_tensor(values: ArrayLike, name: str) -> Tensor:
    try:
        filled = np.ma.filled(np.ma.asarray(values).astype(np.float64, casting="same_kind"), np.nan)
    except (TypeError, ValueError, RuntimeError) as error:
        raise JettagError(f"`{name}` is not an array of real numbers: {error}") from None
    return torch.from_numpy(np.array(filled))


def _check_finite(vectors: Tensor, message: str) -> None:
    if len(invalid_indices := (~vectors.isfinite()).nonzero()):
        raise JettagError(message.format(int(invalid_indices[0, 0])))
