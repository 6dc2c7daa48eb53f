"""The scripts that make the shipped weights."""

import os
import runpy
import subprocess
from pathlib import Path

import awkward as ak
import numpy as np
import pytest

import jettag
from jettag.config.loading import read_config
from jettag.inference.column_model import is_column_model
from jettag.io.sources import find_sources
from jettag.storage.model_file import list_shipped_weights

WEIGHTS_DIRECTORY = Path(__file__).parents[2] / "weights"
MOCK_COMMAND = """#!/bin/sh
echo "$@" >> calls
if [ "$1" = train ]; then mkdir -p "$4" && touch "$4/model.safetensors"; fi
"""


def test_remake_script_steps_use_only_earlier_outputs(tmp_path):
    for name in ("jettag", "python"):
        (tmp_path / name).write_text(MOCK_COMMAND)
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(
        [WEIGHTS_DIRECTORY / "remake.sh", tmp_path / "out", "top.npz"], env=environment, check=True
    )
    trained = {path.stem for path in (tmp_path / "out").glob("*.safetensors")}
    assert trained == {path.stem for path in WEIGHTS_DIRECTORY.glob("*.yaml")} - {"top"}
    assert trained <= set(list_shipped_weights())
    available = set(list_shipped_weights()) - trained
    for command, *arguments in map(str.split, (tmp_path / "out/calls").read_text().splitlines()):
        if command == "train":
            config = read_config(arguments[0])
            teachers = np.atleast_1d((config.get("distil") or {}).get("teacher", []))
            required = {*config["data"]["train"], *np.atleast_1d(config["data"].get("val"))}
            required |= {config.get("start_from"), *(name for name in teachers if not is_column_model(name))}
            assert required - {None} <= available, arguments[0]
        if command.endswith("teach.py"):
            assert {arguments[0], *arguments[3::2]} <= available
            available.add(str(Path(arguments[1]).parent))
        elif command.endswith("teach_top.py"):
            assert set(arguments[2:]) <= available
            available.add(Path(arguments[1]).parts[0])
        elif command.endswith("convert_top.py"):
            available |= {f"{arguments[1]}/top-{split}.parquet" for split in ("train", "val")}
        elif "--out" in arguments:
            available.add(str(Path(arguments[arguments.index("--out") + 1])))


@pytest.fixture
def add_probabilities():
    return runpy.run_path(WEIGHTS_DIRECTORY / "teach.py")["add_probabilities"]


@pytest.fixture
def sample_path(tmp_path):
    jets = ak.from_parquet(find_sources("demo:val")[0].path)
    jets["event"] = np.arange(len(jets))
    jets["label_Tbqq"], jets["label_QCD"] = jets.label == 1, jets.label == 0
    ak.to_parquet(ak.without_field(jets, "label"), path := tmp_path / "jets.parquet")
    return path


def test_add_probabilities_with_teacher_keeps_uncertain_jets(add_probabilities, sample_path):
    student, teacher = jettag.load("general"), jettag.load("general")
    teacher.network.head.output.bias.data[0] += 1
    jets = add_probabilities(sample_path, student, teacher)
    is_kept = np.isin(np.arange(500), jets.event.to_numpy())
    uncertainty = 1 - student.score(sample_path).max(1)
    assert is_kept[uncertainty > 0.25].all() and 0 < is_kept[uncertainty < 0.05].mean() < 0.25
    np.testing.assert_allclose(jets.p_QCD, teacher.score(sample_path)[is_kept, 0], atol=1e-5)


def test_add_probabilities_without_teacher_mixes_student_and_label(add_probabilities, sample_path):
    student = jettag.load("general")
    jets = add_probabilities(sample_path, student, None)
    expected = 0.7 * student.score(sample_path)[:, 0] + 0.3 * jets.label_QCD
    np.testing.assert_allclose(jets.p_QCD, expected, atol=1e-6)
    assert not ak.any(jets.label_Hbb)
