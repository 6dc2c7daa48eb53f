"""Expressions on columns, such as `abs(part_d0val / part_d0err) > 3`. They are parsed, never run as code."""

import ast
import difflib
import math
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from jettag.errors import JettagError
from jettag.expressions.arithmetic import to_mask
from jettag.expressions.functions import FUNCTIONS
from jettag.expressions.lists import index_column
from jettag.expressions.ragged import Column, broadcast_apply

MAX_LENGTH = 10_000
MAX_DEPTH = 200

PLAIN_NAME = re.compile(r"[^\W\d]\w*(?:\.\w+)*")
# Stored names of this form need no backticks, such as `jets/pt`, `Jet#2.index` and `jet pt`.
_SPECIAL_NAME = re.compile(r"[^\W\d][\w.]*(?:[/#: ][\w.]+)+")
# The `*` that ends a pattern such as `PX_*`.
_PATTERN_STAR = r"(?:\*(?=\s*(?:[),\[\]/%<>=!]|$)|\s+\*)|(?<=_)\*(?=\s+[-+]\s))"  # cannot be a product
_KEYWORDS = {"and", "or", "not", "in", "if", "else", "True", "False", "None"}
_MODULES = ("np", "numpy", "ak", "awkward", "math")
_CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan, "true": True, "false": False}
_MODULE_CONSTANTS = {**_CONSTANTS, "e": math.e, "newaxis": None}
_PLACEHOLDER = re.compile(r"""'[^']*'|"[^"]*"| ?(?<![\w.])(_\d+) ?""")  # or a string, which is skipped
_DTYPE_NAME = re.compile(r"(?:(?:np|numpy)\.)?((?:bool|u?int|float)\d*)_?")
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.Pow: "power"},
    **{ast.FloorDiv: "floor_divide", ast.Mod: "mod", ast.USub: "negative", ast.UAdd: "positive"},
    **{ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.Invert: "invert"},
    **{ast.LShift: "left_shift", ast.RShift: "right_shift"},
    **{ast.And: "logical_and", ast.Or: "logical_or", ast.Not: "logical_not"},
    **{ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal"},
    **{ast.Eq: "equal", ast.NotEq: "not_equal", ast.In: "isin", ast.NotIn: "not in"},
}


class Instruction(NamedTuple):
    """One step of a stack machine. It pops `operand_count` values and pushes one."""

    opcode: str  # column, constant, list, compare, index, or a key of FUNCTIONS
    argument: Any = ()  # respectively: a name, a value, nothing, comparisons, (axis, slice bounds), keywords
    operand_count: int = 0
    text: str = ""  # the subexpression whose value it pushes


