"""The SVHN, CIFAR-10 and STL-10 benchmarks."""

import math
from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from jettag.errors import JettagError
from jettag.experiments.images import classification
from jettag.experiments.images.readers import PHOTO_SIDES, DatasetName, read_photos
from jettag.experiments.task import load_experiment
from jettag.integration import rotations, scalings, transformed


class PhotoDataConfig(classification.ImageDataConfig):
    # The directory with the data set's binary or .mat files.
    photos: str
    # The data set, which determines the file format and the image size.
    dataset: DatasetName = "cifar10"
    # The number of training photos, stratified by class. By default, all that are not held out.
    train_size: int | None = Field(default=None, ge=classification.CLASS_COUNT)
    # The number of validation photos, which are held out from the training files.
    val_size: int = Field(default=2_000, ge=classification.CLASS_COUNT)
    # The random seed of the split into training and validation photos.
    seed: int = Field(default=0, ge=0)
    # The number of samples in an epoch. By default, the number of training photos.
    epoch_samples: int | None = Field(default=None, gt=0)
    # Shift each training photo by up to an eighth of its side, and mirror it, at random.
    augment: bool = True
    # With `augment`, the side in pixels of a random square that is filled with grey.
    cutout: int = Field(default=0, ge=0)
    # With `augment`, also rotate by multiples of 90° and shrink by a factor of up to 4 (thesis, §5.4.4.2).
    distort: bool = False

    @property
    def image_shape(self) -> tuple[int, int]:
        return 3, PHOTO_SIDES[self.dataset]

    @property
    def test_transforms(self) -> Tensor:
        return rotations(torch.arange(1, 4) * math.pi / 2)

    def load_dataset(self) -> classification.ImageDataset:
        pixels, labels = read_photos(self.photos, self.dataset, "train")
        test = read_photos(self.photos, self.dataset, "test")
        if self.val_size + (self.train_size or classification.CLASS_COUNT) > len(labels):
            raise JettagError(
                f"{self.photos}: has only {len(labels):,} training photos. Lower data.val_size from "
                f"{self.val_size}, or data.train_size."
            )
        order = classification.draw_stratified_order(labels, np.random.default_rng(self.seed))
        train, val = order[: -self.val_size][: self.train_size], order[-self.val_size :]
        arrays = {"train": (pixels[train], labels[train]), "val": (pixels[val], labels[val]), "test": test}
        splits = {name: (torch.from_numpy(x), torch.from_numpy(y)) for name, (x, y) in arrays.items()}
        return classification.ImageDataset(splits, classification.hash_arrays(pixels, labels, train, val))

    def augment_images(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        side = images.shape[-1]
        padded = nn.functional.pad(images, [side // 8] * 4, "reflect")
        augmented = torch.empty_like(images)
        for image, output in zip(padded, augmented, strict=True):
            row, column = rng.integers(side // 4 + 1, size=2)
            crop = image[:, row : row + side, column : column + side]
            output[:] = crop.flip(-1) if rng.random() < 0.5 else crop
            row, column = rng.integers(side, size=2) - self.cutout // 2
            output[:, max(row, 0) : row + self.cutout, max(column, 0) : column + self.cutout] = 0.5
        if not self.distort:
            return augmented
        angles = torch.from_numpy(rng.integers(4, size=len(images)) * math.pi / 2)
        factors = torch.from_numpy(rng.uniform(0.25, 1, len(images)))
        return transformed(augmented, rotations(angles) @ scalings(factors))


class PhotosConfig(classification.ImageConfig):
    # The photographs, their split and their augmentation.
    data: PhotoDataConfig = Field(default_factory=dict, validate_default=True)


class PhotosTask(classification.ImageTask):
    schema = PhotosConfig


def load_photo_model(source: str | Path) -> nn.Module:
    """Load a photograph classifier from the model file or run directory `source`.

    It is in evaluation mode, and maps images (batch, 3, side, side) in [0, 1] to logits (batch, 10).
    """
    return load_experiment(source, "photos")[0]
