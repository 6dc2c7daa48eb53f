"""The fused kernel of `build_batch` agrees with the NumPy program and encoder."""

from itertools import product

import numpy as np
import pytest

from jettag.data import keys
from jettag.data.batching import build_batch
from jettag.data.feature_kernel import MAX_KERNEL_FEATURES
from jettag.data.jets import Jets
from jettag.data.pipeline import get_pipeline
from jettag.data.preprocessing import Preprocessing
from jettag.expressions import primitives
from jettag.expressions.llvm_vectors import LANES
from jettag.expressions.offsets import compute_offsets
from jettag.kernels.layout import BEAM_COUNT

SPECIAL_VALUES = 0, -0.0, 1, -1, 0.1, -11, 22, 1e-12, 1e20, -3.4e38, np.inf, -np.inf, np.nan
UNCLIPPED = {"clip": 1e38}
CALLS = [*primitives.ARITIES.items(), *((name, 2) for name in primitives.COMPARISONS)]
FEATURE_SETS = {
    "primitives": {
        f"{name}({', '.join(['part_a', 'part_b', '2'][:arity])})": UNCLIPPED for name, arity in CALLS
    },
    "constants": dict.fromkeys(
        [
            *(
                f"{name}({a}, {b})"
                for name in ("minimum", "maximum", "arctan2", "subtract", "divide", "less")
                for a, b in (("part_a", -2), (-2, "part_a"))
            ),
            "where(part_a, 1, 2)",
            "where(1, part_a, part_b) + hypot(part_a, 2)",
            "part_a == 0.1",
            "jet_pt > 5 and part_a",
            "sum(part_pt[part_a > 0]) * part_b",
            "part_b[argmax(part_pt)] + part_a",
            "2",
        ],
        UNCLIPPED,
    ),
    "transforms, in two kernels": {
        "first": {"value": "part_b", "transform": "pdg_id"},
        **{f"part_a + {index}": {} for index in range(MAX_KERNEL_FEATURES - 2)},
        **{name: {"value": "part_a", "transform": name} | UNCLIPPED for name in ("log", "pdg_id", "tanh")},
        "part_b": {"transform": "pdg_id"},
        "part_a": {"center": 0.2, "scale": 0.3, "clip": [-1, 2]},
    },
}


def generate_jets(counts, dtype=np.float32):
    """The features `part_a` and `part_b` begin with all pairs of SPECIAL_VALUES."""
    rng = np.random.default_rng(0)
    count = sum(counts)
    values = rng.normal(size=(count, 2)) * 10 ** rng.uniform(-2, 2, (count, 2))
    if np.dtype(dtype).kind == "f":
        pairs = list(product(SPECIAL_VALUES, repeat=2))[:count]
        values[: len(pairs)] = pairs
    features = dict(zip(("part_a", "part_b"), values.astype(dtype).T, strict=True))
    return Jets(rng.normal(size=(count, 4)), compute_offsets(np.array(counts)), features=features)


def check_against_reference(jets, **fields):
    preprocessing = Preprocessing(**fields)
    pipeline = get_pipeline(preprocessing)
    expected = pipeline.encoder.encode(pipeline.derive(jets).features)[0]
    batch = build_batch(jets, preprocessing, with_kept=True)
    scalars = batch[keys.SCALARS].numpy()
    beam_rows = (batch[keys.PTR][:-1, None].numpy() + np.arange(BEAM_COUNT)).ravel()
    constituent_scalars = np.delete(scalars, beam_rows, 0)
    kept = batch[keys.KEPT].numpy() if preprocessing.min_pt else slice(None)
    np.testing.assert_allclose(constituent_scalars[:, 2:], expected[kept], rtol=1e-6, atol=1e-37)
    assert not constituent_scalars[:, :2].any()
    assert not scalars[beam_rows, 2:].any()


@pytest.mark.parametrize("name", FEATURE_SETS)
def test_build_batch_special_and_random_values_match_reference(name):
    check_against_reference(generate_jets([300, 0, 1, 702]), features=FEATURE_SETS[name])


@pytest.mark.parametrize("dtype", [np.float64, np.int8, np.int64, bool])
def test_build_batch_any_dtype_matches_reference(dtype):
    check_against_reference(generate_jets([200], dtype), features={"part_a": {}, "part_a - part_b": {}})


@pytest.mark.parametrize("min_pt", [0, 1])
def test_build_batch_any_constituent_count_matches_reference(min_pt):
    for count in range(2 * LANES + 2):
        jets = generate_jets([count, count // 8], np.int8)
        check_against_reference(jets, features={"part_a": UNCLIPPED, "part_deta": {}}, min_pt=min_pt)


def test_build_batch_extremum_of_signed_zeros_returns_second_operand():
    """NumPy does so on x86-64. The sign of a zero selects between π and −π in `arctan2`."""
    jets = generate_jets([2])
    jets.features.update(part_a=np.array([0.0, -0.0]), part_b=np.array([-0.0, 0.0]))
    features = {f"arctan2({name}(part_a, part_b), -1)": {} for name in ("minimum", "maximum")}
    scalars = build_batch(jets, Preprocessing(features=features))[keys.SCALARS]
    np.testing.assert_allclose(scalars[BEAM_COUNT:, 2:], [[-np.pi] * 2, [np.pi] * 2])


def test_build_batch_feature_of_wrong_length_raises():
    jets = generate_jets([20])
    jets.features["part_a"] = jets.features["part_a"][:10]
    with pytest.raises(ValueError, match=r"shape \(10,\)"):
        build_batch(jets, Preprocessing(features={"part_a": {}}))
