"""Parse YAML with limits on its size, and without losing the spelling of numbers."""

import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SafeConstructor, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning, YAMLError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from jettag.errors import JettagError

MAX_CONFIG_BYTES = 1_000_000
MAX_CONFIG_VALUES = 100_000  # with aliases expanded
MAX_CONFIG_DEPTH = 20

_TAG_PREFIX = "tag:yaml.org,2002:"
# YAML 1.2 lacks these booleans, and ruamel.yaml misses floats such as .5e3. YAML 1.1 would convert y and n.
_EXTRA_SCALARS = {"bool": "yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF", "float": r"[-+]?\.\d+[eE]\d+"}


def read_yaml(path: Path) -> dict[str, Any]:
    """Read the YAML file at `path`, whose top level must be a mapping."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise JettagError(f"{path}: is over 1 MB, so it is not a config. Give the YAML file first.")
        tree = parse_yaml(path.read_bytes(), path)
    except OSError as error:
        raise JettagError(f"{path}: cannot be read: {error.strerror}.") from None
    if not isinstance(tree, dict):
        raise JettagError(f"{path}: expected `key: value` lines, such as `base: top-reln`.")
    return tree


def parse_yaml(text: str | bytes, source: str | Path, *, allow_equal_duplicates: bool = False) -> Any:
    """Parse the YAML document `text`. `source` names it in error messages.

    With `allow_equal_duplicates`, a key may be repeated with the same value.
    """
    parser = YAML(typ="safe", pure=True)
    parser.Resolver = _Resolver
    parser.Constructor = _Constructor
    parser.allow_duplicate_keys = allow_equal_duplicates
    try:
        with warnings.catch_warnings(action="error", category=ReusedAnchorWarning):
            return parser.load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise JettagError(f"{source}{line}: not valid YAML: {error.problem}.") from None
    except (ReusedAnchorWarning, AssertionError) as error:  # the latter for an unknown %YAML version
        raise JettagError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from None
    except YAMLError:
        raise JettagError(f"{source}: is not plain text. Save it as UTF-8 YAML.") from None
    except RecursionError:
        raise JettagError(
            f"{source}: holds over {MAX_CONFIG_VALUES:,} values, or nests them over {MAX_CONFIG_DEPTH} deep."
        ) from None


class _Resolver(VersionedResolver):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        for tag, pattern in _EXTRA_SCALARS.items():
            if kind is ScalarNode and implicit[0] and re.fullmatch(pattern, value):
                return Tag(suffix=_TAG_PREFIX + tag)
        return super().resolve(kind, value, implicit)


class _Constructor(SafeConstructor):
    def construct_document(self, node: Node) -> Any:
        if isinstance(node, MappingNode):
            # A section whose lines are all commented out is ignored, whereas `null` resets it.
            node.value = [(key, child) for key, child in node.value if not _is_empty(child)]
        _check_nodes(node, self.allow_duplicate_keys)
        return super().construct_document(node)


def _is_empty(node: Node) -> bool:
    return node.value == "" and node.tag == f"{_TAG_PREFIX}null"


def _check_nodes(root: Node, allow_equal_duplicates: bool) -> None:
    """Raise RecursionError above the size limits, and MarkedYAMLError for an invalid or duplicate key.

    The constructor's check of duplicate keys would skip every mapping that has a merge key.
    """
    stack = [(root, 0)]
    duplicates = []
    for _ in range(MAX_CONFIG_VALUES):
        if not stack:
            break
        node, depth = stack.pop()
        if depth > MAX_CONFIG_DEPTH:
            raise RecursionError
        if isinstance(node, SequenceNode):
            stack += [(child, depth + 1) for child in node.value]
        elif isinstance(node, MappingNode):
            stack += [(child, depth + 1) for pair in node.value for child in pair]
            children: dict[str, Node] = {}
            for key, child in node.value:
                if not isinstance(key, ScalarNode):
                    raise MarkedYAMLError(problem="a key must be a scalar", problem_mark=key.start_mark)
                if key.value in children:
                    duplicates.append((key, child, children[key.value]))
                children[key.value] = child
    else:
        raise RecursionError
    for key, child, previous_child in duplicates:  # compared last, when their sizes are known to be bounded
        if not allow_equal_duplicates or _get_content(child) != _get_content(previous_child):
            raise MarkedYAMLError(None, None, f"`{key.value}` is given twice", key.start_mark)


def _get_content(node: Node | tuple[Node, Node]) -> Any:
    """Return the scalars of `node`, or of a (key, value) pair, as nested lists of strings."""
    content = node if isinstance(node, tuple) else node.value
    return content if isinstance(content, str) else list(map(_get_content, content))


class _LiteralNumber:
    """A number whose `str` is its source text, since 010 or 1.10 may be the name of a directory."""

    text: str

    def __str__(self) -> str:
        return self.text


class _LiteralInt(_LiteralNumber, int): ...


class _LiteralFloat(_LiteralNumber, float): ...


def _construct_number(constructor: SafeConstructor, node: ScalarNode) -> Any:
    """Convert a decimal number. Any other scalar, such as 0x10 or a date, remains a string."""
    for number_type, literal_type in ((int, _LiteralInt), (float, _LiteralFloat)):
        with suppress(ValueError):
            literal = literal_type(node.value.replace(".nan", "nan").replace(".inf", "inf"))
            literal.text = node.value
            return number_type(literal) if repr(number_type(literal)) == node.value else literal
    return node.value


for _tag in ("int", "float", "timestamp"):
    _Constructor.add_constructor(_TAG_PREFIX + _tag, _construct_number)
