"""Simulated drone flights with noisy velocities, after the ReLN paper's Appendix G.2. Units are m and s."""

from typing import Literal, NamedTuple, get_args

import numpy as np
from pydantic import Field
from scipy.interpolate import CubicHermiteSpline
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation
from scipy.special import expit

from jettag.config.schema import StrictConfig

SAMPLE_RATE = 80  # Hz
VOLUME_SIZE = (170, 170, 60)  # of the box that contains the waypoints
SEGMENT_SAMPLES = 6 * SAMPLE_RATE  # between consecutive waypoints, so that a flight lasts 2 to 4 minutes
CAMERA_SIGMAS = (1.5, 0.15, 0.05)  # m/s along the line of sight, sideways and upwards
CAMERA_ANGLE_SIGMAS = (1.0, 0.4, 0.4)  # radians of yaw, pitch and roll, relative to the heading
CAMERA_SMOOTHING_SECONDS = 0.05
GAP_SAMPLES = 4  # the length of a tracking gap
GAP_NOISE_FACTOR = 300
GAP_INTERVAL_SECONDS = 5  # the mean time between gaps
UNREPORTED_SIGMA = 0.2  # m/s of noise on every axis that a miscalibrated covariance omits
UNREPORTED_SMOOTHING_SECONDS = 0.1  # of the noise factor that a miscalibrated covariance omits
STUDENT_DOF = 3  # the degrees of freedom of heavy-tailed noise

Split = Literal["train", "val", "test"]
Fault = Literal["none", "gaps", "miscalibrated", "heavy_tails"]


class Flight(NamedTuple):
    """True and measured velocities (samples, 3), averaged over each step, and covariances (samples, 3, 3)."""

    truth: np.ndarray
    measured: np.ndarray
    covariances: np.ndarray

    def rotate(self, R: np.ndarray) -> Flight:
        """Return a copy that is rotated by the matrix `R` (3, 3)."""
        return Flight(self.truth @ R.T, self.measured @ R.T, R @ self.covariances @ R.T)


class FlightConfig(StrictConfig):
    # The measurement noise: the paper's speed-dependent Eq. 45, or that of a visual odometer.
    noise: Literal["isotropic", "anisotropic"] = "isotropic"
    # The sensor fault that is simulated in the measurements.
    fault: Fault = "none"
    # Sensor faults through which the training flights cycle, instead of `fault`.
    train_faults: tuple[Fault, ...] = ()
    # The random seed of all flights.
    seed: int = Field(default=0, ge=0)
    # The number of training flights. A flight lasts 2 to 4 minutes.
    train_flights: int = Field(default=160, gt=0, le=2000)
    # The number of validation flights, which select the best epoch and tune the Kalman baseline.
    val_flights: int = Field(default=20, gt=0, le=2000)
    # The number of test flights, on which metrics.json is computed.
    test_flights: int = Field(default=20, gt=0, le=2000)

    def simulate_split(self, split: Split) -> list[Flight]:
        """Simulate all flights of `split`."""
        return [self.simulate_flight(split, index) for index in range(getattr(self, f"{split}_flights"))]

    def simulate_flight(self, split: Split, index: int) -> Flight:
        """Simulate flight `index` of `split`. Its random stream does not depend on the size of any split."""
        rng = np.random.default_rng([self.seed, get_args(Split).index(split), index])
        truth = np.diff(_draw_trajectory(rng), axis=0) * SAMPLE_RATE
        roots = _compute_speed_roots(truth) if self.noise == "isotropic" else _draw_camera_roots(truth, rng)
        noise = np.einsum("tij,tj->ti", roots, rng.standard_normal(truth.shape))
        faults = self.train_faults if split == "train" and self.train_faults else (self.fault,)
        noise, covariances = _apply_fault(faults[index % len(faults)], noise, roots @ roots.mT, rng)
        return Flight(truth, truth + noise, covariances)


