"""Format column mappings for messages."""

from collections.abc import Mapping
from typing import Any

from jettag import errors
from jettag.errors import format_option

EXAMPLE_JET_DEFINITION = "antikt:0.8"


def format_mapping(mapping: Mapping[str, Any]) -> str:
    """Format `mapping` in the syntax of `--columns`: `key=value,key=[a,b]`."""

    def format_value(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(format_value, value))}]"
        return "false" if value is False else str(value)

    return ",".join(f"{key}={format_value(value)}" for key, value in mapping.items())


def format_columns_option(mapping: Mapping[str, Any]) -> str:
    """Format `mapping` as the `columns` option, in the caller's syntax."""
    return format_option("columns", format_mapping(mapping) if errors.is_command_line else mapping)


def format_cluster_option() -> str:
    """Format an example of clustering, in the caller's syntax. Not every Python function has `cluster=`."""
    if errors.is_command_line:
        return format_option("cluster", EXAMPLE_JET_DEFINITION)
    return format_columns_option({"cluster": EXAMPLE_JET_DEFINITION})
