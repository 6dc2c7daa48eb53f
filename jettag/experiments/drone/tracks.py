"""Integration of velocities to tracks, and the tracks' error metrics and plot."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jettag.errors import JettagError
from jettag.experiments.drone.flights import SAMPLE_RATE, Flight
from jettag.runtime.files import write_bytes

RPE_SAMPLES = 2 * SAMPLE_RATE

# Maps velocities (samples, 3) and covariances (samples, 3, 3) to velocity estimates (samples, 3).
Estimator = Callable[[np.ndarray, np.ndarray], np.ndarray]


def return_measurements(velocities: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """Return `velocities` unchanged: the estimator of plain integration."""
    return velocities


def integrate_velocities(velocities: np.ndarray) -> np.ndarray:
    """Integrate `velocities` (samples, 3), in m/s, to positions (samples, 3), in m, from the origin."""
    return velocities.cumsum(0) / SAMPLE_RATE


def compute_track_errors(estimator: Estimator, flights: Sequence[Flight]) -> dict[str, float]:
    """Compute the ATE and RPE of `estimator` in m, and the ATE in % of the track length (Appendix G.4).

    They are root mean squares without alignment, averaged over `flights`.
    """
    rows = []
    for truth, measured, covariances in flights:
        drift = integrate_velocities(estimator(measured, covariances) - truth)
        ate = _compute_rms(drift)
        length = np.linalg.norm(truth, axis=-1).sum() / SAMPLE_RATE
        rows.append([ate, 100 * ate / length, _compute_rms(drift[RPE_SAMPLES:] - drift[:-RPE_SAMPLES])])
    return dict(zip(("ate", "ate_percent", "rpe"), np.mean(rows, 0).tolist(), strict=True))


def _compute_rms(vectors: np.ndarray) -> float:
    return float(np.sqrt(np.square(vectors).sum(-1).mean()))


def plot_tracks(flight: Flight, estimators: Mapping[str, Estimator], path: str | Path) -> None:
    """Write a PNG to `path` with each estimator's track from above, its end, and its position error."""
    if Path(path).suffix.lower() != ".png":
        raise JettagError(f"{path}: the plot is a PNG, so `path` must end in .png.")
    from jettag.evaluation import figures  # deferred because matplotlib is slow to import

    truth = integrate_velocities(flight.truth)
    inputs = flight.measured, flight.covariances
    tracks = {name: integrate_velocities(estimator(*inputs)) for name, estimator in estimators.items()}

    def draw_panels(track_ax: figures.Axes) -> None:
        figure = track_ax.get_figure(root=True)
        assert figure
        figure.set_size_inches(13, 4.4)
        grid = figure.add_gridspec(1, 3)
        track_ax.set_subplotspec(grid[0])
        end_ax, error_ax = figure.add_subplot(grid[1]), figure.add_subplot(grid[2])
        for ax, start, title in ((track_ax, 0, "From above"), (end_ax, -SAMPLE_RATE // 8, "The end")):
            for positions in tracks.values():
                ax.plot(*positions[start:, :2].T)
            ax.plot(*truth[start:, :2].T, "k--", linewidth=1, label="truth")
            ax.set(title=title, xlabel="x [m]", ylabel="y [m]")
            ax.set_aspect("equal", "datalim")
        for name, positions in tracks.items():
            distance = np.linalg.norm(positions - truth, axis=-1)
            error_ax.plot(np.arange(len(truth)) / SAMPLE_RATE, distance, label=figures.escape_label(name))
        error_ax.set(title="Distance from the truth", xlabel="Time [s]", ylabel="Error [m]", ylim=(0, None))
        error_ax.margins(x=0)
        end_ax.legend()
        error_ax.legend()

    write_bytes(path, figures.render_figure(draw_panels)["png"])
