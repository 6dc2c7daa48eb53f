import json
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from jettag.cli import COMMAND_GROUPS, main
from jettag.cli.options import parse_column_mapping
from jettag.inference.score_writer import ScoreColumnBuilder
from jettag.simulation.config import SimulationConfig
from tests.reading import samples
from tests.reading.samples import load_sample_jets


@pytest.fixture
def run_cli(capsys):
    """A function that runs a command, asserts its exit `status`, and returns stdout, or stderr on failure."""

    def run_cli(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output.err if status else output.out

    return run_cli


@pytest.fixture
def model(tmp_path_factory):
    return samples.get_trained_model(tmp_path_factory)


@pytest.fixture
def ntuple(tmp_path):
    jets = load_sample_jets()
    columns = {
        f"Trk_{name}": samples.to_jagged(jets, values)
        for name, values in samples.to_polar(jets, 1000).items()
    }
    return samples.write_tree(tmp_path / "custom.root", columns | {"truth": 6 * jets.labels}, "nominal")


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "jettag", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in result.stdout
    assert "torch" not in result.stderr


def test_help_lists_commands_by_group_with_whole_descriptions(run_cli):
    output = " ".join(run_cli("--help").split())
    assert "jettag eval top-reln-plus demo:test" in output
    for title, commands in COMMAND_GROUPS.items():
        assert f"{title}: {commands[0].__name__.replace('_', '-')} " in output
        assert all(command.__doc__.splitlines()[0] in output for command in commands)


def test_train_and_predict_do_not_import_pyg(tmp_path):
    script = f"""
import sys, jettag
jettag.train("demo", {samples.TINY_OVERRIDES | {"data.train": "demo:val", "data.test": None}}, out="run")
jettag.evaluate("run", "demo:val")
jettag.predict("run", "demo:val", out="a.csv")
assert "torch_geometric" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_pyg_import_after_jettag_prints_no_warning():
    command = [sys.executable, "-c", "import jettag, torch_geometric.nn"]
    assert "FutureWarning" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_columns_option_accepts_long_mapping_and_rejects_invalid_items(run_cli):
    long_mapping = ",".join(f"features.f{index}=a_long_column_name" for index in range(20))
    assert "500 jets" in run_cli("inspect", "demo:val", "--columns", long_mapping)
    for invalid_mapping in ("mapping.yml", "clus_pt,clus_eta", "features=x,features.a=b"):
        assert "neither a file nor KEY=COLUMN" in run_cli(
            "inspect", "demo:val", "--columns", invalid_mapping, status=2
        )
    assert "`pt` is given twice" in run_cli("inspect", "demo:val", "--columns", "pt=a,pt=b", status=2)


def test_parse_column_mapping_handles_nested_keys_and_commas():
    values = ["pt=hypot(x, y),label=[a,b]", "collections.sv.features.d=SV_d,features.a.b=c"]
    assert parse_column_mapping(values, "antikt:0.8") == {
        "pt": "hypot(x, y)",
        "label": ["a", "b"],
        "collections": {"sv": {"features": {"d": "SV_d"}}},
        "features": {"a.b": "c"},
        "cluster": "antikt:0.8",
    }


def test_eval_json_overwrites_only_earlier_metrics(run_cli, tmp_path):
    (scores := tmp_path / "scores.csv").write_text("label,score\n0,0.1\n1,0.8\n0,0.4\n1,0.3\n")
    for _ in range(2):
        run_cli("eval", "--scores", scores, "--json", tmp_path / "a.json")
    (tmp_path / "custom.json").write_text('{"auc": 1}')
    assert "exists already" in run_cli(
        "eval", "--scores", scores, "--json", tmp_path / "custom.json", status=1
    )
    assert (tmp_path / "custom.json").read_text() == '{"auc": 1}'


def test_train_prints_same_metrics_as_eval(run_cli, tmp_path):
    overrides = "model.width=8", "model.blocks=1", "train.max_seconds=null", "train.epochs=1"
    data_overrides = "data.train=demo:val", "data.test=demo:test"
    arguments = "train", "demo", *overrides, *data_overrides, "--out", tmp_path / "run"
    output = run_cli(*arguments)
    assert run_cli("eval", tmp_path / "run", "demo:test", "--json", tmp_path / "a.json") in output
    assert run_cli(*arguments) == output
    stored, metrics = (json.loads((tmp_path / name).read_text()) for name in ("a.json", "run/metrics.json"))
    assert stored["jets"] == 1500
    assert stored.items() <= metrics.items()


def test_inspect_suggested_mapping_reads_file(run_cli, ntuple, model, tmp_path):
    assert "jettag inspect" in run_cli("eval", model, ntuple, status=1)
    suggested = run_cli("inspect", ntuple).rpartition("--columns ")[2].strip()
    assert suggested.endswith(",units=MeV")
    mapping = suggested.removesuffix(",units=MeV") + ",label=truth,label_values=[0,6]"
    assert "--units MeV" in run_cli("eval", model, ntuple, "--columns", mapping, status=1)
    expected = run_cli(
        "eval", model, samples.write_weaver(tmp_path / "a.parquet", load_sample_jets())
    ).splitlines()[2:4]
    assert (
        run_cli("eval", model, ntuple, "--columns", mapping, "--units", "MeV").splitlines()[2:4] == expected
    )
    (tmp_path / "custom.yaml").write_text("pt: trk_pt\neta: trk_eta\nphi: trk_phi\nunits: MeV\n")
    options = "--columns", tmp_path / "custom.yaml", "--keep", "truth,jet_pt"
    run_cli("predict", model, ntuple, *options, "--out", tmp_path / "a.csv")
    assert list(pd.read_csv(tmp_path / "a.csv")) == ["score", "logit", "truth", "jet_pt"]


def test_inspect_known_layout_prints_summary(run_cli):
    output = run_cli("inspect", "demo:val")
    assert all(
        fragment in output for fragment in ("weaver", "500 jets", "qcd 260, top 240", "9 to 98", "550.01 to")
    )


def test_commands_invalid_input_print_one_message(run_cli, model, tmp_path):
    (tmp_path / "test.h5").write_text("<html>")
    message = run_cli(
        "predict", model, "demo:val", tmp_path / "test.h5", "--out", tmp_path / "a.csv", status=1
    )
    assert message.splitlines() == [message.strip()]
    assert "test.h5: is a web page" in message
    assert "Did you mean `data.train`" in run_cli(
        "train", "demo", "data.trian=a", "--out", tmp_path / "run", status=1
    )
    assert "or --scores FILE" in run_cli("eval", model, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["test.h5"]


def test_predict_sigterm_leaves_no_partial_output(run_cli, model, tmp_path, monkeypatch):
    def raise_sigterm(*_):
        assert list(tmp_path.iterdir())
        signal.raise_signal(signal.SIGTERM)

    calls = iter([ScoreColumnBuilder.build_columns, raise_sigterm])
    monkeypatch.setattr(ScoreColumnBuilder, "build_columns", lambda *arguments: next(calls)(*arguments))
    run_cli("predict", model, "demo:val", "--chunk-size", 10, "--out", tmp_path / "a.parquet", status=143)
    assert not list(tmp_path.iterdir())


def test_import_lorentznet_reproduces_released_logits_and_metrics(run_cli, reference, tmp_path):
    model, jets = tmp_path / "top.safetensors", reference / "toptag_test_1000.h5"
    run_cli("import-lorentznet", reference / "lorentznet_top.pt", "--out", model)
    run_cli("predict", model, jets, "--out", tmp_path / "a.csv")
    expected = pd.read_csv(reference / "lorentznet_top_logits.csv")
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "a.csv")[["label", "logit"]], expected, atol=1e-3, rtol=0
    )
    output = run_cli("eval", model, jets).split()
    assert output[output.index("accuracy") + 1].startswith("0.9590")
    assert output[output.index("AUC") + 1].startswith("0.9892")


@pytest.mark.parametrize(("user_environment", "threads"), [({}, "1"), ({"OMP_NUM_THREADS": "2"}, "2")])
def test_main_thread_count_follows_slurm_unless_set(user_environment, threads):
    script = (
        "import atexit, os, sys, jettag.cli\n"
        "atexit.register(lambda: print(os.environ['OMP_NUM_THREADS'], 'torch' in sys.modules))\n"
        "jettag.cli.main(['--version'])"
    )
    environment = {"PATH": "", "SLURM_CPUS_PER_TASK": "1"} | user_environment
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split()[-2:] == [threads, "False"]


def test_simulate_forwards_every_option(run_cli):
    with mock.patch("jettag.simulation.samples.simulate") as simulate:
        run_cli("simulate", "--pt", 200, 300, "--fast", "--workers", 2)
    actual = dict(simulate.call_args.kwargs)
    assert [actual.pop(name) for name in ("out", "workers", "overwrite")] == ["jets.parquet", 2, False]
    assert actual.keys() == SimulationConfig.model_fields.keys()
    assert SimulationConfig(**actual) == SimulationConfig(pt_range=(200, 300), fast=True)


def test_submit_simulate_dry_run_prints_sbatch_command(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "--pt 200 300" in run_cli("submit", "simulate", "--pt", 200, 300, "--out", "jets/", "--dry-run")
