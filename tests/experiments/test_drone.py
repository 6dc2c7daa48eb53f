import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import jettag
from jettag import JettagError, lie
from jettag.cli import main
from jettag.experiments.drone import model as drone
from jettag.experiments.drone.flights import SAMPLE_RATE, Flight, FlightConfig
from jettag.experiments.drone.kalman import KalmanSmoother
from jettag.experiments.drone.smoother import smooth_velocities
from jettag.experiments.drone.task import DroneConfig
from jettag.experiments.drone.tracks import compute_track_errors, integrate_velocities, return_measurements
from jettag.storage.model_file import write_model

ANISOTROPIC = FlightConfig(noise="anisotropic")
SMALL_OVERRIDES = [
    "data.train_flights=12",
    "data.val_flights=1",
    "data.test_flights=2",
    "model.width=4",
    "model.blocks=0",
]


def simulate_measurements(flight_config=ANISOTROPIC, sample_count=150):
    _, velocities, covariances = flight_config.simulate_flight("val", 0)
    return velocities[:sample_count], covariances[:sample_count]


def build_random_model(**options):
    torch.manual_seed(0)
    network = DroneConfig(task="drone", model=options).build_network()
    for weight in network.backbone.parameters():  # the readouts start at zero, which would hide the backbone
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    return drone.DroneModel(network, ANISOTROPIC, options.get("causal", False))


def compute_rotation_error(model, flight_config):
    return lie.equivariance_error(
        lambda inputs: torch.from_numpy(model.estimate(*inputs)),
        simulate_measurements(flight_config),
        Rotation.from_rotvec([[0.3, -2, 1], [2.5, 0.4, -0.7]]).as_matrix(),
        lambda R, inputs: (inputs[0] @ R.T, R @ inputs[1] @ R.T),
        lambda R, output: output @ torch.from_numpy(R).T,
    )


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("drone")
    with pytest.raises(SystemExit, match="0"):
        main(["train", "drone-anisotropic", *SMALL_OVERRIDES, "--out", str(output_directory)])
    return output_directory


def test_simulated_flights_are_reproducible_and_distinct():
    flight_config = FlightConfig(train_flights=3, val_flights=2, test_flights=2)
    flights = [flight for split in ("train", "val", "test") for flight in flight_config.simulate_split(split)]
    assert_array_equal(flights[3].measured, FlightConfig().simulate_flight("val", 0).measured)
    assert (
        len({flight.truth[0, 0] for flight in [*flights, FlightConfig(seed=1).simulate_flight("train", 0)]})
        == 8
    )
    for flight in flights:
        assert 114 <= len(flight.truth) / SAMPLE_RATE <= 234
        assert (np.ptp(integrate_velocities(flight.truth), axis=0) < [220, 220, 90]).all()
        assert np.abs(np.diff(flight.truth, axis=0)).max() < 1  # no jump at a waypoint


@pytest.mark.parametrize("flight_config", [FlightConfig(), ANISOTROPIC])
def test_simulated_noise_has_reported_covariance(flight_config):
    truth, measured, covariances = flight_config.simulate_flight("train", 0)
    whitened = np.linalg.solve(np.linalg.cholesky(covariances), (measured - truth)[..., None])[..., 0]
    assert_allclose(whitened.T @ whitened / len(truth), np.eye(3), atol=0.04)


def test_isotropic_noise_matches_equation_45():
    truth, _, covariances = FlightConfig().simulate_flight("train", 0)
    speed = np.linalg.norm(truth, axis=1)
    sigma = 0.2 + (1.0 - 0.2) / (1 + np.exp(-0.8 * (speed - speed.mean())))
    assert_allclose(covariances, sigma[:, None, None] ** 2 * np.eye(3))


def test_anisotropic_noise_is_elongated_and_varies_quickly():
    values, axes = np.linalg.eigh(simulate_measurements(sample_count=5000)[1])
    assert_allclose(values[:, 2] / values[:, 0], 30**2)
    assert np.median(np.abs((axes[20:, :, 2] * axes[:-20, :, 2]).sum(1))) < np.cos(np.radians(40))
    assert np.median(np.abs(np.log(values[20:, 2] / values[:-20, 2]))) > np.log(2)


def test_track_errors_with_constant_bias_match_known_values():
    truth = np.tile([0.0, 0, 10], (100 * SAMPLE_RATE, 1))
    errors = compute_track_errors(
        return_measurements, [Flight(truth, truth + np.array([0.03, 0.04, 0]), None)]
    )
    assert errors == pytest.approx({"ate": 5 / 3**0.5, "ate_percent": 0.5 / 3**0.5, "rpe": 0.1}, rel=1e-3)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_kalman_smoother_matches_rauch_tung_striebel(order):
    velocities, covariances = simulate_measurements(sample_count=40)
    F, H = np.kron(np.eye(order) + np.eye(order, k=1), np.eye(3)), np.eye(3, 3 * order)
    Q = np.diag([0.0] * (3 * order - 3) + [0.05**2] * 3)
    x = H.T @ velocities[0]
    P = 1e6 * np.eye(3 * order)
    filtered = []
    for v, C in zip(velocities, covariances, strict=True):
        gain = P @ H.T @ np.linalg.inv(H @ P @ H.T + C)
        x, P = x + gain @ (v - H @ x), P - gain @ H @ P
        filtered.append((x, P))
        x, P = F @ x, F @ P @ F.T + Q
    states = [filtered[-1][0]]
    for x, P in filtered[-2::-1]:
        states.append(x + P @ F.T @ np.linalg.solve(F @ P @ F.T + Q, states[-1] - F @ x))
    assert_allclose(KalmanSmoother(order, 0.05)(velocities, covariances), states[::-1] @ H.T, atol=1e-3)