def _apply_fault(
    fault: Fault, noise: np.ndarray, covariances: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the actual noise and the reported covariances of a sensor with `fault`."""
    match fault:
        case "gaps":
            starts = rng.random(len(noise)) < 1 / (GAP_INTERVAL_SECONDS * SAMPLE_RATE)
            in_gap = np.convolve(starts, np.ones(GAP_SAMPLES), "same")
            factors = np.where(in_gap, GAP_NOISE_FACTOR, 1)[:, None]
            return noise * factors, covariances * factors[..., None] ** 2
        case "miscalibrated":
            noise = noise + UNREPORTED_SIGMA * rng.standard_normal(noise.shape)
            noise *= np.exp(_draw_smooth_noise((len(noise), 1), UNREPORTED_SMOOTHING_SECONDS, rng) / 2)
        case "heavy_tails":
            noise = noise * np.sqrt((STUDENT_DOF - 2) / rng.chisquare(STUDENT_DOF, (len(noise), 1)))
    return noise, covariances


def _draw_smooth_noise(shape: tuple[int, int], seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Draw Gaussian noise with unit variance, smoothed over `seconds` along the first axis."""
    values = gaussian_filter1d(rng.standard_normal(shape), seconds * SAMPLE_RATE, axis=0)
    return values / values.std(0)


def _draw_trajectory(rng: np.random.Generator) -> np.ndarray:
    """Draw positions (samples + 1, 3): a spline through random waypoints, plus oscillations or spirals."""
    waypoints = rng.uniform(0, VOLUME_SIZE, (rng.integers(20, 41), 3))
    times = np.arange((len(waypoints) - 1) * SEGMENT_SAMPLES + 1) / SEGMENT_SAMPLES  # in segments
    catmull_rom = CubicHermiteSpline(np.arange(len(waypoints)), waypoints, np.gradient(waypoints, axis=0))
    offsets = _draw_oscillations(times, rng) if rng.random() < 0.5 else _draw_spirals(times, waypoints, rng)
    return catmull_rom(times) + offsets


def _draw_oscillations(times: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw three sine waves on each axis, with amplitudes up to 0.5 m and frequencies of 0.17 to 0.83 Hz."""
    amplitudes = rng.uniform(0.1, 0.5, (3, 3))
    frequencies = rng.uniform(1, 5, (3, 3))  # in cycles per segment
    phases = rng.uniform(0, 1, (3, 3))
    return (amplitudes * np.sin(2 * np.pi * (frequencies * times[:, None, None] + phases))).sum(-1)


def _draw_spirals(times: np.ndarray, waypoints: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw up to three revolutions in either direction about each segment, with radius 0 at the waypoints."""
    chords = np.diff(waypoints, axis=0)
    first_normal = np.cross(chords, rng.standard_normal(chords.shape))
    normals = np.stack([first_normal, np.cross(chords, first_normal)])
    normals *= rng.uniform(1, 4, (len(chords), 1)) / np.linalg.norm(normals, axis=-1, keepdims=True)
    revolutions = rng.uniform(1, 3, len(chords)) * rng.choice([-1, 1], len(chords))
    segment = np.minimum(times.astype(int), len(chords) - 1)
    angle = (2 * np.pi * revolutions[segment] * (times - segment))[:, None]
    circle = np.cos(angle) * normals[0, segment] + np.sin(angle) * normals[1, segment]
    return np.sin(np.pi * times)[:, None] ** 2 * circle


def _compute_speed_roots(truth: np.ndarray) -> np.ndarray:
    """Compute square roots of the covariances of Eq. 45, with the sigmoid centred on the mean speed."""
    speed = np.linalg.norm(truth, axis=-1)
    return (0.2 + 0.8 * expit(0.8 * (speed - speed.mean())))[:, None, None] * np.eye(3)


def _draw_camera_roots(truth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw square roots of a visual odometer's covariances, whose orientation and scale jitter in time."""
    jitter = _draw_smooth_noise((len(truth), 4), CAMERA_SMOOTHING_SECONDS, rng)
    angles = jitter[:, :3] * CAMERA_ANGLE_SIGMAS
    angles[:, 0] += np.arctan2(truth[:, 1], truth[:, 0])
    return Rotation.from_euler("ZYX", angles).as_matrix() * CAMERA_SIGMAS * np.exp(jitter[:, 3:, None] / 2)
