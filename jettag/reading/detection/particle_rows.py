"""Tables with a row for each particle, whose rows are grouped into jets by a jet index."""

import re
from collections.abc import Iterator

import numpy as np

from jettag.errors import JettagError
from jettag.expressions.ragged import Block, Ragged
from jettag.io.table import Table, iter_row_slices
from jettag.reading.decoding.plan import EVENT_NUMBER_NAMES
from jettag.reading.detection.proposals import count_axes, is_flat
from jettag.reading.layouts.vectors import JET_INDEX_NAMES

PARTICLE_BLOCK_SIZE = 1 << 16
_PER_JET_NAME = re.compile(r"label|weight(s?$)|is_signal|jet_|event|run|y$|target|class", re.IGNORECASE)


class ParticleRowTable(Table):
    """Has a row for each run of `particles` rows with equal `key_columns`, which end with the jet index.

    A column has one value for each jet if it is constant within each of the first jets, and a list otherwise.
    """

    def __init__(self, particles: Table, key_columns: list[str]) -> None:
        self.particles = particles
        self.key_columns = key_columns
        self.names = particles.names
        self.aliases = particles.aliases
        self._is_per_jet = dict.fromkeys(key_columns, True)

    def read_columns(self, names: list[str], block_size: int) -> Iterator[Block]:
        for particles, starts in self._iter_whole_jets(names):
            counts = np.diff(starts, append=len(particles[self.key_columns[-1]]))
            jets = {name: self._group_column(name, particles[name], starts, counts) for name in names}
            for rows in iter_row_slices(len(starts), block_size):
                yield {name: column[rows] for name, column in jets.items()}

    def _group_column(
        self, name: str, values: np.ndarray, starts: np.ndarray, counts: np.ndarray
    ) -> np.ndarray | Ragged:
        is_constant = _are_equal(values, values[starts].repeat(counts))
        if name not in self._is_per_jet:
            # One value throughout may be the label of a pure sample, or the mass of every particle.
            is_uniform = _are_equal(values, values[:1])
            self._is_per_jet[name] = is_constant and (not is_uniform or bool(_PER_JET_NAME.match(name)))
        if not self._is_per_jet[name]:
            return Ragged(values, counts)
        if not is_constant:
            raise JettagError(f"`{name}` is constant within its first jets, but not within a later one.")
        return values[starts]

    def _iter_whole_jets(self, names: list[str]) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
        """Yield blocks of particles that end with a jet, and the first row of each of their jets."""
        names = list(dict.fromkeys([*self.key_columns, *names]))
        pending: dict[str, np.ndarray] = {}
        for block in self.particles.read_columns(names, PARTICLE_BLOCK_SIZE):
            columns = {name: np.asarray(block[name]) for name in names}
            jet_index = columns[self.key_columns[-1]]
            if jet_index.dtype.kind in "if":  # negative means no jet
                columns = {name: values[jet_index >= 0] for name, values in columns.items()}
            columns |= {name: np.concatenate([values, columns[name]]) for name, values in pending.items()}
            starts = self._find_jet_starts(columns)
            # The last jet may continue in the next block.
            end = starts[-1] if len(starts) > 1 and starts[-1] >= PARTICLE_BLOCK_SIZE // 2 else 0
            if end:
                yield {name: values[:end] for name, values in columns.items()}, starts[:-1]
            pending = {name: values[end:] for name, values in columns.items()}
        yield pending, self._find_jet_starts(pending)

    def _find_jet_starts(self, columns: dict[str, np.ndarray]) -> np.ndarray:
        keys = [columns[name] for name in self.key_columns]
        is_start = np.ones(len(keys[0]), bool)
        is_start[1:] = np.any([key[1:] != key[:-1] for key in keys], axis=0)
        starts = np.flatnonzero(is_start)
        if len(set(zip(*(key[starts].tolist() for key in keys), strict=True))) < len(starts):
            raise JettagError(
                f"the rows with one value of {' and '.join(self.key_columns)} are not adjacent. Sort "
                "the rows by it, and give every jet a number of its own."
            )
        return starts


def group_particle_rows(table: Table, jet_index: str | None = None) -> Table:
    """Return `table` with a row for each jet if its rows are particles, and otherwise unchanged."""
    name = table.find_first(*filter(None, (jet_index, *JET_INDEX_NAMES)))
    if not (name and (name := table.find_column(name)) and count_axes(table, name) == 1 and is_flat(table)):
        return table
    event = next(filter(None, map(table.find_column, EVENT_NUMBER_NAMES)), name)
    key_columns = list(dict.fromkeys([event, name]))
    block = next(table.iter_blocks(key_columns, PARTICLE_BLOCK_SIZE))
    keys = list(zip(*(np.asarray(column).tolist() for column in block.values()), strict=True))
    return ParticleRowTable(table, key_columns) if len(set(keys)) < len(keys) else table


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(((first == second) | ((first != first) & (second != second))).all())
