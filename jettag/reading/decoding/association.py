"""Associate stored objects with jets, in tables whose rows are jets or events."""

from dataclasses import dataclass, replace
from os.path import commonprefix

import numpy as np

from jettag.errors import JettagError
from jettag.expressions.offsets import compute_offsets, expand_ranges
from jettag.expressions.ragged import Block, Column, Ragged, to_ragged
from jettag.reading.column_mapping import ColumnMapping

MAX_JETS_PER_EVENT = 10_000


@dataclass(frozen=True)
class NestingLevel:
    """The columns of a block that are nested like `reference_column`."""

    reference_column: str
    shape: tuple[np.ndarray, ...]  # the list lengths on each axis, outermost first
    indices: np.ndarray | None = None  # the selected flat entries, ordered by jet; None selects all

    def matches(self, column: Column) -> bool:
        """Test whether `column` has this level's list lengths."""
        shape = _get_list_lengths(column, len(self.shape))
        return len(shape) == len(self.shape) and all(map(np.array_equal, shape, self.shape, strict=True))

    def get_lists(self, column: Column) -> Ragged:
        """Return the lists of `column` at this level."""
        for _ in self.shape[1:]:
            column = to_ragged(column).values
        return to_ragged(column)

    def gather(self, column: Column) -> Column:
        """Return the selected entries of `column`, flattened."""
        values = self.get_lists(column).values
        return values if self.indices is None else _take_rows(values, self.indices)


@dataclass(frozen=True)
class JetAssociation:
    """The objects of each jet, as indices into the columns of one block."""

    levels: tuple[NestingLevel, ...]  # of the objects, and of the links to them if there are any
    counts: np.ndarray  # (jets,)
    jets_per_event: np.ndarray | None = None  # (rows,), if the rows are events
    jet_level: NestingLevel | None = None  # of the columns with a value for each jet of an event
    dangling_count: int = 0  # of the jets that were emptied since they refer to objects that are not stored

    def find_object_level(self, column: Column, name: str) -> NestingLevel | None:
        """Return the level of `column` if it has a value for each object or link, and otherwise None.

        Several levels can have equal list lengths by chance. The closest match with `name` then decides.
        """
        best = max(
            (level for level in (*self.levels, self.jet_level) if level and level.matches(column)),
            key=lambda level: len(commonprefix([level.reference_column, name])),  # noqa: RUF071
            default=None,
        )
        return None if best is self.jet_level else best

    def align(self, column: Column, name: str) -> Column:
        """Rearrange the stored `column` to have one row for each jet."""
        level = self.find_object_level(column, name)
        return Ragged(level.gather(column), self.counts) if level else self.align_per_jet(column)

    def align_per_jet(self, column: Column) -> Column:
        """As `align`, for a column of per-jet or per-event values."""
        if self.jets_per_event is None:
            return column
        if self.jet_level and self.jet_level.matches(column):
            return self.jet_level.gather(column)
        return _take_rows(column, _get_row_indices(self.jets_per_event))

    def to_per_object(self, column: Column, name: str, broadcast: bool = True) -> np.ndarray:
        """Convert `column`, with a row for each jet, to numbers of shape (objects,).

        With `broadcast`, a per-jet value is repeated for each of the jet's objects.
        """
        if isinstance(column, Ragged) and column.ndim == 2 and np.array_equal(column.counts, self.counts):
            values = np.asarray(column.values)
        elif column.ndim == 1 and broadcast:
            values = np.repeat(np.asarray(column), self.counts)
        elif column.ndim == 1:
            raise JettagError(f"`{name}` has one value a row, but needs one for each constituent.")
        else:
            reference = self.levels[0].reference_column
            raise JettagError(
                f"`{name}` and `{reference}` differ in shape, so they are not the same particles."
            )
        if values.dtype.kind not in "biuf" and values.size:
            raise JettagError(f"`{name}` does not hold numbers.")
        return values

    def read_per_object(self, block: Block, name: str, broadcast: bool = False) -> np.ndarray:
        """Return the stored column `name` with shape (objects,)."""
        return self.to_per_object(self.align(block[name], name), name, broadcast)

    def filter(self, mask: np.ndarray) -> JetAssociation:
        """Keep the objects for which `mask`, of shape (objects,), is true."""
        if mask.all():
            return self
        indices = np.flatnonzero(mask)
        return self.take(indices, np.diff(np.searchsorted(indices, compute_offsets(self.counts))))

    def take(self, indices: np.ndarray, counts: np.ndarray) -> JetAssociation:
        """Form jets of `counts` objects from the objects at `indices`."""
        levels = tuple(
            replace(level, indices=indices if level.indices is None else level.indices[indices])
            for level in self.levels
        )
        return replace(self, levels=levels, counts=counts)