@dataclass(frozen=True)
class Expression:
    """A compiled expression. It can be pickled."""

    text: str
    names: tuple[str, ...]  # the columns that it reads, as `text` spells them
    instructions: tuple[Instruction, ...] = field(repr=False)

    @staticmethod
    def parse(text: str, known: Collection[str] = ()) -> Expression:
        """Compile `text`. Any name may be in backticks, which `known` names such as `jets/pt` do not need."""
        if text in known:
            return Expression(quote_name(text), (text,), (Instruction("column", text, 0, quote_name(text)),))
        try:
            if len(text) > MAX_LENGTH:
                raise JettagError(f"is longer than {MAX_LENGTH:,} characters")
            compiler = _Compiler(text, known)
        except JettagError as error:
            raise _make_error(text, error) from None
        names = dict.fromkeys(name for opcode, name, *_ in compiler.instructions if opcode == "column")
        return Expression(compiler.text, tuple(names), tuple(compiler.instructions))

    @property
    def name(self) -> str | None:
        """The column's name if the expression is a single column, and otherwise None."""
        return self.names[0] if self.names and len(self.instructions) == 1 else None

    def evaluate(self, columns: Mapping[str, Any]) -> Column:
        """Return the values for the rows of `columns`. A constant is repeated for every row."""
        stack: list[Any] = []
        try:
            if missing_names := [name for name in self.names if name not in columns]:
                raise JettagError(f"needs the column `{missing_names[0]}`")
            if len({len(columns[name]) for name in self.names}) > 1:
                raise JettagError("combines columns with different numbers of rows")
            with np.errstate(all="ignore"):
                for instruction in self.instructions:
                    start = len(stack) - instruction.operand_count
                    stack[start:] = [_execute_instruction(instruction, stack[start:], columns)]
            (result,) = stack
            if result.ndim and not self.names:
                raise JettagError("is a list of constants")
        except JettagError as error:
            raise _make_error(self.text, error) from None
        return result if result.ndim else np.full(len(next(iter(columns.values()), [0])), result)

    def evaluate_mask(self, columns: Mapping[str, Any]) -> Any:
        """Evaluate as a cut: a boolean for each row, or for each value of its list."""
        values = self.evaluate(columns)
        try:
            return broadcast_apply(to_mask, values)
        except JettagError as error:
            raise _make_error(self.text, error) from None

    def substitute(self, definitions: Mapping[str, str]) -> Expression:
        """Replace names by their `definitions`, recursively. In its own definition, a name is a column."""
        remaining_length = 2 * MAX_LENGTH

        def expand_names(expression: Expression, ancestors: tuple[str, ...]) -> str:
            def replace_token(token: re.Match[str]) -> str:
                nonlocal remaining_length
                name = _get_token_name(token)
                if name not in expression.names or name not in definitions or name in ancestors:
                    return token[0]
                if expression.text[token.end() :].lstrip().startswith("("):  # a function of the same name
                    return token[0]
                definition = Expression.parse(str(definitions[name]))
                remaining_length -= len(definition.text)
                if remaining_length < 0 or len(ancestors) > MAX_DEPTH // 2:
                    raise _make_error(self.text, "is too long or nested too deeply after substitution")
                text = expand_names(definition, (*ancestors, name))
                return text if expression.name or Expression.parse(text).name else f"({text})"

            return _compile_tokenizer(()).sub(replace_token, expression.text)

        return Expression.parse(expand_names(self, ()))


def quote_name(name: str) -> str:
    """Return the text that refers to the column `name` in an expression, in backticks if it needs them."""
    is_reserved = name in _KEYWORDS or name in _CONSTANTS or name.partition(".")[0] in _MODULES
    return name if PLAIN_NAME.fullmatch(name) and not is_reserved else f"`{name.replace('`', '``')}`"


def _make_error(text: str, cause: object) -> JettagError:
    excerpt = "".join(character if character.isprintable() else " " for character in text[:200])
    ellipsis = "..." if len(text) > 200 else ""
    return JettagError(f"`{excerpt}{ellipsis}` {cause}{'' if str(cause).endswith('?') else '.'}")


def _compile_tokenizer(special_names: Collection[str]) -> re.Pattern[str]:
    special = "|".join(map(re.escape, sorted(special_names, key=len, reverse=True))) or "(?!)"
    return re.compile(
        r"""(?P<text>'[^'\\]*'|"[^"\\]*")|`(?P<quoted>(?:[^`]|``)+)`"""
        rf"|(?<![\w./])(?P<special>(?i:{special}))(?![\w.])"
        rf"|(?<![\w.])(?P<plain>{PLAIN_NAME.pattern}{_PATTERN_STAR}?)"
        r"""|(?P<stray>[#\\'"`;])|(?P<space>\s)"""
    )


def _get_token_name(token: re.Match[str]) -> str | None:
    return token["quoted"].replace("``", "`") if token["quoted"] else token["special"] or token["plain"]


