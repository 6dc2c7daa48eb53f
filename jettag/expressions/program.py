"""Expressions on the objects of each row, compiled to one program that runs in NumPy or in torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

from jettag.errors import JettagError
from jettag.expressions import primitives
from jettag.expressions.parser import Expression
from jettag.expressions.primitives import Array, cast_array
from jettag.expressions.ragged import Ragged


class Level(IntEnum):
    """What an array has one value for. An operation broadcasts its operands to their highest level."""

    CONSTANT = 0
    ROW = 1
    OBJECT = 2


class Step(NamedTuple):
    """One operation of a program. Its result is referred to by the step's index."""

    opcode: str
    operands: tuple[int, ...]
    level: Level
    is_boolean: bool = False
    argument: Any = None  # the name of an `input`, the value of a `constant`, or the `interpret` expression


class ObjectLayout(Protocol):
    """How the objects of each row are stored: concatenated, or padded."""

    @property
    def xp(self) -> ModuleType: ...

    @property
    def device(self) -> Any: ...

    def broadcast(self, row_values: Array) -> Array: ...

    def sum(self, object_values: Array) -> Array: ...

    def max(self, object_values: Array) -> Array: ...


@dataclass(frozen=True)
class PackedLayout:
    """NumPy arrays (objects,), in which row `i` has the indices `offsets[i]:offsets[i + 1]`."""

    offsets: np.ndarray
    counts: np.ndarray
    xp: ModuleType = np
    device: str = "cpu"

    def broadcast(self, row_values: Array) -> Array:
        return row_values.repeat(self.counts)

    def sum(self, object_values: Array) -> Array:
        return self._reduce(np.add, object_values)

    def max(self, object_values: Array) -> Array:
        return self._reduce(np.maximum, object_values)

    def _reduce(self, ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
        results = np.zeros(len(self.counts))
        is_nonempty = self.counts > 0
        results[is_nonempty] = ufunc.reduceat(values, self.offsets[:-1][is_nonempty], dtype=np.float64)
        return results


@dataclass(frozen=True)
class PaddedLayout:
    """Torch tensors (rows, slots), whose `mask` is false for padding. Padding may have any value."""

    mask: Array
    xp: ModuleType

    @property
    def device(self) -> Any:
        return self.mask.device

    def broadcast(self, row_values: Array) -> Array:
        return row_values[:, None].expand_as(self.mask)

    def sum(self, object_values: Array) -> Array:
        return self.xp.where(self.mask, object_values.double(), 0).sum(1)

    def max(self, object_values: Array) -> Array:
        return self.xp.where(self.mask, object_values, -np.inf).amax(1)


@dataclass(frozen=True)
class SegmentLayout(PaddedLayout):
    """Torch tensors (objects,), in which row `i` has those of `offsets[i]:offsets[i + 1]` that `mask` keeps.

    Unlike `PackedLayout`, it needs no shape that depends on values, so a GPU never waits for the host.
    """

    offsets: Array
    row_indices: Array  # (objects,): the row of each object

    def broadcast(self, row_values: Array) -> Array:
        return row_values.index_select(0, self.row_indices)

    def sum(self, object_values: Array) -> Array:
        return self._reduce("sum", object_values, 0)

    def max(self, object_values: Array) -> Array:
        return self._reduce("max", object_values, -np.inf)

    def _reduce(self, reduction: str, values: Array, identity: float) -> Array:
        # Unlike `index_add`, this adds in a fixed order.
        values = self.xp.where(self.mask, values.double(), identity)
        return self.xp.segment_reduce(values, reduction, offsets=self.offsets, unsafe=True)


# A step for one array module: its function, its operands, the results that no later step reads, and itself.
type BoundStep = tuple[Callable[..., Array] | None, tuple[int, ...], list[int], Step]


@dataclass(frozen=True, eq=False)
class Program:
    """The result of `ProgramCompiler`. Subexpressions that several outputs share are computed once."""

    steps: Sequence[Step]
    outputs: Sequence[int]
    _bound_steps: dict[tuple[str, Any], list[BoundStep]] = field(default_factory=dict, init=False)

    @staticmethod
    def build_pruned(steps: Sequence[Step], outputs: Sequence[int]) -> Program:
        """Return the program of those `steps` that `outputs` need."""
        needed = set(outputs)
        for index in reversed(range(len(steps))):
            needed.update(steps[index].operands if index in needed else ())
        new_indices = {index: new_index for new_index, index in enumerate(sorted(needed))}
        renumbered = [
            steps[index]._replace(operands=tuple(map(new_indices.__getitem__, steps[index].operands)))
            for index in new_indices
        ]
        return Program(renumbered, [new_indices[index] for index in outputs])

    def list_inputs(self, level: Level) -> list[str]:
        """Return the names of the inputs of `level`."""
        return [step.argument for step in self.steps if step.opcode == "input" and step.level == level]

    @property
    def needs_numpy(self) -> bool:
        """Whether a step has no equivalent in torch."""
        return any(step.opcode == "interpret" for step in self.steps)

    def run(self, get_input: Callable[[str, Level], Array], layout: ObjectLayout) -> list[Array]:
        """Return the value of each output. `get_input(name, level)` returns an input of any numeric dtype."""
        if (bound_steps := self._bound_steps.get(key := (layout.xp.__name__, layout.device))) is None:
            bound_steps = self._bound_steps[key] = self._bind_steps(layout.xp, layout.device)
        results: list[Any] = []
        get_result = results.__getitem__
        with np.errstate(all="ignore"):
            for function, operands, expired, step in bound_steps:
                if function:
                    results.append(function(*map(get_result, operands)))
                elif step.opcode == "input":
                    results.append(get_input(step.argument, step.level))
                elif step.opcode == "interpret":
                    results.append(self._interpret(step, list(map(get_result, operands)), layout))
                else:
                    results.append(getattr(layout, step.opcode)(*map(get_result, operands)))
                for index in expired:  # reusing the memory keeps a large batch in the processor's cache
                    results[index] = None
        return list(map(get_result, self.outputs))

    def _bind_steps(self, xp: ModuleType, device: Any) -> list[BoundStep]:
        functions: dict[str, Callable[..., Array]] = {
            **primitives.ARITHMETIC,
            **primitives.COMPARISONS,
            **primitives.LOGICAL,
            **{name: partial(function, xp) for name, function in primitives.FLOAT32_FUNCTIONS.items()},
            "to_float64": partial(cast_array, dtype=xp.float64),
            "to_float32": partial(cast_array, dtype=xp.float32),
        }
        bound_steps: list[BoundStep] = []
        for step in self.steps:
            function = functions.get(step.opcode)
            if step.opcode in (*primitives.MODULE_FUNCTIONS, "where"):
                function = getattr(xp, step.opcode)
            elif step.opcode == "constant":
                dtype = xp.bool if step.is_boolean else xp.float64
                function = partial(xp.full, (), step.argument, dtype=dtype, device=device)
                if xp is np or device.type != "cpu":  # otherwise the tensor may belong to one trace
                    function = cache(function)
            bound_steps.append((function, step.operands, [], step))
        last_uses = {operand: index for index, step in enumerate(self.steps) for operand in step.operands}
        for operand in last_uses.keys() - set(self.outputs):
            bound_steps[last_uses[operand]][2].append(operand)
        return bound_steps

    def _interpret(self, step: Step, arrays: list[Array], layout: ObjectLayout) -> Array:
        """Evaluate an expression that indexes or rearranges lists, which only NumPy can."""
        expression: Expression = step.argument
        if not isinstance(layout, PackedLayout):
            raise JettagError(
                f"`{expression.text}` cannot be exported: on values that depend on the momenta, ONNX has "
                f"only elementwise functions and {', '.join(primitives.REDUCTIONS)}. Train with those."
            )
        columns: Mapping[str, Any] = {
            name: Ragged(values, layout.counts) if self.steps[index].level == Level.OBJECT else values
            for name, index, values in zip(expression.names, step.operands, arrays, strict=True)
        }
        result: Any = expression.evaluate(columns)
        if isinstance(result, np.ndarray) and result.ndim == 1:
            values = layout.broadcast(result) if step.level == Level.OBJECT else result
            return values.astype(np.float64)
        is_per_object = isinstance(result, Ragged) and np.array_equal(result.counts, layout.counts)
        if not (is_per_object and result.ndim == 2 and step.level == Level.OBJECT):
            kind = "constituent" if step.level == Level.OBJECT else "jet"
            raise JettagError(f"`{expression.text}` does not give one value for each {kind}.")
        return np.asarray(result.values, np.float64)
