"""Each folder of the package imports only from itself and from the folders below it."""

import ast
from importlib.util import resolve_name

import pytest

from tests.processes import REPOSITORY

PACKAGE = REPOSITORY / "eagerlayout"
# Lowest first.
PYTHON_FOLDERS = ["config", "ir", "native", "codegen", "compile", "lowering", "ops", "runtime", "tools"]
# Lower folders that must not be imported either: a lowering does not know how its kernel is made.
PYTHON_BARRED = {"lowering": {"codegen", "compile"}}


def python_imports(path):
    """The line and full name of each import, including those in functions and under `TYPE_CHECKING`."""
    package = ".".join(path.relative_to(REPOSITORY).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def test_every_python_module_is_in_a_folder_of_the_order():
    top_level = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert top_level == {*PYTHON_FOLDERS, "__init__.py", "__main__.py"}


@pytest.mark.parametrize("folder", PYTHON_FOLDERS)
def test_no_python_import_runs_upward(folder):
    allowed = set(PYTHON_FOLDERS[: PYTHON_FOLDERS.index(folder) + 1]) - PYTHON_BARRED.get(folder, set())
    upward = []
    for path in sorted((PACKAGE / folder).rglob("*.py")):
        for line, name in python_imports(path):
            package, _, rest = name.partition(".")
            if package == "eagerlayout" and rest.partition(".")[0] not in allowed:
                upward.append(f"{path.relative_to(REPOSITORY)}:{line} imports {name}")
    assert upward == []
