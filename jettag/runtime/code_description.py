"""A text that identifies what a Python class or function computes, independently of its file."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import torch

MAX_ARRAY_VALUES = 10_000
_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None), np.generic, torch.dtype)
_WRAPPER_TYPES = (partial, staticmethod, classmethod)
_ARRAY_TYPES = (np.ndarray, torch.Tensor)


def describe_code(root: object) -> str:
    """Return the source of `root` and of the user's code that it refers to, with the constants they read.

    The text does not depend on comments, formatting or file names. Libraries' objects appear only by name.
    """
    describer = _Describer(root)
    description = describer.describe(root)
    return "\n\n".join([*describer.definitions, description]) + "\n"


def is_library_module(module: ModuleType | None) -> bool:
    """Whether `module` belongs to the standard library, to jettag or to an installed package."""
    package = getattr(module, "__name__", "").partition(".")[0]
    path = getattr(module, "__file__", None) or ""
    return package in (*sys.stdlib_module_names, "jettag", "torch") or "-packages" in path


class _Describer:
    """Walks the references of an object. `definitions` collects the text of each function and class."""

    def __init__(self, root: object) -> None:
        self.root = root
        self.root_package = _get_package(getattr(root, "func", root))  # the user may have installed it
        self.definitions: list[str] = []
        self._visited: dict[int, object] = {}  # holds the objects, so that their ids stay unique

    def describe(self, value: object) -> str:
        """Return a short text for `value`."""
        if isinstance(value, _SCALAR_TYPES):
            return str(value) if isinstance(value, np.generic) else repr(value)
        if isinstance(value, _ARRAY_TYPES):  # rounded, since processors compute them differently
            numbers = value.reshape(-1)[:MAX_ARRAY_VALUES].tolist()
            return str([f"{number:.4g}" if isinstance(number, float) else number for number in numbers])
        is_named = isinstance(value, type | ModuleType) or inspect.isroutine(value)
        name = (
            getattr(value, "__name__", None) if is_named and not isinstance(value, _WRAPPER_TYPES) else None
        )
        if id(value) in self._visited:
            return name or type(value).__name__
        self._visited[id(value)] = value
        if isinstance(value, MethodType):
            return f"{self.describe(value.__self__)}.{self.describe(value.__func__)}"
        if isinstance(value, FunctionType) and self._is_user_code(value):
            self._add_function(value)
        elif isinstance(value, type) and self._is_user_code(value):
            self._add_class(value)
        elif not name:
            description = self._describe_instance(value)
            del self._visited[id(value)]  # the text must not depend on which equal values share an object
            return description
        if wrapped := getattr(value, "__wrapped__", None):  # a library's decorator
            self.describe(wrapped)
        return str(name)

    def _describe_instance(self, value: object) -> str:
        # Arrays in lists and dicts are usually caches or logs, which change without a change of the code.
        if isinstance(value, Mapping):
            items = [(key, item) for key, item in value.items() if not isinstance(item, _ARRAY_TYPES)]
            return str([f"{self.describe(key)}: {self.describe(item)}" for key, item in items])
        if isinstance(value, list | tuple | set | frozenset):
            is_kept = lambda item: isinstance(value, tuple) or not isinstance(item, _ARRAY_TYPES)  # noqa: E731
            texts = list(map(self.describe, filter(is_kept, value)))
            return str(texts if isinstance(value, list | tuple) else sorted(texts))
        if isinstance(value, partial):
            return self.describe((value.func, value.args, tuple(value.keywords.items())))
        if isinstance(value, staticmethod | classmethod | property):
            return self.describe(value.fget if isinstance(value, property) else value.__func__)
        state = {}
        if value is self.root or isinstance(value, torch.nn.Module) or self._is_user_code(type(value)):
            state = {key: item for key, item in getattr(value, "__dict__", {}).items() if key[0] != "_"}
            if isinstance(value, torch.nn.Module):
                state |= dict(value.named_buffers(recurse=False)) | dict(value.named_children())
        return f"{self.describe(type(value))}({self.describe(tuple(state.items()))})"

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        names = dict.fromkeys(name for nested in _iter_code_objects(code) for name in nested.co_names)
        references = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is empty
                references[name] = cell.cell_contents
        for name, module in list(references.items()):
            if isinstance(module, ModuleType) and self._is_user_code(module):
                references |= {f"{name}.{key}": vars(module)[key] for key in names if key in vars(module)}
        references["defaults"] = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        self._add_definition(_get_source(code), references)

    def _add_class(self, cls: type) -> None:
        # Libraries add functions to their users' classes, as PyG's MessagePassing does when it is first used.
        members = {
            name: member
            for name, member in vars(cls).items()
            if (isinstance(member, FunctionType) and member.__module__ == cls.__module__)
            or isinstance(member, staticmethod | classmethod | property)
            or not (name.startswith("_") or inspect.isroutine(member))
        }
        self._add_definition(f"# class {cls.__name__}", {"bases": cls.__bases__, **members})

    def _add_definition(self, source: str, references: Mapping[str, object]) -> None:
        lines = [
            f"# {name} = {self.describe(value)}"
            for name, value in references.items()
            if callable(value) or not name.startswith("__")
        ]
        self.definitions.append("\n".join([source, *lines]))

    def _is_user_code(self, value: object) -> bool:
        if not isinstance(value, type | FunctionType | ModuleType):
            return False
        module = value if isinstance(value, ModuleType) else sys.modules.get(_get_module_name(value))
        is_root_package = _get_package(value) == self.root_package not in ("torch", "jettag")
        return is_root_package or not is_library_module(module)


def _get_module_name(value: object) -> str:
    if isinstance(value, FunctionType):  # a decorator's wrapper copies the `__module__` of what it wraps
        return value.__globals__.get("__name__", "")
    return value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""


def _get_package(value: object) -> str:
    return _get_module_name(value).partition(".")[0]


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


def _get_source(code: CodeType) -> str:
    """Return the normalised source of `code`, or its bytecode if Python has no source for it."""
    with suppress(OSError, SyntaxError):
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
        if code.co_name != "<lambda>":
            return ast.unparse(tree)
        return "\n".join(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Lambda))
    lines = []
    for nested in _iter_code_objects(code):
        constants = [constant for constant in nested.co_consts if not isinstance(constant, CodeType)]
        lines.append(f"# {nested.co_name}: {nested.co_code.hex()} {nested.co_names} {constants}")
    return "\n".join(lines)