@pytest.mark.parametrize("flight_config", [FlightConfig(), ANISOTROPIC])
@pytest.mark.parametrize("covariance", ["none", "plain", "log"])
def test_estimate_under_rotation_is_equivariant_except_resnet(covariance, flight_config):
    for options in ({"kind": "reln"}, {"smoother": False}, {"fit": False}, {"kind": "vn"}, {"causal": True}):
        assert (
            compute_rotation_error(build_random_model(covariance=covariance, **options), flight_config) < 1e-9
        )
    assert (
        compute_rotation_error(build_random_model(covariance=covariance, kind="resnet"), flight_config) > 1e-3
    )


def test_fit_parabola_with_any_weights_reproduces_parabola():
    network = build_random_model(smoother=False).network
    _, covariances = simulate_measurements()
    parabola = torch.linspace(-1, 2, 150, dtype=torch.float64)[None, :, None] ** torch.arange(3)
    fitted = network.fit_parabola(parabola, lie.log_covariance(torch.from_numpy(covariances))[None])
    assert_allclose(fitted.detach(), parabola, atol=1e-8)


@pytest.mark.parametrize("sample_count", [1, 2, 3, 4, 5, 60])
def test_estimate_on_short_flight_preserves_constant_velocity(sample_count):
    velocities = [[3, 0, -200]] * sample_count
    assert_allclose(
        build_random_model().estimate(velocities, simulate_measurements(sample_count=sample_count)[1]),
        velocities,
        atol=1e-5,
    )


@pytest.mark.parametrize("smoother", [False, True])
def test_estimate_is_independent_of_units_and_chunk_size(monkeypatch, smoother):
    model = build_random_model(smoother=smoother)
    velocities, covariances = simulate_measurements(sample_count=6000)
    expected = model.estimate(velocities, covariances)
    assert_allclose(model.estimate(100 * velocities, 100**2 * covariances), 100 * expected, atol=1e-6)
    monkeypatch.setattr(drone, "CHUNK_SAMPLES", 3000)
    assert_allclose(
        model.estimate(velocities, covariances), expected, rtol=0, atol=1e-7 if smoother else 1e-10
    )


def test_short_run_in_any_frame_halves_integration_error(run_directory):
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert max(metrics["ate"], metrics["ate_kalman"]) < metrics["ate_integration"] / 2
    for name in ("ate", "ate_percent", "rpe"):
        assert metrics[f"{name}_rotated"] == pytest.approx(metrics[name], rel=1e-8)


@pytest.mark.parametrize(
    ("fault", "bound"), [("none", 1.05), ("gaps", 1.05), ("miscalibrated", 0.9), ("heavy_tails", 0.85)]
)
def test_short_run_with_sensor_fault_matches_or_beats_kalman(run_directory, fault, bound):
    """Uses the RPE, because the ATE of a few flights is too noisy for these bounds."""
    flights = FlightConfig(noise="anisotropic", fault=fault, test_flights=2).simulate_split("test")
    kalman = min(
        compute_track_errors(KalmanSmoother(*parameters), flights)["rpe"]
        for parameters in ((1, 0.1), (2, 0.005), (3, 2.5e-4), (3, 5e-4))
    )
    assert (
        compute_track_errors(jettag.load_drone_model(run_directory).estimate, flights)["rpe"] < bound * kalman
    )


@pytest.mark.parametrize(("sample_count", "variance"), [(4, 1e5), (160, 1e6), (160, 1e20)])
def test_estimate_with_zero_filled_gap_interpolates_accurately(run_directory, sample_count, variance):
    truth, velocities, covariances = (array[:1200] for array in ANISOTROPIC.simulate_flight("val", 0))
    gap = slice(500, 500 + sample_count)
    velocities[gap] = 0
    covariances[gap] = variance * np.eye(3)
    errors = np.linalg.norm(
        jettag.load_drone_model(run_directory).estimate(velocities, covariances) - truth, axis=1
    )
    assert errors[gap].mean() < np.linalg.norm(truth[gap], axis=1).mean() / 2
    assert np.delete(errors, gap).mean() < 0.15


