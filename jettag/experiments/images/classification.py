"""The ten-class image classification task of both the digit and the photograph benchmarks."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from jettag.config.schema import StrictConfig, validate_config
from jettag.errors import JettagError
from jettag.experiments.images.networks import ImageModelConfig
from jettag.experiments.task import ExperimentConfig, ExperimentTask, load_experiment
from jettag.integration import Classifier, MultiStream, invariance_error
from jettag.integration.streams import Head
from jettag.runtime.distributed import DistributedContext
from jettag.storage.model_file import compute_checksum
from jettag.training.task import Batch, LaunchContext, Step

CLASS_COUNT = 10
EVALUATION_BATCH_SIZE = 100


class ImageDataset(NamedTuple):
    splits: dict[str, tuple[Tensor, Tensor]]  # train, val, test -> images (uint8, or in [0, 1]) and labels
    digest: str  # SHA-256 of the data, and of the training and validation indices


class ImageDataConfig(StrictConfig):
    @property
    @abstractmethod
    def image_shape(self) -> tuple[int, int]:
        """The number of channels of an image, and its side in pixels."""

    @property
    @abstractmethod
    def test_transforms(self) -> Tensor:
        """The matrices (count, 2, 2) under which the invariance error is measured."""

    @abstractmethod
    def load_dataset(self) -> ImageDataset:
        """Read the images, and split them for training, validation and testing."""

    @abstractmethod
    def augment_images(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        """Return a randomly transformed copy of `images` (batch, channels, side, side)."""


class ImageConfig(ExperimentConfig):
    # The classifier's architecture.
    model: ImageModelConfig = ImageModelConfig()
    # Two or more networks under one head, instead of `model`. A model file or run directory is loaded and
    # frozen, and a `model` section is trained with the head.
    streams: list[str | ImageModelConfig] = []
    # How the streams' features are combined: map the others to the first stream's width, map all streams, or
    # concatenate them.
    head: Head = "map"

    @model_validator(mode="after")
    def _check_streams(self) -> Self:
        if len(self.streams) == 1:
            raise ValueError("`streams` needs two or more models")
        if any(stream.integration == "monomials" for stream in self.trainable_streams.values()):
            raise ValueError("a trainable stream cannot prune monomials. Set its `integration`")
        for model_config in (self.model, *self.trainable_streams.values()):
            model_config.compute_map_size(self.data.image_shape[1])
        return self

    @property
    def trainable_streams(self) -> dict[int, ImageModelConfig]:
        """The configs of the streams that are trained with the head, by index in `streams`."""
        return {index: stream for index, stream in enumerate(self.streams) if not isinstance(stream, str)}

    def build_classifier(self, model_config: ImageModelConfig) -> Classifier:
        channels, side = self.data.image_shape
        return Classifier(model_config, channels, side, CLASS_COUNT)

    def build_network(self, streams: Sequence[Classifier] = ()) -> nn.Module:
        """Build a head on the networks `streams`, or without them the classifier of `model`."""
        if not streams:
            return self.build_classifier(self.model)
        return MultiStream(streams, ["output"] * len(streams), CLASS_COUNT, self.head, self.trainable_streams)

    def rebuild_network(self, header: dict[str, Any], source: str | Path) -> nn.Module:
        stream_configs = (validate_config(ImageModelConfig, stream, source) for stream in header["streams"])
        return self.build_network([self.build_classifier(config) for config in stream_configs])

    def build_streams(self, digest: str) -> list[Classifier]:
        """Load or build each of `streams`. A loaded one must have been trained on the split with `digest`."""
        return [
            self._load_stream(stream, digest) if isinstance(stream, str) else self.build_classifier(stream)
            for stream in self.streams
        ]

    def _load_stream(self, source: str, digest: str) -> Classifier:
        network, _, header = load_experiment(source, self.task)
        if not isinstance(network, Classifier):
            raise JettagError(f"{source}: is a multi-stream model. List its streams in `streams` instead.")
        if header["split"] != digest:
            raise JettagError(
                f"{source}: was trained on other {self.task}, which may be among the test {self.task} here. "
                f"Use its data.{self.task}, data.seed, data.train_size and data.val_size."
            )
        return network


class ImageTask(ExperimentTask):
    def __init__(self, config: ImageConfig, ranks: DistributedContext) -> None:
        super().__init__(config, ranks)
        self.splits, self.digest = self.data.load_dataset()
        self.sample_count = self.data.epoch_samples or len(self.splits["train"][1])
        streams = config.build_streams(self.digest)
        self.stream_configs = [stream.config.model_dump(mode="json") for stream in streams]
        frozen = (stream for index, stream in enumerate(streams) if index not in config.trainable_streams)
        self.stream_checksums = [compute_checksum(stream.state_dict()) for stream in frozen]
        self.model = config.build_network(streams)

    @classmethod
    def check_config(cls, config: ImageConfig, context: LaunchContext) -> None:
        config.build_streams(config.data.load_dataset().digest)

    def build_batch(self, step: Step) -> Batch:
        images, labels = self.splits["train"]
        # The images are reshuffled after each pass, regardless of the epoch length. They are repeated if
        # there are fewer than a batch.
        pass_length = len(labels) * math.ceil(step.batch_size / len(labels))
        indices = replace(step, sample_count=pass_length).get_sample_indices() % len(labels)
        images = _to_unit_range(images[indices])
        if self.data.augment:
            images = self.data.augment_images(images, step.create_rng())
        return self.select_local_samples(images=images, labels=labels[indices])

    def sum_losses(self, batch: Batch) -> Tensor:
        return cross_entropy(self.model(batch["images"]), batch["labels"], reduction="sum")

    def after_step(self, progress: float) -> int:
        def iter_batches() -> Iterator[tuple[Tensor, Tensor]]:
            for batch in self.iter_sample_batches(self.config, self.ranks):
                yield batch["images"], batch["labels"]

        return self.model.prune(progress, iter_batches) if isinstance(self.model, Classifier) else 0

    def validate(self) -> dict[str, float]:
        return self._evaluate(*self.splits["val"])

    def build_report(self) -> dict[str, Any]:
        images, labels = self.splits["test"]
        metrics: dict[str, Any] = self._evaluate(images, labels)
        metrics |= {self.config.task: len(labels), "validation": self.validate()}
        first_batch = _to_unit_range(images[:EVALUATION_BATCH_SIZE]).to(self.ranks.device)
        metrics["invariance_error"] = invariance_error(self.model, first_batch, self.data.test_transforms)
        if isinstance(self.model, Classifier):
            metrics["live_parameters"] = self.model.count_active_parameters()
        return metrics

    def build_header(self) -> dict[str, Any]:
        return {"split": self.digest, "streams": self.stream_configs}

    def compute_fingerprint(self) -> dict[str, Any]:
        return {self.config.task: self.digest, "streams": self.stream_checksums}

    def _evaluate(self, images: Tensor, labels: Tensor) -> dict[str, float]:
        chunks = map(_to_unit_range, images.split(EVALUATION_BATCH_SIZE))
        logits = torch.cat([self.model(chunk.to(self.ranks.device)).cpu() for chunk in chunks])
        accuracy = float((logits.argmax(1) == labels).double().mean())
        return {"loss": float(cross_entropy(logits, labels)), "accuracy": accuracy, "error": 1 - accuracy}


def draw_stratified_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a permutation in which every contiguous range has the class proportions of `labels`."""
    quantiles = np.empty(len(labels))
    for label in range(CLASS_COUNT):
        indices = rng.permutation(np.flatnonzero(labels == label))
        quantiles[indices] = np.arange(len(indices)) / len(indices)
    return np.argsort(quantiles, kind="stable")


def hash_arrays(*arrays: np.ndarray) -> str:
    """Compute the hexadecimal SHA-256 of the bytes of `arrays`."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _to_unit_range(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else images / 255
