import pickle
import random

import awkward as ak
import numpy as np
import pytest

from jettag.errors import JettagError
from jettag.expressions.functions import FUNCTIONS
from jettag.expressions.parser import MAX_DEPTH, MAX_LENGTH, Expression, quote_name
from jettag.expressions.ragged import Ragged
from jettag.io.formats.memory import MemoryTable
from tests.io.helpers import to_lists

NAN = float("nan")
CONSTANTS = ["0", "-1", "2", "2.5", "2**63", "1e400", "'top'", "None", "nan", "[]"]
COLUMNS = {
    "pt": np.array([400, 600, 0.1], np.float32),
    "n": np.array([0, 2, 200], np.uint8),
    "ok": np.array([True, False, True]),
    "event": np.array([2**53 + 1, 2**64 - 1, 7], np.uint64),
    "kind": np.array(["top", "qcd", "top"]),
    "x": Ragged(np.array([1.0, 3.0, -2.0, 5.0, 4.0]), np.array([2, 0, 3])),
    "link": Ragged(np.array([1, 2, 0]), np.array([1, 0, 2])),
    "grid": np.arange(12).reshape(3, 2, 2),
}


def evaluate_text(text, columns=COLUMNS):
    return to_lists(Expression.parse(text).evaluate(columns))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("300 < pt <= 400", [True, False, False]),
        ("pt == 0.1", [False, False, True]),
        ("(pt > 500) | (n > 2)", [False, True, True]),
        ("pt > 500 or not ok and n > 2 or n == 0", [True, True, False]),
        ("n - 1", [-1, 1, 199]),
        ("n * n", [0, 4, 40_000]),
        ("-n", [0, -2, -200]),
        ("ok + ok - 3 * ok", [-1, 0, -1]),
        ("~ok", [False, True, False]),
        ("~(ok * 1)", [False, True, False]),
        ("n ** -1", [np.inf, 0.5, 0.005]),
        ("4 // n", [np.inf, 2, 0]),
        ("(n & 2) != 0", [False, True, False]),
        ("event % 10", [3, 5, 7]),
        ("event % 1e1", [3, 5, 7]),
        ("event - 1", [2**53, 2**64 - 2, 6]),
        ("event >> 1", [2**52, 2**63 - 1, 3]),
        ("event == 2**53", [False, False, False]),
        ("event == 9007199254740993", [True, False, False]),
        ("event > -1", [True, True, True]),
        ("where(ok, event, 0)", [2**53 + 1, 0, 7]),
        ("minimum(2**63, 2**63) - event", [2**63 - 2**53 - 1, 1 - 2**63, 2**63 - 7]),
        ("9**9**9", [np.inf] * 3),
        ("1 << 10**18", [np.inf] * 3),
        ("kind == 'top'", [True, False, True]),
        ("n not in (0, 2)", [False, False, True]),
        ("1 if ok else 2", [1, 2, 1]),
        ("min(n, 3)", [0, 2, 3]),
        ("x + n", [[1, 3], [], [198, 205, 204]]),
        ("x + n[:, None]", [[1, 3], [], [198, 205, 204]]),
        ("x / sum(x)", [[0.25, 0.75], [], [-2 / 7, 5 / 7, 4 / 7]]),
        ("max(x)", [3, NAN, 5]),
        ("np.max(x, 1)", [3, NAN, 5]),
        ("argmax(x)", [1, -1, 1]),
        ("x[link]", [[3], [], [4, -2]]),
        ("x[::-2]", [[3], [], [4, -2]]),
        ("grid[1]", [[1, 3], [5, 7], [9, 11]]),
        ("grid[:, 1]", [[2, 3], [6, 7], [10, 11]]),
        ("grid[0] * n", [[0, 0], [8, 12], [1600, 2000]]),
        ("sum(grid)", [[1, 5], [9, 13], [17, 21]]),
    ],
)
def test_evaluate_returns_expected_values(text, expected):
    np.testing.assert_equal(evaluate_text(text), expected)


