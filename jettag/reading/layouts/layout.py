"""A layout as column names propose it, and as it is resolved against the first rows of a table."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from os.path import commonprefix
from typing import Any, Literal

from jettag.io.table import Table
from jettag.reading.column_mapping import MOMENTUM_KEYS, ColumnMapping


class LayoutKind(Enum):
    """The groups of layouts that detection treats differently."""

    PUBLISHED = "published"  # the format of a known data set or framework
    SALT = "salt"  # a published format in which every collection has a layout of its own
    GENERIC = "generic"  # columns with the usual names of momentum components
    USER = "user"  # the user's mapping


@dataclass(frozen=True)
class Layout:
    """One way to read a table, proposed from its column names."""

    name: str  # for display only
    columns: ColumnMapping
    classes: tuple[str, ...] = ()  # the meaning of the labels 0, 1, ... in the published files
    classes_are_default: bool = False  # other data sets use this layout too, with other classes
    kind: LayoutKind = LayoutKind.PUBLISHED

    # Selection among the layouts of one table
    jet_collection: str = ""  # the value of the mapping's `jets` that selects it
    particle_collection: str = ""  # the value of the mapping's `particles` that selects it
    needs_selection: bool = False  # it is read only if the mapping selects it
    is_tentative: bool = False  # its names are unspecific, so it must yield jets of several particles

    # Validation
    stored_pt: str | None = None  # the file's own jet pT
    is_ranked_by_pt: bool = False  # of the layouts with its selector, the closest to `stored_pt` is read
    stored_count: str | None = None  # the file's own constituent count
    may_be_positions: bool = False  # the momenta are named x, y and z

    # Other columns
    padding_mask: str | None = None  # above 0 for objects and not for padding; applied before `columns.mask`
    prefixes: tuple[str, ...] | None = None  # of the per-object columns; see `get_prefixes`
    jet_prefix: str = ""  # of the per-jet columns
    standard_features: Mapping[str, str] = field(default_factory=dict)  # JetClass's `part_NAME`, by NAME

    @property
    def selector(self) -> dict[str, Any]:
        """The mapping that selects this layout."""
        if self.jet_collection:
            return {"jets": self.jet_collection}
        return {"particles": self.particle_collection} if self.particle_collection else {}

    def get_prefixes(self, table: Table) -> tuple[str, ...]:
        """Return the prefixes of the per-object columns, by default all that the momentum columns share."""
        if self.prefixes is not None:
            return self.prefixes
        momenta = self.columns.get_expressions(*MOMENTUM_KEYS).values()
        names = [name for expression in momenta for name in table.parse(expression).names[:1]]
        longest = commonprefix(names)  # noqa: RUF071
        return tuple(longest[:end] for end in range(len(longest), -1, -1))


@dataclass(frozen=True)
class ResolvedLayout:
    """A proposed layout with the nesting and padding that were detected in one table."""

    proposal: Layout
    columns: ColumnMapping  # the proposal's, with the detected columns
    reference_column: str  # has one entry for each object
    padding_mask: str | None = None  # the proposal's, or a detected one
    depth: int = 2  # the number of axes of `reference_column`
    is_padded: bool = False  # whether all its lists have the same length
    has_events: bool = False  # whether a row is an event, and not a jet
    count_choice: str | Literal[False] | None = None  # a detected count column, or False if it is ignored

    @property
    def selector(self) -> dict[str, Any]:
        """The mapping that selects this layout. Of those with one selector, the best match is read."""
        return self.proposal.selector | ({} if self.count_choice is None else {"count": self.count_choice})


type LayoutProposer = Callable[[Table], Iterator[Layout]]


def is_same_collection(requested: str, collection: str) -> bool:
    """Test whether the mapping value `requested` names `collection`."""
    return bool(collection) and requested.rstrip("._").casefold() == collection.casefold()
