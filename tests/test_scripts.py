"""The scripts in benchmarks/ and weights/ are too slow to run here, so only their imports are checked."""

import ast
from pathlib import Path
from pkgutil import resolve_name

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = [*sorted(ROOT.glob("benchmarks/*.py")), *sorted(ROOT.glob("weights/*.py"))]


def list_top_level_names(path):
    """Return the names that the script `path` defines, without running it."""
    names = set()
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.add(statement.name)
        else:
            names.update(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
    return names


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_script_imports_only_existing_names(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if not isinstance(node, ast.ImportFrom):
            continue
        names = {alias.name for alias in node.names}
        sibling_path = script.with_name(node.module.removeprefix("benchmarks.") + ".py")
        if node.module.partition(".")[0] == "jettag":
            for name in names:
                resolve_name(f"{node.module}.{name}")  # raises if it does not exist
        elif sibling_path.exists():
            assert names <= list_top_level_names(sibling_path)
