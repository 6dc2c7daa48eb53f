"""Delimited text, as `DataFrame.to_csv`, `numpy.savetxt` or a spreadsheet saves it.

pyarrow parses the rows. This module adds what pyarrow lacks: detection of the header and the delimiter,
tolerance of blank rows and invalid UTF-8, and column types that widen when a later block needs it.
"""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice, permutations, product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jettag.errors import JettagError
from jettag.io.files import File, summarize_error
from jettag.io.table import Block, Table, iter_row_slices

BLOCK_BYTES = 4 << 20
MAX_PREAMBLE_LINES = 100
MAX_LINES_PER_RECORD = 1000  # a quotation mark that is still open after these does not start a quoted cell
MIN_PADDED_COLUMNS = 10  # this many numbered columns are taken for the slots of a padded list
DELIMITERS = ",;\t| "
_BLANK_CHARACTERS = DELIMITERS + '"\r\n\x1a'
_NUMERIC_TYPES = (pa.int64(), pa.uint64(), pa.float64(), pa.bool_())  # in the order in which they are tried
_NULL_VALUES = pa.array(pyarrow.csv.ConvertOptions().null_values)
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)|true|false", re.IGNORECASE)
_OPEN_QUOTE = re.compile(rf'(?:^|[{DELIMITERS}])"(?:[^"]|"")*$')
# With the mark as a thousands separator, and as a decimal mark or a thousands separator.
_GROUPED_NUMBER = r"^[-+]?[1-9]\d{{0,2}}([{0}]\d{{3}})+$"
_MARKED_NUMBER = r"[-+]?[\d.,]*[{0}]\d+([eE][-+]?\d+)?"
_TOTALS_NAME = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)
_UNIT = re.compile(r"[\[(]?([kmgt]?ev(/c\S*)?|[µumc]m|ns|rad|deg|-*|none|n/?a)[\])]?", re.IGNORECASE)


def open_tables(file: File, resources: ExitStack) -> dict[str, Table]:
    """Return the file's only table, named ""."""
    return {"": CsvTable(file)}


class Header(NamedTuple):
    line_index: int
    delimiter: str
    cells: list[str]


def find_header(lines: list[str]) -> Header | None:
    """Return the line with the most names, among those above a line with as many cells and some number."""
    indices = [index for index, line in enumerate(lines) if line.strip(_BLANK_CHARACTERS)]
    best: Header | None = None
    best_score = 0
    for delimiter in DELIMITERS:
        is_used = delimiter == "," or any(delimiter in lines[index] for index in indices)
        if not is_used or (best and delimiter == " "):  # spaces delimit only where nothing else does
            continue
        rows = [_split_line(lines[index], delimiter) for index in indices]
        number_counts = [sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) for cells in rows]
        for row, cells in enumerate(rows):
            names = [cell for cell in cells if cell]
            is_range_index = len(names) > 2 and names == list(map(str, range(len(names))))  # pandas' default
            score = len(set(names)) - (0 if is_range_index else 2 * number_counts[row])
            if row + 1 < len(rows):
                is_candidate = len(rows[row + 1]) == len(cells) and number_counts[row + 1] > 0
            else:
                has_no_data = len(lines) < MAX_PREAMBLE_LINES and not any(number_counts)
                is_candidate = has_no_data and not best and delimiter != " " and len(names) > 1
            if is_candidate and score > best_score:
                best = Header(indices[row], delimiter, cells)
                best_score = score
            is_in_data = row and number_counts[row] > 1 and number_counts[row - 1] > 1
            if is_in_data and best and best.delimiter == delimiter:
                break
    return best


def _split_line(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line.lstrip("#").strip(" \n")], delimiter=delimiter)
    return [" ".join(cell.strip().splitlines()) for cell in next(reader, [])]


def _iter_records(stream: Iterator[str]) -> Iterator[str]:
    """Yield the lines of `stream`. Those that a quoted cell spans are joined."""
    for line in stream:
        lines = [line]
        if line.count('"') % 2 and _OPEN_QUOTE.search(line):
            for continuation in islice(stream, MAX_LINES_PER_RECORD):
                lines.append(continuation)
                if continuation.count('"') % 2:
                    lines = ["".join(lines)]
                    break
        yield from lines


def _take_records(records: Iterator[str], size: int) -> list[str]:
    """Return the next `records`, until they hold `size` characters."""
    taken = []
    for record in records:
        taken.append(record)
        if (size := size - len(record)) <= 0:
            break
    return taken


def _check_no_nul(text: str) -> None:
    if "\0" in text:
        raise JettagError("has a NUL byte, so it is damaged, binary or UTF-16. Save it as UTF-8 CSV.")


