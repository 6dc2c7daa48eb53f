import json

import pytest
from typer.testing import CliRunner

from jettag.cli import app
from jettag.errors import JettagError
from jettag.training.grid import expand_grid, parse_grid, train_grid
from jettag.training.launch import TASKS

CONSTANT_CONFIG = {
    "task": "constant",
    "train": {"batch_size": 10, "schedule": "constant"},
    "compute.device": "cpu",
}


@pytest.fixture(autouse=True)
def constant_task(monkeypatch):
    monkeypatch.setitem(TASKS, "constant", "tests.training.test_trainer:ConstantTask")


def test_expand_grid_names_runs_with_literal_values():
    runs = expand_grid(["a=1"], parse_grid(["train.learning_rate=1e-3,0.01", "x.y=[8, 16]"], seeds=1))
    assert list(runs) == [f"learning_rate-{rate}_y-{y}_seed-0" for rate in ("1e-3", 0.01) for y in (8, 16)]
    assert runs["learning_rate-1e-3_y-16_seed-0"] == [
        ("a", 1),
        ("train.learning_rate", 0.001),
        ("x.y", 16),
        ("train.seed", 0),
    ]


def test_expand_grid_lists_and_paths_give_distinct_safe_names():
    grid = parse_grid(["data.cuts=[a > 1, max(b, c) < 2],[a < 1],[a > 1]", "data.train=../x/*.h5,y"])
    assert grid["data.cuts"] == [["a > 1", "max(b, c) < 2"], ["a < 1"], ["a > 1"]]
    assert len(names := expand_grid([], grid)) == 6 and not any("/" in name for name in names)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (["a"], "expected key=a,b"),
        (["a="], "needs a list"),
        (["a=1,1"], "repeats"),
        (["b=1,2"], "twice"),
        (["a=1", "a=2"], "twice"),
        ([f"{key}=1,2,3,4" for key in "cdefg"], "at most"),
    ],
)
def test_expand_grid_invalid_axes_are_rejected(axes, message):
    with pytest.raises(JettagError, match=message):
        expand_grid(["b=3"], parse_grid(axes))


def test_train_grid_invalid_config_stops_all_runs_but_divergence_only_one(tmp_path):
    with pytest.raises(JettagError, match=r"train\.epochs"):
        train_grid(CONSTANT_CONFIG, grid={"train.epochs": [1, 0]}, out=tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(JettagError, match=r"1 of 2 runs failed\.\n.*non-finite"):
        train_grid(CONSTANT_CONFIG, grid={"train.learning_rate": [1e30, 0.1]}, out=tmp_path)
    assert (tmp_path / "learning_rate-0.1" / "metrics.json").exists()


def test_train_command_in_array_trains_only_its_shard(tmp_path, monkeypatch):
    (tmp_path / "constant.json").write_text(json.dumps(CONSTANT_CONFIG))
    for name, value in {"ID": "1", "COUNT": "2"}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", value)
    arguments = [
        "train",
        f"{tmp_path}/constant.json",
        "--out",
        f"{tmp_path}/runs",
        "--grid",
        "train.epochs=1,2,3,4",
    ]
    for extra_arguments, epochs in ((["--in-array"], [2, 4]), ([], [1, 2, 3, 4])):
        assert (
            "epochs-4"
            in CliRunner().invoke(app, [*arguments, *extra_arguments], catch_exceptions=False).stdout
        )
        runs = sorted(tmp_path.glob("runs/*/metrics.json"))
        assert [json.loads(path.read_text())["training"]["epochs"] for path in runs] == epochs
