import numpy as np
import pytest
import torch
from scipy.io import savemat

import jettag
from jettag.errors import JettagError
from jettag.experiments.images.photos import PhotoDataConfig, load_photo_model
from jettag.experiments.images.readers import PHOTO_SIDES, read_photos


def write_photos(directory, dataset, split, images, labels):
    """Write `images` (count, rows, columns, colours) and `labels` in the published format of `dataset`."""
    directory.mkdir(parents=True, exist_ok=True)
    if dataset == "svhn":
        content = {
            "X": np.moveaxis(images, 0, -1),
            "y": np.where(labels, labels, 10)[:, None].astype(np.uint8),
        }
        savemat(directory / f"{split}_32x32.mat", content, do_compression=True)
    elif dataset == "stl10":
        (directory / f"{split}_X.bin").write_bytes(b"".join(image.tobytes("F") for image in images))
        (directory / f"{split}_y.bin").write_bytes(bytes(int(label) + 1 for label in labels))
    else:
        names = [f"data_batch_{number}" for number in range(1, 6)] if split == "train" else ["test_batch"]
        for name, rows in zip(names, np.array_split(range(len(labels)), len(names)), strict=True):
            records = (bytes([labels[row], *np.moveaxis(images[row], -1, 0).flat]) for row in rows)
            (directory / f"{name}.bin").write_bytes(b"".join(records))


def write_tinted_photos(directory, dataset, count=60):
    """Write noise images with one colour for each class, and return the test split."""
    rng = np.random.default_rng(0)
    labels = np.arange(count) % 10
    side = PHOTO_SIDES[dataset]
    colours = rng.integers(200, size=(10, 1, 1, 3))
    for split in ("train", "test"):
        images = (colours[labels] + rng.integers(56, size=(count, side, side, 3))).astype(np.uint8)
        write_photos(directory, dataset, split, images, labels)
    return images, labels


@pytest.mark.parametrize("dataset", PHOTO_SIDES)
def test_read_photos_in_published_format_returns_images_and_labels(tmp_path, dataset):
    images, labels = write_tinted_photos(tmp_path / "unpacked", dataset, 10)
    for directory in (tmp_path, tmp_path / "unpacked"):
        np.testing.assert_equal(read_photos(directory, dataset, "test"), (np.moveaxis(images, -1, 1), labels))
    assert read_photos(tmp_path, dataset, "train")[1].tolist() == labels.tolist()


@pytest.mark.parametrize(
    ("dataset", "name", "corrupt", "cause"),
    [
        ("svhn", "test_32x32.mat", lambda content: content[:2000], "is damaged"),
        ("svhn", "test_32x32.mat", lambda content: b"<html>" * 50, "is damaged"),
        ("svhn", "test_32x32.mat", lambda content: b"", "is damaged"),
        ("svhn", "test_32x32.mat", lambda content: content[:128], "lacks the bytes"),
        ("cifar10", "test_batch.bin", lambda content: content[:-1], "is truncated"),
        ("cifar10", "test_batch.bin", lambda content: b"\x20" + content[1:], "one label from 0 to 9"),
        ("stl10", "test_y.bin", lambda content: content[1:], "one label from 1 to 10"),
        ("stl10", "test_X.bin", lambda content: b"", "is truncated"),
    ],
)
def test_read_photos_with_corrupt_file_names_file_and_cause(tmp_path, dataset, name, corrupt, cause):
    write_tinted_photos(tmp_path, dataset, 10)
    (tmp_path / name).write_bytes(corrupt((tmp_path / name).read_bytes()))
    with pytest.raises(JettagError, match=f"{name}: .*{cause}"):
        read_photos(tmp_path, dataset, "test")


def test_read_photos_with_cifar_pickle_raises(tmp_path):
    (tmp_path / "test_batch").write_bytes(b"\x80\x02}q\x01")
    with pytest.raises(JettagError, match=r"Unpack cifar-10-binary.*is a pickle"):
        read_photos(tmp_path, "cifar10", "test")


def test_load_dataset_splits_are_stratified_and_disjoint(tmp_path):
    write_tinted_photos(tmp_path, "svhn")
    splits = PhotoDataConfig(photos=str(tmp_path), dataset="svhn", val_size=20).load_dataset().splits
    assert [labels.bincount().tolist() for _, labels in splits.values()] == [[4] * 10, [2] * 10, [6] * 10]
    assert len(torch.cat([images for images, _ in splits.values()]).unique(dim=0)) == 120
    with pytest.raises(JettagError, match="has only 60 training photos"):
        PhotoDataConfig(photos=str(tmp_path), dataset="svhn", val_size=20, train_size=41).load_dataset()


def test_augment_images_shifts_mirrors_and_cuts_out():
    images = torch.zeros(200, 3, 32, 32)
    images[..., 10, 10] = 1
    augmented = PhotoDataConfig(photos="", cutout=4).augment_images(images, np.random.default_rng(0))[:, 0]
    _, rows, columns = (augmented == 1).nonzero().T.tolist()
    assert set(rows) == set(range(6, 15)) and set(columns) == {*range(6, 15), *range(17, 26)}
    assert (augmented == 0.5).sum((1, 2)).median() == 16
    areas = (
        PhotoDataConfig(photos="", distort=True)
        .augment_images(images + 1, np.random.default_rng(0))
        .mean((1, 2, 3))
    )
    assert 0.05 < areas.min() < 0.1 and areas.max() > 0.9


@pytest.mark.parametrize("config", ["svhn-scale", "cifar10-e2", "stl10"])
def test_shipped_config_with_narrow_model_learns(tmp_path, config):
    dataset = config.partition("-")[0]
    images, labels = write_tinted_photos(tmp_path, dataset, 40)
    overrides = {
        "data.photos": str(tmp_path),
        "data.val_size": 10,
        "data.epoch_samples": 200,
        "data.cutout": 0,
    }
    overrides |= {
        "model.fields": [6, 6, 6, 12],
        "model.kernels": [2, 2, 2, 2],
        "model.blocks": 1,
        "model.hidden": 32,
    }
    overrides |= {
        "train.epochs": 4,
        "train.batch_size": 10,
        "train.learning_rate": 0.03,
        "train.decay_at": [0.7],
    }
    metrics = jettag.train(config, overrides, out=tmp_path / "run")
    logits = load_photo_model(tmp_path / "run")(torch.from_numpy(images).movedim(-1, 1) / 255)
    assert (logits.argmax(1).numpy() == labels).mean() == metrics["accuracy"] > 0.3
