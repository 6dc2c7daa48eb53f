"""The Lorentz transformations of `jettag symmetry`, and the scan."""

import numpy as np
import pytest

import jettag
from jettag.evaluation.symmetry import MOTIONS


def test_motions_preserve_minkowski_metric():
    metric = np.diag([1.0, -1, -1, -1])
    for motion in MOTIONS:
        matrix = motion.matrix(0.7)
        assert matrix.T @ metric @ matrix == pytest.approx(metric)
    assert MOTIONS[0].matrix(0.7) @ [1, 0, 0, 1] == pytest.approx(np.exp(0.7) * np.array([1, 0, 0, 1]))


def test_symmetry_scan_with_fixed_beams_is_invariant_only_about_z(write_random_model, tmp_path):
    scan = jettag.symmetry_scan(write_random_model(), "demo:val", jets=10, out=tmp_path)
    for motion in MOTIONS:
        assert scan.compute_deviations(motion, transform_beams=True).max() < 1e-4
        is_invariant = scan.compute_deviations(motion, transform_beams=False).max() < 1e-4
        assert is_invariant == (motion.name == "rotation about z")
    assert len(list(tmp_path.glob("*.pdf"))) == len(MOTIONS)


def test_symmetry_command_prints_table(write_random_model, run_command):
    status, output = run_command("symmetry", write_random_model(), "demo:val", "--jets", 3, "--rapidity", 1)
    assert status == 0
    assert "Over 3 jets" in output
    assert "rapidity 1" in output