def associate_objects(
    block: Block, columns: ColumnMapping, reference_column: str, jets_per_event: np.ndarray | None
) -> JetAssociation:
    """Assign the entries of `reference_column` to jets. `jets_per_event` is given if it is already known."""
    objects = NestingLevel(reference_column, _get_list_lengths(block[reference_column], 3))
    is_linked = bool(columns.jet_index or columns.particle_index)
    if not objects.shape:
        raise JettagError(f"`{reference_column}` has one value a row, but needs one for each constituent.")
    if len(objects.shape) > (1 if is_linked else 2):
        raise JettagError(
            f"`{reference_column}` has too many axes. Select a component, as in `{reference_column}[0]`."
        )
    if len(objects.shape) == 1 and not is_linked and not has_per_event_counts(block, columns):
        return JetAssociation((objects,), objects.shape[0])

    # Without a particle_index, the objects are their own links.
    links = objects
    if name := columns.particle_index:
        links = NestingLevel(name, _get_list_lengths(block[name], 2))
    if len(links.shape) == 2:
        indices = None
        jets_per_event, counts = links.shape
    elif links.shape and columns.jet_index:
        if columns.jets:
            jets_per_event = _get_event_lists(block, columns.jets).counts
        indices, counts, jets_per_event = _group_by_index(block, columns.jet_index, links, jets_per_event)
    elif links.shape and columns.count:
        indices, counts, jets_per_event = _group_by_count(block, columns.count, columns.start, links)
    else:
        raise JettagError(
            f"`{links.reference_column}` needs a list for each jet, or else a jet_index or a count."
        )
    jet_level = NestingLevel(columns.jets or "", (jets_per_event,))
    association = JetAssociation((replace(links, indices=indices),), counts, jets_per_event, jet_level)
    return _resolve_links(block, columns, association, objects) if columns.particle_index else association


def has_per_event_counts(block: Block, columns: ColumnMapping) -> bool:
    """Test whether `columns.count` divides each event's list among its jets."""
    return bool(columns.count) and isinstance(block[str(columns.count)], Ragged)


def to_per_jet(column: Column, name: str) -> np.ndarray:
    """Convert `column`, with a row for each jet, to shape (jets,). `name` is for the error message."""
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return column
    lists = to_ragged(column)
    if lists.values.ndim == 1 and (lists.counts == 1).all():
        return np.asarray(lists.values)
    raise JettagError(f"`{name}` does not hold one value for each jet.")


def _group_by_index(
    block: Block, name: str, links: NestingLevel, jets_per_event: np.ndarray | None
) -> tuple[np.ndarray, ...]:
    """Return the links' indices ordered by jet, the link count of each jet, and the jets per event."""
    if not links.matches(block[name]):
        raise JettagError(f"`{name}` needs an entry for each one of `{links.reference_column}`.")
    (lengths,) = links.shape
    jet_index = _to_indices(links.gather(block[name]))
    indices = np.flatnonzero(jet_index >= 0)
    jet_index = jet_index[indices]
    event_index = _get_row_indices(lengths)[indices]
    if jets_per_event is None:
        jets_per_event = np.zeros(len(lengths), np.int64)
        np.maximum.at(jets_per_event, event_index, jet_index + 1)
    if (jet_index >= jets_per_event[event_index]).any() or jets_per_event.max(initial=0) > MAX_JETS_PER_EVENT:
        raise JettagError(f"`{name}` points beyond the jets of its event.")
    jet_index += compute_offsets(jets_per_event)[event_index]
    counts = np.bincount(jet_index, minlength=jets_per_event.sum())
    return indices[np.argsort(jet_index, kind="stable")], counts, jets_per_event