class _Compiler:
    """Compiles text to instructions. Python's parser sees placeholders, so a name can be any text."""

    def __init__(self, text: str, known: Collection[str]) -> None:
        lower = text.casefold()
        special_names = [name for name in known if name.casefold() in lower and _SPECIAL_NAME.fullmatch(name)]

        def quote_known_name(token: re.Match[str]) -> str:
            name = token["plain"]
            is_known_name = name in known and name not in _KEYWORDS and not name.endswith("*")
            return quote_name(token[0]) if token["special"] or is_known_name else token[0]

        self.text = _compile_tokenizer(special_names).sub(quote_known_name, text.strip())
        self.tokens: dict[str, re.Match[str]] = {}
        self.instructions: list[Instruction] = []
        source = _compile_tokenizer(()).sub(self._substitute_placeholder, self.text)
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source, mode="eval")
            self.source = source.encode()
            self._compile_operand(tree.body, 0)
            opcode, argument, *_ = self.instructions[-1]
            if opcode == "list" or (opcode == "constant" and argument is None):
                raise SyntaxError
        except SyntaxError, ValueError, KeyError:  # KeyError is an unsupported operator or identifier
            raise JettagError(
                "is not an expression. Write it as in Python, such as `(jet_pt > 500) & (abs(jet_eta) < 2)`, "
                "with backticks around unusual names"
            ) from None
        except RecursionError, MemoryError:
            raise JettagError(f"is nested more than {MAX_DEPTH} deep") from None

    def _substitute_placeholder(self, token: re.Match[str]) -> str:
        if token["stray"]:
            raise JettagError(f"has a stray {token[0]}. Put backticks around a name that holds one")
        if token["text"] or token["space"] or token["plain"] in _KEYWORDS:
            return " " if token["space"] else token[0]
        key = f"_{len(self.tokens)}"
        self.tokens[key] = token
        return f" {key} " if token.start() else f"{key} "

    def _emit_call(self, opcode: str, argument: Any, operands: list[ast.expr], depth: int) -> None:
        for operand in operands:
            self._compile_operand(operand, depth + 1)
        self.instructions.append(Instruction(opcode, argument, len(operands)))

    def _compile_operand(self, node: ast.expr, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise RecursionError
        match node:
            case ast.Constant(value=int(value)) if value >= 2**64:
                raise JettagError("has an integer of more than 64 bits. Write it as in 1e20")
            case ast.Constant(value=int() | float() | str() | None):
                self.instructions.append(Instruction("constant", node.value))
            case ast.Name():
                self.instructions.append(_compile_name(self.tokens[node.id]))
            case ast.BinOp(op=ast.BitXor()):
                raise JettagError("uses ^. Write ** for a power")
            case ast.BinOp():
                self._emit_call(_OPERATORS[type(node.op)], (), [node.left, node.right], depth)
            case ast.UnaryOp():
                self._emit_call(_OPERATORS[type(node.op)], (), [node.operand], depth)
            case ast.BoolOp():
                self._emit_call(_OPERATORS[type(node.op)], (), node.values, depth)
                binary = self.instructions.pop()._replace(operand_count=2)
                self.instructions += [binary] * (len(node.values) - 1)
            case ast.Compare():
                operands = [node.left, *node.comparators]
                if any(map(self._binds_too_tightly, operands)):
                    raise JettagError(
                        "is ambiguous, since &, | and ~ bind more tightly than a comparison. "
                        "Add parentheses, as in `(a > 1) & (b < 2)`, or write `and`, `or` and `not`"
                    )
                self._emit_call("compare", tuple(_OPERATORS[type(op)] for op in node.ops), operands, depth)
            case ast.IfExp():
                self._emit_call("where", (), [node.test, node.body, node.orelse], depth)
            case ast.List() | ast.Tuple():
                self._emit_call("list", (), node.elts, depth)
            case ast.Call():
                self._compile_call(node, depth)
            case ast.Subscript():
                self._compile_subscript(node, depth)
            case _:
                raise SyntaxError
        source = self.source[node.col_offset : node.end_col_offset].decode()
        text = _PLACEHOLDER.sub(lambda match: self.tokens[match[1]][0] if match[1] else match[0], source)
        self.instructions[-1] = self.instructions[-1]._replace(text=text.strip())

    def _binds_too_tightly(self, node: ast.expr) -> bool:
        if not isinstance(getattr(node, "op", None), ast.BitAnd | ast.BitOr | ast.Invert):
            return False
        before = self.source[: node.col_offset].rstrip()
        after = self.source[node.end_col_offset :].lstrip()
        return not (before.endswith(b"(") and after.startswith(b")"))

    def _compile_call(self, node: ast.Call, depth: int) -> None:
        if not isinstance(node.func, ast.Name):
            raise SyntaxError
        full_name = str(_get_token_name(self.tokens[node.func.id]))
        module, _, name = full_name.rpartition(".")
        if name not in FUNCTIONS or (module and module not in _MODULES):
            suggestions = difflib.get_close_matches(name, FUNCTIONS, 1)
            hint = f"Did you mean {suggestions[0]}(...)?" if suggestions else "docs/files.md lists them"
            raise JettagError(f"calls `{full_name}`, which is not one of the functions. {hint}")
        if name in ("min", "max") and not module and len(node.args) == 2:  # in NumPy's, the second is an axis
            name += "imum"
        keywords = tuple(self.tokens[keyword.arg or ""][0] for keyword in node.keywords)
        operands = [*node.args, *(keyword.value for keyword in node.keywords)]
        is_cast = name.endswith("astype") or keywords[-1:] == ("dtype",)
        if is_cast and operands and isinstance(last := operands[-1], ast.Name):
            dtype_match = _DTYPE_NAME.fullmatch(self.tokens[last.id][0])
            operands[-1] = ast.copy_location(ast.Constant(dtype_match[1]), last) if dtype_match else last
        self._emit_call(name, keywords, operands, depth)

    def _compile_subscript(self, node: ast.Subscript, depth: int) -> None:
        """`X[2]` and `X[..., 2]` are along the last axis, and `X[:, 2]` along the one after the rows."""
        *leading, index = (isinstance(node.slice, ast.Tuple) and node.slice.elts) or [node.slice]
        skipped = list(map(ast.unparse, leading))
        if skipped != ["..."] and set(skipped) - {":"}:
            raise JettagError("indexes rows. Index within each row, as in `X[2]` or `X[:, 2]`")
        axis = skipped.count(":") or -1
        if not isinstance(index, ast.Slice):
            self._emit_call("index", (axis, None), [node.value, index], depth)
            return
        bounds = [bound and ast.literal_eval(bound) for bound in (index.lower, index.upper, index.step)]
        if bounds[2] == 0 or not all(map(_is_slice_bound, bounds)):
            raise SyntaxError
        self._emit_call("index", (axis, tuple(bounds)), [node.value], depth)


def _is_slice_bound(bound: Any) -> bool:
    return bound is None or (type(bound) is int and abs(bound) < 2**31)


def _compile_name(token: re.Match[str]) -> Instruction:
    module, _, name = (token["plain"] or "").rpartition(".")
    if (module in _MODULES and name in _MODULE_CONSTANTS) or (not module and name in _CONSTANTS):
        return Instruction("constant", _MODULE_CONSTANTS[name])
    return Instruction("column", _get_token_name(token))


def _execute_instruction(instruction: Instruction, operands: list[Any], columns: Mapping[str, Any]) -> Any:
    opcode, argument, *_ = instruction
    try:
        match opcode:
            case "column":
                return columns[argument]
            case "constant":
                return None if argument is None else np.asarray(argument)
            case "list":
                return operands
            case "compare":
                results = map(_compare_operands, argument, operands[:-1], operands[1:], strict=True)
                return reduce(FUNCTIONS["logical_and"], results)
            case "index":
                axis, bounds = argument
                if bounds is None and operands[1] is None:  # `x[:, None]`, which broadcasting makes redundant
                    return broadcast_apply(np.asarray, operands[0])
                return index_column(operands[0], operands[1] if bounds is None else slice(*bounds), axis)
        positional_count = len(operands) - len(argument)
        keywords = dict(zip(argument, operands[positional_count:], strict=True))
        result = FUNCTIONS[opcode](*operands[:positional_count], **keywords)
        if not hasattr(result, "ndim"):
            raise TypeError
    except TypeError, AttributeError, ValueError:
        callee = {"index": "[]", "compare": "a comparison"}.get(opcode, f"`{opcode}`")
        raise JettagError(f"gives {callee} arguments that it does not take") from None
    return result


def _compare_operands(comparison: str, left: Any, right: Any) -> Any:
    if comparison == "not in":
        return FUNCTIONS["logical_not"](FUNCTIONS["isin"](left, right))
    return FUNCTIONS[comparison](left, right)
