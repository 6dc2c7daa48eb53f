"""Parse `key=value` overrides, and merge values into a config tree by their dotted keys."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jettag.config.yaml_parser import MAX_CONFIG_DEPTH, parse_yaml
from jettag.errors import JettagError

ConfigTree = dict[str, Any]
Overrides = Sequence[str | tuple[str, Any]] | Mapping[str, Any]
OverrideItems = list[tuple[str, Any]]  # (dotted key, value)

# The keys of these mappings are user-defined, and merging would restore a class or feature of the base.
UNMERGED_KEYS = (
    "data.train",
    "data.val",
    "data.test",
    "preprocessing.features",
    "preprocessing.jet_features",
)

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^']|'')*'"""
_TOKEN = re.compile(rf"(?<!\w)(?:{_QUOTED})|`[^`]*`|.", re.DOTALL)
_YAML_SCALAR = re.compile(rf"{_QUOTED}|[+-]?[\w.][\w.+-]*|~|")


def apply_overrides(tree: ConfigTree, overrides: Overrides) -> ConfigTree:
    """Return a copy of `tree` with `overrides` merged in."""
    return merge_items(tree, parse_overrides(overrides))


def parse_overrides(overrides: Overrides) -> OverrideItems:
    """Convert `key=value` strings, pairs or a mapping to (key, value) pairs, rejecting duplicate keys."""
    if isinstance(overrides, Mapping):
        items = list(overrides.items())
    else:
        entries = [overrides] if isinstance(overrides, str) else overrides
        items = [_parse_override(entry) if isinstance(entry, str) else entry for entry in entries]
    check_unique_keys(items, "The overrides")
    return items


def split_key_value(text: str, expected: str = "key=value, such as train.epochs=5") -> tuple[str, str]:
    """Split `text` at its first `=` and strip both sides. `expected` describes the syntax in the error."""
    key, separator, value = map(str.strip, text.partition("="))
    if not separator or not key:
        raise JettagError(f"`{text}`: expected {expected}.")
    return key, value


def split_outside_brackets(text: str, separator: str = ",") -> list[str] | None:
    """Split `text` at each `separator` outside brackets and quotes. Return None for unbalanced brackets."""
    parts = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if depth < 0:
            return None
        if token == separator and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return None if depth else parts


def iter_dotted_items(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key, after `prefix`, and the value of each leaf of `tree`."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from iter_dotted_items(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def merge_items(tree: ConfigTree, items: Iterable[tuple[str, Any]]) -> ConfigTree:
    """Return a copy of `tree` with each value of `items` merged in at its dotted key."""
    for key, value in items:
        tree = _merge_value(tree, str(key).split("."), value, "")
    return tree


def check_unique_keys(items: OverrideItems, source: str | Path) -> None:
    """Reject a value that a later item would replace, whether the keys are dotted or nested."""
    if len(items) < 2:
        return
    merged = dict(iter_dotted_items(merge_items({}, items)))
    for item in items:
        for key, value in iter_dotted_items(merge_items({}, [item])):
            is_comparable = isinstance(value, str | int | float | list)
            if merged.get(key) is not value and not (is_comparable and merged.get(key) == value):
                raise JettagError(
                    f"{source}: `{key}` is given twice. Give it once, and several values as [a, b]."
                )


def _merge_value(node: Any, key_parts: list[str], value: Any, node_key: str) -> Any:
    """Return `node`, whose dotted key is `node_key`, with `value` merged in at `key_parts` below it."""
    section = node if isinstance(node, dict) else {}
    if key_parts:
        name, *remaining_parts = key_parts
        child_key = f"{node_key}.{name}".lstrip(".")
        return section | {name: _merge_value(section.get(name), remaining_parts, value, child_key)}
    if not isinstance(value, Mapping) or node_key in UNMERGED_KEYS:
        return value
    for name, child in value.items():
        section = _merge_value(section, [name], child, node_key)
    return section


def _parse_override(text: str) -> tuple[str, Any]:
    key, value = split_key_value(text)
    return key, _parse_value(value, f"`{text[:200]}`")


def _parse_value(text: str, source: str, depth: int = 0) -> Any:
    """Parse a word or quoted string as YAML, and [] and {} recursively. Any other text remains a string."""
    text = text.strip()
    if _YAML_SCALAR.fullmatch(text) and text != "...":
        return parse_yaml(text, source)
    elements = split_outside_brackets(text[1:-1]) if text[0] + text[-1] in ("[]", "{}") else None
    if elements is None or depth > MAX_CONFIG_DEPTH:
        return text
    elements = [element for element in elements if element.strip()]
    if text[0] == "[":
        return [_parse_value(element, source, depth + 1) for element in elements]
    mapping: ConfigTree = {}
    for element in elements:
        key_text, *value_parts = split_outside_brackets(element, ":") or [element]
        key = str(_parse_value(key_text, source, depth + 1))
        if key in mapping:
            raise JettagError(f"{source}: `{key}` is given twice.")
        mapping[key] = _parse_value(":".join(value_parts), source, depth + 1)
    return mapping
