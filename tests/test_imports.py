"""Imports run one way, as docs/architecture.md says, and each side of the tool loads only what it needs."""

import ast
import graphlib
from collections import defaultdict

import pytest

from tests.support.ranks import ROOT, command

# What each part of the package may import, besides itself and these.
SHARED = {"__init__", "_user_files", "_version", "errors", "output", "sizes"}
READING = {"tables", "analysis", "export", "report"}
ALLOWED = {
    **{name: set() for name in SHARED},
    "tables": set(),
    "analysis": {"tables"},
    "export": {"analysis", "tables"},
    "report": {"analysis", "tables"},
    "capture": set(),
    "demo": set(),
    "api": {"capture", *READING},
    "expectation": {"api", *READING},
    "debug": {"api", "capture", *READING},
    "bench": {"api", "capture", *READING},
    "watch": {"analysis", "report", "tables"},
    "cli": {"api", "capture", "debug", "bench", "watch", *READING},
    "__main__": {"cli"},
}
# `demo` is a training script, which the tool only copies.
MAY_IMPORT_TORCH = ("capture", "debug", "bench", "demo")

FILES = {
    path.relative_to(ROOT).with_suffix("").parts: path for path in sorted((ROOT / "commtrace").rglob("*.py"))
}


def imported_by(path):
    """Every name that a file imports, in a function or for its annotations too, as a tuple of its parts."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ((*node.module.split("."), alias.name) for alias in node.names)


def module_of(name):
    """The file that holds `name`, which is a package, a module or something in one."""
    candidates = (name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__"))
    return next((candidate for candidate in candidates if candidate in FILES), None)


IMPORTS = {(module, name) for module, path in FILES.items() for name in imported_by(path)}
# A stub, such as the extension's, has no file of its own here.
OWN = {(module, module_of(name)) for module, name in IMPORTS if name[0] == "commtrace" and module_of(name)}


def test_each_part_imports_only_those_below_it():
    assert {module[1] for module in FILES} == ALLOWED.keys()
    assert {(a, b) for a, b in OWN if b[1] not in {a[1], *ALLOWED[a[1]], *SHARED}} == set()


def test_the_modules_and_folders_in_a_folder_form_no_circle():
    """Each subfolder counts as one, so this rules out circles of modules and circles of folders alike."""
    needs = defaultdict(set)
    for importer, imported in OWN - {(module, module) for module in FILES}:
        depth = next(index for index, part in enumerate(importer) if part != imported[index]) + 1
        needs[importer[:depth]].add(imported[:depth])
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(map(".".join, error.args[1])))
    assert order.index(("commtrace", "tables")) < order.index(("commtrace", "cli"))


def test_only_the_parts_that_run_in_a_job_import_torch():
    assert {module[1] for module, name in IMPORTS if name[0] == "torch"} == set(MAY_IMPORT_TORCH)


def loaded_by(modules):
    program = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    result = command("-c", program)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.split())


def test_tracing_loads_no_polars():
    """tests/test_run_command.py checks the same in a real job."""
    assert {module for module, name in IMPORTS if module[1] == "capture" and name[0] == "polars"} == set()
    assert "polars" not in loaded_by(["commtrace.cli.run", "commtrace.capture.recording"])


def test_reading_a_run_loads_no_torch():
    commands = [f"commtrace.cli.{name}" for name in ("report", "export", "view", "diagnose", "diff", "watch")]
    assert "torch" not in loaded_by([*commands, "commtrace.api", "commtrace.report.html.page"])