def _group_by_count(
    block: Block, name: str, start: str | None, links: NestingLevel
) -> tuple[np.ndarray, ...]:
    """As `_group_by_index`, for jets that are ranges of their event's list."""
    (lengths,) = links.shape
    count_lists = _get_event_lists(block, name)
    counts = _to_indices(count_lists.values)
    jets_per_event = count_lists.counts
    if start:
        starts = _to_indices(_get_event_lists(block, start).values)
    else:
        offsets = compute_offsets(counts)
        starts = offsets[:-1] - offsets[count_lists.offsets[:-1]].repeat(jets_per_event)
    limits = lengths.repeat(jets_per_event)
    if len(starts) != len(counts) or ((starts < 0) | (counts < 0) | (starts + counts > limits)).any():
        raise JettagError(f"`{name}` adds up to more particles than an event has.")
    event_starts = compute_offsets(lengths)[:-1].repeat(jets_per_event)
    return expand_ranges(starts + event_starts, counts), counts, jets_per_event


def _resolve_links(
    block: Block, columns: ColumnMapping, links: JetAssociation, objects: NestingLevel
) -> JetAssociation:
    """Follow each jet's links to its objects."""
    (link_level,) = links.levels
    (lengths,) = objects.shape
    targets = _to_indices(link_level.gather(block[link_level.reference_column]))
    event_index = _get_row_indices(np.asarray(links.jets_per_event)).repeat(links.counts)
    if name := columns.particle_id:
        ids = _get_event_lists(block, name)
        if not objects.matches(ids):
            raise JettagError(f"`{name}` needs an entry for each one of `{objects.reference_column}`.")
        # An id is unique only within its event, which goes into the upper bits of the key.
        keys = (_get_row_indices(lengths) << 32) + _to_indices(ids.values)
        indices = _find_keys(keys, (event_index << 32) + targets)
        is_complete = np.diff(compute_offsets(indices < 0)[compute_offsets(links.counts)]) == 0
        mask = is_complete.repeat(links.counts)
        links = replace(links, dangling_count=int((~is_complete).sum()))
    elif (targets >= lengths[event_index]).any():
        raise JettagError(f"`{link_level.reference_column}` points beyond the particles of its event.")
    else:
        indices = targets + compute_offsets(lengths)[event_index]
        mask = targets >= 0
    return replace(links, levels=(replace(objects, indices=indices), link_level)).filter(mask)


def _find_keys(keys: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the first index in `keys` of each query, or -1."""
    key_order = np.argsort(keys, kind="stable")
    sorted_keys = np.append(keys[key_order], np.iinfo(np.int64).max)
    query_order = np.argsort(queries)  # sorted queries keep the search in the cache
    positions = np.empty_like(queries)
    positions[query_order] = np.searchsorted(sorted_keys, queries[query_order])
    return np.where(sorted_keys[positions] == queries, np.append(key_order, -1)[positions], -1)


def _get_list_lengths(column: Column, max_depth: int) -> tuple[np.ndarray, ...]:
    if column.ndim == 1 or not max_depth:
        return ()
    lengths = column.counts if isinstance(column, Ragged) else np.full(len(column), column.shape[1])
    if column.ndim == 2 or max_depth == 1:
        return (lengths,)
    return (lengths, *_get_list_lengths(to_ragged(column).values, max_depth - 1))


def _get_row_indices(lengths: np.ndarray) -> np.ndarray:
    """Return the row of each flat entry, for rows with `lengths` entries."""
    return np.repeat(np.arange(len(lengths)), lengths)


def _get_event_lists(block: Block, name: str) -> Ragged:
    if block[name].ndim != 2:
        raise JettagError(f"`{name}` needs a list of numbers for each event.")
    return to_ragged(block[name])


def _to_indices(values: Column) -> np.ndarray:
    """Convert to int64, with -1 for a missing value."""
    array = np.asarray(values)
    return (np.nan_to_num(array, nan=-1) if array.dtype.kind == "f" else array).astype(np.int64)


def _take_rows(column: Column, rows: np.ndarray) -> Column:
    if not isinstance(column, Ragged):
        return column[rows]
    counts = column.counts[rows]
    return Ragged(_take_rows(column.values, expand_ranges(column.offsets[rows], counts)), counts)
