"""The Rotated-MNIST and Scaled-MNIST benchmarks."""

import math
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from jettag.errors import JettagError
from jettag.experiments.images import classification
from jettag.experiments.images.readers import MNIST_SIDE, read_mnist
from jettag.experiments.task import load_experiment
from jettag.integration import rotations, scalings, transformed

MIN_SCALE = 0.3


class DigitDataConfig(classification.ImageDataConfig):
    # A directory with MNIST's IDX files, or a CSV file with one digit in each row.
    digits: str
    # The random transformation of each digit: a rotation by any angle, or a scale from 0.3 to 1.
    variant: Literal["rotated", "scaled"] = "rotated"
    # The number of training digits, stratified by class.
    train_size: int = Field(default=10_000, ge=classification.CLASS_COUNT)
    # The number of validation digits, stratified by class.
    val_size: int = Field(default=2_000, ge=classification.CLASS_COUNT)
    # The maximum number of test digits, which are taken from the remainder.
    test_size: int = Field(default=50_000, gt=0)
    # The random seed of the split, and of each digit's angle or scale.
    seed: int = Field(default=0, ge=0)
    # The number of samples in an epoch. It makes the number of steps independent of `train_size`.
    epoch_samples: int = Field(default=10_000, gt=0)
    # Rotate or rescale the training digits again, at random, in each batch.
    augment: bool = True
    # The largest factor by which augmentation enlarges or shrinks a digit, for the variant `scaled`.
    rescaling: float = Field(default=1.4, ge=1, le=4)

    @property
    def image_shape(self) -> tuple[int, int]:
        return 1, MNIST_SIDE

    @property
    def test_transforms(self) -> Tensor:
        if self.variant == "rotated":
            return rotations(torch.arange(1, 11) * math.pi / 22)
        return scalings(torch.arange(10, 20) / 20)

    def load_dataset(self) -> classification.ImageDataset:
        """Take the training digits from the start of a permutation, and the other splits from its end.

        Runs with different `train_size` therefore have the same test digits, if `test_size` digits remain.
        """
        pixels, labels = read_mnist(self.digits)
        remaining_count = len(labels) - self.train_size - self.val_size
        if remaining_count <= 0:
            raise JettagError(
                f"{self.digits}: has {len(labels):,} digits, which leaves none to test on. Lower "
                f"data.train_size from {self.train_size} and data.val_size from {self.val_size}."
            )
        rng = np.random.default_rng(self.seed)
        uniform = torch.from_numpy(rng.random(len(labels)))
        order = classification.draw_stratified_order(labels, rng)
        is_rotated = self.variant == "rotated"
        matrices = rotations(2 * math.pi * uniform) if is_rotated else scalings(1 - (1 - MIN_SCALE) * uniform)
        train, val = order[: self.train_size], order[-self.val_size :]
        test = order[: -self.val_size][-min(remaining_count, self.test_size) :]
        splits = {}
        for name, indices in {"train": train, "val": val, "test": test}.items():
            images = transformed(torch.from_numpy(pixels[indices, None]) / 255, matrices[indices])
            splits[name] = images, torch.tensor(labels[indices]).long()
        return classification.ImageDataset(splits, classification.hash_arrays(pixels, labels, train, val))

    def augment_images(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        uniform = torch.from_numpy(rng.uniform(-1, 1, len(images)))
        if self.variant == "rotated":
            return transformed(images, rotations(math.pi * uniform))
        return transformed(images, scalings(self.rescaling**uniform))


class DigitsConfig(classification.ImageConfig):
    # The digits, their split and their augmentation.
    data: DigitDataConfig = Field(default_factory=dict, validate_default=True)


class DigitsTask(classification.ImageTask):
    schema = DigitsConfig


def load_digit_model(source: str | Path) -> nn.Module:
    """Load a digit classifier from the model file or run directory `source`.

    It is in evaluation mode, and maps images (batch, 1, 28, 28) in [0, 1] to logits (batch, 10).
    """
    return load_experiment(source, "digits")[0]
