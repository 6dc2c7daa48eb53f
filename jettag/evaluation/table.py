"""Text tables for a terminal, Jupyter, Markdown, CSV and LaTeX, and results that print as tables."""

import csv
import html
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "±": r"$\pm$", "−": "$-$", "–": "--", "[": "{[}", "*": "{*}"}
)
_MARKDOWN_SPECIAL = re.compile(r"([\\`*_\[\]<>|&$~])")


def replace_control_characters(text: str) -> str:
    """Replace line breaks, terminal escapes and other non-printable characters in `text` with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


@dataclass(frozen=True, repr=False)
class Table:
    """A table of strings. The first column names the rows and is left-aligned; the rest are right-aligned."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    @property
    def _lines(self) -> list[list[str]]:
        return [list(map(replace_control_characters, row)) for row in (self.header, *self.rows)]

    def __repr__(self) -> str:
        name_width, *widths = (max(map(len, column)) for column in zip(*self._lines, strict=True))
        return "\n".join(
            "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)]).rstrip()
            for name, *cells in self._lines
        )

    def _repr_html_(self) -> str:
        def format_row(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        header, *rows = self._lines
        body = "".join(format_row("td", cells) for cells in rows)
        return f"<table><thead>{format_row('th', header)}</thead><tbody>{body}</tbody></table>"

    def to_markdown(self) -> str:
        """Return a Markdown pipe table, with special characters escaped."""
        header, *rows = ([_MARKDOWN_SPECIAL.sub(r"\\\1", cell) for cell in row] for row in self._lines)
        alignments = [":--", *["--:"] * (len(header) - 1)]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, alignments, *rows))

    def to_latex(self) -> str:
        """Return a `tabular` environment for the booktabs package."""
        header, *rows = (" & ".join(cell.translate(_LATEX_ESCAPES) for cell in row) for row in self._lines)
        begin = r"\begin{tabular}{l" + "r" * (len(self.header) - 1) + "}"
        body = [rf"{header} \\", r"\midrule", *(rf"{row} \\" for row in rows)]
        return "\n".join([begin, r"\toprule", *body, r"\bottomrule", "\\end{tabular}\n"])

    def to_csv(self) -> str:
        """Return CSV text. A row name that a spreadsheet would parse as a formula gets an apostrophe."""
        stream = io.StringIO()
        rows = ([re.sub(r"^(?=\s*[=+\-@])", "'", name), *cells] for name, *cells in self._lines)
        csv.writer(stream, lineterminator="\n").writerows(rows)
        return stream.getvalue()


class TabularResult(ABC):
    """A result that prints as tables followed by footnotes, in a terminal and in Jupyter."""

    @abstractmethod
    def build_tables(self) -> list[Table]: ...

    @abstractmethod
    def build_footnotes(self) -> list[str]: ...

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [*map(str, self.build_tables()), "\n".join(self.build_footnotes())]))

    def _repr_html_(self) -> str:
        return format_html(self.build_tables(), self.build_footnotes())


def format_html(tables: Sequence[Table], footnotes: Sequence[str]) -> str:
    """Return an HTML fragment with `tables`, and a paragraph for each of `footnotes`."""
    return "".join([*map(Table._repr_html_, tables), *(f"<p>{html.escape(line)}</p>" for line in footnotes)])
