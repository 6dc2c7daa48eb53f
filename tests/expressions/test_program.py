"""Compiled programs agree with the interpreter, in NumPy and in torch."""

import numpy as np
import pytest
import torch

from jettag.errors import JettagError
from jettag.expressions import primitives
from jettag.expressions.lowering import Namespace, ProgramCompiler
from jettag.expressions.offsets import compute_offsets
from jettag.expressions.parser import Expression
from jettag.expressions.program import Level, PackedLayout, PaddedLayout
from jettag.expressions.ragged import Ragged

COUNTS = np.array([5, 1, 9, 3])
MASK = np.arange(COUNTS.max()) < COUNTS[:, None]
RNG = np.random.default_rng(0)
COLUMNS = {name: Ragged(RNG.normal(size=COUNTS.sum()).astype(np.float32), COUNTS) for name in "xyzw"}
COLUMNS["x"].values[:3] = 0, 0.1, np.nan
COLUMNS |= {"row": RNG.normal(size=len(COUNTS)), "pt": COLUMNS["y"], primitives.ROW_LENGTH: COUNTS}
NAMESPACE = Namespace(
    {"pt": "y"}.get,
    {name: Level(column.ndim) for name, column in COLUMNS.items()}.__getitem__,
    {"ratio": "pt / row"},
)
ARITIES = [*primitives.MACROS, *primitives.ARITIES.items(), *((name, 2) for name in primitives.COMPARISONS)]
EXPRESSIONS = [
    *(f"{name}({', '.join(['x', 'pt', 'z', 'w'][:arity])})" for name, arity in ARITIES),
    *(f"{name}(y{index})" for name in primitives.REDUCTIONS for index in ("", "[z > 0.5]")),
    "x == 0.1",
    "x not in (0, 0.1)",
    "(y > 0) + (z > 0) - (-1 < w < row)",
    "(y > 0) & ~(z > 0) | (w > 1)",
    "y and z > 0 and x",
    "pt / sum(abs(pt), axis=1) if row > 0 else 1e-6",
    "1e6 * arcsinh(1e-6 * y)",
    "2 * pi",
]


def compile_program(text, level=Level.OBJECT):
    compiler = ProgramCompiler(NAMESPACE)
    compiler.add_output(text, level)
    return compiler.build_program()


def run_packed(program):
    layout = PackedLayout(compute_offsets(COUNTS), COUNTS)
    return program.run(lambda name, _: getattr(COLUMNS[name], "values", COLUMNS[name]), layout)[0]


def run_padded(program):
    def get_input(name, level):
        if level == Level.ROW:
            return torch.from_numpy(COLUMNS[name])
        padded = np.full(MASK.shape, np.nan, np.float32)
        padded[MASK] = COLUMNS[name].values
        return torch.from_numpy(padded)

    return program.run(get_input, PaddedLayout(torch.from_numpy(MASK), torch))[0].numpy()[MASK]


def interpret(text):
    result = Expression.parse(text).evaluate(COLUMNS)
    return result.values if isinstance(result, Ragged) else result.repeat(COUNTS)


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_program_numpy_and_torch_match_interpreter(text):
    program = compile_program(text)
    for actual in (run_packed(program), run_padded(program)):
        np.testing.assert_allclose(actual.astype(float), interpret(text).astype(float), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ratio * X[..., 2]", ["y", "X[..., 2]"]),
        ("pt * ((bits & 2) != 0)", ["y", "bits & 2"]),
        ("x * (kind == 'a _0') + event % 10", ["x", "kind == 'a _0'", "event % 10"]),
        ("pt / sum(`sv/pt`)", ["y", "sum(`sv/pt`)"]),
    ],
)
def test_program_unsupported_subexpression_becomes_input(text, expected):
    assert compile_program(text).list_inputs(Level.OBJECT) == expected


def test_program_index_of_computed_name_runs_in_numpy_only():
    program = compile_program("z[argmax(pt)]")
    np.testing.assert_array_equal(run_packed(program), interpret("z[argmax(pt)]"))
    with pytest.raises(JettagError, match="cannot be exported"):
        run_padded(program)