@pytest.mark.parametrize(
    "text",
    [
        "ak.ones_like(x)",
        "np.where(x > 2, np.log(np.abs(x)), -pt)",
        "ak.num(x) * math.pi",
        "np.hypot(x, pt) ** 2 % 7",
        "ak.sum(x[x > 1], axis=1)",
        "ak.fill_none(ak.firsts(x), -1) + ak.fill_none(ak.min(x, axis=-1), 9)",
        "ak.any(x < 0, axis=1) | ~ak.all(x > 2, axis=1)",
        "ak.values_astype(x / 2, np.int32)",
        "ak.concatenate([x, link], axis=1)[:, :4]",
        "np.clip(pt, 1, 500) + np.minimum(pt, 450)",
        "np.argmax(np.stack([ak.to_numpy(ok), ak.to_numpy(n)], axis=1), axis=1)",
        "ak.nan_to_num(np.sqrt(x), nan=-1)",
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_evaluate_weaver_expression_matches_weaver(text):
    weaver = pytest.importorskip("weaver.utils.data.eval_utils")
    columns = {name: ak.Array(to_lists(COLUMNS[name])) for name in ("x", "link", "pt", "ok", "n")}
    assert ak.almost_equal(
        ak.Array(evaluate_text(text)) * 1.0, weaver._eval_expr(text, columns) * 1.0, check_regular=False
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pt > 500 & n < 2", "ambiguous"),
        ("(pt > 500) | n == 2", "ambiguous"),
        ("(~ok == 1)", "ambiguous"),
        ("~n", "other than 0 or 1"),
        ("ok & n", "other than 0 or 1"),
        ("pt ^ 2", r"Write \*\*"),
        ("pt#2 > 1", "stray #"),
        ("pt > 1 && ok", "not an expression"),
        ("__import__('os')", "not one of the functions"),
        ("(pt).real", "not an expression"),
        ("np.sqr(pt)", "Did you mean sqrt"),
        ("sqrt(pt, pt)", "does not take"),
        ("kind * 9", "not hold numbers, as 'top' shows"),
        ("kind > 1", "text with numbers"),
        ("x + link", "different lengths"),
        ("x[0]", "beyond"),
        ("sum(x, axis=0)", "axis"),
        ("absent + 1", "needs the column `absent`"),
        ("1" * 30, "64 bits"),
        pytest.param("pt" + "+1" * MAX_LENGTH, "longer than", id="long"),
        pytest.param("pt" + "+1" * (MAX_DEPTH + 1), "nested", id="deep"),
        pytest.param("-" * (MAX_LENGTH - 1) + "1", "nested", id="deeper than Python's parser"),
    ],
)
def test_evaluate_invalid_expression_raises_with_cause(text, cause):
    with pytest.raises(JettagError, match=cause):
        evaluate_text(text)


def test_evaluate_mask_of_non_condition_raises():
    assert Expression.parse("ok * 1").evaluate_mask(COLUMNS).tolist() == [True, False, True]
    with pytest.raises(JettagError, match="Compare it"):
        Expression.parse("pt").evaluate_mask(COLUMNS)


def test_expression_at_max_depth_evaluates_after_pickling():
    expression = pickle.loads(pickle.dumps(Expression.parse("n" + "+1" * MAX_DEPTH)))
    assert expression.evaluate(COLUMNS).tolist() == [200, 202, 400]


@pytest.mark.parametrize(
    "name", ["Jet.PT", "Jet#2.index", "jets/pt", "jet pt", "a-b", "µ", "class", "pi", "7", "a`b"]
)
def test_quote_name_makes_any_column_addressable(name):
    table = MemoryTable({name: np.array([3])})
    assert table.read_first_row(name) == 3
    assert table.read_first_row(f"2 * {quote_name(name)}") == 6
    if name not in ("a-b", "7", "a`b"):
        assert table.read_first_row(f"abs({name})-1") == 2
        assert Expression.parse(table.parse(f"{name} > 1").text).names == (name,)


def test_parse_star_distinguishes_pattern_from_product():
    table = MemoryTable({"E_0": np.array([1]), "E_1": np.array([2]), "t": np.array([5]), "t1": np.array([7])})
    assert [table.read_first_row(e).tolist() for e in ("sum(e_*)", "E_* / 1", "E_* + t", "t*-1", "t**2")] == [
        [3], [[1, 2]], [[6, 7]], [-5], [25],
    ]  # fmt: skip


def test_find_column_ignores_case_except_jet_prefix():
    table = MemoryTable(
        {"Jet_pt": np.array([1]), "E": np.array([2]), "e": np.array([3]), "FatJet_pt": np.array([4])}
    )
    assert table.read_first_row("E * 10 + e + fatjet_pt + Jet_PT") == 28
    assert not table.has_columns("jet_pt") and not table.has_columns("jet_pt > 1")
    with pytest.raises(JettagError, match="no column `jet_pt`, which `jet_pt > 1` needs"):
        table.require_columns("jet_pt > 1")


def test_substitute_expands_recursively_within_limit():
    definitions = {"a": "b * 2", "b": "n + 1", "n": "n - 1", "sum": "3"}
    expression = Expression.parse("a ** 2 + sum + sum(x)").substitute(definitions)
    assert expression.names == ("n", "x")
    assert evaluate_text(expression.text) == [7, 19, 160_010]
    doubling = {f"a{i}": f"a{i + 1} + a{i + 1}" for i in range(60)}
    with pytest.raises(JettagError, match=r"too long|longer than"):
        Expression.parse("a0").substitute(doubling)


def test_integer_arithmetic_matches_python():
    rng = random.Random(0)
    for _ in range(500):
        a, b = rng.getrandbits(rng.choice([7, 54, 63, 64])), rng.getrandbits(rng.choice([3, 31, 62])) + 1
        b *= rng.choice([1, -1])
        columns = {"a": np.array([a], np.uint64), "b": np.array([b])}
        for symbol, expected in {
            "+": a + b,
            "-": a - b,
            "*": a * b,
            "//": a // b,
            "%": a % b,
            "<": a < b,
        }.items():
            assert evaluate_text(f"a {symbol} b", columns) == [
                expected if -(2**63) <= expected < 2**64 else pytest.approx(expected)
            ]


def generate_expression(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([*COLUMNS, *COLUMNS, *CONSTANTS])
    a, b, c = (generate_expression(rng, depth - 1) for _ in range(3))
    symbol = rng.choice(
        ["+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "<", "==", "and", "or", "in"]
    )
    arguments = rng.choice([a, a, f"{a}, {b}", f"{a}, {b}, {c}", f"{a}, axis={b}", f"[{a}, {b}]", ""])
    call = f"{rng.choice(list(FUNCTIONS))}({arguments})"
    return rng.choice(
        [f"({a} {symbol} {b})"] * 3 + [call] * 3 + [f"~{a}", f"{a}[{b}]", f"{a}[:, {b}]", f"{a}[1:]"]
    )


def count_valid_expressions(seed, trial_count):
    """Count the random expressions that evaluate. Every other one must raise JettagError."""
    rng = random.Random(seed)
    valid_count = 0
    for _ in range(trial_count):
        text = generate_expression(rng, rng.randint(1, 3))
        while rng.random() < 0.2:
            position = rng.randrange(len(text) + 1)
            text = (
                text[:position]
                + rng.choice([*"()[]{}`'\"#\\.,:*=@\0\n\ud800é_0j", "", " lambda "])
                + text[position + 1 :]
            )
        try:
            actual = evaluate_text(text)
        except JettagError:
            continue
        valid_count += 1
        assert len(actual) == 3, text
        assert evaluate_text(text, {name: column[:0] for name, column in COLUMNS.items()}) == [], text
    return valid_count


def test_random_expression_evaluates_or_raises_jettag_error():
    assert count_valid_expressions(seed=0, trial_count=4000) > 600
