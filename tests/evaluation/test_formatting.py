"""The rounding of printed figures, and the escaping of table cells."""

import numpy as np
import pytest

from jettag.evaluation import classification_metrics
from jettag.evaluation.formatting import format_interval, format_measurement, format_metric, round_to_error
from jettag.evaluation.table import Table


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (0.986123, 0.0025, "0.9861"),
        (741.0, 461.88, "740"),
        (12.345, 0.0996, "12.35"),  # the error rounds to 0.10
        (-0.0001, 0.5, "0.00"),
        (741.234, 0, "741.2"),
        (741.234, np.nan, "741.2"),
        (0, 0, "0.0"),
        (3e-12, 1e-12, "0.00000000"),
        (np.nan, 1, ""),
        (np.inf, 1, ""),
    ],
)
def test_round_to_error_keeps_second_digit_of_error(value, error, expected):
    assert round_to_error(value, error) == expected


def test_format_interval_rounds_to_smaller_nonzero_error():
    assert format_interval(741, 741 - 461.88, 741 + 1228.77) == "740 (+1230 -460)"
    assert format_interval(0.93712, 0.9221, 0.9503, percent=True) == "93.7% (+1.3 -1.5)"
    assert format_interval(0, 0, 0.00541, percent=True) == "0.00% (+0.54 -0.00)"


def test_format_measurement_rounds_value_and_error_alike():
    assert format_measurement(0.36512, 0.03649, "+") == "+0.365 ± 0.036"
    assert format_measurement(np.nan, np.nan) == ""


def test_format_metric_single_seed_gains_digits_with_sample_count():
    assert format_metric("auc", [0.98612345], 1500) == "0.9861"
    assert format_metric("auc", [0.98612345], 404_000) == "0.98612"
    assert format_metric("mass_resolution", [12.3456], 1500) == "12.35"
    assert format_metric("loss", [None], 1500) == ""


def test_metrics_round_in_text_but_not_in_json():
    labels = np.arange(1000) % 2
    metrics = classification_metrics(labels, np.random.default_rng(0).normal(size=1000) + labels)
    assert f"AUC {metrics.auc:.3f} " in " ".join(str(metrics).split())
    assert metrics.to_dict()["auc"] == metrics.auc != round(metrics.auc, 5)


def test_table_escapes_cells_in_every_format():
    table = Table(["name", "x"], [["=a_b|<i>&\\\x1b[0m", "-1"]])
    assert "\x1b" not in str(table)
    assert "<i>" not in table._repr_html_()
    assert table.to_csv().splitlines()[1] == "'=a_b|<i>&\\ [0m,-1"
    assert table.to_markdown().splitlines()[2] == r"| =a\_b\|\<i\>\&\\ \[0m | -1 |"
    assert r"=a\_b$|$$<$i$>$\&\textbackslash{} {[}0m & -1 \\" in table.to_latex()
