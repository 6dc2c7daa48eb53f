"""`predict` with an output directory."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import jettag
from jettag import JettagError
from jettag.datasets.config import DataConfig
from jettag.evaluation.output import evaluate_scores
from jettag.inference.manifest import MANIFEST_NAME
from jettag.io.writers import read_notes
from tests.io.servers import HOST, WholeFileHandler, run_web_server
from tests.reading import samples
from tests.reading.samples import load_sample_jets
from tests.tagging.untrained import build_untrained_tagger
from tests.training import jobs

JET_COUNTS = (9, 3, 14, 0, 6)


@pytest.fixture(scope="module")
def tagger():
    return build_untrained_tagger()


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in").mkdir()
    return [
        samples.write_weaver(tmp_path / f"in/part_{index}.parquet", load_sample_jets(jet_count))
        for index, jet_count in enumerate(JET_COUNTS)
    ]


def list_names(paths):
    return sorted(path.name for path in paths)


def assert_complete(directory, tagger, files):
    assert list_names(directory.glob("[!.]*")) == list_names(files)
    for file in files:
        np.testing.assert_allclose(
            pd.read_parquet(directory / file.name).logit, tagger.logits(file), atol=1e-5
        )


@pytest.mark.parametrize("thread_count", [1, 3])
def test_predict_to_directory_writes_one_output_per_input(tmp_path, tagger, files, thread_count, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(thread_count)
    assert "5 files written (32 jets)" in str(jettag.predict(tagger, tmp_path / "in", out=f"{tmp_path}/out/"))
    assert_complete(tmp_path / "out", tagger, files)
    assert read_notes(tmp_path / "out/part_0.parquet")["model_sha256"] == tagger.checksum
    assert jettag.evaluate(tagger, files).auc == jettag.evaluate(tagger, jettag.read_jets(files)).auc


@pytest.mark.parametrize("format", ["parquet", "root", "h5", "csv"])
def test_predict_rerun_skips_only_up_to_date_outputs(tmp_path, tagger, files, format):
    def list_rewritten(model=tagger, **options):
        summary = jettag.predict(model, files[:3], out=tmp_path / "out", format=format, **options)
        return sorted(path.stem[-1] for path in summary.written)

    assert list_rewritten() == ["0", "1", "2"]
    assert list_rewritten(chunk_size=2) == []
    samples.write_weaver(files[1], load_sample_jets(4))
    (tmp_path / f"out/part_2.{format}").unlink()
    assert list_rewritten() == ["1", "2"]
    assert (
        len(list_rewritten(keep=["jet_pt"]))
        == len(list_rewritten(build_untrained_tagger(pt_range=(1, 3000)), keep=["jet_pt"]))
        == 3
    )


def test_predict_with_bad_inputs_finishes_the_others(tmp_path, tagger, files, run_command):
    tagger.save(tmp_path / "model.safetensors")
    files[1].write_bytes(files[1].read_bytes()[:200])
    (output_directory := tmp_path / "out").mkdir()
    (output_directory / "part_2.parquet").write_text("user data")
    status, output = run_command(
        "predict", tmp_path / "model.safetensors", *files, "missing.root", "--out", output_directory
    )
    assert status == 1
    assert all(
        text in output for text in ("3 failed", "part_1.parquet", "missing.root", "part_2.parquet: exists")
    )
    assert (output_directory / "part_2.parquet").read_text() == "user data"
    (output_directory / "part_2.parquet").unlink()
    assert_complete(output_directory, tagger, [files[0], *files[3:]])


def test_predict_with_colliding_names_uses_subdirectories(tmp_path, tagger):
    for directory, jet_count in (("a", 3), ("b", 5)):
        (tmp_path / directory).mkdir()
        samples.write_weaver(tmp_path / directory / "jets.parquet", load_sample_jets(jet_count))
    output_directory = f"{tmp_path}/out/"
    jettag.predict(tagger, tmp_path / "a", out=output_directory)
    with pytest.raises(JettagError, match="exists already"):
        jettag.predict(tagger, tmp_path / "b", out=output_directory)
    summary = jettag.predict(tagger, tmp_path, out=output_directory)
    assert (summary.skipped, summary.written) == (
        [tmp_path / "out/jets.parquet"],
        [tmp_path / "out/b/jets.parquet"],
    )
    with pytest.raises(JettagError, match="is an input"):
        jettag.predict(tagger, tmp_path / "a", out=tmp_path / "a", overwrite=True)


def set_array_task(monkeypatch, task_index, task_count):
    for name, value in {
        "JOB_ID": 7,
        "TASK_ID": task_index + 1,
        "TASK_MIN": 1,
        "TASK_MAX": task_count,
        "TASK_COUNT": task_count,
    }.items():
        monkeypatch.setenv(f"SLURM_ARRAY_{name}", str(value))


def test_predict_in_slurm_array_scores_each_file_once(tmp_path, tagger, files, monkeypatch):
    written = []
    for task in range(3):
        set_array_task(monkeypatch, task, 3)
        written.append(jettag.predict(tagger, files, out=f"{tmp_path}/out/").written)
    assert list(map(len, written)) == [2, 2, 1]
    assert_complete(tmp_path / "out", tagger, files)


def test_predict_with_different_inputs_per_array_task_raises(tmp_path, tagger, files, monkeypatch):
    set_array_task(monkeypatch, 1, 2)
    assert len(jettag.predict(tagger, files[0], out=f"{tmp_path}/out/").written) == 1
    jettag.predict(tagger, files[1:3], out=f"{tmp_path}/out/")
    set_array_task(monkeypatch, 0, 2)
    with pytest.raises(JettagError, match='shard="0/1"'):
        jettag.predict(tagger, files[3:], out=f"{tmp_path}/out/")
    jettag.predict(tagger, files, out=f"{tmp_path}/out/", shard="0/1")
    assert_complete(tmp_path / "out", tagger, files)


def test_predict_on_two_ranks_matches_one_process(tmp_path, tagger, files):
    tagger.save(model := tmp_path / "model.safetensors")
    assert jobs.run_job("predict", model, *files, "--out", f"{tmp_path}/out/", ranks=2) == [0, 0]
    assert_complete(tmp_path / "out", tagger, files)
    assert jobs.run_job("eval", model, *files, "--json", tmp_path / "a.json", ranks=2) == [0, 0]
    actual = pd.read_json(tmp_path / "a.json", typ="series")
    assert (actual.jets, actual.loss) == (
        sum(JET_COUNTS),
        pytest.approx(jettag.evaluate(tagger, files).loss, abs=1e-6),
    )


def test_predict_with_added_inputs_or_other_format_keeps_one_output_per_input(tmp_path, tagger):
    for name in ("a/qcd", "a/top", "b/w"):
        (tmp_path / name).mkdir(parents=True)
        samples.write_weaver(tmp_path / name / "out.parquet", load_sample_jets(10))
    directory = tmp_path / "scores"
    jettag.predict(tagger, tmp_path / "a", out=f"{directory}/")
    assert len(jettag.predict(tagger, [tmp_path / "a", tmp_path / "b"], out=directory).skipped) == 2
    jettag.predict(tagger, tmp_path / "a/top", out=directory, format="csv")
    assert evaluate_scores(directory).jets == 30
    manifest = json.loads((directory / MANIFEST_NAME).read_text())
    assert sorted(manifest) == ["b/w/out.parquet", "qcd/out.parquet", "top/out.csv"]
    assert manifest["top/out.csv"]["metadata"] == read_notes(directory / "top/out.csv")
    shutil.copy(directory / "qcd/out.parquet", directory / "copy.parquet")
    with pytest.raises(JettagError, match="count twice"):
        evaluate_scores(directory)


def test_predict_with_other_model_for_some_inputs_raises(tmp_path, tagger, files):
    other = build_untrained_tagger(pt_range=(1, 3000))
    jettag.predict(tagger, files[:2], out=f"{tmp_path}/out/")
    with pytest.raises(JettagError, match="outputs of another model"):
        jettag.predict(other, files[1:3], out=tmp_path / "out")
    jettag.predict(other, files[2], out=tmp_path / "out/extra.parquet")
    with pytest.raises(JettagError, match="scores of another model"):
        evaluate_scores(tmp_path / "out")


def test_predict_from_url_hides_token_and_rescores_unversioned_file(tmp_path, tagger, files):
    class UnversionedHandler(WholeFileHandler):
        def send_header(self, keyword, value):
            if keyword != "Last-Modified":
                super().send_header(keyword, value)

    directory = tmp_path / "out"
    with run_web_server(UnversionedHandler, files[0].parent) as server:
        address = f"http://{HOST}:{server.server_port}"
        for token in ("SECRET1", "SECRET2"):
            url = f"{address}/part_0.parquet?token={token}"
            assert jettag.predict(tagger, url, out=f"{directory}/").written == [directory / "part_0.parquet"]
        with pytest.raises(JettagError, match=r"missing\.parquet") as error:
            jettag.predict(tagger, f"{address}/missing.parquet?token=SECRET", out=directory)
    assert "SECRET" not in str(error.value)
    assert not any(b"SECRET" in path.read_bytes() for path in directory.iterdir())


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("top=https://user:SECRET@host/a.root", "top=https://host/a.root"),
        ("https://host/get?id=3&X-Amz-Signature=SECRET", "https://host/get?id=3"),
        ("root://host//a.root?authz=SECRET", "root://host//a.root"),
        ("s3://bucket/part_?.root", "s3://bucket/part_?.root"),
    ],
)
def test_data_config_dump_omits_url_credentials(url, expected):
    assert DataConfig(train=url).model_dump()["train"] == [expected]
