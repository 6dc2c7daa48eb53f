"""Compile expressions to a `Program`, whose inputs are the stored columns that they need.

A subexpression that a program cannot evaluate, such as `X[..., 2]`, `bits & 2` or `sum(sv_mass)`, becomes one
input under its own text, which the reader evaluates. That is exact unless it also has computed names, in
which case the whole expression is interpreted at run time.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from jettag.errors import JettagError
from jettag.expressions import primitives
from jettag.expressions.parser import MAX_DEPTH, Expression
from jettag.expressions.program import Level, Program, Step

STORED_PREFIX = "stored."
MAX_FLOAT32_INTEGER = 2**24


class _UnsupportedError(Exception):
    """A subexpression has no equivalent in primitives."""


class _Node(NamedTuple):
    opcode: str
    argument: Any
    operands: tuple[_Node, ...]
    text: str
    names: tuple[str, ...]


@lru_cache(maxsize=1024)
def _build_tree(text: str, known: tuple[str, ...] = ()) -> _Node:
    """Parse `text`. A subexpression that equals one of `known`, such as `X[0]`, becomes a name."""
    known_by_structure = {}
    for name in known:
        with suppress(JettagError):
            known_by_structure[_get_structure(_build_tree(name))] = name
    stack: list[_Node] = []
    for opcode, argument, operand_count, node_text in Expression.parse(text, known).instructions:
        start = len(stack) - operand_count
        operands = tuple(stack[start:])
        names = [argument] if opcode == "column" else [name for node in operands for name in node.names]
        if not node_text:  # the inner part of a chain such as `a and b and c`
            node_text = f"{opcode}({', '.join(node.text for node in operands)})"
        node = _Node(opcode, argument, operands, node_text, tuple(dict.fromkeys(names)))
        if known and operands and (known_name := known_by_structure.get(_get_structure(node))):
            node = _Node("column", known_name, (), node_text, (known_name,))
        stack[start:] = [node]
    return stack[0]


def _get_structure(node: _Node) -> tuple[Any, ...]:
    return node.opcode, node.argument, *map(_get_structure, node.operands)


@dataclass(frozen=True)
class Namespace:
    """What the names in a model's expressions mean."""

    # The formula of a built-in name, in terms of other built-in names and of the inputs in `levels`.
    find_formula: Callable[[str], str | None]
    # The level of a stored column: None if it has another shape, and KeyError if it is not known.
    get_level: Callable[[str], Level | None]
    definitions: Mapping[str, str]  # the user's formulas, by name

    def is_computed(self, name: str, ancestors: tuple[str, ...] = ()) -> bool:
        """Whether `name` is built in, or defined in terms of a built-in name."""
        if name not in self.definitions or name in ancestors:
            return self.find_formula(name) is not None
        ancestors = (*ancestors, name)
        return any(self.is_computed(other, ancestors) for other in self.expand(name, ancestors).names)

    def list_names(self, text: str, ancestors: tuple[str, ...] = ()) -> list[str]:
        """Return the names in the expression `text`, each followed by those of its definition."""
        try:
            tree = self.expand(text, ancestors) if ancestors else _build_tree(text, tuple(self.definitions))
        except JettagError:
            return [text]
        names = []
        for name in tree.names:
            is_defined = name in self.definitions and name not in ancestors
            names += [name, *(self.list_names(name, (*ancestors, name)) if is_defined else ())]
        return list(dict.fromkeys(names))

    def expand(self, name: str, ancestors: tuple[str, ...]) -> _Node:
        """Parse the definition of `name`, which is the last of the definitions `ancestors`."""
        if len(ancestors) > MAX_DEPTH // 10:
            raise JettagError(f"The definition of `{ancestors[0]}` is nested too deeply.")
        known = tuple(other for other in self.definitions if other not in ancestors)
        return _build_tree(self.definitions[name], known)


@dataclass(frozen=True)
class _Scope:
    level: Level  # of a name whose level is not known
    ancestors: tuple[str, ...] = ()  # the definitions that are being expanded
    is_builtin: bool = False  # in a macro or a built-in formula, where the user's definitions do not apply
    arguments: Mapping[str, int] = field(default_factory=dict)  # of a macro


