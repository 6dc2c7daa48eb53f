"""Classification of Platonic solids from the homographies between their faces, under camera rotations."""

from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
from pydantic import Field
from scipy.linalg import logm
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from jettag.config.schema import StrictConfig
from jettag.experiments.algebra.networks import AlgebraModelConfig, ReLNConfig, Signature, build_network
from jettag.experiments.algebra.task import SL3
from jettag.experiments.task import ExperimentConfig, ExperimentTask
from jettag.runtime.distributed import DistributedContext
from jettag.training.task import Batch, Step

GOLDEN_RATIO = (1 + 5**0.5) / 2
SOLID_VERTICES = {
    "octahedron": np.concatenate([np.eye(3), -np.eye(3)]),
    "icosahedron": np.array(
        [np.roll([a, b * GOLDEN_RATIO, 0], shift) for a, b, shift in product((1, -1), (1, -1), range(3))]
    ),
    "tetrahedron": np.array([[1, 1, 1], [-1, -1, 1], [-1, 1, -1], [1, -1, -1]]),
}
SOLID_CENTRE = np.array([5, 3, 10])  # the camera is at the origin
EDGES_PER_SAMPLE = 12
VALIDATION_ROTATIONS = 10
EVALUATION_BATCH_SIZE = 1000


@cache
def compute_edge_features() -> tuple[Tensor, np.ndarray]:
    """Compute three log-homographies for each directed edge, (96, 8, 3), and each solid's edge count."""
    solids = [_compute_log_homographies(vertices) for vertices in SOLID_VERTICES.values()]
    return SL3.features(torch.from_numpy(np.concatenate(solids))), np.array([len(edges) for edges in solids])


def _compute_log_homographies(vertices: np.ndarray) -> np.ndarray:
    apex: dict[tuple[int, int], int] = {}  # directed edge -> third vertex of its anticlockwise face
    for face in ConvexHull(vertices).simplices:
        a, b, c = face if np.linalg.det(vertices[face]) > 0 else face[::-1]
        apex |= {(a, b): c, (b, c): a, (c, a): b}
    points = (vertices + SOLID_CENTRE).T
    logarithms = []
    for (a, b), c in sorted(apex.items()):
        d = apex[b, a]
        inverse = np.linalg.inv(points[:, [a, b, c]])
        faces = [a, d, b], [b, a, d], [d, b, a]
        logarithms.append([_compute_real_log(points[:, face] @ inverse) for face in faces])
    return np.array(logarithms)


def _compute_real_log(H: np.ndarray) -> np.ndarray:
    # Many homographies have negative eigenvalues, and the benchmark uses the logarithm's real part. A small
    # phase does not change it, and prevents rounding from splitting equal eigenvalues across the branch cut.
    return logm(H / np.cbrt(np.linalg.det(H)) * np.exp(-1e-3j)).real


def draw_samples(count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Draw edge indices (count, 12), each row with replacement from one solid, and the solids' labels."""
    edge_counts = compute_edge_features()[1]
    labels = rng.integers(len(edge_counts), size=count)
    stops = edge_counts.cumsum()[labels, None]
    edges = rng.integers(stops - edge_counts[labels, None], stops, (count, EDGES_PER_SAMPLE))
    return torch.from_numpy(edges), torch.from_numpy(labels)


def draw_camera_views(count: int, rng: np.random.Generator) -> Tensor:
    """Draw the edge features under `count` camera rotations, (count, 96, 8, 3).

    As in the published benchmark, the rotations are not uniform on SO(3).
    """
    rotations = Rotation.from_euler("zyx", rng.uniform(0, 36, (count, 3))).as_matrix()
    return SL3.adjoint(torch.from_numpy(rotations)[:, None], compute_edge_features()[0]).float()


class PlatonicDataConfig(StrictConfig):
    # The random seed of the validation and test samples.
    seed: int = Field(default=0, ge=0)
    # The number of training samples in an epoch. Every step draws new samples.
    epoch_samples: int = Field(default=10_000, gt=0)
    # The number of validation samples, which select the best epoch.
    val_samples: int = Field(default=1_000, gt=0, le=1_000_000)
    # The number of test samples, on which metrics.json is computed.
    test_samples: int = Field(default=1_000, gt=0, le=1_000_000)
    # Rotate the camera at random for each training batch, and in validation.
    augment: bool = False
    # The number of camera rotations over which `accuracy_rotated` is averaged.
    rotations: int = Field(default=500, gt=0, le=10_000)


class PlatonicConfig(ExperimentConfig):
    data: PlatonicDataConfig = PlatonicDataConfig()  # The samples: sets of 12 edges of one solid.
    model: AlgebraModelConfig = ReLNConfig()  # The network's architecture.

    def build_network(self) -> nn.Module:
        return build_network(self.model, Signature(SL3, 3, len(SOLID_VERTICES), set_size=EDGES_PER_SAMPLE))


class PlatonicTask(ExperimentTask):
    schema = PlatonicConfig
    supports_cuda_graphs = True

    def __init__(self, config: PlatonicConfig, ranks: DistributedContext) -> None:
        super().__init__(config, ranks)
        self.model = config.build_network()
        self.sample_count = self.data.epoch_samples
        self.fixed_view = compute_edge_features()[0].float()[None]

    def build_batch(self, step: Step) -> Batch:
        rng = step.create_rng()
        sets, labels = draw_samples(step.batch_size, rng)
        (view,) = draw_camera_views(1, rng) if self.data.augment else self.fixed_view
        return {"view": view} | self.select_local_samples(sets=sets, labels=labels)

    def sum_losses(self, batch: Batch) -> Tensor:
        return cross_entropy(self.model(batch["view"], batch["sets"]), batch["labels"], reduction="sum")

    def validate(self) -> dict[str, float]:
        rng = np.random.default_rng([self.data.seed, 2])
        sets, labels = draw_samples(self.data.val_samples, rng)
        views = draw_camera_views(VALIDATION_ROTATIONS, rng) if self.data.augment else self.fixed_view
        return self._evaluate(views, sets, labels)

    def build_report(self) -> dict[str, Any]:
        rng = np.random.default_rng([self.data.seed, 3])
        sets, labels = draw_samples(self.data.test_samples, rng)
        rotated = self._evaluate(draw_camera_views(self.data.rotations, rng), sets, labels)
        return self._evaluate(self.fixed_view, sets, labels) | {"accuracy_rotated": rotated["accuracy"]}

    def build_header(self) -> dict[str, Any]:
        return {"classes": list(SOLID_VERTICES)}

    def _evaluate(self, views: Tensor, sets: Tensor, labels: Tensor) -> dict[str, float]:
        chunks = sets.to(self.ranks.device).split(EVALUATION_BATCH_SIZE)
        total_loss = correct_count = 0.0
        for view in views.to(self.ranks.device):
            logits = torch.cat([self.model(view, chunk) for chunk in chunks]).cpu().double()
            total_loss += float(cross_entropy(logits, labels))
            correct_count += int((logits.argmax(-1) == labels).sum())
        return {"loss": total_loss / len(views), "accuracy": correct_count / (len(views) * len(labels))}
