"""`jettag reproduce` on small copies of the benchmarks, which a local server provides."""

import hashlib
import json
import shlex
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from jettag.data.classes import JETCLASS_CLASSES
from jettag.datasets import fetch
from jettag.experiments import tagging_benchmarks
from jettag.experiments.tagging_benchmarks import BENCHMARKS
from tests.reading import samples
from tests.tagging.test_custom_code import NETWORK_CODE

JETS_PER_FILE = 20
SMALL_CONFIG = (
    "base: top-reln-plus\nmodel: {width: 16, blocks: 1}\ntrain: {epochs: 1, batch_size: 10}\n"
    "compute: {pairs: dense}\n"
)


def write_jetclass_archive(path, jets):
    jets = replace(jets, labels=np.arange(len(jets)) % len(JETCLASS_CLASSES))
    member = samples.write_tree(
        path.with_suffix(".root"), samples.build_jetclass_columns(jets, JETCLASS_CLASSES)
    )
    with tarfile.open(path, "w") as archive:
        archive.add(member, f"val_5M/{member.name}" if "val" in path.name else member.name)


WRITERS = {
    "top-tagging": samples.write_pelican,
    "quark-gluon": samples.write_energyflow,
    "jetclass": write_jetclass_archive,
}


@pytest.fixture
def publish_benchmark(tmp_path, monkeypatch):
    """A function that replaces a benchmark by a small one on loopback, and returns the requested paths."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    directory = tmp_path / "published"
    directory.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.yaml").write_text(SMALL_CONFIG)

    def publish(name):
        dataset = fetch.DATASETS[name]
        files = {split: names[:2] for split, names in BENCHMARKS[name].files.items()}
        checksums = {}
        jets = samples.load_bundled_jets()
        for index, file_name in enumerate(file_name for names in files.values() for file_name in names):
            WRITERS[name](directory / file_name, jets[index * JETS_PER_FILE :][:JETS_PER_FILE])
            checksums[file_name] = hashlib.new(
                dataset.algorithm, (directory / file_name).read_bytes()
            ).hexdigest()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(fetch.DATASETS, name, replace(dataset, url=url, checksums=checksums))
        jet_counts = {split: JETS_PER_FILE * len(names) for split, names in files.items()}
        monkeypatch.setitem(BENCHMARKS, name, replace(BENCHMARKS[name], files=files, jet_counts=jet_counts))
        return requests

    yield publish
    server.shutdown()
    server.server_close()


def find_row(output, name):
    return next(line for line in output.splitlines() if line.startswith(f"{name} ")).split()


@pytest.mark.parametrize("name", BENCHMARKS)
def test_reproduce_downloads_once_and_reports_test_metrics(name, publish_benchmark, run_command, tmp_path):
    requests = publish_benchmark(name)
    command = "reproduce", name, "--out", "out", "--models", "small.yaml", "--local", "--seeds"
    assert run_command(*command, 1)[0] == 0
    output = run_command(*command, 2, "--dry-run")[1]
    assert "NOT COMPARABLE with the published rows (small): 1 of 2 seeds have finished" in output
    status, output = run_command(*command, 2)
    assert status == 0, output
    assert "seed-0" not in output
    assert len(requests) == len(fetch.DATASETS[name].checksums)
    assert not list(tmp_path.glob("out/data/*.tar"))

    runs = [json.loads(path.read_text()) for path in tmp_path.glob("out/small/seed-*/metrics.json")]
    assert [run["split"] for run in runs] == ["test", "test"]
    row = find_row(output, "small")
    assert float(row[8]) == pytest.approx(np.mean([run["auc"] for run in runs]), abs=0.006)
    assert row[-1] == "yes" and "NOT COMPARABLE" not in output and "checked only" not in output
    assert "ParticleNet [" in output


def test_reproduce_with_other_files_and_settings_is_not_comparable(publish_benchmark, run_command, tmp_path):
    requests = publish_benchmark("top-tagging")
    samples.write_pelican(tmp_path / "published/train.h5", samples.load_bundled_jets()[100:130])
    command = "reproduce", "top-tagging", "--out", "out", "--models", "top-reln", "--seeds", 1, "--local"
    command += "--data", "published", "train.batch_size=10", "model.blocks=1", "data.val=published/val.h5"
    status, output = run_command(*command, "train.epochs=1", "compute.pairs=dense")
    assert status == 0 and not requests, output
    assert find_row(output, "top-reln")[-1] == "NO"
    assert find_row(output, "  ReLN")[-5:] == ["0.942", "0.987", "1979", "±", "87"]
    assert [line.partition("): ")[2] for line in output.splitlines() if "NOT COMPARABLE" in line] == [
        "the files of data.train lack the published checksums.",
        "data.val is overridden.",
        "train.epochs is 1 instead of 35.",
        "train.batch_size is 10 instead of 128.",
        "model.blocks is 1 instead of 5.",
        "data.train has 30 jets instead of 20.",
    ]
    status, output = run_command(*command)  # must not present the short run as the full one
    assert status == 1 and "train.epochs: 1 -> 35" in output


@pytest.mark.parametrize(("is_published", "expected"), [(True, "yes"), (False, "NO")])
def test_reproduce_after_files_change_reports_those_of_training(
    is_published, expected, publish_benchmark, run_command, tmp_path
):
    publish_benchmark("top-tagging")
    path = tmp_path / "published/train.h5"
    other_path = samples.write_pelican(tmp_path / "other.h5", samples.load_bundled_jets()[100:120])
    contents = {True: path.read_bytes(), False: other_path.read_bytes()}
    command = "reproduce", "top-tagging", "--out", "out", "--models", "small.yaml", "--seeds", 1, "--local"
    for content in (contents[is_published], contents[not is_published]):  # only the first call trains
        path.write_bytes(content)
        assert find_row(run_command(*command, "--data", "published")[1], "small")[-1] == expected
    path.unlink()
    assert find_row(run_command(*command, "--data", "published")[1], "small")[-1] == expected


def test_reproduce_dry_run_prints_commands_that_train(publish_benchmark, run_command, tmp_path):
    requests = publish_benchmark("quark-gluon")
    (tmp_path / "mine.py").write_text(NETWORK_CODE)
    command = "reproduce", "quark-gluon", "--out", "out", "--models", "mine.py", "--seeds", 1
    command += "--data", "published", "train.epochs=1", "train.batch_size=10"
    output = run_command(*command, "--partition", "gpu", "--dry-run")[1]
    assert not requests and not (tmp_path / "out").exists()
    words = shlex.split(next(line for line in output.splitlines() if "sbatch" in line))
    assert {"--partition=gpu", "--gres=gpu:1"} <= set(words)
    assert run_command(*words[words.index("train") :])[0] == 0
    assert find_row(run_command(*command, "--local")[1], "mine")[1:4] == ["1", "of", "1"]


def test_reproduce_after_code_is_edited_rejects_finished_run(publish_benchmark, run_command, tmp_path):
    publish_benchmark("top-tagging")
    loss_code = "def compute_loss(outputs, batch):\n    return (outputs['logits'][:, 1] - batch['y']) ** 2\n"
    (tmp_path / "mine.py").write_text(loss_code)
    command = (
        "reproduce",
        "top-tagging",
        "--out",
        "out",
        "--models",
        "small.yaml+mine.py",
        "--seeds",
        1,
        "--local",
    )
    assert find_row(run_command(*command)[1], "small+mine")[-1] == "yes"
    (tmp_path / "mine.py").write_text(f"# a comment\n{loss_code}")
    assert run_command(*command)[0] == 0
    for edited_code in (loss_code.replace("** 2", "** 4"), loss_code + NETWORK_CODE):
        (tmp_path / "mine.py").write_text(edited_code)
        status, output = run_command(*command)
        assert status == 1 and f"delete {tmp_path / 'out/small+mine'}" in output, output


def test_reproduce_with_failing_run_names_it(publish_benchmark, run_command):
    publish_benchmark("top-tagging")
    command = "reproduce", "top-tagging", "--out", "out", "--models", "small.yaml", "--seeds", 1, "--local"
    status, output = run_command(*command, "train.batch_size=64")
    assert status == 1 and "small/seed-0 failed: The training data has 20 samples" in output, output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--models", "top-rlen"], "no such config"),
        (["--models", "part,part"], "same name"),
        (["train.epoch=1"], "Unknown key"),
        (["train.seed=1"], "--seeds N"),
        (["--data", "missing"], "missing/train.h5"),
        (["--gpus", 2], "--local submits no job"),
    ],
)
def test_reproduce_invalid_argument_fails_before_download(arguments, message, publish_benchmark, run_command):
    requests = publish_benchmark("top-tagging")
    status, output = run_command("reproduce", "top-tagging", "--out", "out", "--local", *arguments)
    assert status == 1 and message in output and not requests, output


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_default_models_resolve_and_splits_partition_files(name, run_command, tmp_path):
    benchmark = BENCHMARKS[name]
    file_names = [file_name for names in benchmark.files.values() for file_name in names]
    assert sorted(file_names) == sorted(fetch.DATASETS[name].checksums)
    assert set(benchmark.counterparts.values()) <= {row.name for row in benchmark.published}
    assert {row.source for row in benchmark.published} <= tagging_benchmarks.SOURCES.keys()
    status, output = run_command("reproduce", name, "--out", tmp_path, "--local", "--dry-run")
    assert status == 0 and output.count("jettag train") == len(benchmark.models) * benchmark.seed_count


def test_fetch_after_member_is_deleted_unpacks_again(publish_benchmark, tmp_path):
    requests = publish_benchmark("jetclass")
    directories = fetch.fetch_dataset("jetclass", tmp_path / "data")
    assert [directory.name for directory in directories] == ["train_100M", "val_5M", "test_20M"]
    (member,) = directories[1].iterdir()
    member.unlink()
    fetch.fetch_dataset("jetclass", tmp_path / "data")
    assert member.read_bytes() == (tmp_path / "published" / member.name).read_bytes()
    assert len(requests) == 5
