from itertools import pairwise

from jettag.expressions.ragged import Ragged, concatenate_columns
from jettag.io.sources import find_sources


def to_lists(column):
    """Convert `column` to nested Python lists, with None for missing values."""
    if not isinstance(column, Ragged):
        return column.tolist()
    values = to_lists(column.values)
    if column.missing is not None:
        values = [None if missing else value for value, missing in zip(values, column.missing, strict=True)]
    return [values[start:stop] for start, stop in pairwise(column.offsets)]


def read_values(inputs, reference, block_size=2, table_name=None):
    """Return the values of `reference`, as lists, in the one source that `inputs` names."""
    (source,) = find_sources(inputs)
    with source.open_tables() as tables:
        if table_name is None:
            table_name = next(name for name, table in tables.items() if table.has_columns(reference))
        blocks = tables[table_name].iter_blocks([reference], block_size)
        return to_lists(concatenate_columns([block[reference] for block in blocks]))
