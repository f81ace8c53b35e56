"""Each folder, in Python and in C++, uses only itself and the folders below it."""

import ast
import collections
import functools
import graphlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import resolve_name

import pytest

from eagerlayout.native import sources, toolchain, units
from eagerlayout.native.toolchain import Compiler
from tests.processes import REPOSITORY

PACKAGE = REPOSITORY / "eagerlayout"
# Lowest first.
CPP_FOLDERS = ["base", "device", "ir", "fusion", "eval", "tensor", "ops", "dispatch", "module.cpp"]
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


@functools.cache
def cpp_includes():
    """The project's own headers that each C++ file includes, all by their paths within csrc/."""
    return {
        name: re.findall(r'^#include "(.+)"', text.decode(), re.M)
        for name, text in sources.read(sources.CHECKOUT).items()
    }


def test_no_cpp_include_runs_upward():
    def level(name):
        return CPP_FOLDERS.index(name.partition("/")[0])

    includes = cpp_includes()
    assert {name.partition("/")[0] for name in includes} == set(CPP_FOLDERS)
    pairs = [(name, header) for name, headers in includes.items() for header in headers]
    assert [(name, header) for name, header in pairs if level(header) > level(name)] == []


def test_no_cpp_modules_include_each_other():
    """A header and its source count as one module."""
    modules = collections.defaultdict(set)
    for name, headers in cpp_includes().items():
        module = name.rpartition(".")[0]
        modules[module] |= {header.removesuffix(".h") for header in headers} - {module}
    assert len(list(graphlib.TopologicalSorter(modules).static_order())) == len(modules)


def each_file():
    includes = cpp_includes()
    # A header is checked by the source that includes it first, if there is one.
    first_included = {headers[0] for name, headers in includes.items() if name.endswith(".cpp")}
    return [f'#include "csrc/{name}"\n' for name in includes.keys() - first_included]


def fewest_and_most_units():
    files = sources.read(sources.CHECKOUT)
    return [*units.divide(files, 1), *units.divide(files, units.MAX_UNITS)]


@pytest.mark.parametrize("divide", [fewest_and_most_units, pytest.param(each_file, marks=pytest.mark.slow)])
def test_the_cpp_compiles_however_it_is_divided(tmp_path, divide):
    """Which files share a unit of the build depends on the machine's cores."""
    command = Compiler.find().compile_command()
    # Torch's headers are precompiled, since they take ten times as long as any of our files.
    (tmp_path / "csrc").symlink_to(sources.CHECKOUT)
    (tmp_path / "torch.h").write_text('#include "base/torch_headers.h"\n')

    def errors_in(*arguments):
        ((succeeded, output),) = toolchain.run_together([[*command, *arguments]], tmp_path, lambda _: None)
        return "" if succeeded else output

    assert errors_in("-xc++-header", "torch.h", "-o", "torch.h.gch") == ""
    flags = ["-xc++", "-fsyntax-only", "-include", "torch.h"]
    paths = {f"unit{index}.cpp": text for index, text in enumerate(divide())}
    for path, text in paths.items():
        (tmp_path / path).write_text(text)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        errors = "".join(pool.map(lambda path: errors_in(*flags, path), paths))
    # It takes most of a gigabyte.
    (tmp_path / "torch.h.gch").unlink()
    assert errors == ""
