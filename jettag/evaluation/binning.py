"""A per-jet expression with the user's bin edges, written as `EXPRESSION:EDGE,EDGE,...`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from jettag.errors import JettagError, format_option

MAX_BIN_COUNT = 1000
# The text after the last colon, unless that colon is inside a slice, a call or a quoted name.
_EDGES_PATTERN = re.compile(r"(.*):([^:\])`'\"]*)", re.DOTALL)

# "EXPRESSION[:EDGE,...]", a list of these, or a mapping from each expression to its edges.
type BinningSpec = str | Sequence[str | Binning] | Mapping[str, Sequence[float] | None]


@dataclass(frozen=True)
class Binning:
    """A per-jet `expression` and its increasing bin `edges`, of which the outer ones may be infinite.

    If `edges` is empty, the bins are chosen from the data.
    """

    expression: str
    edges: tuple[float, ...] = ()

    @classmethod
    def parse(cls, text: str | Binning, option: str = "against", *, require_edges: bool = False) -> Binning:
        """Parse `EXPRESSION:EDGE,EDGE,...`, or a bare expression. `option` is the parameter, for messages."""
        if isinstance(text, Binning):
            text = str(text)

        def make_error(cause: str) -> JettagError:
            advice = "Write EXPRESSION:EDGE,EDGE,..., as in jet_pt:300,500,1000."
            return JettagError(f"{format_option(option, text[:200])}: {cause}. {advice}")

        match = _EDGES_PATTERN.fullmatch(text)
        if match and match[2].strip().isidentifier():  # a column such as `Jet:pt`
            match = None
        expression = (match[1] if match else text).strip()
        if not expression:
            raise make_error("has no expression")
        if not match:
            if require_edges:
                raise make_error("has no bin edges")
            return cls(expression)
        try:
            edges = tuple(map(float, match[2].split(",")))
        except ValueError:
            raise make_error("has a bin edge that is not a number") from None
        if not 2 <= len(edges) <= MAX_BIN_COUNT + 1:
            raise make_error(f"needs 2 to {MAX_BIN_COUNT + 1:,} bin edges, but has {len(edges):,}")
        if not all(low < high for low, high in pairwise(edges)):
            raise make_error("its bin edges do not increase")
        return cls(expression, edges)

    def __str__(self) -> str:
        return f"{self.expression}:{','.join(map(str, self.edges))}" if self.edges else self.expression


def parse_binnings(spec: BinningSpec) -> list[Binning]:
    """Return a `Binning` for each expression of `spec`. A string may list several, separated by commas."""
    from jettag.config.overrides import split_outside_brackets

    if isinstance(spec, Mapping):
        spec = [Binning(name, () if edges is None else tuple(edges)) for name, edges in spec.items()]
    texts: list[str] = []
    for entry in map(str, [spec] if isinstance(spec, str) else spec):
        for index, item in enumerate(split_outside_brackets(entry) or [entry]):
            if index and _is_number(item):
                texts[-1] += f",{item}"
            elif item.strip():
                texts.append(item)
    binnings: dict[str, Binning] = {}
    for binning in map(Binning.parse, texts):
        if binnings.setdefault(binning.expression, binning) != binning:
            raise JettagError(f"{format_option('against', binning.expression)}: is given twice. Remove one.")
    return list(binnings.values())


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