class ProgramCompiler:
    """Collects expressions into one program."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self._steps: list[Step] = []
        self._indices: dict[Step, int] = {}
        self._outputs: list[int] = []

    def add_output(self, text: str, level: Level, *, boolean: bool = False) -> None:
        """Add the output `text`, with a value for each row or object. `boolean` gives its truth values."""
        try:
            tree = _build_tree(text, tuple(self.namespace.definitions))
        except JettagError:  # it may be the name of a column, such as `jet pt`; the reader reports the rest
            result = self._emit_input(text, level)
        else:
            result = self._compile_expression(tree, _Scope(level))
        if self._steps[result].level > level:
            result = self._emit_input(text, level)  # the reader reports that it has the wrong shape
        self._outputs.append(self._broadcast(self._to_boolean(result) if boolean else result, level))

    def build_program(self) -> Program:
        """Return the program, without the steps that no output needs."""
        return Program.build_pruned(self._steps, self._outputs)

    def _compile_expression(self, node: _Node, scope: _Scope) -> int:
        try:
            return self._compile(node, scope)
        except _UnsupportedError:
            expression = Expression.parse(node.text)
        if not all(self._find_level(name, scope) for name in expression.names):
            return self._emit_input(node.text, scope.level)
        operands = tuple(self._compile_name(name, scope) for name in expression.names)
        return self._emit(Step("interpret", operands, scope.level, argument=expression))

    def _compile(self, node: _Node, scope: _Scope) -> int:
        if not node.names:
            return self._fold_constant(node)
        if node.opcode == "column":
            return self._compile_name(node.argument, scope)
        is_computed = scope.is_builtin or self._is_computed(node, scope)
        try:
            if not is_computed and self._needs_integers(node, scope):
                raise _UnsupportedError
            return self._compile_call(node, scope)
        except _UnsupportedError:
            if is_computed:
                raise
            return self._emit_input(node.text, scope.level)

    def _compile_name(self, name: str, scope: _Scope) -> int:
        if name in scope.arguments:
            return scope.arguments[name]
        namespace = self.namespace
        is_defined = name in namespace.definitions and not scope.is_builtin
        if is_defined and name not in scope.ancestors:
            scope = replace(scope, ancestors=(*scope.ancestors, name))
            return self._compile_expression(namespace.expand(name, scope.ancestors), scope)
        if formula := namespace.find_formula(name):
            return self._compile(_build_tree(formula), _Scope(scope.level, is_builtin=True))
        level = self._find_level(name, scope) or scope.level
        if is_defined and namespace.is_computed(name):  # the reader would apply its own alias of this name
            name = STORED_PREFIX + name
        return self._emit_input(name, level)

    def _compile_call(self, node: _Node, scope: _Scope) -> int:
        opcode = primitives.SYNONYMS.get(node.opcode, node.opcode)
        if opcode == "compare":
            pairs = zip(node.argument, node.operands, node.operands[1:], strict=False)
            return self._reduce("logical_and", (self._compile_comparison(*pair, scope) for pair in pairs))
        if opcode in primitives.REDUCTIONS:
            return self._compile_reduction(opcode, node, scope)
        if node.argument:  # keywords, or an index
            raise _UnsupportedError
        if opcode in (*primitives.COMPARISONS, "isin") and len(node.operands) == 2:
            return self._compile_comparison(opcode, *node.operands, scope)
        if opcode == "power" and [operand.text for operand in node.operands[1:]] == ["2"]:
            return self._apply("square", self._compile(node.operands[0], scope))
        return self._apply(opcode, *(self._compile(operand, scope) for operand in node.operands))

    def _compile_comparison(self, opcode: str, left: _Node, right: _Node, scope: _Scope) -> int:
        if opcode in ("isin", "not in"):
            if right.opcode != "list" or not right.operands:
                raise _UnsupportedError
            matches = (self._compile_comparison("equal", left, item, scope) for item in right.operands)
            is_in = self._reduce("logical_or", matches)
            return is_in if opcode == "isin" else self._apply("logical_not", is_in)
        operands = [self._to_number(self._compile(node, scope)) for node in (left, right)]
        for column, index in ((left, 1), (right, 0)):
            # A stored 0.1 equals the constant 0.1, whether or not a cache or ONNX has changed its dtype.
            constant = self._steps[operands[index]]
            is_stored = column.opcode == "column" and not self.namespace.find_formula(column.argument)
            if constant.opcode == "constant" and is_stored and not scope.is_builtin:
                operands = [self._convert("to_float32", operand) for operand in operands]
                break
        return self._emit_elementwise(opcode, operands, is_boolean=True)

    def _compile_reduction(self, opcode: str, node: _Node, scope: _Scope) -> int:
        values, *axis = node.operands or (node,)
        if scope.is_builtin:
            operand = self._broadcast(self._to_number(self._compile(values, scope)), Level.OBJECT)
            return self._emit(Step(opcode, (operand,), Level.ROW))
        if not node.operands or [item.text for item in axis] not in ([], ["1"], ["-1"]):
            raise _UnsupportedError
        levels = [self._find_level(name, scope) for name in values.names]
        if Level.OBJECT not in levels or any(map(self._has_other_shape, values.names)):
            raise _UnsupportedError
        scope = replace(scope, level=Level.OBJECT)
        mask = self._emit(Step("constant", (), Level.CONSTANT, True, True))
        if values.opcode == "index" and values.argument[1] is None:  # `values[condition]`
            values, condition = values.operands
            mask = self._compile(condition, scope)
        operand = self._compile(values, scope)
        has_object_level = self._steps[operand].level == Level.OBJECT
        if not (has_object_level and self._steps[mask].is_boolean and self._is_elementwise(values)):
            raise _UnsupportedError
        return self._expand_macro(primitives.REDUCTIONS[opcode], operand, mask)

    def _apply(self, opcode: str, *operands: int) -> int:
        if macro := primitives.MACROS.get((opcode, len(operands))):
            return self._expand_macro(macro, *operands)
        if len(operands) != primitives.ARITIES.get(opcode):
            raise _UnsupportedError
        if opcode in primitives.LOGICAL:
            return self._emit_elementwise(opcode, list(map(self._to_boolean, operands)), is_boolean=True)
        if opcode == "where":
            condition, *branches = operands
            return self._emit_elementwise(
                opcode, [self._to_boolean(condition), *map(self._to_number, branches)]
            )
        return self._emit_elementwise(opcode, list(map(self._to_number, operands)))

    def _reduce(self, opcode: str, operands: Iterator[int]) -> int:
        return reduce(lambda left, right: self._apply(opcode, left, right), operands)

    def _expand_macro(self, macro: str, *operands: int) -> int:
        arguments = dict(zip("abcd", operands, strict=False))
        return self._compile(_build_tree(macro), _Scope(Level.OBJECT, is_builtin=True, arguments=arguments))

    def _fold_constant(self, node: _Node) -> int:
        try:
            value = np.asarray(Expression.parse(node.text).evaluate({}))
        except JettagError:
            raise _UnsupportedError from None
        if value.dtype.kind not in "biuf":
            raise _UnsupportedError
        is_boolean = value.dtype.kind == "b"
        return self._emit(
            Step("constant", (), Level.CONSTANT, is_boolean, (bool if is_boolean else float)(value[0]))
        )

    def _is_computed(self, node: _Node, scope: _Scope) -> bool:
        return any(self.namespace.is_computed(name, scope.ancestors) for name in node.names)

    def _needs_integers(self, node: _Node, scope: _Scope) -> bool:
        """Whether `node` may act on bits, or on integers that floating point would round."""
        if node.opcode in ("bitwise_and", "bitwise_or"):
            return not any(self._steps[self._compile(item, scope)].is_boolean for item in node.operands)
        items = [item for operand in node.operands for item in (operand, *operand.operands)]
        has_large_integer = any(
            item.opcode == "constant" and type(item.argument) is int and item.argument > MAX_FLOAT32_INTEGER
            for item in items
        )
        return has_large_integer or node.opcode in ("mod", "floor_divide")

    def _is_elementwise(self, node: _Node) -> bool:
        """An index may change the length of the lists, so it cannot be an input inside a reduction."""
        return node.opcode not in ("index", "concatenate") and all(map(self._is_elementwise, node.operands))

    def _has_other_shape(self, name: str) -> bool:
        try:
            return self.namespace.get_level(name) is None
        except KeyError:
            return False

    def _find_level(self, name: str, scope: _Scope) -> Level | None:
        namespace = self.namespace
        if (name in namespace.definitions and name not in scope.ancestors) or namespace.find_formula(name):
            return self._steps[self._compile_name(name, scope)].level
        try:
            return namespace.get_level(name)
        except KeyError:
            is_read_per_object = Step("input", (), Level.OBJECT, argument=name) in self._indices
            return Level.OBJECT if is_read_per_object and scope.level == Level.OBJECT else None

    def _emit(self, step: Step) -> int:
        if step not in self._indices:
            self._indices[step] = len(self._steps)
            self._steps.append(step)
        return self._indices[step]

    def _emit_input(self, name: str, level: Level) -> int:
        return self._emit(Step("input", (), level, argument=name))

    def _emit_elementwise(self, opcode: str, operands: list[int], is_boolean: bool = False) -> int:
        level = max(self._steps[operand].level for operand in operands)
        aligned = (self._broadcast(item, level) if self._steps[item].level else item for item in operands)
        return self._emit(Step(opcode, tuple(aligned), level, is_boolean))

    def _convert(self, opcode: str, operand: int) -> int:
        return self._emit(Step(opcode, (operand,), self._steps[operand].level))

    def _to_number(self, operand: int) -> int:
        step = self._steps[operand]
        return self._convert("to_float64", operand) if step.is_boolean or step.opcode == "input" else operand

    def _to_boolean(self, operand: int) -> int:
        """Every number except 0 and NaN is true."""
        return operand if self._steps[operand].is_boolean else self._expand_macro("abs(a) > 0", operand)

    def _broadcast(self, operand: int, level: Level) -> int:
        step = self._steps[operand]
        if step.level >= level:
            return operand
        if step.level == Level.CONSTANT:
            rows = self._to_number(self._emit_input(primitives.ROW_LENGTH, Level.ROW))
            if step.is_boolean:
                return self._broadcast(self._expand_macro("a and b == b", operand, rows), level)
            return self._broadcast(self._expand_macro("a + 0 * b", operand, rows), level)
        operand = operand if step.is_boolean else self._to_number(operand)
        return self._emit(Step("broadcast", (operand,), level, step.is_boolean))
