"""Translation of the expressions of a weaver data config into jettag's expression language."""

import re
from collections.abc import Collection, Mapping

from jettag.config.overrides import split_outside_brackets
from jettag.data.file_kinematics import FILE_PREFIX
from jettag.data.jets import KINEMATIC_COLUMNS
from jettag.expressions.parser import Expression
from jettag.reading.decoding.names import PARTICLE_KINEMATICS

_LEGACY_MODULE = re.compile(r"\b(?:awkward|ak)\.JaggedArray\.")  # of awkward 0
_VECTOR_CALL = re.compile(r"_p4_from_(pxpypze|ptetaphie|ptetaphim)\((.*)\)", re.DOTALL)
_ARGSORT_CALL = re.compile(r"(?:awkward|ak)\.argsort\(.*\)", re.DOTALL)
_INDEXING = re.compile(r"(\w+)\[(\w+)\]")
_VECTOR_SUM = re.compile(r"(?<![\w.])\(\s*(\w+(?:\s*\+\s*\w+)+)\s*\)\.(\w+)")  # as in `(a + b).mass`

# The attributes of weaver's four-vectors, in terms of the four arguments of the function that builds them.
_POLAR_ATTRIBUTES = {
    "pt": "{0}",
    "eta": "{1}",
    "phi": "{2}",
    "px": "{0} * cos({2})",
    "py": "{0} * sin({2})",
    "pz": "{0} * sinh({1})",
}
_CARTESIAN_ATTRIBUTES = {
    "px": "{0}",
    "py": "{1}",
    "pz": "{2}",
    "energy": "{3}",
    "pt": "hypot({0}, {1})",
    "eta": "arcsinh({2} / hypot({0}, {1}))",
    "phi": "arctan2({1}, {0})",
    "mass": "sqrt(maximum({3}**2 - {0}**2 - {1}**2 - {2}**2, 0))",
}
_VECTOR_ATTRIBUTES = {
    "ptetaphie": _POLAR_ATTRIBUTES
    | {"energy": "{3}", "mass": "sqrt(maximum({3}**2 - ({0} * cosh({1}))**2, 0))"},
    "ptetaphim": _POLAR_ATTRIBUTES | {"mass": "{3}", "energy": "hypot({0} * cosh({1}), {3})"},
    "pxpypze": _CARTESIAN_ATTRIBUTES,
}


class WeaverNamespace:
    """The names of a weaver data config: its `new_variables`, and otherwise the columns of the file."""

    def __init__(self, new_variables: Mapping[str, object], momentum_names: Collection[str] = ()) -> None:
        """`momentum_names` are the columns that equal the computed values of the same names."""
        self.definitions = {name: _normalize_syntax(str(text)) for name, text in new_variables.items()}
        for name, definition in list(self.definitions.items()):
            self.definitions |= _define_vector_attributes(name, definition)
        self.unsorted_definitions = self.definitions | {
            name: match[1]
            for name, definition in self.definitions.items()
            if (match := _INDEXING.fullmatch(definition))
            and _ARGSORT_CALL.fullmatch(self.definitions.get(match[2], ""))
        }
        computed_names = {*KINEMATIC_COLUMNS, *PARTICLE_KINEMATICS} - set(momentum_names)
        self.file_names = {name: FILE_PREFIX + name for name in computed_names}

    def expand(self, text: str, *, per_object: bool = False) -> str:
        """Return `text` in terms of the file's columns, as a column mapping's momenta need it.

        With `per_object`, sorting by `ak.argsort` is omitted, since no network depends on the objects' order.
        """
        expression = Expression.parse(_normalize_syntax(text))
        if per_object and "[" not in (unsorted := expression.substitute(self.unsorted_definitions).text):
            return unsorted
        return expression.substitute(self.definitions).text

    def translate(self, text: str, *, per_object: bool = False) -> str:
        """As `expand`, with `file.` before each name that jettag would otherwise compute from the momenta."""
        return Expression.parse(self.expand(text, per_object=per_object)).substitute(self.file_names).text


def _normalize_syntax(text: str) -> str:
    """Replace awkward 0's module name, and each attribute of a sum of four-vectors by its formula."""

    def expand_sum(match: re.Match[str]) -> str:
        if match[2] not in _CARTESIAN_ATTRIBUTES:
            return match[0]
        sums = (re.sub(r"\w+", rf"\g<0>.{key}", f"({match[1]})") for key in ("px", "py", "pz", "energy"))
        return f"({_CARTESIAN_ATTRIBUTES[match[2]].format(*sums)})"

    return _VECTOR_SUM.sub(expand_sum, _LEGACY_MODULE.sub("ak.", text)).strip()


def _define_vector_attributes(name: str, definition: str) -> dict[str, str]:
    """Return the definitions of `name.px` and so on, if `definition` builds a four-vector."""
    match = _VECTOR_CALL.fullmatch(definition)
    arguments = split_outside_brackets(match[2].strip().rstrip(",")) if match else None
    if not match or not arguments or len(arguments) != 4:
        return {}
    operands = [f"({argument.strip()})" for argument in arguments]
    return {f"{name}.{key}": text.format(*operands) for key, text in _VECTOR_ATTRIBUTES[match[1]].items()}
