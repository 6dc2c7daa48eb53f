"""Execute notebooks, and store them with small outputs.

usage: python notebooks/execute.py NOTEBOOK ...
"""

import base64
import io
import os
import sys
import tempfile

import nbclient
import nbformat
from PIL import Image

MAX_IMAGE_WIDTH = 900  # pixels
COLOR_COUNT = 64
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


def compress_png(encoded: str) -> str:
    """Reduce the base64 PNG `encoded` to MAX_IMAGE_WIDTH and COLOR_COUNT."""
    image = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    image.thumbnail((MAX_IMAGE_WIDTH, image.height), Image.Resampling.LANCZOS)
    buffer = io.BytesIO()
    image.quantize(COLOR_COUNT, Image.Quantize.FASTOCTREE).save(buffer, "PNG", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def is_progress_output(output: nbformat.NotebookNode) -> bool:
    """Return whether `output` is stderr, a widget, or the empty display of a finished progress bar."""
    data = output.get("data", {})
    return output.get("name") == "stderr" or WIDGET_MIME_TYPE in data or data.get("text/plain") == ""


def execute_notebook(path: str) -> None:
    """Run the notebook at `path` in a temporary directory, and rewrite it with its outputs."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as directory:
        nbclient.execute(notebook, cwd=directory, record_timing=False)
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        cell.outputs = [output for output in cell.outputs if not is_progress_output(output)]
        for data in (output.get("data", {}) for output in cell.outputs):
            if "image/png" in data:
                data["image/png"] = compress_png(data["image/png"])
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ.pop("MPLBACKEND", None)
    for notebook_path in sys.argv[1:]:
        execute_notebook(notebook_path)