class CsvTable(Table):
    def __init__(self, file: File) -> None:
        self.file = file
        with self._open_text() as stream:
            records = _iter_records(stream)
            lines = [*_take_records(records, 1 << 16), *islice(records, 1)][:MAX_PREAMBLE_LINES]
        _check_no_nul("".join(lines))
        if (header := find_header(lines)) is None:
            raise JettagError("has no header line that names its columns. Save it as UTF-8 CSV with one.")
        self.header = header
        self.data_start = header.line_index + 1
        if all(map(_UNIT.fullmatch, header.cells)):  # skipping the line would ignore a unit such as MeV
            raise JettagError(f"has units in line {self.data_start}, below the names. Remove that line.")
        self.names = [cell for cell in header.cells if cell]
        self.row_count = None if "".join(lines[self.data_start :]).strip(_BLANK_CHARACTERS) else 0

    def read_columns(self, names: list[str], block_size: int) -> Iterator[Block]:
        if self.row_count == 0:
            yield {name: np.empty(0) for name in names}
            return
        keys = {cell: str(index) for index, cell in enumerate(self.header.cells)}  # cells need not be unique
        # A late slot is `0` in the first lines, so inference would make it an integer.
        groups = self.numbered_columns.values()
        slots = {name for members in groups if len(members) >= MIN_PADDED_COLUMNS for name in members}
        column_types = {keys[name]: pa.float64() if name in slots else pa.string() for name in names}
        candidates = {name: list(_NUMERIC_TYPES) for name in names}
        with self._open_text() as stream:
            records = islice(_iter_records(stream), self.data_start, None)
            while lines := _take_records(records, BLOCK_BYTES):
                if text := "".join(line for line in lines if line.strip(_BLANK_CHARACTERS)):
                    _check_no_nul(text)
                    self._check_no_totals(text)
                    cells = self._parse_rows(text, column_types)
                    self._check_decimal_marks(text, {name: cells[keys[name]] for name in names})
                    columns = {name: self._cast_cells(cells[keys[name]], candidates[name]) for name in names}
                    for window in iter_row_slices(len(cells), block_size):
                        yield {name: values[window] for name, values in columns.items()}

    def _open_text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.file.open(), "utf-8-sig", "replace")

    def _parse_rows(self, text: str, types: dict[str, pa.DataType]) -> pa.Table:
        has_comma = self.header.delimiter != "," and "," in text and re.search(r"\d,\d", text)
        keys = list(map(str, range(len(self.header.cells))))
        content = text.encode()
        try:
            return pyarrow.csv.read_csv(
                pa.py_buffer(content),
                pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(content) + 1),
                pyarrow.csv.ParseOptions(delimiter=self.header.delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    include_columns=list(types), column_types=types, decimal_point="," if has_comma else "."
                ),
            )
        except pa.ArrowInvalid as error:
            cause = summarize_error(error)
            raise JettagError(f"has a line that is cut short or holds text ({cause}).") from None

    def _check_no_totals(self, text: str) -> None:
        """Refuse a spreadsheet's row of totals at the end of `text`, unless earlier rows have its name."""
        rows, _, last_line = text.rstrip().rpartition("\n")
        name = next(filter(None, _split_line(last_line, self.header.delimiter)), "")
        if _TOTALS_NAME.fullmatch(name) and name not in rows:
            raise JettagError(f"ends with a row of totals, `{name}`. Remove that row.")

    def _check_decimal_marks(self, text: str, columns: dict[str, pa.ChunkedArray]) -> None:
        """Refuse a cell such as `1,050` unless the other cells of `text` show that it is a decimal number."""
        delimiter = self.header.delimiter
        if delimiter == "," or "," not in text:
            return

        def find_numbers(mark: str) -> Iterator[str]:
            cell = rf'(?:^|[{delimiter}])[ "]*({_MARKED_NUMBER.format(mark)})[ "]*(?=[{delimiter}]|$)'
            return (match[1] for match in re.finditer(cell, text, re.MULTILINE))

        def is_decimal_mark(mark: str) -> bool:
            return not all(re.match(_GROUPED_NUMBER.format(mark), number) for number in find_numbers(mark))

        for name, (mark, other_mark) in product(columns, permutations(",.")):
            if columns[name].type != pa.string():
                continue
            cells = pc.utf8_trim_whitespace(columns[name])
            grouped = cells.filter(pc.match_substring_regex(cells, _GROUPED_NUMBER.format(mark)))
            # Semicolons imply decimal commas.
            is_usual_mark = mark == "." or delimiter == ";"
            if len(grouped) and (is_decimal_mark(other_mark) or not (is_usual_mark or is_decimal_mark(mark))):
                raise JettagError(
                    f"`{name}` holds {grouped[0]}, where `{mark}` may separate thousands or decimals. "
                    "Save the file with decimal points, and without thousands separators."
                )

    def _cast_cells(self, cells: pa.ChunkedArray, candidates: list[pa.DataType]) -> np.ndarray:
        """Cast to the first of the `candidates` that fits. Those that fail are removed from the list."""
        if cells.type != pa.string():
            return cells.to_numpy()
        cells = pc.utf8_trim_whitespace(cells)
        numbers = pc.if_else(pc.is_in(cells, _NULL_VALUES), None, cells)
        if self.header.delimiter != ",":
            numbers = pc.replace_substring(numbers, ",", ".")
        while candidates:
            with suppress(pa.ArrowInvalid):
                values = numbers.cast(candidates[0])
                return (values.cast(pa.float64(), safe=False) if values.null_count else values).to_numpy()
            del candidates[0]
        return cells.to_numpy()
