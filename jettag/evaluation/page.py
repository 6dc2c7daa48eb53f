"""The writer of a self-contained HTML page, with each figure beside it as PDF and PNG."""

import base64
import html
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jettag import __version__
from jettag.errors import JettagError
from jettag.runtime.files import OutputMarker, check_output, write_bytes

PlotLabels = Mapping[str, str] | None  # any of `experiment`, `sample` and `selection`, as in `plots.label`

MAX_STEM_LENGTH = 60
_PAGE_MARKER = OutputMarker(text="<footer>Made by jettag")
_TEMPLATE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><link rel="icon" href="data:,"><style>
body {{ font: 16px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 76rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }}
h2 {{ margin-top: 2.2rem; border-bottom: 1px solid #ccc }}
.tables {{ overflow-x: auto }}
table {{ border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }}
th, td {{ padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #e4e4e4 }}
th {{ border-color: #555 }} th:first-child, td:first-child {{ text-align: left }}
.figures {{ display: grid; gap: 1.5rem;
  grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr)) }}
figure {{ margin: 0 }} img {{ width: 100% }} figcaption, footer {{ font-size: .9rem; color: #555 }}
footer {{ margin-top: 2rem }}
</style></head><body><h1>{title}</h1>
<div class="tables">{summary}</div>
{sections}
<footer>Made by jettag {version}. Intervals and bands are statistical, at 68% CL.</footer></body></html>
"""


class Panel(NamedTuple):
    """One figure of a page."""

    section: str
    stem: str  # of the PDF and PNG files
    caption: str
    draw: Callable[[Any], object]  # takes matplotlib axes


def check_page(path: Path, inputs: Iterable[str | Path] = ()) -> None:
    """Raise JettagError if writing `path` would replace one of `inputs`, or anything but an earlier page."""
    if path.parent.exists() and not path.parent.is_dir():
        raise JettagError(f"{path.parent}: is a file. Give a directory for the report.")
    check_output(path, inputs=inputs, overwrite=None, marker=_PAGE_MARKER)


def write_page(
    path: Path,
    title: str,
    summary: str,
    panels: Sequence[Panel],
    plot_labels: PlotLabels = None,
    attachments: Mapping[str, str] | None = None,
    inputs: Sequence[str | Path] = (),
) -> Path:
    """Write and return the page `path`, which shows the HTML fragment `summary` and then `panels`.

    `attachments` maps the names of additional files to their text. Only an earlier page and its files are
    replaced, and never one of `inputs`. Nothing is written until all figures are drawn and all paths checked.
    """
    from jettag.evaluation.figures import render_figure

    check_page(path, inputs)
    files = {name: text.encode() for name, text in (attachments or {}).items()}
    earlier_names = set()
    if path.exists():
        stems = re.findall(r'<img alt="(\w+)"', path.read_text("utf-8", "replace"))
        earlier_names = {*files, *(f"{stem}.{suffix}" for stem in stems for suffix in ("png", "pdf"))}
    sections: dict[str, str] = defaultdict(str)
    for panel in panels:
        stem = re.sub(r"\W", "_", panel.stem)[:MAX_STEM_LENGTH]
        if f"{stem}.png".casefold() in map(str.casefold, files):  # expressions can differ only in punctuation
            stem += f"_{len(files)}"
        images = render_figure(panel.draw, plot_labels)
        files |= {f"{stem}.{suffix}": content for suffix, content in images.items()}
        image = f'<img alt="{stem}" src="data:image/png;base64,{base64.b64encode(images["png"]).decode()}">'
        caption = f"<figcaption><b>{stem}.pdf</b> {html.escape(panel.caption)}</figcaption>"
        sections[html.escape(panel.section)] += f"<figure>{image}{caption}</figure>\n"
    for name in files:
        check_output(path.with_name(name), inputs=inputs, overwrite=True if name in earlier_names else None)

    body = "".join(f'<h2>{name}</h2><div class="figures">{text}</div>\n' for name, text in sections.items())
    if subtitle := " · ".join(filter(None, (plot_labels or {}).values())):
        summary = f"<p>{html.escape(subtitle)}</p>{summary}"
    page = _TEMPLATE.format(title=html.escape(title), summary=summary, sections=body, version=__version__)
    for name in earlier_names - set(files):
        path.with_name(name).unlink(missing_ok=True)
    # The page is written first, because it lists the figures that a later call may replace.
    for name, content in ({path.name: page.encode(errors="replace")} | files).items():
        write_bytes(path.with_name(name), content)
    return path