def test_estimate_with_low_noise_halves_integration_error(run_directory):
    truth, measured, covariances = ANISOTROPIC.simulate_flight("test", 0)
    low_noise_flights = [Flight(truth, truth + (measured - truth) / 10, covariances / 10**2)]
    errors = (
        compute_track_errors(jettag.load_drone_model(run_directory).estimate, low_noise_flights),
        compute_track_errors(return_measurements, low_noise_flights),
    )
    assert errors[0]["rpe"] < errors[1]["rpe"] / 2


def test_smooth_velocities_matches_kalman_and_passes_gradcheck():
    velocities, covariances = (
        torch.from_numpy(array)[None] for array in simulate_measurements(sample_count=6)
    )
    stiffness = torch.tensor([0, 4.0, 0]).double().expand(1, 6, 3)
    expected = KalmanSmoother(2, 0.5)(*simulate_measurements(sample_count=6))
    assert_allclose(smooth_velocities(velocities, covariances.inverse(), stiffness)[0], expected)
    inputs = [x.clone().requires_grad_() for x in (velocities, covariances + torch.eye(3), stiffness + 1)]
    assert torch.autograd.gradcheck(lambda v, P, s: smooth_velocities(v, P + P.mT, s), inputs, fast_mode=True)


def test_causal_model_uses_only_past_samples_and_reduces_drift(tmp_path):
    overrides = [
        "data.train_flights=1",
        "data.val_flights=1",
        "data.test_flights=1",
        "model.width=2",
        "model.blocks=0",
    ]
    metrics = jettag.train("drone-causal", overrides, out=tmp_path)
    assert metrics["ate"] < metrics["ate_integration"] / 2
    model = jettag.load_drone_model(tmp_path)
    velocities, covariances = simulate_measurements(sample_count=300)
    expected = model.estimate(velocities, covariances)
    for length in (1, 79, 80, 81, 207):
        assert_allclose(
            model.estimate(velocities[:length], covariances[:length]), expected[:length], atol=1e-9
        )


def test_loaded_model_reproduces_metrics_and_plots(run_directory, tmp_path):
    model = jettag.load_drone_model(run_directory)
    errors = compute_track_errors(model.estimate, model.data.simulate_split("test"))
    assert errors["ate"] == pytest.approx(json.loads((run_directory / "metrics.json").read_text())["ate"])
    model.plot(tmp_path / "tracks.png")
    assert (tmp_path / "tracks.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(JettagError, match=r"tracks\.pdf: the plot is a PNG"):
        model.plot(tmp_path / "tracks.pdf")


def test_estimate_accepts_tensors_views_and_omitted_covariances():
    model = build_random_model(covariance="none")
    velocities, covariances = simulate_measurements()
    expected = model.estimate(velocities, covariances)
    assert_array_equal(model.estimate(torch.from_numpy(velocities)), expected)
    assert_array_equal(model.estimate(velocities[::-1].copy()[::-1]), expected)


@pytest.mark.parametrize("covariance", ["none", "plain", "log"])
@pytest.mark.parametrize(
    ("invalid", "cause"),
    [
        (np.diag([1.0, -1, 1]), "positive definite"),
        (np.zeros((3, 3)), "positive definite"),
        (np.tri(3), "symmetric"),
        (np.full((3, 3), np.nan), "finite"),
    ],
)
def test_estimate_with_invalid_covariance_reports_flight_index(covariance, invalid, cause):
    velocities, covariances = simulate_measurements(sample_count=5000)
    covariances[4500] = invalid
    with pytest.raises(JettagError, match=f"index .?4500.* is not .*{cause}"):
        build_random_model(covariance=covariance).estimate(velocities, covariances)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda v, C: (v.T, C), r"shape \(3, 150\)"),
        (lambda v, C: (v[:0], C[:0]), r"shape \(0, 3\)"),
        (lambda v, C: (v, C[1:]), r"must have \(150, 3, 3\)"),
        (lambda v, C: (v,), "needs `covariances`"),
        (lambda v, C: ("flight.npy", C), "`velocities` is not an array of real numbers"),
        (lambda v, C: (v, C * 1j), "`covariances` is not an array of real numbers"),
        (lambda v, C: (np.where(v == v[7, 1], np.nan, v), C), "index 7 is not finite"),
        (lambda v, C: (np.ma.masked_equal(v, v[7, 1]), C), "index 7 is not finite"),
        (lambda v, C: (v * 1e200, C), "too large"),
    ],
)
def test_estimate_with_invalid_arrays_raises(corrupt, message):
    with pytest.raises(JettagError, match=message):
        build_random_model().estimate(*corrupt(*simulate_measurements()))


def test_load_drone_model_with_other_task_raises(tmp_path):
    write_model(tmp_path / "other.safetensors", {}, {"config": {"task": "platonic"}})
    with pytest.raises(JettagError, match="not for drone"):
        jettag.load_drone_model(tmp_path / "other.safetensors")


def test_network_with_empty_batch_has_zero_gradients():
    network = DroneConfig(task="drone").build_network()
    network(torch.zeros(0, 240, 3), torch.zeros(0, 240, 3, 3)).sum().backward()
    assert not any(weight.grad.any() for weight in network.parameters())
