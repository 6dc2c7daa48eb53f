import gzip

import numpy as np
import pytest
import torch

import jettag
from jettag.errors import JettagError
from jettag.experiments.images.digits import DigitDataConfig, DigitsTask
from jettag.experiments.images.readers import read_mnist
from jettag.runtime.distributed import DistributedContext
from jettag.training.launch import check_config, load_config
from jettag.training.task import Step
from tests.training.jobs import assert_runs_identical, deduplicate_overrides, read_final_state, run_job

SMALL_OVERRIDES = [
    "model.integration=monomials",
    "model.fields=[3,6]",
    "model.kernels=[4,2]",
    "model.selection.pool=8",
    "model.selection.keep=3",
]
RUN_OVERRIDES = [
    "data.train_size=200",
    "data.val_size=50",
    "data.epoch_samples=320",
    "train.epochs=4",
    "compute.device=cpu",
]


def generate_dot_images(count=400):
    """Generate images in which class d has d + 1 dots, so that the class is invariant under rotation."""
    rng = np.random.default_rng(0)
    labels = np.arange(count, dtype=np.uint8) % 10
    cells = np.zeros((count, 16), np.uint8)
    for row, label in zip(cells, labels, strict=True):
        row[rng.permutation(16)[: label + 1]] = 255
    images = np.kron(cells.reshape(-1, 4, 4), np.pad(np.ones((1, 3, 3), np.uint8), ((0, 0), (1, 1), (1, 1))))
    return np.pad(images, ((0, 0), (4, 4), (4, 4))), labels


def write_idx(directory, split, images, labels):
    for name, array in (("images-idx3", images), ("labels-idx1", labels)):
        header = np.array([0x800 + array.ndim, *array.shape], ">i4").tobytes()
        (directory / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))


