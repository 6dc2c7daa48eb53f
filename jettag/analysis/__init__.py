"""Studies of a model or a run: calibration, systematic variations, feature importance and comparisons."""
