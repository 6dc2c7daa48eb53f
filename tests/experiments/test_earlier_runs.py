"""Runs that jettag 0.1.0 stopped midway, with the outputs and the final metric that it gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import jettag
from tests.experiments.test_digits import generate_dot_images, write_idx

DIRECTORY = Path(__file__).parent / "v1"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())
DRONE_OVERRIDES = [f"data.{split}_flights=1" for split in ("train", "val", "test")]
DRONE_OVERRIDES += ["model.width=3", "model.blocks=1", "train.epochs=2", "train.batch_size=16"]


@pytest.mark.parametrize("name", EXPECTED)
@torch.no_grad()
def test_load_v1_model_reproduces_outputs(name):
    def generate_noise(*shape):
        return torch.tensor(np.random.default_rng(0).random(shape)).float()

    if name.startswith("drone"):
        model = jettag.load_drone_model(DIRECTORY / name)
        flight = model.data.simulate_flight("test", 0)
        outputs = model.estimate(*(array[:200] for array in flight[1:]))[::50]
    elif name == "sp4":
        outputs = jettag.load_algebra_model(DIRECTORY / name)(generate_noise(2, 10, 2))
    else:
        outputs = jettag.load_digit_model(DIRECTORY / name)(generate_noise(1, 1, 28, 28))
    np.testing.assert_allclose(outputs.ravel(), EXPECTED[name]["outputs"], atol=1e-5)


@pytest.mark.parametrize("name", EXPECTED)
def test_train_v1_run_resumes_to_same_metric(name, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "jettag")
    monkeypatch.chdir(shutil.copytree(DIRECTORY, tmp_path / "v1"))
    Path("mnist").mkdir()
    write_idx(Path("mnist"), "train", *generate_dot_images(100))
    arguments = ("drone-anisotropic", DRONE_OVERRIDES) if name == "drone" else (f"{name}/run.json",)
    metrics = jettag.train(*arguments, out=name)
    expected = EXPECTED[name]
    assert metrics[expected["metric"]] == pytest.approx(expected["final"], rel=1e-3)
    assert "Resuming" in caplog.text
