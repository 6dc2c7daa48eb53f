"""Checks that score files which are evaluated together come from one model and from different jets."""

from collections.abc import Sequence
from typing import Any

from jettag.errors import JettagError
from jettag.io.sources import Source
from jettag.io.writers import read_notes


def read_common_metadata(sources: Sequence[Source]) -> dict[str, Any]:
    """Return the metadata of the first of `sources` that has any, with `trained_on` summed over all."""
    records = [(source, notes) for source in sources if source.path and (notes := read_notes(source.path))]
    if not records:
        return {}
    first_source, first = records[0]
    source_by_input: dict[str, Source] = {}
    for source, metadata in records:
        if metadata.get("model_sha256") != first.get("model_sha256"):
            raise JettagError(
                f"{source}: has the scores of another model than {first_source}. Evaluate them separately."
            )
        for entry in metadata.get("inputs", ()):
            options = metadata.get("options", {})
            key = repr((entry.get("file"), entry.get("part"), options.get("cuts"), options.get("columns")))
            if (other := source_by_input.setdefault(key, source)) is not source:
                raise JettagError(
                    f"{source}: has the scores of {entry.get('file')}, as does {other}, so those jets would "
                    "count twice. Name only one of the two."
                )
    return first | {"trained_on": sum(metadata.get("trained_on", 0) for _, metadata in records)}
