"""A fused CPU kernel that computes the constituents' features, encodes them, and writes them into a batch.

It is traced from the code that NumPy and torch run, so `Program.run` and `FeatureEncoder.encode` are its
reference. Only opcodes and numbers reach LLVM. It is compiled on the first call, without Numba.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import batched
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from jettag.data.pipeline import DerivedVariables, InputPipeline, RawInputs
from jettag.data.preprocessing import FeatureEncoder, Features, list_expressions
from jettag.expressions import llvm_vectors, primitives
from jettag.expressions.llvm_vectors import LANES, Vector
from jettag.expressions.program import Level, Program, Step

# NumPy computes all other steps, such as reductions, per-jet values and float64 logarithms, as inputs.
FUSED_OPCODES = {
    *(primitives.ARITHMETIC.keys() - {"power"}),
    *primitives.COMPARISONS,
    *primitives.LOGICAL,
    *primitives.FLOAT32_FUNCTIONS,
    *("sqrt", "minimum", "maximum", "where", "to_float32", "to_float64"),
}
MAX_KERNEL_FEATURES = 32  # LLVM's time grows quadratically with the length of a loop's body
FIRST_FEATURE_COLUMN = 2  # after the constituent's mass and the beam flag
_INDEX = ir.IntType(64)
_FLOAT = ir.FloatType()


def write_feature_scalars(
    pipeline: InputPipeline, raw: RawInputs, output: np.ndarray, rows: np.ndarray
) -> None:
    """Write the features of constituent `i` of `raw` to `output[rows[i]]`, and zeros to the columns before.

    `output` is a C-contiguous float32 matrix. The kernels do not check that `rows` are within it.
    """
    for kernel in _build_kernels(pipeline) if len(rows) else ():
        kernel.run(raw, output, rows)


@lru_cache(maxsize=256)
def _build_kernels(pipeline: InputPipeline) -> list[_FeatureKernel]:
    kernels = []
    first_column = FIRST_FEATURE_COLUMN
    for items in batched(pipeline.preprocessing.features.items(), MAX_KERNEL_FEATURES, strict=False):
        kernels.append(_FeatureKernel(pipeline.variables, dict(items), first_column))
        first_column += sum(feature.width for _, feature in items)
    return kernels


class _FeatureKernel:
    """Writes `features`, which `variables` computes, from `first_column` on. Threads may share it."""

    def __init__(self, variables: DerivedVariables, features: Features, first_column: int) -> None:
        self._first_column = first_column
        self._expressions = list_expressions(features)
        self._encoder = FeatureEncoder(features)
        program = variables.program
        steps = [
            step
            if step.level == Level.OBJECT and step.opcode in FUSED_OPCODES
            else Step("input", (), step.level, step.is_boolean, index)
            for index, step in enumerate(program.steps)
        ]
        outputs = [program.outputs[variables.features.index(text)] for text in self._expressions]
        self._fused = Program.build_pruned(steps, outputs)
        self._inputs = [step for step in self._fused.steps if step.opcode == "input"]
        self._unfused = Program.build_pruned(program.steps, [step.argument for step in self._inputs])
        self._functions: dict[tuple[Any, ...], Callable[..., None]] = {}

    def run(self, raw: RawInputs, output: np.ndarray, rows: np.ndarray) -> None:
        values = dict(zip(self._inputs, self._unfused.run(raw.get_input, raw.layout), strict=True))
        arrays = {step: array for step, array in values.items() if step.level == Level.OBJECT}
        for step, array in arrays.items():
            if array.shape != rows.shape:
                raise ValueError(f"A feature has the shape {array.shape}, but `rows` has {rows.shape}.")
            arrays[step] = np.ascontiguousarray(
                array, np.float32 if np.can_cast(array.dtype, "f4") else np.float64
            )
        if (key := tuple(array.dtype for array in arrays.values())) not in self._functions:
            self._functions[key] = _compile_function(self._emit_module(values | arrays))
        buffers = [rows.astype(np.int64) * output.shape[1], *arrays.values()]
        if len(rows) < LANES:  # a repeated constituent is written twice
            buffers = [np.resize(buffer, LANES) for buffer in buffers]
        addresses = np.array([buffer.ctypes.data for buffer in (output, *buffers)], np.uintp)
        self._functions[key](len(buffers[0]), addresses.ctypes.data)

    def _emit_module(self, values: Mapping[Step, np.ndarray]) -> ir.Module:
        """Emit `kernel(count, pointers)`, with pointers to the output, the offsets in it, and each array."""
        function_type = ir.FunctionType(ir.VoidType(), [_INDEX, ir.PointerType()])
        function = ir.Function(ir.Module(), function_type, "kernel")
        count, table = function.args
        builder = ir.IRBuilder(function.append_basic_block())
        pointers = (
            _load(builder, table, _INDEX(index), ir.PointerType()) for index in range(len(values) + 2)
        )
        output, offsets = next(pointers), next(pointers)
        last_start = builder.sub(count, _INDEX(LANES))
        with _emit_loop(builder, count, LANES) as index:
            # The last iteration overlaps the one before it, so there is no remainder.
            start = builder.select(builder.icmp_signed("<", index, last_start), index, last_start)
            scalars = self._emit_scalars(builder, values, pointers, start)
            for lane in map(_INDEX, range(LANES)):
                offset = _load(builder, offsets, builder.add(start, lane), _INDEX)
                row = builder.gep(output, [offset], source_etype=_FLOAT)
                elements = dict.fromkeys(range(FIRST_FEATURE_COLUMN), _FLOAT(0))
                for column, scalar in enumerate(scalars, self._first_column):
                    elements[column] = builder.extract_element(scalar.value, lane)
                for column, element in elements.items():
                    builder.store(element, builder.gep(row, [_INDEX(column)], source_etype=_FLOAT))
        builder.ret_void()
        return function.module

    def _emit_scalars(
        self,
        builder: ir.IRBuilder,
        values: Mapping[Step, np.ndarray],
        pointers: Iterator[ir.Value],
        start: ir.Value,
    ) -> list[Vector]:
        """Emit the scalars of LANES constituents from `start` on. Each array of `values` takes a pointer."""
        inputs: dict[Any, Any] = {step.argument: value for step, value in values.items()}  # constants stay
        for step, array in values.items():
            if step.level == Level.OBJECT:
                vector = llvm_vectors.load(builder, next(pointers), start, array.dtype.type)
                inputs[step.argument] = vector != 0 if step.is_boolean else vector
        layout: Any = SimpleNamespace(xp=llvm_vectors, device="cpu")
        features = self._fused.run(lambda index, _: inputs[index], layout)
        return self._encoder.encode_columns(dict(zip(self._expressions, features, strict=True)), llvm_vectors)


@contextmanager
def _emit_loop(builder: ir.IRBuilder, stop: ir.Value, step: int) -> Iterator[ir.Value]:
    """Make the block's instructions a loop over `range(0, stop, step)`, which must not be empty."""
    before, body = builder.block, builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(_INDEX)
    yield index
    next_index = builder.add(index, _INDEX(step))
    index.add_incoming(_INDEX(0), before)
    index.add_incoming(next_index, builder.block)
    after = builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", next_index, stop), body, after)
    builder.position_at_end(after)


def _load(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, element_type: ir.Type) -> ir.Value:
    return builder.load(builder.gep(pointer, [index], source_etype=element_type), typ=element_type)


def _compile_function(module: ir.Module) -> Callable[..., None]:
    """Compile `kernel` of `module` for this processor. Calling it releases the GIL."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    engine.finalize_object()
    function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(engine.get_function_address("kernel"))
    function.engine = engine  # type: ignore[attr-defined]  # it owns the machine code
    return function