@pytest.fixture(scope="module")
def digit_overrides(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mnist")
    write_idx(directory, "train", *generate_dot_images())
    return [f"data.digits={directory}", *RUN_OVERRIDES]


@pytest.fixture(scope="module")
def trained_runs(digit_overrides, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    names = "rotated-mnist", "scaled-mnist"
    return directory, {
        name: jettag.train(
            name,
            deduplicate_overrides(*digit_overrides, *SMALL_OVERRIDES, "train.epochs=12"),
            out=directory / name,
        )
        for name in names
    }


def test_digits_task_with_either_variant_learns_and_prunes(trained_runs):
    directory, metrics = trained_runs
    for name, run_metrics in metrics.items():
        assert (
            run_metrics["accuracy"] > 0.25
            and run_metrics["digits"] == 150
            and 0 < run_metrics["invariance_error"] < 1
        )
        assert len(jettag.load_digit_model(directory / name).integration.active_indices) == 3


def test_loaded_streams_during_training_stay_frozen(trained_runs, digit_overrides, tmp_path):
    sources = [trained_runs[0] / name for name in trained_runs[1]]
    metrics = jettag.train(
        "rotated-mnist", [*digit_overrides, f"streams=[{sources[0]},{sources[1]}]"], out=tmp_path
    )
    assert metrics["accuracy"] > 0.25
    for stream, source in zip(jettag.load_digit_model(tmp_path).streams, sources, strict=True):
        original = jettag.load_digit_model(source).state_dict()
        assert all(torch.equal(value, original[name]) for name, value in stream.state_dict().items())


def test_trainable_stream_beside_frozen_stream_is_updated(trained_runs, digit_overrides, tmp_path):
    stream_config = "{fields: [3, 6], kernels: [4, 2], integration: mean}"
    overrides = [
        *digit_overrides,
        f"streams=[{trained_runs[0] / 'scaled-mnist'}, {stream_config}]",
        "head=concatenate",
    ]
    assert jettag.train("rotated-mnist", overrides, out=tmp_path)["accuracy"] > 0.25
    frozen, trainable = jettag.load_digit_model(tmp_path).streams
    assert torch.equal(
        frozen.hidden.weight, jettag.load_digit_model(trained_runs[0] / "scaled-mnist").hidden.weight
    )
    assert (trainable.norm.weight != 1).all() and trainable.norm.running_mean.all()


@pytest.mark.parametrize("method", ["least_squares", "magnitude", "connectivity"])
def test_run_interrupted_during_pruning_resumes_exactly(digit_overrides, tmp_path, method):
    def train_run(name, **options):
        overrides = *digit_overrides, *SMALL_OVERRIDES, f"model.selection.method={method}"
        return run_job("train", "rotated-mnist", "--out", tmp_path / name, *overrides, **options)

    assert train_run("uninterrupted") == [0]
    for step, expected_count in ((2, 8), (3, 4), (9, 3)):  # pruning occurs after steps 4 and 8
        assert train_run("resumed", fault="SIGUSR1", step=step) == [75]
        assert read_final_state(tmp_path / "resumed")["model/integration.kept"].sum() == expected_count
    assert train_run("resumed") == [0]
    assert_runs_identical(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_load_dataset_splits_are_stratified_and_disjoint(digit_overrides):
    source = digit_overrides[0].partition("=")[2]
    small, large = (
        DigitDataConfig(digits=source, train_size=size, val_size=50, test_size=100).load_dataset().splits
        for size in (30, 250)
    )
    assert small["train"][1].bincount().tolist() == [3] * 10
    assert torch.equal(small["test"][0], large["test"][0])
    assert len(torch.cat([images for images, _ in large.values()]).unique(dim=0)) == 400
    with pytest.raises(JettagError, match="has 400 digits, which leaves none to test on"):
        DigitDataConfig(digits=source).load_dataset()


@pytest.mark.parametrize("label_first", [False, True])
def test_read_mnist_from_csv_and_idx_returns_same_digits(tmp_path, label_first):
    images, labels = generate_dot_images(30)
    write_idx(tmp_path, "train", images[:20], labels[:20])
    write_idx(tmp_path, "t10k", images[20:], labels[20:])
    table = np.column_stack([labels, images.reshape(30, -1)][:: 1 if label_first else -1])
    style = {"header": "label,pixel0", "comments": "", "newline": "\r\n", "encoding": "utf-8-sig"}
    np.savetxt(tmp_path / "digits.csv", table, "%d", ",", **style if label_first else {})
    for source in (tmp_path, tmp_path / "digits.csv"):
        np.testing.assert_equal(read_mnist(source), (images, labels))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("train-images-idx3-ubyte.gz", gzip.compress(bytes(900)), "not one of MNIST's files"),
        ("train-images-idx3-ubyte.gz", b"<html>", "cannot be read"),
        ("t10k-labels-idx1-ubyte", b"", "needs both t10k-images"),
        ("digits.csv", b"1,2,3\n", "has 3 columns"),
        ("digits.csv", b"1,2,300\n", "not a table of digits"),
        ("digits.csv", b"1,2\n#N/A,2\n", "not a table of digits"),
        ("digits.csv", b"pixel1,pixel0\n" + b"0," * 784 + b"7", "out of order"),
        ("digits.csv", b"", "has 1 columns"),
        ("digits.csv", b"0," * 784 + b"7", "labels are not the digits"),
    ],
    ids=range(9),
)
def test_read_mnist_with_invalid_file_names_file_and_cause(tmp_path, name, content, cause):
    write_idx(tmp_path, "train", *generate_dot_images(10))
    (tmp_path / name).write_bytes(content)
    with pytest.raises(JettagError, match=f"{tmp_path.name}.*{cause}"):
        read_mnist(tmp_path / name if name.endswith(".csv") else tmp_path)


@pytest.mark.parametrize("size", [20, 128])
def test_build_batch_with_short_epochs_covers_all_digits(digit_overrides, size):
    overrides = f"data.train_size={size}", "data.epoch_samples=32", "data.augment=false"
    task = DigitsTask(
        load_config("rotated-mnist", deduplicate_overrides(*digit_overrides, *overrides)),
        DistributedContext(),
    )
    images = torch.cat(
        [task.build_batch(Step(0, index, task.sample_count, 32))["images"] for index in range(4)]
    )
    assert len(images.unique(dim=0)) == size


def test_check_config_with_streams_of_other_split_raises(trained_runs, digit_overrides):
    sources = [str(trained_runs[0] / name) for name in trained_runs[1]]
    with pytest.raises(JettagError, match="may be among the test digits"):
        check_config(
            "rotated-mnist",
            deduplicate_overrides(*digit_overrides, f"streams={sources}", "data.train_size=100"),
        )
