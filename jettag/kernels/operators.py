"""Registers kernels as torch operators, so that autograd, torch.compile and CUDA graphs support them."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

DEVICE_MODULES = {"cpu": "cpu", "cuda": "gpu"}  # device type → the implementing module of a kernel package

_import_cached = cache(import_module)


def define_operator(package: str, name: str, schema: str, fake: Callable) -> Any:
    """Define the operator jettag::`name`, implemented by `jettag.kernels.<package>.<cpu or gpu>.<name>`.

    `schema` is its torch signature, and `fake` allocates its outputs for tracing. Returns a function that
    calls it. `torch.library.custom_op` is avoided because its first call imports the compiler (about 1 s).
    """

    def call_kernel(first: Tensor, *args: Any) -> Any:
        module = _import_cached(f"jettag.kernels.{package}.{DEVICE_MODULES[first.device.type]}")
        return getattr(module, name)(first, *args)

    def call_kernel_on_device(first: Tensor, *args: Any) -> Any:
        with torch.cuda.device_of(first):  # Triton launches on the calling thread's current GPU
            return call_kernel(first, *args)

    torch.library.define(f"jettag::{name}", schema)
    torch.library.impl(f"jettag::{name}", "default", call_kernel_on_device)
    torch.library.register_fake(f"jettag::{name}", fake)
    dispatch = getattr(torch.ops.jettag, name).default

    def call_operator(first: Tensor, *args: Any) -> Any:
        # The dispatcher takes as long as scoring a small jet, so untraced CPU calls bypass it.
        is_traced = torch.is_grad_enabled() or torch.compiler.is_compiling() or is_in_torch_dispatch_mode()
        return (dispatch if is_traced or not first.is_cpu else call_kernel)(first, *args)

    return call_operator


def define_differentiable_operator(
    package: str, name: str, parameters: str, fake: Callable,
    *, gradient_count: int, output_count: int, saved_count: int = 0,
) -> Any:  # fmt: skip
    """Define an operator as `define_operator` does, with gradients for its first `gradient_count` arguments.

    `parameters` is the parameter list of its schema, with the tensors first. The operator returns
    `output_count` differentiable tensors, then `saved_count` tensors that only the backward pass reads.
    `<name>_backward` receives the gradients of the outputs, then all returned tensors if `saved_count` is
    positive, then the arguments.
    """
    result_count = output_count + saved_count
    leading_count = output_count + (result_count if saved_count else 0)
    leading_parameters = "".join(f"Tensor leading_{index}, " for index in range(leading_count))
    results, gradients = (", ".join(["Tensor"] * count) for count in (result_count, gradient_count))

    def allocate_gradients(*args: Any) -> Any:
        tensors = tuple(map(torch.empty_like, args[leading_count : leading_count + gradient_count]))
        return tensors if gradient_count > 1 else tensors[0]

    forward_operator = define_operator(package, name, f"({parameters}) -> ({results})", fake)
    backward_schema = f"({leading_parameters}{parameters}) -> ({gradients})"
    backward_operator = define_operator(package, f"{name}_backward", backward_schema, allocate_gradients)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        ctx.options = inputs[len(tensors) :]
        ctx.save_for_backward(*(output if saved_count else ()), *tensors)
        ctx.set_materialize_grads(False)  # avoids allocating zero gradients for the saved tensors
        ctx.output_specs = [(y.shape, y.dtype) for y in (output if result_count > 1 else [output])]

    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if any(ctx.needs_input_grad[gradient_count:]):
            raise NotImplementedError(f"{name} has gradients only for its first {gradient_count} arguments.")
        saved = ctx.saved_tensors
        d_outputs = [
            saved[0].new_zeros(shape, dtype=dtype) if gradient is None else gradient.contiguous()
            for gradient, (shape, dtype) in zip(upstream[:output_count], ctx.output_specs, strict=False)
        ]
        d_inputs = backward_operator(*d_outputs, *saved, *ctx.options)
        no_gradients = [None] * (len(ctx.needs_input_grad) - gradient_count)
        return *(d_inputs if gradient_count > 1 else [d_inputs]), *no_gradients

    torch.library.register_autograd(f"jettag::{name}", backward, setup_context=setup_context)
    return forward_operator
